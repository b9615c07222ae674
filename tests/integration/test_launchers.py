"""Runs each launch line on its real launcher, and asks the ranks where they are."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.hosts import write
from tests.integration.slurm_cluster import SlurmCluster
from tests.shell import REPOSITORY

LAUNCHERS = REPOSITORY / "build/launchers/bin"  # PyTorch, Accelerate, Ray and Open MPI
WORKER = """
import json, os, pathlib, sys
rank = int(os.environ["LOCAL_RANK"])
gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rank]
pinned_by_the_line = sorted(os.sched_getaffinity(0))
import gputopo
bound = gputopo.bind()
assert (bound.gpu.uuid, list(bound.cpus)) == (gpu, sorted(os.sched_getaffinity(0)))
report = [bound.gpu.index, pinned_by_the_line, bound.cpus, sys.argv[1:]]
pathlib.Path(f"rank{rank}").write_text(json.dumps(report))
"""
ARGUMENT = "it's $HOME"
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
SELECT = "gputopo select 2 --include 2,3 --for"


@pytest.fixture
def node(on, servers, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    return on("two-cpus-4", ARGUMENT=ARGUMENT, UCX_TLS="self,sm", **AS_ROOT)


def with_launchers(shell):
    shell.env["PATH"] = f"{LAUNCHERS}{os.pathsep}{shell.env['PATH']}"
    return shell


def reports(shell, *command):
    outcome = shell.run(*command)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    return [json.loads((shell.directory / f"rank{n}").read_text()) for n in range(2)]


def assert_ranks_are_placed(shell, launcher, program, inside=()):
    script = f'line=$({SELECT} {launcher} -- {program} "$ARGUMENT") && eval "$line"'
    assert reports(shell, *inside, "sh", "-c", script) == [
        [2, [1], [1], [ARGUMENT]],
        [3, [0], [0], [ARGUMENT]],
    ]


def test_torchrun(node):
    assert_ranks_are_placed(with_launchers(node), "torchrun", "worker.py")


def test_mpich(node):
    assert_ranks_are_placed(node, "mpirun", "python worker.py")


def test_open_mpi(node):
    assert_ranks_are_placed(with_launchers(node), "mpirun", "python worker.py")


@pytest.mark.parametrize("inside", [(), ("salloc", "-N1", "-n2", "--gpus=4")])
def test_srun(node, servers, inside):
    SlurmCluster(servers, node, node.gputopo("export", "slurm").stdout)
    assert_ranks_are_placed(node, "srun", "python worker.py", inside)


@pytest.mark.parametrize(
    "launcher",
    [
        "gputopo run 2 --include 2,3 -- torchrun --standalone --nproc-per-node 2",
        # Open MPI binds rank 0 to CPU 0, which is not the one near its GPU.
        "gputopo run 2 --include 2,3 -- mpirun -np 2 --use-hwthread-cpus sh -c "
        """'LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK exec python "$0"'""",
    ],
)
def test_bind_alone_places_the_ranks(node, launcher):
    ranks = reports(with_launchers(node), "sh", "-c", f"{launcher} worker.py")
    assert [(gpu, cpus) for gpu, _, cpus, _ in ranks] == [(2, [1]), (3, [0])]


@pytest.mark.parametrize(
    ("saved", "uses_fsdp"),
    [
        (None, None),
        ("distributed_type: 'NO'\ngpu_ids: '0'", None),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\ngpu_ids: 0,1", "true"),
    ],
    ids=["no configuration", "one for a single GPU", "one for FSDP"],
)
def test_accelerate(node, tmp_path, saved, uses_fsdp):
    node.env["HF_HOME"] = str(tmp_path)
    if saved:
        usual = "compute_environment: LOCAL_MACHINE\nnum_processes: 1"
        write(tmp_path, {"accelerate/default_config.yaml": f"{usual}\n{saved}"})
    check = f"assert os.environ.get('ACCELERATE_USE_FSDP') == {uses_fsdp!r}"
    write(tmp_path, {"worker.py": WORKER + check})
    script = f'line=$({SELECT} accelerate -- worker.py "$ARGUMENT") && eval "$line"'
    ranks = reports(with_launchers(node), "sh", "-c", script)
    assert [(gpu, words) for gpu, *_, words in ranks] == [(2, [ARGUMENT]), (3, [ARGUMENT])]


class DockerEngine(BaseHTTPRequestHandler):
    """Stands in for the engine. It keeps the container that is asked for, and refuses it."""

    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.container = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_error(400)


def test_what_the_docker_client_asks_its_engine_for(node):
    with HTTPServer(("127.0.0.1", 0), DockerEngine) as engine:
        threading.Thread(target=engine.serve_forever).start()
        node.env["DOCKER_HOST"] = f"tcp://127.0.0.1:{engine.server_port}"
        script = f'line=$({SELECT} docker -- -v /a:/b image echo "$ARGUMENT") && eval "$line"'
        try:
            node.run("sh", "-c", script)
        finally:
            engine.shutdown()
    uuids = [gpu.uuid for gpu in node.topology().gpus[2:]]
    container, host = engine.container, engine.container["HostConfig"]
    assert (container["Image"], container["Cmd"]) == ("image", ["echo", ARGUMENT])
    assert f"CUDA_VISIBLE_DEVICES={','.join(uuids)}" in container["Env"]
    assert [request["DeviceIDs"] for request in host["DeviceRequests"]] == [uuids]
    assert (host["CpusetCpus"], host["ShmSize"], host["Binds"]) == ("0-1", 8 << 30, ["/a:/b"])


def test_ray_example(on, servers):
    shell = with_launchers(on("a100-pcie-4", RAY_USAGE_STATS_ENABLED="0"))
    outcome = shell.run(LAUNCHERS / "python", REPOSITORY / "examples/ray_pairs.py")
    assert outcome.stdout.splitlines()[-2:] == ["pass on GPUs (0, 2)", "pass on GPUs (1, 3)"]
