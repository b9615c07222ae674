"""Which links are at fault, on faulty machines and on healthy ones that look like them."""

import json
from itertools import combinations

import pytest

import gputopo
from tests import fleets, generated
from tests.fixtures.outputs import nvbandwidth_log, rocm_tables
from tests.generated import CUBE_MESH, Machine, groups, outputs, pasted, probed
from tests.machines import bridged, found, link_status, matrix
from tests.shell import needs_simulated_cuda, reading_of

H100, NVL, V100 = "NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "Tesla V100-SXM2-32GB"


def errors(report):
    return [(f.code, list(f.gpus)) for f in report.findings if f.severity == "error"]


@pytest.mark.parametrize(
    ("fault", "code"), [("link-degraded:3", "nvlink-degraded"), ("link-down:3", "nvlink-down")]
)
def test_a_virtual_machine_is_no_excuse(on, fault, code):
    shell = on(f"h100-sxm-8 vm {fault}")
    paste = "".join(shell.run("nvidia-smi", *c.split()).stdout for c in ("topo -m", "nvlink -s"))
    for outcome in (shell.gputopo("--json"), shell.gputopo("-", "--json", stdin=paste)):
        assert (outcome.status, outcome.findings) == (1, [(code, [3])])


def cube_mesh_part(*gpus):
    wires = {
        (gpus.index(a), gpus.index(b)): links
        for (a, b), links in CUBE_MESH.items()
        if {a, b} <= set(gpus)
    }
    return Machine(V100, len(gpus), 6, wires=wires, virtual=True)


@pytest.mark.parametrize(
    "machine",
    [
        cube_mesh_part(0, 1, 2, 3),
        cube_mesh_part(0, 1),
        Machine(H100, 1, 18, virtual=True),
        Machine(H100, 2, 18, virtual=True),
        Machine(H100, 2, 18, wires=groups(2, 2, 6), virtual=True),
        Machine(H100, 3, 18, wires=groups(3, 3, 6), virtual=True),
        Machine("NVIDIA H200 NVL", 2, 18, wires=groups(2, 2, 6), virtual=True),
        Machine("NVIDIA H200 NVL", 4, 18, wires=groups(4, 2, 18)),
        Machine("NVIDIA H800", 8, 18, dict.fromkeys(range(8), 8)),
        Machine(V100, 3, 6, wires=groups(3, 3, 2)),
    ],
    ids=range(10),
)
def test_fewer_links_by_design(machine):
    assert gputopo.check(probed(machine))
    assert not errors(gputopo.check(pasted(outputs(machine))))


def test_a_gpu_that_a_hypervisor_left_without_its_neighbours_is_not_down():
    assert "nvlink-down" not in dict(found(gputopo.check(probed(cube_mesh_part(0, 1, 2, 7)))))


@pytest.mark.parametrize(
    "machine",
    [
        Machine(H100, 8, 18, dict.fromkeys(range(8), 14)),
        Machine(H100, 2, 18, dict.fromkeys(range(2), 14), virtual=True),
        Machine(H100, 4, 18, wires=groups(4, 4, 5)),
        Machine(NVL, 2, 18, wires=groups(2, 2, 8)),
        Machine("NVIDIA H200 NVL", 4, 18, wires=groups(4, 4, 4)),
    ],
    ids=range(5),
)
def test_a_loss_that_every_gpu_shares(machine):
    texts = outputs(machine)
    bare = pasted({"topo -m": texts["topo -m"]}, machine.name)
    for topo in (probed(machine), pasted(texts), bare):
        assert errors(gputopo.check(topo)) == [("nvlink-degraded", machine.gpus)]


def test_a_list_of_links_that_was_cut_short_proves_no_loss():
    assert gputopo.check(gputopo.parse(matrix(2, default="NV18") + link_status(H100, 18, 3)))
    assert not gputopo.check(gputopo.parse(link_status(H100, 3, 3))).findings


