"""`measure()` on the real CuPy and NCCL bindings, over the simulator."""

import signal
import subprocess
import sys
import time
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest

import gputopo
from tests import sim
from tests.machines import found
from tests.shell import needs_simulated_cuda

pytestmark = needs_simulated_cuda

MEASURED = "gputopo.measure(probe(), {})"


def simulated_rate(machine, measurement):
    test, gpus = measurement["test"], measurement["gpus"]
    if test == "allreduce":
        return machine.allreduce_gb_per_s(gpus, size_bytes=measurement["size_bytes"])
    return machine.peer_gb_per_s(*gpus) if test == "p2p" else machine.host_gb_per_s(*gpus, test)


def statuses(topo):
    return {(m.test, m.gpus): m.status for m in topo.measurements if m.method != "kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "visible"),
    [
        ("h100-sxm-8", None),
        ("h100-nvl-8", None),
        ("gh200", None),
        ("h100-sxm-8", "5,2"),
        ("h100-nvl-8", "5,2"),
    ],
)
def test_rates_are_the_simulators(on, tmp_path, name, visible):
    machine = sim.machine(name)
    gpus = [5, 2] if visible else list(range(len(machine.gpus)))
    outcome = on(name, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})).gputopo(
        "measure", "--json"
    )
    assert outcome.status == (1 if (name, visible) == ("h100-nvl-8", "5,2") else 0)
    measurements = outcome.json["measurements"]
    for m in measurements:
        assert (m["status"], m["verified"]) == ("ok", True)
        assert m["gb_per_s"] == pytest.approx(simulated_rate(machine, m), rel=0.02)
    expected = {(test, (gpu,)) for test in ("h2d", "d2h") for gpu in gpus}
    expected |= {("p2p", pair) for pair in permutations(gpus, 2)}
    for method in ("engine", "kernel"):
        assert {
            (m["test"], tuple(m["gpus"])) for m in measurements if m["method"] == method
        } == expected
    all_reduces = {tuple(m["gpus"]) for m in measurements if m["test"] == "allreduce"}
    assert all_reduces == ({tuple(gpus)} if len(gpus) > 1 else set())
    if all_reduces:
        peak = measurements[-1]["estimated_peak_gb_per_s"]
        assert peak >= measurements[-1]["gb_per_s"]
        assert peak == pytest.approx(machine.allreduce_gb_per_s(gpus), rel=0.1)
    assert {code for code, _ in outcome.findings} <= {"nvlink-islands", "nvlink-unpaired"}
    assert set(sim.usage(tmp_path).contexts) == set(gpus)
    assert max(sim.usage(tmp_path).peak_device_bytes.values()) <= 2**30


def test_unguarded_script_that_has_initialised_cuda(on):
    outcome = on("titan-rtx-2", CUDA_LAUNCH_BLOCKING="1", NCCL_COMM_ID="elsewhere:1").python("""
        import cupy
        cupy.cuda.runtime.malloc(1024)
        print("started")
        topo = gputopo.probe(measure=True)
        print({m.status for m in topo.measurements})
        cupy.cuda.runtime.deviceSynchronize()
    """)
    assert outcome.stdout == "started\n{'ok'}\n"


def test_results_go_to_the_right_gpu_where_cuda_numbers_them_differently(on):
    topo = on("mixed-3").topology(
        MEASURED.format("gpus=['cuda:0', 'cuda:2'], tests=['h2d', 'p2p']")
    )
    machine = sim.machine("mixed-3")
    by_engine = {m.gpus: m for m in topo.measurements if m.method == "engine"}
    for gpu in (1, 0):
        assert by_engine[gpu,].gb_per_s == pytest.approx(
            machine.host_gb_per_s(gpu, "h2d"), rel=0.01
        )
    assert by_engine[1, 0].peer_access is False
    assert by_engine[1, 0].gb_per_s == pytest.approx(machine.peer_gb_per_s(1, 0), rel=0.01)
    assert gputopo.check(topo)


def test_measuring_again_replaces_equal_cells(on):
    on("gh200").python("""
        passive = gputopo.probe()
        once = gputopo.measure(passive, tests=["h2d"])
        twice = gputopo.measure(once)
        assert (passive.measurements, twice.gpus) == ((), passive.gpus)
        assert [m.test for m in twice.measurements] == ["h2d", "h2d", "d2h", "d2h"]
    """)


@pytest.mark.parametrize("fault", ["slow-enqueue", "host-stall"])
def test_a_slow_host_does_not_lower_the_figure(on, fault):
    topo = on(f"gh200 {fault}").topology(MEASURED.format("tests=['h2d']"))
    rate = sim.machine("gh200").host_gb_per_s(0, "h2d")
    assert [m.gb_per_s for m in topo.measurements] == [pytest.approx(rate, rel=0.02)] * 2


