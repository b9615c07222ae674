"""Reads `nvidia-smi topo -m`, and the tables of the same shape: `topo -mp` and `topo -p2p`.

Damage to the cells between GPUs is an error that names the line. That covers cells that are
missing, unknown or asymmetric, two different rows for one GPU, and GPU columns replaced by dots.
Three or more rows that each show one `NV` label, though not the same one, are not damaged: behind a
switch, each row can show its own GPU's links.

Lesser damage gets a note. Where cells have run together, the pair's cell in the other GPU's row is
used. A NIC's paths are unknown if its cells are missing or asymmetric, and so are affinities that
are run together, cut short or ambiguous. GPU numbers may be skipped, and other columns may be
replaced by dots.

A matrix does not say whether links go through a switch. They do when a GPU's labels add up to more
links than it has, or when one label shows more links than that model gives a peer without a switch.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

from msgspec.structs import replace

from gputopo.errors import ParseError
from gputopo.prose import listed, named
from gputopo.reading import ranges
from gputopo.reading.devices import FarEnd, Gpu, Nic, NvLinkPort, NvLinks
from gputopo.reading.links import Link, LinkKind
from gputopo.sources.text.fragment import Fragment
from gputopo.sources.text.grid import PEER_STATUSES, Grid, GridRow, find_grids

_ECHOED_COMMAND = re.compile(r"\btopo +--?(\w+)(?:[ =]+([a-z])[rwnap]{0,4}\b)?", re.IGNORECASE)
_PCIE_ONLY_FLAGS = ("mp", "matrix_pci")
_NIC_LEGEND_ENTRY = re.compile(r"\b(NIC[0-9]{1,4}): +([\w.-]{1,64})", re.IGNORECASE)
_LEGEND_ENTRY = re.compile(r"\b(NODE|PIX|NV#) *=", re.IGNORECASE)
_PEER_FIELDS = {"r": "peer_access", "w": "peer_access", "n": "nvlink_peer_access"}
_NOT_AVAILABLE = ("N/A", "NA", "-", "-1", "")
_VALUE = re.compile(r"[0-9][0-9,.…-]*|N/?A|-1?", re.IGNORECASE)
_LIST_WITH_SPACES = re.compile(r"(?<=[0-9]), (?=[0-9])")
_ELLIPSIS = re.compile(r"(?<!\S)(?:\.\.\.|…)(?!\S)")
# Once tabs are spaces, a value starts 8 columns after the last cell, and 16 after an empty one.
_PAST_AN_EMPTY_COLUMN = 14


def read(text: str) -> Iterator[Fragment]:
    for grid in find_grids(text):
        commands = _ECHOED_COMMAND.findall(grid.before)
        flag, argument = (word.lower() for word in commands[-1]) if commands else ("", "")
        if any(cell in PEER_STATUSES for cell in grid.rows[grid.devices[0]].cells[1:2]):
            yield _peer_table(grid, _PEER_FIELDS.get(argument) if "p2p" in flag else None)
        else:
            yield _link_matrix(grid, hides_nvlink=flag in _PCIE_ONLY_FLAGS)


def _peer_table(grid: Grid, field: str | None) -> Fragment:
    """Only the echoed command tells which kind of access a table shows."""
    gpus = tuple(Gpu(index=_index(name)) for name in grid.gpus)
    rows = [grid.rows.get(name) for name in grid.gpus]
    table = [row.cells for row in rows if row and len(row.cells) == len(gpus)]
    links = []
    for a, b in combinations(range(len(gpus)), 2) if len(table) == len(gpus) else ():
        statuses = {table[a][b], table[b][a]}
        if field is None:
            if statuses == {"GNS"}:  # a GPU that supports no kind of access
                links.append(Link(ends=(gpus[a].node, gpus[b].node), peer_access=False))
            continue
        is_ok = None if "U" in statuses else statuses == {"OK"}
        links.append(
            Link(
                ends=(gpus[a].node, gpus[b].node),
                peer_access=is_ok if field == "peer_access" else None,
                nvlink_peer_access=is_ok if field == "nvlink_peer_access" else None,
            )
        )
    problem = (
        "A `topo -p2p` table was not used: it must be whole, and have the command line "
        "`nvidia-smi topo -p2p r` (or `w` or `n`) above it."
    )
    return Fragment(
        output="nvidia-smi topo -p2p",
        gpus=gpus,
        links=tuple(links),
        problems=() if links else (problem,),
        is_hint=True,
    )


def _link_matrix(grid: Grid, hides_nvlink: bool) -> Fragment:
    rows = _checked_gpu_rows(grid)
    shows_nvlink = any(cell.startswith("NV") for row in rows for cell in row.cells)
    # The command may only have been mentioned; the matrix and its legend outrank that.
    hides_nvlink = hides_nvlink and not shows_nvlink and "NV#" not in _legend(grid)
    links = [
        _link(a.name, b.name, _narrower(a.cells[j], b.cells[i]), None if hides_nvlink else False)
        for (i, a), (j, b) in combinations(enumerate(rows), 2)
    ]
    nic_links, nic_damage = _nic_links(grid, rows)
    gpus, affinity_damage = _gpus(grid, rows)
    if counts := _own_link_counts(rows):
        gpus = tuple(map(_with_links_to_a_switch, gpus, counts))
    problems = [*_doubts(grid, rows, hides_nvlink, shows_nvlink), *nic_damage, *affinity_damage]
    problems += _cuts(grid, rows)
    names = {node.upper(): name for node, name in _NIC_LEGEND_ENTRY.findall(grid.after)}
    nics = [
        Nic(node=node, name=names.get(node) if node.startswith("NIC") else node)
        for node in grid.devices[len(rows) :]
    ]
    return Fragment(
        output="nvidia-smi topo -mp" if hides_nvlink else "nvidia-smi topo -m",
        gpus=gpus,
        nics=tuple(nics),
        links=(*links, *nic_links),
        problems=tuple(problems),
        is_matrix=True,
    )


def _checked_gpu_rows(grid: Grid) -> list[GridRow]:
    """The verdict rests on the GPU-to-GPU block, so any damage there is an error."""
    names = grid.gpus
    if grid.devices[: len(names)] != names:
        raise grid.error("the matrix's header is damaged: the GPUs do not come first")
    rows = [grid.rows[name] for name in names if name in grid.rows]
    for row in rows:
        if len(row.cells) < len(names) and re.fullmatch(r"[A-Za-z][^.]*", row.stopped_at or ""):
            raise grid.error(f"row {row.name} has the unknown cell {row.stopped_at!r:.24}", row)
    if missing := [name for name in names if name not in grid.rows]:
        raise grid.error(f"the matrix is truncated: it has no row for {listed(missing)}")
    columns = set(names)
    for name, row in grid.rows.items():
        if re.fullmatch(r"GPU[0-9]+", name) and name not in columns and len(row.cells) > 1:
            raise grid.error(f"the matrix has a row for {name}, but no column", row)
    for position, row in enumerate(rows):
        block = row.cells[: len(rows)]
        if len(block) < len(rows):
            cause = f"row {row.name} ends after {len(block)} of its {len(rows)} GPU cells"
            raise grid.error(f"the matrix is truncated or damaged: {cause}", row)
        if block[position] != "X" or block.count("X") > 1:
            raise grid.error(f"row {row.name} does not have its one X in its own column", row)
        if bad := next((cell for cell in block if cell != "X" and not _is_path(cell)), None):
            raise grid.error(f"row {row.name} has the unknown cell {bad!r}", row)
        surplus = row.cells[len(grid.devices) :]
        if any(cell == "X" or cell.startswith("NV") for cell in surplus):
            raise grid.error(f"row {row.name} has more GPU cells than the header has GPUs", row)
    for (i, a), (j, b) in combinations(enumerate(() if _own_link_counts(rows) else rows), 2):
        if a.cells[j] != b.cells[i]:
            raise grid.error(
                f"the matrix is asymmetric: {a.name} to {b.name} is {a.cells[j]}, "
                f"but {b.name} to {a.name} is {b.cells[i]}",
                b,
            )
    return rows


def _own_link_counts(rows: Sequence[GridRow]) -> list[int]:
    """Behind a switch, each row shows its own GPU's links. Empty unless such rows differ."""
    labels = [set(row.cells[: len(rows)]) - {"X"} for row in rows]
    cells = [cell for each in labels for cell in each if cell.startswith("NV")]
    is_by_row = len(rows) > 2 and all(len(each) == 1 for each in labels) and len(cells) == len(rows)
    return [int(cell[2:]) for cell in cells] if is_by_row and len(set(cells)) > 1 else []


