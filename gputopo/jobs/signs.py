"""The ways in which a job fails: what each means, and what to do about it."""

import enum
from typing import NamedTuple

from gputopo.reading.base import StrEnum
from gputopo.reading.job import Clue


class Cause(StrEnum):
    """`machine`, `network`, `setup`, `program`, `scheduler` or `unknown`."""

    MACHINE = "machine"
    NETWORK = "network"
    SETUP = "setup"
    PROGRAM = "program"
    SCHEDULER = "scheduler"
    UNKNOWN = "unknown"


class Tier(enum.IntEnum):
    """A failure of one tier can bring about those of the later ones, so the first is the cause."""

    HARDWARE = enum.auto()
    STATED = enum.auto()  # the message says what is wrong
    EXCEPTION = enum.auto()
    KERNEL = enum.auto()  # a fault that is not from the job's own log, and may be older than it
    AMBIGUOUS = enum.auto()  # a program or a GPU may cause it
    NIC = enum.auto()
    DEATH = enum.auto()  # a process died without a word
    ROUTE = enum.auto()  # a rank says the same if its peer has died
    LAG = enum.auto()
    STOPPED = enum.auto()
    TIMEOUT = enum.auto()
    ECHO = enum.auto()
    WARNING = enum.auto()  # it does not show that the job failed
    STATE = enum.auto()  # where a rank was, which is no error


class Blames(enum.Enum):
    PROCESS = enum.auto()  # that wrote the line
    HOST = enum.auto()  # of that process
    NAMED = enum.auto()  # the ranks or the host that the line names
    COMMON_END = enum.auto()  # the host that several failed connections share
    NOBODY = enum.auto()


class Sign(NamedTuple):
    code: str  # snapshots hold it, so it never changes
    cause: Cause
    tier: Tier
    says: str  # `$who` is the culprit, and `$nic` its NIC
    next_step: str
    blames: Blames = Blames.PROCESS
    is_certain: bool = True
    is_of_host: bool = False  # a set-up that the host's administrator must mend, and not the job
    hangs: bool = False

    @property
    def is_of_hardware(self) -> bool:
        return self.cause in (Cause.MACHINE, Cause.NETWORK)

    @property
    def blames_the_machine(self) -> bool:
        return self.is_of_hardware or self.is_of_host


_MACHINE, _NETWORK, _SETUP, _PROGRAM, _SCHEDULER, _UNKNOWN = Cause
_HOST, _NAMED, _NOBODY = Blames.HOST, Blames.NAMED, Blames.NOBODY
_DRAIN = "Exclude the host from the next run, and have it repaired."
_ADD_DMESG = "Give gputopo the output of `dmesg` on that host with this log"
_RECORD = (
    "Run it again with NCCL_DEBUG=INFO, TORCH_FR_BUFFER_SIZE=2000, TORCH_NCCL_DUMP_ON_TIMEOUT=1 "
    "and TORCH_FR_DUMP_TEMP_FILE=logs/trace_, and give gputopo the log of every host, the dumps "
    "and `dmesg`."
)
_TAKE_STACKS = "When it hangs again, see where that rank is with `py-spy dump --pid PID`."

# fmt: off
GPU_LOST = Sign(
    "gpu-lost", _MACHINE, Tier.HARDWARE, "the driver lost a GPU of $who",
    "Exclude the host from the next run, and have it drained and restarted.")
BAD_MEMORY = Sign(
    "bad-memory", _MACHINE, Tier.HARDWARE, "a GPU of $who had an uncorrectable memory error",
    _DRAIN)
BAD_LINK = Sign(
    "bad-link", _MACHINE, Tier.HARDWARE, "a GPU of $who had an uncorrectable NVLink error", _DRAIN)
FABRIC_DOWN = Sign(
    "fabric-down", _MACHINE, Tier.HARDWARE, "the NVSwitch fabric of $who does not work",
    "Have the fabric manager restarted, and the GPUs reset. If only NVLS failed, "
    "NCCL_NVLS_ENABLE=0 lets the job run until then.", _HOST)
GPU_FAULT = Sign(
    "gpu-fault", _MACHINE, Tier.KERNEL, "the driver reports a fault of a GPU of $who", _DRAIN)
NODE_FAILURE = Sign(
    "node-failure", _MACHINE, Tier.HARDWARE, "Slurm lost $who", _DRAIN, _NAMED)
