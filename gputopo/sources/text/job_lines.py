"""One line of a job's log: who wrote it, and what it says of a collective."""

import re
from functools import cached_property

from gputopo.reading.job import DEFAULT_GROUP, Call
from gputopo.reading.quotations import quotation
from gputopo.sources.text.tables import NEAR, line_start, spaced

RANK = "([0-9]{1,7})"

_LONGEST = 3000
# The prefixes of srun, mpirun, pdsh and kubectl, which tell apart the tasks in one file.
_LABEL = (
    r" ?(?:[0-9]{1,6}:(?!\S)|\[[0-9]+,(?P<rank>[0-9]{1,7})\](?= ?<std)|"
    r"(?!rank|mlx)(?P<host>(?=[\w.-]{0,63}[0-9])\w[\w.-]{1,63}):(?!\S)|\[pod/\S{1,300}\])"
)
_WRITERS_RANK = rf"\[rank{RANK}\]|\brank={RANK} pid="
_NCCL_PROCESS = r"(?<![\w.-])([\w.-]{1,255}):([0-9]+):[0-9]+ \[(-?[0-9]+)\]"
_RAY_ADDRESS = r"\bpid=[0-9]+, ip=([0-9.]{7,15})\)"
_EXCEPTION = (
    r"(?<![\w.])(?:(?:\w{1,60}\.){0,9}\w{1,60}\.?(?:error|exception)|(?<![a-z]\s)exception|"
    r"(?:requests\.exceptions|httpx)\.\w{1,30}timeout)\b"
)
_WITHOUT_A_MESSAGE = "assertionerror|notimplementederror|memoryerror|stopiteration"
_RAISED = (
    r"^[^\"']*?(?<!except\s)(?<!raise\s)(?<![^\s\])])"
    rf"(?:{_EXCEPTION}(?:\(\w+\))?:|(?:{_WITHOUT_A_MESSAGE}) ?$)"
)
_START_OF_MESSAGE = rf"nccl warn|test \w+ failure|slurmstepd|srun:|{_EXCEPTION}:"
# Older versions give only a number, which is the same on every rank only for the default group.
_GROUP = r"\[pg (?:(?:id [0-9]+ pg )?guid |(?=0\b))([^\s(\]]{1,64})"
_WORK = (
    r"(?:seqnum|sequencenumber)=([0-9]{1,15}), optype=(\w{1,40})"
    r"(?:, (?:numelin|tensorshape)=([0-9]{1,20}|\[[0-9,\s]{0,200}\]))?"
)
_COUNTERS = (
    r"last enqueued (?:nccl )?work: (-?[0-9]{1,15}),.{0,80}?"
    r"last completed (?:nccl )?work: (-?[0-9]{1,15})"
)


class LogLine:
    def __init__(self, block: str, found: re.Match[str], number: int) -> None:
        at = found.start()
        start = line_start(block, at)
        end = block.find("\n", at, at + _LONGEST)
        self.number = number
        self.text = block[start : at + _LONGEST if end < 0 else end]
        self.before = block[start:at]
        self.label = spaced(_LABEL, re.I).match(self.text)
        self._block, self._found = block, found

    def find(self, pattern: str) -> re.Match[str] | None:
        return spaced(pattern, re.I).search(self.text)

    def part(self, group: str | int) -> str | None:
        """As it was written. The pattern was fitted to the text in lower case."""
        if isinstance(group, str) and group not in self._found.re.groupindex:
            return None
        return self._block[slice(*self._found.span(group))] or None

    def numbers(self, *groups: str | int) -> tuple[int, ...]:
        return tuple(map(int, re.findall(RANK, " ".join(self.part(g) or "" for g in groups))))

    @cached_property
    def rank(self) -> int | None:
        found = self.find(_WRITERS_RANK)
        digits = (found[1] or found[2]) if found else (self.label and self.label["rank"])
        return int(digits) if digits else None

    @cached_property
    def process(self) -> tuple[str, ...]:
        """NCCL's host, process id and device; or empty."""
        found = self.find(_NCCL_PROCESS) if "CCL" in self.text.upper() else None
        return found.groups() if found else ()

    @property
    def host(self) -> str | None:
        if self.process:
            return self.process[0]
        address = self.find(_RAY_ADDRESS)
        return address[1] if address else (self.label and self.label["host"])

    @property
    def is_uncaught(self) -> bool:
        """PyTorch puts this prefix on an exception that ends a rank."""
        return self.find(rf"\[rank{RANK}\]:\s") is not None

    @property
    def is_exception(self) -> bool:
        """Whether it has the shape of a traceback's last line, and not that of source code."""
        return self.find(_RAISED) is not None

    @property
    def quotation(self) -> str:
        opening = spaced(_START_OF_MESSAGE, re.I).search(self.text, 0, len(self.before) + 40)
        return quotation(self.text[min(len(self.before), opening.start() if opening else NEAR) :])

    @property
    def call(self) -> Call | None:
        group = found[1] if (found := self.find(_GROUP)) else None
        if work := self.find(_WORK):  # of two, only the first is the writer's own
            return Call(group=group, number=int(work[1]), operation=work[2].upper(), size=work[3])
        if counters := self.find(_COUNTERS):
            enqueued, completed = int(counters[1]), int(counters[2])
            group = DEFAULT_GROUP if self.find("dump signal") else group
            return Call(group=group, number=max(0, enqueued), is_pending=enqueued > completed)
        return None
