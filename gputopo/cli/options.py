"""Arguments that several commands share, and what they ask for."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gputopo import api
from gputopo.checks.findings import CheckResult
from gputopo.checks.order import read_order
from gputopo.checks.verdict import check_machine
from gputopo.cli.output import progress_bar
from gputopo.errors import MeasureUnavailableError, UsageError
from gputopo.files import check_not_input, check_output, file_path
from gputopo.interconnect import Interconnect
from gputopo.reading import Reading
from gputopo.sources.live import DEFAULT_TIMEOUT, probe_machine
from gputopo.sources.text.document import files_below

NOT_FOR_A_FOLDER = "does not apply to a folder of snapshots"
ONLY_FOR_A_FOLDER = "applies only to a folder of snapshots"
_START_OF_A_RESULT = re.compile(
    rb"# HELP gputopo_|# Written by gputopo|<!doctype html>\n<html lang=", re.S
)

Files = Annotated[
    list[str] | None,
    Argument(
        metavar="FILE...",
        show_default=False,
        help="Output of `nvidia-smi topo -m`, `nvlink -s` or `amd-smi topology`, NCCL XML, a "
        "benchmark log, a job's log or a folder of them, or a snapshot; - is standard input. "
        "Default: this machine.",
    ),
]
Model = Annotated[
    str | None,
    Option(metavar="NAME", help='The GPUs\' model, where FILE does not say: "H100 NVL".'),
]
Network = Annotated[
    str | None,
    Option(
        metavar="NICSxGBIT",
        help="Each host's NICs and their Gbit/s, such as 8x400, to judge a run between hosts.",
    ),
]
Sample = Annotated[
    str | None, Option(metavar="NAME", help="Use a built-in machine, such as h100-nvl-8.")
]
Build = Annotated[
    str | None,
    Option(
        metavar="MACHINE",
        help='Use a healthy machine built from specifications: "4x H100 NVL", "2x 4090:gen3:x8".',
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Gpus = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="Indices as nvidia-smi shows them (0,2 or 0-3), cuda:N, UUIDs or PCI addresses. "
        "Default: the GPUs that CUDA would give this process.",
    ),
]
Require = Annotated[
    str | None,
    Option(
        metavar="LEVEL",
        help="paired (each GPU is linked to another), connected (links join them all), full (every "
        "pair is linked) or p2p (peer access between all).",
    ),
]
Count = Annotated[int | None, Option(metavar="N", help="Fail with fewer usable GPUs than this.")]
Ignore = Annotated[
    list[str] | None, Option(metavar="CODE", help="Drop findings with this code. Repeatable.")
]
Tp = Annotated[
    int | None,
    Option(
        metavar="K",
        help="The tensor-parallel size: each K consecutive GPUs share one copy of a layer.",
    ),
]
Strict = Annotated[bool, Option("--strict", help="Fail on warnings too.")]
Baseline = Annotated[
    str | None, Option(metavar="FILE", help="Compare with this snapshot of a known good machine.")
]
Expect = Annotated[
    str | None,
    Option(
        metavar="MACHINE",
        help='Fail on less than was ordered: "8x H100 SXM", "2x RTX 4090:gen4:x16", p5.48xlarge.',
    ),
]
Switches = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Slurm's topology.conf or topology.yaml, or the output of ibnetdiscover, to tell a "
        "slow switch from a slow host.",
    ),
]
Duration = Annotated[
    str | None,
    Option(metavar="TIME", help="Repeat the transfers for this long, such as 90s, 10m or 2h."),
]
Nodes = Annotated[
    str | None,
    Option(
        metavar="HOSTS",
        help="A folder's hosts, as in node[01-16], or a file of them; - is standard input.",
    ),
]
MaxAge = Annotated[
    str | None,
    Option(metavar="AGE", help="Older snapshots in a folder are unknown: 90s, 30m, 12h or 7d."),
]
Measure = Annotated[
    bool, Option("--measure", help="Also time and verify copies and an all-reduce. Needs CuPy.")
]
Details = Annotated[
    bool,
    Option(
        "--details", "-v", help="Show the figures of every GPU and pair. -v also logs the probe."
    ),
]


def output_option(help: str) -> Any:
    return Option("-o", "--output", metavar="FILE", parser=file_path, help=help)


Output = Annotated[Path | None, output_option("Write to this file.")]


def read_input(
    files: list[str] | None,
    model: str | None,
    sample: str | None,
    build: str | None,
    network: str | None = None,
    timeout: float | None = None,
) -> Reading:
    inputs = {"a file": files or None, "--sample": sample, "--build": build}
    if len(given := [name for name, value in inputs.items() if value is not None]) > 1:
        raise UsageError(f"Both {given[0]} and {given[1]} are given. Give one of the two.")
    if given and timeout is not None:
        raise UsageError(
            f"--timeout is for this machine's driver, and not for {given[0]}. Leave it out."
        )
    if files:
        return api.load(*files, model=model, network=network)
    if network is not None:
        raise UsageError("--network is for the log of a run between hosts. Give that file too.")
    if model is not None:
        raise UsageError("--model names the GPUs of a file. Give the file too, or leave it out.")
    if build is not None:
        return api.build_described(build)
    if sample is not None:
        return api.sample(sample)
    return api.probe(timeout=DEFAULT_TIMEOUT if timeout is None else timeout)


def folder_among(files: list[str] | None) -> str | None:
    """The folder of snapshots, if that is the input."""
    folders = [file for file in files or () if file != "-" and _is_of_a_fleet(Path(file))]
    if folders and len(files or ()) > 1:
        raise UsageError(f"{folders[0]} is a folder of snapshots. Name it alone.")
    return folders[0] if folders else None


def _is_of_a_fleet(path: Path) -> bool:
    """Any folder is, but one with logs and without snapshots."""
    if not path.is_dir():
        return False
    from gputopo.fleet.judging.folder import contents_of

    contents = contents_of(path)
    return bool(contents.snapshots or contents.records) or not files_below(path)


def check_output_of(output: Path | None, files: list[str] | None, *others: str | None) -> None:
    """Of an input folder, only what gputopo wrote as a result may be replaced."""
    check_output(output, [*(files or ()), *others])
    if output is None:
        return
    if not (folder := folder_among(files)):
        for logs in filter(Path.is_dir, map(Path, files or ())):
            check_not_input(output, files_below(logs))
        return
    from gputopo.fleet.judging.folder import contents_of

    check_not_input(output, contents_of(Path(folder)).paths)
    if output.resolve().is_relative_to(Path(folder).resolve()) and not _may_hold_a_result(output):
        raise UsageError(
            f"{output} is in the folder {folder}, which is an input of this command. Give -o a "
            "name outside it."
        )


def _may_hold_a_result(path: Path) -> bool:
    if not path.is_file():
        return path.suffix.lower() != ".json"  # which would be taken for a snapshot next time
    with path.open("rb") as file:
        start = file.read(1000)
    return not start or _START_OF_A_RESULT.match(start) is not None


def refuse(why: str, **options: object) -> None:
    """Raises for the first of these options that is given."""
    for name, value in options.items():
        if value is not None and value is not False and value != "":
            raise UsageError(f"--{name.replace('_', '-')} {why}. Leave it out.")


def judge_with(
    gpus: str | None,
    require: str | None,
    count: int | None,
    ignore: list[str] | None,
    strict: bool,
    baseline: str | None,
    expect: str | None,
) -> Callable[..., CheckResult]:
    """A call that checks a reading with the command line's options."""
    golden = None if baseline is None else Interconnect(api.load(baseline))
    settings = (gpus, require, count, finding_codes(ignore), strict, golden, read_order(expect))
    return lambda reading, why_unmeasured=None: check_machine(
        Interconnect(reading), *settings, why_unmeasured
    )


def finding_codes(ignore: list[str] | None) -> list[str]:
    return [code.strip() for codes in ignore or () for code in codes.split(",")]


def measure_with_progress(
    reading: Reading,
    is_fresh: bool,
    gpus: str | None = None,
    tests: str | None = None,
    budget: float | None = None,
    size: str | None = None,
    full: bool = False,
    sweep: bool = False,
    duration: str | None = None,
) -> tuple[Reading, str | None]:
    """The measured topology; or the same one, and why nothing could be measured."""
    from gputopo.bandwidth.runner import Runner  # a plain check should not wait for this

    try:
        runner = Runner(
            reading, probe_machine, gpus, tests, budget, size, full, sweep, is_fresh, duration
        )
        try:
            with progress_bar(len(runner.plan)) as advance:
                return runner.finish(advance), None
        except KeyboardInterrupt:
            return runner.stopped("measuring was interrupted"), None
    except MeasureUnavailableError as error:
        return reading, str(error)
