"""The command that chooses free GPUs, holds them, and becomes the user's command."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, NoReturn

import typer
from msgspec.structs import replace

from gputopo import api
from gputopo.cli import choosing, options
from gputopo.cli.output import complain
from gputopo.errors import UsageError
from gputopo.integrations.worker import JOB_CPUS_VARIABLE, pin
from gputopo.placement.choice import Choice, NoFitError
from gputopo.placement.holds import Hold, held_among, hold
from gputopo.placement.occupancy import Need, memory_size
from gputopo.placement.ranks import job_cpus
from gputopo.prose import listed
from gputopo.reading import Reading
from gputopo.reading.devices import UTILIZATION_PERIOD_SECONDS, Gpu

_CANNOT_EXECUTE, _NOT_FOUND = 126, 127  # as shells have them

UsersCommand = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- COMMAND...", show_default=False, help="What to run on them."),
]
Wait = Annotated[bool, typer.Option("--wait", help="Wait until such GPUs are free.")]


def run(
    context: typer.Context,
    count: choosing.SetSize,
    misplaced: UsersCommand = None,
    available: choosing.Available = None,
    include: choosing.Include = "",
    require: options.Require = None,
    tp: options.Tp = None,
    min_memory: choosing.MinMemory = None,
    for_launcher: choosing.For = None,
    wait: Wait = False,
) -> None:
    """Run a command on the best N free GPUs.

    They are held until it ends, and its exit status passes through. If nothing fits, it is not
    started, and the status is 1.
    """
    launcher = choosing.launcher_named(for_launcher)
    command = context.obj
    if misplaced or not command:
        raise UsageError(f"No command follows --. Write it as in gputopo run {count} -- ./train.sh")
    if not launcher and not shutil.which(command[0]) and not os.path.lexists(command[0]):
        complain(f"There is no command {command[0]!r}. Check its name, or give its path.")
        raise typer.Exit(_NOT_FOUND)
    need = Need(memory_size(min_memory), is_live=True, must_be_idle=True)
    request = choosing.GpuRequest(count, available, include, require, tp, need)
    reading, choice, held = _take(request, wait)
    if launcher:
        command = request.command(launcher, reading, choice, command)
    complain(f"Running on {listed(choice.gpus)}. {choice.reason}")
    if cpus := job_cpus(choice.ranks):
        pin(cpus)
    inherited = {name: value for name, value in os.environ.items() if name != JOB_CPUS_VARIABLE}
    held.pass_on()
    _become(command, {**inherited, **choice.env, **held.variables()})


def _take(request: choosing.GpuRequest, wait: bool) -> tuple[Reading, Choice, Hold]:
    is_first = True
    while True:
        reading = api.probe()
        # Utilisation lags, and so does a hold, so a job that has just ended still shows.
        may_be_ending = any(gpu.is_busy for gpu in reading.gpus) or held_among(reading.gpus)
        try:
            return reading, *_try_to_take(request, reading)
        except NoFitError as error:
            if not (wait or (is_first and may_be_ending)):
                raise
            request.choose(_when_idle(reading), {})  # what can never fit is not waited for
            if wait and is_first:
                complain(f"Waiting. {' '.join(str(error).split())}")
        is_first = False
        time.sleep(UTILIZATION_PERIOD_SECONDS)


def _try_to_take(request: choosing.GpuRequest, reading: Reading) -> tuple[Choice, Hold]:
    choices = []

    def choose(held: Mapping[int, str]) -> Sequence[Gpu]:
        choices.append(request.choose(reading, held))
        return choices[0].gpus

    held = hold(reading.gpus, choose)
    return choices[0], held


def _when_idle(reading: Reading) -> Reading:
    """The driver keeps some memory, so a GPU that is idle now has all that it will ever have."""

    def idle(gpu: Gpu) -> Gpu:
        is_used = gpu.is_busy or gpu.has_memory_in_use or gpu.refuses_contexts
        free = None if is_used else gpu.free_memory_bytes
        return replace(gpu, utilization_percent=None, free_memory_bytes=free, refuses_contexts=None)

    return replace(reading, gpus=tuple(map(idle, reading.gpus)))


def _become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """The command takes this process's place, so signals and its exit status need no relay."""
    sys.stderr.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        complain(f"Cannot run {command[0]!r} ({error.strerror}). Name an executable program.")
        is_missing = isinstance(error, FileNotFoundError)
        raise typer.Exit(_NOT_FOUND if is_missing else _CANNOT_EXECUTE) from None
