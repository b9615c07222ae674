"""Finds the slow nodes in a table of similar nodes' rates.

A node is looked at as a whole first, then for each kind of transfer, then for each GPU, and then
for each path. A median over many figures hardly moves with noise, so the wider looks catch small
losses. A node that one look names is left out of the later ones, where it would pass for noise.
Each look names the nodes that lie far under the rest, and the slower of two distinct groups.

All arithmetic is on logarithms, so a gap of 0.1 is a loss of about 10%.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputopo.differences.shape import Shape
from gputopo.differences.speeds import (
    FEWEST_TO_COMPARE,
    TOO_WIDE_TO_PASS,
    MeasuredPath,
    deviations,
    kind_of,
)
from gputopo.fleet.judging.noise import (
    FEWEST_FOR_A_TAIL,
    LEAST,
    SECOND_SPEED,
    NodeFigures,
    chance_scatter,
    row_medians,
    spread,
    tail_limit,
    under_a_step,
)

Columns = list[int]

_TOO_WIDE = -math.log(1 - TOO_WIDE_TO_PASS)
_FALSE_ALARMS, _FALSE_DOUBTS = 0.0002, 0.05  # to be expected in one series of healthy figures
_FEWEST_FOR_OWN_NOISE = 8
_FEWEST_DEVIATIONS, _DEVIATIONS_WITHOUT_A_TAIL = 5, 16.0
_LEAST_NOISE = 0.001
_MEDIAN_OVER_MEAN = 1.25  # of their standard errors


class TwoSpeeds(NamedTuple):
    """Too few nodes are fast to say that the rest are faulty."""

    fast: list[int]  # rows
    ratio: float


class Slowness:
    def __init__(self, paths: Sequence[MeasuredPath], rates: NodeFigures, shape: Shape) -> None:
        self._logs = np.log(rates)
        self._logs[:, np.isfinite(self._logs).sum(axis=0) < FEWEST_TO_COMPARE] = np.nan
        self.is_compared: NDArray[np.bool_] = np.isfinite(self._logs).sum(axis=1) > 0
        self._is_open = self.is_compared.copy()
        self.expected: dict[int, dict[int, float]] = {}  # for each slow row, its slow columns
        self.in_doubt: set[int] = set()
        self.two_speeds: TwoSpeeds | None = None
        if not self.is_compared.any():
            return
        kinds: dict[object, Columns] = defaultdict(list)
        of_a_gpu: dict[object, dict[int, Columns]] = defaultdict(lambda: defaultdict(list))
        for column, path in enumerate(paths):
            kinds[kind := kind_of(path, shape)].append(column)
            for gpu in path.gpus:
                of_a_gpu[kind][gpu].append(column)
        everything = list(range(len(paths)))
        self._offsets = (self._logs - row_medians(self._logs.T))[self.is_compared]
        self._residuals = self._without_node_levels(self._offsets)
        self._noise = self._deviation(everything)
        for columns in [everything, *(each for each in kinds.values() if len(each) > 2)]:
            self._judge_nodes(columns)
        self._judge_parts([[c for c in each.values() if len(c) > 2] for each in of_a_gpu.values()])
        self._judge_parts([[[column] for column in columns] for columns in kinds.values()])

    @staticmethod
    def _without_node_levels(offsets: NodeFigures) -> NodeFigures:
        levels = row_medians(offsets)[:, None] if offsets.shape[1] > 2 else 0
        return offsets - levels

    def _deviation(self, columns: Columns) -> float:
        """Of one figure. Neither a few faults nor a second speed moves it much."""
        if len(columns) <= 2:  # too few to give a node's level, so it is read from all of them
            return spread(self._residuals[:, columns])
        return spread(self._without_node_levels(self._offsets[:, columns]))

    def _error_of_a_median(self, columns: Columns, count: float) -> float:
        has_own = len(columns) > 2 or self.is_compared.sum() >= _FEWEST_FOR_OWN_NOISE
        deviation = max(self._noise, self._deviation(columns) if has_own else 0)
        return max(deviation, _LEAST_NOISE) * min(1, _MEDIAN_OVER_MEAN / math.sqrt(count))

    def _judge_nodes(self, columns: Columns) -> None:
        """Against the middle node, and against the fastest quarter, in case most are slow."""
        counts = np.isfinite(self._logs[:, columns]).sum(axis=1)
        rows = np.flatnonzero(self._is_open & (2 * counts >= counts.max()) & (counts > 0))
        if len(rows) < FEWEST_TO_COMPARE:
            return
        table = self._logs[rows][:, columns]
        usual = row_medians(table.T)
        levels = row_medians(table - usual)
        ranked = np.sort(levels)[::-1]
        quarter = ranked[: math.ceil(len(rows) / 4)]
        error = self._error_of_a_median(columns, counts[rows].min())
        noise = max(
            (_FEWEST_DEVIATIONS + math.log(len(rows))) * error,
            chance_scatter(ranked, quarter, error),
        )
        middle, fast = ranked[(len(rows) - 1) // 2], quarter[len(quarter) // 2]
        is_slow = middle - levels >= max(LEAST, noise)
        is_slow |= fast - levels >= max(SECOND_SPEED, noise)
        is_slow |= under_a_step(levels, error)
        self.in_doubt.update(rows[fast - levels >= _TOO_WIDE].tolist())
        normal = row_medians(table[~is_slow & (fast - levels < LEAST)].T)
        for row in rows[is_slow]:
            self._name(row, columns, normal)
        ahead = levels - fast >= max(SECOND_SPEED, noise)
        if ahead.any() and self.two_speeds is None:
            ratio = math.exp(np.median(levels[ahead]) - middle)
            self.two_speeds = TwoSpeeds(rows[ahead].tolist(), ratio)

    def _judge_parts(self, kinds: Sequence[Sequence[Columns]]) -> None:
        """The median of each part, against the same part of the middle node.

        Each kind has its own amount of noise. They pool what shape it has.
        """
        rows, kinds = np.flatnonzero(self._is_open), [parts for parts in kinds if parts]
        if not kinds or len(rows) < FEWEST_TO_COMPARE:
            return
        table = self._logs[rows]
        usual = row_medians(table.T, high=True)
        losses = usual - table
        own_losses = self._without_node_levels(losses)
        parts = [part for alike in kinds for part in alike]
        gaps = np.column_stack([row_medians(losses[:, part]) for part in parts])
        own_gaps = np.column_stack([row_medians(own_losses[:, part]) for part in parts])
        errors = [self._error_of_parts(alike, own_losses) for alike in kinds]
        part_errors = np.repeat(errors, [len(alike) for alike in kinds])
        scores = own_gaps / part_errors
        series = scores[np.isfinite(scores)]
        allowed, likely = _DEVIATIONS_WITHOUT_A_TAIL, 0.0
        if len(series) >= FEWEST_FOR_A_TAIL:
            allowed = max(_FEWEST_DEVIATIONS, tail_limit(series, _FALSE_ALARMS))
            likely = tail_limit(series, _FALSE_DOUBTS)
        self.in_doubt.update(rows[((gaps >= _TOO_WIDE) & (scores >= likely)).any(axis=1)].tolist())
        for row, part in zip(*np.nonzero((gaps >= LEAST) & (scores >= allowed)), strict=True):
            self._name(rows[row], parts[part], usual[parts[part]])
        for columns, part_gaps, error in zip(parts, gaps.T, part_errors, strict=True):
            if (is_slow := under_a_step(-part_gaps, error)).any():
                normal = row_medians(table[~is_slow][:, columns].T)
                for row in rows[is_slow]:
                    self._name(row, columns, normal)

    def _error_of_parts(self, parts: Sequence[Columns], losses: NodeFigures) -> float:
        columns = sorted({column for part in parts for column in part})
        error = self._error_of_a_median(columns, min(map(len, parts)))
        if len(columns) > 2 or len(losses) >= _FEWEST_FOR_OWN_NOISE:
            return error
        # Too few figures to show their noise, except by how far the faster ones lie apart.
        faster = deviations(np.exp(-losses[:, columns][np.isfinite(losses[:, columns])]).tolist())
        return max(error, min(faster, default=0))

    def _name(self, row: int, columns: Columns, normal: NodeFigures) -> None:
        gaps = normal - self._logs[row, columns]
        least = min(LEAST, float(np.nanmax(gaps, initial=0)))
        for n in np.flatnonzero(gaps >= least):
            self.expected.setdefault(int(row), {})[columns[n]] = math.exp(normal[n])
        self._is_open[row] = False
