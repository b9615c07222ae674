"""What one machine gives a job: the best layout that fits, its speed and its cost."""

from collections.abc import Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from gputopo.hardware.cards import card_of
from gputopo.interconnect import Interconnect
from gputopo.interconnect.expected import expectation
from gputopo.reading.base import Record
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Test
from gputopo.workload import serving
from gputopo.workload.communication import CommunicationTime, Exchange, Ranks, Span
from gputopo.workload.question import Question
from gputopo.workload.serving import Constants, Decode, Layout, Room
from gputopo.workload.training import STATE_BYTES, Training, training
from gputopo.workload.transformer import Transformer

PROMPT_TOKENS = 2048
_MOST_SPILLED_BYTES = 480e9  # for each GPU, as a GH200's CPU has
_BUCKET_BYTES = 25 * 2**20  # in which PyTorch sends gradients


class Candidate(NamedTuple):
    name: str
    machine: Interconnect
    gpus: tuple[Gpu, ...]
    named: str | None = None  # as the user wrote them, where they are not the whole allocation
    hosts: int = 1  # that are alike
    price: float | None = None  # of an hour on all of them

    @property
    def memory_bytes(self) -> int:
        """Of its smallest GPU; 0 if that is unknown."""
        return min(gpu.memory_bytes or 0 for gpu in self.gpus)

    def ranks(self, tp: int) -> Ranks:
        return Ranks(self.machine, self.gpus, tp, len(self.gpus) // tp, self.hosts)


class LlmJob(Record, frozen=True, kw_only=True, omit_defaults=False):
    """A language model on one machine. A figure is None where it is unknown, or cannot be had.

    Attributes:
        tp: The tensor-parallel size.
        pp: The number of pipeline stages.
        dp: The number of replicas, each of which serves the batch.
        fits: Whether the weights, the engine and the cache fit.
        is_tight: Whether that takes more memory than an engine uses by default.
        weight_bytes: The size of the weights.
        weights_fit: Whether the weights and the engine fit, without any cache.
        spare_bytes: What they leave for the cache, on the GPUs of one replica.
        cache_tokens: How many tokens the cache of one replica can hold.
        decode: The time of a step, if the job fits.
        tokens_per_second: Of all the replicas together.
        cost_per_million_tokens: At the machine's price. `cost_low` and `cost_high` are its range.
        spilled_bytes: If the job does not fit, the weights that must stay in the CPU's memory.
        spilled_decode: The time of a step with those there.
        token: The time that one token spends in collectives.
        prompt: The same for a prompt of 2,048 tokens.
        training_step: The same for a training step over as many, if the optimizer's state fits.
        is_training_sharded: Whether it fits only if the GPUs share it out, as FSDP does.
    """

    tp: int
    pp: int
    dp: int
    fits: bool | None
    is_tight: bool
    weight_bytes: int | None
    weights_fit: bool | None
    spare_bytes: int | None
    cache_tokens: int | None
    decode: Decode | None
    tokens_per_second: float | None
    cost_per_million_tokens: float | None
    cost_low: float | None
    cost_high: float | None
    spilled_bytes: int | None
    spilled_decode: Decode | None
    token: CommunicationTime | None
    prompt: CommunicationTime | None
    training_step: CommunicationTime | None
    is_training_sharded: bool


class Server:
    """A model on a machine, in any layout."""

    def __init__(self, candidate: Candidate, model: Transformer, question: Question) -> None:
        self._candidate, self._model, self._question = candidate, model, question
        self._ranks = cache(candidate.ranks)

    def job(self, trainer: "Trainer | None") -> LlmJob | None:
        """None if the machine has fewer GPUs than the stated `tp`."""
        c, model, load = self._candidate, self._model, self._question.load
        every = serving.layouts(model, len(c.gpus), c.hosts, self._question.tp)
        if (layout := max(every, key=self._merit, default=None)) is None:
            return None
        room, ranks = self._room(layout), self._ranks(layout.tp)
        step = self._decode(layout) if room and room.fits else None
        tokens, gpus = layout.dp * load.batch, layout.tp * layout.pp
        costs: list[float | None] = [None] * 3
        if step and c.price:
            costs = [c.price / 3600 * 1e6 / tokens * s for s in (step.seconds, step.low, step.high)]
        spilled, spilled_step = self._spilled(layout, room) if room else (None, None)
        return LlmJob(
            **layout._asdict(),
            fits=room and room.fits,
            is_tight=bool(room and room.fits and not room.is_roomy),
            weight_bytes=model.weight_bytes,
            weights_fit=room and room.spare_bytes > 0,
            spare_bytes=room and round(gpus * room.spare_bytes),
            cache_tokens=room and room.tokens(load),
            decode=step,
            tokens_per_second=tokens / step.seconds if step else None,
            cost_per_million_tokens=costs[0],
            cost_low=costs[1],
            cost_high=costs[2],
            spilled_bytes=spilled,
            spilled_decode=spilled_step,
            token=ranks.time(ranks.activations(model, 1)),
            prompt=ranks.time(ranks.activations(model, PROMPT_TOKENS)),
            training_step=trainer and trainer.ranks.time(trainer.exchanges),
            is_training_sharded=bool(trainer and trainer.is_sharded),
        )

    def _merit(self, layout: Layout) -> tuple[bool, bool, float, int, int]:
        """The most tokens a second if it fits, and otherwise the most room."""
        if (room := self._room(layout)) is None:
            return False, False, 0, layout.tp, -layout.pp
        if not room.fits:
            return False, False, room.spare_bytes - room.needed_bytes, layout.tp, -layout.pp
        step = self._decode(layout)
        return True, room.is_roomy, layout.dp / (step.seconds if step else 1), layout.tp, -layout.pp

    def _room(self, layout: Layout) -> Room | None:
        model, memory = self._model, self._candidate.memory_bytes
        if model.sizes is None or not memory:
            return None
        return serving.room(model, model.sizes, memory, layout, self._question.load)

    def _decode(self, layout: Layout) -> Decode | None:
        times = self.times(layout, Constants())
        return times and serving.decode(*times)

    def times(self, layout: Layout, constants: Constants) -> tuple[float, Span] | None:
        """On the GPUs, and on the links. The stages of a pipeline each work on a part of the batch.

        What they pass on is too small to count.
        """
        model, ranks, load = self._model, self._ranks(layout.tp), self._question.load
        load = load._replace(batch=ceil(load.batch / layout.pp))
        found = {card_of(gpu.name, gpu.memory_bytes) for gpu in self._candidate.gpus}
        cards = [card for card in found if card and card.gb_per_s]
        on_links = ranks.span(ranks.activations(model, load.batch))
        if model.sizes is None or on_links is None or len(cards) < len(found):
            return None
        return serving.gpu_seconds(model, model.sizes, cards, layout.tp, load, constants), on_links

    def _spilled(self, layout: Layout, room: Room) -> tuple[int | None, Decode | None]:
        """Each step fetches the weights that it needs of those which the GPUs cannot hold."""
        c, sizes, gpus = self._candidate, self._model.sizes, layout.tp * layout.pp
        spilled = gpus * (room.needed_bytes - room.usual_spare_bytes)
        if room.fits or sizes is None or c.machine.model(c.gpus[0]).shares_memory:
            return None, None
        if spilled >= min(sum(sizes), gpus * _MOST_SPILLED_BYTES):
            return None, None
        times, link = self.times(layout, Constants()), expectation(c.machine, Test.H2D, c.gpus)
        if times is None or link is None:
            return round(spilled), None
        used = serving.bytes_read(self._model, sizes, self._question.load.batch) / sum(sizes)
        fetching = used * spilled / layout.tp / (link.typical * 1e9)
        on_gpus, on_links = times
        return round(spilled), serving.decode(on_gpus, Span(*(s + fetching for s in on_links)))


class Trainer(NamedTuple):
    ranks: Ranks
    exchanges: Sequence[Exchange]
    gpus: int
    is_sharded: bool

    def speedup(self, step_seconds: float) -> Training | None:
        on_links = self.ranks.span(self.exchanges)
        return on_links and training(self.gpus, step_seconds, on_links, self.is_sharded)


def trainer_of(candidate: Candidate, question: Question) -> Trainer | None:
    """None where it does not fit. Only for a language model is the optimizer counted."""
    model, tp, value_bytes = question.model, question.tp or 1, question.gradient_bytes
    gpus = candidate.hosts * (len(candidate.gpus) // tp) * tp
    if model is None:
        ranks, parameters = candidate.ranks(1), question.parameters or 0
        if 0 < candidate.memory_bytes < parameters * (2 + value_bytes):
            return None
        buckets = ceil(parameters * value_bytes / _BUCKET_BYTES)
        exchanges = ranks.gradients(parameters, buckets, value_bytes)
        return Trainer(ranks, exchanges, candidate.hosts * len(candidate.gpus), False)
    parameters = question.parameters or model.parameters
    state = STATE_BYTES * parameters
    usable = serving.usable_bytes(candidate.memory_bytes, gpus)
    if state > gpus * max(0, usable):
        return None
    ranks, is_sharded = candidate.ranks(tp), state > tp * usable
    exchanges = ranks.activations(model, PROMPT_TOKENS, passes=2)
    exchanges += ranks.gradients(parameters, model.layers, value_bytes, is_sharded)
    return Trainer(ranks, exchanges, gpus, is_sharded)
