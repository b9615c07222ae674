"""What the command can do, the library can do."""

import inspect
import shlex
from xml.etree import ElementTree

import pytest

import gputopo
from gputopo import errors
from gputopo.placement import choice
from tests import fleets
from tests.hosts import write
from tests.shell import reading_of


def test_every_error_is_exported():
    classes = [each for module in (errors, choice) for each in vars(module).values()]
    own = [c for c in classes if inspect.isclass(c) and issubclass(c, gputopo.GputopoError)]
    assert {each.__name__ for each in own} <= set(gputopo.__all__)
    with pytest.raises(gputopo.UsageError, match="40GiB"):
        gputopo.select(gputopo.sample("gh200"), 1, min_memory=40)


@pytest.mark.parametrize("least", ["40GiB", 40 * 2**30])
def test_select_takes_a_least_memory(least):
    topo = fleets.with_gpu(gputopo.sample("a100-pcie-4"), 0, free_memory_bytes=2**30)
    assert [gpu.index for gpu in gputopo.select(topo, 2, min_memory=least).gpus] == [1, 3]
    with pytest.raises(gputopo.NoFitError, match="less than 40 GiB"):
        gputopo.select(topo, 4, min_memory=least)


def test_select_can_take_only_free_gpus():
    topo = fleets.with_gpu(gputopo.sample("a100-pcie-4"), 0, utilization_percent=90)
    assert len(gputopo.select(topo, 4).gpus) == 4
    with pytest.raises(gputopo.NoFitError, match="busy"):
        gputopo.select(topo, 4, only_free=True)


def test_the_log_says_what_was_probed(on):
    shell = on("gh200")
    assert shell.gputopo("check").stderr == ""
    verbose = shell.gputopo("check", "-v")
    assert (verbose.status, "Reading the driver took" in verbose.stderr) == (0, True)
    assert "The probe found 1 GPU" in shell.gputopo("-v", "show").stderr


def test_results_show_themselves_in_a_notebook():
    topo = fleets.passive("h100-nvl-pod-unpaired", "<b>")
    for result in (topo, gputopo.check(topo), gputopo.compare([topo, "2x H100 NVL"])):
        text = "".join(ElementTree.fromstring(f"<p>{result._repr_html_()}</p>").itertext())
        assert "H100 NVL" in text


def test_pcie_stands_for_any_pcie_path():
    gputopo.assert_topology(gputopo.sample("rtx4090-8"), kind="PCIe")
    with pytest.raises(AssertionError, match="NV18"):
        gputopo.assert_topology(gputopo.sample("h100-sxm-8"), kind="PCIe")


def launch_line(shell, launcher, *words):
    arguments = ("select", "2", "--sample", "a100-pcie-4", "--for", launcher, "--", *words)
    return shlex.split(shell.gputopo(*arguments).stdout)


def test_a_line_for_docker(shell):
    uuids = ",".join(gpu.uuid for gpu in gputopo.select(gputopo.sample("a100-pcie-4"), 2).gpus)
    words = launch_line(shell, "docker", "-v", "/data:/data", "image")
    assert words[words.index("--gpus") + 1] == f'"device={uuids}"'
    assert (words[:2], words[-3:]) == (["docker", "run"], ["-v", "/data:/data", "image"])


def test_a_line_for_accelerate(shell, tmp_path):
    shell.env["HF_HOME"] = str(tmp_path)
    line = " ".join(launch_line(shell, "accelerate", "train.py"))
    assert line.endswith("--num_processes 2 --gpu_ids all --multi_gpu train.py")
    assert "--multi_gpu" not in launch_line(shell, "accelerate", "--use_fsdp", "train.py")
    shell.env["HF_HOME"] = "~nobody-at-all/cache"
    for script in (
        "train.py",
        "-m train",
        "--same_network train",
        "--mixed_precision bf16 ./train",
    ):
        assert "--multi_gpu" in launch_line(shell, "accelerate", *script.split(), "--config_file")


@pytest.mark.parametrize(
    ("saved", "is_plain"),
    [
        ("distributed_type: FSDP", False),
        ("distributed_type: 'NO'", True),
        ("[", True),
        ("made: 2031-13-45", True),
    ],
)
def test_accelerate_keeps_the_mode_that_the_user_has_saved(shell, tmp_path, saved, is_plain):
    write(tmp_path, {"accelerate/default_config.yaml": saved})
    shell.env["HF_HOME"] = str(tmp_path)
    assert ("--multi_gpu" in launch_line(shell, "accelerate", "train.py")) == is_plain


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("iommu", "iommu=pt"),
        ("paired", "partner"),
        ("NUMA node", "memory"),
        ("islands", "group"),
        ("GPUDirect RDMA", "NIC"),
        ("Xid 79", "off the bus"),
        ("xid48", "memory"),
    ],
)
def test_explain_knows_the_words_of_reports(shell, words, meaning):
    assert meaning in shell.gputopo("explain", *words.split()).prose


def test_machines_of_one_name_get_columns_of_their_own():
    topo = gputopo.sample("titan-rtx-2")
    assert "titan-rtx-2 2" in str(gputopo.compare([topo, topo]))


def test_an_assertion_says_that_a_fault_and_not_the_cables_fails_a_requirement():
    topo = reading_of("h100-nvl-8 p2p-disabled:0-1")
    with pytest.raises(AssertionError, match="`paired` is not met; a fault stops traffic"):
        gputopo.assert_topology(topo, require="paired")
