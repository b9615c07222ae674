"""Finds nvidia-smi's device-by-device tables in a text, and splits them into cells.

Pastes lose tabs, gain prefixes and get wrapped or joined, so nothing here relies on columns or
on the start of a line. A table is anchored at its first row, the only one that reads `GPUn X`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gputopo.errors import ParseError
from gputopo.reading import limits
from gputopo.sources.text.tables import error_at

RECAPTURE = "Save it whole with `nvidia-smi topo -m > topo.txt`."
PEER_STATUSES = ("OK", "CNS", "GNS", "TNS", "NS", "DR", "U")

_LINK = r"NV[0-9]{1,2}|PIX|PXB|PHB|NODE|SYS|SOC"
_CELL = rf"{_LINK}|X|{'|'.join(PEER_STATUSES)}"
_WHOLE_CELL = re.compile(_CELL, re.I)
_FUSED_CELLS = re.compile(rf"(?:{_LINK}){{2,8}}", re.I)
_FUSED_TO_CPUS = re.compile(r"(PIX|PXB|PHB|NODE|SYS|SOC)[0-9][0-9,-]*", re.I)
_ONE_LINK = re.compile(_LINK, re.I)
_TOKEN = re.compile(r"\S+")
_FIRST_ROW = re.compile(r"(?<![A-Za-z0-9_])(GPU[0-9]{1,4})[ \t]+X(?!\S)", re.I)
_ROW = re.compile(
    rf"(?<![A-Za-z0-9_])(?!(?:{_CELL})\s)([A-Za-z][\w.-]{{0,40}})[ \t]+"
    rf"(?=(?:{_LINK})|(?:{_CELL})(?!\S))",
    re.I,
)
_GPU = re.compile(r"GPU[0-9]{1,4}", re.I)
_FUSED_NAMES = re.compile(r"(?<=[0-9])(?=GPU|NIC|CPU|mlx[0-9])", re.I)
_DEVICE_NAME = re.compile(r"[A-Za-z][\w.-]{0,40}")
_TRAILING_HEADING = re.compile(r"\b(?:(GPU\s+NUMA(?:\s+ID)?)|(CPU)|(NUMA))(?:\s*Affinity)?\b", re.I)
_WRAPPED_HEADER = re.compile(r"[ \t]*(?:GPU|NIC|CPU|NUMA|Affinity|ID\b|mlx)", re.I)
_HEADER_ALONE = re.compile(r"\bGPU0\s+(?:GPU1\s+GPU2|(?:\S{1,40}\s+){0,64}CPU Affinity)", re.I)
_EARLIER_COLUMNS = re.compile(r"(?:\bGPU[0-9]{1,4}[ \t]+)+$", re.I)
_CUT_COLUMNS = re.compile(r"\.\.\.|…")
_CUT_ROWS = re.compile(r"^[ \t]*(?:\.\.\.|…)", re.M)
_ROCM_TABLE = re.compile(r"between two GPUs", re.I)
_TABLE_RULING = re.compile(r"[|*`\"'\u2500-\u257f]")
_SPACED_GPU = re.compile(r"\bGPU (?=[0-9]{1,4}\s)", re.I)
_MOST_LINES_ABOVE_FIRST_ROW = 12


@dataclass
class GridRow:
    name: str
    position: int
    cells: list[str] = field(default_factory=list)
    fused: set[int] = field(default_factory=set)  # cells that had run into a neighbour
    tail: str = ""  # the line from its last cell on
    stopped_at: str | None = None  # the first word that is not a cell


@dataclass
class Grid:
    text: str
    devices: list[str]  # the header's columns, GPUs first
    trailing: list[str]  # `cpu`, `numa` and `gpu_numa`, in the header's order
    has_header: bool
    is_cut: bool  # its header has dots in the place of columns
    rows: dict[str, GridRow]
    position: int
    before: str  # the text since the previous table
    after: str  # the text up to the next one

    @property
    def gpus(self) -> list[str]:
        return [name for name in self.devices if _GPU.fullmatch(name)]

    def error(self, cause: str, row: GridRow | None = None) -> ParseError:
        return error_at(self.text, row.position if row else self.position, cause, RECAPTURE)


def find_grids(text: str) -> Iterator[Grid]:
    text = _SPACED_GPU.sub("GPU", _TABLE_RULING.sub(" ", text))
    anchors = list(_FIRST_ROW.finditer(text))
    starts = [0] + [anchor.end() for anchor in anchors]
    ends = [anchor.start() for anchor in anchors[1:]] + [len(text)]
    grids = (_grid(text, *bounds) for bounds in zip(anchors, starts, ends, strict=False))
    found = False
    for grid in filter(None, grids):
        found = True
        yield grid
    if not found and (header := _HEADER_ALONE.search(text)) and not _ROCM_TABLE.search(text):
        raise error_at(
            text, header.start(), "the matrix has a header, but its first row is missing", RECAPTURE
        )


def _grid(text: str, anchor: re.Match[str], start: int, end: int) -> Grid | None:
    before = text[start : anchor.start()]
    rows = _rows(text, anchor.start(), end)
    first_row = rows.get(_canonical(anchor[1]))
    if first_row is None:
        return None
    header = _header(before, anchor[1])
    earlier = _GPU.match(header or "") if len(first_row.cells) > 1 else None
    if earlier and _canonical(earlier[0]) != first_row.name:
        cause = f"the matrix has a column for {_canonical(earlier[0])}, but no row with an X there"
        raise error_at(text, anchor.start(), cause, RECAPTURE)
    if header and (dots := _CUT_COLUMNS.search(header)) and _GPU.search(header, dots.end()):
        raise error_at(text, anchor.start(), "GPU columns are cut from the matrix", RECAPTURE)
    devices, trailing = _columns(header or "")
    has_header = devices[:1] == [first_row.name] and (len(devices) > 1 or len(first_row.cells) == 1)
    if len(first_row.cells) == 1 and len(devices) <= 1 and not trailing:
        return None  # prose, such as "GPU0 x 2"
    if not has_header:
        devices, trailing = list(rows), []
        if devices[0] != first_row.name or len(devices) != len(first_row.cells):
            raise error_at(
                text, anchor.start(), "the matrix has no header, and is not square", RECAPTURE
            )
    limits.check_device_count(len(devices))
    if len(set(devices)) < len(devices):
        raise error_at(text, anchor.start(), "the matrix's header names a device twice", RECAPTURE)
    after = text[anchor.end() : end]
    # Dots at the end of the header stand for the affinities, unless rows are cut too.
    has_dots = re.search(r"(?:\.\.\.|…)[\s.…]*(\w)?", header or "") if has_header else None
    is_cut = has_dots is not None and bool(has_dots[1] or _CUT_ROWS.search(after))
    return Grid(text, devices, trailing, has_header, is_cut, rows, anchor.start(), before, after)


def _header(before: str, first_gpu: str) -> str | None:
    lines = before.rsplit("\n", _MOST_LINES_ABOVE_FIRST_ROW + 1)[-_MOST_LINES_ABOVE_FIRST_ROW - 1 :]
    for number in reversed(range(len(lines))):
        mentions = list(re.finditer(rf"{first_gpu}(?![0-9])", lines[number], re.I))
        if mentions:
            wrapped = [line for line in lines[number + 1 :] if _WRAPPED_HEADER.match(line)]
            start = mentions[-1].start()
            if earlier := _EARLIER_COLUMNS.search(lines[number][max(0, start - 200) : start]):
                start -= len(earlier[0])
            return " ".join([lines[number][start:], *wrapped])
    return None


def _columns(header: str) -> tuple[list[str], list[str]]:
    header = _FUSED_NAMES.sub(" ", header)
    headings = list(_TRAILING_HEADING.finditer(header))
    names = header[: headings[0].start() if headings else None].split()
    devices = []
    for name in names:
        if not _DEVICE_NAME.fullmatch(name):
            break
        devices.append(_canonical(name))
    trailing = ["gpu_numa" if each[1] else "cpu" if each[2] else "numa" for each in headings]
    return devices, list(dict.fromkeys(trailing))


def _canonical(name: str) -> str:
    if numbered := re.fullmatch(r"(GPU|NIC)([0-9]{1,4})", name, re.I):
        return f"{numbered[1].upper()}{int(numbered[2])}"
    return name.lower() if name.lower().startswith("mlx") else name


def _rows(text: str, start: int, end: int) -> dict[str, GridRow]:
    legend = re.compile(r"Legend", re.I).search(text, start, end)
    end = legend.start() if legend else end
    labels = list(_ROW.finditer(text, start, end))
    labels = [label for label in labels if not _is_damaged_cell(label[1])]
    ends = [label.start() for label in labels[1:]] + [end]
    rows: dict[str, GridRow] = {}
    for label, row_end in zip(labels, ends, strict=False):
        name = _canonical(label[1])
        row = _row(name, label.start(), text[label.end() : row_end])
        first = rows.setdefault(name, row)
        if _GPU.fullmatch(name) and len(row.cells) == len(first.cells) and row.cells != first.cells:
            raise error_at(text, row.position, f"the matrix has two rows for {name}", RECAPTURE)
    return rows


def _is_damaged_cell(word: str) -> bool:
    """A device's name has a number in it, and is not made of cells."""
    return not any(map(str.isdigit, word)) or _ONE_LINK.match(word) is not None


def _row(name: str, position: int, body: str) -> GridRow:
    row = GridRow(name, position)
    last_cell = 0
    # Cells are followed across lines, since a terminal may have wrapped the row.
    for token in _TOKEN.finditer(body):
        word = token[0].upper()
        if _WHOLE_CELL.fullmatch(word):
            row.cells.append(word)
        elif _FUSED_CELLS.fullmatch(word):
            parts = _ONE_LINK.findall(word)
            row.fused.update(range(len(row.cells), len(row.cells) + len(parts)))
            row.cells += parts
        elif fused := _FUSED_TO_CPUS.fullmatch(word):
            row.fused.add(len(row.cells))
            row.cells.append(fused[1])
        else:
            if "\n" not in body[last_cell : token.start()]:
                row.stopped_at = token[0]
            break
        last_cell = token.start()
    row.tail = body[last_cell:].partition("\n")[0]
    return row
