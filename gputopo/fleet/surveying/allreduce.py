"""Rank 0's conduct of the all-reduces: each host alone, all together, in pairs, and by rail."""

import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.bandwidth.protocol import RailEnd, RankRange, UniqueId
from gputopo.fleet.blame import PARTNERS_TO_CONFIRM, Leaves, Series
from gputopo.fleet.record import NetworkTrials, Trial, WatchedNic
from gputopo.fleet.surveying.dispatch import Dispatcher
from gputopo.fleet.surveying.leader import Answer, Failed, Reduce, Reduced
from gputopo.fleet.surveying.pairs import RETESTS, HostPair, neighbours, opening_rounds, retests
from gputopo.fleet.switches import Switches
from gputopo.reading.health import NicErrors
from gputopo.reading.measurement import Status

_log = logging.getLogger("gputopo")

# A host that is skipped, or fails outright, leaves its partners to time out.
_MOST_TELLING_FIRST = (Status.CORRUPT, Status.SKIPPED, Status.ERROR, Status.TIMEOUT, Status.OK)


class SurveyedHost(NamedTuple):
    rank: int
    gpus: tuple[str, ...]  # their names
    domains: frozenset[tuple[str, int]] = frozenset()  # of multi-node NVLink
    name: str = ""
    rails: tuple[RailEnd | None, ...] = ()  # None for a compute port that cannot be used


