import html
import json
import re
import sys
from xml.etree import ElementTree

import networkx as nx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gputopo
from gputopo.checks.codes import CODES
from gputopo.interconnect import Interconnect
from gputopo.render.picture.layout import lay_out
from gputopo.render.picture.shapes import ALLOCATED, FAULTY, UNALLOCATED
from gputopo.sources.samples import sample_names
from tests.awkward import NAME, awkward_snapshot, slow_link_snapshot
from tests.machines import bridged, matrix
from tests.shell import needs_simulated_cuda, reading_of


def written(shell, name, *arguments, stdin=None):
    outcome = shell.gputopo("report", "-o", name, *arguments, stdin=stdin)
    assert outcome.status == 0, outcome.stderr
    return (shell.directory / name).read_text(encoding="utf-8")


def drawing_of(topo, **options):
    return lay_out(Interconnect(topo), gputopo.check(topo, **options))


@pytest.mark.parametrize("name", sample_names())
def test_diagram_holds_every_gpu_and_nothing_overlaps(name):
    topo = gputopo.sample(name)
    drawing = drawing_of(topo)
    texts = [label.text for label in drawing.labels]
    assert all(texts.count(gpu.node) == 1 for gpu in topo.gpus)
    assert f"sample {name}" in " ".join(texts)
    assert ("NVSwitch" in texts) is any(link.switched for link in topo.links)
    for position, a in enumerate(drawing.boxes):
        assert 0 < a.x < a.x + a.width < drawing.width
        assert 0 < a.y < a.y + a.height < drawing.height
        for b in drawing.boxes[:position]:
            apart = (
                b.x - a.x - a.width,
                a.x - b.x - b.width,
                b.y - a.y - a.height,
                a.y - b.y - b.height,
            )
            assert max(apart) > 0


def test_diagram_marks_in_words_and_by_line_style():
    drawing = drawing_of(gputopo.sample("h100-nvl-8"), gpus=[0, 1, 2, 4])
    styles = [box.style for box in drawing.boxes[-8:]]
    assert styles[:5] == [ALLOCATED, ALLOCATED, FAULTY, UNALLOCATED, FAULTY]
    assert len({(style.width, style.dashes) for style in styles}) == 3
    assert [label.text for label in drawing.labels].count("UNPAIRED") == 2
    slow = [label.text for label in drawing_of(gputopo.parse(slow_link_snapshot())).labels]
    assert (slow.count("NV12 FAULT"), slow.count("NV12")) == (1, 1)


@pytest.mark.parametrize(
    ("machine", "dashed_lines", "word"),
    [
        ("h100-nvl-pod-paired pcie-narrow:0", 1, "NV12"),
        ("h100-sxm-8 link-degraded:3", 1, "FAULT"),
        ("h100-sxm-8 gpu-lost:3", 0, "LOST"),
    ],
)
def test_diagram_marks_only_the_part_at_fault(machine, dashed_lines, word):
    drawing = drawing_of(reading_of(machine))
    vertical = [line for line in drawing.lines if line.points[0][0] == line.points[1][0]]
    assert sum(line.style.stroke == FAULTY.stroke for line in vertical) == dashed_lines
    assert word in [label.text for label in drawing.labels]


def test_ticket_gives_no_all_clear_when_it_cannot_tell(shell):
    ticket = written(shell, "a.md", "-", stdin=matrix(2))
    assert "Please" in ticket.partition("## What we ask for")[2]
    assert "`nvidia-smi nvlink -s`" in ticket
    part = written(shell, "a.md", "--sample", "h100-nvl-8", "--gpus", "0,2")
    assert "We have 2 of the 8 GPUs" in part
    assert "| GPU2 | 12 | gpu 0000:3b:00.0 |" in part


def test_metrics_follow_the_operators_policy(shell):
    text = shell.gputopo("export", "prometheus", "--sample", "gh200", "--count", "2").stdout
    assert 'code="requirement-unmet"' in text


def test_mesh_has_a_wire_for_each_link():
    texts = [label.text for label in drawing_of(gputopo.sample("dgx1-v100")).labels]
    assert (texts.count("NV1"), texts.count("NV2")) == (8, 8)


