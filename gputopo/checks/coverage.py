"""Says what a verdict does not rest on."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from math import comb

from gputopo.checks.rule import CheckRequest, Note, NotTested, Outcomes
from gputopo.checks.throughput import is_of_the_network_only
from gputopo.defects import Undecided, blame
from gputopo.defects.transfers import NvlsBroken
from gputopo.hardware.catalogue import Form
from gputopo.interconnect.expected import expectation, expectation_for, falls_short
from gputopo.interconnect.islands import Pairing
from gputopo.interconnect.sweeps import logged_sweeps
from gputopo.interconnect.transports import shows_nvlink
from gputopo.jobs.transports import is_one_rank_on_each_host
from gputopo.prose import listed, named
from gputopo.reading import Source
from gputopo.reading.devices import Gpu
from gputopo.reading.health import Health
from gputopo.reading.measurement import PEER_TESTS, Measurement, Status, Test, collective_name
from gputopo.reading.nccl import NcclJob, Transport

_NOTHING_MEASURED = "Nothing could be measured, so the speed is unknown."


def unjudged(request: CheckRequest) -> Outcomes:
    doubts = dict.fromkeys([*request.reading.unjudged, request.machine.contradiction])
    yield from map(Undecided, filter(None, doubts))


def gaps(request: CheckRequest) -> Outcomes:
    if request.reading.unjudged and not request.reading.gpus:
        return
    if request.is_of_a_failed_job and request.pairing == Pairing.UNKNOWN:
        return  # the failure already rules out a pass, and the links are not what was asked
    if request.reading.driver_fault:
        yield Undecided("The driver must answer before anything can be checked.")
    elif request.pairing == Pairing.UNKNOWN and not logs_settle_links(request):
        is_named = request.is_set_known and all(gpu.name for gpu in request.gpus)
        needs_matrix = request.gpus and (is_named or request.reading.nccl)
        command = request.words.matrix_command if needs_matrix else None
        yield Undecided(_why_pairing_is_unknown(request), command, names_command=bool(command))
    if is_of_the_network_only(request):
        yield NotTested("the GPUs and their links (run `gputopo check` on the machine)")
    if not request.gpus or is_of_the_network_only(request):
        return
    if unknown := [g.name for g in request.gpus if g.name and not request.machine.model(g).name]:
        yield NotTested(
            f"whether there should be links, and how many: {listed(dict.fromkeys(unknown))} is not "
            "in the catalogue"
        )
    if request.reading.source == Source.TEXT:
        yield NotTested(f"{_not_in_a_paste(request.gpus)} (run `gputopo check` on the machine)")
    allocation = request.reading.allocation
    if allocation is not None and (
        outside := [g for g in request.gpus if g.index not in allocation]
    ):
        yield NotTested(f"your job's own GPUs: its allocation leaves out {listed(outside)}")
    if request.why_unmeasured:
        yield Undecided(request.why_unmeasured, headline=_NOTHING_MEASURED)
    elif not request.measurements:
        where = "" if request.reading.is_probed else " on the machine"
        yield NotTested(f"speed and data integrity (run `gputopo measure`{where})")
    else:
        yield from _never_attempted(request)
    for m in request.measurements:
        if m.status == Status.OK and m.reason and not m.is_logged:
            yield Note(f"The {collective_name(m.test)} failed at first, and {m.reason}")
    by_reason = defaultdict(list)
    explained = [defect.measurement for defect in request.defects(NvlsBroken)]
    for m in request.measurements:
        if m.is_missing and m not in explained:
            by_reason[m.reason].append(m)
    for reason, missing in by_reason.items():
        tests = listed(dict.fromkeys(m.test for m in missing))
        gpus = blame(m.gpus for m in missing)
        where = f" on {named(gpus)}" if len(gpus) < len(request.gpus) else ""
        headline = _what_is_missing(request, missing, where)
        yield Undecided(f"Not measured{where} ({tests}): {reason}", headline=headline)


def _not_in_a_paste(gpus: Sequence[Gpu]) -> str:
    has_pcie = all(gpu.pcie and gpu.pcie.current_width for gpu in gpus)
    of_host = f"the host's {'' if has_pcie else 'PCIe, '}NUMA and settings"
    healths = [gpu.health for gpu in gpus]
    if all(h.slowdowns is not None and h.uncorrectable_errors is not None for h in healths):
        return of_host
    is_partly_read = any(each != Health() for each in healths)
    return f"the {'rest of the ' if is_partly_read else ''}GPUs' health, and {of_host}"


def _what_is_missing(request: CheckRequest, missing: Sequence[Measurement], where: str) -> str:
    if any(m.ended_in_cuda_error for m in missing):
        return f"Transfers{where} end in a CUDA error."
    if not any(m.status == Status.OK for m in request.measurements):
        return _NOTHING_MEASURED
    if all(m.is_collective for m in missing):
        names = listed(dict.fromkeys(collective_name(m.test) for m in missing))
        return f"The {names} could not be measured."
    return f"Some transfers{where} could not be measured."


def _never_attempted(request: CheckRequest) -> Outcomes:
    indices = [gpu.index for gpu in request.gpus]
    attempted = {
        (Test.P2P if m.stands_for_one_way else m.test, frozenset(m.gpus))
        for m in request.measurements
    }
    wanted: dict[Test, list[tuple[int, ...]]] = {
        Test.H2D: [(index,) for index in indices],
        Test.D2H: [(index,) for index in indices],
        Test.P2P: list(combinations(indices, 2)),
        Test.ALLREDUCE: [tuple(indices)] if len(indices) > 1 else [],
    }
    gaps = []
    for test, sets in wanted.items():
        if missing := sum((test, frozenset(gpus)) not in attempted for gpus in sets):
            gaps.append(str(test) if missing == len(sets) else f"{test} ({missing} of {len(sets)})")
    if gaps:
        yield NotTested(f"speed and data integrity of {listed(gaps)}")


def _why_pairing_is_unknown(request: CheckRequest) -> str:
    reading, command = request.reading, request.words.matrix_command
    if reading.source == Source.TEXT and (request.gpus or not request.gpus_were_named):
        if (job := reading.nccl) and not reading.measurements:
            return f"{_what_the_debug_log_lacks(request, job)} Add the output of `{command}`."
        if reading.measurements:
            is_named = all(gpu.name for gpu in request.gpus)
            return (
                "The log's figures do not show that every GPU is linked. Add the output of "
                f"`{command}`{'' if is_named else ', or name the GPUs with --model'}."
            )
        return (
            f"The input does not show which GPU is linked to which. Add the output of `{command}`."
        )
    if request.gpus:
        return (
            "The driver tells neither where the links end nor whether peer access over them works. "
            f"Try `{command} | gputopo check -`."
        )
    if request.gpus_were_named:
        return "No usable GPU was named. Name some, or leave the list out."
    if reading.gpus and request.is_set_known and reading.visible_devices is not None:
        return f"The setting {reading.visible_devices} leaves no GPU. Unset it, or add --gpus."
    return reading.problems[-1] if reading.problems else "The driver lists no GPU. Ask for one."


def _what_the_debug_log_lacks(request: CheckRequest, job: NcclJob) -> str:
    if shows_nvlink(request.machine, job):
        return "The log does not show all the GPUs of a host, which a requirement needs."
    if job.by(Transport.SHARED_MEMORY):
        return (
            f"{job.library} uses shared memory between some GPUs. That is normal without NVLink, "
            "and the log does not show whether they have it."
        )
    if job.by(Transport.P2P):
        return f"{job.library} uses peer access, and the log does not show NVLink under all of it."
    return "The log shows neither peer access nor shared memory between the GPUs of a host."


def logs_settle_links(request: CheckRequest) -> bool:
    return (
        is_of_the_network_only(request)
        or speeds_confirm_links(request)
        or debug_log_confirms_links(request)
        or pcie_at_normal_speed(request) is not None
    )


def debug_log_confirms_links(request: CheckRequest) -> bool:
    job, is_asked = request.reading.nccl, request.require or request.count
    if job is None or request.pairing != Pairing.UNKNOWN or (is_asked and not request.is_set_known):
        return False
    return is_one_rank_on_each_host(job) or shows_nvlink(request.machine, job)


def pcie_at_normal_speed(request: CheckRequest) -> Measurement | None:
    """The slowest figure, where cards that often have no bridge all ran at PCIe's usual speed."""
    machine, gpus = request.machine, request.gpus
    if len(gpus) < 2 or any(machine.model(gpu).form != Form.BRIDGEABLE for gpu in gpus):
        return None
    figures = [m for m in request.measurements if m.test in PEER_TESTS and m.saturates_link]
    if len({frozenset(m.gpus) for m in figures}) < comb(len(gpus), 2):
        figures = [s.last for s in logged_sweeps(machine) if set(s.last.gpus) == request.indices]
    is_pcie = all(each.assumed and not each.link.linked for each in machine.routes_among(gpus))
    is_normal = all(_is_in_range(request, m) for m in figures)
    return (
        min(figures, key=lambda m: m.gb_per_s or 0) if figures and is_pcie and is_normal else None
    )


