"""Lists the parts of a machine whose state the input does not show, so no defect could."""

from collections import defaultdict
from collections.abc import Callable
from itertools import combinations

from gputopo.checks.order import is_as_ordered
from gputopo.checks.rule import CheckRequest, Note, NotTested, Outcomes
from gputopo.defects import Undecided, at_fault
from gputopo.defects.host_links import PcieNarrow
from gputopo.hardware.catalogue import Wiring
from gputopo.interconnect.gpudirect import (
    OLDEST_KERNEL_WITH_DMA_BUF,
    capable,
    needs_dma_buf,
    why_no_dma_buf,
)
from gputopo.interconnect.nics import rails_of
from gputopo.interconnect.nvlink import is_count_judged
from gputopo.interconnect.pcie import idles_narrow, share_of_card, uses_pcie
from gputopo.interconnect.surroundings import needs_shared_memory
from gputopo.prose import briefly_named, listed
from gputopo.reading.devices import Gpu, Pcie
from gputopo.reading.host import HostFacts
from gputopo.reading.links import LinkKind
from gputopo.reading.nccl import Transport

# What the driver is asked about each GPU, and how it shows that there was no answer.
_QUESTIONS: dict[str, Callable[[Gpu], object]] = {
    "whether a reset is needed": lambda gpu: gpu.health.recovery is None,
    "memory errors": lambda gpu: gpu.health.uncorrectable_errors is None,
    "memory row remaps": lambda gpu: (
        gpu.health.remap_pending is None and gpu.health.uncorrectable_errors is not None
    ),
    "clock slowdowns": lambda gpu: gpu.health.slowdowns is None,
    "the fabric's health": lambda g: g.fabric and g.fabric.ready and g.fabric.faults is None,
    "the C2C links": lambda g: (
        g.host_link and g.host_link.kind == LinkKind.C2C and g.host_link.link_count is None
    ),
}


def unread_parts(request: CheckRequest) -> Outcomes:
    yield from _unplaced_fabric(request)
    if request.reading.is_probed and request.gpus:
        yield from _unanswered(request)
        yield from _nics(request)
        yield from _surroundings(request)
    yield from _pcie_widths(request)
    yield from _gpudirect(request)


def unread_links(request: CheckRequest) -> Outcomes:
    """What a fuller input could have shown to be wrong with the links."""
    machine, words = request.machine, request.words
    gpus = [g for g in request.gpus if not g.mig and machine.design(g).wiring != Wiring.PCIE]
    linked = [gpu for gpu in gpus if machine.has_links(gpu)]
    if any(gpu.nvlinks is None or not gpu.nvlinks.fully_read for gpu in gpus):
        how = "they are unreadable" if request.reading.is_probed else words.get_link_states
        yield NotTested(f"the state and speed of each {words.link} ({how})")
    elif not all(is_count_judged(machine, gpu) for gpu in linked):
        yield NotTested(f"whether an {words.link} is missing: how many there should be is unknown")
    links = request.reading.links_among(linked)
    if any(k.linked and k.peer_access is None and k.nvlink_peer_access is None for k in links):
        yield NotTested(f"whether the driver allows peer access (add `{words.peer_command}`)")
    registered = (g for g in linked if g.index in machine.on_switch and machine.model(g).has_fabric)
    if request.reading.is_probed and any(gpu.fabric is None for gpu in registered):
        yield NotTested("the NVSwitch fabric, whose state was not read")


def _unplaced_fabric(request: CheckRequest) -> Outcomes:
    unplaced = (g for g in request.shown_gpus if request.machine.design(g).wiring is None)
    if any(gpu.fabric and not gpu.fabric.ready and not gpu.name for gpu in unplaced):
        yield Undecided(
            "A GPU has not joined an NVSwitch fabric, which is a fault only if its model needs "
            "one. Add --model.",
            "nvidia-smi -q",
        )


def _unanswered(request: CheckRequest) -> Outcomes:
    def lacks_counters(gpu: Gpu) -> bool:
        return request.machine.has_links(gpu) and (not gpu.nvlinks or gpu.nvlinks.errors is None)

    questions = _QUESTIONS | {f"{request.words.link} error counters": lacks_counters}
    for subject, is_unread in questions.items():
        if gpus := list(filter(is_unread, request.gpus)):
            where = f" on {listed(gpus)}" if len(gpus) < len(request.gpus) else ""
            yield NotTested(f"{subject}{where}", "the driver did not say")