class AllReduceRounds:
    def __init__(
        self,
        dispatcher: Dispatcher,
        hosts: Mapping[int, SurveyedHost],
        size_bytes: int,
        seconds: float,
        switches: Switches | None = None,
    ) -> None:
        self._dispatcher, self._hosts = dispatcher, hosts
        self._size_bytes, self._seconds = size_bytes, seconds
        self._host_of_rank = {surveyed.rank: host for host, surveyed in hosts.items()}
        self._switches = switches
        self._nic_errors: dict[int, dict[str, NicErrors]] = {}
        self._domain_sizes = Counter(surveyed.domains for surveyed in hosts.values())

    def run(self, duration: float | None = None) -> NetworkTrials:
        # Alone first, or one host without NCCL would keep all the others waiting.
        able = [host for host, surveyed in self._hosts.items() if surveyed.gpus]
        alone = self._round([(host,) for host in able]) if len(able) > 1 else []
        no_gpu = Failed(reason="the job gives its first rank no GPU")
        alone += [self._outcome(h, no_gpu) for h, each in self._hosts.items() if not each.gpus]
        ready = [trial.hosts[0] for trial in alone if trial.status == Status.OK]
        whole = self._round([ready])[0] if len(ready) > 1 else None
        by_kind: dict[object, list[int]] = defaultdict(list)
        for host in filter(self._is_listening, ready):
            by_kind[self._kind(host)].append(host)
        kinds = [hosts for hosts in by_kind.values() if len(hosts) > 1]
        groups = self._series(kinds if len(ready) > PARTNERS_TO_CONFIRM else [])  # two have met
        rails = self._rails(kinds) if whole and (groups or whole.status == Status.OK) else []
        worst, repeats = self._repeat(kinds, duration) if duration else ([], 0)
        left_out = [trial for trial in alone if trial.status != Status.OK]
        left_out += [self._outcome(host, None) for host in ready if not self._is_listening(host)]
        return NetworkTrials(
            size_bytes=self._size_bytes,
            left_out=tuple(left_out),
            whole=whole,
            groups=tuple(groups),
            rails=tuple(rails),
            worst=tuple(worst),
            repeats=repeats,
            nics=tuple(
                WatchedNic(host=host, name=name, errors=errors)
                for host, by_name in sorted(self._nic_errors.items())
                for name, errors in by_name.items()
                if errors.growth
            ),
            switches=self._switches,
            is_complete=True,
        )

    def _kind(self, host: int) -> object:
        """Hosts of one NVLink domain talk over NVLink, far faster than with any other host."""
        own = self._hosts[host]
        return own.gpus, own.domains if self._domain_sizes[own.domains] > 1 else frozenset()

    def _leaves(self, hosts: Sequence[int], rail: int | None = None) -> Leaves:
        if self._switches is None:
            return {}
        leaves = {}
        for host in hosts:
            ends = self._hosts[host].rails if rail is None else [self._end(host, rail)]
            nics = [end.nic for end in ends if end]
            leaves[host] = self._switches.leaf_of(self._hosts[host].name, nics)
        return leaves

    def _end(self, host: int, rail: int | None) -> RailEnd | None:
        return None if rail is None else self._hosts[host].rails[rail]

    def _series(
        self, kinds: Sequence[Sequence[int]], rail: int | None = None
    ) -> list[tuple[Trial, ...]]:
        """All the kinds play at once. A rail opens with one round, as it has no spine to test."""
        groups: list[list[Trial]] = [[] for _ in kinds]
        group_of = {host: groups[n] for n, hosts in enumerate(kinds) for host in hosts}
        leaves = self._leaves(list(group_of), rail)

        def play(pairs_by_kind: Sequence[Sequence[HostPair] | None]) -> None:
            pairs = [pair for pairs in pairs_by_kind for pair in pairs or ()]
            for trial in self._round([p for p in pairs if all(map(self._is_listening, p))], rail):
                group_of[trial.hosts[0]].append(trial)

        if rail is None:
            for pairs_by_kind in zip_longest(*(opening_rounds(hosts, leaves) for hosts in kinds)):
                play(pairs_by_kind)
        else:
            play([neighbours(own, leaves, rail) or neighbours(own, {}, rail) for own in kinds])
        for _ in range(RETESTS):
            both = zip(groups, kinds, strict=True)
            play([retests(Series(group, leaves), hosts, leaves) for group, hosts in both])
        return [tuple(group) for group in groups if group]

    def _rails(self, kinds: Sequence[Sequence[int]]) -> list[tuple[Trial, ...]]:
        """A rail is the NIC in one place on each host, so only hosts with as many are paired."""
        series = []
        for rail in range(max((len(each.rails) for each in self._hosts.values()), default=0)):
            alike = defaultdict(list)
            for number, host in ((n, host) for n, hosts in enumerate(kinds) for host in hosts):
                count = len(self._hosts[host].rails)
                if rail < count and self._end(host, rail):
                    alike[number, count].append(host)
            series += self._series([hosts for hosts in alike.values() if len(hosts) > 1], rail)
        return series

    def _repeat(
        self, kinds: Sequence[Sequence[int]], seconds: float
    ) -> tuple[list[tuple[Trial, ...]], int]:
        """Plays the opening rounds again and again, and keeps only each pair's worst result."""
        end, count = time.monotonic() + seconds, 0
        worst: dict[tuple[int, ...], Trial] = {}
        rounds = zip_longest(
            *(opening_rounds(own, self._leaves(own)) for own in kinds), fillvalue=[]
        )
        for pairs_by_kind in cycle(rounds):
            pairs = [p for own in pairs_by_kind for p in own if all(map(self._is_listening, p))]
            for trial in self._round(pairs):
                worst[trial.hosts] = min(worst.get(trial.hosts, trial), trial, key=_badness_first)
            count += 1
            if (left := end - time.monotonic()) <= 0:
                break
            _log.info("Round %d between the hosts is done, and %.0f s are left.", count, left)
        return [
            tuple(t for t in worst.values() if t.hosts[0] in own) for own in map(set, kinds)
        ], count

    def _round(self, teams: Sequence[Sequence[int]], rail: int | None = None) -> list[Trial]:
        """Disjoint teams, all at once. The first host of each makes the id for the others."""
        seed = secrets.randbits(31)
        followers: dict[int, list[tuple[int, RankRange]]] = {}
        for team in teams:
            (first, rank_range), *followers[team[0]] = self._rank_ranges(team, seed, rail)
            self._order(first, rank_range)
        outcomes: dict[int, Trial] = {}
        for rank, answer in self._dispatcher.answers():
            host = self._host_of_rank[rank]
            if isinstance(answer, UniqueId):
                for follower, rank_range in followers[host]:
                    self._order(follower, replace(rank_range, unique_id=answer.value))
            else:
                outcomes[host] = self._outcome(host, answer)
            if isinstance(answer, Reduced) and answer.nic_errors:
                self._nic_errors[host] = answer.nic_errors
        return [self._combined(t, [outcomes[h] for h in t if h in outcomes], rail) for t in teams]

    def _rank_ranges(
        self, team: Sequence[int], seed: int, rail: int | None
    ) -> list[tuple[int, RankRange]]:
        *firsts, count = accumulate((self._ranks(host, rail) for host in team), initial=0)
        shared = RankRange(
            first_rank=0,
            rank_count=count,
            size_bytes=self._size_bytes,
            seed=seed,
            is_ring=len(team) == 2,
        )
        return [
            (host, replace(shared, first_rank=first, rail=self._end(host, rail)))
            for host, first in zip(team, firsts, strict=True)
        ]

    def _ranks(self, host: int, rail: int | None) -> int:
        return len(self._hosts[host].gpus) if rail is None else 1

    def _order(self, host: int, rank_range: RankRange) -> None:
        self._dispatcher.order(
            self._hosts[host].rank, Reduce(rank_range=rank_range, seconds=self._seconds)
        )

    def _outcome(self, host: int, answer: Answer | None) -> Trial:
        trial = Trial(hosts=(host,), ranks=len(self._hosts[host].gpus), status=Status.SKIPPED)
        if isinstance(answer, Reduced):
            m = answer.measurement
            rate = m.gb_per_s or None
            return replace(trial, status=m.status, gb_per_s=rate, reason=m.reason, caveat=m.caveat)
        silence = f"rank {self._hosts[host].rank} gave no answer within {self._seconds:g} s"
        return replace(trial, reason=answer.reason if isinstance(answer, Failed) else silence)

    def _combined(self, team: Sequence[int], outcomes: Sequence[Trial], rail: int | None) -> Trial:
        return replace(
            min(outcomes, key=_badness_first),
            hosts=tuple(team),
            ranks=sum(self._ranks(host, rail) for host in team),
            nics=tuple(end.nic for host in team if (end := self._end(host, rail))),
            caveat=next((outcome.caveat for outcome in outcomes if outcome.caveat), None),
        )

    def _is_listening(self, host: int) -> bool:
        return self._hosts[host].rank not in self._dispatcher.silent


def _badness_first(trial: Trial) -> tuple[int, float]:
    return _MOST_TELLING_FIRST.index(trial.status), trial.gb_per_s or 0
