"""Reads the logs of nccl-tests and rccl-tests."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.hardware.nccl import can_slow
from gputopo.prose import byte_size, listed, rate
from gputopo.reading import limits
from gputopo.reading.devices import Gpu, Vendor
from gputopo.reading.events import Event, EventKind
from gputopo.reading.measurement import COPY_TESTS, Measurement, Status, Test, bus_bytes
from gputopo.sources.text.fragment import Fragment, logged_gpu, of_unplaced_ranks

# Every line that says something has one of these.
_WORD_OF_A_LOG = re.compile(
    r"Rank |NCCL_|_perf|maxBytes|count +type|bounds|bandwidth|[0-9] +[0-9]+\.[0-9]+ +[0-9]+\.|"
    r"[0-9] +(?:float|half|double|u?int|bfloat|f8|fp8)",
    re.I,
)
_SOUND_ROW = re.compile(
    r"(?<!\S)(?P<size>[0-9]{1,15}) +[0-9]+ +(?P<what>[a-z]\w+ +[a-z]+) +-?[0-9]+ +[0-9.]+ +"
    r"[0-9.]+ +(?P<busbw>[0-9]{1,6}\.[0-9]+) +(?:0|N/A) +[0-9.]+ +[0-9.]+ +[0-9.]+ +(?:0|N/A) *$"
)
_RANK = re.compile(
    r"\bRank +([0-9]{1,6}) +(?:Group +([0-9]{1,6}) +)?Pid +[0-9]+ +on +(\S+) +"
    r"device +([0-9]{1,4}) +\[([^\]\s]{1,20})\](.*)",
    re.I,
)
_ROW = re.compile(
    r"(?<!\S)([0-9]{1,15}) +([0-9]{1,15}) +"
    r"(u?int(?:8|32|64)|half|float|double|bfloat16|(?:f8|fp8_)e[45]m[23]) +"
    r"(sum|prod|max|min|avg|mulsum|none|(?=[-0-9]))",
    re.I,
)
_PASS = re.compile(
    r"(?<!\S)([0-9]{1,12}(?:\.[0-9]{1,6})?(?:e\+[0-9]{2})?) +([0-9]{1,6}\.[0-9]{1,2}) +"
    r"([0-9]{1,6}\.[0-9]{1,2}) +(?![0-9]+\.[0-9]+(?!\S))(\S+)",
    re.I,
)
# A count of wrong values, which has an exponent from a million up; or else, in older versions, the
# largest error, which has a star if it is too large.
_CHECKED = re.compile(
    r"([0-9]{1,18})|([0-9.]+e\+(?:0[6-9]|[1-9][0-9]))|[0-9.]+e[-+][0-9]+(\*)?", re.I
)
_FAILED_CHECK = re.compile(r"Out of bounds values *: *[0-9]+ +FAILED", re.I)
_NAME = re.compile(r"(Collective test starting: *)?\b([a-z_]{1,20})_perf", re.I)
_SWEEP = re.compile(r"maxBytes +([0-9]{1,15}) +step: +([0-9]{1,15})\((factor|bytes)\)", re.I)
_REDUCED = re.compile(r"Reducing maxBytes to ([0-9]{1,15})", re.I)
_FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth", re.I)
_SETTING = re.compile(r"\b(NCCL_\w{1,40})(?:=[\"']?| set by environment to )([\w^]+)", re.I)
_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4}
_BYTES |= {"double": 8, "int64": 8, "uint64": 8}
_COLLECTIVES = {test.value: test for test in Test if test not in COPY_TESTS}
_MOST_BETWEEN_PASSES = 1.25
_ROUNDING = 0.005
_MOST_ROWS_KEPT = 2048
_NOTABLY_SLOWER = 0.95
_LONGEST_LINE = 4000
_MOST_RANKS_BY_RATIO = 64  # more have too nearly one ratio of busbw to algbw


class _RankLine(NamedTuple):
    number: int
    group: str | None
    host: str
    gpu: Gpu


class _Pass(NamedTuple):
    microseconds: float
    algbw: float
    busbw: float
    is_right: bool | None


@dataclass
class _SizeRow:
    size: int
    operation: str
    has_root: bool
    is_shared_out: bool  # its count of elements is one rank's share
    passes: list[_Pass] = field(default_factory=list)  # out of place, then in place

    @property
    def reduces(self) -> bool:
        return self.operation not in ("none", "")


@dataclass
class _Run:
    ranks: dict[int, _RankLine] = field(default_factory=dict)
    rows: list[_SizeRow] = field(default_factory=list)
    failed_check: bool = False
    announced: Test | None = None
    mentioned: Test | None = None  # as in a command line, which may be of another run
    has_redop_column: bool = True
    largest: int | None = None  # the size that the header promises
    next_size: Callable[[int], int] = lambda size: size
    settings: set[str] = field(default_factory=set)
    last_size: int | None = None  # also of a row that was not kept
    has_ended: bool = False


class Runs:
    """Reads them as the text passes. Of a soak test, it keeps only the rows that say more."""

    is_open = False  # each row has a sign

    def __init__(self) -> None:
        # What stands after one run's footer, such as a command line, belongs to the next.
        self._run, self._following = _Run(), _Run()
        self._exported: set[str] = set()
        self._fragments: dict[Fragment, None] = {}
        self._claims: list[tuple[int, int]] = []
        self._row_count = self._wrong_count = 0
        self._slowest: dict[object, float] = {}

    def feed(self, block: str, first_line: int) -> None:
        find_row, has_word = _SOUND_ROW.search, _WORD_OF_A_LOG.search
        for number, line in enumerate(block.replace("\t", " ").split("\n"), first_line):
            row = find_row(line) if self._row_count >= _MOST_ROWS_KEPT else None
            if row and not self._is_slowest_yet(row):
                self._run.last_size = int(row["size"])
            elif has_word(line):
                self._read_line(line[:_LONGEST_LINE], number)

    def finish(self) -> Iterator[Fragment]:
        self._end_run()
        claims = tuple(self._claims)
        for fragment in self._fragments:
            yield replace(fragment, claims=claims)
            claims = ()

    def _is_slowest_yet(self, row: re.Match[str]) -> bool:
        run = self._run
        key = (run.announced, len(run.ranks), *row.group("size", "what"))
        busbw = float(row["busbw"])
        if busbw >= self._slowest.get(key, math.inf) * _NOTABLY_SLOWER:
            return False
        self._slowest[key] = busbw
        return True

    def _end_run(self) -> None:
        run = self._run
        is_repeat = run.has_ended and not run.rows
        if run.ranks and not is_repeat:
            self._fragments[_fragment(run)] = None
        elif any(row.passes for row in run.rows):
            self._fragments[_without_header(run)] = None
        self._run, self._following = self._following, _Run()

    def _read_line(self, line: str, line_number: int) -> None:
        run = self._run
        if found := _RANK.search(line):
            number, group, host, device, address, name = found.groups()
            if run.last_size is not None or run.has_ended or int(number) in run.ranks:
                self._end_run()
            self._run.settings |= self._exported
            gpu = logged_gpu(int(device), name, address)
            self._run.ranks[int(number)] = _RankLine(int(number), group, host, gpu)
            return
        if run.has_ended and _ROW.search(line):  # of another run, whose header was cut
            self._end_run()
            run = self._run
        assignments = ((name.upper(), value) for name, value in _SETTING.findall(line))
        settings = {name for name, value in assignments if can_slow(name, value)}
        self._exported |= settings if "export " in line.lower() else set()
        (self._following if run.has_ended else run).settings |= settings
        _read_header(line, self._following if run.rows or run.ranks else run)
        if reduced := _REDUCED.search(line):
            run.largest = int(reduced[1])
        if re.search(r"\bsize +count +type", line, re.I):
            run.has_redop_column = "redop" in line.lower()
        if _FAILED_CHECK.search(line) and run.rows and not run.has_ended:
            run.failed_check = True
            self._claims.append((line_number, line_number))
        run.has_ended |= run.last_size is not None and bool(_FOOTER.search(line))
        count = len(run.rows)
        _read_figures(line, run.rows)
        if len(run.rows) > count:
            self._row_count += 1
            run.last_size = run.rows[-1].size
            is_wrong = any(each.is_right is False for each in run.rows[-1].passes)
            if is_wrong:
                self._wrong_count += 1
            if is_wrong and self._wrong_count > _MOST_ROWS_KEPT:
                del run.rows[-1]


def _read_header(line: str, run: _Run) -> None:
    for banner, name in _NAME.findall(line) if "_perf" in line.lower() else ():
        if test := _COLLECTIVES.get(name.lower().replace("_", "")):
            run.announced, run.mentioned = test if banner else run.announced, test
    if sweep := _SWEEP.search(line):
        step, is_factor = int(sweep[2]), sweep[3].lower() == "factor"
        run.largest = int(sweep[1])
        run.next_size = lambda size: size * step if is_factor else size + step


def _read_figures(line: str, rows: list[_SizeRow]) -> None:
    """NCCL's debug lines can break into a row, whose figures then follow on a later line."""
    start = _ROW.search(line)
    passes = list(_PASS.finditer(line, start.end() if start else 0))
    if start:
        size, count, element, operation = start.groups()
        root = line[start.end() : passes[0].start() if passes else None].split()[:1]
        rows.append(
            _SizeRow(
                int(size),
                operation=operation.lower(),
                has_root="".join(root).isdecimal(),
                is_shared_out=int(size) != int(count) * _BYTES.get(element.lower(), 1),
            )
        )
    for each in passes[: 2 - len(rows[-1].passes)] if rows else ():
        check = _CHECKED.fullmatch(each[4])
        is_right = None if check is None else not (int(check[1] or 0) or check[2] or check[3])
        rows[-1].passes.append(_Pass(float(each[1]), float(each[2]), float(each[3]), is_right))


