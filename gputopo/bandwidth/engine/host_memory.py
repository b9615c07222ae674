"""Host buffers on a GPU's own NUMA node."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from cupy.cuda import runtime

from gputopo.bandwidth.engine.device import CudaDevice

PORTABLE_AND_MAPPED = 1 | 2

_STARTING_CPUS = os.sched_getaffinity(0)


class HostMemory:
    """Pinning is slow, so a buffer is kept for as long as the next cell can use it."""

    def __init__(self) -> None:
        self._pinned: list[tuple[object, int]] = []
        self._pageable: list[np.typing.NDArray[np.uint8]] = []

    def pinned_near(self, devices: Sequence[CudaDevice]) -> list[int]:
        """One buffer for each entry. Those of earlier calls are no longer valid."""
        spare, self._pinned = self._pinned, []
        for device in devices:
            kind = (device.cpus, device.buffer_bytes)
            if reusable := next((each for each in spare if each[0] == kind), None):
                spare.remove(reusable)
            self._pinned.append(reusable or (kind, _pin(device)))
        for _, address in spare:
            runtime.freeHost(address)
        return [address for _, address in self._pinned]

    def pageable_near(self, devices: Sequence[CudaDevice]) -> list[int]:
        self._pageable = []
        for device in devices:
            with bound_to(device.cpus):
                self._pageable.append(np.ones(device.buffer_bytes, np.uint8))
        return [array.ctypes.data for array in self._pageable]


def _pin(device: CudaDevice) -> int:
    device.use()
    with bound_to(device.cpus):
        address: int = runtime.hostAlloc(device.buffer_bytes, PORTABLE_AND_MAPPED)
    return address


@contextmanager
def bound_to(cpus: tuple[int, ...]) -> Iterator[None]:
    """Linux puts new pages on the node of the CPU that first touches them."""
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus or _STARTING_CPUS)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
