"""Every fault of the simulator, through everything that can say "yes" to a set of GPUs."""

import json

import pytest

import gputopo
import gputopo.fleet
from tests import sim
from tests.machines import indices
from tests.shell import needs_simulated_cuda, reading_of
from tests.surface import run

# The effect on a job, the finding, and whether the links still count as paired. Then the faults,
# on a DGX H100 unless a machine is named, with a * where only a measurement shows them.
TABLE = """
breaks gpu-lost paired: gpu-lost:1, falls-off-bus:1
breaks gpu-needs-reset paired: needs-reset:1, needs-reboot:1, handle-needs-reset:1
breaks gpu-needs-reset unpaired: reset-required:1
breaks gpu-memory-errors paired: ecc-errors:1, remap-pending:1, remap-failed:1
breaks gpu-missing paired: gpu-absent:1
breaks driver-unreachable unpaired: driver-mismatch
breaks nvlink-down unpaired: link-down:1
breaks nvlink-errors paired: b200-8 link-recovery-failed:1
breaks fabric-not-ready unpaired: fabric-down, fabric-failed
breaks fabric-degraded paired: fabric-route-unhealthy:1
breaks p2p-corrupt unpaired: *p2p-corrupt:0-1
breaks p2p-hang unpaired: *p2p-hang:0-1
breaks nvls-broken paired: *nvls-broken
slows nvlink-degraded paired: link-degraded:1, link-disabled:1, switch-down
slows nvlink-errors paired: link-flapping:1, link-worn:1
slows nvlink-p2p-disabled unpaired: p2p-disabled:0-1
slows fabric-degraded paired: fabric-degraded:1, dgx-h100 new-driver fabric-limited:1
slows gpu-throttled paired: hw-slowdown:1, overheating:1, power-brake:1
slows pcie-width-degraded paired: pcie-narrow:1
slows pcie-speed-degraded paired: *pcie-slow:1
slows c2c-degraded paired: gb200-4 c2c-down:1, gb200-4 c2c-missing:1
slows bandwidth-low paired: *link-slow:0-1
slows nvlink-unpaired unpaired: h100-nvl-pod-unpaired partner-sentinel, \
    h100-nvl-pod-unpaired partner-error, h100-nvl-pod-unpaired partner-inactive
slows-network nic-down paired: nic-down:1
slows-network nic-down paired: nic-unmanaged:1
may-be-meant nic-slow paired: nics-in-old-slots
slows-network nic-slow paired: nic-slow:1, nic-narrow:1
unknown gpu-missing paired: gpu-uninitialized:1
unknown - unpaired: links-unreadable, no-driver, nvml-hang
error - paired: *gpu-drops:1, *worker-crash:1
unknown - paired: *no-nccl, *no-room-for-nvls, *cuda-hang
may-be-meant numa-remote paired: numa-remote
may-be-meant shm-too-small paired: h100-nvl-8 small-shm
may-be-meant nvlink-errors-rising paired: *nvlink-errors:1
may-be-meant nvls-broken paired: *nvls-fallback
taken - paired: busy:1, busy-hidden:1, exclusive:1, memory-held:1, low-memory:1, out-of-memory:1
taken mig-no-p2p unpaired: mig:1
none - paired: links-asleep, gb200-4 c2c-asleep:1, old-memory-errors:1, power-capped:1, \
    slowdown-flicker:1, exclusive-idle, display:1, persistence-off, no-permission:1, \
    gpu-withheld:1, old-driver, new-driver, closed-driver, no-peer-memory, nics-unused, vm, \
    health-refused, confidential, protected-pcie, nvml-missing, nvml-crash, no-cupy, \
    nic-lossy:1, nic-flapping:1, *link-dips:1, *xid-under-load:1, \
    *noise, *disturbed, *slow-enqueue, *host-stall, *nccl-fails-once
"""
VERDICTS = dict.fromkeys(["breaks", "slows", "slows-network"], "fail")
VERDICTS |= dict.fromkeys(["unknown", "error"], "unknown")
SUITE = """
import pytest

@pytest.mark.gputopo(count={count})
def test_marked():
    pass
"""


def cases():
    for row in TABLE.strip().splitlines():
        heading, _, faults = row.partition(": ")
        effect, code, pairing = heading.split()
        for fault in map(str.strip, faults.split(",")):
            is_measured, fault = fault.startswith("*"), fault.lstrip("*")
            machine = fault if " " in fault else f"dgx-h100 {fault}"
            values = (machine, is_measured, effect, code.strip("-"), pairing == "paired")
            yield pytest.param(*values, id=fault, marks=[needs_simulated_cuda] * is_measured)


def test_the_table_has_every_fault():
    assert sorted(c.id.split()[-1].partition(":")[0] for c in cases()) == sorted(sim.FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "is_measured", "effect", "code", "is_paired"), list(cases()))
