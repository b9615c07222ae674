"""Reads AMD GPUs from the kernel's KFD topology in sysfs.

- Indices are in PCI order, as amd-smi's are, and `cuda:N` is HIP's ordinal.
- A partitioned GPU counts as one GPU. A GPU is left out if its files, its render device or
  `/dev/kfd` cannot be opened.
- GPUs that are more than one xGMI hop apart, as on the MI250X, are not linked.
- `ROCR_VISIBLE_DEVICES` filters the GPUs first. `HIP_VISIBLE_DEVICES`, or else
  `CUDA_VISIBLE_DEVICES`, then indexes what is left. HIP does not skip spaces, so its list ends at
  the space in `0, 1`.
- `gputopo select 2 --env` sets `ROCR_VISIBLE_DEVICES`, and resets the other two variables if they
  were set.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from gputopo.hardware.catalogue import amd_name, model_of
from gputopo.prose import counted
from gputopo.reading import Reading, Source
from gputopo.reading.devices import FarEnd, Gpu, HostLink, NvLinkPort, NvLinks, Partition, Vendor
from gputopo.reading.links import Link, LinkKind
from gputopo.sources.host.files import Root, whole_number
from gputopo.sources.host.pci import device_folder, level_between, locate

_TOPOLOGY_FOLDERS = ("sys/devices/virtual/kfd/kfd/topology", "sys/class/kfd/kfd/topology")
_XGMI = 11
_ONE_HOP_WEIGHT = 15
_MOST_LINKS_TO_A_PEER = 8
_MOST_PEERS_IN_A_MESH = 7
_MOST_INTEGRATED_SIMDS = 32

Properties = Mapping[str, int]


class _KfdNode(NamedTuple):
    number: int
    properties: Properties
    links: list[Properties]
    are_links_read: bool
    memory_bytes: int | None
    lists_peers: bool  # old kernels do not say which GPUs have peer access over PCIe

    @property
    def uuid(self) -> str | None:
        unique_id = self.properties.get("unique_id")
        return f"GPU-{unique_id:016x}" if unique_id else None

    @property
    def pci(self) -> str | None:
        """The card's address. A partition may put its own number in the function bits."""
        location, domain = self.properties.get("location_id"), self.properties.get("domain", 0)
        if not location or location > 0xFFFF or domain > 0xFFFFFFFF:
            return None
        return f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.0"


def read(root: Root) -> Reading | None:
    """None on a machine without AMD GPUs. The allocation is left for `allocate_rocm`."""
    folder = next(
        (f"{each}/nodes" for each in _TOPOLOGY_FOLDERS if root.names(f"{each}/nodes")), ""
    )
    numbers = [
        n
        for name in (root.names(folder) if folder else ())
        if (n := whole_number(name)) is not None
    ]
    nodes = [_read_node(root, f"{folder}/{number}", number) for number in numbers]
    # A withheld GPU stays listed, but its files cannot be read.
    cpus = {
        node.number
        for node in nodes
        if node.properties.get("cpu_cores_count") and not node.properties.get("simd_count")
    }
    usable = [n for n in nodes if n.properties.get("simd_count") and _is_given(root, n)]
    hidden = len(nodes) - len(cpus) - len(usable)
    if not usable and not hidden:
        return None
    cards = _cards(usable)
    ordinals = {node.number: ordinal for ordinal, node in enumerate(usable)}
    addresses = {node.number: node.pci for node in nodes}
    gpus = [_gpu(root, index, card, cpus, addresses, ordinals) for index, card in enumerate(cards)]
    problem = (
        f"{counted(hidden, 'AMD device')} in /sys cannot be read or opened: left out. "
        "A container needs /dev/kfd and each GPU's /dev/dri/renderD* device."
    )
    return Reading(
        source=Source.KFD,
        driver_version=root.text("sys/module/amdgpu/version")[:64] or None,
        gpus=tuple(gpus),
        links=tuple(_link(root, a, b) for a, b in combinations(zip(gpus, cards, strict=True), 2)),
        problems=(problem,) if hidden else (),
    )


