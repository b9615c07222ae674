"""Takes a tool's output out of the JSON or CSV in which a logger, Ansible or a notebook put it."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import groupby, pairwise
from typing import NamedTuple

from gputopo.reading.snapshot import FORMAT

# The last part of a key or a column's name, in lower case and without a leading @ or _.
_MESSAGES = (
    "log", "message", "msg", "textpayload", "raw", "line", "body", "output", "content",
    "stdout", "stderr", "stdout_lines", "stderr_lines", "text", "text/plain", "traceback",
)  # fmt: skip
_COMMANDS = ("source", "cmd")
_TIMES = ("time", "timestamp", "realtime_timestamp", "ts", "date", "timegenerated")
_HOSTS = ("host", "hostname", "node_name", "computer")
_PROGRAMS = ("syslog_identifier", "ident")

_MESSAGE_KEY = re.compile(rf"""[".@_](?:{"|".join(_MESSAGES)})"\s*:\s*["\[]""", re.I)
_JSON_OPENING = re.compile(r'(?:\[\s*)?\{\s*"')
_DOCKER_RECORD = re.compile(
    r'^\{"log": ?("(?!\{).*"), ?"stream": ?"std(?:out|err)", ?"time": ?"[^"]*"\}\r?$', re.M
)
_CSV_HEADER = re.compile(r'[,;\t]"?[@_]?(?:[mM]essage|[tT]ime|raw|textPayload|[lL]ine\b)')
_CSV_TIME = re.compile(r"[\w ,./@+-]{0,24}[0-9]:[0-9]{2}[0-9:.,+-]{0,20}[ A-Z]{0,5}|[0-9.]{10,20}")
_TELLING = re.compile(" |error|fail", re.I)  # which an id, a level or a name never has
_LONGEST_JSON = 2**24  # characters
_MOST_FALSE_STARTS = 100  # in one block

# Within a piece, a line feed is one of the file, and a vertical tab is one that a wrapper hid.
INNER_BREAK = "\v"


class Piece(NamedTuple):
    """Whole lines, and the number that the first has in the file."""

    number: int
    text: str


class _WrappedRecord(NamedTuple):
    pieces: list[Piece]
    time: str  # as it is written; empty for text that was not wrapped


def unwrapped(blocks: Iterable[str]) -> Iterator[list[Piece]]:
    unwrapper = _Unwrapper()
    for block in blocks:
        yield unwrapper.take(block, is_last=False)
    yield unwrapper.take("", is_last=True)


class _Unwrapper:
    def __init__(self) -> None:
        self._number = 1  # of the next line
        self._pending = ""  # the start of a JSON value that goes on in the next block
        self._columns: list[str] = []
        self._delimiter = ","
        # Other fields that may say something. They follow the messages, to keep tables whole.
        self._remarks: dict[str, int] = {}

    def take(self, block: str, is_last: bool) -> list[Piece]:
        text, self._pending = self._pending + block, ""
        if inner := _of_docker(text):
            return self._plain(inner).pieces
        records = self._of_csv(text) if self._has_csv(text) else self._of_json(text, is_last)
        pieces = [piece for record in _oldest_first(records) for piece in record.pieces]
        pieces += (Piece(number, _line(remark)) for remark, number in self._remarks.items())
        self._remarks.clear()
        return pieces

    def _plain(self, text: str) -> _WrappedRecord:
        piece = Piece(self._number, text)
        self._number += text.count("\n")
        return _WrappedRecord([piece], "")

    def _of_json(self, text: str, is_last: bool) -> Iterator[_WrappedRecord]:
        done = position = false_starts = 0
        decode = json.JSONDecoder(strict=False).raw_decode
        has_messages = '"' in text and _MESSAGE_KEY.search(text) is not None
        while has_messages and (opening := _JSON_OPENING.search(text, position)):
            start = opening.start()
            try:
                value, position = decode(text, start)
                records = list(self._of_value(value, {}))
            except (ValueError, RecursionError) as error:
                is_cut = getattr(error, "pos", 0) >= len(text.rstrip())
                if is_cut and not is_last and len(text) - start < _LONGEST_JSON:
                    end = max(done, text.rfind("\n", 0, start) + 1)
                    text, self._pending = text[:end], text[end:]
                    break
                position, false_starts = opening.end(), false_starts + 1
                has_messages = false_starts < _MOST_FALSE_STARTS
                continue
            if records:
                yield from self._between(text[done:start])
                yield from self._numbered(records, text[start:position])
                done = position
        yield from self._between(text[done:]) if done else [self._plain(text)]

    def _between(self, text: str) -> Iterator[_WrappedRecord]:
        """What stands around JSON values. Their line ends and commas are of no use."""
        record = self._plain(text)
        if text.strip(" \t\r\n,[]"):
            yield _WrappedRecord(
                [Piece(record.pieces[0].number, text.removesuffix("\n") + "\n")], ""
            )

    def _of_value(
        self, value: object, around: Mapping[str, str]
    ) -> Iterator[tuple[list[str], Mapping[str, str]]]:
        """The lines of each message, with the time and the host that the records around it give."""
        if isinstance(value, list):
            yield from (found for each in value for found in self._of_value(each, around))
        if not isinstance(value, dict) or value.get("format") == FORMAT:
            return
        named = [(_plain_name(key), each) for key, each in value.items()]  # names may repeat
        fields = dict(named)
        around = {**around, **_time_and_host(fields)}
        is_job = "outputs" in fields or "cell_type" in fields or "stdout" in fields
        for name in _COMMANDS if is_job else ():
            if words := _strings(fields.get(name)):
                lines = [" ".join(words)] if name == "cmd" else words
                yield [f"$ {line}" for line in lines], {}
        has_message, remarks = False, []
        for name, each in named:
            if is_job and name in _COMMANDS:
                continue
            if name in _MESSAGES and (lines := _strings(each)):
                has_message = True
                if f"{name}_lines" not in fields:
                    yield from self._of_message(lines, around)
            elif isinstance(each, list | dict):
                inner = list(self._of_value(each, around))
                has_message |= bool(inner)
                yield from inner
                remarks += _prose_in(each, is_deep=not inner)
            elif name not in _TIMES:
                remarks += _prose_in(each)
        for remark in remarks if has_message else ():
            self._remarks.setdefault(remark, self._number)

    def _of_message(
        self, lines: list[str], around: Mapping[str, str]
    ) -> Iterator[tuple[list[str], Mapping[str, str]]]:
        """A logger may have wrapped another's record."""
        inner = []
        if len(lines) == 1 and lines[0].startswith('{"'):
            with suppress(ValueError):
                inner = list(self._of_value(json.loads(lines[0]), around))
        yield from inner or [(lines, around)]

    def _numbered(
        self, messages: Sequence[tuple[list[str], Mapping[str, str]]], source: str
    ) -> Iterator[_WrappedRecord]:
        """Each line is looked for in the JSON's text, where that has several."""
        cursor, has_lines = 0, "\n" in source
        for lines, around in messages:
            # As in a system log, which is where the readers look for them.
            program = around.get("program", "log")
            prefix = (
                f"{around.get('time', '')} {around['host']} {program}: " if "host" in around else ""
            )
            pieces = []
            for line in lines:
                spelled = json.dumps(line[:20])[:-1] if has_lines else ""
                if has_lines and (found := source.find(spelled, cursor, cursor + 2**16)) >= 0:
                    self._number += source.count("\n", cursor, found)
                    cursor = found + 1
                pieces.append(Piece(self._number, _line(line, prefix)))
            yield _WrappedRecord(pieces, around.get("time", "?"))
        self._number += source.count("\n", cursor)

    def _has_csv(self, text: str) -> bool:
        for _, found in zip(range(_MOST_FALSE_STARTS), _CSV_HEADER.finditer(text), strict=False):
            start = text.rfind("\n", max(0, found.start() - 1000), found.start()) + 1
            header = text[max(start, found.start() - 1000) : found.end() + 1000].partition("\n")[0]
            columns = [name.strip('\ufeff" \r') for name in header.split(found[0][0])]
            names = set(map(_plain_name, columns))
            if not (names.isdisjoint(_MESSAGES) or names.isdisjoint(_TIMES)):
                self._columns, self._delimiter = columns, found[0][0]
        return bool(self._columns)

    def _of_csv(self, text: str) -> Iterator[_WrappedRecord]:
        lines = re.findall(r".*\n|.+", text)
        rows, done = csv.reader(lines, delimiter=self._delimiter), 0
        with suppress(csv.Error):
            for row in rows:
                source, done = "".join(lines[done : rows.line_num]), rows.line_num
                fields = dict(zip(self._columns, row, strict=False))
                times = [cell for name, cell in fields.items() if _plain_name(name) in _TIMES]
                is_whole = len(row) == len(self._columns) and any(map(_CSV_TIME.fullmatch, times))
                if messages := list(self._of_value(fields, {})) if is_whole else []:
                    yield from self._numbered(messages, source)
                else:
                    yield from self._of_json(source, is_last=True)
        yield from self._of_json("".join(lines[done:]), is_last=True)


def _of_docker(text: str) -> str | None:
    """The commonest long log has a quicker way, where it fills a block."""
    strings = _DOCKER_RECORD.findall(text) if text.startswith('{"log":') else []
    if strings and len(strings) == text.count("\n") and text.endswith("\n"):
        with suppress(ValueError, AttributeError):
            return "".join(map(_line, json.loads(f"[{','.join(strings)}]")))
    return None


def _strings(value: object) -> list[str]:
    """journald gives a message that has control characters as a list of bytes."""
    if not isinstance(value, list):
        return [value] if isinstance(value, str) else []
    if all(type(each) is int and 0 <= each < 256 for each in value):
        return [bytes(value).decode(errors="replace")] if value else []
    return value if all(isinstance(each, str) for each in value) else []


def _plain_name(key: str) -> str:
    return key.lower().rpartition(".")[2].lstrip("@_")


def _prose_in(value: object, is_deep: bool = True) -> list[str]:
    """The strings in a field that may say something. Those below a message are read with it."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if is_deep and key.lower() not in _TIMES]
    if isinstance(value, list):
        parts = (each for each in value if is_deep or isinstance(each, str))
        return [text for each in parts for text in _prose_in(each)]
    return [value] if isinstance(value, str) and _TELLING.search(value) else []


def _time_and_host(fields: Mapping[str, object]) -> dict[str, str]:
    found = {}
    for name, value in fields.items():
        if name in _TIMES and isinstance(value, str | int | float):
            found["time"] = _readable(str(value))
        elif name in _HOSTS and isinstance(value, str) and re.fullmatch(r"[\w.-]{1,255}", value):
            found["host"] = value
        elif name in _PROGRAMS and value == "nv-fabricmanager":  # its lines do not name it
            found["program"] = f"{value}[0]"
    return found


def _readable(time: str) -> str:
    """A count of seconds, or of their thousandths or millionths, becomes a date."""
    if not (count := re.fullmatch(r"([0-9]{10})\.?([0-9]*)", time)):
        return time
    return f"{datetime.fromtimestamp(int(count[1]), timezone.utc):%Y-%m-%dT%H:%M:%S}.{count[2]:0<6}"


def _line(message: str, prefix: str = "") -> str:
    lines = message.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return (prefix + f"{INNER_BREAK}{prefix}".join(lines) + "\n").encode(errors="replace").decode()


def _oldest_first(records: Iterable[_WrappedRecord]) -> Iterator[_WrappedRecord]:
    """A cloud's console lists the newest record first, which turns a table upside down."""
    for _, group in groupby(records, lambda record: bool(record.time)):
        run = list(group)
        is_reversed = run[0].time > run[-1].time and all(a.time >= b.time for a, b in pairwise(run))
        yield from reversed(run) if is_reversed else run
