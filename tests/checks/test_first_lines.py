"""The first line that each fault of the simulator gives, all in one place to be read together."""

import pytest

import gputopo
from gputopo.checks.codes import CODES
from gputopo.sources.samples import sample_names
from tests import sim
from tests.shell import needs_simulated_cuda, reading_of

# The machine and its fault, the command, and then the first line. `measure` runs on GPUs 1 to 3.
FIRST_LINES = """
h100-sxm-8 link-down:3 | check
  FAIL  Every NVLink of GPU3 is down.
h100-sxm-8 link-degraded:3 | check
  FAIL  Only 12 of 18 NVLinks are up on GPU3.
h100-sxm-8 link-slow:2-3 | measure
  FAIL  NVLink copies on GPU2 and GPU3 run at 28% of the expected speed.
h100-sxm-8 nvlink-errors:3 | measure
  PASS WITH WARNING  The NVLink error counters of GPU3 are rising.
h100-sxm-8 fabric-down | check
  FAIL  The NVSwitch fabric is not ready for GPUs 0-7.
h100-nvl-pod-unpaired partner-sentinel | check
  FAIL  These 2 H100 NVL GPUs are not NVLink-paired.
h100-nvl-pod-unpaired partner-error | check
  FAIL  These 2 H100 NVL GPUs are not NVLink-paired.
h100-nvl-pod-unpaired partner-inactive | check
  FAIL  These 2 H100 NVL GPUs are not NVLink-paired.
h100-sxm-8 p2p-corrupt:2-3 | measure
  FAIL  Peer copies delivered wrong data between GPU2 and GPU3.
h100-sxm-8 p2p-hang:2-3 | measure
  FAIL  Peer copies did not finish between GPU2 and GPU3.
h100-sxm-8 p2p-disabled:2-3 | check
  FAIL  The driver refuses NVLink traffic on GPU2 and GPU3.
h100-sxm-8 pcie-narrow:3 | check
  FAIL  PCIe runs at x4 instead of x16 for GPU3.
h100-sxm-8 pcie-slow:3 | measure
  FAIL  PCIe runs at Gen1 instead of Gen5 for GPU3. (1 more finding)
h100-sxm-8 gpu-lost:3 | check
  FAIL  The driver has lost GPU3.
h100-sxm-8 driver-mismatch | check
  FAIL  The GPU driver does not answer, so no GPU can be reached.
h100-sxm-8 numa-remote | check
  PASS WITH WARNING  This process may use none of the CPUs near GPUs 0-3.
h100-sxm-8 nvls-broken | measure
  FAIL  NCCL fails when it uses reduction in the NVSwitch (NVLS).
h100-sxm-8 link-disabled:3 | check
  FAIL  Only 17 of 18 NVLinks are up on GPU3.
h100-sxm-8 link-flapping:3 | check
  FAIL  An NVLink of GPU3 is failing.
b200-8 link-recovery-failed:3 | check
  FAIL  An NVLink of GPU3 is failing.
h100-sxm-8 link-worn:3 | check
  FAIL  An NVLink of GPU3 is failing.
gb200-4 c2c-down:3 | check
  FAIL  Some C2C links between GPU3 and the CPU are down.
gb200-4 c2c-missing:3 | check
  FAIL  Some C2C links between GPU3 and the CPU are down.
h100-sxm-8 needs-reset:3 | check
  FAIL  A fault on GPU3 needs a reset.
h100-sxm-8 needs-reboot:3 | check
  FAIL  A fault on GPU3 needs a reboot of the node.
h100-sxm-8 reset-required:3 | check
  FAIL  A fault on GPU3 needs a reset.
h100-sxm-8 handle-needs-reset:3 | check
  FAIL  A fault on GPU3 needs a reset.
h100-sxm-8 falls-off-bus:3 | check
  FAIL  The driver has lost GPU3.
h100-sxm-8 ecc-errors:3 | check
  FAIL  The memory of GPU3 has a fault.
h100-sxm-8 remap-pending:3 | check
  FAIL  The memory of GPU3 has a fault.
h100-sxm-8 remap-failed:3 | check
  FAIL  The memory of GPU3 has a fault.
h100-sxm-8 hw-slowdown:3 | check
  FAIL  The clocks of GPU3 are cut by a hardware slowdown.
h100-sxm-8 overheating:3 | check
  FAIL  The clocks of GPU3 are cut by a hardware thermal slowdown.
h100-sxm-8 power-brake:3 | check
  FAIL  The clocks of GPU3 are cut by the power brake.
h100-sxm-8 fabric-degraded:3 | check
  FAIL  The NVSwitch fabric is degraded for GPU3.
h100-sxm-8 fabric-route-unhealthy:3 | check
  FAIL  The NVSwitch fabric is degraded for GPU3.
h100-sxm-8 new-driver fabric-limited:3 | check
  FAIL  The NVSwitch fabric is degraded for GPU3.
dgx-h100 nic-down:3 | check
  FAIL  The NIC beside GPU3 is down or missing.
dgx-h100 nic-slow:3 | check
  FAIL  The NIC beside GPU3 is slower than the others.
dgx-h100 nic-narrow:3 | check
  FAIL  The NIC beside GPU3 is slower than the others.
h100-sxm-8 switch-down | check
  FAIL  The NVSwitch at 0000:e1:00.0 has lost its links to every GPU.
h100-sxm-8 fabric-failed | check
  FAIL  The NVSwitch fabric is not ready for GPUs 0-7.
h100-sxm-8 links-unreadable:3 | check
  UNKNOWN  Cannot tell whether your 8 H100 80GB HBM3 GPUs are linked by NVLink.
h100-sxm-8 gpu-drops:3 | measure
  UNKNOWN  Transfers on GPU3 end in a CUDA error.
h100-sxm-8 busy:3 | measure
  UNKNOWN  Transfers on GPU3 are slow, but it may not be a fault.
h100-sxm-8 exclusive:3 | measure
  UNKNOWN  Some transfers on GPU3 could not be measured.
h100-sxm-8 out-of-memory:3 | measure
  UNKNOWN  Some transfers on GPU3 could not be measured.
h100-sxm-8 no-driver | check
  UNKNOWN  No GPU is available, so there are no links to check.
h100-sxm-8 no-cupy | measure
  UNKNOWN  Nothing could be measured, so the speed is unknown.
h100-sxm-8 no-nccl | measure
  UNKNOWN  The all-reduce could not be measured.
h100-sxm-8 no-room-for-nvls | measure
  UNKNOWN  The all-reduce could not be measured.
h100-sxm-8 worker-crash:2-3 | measure
  UNKNOWN  Some transfers on GPU2 and GPU3 could not be measured.
h100-sxm-8 link-degraded:1 p2p-corrupt:2-3 | measure
  FAIL  Peer copies delivered wrong data between GPU2 and GPU3. (1 more finding)
dgx-h100 nic-unmanaged | check
  FAIL  8 compute NICs have no subnet manager.
dgx-h100 nics-in-old-slots | check
  PASS WITH WARNING  The PCIe link of a compute NIC is too slow for its port.
h100-sxm-8 gpu-absent:3 | check
  FAIL  The host has lost a GPU of its board.
h100-sxm-8 gpu-uninitialized:3 | check
  UNKNOWN  Only 7 of the 8 GPUs of such a machine are listed.
h100-nvl-8 small-shm | check
  PASS WITH WARNING  /dev/shm is too small for NCCL.
h100-sxm-8 nvls-fallback | measure
  PASS WITH WARNING  NCCL runs without reduction in the NVSwitch (NVLS), which failed to start.
h100-sxm-8 nvlink-errors:2 gpu-drops:3 | measure
  UNKNOWN  The NVLink error counters of GPU2 are rising. \
Transfers on GPU3 end in a CUDA error.
"""
# These give no finding: the machine is healthy, or the fault is in a reading or in the timing.
HARMLESS = """
c2c-asleep closed-driver confidential disturbed exclusive-idle health-refused host-stall
links-asleep low-memory mig nccl-fails-once new-driver nics-unused no-peer-memory no-permission
noise nvml-crash nvml-missing old-driver old-memory-errors power-capped slow-enqueue
slowdown-flicker vm nvml-hang gpu-withheld busy-hidden memory-held display persistence-off
protected-pcie
"""
# These show only in a survey or with --duration, whose own tests cover them.
LATE = "nic-lossy nic-flapping link-dips xid-under-load"
# It ends only with the time budget, which the tests of the measuring process cover.
ENDLESS = "cuda-hang"


