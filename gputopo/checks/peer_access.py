"""Rules on peer access over PCIe."""

from itertools import combinations

from gputopo.checks.rule import CheckRequest, Note, NotTested, Outcomes, rule
from gputopo.defects import Actor, Effect, Fault, Kind
from gputopo.interconnect.islands import Pairing
from gputopo.placement.choice import NoFitError
from gputopo.placement.selection import select_gpus
from gputopo.prose import describe_pairs, index_list, listed
from gputopo.reading.devices import Gpu, Iommu
from gputopo.reading.links import SWITCH_LEVELS
from gputopo.reading.measurement import Status

_MOST_GPUS_FOR_A_SUGGESTION = 16


@rule(
    Kind(
        "p2p-unverified",
        Effect.MAY_BE_MEANT,
        "Peer copies over PCIe on $gpus may hang or corrupt data.",
    )
)
def p2p_unverified(request: CheckRequest) -> Outcomes:
    """Peer access over PCIe is advertised under a translating IOMMU or ACS, and was not measured.

    Such copies can hang or silently deliver wrong data. `--measure` verifies them.

    It does not fire where NVLink joins the whole set. Without a translating IOMMU, it also does not
    fire where ACS cannot be read, or where ACS is on only at a root port, which peers behind one
    switch never cross.
    """
    is_probed = request.reading.is_probed
    redirected = [g for g in request.shown_gpus if any(h.acs_redirects for h in g.pcie_path[1:-1])]
    if redirected and not is_probed:
        yield Note(
            f"ACS redirects traffic at the PCIe switch above {listed(redirected)}. That slows or "
            "breaks GPUDirect RDMA and peer copies over PCIe, and leaves NVLink alone."
        )
    if request.pairing in (Pairing.FULL, Pairing.CONNECTED):
        return
    tried = {
        frozenset(m.gpus)
        for m in request.measurements
        if m.is_between_peers
        and not m.peer_access_off
        and m.status not in (Status.SKIPPED, Status.ERROR)
    }
    risks, unread = {}, set()
    for a, b in combinations(request.gpus, 2):
        link = request.reading.between(a, b)
        # A paste seldom has the table of peer access, which server cards offer.
        is_likely = not is_probed and link.linked is False and request.machine.model(a).server_card
        has_access = is_likely if link.peer_access is None else link.peer_access
        if link.linked or not has_access or {a.index, b.index} in tried:
            continue
        is_behind_switch = link.pcie_level in SWITCH_LEVELS
        acs = {
            hop.acs_redirects for gpu in (a, b) for hop in gpu.pcie_path[1:-1] if is_behind_switch
        }
        if Iommu.TRANSLATING in (a.iommu, b.iommu):
            risks[a.index, b.index] = "a translating IOMMU"
        elif True in acs:
            risks[a.index, b.index] = "ACS on a PCIe switch"
        else:
            unread |= {"the IOMMU's mode"} if None in (a.iommu, b.iommu) else set()
            unread |= {"ACS (it needs root)"} if None in acs else set()
    if risks:
        yield Fault(
            {index for pair in risks for index in pair},
            f"Peer access over PCIe is advertised {describe_pairs(risks)}, under "
            f"{listed(dict.fromkeys(risks.values()))}. Such copies can hang or corrupt data.",
            "Run `gputopo check --measure`, which verifies them.",
            Actor.JOB,
        )
    elif unread and is_probed:
        yield NotTested(f"the safety of PCIe peer copies: cannot read {listed(sorted(unread))}")


@rule(Kind("p2p-unavailable", Effect.NONE, "Some of the GPUs have no peer access."))
def p2p_unavailable(request: CheckRequest) -> Outcomes:
    """Some pairs have no peer access, so their copies are staged through host memory.

    That is normal for GeForce cards, and between sockets on some hosts. The finding suggests a
    subset that has peer access, if there is one.
    """
    if pairs := _pairs_without_access(request):
        yield Fault(
            {gpu.index for pair in pairs for gpu in pair},
            f"There is no peer access {describe_pairs((a.index, b.index) for a, b in pairs)}, so "
            "copies go through host memory.",
            _subset_with_access(request),
            Actor.JOB,
        )


def _pairs_without_access(request: CheckRequest) -> list[tuple[Gpu, Gpu]]:
    """Those for which no other finding gives the cause."""
    machine = request.machine
    if any(gpu.mig for gpu in request.gpus):
        return []
    return [
        (a, b)
        for a, b in combinations(
            (gpu for gpu in request.gpus if gpu.index not in machine.cut_off), 2
        )
        if request.reading.between(a, b).peer_access is False and machine.route(a, b).usable
    ]


def _subset_with_access(request: CheckRequest) -> str:
    for size in range(min(len(request.gpus) - 1, _MOST_GPUS_FOR_A_SUGGESTION), 1, -1):
        try:
            choice = select_gpus(request.machine, size, available=request.gpus, require="p2p")
        except NoFitError:
            continue
        return f"If fewer GPUs will do, GPUs {index_list(choice.gpus)} have peer access."
    return "Keep traffic between GPUs low, or use GPUs that have peer access."
