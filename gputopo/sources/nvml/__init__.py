"""Reads NVML. This is the one package that imports pynvml."""

import ctypes
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import pynvml

from gputopo.reading import Reading, Source, ranges
from gputopo.reading.devices import Gpu, LostGpu, Pcie
from gputopo.reading.links import PCIE_LEVELS, LinkKind
from gputopo.sources.links import DriverAnswer, DriverFailure, PairAnswer
from gputopo.sources.nvml.calls import (
    IS_OLD_PACKAGE,
    NO_PERMISSION,
    RESET_REQUIRED,
    NvmlDevice,
    address_of,
    ask,
    call_driver,
    versioned,
)
from gputopo.sources.nvml.counters import with_link_errors
from gputopo.sources.nvml.fabric import read_fabric
from gputopo.sources.nvml.health import read_health
from gputopo.sources.nvml.links import read_c2c, read_nvlinks

_P2P_READ = 0
_P2P_NVLINK = 2
_P2P_IS_OK = {0: True, 1: False, 2: False, 3: False, 4: False, 5: False}
_PCIE_LEVELS = {0: LinkKind.PIX} | dict(zip((10, 20, 30, 40, 50), PCIE_LEVELS, strict=True))
_GUEST_MODES = (1, 2)  # pass-through and vGPU
_EXCLUSIVE_MODES, _PROHIBITED_MODE = (1, 3), 2
_CPU_MASK_WORDS = 128
_NUMA_MASK_WORDS = 16
_NUMA_NODE_SCOPE = 0
_START_FAILURES = {
    9: DriverFailure.NO_DRIVER,
    12: DriverFailure.NO_LIBRARY,
    18: DriverFailure.VERSION_MISMATCH,
}
_OLD_PACKAGE = (
    "The old pynvml package hides nvidia-ml-py, which has replaced it. Remove it with "
    "`pip uninstall pynvml`."
)


class _Memory(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class _ConfidentialSettings(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint)
        for name in ("version", "environment", "feature", "developer_tools", "multi_gpu_mode")
    )


def read(caller: int) -> DriverAnswer:
    """`caller` is the id of the process that wants the reading."""
    try:
        pynvml.nvmlInit()
        try:
            return _read_machine(caller)
        finally:
            # Sessions are counted, so one that the caller opened stays open.
            ask("nvmlShutdown")
    except pynvml.NVMLError as error:
        failure = _START_FAILURES.get(error.value, DriverFailure.OTHER)
        return DriverAnswer(failure=failure, failure_text=str(error))


def _read_machine(caller: int) -> DriverAnswer:
    gpus: dict[NvmlDevice, Gpu] = {}
    lost, forbidden = [], []
    problems = [_OLD_PACKAGE] if IS_OLD_PACKAGE else []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            device = NvmlDevice(index)
            gpus[device] = _read_gpu(device, caller)
        except pynvml.NVMLError as error:
            if error.value == NO_PERMISSION:
                forbidden.append(index)
                problems.append(f"GPU{index} is left out: this process may not use it.")
            else:
                lost.append(_lost_gpu(index, error))
                problems.append(f"GPU{index} is left out: NVML cannot reach it ({error}).")
        else:
            if failures := ", ".join(f"{query} ({why})" for query, why in device.failed.items()):
                problems.append(f"GPU{index}: NVML could not read {failures}.")
    modes = {ask("nvmlDeviceGetVirtualizationMode", device.handle) for device in gpus} - {None}
    reading = Reading(
        source=Source.NVML,
        confidential=_is_confidential(),
        driver_version=ask("nvmlSystemGetDriverVersion"),
        cuda_driver_version=ask("nvmlSystemGetCudaDriverVersion"),
        virtualized=any(mode in _GUEST_MODES for mode in modes) if modes else None,
        gpus=tuple(with_link_errors(gpus)),
        lost=tuple(lost),
        forbidden=tuple(forbidden),
        problems=tuple(problems),
    )
    pairs = tuple(_read_pair(a, b) for a, b in combinations(gpus, 2))
    return DriverAnswer(reading=reading, pairs=pairs)


def _lost_gpu(index: int, error: pynvml.NVMLError) -> LostGpu:
    handle = ask("nvmlDeviceGetHandleByIndex", index)
    return LostGpu(
        index=index,
        reason=str(error),
        pci=None if handle is None else address_of(ask("nvmlDeviceGetPciInfo", handle)),
        needs_reset=error.value == RESET_REQUIRED,
    )


