"""Reads the benchmarks whose result is a heading, and a few rows of figures under it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.prose import byte_size
from gputopo.prose import rate as rate_text
from gputopo.reading import limits
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Measurement, Method, Status, Test
from gputopo.reading.network import Throughput
from gputopo.sources.text.fragment import Fragment, logged_gpu, of_unplaced_ranks, peer_links
from gputopo.sources.text.tables import spaced

_FIGURE = r"[0-9]{1,6}(?:\.[0-9]{1,6})?"
_SIZE = r"(?<![\w.:-])(?P<size>[1-9][0-9]{0,11})"
_MOST_LINES_BETWEEN_ROWS = 4
_LONGEST_PREAMBLE, _LONGEST_LINE = 8000, 1000
_LEAST_THAT_FILLS_PCIE = 16 * 10**6  # bytes in one host copy
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}

Match = re.Match[str]


class _PrintedTable(NamedTuple):
    before: str  # what the tool printed above it
    heading: Match
    rows: list[Match]
    after: str

    @property
    def own_preamble(self) -> str:
        """Since the last table of the same tool."""
        return self.heading.re.split(self.before)[-1]

    def stated(self, pattern: str) -> str | None:
        """The last thing of this form above the heading."""
        return next(reversed(re.findall(pattern, self.before, re.I)), None)


class _Tool(NamedTuple):
    name: str
    heading: str  # a space in these patterns stands for any spaces
    row: str
    interpret: Callable[[str, _PrintedTable], Fragment]


def read(text: str) -> Iterator[Fragment]:
    for tool in _TOOLS:
        headings = list(spaced(tool.heading, re.I).finditer(text))
        ends = [each.start() for each in headings[1:]] + [len(text)]
        for heading, end in zip(headings, ends, strict=False):
            before = text[max(0, heading.start() - _LONGEST_PREAMBLE) : heading.start()]
            rows = list(_rows(text, heading.end(), end, spaced(tool.row, re.I)))
            after = text[heading.end() : min(end, heading.end() + _LONGEST_PREAMBLE)]
            if rows:
                fragment = tool.interpret(tool.name, _PrintedTable(before, heading, rows, after))
            else:
                fragment = Fragment(unjudged=(f"The run of {tool.name} has no results.",))
            yield replace(fragment, output=tool.name)


def _rows(text: str, start: int, end: int, row: re.Pattern[str]) -> Iterator[Match]:
    misses = 0
    for line in re.compile(r"\S.*").finditer(text, start, end):
        found = row.search(line[0][-_LONGEST_LINE:].replace("|", " ").rstrip())
        misses = 0 if found else misses + 1
        if found:
            yield found
        elif misses > _MOST_LINES_BETWEEN_ROWS:
            return


def _at_largest_size(rates: Iterable[tuple[int, float]]) -> tuple[int, float]:
    """A run may repeat one size. It is then judged by its slowest quarter."""
    by_size = defaultdict(list)
    for size, rate in rates:
        by_size[size].append(rate)
    largest = sorted(by_size[max(by_size)])
    return max(by_size), largest[len(largest) // 4]


def _perftest(tool: str, table: _PrintedTable) -> Fragment:
    # Its older header says MB, and means MiB too.
    unit = 1 / 8 if table.heading["unit"].lower() == "gb" else 2**20 / 1e9

    def gb_per_s(row: Match) -> float:
        """With some options, the header has another unit than the figures."""
        stated, counted = float(row["rate"]) * unit, int(row["size"]) * float(row["count"]) / 1000
        return counted if counted > 50 * stated > 0 and counted < 1000 else stated

    size, rate = _at_largest_size((int(row["size"]), gb_per_s(row)) for row in table.rows)
    titles = re.findall(r"(\w+)\s+BW\s+Test", table.own_preamble, re.I)
    figure = Throughput(
        tool=tool,
        size_bytes=size,
        gb_per_s=rate,
        nic=(table.stated(r"\bDevice\s*:\s*([\w.-]{1,64})") or "").lower() or None,
        is_both_ways="bidirectional" in map(str.lower, titles[-1:]),
    )
    return Fragment(throughputs=(figure,))


def _perftest_json(tool: str, table: _PrintedTable) -> Fragment:
    """It gives no unit for the rate, but does give the millions of messages in a second."""
    size = int(table.heading["size"])
    figure = Throughput(
        tool=tool,
        size_bytes=size,
        gb_per_s=min(size * float(table.rows[0]["rate"]) / 1000, 1e6),
        nic=(table.stated(r'\bDevice"?\s*:\s*"([\w.-]{1,64})') or "").lower() or None,
        is_both_ways="bidirectional" in table.before.lower(),
    )
    return Fragment(throughputs=(figure,))


def _perftest_latency(tool: str, table: _PrintedTable) -> Fragment:
    row = table.rows[0]
    figure = f"{float(row['time']):g} microseconds for {byte_size(int(row['size']))}"
    return Fragment(problems=(f"{tool} shows a latency of {figure}, which is not judged.",))


def _osu(tool: str, table: _PrintedTable) -> Fragment:
    rows = [(int(row["size"]), float(row["rate"]) / 1000) for row in table.rows]
    # Its sizes double, so any other row is of another table.
    rising = takewhile(lambda pair: pair[1][0] > pair[0][0], pairwise([(0, 0.0), *rows]))
    size, rate = _at_largest_size(row for _, row in rising)
    is_on_gpus = bool(table.stated(r"Buffer\s+on\s+(DEVICE|MANAGED)"))
    figure = Throughput(
        tool=tool,
        size_bytes=size,
        gb_per_s=rate,
        is_both_ways="directional" in (table.stated(r"#\s+OSU\s(.*)") or "").lower(),
        may_be_one_host=True,
    )
    if not is_on_gpus:
        return Fragment(throughputs=(figure,))
    return Fragment(gpus=(Gpu(index=0), Gpu(index=1)), throughputs=(figure,), is_hint=True)


def _bandwidth_test(tool: str, table: _PrintedTable) -> Fragment:
    run = re.split(r"Running\s+on", table.before, flags=re.I)[-1]
    names = dict(re.findall(r"\bDevice\s+([0-9]{1,3}):[ \t]+(.+)", run, re.I)) or {"0": ""}
    gpus = tuple(logged_gpu(int(index), name) for index, name in names.items())
    unit = 1 if table.heading["unit"].lower() == "gb" else 2**20 / 1e9
    row = max(table.rows, key=lambda row: int(row["size"]))
    size = int(row["size"])
    copies = (
        Measurement(
            test=Test.H2D if table.heading["source"].lower() == "host" else Test.D2H,
            gpus=(gpu.index,),
            size_bytes=None if size >= _LEAST_THAT_FILLS_PCIE else size,
            method=Method.ENGINE,
            issuer=gpu.index,
            pinned=table.heading["memory"].lower() == "pinned",
            status=Status.OK,
            gb_per_s=float(row["rate"]) * unit / len(gpus),
            caveat=f"{tool} gave only the sum of {len(gpus)} GPUs" if gpus[1:] else None,
            tool=tool,
        )
        for gpu in gpus
    )
    way = "to" if table.heading["source"].lower() == "host" else "from"
    said = f"{tool} copies {rate_text(float(row['rate']) * unit)} GB/s {way} the GPU."
    return Fragment(gpus=gpus, measurements=tuple(copies), problems=(said,), numbered_by=tool)


def _simple_p2p(tool: str, table: _PrintedTable) -> Fragment:
    names = {int(row[end]): row[f"{end}_name"] for row in table.rows for end in "ab"}
    access = {(int(row["a"]), int(row["b"])): row["access"].lower() == "yes" for row in table.rows}
    timed = spaced(rf"between GPU([0-9]{{1,3}}) and GPU([0-9]{{1,3}}): ({_FIGURE}) ?GB/s", re.I)
    copies = (
        Measurement(
            test=Test.P2P,
            gpus=(int(a), int(b)),
            method=Method.ENGINE,
            issuer=int(a),
            status=Status.OK,
            gb_per_s=float(rate),
            peer_access=True,
            verified=bool(spaced("Test passed", re.I).search(table.after)),
            tool=tool,
        )
        for a, b, rate in timed.findall(table.after)
        if (int(a), int(b)) in access and a != b
    )
    has_ended = spaced("Test (?:passed|failed)|waiving", re.I).search(table.after)
    return Fragment(
        gpus=tuple(logged_gpu(index, name) for index, name in names.items()),
        links=peer_links(access),
        measurements=tuple(copies),
        problems=tuple(f"{tool} copies {rate} GB/s." for _, _, rate in timed.findall(table.after)),
        unjudged=() if has_ended else (f"The run of {tool} stops early, as after a hang.",),
        numbered_by=tool,
    )


def _all_reduce_bench(tool: str, table: _PrintedTable) -> Fragment:
    whole = table.heading["gigabytes"] or "0", "g", "b"  # where the rows give no size

    def size(row: Match) -> int:
        figure, prefix, unit = row.group("size", "prefix", "unit") if row["size"] else whole
        return int(float(figure) * (1024 if "i" in unit else 1000) ** _POWERS[prefix.lower()])

    count = int(table.heading["ranks"] or table.heading["count"])
    limits.check_device_count(count)
    if count < 2:
        return Fragment(unjudged=("A collective on one GPU crosses no link.",))
    figures = [
        Measurement(
            test=Test.ALLREDUCE,
            gpus=tuple(range(count)),
            size_bytes=size(row),
            status=Status.OK,
            gb_per_s=float(row["rate"]),
            tool=tool,
        )
        for row in table.rows
    ]
    return of_unplaced_ranks(figures, table.stated(r"Properties\(name='([^']+)") or "")


_PERFTEST = r"#bytes #iterations "
_TOOLS = (
    _Tool(
        "perftest",
        _PERFTEST + r"BW peak\[[\w/]+\] BW average\[(?P<unit>Gb|Mi?B)/sec\].*",
        rf"{_SIZE} [0-9]+ {_FIGURE} (?P<rate>{_FIGURE}) (?P<count>[0-9]{{1,6}}\.[0-9]+)",
        _perftest,
    ),
    _Tool(
        "perftest",
        r'MsgSize"? ?: ?(?P<size>[1-9][0-9]{0,11})(?=[^}]{0,200}BW_average)',
        rf'MsgRate"? ?: ?(?P<rate>{_FIGURE})',
        _perftest_json,
    ),
    _Tool(
        "perftest",
        _PERFTEST + r"(?:t_min|t_avg)\[usec\].*",
        rf"{_SIZE} [0-9]+ (?:{_FIGURE} {_FIGURE} (?=[0-9]+\.))?(?P<time>{_FIGURE})",
        _perftest_latency,
    ),
    _Tool(
        "osu_bw",
        r"# Size (?:Bi-)?Bandwidth \(MB/s\).*",
        rf"{_SIZE} (?P<rate>[0-9]{{1,7}}\.[0-9]{{2}})(?: Pass)?$",
        _osu,
    ),
    _Tool(
        "bandwidthTest",
        r"(?P<source>Host(?= to Device)|Device(?= to Host)) to \w+ Bandwidth,[^(]{0,20}\(s\)"
        r"[\s\S]{1,200}?(?P<memory>PINNED|PAGEABLE) Memory"
        r"[\s\S]{1,300}?Bandwidth ?\((?P<unit>[GM]B)",
        rf"{_SIZE} (?P<rate>[0-9]{{1,6}}\.[0-9])$",
        _bandwidth_test,
    ),
    _Tool(
        "simpleP2P",
        r"support of peer to peer memory access",
        r"Peer access from (?P<a_name>.{1,96}?) \(GPU(?P<a>[0-9]{1,3})\) -> "
        r"(?P<b_name>.{1,96}?) \(GPU(?P<b>[0-9]{1,3})\) ?: (?P<access>Yes|No)",
        _simple_p2p,
    ),
    _Tool(
        "all_reduce_bench.py",
        r"average bandwidth of all_reduce (?:over (?P<ranks>[0-9]{1,6}) ranks|with a "
        rf"(?P<gigabytes>{_FIGURE})GB payload \([0-9]+ trials, (?P<count>[0-9]{{1,6}}) ranks)",
        rf"(?:(?<![\w.])(?P<size>{_FIGURE})(?P<prefix>[KMG]?)(?P<unit>i?B)|busbw:) "
        rf"(?P<rate>{_FIGURE}) ?GBps",
        _all_reduce_bench,
    ),
)
