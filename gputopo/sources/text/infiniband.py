"""Reads `ibstat`, `ibstatus` and `ibv_devinfo`.

What `grep` leaves of `ibstat` is read too, and its devices are then numbered in order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from gputopo.prose import listed
from gputopo.reading import limits
from gputopo.reading.devices import Nic
from gputopo.sources.text.fragment import Fragment
from gputopo.sources.text.tables import grepped_apart, records

_ADAPTER = re.compile(
    r"\bCA\s+['\u2018](?P<ibstat>[\w.-]{1,64})['\u2019]|\bhca_id:\s+(?P<ibv_devinfo>[\w.-]{1,64})|"
    r"\bInfiniband\s+device\s+'(?P<ibstatus>[\w.-]{1,64})'",
    re.I,
)
_LINE_OF_A_PORT = re.compile(
    r"(?<!physical )\b((state(?=:\s+(?:active|down|init|armed))|rate(?=:\s+[0-9]{2,3}\b(?![.%/]))|"
    r"link layer):.{1,40})$",
    re.I | re.M,
)
_PORT = re.compile(r"\bPort\s+([0-9]{1,3})(?:\s+status)?:|\bport:\s+([0-9]{1,3})\b", re.I)
_MODEL = r"(?:CA\s+type|vendor_part_id):\s+(?:MT)?(\w{1,20})"
_CARD = r"(?:System\s+image\s+GUID|sys_image_guid):\s+(?:0x)?([0-9a-f:]{16,19})"
_STATE = r"(?<!physical )\bstate:\s+(?:PORT_|[0-9]:\s+)?(Active|Down|Init|Armed)"
_UNREADABLE = re.compile(r"stat\s+of\s+IB\s+device\s+'([\w.-]{1,64})'\s+failed", re.I)
_LINK_LAYERS = {"infiniband": "InfiniBand", "ib": "InfiniBand", "ethernet": "RoCE"}


def read(text: str) -> Iterator[Fragment]:
    unreadable = _UNREADABLE.findall(text)
    grepped, text = grepped_apart(text, _ADAPTER)
    headings = list(_ADAPTER.finditer(text))
    limits.check_device_count(len(headings))
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    outputs: dict[str, list[tuple[str, str]]] = defaultdict(list)  # each adapter's name and lines
    for heading, end in zip(headings, ends, strict=False):
        output = heading.lastgroup or ""
        outputs[output].append((heading[output].lower(), text[heading.end() : end]))
    outputs["ibstat"] += [(name.lower(), "") for name in unreadable]
    outputs["ibstat"] += _grepped(grepped)
    for output, adapters in outputs.items():
        ports = [port for name, section in adapters for port in _ports(name, section)]
        if nics := tuple(nic for nic, _ in ports):
            problems = []
            if unread := listed(nic for nic in nics if nic.active is None):
                problems.append(f"The output of {output} does not give the state of {unread}.")
            if waiting := listed(nic for nic, state in ports if state == "init"):
                problems.append(f"There is a cable, but no subnet manager, on {waiting}.")
            yield Fragment(output=output, nics=nics, problems=tuple(problems))


def _grepped(text: str) -> list[tuple[str, str]]:
    """Without their adapters' names, ports are numbered in order."""
    lines = [(key.lower(), line) for line, key in _LINE_OF_A_PORT.findall(text)]
    is_ibstat = "ibstat" in text or {"state", "rate"} <= {key for key, _ in lines}
    ports = records(lines) if is_ibstat else []
    limits.check_device_count(len(ports))
    return [(f"port-{n}", "\n".join(port.values())) for n, port in enumerate(ports, 1)]


def _ports(name: str, section: str) -> Iterator[tuple[Nic, str]]:
    """Each with its state."""
    head, *parts = _PORT.split(section)
    numbers = [int(a or b) for a, b in zip(parts[::3], parts[1::3], strict=True)]
    card = _find(_CARD, head).replace(":", "")
    for number, body in zip(numbers or [1], parts[2::3] or [head], strict=True):
        port, state = name if number == 1 else f"{name}:{number}", _find(_STATE, body)
        nic = Nic(
            node=port,
            name=port,
            # A port that is down shows a rate of at most 40.
            active=state == "active" if state else (_gigabits(body) > 40 or None),
            awaits_manager=state == "init",
            link_layer=_LINK_LAYERS.get(_find(r"Link[\s_]+layer:\s+(\w+)", body)),
            gb_per_s=_gigabits(body) / 8 or None,
            device_id=_find(_MODEL, head) or None,
            card=name if len(numbers) > 1 else card if len(set(card)) > 1 else None,
        )
        yield nic, state


def _gigabits(body: str) -> float:
    """`ibv_devinfo` gives the rate only with `-v`, as lanes and the speed of one."""
    lanes = _find(r"active_width:\s+([0-9]{1,2})X", body)
    lane = _find(r"active_speed:\s+([0-9]{1,3}(?:\.[0-9])?)\s+Gbps", body)
    rate = _find(r"\bRate:\s+([0-9]{1,5}(?:\.[0-9])?)\b", body)
    return float(rate) if rate else float(lanes or 0) * float(lane or 0)


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.I)
    return found[1].lower() if found else ""
