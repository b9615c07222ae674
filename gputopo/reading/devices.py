"""GPUs, NICs and their host. None always means unknown."""

import re

from gputopo.reading import ranges
from gputopo.reading.base import Count, Index, Rate, Record, Size, Small, StrEnum
from gputopo.reading.health import FabricFault, Health, LinkErrors, NicErrors
from gputopo.reading.links import LinkKind

# A desktop or a monitoring agent keeps an otherwise idle GPU at a few percent.
_BUSY_PERCENT = 10
# The smallest CUDA context takes more than this.
_SMALLEST_JOB_BYTES = 32 * 2**20
# NVML's utilisation covers up to the last second, which may be work that has just ended.
UTILIZATION_PERIOD_SECONDS = 1.1
# The driver and a desktop take less memory than both of these.
_IDLE_MEMORY_SHARE, _IDLE_MEMORY_BYTES = 0.1, 2 * 2**30
# NVML, CUDA and sysfs each spell a PCI address differently.
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.([0-7]))?", re.I)
_HIGHEST_DEVICE = 0x1F


class Vendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"


class Iommu(StrEnum):
    PASSTHROUGH = "passthrough"
    TRANSLATING = "translating"


class FarEnd(StrEnum):
    GPU = "gpu"
    SWITCH = "switch"
    CPU = "cpu"
    HIDDEN = "hidden"  # the driver answered with a placeholder for an address


class NvLinkPort(Record, frozen=True, kw_only=True):
    number: Small
    active: bool | None = None  # a sleeping link is active: traffic wakes it
    disabled: bool = False  # it has trained, but the driver bars traffic from it
    far_end: FarEnd | None = None
    far_pci: str | None = None
    signalling_gb_per_s: Rate | None = None  # as the driver reports it; above the nominal rate


class NvLinks(Record, frozen=True, kw_only=True):
    """One GPU's NVLink or xGMI links, as reported. A source may leave out inactive ports."""

    supported: bool = True
    ports: tuple[NvLinkPort, ...] = ()
    errors: tuple[LinkErrors, ...] | None = None  # only of the links that have had any

    @property
    def outward(self) -> tuple[NvLinkPort, ...]:
        """The active ports that could lead to another GPU."""
        return tuple(port for port in self.ports if port.active and port.far_end != FarEnd.CPU)

    @property
    def fully_read(self) -> bool:
        return all(port.active is not None for port in self.ports)


class Pcie(Record, frozen=True, kw_only=True):
    generation: Small | None = None  # the most that GPU and slot both support
    width: Small | None = None
    gpu_generation: Small | None = None  # the most that the GPU supports
    current_generation: Small | None = None  # drops at idle
    current_width: Small | None = None
    slot_width: Small | None = None  # the most that the port above the GPU supports
    uplink_gb_per_s: Rate | None = None  # the nominal rate of the slowest hop above that port

    @property
    def expected_width(self) -> int | None:
        """NVML's maximum can be the GPU's alone, so a narrower slot is only ruled out by sysfs."""
        widths = (self.width, self.slot_width or self.current_width)
        return min((width for width in widths if width), default=None)


class PcieHop(Record, frozen=True, kw_only=True):
    """A bridge above a device, or the device itself."""

    pci: str
    max_generation: Small | None = None
    max_width: Small | None = None
    current_generation: Small | None = None
    current_width: Small | None = None
    acs_redirects: bool | None = None


class HostLink(Record, frozen=True, kw_only=True):
    """The path between a GPU and its CPU."""

    kind: LinkKind
    link_count: Index | None = None  # those that are active
    links_present: Small | None = None
    gb_per_s: Rate | None = None  # nominal


class FabricState(StrEnum):
    NOT_STARTED = "not-started"
    IN_PROGRESS = "in-progress"
    COMPLETE = "complete"


class Fabric(Record, frozen=True, kw_only=True):
    """A GPU's registration with the NVSwitch fabric."""

    state: FabricState
    failure: str | None = None
    cluster_uuid: str | None = None
    clique_id: Count | None = None
    faults: tuple[FabricFault, ...] | None = None  # from its health mask and summary

    @property
    def ready(self) -> bool:
        return self.state == FabricState.COMPLETE and self.failure is None


class Partition(Record, frozen=True, kw_only=True):
    ordinal: Index  # as ROCR_VISIBLE_DEVICES counts
    uuid: str | None = None
    allocated: bool = False


