"""`--expect`: a machine against the description of what was ordered."""

import pytest
from msgspec.structs import replace

import gputopo
from gputopo.api import build_described
from gputopo.hardware.cards import cards
from gputopo.hardware.descriptions import parse_description
from gputopo.sources.samples import sample_names
from tests import fleets
from tests.fixtures import outputs
from tests.machines import bridged, matrix
from tests.shell import REPOSITORY, reading_of

OWN = {
    "a100-pcie-4": "4x A100 PCIe 80GB:bridges",
    "a100-sxm-8": "8x A100 SXM 80GB:switch",
    "aws-p5": "p5.48xlarge",
    "b200-8": "8x B200",
    "b300-8": "8x B300",
    "two-rails-2": "2x H100 NVL:2x400",
    "desktop-x8-2": "2x RTX 4090:gen4:x8",
    "dgx-h100": "8x H100 SXM:8x400",
    "dgx1-v100": "8x V100 SXM2:mesh",
    "dgx2-v100": "16x V100 32GB:switch",
    "gb200-4": "4x GB200",
    "gh200": "1x GH200 96GB",
    "gtx1080ti-4": "4x GTX 1080 Ti",
    "h100-nvl-8": "8x H100 NVL",
    "h100-nvl-pod-paired": "2x H100 NVL",
    "h100-nvl-pod-unpaired": "2x H100 NVL:pcie",
    "h100-sxm-8": "8x H100 SXM:gen5:x16",
    "h100-sxm-pod-1": "1x H100 SXM",
    "h200-sxm-8": "8x H200",
    "mi300x-8": "8x MI300X",
    "mixed-3": "1x RTX 4090",
    "power9-v100-4": "2x V100 SXM2",  # its pairs are joined only through their CPUs
    "rtx-pro-6000-4": "4x RTX PRO 6000",
    "rtx2080ti-4": "4x RTX 2080 Ti:bridges",
    "rtx3090-2": "2x RTX 3090:x8",
    "rtx4090-8": "8x 4090:gen4:x16",
    "rtx5090-2": "2x RTX 5090:gen5:x8",
    "titan-rtx-2": "2x TITAN RTX NVLink",
    "two-cpus-4": "4x H100 NVL",
    "v100-sxm-4": "4x V100",
}
SIMULATED = sorted(path.stem for path in (REPOSITORY / "tests/sim/machines").iterdir())


def unmet(topo, order, **options):
    report = gputopo.check(topo, expect=order, **options)
    subjects = [line.subject for line in report.order if line.is_met is False]
    assert (report.verdict == "fail") >= bool(subjects)
    assert ("order-unmet" in [finding.code for finding in report.findings]) == bool(subjects)
    return subjects


@pytest.mark.parametrize("name", sample_names())
def test_a_sample_meets_the_description_of_itself(name):
    report = gputopo.check(gputopo.sample(name), expect=OWN[name], strict=True)
    assert report, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "card", {card.name: card for card in cards()}.values(), ids=lambda c: c.name
)
def test_a_build_meets_the_description_of_itself(card):
    for count in (1, 2, 3, 4, 8):
        for options in ("", ":switch", ":mesh", ":bridges", ":pcie", ":gen3:x4", ":2x200"):
            text = f"{count}x {card.name} {card.gb}GB{options}"
            try:
                topo = build_described(text)
            except gputopo.GputopoError:
                continue
            for order in {text, topo.sample_name} if count < 4 else [text]:
                report = gputopo.check(topo, expect=order)
                assert report, f"{order}: {report}"


@pytest.mark.parametrize("machine", SIMULATED)
@pytest.mark.slow
def test_a_simulated_machine_passes_as_itself_and_fails_as_anything_more(machine):
    topo, own = reading_of(machine), OWN[machine]
    report = gputopo.check(topo, expect=own)
    assert report, str(report)
    gputopo.assert_topology(topo, expect=own)
    first = max(topo.gpus, key=lambda gpu: gpu.memory_bytes)
    name, gb = first.name.replace("480GB", ""), round(first.memory_bytes / 2**30)

    def altered(**facts):
        return replace(topo, gpus=tuple(replace(gpu, **facts) for gpu in topo.gpus))

    assert "Model" in unmet(topo, "1x L4")
    assert "GPUs" in unmet(topo, own, gpus=topo.gpus[: parse_description(own).count - 1])
    assert "Memory" in unmet(altered(memory_bytes=gb << 28), own)
    assert "Share" in unmet(altered(mig=True), own)
    assert "NICs" in unmet(topo, f"1x {name}:16x800")
    if first.pcie and first.host_link.kind == "PCIe":
        narrow = altered(pcie=replace(first.pcie, current_width=4, generation=2))
        assert unmet(narrow, f"1x {name}:x8") == unmet(narrow, f"1x {name}:gen3") == ["Slot"]


