"""Runs cells in workers under deadlines. A hang or a crash costs only the cell it happened in.

Each step has a deadline. Starting CUDA or NCCL, or setting up a GPU, may take 180 s; after that its
status is `error`, and the verdict is unknown. A copy gets 10 s and a collective 180 s, plus the
time that all its repeats would take at 0.15 GB/s. That is about 21 s for a copy of 256 MiB. One
that misses its deadline has the status `timeout`, and gives `p2p-hang`.

Transfers over a path that has just hung are skipped, and after four hangs all the rest are. So are
the transfers of a GPU that has given CUDA errors on three paths, and the collectives of a set on
which two have failed. If pairs that run at the same time fail, they are run again one at a time to
find the one at fault. If each then passes, the verdict is unknown.

If only collectives fail, and the cause is an NCCL error or a crash or may be the NVSwitch, the last
of them is tried again unchanged. An NCCL error or a crash that does not come back is only noted.
Wrong data or a hang always fails the check, and a CUDA error leaves the verdict unknown. If the
collective fails again on a machine that can reduce in its NVSwitches (NVLS), the rest run without
that feature, and a pass then gives `nvls-broken`. A failure with under 3 GiB free for NCCL counts
as a lack of memory, and leaves the verdict unknown.

NCCL 2.27 and 2.28 carry on without NVLS when they cannot set it up. That gives `nvls-broken` as a
warning, unless the cause was a lack of memory. gputopo learns that from NCCL's log, and also quotes
NCCL's warnings in the report. It can do neither if you have set `NCCL_DEBUG_FILE` to get a log of
your own.
"""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from gputopo.bandwidth.eligibility import Eligibility
from gputopo.bandwidth.environment import worker_environment
from gputopo.bandwidth.install_hint import install_command, nccl_command, nvrtc_advice
from gputopo.bandwidth.plan import result_of
from gputopo.bandwidth.protocol import (
    MissingLibrary,
    Preparing,
    RankRange,
    Task,
    Transferring,
    UniqueId,
    UnknownArchitecture,
    Unusable,
    WorkerJob,
    WorkerMessage,
)
from gputopo.child import Child, ChildDiedError, ChildStartError, ChildTimeoutError
from gputopo.errors import MeasureUnavailableError
from gputopo.interconnect.paths import FEWEST_GPUS_FOR_NVLS
from gputopo.prose import INSTALL_PROMPT
from gputopo.reading.events import EventKind
from gputopo.reading.measurement import Cell, Measurement, Status, Test
from gputopo.sources.text import messages

_SET_UP_SECONDS = 180.0
_TRANSFER_SECONDS = 10.0
# About one lane of PCIe 1, the slowest working link there is. Only a hang takes longer.
_SLOWEST_BYTES_PER_S = 0.15e9
_MOST_HANGS = 4
_MOST_FAILING_PATHS = 3
_MOST_FAILING_COLLECTIVES = 2
_CLOSING_SECONDS = 10.0
_NCCL_WARNING = re.compile(r"NCCL WARN +(.{1,200})")
_MOST_QUOTED_WARNINGS = 3


class OtherHosts(NamedTuple):
    """How an all-reduce reaches the other hosts that take part in it."""

    rank_range: RankRange
    share_id: Callable[[bytes], None]


