"""Measured rates in a form that can be compared between machines, and what counts as apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

from gputopo.differences.machines import Matching, places_text
from gputopo.differences.shape import Shape
from gputopo.prose import listed, rate
from gputopo.reading import Reading
from gputopo.reading.measurement import Test

LEAST_GAP = 0.1
FEWEST_TO_COMPARE = 3
# Normal noise passes this about once in 50 million figures.
_DEVIATIONS = 5.5
_MAD_TO_DEVIATION = 1.4826
_FEWEST_FOR_NOISE = 4
TOO_WIDE_TO_PASS = 0.2
_NEVER_NOISE = 0.5

_NAMES = {
    Test.H2D: "copies from the host",
    Test.D2H: "copies to the host",
    Test.P2P: "peer copies",
    Test.ALLREDUCE: "the all-reduce",
}


class MeasuredPath(NamedTuple):
    test: Test
    gpus: tuple[int, ...]  # positions in a Shape
    size_bytes: int | None


class Gap(NamedTuple):
    """A rate that is apart from the one that it was compared with."""

    test: Test
    gpus: tuple[int, ...]  # indices
    expected: float
    found: float


MeasuredRates = Mapping[MeasuredPath, float]


def speeds_of(reading: Reading, shape: Shape) -> dict[MeasuredPath, float]:
    measurements = reading.measurements
    return {path: measurements[n].gb_per_s or 0 for path, n in comparable(reading, shape).items()}


def comparable(reading: Reading, shape: Shape) -> dict[MeasuredPath, int]:
    """Where the figures are that verdicts rest on, without any that a busy GPU may explain."""
    positions = {index: position for position, index in enumerate(shape.indices)}
    return {
        _path(m.test, [positions[index] for index in m.gpus], m.size_bytes): n
        for n, m in enumerate(reading.measurements)
        if m.saturates_link and not m.caveat and not m.nvls_off and m.gb_per_s and m.gb_per_s > 0
    }


def counterpart(path: MeasuredPath, matching: Matching) -> MeasuredPath | None:
    """The same path on the reference machine."""
    gpus = [other for gpu in path.gpus if (other := matching[gpu]) is not None]
    return _path(path.test, gpus, path.size_bytes) if len(gpus) == len(path.gpus) else None


def kind_of(path: MeasuredPath, shape: Shape) -> tuple[Test, bool | None]:
    """Paths of one kind are about equally noisy."""
    return path.test, shape.pair(*path.gpus).linked if path.test == Test.P2P else None


def deviations(values: Sequence[float]) -> list[float]:
    """How far the faster half lies above the median. Slow figures cannot pass for noise there."""
    centre, *above = sorted(values)[len(values) // 2 :] or [1.0]
    return [value / centre - 1 for value in above]


def tolerance(spread: Sequence[float]) -> float:
    """The share by which a rate may differ from its like, given their `deviations`."""
    return max(LEAST_GAP, _DEVIATIONS * _MAD_TO_DEVIATION * median_low(spread or [0.0]))


def is_apart(gap: float, allowed: float) -> bool | None:
    """None for a gap that is too wide to pass, among figures too noisy to prove it."""
    if gap >= allowed:
        return True
    return None if gap >= TOO_WIDE_TO_PASS else False


def gaps_between(
    reference: MeasuredRates, subject: MeasuredRates, shape: Shape, matching: Matching
) -> tuple[list[Gap], list[Gap], int]:
    """The subject's rates that differ by more than noise, those in doubt, and how many in all."""
    kinds: dict[object, list[Gap]] = defaultdict(list)
    for path, found in subject.items():
        other = counterpart(path, matching)
        if other is not None and other in reference:
            gpus = tuple(shape.indices[gpu] for gpu in path.gpus)
            kinds[kind_of(path, shape)].append(Gap(path.test, gpus, reference[other], found))
    everything = [each for alike in kinds.values() for each in alike]
    gaps, doubts = [], []
    for alike in kinds.values():
        ratios = [each.found / each.expected for each in alike]
        moved_together = len(ratios) >= _FEWEST_FOR_NOISE and abs(median(ratios) - 1) >= LEAST_GAP
        fall, rise = (max(_noise(alike, up), _noise(everything, up)) for up in (False, True))
        for each in alike:
            noise = rise if each.found > each.expected else fall
            allowed = LEAST_GAP if moved_together else noise
            if apart := is_apart(abs(each.found / each.expected - 1), allowed):
                gaps.append(each)
            elif apart is None:
                doubts.append(each)
    return gaps, doubts, len(everything)


def _noise(compared: Sequence[Gap], for_a_rise: bool) -> float:
    """With one figure on each side, only the other paths show the noise.

    It is read from those that moved the other way, so that a real change cannot pass for it.
    """
    ratios = [(each.found / each.expected) ** (-1 if for_a_rise else 1) for each in compared]
    spread = deviations(ratios) if len(ratios) >= _FEWEST_FOR_NOISE else ()
    return min(tolerance(spread), _NEVER_NOISE)


def gaps_text(gaps: Sequence[Gap]) -> str:
    """The tests, where, and the figure that is furthest apart."""
    copies = [gap for gap in gaps if gap.test != Test.ALLREDUCE]
    peers = [gap for gap in copies if gap.test == Test.P2P]
    hosts = [gap for gap in copies if gap.test != Test.P2P]
    # Slow copies slow the all-reduce too.
    return "; ".join(_text(group) for group in (hosts, peers, () if copies else gaps) if group)


def _text(gaps: Sequence[Gap]) -> str:
    worst = max(gaps, key=lambda gap: abs(gap.found / gap.expected - 1))
    kinds = dict.fromkeys(gap.test for gap in gaps)
    tests = (
        "host copies"
        if kinds.keys() == {Test.H2D, Test.D2H}
        else listed(_NAMES.get(kind, kind) for kind in kinds)
    )
    where = places_text(sorted({gap.gpus for gap in gaps}))
    change = f"{worst.found / worst.expected - 1:+.0%}"
    return (
        f"{tests} on {where}: {rate(worst.found)} GB/s instead of {rate(worst.expected)} ({change})"
    )


def _path(test: Test, gpus: Iterable[int], size_bytes: int | None) -> MeasuredPath:
    return MeasuredPath(test, tuple(sorted(gpus) if test == Test.ALLREDUCE else gpus), size_bytes)
