"""Reads `nvidia-smi -q`, as text or XML.

What `grep` leaves of it is read too, and its GPUs are then numbered in order.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from gputopo.reading import limits
from gputopo.reading.devices import Fabric, FabricState, Gpu, Pcie, pci_address
from gputopo.reading.events import Event, EventKind
from gputopo.reading.health import FabricFault, Health, Recovery, Slowdown
from gputopo.sources.host.files import whole_number
from gputopo.sources.text.fragment import Fragment, with_real_uuids
from gputopo.sources.text.tables import lines_of, records, without_prefixes

_NAME = "nvidia-smi -q"
_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
# An error stands in the place of a GPU that cannot be reached.
_HEADING = re.compile(
    rf"\bGPU[ \t]+({_ADDRESS})[ \t]*$|<gpu\s+id=\"({_ADDRESS})\"|"
    r"Unable\s+to\s+determine\s+the\s+device",
    re.I | re.M,
)
# What `grep` leaves: for each heading that may stand in it, the names that are read under it.
_GREPPED = {
    "": r"product name|gpu uuid|gpu recovery action|remapping failure occurred|reset required",
    "fabric": r"state|status|cliqueid|clusteruuid",
    "health": r"bandwidth|route .*|access timeout recovery|incorrect configuration|summary",
    "remapped rows": r"pending|remapping failure occurred|(?:un)?correctable error",
    "pcie generation": r"max|current|device max",
    "link width": r"max|current",
    "volatile": r".*uncorrectable.*",
    "aggregate": r".*uncorrectable.*",
    "clocks event reasons": r"idle|(?:hw|sw thermal) .*slowdown",
}
_GREPPED_LINE = re.compile(
    r"\b(?:(?:fabric|remapped\s+rows|pcie\s+generation|link\s+width|volatile)[ \t]*$|"
    r"(?:product\s+name|gpu\s+recovery\s+action|remapping\s+failure\s+occurred|"
    r"hw\s[\w ]{0,20}slowdown)[ \t]*:)",
    re.I | re.M,
)
_OPENING = re.compile(r"NVSMI\s+LOG|<nvidia_smi_log", re.I)
_COMMAND = re.compile(
    r"\n(?=.{0,200}(?:[$#+]\s+(?:sudo\s+)?nvidia-smi|nvidia-smi\s+(?:-q|nvlink)))", re.I
)
# Each GPU has one of each.
_FLAG = re.compile(
    r"(remapping failure|recovery action|reset required|brake slowdown)[\w ]*: +[a-z]", re.I
)
_STATE = re.compile(
    r"remap|uncorrectable +:|uncorrectable (?:parity|sec)|blacklist|reset required|recovery action|"
    r"slowdown|gpu requires reset|gpu is lost",
    re.I,
)
_LONGEST_SECTION = 2**17
_GUEST_MODES = ("pass-through", "vgpu")
_RESET_REQUIRED, _LOST = "gpu requires reset", "gpu is lost"
RECOVERIES = {
    "none": Recovery.NONE,
    "reset": Recovery.RESET,
    "reboot": Recovery.REBOOT,
    "drain p2p": Recovery.DRAIN_PEER_TRAFFIC,
    "drain and reset": Recovery.DRAIN_AND_RESET,
}
_FLAGS = {
    "yes": True,
    "true": True,
    "active": True,
    "no": False,
    "false": False,
    "not active": False,
}
_SLOWDOWNS = {
    Slowdown.HARDWARE: "hw slowdown",
    Slowdown.THERMAL: "hw thermal slowdown",
    Slowdown.POWER_BRAKE: "hw power brake slowdown",
    Slowdown.SOFTWARE_THERMAL: "sw thermal slowdown",
}
_FABRIC_STATES = {
    "not started": FabricState.NOT_STARTED,
    "in progress": FabricState.IN_PROGRESS,
    "completed": FabricState.COMPLETE,
}
# The line under Health that shows each fault, and its value then.
_FABRIC_FAULTS = {
    FabricFault.BANDWIDTH_DEGRADED: ("bandwidth", "degraded"),
    FabricFault.ROUTE_RECOVERY: ("route recovery in progress", "true"),
    FabricFault.ROUTE_UNHEALTHY: ("route unhealthy", "true"),
    FabricFault.ACCESS_TIMEOUT: ("access timeout recovery", "true"),
    FabricFault.MISCONFIGURED: ("incorrect configuration", "(?!none$).+"),
    FabricFault.UNHEALTHY: ("summary", "unhealthy"),
    FabricFault.LIMITED_CAPACITY: ("summary", "limited capacity"),
}
_NO_VALUE = re.compile(r"n/a|not supported|unknown.*|insufficient permissions|.*deprecated.*|")

# XML's names, where they are not the text's with underscores.
_XML_NAMES = {
    "uuid": "gpu uuid",
    "current mig": "current",
    "pcie gen": "pcie generation",
    "max link gen": "max",
    "current link gen": "current",
    "max device link gen": "device max",
    "link widths": "link width",
    "max link width": "max",
    "current link width": "current",
    "gpu util": "gpu",
    "sm clock": "sm",
    "gpu idle": "idle",
    "remapped row pending": "pending",
    "remapped row failure": "remapping failure occurred",
    "pending blacklist": "pending page blacklist",
}

_Field = tuple[str, str | None]  # a name in lower case, and its value; None for a heading


class _Values:
    """One GPU's values. Pastes lose their indentation, so each goes under the last heading."""

    def __init__(self, entries: Iterable[_Field]) -> None:
        self.anywhere: dict[str, str] = {}  # as written
        self._under: dict[str, dict[str, str]] = {}  # in lower case
        self.errors: set[str] = set()
        self.has_compute_process = False
        heading = period = ""
        for name, value in entries:
            self.has_compute_process |= name == "type" and value in ("C", "C+G", "M+C")
            if value is None:
                period = name if name in ("volatile", "aggregate") else period
                heading = f"{period} {name}" if name == "double bit" else name
            elif value.lower() in (_RESET_REQUIRED, _LOST):
                self.errors.add(value.lower())
            elif not _NO_VALUE.fullmatch(value.lower()) or (
                name == "status" and "error" in value.lower()
            ):
                # A MIG instance's memory comes first, and the GPU's own then takes its place.
                self._under.setdefault(heading, {})[name] = value.lower()
                self.anywhere.setdefault(name, value)

    def get(self, name: str) -> str:
        return self.anywhere.get(name, "").lower()

    def under(self, *headings: str) -> dict[str, str]:
        return {k: v for heading in headings for k, v in self._under.get(heading, {}).items()}


