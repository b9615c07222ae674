"""Reaches the verdict on a set of GPUs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gputopo.checks import between_hosts
from gputopo.checks.allocation import occupied_gpus, requirement_unmet
from gputopo.checks.codes import CODES, known_code
from gputopo.checks.coverage import gaps, logs_settle_links, unjudged
from gputopo.checks.findings import CheckResult, Finding, Verdict
from gputopo.checks.job import job_remarks, job_report
from gputopo.checks.logged import unexplained
from gputopo.checks.nccl import debug_log_remarks
from gputopo.checks.order import order_lines, order_unmet
from gputopo.checks.rule import (
    COLLECT,
    MEASURE,
    CheckRequest,
    Judge,
    Note,
    NotTested,
    Outcomes,
)
from gputopo.checks.speed import speed_on_one_host
from gputopo.checks.summary import Openings, first_line, openings
from gputopo.checks.throughput import throughput_remarks
from gputopo.checks.unread import unread_links, unread_parts
from gputopo.checks.wording import finding, outcomes
from gputopo.defects import Effect, Fault, Severity, Undecided
from gputopo.defects.pairing import LinksAbsent, Unpaired
from gputopo.hardware.descriptions import Description
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Pairing, requirement
from gputopo.jobs.signs import Cause
from gputopo.placement.selection import positive
from gputopo.prose import listed
from gputopo.reading.lookup import GpuRefs, as_list, find_gpus, lost_among

_ORDER = {code: place for place, code in enumerate(CODES)}
ABOUT_PAIRING = (Unpaired.kind.code, LinksAbsent.kind.code)


def check_machine(
    machine: Interconnect,
    gpus: GpuRefs | None = None,
    require: str | None = None,
    count: int | None = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    baseline: Interconnect | None = None,
    order: Description | None = None,
    why_unmeasured: str | None = None,
) -> CheckResult:
    ignored = {known_code(code) for code in ([ignore] if isinstance(ignore, str) else ignore)}
    reading = machine.reading
    named = None if gpus is None else as_list(gpus)
    allocated_lost = {gpu.index for gpu in reading.lost if gpu.allocated}
    request = CheckRequest(
        machine=machine,
        gpus=find_gpus(reading, named, skip_lost=True),
        lost=frozenset(allocated_lost if named is None else lost_among(reading, named)),
        gpus_were_named=named is not None,
        require=requirement(require),
        count=None if count is None else positive(count, "GPU count"),
        baseline=baseline,
        order=order,
        why_unmeasured=why_unmeasured,
    )
    scope = _RUN_BETWEEN_HOSTS if reading.host_count > 1 else _ONE_MACHINE
    said = list(outcomes(request))
    faults = [(kind, each) for kind, each in said if isinstance(each, Fault)]
    found = [finding(request, kind, fault) for kind, fault in faults]
    lines = order_lines(request)
    is_other = any(line.subject == "Model" and line.is_met is False for line in lines)
    kept = (each for each in found if each.code not in ignored)
    findings = sorted(kept, key=lambda each: _importance(each, is_other))
    # Ignoring a finding accepts it, but does not show how the GPUs are linked.
    accepted = ignored.difference(ABOUT_PAIRING)
    remarks = [
        *(remark for remarks_on in scope.remarks for remark in remarks_on(request)),
        *_doubts_of_unmatched_outputs(request),
        *(fault.doubt for kind, fault in faults if kind.code not in accepted),
        *(outcome for _, outcome in said),
    ]
    undecided = [remark for remark in remarks if isinstance(remark, Undecided)]
    failing = (Severity.ERROR, Severity.WARNING) if strict else (Severity.ERROR,)
    failed = [finding.code for finding in findings if finding.severity in failing]
    opening, dropped = scope.openings(request), [each for each in found if each.code in ignored]
    summary = first_line(request, opening, findings, undecided, dropped)
    is_wiring_news = not (failed or summary == opening.links or _tell_pairing(request, findings))
    job = job_report(machine.job) if machine.job else None
    if job and job.cause and not failed:  # a job that failed never passes, whatever is ignored
        undecided.insert(0, Undecided(job.headline, MEASURE, names_command=True))
    if job and job.cause and (job.blames_the_machine or not failed):
        summary, is_wiring_news = job.headline, not failed and request.pairing != Pairing.UNKNOWN
    is_settled = failed or not undecided or (job and job.cause not in (None, Cause.UNKNOWN))
    command = None if is_settled else scope.next_command(request, undecided)
    return CheckResult(
        verdict=Verdict.FAIL if failed else Verdict.UNKNOWN if undecided else Verdict.PASS,
        pairing=request.pairing,
        summary=summary,
        links=opening.links if is_wiring_news else "",
        gpus=tuple(gpu.index for gpu in request.gpus),
        findings=tuple(findings),
        undecided=tuple(dict.fromkeys(each.reason for each in undecided)),
        not_tested=_by_cause(each for each in remarks if isinstance(each, NotTested)),
        problems=(*reading.problems, *(r.text for r in remarks if isinstance(r, Note))),
        sample_name=reading.sample_name,
        inputs=reading.inputs,
        next_command=command,
        job=job,
        order=tuple(lines),
        is_next_command_said=any(u.names_command and u.command == command for u in undecided),
    )


def _importance(finding: Finding, is_other_machine: bool) -> tuple[int, bool, bool, bool, int]:
    """A report leads with its first finding. An unmet requirement follows from the others."""
    return (
        list(Severity).index(finding.severity),
        finding.code == requirement_unmet.kind.code,
        finding.effect != Effect.BREAKS,
        not is_other_machine or finding.code != order_unmet.kind.code,
        _ORDER[finding.code],
    )


def _tell_pairing(request: CheckRequest, findings: Sequence[Finding]) -> bool:
    """Whether the findings leave nothing to say of how the set is linked."""
    faults = [each for each in findings if each.severity != Severity.INFO]
    if request.pairing == Pairing.UNKNOWN and not logs_settle_links(request):
        return bool(faults)
    return any(f.code in ABOUT_PAIRING and len(f.gpus) == len(request.gpus) for f in faults)


def _by_cause(gaps: Iterable[NotTested]) -> tuple[str, ...]:
    groups = defaultdict(list)
    for gap in dict.fromkeys(gaps):
        groups[gap.because, None if gap.because else gap.subject].append(gap.subject)
    return tuple(
        listed(subjects) + (f": {because}" if because else "")
        for (because, _), subjects in groups.items()
    )


def _doubts_of_unmatched_outputs(request: CheckRequest) -> Outcomes:
    for machine in request.machine.unmatched:
        if not machine.reading.measurements:
            alone = CheckRequest.for_all_of(machine)
            remarks = (*unread_parts(alone), *debug_log_remarks(alone))
            yield from (each for each in remarks if isinstance(each, Undecided))


def _next_command(request: CheckRequest, undecided: Sequence[Undecided]) -> str:
    """Where several are needed, the one that does the work of the others."""
    reading = request.reading
    has_benchmark = reading.measurements or any(part.measurements for part in reading.unmatched)
    usual = request.words.list_command if reading.is_probed else COLLECT
    if has_benchmark or request.why_unmeasured:
        usual = MEASURE
    commands = list(dict.fromkeys(each.command or usual for each in undecided))
    if len(commands) == 1:
        return commands[0]
    return MEASURE if has_benchmark or MEASURE in commands else COLLECT


class _Scope(NamedTuple):
    """What is judged, apart from the defects."""

    remarks: tuple[Judge, ...]
    openings: Callable[[CheckRequest], Openings]
    next_command: Callable[[CheckRequest, Sequence[Undecided]], str]


_FIRST = (job_remarks, unexplained, unjudged)
_OF_LOGS = (throughput_remarks, debug_log_remarks)
_ONE_MACHINE = _Scope(
    (*_FIRST, gaps, speed_on_one_host, *_OF_LOGS, unread_links, unread_parts, occupied_gpus),
    openings,
    _next_command,
)
_RUN_BETWEEN_HOSTS = _Scope(
    (*_FIRST, between_hosts.speed, *_OF_LOGS, unread_parts),
    between_hosts.openings,
    between_hosts.next_command,
)
