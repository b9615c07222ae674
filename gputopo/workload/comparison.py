"""The figures by which machines are put side by side."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from gputopo.checks.findings import Verdict
from gputopo.checks.verdict import check_machine
from gputopo.errors import UsageError
from gputopo.interconnect import Interconnect
from gputopo.interconnect.expected import Expectation, expectation
from gputopo.interconnect.islands import Pairing
from gputopo.interconnect.nics import network_of
from gputopo.prose import counted, listed, short_name
from gputopo.reading import Source
from gputopo.reading.base import Record
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Test
from gputopo.workload.job import Candidate, LlmJob, Server, trainer_of
from gputopo.workload.question import Question
from gputopo.workload.training import Training

SMALL_BYTES, LARGE_BYTES = 64 * 2**10, 2**30


class Measured(Record, frozen=True, kw_only=True, omit_defaults=False):
    """GB/s: the slowest large copy of each kind, and the all-reduce at its largest size."""

    host_copy: float | None
    peer_copy: float | None
    allreduce: float | None
    allreduce_size_bytes: int | None


class Figures(Record, frozen=True, kw_only=True, omit_defaults=False):
    name: str
    is_real: bool  # False for a sample or a build
    gpus: tuple[int, ...]  # on each host
    hosts: int
    model: str | None
    is_mixed: bool  # of GPUs of several models
    links: str
    memory_bytes: int | None  # of all its GPUs
    host_copy: Expectation | None
    peer_copy: Expectation | None  # between the slowest pair
    fastest_peer_copy: Expectation | None
    small_allreduce: Expectation | None
    large_allreduce: Expectation | None
    measured: Measured
    verdict: Verdict | None  # of `check`, on a real machine
    summary: str | None
    llm: LlmJob | None  # None also where the machine has fewer GPUs than `tp`
    training: Training | None
    price: float | None


def figures_of(candidates: Sequence[Candidate], question: Question) -> list[Figures]:
    if (tp := question.tp) and tp > max(len(each.gpus) for each in candidates):
        raise UsageError(f"No machine has the {tp} GPUs that --tp needs. Give a smaller size.")
    return [_figures(candidate, question) for candidate in candidates]


def _figures(candidate: Candidate, question: Question) -> Figures:
    name, machine, gpus, named, hosts, price = candidate
    step = question.step_seconds
    trainer = trainer_of(candidate, question) if step or question.model else None
    network = network_of(machine.reading)
    is_real = machine.reading.source != Source.SAMPLE
    report = check_machine(machine, named) if is_real else None
    names = dict.fromkeys(short_name(gpu.name) for gpu in gpus if gpu.name)
    pairs = (expectation(machine, Test.P2P, pair) for pair in combinations(gpus, 2))
    memory = [gpu.memory_bytes or 0 for gpu in gpus]
    return Figures(
        name=name,
        is_real=is_real,
        gpus=tuple(gpu.index for gpu in gpus),
        hosts=hosts,
        model=listed(names) or None,
        is_mixed=len(names) > 1,
        links=_links(machine, gpus),
        memory_bytes=hosts * sum(memory) if all(memory) else None,
        host_copy=expectation(machine, Test.H2D, gpus),
        peer_copy=expectation(machine, Test.P2P, gpus),
        fastest_peer_copy=max(filter(None, pairs), key=lambda e: e.typical, default=None),
        small_allreduce=expectation(
            machine, Test.ALLREDUCE, gpus, SMALL_BYTES, None, hosts, network
        ),
        large_allreduce=expectation(
            machine, Test.ALLREDUCE, gpus, LARGE_BYTES, None, hosts, network
        ),
        measured=_measured(machine, gpus),
        verdict=None if report is None else report.verdict,
        summary=None if report is None else report.summary,
        llm=question.model and Server(candidate, question.model, question).job(trainer),
        training=trainer.speedup(step) if trainer and step else None,
        price=price,
    )


def _links(machine: Interconnect, gpus: Sequence[Gpu]) -> str:
    routes, link = machine.routes_among(gpus), machine.words.link
    states = Counter(route.link.linked for route in routes)
    if not routes or None in states:
        return "unknown" if routes else "-"
    if not states[True]:
        return "PCIe"
    if machine.pairing(gpus) in (Pairing.ISLANDS, Pairing.PARTIAL):
        return f"{link}, {counted(len(machine.islands(gpus)), 'group')}"
    if all(route.link.switched for route in routes):
        return f"{link} switch"
    return f"{link} bridge" if machine.model(gpus[0]).takes_bridge else f"{link} mesh"


def _measured(machine: Interconnect, gpus: Sequence[Gpu]) -> Measured:
    indices = {gpu.index for gpu in gpus}
    large = [m for m in machine.reading.measurements if m.is_judged and indices >= set(m.gpus)]

    def slowest(test: Test) -> float | None:
        return min((m.gb_per_s or 0 for m in large if m.test == test), default=None)

    sums = (m for m in large if m.test == Test.ALLREDUCE and len(m.gpus) == len(gpus))
    largest = max(sums, key=lambda m: m.size_bytes or 0, default=None)
    return Measured(
        host_copy=slowest(Test.H2D),
        peer_copy=slowest(Test.P2P),
        allreduce=None if largest is None else largest.gb_per_s,
        allreduce_size_bytes=None if largest is None else largest.size_bytes,
    )
