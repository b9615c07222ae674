"""Checks each node on its own. Like nodes share one check, as most of a large fleet does."""

import dataclasses
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gputopo.checks.baseline import domain_of, nvlink_domain_split
from gputopo.checks.findings import Finding
from gputopo.checks.verdict import check_machine
from gputopo.defects import Actor, Defect, Severity
from gputopo.defects.network import NicDown, NicFailing, NicSlow, NicUnmanaged
from gputopo.defects.transfers import BadTransfer
from gputopo.differences.shape import shape_of
from gputopo.differences.speeds import MeasuredPath, comparable
from gputopo.fleet.criteria import Criteria
from gputopo.fleet.judging.nodes import (
    Figure,
    MeasuredCell,
    MeasuredFault,
    Node,
    credible_date,
    sighting_of,
)
from gputopo.interconnect import Extent, Interconnect, paths
from gputopo.interconnect.expected import doubtful_under, expectation_for
from gputopo.interconnect.gpudirect import FIRST_PCIE_WITH_GPUDIRECT
from gputopo.interconnect.nics import network_of
from gputopo.interconnect.shortfall import NEAR_TYPICAL, standing
from gputopo.placement.selection import usable_among
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import SMALLEST_JUDGED_BYTES, Measurement, Test

Value = TypeVar("Value", bound=Hashable)

_MOST_KINDS_KEPT = 512
_FASTER_THAN_ANY_LINK = 1e6  # GB/s


class _Likeness(NamedTuple):
    """Nodes that differ only in their names and in figures that no check would remark on."""

    node: Node
    positions: Sequence[int]  # of its `figures` among the measurements
    floors: Sequence[float]  # for each measurement, the rate from which it is surely not low


class NodeChecker:
    def __init__(self, criteria: Criteria, has_trials: bool) -> None:
        self._criteria, self._has_trials = criteria, has_trials
        self._shared: dict[Any, Any] = {}
        self._kinds: dict[bytes, _Likeness] = {}

    def node(self, host: str, file: str, reading: Reading, why_unmeasured: str | None) -> Node:
        key = msgspec.msgpack.encode([_without_identity(reading), why_unmeasured])
        rates = [m.gb_per_s or 0 for m in reading.measurements]
        kind = self._kinds.get(key)
        if not (kind and _reach(rates, kind.floors)):
            kind = self._check(reading, why_unmeasured, kind)
            if _reach(rates, kind.floors) and not self._is_any_figure_compared(reading):
                if len(self._kinds) == _MOST_KINDS_KEPT:
                    del self._kinds[next(iter(self._kinds))]
                self._kinds[key] = kind
        return dataclasses.replace(
            kind.node,
            host=host,
            file=file,
            rates=array("d", [rates[n] for n in kind.positions]),
            taken_at=credible_date(reading),
            sighting=sighting_of(reading, kind.node.sign_of_partial_view is not None),
        )

    def _is_any_figure_compared(self, reading: Reading) -> bool:
        """With more than its `low`: with a baseline's figure, or with the others of a log."""
        baseline = self._criteria.baseline
        has_baseline = bool(baseline and baseline.reading.measurements and reading.measurements)
        return has_baseline or any(m.is_logged for m in reading.measurements)

    def _check(
        self, reading: Reading, why_unmeasured: str | None, like: _Likeness | None
    ) -> _Likeness:
        criteria, machine = self._criteria, as_a_whole_node(reading)
        report = check_machine(
            machine,
            count=criteria.gpu_count,
            ignore=[*criteria.ignore, nvlink_domain_split.kind.code],  # the fleet shows who strays
            baseline=criteria.baseline,
            order=criteria.order and replace(criteria.order, hosts=1),
            why_unmeasured=why_unmeasured,
        )
        shape, view = self._share(shape_of(reading)), machine.view
        compared = comparable(reading, shape)
        codes = {each.code for each in report.findings if each.severity == Severity.ERROR}
        defects = [each for each in machine.defects if each.kind.code in codes]
        figures = tuple(
            _figure(machine, path, reading.measurements[n], defects) for path, n in compared.items()
        )
        nic_faults = (d for d in defects if isinstance(d, NicDown | NicSlow | NicFailing))
        node = Node(
            host="",
            file="",
            findings=tuple(filter(is_about_the_node, report.findings)),
            undecided=report.undecided,
            not_tested=self._share(report.not_tested),
            shape=shape if shape.gpus else None,
            gpu_count=len(reading.gpus) + len(reading.lost),
            usable_count=len(usable_among(machine, machine.gpus, {})[0]),
            figures=self._share(figures),
            domains=self._share(tuple(domain_of(reading.gpus_by_index[i]) for i in shape.indices)),
            driver_version=reading.driver_version,
            is_virtual=bool(reading.virtualized),
            is_sample=reading.sample_name is not None,
            # A fleet's snapshots are meant to be of whole nodes, so it takes proof of the opposite.
            sign_of_partial_view=view.sign if view.extent == Extent.PARTIAL else None,
            path=self._share(self._path(machine, reading)) if self._has_trials else None,
            measured=self._share(_cells(reading, _finished(reading))),
            bad_nics=tuple(dict.fromkeys(str(each.nic) for each in nic_faults if each.nic)),
            lacks_subnet_manager=any(isinstance(each, NicUnmanaged) for each in defects),
            measured_faults=_measured_faults(machine, report.findings),
        )
        return _Likeness(node, list(compared.values()), like.floors if like else _floors(machine))

    def _path(self, machine: Interconnect, reading: Reading) -> paths.CollectivePath | None:
        """The survey's all-reduce ran on the GPUs that its probe was allocated."""
        network = self._criteria.network or network_of(reading)
        gpus = reading.allocated
        path = paths.path_of(machine, Test.ALLREDUCE, gpus, 2, network, fills_racks=False)
        if path is None or path.between is None:
            return path
        # A log may be of any host with such cards. These hosts are meant to fill their NICs.
        is_recent = all((machine.model(g).pcie or 5) >= FIRST_PCIE_WITH_GPUDIRECT for g in gpus)
        return path._replace(between=path.between._replace(has_gpudirect=is_recent))

    def _share(self, value: Value) -> Value:
        """Like nodes then hold one copy between them."""
        shared: Value = self._shared.setdefault(value, value)
        return shared