class Gpu(Record, frozen=True, kw_only=True):
    """One GPU. A field is None where it is unknown.

    Attributes:
        index: Its number as nvidia-smi or amd-smi shows it.
        cuda_index: The N of `cuda:N` in the probing process. On AMD, it is HIP's ordinal.
        vendor: `nvidia` or `amd`.
        name: The model, as the driver names it.
        uuid: Its UUID, which stays the same when the indices change.
        pci: Its PCI address, as sysfs spells it.
        minor: The N of `/dev/nvidiaN`.
        compute_capability: The major and the minor number.
        memory_bytes: The size that the driver reports, or else the model's nominal size.
        free_memory_bytes: What was free when it was read.
        cpus: The CPUs that are near it.
        numa_nodes: The NUMA nodes that are near it.
        mig: Whether it is in MIG mode.
    """

    index: Index
    cuda_index: Index | None = None
    vendor: Vendor = Vendor.NVIDIA
    name: str | None = None
    uuid: str | None = None
    pci: str | None = None
    minor: Count | None = None
    compute_capability: tuple[Count, Count] | None = None
    memory_bytes: Size | None = None
    is_memory_nominal: bool = False  # the input did not show it
    cpu_list: str | None = None
    numa_list: str | None = None
    gpu_numa_id: Count | None = None  # the NUMA node of the GPU's own memory
    mig: bool | None = None
    mig_uuids: tuple[str, ...] = ()
    partitions: tuple[Partition, ...] = ()  # AMD: the devices that ROCm makes of it
    integrated: bool = False  # a CPU's own small graphics unit
    utilization_percent: Count | None = None
    free_memory_bytes: Size | None = None
    used_memory_bytes: Size | None = None  # by processes, hidden ones too, and not by the driver
    own_memory_bytes: Size | None = None  # by the process that probed, where NVML lists it
    # A process has it in exclusive mode, or its compute mode prohibits all use.
    refuses_contexts: bool | None = None
    nvlinks: NvLinks | None = None
    pcie: Pcie | None = None
    pcie_path: tuple[PcieHop, ...] = ()  # from the root port down to the GPU
    pcie_switches: tuple[PcieHop, ...] | None = None  # from the top, where ports are not given
    iommu: Iommu | None = None
    host_link: HostLink | None = None
    fabric: Fabric | None = None
    health: Health = Health()

    @property
    def cpus(self) -> tuple[int, ...] | None:
        return ranges.expand(self.cpu_list)

    @property
    def numa_nodes(self) -> tuple[int, ...] | None:
        return ranges.expand(self.numa_list)

    @property
    def node(self) -> str:
        """Its name in the matrix and in the graph."""
        return gpu_node(self.index)

    @property
    def pcie_links(self) -> list[tuple[PcieHop, PcieHop]]:
        """The upper and lower end of each link on its path, its own first."""
        upwards = self.pcie_path[::-1]
        return list(zip(upwards[1::2], upwards[::2], strict=False))

    @property
    def pcie_uplinks(self) -> list[tuple[PcieHop, PcieHop]]:
        return self.pcie_links[1:]

    @property
    def is_busy(self) -> bool:
        """Without persistence mode, the driver's own start-up shows as load on an empty GPU."""
        if self.used_memory_bytes is not None and self.used_memory_bytes < _SMALLEST_JOB_BYTES:
            return False
        return (self.utilization_percent or 0) >= _BUSY_PERCENT

    @property
    def has_memory_in_use(self) -> bool:
        if self.memory_bytes is None or self.free_memory_bytes is None:
            return False
        idle = max(_IDLE_MEMORY_SHARE * self.memory_bytes, _IDLE_MEMORY_BYTES)
        return self.memory_bytes - self.free_memory_bytes > idle

    @property
    def outward_ports(self) -> tuple[NvLinkPort, ...]:
        return self.nvlinks.outward if self.nvlinks else ()

    def ports_to(self, far_end: FarEnd) -> tuple[NvLinkPort, ...]:
        ports = self.nvlinks.ports if self.nvlinks else ()
        return tuple(port for port in ports if port.active and port.far_end == far_end)

    def __str__(self) -> str:
        return self.node

    def __repr__(self) -> str:
        return f"Gpu(index={self.index}, name={self.name!r}, uuid={self.uuid!r})"


class LostGpu(Record, frozen=True, kw_only=True):
    """A GPU that the driver counts but cannot reach.

    Attributes:
        index: Its number as nvidia-smi shows it.
        reason: What the driver answered.
        pci: Its PCI address, if that is known.
    """

    index: Index
    reason: str
    pci: str | None = None
    allocated: bool = True
    needs_reset: bool = False  # the driver gave that as the reason


class Nic(Record, frozen=True, kw_only=True):
    """One InfiniBand or RoCE port. A field is None where it is unknown.

    Attributes:
        node: Its column in the matrix and its node in the graph, such as `NIC0`.
        name: The device's name, such as `mlx5_0`.
        pci: Its PCI address.
        active: Whether the port is up.
        link_layer: `InfiniBand` or `RoCE`.
        gb_per_s: The port's rate in one direction.
    """

    node: str
    name: str | None = None
    pci: str | None = None
    active: bool | None = None
    link_layer: str | None = None
    gb_per_s: Rate | None = None
    device_id: str | None = None  # the PCI vendor and device, as in 15b3:1021
    pcie_width: Small | None = None
    pcie_generation: Small | None = None
    awaits_manager: bool = False  # its link is up, and no subnet manager has taken it in
    errors: NicErrors | None = None  # only where it was watched
    virtual_function: bool = False
    card: str | None = None  # the same for the ports of one adapter, where `pci` does not show that

    def __str__(self) -> str:
        return self.name or self.node


def gpu_node(index: int) -> str:
    return f"GPU{index}"


def pci_address(text: str) -> str | None:
    """The address as sysfs spells it. None for anything else, `FFFFFFFF:FF:FF.0` included."""
    match = _ADDRESS.fullmatch(text.strip())
    if match is None:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    if device > _HIGHEST_DEVICE:
        return None
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"
