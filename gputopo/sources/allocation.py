"""Which GPUs CUDA or HIP would give this process, and in what order.

Without CUDA_VISIBLE_DEVICES the process has every GPU, and with an empty value or `-1` it has none.
Otherwise it has those that are listed, in that order. An entry is an index, or the start of a UUID.
Spaces, and text after a number, are ignored. A MIG instance stands for the GPU that holds it, and
several instances of one GPU count as one.

The list ends before the first entry that names no GPU, as in `0,9,1` or `all`. A list that repeats
a GPU gives none. Both get the finding `visible-devices-invalid`.

Indices count in PCI order when all the GPUs are of one model, or when `CUDA_DEVICE_ORDER` is
`PCI_BUS_ID`. Otherwise a child process asks the CUDA driver for its order. It also asks when
indices are mixed with UUIDs, or a GPU is lost. If the set is still in doubt, the verdict is
unknown. `NVIDIA_VISIBLE_DEVICES` is ignored, because it was already applied when the container was
made.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.prose import counted
from gputopo.reading import Reading
from gputopo.reading.devices import Gpu, LostGpu, Partition
from gputopo.reading.lookup import gpus_with_uuid
from gputopo.sources.host.files import encodable, whole_number

_LEADING_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_UUID_PREFIXES = ("GPU-", "MIG-")

CountedGpu = Gpu | LostGpu
_ROCR = "ROCR_VISIBLE_DEVICES"


class _Visible(NamedTuple):
    slots: list[CountedGpu]
    fault: str | None = None


def allocate(
    reading: Reading, environ: Mapping[str, str], ask_cuda: Callable[[], list[str] | None]
) -> Reading:
    """`ask_cuda` is called only where the variables and NVML together cannot tell."""
    variable = environ.get("CUDA_VISIBLE_DEVICES")
    variable = None if variable is None else encodable(variable)
    # NVML numbers GPUs in PCI order.
    slots: list[CountedGpu] = sorted([*reading.gpus, *reading.lost], key=lambda slot: slot.index)
    entries = None if variable is None else [entry.strip() for entry in variable.split(",")]
    choice = _Visible(slots) if entries is None else _choose(entries, slots)
    chosen = [slot for slot in choice.slots if isinstance(slot, Gpu)]
    chosen_indices = {slot.index for slot in choice.slots}
    reading = replace(
        reading,
        visible_devices=None if variable is None else f"CUDA_VISIBLE_DEVICES={variable}",
        visible_devices_fault=f"CUDA_VISIBLE_DEVICES is {variable!r}. {choice.fault}"
        if slots and choice.fault
        else None,
        lost=tuple(replace(gpu, allocated=gpu.index in chosen_indices) for gpu in reading.lost),
    )
    by_uuid = [entry.startswith(_UUID_PREFIXES) for entry in entries or () if entry]
    # How the driver treats indices mixed with UUIDs is not documented.
    is_mixed = len(set(by_uuid)) > 1
    uses_indices = entries is None or not all(by_uuid)
    in_pci_order = (
        environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({gpu.name for gpu in reading.gpus}) == 1
    )
    if not chosen or not (uses_indices and (is_mixed or reading.lost or not in_pci_order)):
        return _with_order(reading, chosen)
    answered = _gpus_named(ask_cuda(), reading.gpus)
    if answered is not None:
        if reading.lost and set(answered) != set(chosen):
            reading = _with_shifted_indices(reading)
        differs = not in_pci_order and len(answered) == len(chosen) and answered != chosen
        fault = None if len(answered) == len(entries or ()) else reading.visible_devices_fault
        return _with_order(
            replace(reading, visible_devices_fault=fault, cuda_order_differs=differs), answered
        )
    if in_pci_order and not is_mixed:
        return _with_order(reading, chosen)
    return _without_order(reading, chosen if len(chosen) == len(slots) or not entries else None)


def _choose(entries: Sequence[str], slots: Sequence[CountedGpu]) -> _Visible:
    gpus = [slot for slot in slots if isinstance(slot, Gpu)]
    chosen: dict[object, CountedGpu] = {}
    for position, entry in enumerate(entries):
        slot = _slot_named(entry, slots, gpus)
        if slot is None:
            is_deliberate = entries[position:] in ([""], ["-1"])
            effect = f"gets {counted(len(chosen), 'GPU')}" if chosen else "gets no GPU"
            fault = (
                f"The entry {entry!r} names no single GPU. CUDA stops reading there and {effect}."
            )
            return _Visible(_once_each(chosen), None if is_deliberate else fault)
        # Two MIG instances may share one parent.
        identity = entry if entry.startswith("MIG-") else slot.index
        if identity in chosen:
            return _Visible([], f"The entry {entry!r} repeats a GPU, so CUDA gets no GPU.")
        chosen[identity] = slot
    return _Visible(_once_each(chosen))


def _slot_named(entry: str, slots: Sequence[CountedGpu], gpus: Sequence[Gpu]) -> CountedGpu | None:
    if entry.startswith(_UUID_PREFIXES):
        matches = gpus_with_uuid(gpus, entry)
        if not matches:
            # A lost GPU's UUID cannot be read, so this may well be it.
            return next((slot for slot in slots if isinstance(slot, LostGpu)), None)
        return matches[0] if len(matches) == 1 else None
    number = _LEADING_INTEGER.match(entry)
    return slots[int(number[0])] if number and 0 <= int(number[0]) < len(slots) else None


def _once_each(chosen: Mapping[object, CountedGpu]) -> list[CountedGpu]:
    return list({slot.index: slot for slot in chosen.values()}.values())


def _gpus_named(uuids: list[str] | None, gpus: Sequence[Gpu]) -> list[Gpu] | None:
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    if uuids is None or not by_uuid.keys() >= set(uuids):
        return None
    return [by_uuid[uuid] for uuid in dict.fromkeys(uuids)]


def _with_shifted_indices(reading: Reading) -> Reading:
    """The job has other GPUs than it was given, so the loss is its concern."""
    problem = "CUDA skips a lost GPU, so the indices in CUDA_VISIBLE_DEVICES now mean other GPUs."
    lost = tuple(replace(gpu, allocated=True) for gpu in reading.lost)
    return replace(reading, lost=lost, problems=(*reading.problems, problem))


def _with_order(reading: Reading, chosen: Sequence[Gpu]) -> Reading:
    ordinals = {gpu.index: ordinal for ordinal, gpu in enumerate(chosen)}
    gpus = tuple(replace(gpu, cuda_index=ordinals.get(gpu.index)) for gpu in reading.gpus)
    return replace(reading, gpus=gpus, allocation=tuple(ordinals))


def _without_order(reading: Reading, chosen: Sequence[Gpu] | None) -> Reading:
    unknown = "which GPUs this process gets" if chosen is None else "how CUDA numbers the GPUs"
    problem = (
        f"The CUDA driver did not answer, so {unknown} is unknown. List UUIDs in "
        "CUDA_VISIBLE_DEVICES, or only indices with CUDA_DEVICE_ORDER=PCI_BUS_ID."
    )
    return replace(
        reading,
        allocation=None if chosen is None else tuple(gpu.index for gpu in chosen),
        problems=(*reading.problems, problem),
    )


def allocate_rocm(reading: Reading, environ: Mapping[str, str]) -> Reading:
    """ROCR_VISIBLE_DEVICES filters first; HIP's variable, or else CUDA's, indexes what is left."""
    owners = {partition: gpu.index for gpu in reading.gpus for partition in gpu.partitions}
    devices = sorted(owners, key=lambda partition: partition.ordinal)
    # Empty hides every GPU from ROCr, but has meant "all" to HIP.
    hip = next(filter(environ.get, ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")), None)
    values = {name: encodable(environ[name]) for name in (_ROCR, hip) if name and name in environ}
    faults = []
    for name, value in values.items():
        devices, fault = _filtered(devices, value, owners, is_rocr=name == _ROCR)
        faults += [f"{name} is {value!r}. {fault}"] if fault else []
    # A partitioned GPU is given once, with the ordinal of its first partition.
    ordinals: dict[int, int] = {}
    for ordinal, device in enumerate(devices):
        ordinals.setdefault(owners[device], ordinal)

    def as_given(gpu: Gpu) -> Gpu:
        partitions = tuple(replace(each, allocated=each in devices) for each in gpu.partitions)
        return replace(gpu, cuda_index=ordinals.get(gpu.index), partitions=partitions)

    return replace(
        reading,
        gpus=tuple(map(as_given, reading.gpus)),
        allocation=tuple(ordinals),
        visible_devices=" ".join(f"{name}={value}" for name, value in values.items()) or None,
        visible_devices_fault=" ".join(faults) if faults and reading.gpus else None,
    )


def _filtered(
    devices: Sequence[Partition],
    value: str,
    owners: Mapping[Partition, int],
    is_rocr: bool,
) -> tuple[list[Partition], str | None]:
    """The devices that the list names, and what is wrong with it."""
    # ROCr trims each entry. HIP does not, and takes only the plain spelling of a number.
    entries, fault = [entry.strip() if is_rocr else entry for entry in value.split(",")], None
    chosen: list[Partition] = []
    for position, entry in enumerate(entries):
        is_misspelled = not is_rocr and re.fullmatch("0[0-9]+", entry)
        device = None if is_misspelled else _device_named(entry, devices, owners)
        if device is None:
            is_deliberate = entries[position:] in ([""], ["-1"])
            unknown = f"The entry {entry!r} names no single GPU, and the list ends there."
            return chosen, fault if is_deliberate else unknown
        if device not in chosen:
            chosen.append(device)
        elif is_rocr:
            return chosen, f"The entry {entry!r} repeats a GPU, and the list ends there."
        else:
            fault = f"The entry {entry!r} repeats a GPU, and is skipped."
    return chosen, fault


def _device_named(
    entry: str, devices: Sequence[Partition], owners: Mapping[Partition, int]
) -> Partition | None:
    if entry.upper().startswith("GPU-"):
        matches = [d for d in devices if (d.uuid or "").upper().startswith(entry.upper())]
        return matches[0] if len({owners[device] for device in matches}) == 1 else None
    number = whole_number(entry)
    return devices[number] if number is not None and number < len(devices) else None
