"""What a job's logs mean: how it ended, the first cause, and who is to blame."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.jobs import faults, signs
from gputopo.jobs.collectives import odd_ones
from gputopo.jobs.echoes import EXITS, live, without_aftermath, without_incidents
from gputopo.jobs.members import Roster
from gputopo.jobs.signs import Blames, Cause, Sign, Tier, sign_of, tier_of
from gputopo.reading import Reading
from gputopo.reading.base import StrEnum
from gputopo.reading.job import Clue, JobLog

_MOST_QUOTED = 3
_ORDER = {code: place for place, code in enumerate(signs.SIGNS)}
_CONNECTING = (signs.NO_ROUTE, signs.CANNOT_CONNECT)
_IN_A_BENCHMARK = {signs.SEGFAULT: signs.ECHO, signs.ILLEGAL_ACCESS: signs.CUDA_ERROR}


class Outcome(StrEnum):
    """`finished`, `failed`, `hung`, or `unknown` where the log does not show its end."""

    FINISHED = "finished"
    FAILED = "failed"
    HUNG = "hung"
    UNKNOWN = "unknown"


class Failure(NamedTuple):
    sign: Sign
    ranks: tuple[int, ...]  # the culprits
    hosts: tuple[str, ...]
    proof: list[Clue]
    echoes: list[Clue]
    is_certain: bool

    @property
    def quoted(self) -> list[Clue]:
        """A few lines, and those that name the culprits first."""
        ordered = sorted(self.proof, key=lambda clue: not clue.named_ranks)
        by_host = self.sign.blames == Blames.COMMON_END  # it takes several hosts to show that
        firsts: dict[object, Clue] = {}
        for clue in ordered:
            firsts.setdefault((clue.text, by_host and clue.host), clue)
        return list(firsts.values())[:_MOST_QUOTED]


class Job:
    """Derived from one Reading that has a job's log."""

    def __init__(self, reading: Reading, log: JobLog) -> None:
        self._reading, self._log = reading, log
        self.members = Roster(log)

    @cached_property
    def outcome(self) -> Outcome:
        if self.failure:
            return Outcome.HUNG if self.failure.sign.hangs else Outcome.FAILED
        return Outcome.FINISHED if self._has_finished else Outcome.UNKNOWN

    @cached_property
    def failure(self) -> Failure | None:
        """Errors are ranked by kind and not by order, since victims may print first."""
        if not (errors := self._errors):
            return None
        clues = [
            *self._reinterpreted(without_aftermath(errors, self.members)),
            *self._beside_the_log(errors),
            *odd_ones(self._live, self._log.rank_count),
            *self._silent(errors),
        ]
        first = min(clues, key=lambda clue: (tier_of(clue), _ORDER.get(clue.sign, 0)))
        sign, proof = sign_of(first.sign), [each for each in clues if each.sign == first.sign]
        proof += self._witnesses(sign, proof, errors)
        places = {(each.file, each.line) for each in proof}
        echoes = [e for e in errors if tier_of(e) >= Tier.ROUTE and (e.file, e.line) not in places]
        # Unless an error of the job bears it out, a kernel's line may be from before the job.
        may_be_older = sign.tier == Tier.KERNEL and set(proof).isdisjoint(errors)
        is_certain = sign.is_certain and not may_be_older
        return Failure(sign, *self._culprits(sign, proof), proof, echoes, is_certain)

    @cached_property
    def survived(self) -> list[Clue]:
        """The errors after which the job went on, and the warnings of a job that did not fail."""
        errors = set(map(id, self._errors))
        return [
            clue for clue in self._clues if id(clue) not in errors and tier_of(clue) < Tier.STATE
        ]

    @cached_property
    def doubts(self) -> list[Clue]:
        """Those of them that keep the machine from a pass."""
        has_ended = self._has_finished or self._reading.measurements
        return [
            clue
            for clue in self.survived
            if sign_of(clue.sign).is_of_hardware
            or tier_of(clue) == Tier.AMBIGUOUS
            or not (clue.is_survived or (has_ended and tier_of(clue) >= Tier.ECHO))
        ]

    @property
    def open_errors(self) -> list[Clue]:
        """What keeps the machine from a pass, without being a fault of it."""
        if self.failure:
            return [] if self.failure.sign.blames_the_machine else self.failure.quoted
        return self.doubts

    @cached_property
    def _has_finished(self) -> bool:
        return any(stream.has_finished for stream in self._log.streams)

    @cached_property
    def _clues(self) -> list[Clue]:
        clues = faults.with_events(self._log.clues, self._reading.events)
        return [self.members.placed(clue) for clue in clues]

    @cached_property
    def _live(self) -> list[Clue]:
        finished = {n for n, stream in enumerate(self._log.streams) if stream.has_finished}
        nics = self._reading.nccl.nics if self._reading.nccl else ()
        return without_incidents(live(self._clues, finished), nics)

    @cached_property
    def _errors(self) -> list[Clue]:
        return [clue for clue in self._live if tier_of(clue) < Tier.WARNING]

    def _beside_the_log(self, errors: Sequence[Clue]) -> Iterator[Clue]:
        """A fault of one host's GPU gives a CUDA error on another only if NVLink joins them."""
        members, nccl = self.members, self._reading.nccl
        struck = [clue for clue in errors if tier_of(clue) == Tier.AMBIGUOUS]
        hosts = {clue.host for clue in struck}
        may_spread = (nccl and nccl.has_nvlink_between_hosts) or any(
            clue.sign == signs.PEER_MEMORY.code for clue in struck
        )
        for clue in faults.beside(self._reading, self._live):
            host = members.kernel_host(clue)
            is_elsewhere = members.is_named_alike(host) and hosts.isdisjoint([host, None])
            if not (members.is_outside(host) or (struck and is_elsewhere and not may_spread)):
                yield replace(clue, host=host)

    def _reinterpreted(self, errors: Sequence[Clue]) -> Iterator[Clue]:
        """Some messages mean something else, given where the job ran."""
        members = self.members
        is_benchmark = any("-tests" in name for name in self._reading.inputs)
        unreached = {clue.host for clue in errors if clue.sign == signs.PEER_MEMORY.code}
        for clue in errors:
            sign = sign_of(clue.sign)
            if sign in _CONNECTING and (members.is_on_one_host or members.has_odd_interface(clue)):
                sign = signs.WRONG_INTERFACE
            elif sign is signs.TEST_LOST_PEER and not self._reading.spans_hosts:
                sign = signs.LOST_PEER
            elif sign is signs.PEER_MEMORY and len(unreached - {None}) > 1:
                sign = signs.CUDA_ERROR
            elif sign in _IN_A_BENCHMARK and is_benchmark:
                sign = _IN_A_BENCHMARK[sign]
            elif sign is signs.WEB_SERVER and members.may_be_member(clue.peer):
                sign = signs.LOST_PEER
            elif sign is signs.MISMATCH:  # either of the two that it names may be innocent
                yield replace(clue, named_ranks=())
                continue
            yield clue if sign.code == clue.sign else replace(clue, sign=sign.code)

    def _silent(self, errors: Sequence[Clue]) -> Iterator[Clue]:
        """The one rank that did not time out, or the one host whose log just stops."""
        if any(sign_of(clue.sign).cause == Cause.SCHEDULER for clue in errors):
            return
        waits = [clue for clue in errors if sign_of(clue.sign) in (signs.TIMEOUT, signs.PENDING)]
        lost = [clue for clue in errors if clue.sign == signs.LOST_PEER.code]
        if (host := self.members.silent_host(self._live)) and (waits or lost):
            yield replace([*waits, *lost][0], sign=signs.SILENT_HOST.code, peer=host)
        elif (rank := self.members.silent_rank(errors, self._live)) is not None and waits:
            yield replace(waits[0], sign=signs.SILENT_RANK.code, named_ranks=(rank,), peer=None)

    def _witnesses(self, sign: Sign, proof: Sequence[Clue], errors: Sequence[Clue]) -> list[Clue]:
        """Where the first cause names no rank, the deaths that it led to may."""
        if sign.blames != Blames.PROCESS or any(clue.rank is not None for clue in proof):
            return []
        if sign is signs.HOST_MEMORY:
            return [clue for clue in errors if clue.sign == signs.KILLED.code]
        if sign.tier == Tier.KERNEL:
            hosts = {clue.host for clue in proof}
            struck = (clue for clue in errors if tier_of(clue) == Tier.AMBIGUOUS)
            return [clue for clue in struck if None in hosts or clue.host in hosts]
        exits = [c for c in errors if c.sign == signs.JOB_EXIT.code and c.rank is not None]
        has_victims = any(
            tier_of(c) >= Tier.TIMEOUT and sign_of(c.sign) not in EXITS for c in errors
        )
        return [] if has_victims or len(exits) > len(proof) else exits

    def _culprits(
        self, sign: Sign, proof: Sequence[Clue]
    ) -> tuple[tuple[int, ...], tuple[str, ...]]:
        members = self.members
        ranks: Iterable[int | None] = ()
        hosts: Iterable[str | None] = ()
        match sign.blames:
            case Blames.PROCESS:
                ranks, hosts = (c.rank for c in proof), (c.host or members.only_host for c in proof)
            case Blames.HOST:
                hosts = (clue.host or members.only_host for clue in proof)
            case Blames.NAMED:
                ranks = [rank for clue in proof for rank in clue.named_ranks]
                hosts = [members.host_at(clue.peer) for clue in proof if sign is not signs.MISMATCH]
                if sign is signs.SILENT_HOST:
                    ranks = members.ranks_on(proof[0].peer)
            case Blames.COMMON_END:
                hosts = _common_end((c.host, members.host_at(c.peer)) for c in proof)
        known = sorted({rank for rank in ranks if rank is not None})
        hosts = {*hosts, *map(members.host_of, known)}
        return tuple(known), tuple(sorted(filter(None, hosts)))


def _common_end(pairs: Iterable[tuple[str | None, str | None]]) -> list[str]:
    """Either end of one connection may be at fault, so it takes several."""
    distinct = {frozenset(filter(None, pair)) for pair in pairs if all(pair)}
    counts = Counter(host for pair in distinct for host in pair)
    return [host for host, count in counts.items() if count == len(distinct) > 1]
