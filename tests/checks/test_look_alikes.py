"""Faults that fail a check, each beside the sound machines that look like it."""

import re

import pytest

import gputopo
from gputopo.reading.health import Health, Slowdown
from tests import fleets
from tests.fixtures import posts
from tests.machines import bridged, found, link_status, matrix
from tests.shell import needs_simulated_cuda, reading_of

H100 = "NVIDIA H100 80GB HBM3"
SEVEN = matrix(7, default="NV18")
BOARD = matrix(8, default="NV18")
STAGED = posts.debug_log(8, 2, between="NET/IB/0")
NOT_STARTED = "[ 41.250000] NVRM: GPU 0000:48:00.0: RmInitAdapter failed! (0x23:0x65:1426)\n"
SOCKETS = posts.debug_log(8, 2, between="NET/Socket/0")


def judged(topo, **options):
    report = gputopo.check(topo, **options)
    faults = [f"{f.code} {f.severity}" for f in report.findings if f.severity != "info"]
    return " ".join([report.verdict, *faults])


def with_nic(cell, board=BOARD):
    """The board, and one NIC at this distance from every GPU."""
    header, *rows = board.splitlines()
    nic = "\t".join(["NIC0", *[cell] * 8, " X "])
    return "\n".join([f"{header}\tNIC0", *(f"{row}\t{cell}" for row in rows), nic, ""])


def channel(via):
    return f"box0:47:97 [7] NCCL INFO Channel 01/0 : 7[7] -> 8[0] [send] via {via}\n"


def listing(count, layer="IB"):
    ports = " ".join(f"[{n}]mlx5_{n}:1/{layer}" for n in range(count))
    return f"box0:40:90 [0] NCCL INFO NET/IB : Using {ports} [RO]; OOB eth0:192.0.2.1<0>\n"


EIGHT_RAILS = "".join(channel(f"NET/IB/{n}/GDRDMA") for n in range(8))
CONSUMER_CARDS = ("GeForce RTX 4090", "RTX 3090", "5090", "RTX 2080 Ti")


@pytest.mark.parametrize(
    ("text", "options", "result"),
    [
        (SEVEN, {}, "unknown gpu-missing warning"),
        (SEVEN + link_status(H100, *[18] * 7), {}, "unknown gpu-missing warning"),
        (matrix(15, default="NV6"), {}, "unknown gpu-missing warning"),
        (SEVEN, {"gpus": "0-6"}, "pass"),
        (SEVEN, {"count": 7}, "pass"),
        (SEVEN, {"count": 4}, "unknown gpu-missing warning"),
        (SEVEN, {"ignore": "gpu-missing"}, "pass"),
        (SEVEN + posts.xid(79, 7), {}, "fail gpu-missing error xid-error error"),
        (SEVEN + posts.xid(48, 2), {}, "fail xid-error error gpu-missing warning"),
        (SEVEN + NOT_STARTED, {}, "fail gpu-missing error"),
        (BOARD + NOT_STARTED, {}, "unknown"),
        (matrix(6, default="NV18") + NOT_STARTED, {}, "unknown gpu-missing warning"),
        (SEVEN, {"baseline": gputopo.parse(SEVEN)}, "pass"),
        (BOARD, {"gpus": "0-6"}, "pass"),
        (matrix(4, default="NV18"), {}, "pass"),
        (matrix(6, default="NV18"), {}, "pass"),
    ],
)
def test_a_paste_of_part_of_a_board(text, options, result):
    assert judged(gputopo.parse(text), **options) == result


def test_seven_cards_are_no_board():
    assert judged(gputopo.parse(matrix(7), model="L40S")) == "pass"
    assert judged(gputopo.build("H100 SXM", 7)) == "pass"


@pytest.mark.parametrize(
    ("faults", "variables", "result"),
    [
        ("gpu-absent:3", {}, "fail gpu-missing error"),
        ("gpu-absent:3 gpu-absent:5", {}, "fail gpu-missing error"),
        ("gpu-absent:3", {"CUDA_VISIBLE_DEVICES": "0,1"}, "pass gpu-missing warning"),
        ("gpu-absent:3 vm", {}, "unknown gpu-missing warning"),
        ("gpu-uninitialized:3", {}, "unknown gpu-missing warning"),
        ("gpu-uninitialized:3", {"SLURM_GPUS_ON_NODE": "7"}, "pass"),
        ("gpu-uninitialized:3 gpu-uninitialized:5", {}, "unknown gpu-missing warning"),
        ("gpu-absent:3 gpu-withheld:5", {}, "pass gpu-missing warning"),
        ("gpu-absent:3 no-permission:5", {}, "pass gpu-missing warning"),
        ("gpu-withheld:7", {}, "pass"),
        ("gpu-withheld:6 gpu-withheld:7", {}, "pass"),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6"}, "pass"),
    ],
)
def test_a_live_part_of_a_board(faults, variables, result):
    assert judged(reading_of(f"h100-sxm-8 {faults}", **variables)) == result


