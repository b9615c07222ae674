"""Chooses sound hosts and GPUs for a job, inside one NVLink domain where that is possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from gputopo.api.types import Topology
from gputopo.api.words import RequirementName
from gputopo.checks.baseline import DomainId
from gputopo.files import PathLike
from gputopo.fleet.criteria import read_criteria
from gputopo.fleet.hostlists import Hosts, are_listed
from gputopo.fleet.judging.folder import load
from gputopo.fleet.judging.node_check import as_a_whole_node
from gputopo.fleet.judging.nodes import Node
from gputopo.fleet.judging.verdict import Fleet, NodeStatus, judge
from gputopo.fleet.report import Domain, some_hosts
from gputopo.interconnect.islands import Pairing, Requirement, requirement
from gputopo.placement.choice import Choice, FitUnknownError, NoFitError
from gputopo.placement.selection import divisible, select_gpus
from gputopo.prose import counted, listed
from gputopo.reading.base import Record, json_text
from gputopo.reading.devices import Gpu

_ONE_ISLAND = (Pairing.SINGLE, Pairing.FULL, Pairing.CONNECTED)
_UNSEEN = (NodeStatus.UNKNOWN, NodeStatus.MISSING)


class HostChoice(Record, frozen=True, kw_only=True):
    """One host's part of a job.

    Attributes:
        host: Its name.
        gpus: Its GPUs, in the order of the ranks.
    """

    host: str
    gpus: tuple[Gpu, ...]


class FleetChoice(Record, frozen=True, kw_only=True):
    """The hosts and the GPUs that `select()` chose.

    Attributes:
        hosts: Each host, with its GPUs.
        domain: The multi-node NVLink domain that holds all of them, or None.
        reason: Why they were chosen, in words.
    """

    hosts: tuple[HostChoice, ...]
    domain: Domain | None
    reason: str

    def to_json(self) -> str:
        """What `gputopo select N DIR --json` prints."""
        hosts = [{"host": h.host, "gpus": [gpu.index for gpu in h.gpus]} for h in self.hosts]
        return json_text(asdict(self) | {"hosts": hosts})


class _Block(NamedTuple):
    """Hosts between which a job does not need the network: a domain, or else one host."""

    nodes: list[Node]
    shares: Sequence[int]  # the numbers of GPUs that it can add to this job, the largest first
    domain: DomainId | None

    @property
    def size(self) -> int:
        return self.shares[0]


def select(
    directory: PathLike,
    count: int,
    require: RequirementName | None = None,
    tp: int | None = None,
    nodes: Hosts | None = None,
    max_age: float | str | None = None,
    baseline: Topology | PathLike | None = None,
    ignore: Iterable[str] = (),
) -> FleetChoice:
    """`count` GPUs on hosts that `check()` finds healthy, from a folder of snapshots.

    It takes the smallest NVLink domain that is large enough, or else as few as it can. Any
    `require` but `paired` refuses to cross the network. `nodes` is the hosts to choose from.
    Raises NoFitError if the sound hosts are too few.
    """
    return choose(directory, count, require, tp, nodes, max_age, baseline, ignore)


def choose(
    directory: PathLike,
    count: int,
    require: str | None,
    tp: int | None,
    nodes: Hosts | None,
    max_age: float | str | None,
    baseline: Topology | PathLike | None,
    ignore: Iterable[str],
) -> FleetChoice:
    (count, tp), required = divisible(count, tp), requirement(require)
    criteria = read_criteria(nodes, max_age, baseline, ignore)
    fleet = judge(Path(directory), criteria)
    offered = set(fleet.statuses)
    if nodes is not None:
        offered = are_listed(offered, criteria.nodes)
    return _Chooser(fleet, count, required, tp, offered).choose()


class _Chooser:
    def __init__(
        self, fleet: Fleet, count: int, required: Requirement | None, tp: int, offered: set[str]
    ) -> None:
        self._fleet, self._count, self._required, self._tp = fleet, count, required, tp
        self._may_cross = required in (None, Requirement.PAIRED)
        self._offers: dict[object, Choice | None] = {}
        statuses = fleet.statuses
        self._skipped = sorted(host for host in offered if statuses[host] != NodeStatus.HEALTHY)
        sound = offered.difference(self._skipped)
        self._nodes = list({node.host: node for node in fleet.nodes if node.host in sound}.values())
        self._domains = {
            (d.cluster_uuid, d.clique_id): d for d in fleet.report.domains if len(d.hosts) > 1
        }

    def choose(self) -> FleetChoice:
        """It takes one model, and hosts without a warning, if that needs no more blocks."""
        every = self._blocks(self._nodes)
        without_warnings = self._blocks(node for node in self._nodes if not node.findings)
        plans = [self._best_plan(without_warnings), self._best_plan(every)]
        plan = min(filter(None, plans), key=len, default=None) or self._plan(every)
        if not plan:
            raise self._no_fit(every)
        shares = list(self._shares(plan))
        domain = self._domains.get(plan[0].domain) if plan[0].domain and len(plan) == 1 else None
        choices = [self._choice(node, count) for node, count in shares]
        remarks = self._remarks([node for node, _ in shares])
        return FleetChoice(
            hosts=tuple(
                HostChoice(host=node.host, gpus=choice.gpus)
                for (node, _), choice in zip(shares, choices, strict=True)
            ),
            domain=domain,
            reason=" ".join([self._placement(plan, domain, choices[0]), *remarks]),
        )

    def _domain_of(self, node: Node) -> DomainId | None:
        own = set(node.domains)
        return own.pop() if len(own) == 1 and own <= self._domains.keys() else None

    def _blocks(self, nodes: Iterable[Node]) -> list[_Block]:
        groups: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            groups[self._domain_of(node) or node].append(node)
        blocks = (
            _Block(group, self._possible_shares(group), self._domain_of(group[0]))
            for group in groups.values()
        )
        return [block for block in blocks if block.shares]

    def _possible_shares(self, nodes: Sequence[Node]) -> Sequence[int]:
        """Whole tensor-parallel groups, and under `paired` never a GPU alone."""
        too_few = int(self._required == Requirement.PAIRED and self._count > 1)
        total = sum(node.usable_count for node in nodes)
        shares = range(total // self._tp * self._tp, too_few, -self._tp)
        if self._domain_of(nodes[0]) or (self._required is None and self._tp == 1):
            return shares
        possible = [share for share in shares if self._offer(nodes[0], share)]
        return possible if self._count in possible else [s for s in possible if s < self._count]

    def _offer(self, node: Node, count: int) -> Choice | None:
        """What any node like this one would give."""
        key = (id(node.shape), node.findings, node.usable_count, count)
        if key not in self._offers:
            try:
                self._offers[key] = self._choice(node, count)
            except NoFitError:
                self._offers[key] = None
        return self._offers[key]

    def _choice(self, node: Node, count: int) -> Choice:
        machine = as_a_whole_node(load(self._fleet.directory / node.file))
        if self._domain_of(node):  # every GPU there is linked to every other
            return select_gpus(machine, count)
        return select_gpus(machine, count, require=self._required, tp=self._tp)

    def _best_plan(self, blocks: Iterable[_Block]) -> list[_Block]:
        plans = filter(None, map(self._plan, _by_model(blocks)))
        return min(plans, key=lambda plan: (len(plan), self._cost(plan)), default=[])

    def _plan(self, blocks: Sequence[_Block]) -> list[_Block]:
        """As few blocks as will do, and of those the ones that leave the largest free."""
        ranked = sorted(blocks, key=lambda block: (block.size, block.nodes[0].host), reverse=True)
        totals = [0, *accumulate(block.size for block in ranked)]  # of the n largest
        to_take = next((n for n, total in enumerate(totals) if total >= self._count), 0)
        if to_take == 1:
            fitting = (block for block in reversed(ranked) if block.size >= self._count)
            return [min(fitting, key=lambda block: self._cost([block]))]
        plan, needed = [], self._count
        for n, block in enumerate(ranked if self._may_cross else ()):
            # A block stays free if the next smaller ones can do without it.
            smaller = totals[n + 1 + to_take] - totals[n + 1] if n + to_take < len(ranked) else 0
            if to_take and smaller < needed:
                plan.append(block)
                to_take, needed = to_take - 1, needed - block.size
        plan.sort(key=lambda block: (-block.size, block.nodes[0].host))
        return plan if _divide(self._count, plan) else []

    def _cost(self, plan: Sequence[_Block]) -> tuple[bool, int, float]:
        """On one host, GPUs that are well linked come before a snug fit."""
        node = plan[0].nodes[0]
        is_one_host = len(plan) == 1 and not plan[0].domain
        offer = self._offer(node, self._count) if is_one_host else None
        is_poor = offer is not None and offer.pairing not in _ONE_ISLAND
        return is_poor, sum(block.size for block in plan), -offer.score if offer else 0

    def _shares(self, plan: Sequence[_Block]) -> Iterator[tuple[Node, int]]:
        for block, needed in zip(plan, _divide(self._count, plan), strict=True):
            for node in sorted(block.nodes, key=lambda node: (bool(node.findings), node.host)):
                if share := min(needed, node.usable_count):
                    needed -= share
                    yield node, share

    def _placement(self, plan: Sequence[_Block], domain: Domain | None, first: Choice) -> str:
        if domain:
            return f"They are inside one NVLink domain ({domain})."
        if len(plan) == 1:
            return f"They are on one host. {first.reason}"
        kinds = {"NVLink domains" if block.domain else "hosts" for block in plan}
        what = kinds.pop() if len(kinds) == 1 else "domains and hosts"
        return f"The job must cross the network, between {len(plan)} {what}."

    def _remarks(self, nodes: Sequence[Node]) -> Iterator[str]:
        if len(models := {m for node in nodes if node.shape for m in node.shape.models}) > 1:
            yield f"No one model has enough GPUs, so it mixes {listed(sorted(models))}."
        if warned := [node.host for node in nodes if node.findings]:
            yield f"`gputopo fleet` has a warning for {some_hosts(warned)}."
        if samples := [node.host for node in nodes if node.is_sample]:
            yield f"Built-in samples, not real machines: {some_hosts(samples)}."
        for each in self._fleet.report.undecided if nodes else ():
            if not each.hosts:
                yield each.reason
        yield from self._fleet.caveats
        if self._skipped:
            yield f"Skipped as failed, outlying or unknown: {some_hosts(self._skipped)}."

    def _no_fit(self, blocks: Sequence[_Block]) -> NoFitError:
        asked = f"set of {counted(self._count, 'GPU')}"
        asked += f" that meets the requirement `{self._required}`" if self._required else ""
        asked += f", in linked groups of {self._tp}" if self._tp > 1 else ""
        total, largest = sum(b.size for b in blocks), max((b.size for b in blocks), default=0)
        cause = f"The sound hosts can give {counted(total, 'GPU')}"
        cause += " in that way" if self._tp > 1 or self._required == Requirement.PAIRED else ""
        if not self._may_cross:
            cause += f", and at most {largest} in one domain or host"
        elif total >= self._count:
            cause += f", but not exactly {self._count}"
        message = " ".join([f"Found no {asked}.\n{cause}.", *self._remarks(())])
        is_blind = all(self._fleet.statuses[host] in _UNSEEN for host in self._skipped)
        kind = FitUnknownError if self._skipped and is_blind and not self._nodes else NoFitError
        return kind(message, asked)


def _divide(count: int, plan: Sequence[_Block]) -> list[int]:
    """Each block's share of `count`, the first ones as full as may be. Empty if none add up."""
    spare = sum(block.size for block in plan) - count
    # For each number of GPUs that the last blocks can leave out, the shares that they then give.
    ways: dict[int, list[int]] = {0: []}
    for position in reversed(range(len(plan))):
        if spare in ways:
            return [block.size for block in plan[: position + 1]] + ways[spare]
        block = plan[position]
        ways = {
            left_out + block.size - share: [share, *shares]
            for share in reversed(block.shares)
            for left_out, shares in ways.items()
            if left_out + block.size - share <= spare
        }
    return ways.get(spare, [])


def _by_model(blocks: Iterable[_Block]) -> Iterable[list[_Block]]:
    alike = defaultdict(list)
    for block in blocks:
        shape = block.nodes[0].shape
        alike[shape and shape.models].append(block)
    return alike.values()
