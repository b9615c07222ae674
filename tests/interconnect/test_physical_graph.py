import io
from collections import Counter
from itertools import combinations

import networkx as nx
import pytest

import gputopo
from gputopo.render.topology import matrix_text
from gputopo.sources.samples import sample_names
from tests.fixtures.outputs import H100, nccl_log, nccl_xml, nvbandwidth_log
from tests.hosts import add_nic, gpu_folders
from tests.machines import link_status, matrix
from tests.shell import reading_of

TYPES = {"gpu", "nvswitch", "pcie_switch", "host_bridge", "cpu", "nic", "unseen_gpu"}
KINDS = {"NVLink", "xGMI", "C2C", "PCIe", "socket"}


def only(topo, *kinds):
    graph = topo.physical_graph
    graph.remove_edges_from([edge[:2] for edge in graph.edges(data="kind") if edge[2] not in kinds])
    return graph


def flow(topo, a=0, b=1):
    return nx.maximum_flow_value(only(topo, "NVLink"), f"GPU{a}", f"GPU{b}", capacity="gb_per_s")


def types(topo):
    return Counter(kind for _, kind in topo.physical_graph.nodes(data="type"))


def bases(topo):
    return {basis for *_, basis in only(topo, "NVLink").edges(data="basis")}


def level(graph, a, b):
    """The label that nvidia-smi would give the PCIe path between two devices."""
    between = Counter(graph.nodes[node]["type"] for node in nx.shortest_path(graph, a, b)[1:-1])
    if between["cpu"]:
        return "SYS" if between["cpu"] > 1 else "NODE"
    return "PHB" if between["host_bridge"] else "PIX" if between["pcie_switch"] == 1 else "PXB"


@pytest.mark.parametrize(
    ("name", "gb_per_s"), [("h100-sxm-8", 450), ("h100-nvl-8", 300), ("dgx1-v100", 150)]
)
def test_maximum_flow_is_the_same_from_every_source(on, name, gb_per_s):
    sample, shell = gputopo.sample(name), on(name)
    live = shell.topology()
    pastes = [matrix_text(sample), shell.run("nvidia-smi", "topo", "-m").stdout]
    pasted = [gputopo.parse(text, model=sample.gpus[0].name) for text in pastes]
    assert [flow(topo) for topo in (sample, live, *pasted)] == [gb_per_s] * 4
    assert (bases(live), bases(pasted[0])) == ({"seen"}, {"inferred"})


def test_nccl_xml_and_logs():
    assert flow(gputopo.parse(nccl_xml("0x2330", None, None, count=18))) == 450
    assert flow(gputopo.parse(nccl_xml("0x2321", 1, 0))) == 300
    log = gputopo.parse(nccl_log(H100, 8, 480))
    assert (flow(log), bases(log)) == (450, {"assumed"})


@pytest.mark.parametrize(
    ("machine", "switches", "far_gpu", "gb_per_s"),
    [
        ("h100-sxm-8", 4, 7, 450),
        ("h200-sxm-8", 1, 7, 450),
        ("dgx2-v100", 1, 15, 150),
        ("h100-sxm-8 link-degraded:3", 4, 3, 300),
        ("h100-sxm-8 link-down:3", 4, 3, 0),
    ],
)
def test_switches_are_told_apart_only_by_their_addresses(machine, switches, far_gpu, gb_per_s):
    topo = reading_of(machine)
    assert (types(topo)["nvswitch"], flow(topo, 0, far_gpu)) == (switches, gb_per_s)


def test_a_degraded_gpu_in_a_bare_matrix_has_its_own_count():
    slow = dict.fromkeys([(0, 3), (1, 3), (2, 3)], "NV15")
    topo = gputopo.parse(matrix(4, slow, "NV18"), model="H200")
    assert (flow(topo, 0, 1), flow(topo, 0, 3)) == (450, 375)


def test_an_unknown_rate_is_left_out():
    edge = gputopo.parse(matrix(8, default="NV12")).physical_graph.edges["GPU0", "NVSwitch0"]
    assert edge == {"kind": "NVLink", "link_count": 12, "usable": True, "basis": "inferred"}


@pytest.mark.parametrize("fault", ["", "partner-sentinel", "partner-error", "nvml-missing"])
def test_partners_that_the_job_was_not_given(fault):
    topo = reading_of(f"h100-nvl-pod-unpaired {fault}")
    links = only(topo, "NVLink").out_edges(["GPU0", "GPU1"], data="link_count")
    assert list(links) == [("GPU0", "UnseenGPU0", 12), ("GPU1", "UnseenGPU1", 12)]


def test_links_to_a_power_cpu_are_no_unseen_gpu():
    paste = matrix(2, default="NV3") + link_status("Tesla V100-SXM2-16GB", 6, 6)
    assert not types(gputopo.parse(paste))["unseen_gpu"]