@pytest.mark.parametrize(
    ("text", "model", "result"),
    [
        (BOARD + SOCKETS + posts.ibstat(*[400] * 8), None, "fail nccl-slow-transport error"),
        (BOARD + SOCKETS + posts.ibstat(*[0] * 8), None, "pass nccl-slow-transport warning"),
        (BOARD + SOCKETS, None, "pass nccl-slow-transport warning"),
        (BOARD + STAGED, None, "fail gpudirect-unavailable error"),
        (STAGED, "H100 SXM", "fail gpudirect-unavailable error"),
        (with_nic("PXB") + STAGED, None, "fail gpudirect-unavailable error"),
        (with_nic("SYS") + STAGED, "H100 SXM", "pass gpudirect-unavailable warning"),
        (STAGED, None, "pass gpudirect-unavailable warning"),
        (matrix(8) + STAGED, "L40S", "pass gpudirect-unavailable warning"),
        (BOARD + listing(1) + STAGED, None, "pass gpudirect-unavailable warning"),
        (BOARD + listing(8) + STAGED, None, "fail gpudirect-unavailable error"),
        (BOARD + listing(8) + SOCKETS, None, "fail nccl-slow-transport error"),
        (BOARD + listing(8, "RoCE") + SOCKETS, None, "pass nccl-slow-transport warning"),
        (
            BOARD + posts.debug_log(8, 2) + EIGHT_RAILS + channel("NET/IB/8"),
            None,
            "pass gpudirect-unavailable warning",
        ),
        (
            BOARD + posts.debug_log(8, 2) + channel("NET/IB/1"),
            None,
            "fail gpudirect-unavailable error",
        ),
        (BOARD + posts.debug_log(8, 2) + channel("NET/IB/0"), None, "pass"),
        (BOARD + posts.ibstat(*[400] * 7, 0), None, "fail nic-down error"),
        (BOARD + posts.ibstat(*[400] * 7, 100), None, "fail nic-slow error"),
        (BOARD + posts.ibstat(*[400, 0] * 4), None, "pass nic-down warning"),
        (BOARD + posts.ibstat(400, *[0] * 7), None, "pass nic-down warning"),
        (BOARD + posts.ibstat(*[400] * 3, *[0] * 5), None, "unknown nic-down warning"),
        (BOARD + posts.ibstat(400, 400, 400, 0, 0, 0, 400, 0), None, "unknown nic-down warning"),
        (BOARD + posts.ibstat(*[400] * 4, 200), None, "pass nic-slow warning"),
        (BOARD + posts.ibstat(*[400] * 3, 0), None, "fail nic-down error"),
        (BOARD + posts.xid(56), None, "pass xid-error warning"),
        (BOARD + posts.xid(109), None, "unknown xid-error warning"),
        (BOARD + posts.xid(41), None, "pass xid-error warning"),
        *((BOARD + posts.xid(n), None, "fail xid-error error") for n in (151, 167, 169, 173, 175)),
    ],
    ids=lambda value: value if len(str(value)) < 40 else "",
)
def test_a_log(text, model, result):
    assert judged(gputopo.parse(text, model=model)) == result


@pytest.mark.parametrize(
    ("name", "value", "result"),
    [
        ("NCCL_NET_GDR_LEVEL", "LOC", "pass gpudirect-unavailable warning"),
        ("NCCL_NET_GDR_LEVEL", "PIX", "pass gpudirect-unavailable warning"),
        ("NCCL_DMABUF_ENABLE", "0", "pass gpudirect-unavailable warning"),
        ("NCCL_NET_GDR_LEVEL", "SYS", "fail gpudirect-unavailable error"),
    ],
)
def test_gpudirect_that_the_job_turned_off_is_a_warning(name, value, result):
    setting = f"{name} set by environment to {value}"
    topo = gputopo.parse(BOARD + posts.debug_log(8, 2, "P2P/CUMEM/read", "NET/IB/0", setting))
    assert judged(topo) == result
    assert (gputopo.check(topo).findings[0].ticket is None) == result.startswith("pass")


