"""Reads files and pastes. Each reader finds its own kind of output anywhere in the text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from gputopo.errors import ParseError
from gputopo.prose import listed
from gputopo.reading import Reading, snapshot
from gputopo.reading.quotations import masked
from gputopo.reading.secrets import without_secrets
from gputopo.sources.links import with_links_from_ports
from gputopo.sources.text.document import BLOCK_SIZE, Document, clean, pickle_in
from gputopo.sources.text.excerpts import Excerpt, LineNumbers, with_lines, without_claimed
from gputopo.sources.text.formats import FORMATS
from gputopo.sources.text.fragment import Fragment, without_repeats
from gputopo.sources.text.job_log import JobReader
from gputopo.sources.text.merge import merge
from gputopo.sources.text.nccl_debug import DebugLog
from gputopo.sources.text.tables import lines_of_each_shape, without_prefixes
from gputopo.sources.text.timeline import lasting_faults
from gputopo.sources.text.wrappers import unwrapped

_BLANK = re.compile(r"(?:.{0,200}nvidia-smi nvlink (?:-s|--status))?")  # but for its command line
_CAPTURE = "Save one with `nvidia-smi topo -m > topo.txt`, or with `gputopo snapshot -o FILE`."
_SNAPSHOT_MARK = f'"{snapshot.FORMAT}"'
_JSON_OBJECT = re.compile(r'\{\s*"')
_ODD_INDENTATION = re.compile(r'("(?:[^"\\\n]|\\.)*")|[\xa0\ufffd]')
_DUMP_KEY = re.compile('"(?:pg_config|collective_seq_id)"')


class _UnknownTextError(ParseError):
    """The input is text, and no reader knows it."""


class _Logs(NamedTuple):
    debug: DebugLog
    job: JobReader


def read(documents: Sequence[Document], must_recognise_all: bool = True) -> tuple[Reading, bool]:
    """One machine, and whether it comes from a snapshot."""
    fragments: list[Fragment] = []
    left_out: list[str] = []
    unknown: list[tuple[Document, ParseError]] = []
    logs = _Logs(DebugLog(), JobReader())  # a job may write one file for each rank
    for document, name in zip(documents, _short_names(documents), strict=True):
        with _errors_naming(document):
            blocks = iter(document.blocks)
            first = next(blocks, "")
            if snapshot.is_in(first):
                if document.is_in_folder and len(documents) > 1:
                    raise ParseError("the folder has snapshots", "Check them with `gputopo fleet`.")
                return read_snapshot("".join([first, *blocks]), len(documents) == 1), True
            try:
                if _took_dump(logs.job, document, first, blocks, name):
                    continue
            except ParseError as error:  # a rank may have been killed as it wrote
                unknown.append((document, error))
                continue
            # `nvidia-smi nvlink -s` prints nothing for cards without NVLink.
            is_blank = len(first) < BLOCK_SIZE and _BLANK.fullmatch(clean(first).strip())
            if is_blank and "\0" not in first and len(left_out) < len(documents) - 1:
                left_out.append(f"{document.name} is empty, and was left out.")
                continue
            debug_lines = logs.debug.line_count
            found = _fragments(chain([first], blocks), logs, name)
            if logs.debug.line_count == debug_lines and all(each.variables for each in found):
                unknown.append((document, _unrecognised(first)))
        fragments += [replace(fragment, file=document.name) for fragment in found]
    job_log = logs.job.log()
    has_run = any(each.numbered_by and not each.is_by_address for each in fragments)
    # A crash of any program says nothing of the GPUs in an output beside it.
    has_crash = bool(job_log.clues) and (has_run or not fragments)
    has_job = logs.job.is_of_a_job or logs.debug.line_count > 0 or has_crash
    if must_recognise_all:
        left_out += _without_output(unknown, has_job, is_alone=not fragments)
    if has_job and (job_log.clues or not (fragments or logs.debug.line_count)):
        fragments.append(Fragment(output="a job's log"))
    if faults := without_repeats(lasting_faults([s for each in fragments for s in each.states])):
        fragments.append(Fragment(events=faults))
    reading = merge([*fragments, *logs.debug.fragments()])
    reading = replace(reading, job_log=job_log if has_job else None)
    if saved := [each for each in fragments if each.saved_host is not None]:
        from gputopo.sources.text.collected import with_saved_host

        reading = with_saved_host(reading, saved)
    else:
        reading = with_links_from_ports(reading)
    if cause := snapshot.impossible_value(reading):
        raise ParseError(f"the input holds an impossible value ({cause})", "Capture it again.")
    problems = (*reading.problems, *(left_out if must_recognise_all else ()))
    return masked(replace(reading, problems=problems)), False


def _took_dump(
    job: JobReader, document: Document, first: str, blocks: Iterable[str], name: str | None
) -> bool:
    pickle = pickle_in(document) if first.startswith("\ufffd") else None
    if pickle is None and not (first.lstrip().startswith("{") and _DUMP_KEY.search(first)):
        return False
    from gputopo.sources.text import flight_recorder

    if pickle and document.is_in_folder and b"pg_config" not in pickle:
        return False
    job.add_dump(*flight_recorder.read(pickle or "".join([first, *blocks]), name))
    return True


def _without_output(
    unknown: Sequence[tuple[Document, ParseError]], has_job: bool, is_alone: bool
) -> list[str]:
    """Any text may be a part of a job's log, and a folder may hold anything."""
    others = []
    for document, error in unknown:
        if has_job and isinstance(error, _UnknownTextError):
            continue
        if not (document.is_in_folder and (has_job or not is_alone)):
            raise ParseError(error.cause, error.next_step, document.name)
        others.append(document.name)
    return [f"Nothing in {listed(others)} could be read."] if others else []