@pytest.mark.parametrize(
    ("machine", "unusable"),
    [
        ("h100-nvl-8", set()),
        ("h100-nvl-8 p2p-disabled:0-1", {"GPU0", "GPU1"}),
        ("gb200-4 fabric-down", {"GPU0", "GPU1", "GPU2", "GPU3", "NVSwitch0"}),
    ],
)
def test_cabled_links_that_refuse_traffic(machine, unusable):
    edges = reading_of(machine).physical_graph.edges(data="usable")
    assert {source for source, _, usable in edges if not usable} == unusable


@pytest.mark.parametrize("machine", ["a100-sxm-8", "dgx1-v100", "gtx1080ti-4", "rtx4090-8"])
@pytest.mark.parametrize("has_sysfs", [True, False])
def test_the_pcie_tree_gives_back_the_drivers_levels(tmp_path, machine, has_sysfs):
    topo = reading_of(machine, **({} if has_sysfs else {"GPUTOPO_ROOT": str(tmp_path)}))
    graph = only(topo, "PCIe", "socket")
    for a, b in combinations(topo.gpus, 2):
        wanted = topo.link(a, b).pcie_level
        # Switches that each hold one device cannot be inferred, and PXB then looks like PIX.
        alike = {"PIX", "PXB"} if wanted == "PXB" and not has_sysfs else {wanted}
        assert level(graph, a.node, b.node) in alike


def test_nics_hang_beside_their_gpus(on):
    shell = on("h100-sxm-8 pcie-narrow:0")
    first, *_, last = gpu_folders(shell)
    add_nic(shell, "mlx5_0", first.parent.parent, "0000:e1:01.0/0000:e2:00.0")
    add_nic(shell, "mlx5_1", last.parents[3], "0000:e9:01.0/0000:ea:00.0", "1: DOWN", numa=1)
    graph = only(shell.topology(), "PCIe", "socket")
    assert [level(graph, gpu, "NIC0") for gpu in ("GPU0", "GPU1", "GPU7")] == ["PIX", "NODE", "SYS"]
    assert level(graph, "GPU7", "NIC1") == "PHB"
    assert [usable for *_, usable in graph.out_edges("NIC1", data="usable")] == [False]
    assert [rate for *_, rate in graph.out_edges("GPU0", data="gb_per_s")] == [15.76]


@pytest.mark.parametrize("name", sample_names())
def test_shape(name):
    topo = gputopo.sample(name)
    topo.physical_graph.clear()
    graph = topo.physical_graph
    assert set(topo.graph) <= set(graph)
    assert set(types(topo)) <= TYPES
    assert nx.is_strongly_connected(graph)
    for a, b, facts in graph.edges(data=True):
        assert facts == graph.edges[b, a]
        assert facts["kind"] in KINDS
    file = io.BytesIO()
    nx.write_graphml(graph, file)
    assert nx.parse_graphml(file.getvalue()).adj == graph.adj


def test_exports(shell):
    command = ["export", "graphml", "--physical", "--sample", "h100-sxm-8"]
    exported = nx.parse_graphml(shell.gputopo(*command).stdout)
    assert exported.adj == gputopo.sample("h100-sxm-8").physical_graph.adj
    dot = shell.gputopo("export", "dot", *command[2:]).stdout
    assert dot.count('-- "NVSwitch0" [label="18 x NVLink, 450 GB/s"') == 8
    assert shell.gputopo("export", "slurm", *command[2:]).status == 2


def test_the_switches_of_nccl_xml_keep_their_own_rates():
    gpu = '<pci busid="0000:{}:00.0" class="0x030200" link_speed="16 GT/s" link_width="16"/>'
    switch = (
        '<pci busid="0000:{}:00.0" class="0x060400" link_speed="8 GT/s" link_width="16">{}</pci>'
    )
    devices = switch.format(10, gpu.format(11)) + switch.format(20, gpu.format(21))
    graph = gputopo.parse(
        f'<system version="1"><cpu numaid="0">{devices}</cpu></system>'
    ).physical_graph
    path = nx.shortest_path(graph, "GPU0", "GPU1")
    assert path == ["GPU0", "PCIeSwitch0", "HostBridge0", "PCIeSwitch1", "GPU1"]
    assert nx.maximum_flow_value(graph, "GPU0", "GPU1", capacity="gb_per_s") == 15.75
    assert graph.edges["GPU0", "PCIeSwitch0"]["basis"] == "seen"


@pytest.mark.parametrize(("measured", "nominal"), [(130, 150), (390, 450)])
def test_an_assumed_bridge_fits_the_log(measured, nominal):
    log = nvbandwidth_log("NVIDIA H200 NVL", 2, lambda a, b: measured)
    assert gputopo.parse(log).physical_graph.edges["GPU0", "GPU1"]["gb_per_s"] == nominal
