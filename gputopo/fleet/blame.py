"""Finds the fewest parts that explain the slow trials, and that no fast trial clears.

It works on one series of trials between pairs of like hosts: those over all their NICs, or those
over one rail. A host is blamed only on the word of two partners that are fast with others, over
switches that are not in doubt themselves.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import median_high
from typing import NamedTuple

from gputopo.differences.speeds import LEAST_GAP, deviations, is_apart, tolerance
from gputopo.fleet.record import Trial
from gputopo.reading.base import StrEnum
from gputopo.reading.measurement import GPU_WAS_BUSY, Status

PARTNERS_TO_CONFIRM = 2
_NEAR_THE_BEST = 0.8  # of the best rate; the hosts that reach it set the typical one
_CLEARLY_SLOW = 0.8  # of the typical rate; a path is not blamed for less
_SLOW_LEAF = 0.86  # of the typical rate, for the middle host of a leaf that has no fast one
_DIP = 0.5  # of the other pairs' worst rates
_FAR_SLOWER = 0.75  # of the rate over a slow spine, for a leaf's uplinks to be slow as well
_NOT_NOISE = 0.3  # a gap, if it is also three times that between sound rates
_NEARLY_ALL = 0.75
_MANY = 0.1  # of the trials, that are slow although both of their hosts are sound

Leaves = Mapping[int, str | None]


class NetworkPart(StrEnum):
    """`all` stands for a cause that every host shares, such as a setting."""

    HOST = "host"
    NIC = "nic"
    LEAF = "leaf"
    SPINE = "spine"
    ALL = "all"

    @property
    def is_of_one_host(self) -> bool:
        return self in (NetworkPart.HOST, NetworkPart.NIC)


class Culprit(NamedTuple):
    part: NetworkPart | None  # None for switches that nothing names
    hosts: tuple[int, ...]  # behind it
    trials: Sequence[Trial]  # that show it
    leaf: str | None = None
    may_be_its_leaf: bool = False  # for a host that was slow only across leaves


class _Rates:
    """Successful trials under one caveat or none."""

    def __init__(self, trials: Sequence[Trial], floor_of: Callable[[Trial], float]) -> None:
        self._floor_of = floor_of
        self._top_floor = max(map(floor_of, trials), default=0)
        best: dict[int, float] = {}
        for trial in sorted(trials, key=self._scaled):
            best.update(dict.fromkeys(trial.hosts, self._scaled(trial)))
        rates = list(best.values())
        # The slow hosts may be the many, unless the usual rate is known to be a sound one.
        if rates and not 0 < self._top_floor <= median_high(rates):
            rates = [rate for rate in rates if rate >= _NEAR_THE_BEST * max(rates)]
        self._typical = median_high(rates) if rates else 0.0
        self.best_shares = {host: rate / self._typical for host, rate in best.items()}
        self.is_low_everywhere = self._typical < self._top_floor
        noise = deviations(rates)
        # No blame rests on one trial, so a few rates that agree are enough to know the noise.
        allowed = min(tolerance(noise), max(_NOT_NOISE, 3 * max(noise, default=0)))

        def is_slow(trial: Trial) -> bool | None:
            is_low = rate_of(trial) < floor_of(trial) and not self.is_low_everywhere
            # One of two rates that are both near the floor is no fault of its own.
            share = self.share(trial)
            return (is_low and share <= _CLEARLY_SLOW) or is_apart(1 - share, allowed)

        verdicts = {trial: is_slow(trial) for trial in trials}
        self.slow = [trial for trial in trials if verdicts[trial]]
        self.fast = [trial for trial in trials if verdicts[trial] is False]
        self.unsure = [trial for trial in trials if verdicts[trial] is None]

    def _scaled(self, trial: Trial) -> float:
        """As if its hosts had the best NICs, so that a lower rating is no fault."""
        floor = self._floor_of(trial)
        return rate_of(trial) * (self._top_floor / floor if floor else 1)

    def share(self, trial: Trial) -> float:
        return self._scaled(trial) / self._typical


class Series:
    """`floor_of` gives the rate under which a trial is low for its NICs; 0 if that is unknown."""

    def __init__(
        self,
        trials: Sequence[Trial],
        leaves: Leaves,
        floor_of: Callable[[Trial], float] = lambda _: 0,
        are_switches_in_doubt: bool = False,
    ) -> None:
        self.trials = [trial for trial in trials if trial.status != Status.SKIPPED]
        self._leaves = leaves
        self.working = hosts_of(trial for trial in self.trials if trial.status == Status.OK)
        by_caveat: dict[str | None, list[Trial]] = {None: []}
        for trial in self.trials:
            # Two busy GPUs are not equally busy, whereas a setting is the same for all.
            if trial.status == Status.OK and trial.gb_per_s and trial.caveat != GPU_WAS_BUSY:
                by_caveat.setdefault(trial.caveat, []).append(trial)
        self._rates = {
            caveat: _Rates(alike, (lambda _: 0) if caveat else floor_of)
            for caveat, alike in by_caveat.items()
        }
        self.rated = [trial for alike in by_caveat.values() for trial in alike]
        self._slow = [trial for rates in self._rates.values() for trial in rates.slow]
        self._fast = [trial for rates in self._rates.values() for trial in rates.fast]
        self.cleared = hosts_of(self._fast)
        self.noisy = (
            hosts_of(t for rates in self._rates.values() for t in rates.unsure) - self.cleared
        )
        self.suspects = hosts_of(self._slow) - self.cleared - self.noisy
        # Both of their hosts are sound, so what lies between them is not.
        self.slow_paths = [
            trial
            for trial in self._slow
            if self.cleared.issuperset(trial.hosts) and self._is_slow_for_its_hosts(trial)
        ]
        slow_leaves = list(self._slow_leaves())
        self._on_slow_leaves = {host for leaf in slow_leaves for host in leaf.hosts}
        self._switches = [*slow_leaves, *self._slow_switches()]
        self._doubted_leaves = {each.leaf for each in self._switches if each.leaf}
        self.are_switches_in_doubt = are_switches_in_doubt or any(
            each.leaf is None for each in self._switches
        )
        self._slow_with: dict[int, list[Trial]] = defaultdict(list)
        for trial in self._slow:
            for host in trial.hosts:
                self._slow_with[host].append(trial)

    def share(self, trial: Trial) -> float:
        """Of the rate that like pairs reach."""
        return self._rates[trial.caveat].share(trial)

    def _is_slow_for_its_hosts(self, trial: Trial) -> bool:
        bests = (self._rates[trial.caveat].best_shares[host] for host in trial.hosts)
        return self.share(trial) < _CLEARLY_SLOW * min(1, *bests)

    def _leaves_of(self, trial: Trial) -> set[str | None]:
        return {self._leaves.get(host) for host in trial.hosts}

    def _crosses(self, trial: Trial) -> bool:
        leaves = self._leaves_of(trial)
        return len(leaves) > 1 and None not in leaves

    def _whole_leaves(self, hosts: set[int]) -> dict[str, tuple[int, ...]]:
        """Those that have several of these hosts, and no other."""
        members = defaultdict(list)
        for host in sorted(hosts_of(self.trials)):
            members[self._leaves.get(host)].append(host)
        return {
            leaf: tuple(own)
            for leaf, own in members.items()
            if leaf and len(own) > 1 and hosts.issuperset(own)
        }

    def _slow_leaves(self) -> Iterator[Culprit]:
        """Those on which no host is fast."""
        best = {h: s for rates in self._rates.values() for h, s in rates.best_shares.items()}
        not_fast = {host for host, share in best.items() if share < 1 - LEAST_GAP / 2}
        for leaf, hosts in self._whole_leaves(not_fast).items():
            trials = [trial for trial in self.rated if leaf in self._leaves_of(trial)]
            if median_high(best[host] for host in hosts) < _SLOW_LEAF:
                yield Culprit(NetworkPart.LEAF, hosts, trials, leaf)

    def failed_switches(self) -> Iterator[Culprit]:
        """Leaves on which no host works, and a spine over which none does."""
        if not self.working:
            return
        failed = [trial for trial in self.trials if trial.status != Status.OK]
        for leaf, hosts in self._whole_leaves(hosts_of(failed) - self.working).items():
            trials = [trial for trial in failed if leaf in self._leaves_of(trial)]
            yield Culprit(NetworkPart.LEAF, hosts, trials, leaf)
        across = [t for t in self.trials if self._crosses(t) and self.working.issuperset(t.hosts)]
        if len(across) > 1 and all(trial.status != Status.OK for trial in across):
            yield Culprit(NetworkPart.SPINE, tuple(sorted(hosts_of(across))), across)

    def _slow_switches(self) -> Iterator[Culprit]:
        """The uplinks of some leaves, the spine, or switches that no map shows."""
        fast = [trial for trial in self._fast if self._crosses(trial)]
        slow = [trial for trial in self.slow_paths if self._crosses(trial)]
        uplinks = self._slow_uplinks(slow, fast)
        explained = {trial for each in uplinks for trial in each.trials}
        slow = [trial for trial in slow if trial not in explained]
        if _are_many(slow, fast) or (slow and not fast):
            yield Culprit(NetworkPart.SPINE, tuple(sorted(hosts_of(slow))), slow)
            limit = _FAR_SLOWER * median_high(map(self.share, slow))
            slower = [trial for trial in slow if self.share(trial) < limit]
            uplinks += self._slow_uplinks(slower, [t for t in slow if self.share(t) >= limit])
        yield from uplinks
        unmapped = [trial for trial in self.slow_paths if None in self._leaves_of(trial)]
        if _are_many(unmapped, self._fast):
            yield Culprit(None, tuple(sorted(hosts_of(unmapped))), unmapped)

    def _slow_uplinks(self, slow: Sequence[Trial], fast: Sequence[Trial]) -> list[Culprit]:
        """The leaves that are in the slow trials between leaves, if the other leaves are not."""
        slow_counts, fast_counts = (
            Counter(leaf for trial in some for leaf in self._leaves_of(trial))
            for some in (slow, fast)
        )
        bad = {
            leaf
            for leaf, count in slow_counts.items()
            if count >= max(PARTNERS_TO_CONFIRM, _NEARLY_ALL * (count + fast_counts[leaf]))
        }
        are_others_fast = any(bad.isdisjoint(self._leaves_of(trial)) for trial in fast)
        if not are_others_fast or 2 * len(bad) > len(slow_counts | fast_counts):
            return []
        return [
            Culprit(
                NetworkPart.LEAF,
                tuple(host for host in sorted(self.working) if self._leaves.get(host) == leaf),
                [trial for trial in slow if leaf in self._leaves_of(trial)],
                leaf,
            )
            for leaf in sorted(filter(None, bad))
        ]

    def witnesses(self, suspect: int) -> list[Trial]:
        """Its slow trials with sound partners, one for each, that no switch can explain."""
        by_partner = {
            partner: trial
            for trial in self._slow_with[suspect]
            for partner in trial.hosts
            if partner in self.cleared and self._is_path_sound(trial)
        }
        return list(by_partner.values())

    def _is_path_sound(self, trial: Trial) -> bool:
        leaves = self._leaves_of(trial)
        if len(leaves) == 1 and None not in leaves:
            return True
        if self.are_switches_in_doubt or not self._doubted_leaves.isdisjoint(leaves):
            slowest = min(map(self.share, self.slow_paths), default=0)
            return self.share(trial) < _CLEARLY_SLOW * slowest
        return True

    def culprits(self) -> Iterator[Culprit]:
        everyone = tuple(sorted(hosts_of(self.rated)))
        loose = sorted(self.suspects - self._on_slow_leaves)
        if len(loose) > _NEARLY_ALL * len(everyone):
            yield Culprit(NetworkPart.ALL, everyone, self._slow)
            return
        if self._rates[None].is_low_everywhere:
            yield Culprit(NetworkPart.ALL, everyone, self._rates[None].fast)
        yield from self._switches
        for host in loose:
            if len(trials := self.witnesses(host)) >= PARTNERS_TO_CONFIRM:
                leaf = self._leaves.get(host)
                is_open = all(map(self._crosses, trials)) and not any(
                    self._crosses(trial) and leaf in self._leaves_of(trial) for trial in self._fast
                )
                yield Culprit(NetworkPart.HOST, (host,), trials, leaf, may_be_its_leaf=is_open)

    def dips(self) -> list[Trial]:
        """If these are each pair's worst results, a fast one clears nobody."""
        return [trial for trial in self.rated if self.share(trial) < _DIP]

    @cached_property
    def failures(self) -> dict[int, list[Trial]]:
        """For each suspect, its failures with partners that are above suspicion."""
        failed = [trial for trial in self.trials if trial.status != Status.OK]
        against: dict[int, list[Trial]] = {}
        for trial in failed:
            for host in set(trial.hosts) - self.working:
                against.setdefault(host, [])
                if not self.working.isdisjoint(trial.hosts):
                    against[host].append(trial)
        corrupt = [t for t in failed if t.status == Status.CORRUPT and self.working >= set(t.hosts)]
        return against | common_hosts(corrupt)


