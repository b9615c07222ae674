"""Faults of parts that several GPUs or hosts share, and outputs that must agree on them."""

import re

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

import gputopo
from gputopo import fleet
from tests import fleets
from tests.shell import REPOSITORY, reading_of


def write_copies(topo, folder, *hosts):
    for host in hosts:
        gpus = tuple(replace(gpu, uuid=f"GPU-{host}-{gpu.index}") for gpu in topo.gpus)
        fleets.save(replace(topo, host=host, gpus=gpus), folder)


def test_a_rack_that_is_split_beside_whole_racks_is_an_outlier(tmp_path):
    fleets.write_racks(tmp_path, a=18, b=18)
    for number in range(18):
        fleets.save(fleets.tray(f"c{number:02}", "c", clique=1 if number < 12 else 2), tmp_path)
    assert fleet.check(tmp_path, strict=True).failed_hosts == tuple(f"c{n}" for n in range(12, 18))


def test_a_lost_nvswitch_is_named_and_no_gpu_is_to_be_reseated():
    (finding,) = gputopo.check(reading_of("h100-sxm-8 switch-down")).findings
    assert "switch's board" in finding.remedy
    assert "reseat" not in finding.remedy


def test_a_fabric_without_a_subnet_manager_drains_no_host(tmp_path):
    (folder := tmp_path / "fleet").mkdir()
    write_copies(reading_of("dgx-h100 nic-unmanaged"), folder, "a", "b", "c")
    report = fleet.check(folder)
    assert (report.verdict, report.failed_hosts) == ("fail", ())
    assert [each.part for each in report.suspects] == ["all"]


def test_a_node_that_lost_gpudirect_stands_out(tmp_path):
    (folder := tmp_path / "fleet").mkdir()
    sound, lost = reading_of("dgx-h100"), reading_of("dgx-h100 no-peer-memory closed-driver")
    write_copies(sound, folder, "a", "b", "c")
    write_copies(lost, folder, "d")
    report = fleet.check(folder, strict=True)
    assert (report.failed_hosts, "GPUDirect" in str(report)) == (("d",), True)
    against_itself = gputopo.check(lost, baseline=sound)
    assert (against_itself.verdict, "GPUDirect" in str(against_itself)) == ("fail", True)


@pytest.fixture
def metrics(shell, tmp_path):
    """Of a fleet in which `worn` has lost a third of its links, and that share of its speed."""
    for host in "abc":
        fleets.save(fleets.node("h100-sxm-8", host), tmp_path)
    worn = fleets.node("h100-sxm-8", "worn")
    for index in range(8):
        worn = fleets.with_links(worn, index, 12)
    fleets.save(fleets.slowed(worn, 2 / 3, "p2p"), tmp_path)
    text = shell.gputopo("export", "prometheus", ".").stdout
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def test_the_ratio_and_the_drain_list_agree(metrics, shell):
    def values(name, **labels):
        own = (m for m in metrics if m.name == name and labels.items() <= m.labels.items())
        return {each.labels["host"]: round(each.value, 2) for each in own}

    ratios = values("gputopo_fleet_slowest_to_typical_ratio", test="p2p")
    assert ratios == {"a": 1, "b": 1, "c": 1, "worn": 0.67}
    assert values("gputopo_fleet_node_drain") == {"worn": 1}
    assert shell.gputopo("fleet", ".", "--failed-hosts").stdout == "worn\n"


def test_the_alert_rules_use_metrics_that_exist(metrics, on):
    rules = (REPOSITORY / "examples/prometheus/alerts.yml").read_text()
    node = on("h100-sxm-8 link-down:3").gputopo("export", "prometheus").stdout
    exported = {each.name for each in metrics} | set(re.findall(r"(?m)^\w+", node))
    assert set(re.findall(r"gputopo_\w+", rules)) <= exported
