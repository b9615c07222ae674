"""Judging a folder of snapshots."""

import os
import random
import re
import sys
from datetime import datetime, timedelta, timezone
from statistics import NormalDist

import pytest
from msgspec.structs import replace

import gputopo.fleet
from gputopo.fleet.judging.network import NetworkVerdict
from gputopo.fleet.record import NetworkTrials, Trial, file_names
from gputopo.reading.devices import LostGpu
from gputopo.reading.measurement import Status
from tests import fleets
from tests.fleets import node, passive, save
from tests.shell import reading_of

SXM = "h100-sxm-8"
LOST = (LostGpu(index=8, reason="GPU is lost"),)


@pytest.fixture
def judged(tmp_path):
    def judged(*topologies, **options):
        for topo in topologies:
            save(topo, tmp_path)
        return gputopo.fleet.check(tmp_path, **options)

    return judged


def many(count, name=SXM, make=node, prefix="n"):
    return [make(name, f"{prefix}{number}") for number in range(count)]


def causes(report):
    return [(finding.code, list(finding.hosts)) for finding in report.findings]


def sizes(report):
    return [len(cohort.hosts) for cohort in report.cohorts]


@pytest.mark.slow
def test_ten_faults_among_a_thousand_and_no_other(tmp_path):
    planted = fleets.write_fleet(tmp_path, 1000)
    report = gputopo.fleet.check(tmp_path, strict=True)
    assert {host for finding in report.findings for host in finding.hosts} == planted
    assert set(report.failed_hosts) == planted
    assert (sizes(report), report.undecided) == ([334, 333, 333], ())


@pytest.mark.parametrize("count", [3, 4, 8])
def test_noise_alone_makes_no_outlier_in_a_small_cohort(judged, count):
    assert judged(*(node(SXM, f"n{n}", noise=0.03) for n in range(count)), strict=True)


def test_numbering_does_not_make_a_cohort_or_an_outlier(judged):
    shuffled = fleets.renumbered(node("dgx1-v100", "odd"), [5, 2, 7, 0, 3, 6, 1, 4])
    report = judged(*many(4, "dgx1-v100"), shuffled, strict=True)
    assert (causes(report), sizes(report)) == ([], [5])


def test_other_hardware_is_a_cohort_and_no_outlier(judged):
    halves = [fleets.renumbered(topo, range(4)) for topo in many(8, prefix="half")]
    report = judged(*many(20), *halves, node("h200-sxm-8", "lone"), strict=True)
    assert (causes(report), sizes(report)) == ([], [20, 8, 1])
    assert "come in several shapes" in report.notes[0]
    assert "the wiring of lone against similar nodes, because there are none" in report.not_tested


@pytest.mark.parametrize("healthy", [1, 7])
def test_a_node_without_a_gpu_stays_in_its_cohort(judged, healthy):
    report = judged(*many(healthy), fleets.without_gpu(node(SXM, "bad"), 2))
    assert (causes(report), sizes(report)) == ([("fleet-outlier", ["bad"])], [healthy + 1])
    assert "7 GPUs instead of 8" in report.findings[0].message
    assert (report.verdict, report.failed_hosts) == ("pass", ())


def test_a_rare_node_with_half_its_gpus_is_an_outlier(judged):
    assert judged(*many(8), fleets.renumbered(node(SXM, "bad"), range(4))).outliers == ("bad",)


def test_a_miswired_node_is_an_outlier(judged):
    crossed = node("h100-nvl-8", "crossed")
    levels = {frozenset(link.ends): link.pcie_level for link in crossed.links}
    crossed = fleets.renumbered(crossed, [0, 4, 2, 3, 1, 5, 6, 7])
    links = (replace(link, pcie_level=levels[frozenset(link.ends)]) for link in crossed.links)
    report = judged(*many(6, "h100-nvl-8"), replace(crossed, links=tuple(links), measurements=()))
    assert (report.outliers, sizes(report)) == (("crossed",), [7])


def test_a_better_node_is_never_an_outlier(judged):
    lesser = [fleets.without_gpu(topo, 7) for topo in many(8)]
    fast = fleets.slowed(replace(lesser[0], host="fast"), 1.12)
    assert judged(*lesser, fast, node(SXM, "whole")).outliers == ()