def _fragment(run: _Run) -> Fragment:
    caveat = f"the run set {listed(sorted(run.settings))}" if run.settings else None
    ranks = [run.ranks[number] for number in sorted(run.ranks)]
    hosts = tuple(dict.fromkeys(rank.host for rank in ranks))
    tool = "rccl-tests" if ranks[0].gpu.vendor == Vendor.AMD else "nccl-tests"
    rows = [row for row in run.rows if row.passes]
    test, guess = _collective(run, rows)
    doubts = [_doubt(ranks, rows, test)]
    is_wrong = run.failed_check or any(p.is_right is False for row in rows for p in row.passes)
    if len(hosts) > 1 and len(ranks) > limits.MAX_DEVICES:
        peak = rate(max((row.passes[0].busbw for row in rows), default=None))
        text = f"The {tool} run of {len(ranks)} ranks found wrong values."
        return Fragment(
            output=tool,
            events=(Event(kind=EventKind.WRONG_DATA, text=text),) if is_wrong else (),
            unjudged=(f"{len(ranks)} ranks on {len(hosts)} hosts peak at {peak} GB/s in {test}.",),
            numbered_by=tool,
            hosts=hosts,
        )
    gpus = _gpus(ranks)
    indices = tuple(gpu.index for gpu in gpus)
    measurements = [
        _measurement(row, test, indices, tool, caveat, run.failed_check and row is rows[-1])
        for row in (rows if len(gpus) > 1 else ())
    ]
    if doubts[0]:
        corrupt = Measurement(test=test, gpus=indices, status=Status.CORRUPT, tool=tool)
        measurements = [corrupt] if is_wrong else []
    return Fragment(
        output=tool,
        gpus=gpus,
        measurements=tuple(measurements),
        problems=(guess,) if guess else (),
        unjudged=tuple(filter(None, [*doubts, _early_stop(run, rows)])),
        numbered_by=tool,
        hosts=hosts,
    )


