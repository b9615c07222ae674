"""The first line of a report: its worst fault, or else how the GPUs are linked."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputopo.checks.coverage import (
    debug_log_confirms_links,
    logs_settle_links,
    pcie_at_normal_speed,
    speeds_confirm_links,
)
from gputopo.checks.findings import Finding
from gputopo.checks.rule import CheckRequest
from gputopo.checks.throughput import is_of_the_network_only
from gputopo.defects import Severity, Undecided
from gputopo.defects.network import RdmaThroughHost
from gputopo.defects.pairing import LinksAbsent, LinkStates, Unpaired
from gputopo.hardware.catalogue import Wiring
from gputopo.interconnect.expected import expectation, expectation_for
from gputopo.interconnect.islands import Pairing
from gputopo.interconnect.pcie import slowest_pcie_limit
from gputopo.jobs import Outcome
from gputopo.jobs.transports import (
    is_on_one_host,
    uses_sockets_between_hosts,
)
from gputopo.prose import (
    briefly_named,
    counted,
    counted_gpus,
    describe_throughput,
    listed,
    nic_state,
    rate,
    shared_model,
)
from gputopo.reading.measurement import Measurement, Test
from gputopo.reading.nccl import NETWORK_TRANSPORTS, NcclJob, Transport

_TRANSFERS = {Test.H2D: "host copy", Test.P2P: "peer copy", Test.ALLREDUCE: "all-reduce"}
_NOT_SETTLED = "Cannot tell whether these GPUs are healthy."


class Openings(NamedTuple):
    """What a report may open with, where it has no fault."""

    links: str
    all_clear: str
    are_links_open: bool


def openings(request: CheckRequest) -> Openings:
    links = _links_in_words(request)
    are_open = request.pairing == Pairing.UNKNOWN and not logs_settle_links(request)
    return Openings(links, _over_pcie(request) or links, are_open)


def first_line(
    request: CheckRequest,
    said: Openings,
    findings: Sequence[Finding],
    undecided: Sequence[Undecided],
    ignored: Sequence[Finding],
) -> str:
    """Good news about the links must not hide a fault, or a question that is open."""
    open_question = next(filter(None, (each.headline for each in undecided)), None)
    if faults := [each for each in findings if each.severity != Severity.INFO]:
        parts = [faults[0].headline]
        if len(faults) > 1:
            parts.append(f"({counted(len(faults) - 1, 'more finding')})")
        if open_question and faults[0].severity == Severity.WARNING:
            parts.append(open_question)  # the warning alone would not explain the verdict
        return " ".join(parts)
    ignored_count = sum(each.severity != Severity.INFO for each in ignored)
    if undecided:
        has_logged_error = bool(undecided[0].headline) and bool(request.assessment.errors)
        if said.are_links_open and not has_logged_error:
            return said.links
        return open_question or (said.links if ignored_count else _NOT_SETTLED)
    if ignored_count:
        return f"Nothing is wrong, apart from {counted(ignored_count, 'finding')} that you ignore."
    return said.all_clear


def _links_in_words(request: CheckRequest) -> str:
    if request.reading.driver_fault:
        return "No GPU can be reached, so no link was checked."
    if is_of_the_network_only(request):
        slowest = min(request.reading.throughputs, key=lambda each: each.one_way_gb_per_s)
        return f"{describe_throughput(slowest)}."
    job = request.reading.nccl
    is_all_there_is = request.pairing == Pairing.UNKNOWN and not speeds_confirm_links(request)
    if job and job.connections and is_all_there_is:
        return _job_in_words(request, job)
    run = request.machine.job
    has_finished = run is not None and run.outcome == Outcome.FINISHED
    if run and (not request.reading.gpus or (has_finished and not request.is_set_known)):
        ended = "The job finished" if has_finished else "The log shows no failure of the job"
        return f"{ended}, and nothing shows how its GPUs are linked."
    if request.reading.nics and not request.reading.gpus:
        states = Counter(map(nic_state, request.reading.nics))
        ports = listed(f"{counted(count, 'port')} {state}" for state, count in states.items())
        return f"The input shows {ports}, and no GPU."
    if not request.is_set_known:
        return "Cannot tell which GPUs you have, or whether they are linked."
    if not request.gpus:
        return "No GPU is available, so there are no links to check."
    size, gpus = len(request.gpus), counted_gpus(request.gpus)
    unread = [each for each in request.defects(LinksAbsent) if each.states == LinkStates.UNREAD]
    machine, link = request.machine, request.words.link
    routes = machine.routes_among(request.gpus) if request.reading.assumed_links else []
    if speeds_confirm_links(request):
        where = "between" if all(route.link.linked for route in routes) else "between some pairs of"
        is_proven = request.pairing != Pairing.UNKNOWN
        how = "shown by their speed" if is_proven else "assumed from the model, not seen"
        return f"{link} {where} your {gpus} is {how}."
    if m := pcie_at_normal_speed(request):
        # Bridged pairs within a larger set would not show in the speed of a collective.
        use = "are not all joined by" if len(m.gpus) > 2 else "use no"
        return f"Your {gpus} {use} {link}."
    match request.pairing:
        case Pairing.SINGLE:
            return f"You have one {shared_model(request.gpus)}GPU, so there is no pair to link."
        case Pairing.FULL if size == 2:
            return f"Your {gpus} are {link}-paired."
        case Pairing.FULL:
            return f"Your {gpus} are all linked to each other by {link}."
        case Pairing.CONNECTED:
            return f"Your {gpus} are linked by {link}, some only indirectly."
        case Pairing.ISLANDS:
            return f"Your {gpus} are {link}-paired, in {len(request.islands)} separate islands."
        case Pairing.PARTIAL:
            return _partly_paired(request, gpus)
        case Pairing.NONE if all(machine.design(gpu).wiring == Wiring.PCIE for gpu in request.gpus):
            return f"Your {gpus} have no {link} by design, and use PCIe."
        case Pairing.NONE if _is_explained_by_mig(request):
            return f"Your {gpus} use PCIe, because MIG switches {link} off."
        case Pairing.NONE if len(unread) == size:
            return f"There is no {link} between your {gpus}."
        case Pairing.NONE:
            return f"Your {gpus} are not {link}-paired."
    return f"Cannot tell whether your {gpus} are linked by {link}."


def _over_pcie(request: CheckRequest) -> str | None:
    """The path and its speed, for cards that have no other."""
    machine, gpus = request.machine, request.gpus
    is_unlinked = request.pairing in (Pairing.SINGLE, Pairing.NONE) or pcie_at_normal_speed(request)
    are_cards = not any(gpu.mig or machine.model(gpu).is_always_wired for gpu in gpus)
    limit = slowest_pcie_limit(machine, gpus) if is_unlinked and are_cards else None
    if limit is None or request.reading.driver_fault:
        return None
    who, test = f"Your {counted_gpus(gpus)} use", Test.ALLREDUCE
    if len(gpus) == 1:
        who, test = f"Your {shared_model(gpus)}GPU uses", Test.H2D
    slot = f"Gen{limit.generation} x{limit.width}"
    path, assumption = ("PCIe", f" at {slot}") if limit.is_assumed else (f"PCIe {slot}", "")
    if (m := _telling_figure(request, test)) and (expected := expectation_for(machine, m)):
        speed = f"the {_TRANSFERS[m.test]} ran at {rate(m.gb_per_s)} GB/s"
        return f"{who} {path}; {speed}, and {rate(expected.typical)} is typical{assumption}."
    if expected := expectation(machine, test, gpus):
        speed = f"{expected.typical:.2g} GB/s {'host copies' if len(gpus) == 1 else 'all-reduces'}"
        return f"{who} {path}; expect {speed}{assumption}."
    return None


def _telling_figure(request: CheckRequest, test: Test) -> Measurement | None:
    """That test on the whole set at its largest size, or else the slowest peer copy."""
    judged = [m for m in request.measurements if m.is_judged]
    if runs := [m for m in judged if m.test == test and set(m.gpus) == request.indices]:
        return max(runs, key=lambda m: m.size_bytes or 0)
    copies = (m for m in judged if m.test == Test.P2P)
    return min(copies, key=lambda m: m.gb_per_s or 0, default=None)


def _partly_paired(request: CheckRequest, gpus: str) -> str:
    alone = [island[0] for island in request.islands if len(island) == 1]
    who, link = briefly_named([gpu.index for gpu in alone]), request.words.link
    has, is_ = ("has", "is") if len(alone) == 1 else ("have", "are")
    if all(request.machine.design(gpu).wiring == Wiring.PCIE for gpu in alone):
        return f"{who} {has} no {link} by design, and your other GPUs are {link}-paired."
    if _is_explained_by_mig(request):
        return f"MIG leaves {who} without {link}, and your other GPUs are {link}-paired."
    if request.assessment.odd_one is not None:
        return f"You have an odd number of bridged GPUs, so {who} has no partner."
    return f"Of your {gpus}, {who} {is_} not {link}-paired."


def _is_explained_by_mig(request: CheckRequest) -> bool:
    has_other_cause = any(isinstance(d, Unpaired | LinksAbsent) for d in request.assessment.defects)
    return any(gpu.mig for gpu in request.gpus) and not has_other_cause


def _job_in_words(request: CheckRequest, job: NcclJob) -> str:
    link = request.words.link
    is_direct = not job.by(Transport.SHARED_MEMORY) and job.by(Transport.P2P)
    inside = link if is_direct and debug_log_confirms_links(request) else "peer access"
    names = {Transport.P2P: inside, Transport.SHARED_MEMORY: "shared memory"}
    ways = [name for transport, name in names.items() if job.by(transport)]
    remote = job.by(*NETWORK_TRANSPORTS)
    is_direct_rdma = any(each.has_gpudirect for each in remote) and not request.defects(
        RdmaThroughHost
    )
    between = listed(dict.fromkeys(each.via.split("/")[1] for each in remote if "/" in each.via))
    if is_on_one_host(job):
        ways, between = [*ways, *filter(None, [between])], ""
    elif uses_sockets_between_hosts(job):
        between = "TCP sockets"
    elif between and is_direct_rdma:
        between += " with GPUDirect RDMA"
    parts = [ways and f"{listed(ways)} inside a host", between and f"{between} between hosts"]
    return f"{job.library} uses {', and '.join(str(part) for part in parts if part)}."