def test_one_cause_on_many_nodes_is_one_finding(judged):
    report = judged(*many(4), *(replace(topo, lost=LOST) for topo in many(3, prefix="bad")))
    assert causes(report) == [("gpu-lost", ["bad0", "bad1", "bad2"])]


def test_a_busy_or_divided_gpu_is_no_outlier(judged):
    busy = fleets.slowed(node(SXM, "busy"), 0.85, caveat="a GPU was busy")
    divided = fleets.with_gpu(fleets.with_links(passive(SXM, "mig"), 0, 1), 0, mig=True)
    assert causes(judged(*many(5), busy, divided)) == []


def test_the_allocation_of_the_probing_job_fails_no_node(judged):
    topo = replace(passive("h100-nvl-8", "n"), allocation=(0, 2), allowed_cpu_list="9999")
    assert not gputopo.check(topo)
    assert judged(topo, strict=True)


def test_two_measured_nodes_are_too_few_to_compare(judged):
    report = judged(node(SXM, "a"), fleets.slowed(node(SXM, "b"), 0.88))
    assert causes(report) == []
    assert any("similar nodes, because that takes 3" in subject for subject in report.not_tested)
    assert any(subject.startswith("the network between hosts") for subject in report.not_tested)


def test_unusable_files_are_unknown_and_the_rest_are_judged(judged, tmp_path):
    (tmp_path / "half.json").write_text(passive(SXM, "x").to_json()[:900])
    (tmp_path / "empty.json").touch()
    (tmp_path / "other.json").write_text('{"a": 1}')
    (tmp_path / "survey.record").write_text("{")
    os.mkfifo(tmp_path / "pipe.json")
    save(replace(passive(SXM), lost=LOST), tmp_path, stem="nameless")
    report = judged(*many(2), nodes=["n0", "n1.example.org", "half", "gone"])
    assert report.unknown_hosts == ("empty", "half", "other", "pipe")
    assert (report.failed_hosts, report.missing_hosts) == (("nameless",), ("gone",))
    assert "survey.record is unusable" in str(report)


def dated(topo, hours_ago, **facts):
    moment = datetime.now(timezone.utc) - timedelta(hours=hours_ago)
    return replace(topo, taken_at=moment.isoformat(), **facts)


def test_old_snapshots_are_unknown_even_with_an_error(judged):
    new, old = dated(passive(SXM, "new"), 1), dated(passive(SXM, "old"), 3, lost=LOST)
    report = judged(new, old, passive(SXM, "?"), max_age="2h")
    assert (report.verdict, report.unknown_hosts) == ("unknown", ("?", "old"))


def test_baseline_for_every_node(judged):
    report = judged(
        *(fleets.slowed(topo, 0.88) for topo in many(3)),
        node("a100-sxm-8", "other"),
        baseline=node(SXM, "golden"),
    )
    assert {code for code, _ in causes(report)} == {"baseline-mismatch"}
    assert (report.failed_hosts, report.unknown_hosts) == (("n0", "n1", "n2"), ("other",))


def test_failed_hosts_is_safe_to_feed_to_a_script(shell, tmp_path):
    for topo in [*many(4), fleets.without_gpu(node(SXM, "odd"), 0)]:
        save(topo, tmp_path)
    for stem, host in enumerate(["bad", "n0,n1", "\x1b[2J\nn2"], 1):
        save(replace(passive(SXM, host), lost=LOST), tmp_path, stem=stem)
    (tmp_path / "cut.json").write_text("{")
    command = ["fleet", tmp_path, "--nodes", "-"]
    plain = shell.gputopo(*command, "--failed-hosts", stdin="gone slots=8 # spare\n")
    assert (plain.status, plain.stdout, plain.stderr.count("by hand")) == (1, "bad\n", 2)
    assert (
        shell.gputopo(*command, "--failed-hosts", "--strict", stdin="gone").stdout == "bad\nodd\n"
    )
    text = shell.gputopo(*command, stdin="gone").stdout
    assert text.startswith("FAIL  9 nodes in 1 cohort: 3 failed, 1 outlier, 1 unknown, 1 missing.")
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "Name one folder"),
        (["absent"], "Name a folder"),
        (["."], "There is no snapshot"),
        ([".", "--allreduce"], "Add --mpi"),
        ([".", "--max-age", "soon"], "such as 90s"),
        ([".", "--nodes", "-"], "not a host list"),
        ([".", "--nodes", "n[1-999999999]"], "over 200,000 hosts"),
        ([".", "--count", "0"], "1 or more"),
    ],
)
def test_bad_input(shell, arguments, advice):
    outcome = shell.gputopo("fleet", *arguments, stdin="n[1-4")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert advice in outcome.stderr
    assert outcome.stderr.count("\n") <= 2


