"""Builds the machines of `samples.toml`, through the same wiring as a live probe."""

import uuid
from functools import cache
from itertools import combinations
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gputopo.errors import UsageError
from gputopo.hardware.cards import FULL_WIDTH, lanes_of, nominal_memory_bytes, reported_bytes
from gputopo.hardware.catalogue import model_of
from gputopo.reading import Reading, Source
from gputopo.reading.base import Record
from gputopo.reading.devices import FarEnd, Gpu, HostLink, NvLinkPort, NvLinks, Pcie, Vendor
from gputopo.reading.links import LinkKind
from gputopo.sources.links import PairAnswer, links_between


class SampleMachine(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The header of `samples.toml` explains the fields."""

    name: str
    sockets: tuple[tuple[int, ...], ...]
    cores: int
    level: LinkKind = LinkKind.NODE
    pcie_switches: tuple[tuple[int, ...], ...] = ()
    pcie_peer_access: bool = True
    switch_links: int = 0
    wires: tuple[tuple[int, int, int], ...] = ()
    idle_links: int = 0
    c2c_links: int = 0
    memory_gb: int | None = None
    slot_generation: int | None = None
    slot_width: int = FULL_WIDTH


@cache
def _machines() -> dict[str, SampleMachine]:
    data = Path(__file__).with_name("samples.toml").read_bytes()
    return msgspec.toml.decode(data, type=dict[str, SampleMachine])


def sample_names() -> tuple[str, ...]:
    return tuple(_machines())


def machine_named(name: str) -> SampleMachine:
    if name not in _machines():
        raise UsageError(f"There is no sample {name!r}.\nUse one of: {', '.join(sample_names())}.")
    return _machines()[name]


def build_sample(name: str) -> Reading:
    return assemble(name, machine_named(name))


def assemble(name: str, machine: SampleMachine) -> Reading:
    if (model := model_of(machine.name)).full_mesh:
        board = range((model.links or 0) + 1)
        machine = replace(machine, wires=tuple((a, b, 1) for a, b in combinations(board, 2)))
    gpus = tuple(
        _gpu(name, machine, index, socket)
        for socket, indices in enumerate(machine.sockets)
        for index in indices
    )
    pairs = [_pair(machine, a.index, b.index) for a, b in combinations(gpus, 2)]
    return Reading(
        source=Source.SAMPLE,
        sample_name=name,
        virtualized=False,
        gpus=gpus,
        links=links_between(gpus, pairs),
        allocation=tuple(gpu.index for gpu in gpus),
    )


def _gpu(sample_name: str, machine: SampleMachine, index: int, socket: int) -> Gpu:
    c2c = HostLink(kind=LinkKind.C2C, link_count=machine.c2c_links)
    stated_memory = machine.memory_gb and reported_bytes(machine.name, machine.memory_gb)
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{sample_name}/{index}")
    is_amd = model_of(machine.name).is_amd
    return Gpu(
        index=index,
        vendor=Vendor.AMD if is_amd else Vendor.NVIDIA,
        cuda_index=index,
        name=machine.name,
        uuid=f"GPU-{identity.hex[:16] if is_amd else identity}",
        pci=_address(index),
        minor=None if is_amd else index,
        memory_bytes=stated_memory or nominal_memory_bytes(machine.name),
        cpu_list=f"{socket * machine.cores}-{(socket + 1) * machine.cores - 1}",
        numa_list=str(socket),
        mig=False,
        nvlinks=_nvlinks(machine, index),
        pcie=None if machine.c2c_links else _pcie(machine),
        host_link=c2c if machine.c2c_links else None,
    )


def _pcie(machine: SampleMachine) -> Pcie:
    """A link has the lesser of what the slot and the card support."""
    own, lanes = model_of(machine.name).pcie, lanes_of(machine.name) or FULL_WIDTH
    return Pcie(
        generation=min(filter(None, [own, machine.slot_generation]), default=None),
        width=lanes,
        gpu_generation=own,
        slot_width=machine.slot_width,
    )


def _address(index: int) -> str:
    domain, slot = divmod(index, 16)
    return f"{domain:04x}:{0x17 + 0x0C * slot:02x}:00.0"


def _nvlinks(machine: SampleMachine, index: int) -> NvLinks:
    ends: list[tuple[FarEnd | None, str | None]] = [(FarEnd.SWITCH, None)] * machine.switch_links
    for a, b, count in machine.wires:
        if index in (a, b):
            ends += [(FarEnd.GPU, _address(b if index == a else a))] * count
    ends += [(None, None)] * machine.idle_links
    ports = tuple(
        NvLinkPort(number=number, active=far_end is not None, far_end=far_end, far_pci=far_pci)
        for number, (far_end, far_pci) in enumerate(ends)
    )
    return NvLinks(supported=bool(ports), ports=ports)


def _pair(machine: SampleMachine, a: int, b: int) -> PairAnswer:
    def together(groups: tuple[tuple[int, ...], ...]) -> bool:
        return any(a in group and b in group for group in groups)

    on_one_socket = machine.level if together(machine.sockets) else LinkKind.SYS
    linked = machine.switch_links > 0 or together(tuple(wire[:2] for wire in machine.wires))
    return PairAnswer(
        a=a,
        b=b,
        pcie_level=LinkKind.PIX if together(machine.pcie_switches) else on_one_socket,
        peer_access=linked or machine.pcie_peer_access,
        nvlink_peer_access=linked,
    )
