"""`compare()`, and the machines that its arguments name."""

import os
import re
from collections.abc import Iterable, Sequence
from html import escape

from gputopo import api
from gputopo.api.types import Topology
from gputopo.errors import UsageError, shown
from gputopo.hardware.descriptions import parse_description
from gputopo.reading.base import Record, json_text
from gputopo.reading.lookup import find_gpus
from gputopo.render.comparison import comparison_text, notes_on, rows, summary_of
from gputopo.sources.samples import sample_names
from gputopo.workload.comparison import Figures, figures_of
from gputopo.workload.job import Candidate
from gputopo.workload.question import Prices, Question, read_prices, read_question
from gputopo.workload.transformer import Config

MachineRef = str | os.PathLike[str] | Topology

_MOST_MACHINES = 32
_FILE_NAME = re.compile(r"^\S*[/\\]|\.(?!metal$)[a-z]{2,5}$", re.IGNORECASE)


class Comparison(Record, frozen=True, kw_only=True):
    """The result of `compare()`. `str()` gives the command's text.

    Attributes:
        summary: One sentence that answers the question.
        machines: The figures of each machine, under the names that `compare --json` has.
        notes: What the figures rest on.
    """

    summary: str
    machines: tuple[Figures, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return comparison_text(self.summary, self.machines, self.notes)

    def to_json(self) -> str:
        """What `gputopo compare --json` prints."""
        return json_text(self)

    def _repr_html_(self) -> str:
        cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows(self.machines))
        table = "".join(f"<tr>{row}</tr>" for row in cells)
        notes = escape(" ".join(self.notes))
        return f"<p><b>{escape(self.summary)}</b></p><table>{table}</table><p>{notes}</p>"


def compare(
    machines: MachineRef | Iterable[MachineRef],
    *,
    model: str | None = None,
    llm: Config | None = None,
    tp: int | None = None,
    batch: int | None = None,
    context: int | None = None,
    price: Prices | None = None,
    parameters: float | str | None = None,
    step_time: float | str | None = None,
    gradient_bytes: int | None = None,
) -> Comparison:
    """Predicts what machines are worth, side by side.

    A machine is a topology, a file, a sample's name or a build such as `2x H100 NVL:pcie`. `model`
    names the GPUs where a file does not. `llm` is a model's `config.json`, as a path or a dict.
    Each of its replicas serves `batch` requests (1) of `context` tokens (2,048). `price` has the
    hourly price of each machine. For training, give the model's `parameters`, as in `335M`, and
    its `step_time` on one GPU, as in `315ms` or in seconds. A gradient has 4 `gradient_bytes`.
    """
    question = read_question(llm, tp, batch, context, parameters, step_time, gradient_bytes)
    return answer(candidates_of(machines, model, price), question)


def answer(candidates: Sequence[Candidate], question: Question) -> Comparison:
    figures = figures_of(candidates, question)
    return Comparison(
        summary=summary_of(figures, question),
        machines=tuple(figures),
        notes=tuple(notes_on(figures, question)),
    )


def candidates_of(
    machines: MachineRef | Iterable[MachineRef], model: str | None, price: Prices | None
) -> list[Candidate]:
    is_many = isinstance(machines, Iterable) and not isinstance(machines, str)
    named = list(machines) if is_many else [machines]  # type: ignore[arg-type]
    if not 0 < len(named) <= _MOST_MACHINES:
        raise UsageError(f"{len(named)} machines are named. Name 1 to {_MOST_MACHINES}.")
    priced = zip(named, _topology_names(named), read_prices(price, len(named)), strict=True)
    return [_candidate(each, name, model)._replace(price=cost) for each, name, cost in priced]


def _topology_names(machines: Sequence[object]) -> list[str]:
    """Pods often share a host name, and their columns must still be told apart."""
    own = [(m.sample_name or m.host) if isinstance(m, Topology) else None for m in machines]
    return [
        name if name and own.count(name) == 1 else f"{name or 'machine'} {number}"
        for number, name in enumerate(own, 1)
    ]


def _candidate(machine: object, name: str, model: str | None) -> Candidate:
    """`name` is for a topology. Any other machine is named as the user wrote it."""
    subset, hosts = None, 1
    if isinstance(machine, Topology):
        topo = machine
    elif isinstance(machine, str | os.PathLike):
        name = source = os.fspath(machine)
        if "@" in name and not os.path.lexists(name):
            source, _, subset = name.rpartition("@")
            if not subset.strip(", "):
                raise UsageError(
                    f"No GPU follows the @ of {name!r}. Write it as in @0,1, or leave it out."
                )
        topo, hosts = _read(source, model)
    else:
        raise UsageError(f"{shown(machine)} is no machine. Give a topology, a file or a build.")
    if topo.host_count > 1:
        raise UsageError(f"{name} is a log of several hosts. Give the output of one machine.")
    if not (gpus := find_gpus(topo, subset) or topo.gpus):
        raise UsageError(f"{name} shows no GPU. Give a snapshot, or `nvidia-smi topo -m` output.")
    return Candidate(name, topo._interconnect, gpus, subset, hosts)


def _read(name: str, model: str | None) -> tuple[Topology, int]:
    """One host, and how many there are of it."""
    if os.path.lexists(name) or name == "-":
        topo = api.load(name)
        is_named = model is None or all(gpu.name for gpu in topo.gpus)
        return topo if is_named else api.load(name, model=model), 1
    if name in sample_names():
        return api.sample(name), 1
    if not _FILE_NAME.search(name):
        return api.build_described(name), parse_description(name).hosts
    raise UsageError(
        f"There is no file or sample {name!r}. For a machine that you do not have, give a count "
        'and a model, as in "2x H100 NVL".'
    )
