"""What a reading means. Checks, placement, comparison, exports and pictures all ask this."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.defects import Defect, Effect, Part
from gputopo.defects.fabric import FabricDegraded, FabricNotReady, TrafficRefused
from gputopo.defects.links import ErrorsRising, LinkFailing, LinksDown, LinksMissing
from gputopo.defects.transfers import BadTransfer, Corrupt, Hang, NvlsBroken
from gputopo.hardware.catalogue import Form
from gputopo.interconnect.assessment import Assessment
from gputopo.interconnect.board import missing_gpus
from gputopo.interconnect.events import event_defects, is_harmless, job_defects, unexplained_events
from gputopo.interconnect.gpudirect import gpudirect_defects
from gputopo.interconnect.health import gpu_defects, reported_link_defects
from gputopo.interconnect.islands import Requirement, satisfies
from gputopo.interconnect.isolation import isolation_defect, may_be_spare
from gputopo.interconnect.measured import contradictions, measured_defects
from gputopo.interconnect.nics import nic_defects
from gputopo.interconnect.nvlink import link_defects
from gputopo.interconnect.pcie import pcie_defects
from gputopo.interconnect.routes import Routes
from gputopo.interconnect.surroundings import surrounding_defects
from gputopo.interconnect.throughput import throughput_defects
from gputopo.interconnect.transports import transport_defects
from gputopo.jobs import Job
from gputopo.reading import Reading, ranges
from gputopo.reading.devices import Gpu
from gputopo.reading.events import Event
from gputopo.reading.measurement import Status

_MISSING_LINKS = (LinksDown.kind, LinksMissing.kind, FabricNotReady.kind)
# The defects of a GPU's links that are reason enough for another.
_CAUSES = {
    FabricDegraded.kind: _MISSING_LINKS,
    LinkFailing.kind: _MISSING_LINKS,
    ErrorsRising.kind: (LinkFailing.kind,),
}
_STOP_TRAFFIC = (FabricNotReady.kind, TrafficRefused.kind, Corrupt.kind, Hang.kind)
_NOT_OF_ONE_GPU = (Part.HOST, Part.NIC, Part.JOB)


class Extent(enum.Enum):
    WHOLE = enum.auto()  # nothing suggests that a GPU was withheld
    PARTIAL = enum.auto()
    UNKNOWN = enum.auto()  # one GPU is out of view: it was withheld, or it has left the bus


class View(NamedTuple):
    extent: Extent
    sign: str | None = None  # why it may not be whole


class Interconnect(Routes):
    """Derived from one Reading. Each answer is worked out on first use, and kept."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._isolation: dict[int, Defect | None] = {}

    @cached_property
    def view(self) -> View:
        """How much of the host the reading shows."""
        reading = self.reading
        if reading.forbidden:
            return View(Extent.PARTIAL, "this process may not use every GPU")
        if reading.lost:
            return View(Extent.WHOLE)  # a lost GPU leaves the same gaps as a withheld one
        minors = {gpu.minor for gpu in self.gpus if gpu.minor is not None}
        if minors and max(minors) >= len(self.gpus):
            sign = f"its device minors are {ranges.compress(minors)}, so some are missing"
            return View(Extent.PARTIAL, sign)
        unseen = {
            address or gpu.index: gpu for gpu in self.gpus for address in self.unseen_partners(gpu)
        }
        if not unseen:
            return View(Extent.WHOLE)
        extent = Extent.UNKNOWN if len(unseen) == 1 < len(self.gpus) else Extent.PARTIAL
        return View(extent, f"{next(iter(unseen.values()))} is linked to a GPU that is not in it")

    @cached_property
    def job(self) -> Job | None:
        """The job that ran on it, if the reading has its log."""
        return Job(self.reading, self.reading.job_log) if self.reading.job_log else None

    @cached_property
    def contradiction(self) -> str | None:
        return next(contradictions(self), None)

    @cached_property
    def defects(self) -> tuple[Defect, ...]:
        """Those of the machine itself, whichever of its GPUs are asked about."""
        links = link_defects(self, is_model_sure=self.contradiction is None)
        found = [*links, *reported_link_defects(self), *measured_defects(self), *pcie_defects(self)]
        logged = list(event_defects(self))
        return (
            *gpu_defects(self),
            *missing_gpus(self),
            *self._without_side_effects(found),
            *nic_defects(self.reading),
            *throughput_defects(self.reading),
            *gpudirect_defects(self),
            *transport_defects(self, self.job),
            *surrounding_defects(self),
            *logged,
            *job_defects(self.job, logged),
        )

    def _without_side_effects(self, defects: Sequence[Defect]) -> Iterator[Defect]:
        """One cause is one defect. A GPU that needs a reset may show anything on its links."""
        stuck = {gpu.index for gpu in self.gpus if gpu.health.needs_reset}
        kinds = defaultdict(set)
        for defect in defects:
            if defect.part == Part.LINKS:
                kinds[defect.gpus[0]].add(defect.kind)
        for defect in defects:
            is_link_state = defect.part in (Part.LINKS, Part.PAIR) and not isinstance(
                defect, BadTransfer
            )
            is_explained = not kinds[defect.gpus[0]].isdisjoint(_CAUSES.get(defect.kind, ()))
            if not is_explained and not (is_link_state and stuck.intersection(defect.gpus)):
                yield defect

    def assess(self, named: Set[int] | None = None) -> Assessment:
        """For the GPUs with these indices, or else for those that the process should have."""
        reading = self.reading
        indices = self._own_indices if named is None else named
        present = self.links.keys() & indices
        is_whole_machine = named is None or len(present) == len(self.gpus)
        defects, unplaced = [], []
        for defect in self.defects:
            if defect.part == Part.EMPTY_SLOT:
                if named is None and reading.visible_devices is None:
                    defects.append(defect)
            elif not (defect.gpus or is_whole_machine or defect.part in _NOT_OF_ONE_GPU):
                unplaced.append(defect)
            elif all(index in indices for index in defect.gpus):
                defects.append(defect)
        is_set_known = named is not None or reading.allocation is not None
        isolated, odd_one = self._isolated(present) if is_set_known else ([], None)
        return Assessment(
            defects=[*defects, *isolated],
            unplaced=unplaced,
            unmatched=self._unmatched_defects,
            errors=[text for gpus, text in self._errors if gpus <= indices],
            is_whole_machine=is_whole_machine,
            are_links_known=self.is_settled(present),
            odd_one=odd_one,
        )

    def assess_for_job(self, indices: Set[int]) -> Assessment:
        return self.assess(indices).for_job(self.job_spans_hosts)

    @cached_property
    def job_spans_hosts(self) -> bool:
        return self.reading.host_facts is not None and self.reading.host_facts.spans_hosts

    @cached_property
    def unexplained(self) -> list[Event]:
        """What the logs report, and no defect accounts for."""
        return unexplained_events(self, self.defects)

    @cached_property
    def _errors(self) -> list[tuple[set[int], str]]:
        """Each with the GPUs that it is about, where those are known."""
        logged = [(set(e.gpus), e.text) for e in self.unexplained if not is_harmless(self, e)]
        logged += ((set(), clue.text) for clue in (self.job.open_errors if self.job else ()))
        explained = [each.measurement for each in self.defects if isinstance(each, NvlsBroken)]
        failed = (m for m in self.reading.measurements if m.is_missing and m not in explained)
        return logged + [(set(m.gpus), m.reason or "") for m in failed if m.status == Status.ERROR]

    @cached_property
    def _own_indices(self) -> set[int]:
        """Of a text that shows only some of a machine, they are the GPUs that it shows."""
        reading = self.reading
        is_cut = reading.allocation is None and not reading.is_probed
        own = reading.gpus if is_cut else reading.allocated
        return {gpu.index for gpu in own} | {gpu.index for gpu in reading.lost if gpu.allocated}

    def _isolated(self, indices: Set[int]) -> tuple[list[Defect], int | None]:
        """The defects of the GPUs that have no link inside a set, and the set's odd one out."""
        indices = indices - self._cut_by_mig(indices)
        without_links = (i for i in indices if self.neighbours[i].isdisjoint(indices))
        alone = sorted(i for i in without_links if len(indices - self.unlinked[i]) == 1)
        if len(indices) < 2 or not alone:
            return [], None
        gpus = self.reading.gpus_by_index
        if self._stuck & indices:  # its partner has lost its links with it
            alone = [i for i in alone if self.has_links(gpus[i])]
        defects = list(filter(None, map(self.defect_when_alone, alone)))
        is_beside_pairs = len(alone) == 1 and indices - self.in_whole_pairs <= {alone[0]}
        if defects and is_beside_pairs and may_be_spare(self, gpus[alone[0]]):
            return [], alone[0]
        return defects, None

    def _cut_by_mig(self, indices: Set[int]) -> set[int]:
        """MIG switches links off at both ends, so each such GPU explains one other without any."""
        if self._divided.isdisjoint(indices):
            return set()
        gpus, explained = self.reading.gpus_by_index, len(self._divided)
        dark = [i for i in sorted(indices - self._divided) if not self.has_links(gpus[i])]
        # One more may be a spare card. Among more than that, nothing shows which were the partners.
        return self._divided.union(dark[:explained] if len(dark) <= explained + 1 else ())

    def defect_when_alone(self, index: int) -> Defect | None:
        """None also where a defect of the machine already says why the GPU has no link."""
        if index not in self._isolation:
            defect = isolation_defect(self, self.reading.gpus_by_index[index])
            self._isolation[index] = None if index in self.cut_off else defect
        return self._isolation[index]

    @cached_property
    def unmatched(self) -> list["Interconnect"]:
        """The outputs whose GPUs could not be matched to these, each as a machine of its own."""
        return [Interconnect(part) for part in self.reading.unmatched]

    @cached_property
    def _unmatched_defects(self) -> list[Defect]:
        return [replace(d, gpus=()) for part in self.unmatched for d in part.assess().defects]

    def stoppages(self, indices: Set[int]) -> list[Defect]:
        """The defects for which links inside the set carry no traffic, or none that is right."""
        if len(indices) < 2 or not (self.defects or self.reading.unmatched):
            return []
        found = self.assess(indices).with_effect(Effect.SLOWS)
        return [d for d in found if d.kind in _STOP_TRAFFIC and d.part != Part.HOST_LINK]

    def meets(self, gpus: Sequence[Gpu], required: Requirement) -> bool | None:
        """Whether the set meets it, over paths that carry traffic. None if that cannot be told."""
        indices = {gpu.index for gpu in gpus}
        if not indices:
            return None
        if self.stoppages(indices):
            return False
        if required == Requirement.P2P:
            return self.has_peer_access(indices)
        if satisfies(indices, self.neighbours, required):
            return True
        at_best = {index: indices - self.unlinked[index] - {index} for index in indices}
        return None if satisfies(indices, at_best, required) else False

    @cached_property
    def cut_off(self) -> set[int]:
        """The GPUs that can use none of the links that they were built with."""
        dark = (each for each in self.defects if isinstance(each, LinksDown | FabricNotReady))
        return self._stuck | {defect.gpus[0] for defect in dark}

    @cached_property
    def in_whole_pairs(self) -> set[int]:
        return {gpu.index for gpu in self.gpus if self.is_whole_pair(gpu)}

    @cached_property
    def _stuck(self) -> set[int]:
        """The GPUs that need a reset, and whose links have all gone down."""
        sick = (g for g in self.gpus if g.health.needs_reset and self.model(g).form != Form.PLAIN)
        return {gpu.index for gpu in sick if gpu.nvlinks and not self.has_links(gpu)}

    @cached_property
    def _divided(self) -> set[int]:
        return {gpu.index for gpu in self.gpus if gpu.mig}
