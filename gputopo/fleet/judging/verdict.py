"""Reaches the verdict on a folder of snapshots."""

import dataclasses
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gputopo.api.types import Topology
from gputopo.checks.baseline import DomainId, fleet_outlier, nvlink_domain_split
from gputopo.checks.findings import Finding, Verdict, as_data
from gputopo.checks.order import order_unmet
from gputopo.defects import Severity
from gputopo.defects.network import NicDown
from gputopo.differences.speeds import FEWEST_TO_COMPARE
from gputopo.errors import ParseError, UsageError
from gputopo.files import PathLike
from gputopo.fleet.blame import NetworkPart
from gputopo.fleet.criteria import Criteria, read_criteria
from gputopo.fleet.hostlists import Hosts, are_listed
from gputopo.fleet.judging.cohorts import NodeGroup, cohorts_of
from gputopo.fleet.judging.domains import Domains
from gputopo.fleet.judging.folder import Contents, contents_of, read_nodes
from gputopo.fleet.judging.history import age_in_words, current_surveys, newest_of
from gputopo.fleet.judging.network import NetworkVerdict
from gputopo.fleet.judging.nodes import Node
from gputopo.fleet.judging.outliers import Outliers
from gputopo.fleet.record import SurveyRecord, load_record
from gputopo.fleet.report import (
    AllReduceResult,
    Cohort,
    FleetFinding,
    FleetReport,
    Suspect,
    UndecidedHosts,
    some_hosts,
)
from gputopo.prose import briefly_named, counted, listed
from gputopo.reading.base import StrEnum
from gputopo.render.text import printable

_OUTLIER_CODES = (fleet_outlier.kind.code, nvlink_domain_split.kind.code)
_LONGEST_REASON = 160
_MOST_FILES_NAMED = 5


class NodeStatus(StrEnum):
    """A host has the first of these that applies."""

    FAILED = "failed"
    OUTLIER = "outlier"
    UNKNOWN = "unknown"
    MISSING = "missing"
    HEALTHY = "healthy"


class Fleet(NamedTuple):
    """A judged folder, for what needs more than its report."""

    directory: Path
    report: FleetReport
    nodes: Sequence[Node]
    statuses: Mapping[str, NodeStatus]
    strays: Collection[DomainId]
    caveats: Sequence[str]  # on what is old or left out, for outputs that do not show the report


def check(
    directory: PathLike,
    nodes: Hosts | None = None,
    max_age: float | str | None = None,
    baseline: Topology | PathLike | None = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    network: str | None = None,
    count: int | None = None,
    expect: str | None = None,
    switches: PathLike | None = None,
) -> FleetReport:
    """Judges every snapshot in a folder and below it, and compares similar nodes. It needs no MPI.

    `nodes` is the hosts to expect: names, a list such as `node[01-16]`, or a file of either. A
    snapshot older than `max_age` (seconds, or text such as `12h`) is unknown. `network`, as in
    `8x400`, gives the NICs to judge a survey's all-reduce against, in place of those that the
    snapshots show. `switches` is Slurm's `topology.conf` or `topology.yaml`, or the output of
    `ibnetdiscover`. The other arguments are those of `gputopo.check`, for each node. If `expect`
    has a count of hosts, as in `4x8 H100`, fewer hosts fail the fleet.
    """
    criteria = read_criteria(
        nodes, max_age, baseline, ignore, strict, network, count, expect, switches
    )
    return judge(Path(directory), criteria).report


def judge(directory: Path, criteria: Criteria) -> Fleet:
    tally, contents = _ReportBuilder(criteria), contents_of(directory)
    records = tally.add_contents(contents)
    every = list(read_nodes(contents, criteria, records))
    if not every and not criteria.nodes:
        raise UsageError(
            f"There is no snapshot in {directory}.\n"
            "Save one for each node with `gputopo snapshot -o FILE`, or add --mpi under mpiexec."
        )
    surveys = current_surveys(records)
    if not surveys and len(records) == len(contents.records):
        criteria.refuse_those_for_the_network()
    nodes = tally.without_shared_faults(newest_of(every, records))
    files = {node.file for node in nodes}
    if hosts := sorted({node.host for node in every if node.file not in files}):
        tally.notes.append(f"Only the newest snapshot was judged for {some_hosts(hosts)}.")
    tally.add_nodes(nodes)
    tally.add_host_count(len({node.host for node in nodes}))
    cohorts = cohorts_of(nodes)
    tally.add_outliers(cohorts)
    domains = Domains(nodes)
    tally.add_domains(domains)
    tally.add_network(surveys, every)
    return tally.conclude(directory, nodes, cohorts, domains)