def common_hosts(trials: Sequence[Trial]) -> dict[int, list[Trial]]:
    """For a fault that comes and goes: each host's trials with partners that have no other."""
    counts = Counter(host for trial in trials for host in trial.hosts)
    return {
        host: [
            trial
            for trial in trials
            if host in trial.hosts and all(counts[h] == 1 for h in trial.hosts if h != host)
        ]
        for host in counts
    }


def fewest_parts(
    groups: Sequence[Series], rails: Sequence[Series]
) -> Iterator[tuple[Series, Culprit, str | None]]:
    """Joins what the whole hosts show with what their rails do. The last item is a rail's NIC.

    A part that is slow on up to half of its rails is named by those, and any other as a whole.
    """
    rail_counts = Counter(host for rail in rails for host in hosts_of(rail.rated))
    whole = [(series, culprit) for series in groups for culprit in series.culprits()]
    slow = {host for _, each in whole if each.part != NetworkPart.ALL for host in each.hosts}
    # A rail has few trials, so each of them may have met a part that is slow as a whole.
    by_rail = [
        (series, culprit)
        for series in rails
        for culprit in series.culprits()
        if culprit.part != NetworkPart.ALL or any(slow.isdisjoint(t.hosts) for t in culprit.trials)
    ]
    slow_rails = Counter((each.part, host) for _, each in by_rail for host in each.hosts)
    named: dict[NetworkPart | None, set[int]] = defaultdict(set)
    for series, culprit in by_rail:
        host = culprit.hosts[0]
        if 2 * slow_rails[culprit.part, host] > rail_counts[host]:
            whole.append((series, culprit))
        else:
            yield series, culprit, nics_of(series.trials)[host]
            named[culprit.part].update(culprit.hosts)
    # A host or a leaf is also slow as a whole where its NICs are, or the leaf of one rail.
    slow_on_a_rail = named[NetworkPart.HOST] | named[NetworkPart.LEAF]
    for series, culprit in whole:
        is_local = culprit.part in (NetworkPart.HOST, NetworkPart.LEAF)
        local = slow_on_a_rail if is_local else set()
        is_known = (named[culprit.part] | local).issuperset(culprit.hosts)
        if not is_known and (is_local or not named[culprit.part].intersection(culprit.hosts)):
            yield series, culprit, None
            named[culprit.part].update(culprit.hosts)


def nics_of(trials: Iterable[Trial]) -> dict[int, str]:
    """Each host's NIC, if these are the trials of a rail."""
    return {host: nic for t in trials for host, nic in zip(t.hosts, t.nics, strict=False)}


def _are_many(slow: Sequence[Trial], fast: Sequence[Trial]) -> bool:
    return len(slow) >= max(PARTNERS_TO_CONFIRM, _MANY * (len(slow) + len(fast)))


def rate_of(trial: Trial) -> float:
    return trial.gb_per_s or 0


def hosts_of(trials: Iterable[Trial]) -> set[int]:
    return {host for trial in trials for host in trial.hosts}
