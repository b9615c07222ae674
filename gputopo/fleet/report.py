"""A fleet's report, and its text: the verdict first, then one entry for each cause."""

from collections.abc import Sequence

from gputopo.checks.findings import Finding, Verdict, label
from gputopo.fleet.blame import NetworkPart
from gputopo.prose import briefly_named, byte_size, counted, listed, rate
from gputopo.reading.base import Record, json_text
from gputopo.reading.measurement import Status
from gputopo.render.text import not_tested_text, paragraph, printable, sections

_MOST_HOSTS_NAMED = 4
_MOST_DOMAINS_LISTED = 16


class FleetFinding(Finding, frozen=True, kw_only=True):
    """A `Finding` of one cause, with every host that has it. It has no `headline` or `cost`.

    Attributes:
        hosts: Their names. It is empty where no host could be singled out.
    """

    hosts: tuple[str, ...]


class UndecidedHosts(Record, frozen=True, kw_only=True):
    hosts: tuple[str, ...]
    reason: str


class Cohort(Record, frozen=True, kw_only=True):
    description: str
    hosts: tuple[str, ...]


class Domain(Record, frozen=True, kw_only=True):
    """The hosts that one multi-node NVLink domain joins.

    Attributes:
        cluster_uuid: As `nvidia-smi -q` shows it.
        clique_id: As `nvidia-smi -q` shows it.
        hosts: The names of its hosts.
        sound_gpus: The number of GPUs that a job can be given.
        unsound_gpus: The number of GPUs on hosts that are not healthy.
    """

    cluster_uuid: str
    clique_id: int
    hosts: tuple[str, ...]
    sound_gpus: int
    unsound_gpus: int

    def __str__(self) -> str:
        return f"{self.cluster_uuid}, clique {self.clique_id}"


class AllReduceResult(Record, frozen=True, kw_only=True):
    hosts: tuple[str, ...]
    ranks: int
    size_bytes: int
    status: Status
    gb_per_s: float | None  # measured bus bandwidth
    verified: bool
    reason: str | None
    nics: tuple[str, ...] = ()  # the one NIC of each host, in the trial of a rail


class Suspect(Record, frozen=True, kw_only=True):
    """A part of the network that is to blame.

    Attributes:
        part: `host`, `nic`, `leaf` or `spine`; or `all` for a cause that every host shares.
        name: The name of the host, the NIC or the switch. For `all`, it is a NIC's if only that
            rail is slow.
        hosts: The hosts that have the part, or that it slows. Only a `host` or a `nic` gets its
            host drained.
    """

    part: NetworkPart
    name: str
    hosts: tuple[str, ...]

    def __str__(self) -> str:
        if self.part == NetworkPart.ALL:
            return "a cause that all hosts share" + (
                "" if self.name == "all" else f" on {self.name}"
            )
        if self.part == NetworkPart.NIC:
            return f"the NIC {self.name} of {listed(self.hosts)}"
        return "the spine" if self.name == self.part else f"the {self.part} {self.name}"


class FleetReport(Record, frozen=True, kw_only=True):
    """The verdict on a fleet. It is true only on a pass, and `str()` gives the command's text.

    Attributes:
        verdict: `pass`, `fail` or `unknown`.
        summary: The first line in words.
        nodes: The number of nodes.
        failed_hosts: The hosts that have an error, and with `strict` the outliers too.
        outliers: The hosts without an error that differ from similar nodes, or that have fallen
            out of their NVLink domain.
        unknown_hosts: The hosts that cannot be judged.
        missing_hosts: The expected hosts that have no snapshot.
        reasons: One line for each of `failed_hosts` and `outliers`.
        suspects: The parts of the network that are to blame.
        findings: One entry for each cause.
        undecided: Why hosts cannot be judged. Each entry has `hosts` and `reason`.
        cohorts: The groups of similar nodes. Each has `description` and `hosts`.
        domains: The multi-node NVLink domains.
        allreduce: A survey's all-reduce over all the hosts, and then those in pairs and on rails.
        not_tested: What the verdict does not cover.
        notes: What is worth knowing, and is no fault.
    """

    verdict: Verdict
    summary: str
    nodes: int
    failed_hosts: tuple[str, ...]
    outliers: tuple[str, ...]
    unknown_hosts: tuple[str, ...]
    missing_hosts: tuple[str, ...]
    findings: tuple[FleetFinding, ...]
    undecided: tuple[UndecidedHosts, ...]
    cohorts: tuple[Cohort, ...]
    domains: tuple[Domain, ...]
    allreduce: tuple[AllReduceResult, ...]
    not_tested: tuple[str, ...]
    notes: tuple[str, ...]
    reasons: dict[str, str]
    suspects: tuple[Suspect, ...]

    def __bool__(self) -> bool:
        return self.verdict == Verdict.PASS

    def __str__(self) -> str:
        return _text(self)

    def to_json(self) -> str:
        """What `gputopo fleet --json` prints."""
        return json_text(self)


