import re
import sys
import textwrap

import pytest

import gputopo
from tests import sim
from tests.machines import matrix
from tests.shell import REPOSITORY, needs_simulated_cuda, reading_of

SUITE = """
import pytest

@pytest.fixture
def cuda_context(gpu_group):
    assert gpu_group

@pytest.mark.gputopo(count=2, require="paired")
def test_pair(cuda_context, gpu_group, gpu_topology):
    assert isinstance(gpu_group, tuple) and len(gpu_group) == 2
    assert gpu_topology.pairing(gpu_group) == "full"

@pytest.mark.gputopo(require="paired")
def test_requirement_alone_means_two(gpu_group):
    assert len(gpu_group) == 2

@pytest.mark.gputopo
def test_any_gpu(gpu_group):
    assert len(gpu_group) == 1
"""


@pytest.fixture
def run(tmp_path, on):
    def run(machine, suite, *arguments):
        (tmp_path / "test_suite.py").write_text(textwrap.dedent(suite).lstrip())
        return on(machine).pytest("--strict-markers", "-rs", *arguments)

    return run


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_marked_tests_run_on_gpus_that_fit(run, workers):
    run("a100-pcie-4", SUITE, *workers).assert_outcomes(passed=3)


def test_marked_tests_skip_with_the_reason(run):
    result = run("h100-nvl-pod-unpaired", SUITE)
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["SKIPPED * test_suite.py:7: *`paired`*No NVLink joins them*"])
    result = run("gh200 no-driver", SUITE)
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["*No NVIDIA driver*"])


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_strict_fails_them(run, workers):
    result = run("h100-nvl-pod-unpaired", SUITE, "--gputopo-strict", *workers)
    result.assert_outcomes(passed=1, failed=2)
    assert result.ret == 1


@pytest.mark.parametrize(("origin", "workers"), [("dgx1-v100", []), ("topo.txt", ["-n", "2"])])
def test_replay_never_enables_a_marked_test(run, tmp_path, origin, workers):
    (tmp_path / "topo.txt").write_text(matrix(8, default="NV12"))
    suite = SUITE + "def test_replayed(gpu_topology):\n    assert len(gpu_topology.gpus) == 8\n"
    suite += "def test_unmarked(gpu_group):\n    assert gpu_group\n"
    result = run("a100-pcie-4", suite, "--gputopo-from", origin, *workers)
    result.assert_outcomes(passed=1, skipped=4)


def test_one_probe_a_run(run, tmp_path):
    (tmp_path / "conftest.py").write_text("""
import sys
probes = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and probes.append(args[1]))
def pytest_terminal_summary():
    print("probes:", sum("gputopo.sources.nvml" in command for command in probes))
""")
    run("a100-pcie-4", SUITE).stdout.fnmatch_lines(["*probes: 1"])


def test_run_that_uses_none_of_it_loads_none_of_it(on, tmp_path):
    suite = """
        import sys
        def test_nothing_loaded():
            assert "gputopo.integrations.pytest_plugin" in sys.modules
            assert not {"gputopo.api", "pynvml", "msgspec", "networkx"} & set(sys.modules)
    """
    (tmp_path / "test_suite.py").write_text(textwrap.dedent(suite))
    assert "1 passed" in on("gh200 nvml-hang").run(sys.executable, "-m", "pytest").stdout


def test_mistakes_are_errors_and_not_skips(run):
    suite = """
        import pytest
        @pytest.mark.gputopo(require="fast")
        def test_value(): pass
        @pytest.mark.gputopo(gpus=2)
        def test_name(): pass
    """
    run("gh200 no-driver", suite).assert_outcomes(errors=2)
    result = run("gh200", suite, "--gputopo-from", "h100")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*no sample 'h100'*"])


@pytest.mark.parametrize(
    ("claim", "complaint"),
    [
        ({"count": 4}, "Expected 4 GPUs, found 8"),
        ({"pairing": "full"}, "found `islands`"),
        ({"require": "connected"}, "`connected` is not met"),
        ({"gpus": [0, 1, 2], "kind": "NVLink"}, "GPU0-GPU2 NODE and GPU1-GPU2 NODE"),
        ({"gpus": [0, 1], "min_gb_per_s": 301}, "GPU0 to GPU1 nominal 300"),
        ({"gpus": [0], "kind": "NVLink"}, "no pair"),
    ],
)
def test_failed_assertion_prints_the_matrix(claim, complaint):
    with pytest.raises(AssertionError, match=complaint) as caught:
        gputopo.assert_topology(gputopo.sample("h100-nvl-8"), **claim)
    assert "GPU0  X     NV12  NODE" in str(caught.value)


