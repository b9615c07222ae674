"""Reads a GPU's NVLinks and its C2C links."""

from gputopo.reading.devices import FarEnd, HostLink, NvLinkPort, NvLinks
from gputopo.reading.links import LinkKind
from gputopo.sources.nvml.calls import INVALID_ARGUMENT, NOT_SUPPORTED, NvmlDevice, address_of

_MOST_LINKS = 36
_FIELD_COMMON_SPEED = 90
_FIELD_SWITCH_LINKS = 147
_FIELD_LINK_SPEED = 164
_FIELD_LINK_STATE = 165
_FIELD_C2C_LINKS = 170
_FIELD_C2C_STATE = 171
_FIELD_C2C_SPEED = 172
_FIELD_C2C_LOW_POWER = 234
_INACTIVE, _ACTIVE, _ASLEEP, _TRAFFIC_DISABLED = range(4)
_FAR_ENDS = {0: FarEnd.GPU, 1: FarEnd.CPU, 2: FarEnd.SWITCH}


def read_nvlinks(device: NvmlDevice) -> NvLinks | None:
    # Active links have gaps between them, so every number is tried.
    by_field, ports = device.fields(_FIELD_LINK_STATE, range(_MOST_LINKS)), []
    for number, state in by_field.items():
        # The field tells a sleeping or a disabled link from the rest; the older call does not.
        if state == _TRAFFIC_DISABLED:
            ports.append(NvLinkPort(number=number, active=False, disabled=True))
        elif state in (_ACTIVE, _ASLEEP):
            ports.append(NvLinkPort(number=number, active=True))
        else:
            is_active, error = device.attempt("NvLinkState", number)
            if error is None:
                ports.append(NvLinkPort(number=number, active=bool(is_active)))
            elif error not in (INVALID_ARGUMENT, NOT_SUPPORTED):
                ports.append(
                    NvLinkPort(number=number, active=False if state == _INACTIVE else None)
                )
    if ports and all(port.active is None for port in ports):
        return None
    active = [port.number for port in ports if port.active]
    all_to_switches = bool(active) and (device.field(_FIELD_SWITCH_LINKS) or 0) >= len(active)
    speeds = device.fields(_FIELD_LINK_SPEED, active)
    common_speed = None if all(speeds.values()) else device.field(_FIELD_COMMON_SPEED)
    return NvLinks(
        supported=bool(ports),
        ports=tuple(
            _active_port(device, port.number, speeds[port.number] or common_speed, all_to_switches)
            if port.active
            else port
            for port in ports
        ),
    )


def _active_port(
    device: NvmlDevice, number: int, mb_per_s: int | None, is_to_switch: bool
) -> NvLinkPort:
    remote = device.get("NvLinkRemotePciInfo", number)
    far_pci, far_end = address_of(remote), FarEnd.SWITCH if is_to_switch else None
    far_end = _FAR_ENDS.get(device.get("NvLinkRemoteDeviceType", number), far_end)
    if far_end is None and remote is not None and far_pci is None:
        far_end = FarEnd.HIDDEN
    return NvLinkPort(
        number=number,
        active=True,
        far_end=far_end,
        far_pci=far_pci,
        signalling_gb_per_s=mb_per_s / 1000 if mb_per_s else None,
    )


def read_c2c(device: NvmlDevice) -> HostLink | None:
    is_enabled = device.number("C2cModeInfoV")
    states = device.fields(
        _FIELD_C2C_STATE, range(min(device.field(_FIELD_C2C_LINKS) or 0, _MOST_LINKS))
    )
    resting = device.fields(_FIELD_C2C_LOW_POWER, (link for link in states if states[link] == 0))
    active = [link for link, state in states.items() if state or resting.get(link)]
    if not active and not is_enabled:
        return None
    if not states or None in states.values():
        return HostLink(kind=LinkKind.C2C)
    speeds = device.fields(_FIELD_C2C_SPEED, active).values()
    return HostLink(
        kind=LinkKind.C2C,
        link_count=len(active),
        links_present=len(states),
        gb_per_s=sum(speeds) / 1000 if speeds and all(speeds) else None,
    )
