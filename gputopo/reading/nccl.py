"""What NCCL's debug log says of a job."""

from gputopo.reading.base import Count, Index, Record, StrEnum


class Transport(StrEnum):
    P2P = "p2p"
    SHARED_MEMORY = "shared-memory"
    SOCKET = "socket"
    INFINIBAND = "infiniband"  # or RoCE
    PLUGIN = "plugin"


NETWORK_TRANSPORTS = (Transport.SOCKET, Transport.INFINIBAND, Transport.PLUGIN)


class Lack(StrEnum):
    """Something that NCCL looked for, and did not find."""

    VERBS_LIBRARY = "verbs-library"
    RDMA_DEVICE = "rdma-device"
    PLUGIN = "plugin"
    PLUGIN_DEVICE = "plugin-device"  # the plugin was loaded, and did not start
    RDMA_PROVIDER = "rdma-provider"  # libfabric fell back to TCP


class LoggedGpu(Record, frozen=True, kw_only=True):
    """A GPU. Older versions of NCCL log its address only."""

    index: Index | None = None  # as nvidia-smi shows it to the process
    pci: str | None = None


class LoggedRank(Record, frozen=True, kw_only=True):
    number: Index
    host: str | None
    device: LoggedGpu


class Connections(Record, frozen=True, kw_only=True):
    """The channels that NCCL set up in one way."""

    via: str  # as NCCL spells it, without a NIC's number: P2P/CUMEM/read, NET/IB/GDRDMA
    transport: Transport
    count: Count
    hosts: tuple[str, ...] = ()  # that logged one
    ranks: tuple[tuple[Index, Index], ...] = ()  # of a large job, only the first pairs
    devices: tuple[tuple[LoggedGpu, LoggedGpu], ...] = ()
    nics: tuple[tuple[str | None, Count], ...] = ()  # the host, and NCCL's number for the NIC there

    @property
    def has_gpudirect(self) -> bool:
        return "GDRDMA" in self.via.upper()


class NcclJob(Record, frozen=True, kw_only=True):
    library: str = "NCCL"
    version: str | None = None
    rank_count: Count = 0  # zero if the log does not show it
    host_count: Count = 1  # at the least
    ranks: tuple[LoggedRank, ...] = ()
    connections: tuple[Connections, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()
    networks: tuple[str, ...] = ()  # those that NCCL chose, whether or not it needed one
    nics: tuple[str, ...] = ()
    infiniband_ports: Count = 0  # that NCCL found up, by their names on any host
    lacks: tuple[Lack, ...] = ()
    has_nvls: bool | None = None  # whether reduction in an NVSwitch is available
    has_nvlink_between_hosts: bool = False

    def by(self, *transports: Transport) -> list[Connections]:
        return [each for each in self.connections if each.transport in transports]

    def setting(self, name: str) -> str | None:
        return dict(self.settings).get(name)
