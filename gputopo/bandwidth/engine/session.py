"""One worker's run through its cells, once CuPy has been imported."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence

import cupy
from cupy.cuda import nvrtc, runtime
from msgspec.structs import replace

from gputopo.bandwidth.engine.bench import Bench, Sensors
from gputopo.bandwidth.engine.collectives import Collectives
from gputopo.bandwidth.engine.communicators import NcclMissingError
from gputopo.bandwidth.engine.copies import measure_host_copy, measure_latency, measure_peer_copies
from gputopo.bandwidth.engine.device import CudaDevice, NoRoomError
from gputopo.bandwidth.plan import result_of
from gputopo.bandwidth.protocol import (
    Finished,
    MissingLibrary,
    Preparing,
    Target,
    Task,
    UnknownArchitecture,
    Unusable,
    WorkerJob,
    first_line,
)
from gputopo.child import Send
from gputopo.reading.devices import pci_address
from gputopo.reading.measurement import PEER_TESTS, Family, Measurement, Status, Test

_OUT_OF_MEMORY = 2
_DEVICE_TAKEN = 46  # exclusive mode, and another process has it
_MISSING_COMPILER_SIGNS = ("libnvrtc", '"nvrtc"', "cannot open source file", "cuda headers")
# NVRTC refuses the architecture; or CuPy has asked for an older one, and the driver refuses that.
_UNKNOWN_ARCHITECTURE_SIGNS = ("invalid value for --gpu-architecture", "no kernel image")
_RUNTIME = "HIP" if runtime.is_hip else "CUDA"
_NEXT_STEPS: dict[int | None, str] = {
    35: "Upgrade the driver: the cuda12 extra needs release 525 or later, and cuda13 needs 580",
    802: "The NVSwitch fabric is not ready, and `gputopo check` shows its state",
    803: "Reload the driver or reboot, so that its library and kernel module match",
}


class Session:
    def __init__(self, job: WorkerJob, send: Send) -> None:
        self._job, self._send = job, send
        self._collectives = Collectives(job.rank_range, send)

    def run(self) -> None:
        """Stops at the first error. The parent starts a fresh worker for what remains."""
        bench = self._set_up()
        if bench is None:
            return
        for batch in self._job.batches:
            try:
                self._send(Finished(measurements=tuple(self._watch(bench, batch))))
            except NcclMissingError as error:
                self._send(MissingLibrary(library="NCCL", detail=first_line(error)))
                return
            except Exception as error:
                status, reason, code = _diagnose(error)
                facts = {"reason": reason, "cuda_error": code, "xids": bench.sensors.xids.new()}
                failed = (result_of(task.cell, status, **facts) for task in batch)
                self._send(Finished(measurements=tuple(failed), is_last=True))
                return
        self._collectives.close()

    def _watch(self, bench: Bench, batch: Sequence[Task]) -> Iterator[Measurement]:
        """Measures, and adds the growth of each GPU's NVLink error counters."""
        bench.preparing("allocating and mapping memory")
        watched = [() if t.cell.family == Family.HOST else t.cell.gpus for t in batch]
        before = [bench.sensors.nvlink_errors(gpus) for gpus in watched]
        results = self._measure(bench, batch)
        bench.preparing("reading NVLink error counters")
        for result, gpus, totals in zip(results, watched, before, strict=True):
            growth = tuple(
                None if old is None or new is None else max(0, new - old)
                for old, new in zip(totals, bench.sensors.nvlink_errors(gpus), strict=True)
            )
            yield replace(result, new_nvlink_errors=growth, xids=bench.sensors.xids.new())

    def _measure(self, bench: Bench, batch: Sequence[Task]) -> list[Measurement]:
        if batch[0].cell.test in PEER_TESTS:
            return measure_peer_copies(bench, batch)
        (task,) = batch
        if task.cell.is_collective:
            return [self._collectives.measure(bench, task)]
        if task.cell.test == Test.LATENCY:
            return [measure_latency(bench, task.cell)]
        return [measure_host_copy(bench, task)]

    def _set_up(self) -> Bench | None:
        wanted_bytes = max(t.cell.size_bytes or 0 for batch in self._job.batches for t in batch)
        devices, gpu = {}, None
        if runtime.is_hip != (self._job.targets[0].rocr_ordinal is not None):
            self._send(MissingLibrary(library="CuPy", detail=f"it was built for {_RUNTIME}"))
            return None
        if runtime.is_hip and not shutil.which("hipcc"):
            self._send(MissingLibrary(library="hipcc", detail="it is not on the path"))
            return None
        try:
            self._send(Preparing(step=f"starting {_RUNTIME}"))
            for target, ordinal in list(_ordinals(self._job.targets)):
                gpu = target.index
                self._send(Preparing(step=f"setting up GPU{gpu}", gpu=gpu))
                if ordinal is None:
                    raise LookupError(f"{_RUNTIME} does not list it")
                devices[gpu] = CudaDevice(target, ordinal, wanted_bytes)
            return Bench(devices, Sensors(self._job.targets, self._job.watches_xids), self._send)
        except Exception as error:
            if not runtime.is_hip and _mentions(error, _UNKNOWN_ARCHITECTURE_SIGNS):
                self._send(_unknown_architecture())
            elif _mentions(error, _MISSING_COMPILER_SIGNS):
                self._send(MissingLibrary(library="NVRTC", detail=first_line(error)))
            else:
                status, reason, code = _diagnose(error)
                self._send(Unusable(gpu=gpu, status=status, reason=reason, cuda_error=code))
            return None


