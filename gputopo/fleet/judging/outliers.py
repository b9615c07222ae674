"""Words how the nodes of a cohort differ in shape, or are slower than the rest."""

from collections import defaultdict
from collections.abc import Sequence

from gputopo.checks.baseline import fleet_outlier
from gputopo.checks.findings import Finding
from gputopo.defects import Actor, blame
from gputopo.differences.machines import Matching, partial_view_text
from gputopo.differences.speeds import FEWEST_TO_COMPARE, Gap, MeasuredPath, counterpart, gaps_text
from gputopo.fleet.judging.cohorts import Member, NodeGroup
from gputopo.fleet.judging.nodes import Node
from gputopo.fleet.report import some_hosts
from gputopo.reading.measurement import Test

_TOO_NOISY = (
    "It may be slower than similar nodes, but their figures are too noisy to tell. "
    "Measure them again while they are idle."
)


class Outliers:
    def __init__(self, cohort: NodeGroup) -> None:
        self._cohort = cohort
        self._sound = [member for member in cohort.members if not member.node.has_error]
        self.findings: list[tuple[Node, Finding]] = []
        self.doubts: list[tuple[Node | None, str]] = []
        self.notes: list[str] = []
        self._judge_shapes()
        # A node that has failed still shows how fast such nodes are.
        measured = [m for m in cohort.members if m.node.rates and not m.comparison.differences]
        compared = self._judge_speeds(measured) if len(measured) >= FEWEST_TO_COMPARE else set()
        self.uncompared = [m.node for m in measured if not (m.node in compared or m.node.has_error)]

    def _judge_shapes(self) -> None:
        for node, comparison in self._sound:
            differences, sign = list(comparison.differences), node.sign_of_partial_view
            if sign and (doubts := [each for each in differences if each.depends_on_view]):
                self.doubts.append((node, partial_view_text(sign, doubts)))
                differences = [each for each in differences if each not in doubts]
            elif self._cohort.doubt and not sign:
                self.doubts.append((node, self._cohort.doubt))
            if differences:
                places = [place for each in differences for place in each.places]
                message = f"It differs from similar nodes: {'; '.join(map(str, differences))}."
                self.findings.append((node, _finding(places, message)))

    def _judge_speeds(self, members: Sequence[Member]) -> set[Node]:
        """Gives the nodes that could be compared."""
        import numpy as np  # only now, since it would double the time of a small fleet's check

        from gputopo.fleet.judging.slowness import Slowness

        paths, layouts = _columns(members)
        rates = np.full((len(members), len(paths) + 1), np.nan)  # the last takes unmatched paths
        for row, (member, columns) in enumerate(zip(members, layouts, strict=True)):
            rates[row, columns] = member.node.rates
        slowness = Slowness(paths, rates[:, :-1], self._cohort.shape)
        for row, (node, _) in enumerate(members):
            if node.has_error:
                continue
            if expected := slowness.expected.get(row):
                self._name_as_slow(node, [expected.get(column) for column in layouts[row]])
            elif row in slowness.in_doubt:
                self.doubts.append((node, _TOO_NOISY))
        self._remark_on_two_speeds(len(members), len(slowness.expected))
        if speeds := slowness.two_speeds:
            self._remark_on_fast_nodes(
                [members[row].node.host for row in speeds.fast], speeds.ratio
            )
        return {m.node for m, known in zip(members, slowness.is_compared, strict=True) if known}

    def _name_as_slow(self, node: Node, expected: Sequence[float | None]) -> None:
        indices = (node.shape or self._cohort.shape).indices
        gaps = [
            Gap(figure.path.test, tuple(indices[gpu] for gpu in figure.path.gpus), normal, rate)
            for figure, normal, rate in zip(node.figures, expected, node.rates, strict=True)
            if normal
        ]
        places = [gap.gpus for gap in gaps if gap.test != Test.ALLREDUCE]
        message = f"It is slower than similar nodes: {gaps_text(gaps)}."
        self.findings.append((node, _finding(places, message)))

    def _remark_on_two_speeds(self, measured: int, slow: int) -> None:
        if slow > 1 and 4 * slow >= measured:
            self.notes.append(
                f"The cohort of {self._cohort.description} has two speeds: {slow} of its "
                f"{measured} measured nodes are slow. Look for a setting or a part that they share."
            )

    def _remark_on_fast_nodes(self, hosts: Sequence[str], ratio: float) -> None:
        remark = (
            f"The cohort of {self._cohort.description} has two speeds: the rates of "
            f"{some_hosts(hosts)} are {ratio - 1:.0%} above the rest. If all should be that fast, "
            "give a fast node's snapshot as --baseline."
        )
        if len(hosts) > 1:
            self.doubts.append((None, remark))
        else:
            self.notes.append(remark)


def _columns(members: Sequence[Member]) -> tuple[list[MeasuredPath], list[list[int]]]:
    """The cohort's paths, and for each member the column of each of its figures, or -1."""
    columns: dict[MeasuredPath, int] = defaultdict(lambda: len(columns))
    layouts: dict[tuple[int, Matching], list[int]] = {}
    for node, comparison in members:
        if (key := (id(node.figures), comparison.matching)) not in layouts:
            common = (counterpart(figure.path, comparison.matching) for figure in node.figures)
            layouts[key] = [columns[path] if path else -1 for path in common]
    return list(columns), [layouts[id(m.node.figures), m.comparison.matching] for m in members]


def _finding(places: Sequence[Sequence[int]], message: str) -> Finding:
    return Finding(
        code=fleet_outlier.kind.code,
        severity=fleet_outlier.kind.effect.severity,
        gpus=tuple(blame(places)),
        message=message,
        remedy="Check it again while it is idle. If it repeats, drain the node.",
        actor=Actor.ADMINISTRATOR,
    )
