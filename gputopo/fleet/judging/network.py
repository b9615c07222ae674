"""Judges the all-reduces between hosts, and names the part to replace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gputopo.checks.baseline import allreduce_failed, fleet_outlier, switch_slow
from gputopo.defects import Actor, Kind, Severity
from gputopo.defects.network import NicFailing
from gputopo.defects.transfers import NETWORK_REMEDY, Slow, yardstick
from gputopo.fleet.blame import (
    PARTNERS_TO_CONFIRM,
    Culprit,
    NetworkPart,
    Series,
    common_hosts,
    fewest_parts,
    hosts_of,
    nics_of,
    rate_of,
)
from gputopo.fleet.judging.floors import Floors
from gputopo.fleet.record import NetworkTrials, Trial
from gputopo.fleet.report import AllReduceResult, FleetFinding, Suspect, UndecidedHosts, some_hosts
from gputopo.fleet.switches import Switches
from gputopo.hardware.rdma import over_their_limits
from gputopo.interconnect.paths import CollectivePath
from gputopo.prose import byte_size, counted, listed, rate
from gputopo.reading.devices import Nic
from gputopo.reading.measurement import FAULT_STATUSES, SMALLEST_JUDGED_IN_A_LOG, Status

_DRAIN = "Drain the host, and check its network adapters, cables and switch ports."
_MEND_NIC = "Drain the host, and check that NIC, its cable and its switch port."
_MEND_SWITCH = "Drain no host. Have the switch and its links inspected, as with `ibdiagnet`."
_ADD_MATE = "Drain no host yet. Survey it together with another host of its leaf."
_MILD = 0.7  # of the usual rate; a switch that gives more, and is not low, is only a warning
_WITH_SOUND_PARTNERS = "partners that work with others"


class NetworkVerdict:
    def __init__(
        self,
        network: NetworkTrials,
        names: Sequence[str],
        paths: Sequence[CollectivePath | None],
        switches: Switches | None = None,
    ) -> None:
        self._network, self._names = network, names
        self._switches = switches or network.switches
        self._nics: dict[int, list[str]] = defaultdict(list)  # of each host's rails
        for host, nic in (each for rail in network.rails for each in nics_of(rail).items()):
            self._nics[host].append(nic)
        rail_counts = Counter({host: len(nics) for host, nics in self._nics.items()})
        self._floors = Floors(paths, network.size_bytes, rail_counts)
        self.findings: list[FleetFinding] = []
        self.suspects: list[tuple[str, Suspect]] = []  # each with the code of its finding
        self.undecided: list[UndecidedHosts] = []
        self.not_tested: list[str] = []
        self.notes: list[str] = []
        self._failing: set[int] = set()
        self._explained: set[int] = set()  # the hosts whose slowness has a cause
        for trial in network.left_out:
            self._judge_alone(trial)
        self._judge_counters()
        whole = [network.whole] if network.whole else []
        is_one_pair = not network.groups and [len(trial.hosts) for trial in whole] == [2]
        groups = [self._series(group) for group in ([whole] if is_one_pair else network.groups)]
        in_doubt = any(each.are_switches_in_doubt for each in groups)
        rails = [self._series(rail, in_doubt) for rail in network.rails]
        repeated = [self._series(group) for group in network.worst]
        self._judge_failures(groups, rails, repeated)
        self._judge_speeds(groups, rails)
        for series in repeated:
            self._judge_repeats(series)
        trials = [*whole, *(t for group in (*network.groups, *network.rails) for t in group)]
        self.results = tuple(map(self._result, trials))
        self._judge_unexplained([*trials, *(t for group in network.worst for t in group)])
        if not network.is_complete:
            self._cannot_tell((), "The survey ended before the all-reduce did. Run it again.")
        elif network.whole is None:
            self._cannot_tell((), "An all-reduce between hosts needs two that can take part.")
        else:
            self._judge_all_together(network.whole)
            self._note_limits(network.whole, groups)

    def _series(self, trials: Sequence[Trial], are_switches_in_doubt: bool = False) -> Series:
        nics = nics_of(trials)
        leaves = {host: self._leaf(host, nics.get(host)) for host in hosts_of(trials)}
        return Series(trials, leaves, self._floors.low, are_switches_in_doubt)

    def _leaf(self, host: int, nic: str | None = None) -> str | None:
        nics = [nic] if nic else self._nics[host]
        return self._switches.leaf_of(self._names[host], nics) if self._switches else None

    def _judge_alone(self, trial: Trial) -> None:
        if trial.status in FAULT_STATUSES:
            message = f"An all-reduce among its own GPUs failed: {trial.reason}."
            self._blame(
                allreduce_failed.kind, trial.hosts[0], message, "Run `gputopo measure` on it."
            )
        else:
            self._cannot_tell(trial.hosts, f"It was left out of the all-reduce: {trial.reason}")

    def _judge_counters(self) -> None:
        """Links that fail together on a whole leaf, or on most hosts, show a fault of a switch."""
        hosts = self._network.whole.hosts if self._network.whole else ()
        by_leaf: dict[str | None, list[tuple[int, NicFailing]]] = defaultdict(list)
        for nic in self._network.nics:
            if counters := tuple(over_their_limits(nic.errors).items()):
                defect = NicFailing(nic=Nic(node=nic.name), counters=counters)
                by_leaf[self._leaf(nic.host, nic.name)].append((nic.host, defect))
        failing = {host for found in by_leaf.values() for host, _ in found}
        is_everywhere = 2 * len(failing) > len(hosts) and len(failing) > PARTNERS_TO_CONFIRM
        for leaf, found in by_leaf.items():
            own, first = sorted({host for host, _ in found}), found[0][1]
            on_leaf = sum(self._leaf(host, str(first.nic)) == leaf for host in hosts)
            if is_everywhere or (leaf and len(own) >= max(2, on_leaf)):
                names = self._named(own)
                message = f"NIC errors rose on {some_hosts(names)} together. {first.evidence}"
                self._find(first.kind, (), message, _MEND_SWITCH, first.effect.severity)
                part = NetworkPart.ALL if is_everywhere else NetworkPart.LEAF
                name = "all" if is_everywhere else str(leaf)
                behind = self._named(sorted(failing)) if is_everywhere else names
                self._suspect(first.kind, part, name, behind)
                continue
            for host, each in found:
                message, severity = (
                    f"{each.evidence} That was during the survey.",
                    each.effect.severity,
                )
                self._blame(each.kind, host, message, each.kind.remedy, str(each.nic), severity)

    def _judge_failures(
        self, groups: Sequence[Series], rails: Sequence[Series], repeated: Sequence[Series]
    ) -> None:
        """A rail says more than a whole host, so it comes first."""
        every, kind = (*rails, *groups, *repeated), allreduce_failed.kind
        for each in (culprit for series in every for culprit in series.failed_switches()):
            if each.part and not self._failing.issuperset(each.hosts):
                self._failing.update(each.hosts)
                where = f"for every host on the leaf {each.leaf}" if each.leaf else "between leaves"
                message = f"The all-reduce fails {where}: {_sentence(each.trials[0].reason)}"
                self._find(kind, (), message, _MEND_SWITCH)
                name = each.leaf or self._spine_of(each.trials) or "spine"
                self._suspect(kind, each.part, name, self._named(each.hosts))
        failed_rails = Counter(host for series in rails for host in series.failures)
        for series in every:
            for host, trials in sorted(series.failures.items()):
                if len(trials) >= PARTNERS_TO_CONFIRM and host not in self._failing:
                    self._failing.add(host)
                    is_one_nic = 2 * failed_rails[host] <= len(self._nics[host])
                    nic = nics_of(trials).get(host) if is_one_nic else None
                    message = (
                        f"Its all-reduce{_over(nic)} fails with each of {len(trials)} "
                        f"{_WITH_SOUND_PARTNERS}: {_sentence(trials[0].reason)}"
                    )
                    self._blame(kind, host, message, _MEND_NIC if nic else _DRAIN, nic)
        self._explained |= self._failing

    def _judge_speeds(self, groups: Sequence[Series], rails: Sequence[Series]) -> None:
        for series, culprit, nic in fewest_parts(groups, rails):
            if not self._failing.issuperset(culprit.hosts):
                self._name(series, culprit, nic)
        for series in (*groups, *rails):
            self._note_open_cases(series)
        slow = [s for _, s in self.suspects if s.part == NetworkPart.HOST]
        if len(slow) > PARTNERS_TO_CONFIRM and self._switches is None:
            self.notes.append(
                f"{len(slow)} hosts are slow with every partner. So many may share a cause, such "
                "as a switch or a setting. With --switches, gputopo can tell."
            )

    def _judge_repeats(self, series: Series) -> None:
        when = f"in the worst of {counted(self._network.repeats, 'round')}"

        def fell(trials: Sequence[Trial]) -> str:
            worst = min(trials, key=rate_of)
            hosts = listed(self._named(worst.hosts))
            return f"The all-reduce ran at {rate(worst.gb_per_s)} GB/s {when}, between {hosts}."

        dips = [trial for trial in series.dips() if self._explained.isdisjoint(trial.hosts)]
        for host, trials in common_hosts(dips).items():
            if len(trials) >= PARTNERS_TO_CONFIRM:
                self._explained.add(host)
                message = f"It is slow at times, with {len(trials)} partners. {fell(trials)}"
                self._blame(Slow.kind, host, message, _DRAIN)
        if rest := [trial for trial in dips if self._explained.isdisjoint(trial.hosts)]:
            message = f"{counted(len(rest), 'pair')} of hosts dipped. {fell(rest)}"
            remedy = "No host stands out. Run it for longer, while nothing else uses the network."
            self._find(Slow.kind, (), message, remedy, Severity.WARNING)
        elif series.rated:
            self.notes.append(fell(series.rated))

    def _name(self, series: Series, culprit: Culprit, nic: str | None) -> None:
        self._explained.update(culprit.hosts)
        best, count = max(culprit.trials, key=rate_of), len(culprit.trials)
        speed = f"runs at {rate(best.gb_per_s)} GB/s or less"
        expected = None if best.caveat else self._floors.expected(best)
        is_low = expected is not None and rate_of(best) < expected.low
        usual = f"Like pairs reach {rate(rate_of(best) / series.share(best))}."
        if expected and is_low:
            usual = yardstick(expected.typical, expected.low, expected.basis)
        hosts, subject = self._named(culprit.hosts), f"The all-reduce{_over(nic)}"
        is_mild = not is_low and series.share(best) > _MILD
        severity = Severity.WARNING if is_mild else None
        if culprit.may_be_its_leaf and not nic:
            where = f"between {hosts[0]} and other leaves than its own, {culprit.leaf}"
            self._find(Slow.kind, (), f"{subject} {speed} {where}. {usual}", _ADD_MATE, severity)
            self._cannot_tell(culprit.hosts, "It is slow, but the cause may be a switch.")
        elif culprit.part == NetworkPart.HOST:
            message = f"{subject} {speed} with each of {count} {_WITH_SOUND_PARTNERS}. {usual}"
            kind = Slow.kind if is_low else fleet_outlier.kind
            self._blame(kind, culprit.hosts[0], message, _MEND_NIC if nic else _DRAIN, nic)
        elif culprit.part == NetworkPart.ALL:
            message = f"{subject} {speed} on all or nearly all of the {len(hosts)} hosts. {usual}"
            if len(hosts) == 2:
                message += " Either host alone may be the cause, and a third would tell."
            self._find(Slow.kind, (), message, NETWORK_REMEDY)
            self._suspect(Slow.kind, NetworkPart.ALL, nic or "all", hosts)
        elif culprit.part is None:
            message = (
                f"{subject} {speed} for {count} pairs of hosts that are fast with others. {usual}"
            )
            remedy = (
                "Drain no host. A switch between them is the likely cause; --switches names it."
            )
            self._find(switch_slow.kind, (), message, remedy)
        else:
            name = culprit.leaf or self._spine_of(culprit.trials)
            where = f"between the leaves of the spine {name}" if name else "between leaves"
            if culprit.leaf:
                is_inside = series.cleared.isdisjoint(culprit.hosts)
                way = "for every host on" if is_inside else "only over the uplinks of"
                where = f"{way} the leaf {name} ({some_hosts(hosts)})"
            message = f"{subject} {speed} {where}. {usual}"
            self._find(switch_slow.kind, (), message, _MEND_SWITCH, severity)
            self._suspect(switch_slow.kind, culprit.part, name or "spine", hosts)

    def _spine_of(self, trials: Sequence[Trial]) -> str:
        if (switches := self._switches) is None:
            return ""
        ends = {frozenset(self._leaf(host) or "" for host in trial.hosts) for trial in trials}
        above = Counter(switches.above(*pair) for pair in ends if len(pair) == 2)
        return listed(sorted(max(above, key=above.__getitem__, default=())))

    def _note_open_cases(self, series: Series) -> None:
        if unconfirmed := sorted(series.suspects - self._explained):
            self._cannot_tell(
                unconfirmed, "Its all-reduce was slow, but too few partners confirm it."
            )
        if noisy := sorted(series.noisy - self._explained):
            self._cannot_tell(noisy, "Its all-reduce may be slow, but the rates are too noisy.")
        if paths := [t for t in series.slow_paths if self._explained.isdisjoint(t.hosts)]:
            where = listed(" with ".join(self._named(trial.hosts)) for trial in paths)
            self.notes.append(
                f"The all-reduce was slow for {where}, although each is fast with another host. "
                "Look at the switches between them."
            )

    def _judge_unexplained(self, trials: Sequence[Trial]) -> None:
        """Failures for which no host is to blame. Nobody is drained for these."""
        failed = [t for t in trials if t.status != Status.OK and self._failing.isdisjoint(t.hosts)]
        if not failed:
            return
        worst = next((trial for trial in failed if trial.status in FAULT_STATUSES), failed[0])
        among = f"{_over(next(iter(worst.nics), None))} among {listed(self._named(worst.hosts))}"
        message = f"The all-reduce{among} did not succeed: {_sentence(worst.reason)}"
        remedy = "No host stands out. Check NCCL_SOCKET_IFNAME, and run with NCCL_DEBUG=WARN."
        if worst.status in FAULT_STATUSES:
            self._find(allreduce_failed.kind, (), message, remedy)
        else:
            self._cannot_tell((), f"{message} {remedy}")

    def _judge_all_together(self, whole: Trial) -> None:
        """It is slow wherever a part is, so it counts only if no part was found."""
        expected = None if self._explained else self._floors.expected(whole)
        if expected is None or rate_of(whole) >= expected.low:
            return
        message = (
            f"The all-reduce over {len(whole.hosts)} hosts runs at {rate(whole.gb_per_s)} GB/s. "
            f"{yardstick(expected.typical, expected.low, expected.basis)}"
        )
        if whole.caveat:
            self._cannot_tell((), f"{message} But {whole.caveat}.")
        else:
            self._find(Slow.kind, (), message, NETWORK_REMEDY)
            self._suspect(Slow.kind, NetworkPart.ALL, "all", self._named(whole.hosts))

    def _note_limits(self, whole: Trial, groups: Sequence[Series]) -> None:
        # A host that is in every trial has nobody to be compared with.
        compared = {
            h for s in groups for h in hosts_of(s.rated) if any(h not in t.hosts for t in s.rated)
        }
        if rest := self._named(host for host in whole.hosts if host not in compared):
            why = whole.caveat or "that takes three similar hosts"
            self.not_tested.append(f"whether the network is slow for {listed(rest)} ({why})")
        if self._network.size_bytes < SMALLEST_JUDGED_IN_A_LOG:
            size = byte_size(SMALLEST_JUDGED_IN_A_LOG)
            self.not_tested.append(f"the network's speed against its rating (that takes {size})")
        elif self._floors.expected(whole) is None:
            self.not_tested.append("the network's speed against its rating (add --network)")
        if switches := self._switches:
            names = self._named(whole.hosts)
            if unmapped := [name for name in names if switches.leaf_of(name) is None]:
                self.not_tested.append(
                    f"the switches of {some_hosts(unmapped)}, which the map lacks"
                )

    def _result(self, trial: Trial) -> AllReduceResult:
        return AllReduceResult(
            hosts=self._named(trial.hosts),
            ranks=trial.ranks,
            size_bytes=self._network.size_bytes,
            status=trial.status,
            gb_per_s=trial.gb_per_s,
            verified=trial.status == Status.OK,
            reason=trial.reason,
            nics=trial.nics,
        )

    def _blame(
        self,
        kind: Kind,
        host: int,
        message: str,
        remedy: str,
        nic: str | None = None,
        severity: Severity | None = None,
    ) -> None:
        name = self._names[host]
        self._find(kind, [host], message, remedy, severity)
        self._suspect(kind, NetworkPart.NIC if nic else NetworkPart.HOST, nic or name, (name,))

    def _suspect(self, kind: Kind, part: NetworkPart, name: str, hosts: tuple[str, ...]) -> None:
        self.suspects.append((kind.code, Suspect(part=part, name=name, hosts=hosts)))

    def _find(
        self,
        kind: Kind,
        hosts: Iterable[int],
        message: str,
        remedy: str,
        severity: Severity | None = None,
    ) -> None:
        self.findings.append(
            FleetFinding(
                code=kind.code,
                severity=severity or kind.effect.severity,
                hosts=self._named(hosts),
                gpus=(),
                message=message,
                remedy=remedy,
                actor=Actor.ADMINISTRATOR,
            )
        )

    def _cannot_tell(self, hosts: Iterable[int], reason: str) -> None:
        if (case := UndecidedHosts(hosts=self._named(hosts), reason=reason)) not in self.undecided:
            self.undecided.append(case)

    def _named(self, hosts: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._names[host] for host in hosts)


def _over(nic: str | None) -> str:
    return f" over {nic}" if nic else ""


def _sentence(reason: str | None) -> str:
    return f"{(reason or 'no reason was given').rstrip('.')}."