def _read_node(root: Root, folder: str, number: int) -> _KfdNode:
    def properties(path: str) -> Properties:
        lines = (line.partition(" ") for line in root.text(f"{path}/properties").splitlines())
        return {key: n for key, _, value in lines if (n := whole_number(value.strip())) is not None}

    def links(kind: str) -> list[Properties]:
        return [properties(f"{folder}/{kind}/{name}") for name in root.names(f"{folder}/{kind}")]

    own, direct, indirect = properties(folder), links("io_links"), links("p2p_links")
    intact = [link for link in direct + indirect if {"type", "node_to"} <= link.keys()]
    are_read = all(link in intact for link in direct) and len(direct) >= own.get(
        "io_links_count", 1
    )
    lists_peers = len(indirect) == own.get("p2p_links_count") and len(intact) == len(
        direct + indirect
    )
    memory_bytes = properties(f"{folder}/mem_banks/0").get("size_in_bytes") or None
    return _KfdNode(number, own, intact, are_read, memory_bytes, are_read and lists_peers)


def _is_given(root: Root, node: _KfdNode) -> bool:
    """ROCm must open /dev/kfd and the GPU's render device. A root with no /dev cannot tell."""
    minor = node.properties.get("drm_render_minor")
    devices = ["kfd"] if minor is None else ["kfd", f"dri/renderD{minor}"]
    can_open = (os.access(root.folder / "dev" / name, os.R_OK | os.W_OK) for name in devices)
    return not root.names("dev") or all(can_open)


def _cards(nodes: Sequence[_KfdNode]) -> list[list[_KfdNode]]:
    """The partitions of each physical GPU, in PCI order as amd-smi numbers them."""
    by_unique_id = {n.properties.get("unique_id") or -n.number: n.pci for n in nodes if n.pci}
    by_card = defaultdict(list)
    for node in nodes:
        identity = node.properties.get("unique_id") or -node.number
        by_card[node.pci or by_unique_id.get(identity) or f"unknown {identity}"].append(node)
    return [sorted(by_card[key], key=lambda node: node.pci is None) for key in sorted(by_card)]


def _name(card: Sequence[_KfdNode]) -> str:
    return amd_name(card[0].properties.get("device_id"))


def _direct_xgmi(card: Sequence[_KfdNode]) -> Iterator[Properties]:
    """Peers beyond one hop are listed too, with no bandwidth; partitions list every peer so."""
    own = {node.number for node in card}
    is_mesh = _is_mesh(card)
    for link in card[0].links:
        weight = link.get("weight", _ONE_HOP_WEIGHT)
        is_own_partition = link["node_to"] in own or (is_mesh and weight < _ONE_HOP_WEIGHT)
        is_one_hop = link.get("max_bandwidth") or weight <= _ONE_HOP_WEIGHT
        if link["type"] == _XGMI and not is_own_partition and (is_one_hop or is_mesh):
            yield link


def _is_mesh(card: Sequence[_KfdNode]) -> bool:
    """Only GPUs that are built as a full mesh can be partitioned."""
    return len(card) > 1 or model_of(_name(card)).full_mesh


def _count_and_rate(card: Sequence[_KfdNode], link: Properties) -> tuple[int, float | None]:
    model, reported = model_of(_name(card)), link.get("max_bandwidth", 0) / 1000
    if not reported:
        return 1, model.link_gb_per_s
    if model.full_mesh:
        return 1, min(reported, model.link_gb_per_s or reported)
    count = round(reported / (model.link_gb_per_s or reported))
    return min(max(count, 1), _MOST_LINKS_TO_A_PEER), reported


