"""Finds a host that is short of a GPU, unless the GPUs in view are only a share of it."""

from collections.abc import Iterator

from gputopo.defects.gpus import GpuMissing
from gputopo.hardware import xids
from gputopo.hardware.catalogue import Form, Wiring
from gputopo.interconnect.pcie import is_path_hidden
from gputopo.interconnect.routes import Routes
from gputopo.reading import Reading, Source
from gputopo.reading.devices import Gpu
from gputopo.reading.events import Event, EventKind
from gputopo.reading.host import HostFacts

_LARGE_BOARD = 8
_SMALL_BOARD = 4


def missing_gpus(routes: Routes) -> Iterator[GpuMissing]:
    reading, count = routes.reading, len(routes.gpus)
    is_listed_whole = reading.allocation is not None and reading.host_count == 1
    if not is_listed_whole or reading.source == Source.SAMPLE or not count:
        return
    facts = reading.host_facts or HostFacts()
    counted = count + len(reading.lost) + len(reading.forbidden)
    are_modules = all(_is_module(routes, gpu) for gpu in routes.gpus)
    if not (are_modules or _lacks_one_partner(routes)):
        # No number of cards is the right one, but a card that did not start is still on the bus.
        fitted = min(facts.gpus_on_bus or 0, facts.gpu_device_files or 0)
        if count == counted < fitted and not _is_share(reading, facts):
            yield GpuMissing(built=fitted)
        return
    is_real_bus = reading.virtualized is False and not any(map(is_path_hidden, routes.gpus))
    on_bus = (facts.gpus_on_bus or 0) if is_real_bus and are_modules else 0  # a slot may be empty
    built = _whole_boards(on_bus)
    # Some hosts without an NVSwitch are built with six GPUs.
    if on_bus >= counted and on_bus < built and (on_bus + 1 == built or routes.on_switch):
        if not reading.lost:  # which is the same GPU, and says more
            yield GpuMissing(built=built, on_bus=on_bus, is_certain=on_bus == count)
        return
    built = _whole_boards(count)
    if counted > count or count < _SMALL_BOARD or count == built or _is_share(reading, facts):
        return
    failures = {e.pci: e for e in reading.events if _is_of_unlisted_gpu(reading, e)}
    has_idle_files = (facts.gpu_device_files or 0) > count
    if count + 1 == built or failures or has_idle_files:  # five or six are a usual size to rent
        is_explained = count + len(failures) >= built
        yield GpuMissing(built=built, event=next(iter(failures.values())) if is_explained else None)


def _whole_boards(count: int) -> int:
    """How many GPUs a host with so many was built with. Up to four may be all that it has."""
    on_last_board = count % _LARGE_BOARD
    if on_last_board > _SMALL_BOARD:
        return count - on_last_board + _LARGE_BOARD
    return _SMALL_BOARD if count + 1 == _SMALL_BOARD else count


def _is_module(routes: Routes, gpu: Gpu) -> bool:
    model, wiring, _ = routes.design(gpu)
    return model.form == Form.SXM or wiring == Wiring.SWITCH


def _lacks_one_partner(routes: Routes) -> bool:
    """In a server, three bridged pairs and a card without links are what is left of four pairs.

    A workstation's board often has just seven slots.
    """
    gpus, model = routes.gpus, routes.model(routes.gpus[0])
    is_for_servers = model.server_card or model.is_sold_linked
    if not (is_for_servers and len(routes.siblings(gpus[0])) == len(gpus) == _LARGE_BOARD - 1):
        return False
    alone = [gpu for gpu in gpus if not routes.is_whole_pair(gpu)]
    cut_by_mig = 2 * sum(1 for gpu in alone if gpu.mig)
    has_pairs = len(alone) < len(gpus)
    return has_pairs and len(alone) <= 1 + cut_by_mig and not any(map(routes.has_links, alone))


def _is_share(reading: Reading, facts: HostFacts) -> bool:
    count = len(reading.gpus)
    if facts.variable("SLURM_GPUS_ON_NODE") == str(count):
        return True
    # A GPU that the driver failed to start keeps its device file, and a withheld one has none.
    if (facts.gpu_device_files or 0) > count:
        return False
    skips_a_minor = any((gpu.minor or 0) >= count for gpu in reading.gpus)
    return skips_a_minor or (facts.gpu_device_files == count < (facts.gpus_on_bus or 0))


def _is_of_unlisted_gpu(reading: Reading, event: Event) -> bool:
    """Whether it is the failure of a GPU that the driver no longer lists."""
    if event.gpus:
        return False
    if event.kind != EventKind.XID:
        return event.kind in (EventKind.GPU_LOST, EventKind.INIT_FAILED)
    is_elsewhere = event.pci is not None and all(gpu.pci for gpu in reading.gpus)
    is_fatal = xids.look_up(event.number, is_switch=False).cause == xids.XidCause.GPU
    return event.number == xids.FALLEN_OFF_THE_BUS or (is_fatal and is_elsewhere)