def test_checking_loads_no_heavy_library(shell, tmp_path):
    save(node(SXM, "n"), tmp_path)
    source = """
import sys, gputopo.cli, gputopo.fleet
assert gputopo.check(gputopo.load("n.json"), baseline="n.json") and gputopo.fleet.check(".")
print({"mpi4py", "networkx", "numpy"} & sys.modules.keys())
"""
    assert shell.run(sys.executable, "-c", source).stdout == "set()\n"


def test_file_names_are_plain_and_distinct():
    hosts = ["../../x", "/etc/x", "..", "", "a", "A", "a", "a+2", "-rf", "x" * 999, "a\0b"]
    names = list(file_names(hosts))
    assert len({name.lower() for name in names}) == len(hosts)
    assert not any("/" in name or "\0" in name or name[0] in ".-" for name in names)
    assert max(map(len, names)) < 255


def with_14_links(topo):
    for index in range(8):
        topo = fleets.with_links(topo, index, 14)
    return topo


@pytest.mark.parametrize(
    ("healthy", "bad", "damage"),
    [
        (20, 3, with_14_links),
        (3, 1, with_14_links),
        (1, 5, with_14_links),
        (20, 3, lambda topo: fleets.renumbered(topo, range(4))),
        (1, 2, lambda topo: fleets.without_gpu(topo, 7)),
    ],
)
def test_shared_damage_is_not_a_type_of_hardware(judged, healthy, bad, damage):
    damaged = [damage(topo) for topo in many(bad, make=passive, prefix="bad")]
    report = judged(*many(healthy, make=passive), *damaged, strict=True)
    assert report.failed_hosts == tuple(topo.host for topo in damaged)
    assert sizes(report) == [healthy + bad]


def test_one_larger_node_does_not_drain_a_fleet(judged):
    lesser = [fleets.without_gpu(topo, 7) for topo in many(4, make=passive)]
    report = judged(*lesser, passive(SXM, "whole"), strict=True)
    assert (report.failed_hosts, report.unknown_hosts) == ((), ("n0", "n1", "n2", "n3"))


def test_a_container_among_whole_nodes_is_unknown(judged):
    pod = fleets.renumbered(passive(SXM, "pod"), [2, 3], keep_addresses=True)
    report = judged(*many(4, make=passive), pod, strict=True)
    assert (report.failed_hosts, report.unknown_hosts) == ((), ("pod",))


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_a_slow_half_is_not_noise(judged, noise):
    slow = [fleets.slowed(node(SXM, host, noise), 0.75) for host in "cd"]
    report = judged(node(SXM, "a", noise), node(SXM, "b", noise), *slow, ignore="bandwidth-low")
    assert report.outliers == ("c", "d")


def test_a_wide_gap_among_noisy_nodes_is_unknown(judged):
    shares = {"a": 1.15, "b": 1.1, "c": 1, "d": 0.95, "e": 0.75}
    report = judged(*(fleets.slowed(node(SXM, h), s, "allreduce") for h, s in shares.items()))
    assert (report.outliers, report.unknown_hosts) == ((), ("e",))


@pytest.mark.parametrize(("year", "failed"), [(2019, ()), (2021, ("n",))])
def test_only_the_newest_snapshot_of_a_node_counts(judged, tmp_path, year, failed):
    healthy = replace(passive(SXM, "n"), taken_at="2020-01-01T00:00:00Z")
    save(replace(healthy, lost=LOST, taken_at=f"{year}-01-01T00:00:00Z"), tmp_path, stem="other")
    report = judged(healthy)
    assert (report.nodes, report.failed_hosts) == (1, failed)


@pytest.mark.parametrize(("minutes", "verdict"), [(2, "pass"), (20, "unknown")])
def test_a_date_in_the_future(judged, minutes, verdict):
    assert judged(dated(passive(SXM, "n"), -minutes / 60), max_age="1h").verdict == verdict


