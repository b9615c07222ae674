"""Simulated GPU machines for the real pynvml, CuPy and nvidia-smi parsers: docs/simulator.md.

The following end the process with a line that begins `simulator:`.

- A call, field, attribute or kernel that is not modelled.
- While a gate is closed: allocating, freeing, loading a kernel, creating a context, synchronising,
  changing peer access or starting NCCL.
- Queueing pageable, staged or NCCL work behind a gate, or more than 20 copies and kernels.
- A gate that can last over 1 s, or with `CUDA_LAUNCH_BLOCKING` or `CUDA_DEVICE_MAX_CONNECTIONS`
  set.
- Queueing work after a sticky CUDA error, or freeing memory that another device still needs.
- Starting NCCL with `NCCL_COMM_ID`, without `NCCL_SOCKET_IFNAME=lo` on one host or with it on
  several, or after changing a setting that it has cached; a group in which the ranks disagree.
"""

from .accounting import Usage, usage
from .description import MACHINES, machine
from .errors import SimulatorError
from .faults import FAULTS
from .hardware import Machine
from .launch import environment

__all__ = [
    "FAULTS",
    "MACHINES",
    "Machine",
    "SimulatorError",
    "Usage",
    "environment",
    "machine",
    "usage",
]
