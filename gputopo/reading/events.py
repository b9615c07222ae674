"""What a log says went wrong."""

from gputopo.reading.base import Count, Index, Record, StrEnum


class EventKind(StrEnum):
    XID = "xid"
    SXID = "sxid"
    GPU_LOST = "gpu-lost"
    INIT_FAILED = "init-failed"  # the driver could not start a GPU, and does not list it
    NEEDS_RESET = "needs-reset"
    FORBIDDEN = "forbidden"
    MEMORY_ERROR = "memory-error"
    THROTTLED = "throttled"
    LINK_DOWN = "link-down"
    LINK_UNREAD = "link-unread"  # it is listed with no state, or with no speed
    LINK_ERROR = "link-error"
    PEER_ACCESS_DISABLED = "peer-access-disabled"
    FABRIC_NOT_READY = "fabric-not-ready"
    MANAGER_FAILED = "manager-failed"  # the fabric manager did not start, or died
    MANAGER_STOPPED = "manager-stopped"  # it does not run, and has not failed
    IOMMU_FAULT = "iommu-fault"  # of a device that the line does not show to be a GPU
    RDMA_FAILED = "rdma-failed"  # a transfer of perftest
    NVLS_FAILED = "nvls-failed"
    WRONG_DATA = "wrong-data"
    SHARED_MEMORY_FULL = "shared-memory-full"
    DRIVER_UNREACHABLE = "driver-unreachable"
    # Only earlier snapshots have these three, since a job's errors are now clues.
    NETWORK_ERROR = "network-error"
    CRASH = "crash"
    WARNING = "warning"
    OTHER = "other"  # an error that a tool reports, of no kind above


class Event(Record, frozen=True, kw_only=True):
    kind: EventKind
    text: str  # as it was logged
    gpus: tuple[Index, ...] = ()  # as nvidia-smi numbers them, where that is known
    pci: str | None = None  # of the GPU, or of the NVSwitch for an SXid
    host: str | None = None
    number: Index | None = None  # of an Xid or an SXid
    is_fatal: bool | None = None  # where the line says
    count: Count = 1
    file: str | None = None  # where the first of them stands
    line: Count | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """Events of one identity are repeats, and the first stands for them all."""
        place = self.host or (self.pci and self.file)  # the hosts of a cluster share addresses
        return (self.kind, self.number, self.is_fatal, self.gpus, self.pci, place)


def short_host(host: str) -> str:
    """Without its domain. An address stays whole."""
    return host if host[:1].isdigit() else host.lower().partition(".")[0]
