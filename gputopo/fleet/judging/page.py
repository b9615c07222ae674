"""A judged fleet as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.checks.findings import coloured_as, label
from gputopo.fleet.hostlists import fold, is_plain
from gputopo.fleet.judging.nodes import Slowest
from gputopo.fleet.judging.verdict import Fleet, NodeStatus
from gputopo.prose import briefly_named, rate
from gputopo.render.page import Heat, heat_of, template

_TITLES = {
    "h2d": "Host to GPU",
    "d2h": "GPU to host",
    "p2p": "Peer copy",
    "p2p-pcie": "Peer copy over PCIe",
    "allreduce": "All-reduce",
}


class _NodeRow(NamedTuple):
    host: str
    status: NodeStatus
    figures: dict[str, Slowest]


def fleet_html(fleet: Fleet) -> str:
    order = list(NodeStatus)
    rows = [_NodeRow(node.host, fleet.statuses[node.host], node.slowest()) for node in fleet.nodes]
    rows.sort(key=lambda row: (order.index(row.status), row.host))
    measured = dict.fromkeys(test for row in rows for test in row.figures)
    tests = [test for test in {**_TITLES, **measured} if test in measured]
    causes, drained = defaultdict(list), set(fleet.report.failed_hosts)
    for finding in fleet.report.findings:
        # One cause may be on hosts that are drained, and on others that are not.
        for is_drained in dict.fromkeys(host in drained for host in finding.hosts or [None]):
            hosts = tuple(host for host in finding.hosts if (host in drained) == is_drained)
            causes[is_drained].append(replace(finding, hosts=hosts))
    return template("fleet.html").render(
        report=fleet.report,
        label=label(fleet.report),
        colour=coloured_as(fleet.report),
        to_drain=causes[True],
        other_findings=causes[False],
        titles=[_TITLES.get(test, test) for test in tests],
        rows=[(r.host, r.status, [_heat(r.figures.get(test)) for test in tests]) for r in rows],
        hosts=_hosts,
        named=briefly_named,
    )


def _heat(figure: Slowest | None) -> Heat:
    return heat_of(rate(figure.gb_per_s), figure.share, figure.is_low) if figure else Heat()


def _hosts(names: Iterable[str]) -> str:
    odd = [name for name in names if not is_plain(name)]
    return ", ".join(filter(None, [fold(filter(is_plain, names)), *odd]))