def _without_header(run: _Run) -> Fragment:
    """Rows alone still show how many ranks there were, in the ratio of busbw to algbw."""
    rows = [row for row in run.rows if row.passes]
    test, _ = _collective(run, rows)
    fastest = max((row.passes[0] for row in rows), key=lambda each: each.busbw)
    counts = [
        count
        for count in range(2, 2 * _MOST_RANKS_BY_RATIO)
        if abs(bus_bytes(test, fastest.algbw, count) - fastest.busbw) <= 3 * _ROUNDING
    ]
    if len(counts) == 1 and counts[0] <= _MOST_RANKS_BY_RATIO:
        gpus = tuple(range(counts[0]))
        failed = rows[-1] if run.failed_check else None
        return of_unplaced_ranks(
            [_measurement(row, test, gpus, "nccl-tests", None, row is failed) for row in rows]
        )
    is_wrong = run.failed_check or any(p.is_right is False for row in rows for p in row.passes)
    wrong = Event(kind=EventKind.WRONG_DATA, text="A run of nccl-tests found wrong values.")
    reason = (
        f"The rows of nccl-tests peak at {rate(fastest.busbw)} GB/s, but the log has no `Rank` "
        "lines, which name its GPUs. Give all of it."
    )
    return Fragment(events=(wrong,) if is_wrong else (), unjudged=(reason,))


def _early_stop(run: _Run, rows: Sequence[_SizeRow]) -> str | None:
    last = rows[-1].size if rows and rows[-1] is not run.rows[-1] else run.last_size
    if run.has_ended or not rows or run.largest is None or last is None:
        return None
    if not last < run.next_size(last) <= run.largest:
        return None
    return (
        f"The run stops early: its header promises {byte_size(run.largest)}, and it ends at "
        f"{byte_size(last)} with no footer, as after a hang. Give the whole log."
    )


def _collective(run: _Run, rows: Sequence[_SizeRow]) -> tuple[Test, str | None]:
    """With a note if it is a guess. Older versions do not print the name."""
    if run.announced or not rows:
        return run.announced or run.mentioned or Test.ALLREDUCE, None
    likeliest, *others = fitting = _fitting(run, max(rows, key=lambda row: row.passes[0].busbw))
    if run.mentioned in fitting:
        return run.mentioned or likeliest, None
    note = f"The log does not name its collective, and is read as {likeliest}."
    return likeliest, note if others and likeliest != Test.ALLREDUCE else None


