"""Chooses the best set of GPUs for a request."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from gputopo.defects import Defect, Effect, Part, all_gpus, in_brief
from gputopo.defects.pairing import Unpaired
from gputopo.errors import UsageError, shown
from gputopo.hardware.catalogue import Form
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Pairing, Requirement, requirement
from gputopo.placement.candidates import candidates
from gputopo.placement.choice import Choice, FitUnknownError, NoFitError, describe
from gputopo.placement.occupancy import ANY_GPU, Need, unavailable
from gputopo.placement.pool import Members, Pool
from gputopo.placement.score import best_of
from gputopo.prose import counted, index_list, listed, named
from gputopo.reading.devices import Gpu
from gputopo.reading.lookup import GpuRefs, find_gpus

_LARGEST_COUNT = 10**12
_MOST_CLIQUES = 256
_BETWEEN_GPUS = (Part.LINKS, Part.PAIR, Part.COLLECTIVE)


class _SetRequest(NamedTuple):
    size: int
    include: Members = ()
    require: Requirement | None = None
    tp: int = 1


def select_gpus(
    machine: Interconnect,
    count: int,
    available: GpuRefs | None = None,
    include: GpuRefs | None = (),
    require: str | None = None,
    tp: int | None = None,
    need: Need = ANY_GPU,
    held: Mapping[int, str] | None = None,
) -> Choice:
    """`held` says, by index, who has a GPU at present."""
    taken, prefer_idle = {**unavailable(machine.reading.gpus, need), **(held or {})}, need.is_live
    count, tp = divisible(count, tp)
    reading, required = machine.reading, requirement(require)
    offered = find_gpus(reading, available, skip_lost=True)
    wanted = find_gpus(reading, () if include is None else include)
    if len(wanted) > count:
        raise UsageError(f"{listed(wanted)} cannot all be in a set of {count}. Include fewer.")
    usable, remarks = usable_among(machine, offered, taken)
    asked = _asked(count, wanted, required, tp)
    if missing := [gpu for gpu in wanted if gpu not in usable]:
        raise _no_fit(asked, [f"Not available: {listed(missing)}.", *remarks])
    if len(usable) < count:
        cause = f"Available: {counted(len(usable), 'GPU')}."
        if not reading.gpus or (available is None and reading.allocation is None):
            raise _no_fit(asked, reading.problems[-1:] or [cause], kind=FitUnknownError)
        raise _no_fit(asked, [cause, *remarks])
    pool = Pool(machine, usable, (gpu for gpu in offered if gpu.index not in taken))
    # Cards that cannot have links form their groups over PCIe.
    is_linkless = tp > 1 and all(machine.model(gpu).form == Form.PLAIN for gpu in usable)
    included = tuple(sorted(map(pool.gpus.index, wanted)))
    request = _SetRequest(count, included, required, 1 if is_linkless else tp)
    members = _best(pool, request, prefer_idle)
    if members is None:
        nearest = _best(pool, _SetRequest(count, request.include), prefer_idle)
        if nearest is None:
            broken = ["Each has a fault that breaks jobs.", *_breaking_faults(pool)]
            raise _no_fit(asked, [*broken, *remarks])
        best = describe(pool, nearest, remarks)
        is_unknown = required is not None and machine.meets(best.gpus, required) is None
        is_unknown = is_unknown or (tp > 1 and best.pairing == Pairing.UNKNOWN)
        doubt = ["The input does not show whether there is one."] if is_unknown else []
        sentences = [*doubt, f"The best is {index_list(best.gpus)}.", best.reason]
        raise _no_fit(asked, sentences, best, FitUnknownError if is_unknown else NoFitError)
    if need.min_memory and (unknown := [g for g in pool.named(members) if not g.memory_bytes]):
        raise FitUnknownError(
            f"The input does not show the memory of {listed(unknown)}. Add --model."
        )
    if machine.defects and (shunned := _breaking_faults(pool)):
        remarks += ["It avoids a fault between GPUs that breaks jobs.", *shunned]
    if prefer_idle:
        remarks += _remarks_on_busy(pool, members)
    if is_linkless:
        members = _nearest_groups(pool, members, tp)
        remarks.append(f"Each {tp} consecutive ranks are the nearest to each other on PCIe.")
    elif tp > 1:
        remarks.append(f"Each {tp} consecutive ranks share an island.")
    return describe(pool, members, remarks)


def _breaking_faults(pool: Pool) -> list[str]:
    faults = pool.assess_for_job(pool.everyone).with_effect(Effect.BREAKS)
    return in_brief(faults, pool.machine.words)


def divisible(count: int, tp: int | None) -> tuple[int, int]:
    count, tp = positive(count, "GPU count"), positive(1 if tp is None else tp, "group size")
    if count % tp:
        raise UsageError(f"{count} GPUs do not divide into groups of {tp}. Change one of the two.")
    return count, tp


def positive(number: int, what: str) -> int:
    try:
        if not isinstance(number, bool) and 0 < operator.index(number) <= _LARGEST_COUNT:
            return operator.index(number)
    except TypeError:
        pass
    is_large = isinstance(number, int) and number > _LARGEST_COUNT
    bound = f"of at most {_LARGEST_COUNT:,}" if is_large else "of 1 or more"
    raise UsageError(f"The {what} is {shown(number)}. Give a whole number {bound}.")


def usable_among(
    machine: Interconnect, offered: Sequence[Gpu], taken: Mapping[int, str]
) -> tuple[list[Gpu], list[str]]:
    """Those that could be part of a job now, and sentences on the rest."""
    reading, indices = machine.reading, {gpu.index for gpu in offered}
    indices.update(gpu.index for gpu in reading.lost if gpu.allocated)
    broken = [
        defect
        for defect in machine.defects
        if len(defect.gpus) == 1 and defect.gpus[0] in indices and defect.effect == Effect.BREAKS
    ]
    unusable, remarks = all_gpus(broken), []
    if broken:
        remarks += [f"Skipped {named(sorted(unusable))}.", *in_brief(broken, machine.words)]
    for defect in machine.assess().with_effect(Effect.UNKNOWN) if machine.defects else ():
        if defect.part == Part.EMPTY_SLOT:
            remarks.append(f"{defect.kind.code}: The driver lists fewer GPUs than the board holds.")
    skipped = defaultdict(list)
    for gpu in offered:
        why = "MIG-partitioned" if gpu.mig else taken.get(gpu.index)
        if why and gpu.index not in unusable:
            skipped[why].append(gpu.index)
            unusable.add(gpu.index)
    remarks += [f"Skipped {named(some)}: {why}." for why, some in skipped.items()]
    return [gpu for gpu in offered if gpu.index not in unusable], remarks


def _best(pool: Pool, request: _SetRequest, prefer_idle: bool) -> Members | None:
    """The best set that fits, in rank order."""
    sets = set(_fitting(pool, pool.everyone, request))
    busy = {m for m in pool.everyone if prefer_idle and _is_in_use(pool.gpus[m])} - {
        *request.include
    }
    if busy:
        idle = tuple(member for member in pool.everyone if member not in busy)
        is_enough = len(idle) >= request.size
        sets.update(
            _fitting(pool, idle, request)
            if is_enough
            else _fitting(pool, pool.everyone, request._replace(include=idle))
        )
    # Ordering is the costly test, so it is made last, on the best sets first.
    while sets:
        fewest = min(len(busy.intersection(members)) for members in sets)
        best = best_of(pool, (m for m in sets if len(busy.intersection(m)) == fewest)) or ()
        if order := _in_rank_order(pool, best, request.tp):
            return order
        sets.remove(best)
    return None


def _is_in_use(gpu: Gpu) -> bool:
    return gpu.is_busy or gpu.has_memory_in_use


def _fitting(pool: Pool, free: Members, request: _SetRequest) -> Iterator[Members]:
    may_have_faults = bool(pool.machine.defects or pool.machine.unmatched)
    needs_links = request.require is not None or request.tp > 1

    def is_refused(defect: Defect) -> bool:
        """A request for links is one for whole links. Whether there are any is its own test."""
        is_on_links = defect.part in _BETWEEN_GPUS and not isinstance(defect, Unpaired)
        return defect.effect == Effect.BREAKS or (needs_links and is_on_links)

    def fits(members: Members) -> bool:
        if may_have_faults and any(
            map(is_refused, pool.assess_for_job(members).with_effect(Effect.SLOWS))
        ):
            return False
        if request.tp > 1 and any(len(island) % request.tp for island in pool.islands(members)):
            return False
        return not request.require or bool(pool.machine.meets(pool.named(members), request.require))

    for group in _groups_to_search(pool, free, request.require):
        yield from filter(fits, candidates(pool, group, request.size, request.include, request.tp))


def _groups_to_search(pool: Pool, free: Members, required: Requirement | None) -> list[Members]:
    """A requirement on every pair can only be met inside a clique."""
    if required not in (Requirement.FULL, Requirement.P2P):
        return [free]
    import networkx as nx

    graph: nx.Graph[int] = nx.Graph()
    graph.add_nodes_from(free)
    for a, b in combinations(free, 2):
        link = pool.machine.reading.between(pool.gpus[a], pool.gpus[b])
        if link.linked if required == Requirement.FULL else link.peer_access:
            graph.add_edge(a, b)
    return [tuple(sorted(clique)) for clique in islice(nx.find_cliques(graph), _MOST_CLIQUES)]


def _in_rank_order(pool: Pool, members: Members, tp: int) -> Members | None:
    """An order in which each `tp` consecutive GPUs are linked among themselves, if there is one."""
    if tp == 1:
        return members
    islands = pool.islands(members)
    if any(len(island) % tp for island in islands):
        return None
    orders = [_linked_groups(pool, island, tp) for island in islands]
    return None if None in orders else tuple(m for order in orders for m in order or ())


def _linked_groups(pool: Pool, island: Members, tp: int) -> Members | None:
    if len(island) == tp:
        return island
    groups = set(candidates(pool, island, tp, island[:1]))
    while group := best_of(pool, groups):
        groups.remove(group)
        if len(pool.islands(group)) > 1:
            continue
        if rest := _in_rank_order(pool, tuple(m for m in island if m not in group), tp):
            return group + rest
    return None


def _nearest_groups(pool: Pool, members: Members, tp: int) -> Members:
    if len(members) <= tp:
        return members
    group = best_of(pool, candidates(pool, members, tp, members[:1])) or members[:tp]
    return group + _nearest_groups(pool, tuple(m for m in members if m not in group), tp)


def _remarks_on_busy(pool: Pool, members: Members) -> list[str]:
    busy = [member for member in pool.everyone if _is_in_use(pool.gpus[member])]
    chosen = pool.named(member for member in busy if member in members)
    avoided = pool.named(member for member in busy if member not in members)
    return [
        f"{label}: {listed(gpus)}."
        for label, gpus in (("Busy, but needed", chosen), ("Busy, and avoided", avoided))
        if gpus
    ]


def _asked(count: int, include: Sequence[Gpu], required: Requirement | None, tp: int) -> str:
    conditions = [f"includes {listed(include)}"] if include else []
    conditions += [f"meets the requirement `{required}`"] if required else []
    conditions += [f"keeps each {tp} consecutive ranks in one island"] if tp > 1 else []
    return " that ".join(filter(None, [f"set of {counted(count, 'GPU')}", listed(conditions)]))


def _no_fit(
    asked: str,
    sentences: Sequence[str],
    best: Choice | None = None,
    kind: type[NoFitError] = NoFitError,
) -> NoFitError:
    return kind(f"Found no {asked}.\n{' '.join(sentences)}", asked, best)
