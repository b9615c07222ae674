"""`gputopo export`, as far as it can be judged without a scheduler."""

import json
import re
from itertools import combinations

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import gputopo
from gputopo.errors import UsageError
from gputopo.integrations.kubernetes import LAYOUT, PREFIX, claim_template, feature_file
from gputopo.integrations.slurm import gres_conf
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Requirement
from gputopo.placement.choice import NoFitError
from gputopo.sources.samples import sample_names
from tests.machines import bridged, matrix
from tests.shell import reading_of

KINDS = [["slurm"], ["k8s-claim", "--count", "2"], ["k8s-labels"]]
WHOLE_SAMPLES = [name for name in sample_names() if name != "h100-nvl-pod-unpaired"]


def changed(topo, **fields):
    """Each field is a function of the GPU's index."""
    gpus = [replace(g, **{name: of(g.index) for name, of in fields.items()}) for g in topo.gpus]
    return replace(topo, gpus=tuple(gpus))


def wired(size, links):
    topo = gputopo.parse(matrix(size, links))
    return changed(topo, pci=lambda index: f"0000:{index:02x}:00.0", minor=int)


def settings(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


def groups(topo, exported):
    (request,) = yaml.safe_load(exported.text)["spec"]["spec"]["devices"]["requests"]
    assert 1 <= len(request["firstAvailable"]) <= 8
    expressions = [each["selectors"][0]["cel"]["expression"] for each in request["firstAvailable"]]
    assert max(map(len, expressions)) <= 10_240
    return [
        [topo.gpu(pci).index for pci in json.loads(e.partition(" in ")[2])] for e in expressions
    ]


def layout_of(topo):
    return feature_file(topo).facts["labels"][LAYOUT]


def assert_refused(outcome, words, status=2):
    assert (outcome.status, outcome.stdout) == (status, "")
    assert words in outcome.stderr
    assert len(outcome.stderr.splitlines()) <= 2


def test_gres_conf_of_pairs_that_are_not_neighbours():
    assert settings(gres_conf(gputopo.sample("a100-pcie-4")).text) == [
        "Name=gpu Type=a100_80gb_pcie File=/dev/nvidia0 Links=-1,0,12,0",
        "Name=gpu Type=a100_80gb_pcie File=/dev/nvidia1 Links=0,-1,0,12",
        "Name=gpu Type=a100_80gb_pcie File=/dev/nvidia2 Links=12,0,-1,0",
        "Name=gpu Type=a100_80gb_pcie File=/dev/nvidia3 Links=0,12,0,-1",
    ]


def test_gres_conf_names_device_minors_and_ignores_the_allocation(on):
    text = on("h100-sxm-8", CUDA_VISIBLE_DEVICES="3").gputopo("export", "slurm").stdout
    assert re.findall(r"/dev/nvidia(\d)", text) == list("10325476")
    assert settings(text)[1].endswith("Links=18,-1,18,18,18,18,18,18")


def test_gres_conf_follows_addresses_and_not_indices():
    addresses = ["10000:01:00.0", "ffff:01:00.0", "00000000:0B:00.0", "0000:0a:00.0"]
    topo = changed(wired(4, bridged((0, 1))), pci=addresses.__getitem__)
    assert [line.partition("File=")[2] for line in settings(gres_conf(topo).text)] == [
        "/dev/nvidia3 Links=-1,0,0,0",
        "/dev/nvidia2 Links=0,-1,0,0",
        "/dev/nvidia1 Links=0,0,-1,12",
        "/dev/nvidia0 Links=0,0,12,-1",
    ]


def test_mixed_models_share_a_type(on):
    outcome = on("mixed-3").gputopo("export", "slurm")
    assert re.findall(r"Type=(\w+) File=/dev/nvidia(\d)", outcome.stdout) == [
        ("mixed", minor) for minor in "201"
    ]
    assert "models differ" in outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ("h100-nvl-8 gpu-lost:7", "lost GPU7"),
        ("h100-sxm-8 mig:2", "MIG is on for GPU2"),
        ("h100-sxm-8 links-unreadable", "is unknown"),
        ("h100-sxm-8 fabric-down", "fabric is not ready"),
        ("h100-sxm-8 p2p-disabled:0-1", "refuses NVLink traffic"),
        ("rtx4090-8 no-permission:7", "part of a node"),
        ("h100-nvl-pod-paired", "part of a node"),
        ("h100-nvl-pod-unpaired", "part of a node"),
        ("h100-nvl-pod-unpaired partner-inactive", "part of a node"),
    ],
)
def test_gres_conf_is_refused_and_the_old_file_kept(on, tmp_path, machine, words):
    (tmp_path / "gres.conf").write_text("old")
    assert_refused(on(machine).gputopo("export", "slurm", "-o", "gres.conf"), words)
    assert (tmp_path / "gres.conf").read_text() == "old"