@pytest.mark.parametrize(
    ("idle", "clock", "result"),
    [("Active", 345, "warning"), ("Not Active", 1755, "warning"), ("Not Active", 495, "error")],
)
def test_one_look_at_a_hardware_slowdown_needs_the_clock(idle, clock, result):
    text = posts.query({"brake": "Active", "clock": clock})
    text = re.sub("(Brake Slowdown +:) Active", r"\1 Not Active", text)
    text = re.sub("(Idle +:) Active", rf"\1 {idle}", text)
    assert judged(gputopo.parse(text)).endswith(f"gpu-throttled {result}")


@pytest.mark.parametrize("model", [*CONSUMER_CARDS, None, "L40S"])
def test_only_a_card_that_has_gpudirect_is_blamed_for_its_lack(model):
    result = judged(gputopo.parse(with_nic("PXB", matrix(8)) + STAGED, model=model))
    severities = re.findall(r"gpudirect-unavailable (\w+)", result)
    assert severities == {None: ["warning"], "L40S": ["error"]}.get(model, [])


def test_an_error_of_unknown_cause_counts_everywhere():
    topo = gputopo.parse(BOARD + posts.warning("Cuda failure 'unspecified launch failure'"))
    choice = gputopo.select(topo, 2)
    assert (gputopo.check(topo).verdict, -200 < choice.score < -100) == ("unknown", True)
    assert "unspecified launch failure" in choice.reason
    with pytest.raises(AssertionError, match="unspecified launch failure"):
        gputopo.assert_topology(topo, count=8)


def test_a_narrow_link_that_may_be_meant_lowers_the_score():
    sound, narrow = (reading_of(f"a100-pcie-4 vm {fault}") for fault in ("", "pcie-narrow:1"))
    assert 0 < gputopo.select(narrow, 4).score < gputopo.select(sound, 4).score / 2


def test_the_drivers_own_thermal_slowdown_is_a_warning():
    warm = Health(slowdowns=(Slowdown.SOFTWARE_THERMAL,))
    topo = fleets.with_gpu(gputopo.sample("rtx4090-8"), 1, health=warm)
    assert "gpu-throttled warning" in judged(topo)
    assert gputopo.check(topo)


@pytest.mark.parametrize(
    ("machine", "result"),
    [
        ("desktop-x8-2", "pass"),
        ("desktop-x8-2 gpu-withheld:1", "pass pcie-width-degraded warning"),
        ("rtx4090-8 pcie-narrow:1", "fail pcie-width-degraded error"),
        ("h100-sxm-8 vm pcie-narrow:1", "fail pcie-width-degraded error"),
        ("a100-pcie-4 vm pcie-narrow:1", "pass pcie-width-degraded warning"),
        ("h100-sxm-pod-1", "pass"),
        ("gb200-4 gpu-absent:2", "fail gpu-missing error"),
        # MIG explains only the links of a card and its partner.
        ("h100-nvl-8 mig:0", "pass"),
        ("h100-nvl-8 mig:0 mig:2", "pass"),
        ("h100-nvl-8 mig:0 link-down:4", "fail nvlink-unpaired error"),
        ("h100-nvl-8 mig:0 gpu-absent:7", "unknown gpu-missing warning"),
    ],
)
def test_a_live_machine(machine, result):
    assert judged(reading_of(machine)) == result


@needs_simulated_cuda
@pytest.mark.parametrize(
    ("machine", "result"),
    [
        ("aws-p5", "pass bandwidth-low warning"),
        (
            "aws-p5 pcie-slow:1",
            "fail pcie-speed-degraded error bandwidth-low error bandwidth-low warning",
        ),
        ("desktop-x8-2", "pass"),
    ],
)
def test_host_copies(on, machine, result):
    assert judged(on(machine).topology("gputopo.measure(probe(), '0,1', 'h2d')")) == result


@needs_simulated_cuda
def test_a_hidden_uplink_does_not_excuse_one_slow_gpu(on):
    topo = on("h100-sxm-8 vm").topology("gputopo.measure(probe(), '0,1', 'h2d')")
    assert judged(fleets.slowed(topo, 0.26, gpu=1)) == "fail bandwidth-low error"
    assert judged(fleets.slowed(topo, 0.26)) == "pass bandwidth-low warning"
    assert judged(fleets.slowed(topo, 0.1)) == "fail bandwidth-low error"