def _is_in_range(request: CheckRequest, m: Measurement) -> bool:
    expected = expectation_for(request.machine, m)
    if expected is None or falls_short(request.machine, m):
        return False
    # A bridge that a setting keeps NCCL off, or that a middle size cannot fill, looks like PCIe.
    return not m.is_collective or (not m.caveat and (m.gb_per_s or 0) <= expected.high)


def speeds_confirm_links(request: CheckRequest) -> bool:
    """Whether every GPU has an assumed link inside the set, and a figure that tests it."""
    machine, reading = request.machine, request.reading
    if not reading.assumed_links:
        return False
    best: dict[tuple[Test, tuple[int, ...]], float] = {}
    for m in request.measurements:
        if m.is_standard_test and m.status == Status.OK and len(m.gpus) > 1:
            # A small transfer proves nothing, unless it already has the speed of a large one.
            figure = float("inf") if m.is_judged else m.gb_per_s or 0
            best[m.test, m.gpus] = max(best.get((m.test, m.gpus), 0), figure)
    tested: set[int] = set()
    for (test, indices), figure in best.items():
        gpus = [reading.gpus_by_index[index] for index in indices]
        expected = expectation(machine, test, gpus)
        if expected and not expected.is_range and figure >= expected.low:
            tested.update(indices)
    return bool(tested) and len(tested) == len(request.gpus)
