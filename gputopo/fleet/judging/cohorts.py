"""Groups nodes by hardware and wiring, and tells a damaged node from one of another type.

Nodes whose GPUs are of one model and are wired alike form a cohort. A kind of node joins another
cohort of its model, as outliers, if it has lost a part of what those nodes have, or if it differs
in the same chassis and is outnumbered three to one. Where the damaged nodes outnumber the whole
ones by more than that, they are unknown.

"Wired alike" covers the links, the PCIe links and paths, peer access and the compute NICs. UUIDs,
addresses and the numbering of the GPUs may differ, and so may a fact that one snapshot lacks.

Half of a chassis, cards with no bridge at all, and slots that are all slower do not count as a lost
part, because machines are also sold that way. Unless they are outnumbered three to one, such nodes
form a cohort of their own, so use a baseline if they should not. Trays of one NVLink rack are
always expected to have the same number of GPUs.

A snapshot that shows only part of its node is judged by what it shows. The node is unknown if the
hidden GPUs could explain a difference, and the report lists them as not tested. `--count` fails it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from gputopo.differences.machines import MachineDiff, compare
from gputopo.differences.shape import Shape
from gputopo.fleet.judging.nodes import Node
from gputopo.prose import counted, listed

# With every node unlike the rest, trying all earlier groups would take quadratic time.
_MOST_GROUPS_TRIED = 32
_LARGE_MAJORITY = 3  # to one
_NVLINK_FACTS = {"links", "link_rate", "linked", "link_count"}


class Member(NamedTuple):
    node: Node
    comparison: MachineDiff  # with the shape of its group


@dataclass
class NodeGroup:
    shape: Shape
    is_virtual: bool
    members: list[Member] = field(default_factory=list)
    size: int = 0  # without the outliers that have joined it
    doubt: str | None = None  # why the whole group may be damaged

    def add(self, shape: Shape, nodes: Iterable[Node]) -> None:
        comparison = compare(self.shape, shape)
        added = [Member(node, comparison) for node in nodes]
        self.members += added
        self.size += 0 if comparison.differences else len(added)

    @property
    def description(self) -> str:
        models = Counter(gpu.model or "unnamed GPU" for gpu in self.shape.gpus)
        linked = [pair for pair in self.shape.pairs if pair.linked]
        parts = [listed(f"{count} x {model}" for model, count in models.items())]
        if linked:
            is_full = len(linked) == len(self.shape.pairs)
            parts.append("all linked" if is_full else counted(len(linked), "linked pair"))
        elif self.shape.pairs and all(pair.linked is False for pair in self.shape.pairs):
            parts.append("none linked")
        generations = {gpu.pcie_generation for gpu in self.shape.gpus}
        if len(generations) == 1 and None not in generations:
            parts.append(f"PCIe {generations.pop()}")
        return ", ".join([*parts, "virtual"] if self.is_virtual else parts)


def cohorts_of(nodes: Iterable[Node]) -> list[NodeGroup]:
    """Each cohort has the shape of its commonest healthy kind of node, or of a more whole one."""
    by_standing = sorted(_variants(nodes), key=_standing, reverse=True)
    common = _merge(by_standing, _is_odd_one_out)
    # Damage does not become a type of hardware by being common.
    by_wealth = sorted(common, key=lambda cohort: _wealth(cohort.shape), reverse=True)
    return sorted(_merge(by_wealth, _is_damaged_form), key=lambda cohort: -len(cohort.members))


def _merge(
    groups: Iterable[NodeGroup], belongs: Callable[[NodeGroup, NodeGroup], bool]
) -> list[NodeGroup]:
    """Moves each group into the closest earlier one that it belongs to."""
    kept: list[NodeGroup] = []
    by_model: dict[object, list[NodeGroup]] = defaultdict(list)
    for group in groups:
        keys = [(model, group.is_virtual) for model in sorted(group.shape.models) or [""]]
        tried = (each for key in keys for each in by_model[key][:_MOST_GROUPS_TRIED])
        homes = [each for each in tried if belongs(group, each)]
        home = min(homes, key=lambda each: _distance(each.shape, group.shape), default=None)
        if home and not _has_errors(group) and group.size > _LARGE_MAJORITY * home.size:
            differences = "; ".join(map(str, compare(home.shape, group.shape).differences))
            group.doubt = (
                f"A few nodes of the same chassis have more than this one ({differences}). Add "
                "--baseline to say which is right, or judge each type in a folder of its own."
            )
        elif home:
            for shape, members in groupby(group.members, lambda member: member.node.shape):
                home.add(shape or group.shape, (member.node for member in members))
            continue
        kept.append(group)
        for key in keys:
            by_model[key].append(group)
    return kept


def _variants(nodes: Iterable[Node]) -> list[NodeGroup]:
    """Groups of nodes that are not known to differ at all."""
    identical: dict[tuple[Shape, bool], list[Node]] = defaultdict(list)
    for node in nodes:
        if node.shape is not None:
            identical[node.shape, node.is_virtual].append(node)
    kinds: dict[object, list[NodeGroup]] = defaultdict(list)
    # A shape with gaps matches more than it should, so the best known ones found the groups.
    order = sorted(identical, key=lambda key: (-_facts_known(key[0]), -len(identical[key])))
    for shape, is_virtual in order:
        groups = kinds[shape.models, len(shape.gpus) + shape.withheld, is_virtual]
        tried = groups[:_MOST_GROUPS_TRIED]
        alike = [group for group in tried if not compare(group.shape, shape).differences]
        if not alike:
            groups.append(NodeGroup(shape, is_virtual))
        home = max(alike or groups[-1:], key=lambda group: len(group.members))
        home.add(shape, identical[shape, is_virtual])
    return [group for groups in kinds.values() for group in groups]


def _facts_known(shape: Shape) -> int:
    return sum(fact is not None for part in (*shape.gpus, *shape.pairs) for fact in part)


def _has_errors(variant: NodeGroup) -> bool:
    return all(member.node.has_error for member in variant.members)


def _standing(variant: NodeGroup) -> tuple[float, ...]:
    return not _has_errors(variant), len(variant.members), *_wealth(variant.shape)


def _wealth(shape: Shape) -> tuple[float, ...]:
    gpus = shape.gpus
    links = sum(gpu.links or 0 for gpu in gpus)
    paths = sum(pair.link_count or 0 for pair in shape.pairs)
    paths += sum(1 for pair in shape.pairs if pair.peer_access)
    lanes = sum((gpu.pcie_width or 0) * (gpu.pcie_generation or 1) for gpu in gpus)
    rates = sum(gpu.link_rate or 0 for gpu in gpus)
    return len(gpus), links, paths, lanes, rates, sum(bool(gpu.gpudirect) for gpu in gpus)


def _distance(reference: Shape, shape: Shape) -> tuple[int, int]:
    places = sum(len(each.places) for each in compare(reference, shape).differences)
    return abs(len(reference.gpus) - len(shape.gpus)), places


def _is_odd_one_out(group: NodeGroup, cohort: NodeGroup) -> bool:
    """Whether these nodes are a more common kind's hardware with something wrong."""
    comparison = compare(cohort.shape, group.shape)
    is_better = comparison.differences and all(each.is_gain for each in comparison.differences)
    if is_better or not comparison.is_settled or len(group.shape.gpus) > len(cohort.shape.gpus):
        return False
    is_rare = _LARGE_MAJORITY * group.size <= cohort.size and _is_same_chassis(group, cohort)
    return is_rare or _has_errors(group) or _has_lost_a_part(group.shape, cohort.shape)