def _with_links_to_a_switch(gpu: Gpu, count: int) -> Gpu:
    ports = (NvLinkPort(number=n, active=True, far_end=FarEnd.SWITCH) for n in range(count))
    return replace(gpu, nvlinks=NvLinks(ports=tuple(ports)))


def _narrower(there: str, back: str) -> str:
    return there if there == back else min(there, back, key=lambda cell: int(cell[2:]))


def _cuts(grid: Grid, rows: Sequence[GridRow]) -> Iterator[str]:
    indices = [_index(row.name) for row in rows]
    if skipped := sorted(set(range(min(indices), max(indices))) - set(indices)):
        yield (
            f"The matrix skips {named(skipped)}, which may have been cut out. They were "
            "not checked."
        )
    elif strays := [n for n in grid.rows if n not in grid.devices and re.match("NIC|mlx", n)]:
        yield f"Columns are cut from the matrix, so the rows of {listed(strays)} were not checked."
    elif grid.is_cut or any(len(row.cells) > len(grid.devices) for row in rows):
        yield "Columns are cut from the matrix, and their devices were not checked."


def _is_path(cell: str) -> bool:
    return cell not in ("X", "NV0", "NV00", *PEER_STATUSES)


def _link(a: str, b: str, cell: str, linked: bool | None) -> Link:
    if cell.startswith("NV"):
        return Link(ends=(a, b), kind=LinkKind.NVLINK, linked=True, link_count=int(cell[2:]))
    level = LinkKind.SYS if cell == "SOC" else LinkKind(cell)
    return Link(ends=(a, b), kind=level, linked=linked, pcie_level=level)