def read(text: str) -> Iterator[Fragment]:
    first = next((each for each in _HEADING.finditer(text) if each.lastindex), None)
    if first:
        text = without_prefixes(text, first.start())
    starts = [0, *[opening.start() for opening in _OPENING.finditer(text)][1:]]
    spans = zip(starts, [*starts[1:], len(text)], strict=True) if first else ()
    read_spans: list[tuple[int, int]] = []
    for start, end in spans:
        yield from _fragment(text, start, end, read_spans)
    yield from _grepped(text, [lines_of(text, *span) for span in read_spans])


def _grepped(text: str, read_lines: Sequence[tuple[int, int]]) -> Iterator[Fragment]:
    """A few values for each GPU, with nothing that names it."""
    lines = text.split("\n")
    for first, last in read_lines:
        lines[first - 1 : last] = [""] * (last - first + 1)
    text = "\n".join(lines)
    if not (found := _GREPPED_LINE.search(text)):
        return
    lines = without_prefixes(text, found.start()).split("\n")
    # Each command's output is a table of its own.
    for is_command, group in groupby(enumerate(lines, 1), lambda each: "nvidia-smi" in each[1]):
        entries = [] if is_command else list(_known_entries(group))
        tables = records(((heading, name), value) for _, heading, name, value in entries)
        limits.check_device_count(len(tables))
        gpus = tuple(_gpu(n, None, _Values(_with_headings(t))) for n, t in enumerate(tables))
        if any(replace(gpu, name=None, uuid=None) != Gpu(index=gpu.index) for gpu in gpus):
            yield Fragment(
                gpus=with_real_uuids(gpus),
                numbered_by=_NAME,
                is_by_address=True,
                is_cut=True,
                # Old errors are no fault, and an error in the place of a value is not read here.
                claims=tuple((n, n) for n, *_, value in entries if _LOST not in value.lower()),
            )


def _known_entries(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, str, str]]:
    """Each with its line, and its heading if that has not been cut."""
    heading = ""
    for number, line in lines:
        for name, value in _text_entries(f"\n{line[:400]}"):
            if value is None:
                heading = name.replace("throttle", "event")
                continue
            places = (heading, "", "clocks event reasons")
            place = next((p for p in places if re.fullmatch(_GREPPED.get(p, "$^"), name)), None)
            if place is not None:
                yield number, place, name, value