@pytest.mark.parametrize(
    ("machine", "order", "subjects"),
    [
        ("h100-sxm-8 link-down:3 vm", "8x H100", ["Links"]),
        ("h100-sxm-8 link-degraded:3", "8x H100 SXM", ["Links"]),
        ("h100-sxm-8 fabric-down", "8x H100 SXM", ["Links"]),
        ("h100-sxm-8 gpu-withheld:7", "8x H100 SXM", ["GPUs"]),
        ("h100-sxm-8 gpu-lost:2", "8x H100 SXM", ["GPUs"]),
        ("h100-sxm-8 no-driver", "H100", ["GPUs"]),
        ("h100-sxm-8 nvml-hang", "8x H100", ["GPUs"]),
        ("dgx-h100 nic-slow:2", "8x H100:8x400", ["NICs"]),
        ("dgx-h100 nic-down:2", "8x H100 3200 Gbps InfiniBand", ["NICs"]),
        ("h100-nvl-pod-unpaired", "2x H100 NVL", ["Links"]),
        ("desktop-x8-2", "2x 4090:x16", ["Slot"]),
    ],
)
def test_a_fault_falls_short_of_the_order(machine, order, subjects):
    assert unmet(reading_of(machine), order) == subjects


def test_mig_slices_are_not_whole_gpus():
    assert "Share" in unmet(reading_of("h100-sxm-8 mig"), "8x H100 SXM")


@pytest.mark.parametrize(
    ("found", "order", "subjects"),
    [
        ("8x H100 PCIe", "8x H100 SXM", ["Model", "Links"]),
        ("2x RTX 4080", "2x RTX 4090", ["Model", "Memory"]),
        ("2x RTX 4090 D", "2x RTX 4090", ["Model"]),
        ("4x L40", "4x L40S", ["Model"]),
        ("4x RTX PRO 6000 Max-Q", "4x RTX PRO 6000 Server", ["Model"]),
        ("8x A100 SXM 40GB", "8x A100 SXM 80GB", ["Memory"]),
        ("1x GH200", "1x GH200 144GB", ["Memory"]),
        ("1x A10-4Q", "1x A10", ["Share", "Memory"]),
        ("2x RTX 3090", "2x RTX 3090 NVLink", ["Links"]),
        ("4x H100 SXM:mesh", "4x H100 SXM:switch", ["Links"]),
        ("8x H200:4x800", "8x H200:8x400", ["NICs"]),
        # More than was ordered passes, and so does what was left open.
        ("8x A100 SXM 40GB", "8x A100 SXM", []),
        ("8x A100 SXM 80GB", "4x A100 40GB", []),
        ("2x H100 NVL", "2x H100", []),
        ("2x H200 NVL", "2x H200", []),
        ("2x H100 NVL", "2x H100 80GB", []),
        ("4x H100 SXM:mesh", "4x H100 SXM", []),
        ("2x RTX 3090:bridges", "2x RTX 3090:pcie:gen3:x8", []),
        ("2x RTX 5060 Ti", "2x RTX 5060 Ti:x16", []),
        ("8x H200:16x200", "8x H200:8x400", []),
        ("8x B200", "8x B200 192GB", []),
    ],
)
def test_one_build_against_the_description_of_another(found, order, subjects):
    assert unmet(build_described(found), order) == subjects


SWITCHED = matrix(8, bridged(range(8), cell="NV18"))