@pytest.mark.parametrize("fault", ["", "partner-sentinel", "partner-error"])
def test_a_withheld_partner_shows_even_when_the_minors_are_whole(fault):
    topo = changed(reading_of(f"h100-nvl-pod-unpaired {fault}"), minor=int)
    for export in (gres_conf, feature_file, lambda topo: claim_template(topo, 1)):
        with pytest.raises(UsageError, match="GPU0 is linked to a GPU that is not in it"):
            export(topo)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pci": lambda _: "0000:17:00.0"}, "same PCI address"),
        ({"pci": lambda index: f'0000:0{index}:00.0"] || true'}, "needs PCI addresses"),
        ({"minor": lambda _: 0}, "same device minor"),
        ({"minor": lambda index: index - 1}, "needs device minors"),
    ],
)
def test_a_damaged_snapshot_is_refused(fields, words):
    with pytest.raises(UsageError, match=words):
        gres_conf(changed(gputopo.sample("a100-pcie-4"), **fields))


@pytest.mark.parametrize("kind", KINDS, ids=" ".join)
def test_a_paste_has_no_addresses(shell, kind):
    paste = matrix(2, bridged((0, 1)))
    assert_refused(shell.gputopo("export", *kind, "-", stdin=paste), "needs PCI addresses")


@pytest.mark.parametrize("kind", KINDS, ids=" ".join)
def test_output_file_and_json_agree_and_name_the_sample(shell, tmp_path, kind):
    command = ["export", *kind, "--sample", "h100-nvl-8"]
    assert "sample h100-nvl-8" in shell.gputopo(*command, "-o", "file").stdout
    text, document = (tmp_path / "file").read_text(), shell.gputopo(*command, "--json").json
    assert text.startswith("# This is the built-in sample h100-nvl-8")
    assert (document["text"], document["sample_name"]) == (text, "h100-nvl-8")


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        ("pbs", "Use one of: dot, graphml", 2),
        ("slurm --count 2", "--count does not apply", 2),
        ("slurm -o missing/gres.conf", "Cannot write", 2),
        ("k8s-claim", "Add --count N", 2),
        ("k8s-claim --count 0", "from 1 to 32", 2),
        ("k8s-claim --count 2 --require p2p", "cannot require 'p2p'", 2),
        ("k8s-claim --count 3", "no linked set of 3 GPUs", 1),
        ("k8s-claim --count 4", "--require paired can be met", 1),
        ("k8s-claim --count 9", "It has 8 usable GPUs", 1),
    ],
)
def test_bad_requests(shell, arguments, words, status):
    outcome = shell.gputopo("export", *arguments.split(), "--sample", "h100-nvl-8")
    assert_refused(outcome, words, status)


def test_no_gpu(on):
    assert_refused(on("gh200 no-driver").gputopo("export", "slurm"), "No GPU was found", 3)


@pytest.mark.parametrize(
    "name", ['x"\nInclude /etc/passwd #\\', "4090: {a}\u2028b\x1b", "é", "a-" * 99]
)
def test_names_stay_text(name):
    topo = replace(changed(gputopo.sample("titan-rtx-2"), name=lambda _: name), sample_name=name)
    lines = settings(gres_conf(topo).text)
    assert len(lines) == 2
    assert all(re.fullmatch(r"Name=gpu Type=[a-z]\w* File=\S+ Links=\S+", line) for line in lines)
    label = re.escape(PREFIX) + r"[a-z-]+=[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
    assert all(re.fullmatch(label, line) for line in settings(feature_file(topo).text))
    claim = claim_template(topo, 2)
    assert yaml.safe_load(claim.text) == claim.facts["manifest"]


def assert_claim_is_right(topo, count, required):
    """Every set that it can give is linked; it gives all that are, or says that it does not."""
    machine, sets = Interconnect(topo), combinations(topo.gpus, count)
    linked = {tuple(g.index for g in gpus) for gpus in sets if machine.meets(gpus, required)}
    if not linked:
        with pytest.raises(NoFitError):
            claim_template(topo, count, required)
        return
    claim = claim_template(topo, count, required)
    offered = {each for group in groups(topo, claim) for each in combinations(group, count)}
    assert offered
    assert offered <= linked
    assert offered == linked or "may wait" in claim.text