def test_page(shell):
    page = written(shell, "node.html", "-", stdin=slow_link_snapshot())
    assert re.search(r"<body>\s*<h1[^>]*><strong>FAIL", page)
    assert '<td class="low">80.0<small>29% of typical' in page
    assert page.count("<svg") == 2
    assert "Measured, 4 GPUs" in page
    assert set(re.findall(r'(?:src|href)="([^#][^"]*)"', page)) == {"data:,"}


def test_ticket(on):
    shell = on("h100-nvl-pod-unpaired", SLURMD_NODENAME="rack7-node3")
    ticket = written(shell, "ticket.md")
    assert re.findall(r"^#+ .*", ticket, re.MULTILINE) == [
        "# These 2 H100 NVL GPUs are not NVLink-paired.",
        "## What we rented",
        "## What we found",
        "## How to confirm it",
        "## What we ask for",
        "## Evidence",
    ]
    assert "GPU0  X     PIX" in ticket
    assert "Run `nvidia-smi topo -m`: for GPU0 and GPU1 it shows only PIX" in ticket
    assert "Please give us GPUs that NVLink joins" in ticket
    assert not re.search(r"gputopo|\b[Yy]our?\b|[Aa]sk for a", ticket)


def test_every_error_that_a_provider_can_mend_has_a_request():
    errors = [kind for kind, _ in CODES.values() if kind.effect.severity == "error"]
    # The last is a job's, and the others are a fleet's.
    without = ["allreduce-failed", "switch-slow", "visible-devices-invalid"]
    assert sorted(kind.code for kind in errors if kind.ticket is None) == without


def test_no_headline_has_a_pronoun():
    headlines = " ".join(kind.headline for kind, _ in CODES.values())
    assert not re.search(r"\b(you|your|we|our)\b", headlines, re.I)


@needs_simulated_cuda
def test_the_page_shows_an_unpaired_pod_against_a_bridged_pair(on):
    page = written(on("h100-nvl-pod-unpaired"), "node.html", "--measure")
    shares = re.findall(r'<td class="low">[\d.]+<small>(\d+)% of typical', page)
    assert len(shares) == 2
    assert all(int(share) < 25 for share in shares)
    assert page.count("<small>UNPAIRED") == 2


def test_the_page_marks_the_link_of_a_slow_copy(shell):
    page = written(shell, "node.html", "-", stdin=slow_link_snapshot())
    assert re.search(r'<td class="low">NV\d+<small>SLOW', page)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["node.md", "node.html"])
def test_host_and_uuids_are_left_out_unless_asked(on, name):
    uuids = [gpu.uuid for gpu in reading_of("titan-rtx-2").gpus]
    visible = ",".join([*uuids, "rack7-node3"])
    shell = on("titan-rtx-2", SLURMD_NODENAME="rack7-node3", CUDA_VISIBLE_DEVICES=visible)
    for arguments, is_shown in (([], False), (["--identify"], True)):
        text = written(shell, name, *arguments)
        assert ("rack7-node3" in text, uuids[0][:12] in text) == (is_shown, is_shown)


def test_picture_alone(shell):
    svg = ElementTree.fromstring(written(shell, "node.svg", "-", stdin=matrix(4, bridged((0, 2)))))
    assert "NV12" in svg.itertext()
    assert shell.gputopo("report", "-", "-o", "node.PNG", stdin=awkward_snapshot()).stderr == ""
    assert (shell.directory / "node.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["a.html", "a.md", "a.svg"])
def test_machine_without_gpus(on, name):
    assert "No GPU" in written(on("gh200 no-driver"), name)


def test_names_stay_text_in_reports(shell):
    for name in ("a.html", "a.svg", "a.md"):
        text = written(shell, name, "-", "--identify", stdin=awkward_snapshot())
        outside_code = re.sub(r"(?s)\n(```+)\n.*?\n\1\n", "", text)
        assert not re.search(r"(?<!\\)<b onclick|\x1b|^PASS", outside_code, re.MULTILINE)
    assert r"\<b onclick" in text
    assert "<b onclick" in html.unescape((shell.directory / "a.html").read_text())
    assert NAME[:8] in "".join(ElementTree.parse(shell.directory / "a.svg").getroot().itertext())


def test_notebook_shows_the_diagram_and_the_verdict():
    shown = ElementTree.fromstring(f"<p>{gputopo.parse(awkward_snapshot())._repr_html_()}</p>")
    assert [child.tag for child in shown] == ["div", "pre"]
    assert shown[1].text.startswith("PASS")


def test_ticket_and_svg_need_no_extra(shell):
    hidden = "import sys; sys.modules.update(jinja2=None, matplotlib=None); import gputopo.__main__"
    command = [sys.executable, "-c", hidden, "report", "--sample", "gh200", "-o"]
    assert [shell.run(*command, name).status for name in ("a.md", "a.svg", "a.png")] == [0, 0, 2]
    assert '-m pip install "gputopo[report]"' in shell.run(*command, "a.html").stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("report -o a.pdf", ".html, .md"),
        ("report -o no/a.md", "Cannot write"),
        ("export prometheus -o no/a", "Cannot write"),
    ],
)
def test_bad_output(shell, arguments, cause):
    outcome = shell.gputopo(*arguments.split(), "--sample", "gh200")
    assert (outcome.status, cause in outcome.stderr) == (2, True)


