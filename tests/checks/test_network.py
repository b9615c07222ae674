"""Which NICs are judged, and whether they can reach the GPUs' memory."""

import pytest
from msgspec.structs import replace

import gputopo
from gputopo.fleet.judging.diff import diff
from gputopo.reading import Source
from gputopo.reading.devices import Nic
from gputopo.reading.links import Link, LinkKind
from tests.hosts import root_of, write
from tests.machines import found
from tests.shell import reading_of

EIGHT = range(8)


def adapter(gpus, *ports, device="cx7", level="PIX", width=16):
    """It is at `level` from `gpus`, and far from the rest. A port of 0 Gbit/s is down."""
    return gpus, ports, device, level, width


def host(*adapters, given=EIGHT):
    topo, nics, links = gputopo.sample("h100-sxm-8"), [], []
    for bus, (gpus, ports, device, level, width) in enumerate(adapters):
        for function, gigabits in enumerate(ports):
            nic = Nic(
                node=f"NIC{len(nics)}",
                name=f"mlx5_{len(nics)}",
                pci=f"0001:{bus:02x}:00.{function}",
                active=bool(gigabits),
                gb_per_s=(gigabits or 10) / 8,
                device_id=device,
                pcie_width=width,
            )
            nics.append(nic)
            links += [
                Link(
                    ends=(gpu.node, nic.node),
                    kind=LinkKind(level if gpu.index in gpus else "SYS"),
                    linked=False,
                )
                for gpu in topo.gpus
            ]
    gpus = tuple(gpu for gpu in topo.gpus if gpu.index in given)
    nodes = {device.node for device in (*gpus, *nics)}
    links = tuple(link for link in (*topo.links, *links) if nodes >= {*link.ends})
    return replace(topo, gpus=gpus, allocation=tuple(given), nics=tuple(nics), links=links)


def rails(*rates):
    return [adapter([gpu], rate) for gpu, rate in enumerate(rates)]


def pairs(*rates):
    return [adapter([2 * n, 2 * n + 1], rate) for n, rate in enumerate(rates)]


def flat(*rates):
    return [adapter(EIGHT, rate, level="PHB") for rate in rates]


