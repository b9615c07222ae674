"""Reads a GPU's registration with its NVSwitch fabric, and that fabric's health.

The structs are declared here, because many releases of the binding have them wrong.
"""

import ctypes
import uuid
from collections.abc import Iterator

import pynvml

from gputopo.reading.devices import Fabric, FabricState
from gputopo.reading.health import FabricFault
from gputopo.sources.nvml.calls import NvmlDevice, versioned

_STATES = {1: FabricState.NOT_STARTED, 2: FabricState.IN_PROGRESS, 3: FabricState.COMPLETE}
# Each flag has two bits of the mask: 0 is not supported, 1 is true, and 2 is false.
_FLAG_SHIFTS = {
    FabricFault.BANDWIDTH_DEGRADED: 0,
    FabricFault.ROUTE_RECOVERY: 2,
    FabricFault.ROUTE_UNHEALTHY: 4,
    FabricFault.ACCESS_TIMEOUT: 6,
}
_CONFIGURATION_SHIFT = 8  # four bits: 0 is unknown, 1 is right, and the rest are mistakes
_SUMMARIES = {2: FabricFault.UNHEALTHY, 3: FabricFault.LIMITED_CAPACITY}

_V1 = [
    ("cluster_uuid", ctypes.c_ubyte * 16),
    ("status", ctypes.c_int),
    ("clique_id", ctypes.c_uint),
    ("state", ctypes.c_ubyte),
]
_V2 = [("version", ctypes.c_uint), *_V1, ("mask", ctypes.c_uint)]
_V3 = [*_V2, ("summary", ctypes.c_ubyte)]
_STRUCTS = {
    version: type(f"FabricInfo{version}", (ctypes.Structure,), {"_fields_": fields})
    for version, fields in ((3, _V3), (2, _V2), (1, _V1))
}


def read_fabric(device: NvmlDevice) -> Fabric | None:
    for version, struct in _STRUCTS.items():
        info = versioned(struct, version)
        if device.fill("GpuFabricInfoV" if version > 1 else "GpuFabricInfo", info):
            break
    else:
        return None
    state = _STATES.get(info.state)
    if state != FabricState.COMPLETE:
        return Fabric(state=state) if state else None
    mask, summary = getattr(info, "mask", 0), getattr(info, "summary", 0)
    return Fabric(
        state=state,
        failure=str(pynvml.NVMLError(info.status)) if info.status else None,
        cluster_uuid=str(uuid.UUID(bytes=bytes(info.cluster_uuid)))
        if any(info.cluster_uuid)
        else None,
        clique_id=info.clique_id,
        faults=tuple(_faults(mask, summary)) if mask or summary else None,
    )


def _faults(mask: int, summary: int) -> Iterator[FabricFault]:
    yield from (fault for fault, shift in _FLAG_SHIFTS.items() if mask >> shift & 0x3 == 1)
    if mask >> _CONFIGURATION_SHIFT & 0xF > 1:
        yield FabricFault.MISCONFIGURED
    if summary in _SUMMARIES:
        yield _SUMMARIES[summary]
