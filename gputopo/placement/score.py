"""Says how good a set is, and which of several is best.

A better verdict scores higher. Within one verdict, so does a faster all-reduce, on any machine.

One GPU has no all-reduce, so a sound one scores 0. Where the input does not name the model, each
ring of links counts as 20 GB/s, which ranks the sets of that machine but cannot be compared with
another's. A ring is a loop that visits each GPU once in one direction.

Between sets with one score, gputopo takes the one with the fewest findings, such as `numa-remote`.
It then leaves linked GPUs, and GPUs that are close together, free for the next job. A bad NIC only
breaks such a tie, unless the variables of torchrun, MPI or Slurm show that the job spans hosts.
"""

from collections.abc import Callable, Iterable, Set
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

from gputopo.defects import Effect, Part
from gputopo.defects.host_links import PcieNarrow
from gputopo.hardware.catalogue import Wiring
from gputopo.hardware.speeds import speeds
from gputopo.interconnect.expected import along
from gputopo.interconnect.paths import CollectivePath, path_of
from gputopo.placement.pool import CLOSEST, Members, Pool, total
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Test

_USUAL_RING_GB_PER_S = 20.0  # for links whose model is unknown
# Where the verdicts other than a pass begin. Speed adds less than the hundred between them.
_FLOORS = {Effect.UNKNOWN: -200, Effect.SLOWS: -300, Effect.BREAKS: -300}
_HALFWAY_GB_PER_S = 1000
_FULL_WIDTH = 16


def score(pool: Pool, members: Members) -> float:
    """For a set that passes, it is the GB/s of a large all-reduce."""
    speed, floor = _speed(pool, members), _floor(pool, members)
    return round(floor + 100 * speed / (speed + _HALFWAY_GB_PER_S) if floor else speed, 4)


def _floor(pool: Pool, members: Members) -> int:
    return _FLOORS.get(pool.assess_for_job(members).effect, 0)


def _speed(pool: Pool, members: Members) -> float:
    if len(members) < 2:
        return 0.0
    if path := path_of(pool.machine, Test.ALLREDUCE, pool.named(members)):
        return speed_along(path) * _share_of_lanes(pool, members)
    return _USUAL_RING_GB_PER_S * pool.machine.rings(pool.indices(members))


def _share_of_lanes(pool: Pool, members: Members) -> float:
    """An expectation is for the lanes that a GPU should have."""
    if not pool.machine.defects or len(pool.islands(members)) == 1:
        return 1.0
    narrow = (each for each in pool.assess(members).defects if isinstance(each, PcieNarrow))
    return min((each.now / each.supported for each in narrow), default=1.0)


@lru_cache(maxsize=256)  # most of a machine's sets have the same path
def speed_along(path: CollectivePath) -> float:
    return along(path, None, speeds()).typical


def best_of(pool: Pool, candidates: Iterable[Members]) -> Members | None:
    """The set with the highest score. Later criteria only break ties, and the least value wins."""
    lanes = list(map(_lanes, pool.gpus))
    spares_pairs = cache(partial(_spares_pairs, pool))
    criteria: tuple[Callable[[Members], Any], ...] = (
        lambda members: -_floor(pool, members),
        lambda members: -_speed(pool, members),
        lambda members: _faults(pool, members),
        lambda members: -pool.machine.rings(pool.indices(members)),
        lambda members: len(pool.islands(members)) > 1,
        lambda members: sum(len(island) == 1 for island in pool.islands(members)),
        lambda members: _warnings(pool, members),
        lambda members: any(map(attrgetter("integrated"), pool.named(members))),
        lambda members: len(set(map(attrgetter("name"), pool.named(members)))) > 1,
        lambda members: not spares_pairs(members),
        lambda members: not _has_direct_paths(pool, members),
        lambda members: -min(map(lanes.__getitem__, members)),
        lambda members: -_compactness(pool, members) if spares_pairs(members) else 0,
        # The rest leave the most links, and the closest GPUs, free for later requests.
        lambda members: sum((a in members) != (b in members) for a, b in pool.free_pairs),
        lambda members: _lost(pool.links, members) if len(pool.islands(members)) == 1 else 0,
        lambda members: -total(pool.closeness, members, members),
        lambda members: _lost(pool.links, members),
        lambda members: _lost(pool.closeness, members),
    )
    remaining = list(set(candidates))
    for criterion in criteria:
        if len(remaining) > 1:
            values = list(map(criterion, remaining))
            best = min(values)
            remaining = [m for m, value in zip(remaining, values, strict=True) if value == best]
    return min(remaining, default=None)


def _faults(pool: Pool, members: Members) -> tuple[int, int]:
    """Those that the job would feel, and then all, such as a NIC that it does not need."""
    for_job, every = pool.assess_for_job(members), pool.assess(members)
    return len(for_job.with_effect(Effect.UNKNOWN)), len(every.with_effect(Effect.UNKNOWN))


def _warnings(pool: Pool, members: Members) -> int:
    found = pool.assess(members).with_effect(Effect.MAY_BE_MEANT)
    return sum(each.part != Part.JOB for each in found)


def _has_direct_paths(pool: Pool, members: Members) -> bool:
    is_one_island = len(pool.islands(members)) == 1
    return is_one_island or bool(pool.machine.has_peer_access(pool.indices(members)))


def _lanes(gpu: Gpu) -> int:
    return min((gpu.pcie and gpu.pcie.current_width) or _FULL_WIDTH, _FULL_WIDTH)


def _spares_pairs(pool: Pool, members: Members) -> bool:
    chosen = pool.indices(members)
    return all(_spares_pair(pool, gpu, chosen) for gpu in pool.named(members))


def _spares_pair(pool: Pool, gpu: Gpu, chosen: Set[int]) -> bool:
    """A GPU that may have lost its partner earns no more than one that is parted from it."""
    machine = pool.machine
    partners = machine.neighbours[gpu.index]
    if gpu.index in machine.in_whole_pairs:
        return partners <= chosen or partners.isdisjoint(pool.offered)
    return bool(partners) or machine.design(gpu).wiring not in (Wiring.BRIDGES, Wiring.MESH)


def _compactness(pool: Pool, members: Members) -> float:
    """From 0 to 1. A linked set does not talk over PCIe, so there sparing islands counts."""
    if len(pool.islands(members)) > 1:
        return total(pool.closeness, members, members) / (CLOSEST * len(members) ** 2)
    # Links inside the set, and to GPUs that are taken, are of no use to any later request.
    spent = total(pool.links, members, members) / 2 + sum(
        map(pool.links_to_taken.__getitem__, members)
    )
    return spent / (spent + 1)


def _lost(table: list[list[int]], members: Members) -> int:
    """How much of a table's links or closeness later requests can no longer have."""
    others = [member for member in range(len(table)) if member not in members]
    return (sum(map(sum, map(table.__getitem__, members))) + total(table, members, others)) // 2