def test_a_slow_host_does_not_fail_the_all_reduce(on):
    outcome = on("h100-sxm-8 slow-enqueue").gputopo(
        "measure", "--tests", "allreduce", "--gpus", "1-3"
    )
    assert outcome.status == 0, outcome.stdout


def test_corruption_is_caught(on):
    topo = on("h100-sxm-8 p2p-corrupt:1-2", CUDA_VISIBLE_DEVICES="0,1,2").topology(
        MEASURED.format("tests=['p2p', 'allreduce']")
    )
    for m in topo.measurements:
        is_hit = {1, 2} <= set(m.gpus)
        assert (m.status, m.gb_per_s is None) == ("corrupt" if is_hit else "ok", is_hit)
    assert found(gputopo.check(topo)) == [("p2p-corrupt", [1, 2])]
    assert gputopo.check(topo, gpus=[0, 1])


def test_a_skipped_cell_does_not_erase_a_fault(on):
    first = MEASURED.format("tests=['p2p']")
    topo = on("titan-rtx-2 p2p-corrupt").topology(f"gputopo.measure({first}, budget=0.001)")
    assert gputopo.check(topo).summary.startswith("Peer copies delivered wrong data")


def test_partial_run_says_what_it_left_out(on):
    topo = on("titan-rtx-2").topology(MEASURED.format("gpus=[0], tests=['h2d']"))
    assert "h2d (1 of 2), d2h, p2p and allreduce" in gputopo.check(topo).not_tested[0]


def test_driver_too_old_for_cuda(on):
    outcome = on("titan-rtx-2 old-driver").gputopo("measure")
    assert outcome.status == 3
    assert "Upgrade the driver" in outcome.prose


@pytest.mark.slow
def test_hang_costs_only_its_own_cells(on):
    topo = on("h100-sxm-8 p2p-hang:0-1", CUDA_VISIBLE_DEVICES="0,1,2").topology(
        MEASURED.format("tests=['p2p']")
    )
    by_cell = statuses(topo)
    assert by_cell.pop(("p2p", (0, 1))) == by_cell.pop(("p2p", (1, 0))) == "timeout"
    assert set(by_cell.values()) == {"ok"}
    assert found(gputopo.check(topo)) == [("p2p-hang", [0, 1])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("worker-crash:1", "error", "killed by signal"),
        ("out-of-memory:1", "skipped", "memory"),
        ("exclusive:1", "skipped", "exclusive mode"),
        ("busy:1", "skipped", "is busy"),
        ("busy-hidden:1", "skipped", "is busy"),
        ("mig:1", "skipped", "MIG"),
    ],
)
def test_trouble_on_one_gpu_leaves_the_other_measured(on, fault, status, reason):
    topo = on(f"h100-sxm-8 {fault}", CUDA_VISIBLE_DEVICES="1,0").topology(
        MEASURED.format("tests=['h2d']")
    )
    assert statuses(topo) == {("h2d", (1,)): status, ("h2d", (0,)): "ok"}
    report = gputopo.check(topo)
    assert report.verdict == "unknown"
    assert reason in report.undecided[0]


def test_busy_gpu_is_measured_when_named(on):
    topo = on("gh200 busy").topology(MEASURED.format("gpus=[0], tests=['h2d']"))
    assert {(m.status, m.caveat) for m in topo.measurements} == {("ok", "a GPU was busy")}


@pytest.mark.parametrize("machine", ["gh200 persistence-off", "desktop-x8-2 display:0"])
def test_neither_the_driver_nor_a_desktop_is_another_job(on, machine):
    topo = on(machine).topology(MEASURED.format("tests=['h2d'], size='1M'"))
    assert {(m.status, m.caveat) for m in topo.measurements} == {("ok", None)}


@pytest.mark.parametrize("reader", ["", "nvml-missing"])
def test_another_jobs_memory_keeps_a_gpu_untouched_unless_it_is_named(on, tmp_path, reader):
    shell = on(f"titan-rtx-2 memory-held:1 {reader}")
    outcome = shell.gputopo("measure", "--size", "1M")
    assert (outcome.status, sim.usage(tmp_path).contexts) == (3, {0})
    assert "memory of GPU1; name it with --gpus" in outcome.prose
    topo = shell.topology(MEASURED.format("gpus=[1], tests=['h2d'], size='1M'"))
    assert {(m.status, m.caveat) for m in topo.measurements} == {("ok", None)}


def test_a_named_gpu_with_no_free_memory_is_skipped(on):
    topo = on("gh200 out-of-memory").topology(MEASURED.format("gpus=[0], tests=['h2d']"))
    assert {m.status for m in topo.measurements} == {"skipped"}
    assert "0 MiB of its memory is free" in topo.measurements[0].reason


