import gc
import os
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings

from tests.shell import Shell, shell_on

gc.set_threshold(50_000)  # readings are many small objects, and few of them are garbage

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--only-gpu-tests-may-skip", action="store_true", help="any other skip is a failure"
    )
    parser.addoption("--all", action="store_true", help="run the slow tests too, with every case")


def pytest_collection_modifyitems(config, items):
    """Without --all, a slow test runs every fourth of its cases, or not at all if it has none."""

    def is_run(item):
        if config.option.all or not item.get_closest_marker("slow"):
            return True
        return hasattr(item, "callspec") and next(turns[item.function]) % 4 == 0

    turns = defaultdict(count)
    kept = {item: is_run(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
    items[:] = filter(kept.get, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or not item.config.option.only_gpu_tests_may_skip
    if report.skipped and not may_skip:
        report.outcome, report.longrepr = "failed", f"may not skip: {report.longrepr}"
    return report


@pytest.fixture
def shell(tmp_path):
    """Runs commands on this machine."""
    return Shell(dict(os.environ), tmp_path)


@pytest.fixture
def on(tmp_path):
    """Runs commands on a simulated machine: `on("h100-sxm-8 link-down:3", NAME="value")`."""

    def on(machine_and_faults, **variables):
        return shell_on(machine_and_faults, tmp_path, **variables)

    return on


@pytest.fixture
def corpus():
    if "GPUTOPO_CORPUS" not in os.environ:
        pytest.skip("GPUTOPO_CORPUS names no folder of published outputs")
    return Path(os.environ["GPUTOPO_CORPUS"]).resolve()