class Supervisor:
    def __init__(
        self,
        gpus: Eligibility,
        budget: float | None,
        low_of: Callable[[Cell], float | None] = lambda _: None,
        other_hosts: OtherHosts | None = None,
        watches_xids: bool = False,
    ) -> None:
        self._watches_xids = watches_xids
        self._gpus, self._low_of, self._other_hosts = gpus, low_of, other_hosts
        self.pending: deque[Cell] = deque()
        self._budget = budget
        self._end = math.inf if budget is None else time.monotonic() + budget
        self._hangs = 0
        self.had_slow_start = False
        self._errors: list[Measurement] = []
        self._may_batch = True
        self._unexplained: tuple[Cell, str] | None = None  # a failed batch's last cell, and why

    def run(self) -> Generator[Measurement, None, None]:
        """One result for every pending cell. Closing the iterator ends the worker."""
        while self.pending:
            if time.monotonic() >= self._end:
                yield from self._give_up(f"the budget of {self._budget:g} s was spent")
            else:
                yield from map(self._unless_unexplained, self._run_worker())

    def _run_worker(self) -> Iterator[Measurement]:
        job = self._job()
        try:
            with (
                worker_environment(job) as env,
                Child("gputopo.bandwidth.worker", job, WorkerMessage, env) as worker,
            ):
                for result in self._follow(worker, job):
                    yield _with_nccl_warnings(result, worker)
        except ChildStartError as error:
            yield from self._give_up(f"the measuring process {error}", status=Status.ERROR)

    def _job(self) -> WorkerJob:
        batches: list[list[Task]] = []
        tasks = {cell: Task(cell=cell, low=self._low_of(cell)) for cell in set(self.pending)}
        for cell in self.pending:
            if not (batches and all(self._can_run_beside(cell, t.cell) for t in batches[-1])):
                batches.append([])
            batches[-1].append(tasks[cell])
        needed = {index for cell in self.pending for index in cell.gpus}
        return WorkerJob(
            targets=tuple(target for target in self._gpus.targets() if target.index in needed),
            batches=tuple(map(tuple, batches)),
            rank_range=self._other_hosts.rank_range if self._other_hosts else None,
            watches_xids=self._watches_xids,
        )

    def _can_run_beside(self, a: Cell, b: Cell) -> bool:
        is_alike = (a.test, a.method) == (b.test, b.method) and set(a.gpus).isdisjoint(b.gpus)
        return self._may_batch and is_alike and all(map(self._gpus.has_links_to_itself, (a, b)))

    def _follow(self, worker: Child, job: WorkerJob) -> Iterator[Measurement]:
        """Ends when the worker has finished, or is of no more use."""
        step: Preparing | Transferring = Preparing(step="loading CuPy")
        sizes = deque(map(len, job.batches))
        has_left_nvls = False  # NCCL says so once, and keeps the communicator for later cells
        try:
            while sizes:
                message = worker.receive(min(self._allowed(step), self._end - time.monotonic()))
                if isinstance(message, Preparing | Transferring):
                    step = message
                elif isinstance(message, UniqueId) and self._other_hosts:
                    self._other_hosts.share_id(message.value)
                elif isinstance(message, UnknownArchitecture):
                    raise MeasureUnavailableError(nvrtc_advice(message.capability, message.nvrtc))
                elif isinstance(message, Unusable | MissingLibrary):
                    yield from self._after_refusal(message)
                    return
                elif message.is_last:
                    yield from self._after_error(message.measurements)
                    return
                else:
                    sizes.popleft()
                    has_left_nvls |= _tells_of_leaving_nvls(worker.output)
                    worker.forget_output()
                    for result in message.measurements:
                        self.pending.popleft()
                        yield _after_leaving_nvls(result) if has_left_nvls else result
            worker.wait(min(_CLOSING_SECONDS, self._end - time.monotonic()))
        except ChildTimeoutError:
            if time.monotonic() < self._end or self._other_hosts:
                yield from self._after_hang(step, sizes[0])
        except ChildDiedError as error:
            yield from self._after_failure(step, sizes[0], f"the measuring process {error}")

    def _split_batch(self, size: int, cause: str) -> None:
        """Its cells run again one at a time, to show which of them is at fault."""
        self._may_batch, self._unexplained = False, (self.pending[size - 1], cause)

    def _unless_unexplained(self, result: Measurement) -> Measurement:
        """A batch that failed is no pass, even if each of its cells then passes alone."""
        if self._unexplained is None:
            return result
        last, cause = self._unexplained
        if result.status != Status.OK:
            self._unexplained = None
        elif result.identity == last.identity:
            self._unexplained = None
            reason = f"each pair works alone, but copies between several at once failed: {cause}"
            return result_of(last, Status.ERROR, reason=reason)
        return result

    def _allowed(self, step: Preparing | Transferring) -> float:
        if self._other_hosts and self._budget:
            return self._budget  # it waits for the others, however slow they are
        if isinstance(step, Preparing):
            return _SET_UP_SECONDS
        # NCCL connects on first use, so any of its operations may include set-up.
        base = _SET_UP_SECONDS if self.pending[0].is_collective else _TRANSFER_SECONDS
        return base + step.total_bytes / _SLOWEST_BYTES_PER_S

    def _after_refusal(self, refusal: Unusable | MissingLibrary) -> Iterator[Measurement]:
        if isinstance(refusal, Unusable):
            yield from self._without(
                refusal.gpu, refusal.status, refusal.reason, cuda_error=refusal.cuda_error
            )
            return
        cause = f"{refusal.library} cannot be loaded ({refusal.detail.rstrip('.')})."
        if refusal.library == "hipcc":
            raise MeasureUnavailableError(f"{cause} Install ROCm's hipcc, or set ROCM_HOME.")
        machine = self._gpus.machine
        if refusal.library != "NCCL":
            raise MeasureUnavailableError(cause + INSTALL_PROMPT + install_command(machine))
        reason = cause + INSTALL_PROMPT + nccl_command(machine)
        yield from self._give_up(reason, lambda cell: cell.is_collective)

    def _after_error(self, results: Sequence[Measurement]) -> Iterator[Measurement]:
        """A lost GPU or a broken NCCL fails every cell, and each would cost a fresh worker."""
        failed = results[0]
        if len(results) > 1:
            self._split_batch(len(results), failed.reason or "")
            return
        self.pending.popleft()
        self._errors.append(failed)
        yield failed
        for gpu in failed.gpus:
            places = {frozenset(m.gpus) for m in self._errors if m.cuda_error and gpu in m.gpus}
            if len(places) >= _MOST_FAILING_PATHS:
                reason = f"it failed on {len(places)} paths"
                yield from self._without(gpu, Status.SKIPPED, reason)
        alike = [m for m in self._errors if m.is_collective and m.gpus == failed.gpus]
        if failed.is_collective and len(alike) >= _MOST_FAILING_COLLECTIVES:
            yield from self._give_up(
                failed.reason or "", lambda cell: cell.is_collective and cell.gpus == failed.gpus
            )

    def _after_hang(self, step: Preparing | Transferring, size: int) -> Iterator[Measurement]:
        seconds = f"{self._allowed(step):.0f} s"
        self._hangs += 1
        if isinstance(step, Preparing):
            self.had_slow_start = True
            yield from self._after_failure(step, size, f"it took over {seconds}")
        elif size > 1:
            self._split_batch(size, f"no result after {seconds}")
        else:
            hung = self.pending.popleft()
            yield result_of(hung, Status.TIMEOUT, reason=f"no result after {seconds}")
            yield from self._give_up(
                "an earlier transfer on this path hung", lambda cell: _takes_path_of(cell, hung)
            )
        if self._hangs >= _MOST_HANGS:
            yield from self._give_up(f"measuring stopped after {self._hangs} hangs")

    def _after_failure(
        self, step: Preparing | Transferring, size: int, cause: str
    ) -> Iterator[Measurement]:
        if isinstance(step, Preparing):
            cause = f"{step.step} failed: {cause}"
        if isinstance(step, Preparing) and not step.is_for_one_batch:
            yield from self._without(step.gpu, Status.ERROR, cause)
        else:
            batch = islice(self.pending, size)
            yield from self._after_error([result_of(c, Status.ERROR, reason=cause) for c in batch])

    def _without(
        self, gpu: int | None, status: Status, reason: str, **facts: Any
    ) -> Iterator[Measurement]:
        if gpu is None:
            return self._give_up(reason, status=status, **facts)
        reason = f"GPU{gpu} cannot be used: {reason}"
        return self._give_up(reason, lambda cell: gpu in cell.gpus, status, **facts)

    def _give_up(
        self,
        reason: str,
        affects: Callable[[Cell], bool] = lambda _: True,
        status: Status = Status.SKIPPED,
        **facts: Any,
    ) -> Iterator[Measurement]:
        dropped = [cell for cell in self.pending if affects(cell)]
        self.pending = deque(cell for cell in self.pending if not affects(cell))
        return (result_of(cell, status, reason=reason, **facts) for cell in dropped)


