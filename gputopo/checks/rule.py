"""A rule on the caller's request or job: what it is given, and what it may answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from gputopo.defects import Defect, Fault, Kind, Scene, Undecided
from gputopo.hardware.descriptions import Description
from gputopo.interconnect import Interconnect
from gputopo.interconnect.assessment import Assessment
from gputopo.interconnect.islands import Pairing, Requirement
from gputopo.prose import Vocabulary
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Measurement

D = TypeVar("D", bound=Defect)

COLLECT = "gputopo collect | sh"
MEASURE = "gputopo check --measure"
RUN_WITH_DEBUG_LOG = "NCCL_DEBUG=INFO all_reduce_perf -b 8 -e 1G -f 2"


@dataclass(frozen=True, eq=False)
class CheckRequest:
    machine: Interconnect
    gpus: tuple[Gpu, ...]
    lost: frozenset[int]  # the lost GPUs that belong to the set
    gpus_were_named: bool
    require: Requirement | None
    count: int | None
    baseline: Interconnect | None
    order: Description | None
    why_unmeasured: str | None  # set when a measurement was asked for and could not be made

    @classmethod
    def for_all_of(cls, machine: Interconnect) -> "CheckRequest":
        gpus = machine.reading.allocated
        return cls(machine, gpus, frozenset(), False, None, None, None, None, None)

    @property
    def reading(self) -> Reading:
        return self.machine.reading

    @property
    def words(self) -> Vocabulary:
        return self.machine.words

    @property
    def is_set_known(self) -> bool:
        return self.gpus_were_named or self.reading.allocation is not None

    @property
    def is_of_a_failed_job(self) -> bool:
        return self.machine.job is not None and self.machine.job.failure is not None

    @cached_property
    def indices(self) -> frozenset[int]:
        return frozenset(gpu.index for gpu in self.gpus)

    @property
    def shown_gpus(self) -> tuple[Gpu, ...]:
        """The set; or, of a text that shows only some of the machine, the GPUs that it shows."""
        return self.gpus if self.is_set_known or self.reading.is_probed else self.reading.gpus

    def holds(self, index: int) -> bool:
        return index in self.lost or any(gpu.index == index for gpu in self.shown_gpus)

    @cached_property
    def pairing(self) -> Pairing:
        return self.machine.pairing(self.gpus)

    @cached_property
    def islands(self) -> tuple[tuple[Gpu, ...], ...]:
        return self.machine.islands(self.gpus)

    @cached_property
    def measurements(self) -> tuple[Measurement, ...]:
        return tuple(m for m in self.reading.measurements if self.indices.issuperset(m.gpus))

    @cached_property
    def assessment(self) -> Assessment:
        return self.machine.assess(self.indices | self.lost if self.gpus_were_named else None)

    @property
    def scene(self) -> Scene:
        return Scene(self.reading, self.gpus, self.words)

    def defects(self, of_class: type[D]) -> list[D]:
        return [each for each in self.assessment.defects if isinstance(each, of_class)]


class Note(NamedTuple):
    """Something that the input shows, and that is no fault."""

    text: str


class NotTested(NamedTuple):
    """The rule lacks an input. It does not stand in the way of a pass."""

    subject: str
    because: str | None = None  # subjects that have one cause are listed together


RuleOutcome = Fault | Undecided | NotTested | Note
Outcomes = Iterator[RuleOutcome]


def with_headline(outcome: RuleOutcome, headline: str) -> RuleOutcome:
    """For the open questions of a rule that have no headline of their own."""
    if isinstance(outcome, Undecided) and not outcome.headline:
        return outcome._replace(headline=headline)
    return outcome


Judge = Callable[[CheckRequest], Outcomes]


class Rule(NamedTuple):
    kind: Kind
    judge: Judge


def rule(kind: Kind) -> Callable[[Judge], Rule]:
    """The function's docstring is its entry in the manual."""
    return lambda judge: Rule(kind, judge)
