"""Machines side by side, as rows of text that the table and the page share."""

from collections.abc import Callable, Iterator, Sequence

from gputopo.interconnect.expected import Expectation
from gputopo.prose import byte_size, listed, rate
from gputopo.render.text import paragraph, sections, table
from gputopo.workload.communication import CommunicationTime
from gputopo.workload.comparison import LARGE_BYTES, SMALL_BYTES, Figures
from gputopo.workload.job import LlmJob
from gputopo.workload.question import Question
from gputopo.workload.serving import USUAL_SHARE, Decode
from gputopo.workload.training import Training
from gputopo.workload.transformer import Transformer

Row = list[str]

_ABOUT_EQUAL = 1.03


def comparison_text(summary: str, machines: Sequence[Figures], notes: Sequence[str]) -> str:
    remarks = "\n".join(paragraph(remark, "") for remark in notes)
    return sections([paragraph(summary, ""), table(rows(machines), right_aligned=True), remarks])


def summary_of(machines: Sequence[Figures], question: Question) -> str:
    """One sentence that answers the question."""
    if question.step_seconds:
        return _about_training(machines)
    if question.model:
        return _about_serving(machines, f" with --tp {question.tp}" if question.tp else "")
    sums = [(m.name, m.large_allreduce.typical) for m in machines if m.large_allreduce]
    copies = [(m.name, m.host_copy.typical) for m in machines if m.host_copy]
    for subject, rates in (("A large all-reduce", sums), ("A copy from the host", copies)):
        if len(rates) > 1:
            best, ratio, worst = _best_and_worst(rates)
            return f"{subject} is {ratio} as fast on {best} as on {worst}."
        if rates and len(machines) == 1:
            return f"{subject} should run at {rate(rates[0][1])} GB/s on {rates[0][0]}."
    return "The input does not show enough of the links to compare them."


def _about_training(machines: Sequence[Figures]) -> str:
    known = sorted(((m.training.speedup, m.name) for m in machines if m.training), reverse=True)
    if not known:
        if all(map(_is_known, machines)):
            return f"Training does not fit into the memory of {listed(m.name for m in machines)}."
        return "The input does not show enough to say how fast training is."
    gains = listed(f"{speedup:.2f} times on {name}" for speedup, name in known)
    return f"The speed of training, against one GPU, is about {gains}."


def _is_known(machine: Figures) -> bool:
    is_alone = machine.hosts * len(machine.gpus) == 1
    return bool(machine.memory_bytes and (is_alone or machine.large_allreduce))


def _about_serving(machines: Sequence[Figures], with_tp: str) -> str:
    jobs = [(m.name, m.llm) for m in machines if m.llm]
    fitting = [name for name, job in jobs if job.fits]
    too_small = [m.name for m in machines if m.llm is None or m.llm.fits is False]
    rates = [(name, job.tokens_per_second) for name, job in jobs if job.tokens_per_second]
    spilled = [(name, 1 / job.spilled_decode.seconds) for name, job in jobs if job.spilled_decode]
    costs = [(name, cost) for name, job in jobs if (cost := job.cost_per_million_tokens)]
    if len(rates) > 1:
        best, ratio, worst = _best_and_worst(rates)
        sentence = f"{best} serves {ratio} as many tokens a second as {worst}"
        if costs:
            dearest, ratio, cheapest = _best_and_worst(costs)
            sentence += f", and a token costs {ratio} as much on {dearest} as on {cheapest}"
    elif fitting:
        sentence = f"The model fits on {listed(fitting)}"
        if rates and len(fitting) == 1:
            sentence += f", at about {_count(rates[0][1])} tokens a second"
    elif len(spilled) > 1:
        best, ratio, worst = _best_and_worst(spilled)
        return (
            f"The model does not fit{with_tp}, but if the CPU's memory can hold the rest, it runs "
            f"{ratio} as fast on {best} as on {worst}."
        )
    elif too_small:
        return f"The model does not fit on {listed(too_small)}{with_tp}."
    else:
        return "The input does not show whether the model fits."
    if too_small:
        sentence += f"; it does not fit on {listed(too_small)}{with_tp}"
    return f"{sentence}."


def _best_and_worst(figures: Sequence[tuple[str, float]]) -> tuple[str, str, str]:
    """Two names, and between them the ratio of their figures in words."""
    (best, most), *_, (worst, least) = sorted(figures, key=lambda each: -each[1])
    ratio = most / least
    words = "about" if ratio < _ABOUT_EQUAL else f"{ratio:.{2 if ratio < 2 else 1}f} times"
    return best, words, worst


