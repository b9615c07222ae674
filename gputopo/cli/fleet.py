"""The command that judges many nodes. Its modules load late, to keep `check` quick to start."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from gputopo.cli import options
from gputopo.cli.options import finding_codes
from gputopo.cli.output import ExitStatus, complain, print_json
from gputopo.errors import UsageError

Directory = Annotated[
    str | None,
    Argument(metavar="DIR", show_default=False, help="A folder with a snapshot of each node."),
]
Mpi = Annotated[
    bool, Option("--mpi", help="First survey the hosts of this mpiexec or srun job, into -o DIR.")
]
SurveyFolder = Annotated[
    str | None, Option("-o", "--output", metavar="DIR", help="Where rank 0 writes the snapshots.")
]
AllReduce = Annotated[
    bool, Option("--allreduce", help="Also time and verify all-reduces between hosts. Needs CuPy.")
]
AllReduceSize = Annotated[
    str | None, Option(metavar="BYTES", help="One all-reduce between hosts. Default: 256MiB.")
]
StepTimeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        help="A host's time for each step. Default: 90 to probe, 600 with --measure, and 300 for "
        "an all-reduce.",
    ),
]
FailedHosts = Annotated[
    bool,
    Option(
        "--failed-hosts",
        help="Print only the names of nodes with an error, and with --strict of outliers.",
    ),
]

Reasons = Annotated[
    bool, Option("--reasons", help="Like --failed-hosts, with a tab and a reason after each name.")
]
FailedHostlist = Annotated[
    bool, Option("--hostlist", help="Like --failed-hosts, as a list such as node[01-04,09].")
]
GpusPerNode = Annotated[
    int | None, Option(metavar="N", help="Fail a node with fewer GPUs than this.")
]


def fleet(
    directory: Directory = None,
    mpi: Mpi = False,
    output: SurveyFolder = None,
    measure: options.Measure = False,
    allreduce: AllReduce = False,
    size: AllReduceSize = None,
    timeout: StepTimeout = None,
    duration: options.Duration = None,
    network: options.Network = None,
    switches: options.Switches = None,
    nodes: options.Nodes = None,
    max_age: options.MaxAge = None,
    expect: options.Expect = None,
    count: GpusPerNode = None,
    baseline: options.Baseline = None,
    ignore: options.Ignore = None,
    strict: options.Strict = False,
    failed_hosts: FailedHosts = False,
    reasons: Reasons = False,
    hostlist: FailedHostlist = False,
    json: options.Json = False,
) -> None:
    """Find the failed, slow or miswired nodes among many.

    It checks each snapshot in DIR, and compares it with those of similar nodes. Save one on each
    node with `gputopo snapshot -o FILE`, or take them all at once with --mpi.
    """
    import gputopo.fleet

    failed_hosts = failed_hosts or reasons or hostlist
    if failed_hosts and json:
        raise UsageError("Both --failed-hosts and --json are given. The JSON has `failed_hosts`.")
    if not mpi and (output or measure or allreduce or duration or timeout is not None):
        raise UsageError(
            "-o, --measure, --allreduce, --duration and --timeout are for a survey. Add --mpi."
        )
    if size is not None and not allreduce:
        raise UsageError("--size is that of the all-reduce between hosts. Add --allreduce.")
    folder = output or directory
    if not folder or (output and directory):
        raise UsageError("Name one folder: `gputopo fleet DIR`, or `gputopo fleet --mpi -o DIR`.")
    codes = finding_codes(ignore)
    criteria = (nodes, max_age, baseline, codes, strict, network, count, expect, switches)
    report = (
        gputopo.fleet.survey(folder, measure, allreduce, timeout, size, *criteria, duration)
        if mpi
        else gputopo.fleet.check(folder, *criteria)
    )
    if report is None:
        return
    if failed_hosts:
        _print_names(report.failed_hosts, report.reasons if reasons else {}, hostlist)
    elif json:
        print_json(report)
    else:
        print(report)
    raise typer.Exit(ExitStatus[report.verdict.name])


def _print_names(hosts: Sequence[str], reasons: Mapping[str, str], as_list: bool) -> None:
    """With both reasons and lists, each reason has one line."""
    from gputopo.fleet.hostlists import fold, is_plain

    lines: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
    for host in hosts:
        if is_plain(host):
            lines[None if as_list else host, reasons.get(host)].append(host)
        else:
            complain(f"{host!r} failed, but is not a plain host name. Drain it by hand.")
    for (host_alone, reason), names in lines.items():
        print(*filter(None, [host_alone or fold(names), reason]), sep="\t")
