"""One GPU inside the worker: its buffers, streams and kernels.

Only CuPy's raw runtime calls are used. Its arrays enable peer access behind the caller's back, and
its memory pools round sizes up.
"""

from __future__ import annotations

import ctypes
import secrets
from itertools import count

import cupy
import numpy as np
from cupy.cuda import runtime

from gputopo.bandwidth import KERNEL_SOURCE
from gputopo.bandwidth.plan import ELEMENT_BYTES, whole_elements
from gputopo.bandwidth.protocol import Target
from gputopo.reading.measurement import SMALLEST_JUDGED_BYTES

_KERNELS = (
    "copy16",
    "fill_pattern",
    "count_wrong_pattern",
    "fill_addends",
    "count_wrong_sums",
    "gate",
    "delay",
    "link_chain",
    "follow_chain",
)
_THREADS_PER_BLOCK = 512
_MEMORY_LEFT_FREE = 64 * 2**20
# NCCL takes up to 0.7 GiB of each GPU, and its NVLS buffers up to 2.25 GiB more.
ROOM_FOR_NCCL = 3 * 2**30
_SMALLEST_BUFFER = 2**20
_COUNTER_BYTES = 8
_NOT_READY = 600
# CuPy's ROCm 7 wheel has an older HIP's numbers for these, which now mean other attributes.
_CLOCK_RATE = 5 if runtime.is_hip else runtime.cudaDevAttrClockRate
_MULTIPROCESSORS = 63 if runtime.is_hip else runtime.cudaDevAttrMultiProcessorCount

# The start is random so that memory left by an earlier run cannot hold a pattern of this one.
SEEDS = count(secrets.randbits(31))


class NoRoomError(Exception):
    """The GPU has too little free memory."""


def fresh_seed() -> np.uint32:
    return np.uint32(next(SEEDS))


class CudaDevice:
    def __init__(self, target: Target, ordinal: int, wanted_bytes: int) -> None:
        self.index, self.cpus, self.ordinal = target.index, target.cpus, ordinal
        self.buffer_bytes = _size_that_fits(wanted_bytes, self.free_bytes())
        self.outgoing: int = runtime.malloc(self.buffer_bytes)
        self.incoming: int = runtime.malloc(self.buffer_bytes)
        self.counter: int = runtime.malloc(_COUNTER_BYTES)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.second_stream = cupy.cuda.Stream(non_blocking=True)
        self.clock_hz = 1000 * runtime.deviceGetAttribute(_CLOCK_RATE, ordinal)
        self._blocks = runtime.deviceGetAttribute(_MULTIPROCESSORS, ordinal)
        # Every kernel is loaded now: a load behind a closed gate can deadlock.
        self._module = cupy.RawModule(code=KERNEL_SOURCE.read_text(encoding="utf-8"))
        self._kernels = {name: self._module.get_function(name) for name in _KERNELS}
        for kernel in self._kernels.values():
            kernel.compile()

    def use(self) -> None:
        runtime.setDevice(self.ordinal)

    def free_bytes(self) -> int:
        self.use()
        return int(runtime.memGetInfo()[0])

    def is_idle(self) -> bool:
        """Raises CUDA's error if there is one. For CuPy's Stream.done, that is just unfinished."""
        status = runtime.streamQuery(self.stream.ptr)
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return not status

    def launch(
        self,
        kernel: str,
        *arguments: np.generic,
        stream: cupy.cuda.Stream | None = None,
        one_thread: bool = False,
    ) -> None:
        self.use()
        grid, block = (1, 1) if one_thread else (self._blocks, _THREADS_PER_BLOCK)
        self._kernels[kernel]((grid,), (block,), arguments, stream=stream or self.stream)

    def fill(self, kernel: str, address: int, size_bytes: int, *arguments: np.generic) -> None:
        self.launch(kernel, np.uint64(address), elements(size_bytes), *arguments)
        self.stream.synchronize()

    def count_wrong(
        self, kernel: str, address: int, size_bytes: int, *arguments: np.generic
    ) -> int:
        """How many 16-byte elements differ from what the fill with these arguments writes."""
        self.clear_counter()
        counter = np.uint64(self.counter)
        self.launch(kernel, np.uint64(address), elements(size_bytes), *arguments, counter)
        return self.read_counter()

    def clear_counter(self) -> None:
        self.use()
        runtime.memsetAsync(self.counter, 0, _COUNTER_BYTES, self.stream.ptr)

    def read_counter(self) -> int:
        # If the value never arrives, it must not read as "nothing wrong".
        value = ctypes.c_uint64(-1)
        self.copy_now(ctypes.addressof(value), self.counter, _COUNTER_BYTES)
        return value.value

    def copy_now(self, target: int, source: int, size_bytes: int) -> None:
        self.use()
        runtime.memcpyAsync(target, source, size_bytes, runtime.memcpyDefault, self.stream.ptr)
        self.stream.synchronize()


def elements(size_bytes: int) -> np.uint64:
    return np.uint64(size_bytes // ELEMENT_BYTES)


def _size_that_fits(wanted_bytes: int, free: int) -> int:
    size = wanted_bytes
    while size > SMALLEST_JUDGED_BYTES and 2 * size > free - ROOM_FOR_NCCL:
        size = max(whole_elements(size // 2), SMALLEST_JUDGED_BYTES)
    while 2 * size > free - _MEMORY_LEFT_FREE:
        size = whole_elements(size // 2)
        if size < _SMALLEST_BUFFER:
            raise NoRoomError(f"only {free >> 20} MiB of its memory is free")
    return size
