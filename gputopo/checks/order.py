"""Holds a machine against the description of what was ordered, one fact at a time."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from msgspec.structs import replace

from gputopo.checks.coverage import speeds_confirm_links
from gputopo.checks.findings import OrderLine
from gputopo.checks.rule import COLLECT, CheckRequest, NotTested, Outcomes, rule
from gputopo.defects import Actor, Defect, Effect, Fault, Kind, Ticket, Undecided
from gputopo.defects.host_links import PcieNarrow, SlowSlot
from gputopo.defects.pairing import LinksAbsent, Unpaired
from gputopo.hardware.cards import Card, cards_of
from gputopo.hardware.catalogue import Wiring, vgpu_profile
from gputopo.hardware.descriptions import Description, parse_description
from gputopo.interconnect.expected import expectation
from gputopo.interconnect.nominal import built
from gputopo.interconnect.order import (
    fewest_links,
    has_links,
    has_memory,
    has_nics,
    has_slot,
    is_model,
    is_whole,
    least_memory_gb,
    ordered_slot,
    required_links,
    usable_ports,
)
from gputopo.interconnect.pcie import slot_of
from gputopo.prose import counted, listed, rate, short_name
from gputopo.reading import Unread
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Test
from gputopo.sources.builds import has_usual_wiring

_NOT_SHOWN = "not shown"
# For each line of the comparison: its fact in a sentence, and its shortfall in a headline.
_SUBJECTS = {
    "GPUs": ("how many GPUs there are", "it has {0.found} of the {0.ordered} GPUs"),
    "Model": ("the model", "its GPUs are {0.found}"),
    "Share": ("whether the GPUs are whole", "it has {0.found} in place of whole GPUs"),
    "Memory": ("the size of the memory", "its GPUs have {0.found} of memory"),
    "Links": ("the links", "its links are {0.found}"),
    "Slot": ("the slots", "its slots are {0.found}"),
    "NICs": ("the NICs with their rates", "its NICs are {0.found}"),
}


def read_order(text: str | None) -> Description | None:
    if text is None:
        return None
    order = parse_description(text)
    if has_usual_wiring(order.name):
        built(order)  # refuses what no machine can be
    return order


@rule(
    Kind(
        "order-unmet",
        Effect.SLOWS,
        "This machine is less than what was ordered.",
        remedy="Ask the provider for the machine that was ordered, or for a lower price. "
        "`gputopo report` with the same --expect writes the ticket.",
        actor=Actor.TENANT,
        ticket=Ticket(
            "Please give us the machine that we ordered.",
            "nvidia-smi -q",
            "it shows the GPUs with their model, memory and slots. `nvidia-smi topo -m` shows the "
            "links, and `ibstat` the NICs",
        ),
    )
)
def order_unmet(request: CheckRequest) -> Outcomes:
    """The machine is less than the description in `--expect`.

    That is another model, less memory, fewer GPUs, a MIG slice or a vGPU, missing links, a narrower
    or older slot, or fewer or slower NICs. No GPU at all, or a driver that hangs, fails too.

    It does not fire on more than was ordered, or on a fact that the description leaves open. Where
    the input does not show a fact that was stated, the verdict is unknown.
    """
    if (order := request.order) is None:
        return
    lines = order_lines(request)
    if unmet := [line for line in lines if line.is_met is False]:
        evidence = " ".join(f"{e.subject}: ordered {e.ordered}, found {e.found}." for e in unmet)
        difference = _SUBJECTS[unmet[0].subject][1].format(unmet[0])
        if not request.shown_gpus:
            is_hung = request.reading.unread == Unread.TIMEOUT
            difference = "its driver does not answer" if is_hung else "it has no usable GPU"
        headline = f"This is not the {order.text} that was ordered: {difference}."
        cost = " ".join(line.cost for line in unmet if line.cost)
        fault = Fault((), evidence, headline=headline.replace("$", "$$"), cost=cost)
        yield _if_self_inflicted(request, fault)
    elif unseen := [line.subject for line in lines if line.is_met is None]:
        yield from _open_questions(request, unseen)
    if order.of_the_host:
        yield NotTested(f"the order's {listed(order.of_the_host)}")


def _if_self_inflicted(request: CheckRequest, fault: Fault) -> Fault:
    """The caller may have left out some of the GPUs of a machine that is as ordered."""
    reading = request.reading
    setting = "--gpus" if request.gpus_were_named else reading.visible_devices
    whole = order_lines(dataclasses.replace(request, gpus=reading.gpus)) if setting else []
    if not whole or any(line.is_met is False for line in whole):
        return fault
    return fault._replace(
        headline=f"The machine has the GPUs that were ordered, and {setting} leaves some out.",
        remedy=f"Leave {setting} out, or describe only these GPUs.",
        actor=Actor.JOB,
        is_chosen=True,
    )


def _open_questions(request: CheckRequest, subjects: list[str]) -> Outcomes:
    headline = "Cannot tell whether this is the machine that was ordered."
    if "Hosts" in subjects:
        subjects.remove("Hosts")
        yield Undecided(
            "The order is for several hosts, and this is one. Describe one host, or give "
            "snapshots of them all to `gputopo fleet --expect`.",
            "gputopo snapshot -o FILE",
            headline,
            names_command=True,
        )
    if subjects:
        source = "driver" if request.reading.is_probed else "input"
        facts = listed(_SUBJECTS[subject][0] for subject in subjects)
        yield Undecided(f"The {source} does not show {facts}.", COLLECT, headline)


def is_as_ordered(request: CheckRequest, defect: Defect) -> bool:
    """Whether the description itself says that the machine is built with this shortcoming."""
    if (order := request.order) is None:
        return False
    if isinstance(defect, Unpaired | LinksAbsent):
        is_said = isinstance(defect, LinksAbsent) and defect.effect == Effect.NONE  # by the table
        return order.wiring == Wiring.PCIE or order.count == 1 or is_said
    if isinstance(defect, SlowSlot) or (isinstance(defect, PcieNarrow) and not defect.is_certain):
        gpu = request.reading.gpus_by_index[defect.gpus[0]]
        slot, stated = slot_of(request.machine, gpu), ordered_slot(order, gpu)
        return slot is not None and slot.gb_per_s >= stated.gb_per_s > 0
    return False


@lru_cache(maxsize=2)  # the rule and the report both ask
def order_lines(request: CheckRequest) -> list[OrderLine]:
    return list(_OrderCheck(request, request.order).lines()) if request.order else []


class _OrderCheck:
    """Each fact leaves the GPUs that may meet it, so that a spare card spoils nothing."""

    def __init__(self, request: CheckRequest, order: Description) -> None:
        self._request, self._machine, self._order = request, request.machine, order
        self._gpus = list(request.shown_gpus)
        self._hosts = request.reading.host_count
        self._wanted = order.count * self._hosts if order.count else max(1, len(self._gpus))

    def lines(self) -> Iterator[OrderLine]:
        order = self._order
        if order.hosts > 1:
            is_met = self._hosts >= order.hosts or None
            yield _line("Hosts", str(order.hosts), str(self._hosts), is_met)
        yield self._count()
        if not self._gpus:
            return
        yield self._model()
        if not vgpu_profile(order.name):
            whole = self._each("Share", "whole GPUs", is_whole, _share)
            if whole.is_met is False:
                yield replace(whole, cost="A job gets only a part of each GPU, and no links.")
        yield from self._memory()
        yield from self._links()
        yield from self._slot()
        yield from self._nics()

    def _count(self) -> OrderLine:
        reading, found, wanted = self._request.reading, len(self._gpus), self._wanted
        is_all = reading.is_probed or (self._request.is_set_known and not reading.is_only_what_ran)
        ordered = str(wanted) if self._order.count else "1 or more"
        if found >= wanted:
            return _line("GPUs", ordered, str(found), True)
        if not is_all or reading.unread == Unread.OWN_FAULT:
            return _line("GPUs", ordered, f"at least {found}" if found else _NOT_SHOWN, None)
        cost = f"That is {found / wanted:.0%} of the GPUs." if found else "No job can run."
        return _line("GPUs", ordered, str(found) if found else "none", False, cost)

    def _each(
        self,
        subject: str,
        ordered: str,
        meets: Callable[[Gpu], bool | None],
        in_words: Callable[[Gpu], str],
    ) -> OrderLine:
        answers = {gpu.index: meets(gpu) for gpu in self._gpus}
        tally, needed = Counter(answers.values()), min(self._wanted, len(answers))
        found = _tallied(map(in_words, self._gpus))
        if tally[True] + tally[None] < needed:
            return _line(subject, ordered, found, False)
        self._gpus = [gpu for gpu in self._gpus if answers[gpu.index] is not False]
        return _line(subject, ordered, found, tally[True] >= needed or None)

    def _model(self) -> OrderLine:
        order, machine = self._order, self._machine

        def in_words(gpu: Gpu) -> str:
            if gpu.name or is_model(machine, gpu, order) is None:
                return short_name(gpu.name or _NOT_SHOWN)
            return "another model, by their links"

        line = self._each(
            "Model", short_name(order.name), lambda gpu: is_model(machine, gpu, order), in_words
        )
        return replace(line, cost=self._cost_of_model()) if line.is_met is False else line

    def _cost_of_model(self) -> str:
        found = min(
            (c for gpu in self._gpus for c in cards_of(gpu.name)[:1]), key=_speed, default=None
        )
        ordered = next(iter(self._order.cards), None)
        if not (found and ordered and found.gb_per_s and ordered.gb_per_s):
            return ""
        return (
            f"By its specifications, the {found.name} has {found.gb} GB of memory at "
            f"{found.gb_per_s:,.0f} GB/s, and the {ordered.name} has {ordered.gb} GB at "
            f"{ordered.gb_per_s:,.0f} GB/s."
        )

    def _memory(self) -> Iterator[OrderLine]:
        order, gb = self._order, least_memory_gb(self._order)
        if gb is None:
            return

        def in_words(gpu: Gpu) -> str:
            is_shown = gpu.memory_bytes and has_memory(gpu, gb) is not None
            size = f"{(gpu.memory_bytes or 0) / 2**30:.0f} GiB"
            return (
                _NOT_SHOWN if not is_shown else f"{size} by name" if gpu.is_memory_nominal else size
            )

        line = self._each("Memory", f"{gb} GB", lambda gpu: has_memory(gpu, gb), in_words)
        if line.is_met is False:
            least = min(filter(None, (gpu.memory_bytes for gpu in self._gpus))) / 2**30
            yield replace(line, cost=f"That is about {least / gb:.0%} of each GPU's memory.")
        elif order.memory_gb:
            yield line

    def _links(self) -> Iterator[OrderLine]:
        order, machine, gpus = self._order, self._machine, self._gpus
        count = min(self._wanted, len(gpus))
        if self._hosts > 1 or count < 2 or not (required := required_links(order, gpus)):
            return
        ordered = f"{machine.words.link} {order.wiring or ''}".rstrip()
        if (fewest := fewest_links(order, count)) > 1:
            ordered += f", NV{fewest}"
        is_met = has_links(
            machine, gpus, count, required, order, speeds_confirm_links(self._request)
        )
        cost = "" if is_met is not False else self._speeds(Test.ALLREDUCE, "An all-reduce runs")
        yield _line("Links", ordered, _links_found(self._request, gpus), is_met, cost)

    def _slot(self) -> Iterator[OrderLine]:
        order, machine = self._order, self._machine
        if not (order.generation or order.width):
            return

        def in_words(gpu: Gpu) -> str:
            slot = slot_of(machine, gpu)
            return _slot_text(slot.generation, slot.width) if slot else _NOT_SHOWN

        ordered = _slot_text(order.generation, order.width)
        line = self._each("Slot", ordered, lambda gpu: has_slot(machine, gpu, order), in_words)
        is_short = line.is_met is False
        yield replace(line, cost=self._speeds(Test.H2D, "Host copies run")) if is_short else line

    def _nics(self) -> Iterator[OrderLine]:
        order, reading = self._order, self._request.reading
        if order.network is None and order.rdma_gbit is None:
            return
        total = order.rdma_gbit or 0
        ordered = f"{total:g} Gbit/s in all" if total else "InfiniBand or RoCE"
        if network := order.network:
            total = network.nics * network.gbit_per_s
            ordered = f"{network.nics} of {network.gbit_per_s:g} Gbit/s"
        is_met, ports = has_nics(reading, order), usable_ports(reading)
        rates = Counter(8 * (port.gb_per_s or 0) for port in ports)
        found = listed(
            f"{count} of {gbit:g} Gbit/s" if gbit else f"{count} of unknown rate"
            for gbit, count in sorted(rates.items(), reverse=True)
        )
        cost = ""
        if is_met is False and total and rates and 0 not in rates:
            share = sum(rates.elements()) / total
            cost = f"Traffic between hosts has {share:.0%} of the rate." if share < 1 else ""
        yield _line(
            "NICs", ordered, found or ("none" if is_met is False else _NOT_SHOWN), is_met, cost
        )

    def _speeds(self, test: Test, opening: str) -> str:
        if not has_usual_wiring(self._order.name):
            return ""
        machine = built(replace(self._order, count=self._order.count or min(len(self._gpus), 2)))
        ordered = expectation(machine, test, machine.gpus)
        found = expectation(self._machine, test, self._gpus)
        if not (ordered and found) or found.typical >= ordered.typical:
            return ""
        return (
            f"{opening} at about {rate(found.typical)} GB/s, against about "
            f"{rate(ordered.typical)} GB/s on what was ordered."
        )


def _line(subject: str, ordered: str, found: str, is_met: bool | None, cost: str = "") -> OrderLine:
    return OrderLine(subject=subject, ordered=ordered, found=found, is_met=is_met, cost=cost)


def _speed(card: Card) -> float:
    return card.gb_per_s or 0


def _tallied(values: Iterable[str]) -> str:
    counts = Counter(values)
    return listed(f"{value} ({n})" if len(counts) > 1 else value for value, n in counts.items())


def _share(gpu: Gpu) -> str:
    return "MIG slices" if gpu.mig else "vGPUs" if vgpu_profile(gpu.name) else "whole GPUs"


def _slot_text(generation: int | None, width: int | None) -> str:
    parts = {"Gen": generation, "x": width}
    return " ".join(f"{unit}{number}" for unit, number in parts.items() if number) or _NOT_SHOWN


def _links_found(request: CheckRequest, gpus: Sequence[Gpu]) -> str:
    machine = request.machine
    if machine.stoppages({gpu.index for gpu in gpus}):
        return "stopped by a fault"
    links = [route.link for route in machine.routes_among(gpus)]
    if any(link.linked is None for link in links):
        return _NOT_SHOWN
    labels = Counter((link.label or "linked") if link.linked else "PCIe" for link in links)
    if len(labels) == 1:
        return "PCIe only" if "PCIe" in labels else next(iter(labels))
    return listed(f"{label} for {counted(pairs, 'pair')}" for label, pairs in labels.most_common())
