"""The command that writes a page, a picture or a support ticket."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gputopo.bandwidth.install_hint import pip_command
from gputopo.checks.findings import CheckResult, Judged, label
from gputopo.cli import options
from gputopo.cli.options import judge_with, measure_with_progress
from gputopo.cli.output import complain, print_json
from gputopo.defects import Actor, Severity
from gputopo.errors import UsageError
from gputopo.files import write_atomically
from gputopo.interconnect import Interconnect
from gputopo.prose import INSTALL_PROMPT
from gputopo.reading import Reading
from gputopo.render.text import printable

if TYPE_CHECKING:
    from gputopo.fleet.criteria import Criteria

ReportFile = Annotated[
    Path,
    options.output_option(
        "End it in .html for a page, .md for a ticket, or .svg or .png for a diagram."
    ),
]
Identify = Annotated[
    bool, typer.Option("--identify", help="Include host names, addresses and the GPUs' UUIDs.")
]


def report(
    output: ReportFile,
    files: options.Files = None,
    model: options.Model = None,
    sample: options.Sample = None,
    build: options.Build = None,
    network: options.Network = None,
    identify: Identify = False,
    expect: options.Expect = None,
    gpus: options.Gpus = None,
    require: options.Require = None,
    count: options.Count = None,
    measure: options.Measure = False,
    ignore: options.Ignore = None,
    strict: options.Strict = False,
    baseline: options.Baseline = None,
    nodes: options.Nodes = None,
    max_age: options.MaxAge = None,
    switches: options.Switches = None,
    json: options.Json = False,
) -> None:
    """Write a web page, a diagram or a support ticket.

    For a folder of snapshots, it writes one page on the fleet.
    HTML and PNG need the report extra.
    The exit status is 0 once the file is written, whatever the verdict.
    """
    write = _writer(output.suffix.lower())
    options.check_output_of(output, files, baseline, nodes, switches)
    if folder := options.folder_among(files):
        options.refuse(
            options.NOT_FOR_A_FOLDER,
            model=model,
            sample=sample,
            build=build,
            gpus=gpus,
            require=require,
            measure=measure,
            identify=identify,
        )
        from gputopo.fleet.criteria import read_criteria

        codes = options.finding_codes(ignore)
        criteria = read_criteria(
            nodes, max_age, baseline, codes, strict, network, count, expect, switches
        )
        _write_fleet_page(output, folder, criteria, json)
        return
    options.refuse(options.ONLY_FOR_A_FOLDER, nodes=nodes, max_age=max_age, switches=switches)
    reading = options.read_input(files, model, sample, build, network)
    judge = judge_with(gpus, require, count, ignore, strict, baseline, expect)
    verdict, why_not = judge(reading), None
    if measure:
        reading, why_not = measure_with_progress(reading, not files, gpus)
        verdict = judge(reading, why_unmeasured=why_not)
    shown, result = (reading, verdict) if identify else _anonymous(reading, judge, why_not)
    write_atomically(output, write(Interconnect(shown), result))
    for reason in verdict.undecided:
        complain(f"Cannot tell: {reason}")
    if output.suffix.lower() == ".md":
        for finding in verdict.findings:
            if finding.actor == Actor.JOB and finding.severity != Severity.INFO:
                complain(f"You can act on this yourself: {finding.headline} {finding.remedy}")
    _confirm(output, verdict, json)


def _write_fleet_page(output: Path, folder: str, criteria: "Criteria", json: bool) -> None:
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError("The report on a folder is a web page. End its name in .html.")
    from gputopo.fleet.judging.page import fleet_html
    from gputopo.fleet.judging.verdict import judge

    fleet = judge(Path(folder), criteria)
    write_atomically(output, fleet_html(fleet))
    _confirm(output, fleet.report, json)


def _confirm(output: Path, result: Judged, json: bool) -> None:
    if json:
        print_json({"file": str(output), "verdict": result.verdict, "summary": result.summary})
    else:
        print(printable(f"Wrote {output}. {label(result)}  {result.summary}"))


def _writer(suffix: str) -> Callable[[Interconnect, CheckResult], str | bytes]:
    """Imported only now, and before any measuring, so that a missing extra costs nothing."""
    from gputopo.render.picture.layout import lay_out
    from gputopo.render.picture.shapes import to_svg
    from gputopo.render.ticket import ticket_text

    try:
        match suffix:
            case ".md":
                return ticket_text
            case ".svg":
                return lambda machine, verdict: to_svg(lay_out(machine, verdict))
            case ".png":
                from gputopo.render.picture.png import to_png

                return lambda machine, verdict: to_png(lay_out(machine, verdict))
            case ".html" | ".htm":
                from gputopo.render.page import page_html

                return page_html
    except ImportError as error:
        raise UsageError(
            f"A {suffix} report needs {error.name}; .md and .svg do not."
            f"{INSTALL_PROMPT}{pip_command('report')}"
        ) from None
    raise UsageError(
        f"There is no report format {suffix!r}. End the name in .html, .md, .svg or .png."
    )


def _anonymous(
    reading: Reading, judge: Callable[..., CheckResult], why_unmeasured: str | None
) -> tuple[Reading, CheckResult]:
    from gputopo.render.anonymous import StandIns, without_uuids

    stand_ins = StandIns(reading)
    reading = stand_ins.without_hosts(reading)
    report = judge(reading, why_unmeasured and stand_ins.hide(why_unmeasured))
    return without_uuids(reading, report)
