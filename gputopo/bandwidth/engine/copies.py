"""Times and verifies host and peer copies, by copy engine and by kernel, and their latency."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import harmonic_mean
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from gputopo.bandwidth.engine.bench import Bench, skipped_without_peer_access
from gputopo.bandwidth.engine.device import CudaDevice, elements, fresh_seed
from gputopo.bandwidth.engine.host_memory import bound_to
from gputopo.bandwidth.engine.timer import MOST_ATTEMPTS, Lane, settled_samples, timed_result
from gputopo.bandwidth.protocol import Task
from gputopo.reading.measurement import Cell, Measurement, Method, Test

_ENGINE_REPEATS = 4
_KERNEL_REPEATS = 3
_PASSES_BESIDE_THE_TIMED = 2  # one to warm up, one to fill or verify
_LINE_BYTES = 128
_SAMPLES = 4
# A prime, so that the chain visits every line; large, so that no prefetch finds the next one.
_STEP_LINES = 1021


@dataclass
class Transfer:
    sender: CudaDevice | None  # None is the host
    receiver: CudaDevice | None
    issuer: CudaDevice
    stream: cupy.cuda.Stream
    method: Method | None
    size: int
    host_buffer: int = 0
    seed: np.uint32 = field(default_factory=fresh_seed)

    @property
    def lane(self) -> Lane:
        return Lane(self.issuer, self.stream, self._queue)

    @property
    def _source(self) -> int:
        return self.sender.outgoing if self.sender else self.host_buffer

    @property
    def _target(self) -> int:
        return self.receiver.incoming if self.receiver else self.host_buffer

    def fill(self) -> None:
        """A host buffer is filled through the GPU's outgoing one, which this overwrites."""
        filler = self.sender or self.issuer
        filler.fill("fill_pattern", filler.outgoing, self.size, self.seed)
        if self.sender is None:
            filler.copy_now(self.host_buffer, filler.outgoing, self.size)

    def count_wrong(self) -> int:
        """A host buffer is checked through the GPU's incoming one, which this overwrites."""
        checker = self.receiver or self.issuer
        if self.receiver is None:
            checker.copy_now(checker.incoming, self.host_buffer, self.size)
        wrong = checker.count_wrong("count_wrong_pattern", checker.incoming, self.size, self.seed)
        stored_to_peer = self.receiver and self.issuer is self.sender
        if stored_to_peer and self.method == Method.KERNEL and not wrong:
            # Loads from a peer can be broken although stores to it work.
            return checker.count_wrong("count_wrong_pattern", self._source, self.size, self.seed)
        return wrong

    def _queue(self) -> None:
        target, source, stream = self._target, self._source, self.stream
        if self.method == Method.KERNEL:
            addresses = np.uint64(target), np.uint64(source)
            self.issuer.launch("copy16", *addresses, elements(self.size), stream=stream)
        elif self.sender and self.receiver:
            runtime.memcpyPeerAsync(
                target, self.receiver.ordinal, source, self.sender.ordinal, self.size, stream.ptr
            )
        else:
            runtime.memcpyAsync(target, source, self.size, runtime.memcpyDefault, stream.ptr)


class _Copies(NamedTuple):
    """The transfers of one cell. They run at once, and the figure is the sum of their rates."""

    task: Task
    transfers: Sequence[Transfer]
    facts: dict[str, Any]

    @property
    def counted_bytes(self) -> int:
        return sum(transfer.size for transfer in self.transfers)


def measure_host_copy(bench: Bench, task: Task) -> Measurement:
    cell = task.cell
    devices, size = bench.devices_of(cell)
    # To the GPU first: see what Transfer's fill and check overwrite.
    directions = {Test.H2D: [True], Test.D2H: [False], Test.HOST_BIDIR: [True, False]}[cell.test]
    routes = [(gpu, is_to_gpu) for gpu in devices for is_to_gpu in directions]
    allocate = bench.host_memory.pinned_near if cell.pinned else bench.host_memory.pageable_near
    transfers = [
        Transfer(None, gpu, gpu, gpu.stream, cell.method, size, host)
        if is_to_gpu
        else Transfer(gpu, None, gpu, gpu.second_stream, cell.method, size, host)
        for (gpu, is_to_gpu), host in zip(routes, allocate([gpu for gpu, _ in routes]), strict=True)
    ]
    facts: dict[str, Any] = {}

    def read_pcie() -> None:
        facts.update({} if cell.concurrent else bench.sensors.pcie_link(devices[0].index))

    # The CPU does the copying for pageable memory, so where it runs matters.
    with bound_to(() if cell.concurrent else devices[0].cpus):
        return _measure(bench, [_Copies(task, transfers, facts)], bool(cell.pinned), read_pcie)[0]


