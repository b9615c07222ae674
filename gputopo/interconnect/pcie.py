"""The PCIe link that a GPU should have, and where it falls short of that.

An input may show only part of the link.

- For a paste, the model's own generation and lanes are assumed. `low` allows for one generation
  less, unless a sibling GPU was measured faster than that.
- A virtual machine hides the links between the GPU and the CPU, so there too `low` allows for one
  generation less.
- Where sysfs shows a slower hop above the GPU, `low` follows that hop.
- Where sysfs lacks the slot's width, a server GPU should have at least 8 lanes, and an SXM or NVL
  GPU as many as the others of its model. On other cards, the present width is taken to be by
  design.
- Where peer access is unknown, `low` does not assume it. `typical` does, except for a collective on
  GeForce cards.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.defects import Defect
from gputopo.defects.host_links import PcieNarrow, PcieSlow, SlowSlot
from gputopo.hardware.cards import FULL_WIDTH, lanes_of
from gputopo.hardware.catalogue import Form, GpuModel
from gputopo.hardware.rates import pcie_rate
from gputopo.interconnect.routes import Routes
from gputopo.reading.devices import Gpu, Pcie, PcieHop, Vendor
from gputopo.reading.links import LinkKind
from gputopo.reading.measurement import SMALLEST_JUDGED_BYTES, Measurement, Status

_NARROWEST_SERVER_SLOT = 8
_FAR_TOO_NARROW = 4  # times. That is worth a warning even if the slot is built so.

_OLDEST_SERVER_GENERATION = 3


class PcieLimit(NamedTuple):
    generation: int
    width: int
    nominal: float
    least_nominal: float  # the nominal rate of the slowest host that the facts allow
    description: str
    is_assumed: bool  # the input does not show the slot


class Slot(NamedTuple):
    """A PCIe link at its best. None is what the input does not show."""

    generation: int | None
    width: int | None

    @property
    def gb_per_s(self) -> float:
        return pcie_rate(self.generation, self.width) or 0


def slot_of(routes: Routes, gpu: Gpu) -> Slot | None:
    """The link that it has with its slot, whether or not that is as it was built."""
    if gpu.pcie is None or not uses_pcie(gpu):
        return None
    pcie = gpu.pcie
    built = pcie.expected_width if pcie.slot_width else None
    may_be_asleep = routes.model(gpu).mobile or idles_narrow(routes, gpu)
    is_awake = not may_be_asleep or pcie.current_width == pcie.width
    width = (pcie.current_width if is_awake else None) or built
    # A link that is at the card's own generation shows that the slot is no older.
    own = pcie.gpu_generation or routes.model(gpu).pcie
    return Slot(pcie.generation or (own if pcie.current_generation == own else None), width)


def share_of_card(routes: Routes, gpu: Gpu) -> SlowSlot | None:
    """How much of the card's own PCIe rate its slot, and the way above it, leave it."""
    slot, pcie, model = slot_of(routes, gpu), gpu.pcie or Pcie(), routes.model(gpu)
    own_lanes = next((lower.max_width for _, lower in gpu.pcie_links), None)
    own = Slot(pcie.gpu_generation or model.pcie, own_lanes or lanes_of(gpu.name) or pcie.width)
    if slot is None or not (own.generation and own.width):
        return None
    width = slot.width or own.width
    # A POWER9 gives its modules two lanes, and NVLinks that not every source can tell from others.
    if model.form == Form.SXM and model.nvlink in (1, 2) and width <= 2:
        return None
    link = Slot(min(slot.generation or own.generation, own.generation), min(width, own.width))
    if not link.gb_per_s or not own.gb_per_s:
        return None
    return SlowSlot(
        gpus=(gpu.index,),
        link=f"Gen{link.generation} x{link.width}",
        own=f"Gen{own.generation} x{own.width}",
        gb_per_s=min(link.gb_per_s, pcie.uplink_gb_per_s or link.gb_per_s),
        own_gb_per_s=own.gb_per_s,
        is_above=(pcie.uplink_gb_per_s or link.gb_per_s) < link.gb_per_s,
    )