def _with_headings(table: Mapping[tuple[str, str], str]) -> Iterator[_Field]:
    for (heading, name), value in table.items():
        yield from ((heading, None), (name, value))


def _fragment(
    whole: str, start: int, stop: int, read_spans: list[tuple[int, int]]
) -> Iterator[Fragment]:
    """Adds the span of each GPU's section to `read_spans`."""
    text = whole[start:stop]
    claims: list[tuple[int, int]] = []
    headings = list(_HEADING.finditer(text))
    limits.check_device_count(len(headings))
    sections: dict[str | None, tuple[int, _Values]] = {}
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    for heading, end in zip(headings, ends, strict=False):
        section = _own_part(text[heading.start() : end][:_LONGEST_SECTION])
        address = pci_address(heading[1] or heading[2] or "")
        entries = _xml_entries(section) if heading[2] else _text_entries(section)
        if address is None:
            # Other commands may have printed it, above or below this one's output.
            sections |= {section[:120]: (-1, _Values(()))} if _is_inside(text, heading) else {}
        elif (values := _Values(entries)).errors or _gpu(0, None, values) != Gpu(index=0):
            sections.setdefault(address, (len(sections), values))
            begin = start + heading.start()
            read_spans.append((begin, begin + len(section)))
            states = (begin + each.start() for each in _STATE.finditer(section))
            claims += (lines_of(whole, at, at) for at in states)
    found = {address: each for address, each in sections.items() if each[0] >= 0}
    if not found:
        return
    gpus = with_real_uuids([_gpu(n, address, values) for address, (n, values) in found.items()])
    attached = _stated(r"attached[\s_]+gpus\s*[:>]\s*([0-9]{1,4})\b", text)
    is_cut = len(sections) < int(attached) if attached else True
    note = f"The output of {_NAME} shows {len(gpus)} of the machine's {attached} GPUs."
    modes = {values.get("virtualization mode") for _, values in found.values()} - {""}
    cuda = _stated(r"cuda[\s_]+version\s*[:>]\s*([0-9]{1,2}\.[0-9])\b", text)
    yield Fragment(
        gpus=gpus,
        events=tuple(
            Event(kind=EventKind.GPU_LOST, text="GPU is lost", pci=address)
            for address, (_, values) in found.items()
            if _LOST in values.errors
        ),
        problems=(note,) if attached and is_cut else (),
        driver_version=_stated(r"driver[\s_]+version\s*[:>]\s*([0-9][0-9.]{2,15})", text),
        cuda_driver_version=int(cuda[:-2]) * 1000 + int(cuda[-1]) * 10 if cuda else None,
        virtualized=not modes.isdisjoint(_GUEST_MODES) if modes else None,
        numbered_by=_NAME,
        is_by_address=True,
        is_cut=is_cut,
        claims=tuple(claims),
    )


def _own_part(section: str) -> str:
    """The last GPU's section runs on into whatever follows the output."""
    section = _COMMAND.split(section, maxsplit=1)[0]
    seen = set()
    for flag in _FLAG.finditer(section):
        if (name := flag[1].lower()) in seen:
            return section[: section.rfind("\n", 0, flag.start()) + 1]
        seen.add(name)
    return section


def _is_inside(text: str, error: re.Match[str]) -> bool:
    opening = _OPENING.search(text)
    return opening is not None and opening.start() < error.start()


def _stated(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text, re.I)
    return found and found[1]


def _text_entries(section: str) -> Iterator[_Field]:
    for line in filter(str.strip, section.split("\n")[1:]):
        name, colon, value = line.partition(":")
        yield " ".join(name.lower().split()), " ".join(value.split()).strip("[]") if colon else None


def _xml_entries(section: str) -> Iterator[_Field]:
    """As far as it goes: it may be cut short, and what follows the GPU is no part of it."""
    from defusedxml import ElementTree  # type: ignore[import-untyped,unused-ignore]

    opened = None  # an element is a heading if another opens inside it
    with suppress(ElementTree.ParseError, ValueError):
        for event, element in ElementTree.iterparse(io.StringIO(section), ("start", "end")):
            name = re.sub(r"^clocks_\w+?_reason_", "", element.tag.lower()).replace("_", " ")
            name = _XML_NAMES.get(name, name)
            if opened:
                yield opened, None if event == "start" else " ".join((element.text or "").split())
            opened = name if event == "start" else None


