"""The collectives that can be measured, one row each. Sizes are nccl-tests'."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gputopo.reading.measurement import Test

_FLOAT_BYTES = 4
_FLOAT32, _SUM = 7, 0  # ncclFloat32 and ncclSum
_ROOT = 0


class RankBuffers(NamedTuple):
    """One GPU's part in one operation."""

    communicator: Any
    number: int
    total: int  # of ranks
    source: int
    target: int
    chunk_bytes: int
    stream: int

    @property
    def floats(self) -> int:
        return self.chunk_bytes // _FLOAT_BYTES


class Chunk(NamedTuple):
    """A chunk of a rank's output must be the sum of chunk `position` of these ranks' inputs."""

    position: int
    senders: Sequence[int]


class CollectiveSpec(NamedTuple):
    queue: Callable[[RankBuffers], None]
    output: Callable[[int, int], list[Chunk]]  # for a rank's number, and the count of ranks
    is_split: bool = False  # into a chunk for each rank
    size_count: int = 1  # in a run that is neither full nor a sweep


def _all_reduce(r: RankBuffers) -> None:
    r.communicator.allReduce(r.source, r.target, r.floats, _FLOAT32, _SUM, r.stream)


def _all_gather(r: RankBuffers) -> None:
    r.communicator.allGather(r.source, r.target, r.floats, _FLOAT32, r.stream)


def _reduce_scatter(r: RankBuffers) -> None:
    r.communicator.reduceScatter(r.source, r.target, r.floats, _FLOAT32, _SUM, r.stream)


def _broadcast(r: RankBuffers) -> None:
    r.communicator.broadcast(r.source, r.target, r.floats, _FLOAT32, _ROOT, r.stream)


def _all_to_all(r: RankBuffers) -> None:
    for peer in range(r.total):
        offset = peer * r.chunk_bytes
        r.communicator.send(r.source + offset, r.floats, _FLOAT32, peer, r.stream)
        r.communicator.recv(r.target + offset, r.floats, _FLOAT32, peer, r.stream)


def _send_to_the_next(r: RankBuffers) -> None:
    r.communicator.send(r.source, r.floats, _FLOAT32, (r.number + 1) % r.total, r.stream)
    r.communicator.recv(r.target, r.floats, _FLOAT32, (r.number - 1) % r.total, r.stream)


COLLECTIVES = {
    Test.ALLREDUCE: CollectiveSpec(
        _all_reduce,
        lambda rank, count: [Chunk(0, range(count))],
        size_count=2,  # enough to estimate a peak
    ),
    Test.ALLGATHER: CollectiveSpec(
        _all_gather,
        lambda rank, count: [Chunk(0, [sender]) for sender in range(count)],
        is_split=True,
    ),
    Test.REDUCESCATTER: CollectiveSpec(
        _reduce_scatter,
        lambda rank, count: [Chunk(rank, range(count))],
        is_split=True,
    ),
    Test.ALLTOALL: CollectiveSpec(
        _all_to_all,
        lambda rank, count: [Chunk(rank, [sender]) for sender in range(count)],
        is_split=True,
    ),
    Test.BROADCAST: CollectiveSpec(_broadcast, lambda rank, count: [Chunk(0, [_ROOT])]),
    Test.SENDRECV: CollectiveSpec(
        _send_to_the_next, lambda rank, count: [Chunk(0, [(rank - 1) % count])]
    ),
}
