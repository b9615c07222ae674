"""What a survey learns that no snapshot holds, kept beside them so that DIR can be judged again."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from gputopo.errors import ParseError
from gputopo.files import write_atomically
from gputopo.fleet.switches import Switches
from gputopo.reading.base import Record
from gputopo.reading.health import NicErrors
from gputopo.reading.measurement import Status
from gputopo.sources.text.document import read_text

RECORD_FILE = "survey.record"
_LONGEST_STEM = 100


class Host(Record, frozen=True, kw_only=True):
    name: str
    file: str
    # The remarks hold until the file changes: a later snapshot speaks for itself.
    digest: str | None = None
    why_absent: str | None = None
    why_unmeasured: str | None = None


class Trial(Record, frozen=True, kw_only=True):
    """One all-reduce. Hosts are positions in the record, since two may have one name."""

    hosts: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
    ranks: int
    status: Status
    gb_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    reason: str | None = None
    caveat: str | None = None
    nics: tuple[str, ...] = ()  # the one NIC of each host, in the trial of a rail


class WatchedNic(Record, frozen=True, kw_only=True):
    host: int
    name: str
    errors: NicErrors


class NetworkTrials(Record, frozen=True, kw_only=True):
    size_bytes: Annotated[int, msgspec.Meta(gt=0, lt=2**50)]
    left_out: tuple[Trial, ...] = ()  # hosts that could not take part, each alone
    whole: Trial | None = None
    groups: tuple[tuple[Trial, ...], ...] = ()  # the pairs, for each kind of host
    rails: tuple[tuple[Trial, ...], ...] = ()  # the pairs, for each rail of each kind
    worst: tuple[tuple[Trial, ...], ...] = ()  # each pair's worst result, where it was repeated
    repeats: int = 0
    nics: tuple[WatchedNic, ...] = ()  # those whose error counters rose
    switches: Switches | None = None
    is_complete: bool = False


class SurveyRecord(Record, frozen=True, kw_only=True):
    version: Literal[1]
    taken_at: str
    hosts: tuple[Host, ...]
    network: NetworkTrials | None = None
    # Surveys that this one replaced, whose all-reduce found a fault that none has tested since.
    earlier: "tuple[SurveyRecord, ...]" = ()

    def save(self, directory: Path) -> None:
        write_atomically(directory / RECORD_FILE, msgspec.json.encode(self).decode() + "\n")


def load_record(directory: Path, file: str) -> SurveyRecord:
    """`file` may be in a subfolder. The hosts' files are then named from `directory` too."""
    path = directory / file
    try:
        record = msgspec.json.decode(read_text(path) if path.is_file() else "", type=SurveyRecord)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ParseError(f"it is damaged ({error})", "Run the survey again.") from None
    return _below(record, file.removesuffix(RECORD_FILE))


def _below(record: SurveyRecord, folder: str) -> SurveyRecord:
    if any(not 0 <= host < len(record.hosts) for host in _hosts_named(record)):
        raise ParseError("it names a host that it does not list", "Run the survey again.")
    hosts = tuple(replace(host, file=folder + host.file) for host in record.hosts)
    return replace(record, hosts=hosts, earlier=tuple(_below(e, folder) for e in record.earlier))


def _hosts_named(record: SurveyRecord) -> Iterator[int]:
    if network := record.network:
        groups = (network.left_out, *network.groups, *network.rails, *network.worst)
        yield from (host for group in groups for trial in group for host in trial.hosts)
        yield from network.whole.hosts if network.whole else ()
        yield from (nic.host for nic in network.nics)


def digest_of(path: Path) -> str | None:
    try:
        return hashlib.sha256(read_text(path).encode()).hexdigest() if path.is_file() else None
    except (ParseError, OSError):
        return None


def file_names(hosts: Iterable[str]) -> Iterator[str]:
    """Plain names that differ even where the file system ignores case."""
    seen: dict[str, Iterator[int]] = {}
    for host in hosts:
        stem = re.sub(r"^[.-]|[^A-Za-z0-9._-]", "_", host[:_LONGEST_STEM]) or "_"
        number = next(seen.setdefault(stem.lower(), count(1)))
        yield f"{stem}.json" if number == 1 else f"{stem}+{number}.json"