def measure_peer_copies(bench: Bench, tasks: Sequence[Task]) -> list[Measurement]:
    """Tasks of one test and method, on pairs that share no GPU."""
    batch = [_peer_copies(bench, task) for task in tasks]
    if all(copies.facts["peer_access"] for copies in batch):
        return _measure(bench, batch, gated=True)
    # Staged copies would compete for the host's memory.
    return [
        skipped_without_peer_access(copies.task.cell)
        if copies.task.cell.method == Method.KERNEL and not copies.facts["peer_access"]
        else _measure(bench, [copies], gated=copies.facts["peer_access"])[0]
        for copies in batch
    ]


def _peer_copies(bench: Bench, task: Task) -> _Copies:
    cell = task.cell
    (a, b), size = bench.devices_of(cell)
    if cell.peer_access_off:
        bench.peer_access.disable()
    is_direct = not cell.peer_access_off and bench.peer_access.enable(a, b)
    issuer = b if cell.issuer == b.index else a
    transfers = [Transfer(a, b, issuer, issuer.stream, cell.method, size)]
    if cell.test == Test.P2P_BIDIR:
        transfers.append(Transfer(b, a, b, b.stream, cell.method, size))
    return _Copies(task, transfers, {"peer_access": is_direct})


def _measure(
    bench: Bench,
    batch: Sequence[_Copies],
    gated: bool,
    while_running: Callable[[], None] = lambda: None,
) -> list[Measurement]:
    """Times the whole batch at once. A cell whose figure is in doubt is timed again alone."""
    repeats = _KERNEL_REPEATS if batch[0].task.cell.method == Method.KERNEL else _ENGINE_REPEATS
    most_bytes = max(each.counted_bytes for each in batch) * (repeats + _PASSES_BESIDE_THE_TIMED)

    def time_together(some: Sequence[_Copies]) -> list[list[float]]:
        bench.transferring(most_bytes)
        lanes = [transfer.lane for copies in some for transfer in copies.transfers]
        by_lane = iter(bench.timer.time(lanes, repeats, gated, while_running))
        by_cell = ([next(by_lane) for _ in copies.transfers] for copies in some)
        return [list(map(harmonic_mean, zip(*spans, strict=True))) for spans in by_cell]

    def time_alone(copies: _Copies) -> list[float]:
        return time_together([copies])[0]

    bench.transferring(most_bytes)
    for transfer in (transfer for copies in batch for transfer in copies.transfers):
        transfer.fill()
    timings = time_together(batch)
    results = []
    for copies, first in zip(batch, timings, strict=True):
        cell, counted, size = copies.task.cell, copies.counted_bytes, copies.transfers[0].size
        samples = settled_samples(first, partial(time_alone, copies), counted, copies.task.low)
        wrong = sum(transfer.count_wrong() for transfer in copies.transfers)
        results.append(timed_result(cell, samples, counted, wrong, size_bytes=size, **copies.facts))
    return results


def measure_latency(bench: Bench, cell: Cell) -> Measurement:
    devices, size = bench.devices_of(cell)
    owner, reader, is_peer = devices[0], devices[-1], len(devices) == 2
    if is_peer and not bench.peer_access.enable(owner, reader):
        return skipped_without_peer_access(cell)
    chain = owner.outgoing if is_peer else bench.host_memory.pinned_near([reader])[0]
    lines = size // _LINE_BYTES
    hops = lines // ((_SAMPLES + 1) * MOST_ATTEMPTS)
    bench.transferring(size)
    owner.launch("link_chain", *map(np.uint64, (owner.outgoing, lines, _STEP_LINES)))
    owner.stream.synchronize()
    if not is_peer:
        owner.copy_now(chain, owner.outgoing, size)
    reader.clear_counter()
    launches = 0

    def follow() -> None:
        nonlocal launches
        launches += 1
        arguments = map(np.uint64, (chain, lines, hops, reader.counter))
        reader.launch("follow_chain", *arguments, one_thread=True)

    (spans,) = bench.timer.time([Lane(reader, reader.stream, follow)], _SAMPLES, gated=True)
    is_astray = reader.read_counter() != launches * hops * _STEP_LINES % lines
    samples = [seconds / hops for seconds in spans]
    return timed_result(
        cell, samples, None, is_astray, size_bytes=size, peer_access=is_peer or None
    )
