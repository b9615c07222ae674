"""Tells which of a machine's GPUs an output means, where it numbers them its own way.

Logs, XML and the ROCm tools are joined to the rest in the first of these ways that fits.

- If both have PCI addresses, they are joined by those.
- An output with addresses, and with as many GPUs as nvidia-smi lists, is joined in PCI order, which
  is nvidia-smi's.
- With as many GPUs of one model, it is joined in order if that cannot change the verdict. A note
  says so where figures are per GPU.
- With fewer GPUs, it is joined in order if every pair of the matrix is alike, and a note says so.
- Otherwise it is checked alone. A fault in it is reported, and without one the verdict is unknown.

`nvidia-smi -q`, its table and `lspci` are joined GPU by GPU, by UUID, by address, or in PCI order.
GPUs that cannot be matched are checked alone for faults, and those findings name their addresses.

Runs that name different hosts with the same GPUs are each judged, since a container has a new name
at every start.
"""

from collections.abc import Collection, Mapping
from math import comb
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.reading.devices import Gpu, gpu_node
from gputopo.reading.links import Link
from gputopo.reading.measurement import Family
from gputopo.sources.text.fragment import Fragment


class GpuMatch(NamedTuple):
    indices: Mapping[int, int]  # from the output's numbers to the machine's
    is_certain: bool  # if not, any other order would give the same verdict


def match_log(
    fragment: Fragment, known: Mapping[int, Gpu], links: Collection[Link], is_in_pci_order: bool
) -> GpuMatch | None:
    """Matches all of an output's GPUs, or else none."""
    own = fragment.gpus
    addresses = {gpu.pci: gpu.index for gpu in own if gpu.pci}
    by_address = {gpu.pci: gpu.index for gpu in known.values() if gpu.pci}
    has_addresses = len(addresses) == len(own)
    if has_addresses and len(by_address) == len(known):
        if not addresses.keys() <= by_address.keys():
            return None
        return GpuMatch({index: by_address[pci] for pci, index in addresses.items()}, True)
    if has_addresses and is_in_pci_order and len(own) == len(known):
        in_order = [addresses[pci] for pci in sorted(addresses)]
        return GpuMatch(dict(zip(in_order, sorted(known), strict=True)), True)
    if len({gpu.name for gpu in own}) > 1 or len({gpu.name for gpu in known.values()}) > 1:
        return None
    nodes = {gpu.node for gpu in known.values()}
    among = [link for link in links if nodes.issuperset(link.ends)]
    is_uniform = len({(link.kind, link.link_count, link.peer_access) for link in among}) < 2
    if not fragment.links and {m.family for m in fragment.measurements} == {Family.HOST}:
        is_uniform = True  # host copies cross none of those links
    numbers = sorted(gpu.index for gpu in own)
    if len(own) == len(known):
        is_whole_set = not fragment.links and all(m.is_collective for m in fragment.measurements)
        indices = dict(zip(numbers, sorted(known), strict=True))
        return GpuMatch(indices, len(own) == 1) if is_whole_set or is_uniform else None
    if len(own) > len(known) or fragment.is_matrix or len(among) < comb(len(known), 2):
        return None
    places = numbers if known.keys() >= set(numbers) else sorted(known)
    return GpuMatch(dict(zip(numbers, places, strict=False)), False) if is_uniform else None


def match_each(fragment: Fragment, known: Mapping[int, Gpu], is_in_pci_order: bool) -> GpuMatch:
    """Matches those GPUs that it can, of an output that gives each one's address."""
    own = fragment.gpus
    places = {key: gpu.index for gpu in known.values() for key in (gpu.uuid, gpu.pci) if key}
    found = {g.index: places[key] for g in own for key in (g.pci, g.uuid) if key in places}
    has_addresses = any(gpu.pci for gpu in own)
    if found or not is_in_pci_order or (has_addresses and all(gpu.pci for gpu in known.values())):
        return GpuMatch(found if len(set(found.values())) == len(found) else {}, True)
    indices = [gpu.index for gpu in own]
    if len(own) == len(known) and (all(gpu.pci for gpu in own) or not has_addresses):
        return GpuMatch(dict(zip(indices, sorted(known), strict=True)), True)
    is_part = fragment.is_cut and not fragment.numbered_by and known.keys() >= set(indices)
    return GpuMatch({index: index for index in indices if is_part}, True)


def renumbered(fragment: Fragment, match: GpuMatch) -> Fragment:
    new = match.indices
    nodes = {gpu_node(old): gpu_node(index) for old, index in new.items()}

    def moved(gpu: Gpu) -> Gpu:
        if match.is_certain:
            return replace(gpu, index=new[gpu.index])
        return Gpu(index=new[gpu.index], vendor=gpu.vendor, name=gpu.name)

    sets = {gpus: tuple(new[n] for n in gpus) for gpus in {m.gpus for m in fragment.measurements}}
    return replace(
        fragment,
        gpus=tuple(moved(gpu) for gpu in fragment.gpus if gpu.index in new),
        nics=(),  # they are numbered its own way too
        links=tuple(
            replace(link, ends=(nodes[link.ends[0]], nodes[link.ends[1]]))
            for link in fragment.links
            if link.ends[0] in nodes and link.ends[1] in nodes
        ),
        measurements=tuple(
            replace(m, gpus=sets[m.gpus], issuer=None if m.issuer is None else new[m.issuer])
            for m in fragment.measurements
        ),
        conflicts=tuple(replace(c, gpus=tuple(new[n] for n in c.gpus)) for c in fragment.conflicts),
    )
