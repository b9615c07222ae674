"""Lays out the healthy machine that a description stands for.

Fewer GPUs than fill a board are taken to be part of one, as on a shared server. Up to four GPUs
share one CPU socket. With more, the first socket takes four, or eight on a machine with over eight,
and the second takes the rest. A Grace CPU has one GH200, or two GB200 or GB300 GPUs. Unless you
state them, slots are x16, of the GPU's own PCIe generation. GeForce RTX cards have no peer access
over PCIe. The MI250X cannot be built, since its wiring differs between hosts.
"""

from itertools import combinations

from msgspec.structs import replace

from gputopo.errors import UsageError
from gputopo.hardware.cards import FULL_WIDTH
from gputopo.hardware.catalogue import (
    BOARD_SIZE,
    MOST_IN_A_RACK,
    Form,
    GpuModel,
    Wiring,
    has_pcie_peer_access,
    model_of,
    models,
    require_known_model,
    vgpu_profile,
)
from gputopo.hardware.descriptions import Description
from gputopo.reading import Reading
from gputopo.reading.devices import Nic
from gputopo.reading.network import Network
from gputopo.sources.samples import SampleMachine, assemble, machine_named

_CORES = 64
_MOST_ON_A_HOST = 16
_ON_A_SWITCHED_BOARD, _IN_A_CUBE = 8, 8
_LAST_GENERATION_OF_TWO_BOARDS = 3  # the DGX-2 and the HGX A100 can join two boards' switches
_LAST_GENERATION_OF_CUBES = 2

Wires = tuple[tuple[int, int, int], ...]


