"""Puts the defects of a set, and what the rules say of it, into findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputopo.checks.baseline import links_lost_since_baseline
from gputopo.checks.codes import RULES
from gputopo.checks.findings import Finding
from gputopo.checks.islands import with_alternative
from gputopo.checks.order import is_as_ordered
from gputopo.checks.rule import COLLECT, CheckRequest, RuleOutcome
from gputopo.defects import Defect, Effect, Fault, Kind, Undecided, filled
from gputopo.defects.gpus import GpuMissing
from gputopo.defects.pairing import Unpaired
from gputopo.interconnect.measured import without_symptoms
from gputopo.prose import listed

_UNPLACED = Undecided("The input does not show which GPU its fault is on.", COLLECT)


class Said(NamedTuple):
    kind: Kind
    outcome: RuleOutcome


def outcomes(request: CheckRequest) -> Iterator[Said]:
    yield from _of_one_output(request)
    yield from _of_unmatched_outputs(request)


def _of_one_output(request: CheckRequest) -> Iterator[Said]:
    machine, assessment = request.machine, request.assessment
    inside = list(dict.fromkeys([*assessment.defects, *links_lost_since_baseline(request)]))
    seen = {*inside, *assessment.unplaced}
    inside = [defect for defect in inside if not is_as_ordered(request, defect)]
    baseline, order = request.baseline, request.order
    if len(request.gpus) in (request.count, baseline and len(baseline.gpus), order and order.count):
        # The caller says that this is their share.
        inside = [d for d in inside if not (isinstance(d, GpuMissing) and d.effect < Effect.SLOWS)]
    yield from (Said(*each) for each in _worded(request, without_symptoms(machine, inside)))
    for kind, fault in _worded(request, assessment.unplaced):
        yield Said(kind, _maybe_outside(kind, fault))
    outside = (each for each in machine.defects if each.is_told_outside and each not in seen)
    for kind, fault in _worded(request, outside):
        yield Said(kind, _outside(kind, fault))
    yield from (Said(rule.kind, outcome) for rule in RULES for outcome in rule.judge(request))


def _worded(request: CheckRequest, defects: Iterable[Defect]) -> Iterator[tuple[Kind, Fault]]:
    groups = defaultdict(list)
    for defect in defects:
        groups[type(defect), defect.kind, defect.effect, defect.variety].append(defect)
    for alike in groups.values():
        first = alike[0]
        if isinstance(first, Unpaired):
            first = with_alternative(request, first)
        yield first.kind, first.describe(alike, request.scene)._replace(effect=first.effect)


def _effect(kind: Kind, fault: Fault) -> Effect:
    return kind.effect if fault.effect is None else fault.effect


def _maybe_outside(kind: Kind, fault: Fault) -> Fault:
    if _effect(kind, fault) < Effect.UNKNOWN:
        return fault
    return fault._replace(effect=Effect.UNKNOWN, doubt=_UNPLACED)


def _outside(kind: Kind, fault: Fault) -> Fault:
    return fault._replace(
        effect=min(_effect(kind, fault), Effect.MAY_BE_MEANT),
        evidence=f"{fault.evidence} It is outside the set that was checked.",
        headline=f"{fault.headline or kind.headline} It is outside the set.",
        doubt=None,
    )


def _of_unmatched_outputs(request: CheckRequest) -> Iterator[Said]:
    """An output whose GPUs could not be placed is checked alone, so that no fault is lost."""
    for machine in request.machine.unmatched:
        part = machine.reading
        alone = CheckRequest.for_all_of(machine)
        for kind, outcome in _of_one_output(alone):
            if not isinstance(outcome, Fault) or _effect(kind, outcome) == Effect.NONE:
                continue
            gpus = (part.gpus_by_index.get(index) for index in _indices(outcome))
            addresses = listed(gpu.pci for gpu in gpus if gpu and gpu.pci)
            where = f"In {listed(part.inputs)}{addresses and f', at {addresses}'}"
            evidence = outcome.evidence or finding(alone, kind, outcome).headline
            fault = outcome._replace(gpus=(), evidence=f"{where}: {evidence}")
            is_whole = request.assessment.is_whole_machine
            yield Said(kind, fault if is_whole else _maybe_outside(kind, fault))


def _indices(fault: Fault) -> list[int]:
    return sorted({gpu if isinstance(gpu, int) else gpu.index for gpu in fault.gpus})


def finding(request: CheckRequest, kind: Kind, fault: Fault) -> Finding:
    gpus, words, effect = _indices(fault), request.words, _effect(kind, fault)
    headline = filled(fault.headline or kind.headline, gpus, words)
    if ticket := None if fault.is_chosen else fault.ticket or kind.ticket:
        ask, sign = (filled(text, gpus, words, "the GPUs") for text in (ticket.ask, ticket.sign))
        ticket = ticket._replace(ask=ask, sign=sign)
    return Finding(
        code=kind.code,
        severity=effect.severity,
        gpus=tuple(gpus),
        # A cost that is particular to this fault has figures, which the JSON needs too.
        message=" ".join(filter(None, [fault.evidence or headline, fault.cost])),
        remedy=fault.remedy or kind.remedy,
        actor=fault.actor or kind.actor,
        headline=headline,
        cost=fault.cost or kind.cost,
        evidence=fault.evidence,
        effect=effect,
        ticket=ticket,
    )