def test_a_gpu_that_is_down_hides_no_other_loss_in_its_mesh():
    machine = generated.link_down(Machine(V100, 8, 6, wires=CUBE_MESH), 5, None)
    assert errors(gputopo.check(probed(machine))) == [("nvlink-down", [5])]
    worse = generated.one_link_lost(machine, 0, 3)
    assert not gputopo.check(probed(worse), [0, 3])


def test_a_pair_that_a_switch_does_not_join():
    topo = gputopo.parse(matrix(8, {(2, 5): "SYS"}, "NV18"))
    assert errors(gputopo.check(topo)) == [("nvlink-p2p-disabled", [2, 5])]


def test_a_missing_xgmi_link():
    def check(is_missing):
        tables = rocm_tables(8, lambda a, b: 40 if is_missing({a, b}) else 15)
        return gputopo.check(gputopo.parse(tables, model="MI350X"))

    assert check(lambda ends: False)
    assert errors(check(lambda ends: ends == {2, 5})) == [("nvlink-degraded", [2, 5])]
    assert errors(check(lambda ends: ends in ({2, 5}, {2, 6}))) == [("nvlink-degraded", [2])]
    assert errors(check(lambda ends: 2 in ends)) == [("nvlink-down", [2])]
    assert "NVLink" not in str(check(lambda ends: 2 in ends))


def test_a_missing_xgmi_link_in_a_published_table(corpus):
    lines = (corpus / "rocm/showtopo-mi350x-8gpu.txt").read_text().splitlines()
    assert gputopo.check(gputopo.parse("\n".join(lines), model="MI350X"))
    for number, cells in enumerate(map(str.split, lines)):
        if "XGMI" in cells and cells[0] in ("GPU2", "GPU5"):
            cells[1 + (5 if cells[0] == "GPU2" else 2)] = "PCIE"
            lines[number] = "  ".join(cells)
    report = gputopo.check(gputopo.parse("\n".join(lines), model="MI350X"))
    assert errors(report) == [("nvlink-degraded", [2, 5])]


@pytest.mark.slow
@needs_simulated_cuda
@pytest.mark.parametrize("host", ["", "vm"])
@pytest.mark.parametrize("machine", ["h100-nvl-pod-paired", "a100-pcie-4"])
def test_a_narrow_server_slot(on, machine, host):
    outcome = on(f"{machine} pcie-narrow:0 {host}").gputopo("measure", "--tests", "h2d", "--json")
    assert sorted(outcome.findings[:2]) == [("bandwidth-low", [0]), ("pcie-width-degraded", [0])]


@needs_simulated_cuda
def test_select_knows_of_broken_nvls(on):
    shell = on("h100-sxm-8 nvls-broken")
    topo = shell.topology("gputopo.measure(probe(), tests=['allreduce'], size='1M')")
    assert errors(gputopo.check(topo)) == [("nvls-broken", list(range(8)))]
    with pytest.raises(gputopo.NoFitError, match="nvls-broken"):
        gputopo.select(topo, 8)


def test_links_that_refuse_traffic_are_cabled_and_not_paired():
    topo = reading_of("h100-nvl-8 p2p-disabled:0-1")
    assert (topo.link(0, 1).linked, topo.pairing([0, 1])) == (True, "full")
    assert (topo.is_paired([0, 1]), topo.is_paired([2, 3])) == (False, True)
    assert not gputopo.check(topo, [0, 1], require="paired", ignore="nvlink-p2p-disabled")


@pytest.mark.parametrize("other_pair", [260, 50])
def test_a_log_proves_a_link_whatever_the_other_pair_does(other_pair):
    def rate(a, b):
        return {1: 260, 5: other_pair}.get(a + b, 50)

    topo = gputopo.parse(nvbandwidth_log(NVL, 4, rate))
    assert gputopo.check(topo, [0, 1], require="paired").verdict == "pass"
    assert topo.is_paired([2, 3]) is (other_pair == 260)


