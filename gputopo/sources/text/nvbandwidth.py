"""Reads nvbandwidth's results, as text or JSON."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

import msgspec

from gputopo.errors import ParseError
from gputopo.prose import counted
from gputopo.reading import limits
from gputopo.reading.devices import Gpu
from gputopo.reading.measurement import Measurement, Method, Status, Test
from gputopo.sources.text.fragment import Fragment, logged_gpu, peer_links, runs, spans_hosts
from gputopo.sources.text.tables import json_values, table_after

_TOOL = "nvbandwidth"
_AGAIN = "Give the whole output of one run of nvbandwidth."
_BANNER = re.compile(r"nvbandwidth Version", re.I)
_JSON_KEY = re.compile(r'"nvbandwidth"\s*:\s*\{', re.I)
_JSON = re.compile(r'\{(?=\s*"nvbandwidth"\s*:\s*\{)', re.I)
_CASE = re.compile(r"\b(Running|Waiving) +(\w{1,60}_(?:ce|sm))\.", re.I)
_SUM = re.compile(r"\bSUM +(\w{1,60}_(?:ce|sm))\b", re.I)
_TITLE = re.compile(r"[CG]PU\(row\) *(<?->?) *GPU\(column\)", re.I)
_DEVICE = re.compile(r"\bDevice +([0-9]{1,4}: .{1,250})", re.I)
_DESCRIPTION = re.compile(r"([0-9]{1,4}): ([^(]*)(?:\(([0-9a-f:.]+)\)(?:: \((\S+)\))?)?", re.I)
_PROCESS = re.compile(r"\bProcess [0-9]+ \(([^\s)]{1,255})\): device", re.I)
_BUFFER = re.compile(r"nvbandwidth\b.{0,200}? (?:-b|--bufferSize)[ =]*([1-9][0-9]{0,5})\b", re.I)
_FIGURE = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,20})?")
_PEER_CASE = re.compile(r"device_to_device_(?:memcpy_(read|write)_(?:ce|sm)|latency_sm)")
_HOST_CASES = {
    "host_to_device_memcpy_ce": Test.H2D,
    "host_to_device_memcpy_sm": Test.H2D,
    "device_to_host_memcpy_ce": Test.D2H,
    "device_to_host_memcpy_sm": Test.D2H,
    "host_device_latency_sm": Test.LATENCY,
}
_MOST_GPUS_ON_A_HOST = 64


class _Testcase(msgspec.Struct):
    name: str
    status: str = "passed"
    bandwidth_description: str = ""
    bandwidth_matrix: list[list[str | float]] = []

    def __post_init__(self) -> None:
        self.name, self.status = self.name.strip().lower(), self.status.strip().lower()


class _Results(msgspec.Struct):
    testcases: list[_Testcase] = []
    devices: list[str] = msgspec.field(name="gpu device list", default=[])


class _MatrixCell(NamedTuple):
    gpus: tuple[int, ...]  # source first
    figure: float | None


def read(text: str) -> Iterator[Fragment]:
    is_text = bool(_CASE.search(text) or _SUM.search(text))
    if not is_text and not _JSON_KEY.search(text):
        return
    # Only an echoed command gives the size. The default is enough to fill any link.
    sizes = {int(mebibytes) * 2**20 for mebibytes in _BUFFER.findall(text)}
    size = min(sizes, default=None)
    for value in json_values(text, _JSON_KEY, _JSON, _AGAIN):
        try:
            results = msgspec.convert(value.get(_TOOL), _Results)
        except msgspec.ValidationError as error:
            raise ParseError(f"nvbandwidth's JSON is damaged ({error})", _AGAIN) from None
        yield _fragment(results, [], size)
    for start, end in runs(text, _BANNER) if is_text else ():
        if cases := list(_text_cases(text, start, end)):
            results = _Results(cases, _DEVICE.findall(text, start, end))
            yield _fragment(results, _PROCESS.findall(text, start, end), size)


def _text_cases(text: str, start: int, end: int) -> Iterator[_Testcase]:
    """A test is named above its table and below it, and a paste may have only one of the two."""
    marks = sorted(
        chain(_CASE.finditer(text, start, end), _SUM.finditer(text, start, end)),
        key=lambda mark: mark.start(),
    )
    for n, mark in enumerate(marks):
        above = marks[n - 1] if n else None
        if mark.re is _CASE:
            name, span = mark[2], (mark.end(), marks[n + 1].start() if n + 1 < len(marks) else end)
            if mark[1].lower() == "waiving":
                yield _Testcase(name, "waived")
            else:
                yield _text_case(name.lower(), _TITLE.search(text, *span))
        elif above is None or above.re is _SUM or above[2].lower() != mark[1].lower():
            titles = list(_TITLE.finditer(text, above.end() if above else start, mark.start()))
            if titles:
                yield _text_case(mark[1].lower(), titles[-1])


def _text_case(name: str, title: re.Match[str] | None) -> _Testcase:
    if not _is_read(name):
        return _Testcase(name)
    if title is None:
        return _Testcase(name, "unfinished")
    rows = ["0"] if name in _HOST_CASES else []
    table = table_after(title, r"[0-9]{1,4}", r"N/A|[0-9]{1,9}\.[0-9]{2}", _AGAIN, rows)
    if table.columns != [str(n) for n in range(len(table.columns))]:
        raise ParseError(f"the header of {name} is damaged", _AGAIN)
    return _Testcase(name, "passed", title[0], [[*row] for row in table.rows])


def _is_read(name: str) -> bool:
    return name in _HOST_CASES or _PEER_CASE.fullmatch(name) is not None


def _fragment(results: _Results, hosts: Sequence[str], size: int | None) -> Fragment:
    devices = [found for each in results.devices if (found := _DESCRIPTION.match(each))]
    hosts = list(dict.fromkeys([*hosts, *(found[4] for found in devices if found[4])]))
    is_one_host = len(hosts) < 2
    named = [
        logged_gpu(int(found[1]), found[2], found[3] or "")
        if is_one_host
        else logged_gpu(position, found[2])
        for position, found in enumerate(devices)
    ]
    gpus = {gpu.index: gpu for gpu in named}
    measurements, access, unread = [], {}, 0
    unjudged = [] if is_one_host else [spans_hosts(len(hosts))]
    is_waived = False
    for case in results.testcases:
        name, status = case.name, case.status
        if status == "waived":
            is_waived |= _PEER_CASE.fullmatch(name) is not None
        elif status != "passed":
            unjudged.append(f"The nvbandwidth test {name[:60]} did not finish. Run it again.")
        elif not _is_read(name):
            unread += 1
        else:
            for cell in _cells(case):
                gpus |= {index: Gpu(index=index) for index in cell.gpus if index not in gpus}
                if len(cell.gpus) == 2:
                    access[cell.gpus[0], cell.gpus[1]] = cell.figure is not None
                if cell.figure is not None:
                    measurements.append(_measurement(name, cell.gpus, cell.figure, size))
    limits.check_device_count(len(gpus))
    if is_waived and not access and len(gpus) <= _MOST_GPUS_ON_A_HOST:
        access = dict.fromkeys(combinations(gpus, 2), False)  # it waives for want of any peers
    if not measurements and not unjudged:
        unjudged.append(
            "The nvbandwidth log has no one-way copy: its tests were waived or are of other kinds. "
            "Run nvbandwidth without -t."
        )
    note = f"Not read: {counted(unread, 'nvbandwidth test')} of several copies at once, or local."
    return Fragment(
        gpus=tuple(gpus.values()),
        links=peer_links(access),
        measurements=tuple(measurements),
        problems=(note,) if unread else (),
        unjudged=tuple(unjudged),
        numbered_by=_TOOL,
        hosts=tuple(hosts),
    )


def _cells(case: _Testcase) -> Iterator[_MatrixCell]:
    is_host = case.name in _HOST_CASES
    matrix = case.bandwidth_matrix
    width = len(matrix[0]) if matrix else 0
    limits.check_device_count(width)
    if len(matrix) != (1 if is_host else width) or any(len(row) != width for row in matrix):
        raise ParseError(f"the matrix of {case.name} is truncated or damaged", _AGAIN)
    is_reversed = "<- " in case.bandwidth_description
    for a, row in enumerate(matrix):
        for b, cell in enumerate(map(str, row)):
            if cell.upper() != "N/A" and not _FIGURE.fullmatch(cell):
                raise ParseError(f"{case.name} has the unknown cell {cell!r:.24}", _AGAIN)
            # Early versions print zero where later ones print N/A.
            figure = None if cell.upper() == "N/A" else float(cell) or None
            if is_host or a != b:
                yield _MatrixCell((b,) if is_host else (b, a) if is_reversed else (a, b), figure)


def _measurement(name: str, gpus: tuple[int, ...], figure: float, size: int | None) -> Measurement:
    is_latency = "latency" in name
    return Measurement(
        test=Test.LATENCY if is_latency else _HOST_CASES.get(name, Test.P2P),
        gpus=gpus,
        size_bytes=None if is_latency else size,
        method=Method.ENGINE if name.endswith("_ce") else Method.KERNEL,
        issuer=gpus[-1] if "_read_" in name else gpus[0],
        pinned=True if len(gpus) == 1 else None,
        status=Status.OK,
        gb_per_s=None if is_latency else figure,
        seconds=figure / 1e9 if is_latency else None,
        peer_access=True if len(gpus) == 2 else None,
        tool=_TOOL,
    )
