"""Reads the topology XML of NCCL and RCCL: a dump, or a provider's file of hints.

NCCL records any link end that it cannot see as a switch. gputopo accepts that only for a model that
is built with an NVSwitch. On a bridged card, it takes the link to lead to a GPU that the job was
not given. XML entities are refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gputopo.errors import ParseError
from gputopo.hardware.catalogue import amd_name, model_of, nvidia_name
from gputopo.hardware.rates import PCIE_GENERATIONS, pcie_rate
from gputopo.reading import limits, ranges
from gputopo.reading.devices import (
    FarEnd,
    Gpu,
    HostLink,
    Nic,
    NvLinkPort,
    NvLinks,
    Pcie,
    PcieHop,
    Vendor,
    pci_address,
)
from gputopo.reading.links import Link, LinkKind
from gputopo.sources.links import (
    MOST_DEVICES_PAIRED,
    PairAnswer,
    conflicts_between,
    links_between,
    name_far_ends,
)
from gputopo.sources.text.fragment import Fragment
from gputopo.sources.text.tables import error_at

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_AGAIN = "Write it again with NCCL_TOPO_DUMP_FILE=topo.xml, in a job on one node."
_OPENING = re.compile(r"<system\s+version\b")
_ENTITY = re.compile(r"<!ENTITY", re.I)
_CLOSING = "</system>"
_GPU_CLASSES = ("0x03", "0x12")
_FAR_ENDS = {"0x068000": FarEnd.SWITCH, "0x068001": FarEnd.CPU}
_MOST_PORTS = 72


class _XmlDevice(NamedTuple):
    pci: Element
    cpu: Element
    bridges: tuple[Element, ...]


def read(text: str) -> Iterator[Fragment]:
    position = 0
    while opening := _OPENING.search(text, position):
        if not position and (entity := _ENTITY.search(text)):
            raise error_at(text, entity.start(), "XML entities are refused", _AGAIN)
        end = text.find(_CLOSING, opening.start())
        if end < 0:
            raise error_at(text, opening.start(), f"the XML is truncated: no {_CLOSING}", _AGAIN)
        position = end + len(_CLOSING)
        yield _fragment(_parsed(text, opening.start(), position))


def _parsed(text: str, start: int, end: int) -> Element:
    from defusedxml import ElementTree  # type: ignore[import-untyped,unused-ignore]

    limits.check_device_count(text.count("<pci", start, end))
    try:
        system: Element = ElementTree.fromstring(text[start:end], forbid_dtd=True)
    except ElementTree.ParseError as error:
        line = text.count("\n", 0, start) + error.position[0]
        cause = f"the XML is damaged ({str(error).partition(':')[0]})"
        raise ParseError(cause, _AGAIN, line=line) from None
    return system


def _fragment(system: Element) -> Fragment:
    if len({cpu.get("host_hash") for cpu in system.findall("cpu")} - {None}) > 1:
        raise ParseError("the XML describes several hosts", _AGAIN)
    devices = list(_devices(system))
    dumped = [each for each in devices if each.pci.find("gpu") is not None]
    if len(system.findall(".//gpu")) != len(dumped):
        raise ParseError("the XML is damaged: a <gpu> lacks a <pci> of its own", _AGAIN)
    places = dumped or [d for d in devices if d.pci.get("class", "").startswith(_GPU_CLASSES)]
    places.sort(key=lambda each: _address(each.pci) or "")
    cpu_lists = {cpu: _cpu_list(cpu) for cpu in system.findall("cpu")}
    numbered = zip(_indices(places), places, strict=True)
    gpus = name_far_ends([_gpu(n, at, cpu_lists[at.cpu]) for n, at in numbered])
    adapters = [(net, each) for each in devices for net in each.pci.findall("nic/net")]
    limits.check_device_count(len(gpus) + len(adapters))
    nics = [_nic(n, net, place) for n, (net, place) in enumerate(adapters)]
    is_small = len(gpus) + len(nics) <= MOST_DEVICES_PAIRED
    placed = sorted(zip(gpus, places, strict=True), key=lambda each: each[0].index)
    pairs = [
        PairAnswer(a=a.index, b=b.index, pcie_level=_level(x, y), nvlink_peer_access=_reach(a, b))
        for (a, x), (b, y) in combinations(placed if is_small else (), 2)
    ]
    links = [replace(each, nvlink_peer_access=None) for each in links_between(gpus, pairs)]
    for gpu, place in placed if is_small else ():
        for nic, (_, other) in zip(nics, adapters, strict=True):
            level = _level(place, other)
            links.append(
                Link(ends=(gpu.node, nic.node), kind=level, linked=False, pcie_level=level)
            )
    return Fragment(
        gpus=tuple(map(_with_telling_ports, gpus)),
        nics=tuple(nics),
        links=tuple(links),
        conflicts=tuple(conflicts_between(gpus, pairs)),
        problems=tuple(_doubts(gpus, bool(dumped), is_small)),
        is_matrix=bool(dumped),
        numbered_by="the NCCL XML",
    )


def _devices(system: Element) -> Iterator[_XmlDevice]:
    for cpu in system.findall("cpu"):
        pending = [_XmlDevice(pci, cpu, ()) for pci in cpu.findall("pci")]
        for device in pending:
            yield device
            above = (*device.bridges, device.pci)
            pending += [_XmlDevice(pci, cpu, above) for pci in device.pci.findall("pci")]


def _indices(places: Sequence[_XmlDevice]) -> Sequence[int]:
    numbers = [_number(gpu, "dev") for each in places for gpu in each.pci.findall("gpu")[:1]]
    known = [number for number in numbers if number is not None]
    return known if len(set(known)) == len(places) else range(len(places))


def _gpu(index: int, place: _XmlDevice, cpu_list: str | None) -> Gpu:
    pci, gpu = place.pci, place.pci.find("gpu")
    is_amd = pci.get("vendor") == "0x1002" or (gpu is not None and "gcn" in gpu.attrib)
    device_id = _number(pci, "device")
    name = amd_name(device_id) if is_amd else nvidia_name(device_id)
    node, c2c = place.cpu.get("numaid", ""), pci.find("gpu/c2c")
    generation, width = _speed(pci)
    speeds = [(_address(bridge) or "", *_speed(bridge)) for bridge in place.bridges]
    switches = tuple(PcieHop(pci=at, max_generation=gen, max_width=x) for at, gen, x in speeds)
    uplinks = filter(None, (pcie_rate(hop.max_generation, hop.max_width) for hop in switches))
    return Gpu(
        index=index,
        vendor=Vendor.AMD if is_amd else Vendor.NVIDIA,
        name=name if model_of(name).name else None,
        pci=_address(pci),
        cpu_list=cpu_list,
        numa_list=str(ranges.bounded_number(node)) if re.fullmatch("[0-9]+", node) else None,
        nvlinks=None if gpu is None else NvLinks(ports=_ports(gpu, _address(pci))),
        pcie=Pcie(
            generation=generation,
            width=width,
            slot_width=width,
            uplink_gb_per_s=min(uplinks, default=None),
        )
        if generation and width and c2c is None
        else None,
        pcie_switches=switches,
        host_link=None if c2c is None else _c2c(c2c),
    )


def _ports(gpu: Element, own_address: str | None) -> tuple[NvLinkPort, ...]:
    ends: list[tuple[FarEnd | None, str | None]] = []
    for link in [*gpu.findall("nvlink"), *gpu.findall("xgmi")]:
        target = pci_address(link.get("target", ""))
        kind = _FAR_ENDS.get(link.get("tclass", ""), FarEnd.GPU)
        # NCCL calls every end that it cannot see a switch, a withheld partner included.
        end = (None, None) if target == own_address else (kind if target else FarEnd.HIDDEN, target)
        ends += [end] * min(_number(link, "count") or 0, _MOST_PORTS + 1)
        if len(ends) > _MOST_PORTS:
            raise ParseError(f"the XML gives a GPU over {_MOST_PORTS} links", _AGAIN)
    return tuple(
        NvLinkPort(number=n, active=True, far_end=kind, far_pci=target)
        for n, (kind, target) in enumerate(ends)
    )


def _reach(a: Gpu, b: Gpu) -> bool | None:
    """Whether links that do not show a GPU at their end join these two."""
    if a.ports_to(FarEnd.SWITCH) and b.ports_to(FarEnd.SWITCH):
        return True
    # A partner that is in the file would have shown its address.
    is_withheld = all(model_of(g.name).takes_bridge and g.ports_to(FarEnd.HIDDEN) for g in (a, b))
    return False if is_withheld else None


def _with_telling_ports(gpu: Gpu) -> Gpu:
    """No entry does not prove inactive links, and RCCL does not count those of an uneven mesh."""
    is_uncounted = gpu.vendor == Vendor.AMD and not model_of(gpu.name).full_mesh
    return gpu if gpu.outward_ports and not is_uncounted else replace(gpu, nvlinks=None)


def _doubts(gpus: Sequence[Gpu], is_dump: bool, is_small: bool) -> Iterator[str]:
    use = "Add the output of `nvidia-smi topo -m`."
    if not is_dump:
        yield f"The XML is a file of PCIe hints, with no <gpu> element and so no links. {use}"
    if not is_small:
        yield f"The XML has over {MOST_DEVICES_PAIRED} devices, so no path was derived. {use}"
    if any(port.far_end is None for gpu in gpus for port in gpu.outward_ports):
        yield f"The XML links a GPU to itself, so where its links lead is unknown. {use}"


def _level(a: _XmlDevice, b: _XmlDevice) -> LinkKind:
    """The XML leaves out host bridges, so `PHB` cannot be told from `NODE`."""
    if a.cpu is not b.cpu:
        return LinkKind.SYS
    if not a.bridges or a.bridges[:1] != b.bridges[:1]:
        return LinkKind.NODE
    return LinkKind.PIX if a.bridges[-1] is b.bridges[-1] else LinkKind.PXB


def _nic(number: int, net: Element, place: _XmlDevice) -> Nic:
    megabits = _number(net, "speed")
    rate = megabits / 8000 if megabits else None
    return Nic(node=f"NIC{number}", name=net.get("name"), pci=_address(place.pci), gb_per_s=rate)


def _c2c(c2c: Element) -> HostLink:
    count, megabytes = _number(c2c, "count"), _number(c2c, "bw")
    rate = count * megabytes / 1000 if count and megabytes else None
    return HostLink(kind=LinkKind.C2C, link_count=count or None, gb_per_s=rate)


def _cpu_list(cpu: Element) -> str | None:
    mask = cpu.get("affinity", "").replace(",", "")
    bits = int(mask, 16) if re.fullmatch("[0-9a-fA-F]+", mask) else 0
    if not bits:
        return None
    ranges.bounded_number(str(bits.bit_length() - 1))
    return ranges.compress(n for n, bit in enumerate(f"{bits:b}"[::-1]) if bit == "1")


def _speed(pci: Element) -> tuple[int | None, int | None]:
    gigatransfers = pci.get("link_speed", "").partition(" ")[0].removesuffix(".0")
    return PCIE_GENERATIONS.get(gigatransfers), _number(pci, "link_width")


def _address(pci: Element) -> str | None:
    return pci_address(pci.get("busid", ""))


def _number(element: Element, attribute: str) -> int | None:
    text = element.get(attribute, "").lower()
    if re.fullmatch("0x[0-9a-f]{1,6}", text):
        return int(text, 16)
    return int(text) if re.fullmatch("[0-9]{1,8}", text) else None