def test_all_agree(on, tmp_path, machine, is_measured, effect, code, is_paired):
    shell, topo = on(machine), reading_of(machine, is_measured)
    file = tmp_path / "nodes/node.json"
    file.parent.mkdir()
    topo.save(file)
    report, verdict = gputopo.check(topo), VERDICTS.get(effect, "pass")
    assert report.verdict == verdict
    assert code in [finding.code for finding in report.findings] or not code
    assert topo.is_paired() == is_paired
    assert gputopo.fleet.check(file.parent).verdict == verdict
    assert f'gputopo_verdict{{verdict="{verdict}"}} 1' in run("export", "prometheus", str(file))[1]
    if effect == "error":
        with pytest.raises(AssertionError, match="error of unknown cause"):
            gputopo.assert_topology(topo, pairing=topo.pairing())
    else:
        assert_assertion_agrees(topo, verdict, code)
    if not topo.gpus:
        return
    assert json.loads(run("compare", str(file), "--json")[1])["machines"][0]["verdict"] == verdict
    assert_pictures_agree(topo, file, verdict, code)
    if code != "gpu-missing":  # the GPUs that are there are sound
        assert_select_agrees(topo, effect, code)
    else:
        assert code in gputopo.select(topo, 7).reason
    if code and effect != "taken" and code != "nvlink-unpaired":
        assert_exports_agree(shell, file, effect, code)
    if not is_measured and code != "gpu-missing" and "nvml-hang" not in machine:
        assert_jobs_agree(shell, len(topo.gpus) + len(topo.lost), effect, code)


def assert_assertion_agrees(topo, verdict, code):
    claim = {"pairing": topo.pairing()}
    if (verdict == "fail" and code != "nvlink-unpaired") or code == "gpu-missing":
        with pytest.raises(AssertionError, match=code):
            gputopo.assert_topology(topo, **claim)
        claim["ignore"] = [finding.code for finding in gputopo.check(topo).findings]
    gputopo.assert_topology(topo, **claim)


def assert_pictures_agree(topo, file, verdict, code):
    picture, ticket = file.parent.with_name("a.svg"), file.parent.with_name("a.md")
    for output in (picture, ticket):
        run("report", str(file), "-o", str(output))
    marks = ("FAULT", "THROTTLED", "UNPAIRED", "LOST", "DOWN", "SLOW")
    is_marked = any(f"{mark}<" in picture.read_text() for mark in marks)
    assert is_marked == (verdict == "fail" and code != "gpu-missing")
    if verdict == "fail":
        finding = gputopo.check(topo).findings[0]
        addresses = [gpu.pci for gpu in (*topo.gpus, *topo.lost) if gpu.index in finding.gpus]
        found = ticket.read_text().partition("## What we found")[2]
        assert finding.headline in found
        assert all(f"is at {address}" in found for address in addresses)


def assert_select_agrees(topo, effect, code):
    count = len(topo.gpus) + len(topo.lost)
    if effect == "breaks" or code == "mig-no-p2p":
        with pytest.raises(gputopo.NoFitError, match=code if effect == "breaks" else "MIG"):
            gputopo.select(topo, count)
        return
    choice = gputopo.select(topo, count)
    assert (choice.score < -200) == (effect == "slows")
    assert choice.score < -100 or effect != "error"
    assert code in choice.reason
    if effect.startswith("slows") and code != "nvlink-unpaired":
        pair = indices(gputopo.select(topo, 2).gpus)
        assert gputopo.check(topo, pair) or not gputopo.check(topo, [2, 3])


def assert_exports_agree(shell, file, effect, code):
    for export in (["slurm"], ["k8s-labels"], ["k8s-claim", "--count", "2"]):
        outcome = shell.gputopo("export", *export, file)
        said = outcome.stdout + outcome.stderr
        is_told = code in said or "has lost GPU1" in said or "only part of a node" in said
        assert is_told == (effect != "may-be-meant"), said
        if effect == "breaks" and export == ["k8s-labels"] and outcome.status == 0:
            assert "layout=unknown" in outcome.stdout


def assert_jobs_agree(shell, count, effect, code):
    job = shell.gputopo("run", count, "--", "echo", "started")
    is_refused = effect in ("breaks", "taken")
    assert (job.status, job.stdout) == ((1, "") if is_refused else (0, "started\n"))
    assert code in job.stderr or effect == "taken"
    if effect in ("breaks", "slows", "slows-network"):
        (shell.directory / "test_it.py").write_text(SUITE.format(count=count))
        tests = str(shell.pytest("-rs", "test_it.py").stdout)
        assert ("1 skipped" if effect == "breaks" else "1 passed") in tests
        assert (code in tests) == (effect != "slows-network")