def test_graphml_reads_back(shell):
    text = shell.gputopo("export", "graphml", "--sample", "dgx1-v100").stdout
    graph, expected = nx.parse_graphml(text), gputopo.sample("dgx1-v100").graph
    assert (dict(graph.nodes), graph.adj) == (dict(expected.nodes), expected.adj)
    awkward = nx.parse_graphml(
        shell.gputopo("export", "graphml", "-", stdin=awkward_snapshot()).stdout
    )
    assert awkward.nodes["GPU0"]["name"].startswith(NAME[:14])


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.items())): s.value for f in families for s in f.samples}


def test_metrics(shell):
    document = json.loads(slow_link_snapshot()) | {"sample_name": None}
    values = samples(shell.gputopo("export", "prometheus", "-", stdin=json.dumps(document)).stdout)
    assert values["gputopo_verdict", ("verdict", "fail")] == 1
    assert (
        values["gputopo_finding", ("code", "bandwidth-low"), ("gpu", "2"), ("severity", "error")]
        == 1
    )
    assert values["gputopo_measured_bytes_per_second", ("gpus", "0,2"), ("test", "p2p")] == 80e9
    assert values["gputopo_gpu_active_links", ("gpu", "3")] == 12


def test_metrics_of_a_machine_whose_driver_has_gone_replace_the_healthy_ones(on, tmp_path):
    for machine in ("titan-rtx-2", "titan-rtx-2 driver-mismatch"):
        assert on(machine).gputopo("export", "prometheus", "-o", "gpu.prom").status == 0
    values = samples((tmp_path / "gpu.prom").read_text())
    assert (values["gputopo_verdict", ("verdict", "fail")], values["gputopo_gpus",]) == (1, 0)


def test_a_host_in_a_log_is_left_out_whatever_its_name(shell):
    log = (
        "Jan  5 10:00:01 zeus kernel: NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.\n"
    )
    assert "zeus" not in written(shell, "a.md", "-", stdin=log)
    assert "zeus" in written(shell, "a.md", "-", "--identify", stdin=log)


@needs_simulated_cuda
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("gpu-lost:1", "there should be 4 in all"),
        ("gpu-drops:1", "CUDA error 719"),
        ("link-slow:1", "`nvbandwidth -t device_to_device_memcpy_write_ce`"),
        ("no-cupy", "Nothing yet"),
    ],
)
def test_a_ticket_has_what_the_provider_needs(on, fault, words):
    assert words in written(on(f"v100-sxm-4 {fault}"), "ticket.md", "--measure")


@needs_simulated_cuda
def test_a_slow_collective_does_not_mark_every_gpu_of_the_diagram(on):
    topo = on("h100-sxm-8 p2p-disabled:2-3").topology("gputopo.probe(measure=True)")
    assert [label.text for label in drawing_of(topo).labels].count("FAULT") == 2


@needs_simulated_cuda
def test_a_measurement_that_could_not_be_made_is_not_asked_for_again(on):
    shell = on("titan-rtx-2 no-nccl")
    assert "To settle it" not in shell.gputopo("measure").stdout
    assert "NCCL cannot be loaded" in shell.gputopo("snapshot", "--measure", "-o", "a.json").stderr