GOOD = rails(*[400] * 8)
HEALTHY = {
    "unused second ports": [adapter([gpu], 200, 0) for gpu in EIGHT],
    "either port cabled": [adapter([gpu], *[200, 0][:: gpu % 2 or -1]) for gpu in EIGHT],
    "one second port for storage": [adapter([gpu], 200, 200 * (gpu == 0)) for gpu in EIGHT],
    "storage of another kind": [
        *GOOD,
        adapter([0], 100, device="cx6"),
        adapter([4], 0, device="cx6"),
    ],
    "storage of the same kind": [*GOOD, adapter([0], 100), adapter([4], 0, width=8)],
    "storage beside the CPU": [*GOOD, adapter(range(4), 0, level="NODE", width=8)],
    "only storage": [adapter(range(4), 100, level="NODE"), adapter(range(4, 8), 0, level="NODE")],
    "switch management": [*GOOD, adapter([0], 100, 100, 0, 0, level="NODE", width=2)],
    "a spare beside shared NICs": [*pairs(200, 200, 200, 200), adapter([0, 1], 0)],
    "a spare in a flat tree": flat(*[400] * 8, 0),
    "storage that is closer": [
        *(adapter([g], 400, level="PXB") for g in EIGHT),
        adapter([0], 100),
        adapter([4], 0),
    ],
    "storage on the switches": [adapter([0], 100, 0), adapter([4], 0, 0)],
    "one replaced by another model": [*GOOD[1:], adapter([0], 400, device="cx8")],
    "half of the GPUs have one": rails(400, 400, 400, 400),
    "none in use": [*rails(*[0] * 8), adapter([0], 25, 0, device="cx4")],
}
FAULTY = {
    "two of eight": (rails(400, 400, 0, 400, 400, 400, 400, 0), "nic-down", [2, 7]),
    "most of them": (rails(400, 400, 0, 0, 0, 0, 0, 0), "nic-down", [2, 3, 4, 5, 6, 7]),
    "a shared one": (pairs(200, 0, 200, 200), "nic-down", [2, 3]),
    "in a flat tree": (flat(*[400] * 7, 0), "nic-down", list(EIGHT)),
    "one of two for each GPU": ([*GOOD, *rails(*[400] * 7, 0)], "nic-down", [7]),
    "a second port in use": ([adapter([g], 200, 200 * (g != 1)) for g in EIGHT], "nic-down", [1]),
    "beside slower storage": (
        [*rails(0, *[400] * 7), adapter([0], 100, device="cx6")],
        "nic-down",
        [0],
    ),
    "one has left the bus": (GOOD[:7], "nic-down", [7]),
    "one of another model": ([*GOOD[1:], adapter([0], 0, device="cx8")], "nic-down", [0]),
    "most are slow": (rails(*[200] * 5, 400, 400, 400), "nic-slow", [0, 1, 2, 3, 4]),
    "half the rate": (rails(*[400] * 7, 200), "nic-slow", [7]),
    "half the lanes": ([adapter([0], 400, width=8), *GOOD[1:]], "nic-slow", [0]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_layouts(name):
    assert found(gputopo.check(host(*HEALTHY[name]))) == []


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_layouts(name):
    adapters, code, gpus = FAULTY[name]
    assert found(gputopo.check(host(*adapters))) == [(code, gpus)]


def test_a_container_is_told_only_of_its_own_nics():
    adapters = rails(0, *[400] * 7)
    assert found(gputopo.check(host(*adapters, given=[0]))) == [("nic-down", [0])]
    assert found(gputopo.check(host(*adapters, given=[2, 3]))) == []


def test_a_baseline_shows_what_siblings_cannot():
    golden = host(*GOOD, adapter([0], 100, 100, device="cx6"))
    assert gputopo.check(host(*GOOD, adapter([0], 100, 0, device="cx6")), baseline=golden)
    for adapters in (rails(*[0] * 8), rails(*[200] * 8), GOOD[1:]):
        assert "baseline-mismatch" in dict(found(gputopo.check(host(*adapters), baseline=golden)))


def test_diff_names_any_nic_that_has_gone_down():
    before, after = (host(*GOOD, adapter([0], rate, device="cx6")) for rate in (100, 0))
    (change,) = diff(before, after).differences
    assert change.message == "NIC mlx5_8: down instead of up at 100 Gbit/s on PCIe x16"


NO_ROUTE = "dgx-h100 no-peer-memory closed-driver"
TWO_HOSTS = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("machine", "variables", "fires"),
    [
        (NO_ROUTE, TWO_HOSTS, True),
        (NO_ROUTE, {"SLURM_JOB_NUM_NODES": "2"}, True),
        ("dgx-h100 no-peer-memory", {**TWO_HOSTS, "NCCL_DMABUF_ENABLE": "0"}, True),
        (NO_ROUTE, {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8", "SLURM_NNODES": "1"}, False),
        (f"{NO_ROUTE} nics-unused", TWO_HOSTS, False),
        ("dgx-h100 no-peer-memory", TWO_HOSTS, False),
        ("dgx-h100 closed-driver", TWO_HOSTS, False),
    ],
)
def test_gpudirect(machine, variables, fires):
    topo = reading_of(machine, **variables)
    assert found(gputopo.check(topo)) == [("gpudirect-unavailable", list(EIGHT))] * fires
    cards = tuple(replace(gpu, name="NVIDIA GeForce RTX 4090") for gpu in topo.gpus)
    assert "gpudirect-unavailable" not in dict(found(gputopo.check(replace(topo, gpus=cards))))


def test_an_old_kernel_leaves_gpudirect_untested(on):
    shell = on("dgx-h100 no-peer-memory", **TWO_HOSTS)
    write(root_of(shell), {"proc/sys/kernel/osrelease": "4.18.0-553.el8.x86_64"})
    report = gputopo.check(shell.topology(), strict=True)
    assert report
    assert any("GPUDirect" in subject for subject in report.not_tested)


def test_slow_adapters_do_not_outvote_a_fast_one():
    management = [adapter([0, 1], rate, device="cx4", level="NODE") for rate in (25, 0)]
    topo = host(adapter([0, 1], 200), *management, given=[0, 1])
    report = gputopo.check(replace(topo, source=Source.NVML))
    assert found(report) == []
    assert "whether the NICs that are down should be up (mlx5_2)" in report.not_tested


def test_a_container_does_not_take_a_storage_adapter_for_a_second_rail():
    assert found(gputopo.check(host(*GOOD, adapter([0], 100), given=[0]))) == []


def test_virtual_functions_count_where_their_cards_are_out_of_view():
    topo = host(*rails(0, *[400] * 7), adapter([0], 100, device="cx6"))
    nics = tuple(replace(nic, virtual_function=nic.device_id == "cx7") for nic in topo.nics)
    assert found(gputopo.check(replace(topo, nics=nics))) == [("nic-down", [0])]


@pytest.mark.parametrize("fact", ["active", "gb_per_s", "pcie_width"])
def test_an_unread_fact_is_no_fault_and_no_change(fact):
    golden = host(*GOOD)
    topo = replace(golden, nics=(replace(golden.nics[0], **{fact: None}), *golden.nics[1:]))
    assert gputopo.check(topo, baseline=golden, strict=True)
    assert not diff(golden, topo).differences


def test_diff_names_nics_that_have_all_gone():
    before, after = (replace(topo, source=Source.NVML) for topo in (host(*GOOD), host()))
    assert len(diff(before, after).differences) == 8