def rows(machines: Sequence[Figures]) -> list[Row]:
    """The first holds the names. A row that says nothing of any machine is left out."""

    def row(title: str, cell: Callable[[Figures], str]) -> Row:
        return [title, *map(cell, machines)]

    def expected(title: str, pick: Callable[[Figures], Expectation | None]) -> Iterator[Row]:
        yield row(title, lambda m: rate(e.typical) if (e := pick(m)) else _missing(m))
        yield row("  range", lambda m: _range(pick(m)))

    def job(title: str, cell: Callable[[LlmJob], str]) -> Row:
        return row(title, lambda m: cell(m.llm) if m.llm else "-")

    def trained(title: str, cell: Callable[[Training], str]) -> Row:
        return row(title, lambda m: cell(m.training) if m.training else "-")

    def step(title: str, pick: Callable[[LlmJob], Decode | None]) -> Iterator[Row]:
        def part(title: str, cell: Callable[[Decode], str]) -> Row:
            return job(title, lambda j: cell(decode) if (decode := pick(j)) else "-")

        yield part(title, lambda d: _seconds(d.seconds))
        yield part("  range", lambda d: f"{_seconds(d.low)} to {_seconds(d.high)}")
        yield part("  share of the links", lambda d: f"{d.communication_share:.0%}")

    machine = [
        row("Hosts", lambda m: str(m.hosts) if any(each.hosts > 1 for each in machines) else "-"),
        row("GPUs", lambda m: f"{len(m.gpus)} x {m.model or 'unnamed'}"),
        row("Links", lambda m: m.links),
        row("Memory, GiB", lambda m: _gib(m.memory_bytes)),
        row("Check", lambda m: m.verdict.upper() if m.verdict else "-"),
        row("Price of an hour", lambda m: _money(m.price)),
    ]
    links = [
        row("Host copy, GB/s", lambda m: rate(m.host_copy.typical if m.host_copy else None)),
        row("  measured", lambda m: _measured(m.measured.host_copy)),
        *expected("Peer copy, GB/s", lambda m: m.peer_copy),
        row("  fastest pair", _fastest_pair),
        row("  measured", lambda m: _measured(m.measured.peer_copy)),
        row(f"All-reduce of {byte_size(SMALL_BYTES)}", _small_all_reduce),
        row("  range", lambda m: _range_of_times(m.small_allreduce)),
        *expected(f"All-reduce of {byte_size(LARGE_BYTES)}, GB/s", lambda m: m.large_allreduce),
        row("  measured", _measured_all_reduce),
    ]
    work = [
        job("Fits", _fits),
        job("Tensor-parallel size", lambda j: str(j.tp)),
        job("  pipeline stages", lambda j: str(j.pp) if j.pp > 1 else "-"),
        job("  replicas", lambda j: str(j.dp) if j.dp > 1 else "-"),
        job("Cache, tokens", lambda j: f"{j.cache_tokens:,}" if j.cache_tokens else "-"),
        *step("Time of a token", lambda j: j.decode),
        job("Tokens a second", lambda j: _count(j.tokens_per_second)),
        job("Cost of a million tokens", lambda j: _money(j.cost_per_million_tokens)),
        job("  range", _range_of_costs),
        job(
            "In the CPU's memory, GiB", lambda j: _gib(j.spilled_bytes) if j.spilled_bytes else "-"
        ),
        *step("Time of a token then", lambda j: j.spilled_decode),
        job("Links' time for a prompt", lambda j: _duration(j.prompt) if j.fits else "-"),
        job("Links' time for training", _training_step),
        trained(
            "Training speed-up", lambda t: f"{t.speedup:.2f}{' (FSDP)' if t.is_sharded else ''}"
        ),
        trained("  range", lambda t: f"{t.low:.2f} to {t.high:.2f}"),
        row("Price over speed-up", _price_over_speedup),
    ]
    has_work = any(m.llm or m.training for m in machines)
    every = machine + (work if has_work else links)
    return [row("", lambda m: m.name), *(each for each in every if set(each[1:]) != {"-"})]