PEER_MEMORY = Sign(
    "peer-memory", _MACHINE, Tier.AMBIGUOUS, "$who could not reach another GPU's memory",
    "Look for an Xid in that host's `dmesg`, and exclude the host. If it recurs on other hosts, "
    "suspect the program.", is_certain=False)

NIC_FAULT = Sign(
    "nic-fault", _NETWORK, Tier.NIC, "$nic on $who failed or lost its link",
    "Exclude the host, and check that port's cable, and its counters with `perfquery`.", _HOST)
NO_ANSWER = Sign(
    "no-answer", _NETWORK, Tier.ROUTE, "RDMA transfers with $who got no answer",
    "Run `ib_write_bw` between $ends, and check their cables and port counters. If no job "
    "has ever run there, check NCCL_IB_HCA, and on RoCE the GID index and the routes.",
    Blames.COMMON_END)
NO_RDMA_ROUTE = Sign(
    "no-rdma-route", _NETWORK, Tier.ROUTE, "a NIC of $who cannot reach its peer's",
    "If the NICs are on separate rails, set NCCL_CROSS_NIC=0. Otherwise check the routes between "
    "them, and keep NCCL off the NICs of other networks with NCCL_IB_HCA.", _HOST)
NO_ROUTE = Sign(
    "no-route", _NETWORK, Tier.ROUTE, "$who cannot connect to its peer",
    "Check the firewall and the routes between the hosts, and that NCCL_SOCKET_IFNAME names an "
    "interface that they share.", _HOST)
FABRIC_REQUEST = Sign(
    "fabric-request", _NETWORK, Tier.ROUTE, "libfabric's transfers with $who failed",
    "On EFA, allow all traffic within the security group, in both directions. If the job had been "
    "running, look at the peer's host.", Blames.COMMON_END)
TEST_LOST_PEER = Sign(
    "test-lost-peer", _NETWORK, Tier.ROUTE, "nccl-tests lost its connection between hosts",
    "Check `ibstat` and the firewall on that host and its partners, and run it again with "
    "NCCL_DEBUG=INFO.", _NOBODY)

GPUDIRECT_BLOCKED = Sign(
    "gpudirect-blocked", _SETUP, Tier.STATED, "the NICs of $who may not reach GPU memory",
    "Confirm it with NCCL_NET_GDR_LEVEL=0, then turn off ACS on the PCIe switches.",
    _HOST, is_of_host=True)
MEMLOCK = Sign(
    "memlock", _SETUP, Tier.STATED, "$who may not lock enough memory for RDMA",
    "Make `ulimit -l` unlimited inside the job. For Docker, add `--ulimit memlock=-1`.",
    _HOST, is_of_host=True)
RDMA_SETUP = Sign(
    "rdma-setup", _SETUP, Tier.STATED, "the RDMA library of $who refused NCCL's request",
    "Check the GID index (NCCL_IB_GID_INDEX), that NCCL_IB_HCA names NICs of one kind on every "
    "host, and that the nvidia-peermem module is loaded.", _HOST, is_of_host=True)
OLD_DRIVER = Sign(
    "old-driver", _SETUP, Tier.STATED, "the driver of $who does not suit the job's CUDA",
    "Update the driver, or use a build for an older CUDA.", _HOST, is_of_host=True)
DRIVER_UNREACHABLE = Sign(
    "driver-unreachable", _SETUP, Tier.KERNEL, "the job cannot reach the driver of $who",
    "Restart the container. If the driver was upgraded, restart the host.", _HOST, is_of_host=True)
SHARED_MEMORY = Sign(
    "shared-memory", _SETUP, Tier.STATED, "/dev/shm is too small on $who",
    "Enlarge it. For Docker, add `--shm-size 16g` or `--ipc host`.", _HOST, is_of_host=True)

DUPLICATE_GPU = Sign(
    "duplicate-gpu", _SETUP, Tier.STATED, "$who were given the same GPU",
    "Give each rank its own GPU, by its local rank, and remove any fixed device number.", _NAMED)
NO_SUCH_GPU = Sign(
    "no-such-gpu", _SETUP, Tier.STATED, "$who asked for a GPU that it does not have",
    "Start no more ranks on a host than it has GPUs, choose the device by local rank, and check "
    "CUDA_VISIBLE_DEVICES. If the host should have more, run `gputopo check` there.",
    is_certain=False)
WRONG_BUILD = Sign(
    "wrong-build", _SETUP, Tier.STATED, "the software of $who does not fit its GPU or libraries",
    "Use a build for this GPU's architecture, with the same NCCL on every host.")
