"""The command that writes a machine in another program's format."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from msgspec.structs import replace

from gputopo.cli import options
from gputopo.cli.options import finding_codes
from gputopo.cli.output import ExitStatus, complain, print_json
from gputopo.errors import UsageError
from gputopo.files import is_standard_output, write_atomically
from gputopo.integrations import graphs, kubernetes, prometheus, slurm
from gputopo.integrations.exports import Exported
from gputopo.render.text import printable, sample_notice

if TYPE_CHECKING:
    from gputopo.fleet.criteria import Criteria


class _Export(NamedTuple):
    write: Callable[..., Exported] | None  # for one machine
    description: str
    options: tuple[str, ...] = ()
    needs_gpus: bool = True


_KINDS = {
    "dot": _Export(graphs.dot, "for Graphviz", ("physical",)),
    "graphml": _Export(graphs.graphml, "the whole graph", ("physical",)),
    # Refusing a machine whose GPUs have vanished would leave its last healthy metrics in place.
    "prometheus": _Export(
        prometheus.metrics,
        "for node_exporter",
        ("count", "require", "ignore", "strict", "expect"),
        needs_gpus=False,
    ),
    "slurm": _Export(slurm.gres_conf, "gres.conf"),
    "slurm-topology": _Export(None, "topology.conf, from a folder of snapshots"),
    "k8s-claim": _Export(kubernetes.claim_template, "a DRA claim template", ("count", "require")),
    "k8s-labels": _Export(
        kubernetes.feature_file, "a node-feature-discovery file", ("ignore", "expect")
    ),
}

KindName = Annotated[
    str,
    typer.Argument(
        metavar="KIND",
        show_default=False,
        help=", ".join(f"{name} ({kind.description})" for name, kind in _KINDS.items()) + ".",
    ),
]
ClaimCount = Annotated[
    int | None,
    typer.Option(metavar="N", help="k8s-claim: the GPUs for each pod. prometheus: as in check."),
]
ClaimRequire = Annotated[
    str | None,
    typer.Option(
        metavar="LEVEL",
        help="k8s-claim: paired (no GPU alone), connected (one island; the default) or full "
        "(every pair linked). prometheus: as in check.",
    ),
]
Physical = Annotated[
    bool,
    typer.Option("--physical", help="dot and graphml: the parts and cables, switches included."),
]


def export(
    kind: KindName,
    files: options.Files = None,
    model: options.Model = None,
    sample: options.Sample = None,
    build: options.Build = None,
    expect: options.Expect = None,
    count: ClaimCount = None,
    require: ClaimRequire = None,
    ignore: options.Ignore = None,
    strict: options.Strict = False,
    physical: Physical = False,
    nodes: options.Nodes = None,
    max_age: options.MaxAge = None,
    baseline: options.Baseline = None,
    network: options.Network = None,
    switches: options.Switches = None,
    output: options.Output = None,
    json: options.Json = False,
) -> None:
    """Write a graph, metrics, or Slurm or Kubernetes configuration.

    Without -o, it goes to standard output.
    """
    if kind not in _KINDS:
        raise UsageError(f"There is no export {kind!r}. Use one of: {', '.join(_KINDS)}.")
    options.check_output_of(output, files, baseline, nodes, switches)
    codes = finding_codes(ignore)
    if folder := options.folder_among(files):
        options.refuse(
            options.NOT_FOR_A_FOLDER,
            model=model,
            sample=sample,
            build=build,
            require=require,
            physical=physical,
        )
        if kind == "slurm-topology":  # a failed host stays in its block
            why = "does not change the blocks"
            options.refuse(
                why,
                count=count,
                ignore=ignore,
                strict=strict,
                baseline=baseline,
                expect=expect,
                network=network,
                switches=switches,
            )
        from gputopo.fleet.criteria import read_criteria

        criteria = read_criteria(
            nodes, max_age, baseline, codes, strict, network, count, expect, switches
        )
        exported, sample_name = _of_a_fleet(kind, folder, criteria), None
    else:
        options.refuse(
            options.ONLY_FOR_A_FOLDER,
            nodes=nodes,
            max_age=max_age,
            baseline=baseline,
            network=network,
            switches=switches,
        )
        settings = _settings(
            kind,
            count=count,
            require=require,
            ignore=codes or None,
            strict=strict or None,
            physical=physical or None,
            expect=expect,
        )
        if (write := _KINDS[kind].write) is None:
            raise UsageError(f"`export {kind}` describes many hosts. Name a folder of snapshots.")
        reading = options.read_input(files, model, sample, build)
        if _KINDS[kind].needs_gpus and not (reading.gpus or reading.lost or expect):
            complain("No GPU was found, so there is nothing to export. `gputopo check` says why.")
            raise typer.Exit(ExitStatus.UNKNOWN)
        exported, sample_name = write(reading, **settings), reading.sample_name
    file = None if output is None or is_standard_output(output) else str(output)
    if file is not None:
        write_atomically(file, exported.text)
    if json:
        about = {"kind": kind, "file": file, "sample_name": sample_name}
        print_json({**about, "notes": exported.notes, **exported.facts, "text": exported.text})
        return
    if file is None:
        print(exported.text, end="")
    else:
        print(printable(f"Wrote {file}. {sample_notice(sample_name) or ''}".rstrip()))
    for note in exported.notes:
        complain(note)


def _of_a_fleet(kind: str, folder: str, criteria: "Criteria") -> Exported:
    from gputopo.fleet.judging.verdict import judge
    from gputopo.integrations import fleet_exports

    writers = {"prometheus": fleet_exports.metrics, "slurm-topology": fleet_exports.topology_conf}
    if kind not in writers:
        raise UsageError(f"`export {kind}` describes one machine. Name one snapshot of {folder}.")
    fleet = judge(Path(folder), criteria)
    exported = writers[kind](fleet)
    return replace(exported, notes=(*exported.notes, *fleet.caveats))


def _settings(kind: str, **values: object) -> dict[str, object]:
    given = {name: value for name, value in values.items() if value is not None}
    for name in given:
        if name not in _KINDS[kind].options:
            raise UsageError(f"--{name} does not apply to `export {kind}`. Leave it out.")
    return given
