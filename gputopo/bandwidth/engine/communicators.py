"""NCCL's communicators for this process's GPUs, all driven by one thread."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from gputopo.bandwidth.collectives import RankBuffers
from gputopo.bandwidth.engine.device import CudaDevice
from gputopo.bandwidth.protocol import RankRange, UniqueId
from gputopo.child import Send

_POLL_SECONDS = 0.0005


class NcclMissingError(Exception):
    """libnccl cannot be loaded."""


class Communicators:
    def __init__(
        self, devices: Sequence[CudaDevice], rank_range: RankRange | None, send: Send
    ) -> None:
        self.devices, self._nccl = devices, import_nccl()
        self.rank_count = rank_range.rank_count if rank_range else len(devices)
        first = rank_range.first_rank if rank_range else 0
        self.ranks = dict(enumerate(devices, first))
        if rank_range:
            self._handles = self._join(rank_range.unique_id or self._new_id(send))
        else:
            self._handles = list(self._nccl.NcclCommunicator.initAll([d.ordinal for d in devices]))

    def queue(self, call: Callable[[RankBuffers], None], chunk_bytes: int) -> None:
        self._nccl.groupStart()
        for (number, device), handle in zip(self.ranks.items(), self._handles, strict=True):
            buffers = device.outgoing, device.incoming
            call(
                RankBuffers(
                    handle, number, self.rank_count, *buffers, chunk_bytes, device.stream.ptr
                )
            )
        self._nccl.groupEnd()

    def wait(self) -> None:
        """Polls, because after an asynchronous error NCCL's kernels may never end."""
        while True:
            are_idle = [device.is_idle() for device in self.devices]
            for handle in self._handles:
                handle.check_async_error()
            if all(are_idle):
                return
            time.sleep(_POLL_SECONDS)

    def destroy(self) -> None:
        for handle in self._handles:
            handle.destroy()

    def _new_id(self, send: Send) -> bytes:
        unique_id = bytes(char % 256 for char in self._nccl.get_unique_id())
        send(UniqueId(value=unique_id))
        return unique_id

    def _join(self, unique_id: bytes) -> list[Any]:
        # CuPy 13 holds an id as a tuple of C chars, and CuPy 14 as bytes.
        is_bytes = int(cupy.__version__.partition(".")[0]) >= 14
        native_id = unique_id if is_bytes else _as_chars(unique_id)
        handles = []
        self._nccl.groupStart()
        for number, device in self.ranks.items():
            device.use()
            handles.append(self._nccl.NcclCommunicator(self.rank_count, native_id, number))
        self._nccl.groupEnd()
        return handles


def import_nccl() -> Any:
    try:
        from cupy.cuda import nccl
    except ImportError as error:
        raise NcclMissingError(str(error)) from error
    # A missing library does not always fail the import.
    if not nccl.available:
        raise NcclMissingError("libnccl was not found")
    return nccl


def _as_chars(data: bytes) -> tuple[int, ...]:
    """C's char is signed on x86-64, and unsigned on aarch64."""
    is_signed = platform.machine() != "aarch64"
    return tuple(memoryview(data).cast("b" if is_signed else "B"))