class _ReportBuilder:
    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria
        self._findings: list[FleetFinding] = []
        self.undecided: list[UndecidedHosts] = []
        self._not_tested: list[str] = []
        self.notes: list[str] = []
        self._allreduce: tuple[AllReduceResult, ...] = ()
        self._caveats: list[str] = []
        self._suspects: list[Suspect] = []

    def without_shared_faults(self, nodes: list[Node]) -> list[Node]:
        """A subnet manager that most hosts lack is the fabric's fault, and drains none of them."""
        lacking, code = [node for node in nodes if node.lacks_subnet_manager], NicDown.kind.code
        if len(lacking) < 2 or 2 * len(lacking) <= len(nodes):
            return nodes
        finding = next(each for each in lacking[0].findings if each.code == code)
        message = f"On {some_hosts([node.host for node in lacking])}: {finding.message}"
        self._findings.append(replace(_on(lacking[0], finding), hosts=(), message=message))
        hosts = tuple(node.host for node in lacking)
        self._suspects.append(Suspect(part=NetworkPart.ALL, name="all", hosts=hosts))
        return [
            dataclasses.replace(node, findings=tuple(f for f in node.findings if f.code != code))
            if node.lacks_subnet_manager
            else node
            for node in nodes
        ]

    def add_contents(self, contents: Contents) -> list[SurveyRecord]:
        """Returns the records that can be used."""
        records, doubts = [], []
        for file in contents.records:
            try:
                records.append(load_record(contents.directory, file))
            except ParseError as error:
                doubts.append(f"{file} is unusable: {error.cause}. {error.next_step}")
        for name in contents.unreadable:
            doubts.append(f"The subfolder {name} cannot be read. Check its permissions.")
        self.undecided += (UndecidedHosts(hosts=(), reason=reason) for reason in doubts)
        if others := contents.others:
            self._caveats.append(
                f"Left out, as hidden or no snapshot: {_files_and_folders(others)} "
                f"({', '.join(others[:_MOST_FILES_NAMED])}"
                f"{', ...' if others[_MOST_FILES_NAMED:] else ''})."
            )
        return records

    def add_nodes(self, nodes: Sequence[Node]) -> None:
        untested: dict[str, list[str]] = defaultdict(list)
        for node in nodes:
            self._findings += (_on(node, finding) for finding in node.findings)
            self.undecided += (UndecidedHosts(hosts=(node.host,), reason=r) for r in node.undecided)
            self._suspects += (
                Suspect(part=NetworkPart.NIC, name=nic, hosts=(node.host,)) for nic in node.bad_nics
            )
            for subject in node.not_tested:
                untested[subject].append(node.host)
            if node.sign_of_partial_view:
                untested["the GPUs that the snapshot could not see"].append(node.host)
        for subject, hosts in untested.items():
            where = "" if len(hosts) == len(nodes) else f", on {some_hosts(hosts)}"
            self._not_tested.append(subject + where)
        if repeated := [host for host, n in Counter(n.host for n in nodes).items() if n > 1]:
            self.notes.append(f"Several snapshots name {listed(repeated)}; each was judged.")
        if samples := [node.host for node in nodes if node.is_sample]:
            self.notes.append(f"Built-in samples, not real machines: {some_hosts(samples)}.")

    def add_host_count(self, found: int) -> None:
        order, kind = self._criteria.order, order_unmet.kind
        if order and 1 < order.hosts > found:
            message = f"Hosts: ordered {order.hosts}, and the folder has snapshots of {found}."
            remedy = "Take a snapshot on each of the others, or ask the provider for them."
            self._findings.append(
                FleetFinding(
                    code=kind.code,
                    severity=kind.effect.severity,
                    hosts=(),
                    gpus=(),
                    message=message,
                    remedy=remedy,
                    actor=kind.actor,
                )
            )

    def add_outliers(self, cohorts: Sequence[NodeGroup]) -> None:
        uncompared = []
        for cohort in cohorts:
            outliers = Outliers(cohort)
            self._findings += (_on(node, finding) for node, finding in outliers.findings)
            self.undecided += (
                UndecidedHosts(hosts=(node.host,) if node else (), reason=reason)
                for node, reason in outliers.doubts
            )
            self.notes += [*outliers.notes, *_other_drivers(cohort)]
            uncompared += [node.host for node in outliers.uncompared]
        if alone := [c.members[0].node.host for c in cohorts if len(c.members) == 1]:
            self._not_tested.append(
                f"the wiring of {some_hosts(alone)} against similar nodes, because there are none"
            )
        kinds = Counter(model for cohort in cohorts for model in cohort.shape.models)
        if split := sorted(model for model, count in kinds.items() if count > 1):
            self.notes.append(
                f"Nodes with {listed(split)} come in several shapes, taken for different hardware. "
                "If they should be alike, add --baseline."
            )
        if uncompared:
            self._not_tested.append(
                f"the speed of {some_hosts(uncompared)} against similar nodes, because that takes "
                f"{FEWEST_TO_COMPARE} on which the same was measured"
            )

    def add_domains(self, domains: Domains) -> None:
        self._findings += domains.findings()
        self.undecided += domains.undecided()
        self.notes += domains.notes()

    def add_network(self, surveys: Sequence[SurveyRecord], nodes: Sequence[Node]) -> None:
        if not surveys:
            self._not_tested.append("the network between hosts (add --mpi --allreduce)")
        for record in surveys:
            if why := self._criteria.why_too_old(record.taken_at):
                self._not_tested.append(f"the network between hosts: the last all-reduce {why}")
            elif record.network:
                paths = {node.file: node.path for node in nodes}
                network = NetworkVerdict(
                    record.network,
                    [host.name for host in record.hosts],
                    [paths.get(host.file) for host in record.hosts],
                    self._criteria.switches,
                )
                ignored = self._criteria.ignore
                self._suspects += (each for code, each in network.suspects if code not in ignored)
                self._findings += network.findings
                self.undecided += network.undecided
                self._not_tested += network.not_tested
                self.notes += network.notes
                self._allreduce += network.results

    def conclude(
        self, directory: Path, nodes: Sequence[Node], cohorts: Sequence[NodeGroup], domains: Domains
    ) -> Fleet:
        criteria = self._criteria
        findings = _one_for_each_cause(f for f in self._findings if f.code not in criteria.ignore)
        statuses = self._statuses(nodes, findings)
        hosts = {s: tuple(sorted(h for h in statuses if statuses[h] == s)) for s in NodeStatus}
        missing = tuple(host for host in criteria.nodes if statuses.get(host) == NodeStatus.MISSING)
        errors, outliers = hosts[NodeStatus.FAILED], hosts[NodeStatus.OUTLIER]
        # What is left open about a host that is to be drained anyway is no longer asked.
        undecided = _one_for_each_reason(self.undecided, leaving_out={*errors, *outliers})
        fails = any(criteria.strict or f.severity == Severity.ERROR for f in findings)
        is_open = bool(undecided or missing)
        sound = {node for node in nodes if statuses[node.host] == NodeStatus.HEALTHY}
        suspects = tuple(dict.fromkeys(self._suspects))
        shared = [each for each in suspects if not each.part.is_of_one_host]
        summary = _summary(len(nodes), len(cohorts), hosts, is_clear=not (findings or is_open))
        summary += f" Look at {listed(shared)}." if shared else ""
        age, is_long_ago = age_in_words(nodes)
        notes = [*self.notes, *self._caveats, *filter(None, [age])]
        report = FleetReport(
            verdict=Verdict.FAIL if fails else Verdict.UNKNOWN if is_open else Verdict.PASS,
            summary=f"{summary} {age}" if is_long_ago else summary,
            nodes=len(nodes),
            failed_hosts=tuple(sorted(errors + outliers)) if criteria.strict else errors,
            outliers=outliers,
            unknown_hosts=hosts[NodeStatus.UNKNOWN],
            missing_hosts=missing,
            findings=findings,
            undecided=undecided,
            cohorts=tuple(
                Cohort(
                    description=cohort.description,
                    hosts=tuple(sorted(member.node.host for member in cohort.members)),
                )
                for cohort in cohorts
            ),
            domains=domains.listed(sound),
            allreduce=self._allreduce,
            not_tested=tuple(dict.fromkeys(self._not_tested)),
            notes=tuple(notes),
            reasons=_reasons(findings),
            suspects=suspects,
        )
        caveats = [*self._caveats, age] if is_long_ago else self._caveats
        return Fleet(directory, report, nodes, statuses, domains.strays, caveats)

    def _statuses(
        self, nodes: Sequence[Node], findings: Sequence[FleetFinding]
    ) -> dict[str, NodeStatus]:
        present, expected = [node.host for node in nodes], self._criteria.nodes
        candidates: dict[NodeStatus, Iterable[str]] = {
            NodeStatus.FAILED: (
                h for f in findings if f.severity == Severity.ERROR for h in f.hosts
            ),
            NodeStatus.OUTLIER: (h for f in findings if f.code in _OUTLIER_CODES for h in f.hosts),
            NodeStatus.UNKNOWN: (host for each in self.undecided for host in each.hosts),
            NodeStatus.MISSING: set(expected) - are_listed(expected, present),
            NodeStatus.HEALTHY: present,
        }
        return {host: status for status in reversed(NodeStatus) for host in candidates[status]}