def _is_confidential() -> bool | None:
    """In Protected PCIe mode the feature reads as off, and only the newer call shows the mode."""
    settings = versioned(_ConfidentialSettings, 1)
    if not call_driver("nvmlSystemGetConfComputeSettings", ctypes.byref(settings)):
        return bool(settings.feature or settings.multi_gpu_mode)
    state = (ctypes.c_uint * 3)()  # the environment, the feature and the developer tools
    return None if call_driver("nvmlSystemGetConfComputeState", state) else bool(state[1])


def _read_gpu(device: NvmlDevice, caller: int) -> Gpu:
    get, gpu_uuid = device.get, device.uuid()
    mig_mode = get("MigMode")
    mig = bool(mig_mode and mig_mode[0])
    capability = get("CudaComputeCapability")
    memory = None if mig else _memory(device)  # under MIG, only root may ask
    utilization, own_node = get("UtilizationRates"), device.number("NumaNodeId")
    return Gpu(
        index=device.index,
        name=get("Name"),
        uuid=gpu_uuid,
        pci=address_of(get("PciInfo")),
        minor=get("MinorNumber"),
        compute_capability=(capability[0], capability[1]) if capability else None,
        memory_bytes=memory.total if memory else None,
        cpu_list=_mask_to_list(get("CpuAffinity", _CPU_MASK_WORDS)),
        numa_list=_mask_to_list(get("MemoryAffinity", _NUMA_MASK_WORDS, _NUMA_NODE_SCOPE)),
        gpu_numa_id=own_node if own_node is not None and own_node >= 0 else None,
        mig=None if "MigMode" in device.failed else mig,
        mig_uuids=_mig_uuids(device) if mig else (),
        utilization_percent=utilization.gpu if utilization else None,
        free_memory_bytes=memory.free if memory else None,
        used_memory_bytes=memory.used if memory else None,
        own_memory_bytes=_memory_of(caller, device) if memory and memory.used else None,
        refuses_contexts=None if mig else _refuses_contexts(device),
        nvlinks=read_nvlinks(device),
        pcie=Pcie(
            generation=get("MaxPcieLinkGeneration") or None,
            width=get("MaxPcieLinkWidth") or None,
            gpu_generation=device.number("GpuMaxPcieLinkGeneration") or None,
            current_generation=get("CurrPcieLinkGeneration") or None,
            current_width=get("CurrPcieLinkWidth") or None,
        ),
        host_link=read_c2c(device),
        fabric=read_fabric(device),
        health=read_health(device),
    )


def _memory(device: NvmlDevice) -> Any:
    """The first call counts the driver's reserve as used, on the drivers that have the second."""
    memory = versioned(_Memory, 2)
    return memory if device.fill("MemoryInfo_v2", memory) else device.get("MemoryInfo")


def _memory_of(pid: int, device: NvmlDevice) -> int | None:
    """In a container, NVML may list the process under the host's id, or not at all."""
    processes = ask("nvmlDeviceGetComputeRunningProcesses", device.handle) or ()
    return next((each.usedGpuMemory for each in processes if each.pid == pid), None)


def _refuses_contexts(device: NvmlDevice) -> bool | None:
    mode = device.get("ComputeMode")
    if mode not in _EXCLUSIVE_MODES:
        return None if mode is None else mode == _PROHIBITED_MODE
    processes = device.get("ComputeRunningProcesses")
    return None if processes is None else bool(processes)


def _mig_uuids(device: NvmlDevice) -> tuple[str, ...]:
    slots = range(device.get("MaxMigDeviceCount") or 0)
    instances = (device.get("MigDeviceHandleByIndex", slot) for slot in slots)
    uuids = (ask("nvmlDeviceGetUUID", each) for each in instances if each is not None)
    return tuple(filter(None, uuids))


def _read_pair(a: NvmlDevice, b: NvmlDevice) -> PairAnswer:
    def both_ways(capability: int) -> set[bool | None]:
        return {
            _P2P_IS_OK.get(ask("nvmlDeviceGetP2PStatus", x.handle, y.handle, capability))
            for x, y in ((a, b), (b, a))
        }

    def status(answers: set[bool | None]) -> bool | None:
        return False if False in answers else True if True in answers else None

    reads, over_nvlink = both_ways(_P2P_READ), both_ways(_P2P_NVLINK)
    level = ask("nvmlDeviceGetTopologyCommonAncestor", a.handle, b.handle)
    return PairAnswer(
        a=a.index,
        b=b.index,
        pcie_level=_PCIE_LEVELS.get(level),
        peer_access=status(reads),
        nvlink_peer_access=status(over_nvlink),
        directions_disagree={True, False} in (reads, over_nvlink),
    )


def _mask_to_list(words: Sequence[int] | None) -> str | None:
    return ranges.compress(
        position * 64 + bit
        for position, word in enumerate(words or ())
        if word
        for bit in range(64)
        if word >> bit & 1
    )
