"""What is kept of each node's snapshot, which is only what comparing the nodes needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from gputopo.checks.baseline import DomainId
from gputopo.checks.findings import Finding
from gputopo.defects import Severity
from gputopo.differences import speeds
from gputopo.differences.shape import Shape
from gputopo.fleet.criteria import is_in_the_future
from gputopo.interconnect import paths
from gputopo.reading import Reading, moment_of


class Sighting(NamedTuple):
    """When a snapshot was taken, and of which GPUs."""

    moment: datetime
    gpus: tuple[int, ...]  # hashes of UUIDs, which take less room in a large fleet
    is_partial: bool
    is_stale: bool = False  # by --max-age

    def has_the_gpus_of(self, other: Sighting) -> bool:
        shared = set(self.gpus) & set(other.gpus)
        # A node that has lost a GPU is the same node, but a container speaks only for its own.
        return bool(shared) and (shared == set(other.gpus) or not self.is_partial)


class MeasuredCell(NamedTuple):
    """A transfer that was measured."""

    test: str
    positions: frozenset[int]  # of its GPUs, among those of the snapshot
    is_large: bool  # enough for its speed to be judged


class MeasuredFault(NamedTuple):
    """An error that only a measurement shows, and so only a measurement can clear."""

    finding: Finding
    cells: frozenset[MeasuredCell]


class Figure(NamedTuple):
    """What a measured rate is of, and what a healthy machine gives there."""

    path: speeds.MeasuredPath
    typical: float | None
    low: float | None


class Slowest(NamedTuple):
    """A node's worst figure of one kind of transfer."""

    gb_per_s: float
    share: float | None  # of the typical rate
    is_low: bool


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    host: str
    file: str
    findings: tuple[Finding, ...] = ()
    undecided: tuple[str, ...] = ()
    not_tested: tuple[str, ...] = ()
    shape: Shape | None = None  # None if no GPU is known
    gpu_count: int = 0  # lost ones included
    usable_count: int = 0  # those that a job can be given
    figures: tuple[Figure, ...] = ()
    rates: Sequence[float] = ()  # in GB/s, for each of `figures`
    domains: tuple[DomainId | None, ...] = ()  # for each GPU
    driver_version: str | None = None
    is_virtual: bool = False
    is_sample: bool = False
    sign_of_partial_view: str | None = None
    path: paths.CollectivePath | None = None  # of an all-reduce with one like host, over the NICs
    taken_at: datetime | None = None
    sighting: Sighting | None = None  # None without UUIDs and a credible date
    measured: frozenset[MeasuredCell] = frozenset()
    measured_faults: tuple[MeasuredFault, ...] = ()
    bad_nics: tuple[str, ...] = ()
    lacks_subnet_manager: bool = False

    @property
    def has_error(self) -> bool:
        return any(finding.severity == Severity.ERROR for finding in self.findings)

    def slowest(self) -> dict[str, Slowest]:
        """By test. Peer copies that have no link of their own come under `p2p-pcie`."""
        by_kind = defaultdict(list)
        for (path, typical, low), rate in zip(self.figures, self.rates, strict=True):
            is_unlinked = self.shape and speeds.kind_of(path, self.shape)[1] is False
            figure = Slowest(rate, rate / typical if typical else None, rate < (low or 0))
            by_kind[f"{path.test}{'-pcie' if is_unlinked else ''}"].append(figure)
        return {
            kind: min(figures, key=lambda f: (not f.is_low, f.share or math.inf, f.gb_per_s))
            for kind, figures in by_kind.items()
        }


def credible_date(reading: Reading) -> datetime | None:
    moment = moment_of(reading.taken_at)
    return None if moment is None or is_in_the_future(moment) else moment


def sighting_of(reading: Reading, is_partial: bool) -> Sighting | None:
    moment = credible_date(reading)
    gpus = tuple(hash(gpu.uuid) for gpu in reading.gpus if gpu.uuid)
    if moment is None or (reading.gpus and not gpus):
        return None
    return Sighting(moment, gpus, is_partial)
