"""Groups of GPUs from which any `count` are linked.

A scheduler that knows nothing of links takes whichever GPUs of a group are free. A switched or
bridged island is such a group; an island of a mesh is usually not.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations

from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Requirement, components, satisfies
from gputopo.placement.choice import NoFitError
from gputopo.placement.selection import select_gpus
from gputopo.reading.devices import Gpu

Positions = frozenset[int]  # positions in the list of GPUs

_MOST_GPUS_SEARCHED = 16


class Offers:
    def __init__(
        self, machine: Interconnect, gpus: Sequence[Gpu], count: int, required: Requirement
    ) -> None:
        self._machine, self._gpus, self._count = machine, gpus, count
        # Three GPUs of which none is alone are connected.
        is_small = required == Requirement.PAIRED and count <= 3
        self._required = Requirement.CONNECTED if is_small else required
        self._neighbours = [
            {n for n, b in enumerate(gpus) if b.index in machine.neighbours[a.index]} for a in gpus
        ]
        self._was_exhaustive = True

    def best(self, most: int) -> tuple[list[tuple[Gpu, ...]], bool]:
        """Up to `most` groups, the best linked first, and whether they hold every linked set."""
        groups = [group for region in self._regions() for group in self._groups_in(region)]
        kept = self._spread(sorted(groups, key=sorted), most)
        kept.sort(key=lambda group: (-self._share_linked(group), -self._mean_links(group)))
        named = [tuple(self._gpus[member] for member in sorted(group)) for group in kept]
        return named, self._was_exhaustive and len(kept) == len(groups)

    def _regions(self) -> list[Positions]:
        """The parts of the node that no acceptable set reaches across."""
        everyone = range(len(self._gpus))
        if self._count == 1:
            regions = [frozenset(everyone)]
        elif self._required == Requirement.PAIRED:
            regions = [frozenset(member for member in everyone if self._neighbours[member])]
        else:
            regions = list(map(frozenset, components(everyone, self._neighbours)))
        return [region for region in regions if len(region) >= self._count]

    def _groups_in(self, region: Positions) -> Iterator[Positions]:
        if self._count == 1 or self._is_full(region):
            yield region
        elif len(region) <= _MOST_GPUS_SEARCHED:
            yield from self._largest_groups(region)
        else:
            self._was_exhaustive = False
            yield from self._disjoint_sets(region)

    def _largest_groups(self, region: Positions) -> Iterator[Positions]:
        """A larger group qualifies when it does without each one of its GPUs."""
        groups = set(filter(self._meets, map(frozenset, combinations(region, self._count))))
        while groups:
            ways = Counter(group | {member} for group in groups for member in region - group)
            larger = {group for group, found in ways.items() if found == len(group)}
            yield from groups - {group - {member} for group in larger for member in group}
            groups = larger

    def _disjoint_sets(self, region: Positions) -> Iterator[Positions]:
        free = {self._gpus[member].index: member for member in sorted(region)}
        with suppress(NoFitError):
            while len(free) >= self._count:
                choice = select_gpus(self._machine, self._count, list(free), (), self._required)
                yield frozenset(free.pop(gpu.index) for gpu in choice.gpus)

    def _spread(self, groups: list[Positions], most: int) -> list[Positions]:
        """Groups that share no GPU come first, so that jobs of one size can fill the node."""
        kept: list[Positions] = []
        uses: Counter[int] = Counter()

        def merit(group: Positions) -> tuple[float, ...]:
            used = sum(uses[member] for member in group)
            strands_none = not used and len(group) % self._count == 0
            is_full = self._is_full(group)
            return not used, is_full, strands_none, len(group), -used, self._mean_links(group)

        while groups and len(kept) < most:
            kept.append(max(groups, key=merit))
            groups.remove(kept[-1])
            uses.update(kept[-1])
        return kept

    def _meets(self, group: Positions) -> bool:
        return satisfies(group, self._neighbours, self._required)

    def _is_full(self, group: Positions) -> bool:
        return satisfies(group, self._neighbours, Requirement.FULL)

    def _share_linked(self, group: Positions) -> float:
        ends = sum(len(self._neighbours[member] & group) for member in group)
        return ends / max(1, len(group) * (len(group) - 1))

    def _mean_links(self, group: Positions) -> float:
        pairs = combinations((self._gpus[member].index for member in group), 2)
        counts = [self._machine.link_counts[a].get(b, 0) for a, b in pairs]
        return sum(counts) / max(1, len(counts))
