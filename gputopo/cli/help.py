"""The layout of `--help`: commands grouped by task, and examples that can be copied."""

import inspect
from typing import Any

from typer.core import TyperCommand, TyperGroup

# Each task, with its commands and their examples.
TASKS = {
    "Check a machine": {
        "check": [
            "gputopo check --count 2 --require paired",
            'nvidia-smi topo -m | gputopo check - --model "H100 NVL"',
        ],
        "measure": ["gputopo measure", "gputopo measure --gpus 0,1 --details -o pair.json"],
        "show": ["gputopo show --sample h100-nvl-8"],
        "explain": ["gputopo explain nvlink-unpaired", "gputopo explain PIX"],
    },
    "Choose GPUs and start a job": {
        "compare": ['gputopo compare "2x H100 NVL" "2x H100 NVL:pcie" "2x H100 SXM"'],
        "select": [
            "gputopo select 2 --require paired",
            "gputopo select 4 --for torchrun -- train.py",
        ],
        "run": ["gputopo run 2 --require paired -- python train.py"],
    },
    "Save and share the result": {
        "snapshot": ["gputopo snapshot -o node.json"],
        "collect": ["gputopo collect | ssh HOST sh > node.txt"],
        "report": ["gputopo report -o ticket.md", "gputopo report --measure -o node.html"],
    },
    "Run a cluster": {
        "fleet": ["gputopo fleet nodes", "gputopo fleet nodes --strict --failed-hosts"],
        "diff": ["gputopo diff golden.json node.json"],
        "export": ["gputopo export prometheus -o gputopo.prom", "gputopo export slurm"],
    },
}
EXAMPLES = {name: lines for commands in TASKS.values() for name, lines in commands.items()}


class AllCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), self._purpose(name)) for name in names])

    def _purpose(self, name: str) -> str:
        return inspect.cleandoc(self.commands[name].help or "").partition("\n")[0]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        formatter.write_text("`gputopo COMMAND --help` shows a command's options and examples.")


class Command(TyperCommand):
    """Shows arguments by their names alone, without their Python types."""

    def _arguments(self) -> list[Any]:
        return [each for each in self.params if each.param_type_name == "argument"]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = (
            each.metavar if each.required or each.metavar.startswith("--") else f"[{each.metavar}]"
            for each in self._arguments()
        )
        return ["[OPTIONS]", *names]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (each for each in self.get_params(ctx) if each.param_type_name == "option")
        lists = {
            "Arguments": [(each.metavar, each.help) for each in self._arguments()],
            "Options": list(filter(None, (each.get_help_record(ctx) for each in options))),
        }
        for title, rows in lists.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in EXAMPLES[self.name or ""]:
                formatter.write(f"  {line}\n")