def test_gpus_that_are_equally_near_share_out_their_nics(corpus):
    topo = gputopo.load(corpus / "topo/dgx-a100-8-nv12-twelve-mlx5.txt")
    nics = [topo.nearest_nic(gpu) for gpu in topo.gpus]
    assert len(set(nics)) == 8
    assert {topo.link(gpu, nic.node).label for gpu, nic in zip(topo.gpus, nics, strict=True)} == {
        "PXB"
    }


def test_a_gpu_with_one_near_nic_keeps_it():
    topo = gputopo.parse(
        """GPU0 GPU1 NIC0 NIC1
        GPU0 X NV4 PXB PXB
        GPU1 NV4 X PIX PXB
        NIC0 PXB PIX X PXB
        NIC1 PXB PXB PXB X"""
    )
    assert [topo.nearest_nic(gpu).node for gpu in (0, 1)] == ["NIC1", "NIC0"]


@pytest.mark.parametrize("answer", ["", "partner-sentinel"])
def test_exports_and_baselines_agree_on_a_partial_view(shell, answer):
    document = json.loads(reading_of(f"h100-nvl-pod-unpaired {answer}").to_json())
    for minor, gpu in enumerate(document["gpus"]):
        gpu["minor"] = minor
    three = fleets.renumbered(gputopo.sample("h100-nvl-8"), range(3), keep_addresses=True)
    for pod in (gputopo.parse(json.dumps(document)), three):
        refusal = shell.gputopo("export", "slurm", "-", stdin=pod.to_json())
        report = gputopo.check(pod, [0], baseline=gputopo.sample("h100-nvl-8"))
        assert "part of a node" in refusal.stderr
        assert "only part of its node" in " ".join(report.undecided)
        assert not errors(report)


@pytest.mark.parametrize("size", [5, 6, 7])
def test_any_part_of_a_cube_mesh_in_a_virtual_machine_is_healthy(size):
    for gpus in combinations(range(8), size):
        assert not errors(gputopo.check(probed(cube_mesh_part(*gpus))))


def test_a_dead_pair_of_a_four_way_bridge_shows_in_every_input():
    def check(text, model=None):
        return errors(gputopo.check(gputopo.parse(text, model)))

    def rate(a, b):
        return 50 if {a, b} == {0, 1} else 130

    dead = [("nvlink-degraded", [0, 1])]
    assert check(matrix(4, bridged(range(4), cell="NV6") | {(0, 1): "NODE"}), "H200 NVL") == dead
    assert check(nvbandwidth_log("NVIDIA H200 NVL", 4, rate)) == dead
    assert check(rocm_tables(4, lambda a, b: 40 if {a, b} == {0, 1} else 15), "MI210") == dead
    assert check(rocm_tables(4, lambda a, b: 15), "MI210") == []
    assert check(rocm_tables(4, lambda a, b: 15 if a // 2 == b // 2 else 40), "MI210") == []


@pytest.mark.parametrize(("model", "is_fault"), [("B200", True), ("H200", False), ("GB200", False)])
def test_a_third_of_the_links_fits_only_a_model_that_comes_on_a_board_of_four(model, is_fault):
    report = gputopo.check(gputopo.parse(matrix(2, {(0, 1): "NV6"}), model))
    assert errors(report) == [("nvlink-degraded", [0, 1])] * is_fault


def test_a_log_proves_the_links_of_a_superchip():
    topo = gputopo.parse(nvbandwidth_log("NVIDIA GB200", 4, lambda a, b: 770))
    assert gputopo.check(topo, require="paired")


def test_a_paste_cannot_rule_out_mig():
    (finding,) = gputopo.check(gputopo.parse(link_status(H100, 18, 18, 18, 18, 0))).findings
    assert finding.code == "nvlink-down"
    assert "nvidia-smi -L" in finding.message