NO_PEER_ACCESS = Sign(
    "no-peer-access", _SETUP, Tier.STATED, "$who needs peer access, which its GPUs lack",
    "Set NCCL_P2P_DISABLE=1, or turn off the engine's custom all-reduce.")
GPU_TAKEN = Sign(
    "gpu-taken", _SETUP, Tier.AMBIGUOUS, "another process holds the GPU of $who",
    "Look for other processes with `nvidia-smi`. If there are none, run `gputopo check` there.",
    is_certain=False)
PORT_TAKEN = Sign(
    "port-taken", _SETUP, Tier.STATED, "the port of $who is in use",
    "End the earlier job, or choose another port.")
NO_INTERFACE = Sign(
    "no-interface", _SETUP, Tier.STATED, "the settings of $who select no usable network",
    "Check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and NCCL_NET against `ip addr`.", _HOST)
WRONG_INTERFACE = Sign(
    "wrong-interface", _SETUP, Tier.ROUTE, "$who connects over an interface that leads nowhere",
    "Set NCCL_SOCKET_IFNAME=$interface, and GLOO_SOCKET_IFNAME too, so that the job uses only an "
    "interface that its hosts share.",
    _HOST)
CANNOT_CONNECT = Sign(
    "cannot-connect", _SETUP, Tier.ROUTE, "$who cannot connect to its peer",
    "If the peer was alive, check NCCL_SOCKET_IFNAME and the firewall.", _NOBODY, is_certain=False)
REJECTED = Sign(
    "rejected", _SETUP, Tier.ROUTE, "a peer rejected an RDMA request",
    "Compare NCCL's version and settings on both hosts.", _NOBODY, is_certain=False)
STORAGE = Sign(
    "storage", _SETUP, Tier.EXCEPTION, "a file system failed $who, or is full",
    "Check its mount and its free space on that host. If they are sound now, run the job again.",
    is_certain=False)
BUS_ERROR = Sign(
    "bus-error", _SETUP, Tier.DEATH, "$who died of a bus error, as when /dev/shm is full",
    "Enlarge /dev/shm. For Docker, add `--shm-size 16g` or `--ipc host`.", is_certain=False)
NEVER_JOINED = Sign(
    "never-joined", _SETUP, Tier.LAG, "not every process joined the job",
    "Find the host that never started, and check the count of nodes, and the first node's address "
    "and port, on each.", _NOBODY, is_certain=False)
ENGINE_STALLED = Sign(
    "engine-stalled", _SETUP, Tier.LAG, "the log stops as the engine starts NCCL",
    "On one host, run `gputopo check --measure`, since ACS and the IOMMU break peer copies. Across "
    "hosts, check each one's address and NCCL_SOCKET_IFNAME.",
    _NOBODY, is_certain=False, hangs=True)

GPU_MEMORY = Sign(
    "gpu-memory", _PROGRAM, Tier.STATED, "$who ran out of GPU memory",
    "Use less GPU memory, such as with a smaller batch.")
HOST_MEMORY = Sign(
    "host-memory", _PROGRAM, Tier.STATED, "$who ran out of host memory",
    "Use less host memory, such as with fewer data workers, or ask for more.")
DEVICE_ASSERT = Sign(
    "device-assert", _PROGRAM, Tier.STATED, "an assertion failed in a kernel of $who",
    "It is most often an index out of range. Find it with CUDA_LAUNCH_BLOCKING=1.")
MISMATCH = Sign(
    "mismatch", _PROGRAM, Tier.EXCEPTION, "the collectives of $who differ from their peers'",
    "Make every rank take the same path through the code, with tensors of the same size.", _NAMED)
EXCEPTION = Sign(
    "exception", _PROGRAM, Tier.EXCEPTION, "$who raised an exception",
    "Fix the exception.")
ILLEGAL_ACCESS = Sign(
    "illegal-access", _PROGRAM, Tier.AMBIGUOUS, "a kernel of $who used a bad address",
    "Find the kernel with CUDA_LAUNCH_BLOCKING=1. If it fails on one host only, check that host.")
BAD_KERNEL = ILLEGAL_ACCESS._replace(code="bad-kernel", tier=Tier.KERNEL)
KILLED = Sign(
    "killed", _PROGRAM, Tier.DEATH, "$who was killed, as when host memory runs out",
    "Look for `Out of memory` in that host's `dmesg`. Use less host memory, or ask for more.",
    is_certain=False)
SEGFAULT = Sign(
    "segfault", _PROGRAM, Tier.DEATH, "$who died of a segmentation fault",
    "Run it again with PYTHONFAULTHANDLER=1 to see where.", is_certain=False)