def _figure(
    machine: Interconnect, path: MeasuredPath, m: Measurement, defects: Sequence[Defect]
) -> Figure:
    """Against the links that the node should have, and not those that are left."""
    if (expected := expectation_for(machine, m)) is None:
        return Figure(path, None, None)
    typical = standing(machine, m, defects).typical or expected.typical
    return Figure(
        path, typical, expected.low if typical == expected.typical else NEAR_TYPICAL * typical
    )


def _measured_faults(
    machine: Interconnect, findings: Sequence[Finding]
) -> tuple[MeasuredFault, ...]:
    reading = machine.reading
    errors = [each for each in findings if each.severity == Severity.ERROR]
    if not (errors and reading.measurements):
        return ()
    passive = Interconnect(replace(reading, measurements=()))
    evident = {each.kind.code for each in passive.assess().defects}
    failed = defaultdict(list)
    for defect in machine.defects:
        if isinstance(defect, BadTransfer):
            failed[defect.kind.code].append(defect.measurement)
        elif defect.kind.code not in evident:  # such as a link that stays slow under load
            loads = (m for m in _finished(reading) if m.is_standard_test)
            failed[defect.kind.code] += (m for m in loads if {*m.gpus} >= {*defect.gpus})
    return tuple(
        MeasuredFault(finding, _cells(reading, tried))
        for finding in errors
        if (tried := failed[finding.code])
    )


def _finished(reading: Reading) -> Iterator[Measurement]:
    return (m for m in reading.measurements if not m.is_missing)


def _cells(reading: Reading, measurements: Iterable[Measurement]) -> frozenset[MeasuredCell]:
    """A large transfer also answers for a small one."""
    positions = {gpu.index: n for n, gpu in enumerate(reading.gpus)}
    return frozenset(
        MeasuredCell(m.test, frozenset(positions[index] for index in m.gpus), is_large)
        for m in measurements
        for is_large in {False, (m.size_bytes or SMALLEST_JUDGED_BYTES) >= SMALLEST_JUDGED_BYTES}
    )


def _reach(rates: Sequence[float], floors: Sequence[float]) -> bool:
    return all(rate >= floor for rate, floor in zip(rates, floors, strict=True))


def _floors(machine: Interconnect) -> list[float]:
    """`low` is at its highest once a fast host copy has ruled out an older host."""
    measurements = machine.reading.measurements
    fast = tuple(replace(m, gb_per_s=_FASTER_THAN_ANY_LINK) for m in measurements)
    strictest = Interconnect(replace(machine.reading, measurements=fast))

    def floor(m: Measurement) -> float:
        expected = None if m.gb_per_s is None else expectation_for(strictest, m)
        return max(expected.low, doubtful_under(strictest, m)) if expected else 0

    return list(map(floor, measurements))


def _without_identity(reading: Reading) -> Reading:
    measurements = [
        replace(
            m,
            gb_per_s=m.gb_per_s and 1.0,
            seconds=None,
            samples=(),
            spread=None,
            algbw_gb_per_s=None,
            estimated_peak_gb_per_s=None,
            intervals=m.intervals if m.intervals and m.intervals.low_count else None,
        )
        for m in reading.measurements
    ]
    gpus = tuple(map(_anonymous, reading.gpus))
    nics = tuple(
        replace(nic, errors=None) if nic.errors and not nic.errors.growth else nic
        for nic in reading.nics
    )
    return replace(
        reading, host=None, taken_at=None, gpus=gpus, nics=nics, measurements=tuple(measurements)
    )


def _anonymous(gpu: Gpu) -> Gpu:
    partitions = tuple(replace(each, uuid=None) for each in gpu.partitions)
    return replace(
        gpu,
        uuid=None,
        partitions=partitions,
        free_memory_bytes=None,
        used_memory_bytes=None,
        own_memory_bytes=None,
        utilization_percent=int(gpu.is_busy),
    )


def as_a_whole_node(reading: Reading) -> Interconnect:
    """What the probing process was allocated says nothing about the node's health."""
    whole = replace(
        reading,
        allocation=tuple(gpu.index for gpu in reading.gpus),
        lost=tuple(replace(gpu, allocated=True) for gpu in reading.lost),
        visible_devices=None,
        visible_devices_fault=None,
    )
    return Interconnect(whole)


def is_about_the_node(finding: Finding) -> bool:
    """A warning that a job can put right, such as its CPU binding, is about that job."""
    is_warning = finding.severity == Severity.WARNING
    return finding.severity == Severity.ERROR or (is_warning and finding.actor != Actor.JOB)
