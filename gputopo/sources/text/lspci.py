"""Reads `lspci -vv`: each NVIDIA GPU, and the bridges above it.

What `grep` leaves of it is read too, and its devices are then numbered in order. They count as GPUs
only under a command that asks for NVIDIA's, such as `lspci -vv -d 10de:`; otherwise a note gives
the narrow links.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gputopo.hardware.catalogue import model_of, nvidia_name
from gputopo.hardware.rates import PCIE_GENERATIONS
from gputopo.prose import counted, listed
from gputopo.reading import limits
from gputopo.reading.devices import Gpu, Pcie, PcieHop, pci_address
from gputopo.reading.events import Event, EventKind
from gputopo.reading.quotations import quotation
from gputopo.sources.host.pci import with_path
from gputopo.sources.text.fragment import Fragment
from gputopo.sources.text.tables import grepped_apart, records

_HEADING = re.compile(
    r"(?<![\w:.])((?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])[ \t]+"
    r"((?:[\w-]+[ \t]+){0,5}?[\w-]+(?:[ \t]+\[[0-9a-f]{4}\])?:[ \t].*)",
    re.I,
)
_GPU = re.compile(r"(?:3D|VGA\s+compatible)\s+controller[^:]*:\s+NVIDIA", re.I)
_DEVICE_ID = re.compile(r"(?:Device\s+|10de:)([0-9a-f]{4})\b", re.I)
_MODEL = re.compile(r":\s+NVIDIA[^\[]*\[([^\]:]{1,80})\]", re.I)
_VIRTUAL = re.compile(r"QEMU|Red\s+Hat|VMware|Hyper-V|Amazon\.com|XIO3130", re.I)
_LINK = r"\s.{0,40}?Speed\s+(?:([0-9.]{1,4})GT/s|unknown)[^,\n]*,\s+Width\s+x([0-9]{1,2})\b"
_LONGEST_PATH = 16
_WIDEST = 16  # lanes


class _PciDevice(NamedTuple):
    address: str
    title: str
    body: str


def read(text: str) -> Iterator[Fragment]:
    grepped, text = grepped_apart(text, _HEADING)
    yield from _grepped(grepped)
    _, *parts = _HEADING.split(text)
    devices: dict[str, _PciDevice] = {}
    for label, title, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        address = pci_address(label)
        # A plain `lspci` may stand beside the verbose one.
        if address and (address not in devices or _link("LnkSta:", body) != (None, None)):
            devices[address] = _PciDevice(address, title, body)
    bridges = {
        f"{device.address.partition(':')[0]}:{bus[1].lower()}": device
        for device in devices.values()
        if (bus := re.search(r"Bus:\s+primary=\w+,\s+secondary=([0-9a-f]{2})", device.body, re.I))
    }
    found = sorted(device for device in devices.values() if _GPU.match(device.title))
    limits.check_device_count(len(found))
    # A device that has left the bus answers every read with ones.
    gone = [device for device in found if re.search(r"\(rev\s+ff\)", device.title, re.I)]
    is_virtual = any(_VIRTUAL.search(bridge.title) for bridge in bridges.values())
    if found:
        yield Fragment(
            output="lspci",
            gpus=tuple(_gpu(n, device, bridges, is_virtual) for n, device in enumerate(found)),
            events=tuple(
                Event(kind=EventKind.GPU_LOST, text=quotation(each.title), pci=each.address)
                for each in gone
            ),
            virtualized=is_virtual or None,
            numbered_by="lspci",
            is_by_address=True,
            is_cut=True,
        )


def _grepped(text: str) -> Iterator[Fragment]:
    """Lines with no device above them. Only a command that asks for NVIDIA's shows them as GPUs."""
    gpus: list[Gpu] = []
    notes = []
    for output in re.split(r"(?i)(?=\blspci\b)", text):
        lines = re.findall(r"(?i)\b(LnkCap|LnkSta):(.*\bWidth\s.*)", output)
        links = (
            "".join(f"{key}:{value}\n" for key, value in each.items()) for each in records(lines)
        )
        hops = [_hop(_PciDevice("", "", body)) for body in links]
        if re.match(r"lspci.*(?:10de|nvidia)", output, re.I):
            gpus = [Gpu(index=n, pcie=_pcie(hop, None)) for n, hop in enumerate(hops)] or gpus
        elif hops:
            narrow = (h for h in hops if 0 < (h.current_width or 0) < (h.max_width or 0))
            widths = listed(f"x{hop.current_width} of x{hop.max_width}" for hop in narrow)
            notes.append(
                f"{f'Some PCIe links run at {widths}' if widths else 'No PCIe link is narrow'}. "
                "The lines do not show which devices are GPUs, as `sudo lspci -vv` would."
            )
    if controls := re.findall(r"(?i)ACSCtl:.*", text):
        count = sum(bool(_hop(_PciDevice("", "", line)).acs_redirects) for line in controls)
        effect = " On a switch above a GPU, that slows or breaks peer copies and GPUDirect RDMA."
        ports = counted(len(controls), "PCIe port")
        notes.append(f"ACS redirects traffic on {count} of {ports}.{effect if count else ''}")
    limits.check_device_count(len(gpus))
    if gpus or notes:
        yield Fragment(
            output="lspci",
            gpus=tuple(gpus),
            problems=tuple(notes),
            numbered_by="lspci" if gpus else None,
            is_by_address=bool(gpus),
            is_cut=True,
        )


def _pcie(own: PcieHop, port_generation: int | None) -> Pcie:
    return Pcie(
        generation=port_generation and min(port_generation, own.max_generation or port_generation),
        width=own.max_width,
        gpu_generation=own.max_generation,
        current_generation=own.current_generation,
        current_width=own.current_width,
    )


def _gpu(
    index: int, device: _PciDevice, bridges: Mapping[str, _PciDevice], is_virtual: bool
) -> Gpu:
    path = [device]
    while len(path) < _LONGEST_PATH and (above := bridges.get(path[0].address.rpartition(":")[0])):
        if above in path:
            break
        path.insert(0, above)
    own = _hop(device)
    # A hypervisor makes up the speeds and widths of its bridges.
    hops = tuple(PcieHop(pci=each.address) if is_virtual else _hop(each) for each in path)
    pcie = _pcie(own, hops[-2].max_generation if len(hops) > 1 else None)
    gpu = Gpu(index=index, name=_name(device.title), pci=device.address)
    return with_path(gpu, pcie, hops) if own.max_width or own.current_width else gpu


def _name(title: str) -> str | None:
    device_id, model = _DEVICE_ID.search(title), _MODEL.search(title)
    names = (device_id and nvidia_name(int(device_id[1], 16)), model and model[1])
    return next((name for name in names if model_of(name).name), None)


def _hop(device: _PciDevice) -> PcieHop:
    most, now = _link("LnkCap:", device.body), _link("LnkSta:", device.body)
    control = re.search(r"ACSCtl:(.*)", device.body, re.I)
    is_downgraded = re.search(r"Width\s+x[1248]\s+\(downgraded", device.body, re.I)
    return PcieHop(
        pci=device.address,
        max_generation=most[0],
        max_width=most[1] or (_WIDEST if is_downgraded else None),
        current_generation=now[0],
        current_width=now[1],
        acs_redirects=control and bool(re.search(r"(?:Req|Cmplt)Redir\+", control[1], re.I)),
    )


def _link(label: str, body: str) -> tuple[int | None, int | None]:
    found = re.search(label + _LINK, body, re.I)
    return (PCIE_GENERATIONS.get(found[1]), int(found[2]) or None) if found else (None, None)