LEVELS = [Requirement.PAIRED, Requirement.CONNECTED, Requirement.FULL]


@pytest.mark.parametrize("name", WHOLE_SAMPLES)
def test_claims_against_brute_force(name):
    topo = gputopo.sample(name)
    for count in range(1, len(topo.gpus) + 1) if len(topo.gpus) <= 8 else (1, 2, 15):
        for required in LEVELS:
            assert_claim_is_right(topo, count, required)


@given(
    st.sets(st.sampled_from(list(combinations(range(7), 2)))),
    st.integers(1, 7),
    st.sampled_from(LEVELS),
)
def test_claims_on_any_wiring(links, count, required):
    assert_claim_is_right(wired(7, dict.fromkeys(links, "NV1")), count, required)


def test_a_mesh_offers_every_pair_and_its_whole_quads_first():
    topo = gputopo.sample("dgx1-v100")
    assert claim_template(topo, 2).notes == ()
    assert groups(topo, claim_template(topo, 4))[:2] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_more_islands_than_a_claim_holds():
    topo = wired(20, bridged(*((n, n + 1) for n in range(0, 20, 2))))
    claim = claim_template(topo, 2)
    assert groups(topo, claim) == [[n, n + 1] for n in range(0, 16, 2)]
    assert "never gives GPU16, GPU17, GPU18 and GPU19" in claim.text
    assert_claim_is_right(topo, 4, Requirement.PAIRED)


@pytest.mark.parametrize("island", [2, 4])
def test_claims_of_two_islands_can_fill_the_node(island):
    topo = wired(16, bridged(*(range(n, n + island) for n in range(0, 16, island))))
    first = groups(topo, claim_template(topo, 2 * island, "paired"))[: 8 // island]
    assert sorted(index for group in first for index in group) == list(range(16))


def test_a_mesh_too_large_to_search_still_gives_linked_sets():
    ring = {(n, n + 1): "NV1" for n in range(17)} | {(0, 17): "NV1"}
    assert_claim_is_right(wired(18, ring), 3, Requirement.CONNECTED)


def test_a_claim_leaves_out_partitioned_gpus():
    topo = reading_of("h100-nvl-8 mig:1")
    assert groups(topo, claim_template(topo, 2)) == [[2, 3], [4, 5], [6, 7]]
    assert groups(topo, claim_template(topo, 1)) == [[0, 2, 3, 4, 5, 6, 7]]


def test_layout_is_the_wiring_and_nothing_else():
    topo = reading_of("h100-nvl-8")
    twin = changed(topo, uuid=lambda index: f"GPU-{index}", minor=lambda index: 7 - index)
    alike = [replace(twin, host="other"), reading_of("h100-nvl-8 nvml-missing busy")]
    assert {layout_of(each) for each in alike} == {layout_of(topo)}
    assert claim_template(topo, 2).facts["node_selector"] == {LAYOUT: layout_of(topo)}

    faults = ("link-down:0", "link-down:2", "link-degraded:0")
    unlike = [reading_of(f"h100-nvl-8 {fault}") for fault in faults]
    assert len({layout_of(each) for each in [topo, gputopo.sample("h100-nvl-8"), *unlike]}) == 5


def test_layouts_that_clusters_have_stored_do_not_change():
    assert layout_of(gputopo.sample("a100-pcie-4")) == "4gpu-3543d3e7b72a"


@pytest.mark.parametrize("fault", ["gpu-lost:3", "fabric-down", "links-unreadable"])
def test_a_faulty_node_loses_its_layout_and_gets_no_claim(on, fault):
    shell = on(f"h100-sxm-8 {fault}")
    outcome = shell.gputopo("export", "k8s-labels")
    assert outcome.status == 0
    assert f"{LAYOUT}=unknown" in settings(outcome.stdout)
    assert_refused(shell.gputopo("export", "k8s-claim", "--count", 2), "See `gputopo check`")


def test_a_missing_bridge_is_pointed_out(on):
    outcome = on("h100-nvl-8 link-down:2").gputopo("export", "slurm")
    assert settings(outcome.stdout)[2].endswith("Links=0,0,-1,0,0,0,0,0")
    assert "No NVLink reaches GPU2 and GPU3" in outcome.stderr


def test_gres_conf_is_the_same_through_nvidia_smi(on):
    by_nvml = on("h100-sxm-8").gputopo("export", "slurm")
    assert on("h100-sxm-8 nvml-missing").gputopo("export", "slurm") == by_nvml
    assert by_nvml.status == 0
