"""Comparing one machine with a known good one."""

import pytest
from msgspec.structs import replace

import gputopo
from gputopo.sources.samples import sample_names
from tests import fleets
from tests.fleets import node, passive
from tests.machines import matrix
from tests.shell import reading_of

SXM = "h100-sxm-8"
GOLDEN = fleets.at_full_width(node(SXM, "golden"))
HEALTHY = fleets.at_full_width(node(SXM, "other"))


def mismatches(topo, golden=GOLDEN, **options):
    findings = gputopo.check(topo, baseline=golden, **options).findings
    return [(f.severity, list(f.gpus)) for f in findings if f.code == "baseline-mismatch"]


@pytest.mark.parametrize("name", sample_names())
def test_a_sample_matches_itself_in_any_order(name):
    topo = gputopo.sample(name)
    order = [gpu.index for gpu in topo.gpus]
    assert mismatches(fleets.renumbered(topo, order[1:] + order[:1]), topo) == []


@pytest.mark.parametrize(
    "topo",
    [
        replace(HEALTHY, driver_version="999.1"),
        passive(SXM),
        fleets.slowed(HEALTHY, 0.92),
        fleets.slowed(HEALTHY, 1.15),
        fleets.slowed(HEALTHY, 0.85, caveat="a GPU was busy"),
        fleets.with_gpu(HEALTHY, 2, pcie=None),
        fleets.with_gpu(fleets.with_links(HEALTHY, 2, 1), 2, mig=True),
        *(node(SXM, f"noisy{n}", noise=0.02) for n in range(5)),
    ],
)
def test_look_alikes(topo):
    assert mismatches(topo) == []


@pytest.mark.parametrize(
    ("topo", "gpus"),
    [
        (fleets.with_links(HEALTHY, 3, 17), [3]),
        (fleets.without_gpu(HEALTHY, 3), []),
        (fleets.slowed(fleets.narrowed(HEALTHY, 5), 0.5, "h2d", gpu=5), [5]),
        (fleets.slowed(HEALTHY, 0.85, "p2p", gpu=6), [6]),
        (fleets.slowed(HEALTHY, 0.85, "allreduce"), list(range(8))),
    ],
)
def test_one_cause_is_one_finding(topo, gpus):
    assert mismatches(topo) == [("error", gpus)]


def test_a_difference_outside_the_set_is_a_warning():
    assert mismatches(fleets.with_links(HEALTHY, 3, 17), gpus=[0, 1]) == [("warning", [3])]


def test_wirings_with_equal_degrees_are_told_apart():
    def rings(*cycles):
        pairs = [tuple(sorted((c[n - 1], c[n]))) for c in cycles for n in range(len(c))]
        return gputopo.parse(matrix(6, dict.fromkeys(pairs, "NV2")))

    hexagon = rings([0, 1, 2, 3, 4, 5])
    assert mismatches(rings([0, 3, 1, 5, 2, 4]), hexagon) == []
    assert len(mismatches(rings([0, 1, 2], [3, 4, 5]), hexagon)) == 1


@pytest.mark.parametrize(
    ("golden", "reason"),
    [
        (node("h200-sxm-8", "golden"), "another GPU model"),
        (replace(passive(SXM), gpus=(), links=(), allocation=()), "has no GPU"),
    ],
)
def test_an_unfit_baseline_leaves_the_verdict_unknown(shell, tmp_path, golden, reason):
    path = fleets.save(golden, tmp_path, stem="golden")
    outcome = shell.gputopo("check", "--sample", SXM, "--baseline", path)
    assert outcome.status == 3
    assert reason in outcome.prose


@pytest.mark.parametrize(
    ("fault", "is_mismatch"),
    [("link-degraded:3", True), ("pcie-narrow:3", True), ("links-asleep", False), ("mig:3", False)],
)
def test_on_the_simulator(fault, is_mismatch):
    golden = reading_of(SXM)
    assert mismatches(reading_of(f"{SXM} {fault}"), golden) == [("error", [3])] * is_mismatch


@pytest.mark.parametrize("links", [0, 17])
def test_a_faulty_baseline_neither_fails_the_healthy_nor_excuses_its_fault(links):
    faulty = fleets.with_links(GOLDEN, 3, links)
    report = gputopo.check(HEALTHY, baseline=faulty)
    assert report.verdict == "unknown"
    assert "fault of its own" in report.undecided[0]
    assert gputopo.check(faulty, baseline=faulty).verdict == ("fail" if links else "unknown")


def test_gains_are_no_error():
    assert mismatches(HEALTHY, fleets.narrowed(GOLDEN, 1)) == [("info", [])]


def test_a_container_is_not_judged_against_a_whole_node():
    report = gputopo.check(reading_of("h100-nvl-pod-paired"), baseline=reading_of("h100-nvl-8"))
    assert report.verdict == "unknown"
    assert "only part of its node" in report.undecided[0]