def notes_on(machines: Sequence[Figures], question: Question) -> Iterator[str]:
    """What holds for single machines, and then one footer."""
    for m in machines:
        if m.verdict:
            yield f"{m.name}: {m.verdict.upper()}. {m.summary}"
        if m.hosts > 1 and m.large_allreduce is None:
            yield f"{m.name} does not give the NICs of a host. Add them, as in :8x400."
        if m.model is None:
            yield f"{m.name} does not name its GPUs. Add --model."
        elif m.llm and m.is_mixed:
            yield f"Each GPU of {m.name} counts as its smallest and slowest. Choose some with @0,1."
        elif m.llm and m.llm.fits and m.llm.decode is None:
            yield f"The speed of the memory or of the links of {m.name} is unknown."
    if question.model:
        yield from _notes_on_the_model(machines, question.model, question.load.context)
    if question.step_seconds:
        if unfit := [m.name for m in machines if m.training is None and _is_known(m)]:
            yield f"The training state does not fit into the memory of {listed(unfit)}."
        yield (
            "These are estimates, not measured. They take one GPU of each machine to need "
            f"{_seconds(question.step_seconds)} for a step, and a gradient to have "
            f"{question.gradient_bytes} bytes."
        )
    elif question.model:
        yield (
            f"These are estimates, not measured, for a batch of {question.load.batch:,} on each "
            f"replica and a context of {question.load.context:,} tokens. Trust the ratios more "
            "than the times."
        )
    else:
        yield (
            "These are typical figures, not measured unless a row says so. Copies are one way, for "
            "the slowest GPU or pair. Where there is a range, hosts differ so much that only the "
            "range can be relied on."
        )


def _notes_on_the_model(
    machines: Sequence[Figures], model: Transformer, context: int
) -> Iterator[str]:
    if small := [m.name for m in machines if m.llm is None]:
        yield f"There are too few GPUs for --tp in {listed(small)}."
    if model.sizes is None:
        yield "The size of the weights is unknown, because their kind of quantization is."
    if tight := [m.name for m in machines if m.llm and m.llm.is_tight]:
        yield (
            f"It is tight on {listed(tight)}: it fits only if the engine may use more than its "
            f"usual {USUAL_SHARE:.0%} of the memory, and perhaps only without CUDA graphs."
        )
    if no_cache := [m.name for m in machines if m.llm and m.llm.weights_fit and not m.llm.fits]:
        yield f"On {listed(no_cache)} the weights fit, but not the cache for this load."
    longest, fitting = model.longest_context, [m.llm for m in machines if m.llm and m.llm.fits]
    if 0 < longest < context:
        yield f"The model is made for a context of at most {longest:,} tokens."
    elif any((job.cache_tokens or 0) < longest for job in fitting):
        yield (
            f"Give the engine a limit such as --max-model-len {context}, since a cache here is too "
            f"small for the model's own {longest:,} tokens."
        )


def _price_over_speedup(m: Figures) -> str:
    return _money(m.price / m.training.speedup) if m.price and m.training else "-"


def _fits(job: LlmJob) -> str:
    return "yes, but tight" if job.is_tight else {True: "yes", False: "no", None: "?"}[job.fits]


def _training_step(job: LlmJob) -> str:
    if job.training_step is None:
        return "-"
    return f"{_duration(job.training_step)}{' (FSDP)' if job.is_training_sharded else ''}"


def _count(number: float | None) -> str:
    return f"{number:,.{0 if number >= 10 else 1}f}" if number else "-"


def _money(amount: float | None) -> str:
    return f"{amount:,.{2 if amount >= 0.1 else 3}f}" if amount else "-"


def _range_of_costs(job: LlmJob) -> str:
    return f"{_money(job.cost_low)} to {_money(job.cost_high)}" if job.cost_low else "-"


def _missing(machine: Figures) -> str:
    return "?" if len(machine.gpus) > 1 else "-"


def _range(e: Expectation | None) -> str:
    return f"{rate(e.low)} to {rate(e.high)}" if e and e.is_range else "-"


def _range_of_times(e: Expectation | None) -> str:
    if not (e and e.is_range and e.seconds):
        return "-"
    return " to ".join(_seconds(e.seconds * e.typical / end) for end in (e.high, e.low))


def _gib(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "?"
    return f"{size_bytes / 2**30:,.{0 if size_bytes >= 10 * 2**30 else 1}f}"


def _measured(gb_per_s: float | None) -> str:
    return "-" if gb_per_s is None else rate(gb_per_s)


def _fastest_pair(m: Figures) -> str:
    fastest, slowest = m.fastest_peer_copy, m.peer_copy
    return (
        rate(fastest.typical) if fastest and slowest and fastest.typical > slowest.typical else "-"
    )


def _small_all_reduce(m: Figures) -> str:
    return _seconds(m.small_allreduce.seconds or 0) if m.small_allreduce else _missing(m)


def _measured_all_reduce(m: Figures) -> str:
    if m.measured.allreduce is None:
        return "-"
    return f"{rate(m.measured.allreduce)} at {byte_size(m.measured.allreduce_size_bytes or 0)}"


def _duration(time: CommunicationTime | None) -> str:
    if time is None:
        return "?"
    return _seconds(time.seconds) if time.seconds else "-"


def _seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f} {unit}"
