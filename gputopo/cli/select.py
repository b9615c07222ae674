"""The command that chooses GPUs."""

import shlex
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from gputopo.cli import choosing, options
from gputopo.cli.output import complain
from gputopo.errors import UsageError
from gputopo.placement.choice import Choice
from gputopo.placement.holds import held_among
from gputopo.placement.occupancy import Need, memory_size
from gputopo.prose import counted, index_list, listed
from gputopo.reading import ranges
from gputopo.render.text import paragraph, sample_notice, sections, table

if TYPE_CHECKING:
    from gputopo.fleet.selection import FleetChoice

Env = Annotated[bool, typer.Option("--env", help="Print `export` lines for a shell.")]
Hostlist = Annotated[
    bool, typer.Option("--hostlist", help="From a folder: print only the hosts, as node[01-04].")
]


def select(
    context: typer.Context,
    count: choosing.SetSize,
    files: options.Files = None,
    model: options.Model = None,
    sample: options.Sample = None,
    build: options.Build = None,
    available: choosing.Available = None,
    include: choosing.Include = "",
    require: options.Require = None,
    tp: options.Tp = None,
    min_memory: choosing.MinMemory = None,
    for_launcher: choosing.For = None,
    env: Env = False,
    nodes: options.Nodes = None,
    max_age: options.MaxAge = None,
    baseline: options.Baseline = None,
    ignore: options.Ignore = None,
    hostlist: Hostlist = False,
    json: options.Json = False,
) -> None:
    """Choose the best N GPUs, or print a job's launch line.

    On this machine, idle GPUs come first. From a folder of snapshots, it chooses hosts too, and
    --available then names hosts. The exit status is 1 if nothing fits.
    """
    launcher = choosing.launcher_named(for_launcher)
    outputs = {"--for": launcher, "--env": env, "--hostlist": hostlist, "--json": json}
    if len(given := [name for name, value in outputs.items() if value]) > 1:
        raise UsageError(f"Both {given[0]} and {given[1]} are given. Give one of the two.")
    if folder := options.folder_among(files):
        from gputopo.fleet.hostlists import expand
        from gputopo.fleet.selection import choose

        options.refuse(
            options.NOT_FOR_A_FOLDER,
            model=model,
            sample=sample,
            build=build,
            include=include,
            min_memory=min_memory,
            env=env,
            **{"for": launcher},
        )
        if available is not None:
            options.refuse("says the same as --available", nodes=nodes)
        hosts = nodes if available is None else expand(available.split())
        codes = options.finding_codes(ignore)
        chosen = choose(folder, count, require, tp, hosts, max_age, baseline, codes)
        print(chosen.to_json() if json else _hosts(chosen, hostlist))
        return
    options.refuse(
        options.ONLY_FOR_A_FOLDER,
        nodes=nodes,
        max_age=max_age,
        baseline=baseline,
        ignore=ignore,
        hostlist=hostlist,
    )
    least = memory_size(min_memory)
    reading = options.read_input(files, model, sample, build)
    is_live = not files and reading.sample_name is None
    request = choosing.GpuRequest(count, available, include, require, tp, Need(least, is_live))
    choice = request.choose(reading, held_among(reading.gpus) if is_live else {})
    if launcher:
        print(shlex.join(request.command(launcher, reading, choice, context.obj or ())))
    elif env:
        for name, value in choice.env.items():
            print(f"export {name}={shlex.quote(value)}")
    else:
        print(choice.to_json() if json else _text(choice))
        return
    remarks = (f"Chose {listed(choice.gpus)}.", choice.reason, sample_notice(choice.sample_name))
    complain(" ".join(filter(None, remarks)))


def _hosts(choice: "FleetChoice", only_the_list: bool) -> str:
    from gputopo.fleet.hostlists import fold, is_plain

    if only_the_list:
        if odd := [each.host for each in choice.hosts if not is_plain(each.host)]:
            raise UsageError(f"{odd[0]!r} cannot be written in a host list. Use --json.")
        complain(choice.reason)
        return fold(each.host for each in choice.hosts)
    alike = defaultdict(list)
    for each in choice.hosts:
        alike[index_list(each.gpus), "" if is_plain(each.host) else each.host].append(each.host)
    lines = (f"{odd or fold(hosts)}: GPUs {gpus}" for (gpus, odd), hosts in alike.items())
    count = sum(len(each.gpus) for each in choice.hosts)
    heading = f"{counted(count, 'GPU')} on {counted(len(choice.hosts), 'host')}"
    return sections([heading, "\n".join(map(paragraph, lines)), paragraph(choice.reason)])


def _text(choice: Choice) -> str:
    heading = f"GPU{'s' if len(choice.gpus) > 1 else ''} {index_list(choice.gpus)}"
    notice = sample_notice(choice.sample_name)
    return sections(
        [
            f"{heading}  (pairing: {choice.pairing}, score {choice.score:g})",
            paragraph(choice.reason),
            _ranks(choice),
            notice and paragraph(notice),
        ]
    )


def _ranks(choice: Choice) -> str | None:
    ranks = choice.ranks
    columns: dict[str, list[object]] = {
        "  Rank": [f"  {n}" for n in range(len(ranks))],
        "GPU": [rank.gpu for rank in ranks],
        "CPUs": [None if r.cpus is None else ranges.compress(r.cpus) or "none" for r in ranks],
        "NUMA node": [rank.numa_node for rank in ranks],
        "NIC": [rank.nic for rank in ranks],
    }
    known = [
        [title, *("?" if cell is None else str(cell) for cell in cells)]
        for title, cells in columns.items()
        if any(cell is not None for cell in cells)
    ]
    return table(list(zip(*known, strict=True))) if len(known) > 2 else None
