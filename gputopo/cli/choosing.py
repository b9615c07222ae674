"""The options that `select` and `run` share, and the request that they make."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from gputopo.cli.help import Command
from gputopo.integrations.launchers import Launcher, launch_command
from gputopo.interconnect import Interconnect
from gputopo.placement.choice import Choice
from gputopo.placement.occupancy import Need
from gputopo.placement.selection import select_gpus
from gputopo.reading import Reading

SetSize = Annotated[int, typer.Argument(metavar="N", help="How many GPUs.")]
Available = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="The GPUs to choose from, such as 0,2-5. Default: those that CUDA would give this "
        "process.",
    ),
]
Include = Annotated[str, typer.Option(metavar="LIST", help="GPUs that must be in the set.")]
MinMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Take only GPUs with this much free memory, such as 40GiB."),
]
For = Annotated[
    str | None,
    typer.Option(
        "--for",
        metavar="LAUNCHER",
        help="Start the job with torchrun, accelerate, vllm, sglang, mpirun, srun or docker. Your "
        "script, model or image follows --.",
    ),
]


class CommandWithArguments(Command):
    """Puts the user's own command, which follows `--`, into the context's `obj`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        # For a plain `select`, what follows is files.
        if self.name == "run" or any(word.partition("=")[0] == "--for" for word in args[:end]):
            args, ctx.obj = args[:end], args[end + 1 :]
        return super().parse_args(ctx, args)


class GpuRequest(NamedTuple):
    size: int
    available: str | None
    include: str
    require: str | None
    tp: int | None
    need: Need

    def choose(self, reading: Reading, held: Mapping[int, str]) -> Choice:
        wanted = (self.size, self.available, self.include, self.require, self.tp)
        return select_gpus(Interconnect(reading), *wanted, self.need, held)

    def command(
        self, launcher: Launcher, reading: Reading, choice: Choice, arguments: Sequence[str]
    ) -> list[str]:
        return launch_command(launcher, reading, choice, self.tp, arguments, self.need.is_live)


def launcher_named(name: str | None) -> Launcher | None:
    return None if name is None else Launcher.named(name.lower(), "launcher")
