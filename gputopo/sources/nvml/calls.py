"""Calls into NVML. A query that fails leaves its fact unknown; only a lost GPU raises.

This package writes out the numbers of nvml.h, because older bindings lack some of their names and
have others wrong.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import pynvml

from gputopo.reading.devices import pci_address

INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
RESET_REQUIRED = 16
_NOT_FOUND = 6
_FUNCTION_NOT_FOUND = 13
_GPU_IS_LOST = 15
_VERSION_REFUSED = 25
_NOTHING_TO_READ = (
    INVALID_ARGUMENT,
    NOT_SUPPORTED,
    _NOT_FOUND,
    _FUNCTION_NOT_FOUND,
    _VERSION_REFUSED,
)
_FIELD_MEMBERS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal"}

# The old `pynvml` distribution shadows nvidia-ml-py, and keeps its own binding in a submodule.
_binding = getattr(pynvml, "nvml", pynvml)
IS_OLD_PACKAGE = _binding is not pynvml

_OutParameter = ctypes.Structure | ctypes.c_int


class NvmlDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.failed: dict[str, str] = {}  # the queries that should have worked, and their errors
        self.asked_for_reset = False

    def uuid(self) -> str:
        """Raises on any failure, since a GPU that cannot name itself is of no use."""
        return str(_call("nvmlDeviceGetUUID", self.handle))

    def get(self, query: str, *arguments: object) -> Any:
        return self.attempt(query, *arguments)[0]

    def attempt(self, query: str, *arguments: object) -> tuple[Any, int | None]:
        """The answer, or None and NVML's error code."""
        try:
            return _call(f"nvmlDeviceGet{query}", self.handle, *arguments), None
        except pynvml.NVMLError as error:
            self._note(query, error.value)
            return None, error.value

    def fill(self, query: str, answer: _OutParameter) -> bool:
        if status := call_driver(f"nvmlDeviceGet{query}", self.handle, ctypes.byref(answer)):
            self._note(query, status)
        return not status

    def number(self, query: str) -> int | None:
        """The same, for an answer that is one integer."""
        answer = ctypes.c_int()
        return answer.value if self.fill(query, answer) else None

    def field(self, field: int) -> Any:
        return self.fields(field, [0])[0]

    def fields(self, field: int, links: Iterable[int]) -> dict[int, Any]:
        """One field of several links, in one call."""
        links = list(links)
        values = dict.fromkeys(links)
        entries = self.get("FieldValues", [(field, link) for link in links]) if links else None
        for link, entry in zip(links, entries or (), strict=False):
            if entry.nvmlReturn in (_GPU_IS_LOST, RESET_REQUIRED):
                self._note("FieldValues", entry.nvmlReturn)
            values[link] = value_of(entry)
        return values

    def _note(self, query: str, status: int) -> None:
        if status == _GPU_IS_LOST:
            raise pynvml.NVMLError(status)
        if status == RESET_REQUIRED:
            self.asked_for_reset = True
        elif status not in _NOTHING_TO_READ:
            self.failed[query] = str(pynvml.NVMLError(status))


def ask(function: str, *arguments: object) -> Any:
    try:
        return _call(function, *arguments)
    except pynvml.NVMLError:
        return None


def call_driver(function: str, *arguments: object) -> int:
    """Goes round the binding, which may lack a function that the driver has. Returns the status."""
    try:
        return int(_binding._nvmlGetFunctionPointer(function)(*arguments))
    except pynvml.NVMLError as error:
        return int(error.value)


def versioned(struct: type[ctypes.Structure], version: int) -> ctypes.Structure:
    return struct(version=version << 24 | ctypes.sizeof(struct))


def value_of(entry: Any) -> Any:
    # A failed entry does not raise, and its value is garbage.
    if entry.nvmlReturn != 0 or entry.valueType not in _FIELD_MEMBERS:
        return None
    return getattr(entry.value, _FIELD_MEMBERS[entry.valueType], None)


def address_of(pci_info: Any) -> str | None:
    try:
        return None if pci_info is None else pci_address(_decoded(pci_info.busId))
    except UnicodeDecodeError:  # Windows gives a switch an unprintable address
        return None


def _call(function: str, *arguments: object) -> Any:
    if not hasattr(pynvml, function):
        raise pynvml.NVMLError(_FUNCTION_NOT_FOUND)
    # Before 11.5, the old package takes and gives bytes. Later bindings take either.
    encoded = (each.encode() if isinstance(each, str) else each for each in arguments)
    return _decoded(getattr(pynvml, function)(*encoded))


def _decoded(answer: Any) -> Any:
    return answer.decode() if isinstance(answer, bytes) else answer