def build_machine(described: Description) -> Reading:
    """One host. What is left open is as the model is usually sold, and no count means one GPU."""
    require_known_model(described.name, " Give a name as `nvidia-smi -L` prints it.")
    name, count = _variant(described), described.count or 1
    model = model_of(name)
    wiring = _wiring(described, name, count)
    if (described.generation or described.width) and (model.c2c_links or model.shares_memory):
        raise UsageError(
            f"The {name} is joined to its CPU without a PCIe slot. Leave the slot out."
        )
    per_socket = count if count <= BOARD_SIZE else -(-count // (2 * BOARD_SIZE)) * BOARD_SIZE
    if model.c2c_links:  # a Grace CPU has one Hopper GPU or two Blackwell ones
        per_socket = 2 if model.switch else 1
    machine = SampleMachine(
        name=name,
        sockets=tuple(tuple(range(count)[n : n + per_socket]) for n in range(0, count, per_socket)),
        cores=_CORES,
        pcie_peer_access=has_pcie_peer_access(name),
        c2c_links=model.c2c_links or 0,
        memory_gb=described.memory_gb or next((card.gb for card in described.cards), None),
        slot_generation=described.generation,
        slot_width=described.width or FULL_WIDTH,
    )
    reading = assemble(_label(described, name, wiring), _wired(machine, model, count, wiring))
    note = f"This is one of {described.hosts} like hosts."
    return replace(reading, nics=_nics(described), problems=(note,) if described.hosts > 1 else ())


def has_usual_wiring(name: str) -> bool:
    """That of a vGPU is its host's choice, and that of an MI250X differs between hosts."""
    model = model_of(name)
    return not (
        vgpu_profile(name) or (model.is_amd and model.is_always_wired and not model.full_mesh)
    )


def _label(described: Description, name: str, wiring: Wiring) -> str:
    """The description in full, which builds the same machine again."""
    hosts = f"{described.hosts}x" if described.hosts > 1 else ""
    parts = [
        f"{hosts}{described.count or 1}x {name}",
        wiring,
        described.memory_gb and f"{described.memory_gb}GB",
        described.generation and f"gen{described.generation}",
        described.width and f"x{described.width}",
        network_of_build(described),
    ]
    return ":".join(str(part) for part in parts if part)


def network_of_build(described: Description) -> Network | None:
    """A total rate is taken to be shared out among one NIC for each GPU."""
    if described.network or not described.rdma_gbit:
        return described.network
    count = described.count or 1
    return Network(nics=count, gbit_per_s=described.rdma_gbit / count)


def _nics(described: Description) -> tuple[Nic, ...]:
    if (network := network_of_build(described)) is None:
        return ()
    return tuple(
        Nic(node=f"NIC{n}", active=True, link_layer="InfiniBand", gb_per_s=network.nic_gb_per_s)
        for n in range(network.nics)
    )


def _wiring(described: Description, name: str, count: int) -> Wiring:
    possible = _possible_wirings(name, model_of(name), count)
    linked = (each for each in possible if each != Wiring.PCIE or not described.says_linked)
    if (chosen := described.wiring or next(linked, None)) not in possible:
        raise UsageError(
            f"The {name} cannot be wired by {chosen or 'links'}. Use {' or '.join(possible)}."
        )
    assert chosen is not None
    if count > possible[chosen]:
        raise UsageError(
            f"At most {possible[chosen]} {name} can be wired by {chosen}. Give a smaller count, or "
            'several hosts as in "2x8 H100".'
        )
    return chosen


def _variant(described: Description) -> str:
    """A family's name, such as H100, means its SXM module, unless the wiring is a card's."""
    name, wiring = described.name, described.wiring
    family, is_card = model_of(name), wiring in (Wiring.PCIE, Wiring.BRIDGES)
    forms = [card.form for card in described.cards if not model_of(card.name).is_always_wired]
    if is_card and family.is_always_wired and forms:
        return f"{name} {forms[0]}"  # the module's name is also that of its chip
    if family.form is not None:
        return name
    suffixes = ("PCIe",) if is_card else ("SXM", "SXM2", "SXM3")
    if wiring == Wiring.SWITCH:
        suffixes = ("SXM", "SXM3", "SXM2")
    names = (f"{name} {suffix}" for suffix in suffixes)
    known = {model.name for model in models()}
    variant = next((n for n in names if f"{family.name} {n.split()[-1]}" in known), None)
    is_virtual = vgpu_profile(name) is not None  # its host chooses its links
    if is_virtual or variant is None or model_of(variant).form is None:
        raise UsageError(f"The name {name!r} does not say how the GPUs are joined. Name the card.")
    return variant


def _possible_wirings(name: str, model: GpuModel, count: int) -> dict[Wiring, int]:
    """With the most GPUs that each can join. The first is how the model is usually sold."""
    pcie = {Wiring.PCIE: _MOST_ON_A_HOST}
    if model.form == Form.PLAIN or (model.takes_bridge and not model.links):
        return pcie
    if model.takes_bridge:
        bridges = {Wiring.BRIDGES: _MOST_ON_A_HOST}
        return bridges | pcie if model.form == Form.BRIDGED and count > 1 else pcie | bridges
    if model.full_mesh:
        return {Wiring.MESH: (model.links or 0) + 1}
    if model.is_amd:
        raise UsageError(f"The {name}'s wiring differs between hosts. Give the output of one.")
    generation = model.nvlink or 0
    if not model.switch:
        return {Wiring.MESH: _IN_A_CUBE if generation <= _LAST_GENERATION_OF_CUBES else BOARD_SIZE}
    boards = 2 if generation <= _LAST_GENERATION_OF_TWO_BOARDS else 1
    switch = {Wiring.SWITCH: MOST_IN_A_RACK if model.c2c_links else boards * _ON_A_SWITCHED_BOARD}
    return switch | ({Wiring.MESH: BOARD_SIZE} if model.has_small_board else {})


def _wired(machine: SampleMachine, model: GpuModel, count: int, wiring: Wiring) -> SampleMachine:
    """Fewer GPUs than fill a board are part of one, and keep their links to the others."""
    links = model.links or 0
    if wiring == Wiring.SWITCH:
        return replace(machine, switch_links=links)
    if wiring == Wiring.PCIE or (model.c2c_links and count == 1):
        return replace(machine, idle_links=links)
    if wiring == Wiring.MESH and (count > BOARD_SIZE or model.nvlink == 1) and not model.full_mesh:
        return replace(machine, wires=_cube(model))
    if wiring == Wiring.MESH:
        is_superchip_pair = model.c2c_links and count == 2
        size = 2 if is_superchip_pair else BOARD_SIZE
        return replace(machine, wires=_groups(size, size, links))
    count += count % 2  # the partner of the last card is outside the pod
    size = BOARD_SIZE if model.bridges_four and count % BOARD_SIZE == 0 else 2
    return replace(machine, wires=_groups(count, size, links))


def _groups(count: int, size: int, links: int) -> Wires:
    groups = (range(first, first + size) for first in range(0, count, size))
    return tuple((a, b, links // (size - 1)) for each in groups for a, b in combinations(each, 2))


def _cube(model: GpuModel) -> Wires:
    """The DGX-1's mesh. With P100 it joins the same pairs, each by one link."""
    wires = machine_named("dgx1-v100").wires
    return tuple((a, b, 1 if model.nvlink == 1 else links) for a, b, links in wires)
