"""The ranks of a job, their hosts, and the addresses of those."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from gputopo.jobs import signs
from gputopo.reading.events import short_host
from gputopo.reading.job import Clue, Interface, JobLog

# Interfaces of containers, virtual machines and a server's own management controller.
_LOCAL_INTERFACE = re.compile(r"lo$|veth|docker|br-|virbr|cali|cni|flannel|lxc|usb|enx")


class Roster:
    def __init__(self, log: JobLog) -> None:
        self._log = log
        self._spellings: dict[str, set[str]] = defaultdict(set)
        named = [host for stream in log.streams for host in stream.hosts]
        for name in filter(None, [*named, *(host for _, host in log.ranks)]):
            self._spellings[short_host(name)].add(name)
        self._hosts = {rank: host and self._one_name(host) for rank, host in log.ranks}
        self._stream_hosts = [set(map(self._one_name, each.hosts)) for each in log.streams]
        self._placed_count = sum(bool(host) for host in self._hosts.values())
        self._by_address = {each.address: each.host for each in log.interfaces}
        self._interfaces: dict[str | None, list[Interface]] = defaultdict(list)
        for interface in log.interfaces:
            self._interfaces[self._one_name(interface.host)].append(interface)

    def _one_name(self, host: str) -> str:
        """NCCL leaves out the domain, and torchrun does not. Two domains mean two hosts."""
        known = self._spellings.get(short_host(host), set())
        with_domain = {name.lower() for name in (host, *known) if "." in name}
        return min(sorted(known), key=len) if known and len(with_domain) < 2 else host

    @cached_property
    def hosts(self) -> set[str]:
        return set(filter(None, self._hosts.values())).union(*self._stream_hosts)

    @cached_property
    def is_on_one_host(self) -> bool:
        return len(self.hosts) == 1 and self._shows_every_host

    @property
    def _shows_every_host(self) -> bool:
        """One host's share of a log does not show the others, so this takes every rank."""
        return 0 < self._log.rank_count <= self._placed_count

    @cached_property
    def only_host(self) -> str | None:
        return min(self.hosts) if self.is_on_one_host else None

    def host_of(self, rank: int) -> str | None:
        return self._hosts.get(rank)

    def ranks_on(self, host: str | None) -> list[int]:
        return [rank for rank, each in self._hosts.items() if each == host]

    def host_at(self, peer: str | None) -> str | None:
        """A peer is given by its address or its name. An address that no line explains stays."""
        return peer and self._one_name(self._by_address.get(peer, peer))

    def kernel_host(self, clue: Clue) -> str | None:
        """Whose kernel wrote a line. Plain `dmesg` does not say, but its file's name may."""
        in_file = set(
            re.findall(rf"(?<![a-z0-9]){self._naming}(?![a-z0-9])", clue.file or "", re.I)
        )
        name = clue.host or (in_file.pop() if len(in_file) == 1 else None)
        own = set(map(self._one_name, self._spellings.get(short_host(name or ""), ())))
        return own.pop() if len(own) == 1 else self.host_at(name)

    def is_named_alike(self, host: str | None) -> bool:
        """One that is not may be a host of the job all the same, as a pod's node is."""
        return bool(host and re.fullmatch(self._naming, short_host(host)))

    def is_outside(self, host: str | None) -> bool:
        """Whether the log shows that no rank ran on it."""
        return self._shows_every_host and self.is_named_alike(host) and not self.may_be_member(host)

    def may_be_member(self, host: str | None) -> bool:
        return short_host(self.host_at(host) or "") in self._spellings

    @cached_property
    def _naming(self) -> str:
        """A pattern for the names that differ from those of the job's hosts only in numbers."""
        shapes = {re.sub("[0-9]+", "[0-9]+", re.escape(name)) for name in self._spellings}
        return f"(?:{'|'.join(sorted(shapes, reverse=True)) or '(?!)'})"

    def placed(self, clue: Clue) -> Clue:
        """With the host that wrote it, where other lines show that."""
        host = self.host_at(clue.host) or (None if clue.rank is None else self.host_of(clue.rank))
        streams = self._stream_hosts
        own = streams[clue.stream] if clue.stream < len(streams) else set()
        # A single file may hold the lines of hosts that never say their names.
        if host is None and len(own) == 1 and (len(streams) > 1 or not self._has_unplaced_ranks):
            (host,) = own
        return clue if host == clue.host else replace(clue, host=host)

    @cached_property
    def _has_unplaced_ranks(self) -> bool:
        return self._placed_count < max(self._log.rank_count, len(self._hosts))

    def has_odd_interface(self, clue: Clue) -> bool:
        """Whether the writer or its peer offers one that no other host can reach."""
        own = self._interfaces[clue.host]
        is_link_local = (clue.peer or "").lower().startswith(("fe80:", "169.254.", "127."))
        return is_link_local or any(_LOCAL_INTERFACE.match(each.name) for each in own)

    def shared_interface(self, hosts: Sequence[str]) -> str | None:
        names = (each.name for host in hosts for each in self._interfaces[host])
        return next((name for name in names if not _LOCAL_INTERFACE.match(name)), None)

    def silent_host(self, clues: Sequence[Clue]) -> str | None:
        """Only where every other host's launcher has reported its end, or each has its own log."""
        silent = self.hosts - {clue.host for clue in clues}
        if len(silent) != 1 or self._log.is_abridged:
            return None
        ended = {clue.host for clue in clues if clue.sign == signs.JOB_EXIT.code}
        streams = {clue.stream for clue in clues}
        has_own_log = any(
            hosts == silent and number not in streams
            for number, hosts in enumerate(self._stream_hosts)
        )
        return min(silent) if has_own_log or (ended >= self.hosts - silent and ended) else None

    def silent_rank(self, errors: Sequence[Clue], clues: Sequence[Clue]) -> int | None:
        """Only where the log shows that rank, and all the others have an error."""
        complaining = {clue.rank for clue in errors} - {None}
        silent = self._hosts.keys() - complaining
        is_whole = len(self._hosts) >= max(self._log.rank_count, max(self._hosts, default=0) + 1)
        if len(silent) != 1 or not is_whole or self._log.is_abridged:
            return None
        # Of two ranks, people often paste the lines of one.
        is_shown = len(complaining) > 1 or any(clue.rank in silent for clue in clues)
        return next(iter(silent)) if is_shown else None
