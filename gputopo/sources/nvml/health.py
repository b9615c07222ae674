"""Reads whether a GPU needs a reset, has memory errors or is slowed down."""

import time

from gputopo.reading.health import Health, Recovery, Slowdown
from gputopo.sources.nvml.calls import NvmlDevice

_FIELD_RESET_REQUIRED = 226  # this and the next, before driver 570
_FIELD_DRAIN_AND_RESET = 227
_FIELD_RECOVERY = 230
_RECOVERIES = {
    0: Recovery.NONE,
    1: Recovery.RESET,
    2: Recovery.REBOOT,
    3: Recovery.DRAIN_PEER_TRAFFIC,
    4: Recovery.DRAIN_AND_RESET,
    5: Recovery.RECOVER_IMEX,
    6: Recovery.BUS_RESET,
    7: Recovery.REBOOT,
}
_UNCORRECTABLE, _SINCE_DRIVER_LOAD = 1, 0
_IDLE = 0x1
_SLOWDOWNS = {
    Slowdown.HARDWARE: 0x8,
    Slowdown.THERMAL: 0x40,
    Slowdown.POWER_BRAKE: 0x80,
    Slowdown.SOFTWARE_THERMAL: 0x20,
}
_CLOCK_CHANGE_SECONDS = 0.05


def read_health(device: NvmlDevice) -> Health:
    """Call it last, since any earlier query may have answered that the GPU needs a reset."""
    rows = device.get("RemappedRows")
    pending = rows[2] if rows else device.get("RetiredPagesPendingStatus")
    return Health(
        uncorrectable_errors=device.get("TotalEccErrors", _UNCORRECTABLE, _SINCE_DRIVER_LOAD),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=bool(rows[3]) if rows else None,
        slowdowns=_slowdowns(device),
        recovery=_recovery(device),
    )


def _recovery(device: NvmlDevice) -> Recovery | None:
    if action := device.field(_FIELD_RECOVERY):
        return _RECOVERIES.get(action, Recovery.OTHER)
    if action is None:
        if device.field(_FIELD_DRAIN_AND_RESET):
            return Recovery.DRAIN_AND_RESET
        action = device.field(_FIELD_RESET_REQUIRED)
    if action or device.asked_for_reset:
        return Recovery.RESET
    return None if action is None else Recovery.NONE


def _slowdowns(device: NvmlDevice) -> tuple[Slowdown, ...] | None:
    for query in ("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"):
        if (reasons := device.get(query)) is None:
            continue
        if reasons & _SLOWDOWNS[Slowdown.HARDWARE]:  # it can flicker while the clock changes
            time.sleep(_CLOCK_CHANGE_SECONDS)
            reasons = reasons if (again := device.get(query)) is None else reasons & again
        if reasons & _IDLE:  # a cool, idle card may show this one
            reasons &= ~_SLOWDOWNS[Slowdown.SOFTWARE_THERMAL]
        return tuple(slowdown for slowdown, bit in _SLOWDOWNS.items() if reasons & bit)
    return None