def _takes_path_of(cell: Cell, hung: Cell) -> bool:
    """Whether a cell would only hang again, at the cost of another deadline."""
    if cell.is_collective:
        return set(hung.gpus) <= set(cell.gpus)
    if cell.peer_access_off:
        return False
    is_one_way = cell.test == hung.test == Test.P2P
    return cell.gpus == hung.gpus if is_one_way else set(cell.gpus) == set(hung.gpus)


def _tells_of_leaving_nvls(output: str) -> bool:
    events = (event for fragment in messages.read(output) for event in fragment.events)
    return any(event.kind == EventKind.NVLS_FAILED and event.is_fatal is False for event in events)


def _after_leaving_nvls(result: Measurement) -> Measurement:
    """The notice may be read a batch early, so it counts only for what could have used NVLS."""
    could_have = result.is_collective and len(result.gpus) >= FEWEST_GPUS_FOR_NVLS
    return replace(result, nvls_fell_back=could_have)


def _with_nccl_warnings(result: Measurement, worker: Child) -> Measurement:
    """NCCL's error codes say little. Its first WARN lines name the cause."""
    if not (result.reason and result.is_collective):
        return result
    found = _NCCL_WARNING.findall(worker.output)
    if not (warnings := list(dict.fromkeys(each.rstrip(". ") for each in found))):
        return result
    quoted = "; ".join(warnings[:_MOST_QUOTED_WARNINGS])
    return replace(result, reason=f"{result.reason.rstrip('.')}. NCCL warned: {quoted}.")
