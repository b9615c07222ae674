"""Times and verifies NCCL's collectives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from statistics import median

import numpy as np

from gputopo.bandwidth.collectives import COLLECTIVES, CollectiveSpec
from gputopo.bandwidth.engine.bench import Bench
from gputopo.bandwidth.engine.communicators import Communicators, import_nccl
from gputopo.bandwidth.engine.device import ROOM_FOR_NCCL, SEEDS, CudaDevice, NoRoomError
from gputopo.bandwidth.engine.timer import (
    new_events,
    seconds_between,
    settled_samples,
    timed_result,
)
from gputopo.bandwidth.plan import ELEMENT_BYTES, whole_elements
from gputopo.bandwidth.protocol import RankRange, Task
from gputopo.child import Send
from gputopo.prose import byte_size
from gputopo.reading.measurement import Measurement, Test, bus_bytes

_SAMPLES = 3
_SMALL_BYTES = 4 * 2**20
_OPERATIONS_PER_SAMPLE, _SMALL_OPERATIONS_PER_SAMPLE = 2, 10
_UNTIMED_OPERATIONS = 3  # two to warm up, one to verify
# For one operation on one rank. The first is generous. A host that is slower still looks like a
# slow link, so each new timing allows it more.
_SECONDS_TO_QUEUE = (100e-6, 500e-6, 2500e-6)
_LONGEST_DELAY_SECONDS = 0.25
# Above this total, the sums of `fill_addends` are no longer exact in float32.
_MOST_TOTAL_WEIGHT = 65_536


class Collectives:
    """Keeps its communicators for as long as cells use the same GPUs.

    With a `rank_range`, every host must make the same calls, so none adapts its size or repeats.
    """

    def __init__(self, rank_range: RankRange | None, send: Send) -> None:
        self._rank_range, self._send = rank_range, send
        self._seeds = count(rank_range.seed) if rank_range else SEEDS
        self._team: Communicators | None = None
        self._free_bytes = 0

    def measure(self, bench: Bench, task: Task) -> Measurement:
        devices, size = bench.devices_of(task.cell)
        if self._rank_range and size < self._rank_range.size_bytes:
            wanted = byte_size(self._rank_range.size_bytes)
            raise NoRoomError(f"a GPU has no room for two buffers of {wanted}")
        bench.peer_access.disable()  # NCCL manages its own
        bench.preparing("starting NCCL")
        nccl_error = import_nccl().NcclError
        try:
            return self._measure(bench, task, self._connect(devices), size)
        except nccl_error as error:
            for device in devices:
                device.is_idle()  # NCCL does not say which error of CUDA's it met
            if self._free_bytes < ROOM_FOR_NCCL:
                free = self._free_bytes >> 20
                raise NoRoomError(f"only {free} MiB of a GPU's memory is free for NCCL") from error
            raise

    def close(self) -> None:
        if self._team:
            self._team.destroy()
        self._team = None

    def _connect(self, devices: Sequence[CudaDevice]) -> Communicators:
        if self._team is None or self._team.devices != devices:
            self.close()
            self._free_bytes = min(device.free_bytes() for device in devices)
            self._team = Communicators(devices, self._rank_range, self._send)
        return self._team

    def _measure(self, bench: Bench, task: Task, team: Communicators, size: int) -> Measurement:
        collective = COLLECTIVES[task.cell.test]
        chunks = team.rank_count if collective.is_split else 1
        chunk_bytes = whole_elements(size // chunks)
        size = chunks * chunk_bytes
        counted_bytes = bus_bytes(task.cell.test, size, team.rank_count)
        repeats = _SMALL_OPERATIONS_PER_SAMPLE if size < _SMALL_BYTES else _OPERATIONS_PER_SAMPLE
        most_bytes = counted_bytes * (_SAMPLES * repeats + _UNTIMED_OPERATIONS)

        allowances = iter(_SECONDS_TO_QUEUE)

        def time_once() -> list[float]:
            bench.transferring(most_bytes)
            seconds_to_queue = next(allowances, _SECONDS_TO_QUEUE[-1])
            return _time(team, collective, chunk_bytes, repeats, seconds_to_queue)

        # NCCL picks an algorithm by size, and sets each one up on first use.
        bench.transferring(most_bytes)
        self._run_on_fresh_input(team, collective, chunk_bytes)
        samples = time_once()
        if not self._rank_range:
            samples = settled_samples(samples, time_once, counted_bytes, task.low)
        seeds = self._run_on_fresh_input(team, collective, chunk_bytes)
        wrong = _count_wrong(team, collective, chunk_bytes, seeds)
        if self._rank_range:  # a barrier: a host that left early would fail the others
            team.queue(COLLECTIVES[Test.ALLREDUCE].queue, ELEMENT_BYTES)
            team.wait()
        algbw = None if wrong else round(size / median(samples) / 1e9, 3)
        return timed_result(
            task.cell, samples, counted_bytes, wrong, size_bytes=size, algbw_gb_per_s=algbw
        )

    def _run_on_fresh_input(
        self, team: Communicators, collective: CollectiveSpec, chunk_bytes: int
    ) -> list[np.uint32]:
        """Each chunk has a seed and each rank a weight, so misplaced data changes the output."""
        last = collective.output(team.rank_count - 1, team.rank_count)[0].position
        seeds = [np.uint32(next(self._seeds)) for _ in range(last + 1)]
        for rank, device in team.ranks.items():
            for position, seed in enumerate(seeds):
                address = device.outgoing + position * chunk_bytes
                device.fill("fill_addends", address, chunk_bytes, seed, _weight(team, [rank]))
        team.queue(collective.queue, chunk_bytes)
        team.wait()
        return seeds


def _time(
    team: Communicators,
    collective: CollectiveSpec,
    chunk_bytes: int,
    repeats: int,
    seconds_to_queue: float,
) -> list[float]:
    """NCCL may block the host, so it is never gated. A delay lets the host get ahead instead."""
    events = [new_events(device, _SAMPLES + 1) for device in team.devices]
    operations = len(team.devices) * (1 + _SAMPLES * repeats)
    delay = min(seconds_to_queue * operations, _LONGEST_DELAY_SECONDS)
    for device in team.devices:
        device.launch("delay", np.int64(device.clock_hz * delay), one_thread=True)
    for sample in range(_SAMPLES + 1):
        # The first operation is not timed. It aligns the ranks.
        for _ in range(repeats if sample else 1):
            team.queue(collective.queue, chunk_bytes)
        for device, marks in zip(team.devices, events, strict=True):
            device.use()
            marks[sample].record(device.stream)
    team.wait()
    return [max(spans) / repeats for spans in zip(*map(seconds_between, events), strict=True)]


def _count_wrong(
    team: Communicators, collective: CollectiveSpec, chunk_bytes: int, seeds: Sequence[np.uint32]
) -> int:
    return sum(
        device.count_wrong(
            "count_wrong_sums",
            device.incoming + place * chunk_bytes,
            chunk_bytes,
            seeds[chunk.position],
            _weight(team, chunk.senders),
        )
        for rank, device in team.ranks.items()
        for place, chunk in enumerate(collective.output(rank, team.rank_count))
    )


def _weight(team: Communicators, ranks: Sequence[int]) -> np.uint32:
    distinct = max(1, _MOST_TOTAL_WEIGHT // team.rank_count)
    return np.uint32(sum(1 + rank % distinct for rank in ranks))
