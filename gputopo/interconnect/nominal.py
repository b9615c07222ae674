"""Fills in what the catalogue knows of a reading's GPUs and links.

A benchmark's log does not show the links, so they are assumed from the model.

- GPUs that are built with a switch, or as a full xGMI mesh, have all their links between every
  pair.
- V100 modules, four GH200, and H200 NVL cards have their usual mesh, if a collective ran on a whole
  board, or clearly faster than PCIe allows.
- Other cards that take a bridge are linked only in the pairs that ran faster than PCIe can. Those
  that are often used without one, such as the RTX A6000, pass at the normal speed of PCIe too.
- A pair without peer access is unlinked. So is a pair of NVL cards that was timed alone and ran no
  faster than PCIe, which gives `nvlink-unpaired` on an H100 NVL.

An assumption meets no `--require`. A pair that was timed alone and ran faster than PCIe can is
known to be linked, however, so it counts towards pairing and requirements.
"""

from functools import lru_cache

from msgspec.structs import replace

from gputopo.errors import GputopoError
from gputopo.hardware import rates
from gputopo.hardware.cards import nominal_memory_bytes
from gputopo.hardware.catalogue import Form, Wiring, model_of
from gputopo.hardware.descriptions import Description
from gputopo.interconnect.adjacency import Adjacency
from gputopo.interconnect.design import designs_of
from gputopo.interconnect.routes import Routes
from gputopo.reading import Reading
from gputopo.reading.devices import FarEnd, Gpu, HostLink
from gputopo.reading.links import PCIE_LEVELS, Link, LinkKind
from gputopo.sources.builds import build_machine


def with_nominal_rates(reading: Reading) -> Reading:
    gpus = {gpu.node: _completed_gpu(gpu) for gpu in reading.gpus}
    designs = designs_of(Adjacency(reading))
    wiring = {node: designs[gpu.index].wiring for node, gpu in gpus.items()}
    link_rates = {node: rates.nvlink_rate(gpu) for node, gpu in gpus.items()}
    slot_rates = {node: rates.slot_rate(gpu) for node, gpu in gpus.items()}
    cannot_link = {n for n, gpu in gpus.items() if gpu.mig or model_of(gpu.name).form == Form.PLAIN}

    def completed(link: Link) -> Link:
        a, b = link.ends
        if a not in gpus or b not in gpus:
            return link
        if link.linked is None and (a in cannot_link or b in cannot_link):
            link = replace(link, linked=False)
        if link.kind == LinkKind.XGMI and model_of(gpus[a].name).full_mesh:
            link = replace(link, link_count=1, gb_per_s=None)  # amd-smi understates its rate
        if link.linked:
            per_link = _slower(link_rates[a], link_rates[b])
            rate = round(per_link * link.link_count, 2) if per_link and link.link_count else None
            ends = {wiring[a], wiring[b]}
            by_design = True if Wiring.SWITCH in ends else None if None in ends else False
            is_switched = by_design if link.switched is None else link.switched
            return replace(link, gb_per_s=link.gb_per_s or rate, switched=is_switched)
        if link.linked is False and link.kind in PCIE_LEVELS:
            return replace(link, gb_per_s=_slower(slot_rates[a], slot_rates[b]))
        return link

    return replace(reading, gpus=tuple(gpus.values()), links=tuple(map(completed, reading.links)))


@lru_cache(maxsize=32)
def usual_machine(name: str | None, count: int, wiring: Wiring | None = None) -> Routes | None:
    """How such GPUs are usually sold, for a log that names them and shows no links."""
    try:
        return built(Description(text="", name=name or "", count=count, wiring=wiring))
    except GputopoError:
        return None


def built(description: Description) -> Routes:
    return Routes(with_nominal_rates(build_machine(description)))


def _slower(a: float | None, b: float | None) -> float | None:
    return min(a, b) if a and b else None


def _completed_gpu(gpu: Gpu) -> Gpu:
    if not gpu.memory_bytes and (nominal := nominal_memory_bytes(gpu.name)):
        gpu = replace(gpu, memory_bytes=nominal, is_memory_nominal=True)
    return replace(gpu, host_link=_host_link(gpu))


def _host_link(gpu: Gpu) -> HostLink:
    model = model_of(gpu.name)
    if to_cpu := len(gpu.ports_to(FarEnd.CPU)):
        per_link = rates.nvlink_rate(gpu)
        rate = per_link * to_cpu if per_link else None
        return HostLink(kind=LinkKind.NVLINK, link_count=to_cpu, gb_per_s=rate)
    if gpu.host_link and gpu.host_link.kind == LinkKind.C2C:
        return replace(gpu.host_link, gb_per_s=gpu.host_link.gb_per_s or model.c2c_gb_per_s)
    if gpu.host_link and gpu.host_link.kind == LinkKind.XGMI:
        return gpu.host_link
    # Only a GPU that is coherent with its CPU has a NUMA node of its own.
    is_coherent = model.c2c_gb_per_s or (model.shares_memory and not model.amd_device_ids)
    if is_coherent or (gpu.gpu_numa_id is not None and model.name is None):
        return HostLink(kind=LinkKind.C2C, gb_per_s=model.c2c_gb_per_s)
    return HostLink(kind=LinkKind.PCIE, gb_per_s=rates.slot_rate(gpu))