def network_causes(results, caveat=lambda pair: None):
    """A result is a rate, or None for wrong sums."""
    trials = tuple(
        Trial(
            hosts=tuple(map("abcd".index, pair)),
            ranks=2,
            status=Status.OK if rate else Status.CORRUPT,
            gb_per_s=rate,
            caveat=caveat(pair),
        )
        for pair, rate in {"ab": 20, "ac": 20, "bc": 20, **results}.items()
    )
    return causes(NetworkVerdict(NetworkTrials(size_bytes=1, groups=(trials,)), "abcd", [None] * 4))


@pytest.mark.parametrize("hosts_with_setting", ["c", "abcd"])
def test_a_setting_does_not_hide_a_slow_host(hosts_with_setting):
    def caveat(pair):
        return "NCCL_ALGO can slow NCCL" if set(pair) & set(hosts_with_setting) else None

    assert network_causes({"ad": 3, "bd": 3, "cd": 3}, caveat) == [("fleet-outlier", ["d"])]


@pytest.mark.parametrize("caveat", ["a GPU was busy", "NCCL_ALGO can slow NCCL"])
def test_a_host_that_its_own_caveat_explains_is_not_slow(caveat):
    results = {"ad": 3, "bd": 3, "cd": 3}
    assert network_causes(results, lambda pair: caveat if "d" in pair else None) == []


@pytest.mark.parametrize("third", [20, 5, None])
def test_wrong_sums_with_two_good_partners_fail_the_host(third):
    assert network_causes({"ad": None, "bd": None, "cd": third}) == [("allreduce-failed", ["d"])]


def test_a_node_that_lost_a_bridge_has_one_status(on, tmp_path):
    folder = tmp_path / "fleet"
    folder.mkdir()
    healthy = reading_of("a100-pcie-4")
    for number in range(99):
        save(replace(healthy, host=f"n{number}"), folder)
    shell = on("a100-pcie-4 link-down:0")
    save(replace(shell.topology(), host="bad"), folder)
    assert shell.gputopo("fleet", folder, "--strict", "--failed-hosts").stdout == "bad\n"
    report = gputopo.fleet.check(folder)
    assert (report.outliers, report.unknown_hosts, report.undecided) == (("bad",), (), ())


@pytest.mark.parametrize(("count", "slow"), [(3, 2), (4, 3), (40, 24), (40, 30)])
def test_a_slow_majority_is_named(judged, count, slow):
    nodes = [node(SXM, f"n{n:02}", noise=0.02) for n in range(count)]
    report = judged(*(fleets.slowed(n, 0.8) for n in nodes[:slow]), *nodes[slow:], strict=True)
    assert report.failed_hosts == tuple(topo.host for topo in nodes[:slow])
    assert "has two speeds" in report.notes[0]


def test_two_speeds_are_reported_where_too_few_are_fast_to_name_the_rest(judged):
    nodes = [node("dgx1-v100", f"n{n:02}", noise=0.005) for n in range(20)]
    report = judged(*(fleets.slowed(topo, 0.8) for topo in nodes[2:]), *nodes[:2])
    assert (report.verdict, report.outliers) == ("unknown", ())
    assert "two speeds: the rates of n00 and n01 are 25% above" in report.undecided[0].reason


@pytest.mark.parametrize("count", [3, 4, 10, 60])
@pytest.mark.parametrize("seed", range(3))
def test_noise_that_only_slows_makes_no_outlier(judged, count, seed):
    def noisy(topo):
        rates = (m.gb_per_s * (1 - abs(chance.gauss(0, 0.05))) for m in topo.measurements)
        figures = (replace(m, gb_per_s=r) for m, r in zip(topo.measurements, rates, strict=True))
        return replace(topo, measurements=tuple(figures))

    chance = random.Random(seed)
    assert judged(*map(noisy, many(count))).outliers == ()


@pytest.mark.parametrize("name", [SXM, "a100-pcie-4", "gb200-4"])
def test_sharing_a_check_between_like_nodes_changes_no_verdict(judged, name):
    nodes = [fleets.slowed(node(name, f"n{n:02}", 0.04), 1 - n / 60) for n in range(36)]
    failing = tuple(topo.host for topo in nodes if gputopo.check(topo).verdict == "fail")
    assert 0 < len(failing) < len(nodes)
    assert judged(*nodes).failed_hosts == failing