def pcie_limit(routes: Routes, gpu: Gpu) -> PcieLimit | None:
    pcie, known_width = gpu.pcie or Pcie(), _slot_width(routes, gpu)
    generation = pcie.generation or pcie.gpu_generation or routes.model(gpu).pcie
    width = known_width or lanes_of(gpu.name) or FULL_WIDTH
    nominal = pcie_rate(generation, width)
    if generation is None or nominal is None:
        return None
    description = f"PCIe {generation} x{width}"
    older = pcie_rate(generation - 1, width) or nominal
    may_be_older = routes.fastest_host_copies.get(gpu.name, 0) <= older
    least = min(nominal, pcie.uplink_gb_per_s or nominal)
    is_assumed = pcie.generation is None or known_width is None
    if is_assumed:
        description += " (assumed from the model)"
        if may_be_older:
            description += ", allowing for an older host"
            least = min(least, older)
    elif routes.reading.virtualized and may_be_older:
        description += ", allowing for a slower hop that the virtual machine hides"
        least = min(least, older)
    elif least < nominal:
        description += ", allowing for a slower hop on the way to the CPU"
    return PcieLimit(generation, width, nominal, least, description, is_assumed)


def slowest_pcie_limit(routes: Routes, gpus: Sequence[Gpu]) -> PcieLimit | None:
    """For traffic that passes the PCIe links of all of these GPUs."""
    # Where the way to the CPU is C2C or NVLink, PCIe's rate says nothing about this path.
    if any(gpu.host_link and gpu.host_link.kind != LinkKind.PCIE for gpu in gpus):
        return None
    limits = [limit for gpu in gpus if (limit := pcie_limit(routes, gpu))]
    if len(limits) < len(gpus):
        return None
    slowest = min(limits, key=lambda limit: limit.nominal)
    return slowest._replace(
        least_nominal=min(limit.least_nominal for limit in limits),
        is_assumed=any(limit.is_assumed for limit in limits),
    )


def _slot_width(routes: Routes, gpu: Gpu) -> int | None:
    """Where sysfs does not give it, as in a virtual machine, the model tells what is plausible."""
    pcie, model = gpu.pcie or Pcie(), routes.model(gpu)
    for upper, lower in gpu.pcie_links[:1]:
        now = lower.current_width or 0
        if _shares_lanes(routes, upper, lower, now) or _may_share_lanes(model, upper, lower, now):
            return now
    if pcie.slot_width or not pcie.current_width:
        return pcie.expected_width
    if model.is_sold_linked:  # its slots are all alike
        width = max(each.pcie.current_width or 0 for each in routes.siblings(gpu) if each.pcie)
    elif model.server_card:
        width = pcie.current_width
    else:
        return pcie.expected_width
    return width if width >= _NARROWEST_SERVER_SLOT else max(width, pcie.width or 0)


def pcie_defects(routes: Routes) -> Iterator[Defect]:
    # A small copy may be over before the link has woken up.
    under_load = defaultdict(list)
    for m in routes.reading.measurements:
        if m.status == Status.OK and (m.size_bytes or 0) >= SMALLEST_JUDGED_BYTES:
            under_load[m.gpus].append(m)
    for gpu in filter(uses_pcie, routes.gpus):
        loaded = under_load[gpu.index,]
        yield from _slow_links(gpu, loaded)
        narrow = [] if idles_narrow(routes, gpu) else list(_narrow_links(routes, gpu, loaded))
        slot = share_of_card(routes, gpu)
        yield from (replace(each, slot=None if each.hop else slot) for each in narrow)
        if slot and slot.is_far_too_slow and not narrow:
            yield slot


