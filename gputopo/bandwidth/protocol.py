"""What the parent and the worker say to each other."""

from gputopo.reading.base import Record
from gputopo.reading.measurement import Cell, Measurement, Status


class RailEnd(Record, frozen=True, kw_only=True):
    nic: str
    gpu: int


class RankRange(Record, frozen=True, kw_only=True):
    """One host's place in an all-reduce. Its GPUs are the ranks from `first_rank` on."""

    first_rank: int
    rank_count: int
    size_bytes: int
    seed: int
    rail: RailEnd | None = None  # to use only one GPU and one NIC
    is_ring: bool = False
    unique_id: bytes | None = None  # None for the host that is to make it


class UniqueId(Record, frozen=True, kw_only=True, tag=True):
    """It is good for as long as the worker that made it lives."""

    value: bytes


class Target(Record, frozen=True, kw_only=True):
    index: int
    uuid: str
    pci: str | None = None
    rocr_ordinal: int | None = None  # only on AMD
    cpus: tuple[int, ...] = ()  # those of its own CPUs that this process may use
    has_nvml: bool = False
    uplinks: tuple[str, ...] = ()  # the lower end of each PCIe link above its own
    nvlinks: tuple[int, ...] = ()  # the numbers of its active links


class Task(Record, frozen=True, kw_only=True):
    cell: Cell
    low: float | None = None  # the GB/s near which it is timed again


class WorkerJob(Record, frozen=True, kw_only=True):
    targets: tuple[Target, ...]
    batches: tuple[tuple[Task, ...], ...]  # the tasks of a batch run at the same time
    rank_range: RankRange | None = None  # only for an all-reduce that spans hosts
    watches_xids: bool = False


class Preparing(Record, frozen=True, kw_only=True, tag=True):
    """Set-up begins, which may be slow on a healthy machine."""

    step: str
    gpu: int | None = None
    is_for_one_batch: bool = False


class Transferring(Record, frozen=True, kw_only=True, tag=True):
    """The next batch's bytes begin to move."""

    total_bytes: int


class Finished(Record, frozen=True, kw_only=True, tag=True):
    """The next batch's results."""

    measurements: tuple[Measurement, ...]
    is_last: bool = False  # after an error, CUDA's state is not to be trusted


class Unusable(Record, frozen=True, kw_only=True, tag=True):
    """A GPU cannot be set up; or CUDA itself, if `gpu` is None. The worker exits."""

    gpu: int | None
    status: Status
    reason: str
    cuda_error: int | None = None


class MissingLibrary(Record, frozen=True, kw_only=True, tag=True):
    """The worker exits."""

    library: str
    detail: str


class UnknownArchitecture(Record, frozen=True, kw_only=True, tag=True):
    """This release of NVRTC cannot compile for a GPU. The worker exits."""

    capability: tuple[int, int]
    nvrtc: tuple[int, int]


def first_line(error: Exception) -> str:
    lines = [line.strip(" =") for line in str(error).splitlines()]
    return next(filter(None, lines), type(error).__name__)[:300]


WorkerMessage = (
    Preparing | Transferring | Finished | Unusable | MissingLibrary | UnknownArchitecture | UniqueId
)
