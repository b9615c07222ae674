"""Reads `nvidia-smi -L`, `nvlink -s`, `-R` and `-e`, `c2c -s`, and GPU names in a bug report.

Different GPUs that are each listed as GPU 0 come from separate tasks or hosts, and the verdict says
so.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.hardware.catalogue import model_of
from gputopo.prose import listed
from gputopo.reading import limits
from gputopo.reading.devices import FarEnd, Gpu, HostLink, NvLinkPort, NvLinks, pci_address
from gputopo.reading.events import Event, EventKind
from gputopo.reading.health import ErrorCounts, LinkErrors
from gputopo.reading.links import LinkKind
from gputopo.reading.quotations import quotation
from gputopo.sources.text.fragment import Fragment, with_real_uuids, without_repeats
from gputopo.sources.text.tables import line_at, lines_of

_HEADING = re.compile(
    r"\bGPU[ \t]+(?P<indices>[0-9]{1,4}(?:,[0-9]{1,4})*):[ \t]+(?P<name>[^\n(\"]{1,96})"
    r"(?P<labelled>\(UUID:[ \t]*(?P<uuid>GPU-[0-9a-f-]{36})?[^\n)]{0,48}\)?)?",
    re.IGNORECASE,
)
_BRAND = re.compile(r"(NVIDIA|Tesla|GeForce|Quadro|TITAN) [\w -]+", re.IGNORECASE)
_RATE = r"([0-9]{1,4}(?:\.[0-9]{1,6})?) GB/s"
_PORT = re.compile(rf"(?<!C2C )\bLink ([0-9]{{1,2}}): (?:{_RATE}|<(inactive|sleep)\w*>)", re.I)
_REMOTE = re.compile(r"\bLink ([0-9]{1,2}): Remote Device ([0-9a-f:.]{7,18}[0-9])", re.IGNORECASE)
_COUNTER = re.compile(r"\bLink ([0-9]{1,2}): ([a-z ]{1,40}): ([0-9]{1,20})\b", re.IGNORECASE)
_C2C_PORT = re.compile(rf"\bC2C Link ([0-9]{{1,2}}): (?:{_RATE}|<inactive>)", re.IGNORECASE)
_ANY_PORT = re.compile(r"\bLink [0-9]{1,2}:.*", re.IGNORECASE)
# A web page may have taken <inactive> for a tag.
_ODD_PORT = re.compile(
    r"\bLink[ \t]+[0-9]{1,2}:[ \t]*(?:$|0(?:\.0+)?[ \t]+GB/s|\[?Unknown Error)", re.I | re.M
)
_FILTER = re.compile(
    r"nvidia-smi\s.*\|\s*(?P<tool>head|e?grep)\b(?:\D{0,10}(?P<count>[0-9]{1,5}))?.*\s*.{0,100}\Z",
    re.I,
)
_LINES_OF_HEAD, _MOST_LINES_BETWEEN_LINKS = 10, 4
_ELLIPSIS = re.compile(
    r"(?:(?<!\S)[\[(<]?|(?<=GB/s))(?:\.{3,}|…+|⋮|snip|truncated)[\])>]? ?$", re.I | re.M
)
_NO_C2C = re.compile(r"No Devices support C2C", re.IGNORECASE)
_ALL_INACTIVE = re.compile(r"all links are inactive", re.IGNORECASE)
_NO_NVLINK = re.compile(r"does not have or support nvlink", re.IGNORECASE)
_MIG_UUID = re.compile(r"\(UUID: (MIG-[\w/-]{1,80})\)", re.IGNORECASE)
_LONGEST_ENTRY = 2**16
# The counters of `nvlink -e` and of `dcgmi nvlink -e`. One error may show in several.
_COUNTERS = {
    "corrected": r"(?:replay|(?:data )?crc(?: flit| data)?) errors?",
    "uncorrectable": r"(?:rx|local link integrity|effective|symbol) errors",
    "recoveries": r"recovery errors?|total link recovery events",
    "failed_recoveries": r"link recovery failed events",
}


class _ListedGpu(NamedTuple):
    gpu: Gpu
    command: str
    is_shortened: bool  # with dots
    lines: tuple[int, int] = (0, 0)
    events: tuple[Event, ...] = ()
    is_whole: bool = False  # the `collect` script printed it, and went on to its end


def read(text: str) -> Iterator[Fragment]:
    reported: list[Gpu] = []
    lists: list[list[_ListedGpu]] = []
    commands: list[str] = []  # what stands above each list
    headings = list(_HEADING.finditer(text))
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    end_of_script = text.rfind("gputopo-collect end")
    for heading, end in zip(headings, ends, strict=False):
        indices = [int(index) for index in heading["indices"].split(",")]
        limits.check_device_count(len(indices))
        name = " ".join(heading["name"].split())
        if heading["labelled"]:
            body = text[heading.end() : min(end, heading.end() + _LONGEST_ENTRY)]
            if not lists or indices[0] <= lists[-1][-1].gpu.index:
                lists.append([])
                commands.append(text[max(0, heading.start() - 300) : heading.start()])
            entry = _entry(indices[0], name, heading["uuid"], body)
            odd = _ODD_PORT.finditer(text, heading.end(), heading.end() + len(body))
            lists[-1].append(
                entry._replace(
                    lines=lines_of(text, heading.start(), _end_of_list(heading, body)),
                    events=without_repeats(_no_state(port, indices[0]) for port in odd),
                    is_whole=heading.end() < end_of_script,
                )
            )
        elif _BRAND.fullmatch(name):
            reported += [Gpu(index=index, name=name) for index in indices]
    lists = list(map(_as_filtered, lists, commands))
    yield from _separate_tasks(lists) or map(_fragment, lists)
    if _NO_C2C.search(text):
        yield Fragment(output="nvidia-smi c2c -s")
    # A report may count in CUDA's order, which cannot matter when all its GPUs are one model.
    if len({gpu.name for gpu in reported}) == 1:
        yield Fragment(output="a report's GPU names", gpus=tuple(reported), is_hint=True)


def _no_state(port: re.Match[str], index: int) -> Event:
    line = line_at(port.string, port.start())
    return Event(kind=EventKind.LINK_UNREAD, text=quotation(port[0]), gpus=(index,), line=line)


def _end_of_list(heading: re.Match[str], body: str) -> int:
    """Its links follow one another. A line of one further on is of some other output."""
    end = 0
    for port in _ANY_PORT.finditer(body):
        if body[end : port.start()].strip().count("\n") > _MOST_LINES_BETWEEN_LINKS:
            break
        end = port.end()
    return heading.end() + end


def _as_filtered(entries: list[_ListedGpu], above: str) -> list[_ListedGpu]:
    """Marks as shortened what `grep` has thinned out, or `head` has cut."""
    command = _FILTER.search(above)
    if command and command["tool"].lower() != "head":
        return [entry._replace(is_shortened=True) for entry in entries]
    shown = sum(1 + _length(entry.gpu) for entry in entries)
    kept = int(command["count"] or _LINES_OF_HEAD) if command else _LINES_OF_HEAD
    is_cut = shown >= kept if command else shown == kept and len(entries) == 1
    is_cut = is_cut and not entries[-1].is_whole
    return [*entries[:-1], entries[-1]._replace(is_shortened=True)] if is_cut else entries


def _entry(index: int, name: str, uuid: str | None, body: str) -> _ListedGpu:
    body = re.sub(r"[ \t]+", " ", body)
    mig_uuids, c2c = tuple(_MIG_UUID.findall(body)), _c2c(body)
    flag, nvlinks = _nvlinks(body)
    gpu = Gpu(
        index=index,
        name=name or None,
        uuid=f"GPU-{uuid[4:].lower()}" if uuid else None,
        mig=True if mig_uuids else None,
        mig_uuids=mig_uuids,
        nvlinks=nvlinks,
        host_link=c2c,
    )
    # Dots further on belong to whatever follows the list.
    end = max((line.end() for line in _ANY_PORT.finditer(body)), default=0)
    own = body[:end] + "\n" + body[end:].lstrip().partition("\n")[0]
    command = f"nvlink {flag}" if nvlinks else "c2c -s" if c2c else "-L"
    return _ListedGpu(gpu, command, _ELLIPSIS.search(own) is not None)


def _separate_tasks(lists: Sequence[Sequence[_ListedGpu]]) -> list[Fragment]:
    """`srun nvidia-smi -L` with one GPU for each task prints several GPUs, each as GPU 0."""
    gpus = [entry.gpu for entries in lists for entry in entries]
    count = len({gpu.uuid for gpu in gpus} - {None})
    if count < 2 or any(gpu.index for gpu in gpus):
        return []
    reason = (
        f"The input lists {count} different GPUs as GPU 0, so it comes from {count} tasks or hosts "
        "that each see one GPU. If they share a node, NCCL cannot use NVLink between them "
        "(nvlink-peers-hidden): ask for GPUs with --gpus-per-node, not --gpus-per-task."
    )
    own = (entries for entries in lists if entries[0].gpu.uuid == gpus[0].uuid)
    return [replace(_fragment(entries), unjudged=(reason,), is_cut=True) for entries in own]


def _fragment(entries: Sequence[_ListedGpu]) -> Fragment:
    limits.check_device_count(len(entries))
    longest: dict[object, int] = {}
    for gpu, command, *_ in entries:
        longest[gpu.name, command] = max(longest.get((gpu.name, command), 0), _length(gpu))
    gpus = [
        _without_what_is_cut(entry, longest[entry.gpu.name, entry.command], entry is entries[-1])
        for entry in entries
    ]
    cut = [gpu for gpu, entry in zip(gpus, entries, strict=True) if gpu != entry.gpu]
    is_shortened = any(entry.is_shortened for entry in entries)
    output = f"nvidia-smi {entries[0].command}"
    note = (
        f"The output of `{output}` is cut{f' in the links of {listed(cut)}' if cut else ''}. "
        "What it leaves out is unknown, not inactive."
    )
    return Fragment(
        output=output,
        gpus=with_real_uuids(gpus),
        problems=(note,) if cut or is_shortened else (),
        # One GPU's entry may have been taken from a longer list.
        is_cut=is_shortened or len(gpus) == 1,
        events=tuple(event for entry in entries for event in entry.events),
        claims=tuple(entry.lines for entry in entries),
    )


def _length(gpu: Gpu) -> int:
    ports = gpu.nvlinks.ports if gpu.nvlinks else ()
    c2c_links = (gpu.host_link.links_present or 0) if gpu.host_link else 0
    return max((port.number + 1 for port in ports), default=c2c_links)


def _without_what_is_cut(entry: _ListedGpu, longest: int, is_last: bool) -> Gpu:
    """A list is cut where it has dots, or where it just stops in its last GPU."""
    gpu, model = entry.gpu, model_of(entry.gpu.name)
    if not (entry.is_shortened or (is_last and not entry.is_whole and _length(gpu) < longest)):
        return gpu
    if link := gpu.host_link:
        # Its C2C links are counted, and a count of only some of them would read as a loss.
        return replace(gpu, host_link=HostLink(kind=link.kind))
    if entry.command == "nvlink -R":
        return replace(gpu, nvlinks=None)
    if gpu.nvlinks is None or entry.command != "nvlink -s" or not gpu.nvlinks.ports:
        return gpu
    listed_ports = {port.number: port for port in gpu.nvlinks.ports}
    # Only a model with a switch uses every link that it lists.
    count = max(longest, (model.links or 0) if model.switch else 0)
    if entry.is_shortened and not model.switch and len(listed_ports) == count:
        count += 1  # the dots stand for at least one more
    ports = tuple(listed_ports.get(n) or NvLinkPort(number=n) for n in range(count))
    return replace(gpu, nvlinks=replace(gpu.nvlinks, ports=ports))


def _c2c(body: str) -> HostLink | None:
    rates = {int(number): float(rate or 0) for number, rate in _C2C_PORT.findall(body)}
    if not rates:
        return None
    return HostLink(
        kind=LinkKind.C2C,
        link_count=sum(map(bool, rates.values())),
        links_present=max(rates) + 1,
        gb_per_s=round(sum(rates.values()), 2) or None,
    )


def _nvlinks(body: str) -> tuple[str, NvLinks | None]:
    """With the flag of `nvidia-smi nvlink` that prints them."""
    states = {
        int(number): NvLinkPort(
            number=int(number),
            active=state.lower() != "inactive",
            signalling_gb_per_s=float(speed) if speed else None,
        )
        for number, speed, state in _PORT.findall(body)
    }
    odd = (re.findall("[0-9]+", port[0])[0] for port in _ODD_PORT.finditer(body))
    states |= {int(number): NvLinkPort(number=int(number)) for number in odd if "C2C" not in body}
    if states or _ALL_INACTIVE.search(body):
        return "-s", NvLinks(ports=tuple(states.values()))
    if ends := {int(number): pci_address(address) for number, address in _REMOTE.findall(body)}:
        ports = (
            NvLinkPort(number=n, active=True, far_pci=at, far_end=None if at else FarEnd.HIDDEN)
            for n, at in ends.items()
        )
        return "-R", NvLinks(ports=tuple(ports))
    if _NO_NVLINK.search(body):
        return "-s", NvLinks(supported=False)
    return "-e", link_errors(_COUNTER.findall(body))


def link_errors(counts: Iterable[tuple[str, str, str]]) -> NvLinks | None:
    """From each counter's link, name and value. They do not show whether a link is up."""
    links: dict[int, dict[str, int]] = {}
    for number, name, count in counts:
        for field, pattern in _COUNTERS.items():
            if re.fullmatch(pattern, " ".join(name.split()), re.I):
                known = links.setdefault(int(number), {})
                known[field] = max(known.get(field, 0), int(count))
    errors = tuple(
        LinkErrors(number=number, total=ErrorCounts(**known))
        for number, known in links.items()
        if any(known.values())
    )
    ports = tuple(NvLinkPort(number=number) for number in links)
    return NvLinks(ports=ports, errors=errors) if links else None
