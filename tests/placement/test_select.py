import json
import random
from functools import cache
from itertools import combinations, permutations

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gputopo
from gputopo.interconnect.rings import count_mesh_rings
from gputopo.sources.samples import sample_names
from tests import fleets
from tests.machines import bridged, found, indices, matrix
from tests.shell import reading_of
from tests.sources.test_corpus import NAMES

PAIRS = gputopo.sample("h100-nvl-8")
QUADS = gputopo.parse(matrix(8, bridged(range(4), range(4, 8), cell="NV6")))
DGX1 = gputopo.sample("dgx1-v100")


def chosen(topo, count, **options):
    return indices(gputopo.select(topo, count, **options).gpus)


def grader(topo):
    """Grades a set without the product's own ranking: 2 has a ring, 1 is connected."""
    graph = nx.Graph()
    graph.add_nodes_from(indices(topo.gpus))
    graph.add_edges_from(pair for pair in combinations(graph, 2) if topo.link(*pair).linked)

    @cache
    def grade(gpus):
        if not nx.is_connected(graph.subgraph(gpus)):
            return 0
        tours = ([gpus[0], *rest, gpus[0]] for rest in permutations(gpus[1:]))
        return 1 + any(nx.is_path(graph, tour) for tour in tours)

    return grade


def assert_as_good_as_brute_force(topo, requests, grade):
    passes = cache(lambda gpus: gputopo.check(topo, gpus=gpus).verdict != "fail")
    for free, count in requests:
        choice = tuple(chosen(topo, count, available=free))
        assert len(set(choice) & set(free)) == count
        assert grade(choice) == max(map(grade, combinations(free, count))), (free, count)
        assert passes(choice) == any(map(passes, combinations(free, count))), (free, count)


def every_request(topo):
    for size in range(1, len(topo.gpus) + 1):
        for free in combinations(indices(topo.gpus), size):
            yield from ((free, count) for count in range(1, size + 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "truncated" not in name])
def test_every_request_on_published_matrices(corpus, name):
    topo = gputopo.load(corpus / "topo" / f"{name}.txt")
    assert_as_good_as_brute_force(topo, every_request(topo), grader(topo))


@pytest.mark.parametrize("topo", [PAIRS, QUADS, DGX1], ids=["pairs", "quads", "dgx1"])
def test_every_request(topo):
    assert_as_good_as_brute_force(topo, every_request(topo), grader(topo))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=4, max_size=6), st.integers(0, 2**16))
