"""Times queued GPU work with events, keeping the host's own time out of the result."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from gputopo.bandwidth.engine.device import CudaDevice
from gputopo.bandwidth.engine.host_memory import PORTABLE_AND_MAPPED
from gputopo.bandwidth.plan import result_of
from gputopo.reading.measurement import Cell, Measurement, Status

# Counted at the GPU's top clock, so the gate expires within 1 s even at a quarter of it.
_GATE_SECONDS = 0.25
MOST_ATTEMPTS = 3
_NOISY_SPREAD = 0.1
_NEAR_THRESHOLD = 1.15


class GateExpiredError(Exception):
    """The host was too slow to queue the work, so the timing would include its delay."""


class Lane(NamedTuple):
    """A stream, and a call that queues one transfer on it."""

    device: CudaDevice
    stream: cupy.cuda.Stream
    queue: Callable[[], None]


class _GateFlags(ctypes.Structure):
    _fields_ = (("is_open", ctypes.c_int), ("expired", ctypes.c_int))


class Timer:
    def __init__(self) -> None:
        self._address = runtime.hostAlloc(ctypes.sizeof(_GateFlags), PORTABLE_AND_MAPPED)
        self._flags = _GateFlags.from_address(self._address)

    def time(
        self,
        lanes: Sequence[Lane],
        repeats: int,
        gated: bool,
        while_running: Callable[[], None] = lambda: None,
    ) -> list[list[float]]:
        """Seconds for each of `repeats` transfers on each lane, after one to warm up.

        Only work that cannot block the host may be gated: pinned copies, direct peer copies and
        our own kernels, and no more than 20 of them on a stream. `while_running` is called once the
        warm-up has ended.
        """
        events = [new_events(lane.device, repeats + 1) for lane in lanes]
        for _ in range(MOST_ATTEMPTS):
            self._flags.is_open = self._flags.expired = 0
            try:
                for lane in lanes if gated else ():
                    self._close_gate(lane)
                for step in range(repeats + 1):
                    for lane, marks in zip(lanes, events, strict=True):
                        lane.device.use()
                        lane.queue()
                        marks[step].record(lane.stream)
            finally:
                self._flags.is_open = 1
            for marks in events:
                marks[0].synchronize()
            while_running()
            for lane in lanes:
                lane.stream.synchronize()
            if not self._flags.expired:
                return [seconds_between(marks) for marks in events]
        raise GateExpiredError("the host is too slow to queue the copies; retry when it is idle")

    def _close_gate(self, lane: Lane) -> None:
        lane.device.launch(
            "gate",
            np.uint64(self._address + _GateFlags.is_open.offset),
            np.uint64(self._address + _GateFlags.expired.offset),
            np.int64(lane.device.clock_hz * _GATE_SECONDS),
            stream=lane.stream,
            one_thread=True,
        )


def new_events(device: CudaDevice, count: int) -> list[cupy.cuda.Event]:
    device.use()
    return [cupy.cuda.Event() for _ in range(count)]


def seconds_between(events: Sequence[cupy.cuda.Event]) -> list[float]:
    return [cupy.cuda.get_elapsed_time(start, end) / 1000 for start, end in pairwise(events)]


def settled_samples(
    samples: list[float],
    time_again: Callable[[], list[float]],
    counted_bytes: float,
    low_gb_per_s: float | None,
) -> list[float]:
    """Times again while the result is noisy or could be called low, and keeps the best timing.

    A disturbance only ever slows a transfer, so pooled samples would lower a healthy figure.
    """
    for _ in range(MOST_ATTEMPTS - 1):
        is_low = counted_bytes / median(samples) / 1e9 < _NEAR_THRESHOLD * (low_gb_per_s or 0)
        if not is_low and _spread(samples) <= _NOISY_SPREAD:
            break
        samples = min(samples, time_again(), key=median)
    return samples


def timed_result(
    cell: Cell, samples: Sequence[float], counted_bytes: float | None, wrong: int, **facts: Any
) -> Measurement:
    if wrong:
        # The speed of a transfer that delivers garbage is no result.
        reason = f"wrong data in {wrong:,} of its 16-byte blocks"
        return result_of(cell, Status.CORRUPT, reason=reason, **facts)
    seconds = median(samples)
    return result_of(
        cell,
        Status.OK,
        gb_per_s=counted_bytes and round(counted_bytes / seconds / 1e9, 3),
        seconds=seconds,
        samples=tuple(samples),
        spread=round(_spread(samples), 4),
        verified=True,
        **facts,
    )


def _spread(samples: Sequence[float]) -> float:
    return (max(samples) - min(samples)) / median(samples)
