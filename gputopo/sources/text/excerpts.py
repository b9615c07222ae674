"""Gives each reader the parts of a long text that may be for it, and keeps no more than those."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from gputopo.reading.events import Event
from gputopo.sources.text.document import clean
from gputopo.sources.text.formats import Format, StreamReader, Takes
from gputopo.sources.text.fragment import Fragment, without_repeats
from gputopo.sources.text.wrappers import INNER_BREAK, Piece


class LineNumbers:
    """Readers count the lines of the clean text. This knows where those are in the file."""

    def __init__(self) -> None:
        self._count = 0  # of the clean lines so far
        # From each of `_starts` on, the file's numbers rise from the like one of `_numbers`.
        self._starts, self._numbers = array("q", [1]), array("q", [1])

    def clean_text(self, pieces: Sequence[Piece]) -> str:
        text = clean("".join(piece.text for piece in pieces))
        if len(pieces) == 1 and INNER_BREAK not in text:
            self._note(pieces[0].number)
            self._count += text.count("\n")
            return text
        numbers = (p.number + n for p in pieces for n in range(p.text.count("\n") or 1) if p.text)
        last = pieces[-1].number + pieces[-1].text.count("\n") if pieces else 0
        for line in text.removesuffix("\n").split("\n") if text else ():
            number = next(numbers, last)
            for _ in range(line.count(INNER_BREAK) + 1):
                self._note(number)
                self._count += 1
        if text and not text.endswith("\n"):
            self._count -= 1  # the next block goes on with that line
        return text.replace(INNER_BREAK, "\n")

    def _note(self, number: int) -> None:
        line = self._count + 1
        if number - self._numbers[-1] != line - self._starts[-1]:
            self._starts.append(line)
            self._numbers.append(number)

    def in_file(self, line: int) -> int:
        place = bisect_right(self._starts, line) - 1
        return self._numbers[place] + line - self._starts[place]


class Excerpt:
    """Each block with a sign, and its two neighbours if the output may have begun or gone on."""

    def __init__(self, form: Format) -> None:
        self._format = form
        self._found: list[Fragment] = []
        self._parts: list[str] = []
        self._next_line = self._kept_to = 1
        self._last, self._last_has_sign = "", False
        self._stream: StreamReader | None = None

    def offer(self, block: str, lowered: str, line_count: int) -> None:
        has_sign, first_line = self._format.shows_in(lowered), self._next_line
        self._next_line += line_count
        if self._format.takes == Takes.BLOCKS:
            found = self._format.read(block) if has_sign else ()
            self._found += (with_lines(each, lambda n: n + first_line - 1) for each in found)
            return
        if has_sign and self._last:
            self._keep(self._last, first_line - self._last.count("\n"))
        is_open = self._stream is not None and self._stream.is_open
        if is_kept := has_sign or self._last_has_sign or is_open:
            self._keep(block, first_line)
        self._last, self._last_has_sign = "" if is_kept else block, has_sign

    def _keep(self, block: str, first_line: int) -> None:
        if self._format.takes == Takes.STREAM:
            self._stream = self._stream or self._format.load()()
            self._stream.feed(block, first_line)
        else:
            # Empty lines stand in for the rest, so that each line keeps its number.
            self._parts += ["\n" * (first_line - self._kept_to), block]
            self._kept_to = first_line + block.count("\n")

    def fragments(self) -> Iterable[Fragment]:
        if self._stream:
            return self._format.labelled(self._stream.finish())
        return self._format.read("".join(self._parts)) if self._parts else self._found


def with_lines(
    fragment: Fragment, number: Callable[[int], int], file: str | None = None
) -> Fragment:
    def moved(event: Event) -> Event:
        return replace(
            event, line=event.line and number(event.line), file=file if event.line else None
        )

    states = (
        replace(each, line=number(each.line), file=file, fault=each.fault and moved(each.fault))
        for each in fragment.states
    )
    return replace(fragment, events=tuple(map(moved, fragment.events)), states=tuple(states))


def without_claimed(fragments: Sequence[Fragment]) -> Iterator[Fragment]:
    """A line that a reader understood has been judged with all that stands around it."""
    claims = sorted(claim for each in fragments for claim in each.claims)
    starts, ends = [first for first, _ in claims], list(accumulate((e for _, e in claims), max))

    def is_claimed(line: int) -> bool:
        place = bisect_right(starts, line) - 1
        return place >= 0 and line <= ends[place]

    for fragment in fragments:
        if not fragment.is_unclaimed:
            yield replace(fragment, claims=())
        elif events := [each for each in fragment.events if not is_claimed(each.line or 0)]:
            yield replace(fragment, events=without_repeats(events))