def _short_names(documents: Sequence[Document]) -> list[str | None]:
    """As much of the end of each path as tells them apart."""
    paths = [PurePath(each.name or "").parts for each in documents]
    length = next(n for n in count(1) if len({each[-n:] for each in paths}) == len(set(paths)))
    return ["/".join(each[-length:]) or None for each in paths]


def read_snapshot(text: str, is_alone: bool = True) -> Reading:
    """It may stand in a code fence or a quotation, or under a title."""
    if "\xa0" in text or "\ufffd" in text:
        text = _ODD_INDENTATION.sub(lambda found: found[1] or " ", text)
    text = without_prefixes(text, text.find('"format"')).strip()
    if not (text.startswith("{") and text.endswith("}")):
        start = opening.start() if (opening := _JSON_OBJECT.search(text)) else 0
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            end = len(text)  # `decode` says what is wrong with it
        else:
            logs = _Logs(DebugLog(), JobReader())
            others = _fragments([f"{text[:start]}\n{text[end:]}"], logs, None)
            is_alone = is_alone and not (others or logs.debug.line_count or logs.job.is_of_a_job)
        text = text[start:end]
    if not is_alone:
        raise _snapshot_among_others()
    return snapshot.decode(text)


def _snapshot_among_others() -> ParseError:
    return ParseError("a snapshot cannot be merged with other input", "Give it alone.")


def _fragments(blocks: Iterable[str], logs: _Logs, file: str | None) -> list[Fragment]:
    excerpts, numbers = [Excerpt(each) for each in FORMATS], LineNumbers()
    texts = map(logs.job.take, map(numbers.clean_text, unwrapped(blocks)))
    try:
        for number, block in enumerate(_refilled(map(logs.debug.take, texts))):
            if number and _SNAPSHOT_MARK in block:
                raise _snapshot_among_others()
            lowered, line_count = lines_of_each_shape(block), block.count("\n")
            for excerpt in excerpts:
                excerpt.offer(block, lowered, line_count)
        found = [fragment for excerpt in excerpts for fragment in excerpt.fragments()]
    except ParseError as error:
        line = error.line and numbers.in_file(error.line)
        raise ParseError(error.cause, error.next_step, line=line) from None
    logs.job.end_file(file, numbers.in_file)
    return [with_lines(each, numbers.in_file, file) for each in without_claimed(found)]


def _refilled(blocks: Iterable[str]) -> Iterator[str]:
    """Joins the blocks that taking out the debug log has left short."""
    pending = ""
    for block in blocks:
        pending += block
        if len(pending) >= BLOCK_SIZE // 2:
            yield pending
            pending = ""
    yield pending


def _unrecognised(start: str) -> ParseError:
    if not start.strip():
        return ParseError("the input is empty", _CAPTURE)
    if start.count("\0") + start.count("\ufffd") > len(start) / 20:
        return ParseError("the input is binary, not text; unpack it if it is compressed", _CAPTURE)
    formats = "; ".join([*(each.name for each in FORMATS), "the logs of jobs", "snapshots"])
    return _UnknownTextError(
        f"there is no GPU matrix or log in the input. These are read: {formats}", _CAPTURE
    )


@contextmanager
def _errors_naming(document: Document) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        cause = without_secrets(error.cause)
        raise ParseError(cause, error.next_step, document.name, error.line) from None