# The server may have been one of the job's own, so any other death comes first.
WEB_SERVER = Sign(
    "web-server", _PROGRAM, Tier.DEATH, "a request of $who to a web server failed",
    "Check that the host can reach that server, or fetch the data before the job starts.",
    is_certain=False)
LAGS = Sign(
    "lags", _PROGRAM, Tier.LAG, "$who never called the collective that the others wait in",
    _TAKE_STACKS, _NAMED, hangs=True)

TIME_LIMIT = Sign(
    "time-limit", _SCHEDULER, Tier.STOPPED, "the job reached its time limit",
    "Ask for more time, or resume from a checkpoint. If it had stopped making progress, it hung.",
    _NOBODY)
PREEMPTED = Sign(
    "preempted", _SCHEDULER, Tier.STOPPED, "the job was preempted or requeued",
    "Submit it again, and resume from a checkpoint.", _NOBODY)
CANCELLED = Sign(
    "cancelled", _SCHEDULER, Tier.STOPPED, "the job was stopped from outside",
    "Ask the scheduler who stopped it, such as with `sacct`. A job that was started from a "
    "terminal also stops when that closes.", _NOBODY)

CUDA_ERROR = Sign(
    "cuda-error", _UNKNOWN, Tier.AMBIGUOUS,
    "$who had a CUDA error that a program or a GPU can cause",
    f"{_ADD_DMESG}, since an Xid tells which.")
WATCHDOG_STUCK = Sign(
    "watchdog-stuck", _UNKNOWN, Tier.TIMEOUT, "PyTorch's watchdog got stuck",
    f"{_TAKE_STACKS} {_ADD_DMESG}.", _NOBODY, hangs=True)
UNRESPONSIVE = Sign(
    "unresponsive", _UNKNOWN, Tier.LAG, "$who did not answer the others",
    f"{_TAKE_STACKS} {_ADD_DMESG}.", _NAMED, hangs=True)
SILENT_RANK = Sign(
    "silent-rank", _UNKNOWN, Tier.LAG, "every rank waited except $who",
    f"{_TAKE_STACKS} {_ADD_DMESG}.", _NAMED, hangs=True)
SILENT_HOST = Sign(
    "silent-host", _UNKNOWN, Tier.LAG, "the log of $who stops without an error",
    f"See whether that host restarted or its processes were killed. {_ADD_DMESG}.", _NAMED)
STALLED = Sign(
    "stalled", _UNKNOWN, Tier.TIMEOUT, "it stops in NCCL's start-up",
    "If the log was cut, give all of it. Otherwise check NCCL_SOCKET_IFNAME and the firewall, and "
    "run `gputopo check --measure` on each host.", _NOBODY, hangs=True)
TIMEOUT = Sign(
    "timeout", _UNKNOWN, Tier.TIMEOUT, "a timeout shows only who waited", _RECORD, _NOBODY,
    hangs=True)
INTERRUPTED = Sign(
    "interrupted", _UNKNOWN, Tier.TIMEOUT, "someone interrupted it", _RECORD, _NOBODY)
LOST_PEER = Sign(
    "lost-peer", _UNKNOWN, Tier.ECHO, "a closed connection shows only that a peer went away",
    f"Read the peer's log. {_RECORD}", _NOBODY)
ECHO = Sign(
    "echo", _UNKNOWN, Tier.ECHO, "it has only errors that follow from another", _RECORD, _NOBODY)
# A launcher may start the job again after the first of these, and has given up after the second.
WORKER_EXIT = ECHO._replace(code="worker-exit")
JOB_EXIT = ECHO._replace(code="job-exit")
WARNING = ECHO._replace(code="warning", tier=Tier.WARNING)
PENDING = TIMEOUT._replace(code="pending", says="the dumps show only who waited")
LAST_CALL = ECHO._replace(code="last-call", tier=Tier.STATE)
PORT_UP = LAST_CALL._replace(code="port-up")
TERMINATED = LAST_CALL._replace(code="terminated")  # by its launcher, which is cleaning up
# fmt: on

MAY_BE_CAUGHT = (EXCEPTION, STORAGE, WEB_SERVER)
SIGNS = {each.code: each for each in list(globals().values()) if isinstance(each, Sign)}


def sign_of(code: str) -> Sign:
    """A later release may have written a code that this one lacks."""
    return SIGNS.get(code, ECHO)


def tier_of(clue: Clue) -> Tier:
    return sign_of(clue.sign).tier