def test_the_callers_own_memory_is_no_other_job(on):
    outcome = on("titan-rtx-2 memory-held:1").python("""
        from cupy.cuda import runtime
        for ordinal, size in (0, 8 << 30), (1, 1 << 30):
            runtime.setDevice(ordinal), runtime.malloc(size)
        topo = gputopo.measure(gputopo.probe(), tests=["h2d"], size="1M")
        assert all(gpu.has_memory_in_use for gpu in topo.gpus)
        print(sorted({(*m.gpus, m.status) for m in topo.measurements}))
    """)
    assert outcome.stdout == "[(0, 'ok'), (1, 'skipped')]\n"


def test_protected_pcie_is_not_measured(on, tmp_path):
    outcome = on("h100-sxm-8 protected-pcie").gputopo("measure", "--gpus", "0", "--size", "1M")
    assert (outcome.status, sim.usage(tmp_path).contexts) == (3, set())
    assert "confidential-computing" in outcome.prose


def test_an_nvrtc_that_is_older_than_the_gpu(on):
    libraries = sorted(Path(sys.prefix, "nvrtc-12.8").rglob("libnvrtc[.-][sb]*"))
    if not libraries:
        pytest.skip("`make test` installs an old NVRTC")
    preloaded = ":".join(str(path) for path in libraries if ".alt." not in path.name)
    options = ("measure", "--gpus", "0", "--tests", "h2d", "--size", "1M")
    outcome = on("b300-8", LD_PRELOAD=preloaded).gputopo(*options)
    assert outcome.status == 3
    assert "NVRTC 12.9 or later" in outcome.prose
    assert '-m pip install --upgrade "nvidia-cuda-nvrtc-cu12>=12.9"' in outcome.stdout
    assert "Xid" not in outcome.stdout
    assert "Host to GPU" in on("b200-8", LD_PRELOAD=preloaded).gputopo(*options).stdout


def test_buffers_shrink_to_the_free_memory(on):
    topo = on("gh200 low-memory").topology(MEASURED.format("gpus=[0], tests=['d2h']"))
    assert {(m.status, m.size_bytes) for m in topo.measurements} == {("ok", 128 * 2**20)}


def test_fabric_that_nvml_does_not_report_shows_as_error_802(on):
    outcome = on("a100-sxm-8 fabric-down").gputopo("measure", "--gpus", "0", "--json")
    assert (outcome.status, outcome.findings) == (1, [("fabric-not-ready", [0])])


def test_a_rack_is_not_told_to_start_a_fabric_manager_on_its_host(on):
    topo = on("gb200-4 fabric-down").topology(MEASURED.format("gpus=[0], tests=['h2d']"))
    assert topo.measurements[0].cuda_error == 802
    assert "fabric manager" not in topo.measurements[0].reason


def test_without_nccl_the_copies_still_run(on):
    outcome = on("titan-rtx-2 no-nccl").gputopo(
        "measure", "--tests", "p2p,allreduce", "-o", "m.json"
    )
    assert outcome.status == 3
    assert '-m pip install --force-reinstall --no-deps "nvidia-nccl-cu12==' in outcome.stdout
    topo = gputopo.load(on("gh200").directory / "m.json")
    assert list(statuses(topo).values()) == ["ok", "ok", "skipped"]


@pytest.mark.parametrize(("machine", "status"), [("titan-rtx-2", 3), ("h100-nvl-pod-unpaired", 1)])
def test_without_cupy_the_passive_verdict_stands(on, machine, status):
    outcome = on(f"{machine} no-cupy").gputopo("check", "--measure")
    assert outcome.status == status
    assert "CuPy cannot be loaded" in outcome.stdout
    assert '-m pip install "gputopo[cuda12]"' in outcome.stdout


def test_without_cupy_measure_raises_and_probe_does_not(on):
    on("gh200 no-cupy").python("""
        topo = gputopo.probe(measure=True)
        assert gputopo.check(topo).verdict == "unknown"
        try:
            gputopo.measure(topo)
        except gputopo.MeasureError as error:
            assert len(str(error).splitlines()) == 2
        else:
            raise SystemExit("no error")
    """)


def test_unusable_home(on):
    shell = on("gh200", HOME="/dev/null/home")
    del shell.env["CUPY_CACHE_DIR"]
    assert shell.gputopo("measure", "--tests", "h2d").status == 0


def test_spent_budget_is_unknown_and_not_a_hang(on):
    outcome = on("titan-rtx-2 p2p-hang").gputopo(
        "measure", "--tests", "p2p", "--budget", "4", "--json"
    )
    assert (outcome.status, outcome.findings) == (3, [])
    assert "budget" in outcome.json["undecided"][0]