def _nic_links(grid: Grid, gpu_rows: list[GridRow]) -> tuple[list[Link], list[str]]:
    """Each NIC cell has a mirror in the NIC's own row; whichever is intact is used."""
    devices, damaged = grid.devices, {}

    def intact_cell(row: GridRow | None, column: int) -> str | None:
        if row is None:
            return None
        if (
            len(row.cells) == len(devices)
            and column not in row.fused
            and _is_path(row.cells[column])
        ):
            return row.cells[column]
        damaged[row.name] = True
        return None

    links = []
    for column in range(len(gpu_rows), len(devices)):
        for position, name in enumerate(devices[:column]):
            cells = {
                intact_cell(grid.rows.get(name), column),
                intact_cell(grid.rows.get(devices[column]), position),
            }
            agreed = [cell for cell in cells if cell]
            if len(agreed) == 1:
                links.append(_link(name, devices[column], agreed[0], False))
            elif agreed:
                damaged[name] = True
    problem = (
        f"NIC cells are fused, missing or asymmetric in the rows of {listed(damaged)}. "
        "Those cells were not used."
    )
    return links, [problem] if damaged else []


def _gpus(grid: Grid, rows: list[GridRow]) -> tuple[tuple[Gpu, ...], list[str]]:
    gpus, damaged = [], []
    for row in rows:
        try:
            is_fused_to_cpus = row.tail.split()[0][-1].isdigit() and len(row.cells) - 1 in row.fused
            lists = None if is_fused_to_cpus else _read_affinities(row.tail, grid.trailing)
        except ParseError as error:
            raise ParseError(error.cause, error.next_step, line=grid.error("", row).line) from None
        if lists is None:
            damaged.append(row.name)
            lists = {}
        own_nodes = lists.get("gpu_numa") or ""
        gpus.append(
            Gpu(
                index=_index(row.name),
                cpu_list=lists.get("cpu"),
                numa_list=lists.get("numa"),
                gpu_numa_id=ranges.bounded_number(own_nodes) if own_nodes.isdigit() else None,
            )
        )
    problem = (
        f"The CPU and NUMA affinities of {listed(damaged)} are unknown: "
        "their cells are fused, cut short or ambiguous."
    )
    return tuple(gpus), [problem] if damaged else []


def _doubts(
    grid: Grid, rows: list[GridRow], hides_nvlink: bool, shows_nvlink: bool
) -> Iterator[str]:
    if not grid.has_header:
        yield "The matrix has no header, so its CPU and NUMA affinities were not read."
    if fused := [row.name for row in rows if min(row.fused, default=len(rows)) < len(rows)]:
        yield f"GPU cells are fused in the rows of {listed(fused)}; their mirrors confirm them."
    if len(rows) == 1 or shows_nvlink:
        return
    if hides_nvlink:
        yield "This is the output of `topo -mp`, which hides NVLink. Use `nvidia-smi topo -m`."
    elif _legend(grid) == {"NODE", "PIX"}:
        yield "The legend has no NV# line. If this came from `topo -mp`, NVLink is hidden in it."


def _legend(grid: Grid) -> set[str]:
    return {entry.upper() for entry in _LEGEND_ENTRY.findall(grid.after)}


def _index(gpu_name: str) -> int:
    return int(gpu_name.removeprefix("GPU"))


def _read_affinities(tail: str, columns: Sequence[str]) -> dict[str, str | None] | None:
    """Each CPU or NUMA column's list, from the row's last cell on. None if they are damaged.

    Any of them can be empty, and an empty field is sometimes only padding. Where values cannot be
    told apart, none is used: `0-31,64-950` may be a CPU list that has run into NUMA node 0.
    """
    tail = _ELLIPSIS.sub("", _LIST_WITH_SPACES.sub(",", tail))
    values = _one_for_each(tail, len(columns))
    if values is None:
        return None
    lists = {}
    for column, value in zip(columns, values, strict=True):
        lists[column] = ranges.normalise(value)
        if lists[column] is None and value.upper() not in _NOT_AVAILABLE:
            return None
    return lists


def _one_for_each(tail: str, count: int) -> list[str] | None:
    values = []
    for word in tail.split()[1 : count + 1]:
        if not _VALUE.fullmatch(word):
            break
        values.append(word)
    if len(values) == count:
        return values
    if all(value.upper() in _NOT_AVAILABLE for value in values):
        return [""] * count
    if "\t" in tail:
        return _from_tabs(tail, count)
    first_value = tail.index(values[0], len(tail.split()[0]))
    if len(values) == count - 1 and first_value >= _PAST_AN_EMPTY_COLUMN:
        return ["", *values]
    return None


def _from_tabs(tail: str, count: int) -> list[str] | None:
    fields = [field.strip() for field in tail.rstrip().split("\t")[1:]]
    is_padded = count == 3 and len(fields) > 1 and not fields[-2]
    if is_padded:  # nvidia-smi puts two tabs before the third column
        del fields[-2]
    return fields if len(fields) == count else None