def _files_and_folders(names: Sequence[str]) -> str:
    counts = Counter("folder" if name.endswith("/") else "file" for name in names)
    return listed(counted(count, what) for what, count in sorted(counts.items()))


def _summary(
    nodes: int, cohorts: int, hosts: Mapping[NodeStatus, Sequence[str]], is_clear: bool
) -> str:
    counts = [
        counted(len(some), status) if status == NodeStatus.OUTLIER else f"{len(some)} {status}"
        for status, some in hosts.items()
        if some and status != NodeStatus.HEALTHY
    ]
    otherwise = "no fault found" if is_clear else "no node is at fault, but see below"
    size = f"{counted(nodes, 'node')} in {counted(cohorts, 'cohort')}"
    return f"{size}: {', '.join(counts) or otherwise}."


def _reasons(findings: Sequence[FleetFinding]) -> dict[str, str]:
    """From each host's gravest finding."""
    reasons: dict[str, str] = {}
    for finding in findings:
        if finding.severity == Severity.ERROR or finding.code in _OUTLIER_CODES:
            where = f" on {briefly_named(finding.gpus)}" if finding.gpus else ""
            text = printable(f"gputopo: {finding.code}{where}: {finding.message}")
            line = textwrap.shorten(text, _LONGEST_REASON, placeholder="...")
            for host in finding.hosts:
                reasons.setdefault(host, line)
    return dict(sorted(reasons.items()))


