"""Reads the logs of a job: its errors, its ranks and their hosts, and its progress."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from gputopo.jobs import signs
from gputopo.reading.job import Clue, Interface, JobLog, LogStream
from gputopo.sources.text.fragment import is_only_mentioned
from gputopo.sources.text.job_lines import RANK, LogLine
from gputopo.sources.text.job_messages import JOB_MESSAGES, Is, JobMessage
from gputopo.sources.text.job_streams import OpenStream, ProcessLabel
from gputopo.sources.text.tables import has_any, lines_of_each_shape, lowered, spaced

_Handler = Callable[[LogLine, OpenStream], None]
_Hit = tuple[re.Match[str], _Handler]

# After so many lines of one message, lines that differ only in their digits are read once a block.
_MOST_LINES_READ = 12_000
_SECONDARY = (signs.EXCEPTION, signs.STORAGE)  # if raised while another exception is handled
_TAIL = 2**12  # characters of a block without errors, in which its progress is read
_SIGNS_OF_A_JOB = ("torch/distributed/", "[c10d]", "[rank0]:[", "ccl info", "communicators...")
_SIGNS_OF_A_TRACEBACK = ("traceback (most recent", '.py", line ', "terminate called")
_FRAMEWORKS = ("torch/", "megatron", "deepspeed", "vllm/", "sglang/", "jax/", "dataparallel")
_SERVING = 'throughput:|startup complete|" 200 ok'
_PROGRESS = f"loss|reward|it/s|s/it|{_SERVING}"
_ASIDE = "exception ignored|exception in thread|--- logging error|in atexit|in _run_finalizers"
_STEP = r"(?:(?:step|iter|iteration|epoch|batch)s?\W{0,12}|\| ?)([0-9][0-9./]{0,30})"
_GREETING = rf"rank[\s:=]{{1,4}}{RANK} ?(?:of|/) ?{RANK}\W? on (?:host |node )?([\w.-]{{1,255}})"
_NO_HOST = r"cuda|cpu|gpu[0-9]?|device|[0-9]+"
_INTERFACE = r"([a-z][\w.-]{1,31}):([\w.:%-]{3,80})<"
_FINISHED = r"training (?:has |is )?(?:finished|completed?|done)\b|finished training|train_runtime"
_ENGINE_STARTED = "torch distributed ends|to load model|loading weights|is assigned as"
# In a report of NCCL's RAS, the last ranks that are listed are those that lag.
_RAS_MISMATCH = r"#0-0 \(\w+\) mismatch((?:\n.{0,200}(?:operation|managed by).{0,200}){2,64})"
_RAS_COUNT = r"launched up to (?:\w+ )?operation ([0-9]{1,15})"


class JobReader:
    """Is given the blocks of one file after another."""

    def __init__(self) -> None:
        self.is_of_a_job = False
        self._clues: list[tuple[ProcessLabel, Clue]] = []
        self._streams: list[LogStream] = []
        self._open: dict[str | None, OpenStream] = {}  # of this file, by label
        self._line_count = 0
        self._read: Counter[str] = Counter()
        self._rank_count = 0
        self._ranks: dict[int, str | None] = {}
        self._places: dict[ProcessLabel, tuple[int, int]] = {}  # in its largest communicator
        self._interfaces: dict[Interface, None] = {}
        self._ras_reports: set[str] = set()
        self._has_started = self._has_traceback = self._is_abridged = False
        self._dumps: set[int] = set()
        start_engine = partial(self._start, signs.ENGINE_STALLED)
        # The lines that are no errors: a word that each has, its pattern, and what it tells.
        self._notes: list[tuple[str, str, _Handler]] = [
            ("nranks", rf"rank {RANK} nranks {RANK} cudadev", self._place),
            ("rank", _GREETING, self._greet),
            ("world", rf"world[_\s]size[\s=:]{{1,4}}{RANK}", self._count_ranks),
            ("bootstrap", "bootstrap ?: using", self._choose_interfaces),
            ("net/socket", "net/socket ?: using", self._choose_interfaces),
            ("init start", "- init start", partial(self._start, signs.STALLED)),
            ("init complete", "- init complete", self._connect),
            ("connected all", "connected all (?:rings|trees)", self._connect),
            ("vllm is", "vllm is using nccl==", start_engine),
            ("distributed begin", "init torch distributed begin", start_engine),
            (_ENGINE_STARTED, _ENGINE_STARTED, lambda _, stream: stream.starts.clear()),
            ("above exception", "above exception(?:, another| was the direct)", self._chain),
            (_ASIDE, _ASIDE, self._set_aside),
            ("across cluster", r"\[repeated [0-9]+x across cluster", self._abridge),
            ("process", "(?:sending|unable to shutdown) process ([0-9]+)", self._stop),
            ("host", r"host ?: ([\w.-]{1,255}) ?$", self._sum_up_host),
            ("local_rank", rf"rank ?: {RANK} \(local_rank", self._sum_up_rank),
            ("train", _FINISHED, partial(self._finish, True)),
            ("avg", "avg bus bandwidth ?:", partial(self._finish, False)),
            ("launched", _RAS_MISMATCH, self._compare_ras_reports),
        ]

    def take(self, block: str) -> str:
        shapes, text = lines_of_each_shape(block), lowered(block)
        self.is_of_a_job |= any(sign in shapes for sign in _SIGNS_OF_A_JOB)
        if any(sign in shapes for sign in _SIGNS_OF_A_TRACEBACK):
            self._has_traceback = True
            self.is_of_a_job |= any(name in shapes for name in _FRAMEWORKS)
        hits = list(self._errors(shapes, text))
        start = 0 if hits else max(0, len(text) - _TAIL)
        hits += (
            (found, self._advance) for found in _found(_PROGRESS, _PROGRESS, shapes, text, start)
        )
        for word, pattern, handler in self._notes:
            hits += ((found, handler) for found in _found(word, pattern, shapes, text))
        number, counted_to = self._line_count + 1, 0
        for found, handler in sorted(hits, key=lambda hit: hit[0].start()):
            number, counted_to = number + text.count("\n", counted_to, found.start()), found.start()
            line = LogLine(block, found, number)
            handler(line, self._stream_of(line))
        self._line_count += text.count("\n")
        return block

    def end_file(self, name: str | None, in_file: Callable[[int], int]) -> None:
        for stream in self._open.values():
            self._streams.append(
                LogStream(hosts=(*stream.hosts,), has_finished=stream.has_finished)
            )
            self._clues += (
                (process, replace(clue, file=name, line=clue.line and in_file(clue.line)))
                for process, clue in stream.clues()
            )
        self._open, self._line_count, self._has_traceback = {}, 0, False

    def add_dump(self, clues: Iterable[Clue], rank: int, rank_count: int) -> None:
        self._clues += (((), replace(clue, stream=len(self._streams))) for clue in clues)
        self._streams.append(LogStream())
        self._ranks.setdefault(rank, None)
        self._dumps.add(rank)
        self._rank_count, self.is_of_a_job = max(self._rank_count, rank_count), True

    def log(self) -> JobLog:
        count = max([self._rank_count, *(size for size, _ in self._places.values())])
        # A rank in a smaller communicator is not the rank in the job.
        numbers = {who: rank for who, (size, rank) in self._places.items() if size == count}
        ranks = self._ranks | {rank: who[0] for who, rank in numbers.items()}
        if (size := max(count, max(self._dumps, default=0) + 1)) == len(self._dumps) + 1 > 2:
            ranks = dict.fromkeys(range(size)) | ranks  # one rank wrote no dump
        clues = (
            replace(clue, rank=numbers.get(process)) if clue.rank is None else clue
            for process, clue in self._clues
            if not (self._has_started and clue.sign == signs.STALLED.code)
        )
        return JobLog(
            clues=tuple(sorted(clues, key=lambda clue: (clue.file or "", clue.line or 0))),
            streams=tuple(self._streams),
            rank_count=count,
            ranks=tuple(sorted(ranks.items())),
            interfaces=tuple(self._interfaces),
            is_abridged=self._is_abridged,
        )

    def _errors(self, shapes: str, text: str) -> Iterator[_Hit]:
        messages = [each for each in JOB_MESSAGES if has_any(each.word, shapes)]
        spans = whole = [(0, len(text))]
        if any(self._read[each.pattern] > _MOST_LINES_READ for each in messages):
            spans, self._is_abridged = list(_spans_of(shapes, text)), True
        taken: set[int] = set()  # the end of each line that a row has fitted
        for message in messages:
            find, is_call = spaced(message.pattern).finditer, Is.CALL in message.traits
            for found in (f for span in (whole if is_call else spans) for f in find(text, *span)):
                if (end := text.find("\n", found.end())) not in taken:
                    taken.add(end)
                    if not is_call:
                        self._read[message.pattern] += 1
                    yield found, partial(self._add_clue, message)

    def _stream_of(self, line: LogLine) -> OpenStream:
        label = line.label and line.label[0].strip()
        if label not in self._open:
            self._open[label] = OpenStream(len(self._streams) + len(self._open))
            if line.label and line.label["host"]:
                self._open[label].hosts[line.label["host"]] = None
        return self._open[label]

    def _add_clue(self, message: JobMessage, line: LogLine, stream: OpenStream) -> None:
        sign, rank, host = message.sign, line.rank, line.part("host") or line.host
        is_handling = rank in stream.handling
        if is_handling and line.is_exception:
            stream.handling.remove(rank)
        if is_only_mentioned(line.before) or (is_handling and sign in _SECONDARY):
            return
        if Is.RAISED in message.traits and not (
            line.is_exception and (self._has_traceback or line.is_uncaught)
        ):
            return
        if stream.is_aside and line.is_exception and not line.is_uncaught:
            stream.is_aside = False
            sign = signs.WARNING if Is.RAISED in message.traits else sign
        if pid := line.find(r"\(pid: ([0-9]+)\)"):
            sign = signs.TERMINATED if sign is signs.KILLED and pid[1] in stream.stopped else sign
            host, rank = (host, rank) if line.find("local_rank") else stream.summary
        if rank is not None:
            self._ranks[rank] = self._ranks.get(rank) or host
        self.is_of_a_job |= rank is not None or Is.GENERAL not in message.traits
        is_error = sign.tier < signs.Tier.WARNING
        clue = Clue(
            sign=sign.code,
            text="",
            stream=stream.number,
            rank=rank,
            host=host,
            peer=line.part("peer"),
            named_ranks=line.numbers("ranks", "other"),
            nic=line.part("nic"),
            call=line.call if Is.CALL in message.traits else None,
            is_fatal=is_error and (Is.FATAL in message.traits or line.is_uncaught),
        )
        stream.add(clue, line)

    def _advance(self, line: LogLine, stream: OpenStream) -> None:
        step = tuple(spaced(_STEP, re.I).findall(line.text))
        if step or line.find(_SERVING):
            stream.advance(step or (f"line {line.number}",))
            self._has_started = True

    def _finish(self, may_have_restarted: bool, line: LogLine, stream: OpenStream) -> None:
        if not re.search(r"[\"'(]$", line.before) or line.find("train_runtime"):  # source code
            stream.finish(may_have_restarted)
            self._has_started = True

    def _start(self, sign: signs.Sign, line: LogLine, stream: OpenStream) -> None:
        self.is_of_a_job = True
        if sign not in stream.starts:
            clue = Clue(sign=sign.code, text=line.quotation, line=line.number, stream=stream.number)
            stream.starts[sign] = clue

    def _connect(self, line: LogLine, stream: OpenStream) -> None:
        stream.connect(line.process)
        self._has_started = True

    def _place(self, line: LogLine, stream: OpenStream) -> None:
        if process := line.process:
            rank, size = line.numbers(1, 2)
            self._places[process] = max(self._places.get(process, (0, 0)), (size, rank))
            stream.hosts[process[0]] = None

    def _greet(self, line: LogLine, stream: OpenStream) -> None:
        if not re.search(r"(?:local|node|group|[tdp]p)[ _]$", line.before, re.I):
            (rank, count), host = line.numbers(1, 2), (line.part(3) or "").rstrip(".")
            self._rank_count = max(self._rank_count, count)
            if not re.fullmatch(_NO_HOST, host, re.I):
                self._ranks[rank], stream.hosts[host] = host, None

    def _count_ranks(self, line: LogLine, _: OpenStream) -> None:
        self._rank_count = max(self._rank_count, *line.numbers(1))

    def _choose_interfaces(self, line: LogLine, stream: OpenStream) -> None:
        if host := line.host:
            stream.hosts[host] = None
            for name, address in re.findall(_INTERFACE, line.text[len(line.before) :]):
                self._interfaces[Interface(host=host, name=name, address=address)] = None
        if line.find("bootstrap"):
            self._start(signs.STALLED, line, stream)

    def _chain(self, line: LogLine, stream: OpenStream) -> None:
        stream.handling.add(line.rank)

    def _set_aside(self, _: LogLine, stream: OpenStream) -> None:
        stream.is_aside = True

    def _abridge(self, _: LogLine, __: OpenStream) -> None:
        self._is_abridged = True

    def _stop(self, line: LogLine, stream: OpenStream) -> None:
        stream.stopped.add(line.part(1) or "")

    def _sum_up_host(self, line: LogLine, stream: OpenStream) -> None:
        stream.summary = (line.part(1), None)

    def _sum_up_rank(self, line: LogLine, stream: OpenStream) -> None:
        host, rank = stream.summary = (stream.summary[0], line.numbers(1)[0])
        self._ranks[rank] = self._ranks.get(rank) or host
        stream.hosts |= dict.fromkeys(filter(None, [host]))

    def _compare_ras_reports(self, line: LogLine, stream: OpenStream) -> None:
        """Ranks are often a few operations apart. They are stuck if two reports are the same."""
        rows = (line.part(1) or "").lower().split("\n")
        counts = {int(m[1]): n for n, row in enumerate(rows) if (m := re.search(_RAS_COUNT, row))}
        report, self.is_of_a_job = str(sorted(counts)), True
        if report in self._ras_reports and counts:
            first = counts[min(counts)]
            end = min((n for n in counts.values() if n > first), default=len(rows))
            lagging = rf"rank {RANK}\b.*on node ([\w.:-]+)"
            for rank, host in re.findall(lagging, "\n".join(rows[first:end])) or [("", None)]:
                ranks = (int(rank),) if rank else ()
                clue = Clue(sign=signs.LAGS.code, text="", stream=stream.number)
                stream.add(replace(clue, named_ranks=ranks, peer=host), line)
        self._ras_reports.add(report)


def _spans_of(lines: str, text: str) -> Iterator[tuple[int, int]]:
    """Where these lines stand in the text. Too many to look for one by one are the whole of it."""
    if lines.count("\n") > 100:
        yield 0, len(text)
        return
    for line in filter(None, lines.split("\n")):
        if (start := text.rfind(f"{line}\n")) >= 0 or (start := text.rfind(line)) >= 0:
            yield start, start + len(line)


def _found(
    word: str, pattern: str, shapes: str, text: str, start: int = 0
) -> Iterable[re.Match[str]]:
    return spaced(pattern).finditer(text, start) if has_any(word, shapes) else ()
