"""Runs the product as a user would: in a process of its own.

Starting Python and importing the package take most of a command's time, so a fork of the test's own
process stands in where that makes no difference. A command still reads the driver in a real child.

A test of a rule needs no command. It takes `reading_of` a simulated machine, and calls the library.
"""

import contextlib
import ctypes
import gc
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
import warnings
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import gputopo
import gputopo.cli
from tests import sim

REPOSITORY = Path(__file__).parent.parent
_SECONDS = 400
_SIMULATOR_SITE = str(REPOSITORY / "tests/sim/site")
_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_PRELOAD", "TZ")
_LOADED_ON_DEMAND = (
    "gputopo.bandwidth.runner",
    "gputopo.fleet.judging.verdict",
    "gputopo.render.page",
    "gputopo.render.picture.png",
    "gputopo.sources.nvml",
    "networkx",
    "prometheus_client",
    "rich.progress",
    "yaml",
)

needs_simulated_cuda = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="the simulator needs CuPy 14.3, which needs Python 3.11"
)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def findings(self):
        return [(finding["code"], finding["gpus"]) for finding in self.json["findings"]]

    @property
    def prose(self):
        """Standard output without its line wrapping."""
        return " ".join(self.stdout.split())


@dataclass
class Shell:
    env: dict = field(repr=False)  # a failing test must not print secrets
    directory: Path

    def run(self, *command, stdin=None):
        done = subprocess.run(
            [str(word) for word in command],
            env=self.env,
            cwd=self.directory,
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=False,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr)

    def gputopo(self, *arguments, stdin=None):
        if not self._can_fork():
            return self.run(sys.executable, "-m", "gputopo", *arguments, stdin=stdin)

        def command():
            sys.argv = ["gputopo", *map(str, arguments)]
            gputopo.cli.main()

        return self._forked(command, stdin)

    def pytest(self, *arguments):
        arguments = ["-p", "no:hypothesispytest", *map(str, arguments)]
        if self._can_fork():
            outcome = self._forked(lambda: sys.exit(pytest.main(arguments)))
        else:
            outcome = self.run(sys.executable, "-m", "pytest", *arguments)
        lines = outcome.stdout.splitlines(), outcome.stderr.splitlines()
        return pytest.RunResult(outcome.status, *lines, duration=0)

    def _can_fork(self):
        def settings(env):
            own = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
            paths = own.pop("PYTHONPATH", "").split(os.pathsep)
            return own, [path for path in paths if path not in ("", _SIMULATOR_SITE)]

        return sys.platform == "linux" and settings(self.env) == settings(os.environ)

    def _forked(self, function, stdin=None):
        _warm_up()
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, name) for name in ("in", "out", "err")]
            for file, text in zip(files, (stdin or "", "", ""), strict=True):
                file.write_text(text)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
                child = os.fork()
            if not child:
                self._be_the_child(function, files)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            outcome = Outcome(status, files[1].read_text(), files[2].read_text())
        assert "Traceback" not in outcome.stderr, outcome.stderr
        return outcome

    def _be_the_child(self, function, files):
        status = 0
        try:
            gc.disable()  # which would copy every page of the parent
            signal.alarm(_SECONDS)
            logging.getLogger().handlers.clear()
            streams = []
            for number, (file, mode) in enumerate(zip(files, "rww", strict=True)):
                os.dup2(os.open(file, os.O_RDWR), number)
                streams.append(os.fdopen(number, mode, closefd=False))
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            sys.stdin, sys.stdout, sys.stderr = streams
            sys.__stdin__, sys.__stdout__, sys.__stderr__ = streams
            os.chdir(self.directory)
            os.environ.clear()
            os.environ.update(self.env)
            sys.path[:0] = filter(None, self.env.get("PYTHONPATH", "").split(os.pathsep))
            function()
        except SystemExit as error:
            status = int(error.code or 0)
        except BaseException:
            traceback.print_exc()
            status = 1
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    def python(self, source):
        script = self.directory / "script.py"
        script.write_text("import gputopo\n" + textwrap.dedent(source))
        outcome = self.run(sys.executable, script)
        assert outcome.status == 0, outcome.stderr
        return outcome

    def topology(self, expression="probe()"):
        """In `expression`, `probe` saves the child in which `gputopo.probe` reads NVML."""
        if not self._can_fork():
            probe = f"probe = lambda: gputopo.probe(timeout={self._deadline()})"
            source = f"{probe}\nprint({expression}.to_json())"
            return gputopo.parse(self.python(source).stdout)
        names = {"gputopo": gputopo, "probe": self._probe}
        outcome = self._forked(lambda: print(eval(expression, names).to_json()))
        assert outcome.status == 0, outcome.stderr
        return gputopo.parse(outcome.stdout)

    def _deadline(self):
        return 2 if "nvml-hang" in self.env.get("GPU_SIMULATOR_FAULTS", "") else 60

    def _probe(self):
        if "nvml-" in self.env["GPU_SIMULATOR_FAULTS"]:  # it is missing, crashes or hangs
            return gputopo.probe(timeout=self._deadline())
        # The loader has long read LD_LIBRARY_PATH, but it prefers a library that is loaded.
        ctypes.CDLL(f"{self.env['GPU_SIMULATOR_RUN']}/lib/libnvidia-ml.so.1")
        return gputopo.probe(timeout=None)


def shell_on(machine_and_faults, directory, **variables):
    machine, *faults = machine_and_faults.split()
    return Shell(sim.environment(machine, faults, directory) | variables, directory)


@cache
def reading_of(machine_and_faults, measure=False, **variables):
    """What a probe of a simulated machine gives. With `measure`, three GPUs are measured."""
    budget = 5 if "cuda-hang" in machine_and_faults else None
    measured = f"gputopo.measure(topo := probe(), topo.gpus[:3], budget={budget})"
    with tempfile.TemporaryDirectory() as folder:
        shell = shell_on(machine_and_faults, Path(folder), **variables)
        return shell.topology(measured if measure else "probe()")


@cache
def _warm_up():
    """Loads once what every fork would otherwise load for itself."""
    for module in _LOADED_ON_DEMAND:
        import_module(module)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        gputopo.cli.app(["check", "--sample", "h100-nvl-8"])
    gc.freeze()  # or every full collection would walk all the modules and the collected tests