def is_path_hidden(gpu: Gpu) -> bool:
    """Whether the input lacks the ports above it, as that of a virtual machine does."""
    return not any(upper.max_width for upper, _ in gpu.pcie_links)


def uses_pcie(gpu: Gpu) -> bool:
    return gpu.host_link is not None and gpu.host_link.kind == LinkKind.PCIE


def idles_narrow(routes: Routes, gpu: Gpu) -> bool:
    """Radeon cards drop lanes at idle."""
    return gpu.vendor == Vendor.AMD and not routes.model(gpu).amd_device_ids


def _slow_links(gpu: Gpu, loaded: Sequence[Measurement]) -> Iterator[PcieSlow]:
    at = (gpu.index,)
    now = max((m.pcie_generation or 0 for m in loaded), default=0)
    if 0 < now < (most := (gpu.pcie and gpu.pcie.generation) or 0):
        is_certain = not is_path_hidden(gpu) or now < _OLDEST_SERVER_GENERATION
        yield PcieSlow(gpus=at, now=now, supported=most, hop=None, is_certain=is_certain)
    for position, (upper, lower) in enumerate(gpu.pcie_uplinks):
        readings = (m.uplink_generations[position : position + 1] for m in loaded)
        now = max((each or 0 for reading in readings for each in reading), default=0)
        if 0 < now < (most := min(upper.max_generation or 0, lower.max_generation or 0)):
            yield PcieSlow(gpus=at, now=now, supported=most, hop=lower.pci)


def _narrow_links(routes: Routes, gpu: Gpu, loaded: Sequence[Measurement]) -> Iterator[PcieNarrow]:
    at, model = (gpu.index,), routes.model(gpu)
    own = max((m.pcie_width or 0 for m in loaded), default=0)
    if gpu.pcie and not gpu.pcie.slot_width:
        now = own or gpu.pcie.current_width or 0
        most = _slot_width(routes, gpu) or 0
        lanes = min(gpu.pcie.width or 0, lanes_of(gpu.name) or FULL_WIDTH)
        if _FAR_TOO_NARROW * now <= lanes and not model.mobile:
            most = max(most, lanes)
        if 0 < now < most:
            # The slots of one board are all alike. Those of cards need not be.
            widths = (each.pcie.current_width or 0 for each in routes.siblings(gpu) if each.pcie)
            is_certain = model.is_always_wired and max(widths) > now
            yield PcieNarrow(gpus=at, now=now, supported=most, hop=None, is_certain=is_certain)
    for position, (upper, lower) in enumerate(gpu.pcie_links):
        now = (0 if position else own) or lower.current_width or 0
        if 0 < now < (most := _lanes(upper, lower)) and not _shares_lanes(
            routes, upper, lower, now
        ):
            may_be_asleep = model.mobile and not own
            yield PcieNarrow(
                gpus=at,
                now=now,
                supported=most,
                hop=lower.pci if position else None,
                is_certain=not (may_be_asleep or _may_share_lanes(model, upper, lower, now)),
            )


def _lanes(upper: PcieHop, lower: PcieHop) -> int:
    return min(upper.max_width or 0, lower.max_width or 0)


def _shares_lanes(routes: Routes, port: PcieHop, lower: PcieHop, width: int) -> bool:
    """A desktop splits one x16 between two slots, whose ports are functions of one device."""
    device = port.pci.rpartition(".")[0]
    return 0 < 2 * width == _lanes(port, lower) and any(
        upper.pci != port.pci and upper.pci.startswith(device) and other.current_width == width
        for gpu in routes.gpus
        for upper, other in gpu.pcie_links
    )


def _may_share_lanes(model: GpuModel, port: PcieHop, lower: PcieHop, width: int) -> bool:
    """It may also give that half to a drive, and we see only the GPUs."""
    is_for_servers = model.server_card or model.is_sold_linked
    return not is_for_servers and 0 < 2 * width == _lanes(port, lower)