def _nics(request: CheckRequest) -> Outcomes:
    reading = request.reading
    if unread := [nic for nic in reading.nics if nic.active is None]:
        yield NotTested(f"the state of {listed(unread)}, which is not in /sys")
    is_judged = any(adapter.up for rail in rails_of(reading) for adapter in rail.adapters)
    if not is_judged and (idle := [nic for nic in reading.nics if nic.active is False]):
        yield NotTested(f"whether the NICs that are down should be up ({listed(idle)})")


def _surroundings(request: CheckRequest) -> Outcomes:
    reading = request.reading
    if not (reading.allowed_cpu_list and all(gpu.cpu_list for gpu in request.gpus)):
        yield NotTested("NUMA binding: the process's CPUs or a GPU's own are unreadable")
    if reading.host_facts and reading.host_facts.shm_bytes is None:
        pairs = combinations(request.gpus, 2)
        if any(needs_shared_memory(request.machine, a, b) for a, b in pairs):
            yield NotTested("the size of /dev/shm, which is unreadable")


def _pcie_widths(request: CheckRequest) -> Outcomes:
    narrow, unread = at_fault(request.defects(PcieNarrow)), []
    for gpu in filter(uses_pcie, request.gpus):
        is_read = any(upper.max_width and lower.current_width for upper, lower in gpu.pcie_links)
        if idles_narrow(request.machine, gpu):
            yield NotTested("the PCIe width of Radeon cards, which drop lanes at idle")
        elif not is_read and gpu.index not in narrow:
            unread.append(gpu.index)
    if request.reading.is_probed and unread:
        why = "a virtual machine hides it" if request.reading.virtualized else "it is not in /sys"
        yield NotTested(f"the PCIe width of {briefly_named(unread)}", why)
    yield from _slower_slots(request)
    if not request.reading.is_probed:
        yield from _idle_links(request)


def _slower_slots(request: CheckRequest) -> Outcomes:
    """Those that cost too little for a warning. A module has no choice of slot."""
    narrow, alike = at_fault(request.defects(PcieNarrow)), defaultdict(list)
    for gpu in (g for g in request.shown_gpus if not request.machine.model(g).is_always_wired):
        slot = share_of_card(request.machine, gpu)
        is_slower = slot and slot.share < 1 and not slot.is_far_too_slow and gpu.index not in narrow
        if slot and is_slower and not is_as_ordered(request, slot):
            alike[f"{slot.share:.0%} of the card's PCIe rate. {slot.evidence}"].append(gpu.index)
    for said, indices in alike.items():
        yield Note(f"The slot leaves {briefly_named(indices)} {said}")


def _idle_links(request: CheckRequest) -> Outcomes:
    """What a reader of a paste may take for a fault."""
    idle = defaultdict(list)
    for gpu in filter(uses_pcie, request.shown_gpus):
        pcie = gpu.pcie or Pcie()
        if 0 < (pcie.current_generation or 0) < (pcie.generation or pcie.gpu_generation or 0):
            idle[pcie.current_generation].append(gpu.index)
    for now, indices in idle.items():
        speed = f"Gen{now}{' (2.5 GT/s)' if now == 1 else ''}"
        yield Note(f"PCIe is at {speed} on {briefly_named(indices)}, which is normal at idle.")


def _gpudirect(request: CheckRequest) -> Outcomes:
    reading, facts = request.reading, request.reading.host_facts or HostFacts()
    is_logged = reading.nccl and reading.nccl.by(Transport.INFINIBAND, Transport.PLUGIN)
    gpus = capable(request.shown_gpus)
    if is_logged or not gpus or not needs_dma_buf(reading):
        return
    obstacle = next(filter(None, (why_no_dma_buf(reading, gpu) for gpu in gpus)), None)
    is_old_kernel = (facts.kernel_version or (0, 0)) < OLDEST_KERNEL_WITH_DMA_BUF
    if reading.is_amd or facts.has_peer_memory is None:
        yield NotTested("GPUDirect RDMA, whose state was not read")
    elif obstacle and not facts.spans_hosts:
        yield NotTested(
            f"GPUDirect RDMA, which a job across hosts would lack because {obstacle.value}"
        )
    elif not obstacle and (is_old_kernel or not facts.has_open_driver):
        # A vendor may have added it to an older kernel.
        yield NotTested("GPUDirect RDMA: there is no peer memory module, and DMA-BUF is in doubt")
