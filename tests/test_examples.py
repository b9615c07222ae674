import runpy
import sys

import pytest

import gputopo
from tests.machines import indices, matrix
from tests.shell import REPOSITORY, needs_simulated_cuda, reading_of

EXAMPLES = REPOSITORY / "examples"


def test_demo(on):
    demo = [sys.executable, EXAMPLES / "demo.py"]
    without_gpus = on("gh200 no-driver").run(*demo)
    assert without_gpus.status == 0
    assert "has no GPU" in without_gpus.stdout
    assert "nvlink-unpaired" in without_gpus.stdout
    with_gpus = on("titan-rtx-2").run(*demo)
    assert with_gpus.stdout.startswith("PASS")
    assert "sample" not in with_gpus.stdout


@needs_simulated_cuda
def test_measuring_example(on):
    outcome = on("titan-rtx-2").run(sys.executable, EXAMPLES / "measure_pair.py")
    assert "GPU1 to GPU0 by kernel: 48 GB/s" in outcome.stdout


def test_scheduler_ranks_nodes_and_waits_rather_than_split(on):
    for node, machine in {
        "slow": "titan-rtx-2",
        "bad": "h100-nvl-pod-unpaired",
        "fast": "a100-pcie-4",
    }.items():
        shell = on(machine)
        shell.gputopo("snapshot", "-o", f"{node}.json")
    command = [EXAMPLES / "scheduler.py", "bad.json", "fast.json", "slow.json", "--jobs", *"22221"]
    assert shell.run(sys.executable, *command).stdout.splitlines() == [
        "bad takes no jobs: These 2 H100 NVL GPUs are not NVLink-paired.",
        "job0: fast GPU0 GPU2",
        "job1: fast GPU1 GPU3",
        "job2: slow GPU0 GPU1",
        "job3: waits",
        "job4: waits",
    ]


def test_scheduler_keeps_a_large_node_whole_and_drops_one_that_fails():
    scheduler = runpy.run_path(EXAMPLES / "scheduler.py")["Scheduler"]()
    scheduler.register("large", gputopo.sample("h100-sxm-8").to_json())
    scheduler.register("small", gputopo.sample("titan-rtx-2").to_json())
    assert scheduler.place("first", 1)[0] == "small"
    scheduler.register("large", reading_of("h100-sxm-8 gpu-lost:3").to_json())
    assert scheduler.place("second", 2) is None


def test_scheduler_keeps_allocations_when_a_node_reports_again():
    scheduler = runpy.run_path(EXAMPLES / "scheduler.py")["Scheduler"]()
    snapshot = gputopo.sample("titan-rtx-2").to_json()
    scheduler.register("node", snapshot)
    assert scheduler.place("first", 2)
    scheduler.register("node", snapshot)
    assert scheduler.place("second", 2) is None
    scheduler.release("first")
    assert indices(scheduler.place("second", 2)[1].gpus) == [0, 1]


@pytest.mark.parametrize("has_uuids", [True, False])
def test_scheduler_tells_the_gpus_of_like_hosts_apart(has_uuids):
    scheduler = runpy.run_path(EXAMPLES / "scheduler.py")["Scheduler"]()
    text = gputopo.sample("titan-rtx-2").to_json() if has_uuids else matrix(2, default="NV2")
    for node in "ab":
        scheduler.register(node, text)
    assert [scheduler.place(job, 2)[0] for job in ("first", "second")] == ["a", "b"]
    assert scheduler.place("third", 2) is None


@needs_simulated_cuda
def test_pytest_suite(on):
    suite = ["-p", "no:cacheprovider", EXAMPLES / "pytest_suite"]
    on("h100-nvl-8").pytest(*suite).assert_outcomes(passed=2)
    assert "GPU0 to GPU1 measured" in str(on("h100-nvl-8 link-slow:0").pytest(*suite).stdout)
    replayed = on("gh200 no-driver").pytest(*suite, "--gputopo-from", "h100-nvl-8")
    replayed.assert_outcomes(passed=1, skipped=1)


def test_vllm_launch_line(on, tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$*" >&2\nexec gputopo check --json\n')
    (tmp_path / "vllm").chmod(0o755)

    def launch(machine):
        shell = on(machine)
        shell.env["PATH"] = f"{tmp_path}:{shell.env['PATH']}"
        return shell.run("sh", EXAMPLES / "vllm.sh", "some/model")

    launched = launch("a100-pcie-4")
    assert "serve some/model --tensor-parallel-size 2" in launched.stderr
    assert "Running on GPU0, GPU2, GPU1 and GPU3" in launched.stderr
    assert launch("h100-nvl-8 gpu-lost:0").json["gpus"] == [4, 5, 6, 7]
    refused = launch("h100-nvl-pod-unpaired")
    assert (refused.status, refused.stdout) == (1, "")