def _fitting(run: _Run, row: _SizeRow) -> list[Test]:
    """The collectives that print such a row, the likeliest first."""
    first, last = row.passes[0], row.passes[-1]
    # Only sendrecv and alltoall leave the in-place pass unchecked.
    skips_check = first.is_right is not None and last.is_right is None and len(row.passes) > 1
    if row.has_root and row.is_shared_out:
        return [Test.GATHER, Test.SCATTER]
    if row.has_root:
        return [Test.REDUCE if row.reduces else Test.BROADCAST]
    if row.reduces and row.is_shared_out:
        return [Test.REDUCESCATTER]
    if row.reduces:
        has_no_bus_factor = len(run.ranks) > 2 and first.busbw == first.algbw > 0.1
        is_sendrecv = has_no_bus_factor or skips_check
        return [Test.SENDRECV] if is_sendrecv else [Test.ALLREDUCE, Test.SENDRECV]
    if not row.is_shared_out:
        return [Test.SENDRECV]
    # Before 2.13, a collective had only the columns that it needs, and alltoall an empty redop.
    if skips_check or (run.has_redop_column and row.operation == ""):
        return [Test.ALLTOALL]
    return [Test.ALLGATHER, Test.ALLTOALL, Test.HYPERCUBE]


def _gpus(ranks: Sequence[_RankLine]) -> tuple[Gpu, ...]:
    """Where each process sees only its own GPU, or hosts repeat them, devices have no numbers."""
    if len({rank.gpu.index for rank in ranks}) == len(ranks):
        return tuple(rank.gpu for rank in ranks)
    is_one_host = len({rank.host for rank in ranks}) == 1
    return tuple(
        Gpu(
            index=r.number,
            vendor=r.gpu.vendor,
            name=r.gpu.name,
            pci=r.gpu.pci if is_one_host else None,
        )
        for r in ranks
    )


def _doubt(ranks: Sequence[_RankLine], rows: Sequence[_SizeRow], test: Test) -> str | None:
    per_host = Counter(rank.host for rank in ranks)
    again = "Give the whole log of `all_reduce_perf -b 8 -e 1G -f 2 -g N` on one node."
    if len(per_host) > 1:
        peak = rate(max((row.passes[0].busbw for row in rows), default=None))
        again = f"Its {test} peaks at {peak} GB/s. " if rows else ""
        again += "Give the whole log of one group, with as many ranks on each host."
    if not rows:
        return f"The log has no row of results. {again}"
    if len(ranks) == 1:
        return f"A collective on one GPU crosses no link. {again}"
    if len({rank.group for rank in ranks}) > 1:
        return f"The log's ranks ran in several groups. {again}"
    addresses = [(rank.host, rank.gpu.pci) for rank in ranks if rank.gpu.pci]
    if len(set(addresses)) < len(addresses):
        return f"The log's ranks repeat a PCI address, so it may span hosts. {again}"
    # The ratio of busbw to algbw tells how many ranks there were.
    fastest = max((row.passes[0] for row in rows), key=lambda each: each.busbw)
    most = bus_bytes(Test.ALLREDUCE, fastest.algbw + _ROUNDING, len(ranks)) * 1.002 + _ROUNDING
    if ranks[-1].number != len(ranks) - 1 or (test == Test.ALLREDUCE and fastest.busbw > most):
        more = "more " if len(per_host) > 1 else ""
        return f"Some of the log's `Rank` lines are missing, so it may span {more}hosts. {again}"
    if len(set(per_host.values())) > 1:
        return f"The log's hosts have unequal numbers of ranks. {again}"
    return None


def _measurement(
    row: _SizeRow,
    test: Test,
    gpus: tuple[int, ...],
    tool: str,
    caveat: str | None,
    failed_check: bool,
) -> Measurement:
    first = row.passes[0]
    is_wrong = failed_check or any(each.is_right is False for each in row.passes)
    is_unsteady = row.passes[-1].busbw > _MOST_BETWEEN_PASSES * first.busbw + 2 * _ROUNDING
    return Measurement(
        test=test,
        gpus=gpus,
        size_bytes=row.size,
        status=Status.CORRUPT if is_wrong else Status.OK,
        gb_per_s=first.busbw,
        algbw_gb_per_s=first.algbw,
        seconds=first.microseconds / 1e6,
        verified=any(each.is_right for each in row.passes) and not is_wrong,
        caveat=caveat or ("the in-place pass was much faster" if is_unsteady else None),
        tool=tool,
    )