def test_large_machines_of_mixed_islands(sizes, seed):
    chance = random.Random(seed)
    order = chance.sample(range(sum(sizes)), sum(sizes))
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    islands = [order[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    topo = gputopo.parse(matrix(len(order), bridged(*islands, cell="NV4")))
    free = tuple(sorted(order[n] for n in chance.sample(range(len(order)), min(len(order), 10))))
    count = chance.randint(1, len(free))

    def grade(gpus):
        shares = [len(set(island) & set(gpus)) for island in islands]
        is_failed = gputopo.check(topo, gpus=gpus).verdict == "fail"
        return (not is_failed, max(shares) == count)

    assert_as_good_as_brute_force(topo, [(free, count)], grade)


@pytest.mark.parametrize(
    ("gpus", "rings"), [(range(8), 6), ((0, 1, 2, 3), 4), ((0, 3), 2), ((0, 1, 5), 0)]
)
def test_rings_of_a_dgx1(gpus, rings):
    links = tuple(
        tuple(0 if a == b else DGX1.link(a, b).link_count or 0 for b in gpus) for a in gpus
    )
    assert count_mesh_rings(links) == rings


@pytest.mark.parametrize(
    ("topo", "count", "options", "expected"),
    [
        (PAIRS, 2, {"include": None}, [0, 1]),
        (PAIRS, 2, {"include": [5]}, [4, 5]),
        (PAIRS, 4, {"available": "0,1,4-7"}, [4, 5, 6, 7]),
        (PAIRS, 1, {"available": "0-3,7"}, [7]),
        (PAIRS, 3, {"available": "0-3,7"}, [0, 1, 7]),
        (QUADS, 5, {}, [0, 1, 2, 4, 5]),
        (QUADS, 2, {"available": "0-5"}, [4, 5]),
        (DGX1, 2, {}, [2, 3]),
        (QUADS, 2, {"available": "1,2,4-7"}, [1, 2]),
        (DGX1, 4, {"tp": 2, "available": "0-3"}, [0, 3, 1, 2]),
        (gputopo.sample("a100-pcie-4"), 4, {"tp": 2}, [0, 2, 1, 3]),
        (QUADS, 6, {"tp": 3}, [0, 1, 2, 4, 5, 6]),
        (QUADS, 6, {"tp": 2}, [0, 1, 2, 3, 4, 5]),
        (gputopo.sample("dgx2-v100"), 4, {"available": "1,6-15"}, [8, 9, 10, 11]),
        (gputopo.sample("dgx2-v100"), 4, {"include": [13]}, [8, 9, 12, 13]),
        (gputopo.sample("gtx1080ti-4"), 2, {"available": "1-3"}, [2, 3]),
    ],
)
def test_choice(topo, count, options, expected):
    assert chosen(topo, count, **options) == expected


def test_large_machine_with_requirements():
    topo = gputopo.parse(matrix(16, bridged(*(range(n, 16, 4) for n in range(4)), cell="NV6")))
    assert chosen(topo, 4, require="full", include=[6]) == [2, 6, 10, 14]
    assert gputopo.select(topo, 9, require="paired").pairing == "islands"
    order = chosen(topo, 9, tp=3)
    assert [len({index % 4 for index in order[n : n + 3]}) for n in (0, 3, 6)] == [1, 1, 1]


def test_order_of_the_available_gpus_does_not_matter():
    assert gputopo.select(DGX1, 3, available=[7, 2, 5, 0, 6]) == gputopo.select(DGX1, 3, "0,2,5-7")


def test_score_ranks_machines():
    best_first = [
        ("b200-8", None),
        ("h100-sxm-8", None),
        ("h100-nvl-8", None),
        ("titan-rtx-2", None),
        ("rtx4090-8", [0, 4]),
        ("gtx1080ti-4", None),
        ("h100-nvl-pod-unpaired", None),
    ]
    scores = [gputopo.select(gputopo.sample(name), 2, free).score for name, free in best_first]
    assert scores == sorted(set(scores), reverse=True)


def test_score_is_the_expected_all_reduce_on_any_wiring():
    machines = [gputopo.sample(name) for name in sample_names() if "unpaired" not in name]
    machines += [gputopo.build("H100 PCIe", 4, "pcie"), gputopo.build("MI300X", 8)]
    for topo in machines:
        for count in range(2, min(len(topo.gpus), 5) + 1):
            choice = gputopo.select(topo, count)
            assert choice.score == round(gputopo.expect(topo, "allreduce", choice.gpus).typical, 4)


def test_a_warning_does_not_outweigh_speed():
    unbridged = gputopo.build("H100 PCIe", 2, "pcie")
    assert found(gputopo.check(unbridged)) == [("nvlink-absent", [0, 1])]
    old = gputopo.select(gputopo.sample("gtx1080ti-4"), 2)
    assert gputopo.select(unbridged, 2).score > 3 * old.score > 0


def test_selection_and_expectation_count_the_same_rings():
    topo = gputopo.build("MI300X", 8)
    choice = gputopo.select(topo, 4)
    assert "3 one-way rings" in choice.reason
    assert "3 rings" in gputopo.expect(topo, "allreduce", choice.gpus).basis


def test_gpus_near_the_allowed_cpus_come_first():
    choice = gputopo.select(reading_of("h100-sxm-8 numa-remote"), 2)
    assert set(indices(choice.gpus)) <= {4, 5, 6, 7}
    assert "numa-remote" in gputopo.select(reading_of("h100-sxm-8 numa-remote"), 5).reason


def test_a_nic_counts_only_for_a_job_on_several_hosts():
    healthy = gputopo.select(reading_of("dgx-h100"), 8)
    alone = reading_of("dgx-h100 nic-down:0")
    assert gputopo.select(alone, 8, require="full").score == healthy.score
    assert 0 not in indices(gputopo.select(alone, 7).gpus)
    assert gputopo.select(reading_of("dgx-h100 nic-down:0", SLURM_NNODES="2"), 8).score < -200


@pytest.mark.parametrize(
    ("count", "options", "best"),
    [
        (2, {"available": [0, 2], "require": "paired"}, [0, 2]),
        (4, {"require": "connected"}, [0, 1, 2, 3]),
        (4, {"tp": 4}, [0, 1, 2, 3]),
        (9, {}, None),
        (1, {"available": []}, None),
        (2, {"available": [0, 1], "include": [4]}, None),
    ],
)
def test_no_fit(count, options, best):
    with pytest.raises(gputopo.NoFitError, match=f"set of {count} GPU") as caught:
        gputopo.select(PAIRS, count, **options)
    assert (caught.value.best and indices(caught.value.best.gpus)) == best


def test_env():
    assert gputopo.select(PAIRS, 2).env == {
        "CUDA_VISIBLE_DEVICES": f"{PAIRS.gpu(0).uuid},{PAIRS.gpu(1).uuid}"
    }
    assert gputopo.select(QUADS, 2).env == {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }


@pytest.mark.parametrize(
    ("fault", "said"), [("gpu-lost:0", "lost"), ("mig:0", "MIG"), ("link-down:0", "nvlink-down")]
)
def test_unusable_gpus_are_skipped_and_named(fault, said):
    topo = reading_of(f"h100-sxm-8 {fault}")
    choice = gputopo.select(topo, 7, available=range(8))
    assert indices(choice.gpus) == list(range(1, 8))
    assert "Skipped GPU0" in choice.reason
    assert said in choice.reason
    with pytest.raises(gputopo.NoFitError, match=said):
        gputopo.select(topo, 8)


def test_pair_that_check_would_fail_is_avoided():
    assert chosen(reading_of("h100-nvl-8 p2p-disabled:0-1"), 2) == [2, 3]


def test_requirement_is_not_met_by_links_that_refuse_traffic():
    with pytest.raises(gputopo.NoFitError):
        gputopo.select(reading_of("h100-nvl-8 p2p-disabled"), 2, require="paired")


@pytest.mark.parametrize("size", [4, 24])
@pytest.mark.parametrize(("status", "gb_per_s"), [("corrupt", None), ("timeout", None), ("ok", 9)])
def test_pair_that_measured_badly_is_avoided(size, status, gb_per_s):
    document = json.loads(gputopo.parse(matrix(size, default="NV18"), model="H200").to_json())
    copy = {"test": "p2p", "gpus": [0, 1], "method": "engine", "issuer": 0, "size_bytes": 2**28}
    document["measurements"] = [copy | {"status": status, "gb_per_s": gb_per_s}]
    topo = gputopo.parse(json.dumps(document))
    assert not gputopo.check(topo)
    assert gputopo.check(topo, gpus=chosen(topo, size // 2))


def mesh(graph):
    graph = nx.convert_node_labels_to_integers(graph, ordering="sorted")
    return gputopo.parse(matrix(len(graph), {tuple(sorted(edge)): "NV1" for edge in graph.edges}))


def test_partial_meshes_of_sixteen():
    joined = {"include": [0, 11], "require": "connected"}
    assert chosen(mesh(nx.cycle_graph(16)), 6, **joined) == [0, 11, 12, 13, 14, 15]
    assert (
        "2 one-way rings"
        in gputopo.select(mesh(nx.hypercube_graph(4)), 8, "0-4,6,7,9-12,14,15").reason
    )


def test_groups_must_be_linked_within_themselves():
    with pytest.raises(gputopo.NoFitError):
        gputopo.select(mesh(nx.star_graph(3)), 4, tp=2)


@pytest.mark.parametrize(("cell", "fewest"), [("NV2", 8), ("SYS", 5)])
def test_one_odd_pair_does_not_collapse_the_rings_of_a_dense_mesh(cell, fewest):
    topo = gputopo.parse(matrix(9, {(0, 1): cell}, default="NV1"))
    assert gputopo.select(topo, 9).score >= 20 * fewest


def test_one_gpu_is_a_stray_where_there_is_one():
    assert indices(gputopo.select(QUADS, 1, [0, 1, 2, 3, 6]).gpus) == [6]
    assert indices(gputopo.select(PAIRS, 1, [0, 1, 6]).gpus) == [6]


def test_command_prefers_idle_gpus(on):
    shell = on("h100-nvl-8 busy:0 busy:3")
    assert shell.gputopo("select", "2", "--json").json["gpus"] == [4, 5]
    assert "Busy, but needed: GPU0" in shell.gputopo("select", "7").prose


def test_env_lines_give_a_process_the_chosen_gpus(on):
    script = 'eval "$(gputopo select 2 --include 1 --env)" && gputopo check --json'
    report = on("a100-pcie-4").run("sh", "-c", script).json
    assert (report["gpus"], report["pairing"]) == ([1, 3], "full")


def test_env_lines_keep_a_uuid_as_text(shell):
    document = json.loads(gputopo.sample("gh200").to_json())
    document["gpus"][0]["uuid"] = uuid = "GPU-1'; echo $HOME `id`"
    lines = shell.gputopo("select", "1", "-", "--env", stdin=json.dumps(document)).stdout
    assert shell.run("sh", "-c", lines + 'printf %s "$CUDA_VISIBLE_DEVICES"').stdout == uuid


@pytest.mark.parametrize(
    ("machine", "arguments", "status"),
    [
        ("h100-nvl-pod-unpaired", "2 --require paired", 1),
        ("h100-nvl-8", "4 --tp 4", 1),
        ("h100-sxm-8 fabric-down", "1", 1),
        ("h100-nvl-8", "3 --tp 2", 2),
        ("h100-nvl-8", "0", 2),
        ("h100-nvl-8 no-driver", "1", 3),
        ("h100-nvl-8 links-unreadable", "2 --require paired", 3),
    ],
)
def test_command_prints_nothing_to_run_when_it_fails(on, machine, arguments, status):
    outcome = on(machine).gputopo("select", *arguments.split(), "--env")
    assert (outcome.status, outcome.stdout) == (status, "")
    assert 0 < len(outcome.stderr.splitlines()) <= 2


def test_a_logged_error_without_its_gpu_is_mentioned():
    log = "NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.\n"
    topo = gputopo.parse(matrix(2, default="NV12") + log)
    choice = gputopo.select(topo, 1)
    assert "logs an error" in choice.reason
    assert -200 <= choice.score < -100
    with pytest.raises(gputopo.NoFitError, match="xid-error"):
        gputopo.select(topo, 2)


def test_the_reason_agrees_with_the_pairing_where_cables_cannot_be_used():
    choice = gputopo.select(reading_of("h100-nvl-pod-paired p2p-disabled"), 2)
    assert choice.pairing == "full"
    assert choice.reason.startswith("Some NVLink cables between them cannot be used, so PCIe")
    reason = gputopo.select(reading_of("h100-sxm-8 p2p-disabled"), 2).reason
    assert reason.startswith("Some NVLink cables between them cannot be used")
    assert reason.count("nvlink-p2p-disabled") == 1


def test_the_reason_names_a_broken_pair_that_it_avoids():
    choice = gputopo.select(fleets.corrupted(fleets.node("dgx1-v100", "a")), 2)
    assert "p2p-corrupt" in choice.reason
    assert indices(choice.gpus) != [0, 1]
