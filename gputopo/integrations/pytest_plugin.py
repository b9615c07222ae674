"""The pytest plugin. pytest imports it in every run, so it loads and probes nothing until asked."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

import gputopo
from gputopo.errors import GputopoError

if TYPE_CHECKING:
    from gputopo import Gpu, Topology

    Node = pytest.Item | pytest.Collector
    Chooser = Callable[[Sequence[Gpu] | None], tuple[Gpu, ...]]  # from those that are free

_POLL_SECONDS = 0.1
_FAULT = "gputopo_fault"
_MODULE_FIXTURE = "module_gpu_group"
_OUTSIDE_THE_MODULE = (
    f"It needs other GPUs than {_MODULE_FIXTURE} holds. Move it to another module."
)
_SECOND_PROBE_SECONDS = 10

_TOPOLOGY: pytest.StashKey[Topology] = pytest.StashKey()
_GROUP: pytest.StashKey[tuple[Gpu, ...]] = pytest.StashKey()
_HELD: pytest.StashKey[ExitStack] = pytest.StashKey()
_LACKS_GPUS: pytest.StashKey[bool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gputopo")
    group.addoption(
        "--gputopo-strict",
        action="store_true",
        help="fail, rather than skip, tests whose GPUs this machine lacks",
    )
    group.addoption(
        "--gputopo-from",
        metavar="FILE|SAMPLE",
        help="replay this machine through gpu_topology; tests marked gputopo then do not run",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gputopo(count=2, require='paired', min_memory='40GiB'): needs such real GPUs",
    )
    if (origin := config.getoption("gputopo_from")) is not None:
        try:
            config.stash[_TOPOLOGY] = _replay(origin, config)
        except GputopoError as error:
            raise pytest.UsageError(f"--gputopo-from: {error}") from None


def pytest_runtest_setup(item: pytest.Item) -> None:
    __tracebackhide__ = True
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if _uses_module_group(item):
        # The fixture holds the GPUs. Each test that cannot have them is stopped by itself.
        shared = _chooser(item, _module(item), parameters.get(_MODULE_FIXTURE))(None)
        if item.get_closest_marker("gputopo") and _MODULE_FIXTURE not in parameters:
            try:
                _chooser(item, item)(shared)
            except gputopo.NoFitError:
                raise pytest.fail.Exception(_OUTSIDE_THE_MODULE, pytrace=False) from None
    elif item.get_closest_marker("gputopo") is not None and "gpu_group" not in parameters:
        _take_group(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if _uses_module_group(item) and _GROUP not in item.stash:
        _give(item, _module_group(item))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, Any, None]:
    """The test's fixtures may use its GPUs until they are torn down."""
    yield
    if _HELD in item.stash:
        item.stash[_HELD].close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    askers = [item, _module(item)] if _uses_module_group(item) else [item]
    if report.when == "setup" and any(each.stash.get(_LACKS_GPUS, False) for each in askers):
        report.gputopo_lacks_gpus = True
        if report.skipped and isinstance(report.longrepr, tuple):
            # Point at the test, not at this plugin.
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, report.longrepr[2])
    elif report.failed and (group := item.stash.get(_GROUP, None) or _module_group(item)):
        report.sections.append(("gputopo: the GPUs of this test", _state_of(group)))


def _state_of(group: Sequence[Gpu]) -> str:
    """From a new probe, since a GPU may have failed during the test."""
    from gputopo.render.text import sections
    from gputopo.render.topology import matrix_text

    now = gputopo.probe(timeout=_SECOND_PROBE_SECONDS)
    names = [gpu.uuid or gpu.index for gpu in group]
    try:
        verdict = gputopo.check(now, names, ignore=["nvlink-unpaired"])
    except GputopoError:  # one of them is gone
        verdict = gputopo.check(now)
    heading = f"Its GPUs were {', '.join(map(str, group))}."
    return sections([heading, matrix_text(now) if now.gpus else None, str(verdict)])


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """A test is stopped before its fixtures touch a GPU, which pytest would count as an error."""
    if report.failed and getattr(report, "gputopo_lacks_gpus", False):
        return "failed", "F", "FAILED"
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    tests = defaultdict(set)
    for reports in terminalreporter.stats.values():
        for report in reports:
            for name, fault in getattr(report, "user_properties", ()):
                if name == _FAULT:
                    tests[fault].add(report.nodeid)
    if tests:
        terminalreporter.section("gputopo: tests ran on faulty GPUs, as no better were free")
    for fault, names in tests.items():
        terminalreporter.line(f"{fault} Tests: {len(names)}, such as {min(names)}")


@pytest.fixture(scope="session")
def gpu_topology(pytestconfig: pytest.Config) -> Topology:
    """This machine, probed once; or the one that --gputopo-from names."""
    return _topology(pytestconfig)