def _gpu(index: int, address: str | None, values: _Values) -> Gpu:
    generations, widths = values.under("pcie generation"), values.under("link width")
    memory = values.under("fb memory usage")
    uuid = re.fullmatch(r"gpu-([0-9a-f-]{36})", values.get("gpu uuid"))
    pcie = Pcie(
        generation=_number(generations.get("max")),
        width=_number(widths.get("max")),
        gpu_generation=_number(generations.get("device max")),
        current_generation=_number(generations.get("current")),
        current_width=_number(widths.get("current")),
    )
    return Gpu(
        index=index,
        name=values.anywhere.get("product name", "")[:96] or None,
        uuid=uuid and f"GPU-{uuid[1]}",
        pci=address,
        minor=whole_number(values.get("minor number")),
        memory_bytes=_bytes(memory.get("total")),
        free_memory_bytes=_bytes(memory.get("free")),
        used_memory_bytes=_bytes(memory.get("used")),
        refuses_contexts=_refuses_contexts(values),
        mig={"enabled": True, "disabled": False}.get(values.under("mig mode").get("current", "")),
        utilization_percent=whole_number(values.under("utilization").get("gpu", "").rstrip(" %")),
        pcie=None if pcie == Pcie() else pcie,
        fabric=_fabric(values.under("fabric", "health")),
        health=_health(values),
    )


def _bytes(value: str | None) -> int | None:
    size = re.fullmatch(r"([0-9]{1,9}) mib", value or "")
    return int(size[1]) << 20 if size else None


def _refuses_contexts(values: _Values) -> bool | None:
    mode = values.get("compute mode")
    if not mode.startswith("exclusive"):
        return mode == "prohibited" if mode else None
    return values.has_compute_process


def _number(value: str | None) -> int | None:
    return whole_number((value or "").removesuffix("x")) or None


def _health(values: _Values) -> Health:
    clocks = values.under("clocks event reasons", "clocks throttle reasons")
    active = [slowdown for slowdown, name in _SLOWDOWNS.items() if clocks.get(name) == "active"]
    now, most = (values.under(heading).get("sm") for heading in ("clocks", "max clocks"))
    if now and now == most:  # whatever is flagged, nothing slows a GPU that is at its full clock
        active = []
    if clocks.get("idle") == "active" and Slowdown.SOFTWARE_THERMAL in active:
        active.remove(Slowdown.SOFTWARE_THERMAL)
    now_mhz, most_mhz = (whole_number((each or "").removesuffix(" mhz")) for each in (now, most))
    # A real hardware slowdown at least halves the clock.
    is_halved = now_mhz and most_mhz and 2 * now_mhz <= most_mhz and clocks.get("idle") != "active"
    counts = [value for name, value in values.under("volatile").items() if "uncorrectable" in name]
    counts.append(values.under("volatile double bit").get("total", ""))
    errors = [number for number in map(whole_number, counts) if number is not None]
    pending = values.under("remapped rows").get("pending") or values.get("pending page blacklist")
    return Health(
        recovery=_recovery(values),
        uncorrectable_errors=sum(errors) if errors else None,
        remap_pending=_FLAGS.get(pending),
        remap_failed=_FLAGS.get(values.get("remapping failure occurred")),
        slowdowns=tuple(active) if active or clocks.get("hw slowdown") in _FLAGS else None,
        may_flicker=active == [Slowdown.HARDWARE] and not is_halved,
    )


def _recovery(values: _Values) -> Recovery | None:
    action = values.get("gpu recovery action")
    if action not in ("", "none"):
        return RECOVERIES.get(action, Recovery.OTHER)
    if values.get("drain and reset recommended") == "yes":
        return Recovery.DRAIN_AND_RESET
    if values.get("reset required") == "yes" or _RESET_REQUIRED in values.errors:
        return Recovery.RESET
    return Recovery.NONE if action or values.get("reset required") else None


def _fabric(values: Mapping[str, str]) -> Fabric | None:
    state = _FABRIC_STATES.get(values.get("state", ""))
    if state != FabricState.COMPLETE:
        return Fabric(state=state) if state else None
    status, cluster = values.get("status", "success"), values.get("clusteruuid", "")
    known = {fault: line for fault, line in _FABRIC_FAULTS.items() if line[0] in values}
    faults = (fault for fault, (name, bad) in known.items() if re.fullmatch(bad, values[name]))
    return Fabric(
        state=state,
        failure=None if status == "success" else status.title(),
        cluster_uuid=cluster if cluster.strip("0-") else None,
        clique_id=whole_number(values.get("cliqueid", "")),
        faults=tuple(faults) if known else None,
    )
