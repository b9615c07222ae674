"""The `gputopo` command: arguments and exit statuses."""

import difflib
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import gputopo
from gputopo.cli import (
    check,
    collect,
    compare,
    diff,
    explain,
    export,
    fleet,
    measure,
    report,
    run,
    select,
    show,
    snapshot,
)
from gputopo.cli.choosing import CommandWithArguments
from gputopo.cli.help import AllCommands, Command
from gputopo.cli.output import ExitStatus, complain
from gputopo.cli.streams import guard_streams
from gputopo.errors import GputopoError, UsageError
from gputopo.placement.choice import FitUnknownError, NoFitError

_COMMANDS: dict[str, Callable[..., None]] = {
    "check": check.check,
    "measure": measure.measure,
    "show": show.show,
    "snapshot": snapshot.snapshot,
    "collect": collect.collect,
    "compare": compare.compare,
    "select": select.select,
    "run": run.run,
    "report": report.report,
    "export": export.export,
    "fleet": fleet.fleet,
    "diff": diff.diff,
    "explain": explain.explain,
}
_TOP_LEVEL_FLAGS = ("-h", "--help", "--version")
_VERBOSE_FLAGS = ("-v", "--verbose")
_STATUS_OF_ERROR: dict[type, ExitStatus] = {
    NoFitError: ExitStatus.FAIL,
    FitUnknownError: ExitStatus.UNKNOWN,
}

app = typer.Typer(
    cls=AllCommands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=CommandWithArguments if _name in ("select", "run") else Command)(
        _function
    )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gputopo {gputopo.__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", is_eager=True, callback=_print_version
        ),
    ] = False,
) -> None:
    """How your GPUs are connected, and whether that is as it should be.

    With no command, it checks this machine. The exit status is 0 for a pass, 1 if a check failed or
    nothing fits, 2 for bad usage or input, and 3 if it cannot tell. Add -v to any command to see
    what is probed, and how long that takes.
    """


def main() -> None:
    guard_streams()
    log = logging.getLogger("gputopo")  # it has the progress of long runs
    log.addHandler(logging.StreamHandler())
    log.handlers[-1].setFormatter(logging.Formatter("gputopo: %(message)s"))
    words = sys.argv[1:]
    own = words[: words.index("--")] if "--" in words else words  # the rest is the user's command
    arguments = [word for word in own if word not in _VERBOSE_FLAGS] + words[len(own) :]
    log.setLevel(logging.INFO if arguments == words else logging.DEBUG)
    try:
        try:
            app(_with_command(arguments), prog_name="gputopo")
        finally:
            sys.stdout.flush()
    except GputopoError as error:
        complain(str(error))
        sys.exit(_STATUS_OF_ERROR.get(type(error), ExitStatus.BAD_INPUT))
    except OSError as error:
        # Python's own status for a crash is 1, which would read as a failed machine.
        complain(f"This process cannot go on ({error}). Check its limits with `ulimit -a`.")
        sys.exit(ExitStatus.UNKNOWN)


def _with_command(arguments: list[str]) -> list[str]:
    first = arguments[0] if arguments else ""
    if first in _COMMANDS or first in _TOP_LEVEL_FLAGS:
        return arguments
    if first.isalpha() and not os.path.lexists(first):
        close = difflib.get_close_matches(first, _COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "See `gputopo --help`."
        raise UsageError(f"There is no command or file {first!r}. {hint}")
    return ["check", *arguments]