@pytest.fixture
def gpu_group(request: pytest.FixtureRequest) -> tuple[Gpu, ...]:
    """The best GPUs for the test's gputopo marker or indirect parameter; otherwise all of them."""
    __tracebackhide__ = True
    item = request.node
    if _MODULE_FIXTURE in request.fixturenames:
        request.getfixturevalue(_MODULE_FIXTURE)
    if hasattr(request, "param") or _GROUP not in item.stash:
        _take_group(item, getattr(request, "param", None))
    group: tuple[Gpu, ...] = item.stash[_GROUP]
    return group


@pytest.fixture(scope="module")
def module_gpu_group(request: pytest.FixtureRequest) -> Iterator[tuple[Gpu, ...]]:
    """GPUs for the module's gputopo marker, which are held until the module's tests have ended."""
    module = request.node
    module.stash[_LACKS_GPUS] = False
    with ExitStack() as undo:
        choose = _chooser(module, module, getattr(request, "param", None))
        module.stash[_GROUP] = _hold(module, choose, undo)
        yield module.stash[_GROUP]
        del module.stash[_GROUP]


def _uses_module_group(item: pytest.Item) -> bool:
    return _MODULE_FIXTURE in getattr(item, "fixturenames", ())


def _module(item: pytest.Item) -> Node:
    return item.getparent(pytest.Module) or item


def _module_group(item: pytest.Item) -> tuple[Gpu, ...]:
    return _module(item).stash.get(_GROUP, ())


def _take_group(item: pytest.Item, parameter: object = None) -> None:
    """While its module holds GPUs, a test chooses among those."""
    __tracebackhide__ = True
    choose = _chooser(item, item, parameter)
    if own := _module_group(item):
        if parameter is None and not item.get_closest_marker("gputopo"):
            _give(item, own)
            return
        with suppress(gputopo.NoFitError):
            _give(item, choose(own))
            return
        if _is_worker(item.config):  # two modules could each wait for the other's GPUs
            pytest.fail(_OUTSIDE_THE_MODULE, pytrace=False)
    item.stash[_HELD] = ExitStack()
    _give(item, _hold(item, choose, item.stash[_HELD]))


def _chooser(item: Node, marked: Node, parameter: object = None) -> Chooser:
    """For the marker of `marked`. It stops `item` if even the idle machine has no such GPUs."""
    __tracebackhide__ = True
    marker = marked.get_closest_marker("gputopo")
    try:
        stated = _stated(*marker.args, **marker.kwargs) if marker else {}
        needs = _needs(**stated | _stated_by(parameter))
    except (TypeError, GputopoError) as error:
        cause = (
            error if isinstance(error, GputopoError) else "It takes count, require and min_memory."
        )
        what = "gputopo marker" if parameter is None else "parameter of gpu_group"
        raise pytest.fail.Exception(f"Bad {what}. {cause}", pytrace=False) from None
    if item.config.getoption("gputopo_from") is not None:
        _cannot_run(item, "It needs real GPUs, and --gputopo-from only replays a machine.")
    topology = _topology(item.config)
    is_stated = marker or parameter is not None
    choose = partial(_select, topology, *needs) if is_stated else partial(_all_of, topology)
    try:
        best = choose(None)
    except gputopo.NoFitError as error:
        reason = " ".join(str(error).split())
    else:
        return lambda free: best if free is None else choose(free)
    return _cannot_run(item, reason)


def _give(item: pytest.Item, group: tuple[Gpu, ...]) -> None:
    item.stash[_GROUP] = group
    # A property reaches the controller under xdist, and JUnit's file too.
    item.user_properties += [(_FAULT, each) for each in _faults(_topology(item.config), group)]


def _faults(topology: Topology, gpus: Sequence[Gpu], only_breaking: bool = False) -> list[str]:
    from gputopo.defects import Effect, in_brief

    machine = topology._interconnect
    assessment = machine.assess_for_job({gpu.index for gpu in gpus})
    least = Effect.BREAKS if only_breaking else Effect.SLOWS
    return in_brief(assessment.with_effect(least), machine.words)


def _select(
    topology: Topology, count: int, require: Any, least: int | None, free: Sequence[Gpu] | None
) -> tuple[Gpu, ...]:
    """GPUs that were in use at the probe come last, as the user may have been another worker.

    For that reason, too, `least` is held against a GPU's whole memory.
    """
    from gputopo.placement.occupancy import Need, unavailable
    from gputopo.prose import byte_size, counted

    offered = topology.allocated if free is None else free
    large = [gpu for gpu in offered if (gpu.memory_bytes or 0) >= (least or 0)]
    if least and len(large) < count <= len(offered):
        raise gputopo.NoFitError(f"It needs {counted(count, 'GPU')} of {byte_size(least)} or more.")
    in_use = unavailable(large, Need(least, is_live=True))
    with suppress(gputopo.NoFitError):
        rest = [gpu for gpu in large if gpu.index not in in_use]
        return gputopo.select(topology, count, rest, require=require).gpus
    return gputopo.select(topology, count, large if least else free, require=require).gpus