def test_refuses_other_machines_and_unallocated_gpus(on):
    on("h200-sxm-8").gputopo("snapshot", "-o", "other.json")
    shell = on("h100-sxm-8", CUDA_VISIBLE_DEVICES="5,2")
    for arguments, cause in [
        (["other.json"], "Only this machine"),
        (["--gpus", "0,2"], "leaves out GPU0"),
        (["--tests", "h2x"], "no test 'h2x'"),
    ]:
        outcome = shell.gputopo("measure", *arguments)
        assert (outcome.status, outcome.stdout) == (2, "")
        assert cause in outcome.stderr


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(on, tmp_path, ending):
    command = [sys.executable, "-m", "gputopo", "measure", "--tests", "h2d,p2p"]
    env = on("titan-rtx-2 p2p-hang").env
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"env": env, "stdout": subprocess.PIPE, "text": True, "preexec_fn": heed}
    with subprocess.Popen(command, **options) as process:
        try:
            eventually(lambda: sim.usage(tmp_path).bytes.get("h2d", 0) > 16 * 2**28)
            worker = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
            process.send_signal(ending)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert worker.isdigit()
    eventually(lambda: not is_running(worker))
    if ending == signal.SIGINT:
        assert process.returncode == 3
        assert "Host to GPU" in output
        assert "interrupted" in output


OTHER_COLLECTIVES = ["allgather", "reducescatter", "alltoall", "broadcast", "sendrecv"]


def test_every_collective_is_verified(on):
    outcome = on("h100-sxm-8").gputopo("measure", "--tests", ",".join(OTHER_COLLECTIVES), "--json")
    results = outcome.json["measurements"]
    assert [(m["test"], m["status"], m["verified"]) for m in results] == [
        (test, "ok", True) for test in OTHER_COLLECTIVES
    ]
    factors = [m["gb_per_s"] / m["algbw_gb_per_s"] for m in results]
    assert factors == pytest.approx([7 / 8, 7 / 8, 7 / 8, 1, 1], rel=1e-3)
    assert all(250 < m["gb_per_s"] < 450 for m in results)
    assert outcome.status == 0


def test_every_collective_catches_corruption(on):
    shell = on("h100-sxm-8 p2p-corrupt:1-2", CUDA_VISIBLE_DEVICES="0,1,2")
    outcome = shell.gputopo("measure", "--tests", ",".join(OTHER_COLLECTIVES), "--json")
    assert {(m["test"], m["status"]) for m in outcome.json["measurements"]} == {
        (test, "corrupt") for test in OTHER_COLLECTIVES
    }
    assert (outcome.status, outcome.findings) == (1, [("p2p-corrupt", [0, 1, 2])])
    assert "alltoall" in outcome.json["findings"][0]["message"]


def test_a_sweep_gives_the_gpus_time_and_not_the_hosts(on):
    shell = on("h100-sxm-8", CUDA_VISIBLE_DEVICES="0,1,2,3")
    outcome = shell.gputopo("measure", "--sweep", "--size", "64K", "-o", "m.json")
    assert (outcome.status, outcome.stdout.count("microseconds")) == (0, 6)
    results = gputopo.load(shell.directory / "m.json").measurements
    sweep = [m for m in results if m.test == "allreduce"]
    assert [m.size_bytes for m in sweep] == [2**power for power in range(10, 17)]
    rate = sim.machine("h100-sxm-8").allreduce_gb_per_s(range(4), size_bytes=1024)
    assert sweep[0].gb_per_s == pytest.approx(rate, rel=0.02)
    shell.gputopo("report", "m.json", "-o", "m.html")
    page = (shell.directory / "m.html").read_text()
    assert "Microseconds" in page
    assert "alltoall" in page


def test_nvlink_pairs_run_at_once_and_pcie_pairs_do_not(on, tmp_path):
    def overlap(name):
        on(name).gputopo("measure", "--tests", "p2p")
        usage = sim.usage(tmp_path)
        copying = usage.seconds["peer"] + usage.seconds["peer-kernel"]
        return copying / (usage.elapsed_seconds - usage.waits.total())

    assert overlap("v100-sxm-4") > 1.2
    assert overlap("gtx1080ti-4") < 1


def test_a_fault_in_a_batch_is_traced_to_its_pair(on):
    shell = on("v100-sxm-4 worker-crash:1-2")
    topo = shell.topology(MEASURED.format("tests=['p2p'], size='1M'"))
    assert {frozenset(m.gpus) for m in topo.measurements if m.status != "ok"} == {frozenset({1, 2})}


def test_a_healthy_report_fits_one_screen_and_details_follow_the_verdict(on):
    lines = on("h100-sxm-8").gputopo("measure").stdout.splitlines()
    assert lines[0].startswith("PASS  ")
    assert len(lines) <= 25
    assert max(map(len, lines)) <= 80
    detailed = on("titan-rtx-2").gputopo("measure", "--details").stdout
    assert detailed.startswith("PASS  ")
    assert "GPU1" in detailed.partition("Host to GPU")[2]