def cases():
    lines = FIRST_LINES.strip().splitlines()
    for heading, line in zip(lines[::2], lines[1::2], strict=True):
        machine, command = heading.split(" | ")
        marks = [needs_simulated_cuda] * (command == "measure")
        yield pytest.param(machine, command, line.strip(), id=machine, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "command", "line"), list(cases()))
def test_the_first_line_names_the_fault(on, machine, command, line):
    if command == "measure":
        report = on(machine).gputopo("measure", "--gpus", "1-3").stdout
    else:
        report = str(gputopo.check(reading_of(machine)))
    assert report.splitlines()[0] == line


def test_every_fault_is_listed():
    listed = {case.id.split()[-1].partition(":")[0] for case in cases()}
    assert sorted([*listed, *HARMLESS.split(), *LATE.split(), ENDLESS]) == sorted(sim.FAULTS)


def test_no_line_has_a_finding_code_or_reads_as_good_news():
    for case in cases():
        line = case.values[-1]
        assert not [code for code in CODES if code in line]
        assert not line.startswith("PASS  ")
        assert "all linked" not in line
        assert "are NVLink-paired" not in line


@pytest.mark.parametrize("name", sample_names())
def test_a_healthy_first_line_fits_80_columns(name):
    assert len(str(gputopo.check(gputopo.sample(name))).splitlines()[0]) <= 80