def _text(report: FleetReport) -> str:
    findings = report.findings
    # A run of findings with one remedy gives it once.
    is_last = [
        n + 1 == len(findings) or findings[n + 1].remedy != finding.remedy
        for n, finding in enumerate(findings)
    ]
    causes = [
        _finding(finding) + (f"\n{paragraph(finding.remedy, '    ')}\n" if last else "")
        for finding, last in zip(findings, is_last, strict=True)
    ]
    unknown = [
        _entry(f"unknown  {listed(each.hosts)}".rstrip(), each.reason) for each in report.undecided
    ]
    if report.missing_hosts:
        unknown.append(_entry(f"missing  {listed(report.missing_hosts)}", "There is no snapshot."))
    groups = [f"Cohort: {c.description} ({some_hosts(c.hosts)})" for c in report.cohorts]
    groups += _domains(report.domains)
    return sections(
        [
            f"{label(report)}  {printable(report.summary)}",
            paragraph(f"Suspects: {listed(report.suspects)}.") if report.suspects else None,
            "\n".join(causes).rstrip(),
            "\n".join(unknown),
            "\n".join(map(paragraph, [*groups, *_all_reduces(report.allreduce)])),
            "\n".join(paragraph(f"Note: {note}") for note in report.notes),
            not_tested_text(report.not_tested),
        ]
    )


def _entry(heading: str, text: str) -> str:
    return f"{paragraph(heading)}\n{paragraph(text, '    ')}"


def _finding(finding: FleetFinding) -> str:
    where = ": ".join(filter(None, [listed(finding.hosts), briefly_named(finding.gpus)]))
    heading = f"{where or 'No single host'}  ({finding.severity}, {finding.code})"
    return _entry(heading, finding.message)


def _domains(domains: Sequence[Domain]) -> list[str]:
    """In a large fleet, only those with an unsound GPU have a line of their own."""
    is_large = len(domains) > _MOST_DOMAINS_LISTED
    shown = [each for each in domains if each.unsound_gpus or not is_large]
    lines = [
        f"NVLink domain: {each} ({some_hosts(each.hosts)}): {each.sound_gpus} sound GPUs, "
        f"{each.unsound_gpus} unsound"
        for each in shown
    ]
    if rest := len(domains) - len(shown):
        lines.append(f"NVLink domains in which every GPU is sound: {rest:,}; --json lists them")
    return lines


def some_hosts(hosts: Sequence[str]) -> str:
    return listed(hosts) if len(hosts) <= _MOST_HOSTS_NAMED else counted(len(hosts), "node")


def _all_reduces(results: Sequence[AllReduceResult]) -> list[str]:
    if not results:
        return []
    # Each survey's results begin with its run over all of its hosts.
    wholes = [results[0]]
    pairs: list[AllReduceResult] = []
    for result in results[1:]:
        is_pair = len(result.hosts) <= 2 and set(result.hosts) <= set(wholes[-1].hosts)
        (pairs if is_pair else wholes).append(result)
    lines = []
    for whole in wholes:
        size, hosts = byte_size(whole.size_bytes), counted(len(whole.hosts), "host")
        outcome = f"{rate(whole.gb_per_s)} GB/s bus bandwidth, sums verified"
        lines.append(
            f"All-reduce of {size} over {hosts} and {counted(whole.ranks, 'GPU')}: "
            f"{outcome if whole.verified else whole.status}"
        )
    for is_rail, what in ((False, "hosts"), (True, "NICs")):
        if rates := [p.gb_per_s for p in pairs if p.gb_per_s and bool(p.nics) == is_rail]:
            span = f"{rate(min(rates))} to {rate(max(rates))} GB/s"
            lines.append(f"All-reduce in {counted(len(rates), 'pair')} of {what}: {span}")
    return lines
