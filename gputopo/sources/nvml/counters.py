"""Reads NVLink error counters: for a moment in a probe, and around each measurement."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pynvml
from msgspec.structs import asdict, replace

from gputopo.reading.devices import Gpu
from gputopo.reading.health import ErrorCounts, LinkErrors
from gputopo.sources.nvml.calls import NvmlDevice, ask, value_of

# Up to Hopper, and then from Blackwell. Fields 220 and 222 are packed rates, not counts.
_FIELDS = {
    "corrected": (161, 163),
    "uncorrectable": (208, 211, 219, 221),
    "recoveries": (162, 215),
    "failed_recoveries": (214,),
}
_FIELDS_WATCHED_UNDER_LOAD = (161, 162, 163, 208, 215)
_WATCH_SECONDS = 0.1
_XID_EVENTS, _MOST_XIDS_AT_ONCE = 0x8, 64

ErrorsByLink = dict[int, ErrorCounts]  # by link


def with_link_errors(gpus: Mapping[NvmlDevice, Gpu]) -> list[Gpu]:
    """A link that has had errors is read twice, to tell old ones from those that go on."""
    first = {device: _counts(device, gpu) for device, gpu in gpus.items()}
    suspects = [d for d, counts in first.items() if set(counts.values()) - {ErrorCounts()}]
    time.sleep(_WATCH_SECONDS if suspects else 0)
    last = first | {device: _counts(device, gpus[device]) or first[device] for device in suspects}

    def with_errors(gpu: Gpu, before: ErrorsByLink, after: ErrorsByLink) -> Gpu:
        if gpu.nvlinks is None or not after:
            return gpu
        errors = tuple(
            LinkErrors(number=link, total=total, new=_growth(before.get(link, total), total))
            for link, total in after.items()
            if total != ErrorCounts()
        )
        return replace(gpu, nvlinks=replace(gpu.nvlinks, errors=errors))

    return [with_errors(gpu, first[device], last[device]) for device, gpu in gpus.items()]


def _counts(device: NvmlDevice, gpu: Gpu) -> ErrorsByLink:
    """Empty where there are no counters. One error may show in several, so the largest counts."""
    links = [port.number for port in gpu.nvlinks.ports] if gpu.nvlinks else []
    counts: dict[int, dict[str, int]] = {}
    with suppress(pynvml.NVMLError):
        for name, fields in _FIELDS.items():
            for link, count in (each for f in fields for each in device.fields(f, links).items()):
                if count is not None:
                    known = counts.setdefault(link, {})
                    known[name] = max(known.get(name, 0), int(count))
    return {link: ErrorCounts(**known) for link, known in counts.items()}


def _growth(before: ErrorCounts, after: ErrorCounts) -> ErrorCounts:
    old = asdict(before)
    return ErrorCounts(**{name: max(0, now - old[name]) for name, now in asdict(after).items()})


class XidWatch:
    """NVML delivers the Xids that occur from now on. It needs no root, unlike the kernel's log."""

    def __init__(self, indices_by_uuid: Mapping[str, int]) -> None:
        self._indices = indices_by_uuid
        self._events = ask("nvmlEventSetCreate") if indices_by_uuid else None
        for uuid in indices_by_uuid if self._events else ():
            if handle := ask("nvmlDeviceGetHandleByUUID", uuid):
                ask("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, self._events)

    def new(self) -> tuple[tuple[int, int], ...]:
        """Each with the index of its GPU."""
        found = []
        for _ in range(_MOST_XIDS_AT_ONCE if self._events else 0):
            if (event := ask("nvmlEventSetWait", self._events, 0)) is None:
                break
            if (index := self._indices.get(ask("nvmlDeviceGetUUID", event.device))) is not None:
                found.append((index, int(event.eventData)))
        return tuple(found)


class Sensor:
    """Reads one GPU from inside the measuring process. A failure leaves the reading unknown."""

    def __init__(self, gpu_uuid: str, links: Sequence[int]) -> None:
        ask("nvmlInit")
        self._handle = ask("nvmlDeviceGetHandleByUUID", gpu_uuid)
        self._error_fields = [
            (field, link) for field in _FIELDS_WATCHED_UNDER_LOAD for link in links
        ]

    def pcie_link(self) -> tuple[int | None, int | None]:
        """The generation and the width, as they are now."""
        return self._read("CurrPcieLinkGeneration") or None, self._read("CurrPcieLinkWidth") or None

    def nvlink_errors(self) -> int | None:
        """The lifetime total over all links. Counters that are not supported are not zero."""
        entries = self._read("FieldValues", self._error_fields) if self._error_fields else None
        counts = [count for count in map(value_of, entries or ()) if count is not None]
        return int(sum(counts)) if counts else None

    def _read(self, query: str, *arguments: object) -> Any:
        if self._handle is None:
            return None
        return ask(f"nvmlDeviceGet{query}", self._handle, *arguments)
