"""How often noise alone makes an outlier, and whether slow nodes are found. It is seeded.

The rates are made up: each figure of a sample is multiplied by its own noise. Targets: at up to 5%
noise, at most 1 in 100 healthy fleets names an outlier; and at 2% noise, every node that is 20%
slow is named, as long as a quarter of its cohort is healthy.
"""

import math
import sys
from functools import cache
from itertools import product

import numpy as np

from gputopo.differences.shape import Shape, shape_of
from gputopo.differences.speeds import MeasuredPath, speeds_of
from gputopo.fleet.judging.slowness import Slowness
from tests.fleets import measured

MACHINES = ("h100-sxm-8", "a100-pcie-4", "dgx1-v100", "gb200-4", "titan-rtx-2")
SIZES = (3, 4, 5, 8, 16, 40, 100, 1000)
NOISES = {
    "Gaussian": lambda chance, level, size: chance.normal(1, level, size),
    "one-sided, half of a bell": lambda chance, level, size: 1 - abs(chance.normal(0, level, size)),
    "one-sided, exponential": lambda chance, level, size: np.exp(-chance.exponential(level, size)),
}


@cache
def typical(machine: str) -> tuple[Shape, dict[MeasuredPath, float]]:
    shape = shape_of(measured(machine))
    return shape, speeds_of(measured(machine), shape)


def named(machine: str, noise: str, level: float, shares: np.ndarray, seed: int) -> set[int]:
    shape, speeds = typical(machine)
    factors = NOISES[noise](np.random.default_rng(seed), level, (len(shares), len(speeds)))
    rates = np.array(list(speeds.values())) * factors * shares[:, None]
    return set(Slowness(list(speeds), rates, shape).expected)


def false_alarms(noise: str, level: float, size: int, seeds: int) -> float:
    cases = list(product(MACHINES, range(seeds)))
    return sum(bool(named(m, noise, level, np.ones(size), seed)) for m, seed in cases) / len(cases)


def mistakes(noise: str, size: int, seeds: int) -> tuple[int, int, int]:
    """Slow nodes that were missed, healthy ones that were named, and all slow nodes."""
    missed = wronged = total = 0
    counts = {1, size // 2, size - math.ceil(size / 4)}
    for machine, slow, seed in product(MACHINES, counts, range(seeds)):
        is_slow = np.random.default_rng(seed).permutation(size) < slow
        found = named(machine, noise, 0.02, np.where(is_slow, 0.8, 1), seed)
        planted = set(np.flatnonzero(is_slow))
        missed, wronged = missed + len(planted - found), wronged + len(found - planted)
        total += slow
    return missed, wronged, total


def main() -> int:
    is_met = True
    print(f"{'Healthy fleets with an outlier, by size':44}", *(f"{size:5}" for size in SIZES))
    for noise, level in product(NOISES, (0.02, 0.05)):
        shares = [false_alarms(noise, level, size, 100 if size < 100 else 20) for size in SIZES]
        print(f"{f'{level:.1%} {noise}':44}", *(f"{share:5.1%}" for share in shares))
        is_met &= max(shares) <= 0.01
    for noise in NOISES:
        missed, wronged, total = np.sum(
            [mistakes(noise, size, 10 if size < 100 else 2) for size in SIZES], axis=0
        )
        print(f"2% {noise}: {missed} of {total:,} slow nodes missed, {wronged} healthy ones named")
        is_met &= not missed
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