def _ports(
    card: Sequence[_KfdNode], cpus: set[int], addresses: Mapping[int, str | None]
) -> NvLinks:
    to_peers = {
        addresses.get(link["node_to"]) or link["node_to"]: link
        for link in _direct_xgmi(card)
        if link["node_to"] not in cpus
    }
    ends = []
    for link in to_peers.values():
        count, rate = _count_and_rate(card, link)
        ends += [(addresses.get(link["node_to"]), rate and rate / count)] * count
    if _is_mesh(card):
        # The partitions of a withheld GPU cannot be told apart, and would each count as a link.
        ends = sorted(ends, key=lambda end: end[0] is None)[:_MOST_PEERS_IN_A_MESH]
    ports = (
        NvLinkPort(number=n, active=True, far_end=FarEnd.GPU, far_pci=pci, signalling_gb_per_s=rate)
        for n, (pci, rate) in enumerate(ends)
    )
    return NvLinks(supported=bool(ends or model_of(_name(card)).links), ports=tuple(ports))


def _gpu(
    root: Root,
    index: int,
    card: Sequence[_KfdNode],
    cpus: set[int],
    addresses: Mapping[int, str | None],
    ordinals: Mapping[int, int],
) -> Gpu:
    node, name = card[0], _name(card)
    to_cpus = sorted(
        (link for link in node.links if link["node_to"] in cpus),
        key=lambda link: link.get("weight", 0),
    )
    is_coherent = bool(to_cpus) and to_cpus[0]["type"] == _XGMI
    busy = root.text(f"{device_folder(node.pci)}/gpu_busy_percent") if node.pci else ""
    total, used = (
        root.number(f"{device_folder(node.pci)}/mem_info_vram_{part}") if node.pci else None
        for part in ("total", "used")
    )
    return Gpu(
        index=index,
        vendor=Vendor.AMD,
        name=name,
        uuid=node.uuid,
        pci=node.pci,
        memory_bytes=node.memory_bytes if len(card) == 1 else None,
        # KFD lists the CPUs first, one node for each NUMA node.
        numa_list=str(to_cpus[0]["node_to"]) if to_cpus else None,
        partitions=tuple(Partition(ordinal=ordinals[n.number], uuid=n.uuid) for n in card),
        integrated=len(card) == 1 and node.properties["simd_count"] <= _MOST_INTEGRATED_SIMDS,
        utilization_percent=whole_number(busy),
        free_memory_bytes=total - used
        if total and used is not None and used <= total < 2**50
        else None,
        nvlinks=_ports(card, cpus, addresses) if node.are_links_read else None,
        host_link=HostLink(kind=LinkKind.XGMI) if is_coherent else None,
    )


def _link(root: Root, one: tuple[Gpu, list[_KfdNode]], other: tuple[Gpu, list[_KfdNode]]) -> Link:
    (a, a_card), (b, b_card) = one, other
    locations = (locate(root, device_folder(gpu.pci)) if gpu.pci else None for gpu in (a, b))
    level = level_between(next(locations), next(locations), is_one_node=False)
    if level is None and a.numa_list and b.numa_list:
        level = LinkKind.NODE if a.numa_list == b.numa_list else LinkKind.SYS
    is_listed = False
    # Each link is listed from both ends, so one damaged file loses nothing.
    for card, peer in ((a_card, b_card), (b_card, a_card)):
        targets = {node.number for node in peer}
        is_listed |= any(link["node_to"] in targets for link in card[0].links)
        for link in _direct_xgmi(card):
            if link["node_to"] in targets:
                count, rate = _count_and_rate(card, link)
                return Link(
                    ends=(a.node, b.node),
                    kind=LinkKind.XGMI,
                    linked=True,
                    link_count=count,
                    gb_per_s=rate,
                    switched=False,
                    pcie_level=level,
                    peer_access=True,
                )
    return Link(
        ends=(a.node, b.node),
        kind=level,
        linked=False if a_card[0].are_links_read or b_card[0].are_links_read else None,
        pcie_level=level,
        peer_access=is_listed
        or (False if a_card[0].lists_peers and b_card[0].lists_peers else None),
    )
