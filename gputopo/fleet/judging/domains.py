"""A fleet's multi-node NVLink domains, and the trays that have fallen out of theirs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

from gputopo.checks.baseline import DomainId, nvlink_domain_split
from gputopo.defects import Actor
from gputopo.fleet.judging.nodes import Node
from gputopo.fleet.report import Domain, FleetFinding, UndecidedHosts
from gputopo.hardware.catalogue import MOST_IN_A_RACK
from gputopo.prose import counted

_REMEDY = (
    "Drain it, since its traffic to the rack takes the network. Have it registered with the fabric "
    "again, and compare the ClusterUUID and CliqueId in `nvidia-smi -q` with its neighbours'."
)
_MOST_OUTSIDE = (
    "It reports no NVLink domain, and neither do most similar nodes, but some are in one. If these "
    "hosts are not part of a rack, judge them in a folder of their own."
)


class Domains:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._members: dict[DomainId, Counter[Node]] = defaultdict(Counter)  # with their GPUs there
        for node in nodes:
            for domain in filter(None, node.domains):
                self._members[domain][node] += 1
        self._cliques: dict[str, list[DomainId]] = defaultdict(list)  # the largest first
        for domain in sorted(self._members, key=lambda each: (-self._size(each), each)):
            self._cliques[domain[0]].append(domain)
        self.strays = {d: home for d in self._members if (home := self._rack_of_stray(d))}

    def _size(self, domain: DomainId) -> int:
        return self._members[domain].total()

    def _rack_of_stray(self, domain: DomainId) -> DomainId | None:
        """A rack may be divided on purpose, and racks may share a cluster UUID.

        A stray clique is therefore one tray, or a small part that would fit into a larger clique.
        Beside a rack that is whole, any part that would fit is one.
        """
        size, cliques = self._size(domain), self._cliques[domain[0]]
        larger = [each for each in cliques if self._size(each) > size]
        with_room = [each for each in larger if self._size(each) + size <= MOST_IN_A_RACK]
        if len(self._members[domain]) == 1:
            return next(iter(with_room or larger), None)
        earlier = cliques[: cliques.index(domain)]
        parts = [each for each in earlier if self._size(each) + size <= MOST_IN_A_RACK]
        largest = max(map(self._size, self._members))
        is_split = (each for each in parts if self._size(each) + size <= largest)
        is_small = (each for each in with_room if self._size(each) > 2 * size)
        return next(is_small, None) or next(is_split, None)

    def findings(self) -> Iterator[FleetFinding]:
        for domain, home in self.strays.items():
            trays = counted(len(self._members[home]), "tray")
            message = (
                f"It is in clique {domain[1]}, apart from the {trays} in clique {home[1]} of the "
                f"same cluster ({domain[0]})."
            )
            yield from (_finding(node, domain, message) for node in self._members[domain])
        for node in self._nodes:
            own = set(filter(None, node.domains))
            if len(own) > 1 and own.isdisjoint(self.strays):
                yield _finding(node, None, f"Its GPUs are in {len(own)} NVLink domains.")
        message = "It reports no NVLink domain, while similar nodes are in one."
        for outside, are_most in self._outside():
            yield from (_finding(node, None, message) for node in outside if not are_most)

    def undecided(self) -> Iterator[UndecidedHosts]:
        for outside, are_most in self._outside():
            if are_most and outside:
                yield UndecidedHosts(
                    hosts=tuple(sorted(n.host for n in outside)), reason=_MOST_OUTSIDE
                )

    def _outside(self) -> Iterator[tuple[list[Node], bool]]:
        """For each model that some rack has: its nodes outside any, and whether most are."""
        in_racks = {node for trays in self._members.values() if len(trays) > 1 for node in trays}
        by_model = defaultdict(list)
        for node in self._nodes if in_racks else ():
            if node.shape:
                by_model[node.shape.models].append(node)
        for alike in by_model.values():
            if inside := in_racks.intersection(alike):
                outside = [node for node in alike if None in node.domains and not node.has_error]
                yield outside, 2 * len(inside) < len(alike)

    def notes(self) -> Iterator[str]:
        for cluster, cliques in self._cliques.items():
            parts = [each for each in cliques if each not in self.strays]
            if len(parts) > 1 and sum(map(self._size, parts)) <= MOST_IN_A_RACK:
                yield (
                    f"The cluster {cluster} is divided into {len(parts)} cliques. That is taken to "
                    "be on purpose."
                )

    def listed(self, sound: Set[Node]) -> tuple[Domain, ...]:
        """The largest first."""
        domains = []
        for (cluster, clique), trays in self._members.items():
            good = sum(min(count, n.usable_count) for n, count in trays.items() if n in sound)
            # A GPU that is lost, or has not joined the fabric, belongs where its tray does.
            others = sum(node.gpu_count - sum(map(bool, node.domains)) for node in trays)
            domains.append(
                Domain(
                    cluster_uuid=cluster,
                    clique_id=clique,
                    hosts=tuple(sorted(node.host for node in trays)),
                    sound_gpus=good,
                    unsound_gpus=trays.total() + others - good,
                )
            )
        return tuple(sorted(domains, key=lambda d: (-len(d.hosts), d.cluster_uuid, d.clique_id)))


def _finding(node: Node, domain: DomainId | None, message: str) -> FleetFinding:
    indices = node.shape.indices if node.shape else ()
    gpus = tuple(i for i, own in zip(indices, node.domains, strict=False) if own == domain)
    return FleetFinding(
        code=nvlink_domain_split.kind.code,
        severity=nvlink_domain_split.kind.effect.severity,
        hosts=(node.host,),
        gpus=gpus if len(gpus) < len(indices) else (),
        message=message,
        remedy=_REMEDY,
        actor=Actor.ADMINISTRATOR,
    )
