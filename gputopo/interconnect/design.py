"""What each GPU is, how it is wired, and how many links it should have here.

Behind an NVSwitch, or in a bridged pair, a GPU should have all the links that its model uses, such
as 18 on an H100 SXM and 12 on an H100 NVL. On a board of four without a switch, or on a four-way
bridge, it should have a third of them for each other GPU there that is in view. On a full xGMI
mesh, such as the MI300X's, it should have one for each linked GPU in view. Boards wire an older
mesh, such as a DGX-1's, in different ways, so there it should have as many as the other GPUs.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gputopo.hardware.catalogue import BOARD_SIZE, Form, GpuModel, Wiring, model_of
from gputopo.interconnect.adjacency import Adjacency
from gputopo.reading.devices import FabricState, FarEnd, Gpu
from gputopo.reading.links import Link

_MOST_LINKS = 18  # of any model


class Design(NamedTuple):
    model: GpuModel
    wiring: Wiring | None
    links: int | None  # the fewest that should be active, given the GPUs in view


class _Siblings(NamedTuple):
    in_view: int  # other GPUs of its model
    linked: int  # those of them that have any link
    cut: int  # those that it has no link to, although they share a neighbour


def designs_of(adjacency: Adjacency) -> dict[int, Design]:
    neighbours = adjacency.neighbours
    alike = Counter(gpu.name for gpu in adjacency.gpus)
    linked = Counter(g.name for g in adjacency.gpus if neighbours[g.index] or g.outward_ports)

    def design(gpu: Gpu) -> Design:
        own, links = neighbours[gpu.index], adjacency.links[gpu.index]
        cut = sum(not own.isdisjoint(neighbours[other]) for other in adjacency.unlinked[gpu.index])
        siblings = _Siblings(alike[gpu.name] - 1, max(0, linked[gpu.name] - 1), cut)
        return _design(gpu, list(map(links.__getitem__, own)), siblings)

    return {gpu.index: design(gpu) for gpu in adjacency.gpus}


def _design(gpu: Gpu, paths: Collection[Link], siblings: _Siblings) -> Design:
    """Without a switch, a link needs the GPU at its far end, which may be down or withheld."""
    model = model_of(gpu.name)
    wiring, share = _wiring(gpu, model, paths, siblings), model.links_per_board_peer
    links = None
    if model.full_mesh:
        links = min(siblings.linked, model.links or 0)
    elif wiring == Wiring.SWITCH or model.bridges_two_only:
        links = model.links
    elif model.has_small_board and siblings.in_view < BOARD_SIZE:
        links = share * siblings.linked
    elif model.bridges_four:
        is_two_way = any((link.link_count or 0) > share for link in paths)
        links = (
            model.links
            if is_two_way and not model.amd_device_ids
            else share * (len(paths) + siblings.cut)
        )
    return Design(model, wiring, links)


def _wiring(
    gpu: Gpu, model: GpuModel, paths: Collection[Link], siblings: _Siblings
) -> Wiring | None:
    if model.form == Form.PLAIN:
        return Wiring.PCIE
    if model.takes_bridge:
        return Wiring.BRIDGES
    active = gpu.outward_ports
    far_ends, switched = {port.far_end for port in active}, {link.switched for link in paths}
    has_joined_fabric = gpu.fabric is not None and gpu.fabric.state == FabricState.COMPLETE
    if FarEnd.SWITCH in far_ends or True in switched or (has_joined_fabric and not gpu.name):
        return Wiring.SWITCH
    if FarEnd.GPU in far_ends or False in switched:
        return Wiring.MESH
    # A mesh divides a GPU's links among its peers; a switch shows each peer all of them.
    counts = [link.link_count or 0 for link in paths]
    if sum(counts) > (model.links or len(active) or _MOST_LINKS):
        return Wiring.SWITCH
    if not model.switch:
        return Wiring.MESH if model.form == Form.SXM else None
    # Such a model is either behind a switch, or on a board of four that are all wired together.
    share = model.links_per_board_peer if model.has_small_board else 0
    fits_board = siblings.in_view < BOARD_SIZE
    if not paths:
        is_part_of_board = 0 < len(active) <= share * siblings.linked and len(active) != model.links
        return None if fits_board and is_part_of_board else Wiring.SWITCH
    if max(counts) > share:
        # Only link states can show that a GPU which is left out has no links to offer.
        reached = siblings.linked if gpu.nvlinks else siblings.in_view
        return Wiring.SWITCH if len(paths) == reached else None
    return Wiring.MESH if fits_board and all(counts) else None