def _is_damaged_form(group: NodeGroup, cohort: NodeGroup) -> bool:
    # Unnamed GPUs may be of another model.
    is_same_model = bool(group.shape.models) and group.shape.models == cohort.shape.models
    is_alike = is_same_model and _is_same_chassis(group, cohort)
    return is_alike and (
        _is_smaller_tray(group, cohort) or _has_lost_a_part(group.shape, cohort.shape)
    )


def _is_smaller_tray(group: NodeGroup, cohort: NodeGroup) -> bool:
    """The trays of one rack are one product."""
    is_smaller = len(group.shape.gpus) < len(cohort.shape.gpus)
    return is_smaller and not _domains(group).isdisjoint(_domains(cohort))


def _domains(group: NodeGroup) -> set[object]:
    return {domain for member in group.members for domain in member.node.domains if domain}


def _is_same_chassis(group: NodeGroup, cohort: NodeGroup) -> bool:
    """As many GPUs, or else each at one of the same addresses."""
    is_as_large = len(group.shape.gpus) == len(cohort.shape.gpus)
    return is_as_large or None not in compare(cohort.shape, group.shape).matching


def _has_lost_a_part(shape: Shape, reference: Shape) -> bool:
    """Half of a chassis, cards without any bridge, and slots that are all slower are products."""
    comparison = compare(reference, shape)
    differences = comparison.differences
    if not (differences and comparison.is_settled and all(each.is_loss for each in differences)):
        return False
    if len(shape.gpus) < len(reference.gpus):
        return 2 * len(shape.gpus) > len(reference.gpus)
    has_links = any(gpu.links for gpu in shape.gpus) or any(pair.linked for pair in shape.pairs)
    facts = {each.fact for each in differences}
    if any(each.fact in ("nic_rate", "gpudirect") and not each.found for each in differences):
        return True  # the NICs are there, and down or cut off from the GPUs
    if has_links and facts & _NVLINK_FACTS and facts <= {*_NVLINK_FACTS, "peer_access"}:
        return True
    return len({gpu for each in differences for gpu in each.gpus}) < len(shape.gpus)
