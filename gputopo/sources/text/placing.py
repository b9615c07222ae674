"""Finds the GPU that each logged error is about, and sets aside those that cannot be reached."""

from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from gputopo.reading import Reading
from gputopo.reading.devices import Gpu, LostGpu, gpu_node
from gputopo.reading.events import Event, EventKind
from gputopo.sources.text.fragment import without_repeats

_UNREACHABLE = (EventKind.GPU_LOST, EventKind.NEEDS_RESET, EventKind.FORBIDDEN)


def with_events(reading: Reading, events: Sequence[Event], is_by_index: bool) -> Reading:
    """`is_by_index` is whether the reading numbers GPUs as nvidia-smi, and so the events, do."""
    unreachable = _unreachable(reading, events) if is_by_index else {}
    if not reading.gpus:
        named = {index for event in events for index in event.gpus} - set(unreachable.values())
        reading = replace(reading, gpus=tuple(Gpu(index=index) for index in sorted(named)))
    reading = _without(reading, unreachable)
    by_address = {gpu.pci: gpu.index for gpu in reading.gpus if gpu.pci}

    def placed(event: Event) -> Event:
        if event.pci in by_address and event.kind != EventKind.SXID:
            return replace(event, gpus=(by_address[event.pci],))
        is_known = is_by_index and reading.gpus_by_index.keys() >= set(event.gpus)
        return event if is_known else replace(event, gpus=())

    events = [placed(event) for event in events if event not in unreachable]
    if not reading.gpus and (dead := [e for e in events if e.kind == EventKind.DRIVER_UNREACHABLE]):
        fault = f"The NVIDIA driver is present but does not answer ({dead[0].text})."
        reading = replace(reading, driver_fault=fault)
        events = [event for event in events if event not in dead]
    return replace(reading, events=without_repeats(events))


def _unreachable(reading: Reading, events: Sequence[Event]) -> dict[Event, int]:
    """Older drivers give only an address, in the place of the GPU's line in a list."""
    events = [event for event in events if event.kind in _UNREACHABLE]
    indices = {gpu.pci: gpu.index for gpu in reading.gpus if gpu.pci}
    indices |= {event.pci: event.gpus[0] for event in events if event.gpus and event.pci}
    taken = {*reading.gpus_by_index, *indices.values()}
    gaps = (index for index in count() if index not in taken)
    has_gaps = bool(reading.gpus) and not any(link.kind for link in reading.links)
    measured = {index for m in reading.measurements for index in m.gpus}
    found = {}
    for event in events:
        if has_gaps and event.pci and event.pci not in indices:
            indices[event.pci] = next(gaps)
        index = event.gpus[0] if event.gpus else indices.get(event.pci or "")
        if index is not None and index not in measured:
            found[event] = index
    return found


def _without(reading: Reading, indices: dict[Event, int]) -> Reading:
    unreachable = {index: event for event, index in indices.items()}
    addresses = {gpu.index: gpu.pci for gpu in reading.gpus}
    addresses |= {index: event.pci for event, index in indices.items() if event.pci}
    gone = set(map(gpu_node, unreachable))
    kinds = {index: unreachable[index].kind for index in sorted(unreachable)}
    return replace(
        reading,
        gpus=tuple(gpu for gpu in reading.gpus if gpu.node not in gone),
        links=tuple(link for link in reading.links if gone.isdisjoint(link.ends)),
        allocation=reading.allocation and tuple(i for i in reading.allocation if i not in kinds),
        conflicts=tuple(c for c in reading.conflicts if kinds.keys().isdisjoint(c.gpus)),
        forbidden=tuple(index for index, kind in kinds.items() if kind == EventKind.FORBIDDEN),
        lost=tuple(
            LostGpu(
                index=index,
                reason=unreachable[index].text.rpartition(": ")[2],
                pci=addresses.get(index),
                needs_reset=kind == EventKind.NEEDS_RESET,
            )
            for index, kind in kinds.items()
            if kind != EventKind.FORBIDDEN
        ),
    )