@pytest.mark.parametrize(
    ("text", "model", "order", "verdict"),
    [
        (SWITCHED, None, "8x H100 SXM", "unknown"),
        (SWITCHED, "H100 SXM", "8x H100 SXM", "pass"),
        (SWITCHED, "H100", "8x H100 SXM", "pass"),  # no card has 18 links
        (SWITCHED, "H100 SXM", "8x H100 SXM:gen5", "unknown"),
        (SWITCHED, "H100 SXM", "8x H100 SXM:8x400", "unknown"),
        (SWITCHED, "H100 SXM", "2x8 H100 SXM", "unknown"),
        (SWITCHED, None, "8x A100 SXM", "fail"),
        (SWITCHED, None, "8x RTX 4090", "fail"),
        (matrix(8, bridged(range(8))), None, "8x H100 SXM", "fail"),
        (matrix(8, bridged(range(8))), "A100 SXM", "8x A100 SXM 80GB", "unknown"),
        (matrix(8, bridged(range(8))), "A100 SXM", "8x A100 SXM 40GB", "pass"),
        (matrix(8), None, "8x H100 SXM", "fail"),
        (matrix(4, bridged(range(4), cell="NV18")), None, "8x H100 SXM", "fail"),
        (matrix(2), None, "2x RTX 4090", "unknown"),
        (outputs.nccl_log(outputs.H100, 2, 360), None, "8x H100 SXM", "unknown"),
        (outputs.nccl_log(outputs.H100, 8, 470), None, "8x H100 SXM", "pass"),
        (outputs.nccl_log(outputs.H100, 2, 360), None, "8x H200", "fail"),
    ],
    ids=lambda value: str(value)[:24].split("\n")[0].strip(),
)
def test_the_description_is_never_evidence(text, model, order, verdict):
    topo = gputopo.parse(text, model)
    report = gputopo.check(topo, expect=order)
    assert report.verdict == verdict, str(report)
    if verdict != "pass":
        with pytest.raises(AssertionError):
            gputopo.assert_topology(topo, expect=order)


@pytest.mark.parametrize(
    "text",
    [
        "index, name, memory.total [MiB]\n0, NVIDIA GeForce RTX 4060 Ti, 8188 MiB\n",
        "|   0  NVIDIA GeForce RTX 4060 Ti  Off | 00000000:01:00.0 Off |     N/A |\n"
        "|  0%  35C  P8  4W / 160W |  2MiB /  8188MiB |  0%  Default |\n",
    ],
    ids=["query", "table"],
)
def test_the_memory_in_a_paste_counts(text):
    assert unmet(gputopo.parse(f"{matrix(1)}\n{text}"), "1x RTX 4060 Ti 16GB") == ["Memory"]


def test_gpus_that_the_caller_leaves_out_are_not_the_providers_fault():
    report = gputopo.check(gputopo.sample("h100-sxm-8"), gpus=[0, 1], expect="8x H100")
    assert report.verdict == "fail"
    assert (report.findings[0].actor, report.findings[0].ticket) == ("job", None)
    assert "--gpus leaves some out" in report.summary


def test_a_probe_that_failed_through_no_fault_of_the_machine_blames_nothing(on):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        print(gputopo.check(gputopo.probe(), expect="8x H100").verdict)
    """
    assert on("h100-sxm-8").python(script).stdout == "unknown\n"


def test_the_report_the_ticket_and_the_page_show_ordered_beside_found(shell, tmp_path):
    given = ("--build", "4x H100 PCIe", "--expect", "8x H100 SXM")
    outcome = shell.gputopo("check", *given)
    assert outcome.status == 1
    assert "Model H100 SXM H100 PCIe NOT MET" in outcome.prose
    assert "2,000 GB/s" in outcome.prose
    shell.gputopo("report", *given, "-o", "ticket.md")
    ticket = (tmp_path / "ticket.md").read_text()
    assert "| GPUs | 8 | 4 | NOT MET |" in ticket
    assert "That is 50% of the GPUs." in ticket
    assert "Run `nvidia-smi -q`" in ticket
    shell.gputopo("report", *given, "-o", "page.html")
    assert "<td>H100 SXM</td><td>H100 PCIe</td>" in (tmp_path / "page.html").read_text()


def test_a_fleet_is_held_against_the_order_node_by_node(tmp_path):
    for host, sample in {"a": "h100-sxm-8", "b": "h100-sxm-8", "c": "a100-sxm-8"}.items():
        fleets.save(fleets.passive(sample, host), tmp_path)
    assert gputopo.fleet.check(tmp_path, expect="8x H100").failed_hosts == ("c",)
    (tmp_path / "c.json").unlink()
    assert gputopo.fleet.check(tmp_path, expect="2x8 H100")
    short = gputopo.fleet.check(tmp_path, expect="4x8 H100")
    assert (short.verdict, short.failed_hosts) == ("fail", ())
