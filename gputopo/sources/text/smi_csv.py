"""Reads the CSV of `nvidia-smi --query-gpu`, with any columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from msgspec.structs import replace

from gputopo.reading import limits
from gputopo.reading.devices import Gpu, Pcie, pci_address
from gputopo.reading.events import Event, EventKind
from gputopo.reading.health import Health, Recovery, Slowdown
from gputopo.sources.host.files import whole_number
from gputopo.sources.text.combining import with_faults_of
from gputopo.sources.text.fragment import Fragment, with_real_uuids, without_repeats
from gputopo.sources.text.smi_query import RECOVERIES
from gputopo.sources.text.tables import without_prefixes

_NAME = "nvidia-smi --query-gpu"
_FAMILIES = (
    "pcie?|ecc|remapped_rows|retired_pages|memory|utilization|temperature|power|clocks|fabric|mig|"
    "clocks_(?:event|throttle)_reasons|fan|enforced|reset_status"
)
_FIELD = (
    rf"(?:(?:{_FAMILIES})\.[\w.]+|(?:gpu_)?(?:name|uuid|serial|bus_id)|index|timestamp|pstate|count|"
    r"(?:driver|vbios)_version|compute_(?:cap|mode)|persistence_mode|gpu_recovery_action)"
    r"(?: ?\[[\w%]+\])?"
)
_HEADER = re.compile(rf"(?<![\w.=,-]){_FIELD}(?: *[,;\t] *[\w.]+(?: ?\[[\w%]+\])?)*[ ,;\t]*$", re.I)
_COMMAND = re.compile(r"--query-(?:gpu|remapped-rows)[= ]([\w.,]+)", re.I)
_TELLING = re.compile(r"\.|_version|_cap|gpu_|uuid|pstate")  # `index, name` may be any table
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
_SLOWDOWNS = {
    Slowdown.HARDWARE: "hw_slowdown",
    Slowdown.THERMAL: "hw_thermal_slowdown",
    Slowdown.POWER_BRAKE: "hw_power_brake_slowdown",
}
_YES, _NO = ("yes", "true", "active", "1"), ("no", "false", "not active", "0")
_CELL = re.compile(r"[\w ./:%+-]{0,96}")
_NO_VALUE = "n/a|gpu (?:is lost|requires reset)|unknown error"
_FIGURE = re.compile(rf"[0-9][\w ./:%]{{0,20}}|(?:not |in )?\w+|{_NO_VALUE}", re.I)
_SHAPES = {
    "index": re.compile("[0-9]+"),
    "uuid": re.compile(rf"(?:gpu|mig)-.*|[x*.]*|{_NO_VALUE}", re.I),
    "name": re.compile(rf".*(?:[0-9]|nvidia|tesla|geforce|quadro|titan).*|{_NO_VALUE}", re.I),
}
_FAULT = re.compile("gpu is lost|unknown error|in progress", re.I)  # the last is of the fabric
_VARYING = re.compile(r"timestamp|pstate|(?:memory|utilization|temperature|power|clocks|fan)\.")
_MOST_WITHOUT_IDENTITY = 16  # rows, before they must be those of a loop
_LONGEST_LINE = 4000

_CsvRow = Mapping[str, str]


class CsvReader:
    """A spreadsheet may have saved one again, with quotes, semicolons or tabs."""

    def __init__(self) -> None:
        self._fragments: list[Fragment] = []
        self._table: _CsvTable | None = None

    @property
    def is_open(self) -> bool:
        return self._table is not None

    def feed(self, block: str, first_line: int) -> None:
        for number, whole in enumerate(block.split("\n"), first_line):
            line, table = whole[:_LONGEST_LINE].replace('"', ""), self._table
            if not line.strip(" ,;\t") or (table and "device handle" in line.lower()):
                continue
            if table and table.take(line, number):
                continue
            self.finish()
            if found := None if "--query" in line else _header(line):
                self._table = _CsvTable(_names(found[0]), line, found.start(), number)
            elif "noheader" in line and (command := _COMMAND.search(line)):
                self._table = _CsvTable(_names(command[1]), line, 0, number)

    def finish(self) -> list[Fragment]:
        self._fragments += self._table.fragments() if self._table else ()
        self._table = None
        return self._fragments


class _CsvTable:
    """With -l, it lists each GPU again and again. Only the rows that differ are kept."""

    def __init__(self, names: list[str], header: str, start: int, line: int) -> None:
        self._names, self._header, self._start = names, header, start
        self._first = self._last = line
        self._gpus: dict[object, Gpu] = {}
        self._seen: set[tuple[str, ...]] = set()
        self._events: list[Event] = []
        self._row_count = 0
        self._version: str | None = None
        self._judged = [name for name in names if not _VARYING.match(name)]

    def take(self, line: str, number: int) -> bool:
        if self._start:
            line = without_prefixes(f"{self._header}\n{line}", self._start).partition("\n")[2]
        if not (row := _row(self._names, line)):
            return False
        self._last, self._row_count = number, self._row_count + 1
        identity = row.get("index") or row.get("pci.bus_id") or row.get("uuid")
        faults = [value for value in row.values() if _FAULT.fullmatch(value)]
        state = (*(row.get(name, "") for name in self._judged), *faults)
        if self._row_count <= _MOST_WITHOUT_IDENTITY or state not in self._seen:
            self._seen.add(state)
            self._add(identity or self._row_count, row, faults, number)
        return True

    def _add(self, identity: object, row: _CsvRow, faults: Sequence[str], line: int) -> None:
        earlier, stated = self._gpus.get(identity), whole_number(row.get("index", "")[:4])
        place = len(self._gpus) if stated is None else stated
        gpu = _gpu(earlier.index if earlier else place, row)
        self._gpus[identity] = with_faults_of(earlier, gpu) if earlier else gpu
        if re.fullmatch(r"[0-9.]{3,16}", version := row.get("driver_version", "")):
            self._version = version
        for text in faults[:1]:
            kind = EventKind.GPU_LOST if "lost" in text.lower() else EventKind.OTHER
            gpus = (gpu.index,) if self._has_identity or kind == EventKind.GPU_LOST else ()
            self._events.append(Event(kind=kind, text=text, pci=gpu.pci, gpus=gpus, line=line))

    @property
    def _has_identity(self) -> bool:
        return not {"index", "pci.bus_id", "uuid"}.isdisjoint(self._names)

    def fragments(self) -> Iterator[Fragment]:
        gpus, events = list({g.index: g for g in self._gpus.values()}.values()), self._events
        is_loop = "timestamp" in self._names or self._row_count > _MOST_WITHOUT_IDENTITY
        problems = []
        if gpus and is_loop and not self._has_identity:
            gpus, events = [reduce(with_faults_of, gpus)], [replace(e, gpus=()) for e in events]
            problems.append(f"The rows of {_NAME} do not say which GPU each is. Query `index` too.")
        if 0 < len(gpus) <= limits.MAX_DEVICES:  # more are another program's table
            yield Fragment(
                output=_NAME,
                gpus=with_real_uuids(gpus),
                events=without_repeats(events),
                problems=tuple(problems),
                driver_version=self._version,
                numbered_by=None if "index" in self._names else _NAME,
                is_cut=len(gpus) == 1,  # as with -i
                is_by_address=True,
                claims=((self._first, self._last),),
            )


def _header(line: str) -> re.Match[str] | None:
    found = _HEADER.search(line) if len(line) < _LONGEST_LINE else None
    known = [name for name in _names(found[0]) if re.fullmatch(_FIELD, name)] if found else []
    is_alone = found and len(_names(found[0])) == 1 and line[: found.start()].strip()
    return found if any(map(_TELLING.search, known)) and not is_alone else None


def _names(header: str) -> list[str]:
    names = (cell.partition("[")[0].strip() for cell in _cells(header.lower()))
    return [_ALIASES.get(name, name).replace("_throttle_", "_event_") for name in names]


def _cells(line: str) -> list[str]:
    return [cell.strip(" []") for cell in re.split(r"[,;\t]", line.strip().strip(",;"))]


def _row(names: list[str], line: str) -> _CsvRow | None:
    """Prose under a table is no row, and neither is a table of something else."""
    cells = [cell.removesuffix(".0") if cell.count(".") == 1 else cell for cell in _cells(line)]
    row = dict(zip(names, cells, strict=False))
    if len(row) > 2 and len(cells) == len(names) and row.get("index", "").isdecimal():
        return row  # whatever a spreadsheet has made of the other cells
    if "pci.bus_id" in row:
        return row if pci_address(row["pci.bus_id"]) else None
    is_row = len(cells) == len(names) and all(map(_CELL.fullmatch, cells))
    shapes = _SHAPES if len(row) > 1 else dict.fromkeys(row, _FIGURE) | _SHAPES
    fits = (shape.fullmatch(row[name]) for name, shape in shapes.items() if name in row)
    return row if is_row and all(fits) and _names(line) != names else None


def _gpu(index: int, row: _CsvRow) -> Gpu:
    def number(name: str) -> int | None:
        return whole_number(row.get(name, "").removesuffix(" %"))

    def lanes_or_generation(name: str) -> int | None:
        return value if (value := number(f"pcie.link.{name}")) and value < 256 else None

    uuid, name = row.get("uuid", "").lower(), row.get("name", "")
    capability = re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]))?", row.get("compute_cap", ""))
    memory = re.fullmatch(r"([1-9][0-9]{2,6})(?: ?MiB)?", row.get("memory.total", ""), re.I)
    pcie = Pcie(
        generation=lanes_or_generation("gen.max"),
        gpu_generation=lanes_or_generation("gen.gpumax"),
        current_generation=lanes_or_generation("gen.current"),
        width=lanes_or_generation("width.max"),
        current_width=lanes_or_generation("width.current"),
    )
    return Gpu(
        index=index,
        name=None if re.fullmatch(r"gpu .*|n/a|unknown.*|", name, re.I) else name[:96],
        uuid=f"GPU-{uuid[4:]}" if re.fullmatch(r"gpu-[0-9a-f-]{36}", uuid) else None,
        pci=pci_address(row.get("pci.bus_id", "")),
        compute_capability=capability and (int(capability[1]), int(capability[2] or 0)),
        memory_bytes=int(memory[1]) << 20 if memory else None,
        utilization_percent=number("utilization.gpu"),
        pcie=None if pcie == Pcie() else pcie,
        health=_health({name: value.lower() for name, value in row.items()}),
    )


def _health(row: _CsvRow) -> Health:
    def flag(name: str) -> bool | None:
        return row[name] in _YES if row.get(name) in (*_YES, *_NO) else None

    errors = (v for name, v in row.items() if name.startswith("ecc.errors.uncorrected.volatile"))
    flags = {each: flag(f"clocks_event_reasons.{name}") for each, name in _SLOWDOWNS.items()}
    active = tuple(each for each, is_active in flags.items() if is_active)
    is_stuck = "gpu requires reset" in row.values() or flag("reset_status.reset_required")
    return Health(
        recovery=Recovery.RESET if is_stuck else RECOVERIES.get(row.get("gpu_recovery_action", "")),
        uncorrectable_errors=max(
            (n for n in map(whole_number, errors) if n is not None), default=None
        ),
        remap_pending=flag("remapped_rows.pending") or flag("retired_pages.pending"),
        remap_failed=flag("remapped_rows.failure"),
        slowdowns=None if set(flags.values()) == {None} else active,
        may_flicker=active == (Slowdown.HARDWARE,),
    )
