"""Reads the dumps of PyTorch's flight recorder, which has one for each rank."""

import io
import pickle
import pickletools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec

from gputopo.errors import ParseError
from gputopo.jobs import signs
from gputopo.reading.base import Count
from gputopo.reading.job import DEFAULT_GROUP, Call, Clue

_Name = Annotated[str, msgspec.Meta(max_length=200)]
_NEXT_STEP = "Give the files as PyTorch's flight recorder wrote them, one for each rank."
_MOST_DIMENSIONS = 8


class _RecordedCall(msgspec.Struct):
    process_group: tuple[_Name, _Name]
    collective_seq_id: Count
    profiling_name: _Name
    state: str = ""
    retired: bool = False  # with gloo, `state` never changes
    is_p2p: bool = False
    input_sizes: Any = None


class _DumpFile(msgspec.Struct):
    pg_config: dict[str, Any]
    entries: list[_RecordedCall] = []


class Dump(NamedTuple):
    clues: list[Clue]
    rank: int
    rank_count: int


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it refers to code, which a dump never does")


def read(data: bytes | str, name: str | None) -> Dump:
    """From a pickle, or from JSON."""
    file = PurePath(name or "").name
    numbers = re.findall(r"(?i)rank[_-]?([0-9]{1,7})", file) or re.findall("[0-9]{1,7}", file)
    if not numbers:
        raise ParseError("the name of a dump does not end in its rank", _NEXT_STEP)
    try:
        plain = _unpickled(data) if isinstance(data, bytes) else msgspec.json.decode(data)
        dump = msgspec.convert(plain, _DumpFile)
    except Exception as error:  # a damaged pickle can raise any kind
        raise ParseError(f"it is no dump of a flight recorder ({error})", _NEXT_STEP) from None
    rank, world = int(numbers[-1]), dump.pg_config.get(DEFAULT_GROUP)
    members = world.get("ranks") if isinstance(world, dict) else None
    count = len(re.findall("[0-9]+", members)) if isinstance(members, str) else 0
    return Dump([_clue(each, rank, name) for each in _telling(dump.entries)], rank, count)


def _unpickled(data: bytes) -> object:
    # The unpickler makes room for as many objects as the highest number that it is given.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise pickle.UnpicklingError("it is damaged")
    return _Unpickler(io.BytesIO(data)).load()


def _is_pending(entry: _RecordedCall) -> bool:
    return entry.state != "completed" and not (entry.retired and entry.profiling_name[:4] == "gloo")


def _telling(entries: list[_RecordedCall]) -> Iterator[_RecordedCall]:
    """Of each group, the first that the rank waits in, and the last that it called."""
    last = {(each.process_group[0], each.is_p2p): each for each in entries}
    waiting = {(e.process_group[0], e.is_p2p): e for e in reversed(entries) if _is_pending(e)}
    yield from waiting.values()
    yield from (each for group, each in last.items() if each is not waiting.get(group))


def _clue(entry: _RecordedCall, rank: int, file: str | None) -> Clue:
    group, number = entry.process_group[0], entry.collective_seq_id
    call = Call(
        group=group,
        number=None if entry.is_p2p else number,
        operation=entry.profiling_name.rpartition(":")[2].upper(),
        size=_first_shape(entry.input_sizes),
        is_pending=_is_pending(entry),
    )
    state = "waits in" if call.is_pending else "last completed"
    size = f" of {call.size}" if call.size else ""
    text = f"rank {rank} {state} {call.operation}{size}, number {number} of group {group}"
    sign = signs.PENDING if call.is_pending else signs.LAST_CALL
    return Clue(sign=sign.code, text=text, file=file, rank=rank, call=call, is_fatal=True)


def _first_shape(sizes: object) -> str | None:
    shape = sizes[0] if isinstance(sizes, list) and sizes else None
    if not isinstance(shape, list | tuple):
        return None
    return str([n for n in shape[:_MOST_DIMENSIONS] if isinstance(n, int) and n < 2**63])