@pytest.mark.parametrize(
    ("machine", "gpus", "is_needed"),
    [("h100-nvl-8", None, True), ("h100-nvl-8", "0,1", False), ("h100-sxm-8", None, False)],
)
def test_shared_memory_is_needed_beyond_a_pcie_switch(machine, gpus, is_needed):
    report = gputopo.check(reading_of(f"{machine} small-shm"), gpus)
    assert ("shm-too-small" in dict(found(report))) == is_needed


@pytest.mark.parametrize(
    ("fault", "note"),
    [("out-of-memory:1", "memory is full"), ("exclusive:1", "exclusive mode"), ("display:1", None)],
)
def test_check_says_when_a_gpu_is_taken(fault, note):
    report = gputopo.check(reading_of(f"h100-sxm-8 {fault}"))
    assert report
    assert [note in text for text in report.problems if "GPU1" in text] == [True] * bool(note)


def test_a_rack_has_its_fabric_manager_on_the_switch_trays(on):
    shell = on("gb200-4 fabric-down")
    shell.gputopo("report", "-o", "ticket.md")
    logged = gputopo.parse(matrix(4, default="NV18") + "system not yet initialized", model="GB200")
    ticket = (shell.directory / "ticket.md").read_text()
    for text in (shell.gputopo("check").prose, ticket, gputopo.check(logged).findings[0].remedy):
        assert "NMX-C" in text
        assert "nvidia-fabricmanager" not in text


def test_a_refusal_in_a_log_counts_everywhere():
    refusal = posts.warning("P2P is disabled between NVLINK connected GPUs 0 and 1.")
    topo = gputopo.parse(matrix(4, default="NV18") + refusal, model="H100 SXM")
    assert not topo.is_paired([0, 1])
    assert topo.is_paired([2, 3])
    with pytest.raises(gputopo.NoFitError):
        gputopo.select(topo, 2, available=[0, 1], require="paired")
    for test in ("p2p", "allreduce"):
        assert "staged through the host" in gputopo.expect(topo, test, [0, 1]).basis


def test_copies_and_collectives_take_one_path_without_peer_access():
    topo = reading_of("h100-nvl-pod-paired p2p-disabled")
    for test in ("p2p", "allreduce", "alltoall"):
        assert "staged through the host" in gputopo.expect(topo, test).basis


def test_an_unpaired_set_fails_only_the_claims_that_it_does_not_meet():
    topo = gputopo.sample("h100-nvl-pod-unpaired")
    gputopo.assert_topology(topo, pairing="none")
    with pytest.raises(AssertionError, match="`paired` is not met"):
        gputopo.assert_topology(topo, require="paired")


@pytest.mark.parametrize(
    ("fault", "options", "verdict"),
    [
        ("gpu-absent:2", {}, "unknown"),
        ("gpu-absent:2", {"count": 7}, "pass"),
        ("gpu-withheld:2", {}, "pass"),
    ],
)
def test_seven_bridged_cards_may_be_eight_that_lost_one(fault, options, verdict):
    assert gputopo.check(reading_of(f"h100-nvl-8 {fault}"), **options).verdict == verdict


@pytest.mark.parametrize(
    ("model", "links", "result"),
    [("NVIDIA A40", 4, "unknown gpu-missing warning"), ("NVIDIA RTX A6000", 4, "pass")],
)
def test_a_workstation_may_have_just_seven_slots(model, links, result):
    text = matrix(7, bridged((0, 1), (2, 3), (4, 5), cell=f"NV{links}"))
    status = link_status(model, *[links] * 6, 0).replace("26.562", "14.062")
    assert judged(gputopo.parse(text + status)) == result


@pytest.mark.parametrize(
    ("fault", "options", "verdict"),
    [
        ("gpu-uninitialized:2", {}, "unknown"),
        ("gpu-uninitialized:2", {"count": 7}, "pass"),
        ("gpu-withheld:2", {}, "pass"),
        ("gpu-absent:2", {}, "pass"),
    ],
)
def test_a_card_that_did_not_start_is_no_pass(fault, options, verdict):
    assert gputopo.check(reading_of(f"rtx4090-8 {fault}"), **options).verdict == verdict