def _all_of(topology: Topology, free: Sequence[Gpu] | None) -> tuple[Gpu, ...]:
    gpus = topology.allocated
    if not gpus:
        raise gputopo.NoFitError(" ".join(["No GPU is allocated.", *topology.problems]))
    if broken := _faults(topology, gpus, only_breaking=True):
        raise gputopo.NoFitError(" ".join(["A fault would break the test.", *broken]))
    if free is not None and len(free) < len(gpus):
        raise gputopo.NoFitError("Another worker is using a GPU.")
    return gpus


def _is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput") and sys.platform == "linux"


def _hold(item: Node, choose: Chooser, undo: ExitStack) -> tuple[Gpu, ...]:
    """Under xdist, waits until no other worker is using the GPUs that are needed."""
    __tracebackhide__ = True
    if not _is_worker(item.config):
        return _choose_now(item, choose, {})
    from gputopo.placement.holds import hold

    while True:
        try:
            held = hold(_topology(item.config).allocated, partial(_choose_now, item, choose))
        except gputopo.NoFitError:
            time.sleep(_POLL_SECONDS)
        else:
            break
    undo.callback(held.release)
    patch = undo.enter_context(pytest.MonkeyPatch.context())
    for name, value in held.variables().items():
        patch.setenv(name, value)
    return held.gpus


def _choose_now(item: Node, choose: Chooser, held: Mapping[int, str]) -> tuple[Gpu, ...]:
    """It raises NoFitError only if waiting for the GPUs that are `held` may help."""
    __tracebackhide__ = True
    from gputopo.prose import listed

    free = [gpu for gpu in _topology(item.config).allocated if gpu.index not in held]
    group = choose(free if held else None)
    if not any(map(_is_closed, group)):
        return group
    # The process that had them at the first probe may have ended.
    now = gputopo.probe(timeout=_SECOND_PROBE_SECONDS)
    opened = {gpu.uuid for gpu in now.gpus if not _is_closed(gpu)}
    closed = [gpu for gpu in free if _is_closed(gpu) and gpu.uuid not in opened]
    try:
        return choose([gpu for gpu in free if gpu not in closed])
    except gputopo.NoFitError:
        if held:
            raise
    why = "taken by another process in exclusive mode, or closed to compute work"
    return _cannot_run(item, f"Too few GPUs are free. {listed(closed)}: {why}.")


def _is_closed(gpu: Gpu) -> bool:
    """A GPU in exclusive mode stays open to the process that has it."""
    return bool(gpu.refuses_contexts) and gpu.own_memory_bytes is None


def _stated(
    count: object = None, require: object = None, min_memory: object = None
) -> dict[str, Any]:
    given = {"count": count, "require": require, "min_memory": min_memory}
    return {name: value for name, value in given.items() if value is not None}


def _stated_by(parameter: object) -> dict[str, Any]:
    """A count, a requirement, or both as a tuple or a dict."""
    if isinstance(parameter, dict):
        return _stated(**parameter)
    if isinstance(parameter, tuple | list):
        return _stated(*parameter)
    return _stated(require=parameter) if isinstance(parameter, str) else _stated(parameter)


def _needs(
    count: int | None = None, require: str | None = None, min_memory: float | str | None = None
) -> tuple[int, Any, int | None]:
    from gputopo.interconnect.islands import requirement
    from gputopo.placement.occupancy import memory_size
    from gputopo.placement.selection import positive

    # One GPU meets every requirement, so a requirement alone means a pair.
    usual_count = 1 if require is None else 2
    count = positive(usual_count if count is None else count, "GPU count")
    return count, requirement(require), memory_size(min_memory)


def _topology(config: pytest.Config) -> Topology:
    if _TOPOLOGY not in config.stash:
        config.stash[_TOPOLOGY] = gputopo.probe()
    return config.stash[_TOPOLOGY]


def _replay(origin: str, config: pytest.Config) -> Topology:
    path = config.invocation_params.dir / origin
    is_file = path.exists() or bool(path.suffix) or "/" in origin
    return gputopo.load(path) if is_file else gputopo.sample(origin)


def _cannot_run(item: Node, reason: str) -> NoReturn:
    __tracebackhide__ = True
    item.stash[_LACKS_GPUS] = True
    if item.config.getoption("gputopo_strict"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
