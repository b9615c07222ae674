"""The command that times and verifies transfers, and then checks."""

import sys
from typing import Annotated

import typer

from gputopo.bandwidth.plan import DEFAULT_TESTS
from gputopo.cli import options
from gputopo.cli.options import judge_with, measure_with_progress
from gputopo.cli.output import conclude
from gputopo.reading import snapshot

Snapshot = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE",
        help="A snapshot of this machine, whose results are brought up to date. It is not needed.",
    ),
]
Tests = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="Any of h2d, d2h, p2p and allreduce, which are the default, and host-bidir, "
        "p2p-bidir, latency, allgather, reducescatter, alltoall, broadcast and sendrecv.",
    ),
]
Full = Annotated[
    bool,
    typer.Option(
        "--full",
        help="Every test, and their variants: pageable, all GPUs at once, reads, peer access off, "
        "and all-reduce over more sizes and sets.",
    ),
]
Sweep = Annotated[
    bool,
    typer.Option(
        "--sweep", help="Time every collective, or those in --tests, from 1KiB up to --size."
    ),
]
TransferSize = Annotated[
    str | None,
    typer.Option(metavar="BYTES", help="One transfer. Speed is judged from 256MiB, the default."),
]
Budget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Skip what is not measured by then.")
]


def measure(
    files: Snapshot = None,
    expect: options.Expect = None,
    gpus: options.Gpus = None,
    tests: Tests = None,
    full: Full = False,
    sweep: Sweep = False,
    size: TransferSize = None,
    budget: Budget = None,
    duration: options.Duration = None,
    details: options.Details = False,
    output: options.Output = None,
    require: options.Require = None,
    count: options.Count = None,
    ignore: options.Ignore = None,
    strict: options.Strict = False,
    baseline: options.Baseline = None,
    json: options.Json = False,
) -> None:
    """Time and verify copies and an all-reduce, then check.

    It needs the cuda12, cuda13 or rocm extra. With -o, it also saves a snapshot with the results.
    """
    options.check_output_of(output, files, baseline)
    reading = options.read_input(files, None, None, None)
    judge = judge_with(gpus, require, count, ignore, strict, baseline, expect)
    judge(reading)  # a mistyped option should not cost a whole run
    reading, why_not = measure_with_progress(
        reading, not files, gpus, tests, budget, size, full, sweep, duration
    )
    # The summary has no row for a latency, a copy in both directions, or a curve.
    is_summed_up = {m.test for m in reading.measurements} <= set(DEFAULT_TESTS)
    details = details or full or sweep or not is_summed_up
    try:
        conclude(judge(reading, why_unmeasured=why_not), reading, json, details)
    finally:
        # Last, so that a full disk does not lose the results.
        if output is not None:
            sys.stdout.flush()  # the file may be that same stream
            snapshot.save(reading, output)
