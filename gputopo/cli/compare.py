"""The command that puts machines side by side."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gputopo.api.comparing import answer, candidates_of
from gputopo.bandwidth.install_hint import pip_command
from gputopo.cli import options
from gputopo.cli.output import print_json
from gputopo.errors import UsageError
from gputopo.files import check_output, write_atomically
from gputopo.prose import INSTALL_PROMPT
from gputopo.reading.secrets import without_secrets
from gputopo.render.text import printable
from gputopo.workload.question import read_question

Machines = Annotated[
    list[str],
    Argument(
        metavar="MACHINE...",
        show_default=False,
        help='A file, a built-in sample, or a build such as "2x H100 NVL:pcie". Add @0,1 to take '
        "only those GPUs of it.",
    ),
]
Llm = Annotated[
    str | None,
    Option(metavar="FILE", help="A language model's config.json: whether it fits, and how fast."),
]
Batch = Annotated[
    int | None, Option(metavar="N", help="The requests that a replica serves at once. Default: 1.")
]
Context = Annotated[
    int | None, Option(metavar="N", help="The tokens of each request. Default: 2048.")
]
Price = Annotated[
    list[str] | None,
    Option(metavar="LIST", help="The hourly price of each machine, as in 2.50,5.20."),
]
Parameters = Annotated[
    str | None, Option(metavar="N", help="The size of a model to train, such as 335M.")
]
StepTime = Annotated[
    str | None, Option(metavar="TIME", help="Its training step on one GPU, such as 315ms.")
]
GradientBytes = Annotated[
    int | None, Option(metavar="N", help="The bytes of one gradient. Default: 4.")
]
PageFile = Annotated[
    Path | None, options.output_option("Also write a page with curves, as FILE.html.")
]


def compare(
    machines: Machines,
    model: options.Model = None,
    llm: Llm = None,
    tp: options.Tp = None,
    batch: Batch = None,
    context: Context = None,
    price: Price = None,
    parameters: Parameters = None,
    step_time: StepTime = None,
    gradient_bytes: GradientBytes = None,
    output: PageFile = None,
    json: options.Json = False,
) -> None:
    """Predict whether a job runs on some machines, how fast, and at what cost.

    Without a job, it compares their memory, copies and all-reduce.
    """
    configs = [llm, f"{llm}/config.json"] if llm else []
    check_output(output, [*machines, *(name.rpartition("@")[0] for name in machines), *configs])
    page = output and _page_writer(output)
    question = read_question(llm, tp, batch, context, parameters, step_time, gradient_bytes)
    candidates = candidates_of(machines, model, price or None)
    comparison = answer(candidates, question)
    if output and page:
        masked = [each._replace(name=without_secrets(each.name)) for each in candidates]
        shared = comparison if masked == candidates else answer(masked, question)
        write_atomically(output, page(masked, shared.summary, shared.machines, shared.notes))
    if json:
        print_json(comparison)
        return
    print(comparison)
    if output:
        print(printable(f"Wrote {output}."))


def _page_writer(output: Path) -> Callable[..., str]:
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError("-o writes a web page. End its name in .html, or use --json.")
    try:
        from gputopo.render.page import comparison_html
    except ImportError as error:
        install = f"{INSTALL_PROMPT}{pip_command('report')}"
        raise UsageError(f"A page needs {error.name}.{install}") from None
    return comparison_html