def _mentions(error: Exception, signs: Sequence[str]) -> bool:
    return any(sign in str(error).lower() for sign in signs)


def _unknown_architecture() -> UnknownArchitecture:
    """For the GPU that was being set up."""
    capability = divmod(int(cupy.cuda.Device().compute_capability), 10)
    return UnknownArchitecture(capability=capability, nvrtc=nvrtc.getVersion())


def _ordinals(targets: Sequence[Target]) -> Iterator[tuple[Target, int | None]]:
    """CUDA was given the targets' UUIDs in this order; their addresses confirm it."""
    addresses = [
        pci_address(runtime.deviceGetPCIBusId(ordinal))
        for ordinal in range(runtime.getDeviceCount())
    ]
    for position, target in enumerate(targets):
        if target.pci is not None and target.pci in addresses:
            yield target, addresses.index(target.pci)
        elif runtime.is_hip and target.pci is not None:
            yield target, None  # ROCm was given numbers, so only the address proves which GPU it is
        else:
            # CuPy cuts a long PCI domain short. If no GPU is missing, the order is enough.
            yield target, position if len(addresses) == len(targets) else None


def _diagnose(error: Exception) -> tuple[Status, str, int | None]:
    code = error.status if isinstance(error, runtime.CUDARuntimeError) else None
    if isinstance(error, NoRoomError):
        return Status.SKIPPED, str(error), None
    if code == _OUT_OF_MEMORY:
        return Status.SKIPPED, "there is too little free memory", code
    if code == _DEVICE_TAKEN:
        return Status.SKIPPED, "another process holds it in exclusive mode", code
    suffix = "" if code is None else f" ({_RUNTIME} error {code})"
    next_step = _NEXT_STEPS.get(code, "Run it again; if it repeats, look for Xid errors in `dmesg`")
    if runtime.is_hip:
        next_step = "Run it again; if it repeats, look for amdgpu errors in `dmesg`"
    if (
        type(error).__name__ == "NcclError"
    ):  # its advice is already taken: the parent adds WARN lines
        return Status.ERROR, first_line(error).partition(" (run with")[0], None
    return Status.ERROR, f"{first_line(error).rstrip('.')}{suffix}. {next_step}.", code
