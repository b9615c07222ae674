"""The lines of one task in one file, which have an order. They show what the job survived."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gputopo.jobs import signs
from gputopo.reading.job import Clue
from gputopo.sources.text.job_lines import LogLine

ProcessLabel = tuple[str, ...]
_Clues = dict[Clue, Clue]  # the first of each, by what its repeats share

_ENDS = (signs.JOB_EXIT, signs.NODE_FAILURE)
_STEPS_OF_A_RESTART = 2  # another host may have been one step ahead


class OpenStream:
    def __init__(self, number: int) -> None:
        self.number = number
        self.hosts: dict[str, None] = {}
        self.has_finished = False
        self.handling: set[int | None] = set()  # ranks whose next exception follows from the last
        self.is_aside = (
            False  # the next exception is a thread's or a destructor's, and ends nothing
        )
        self.stopped: set[str] = set()  # the ids of the processes that the launcher ended
        self.summary: tuple[str | None, int | None] = (None, None)  # torchrun's host and rank
        self.starts: dict[signs.Sign, Clue] = {}  # start-ups that have not ended
        self._fatal: dict[ProcessLabel, _Clues] = defaultdict(dict)
        self._survivable: dict[ProcessLabel, _Clues] = defaultdict(dict)
        self._survived: dict[ProcessLabel, _Clues] = defaultdict(dict)
        self._steps: set[tuple[str, ...]] = set()
        self._steps_since_exit: int | None = None  # None until a worker has ended
        self._is_given_up = self._is_over = False

    def add(self, clue: Clue, line: LogLine) -> None:
        clues = (self._fatal if clue.is_fatal else self._survivable)[line.process]
        if first := clues.get(clue):
            clues[clue] = replace(first, count=first.count + 1)
            return
        clues[clue] = replace(clue, text=line.quotation, line=line.number)
        sign = signs.sign_of(clue.sign)
        ends_the_job = sign in _ENDS or sign.cause == signs.Cause.SCHEDULER
        if ends_the_job or line.find(r"failed \(exitcode"):
            self._steps_since_exit = 0
            # Without earlier steps, those that follow may be another host's from before the end.
            self._is_over |= ends_the_job and not self._steps
            self._is_given_up |= ends_the_job

    def advance(self, step: tuple[str, ...]) -> None:
        """Only a new step counts, since another host's lines may repeat the old ones."""
        if step in self._steps:
            return
        self._steps.add(step)
        self.starts.clear()
        if self._steps_since_exit is None:
            self._survive(self._survivable)
            return
        self._steps_since_exit += 1
        if self._steps_since_exit == _STEPS_OF_A_RESTART and not self._is_over:
            self._restart()

    def finish(self, may_have_restarted: bool) -> None:
        """A batch script may print its last words whatever became of the job."""
        if self._steps_since_exit is not None:
            if not may_have_restarted or (self._is_given_up and not self._steps_since_exit):
                return
            self._restart()
        self._survive(self._survivable)
        self.starts.clear()
        self.has_finished = True

    def connect(self, process: ProcessLabel) -> None:
        if process in self._survivable:
            self._survive({process: self._survivable.pop(process)})
        # A script may start the job again, without a launcher's report of its end.
        if self._fatal and self._steps and self._steps_since_exit is None:
            self._steps_since_exit, self._is_given_up = 0, True

    def _restart(self) -> None:
        self._survive(self._fatal)
        self._survive(self._survivable)
        self._steps_since_exit, self._is_given_up, self._is_over = None, False, False

    def _survive(self, by_process: dict[ProcessLabel, _Clues]) -> None:
        for process, clues in by_process.items():
            for key, clue in clues.items():
                self._survived[process].setdefault(key, replace(clue, is_survived=True))
        by_process.clear()

    def clues(self) -> Iterator[tuple[ProcessLabel, Clue]]:
        for by_process in (self._fatal, self._survivable, self._survived):
            for process, clues in by_process.items():
                yield from ((process, clue) for clue in clues.values())
        yield from (((), clue) for clue in self.starts.values())
