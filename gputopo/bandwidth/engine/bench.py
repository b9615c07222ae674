"""What the engines of one worker share.

Pageable copies, staged copies and NCCL can block the host, so their stream is never held. A
collective waits behind a kernel that runs for some milliseconds instead, which lets the host get
ahead. That wait is made longer each time the collective is timed again, so that a slow host does
not look like a slow link.

Copies between NVLink pairs that share no GPU run at the same time, and a pair whose figure is in
doubt is timed again alone. Everything else runs one transfer at a time, and each GPU has peer
access to only one other at a time. NVML is read during host copies for the PCIe link's speed under
load, and around peer copies for NVLink errors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cupy.cuda import runtime

from gputopo.bandwidth.engine.device import CudaDevice
from gputopo.bandwidth.engine.host_memory import HostMemory
from gputopo.bandwidth.engine.timer import Timer
from gputopo.bandwidth.plan import result_of
from gputopo.bandwidth.protocol import Preparing, Target, Transferring
from gputopo.child import Send
from gputopo.reading.measurement import Cell, Measurement, Status
from gputopo.sources.host.files import Root
from gputopo.sources.host.pci import current_generation
from gputopo.sources.nvml.counters import Sensor, XidWatch


def skipped_without_peer_access(cell: Cell) -> Measurement:
    reason = "a kernel cannot reach a GPU without peer access"
    return result_of(cell, Status.SKIPPED, reason=reason, peer_access=False)


class PeerAccess:
    """Keeps it on for one peer of each GPU: without an NVSwitch, eight peers is the limit."""

    def __init__(self) -> None:
        self._peer_of: dict[CudaDevice, CudaDevice] = {}

    def enable(self, a: CudaDevice, b: CudaDevice) -> bool:
        """Turns it on both ways, if the two GPUs support it."""
        if self._peer_of.get(a) is not b:
            self.disable([a, b])
            directions = [(a, b), (b, a)]
            if not all(runtime.deviceCanAccessPeer(x.ordinal, y.ordinal) for x, y in directions):
                return False
            for device, peer in directions:
                device.use()
                runtime.deviceEnablePeerAccess(peer.ordinal)
            self._peer_of.update(directions)
        return True

    def disable(self, devices: Sequence[CudaDevice] | None = None) -> None:
        for device, peer in list(self._peer_of.items()):
            if devices is None or device in devices or peer in devices:
                device.use()
                runtime.deviceDisablePeerAccess(self._peer_of.pop(device).ordinal)


class Sensors:
    """What shows only while bytes move: the PCIe link's real speed, and NVLink errors."""

    def __init__(self, targets: Sequence[Target], watches_xids: bool) -> None:
        self._by_index = {t.index: Sensor(t.uuid, t.nvlinks) for t in targets if t.has_nvml}
        self.xids = XidWatch({t.uuid: t.index for t in targets if t.has_nvml and watches_xids})
        self._uplinks = {target.index: target.uplinks for target in targets}

    def pcie_link(self, index: int) -> dict[str, object]:
        sensor = self._by_index.get(index)
        generation, width = sensor.pcie_link() if sensor else (None, None)
        uplinks = tuple(current_generation(Root(), address) for address in self._uplinks[index])
        return {"pcie_generation": generation, "pcie_width": width, "uplink_generations": uplinks}

    def nvlink_errors(self, indices: Sequence[int]) -> list[int | None]:
        sensors = map(self._by_index.get, indices)
        return [sensor.nvlink_errors() if sensor else None for sensor in sensors]


class Bench:
    def __init__(self, devices: Mapping[int, CudaDevice], sensors: Sensors, send: Send) -> None:
        self._devices, self._send = devices, send
        self.sensors = sensors
        self.peer_access = PeerAccess()
        self.host_memory = HostMemory()
        self.timer = Timer()

    def devices_of(self, cell: Cell) -> tuple[list[CudaDevice], int]:
        """The cell's GPUs, and the size that all of them have room for."""
        devices = [self._devices[index] for index in cell.gpus]
        return devices, min(cell.size_bytes or 0, *(device.buffer_bytes for device in devices))

    def preparing(self, step: str) -> None:
        self._send(Preparing(step=step, is_for_one_batch=True))

    def transferring(self, total_bytes: float) -> None:
        """Starts the deadline after which the parent calls this a hang."""
        self._send(Transferring(total_bytes=int(total_bytes)))