def test_assertion_holds_only_on_what_is_known():
    topo = gputopo.parse(matrix(2, default="NV12"))
    gputopo.assert_topology(topo, count=2, pairing="full", require="paired", kind="NVLink")
    with pytest.raises(AssertionError, match="GPU0 to GPU1 unknown"):
        gputopo.assert_topology(topo, min_gb_per_s=1)
    for mistake in (
        {},
        {"kind": "nvlnk"},
        {"pairing": "paired"},
        {"count": "2"},
        {"min_gb_per_s": float("nan")},
    ):
        with pytest.raises(gputopo.GputopoError):
            gputopo.assert_topology(topo, **mistake)


@pytest.mark.parametrize("claim", [{"require": "paired"}, {"min_gb_per_s": 300}])
def test_links_that_refuse_traffic_satisfy_no_assertion(claim):
    with pytest.raises(AssertionError, match=r"refuses|without peer access"):
        gputopo.assert_topology(reading_of("h100-nvl-pod-paired p2p-disabled"), **claim)


def test_four_workers_run_at_once_on_four_pairs(run, tmp_path):
    suite = """
        import pathlib, time, pytest

        @pytest.mark.gputopo(count=2, require="paired")
        @pytest.mark.parametrize("number", range(4))
        def test_pair(gpu_group, number):
            pathlib.Path("+".join(map(str, gpu_group))).touch(exist_ok=False)
            deadline = time.monotonic() + 120
            while len(list(pathlib.Path().glob("GPU*"))) < 4:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    """
    run("h100-nvl-8", suite, "-n", "4").assert_outcomes(passed=4)
    pairs = {path.name for path in tmp_path.glob("GPU*")}
    assert pairs == {f"GPU{n}+GPU{n + 1}" for n in (0, 2, 4, 6)}


def test_a_worker_waits_until_the_others_fixtures_are_torn_down(run):
    suite = """
        import pathlib, time, pytest

        @pytest.fixture
        def context(gpu_group):
            files = [pathlib.Path(str(gpu)) for gpu in gpu_group]
            for file in files:
                file.touch(exist_ok=False)
            yield
            time.sleep(0.2)
            for file in files:
                file.unlink()

        @pytest.mark.gputopo(require="paired")
        @pytest.mark.parametrize("number", range(4))
        def test_pair(context, number): pass

        @pytest.mark.parametrize("number", range(2))
        def test_all(context, number): pass
    """
    run("titan-rtx-2", suite, "-n", "2").assert_outcomes(passed=6)


def test_indirect_parameters(run):
    suite = """
        import pytest

        @pytest.mark.parametrize(
            ("gpu_group", "size"),
            [(1, 1), ("paired", 2), ((4, "paired"), 4), ({"count": 3}, 3), (5, 0), (2.5, 0)],
            indirect=["gpu_group"],
        )
        def test_size(gpu_group, size):
            assert len(gpu_group) == size

        @pytest.mark.gputopo(count=4, require="full")
        @pytest.mark.parametrize("gpu_group", [2, 4], indirect=True)
        def test_with_a_marker(gpu_group):
            assert len(gpu_group) == 2
    """
    run("a100-pcie-4", suite).assert_outcomes(passed=5, skipped=2, errors=1)


@needs_simulated_cuda
def test_the_manuals_example_holds_once_measured(run, on, tmp_path):
    example = re.search(
        r"```python .*?\n(.*?)```", (REPOSITORY / "docs/pytest.md").read_text(), re.S
    )[1]
    run("h100-sxm-8", example).assert_outcomes(passed=2)
    on("h100-sxm-8").gputopo("measure", "--tests", "p2p", "-o", tmp_path / "node.json")
    run("h100-sxm-8", example, "--gputopo-from", "node.json").assert_outcomes(passed=1, skipped=1)


