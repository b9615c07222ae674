"""Statistics that tell noise from slowness, and that a few faults do not move.

They work on the logarithms of rates, so a gap of 0.1 is a loss of about 10%.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gputopo.differences.speeds import LEAST_GAP

NodeFigures = NDArray[np.float64]  # a row for each node; NaN where it has no figure

LEAST = -math.log(1 - LEAST_GAP)
SECOND_SPEED = 0.165  # safely under a loss of a fifth, and over what one lucky node gains
FEWEST_FOR_A_TAIL = 64
_CLEAR_STEP = 24  # deviations, shared among the nodes on the step's smaller side
_MOST_ROWS_PAIRED = 48


def row_medians(table: NodeFigures, high: bool = False) -> NodeFigures:
    """Of each row, without its gaps. It is NaN for an empty row."""
    ordered, counts = np.sort(table, axis=1), np.isfinite(table).sum(axis=1)
    rows, upper = np.arange(len(table)), counts // 2
    lower = upper if high else (counts - 1) // 2
    result: NodeFigures = (ordered[rows, lower] + ordered[rows, upper]) / 2
    return result


def spread(table: NodeFigures) -> float:
    """The deviation within a column, by the Qn estimator: from the closest quarter of its pairs."""
    ordered = np.sort(table, axis=0)[:: math.ceil(len(table) / _MOST_ROWS_PAIRED)]
    upper, lower = np.triu_indices(len(ordered), 1)
    distances = np.abs(ordered[upper] - ordered[lower])
    distances = distances[np.isfinite(distances)]
    return 2.22 * float(np.quantile(distances, 0.25, method="lower")) if distances.size else 0


def under_a_step(levels: NodeFigures, error: float) -> NDArray[np.bool_]:
    """The slower of two distinct groups that each hold a quarter of the nodes, if there are such.

    Noise leaves no empty stretch in the midst of the nodes, and the more there are, the less so.
    """
    ranked = np.sort(levels[np.isfinite(levels)])
    fewest = max(2, math.ceil(len(ranked) / 4))
    sizes = np.arange(fewest, len(ranked) - fewest + 1)  # that the slow group may have
    if not sizes.size:
        return np.zeros(len(levels), dtype=bool)
    steps = (ranked[sizes] - ranked[sizes - 1]) * np.minimum(sizes, len(ranked) - sizes)
    slow, fast = np.split(ranked, [sizes[steps.argmax()]])
    deviation = max(error, spread(slow[:, None]), spread(fast[:, None]))
    is_wide = np.median(fast) - np.median(slow) >= LEAST
    is_clear = is_wide and steps.max() >= _CLEAR_STEP * deviation
    return (levels <= min(slow[-1], np.median(fast) - LEAST)) & is_clear


def chance_scatter(ranked: NodeFigures, quarter: NodeFigures, error: float) -> float:
    """How far whole nodes may differ by chance.

    Nodes that are each slow by another amount widen their spread too, so it counts in full only if
    the fastest nodes show it as well.
    """
    scatter = 8 * spread(ranked[:, None])
    width = quarter[len(quarter) // 4] - quarter[-1 - len(quarter) // 4]
    do_the_fastest_scatter = len(quarter) >= 4 and width > 2.5 * error
    # Chance leaves no wide step with a quarter of the nodes on each side.
    steps = -np.diff(ranked[len(quarter) - 1 : len(ranked) - len(quarter) + 1])
    is_chance = do_the_fastest_scatter and steps.max(initial=0) < LEAST
    return scatter if is_chance else min(scatter, SECOND_SPEED)


def tail_limit(gaps: NodeFigures, false_alarms: float) -> float:
    """The gap that noise passes this often in the whole series.

    Real noise only slows a run, and has a longer tail than a bell curve. This takes the tail to
    fall off exponentially, at the pace that the slowest figures show. Each depth gives a safe
    answer, which faults can only raise, so the lowest is taken.
    """
    ranked = np.sort(gaps)[::-1]
    answers, depth = [], len(ranked) // 8
    while depth >= FEWEST_FOR_A_TAIL // 8:
        pace = (ranked[depth] - ranked[4 * depth]) / math.log(4) * (1 + 2 / math.sqrt(depth))
        answers.append(float(ranked[depth] + pace * math.log(depth / false_alarms)))
        depth //= 4
    return min(answers)
