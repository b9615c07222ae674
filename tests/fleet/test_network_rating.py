"""A survey's all-reduces against the rate of the hosts' NICs."""

from itertools import combinations

import pytest
from msgspec.structs import replace

import gputopo
from gputopo.fleet.record import Host, NetworkTrials, SurveyRecord, Trial
from gputopo.reading.devices import Nic
from gputopo.reading.measurement import Status
from tests import fleets

NICS = tuple(Nic(node=f"NIC{n}", active=True, gb_per_s=50, device_id="15b3:1021") for n in range(8))


@pytest.fixture
def judged(tmp_path):
    def judged(rates, nics=NICS, caveat=None, **options):
        """Each all-reduce runs at the rate of its slowest host."""

        def trial(hosts):
            rate = min(rates[host] for host in hosts)
            ranks = 8 * len(hosts)
            return Trial(hosts=hosts, ranks=ranks, status=Status.OK, gb_per_s=rate, caveat=caveat)

        everyone = tuple(range(len(rates)))
        for number in everyone:
            fleets.save(replace(fleets.passive("h100-sxm-8", f"n{number}"), nics=nics), tmp_path)
        pairs = tuple(map(trial, combinations(everyone, 2)))
        SurveyRecord(
            version=1,
            taken_at="2026-01-01T00:00:00Z",
            hosts=tuple(Host(name=f"n{number}", file=f"n{number}.json") for number in everyone),
            network=NetworkTrials(
                size_bytes=2**28, whole=trial(everyone), groups=(pairs,), is_complete=True
            ),
        ).save(tmp_path)
        return gputopo.fleet.check(tmp_path, **options)

    return judged


def test_a_network_at_its_rate_passes(judged):
    report = judged([280] * 4)
    assert report
    assert "rating" not in " ".join(report.not_tested)


def test_a_network_that_is_slow_everywhere_fails_and_drains_nobody(judged):
    report = judged([20] * 4)
    assert [(f.code, f.hosts) for f in report.findings] == [("bandwidth-low", ())]
    assert (report.verdict, report.failed_hosts) == ("fail", ())


def test_one_host_far_under_its_rate_fails_alone(judged):
    assert judged([280, 280, 20, 280]).failed_hosts == ("n2",)


def test_a_setting_leaves_it_open(judged):
    assert judged([20] * 4, caveat="NCCL_IB_DISABLE can slow NCCL").verdict == "unknown"


def test_nics_that_are_out_of_view_can_be_stated(judged):
    assert "add --network" in " ".join(judged([20] * 4, nics=()).not_tested)
    assert judged([20] * 4, nics=(), network="8x400").verdict == "fail"
    assert judged([20] * 4, network="1x200").verdict == "pass"
