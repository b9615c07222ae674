"""The variables with which a worker starts."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gputopo.bandwidth.protocol import WorkerJob

_DEADLOCK_BEHIND_A_GATE = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "HIP_LAUNCH_BLOCKING",
    "AMD_SERIALIZE_KERNEL",
    "AMD_SERIALIZE_COPY",
    "ROC_CPU_WAIT_FOR_SIGNAL",
    "GPU_MAX_HW_QUEUES",
)
_OF_ANOTHER_JOB = ("NCCL_COMM_ID", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@contextmanager
def worker_environment(job: WorkerJob) -> Iterator[dict[str, str]]:
    unset = (*_DEADLOCK_BEHIND_A_GATE, *_OF_ANOTHER_JOB)
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= _for_the_runtime(job) | _for_nccl(job)
    # Importing numpy would start a spinning thread for each CPU, and the worker uses none of them.
    env["OPENBLAS_NUM_THREADS"] = "1"
    with ExitStack() as cleanup:
        # CuPy fails at import if it cannot create its cache.
        if not _is_writable(env.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache"):
            try:
                env["CUPY_CACHE_DIR"] = cleanup.enter_context(tempfile.TemporaryDirectory())
            except OSError:
                env["CUPY_CACHE_IN_MEMORY"] = "1"  # it then compiles once for each GPU
        yield env


def _for_the_runtime(job: WorkerJob) -> dict[str, str]:
    if job.targets[0].rocr_ordinal is None:
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(target.uuid for target in job.targets),
            # This bypasses MPS, under which a killed client can take the other clients down.
            "CUDA_MPS_PIPE_DIRECTORY": os.devnull,
        }
    rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(str(target.rocr_ordinal) for target in job.targets),
        # CuPy runs hipcc before it compiles anything, and looks for it only on the path.
        "PATH": f"{os.environ.get('PATH') or os.defpath}:{rocm}/bin",
    }


def _for_nccl(job: WorkerJob) -> dict[str, str]:
    env: dict[str, str] = {}
    if "NCCL_DEBUG_FILE" not in os.environ:  # or the user wants a log of their own
        # A fallback from NVLS is only a notice. An NCCL that knows none of the subsystems would
        # hide its warnings too, so ENV is there for the old ones.
        env |= {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "ENV,NVLS",
            "NCCL_DEBUG_FILE": "/dev/stdout",
        }
    # Between hosts, the site's own choice of interface stands.
    if job.rank_range is None or job.rank_range.rank_count == len(job.targets):
        env["NCCL_SOCKET_IFNAME"] = "lo"
    if job.rank_range and job.rank_range.is_ring and "NCCL_ALGO" not in os.environ:
        env["NCCL_ALGO"] = "Ring"  # on two hosts, a tree sends half as much and hides a slow NIC
    if job.rank_range and job.rank_range.rail:
        # The second = asks for that very name, and not for mlx5_10 as well as mlx5_1.
        env |= {"NCCL_IB_HCA": f"={job.rank_range.rail.nic}", "NCCL_MNNVL_ENABLE": "0"}
    if job.batches[0][0].cell.nvls_off:
        env["NCCL_NVLS_ENABLE"] = "0"
    return env


def _is_writable(folder: str) -> bool:
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return False
    return os.access(path, os.W_OK)
