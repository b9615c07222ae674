"""Puts together what two outputs say of one GPU, NIC or link."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from gputopo.errors import ParseError
from gputopo.hardware.catalogue import model_of
from gputopo.prose import named
from gputopo.reading.devices import Gpu, HostLink, Nic, NvLinkPort, NvLinks, Pcie
from gputopo.reading.health import ErrorCounts, Health, LinkErrors, Recovery
from gputopo.reading.links import Conflict, Link
from gputopo.sources.text.fragment import Fragment

Fact = TypeVar("Fact", Gpu, Nic, Link)
Facts = TypeVar("Facts", Pcie, Health, HostLink, NvLinkPort)

# A difference in these means another machine.
_DECISIVE_FIELDS = {"uuid", "name", "vendor", "nvlinks", "linked", "link_count", "pcie_level"}
# Other tools derive these, and less exactly than nvidia-smi.
_APPROXIMATE_FIELDS = {"nvlinks", "pcie_level"}


class Remarks(NamedTuple):
    conflicts: list[Conflict]
    problems: list[str]


def combined(known: Fact | None, new: Fact, fragment: Fragment, remarks: Remarks) -> Fact:
    """`fragment` holds the new one. Lesser disagreements are added to `remarks`."""
    if known is None or known == new:
        return new
    subject = "-".join(new.ends) if isinstance(new, Link) else new.node
    additions = {}
    for field in new.__struct_fields__:
        old_value, new_value = getattr(known, field), getattr(new, field)
        if old_value is None or old_value == ():
            additions[field] = new_value
        elif new_value in (None, old_value):
            continue
        elif field in ("pcie", "health", "host_link"):
            additions[field] = _filled(old_value, new_value)
        elif field == "nvlinks" and (both := _joined_links(old_value, new_value)):
            additions[field] = both
        elif field == "peer_access" and isinstance(new, Link):
            gpus = tuple(int(end.removeprefix("GPU")) for end in new.ends)
            message = f"Two outputs disagree about peer access between {named(gpus)}."
            remarks.conflicts.append(Conflict(gpus=gpus, message=message))
            additions[field] = None
        elif field in ("cpu_list", "numa_list"):  # they depend on who ran the command
            remarks.problems.append("Two outputs give other affinities; the first is used.")
        elif field in ("fabric", "active"):
            remarks.problems.append(f"The state of {subject} differs between two outputs.")
            additions[field] = new_value if _is_faulty(new_value) else old_value
        elif _is_decisive(field, old_value, new_value, fragment):
            raise disagreement(fragment, subject)
    if isinstance(new, Link) and new.linked:
        additions["kind"] = new.kind  # `topo -mp` showed only the PCIe path beneath it
    return replace(known, **additions)


def with_faults_of(earlier: Gpu, later: Gpu) -> Gpu:
    """Two looks at one GPU. A link is as good as it ever was, since it slows down at idle."""
    links = filter(None, (earlier.pcie, later.pcie))
    best = max(links, key=lambda p: (p.current_width or 0, p.current_generation or 0), default=None)
    return replace(earlier, pcie=best, health=_filled(earlier.health, later.health))


def disagreement(fragment: Fragment, subject: str) -> ParseError:
    next_step = "Give the output of one machine, taken at one time."
    return ParseError(f"two outputs disagree about {subject}", next_step, fragment.file)


def _is_faulty(state: Any) -> bool:
    return not state if isinstance(state, bool) else bool(state.faults or not state.ready)


def _is_decisive(field: str, old: object, new: object, fragment: Fragment) -> bool:
    if fragment.is_hint or (fragment.numbered_by and field in _APPROXIMATE_FIELDS):
        return False
    if field == "name" and (fragment.numbered_by or fragment.is_by_address):
        models = {model_of(str(each)).name for each in (old, new)}  # tools spell one differently
        return len(models - {None} if fragment.is_by_address else models) > 1
    if field == "vendor":
        return any(gpu.name for gpu in fragment.gpus) or fragment.is_matrix
    return field in _DECISIVE_FIELDS


def _filled(old: Facts, new: Facts) -> Facts:
    """A fault that either of them shows is kept."""
    first, second = asdict(old), asdict(new)
    is_open = (None, 0, (), Recovery.NONE) if isinstance(old, Health) else (None,)
    added = {k: v for k, v in second.items() if v is not None and first[k] in is_open}
    return replace(old, **added)


def _joined_links(a: NvLinks, b: NvLinks) -> NvLinks | None:
    """Joins the states, far ends and error counters of one GPU's links. None if they conflict."""
    errors = a.errors if b.errors is None else tuple(_with_growth(a.errors, b.errors))
    if not (_shows_states(a) and _shows_states(b)):
        return replace(a if _shows_states(a) else b, errors=errors)
    states, other = (b, a) if _shows_ends_only(a) else (a, b)
    if _shows_ends_only(other):
        if len(states.outward) != len(other.outward):
            return replace(other, errors=errors) if not states.fully_read else None
        # `nvlink -R` numbers only the active links, so they go in order.
        ends = {p.number: far for p, far in zip(states.outward, other.outward, strict=True)}
        ports = (_filled(port, ends.get(port.number, port)) for port in states.ports)
        return replace(states, ports=tuple(ports), errors=errors)
    firsts, seconds = ({port.number: port for port in each.ports} for each in (a, b))
    joined = []
    for number in sorted({*firsts, *seconds}):
        absent = NvLinkPort(number=number, active=False)  # a source may leave out inactive ports
        first, second = firsts.get(number, absent), seconds.get(number, absent)
        if {first.active, second.active} == {True, False}:
            return None
        joined.append(_filled(first, second))
    return NvLinks(supported=a.supported or b.supported, ports=tuple(joined), errors=errors)


def _shows_states(links: NvLinks) -> bool:
    return not links.ports or any(port.active is not None for port in links.ports)


def _shows_ends_only(links: NvLinks) -> bool:
    return bool(links.ports) and all(
        (port.far_pci or port.far_end) and not port.signalling_gb_per_s for port in links.ports
    )


def _with_growth(
    before: tuple[LinkErrors, ...] | None, after: tuple[LinkErrors, ...]
) -> Iterator[LinkErrors]:
    """The time between two readings is unknown, so corrected errors that rose say nothing."""
    earlier = {link.number: link for link in before or ()}
    for link in after:
        old = earlier.pop(link.number, None)
        start = old.total if old else link.total if before is None else ErrorCounts()
        rises = {
            name: max(0, now - getattr(start, name)) for name, now in asdict(link.total).items()
        }
        yield replace(link, new=ErrorCounts(**rises | {"corrected": 0}))
    yield from earlier.values()