def test_a_worker_avoids_a_taken_gpu_and_can_run_a_job_on_its_own(run):
    suite = """
        import subprocess, pytest

        @pytest.mark.gputopo(require="paired")
        def test_job(gpu_group):
            assert [gpu.index for gpu in gpu_group] == [1, 3]
            subprocess.run(["gputopo", "run", "2", "--available", "1,3", "--", "true"], check=True)
    """
    run("a100-pcie-4 exclusive:0", suite, "-n", "1").assert_outcomes(passed=1)


@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_no_test_starts_on_a_gpu_that_another_process_has_to_itself(run, workers):
    result = run("titan-rtx-2 exclusive:0", SUITE, *workers)
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*GPU0: taken by another process in exclusive mode*"])


def test_a_gpu_is_used_once_the_other_process_has_let_it_go(run, tmp_path):
    sim.environment("titan-rtx-2", ["exclusive-idle"], tmp_path / "later")
    suite = """
        import shutil
        def test_meanwhile(gpu_topology):
            assert gpu_topology.gpus[0].refuses_contexts
            shutil.copy("later/simulator/facts", "simulator/facts")
        def test_both(gpu_group):
            assert len(gpu_group) == 2
    """
    run("titan-rtx-2 exclusive:0", suite).assert_outcomes(passed=2)


def test_the_marker_takes_a_least_memory(run):
    suite = """
import pytest

@pytest.mark.gputopo(min_memory="70GiB")
def test_fits(gpu_group): pass

@pytest.mark.gputopo(2, min_memory="100GiB")
def test_too_large(gpu_group): pass
"""
    result = run("a100-pcie-4", suite)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["*needs 2 GPUs of 100 GiB or more*"])


SERVED = """
import os, time, pytest

pytestmark = pytest.mark.gputopo(2, "paired")

@pytest.fixture(scope="module")
def server(module_gpu_group):
    marks = [f"in-use-{gpu.index}" for gpu in module_gpu_group]
    for mark in marks:
        os.mkdir(mark)
    yield module_gpu_group
    for mark in marks:
        os.rmdir(mark)

@pytest.mark.parametrize("request_number", range(4))
def test_served(server, gpu_group, request_number):
    time.sleep(0.1)
    assert gpu_group == server and len(server) == 2

@pytest.mark.gputopo(1)
def test_one_of_them(server, gpu_group):
    assert len(gpu_group) == 1 and gpu_group[0] in server
"""


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_a_module_holds_its_gpus_for_a_shared_server(run, tmp_path, workers):
    (tmp_path / "test_other.py").write_text(SERVED)
    run("h100-nvl-pod-paired", SERVED, *workers).assert_outcomes(passed=10)


def test_a_module_without_its_gpus_is_skipped_or_fails(run):
    run("h100-nvl-pod-unpaired", SERVED).assert_outcomes(skipped=5)
    run("h100-nvl-pod-unpaired", SERVED, "--gputopo-strict").assert_outcomes(failed=5)
    run("titan-rtx-2 exclusive:0", SERVED, "--gputopo-strict").assert_outcomes(failed=5)


def test_a_failed_test_shows_the_topology_and_the_faults_of_its_gpus(run):
    suite = "import pytest\n@pytest.mark.gputopo(8)\ndef test_it(): assert False"
    result = run("h100-sxm-8 link-degraded:3", suite)
    result.stdout.fnmatch_lines(
        ["*the GPUs of this test*", "*NV18*", "FAIL *", "*nvlink-degraded*"]
    )


def test_a_test_cannot_ask_for_more_than_the_module_that_serves_it(run):
    suite = f"{SERVED}\n@pytest.mark.gputopo(4)\ndef test_more(server): pass"
    result = run("h100-nvl-8", suite)
    result.assert_outcomes(passed=5, errors=1)
    result.stdout.fnmatch_lines(["*Move it to another module*"])


def test_a_modules_faulty_gpus_are_reported(run):
    result = run("titan-rtx-2 pcie-narrow:0", "def test_it(module_gpu_group): pass")
    result.stdout.fnmatch_lines(["*tests ran on faulty GPUs*", "*pcie-width-degraded*"])