def _other_drivers(cohort: NodeGroup) -> Iterator[str]:
    hosts = defaultdict(list)
    for node, _ in cohort.members:
        if node.driver_version:
            hosts[node.driver_version].append(node.host)
    versions = sorted(hosts, key=lambda version: (len(hosts[version]), version), reverse=True)
    for version in versions[1:]:
        yield (
            f"The driver is {version} on {listed(hosts[version])}, and {versions[0]} on "
            f"{counted(len(hosts[versions[0]]), 'similar node')}."
        )


def _on(node: Node, finding: Finding) -> FleetFinding:
    return FleetFinding(hosts=(node.host,), **asdict(as_data(finding)))


def _one_for_each_cause(findings: Iterable[FleetFinding]) -> tuple[FleetFinding, ...]:
    hosts: dict[FleetFinding, list[str]] = defaultdict(list)
    for finding in findings:
        hosts[replace(finding, hosts=())] += finding.hosts
    merged = (replace(cause, hosts=tuple(sorted(names))) for cause, names in hosts.items())
    return tuple(sorted(merged, key=lambda f: (list(Severity).index(f.severity), f.code, f.hosts)))


def _one_for_each_reason(
    undecided: Iterable[UndecidedHosts], leaving_out: Collection[str]
) -> tuple[UndecidedHosts, ...]:
    hosts: dict[str, list[str]] = defaultdict(list)
    for each in undecided:
        if (left := [host for host in each.hosts if host not in leaving_out]) or not each.hosts:
            hosts[each.reason] += left
    return tuple(UndecidedHosts(hosts=tuple(sorted(names)), reason=r) for r, names in hosts.items())
