"""Which hosts to pair in each round. The number of rounds does not depend on how many they are."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from gputopo.fleet.blame import PARTNERS_TO_CONFIRM, Leaves, Series, hosts_of

HostPair = tuple[int, int]

RETESTS = 4
_ROUNDS_ACROSS = 3


def opening_rounds(hosts: Sequence[int], leaves: Leaves) -> Iterator[list[HostPair]]:
    """Neighbours first, which most likely share a leaf, and then hosts that are far apart."""
    met: set[frozenset[int]] = set()
    has_leaves = len({leaves.get(host) for host in hosts}) > 1
    chance = random.Random(0)

    def may_meet(a: int, b: int) -> bool:
        is_apart = not has_leaves or leaves.get(a) != leaves.get(b)
        return is_apart and frozenset((a, b)) not in met

    for number in range(PARTNERS_TO_CONFIRM + _ROUNDS_ACROSS):
        if number < PARTNERS_TO_CONFIRM:
            pairs = [p for p in neighbours(hosts, leaves, number) if frozenset(p) not in met]
        else:
            pairs = _matched(chance.sample(hosts, len(hosts)), may_meet)
        met.update(map(frozenset, pairs))
        if pairs:
            yield pairs


def neighbours(hosts: Sequence[int], leaves: Leaves, shift: int = 0) -> list[HostPair]:
    """Each host with the next one on its leaf."""
    by_leaf = defaultdict(list)
    for host in hosts:
        by_leaf[leaves.get(host)].append(host)
    rings = (own[shift % len(own) :] + own[: shift % len(own)] for own in by_leaf.values())
    return [pair for ring in rings for pair in zip(ring[::2], ring[1::2], strict=False)]


def _matched(waiting: list[int], may_meet: Callable[[int, int], bool]) -> list[HostPair]:
    pairs = []
    while waiting:
        host = waiting.pop()
        partner = next((other for other in waiting if may_meet(host, other)), None)
        if partner is not None:
            waiting.remove(partner)
            pairs.append((host, partner))
    return pairs


def retests(series: Series, hosts: Sequence[int], leaves: Leaves) -> list[HostPair]:
    """Gives each host that is neither cleared nor convicted a new partner, a sound one if it can.

    Without a map, suspects also meet each other. They are then fast if a switch is the cause.
    """
    if not series.working:
        return []
    met = {frozenset(trial.hosts) for trial in series.trials}
    evidence = {host: series.witnesses(host) for host in series.suspects} | series.failures
    untested = set(hosts) - hosts_of(series.trials)
    open_cases = untested | {
        h for h, trials in evidence.items() if len(trials) < PARTNERS_TO_CONFIRM
    }
    sound, free, pairs = series.working - evidence.keys(), set(hosts), []
    for host in sorted(open_cases):
        unmet = [other for other in free if other != host and frozenset((host, other)) not in met]
        mates = {other for other in hosts if leaves.get(other) == leaves.get(host)}
        mates_met = sum(frozenset((host, other)) in met for other in mates)
        if sound.isdisjoint(mates) and mates_met >= PARTNERS_TO_CONFIRM:
            unmet = [other for other in unmet if other in sound] or unmet
        if host in free and unmet:
            # The nearest is the likeliest to share its leaf.
            ranks = {
                o: (leaves.get(o) != leaves.get(host), o not in sound, abs(o - host), o)
                for o in unmet
            }
            pairs.append((min(unmet, key=ranks.__getitem__), host))
            free.difference_update(pairs[-1])
    unmapped = sorted(host for host in series.suspects & free if leaves.get(host) is None)
    return pairs + _matched(unmapped[::-1], lambda a, b: frozenset((a, b)) not in met)