def test_another_driver_is_noted(judged):
    nodes = (
        replace(t, driver_version=v) for t, v in zip(many(3), ["570", "570", "550"], strict=True)
    )
    report = judged(*nodes, strict=True)
    assert (report.verdict, report.notes) == (
        "pass",
        (
            "The driver is 550 on n2, and 570 on 2 similar nodes.",
            "The age of 3 snapshots is unknown.",
        ),
    )


def test_host_lists_reasons_and_a_count_of_gpus(shell, tmp_path):
    for number in range(1, 7):
        topo = passive(SXM, f"node{number:02}")
        save(fleets.without_gpu(topo, 7) if number in (1, 2, 3, 5) else topo, tmp_path)

    def printed(*options):
        return shell.gputopo("fleet", ".", "--count", "8", *options).stdout

    assert printed("--failed-hosts") == "node01\nnode02\nnode03\nnode05\n"
    assert printed("--hostlist") == "node[01-03,05]\n"
    assert printed("--reasons").startswith("node01\tgputopo: requirement-unmet")
    assert printed("--reasons", "--hostlist").startswith("node[01-03,05]\tgputopo: ")
    report = gputopo.fleet.check(tmp_path, nodes="node[05-08],r[1-2]n[9-10]")
    assert report.missing_hosts == ("node07", "node08", "r1n9", "r1n10", "r2n9", "r2n10")


@pytest.mark.parametrize(
    ("share", "test", "gpu", "slow"),
    [
        (0.78, "allreduce", None, range(0, 20, 2)),
        (0.78, "allreduce", None, range(0, 20, 3)),
        (0.78, "allreduce", None, range(12)),
        (0.8, "h2d", None, range(1, 20, 2)),
        (0.75, "h2d", 0, range(12)),
        (0.85, None, None, range(12)),
        (0.88, None, None, range(14)),
    ],
)
def test_a_slow_group_is_named_whatever_its_size_and_its_names(judged, share, test, gpu, slow):
    nodes = [node(SXM, f"n{number:02}", noise=0.005) for number in range(20)]
    report = judged(
        *(
            fleets.slowed(each, share, test, gpu) if n in slow else each
            for n, each in enumerate(nodes)
        ),
        strict=True,
    )
    assert report.failed_hosts == tuple(f"n{number:02}" for number in slow)
    losses = [int(n) for f in report.findings for n in re.findall(r"\(-(\d+)%\)", f.message)]
    assert min(losses) >= 10


def test_one_machine_under_two_names_or_in_two_files_counts_once(judged, tmp_path):
    topo = passive(SXM, "n1")
    newest = dated(topo, 1, lost=LOST)
    save(newest, tmp_path, stem="copy")
    report = judged(dated(topo, 5, host="n1.corp"), newest)
    assert (report.nodes, report.failed_hosts) == (1, ("n1",))
    with pytest.raises(gputopo.NoFitError):
        gputopo.fleet.select(tmp_path, 8)


def test_a_snapshot_without_a_verdict_does_not_outlive_a_repair(judged, tmp_path):
    save(dated(passive(SXM, "other board"), 100, host="n1", lost=LOST), tmp_path, stem="old")
    blind = dated(passive(SXM, "n1"), 2, gpus=(), links=(), allocation=())
    save(blind, tmp_path, stem="blind")
    report = judged(dated(passive(SXM, "n1"), 1), max_age="1d")
    assert (report.verdict, report.nodes) == ("pass", 1)


def test_nics_that_are_all_down_are_no_type_of_hardware(judged):
    whole, down = (reading_of(f"dgx-h100 {fault}") for fault in ("", "nics-unused"))
    nodes = (replace(down if n < 3 else whole, host=f"n{n}") for n in range(8))
    assert judged(*nodes, strict=True).failed_hosts == ("n0", "n1", "n2")


def test_nodes_that_scatter_evenly_as_wholes_are_no_outliers(judged):
    shares = [NormalDist(1, 0.045).inv_cdf((n + 0.5) / 60) for n in range(60)]
    nodes = [fleets.slowed(node(SXM, f"n{n}", 0.005), share) for n, share in enumerate(shares)]
    assert min(shares) < 0.9
    assert judged(*nodes).outliers == ()
    assert judged(fleets.slowed(node(SXM, "slow", 0.005), 0.6)).failed_hosts == ("slow",)
