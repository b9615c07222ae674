"""When and where a line was logged, and which faults a later line shows to be over."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from gputopo.reading.base import Record
from gputopo.reading.events import Event, short_host

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = r"(?P<h>[0-9]{2}):(?P<m>[0-9]{2}):(?P<s>[0-9]{2}(?:\.[0-9]{1,9})?)"
_ZONE = r"(?:(?P<zone>[+-][0-9]{2}):?(?P<minutes>[0-9]{2}))"
_YEAR = r"(?P<year>[0-9]{4})"
_NAMED_DAY = rf"\b(?P<month>{'|'.join(_MONTHS)})\s+(?P<day>[0-9]{{1,2}})"
_DATES = (
    rf"{_YEAR}-(?P<month>[0-9]{{2}})-(?P<day>[0-9]{{2}})[T ]{_CLOCK}{_ZONE}?",
    rf"{_NAMED_DAY}\s+{_YEAR}\s+{_CLOCK}",  # the fabric manager
    rf"{_NAMED_DAY}\s+{_CLOCK}(?:\s+{_YEAR}\])?",  # syslog, and `dmesg -T`
)
_HOST = r"([\w][\w.-]{0,254})"
_LABELS = r"kernel|nvrm|nvidia[\w-]*|[\w.]*(?:error|warning|exception)|info|active|srun|[0-9]+"
_HOSTS = (
    rf"(?<![\w.-]){_HOST}:[0-9]+:[0-9]+\s+\[-?[0-9]+\]",  # NCCL
    rf"(?<![\w.:+-]){_HOST}\s+(?:kernel|log|(?:systemd|nv-fabricmanager|nvidia-[\w.-]+)\[[0-9]+\]):",
    rf"^\s*(?!(?:{_LABELS}):){_HOST}:\s",  # pdsh, and nccl-tests
)
_SECTION = (
    rf"^\W{{0,3}}(?:\w{{1,32}}@{_HOST}[: ].{{0,200}}[$#]\s|(?:ok|changed|fatal): \[{_HOST}\]|"
    rf"{_HOST} \| (?:changed|failed|success))"
)
_DAY = 86_400
_LONGEST_OVER_NEW_YEAR = 62 * _DAY
_YEAR_SECONDS = 12 * 31 * _DAY  # every month counts as 31 days, which keeps the order


class Moment(Record, frozen=True):
    year: int | None  # a system log leaves it out
    seconds: float  # since the year began

    def since(self, other: "Moment") -> float:
        span = self.seconds - other.seconds
        if self.year and other.year:
            return (self.year - other.year) * _YEAR_SECONDS + span
        return (span + _YEAR_SECONDS / 2) % _YEAR_SECONDS - _YEAR_SECONDS / 2


class State(Record, frozen=True, kw_only=True):
    """A line that says how one part is, which a later line may outdate."""

    part: str
    host: str | None
    moment: Moment | None
    line: int
    fault: Event | None  # None if it is healthy
    is_status: bool = False  # it answers a command, where the lines of a log may be far older
    file: str | None = None


def host_of(prefix: str) -> str | None:
    """From what stands before a message on its line."""
    found = (re.search(pattern, prefix, re.I) for pattern in _HOSTS)
    return next((each[1] for each in found if each and each[1].lower() != "localhost"), None)


def host_above(text: str, position: int) -> str | None:
    """From the last prompt or Ansible's last heading, for lines that do not name their own."""
    starts, hosts = _sections(text)
    return hosts[bisect_right(starts, position)]


@lru_cache(maxsize=1)
def _sections(text: str) -> tuple[list[int], list[str | None]]:
    found = list(re.finditer(_SECTION, text, re.I | re.M))
    return [each.start() for each in found], [None, *(each[each.lastindex or 0] for each in found)]


def moment_in(line: str) -> Moment | None:
    for pattern in _DATES:
        if found := re.search(pattern, line, re.I):
            month = found["month"].lower()
            days = 31 * (_MONTHS.index(month) + 1 if month.isalpha() else int(month))
            clock = 3600 * int(found["h"]) + 60 * int(found["m"]) + float(found["s"])
            if zone := found.groupdict().get("zone"):
                clock -= 3600 * int(zone) + 60 * int(zone[0] + found["minutes"])
            year = int(found["year"]) if found["year"] else None
            return Moment(year, (days + int(found["day"])) * _DAY + clock)
    return None


def lasting_faults(states: Sequence[State]) -> Iterator[Event]:
    """Those with no later healthy line on the same host and about the same part."""
    is_one_host = len({short_host(each.host) for each in states if each.host}) < 2
    by_part = defaultdict(list)
    for state in states:
        host = None if is_one_host or not state.host else short_host(state.host)
        by_part[state.part, host].append(state)
    backwards = _files_with_the_newest_first(states)
    for alike in by_part.values():
        healthy = [each for each in alike if each.fault is None]
        for state in alike:
            is_backwards = state.file in backwards
            if state.fault and not any(is_later(each, state, is_backwards) for each in healthy):
                yield state.fault


def is_later(new: State, old: State, is_backwards: bool = False) -> bool:
    """Without times, only the lines of one file have an order."""
    is_below = new.file == old.file and new.line > old.line
    if not (new.moment and old.moment):
        is_comparable = new.is_status or not (new.moment or old.moment or old.is_status)
        return is_comparable and new.file == old.file and is_below != is_backwards
    span = new.moment.since(old.moment)
    # Without the year, January may be before August or after it.
    is_guessed = span != new.moment.seconds - old.moment.seconds and not new.moment.year
    is_guessed &= abs(span) > _LONGEST_OVER_NEW_YEAR
    if is_guessed or not span:
        return span >= 0 and new.file == old.file and is_below != (is_backwards and not span)
    return span > 0


def _files_with_the_newest_first(states: Sequence[State]) -> set[str | None]:
    """As `journalctl -r` prints them."""
    moments = defaultdict(list)
    for state in sorted(states, key=lambda each: each.line):
        if state.moment:
            moments[state.file].append(state.moment)
    steps = {file: [b.since(a) for a, b in pairwise(each)] for file, each in moments.items()}
    return {file for file, spans in steps.items() if any(spans) and max(spans) <= 0}
