"""The command that starts a job on chosen GPUs, for each launcher.

Every rank sees all of the job's GPUs, because NCCL cannot use NVLink to a GPU that is hidden.
Local rank n takes `cuda:n`.
"""

import logging
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from gputopo.errors import UsageError
from gputopo.integrations.worker import JOB_CPUS_VARIABLE
from gputopo.placement.choice import Choice
from gputopo.placement.environment import environment
from gputopo.placement.ranks import job_cpus
from gputopo.reading import Reading, ranges
from gputopo.reading.base import StrEnum
from gputopo.workload.transformer import Transformer, read_transformer

_MPI_LOCAL_RANK = "${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-$PMI_RANK}}"
_ACCELERATE_MODE = re.compile(r"--(use.(fsdp|deepspeed|megatron)|config.file)")
_TAKES_NO_VALUE = re.compile(
    r"-[mq]|--(module|no.python|quiet|debug|multi.gpu|same.network|enable.*|(dynamo.)?use.*)|.*=.*"
)


class Launcher(StrEnum):
    TORCHRUN = "torchrun"
    VLLM = "vllm"
    SGLANG = "sglang"
    MPIRUN = "mpirun"
    SRUN = "srun"
    ACCELERATE = "accelerate"
    DOCKER = "docker"


def launch_command(
    launcher: Launcher,
    reading: Reading,
    choice: Choice,
    tp: int | None,
    arguments: Sequence[str],
    is_live: bool,
) -> list[str]:
    """`arguments` are the user's script or model. Without any, they can be appended."""
    count = str(len(choice.gpus))
    # vLLM and SGLang read each entry of CUDA_VISIBLE_DEVICES as a number.
    is_server = launcher in (Launcher.VLLM, Launcher.SGLANG)
    variables = environment(reading, choice.gpus, by_index=is_server)
    env = ["env", *(f"{name}={value}" for name, value in variables.items())]
    if is_server:
        return [*env, *_server(launcher, len(choice.gpus), tp, arguments)]
    if launcher == Launcher.DOCKER:
        return [*_docker(reading, choice, variables), *arguments]
    if launcher == Launcher.ACCELERATE:
        return [*env, *_accelerate(len(choice.gpus), arguments), *arguments]
    if arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        raise UsageError(
            f"What follows -- begins with the option {arguments[0]}. Begin it with your script or "
            f"program, and add options for {launcher} to the line that `gputopo select` prints."
        )
    if launcher == Launcher.TORCHRUN:
        torchrun = ["torchrun", "--standalone", "--nproc-per-node", count]
        if not any(rank.cpus for rank in choice.ranks):
            return [*env, *torchrun, *arguments]
        python = _pinned(choice, None, '"${PYTHON_EXEC:-python3}" -u ')
        return [*env, *torchrun, "--no-python", *python, *arguments]
    if ":" in arguments:
        raise UsageError(
            f"{launcher} takes a lone : to begin a second program. Put it in a script."
        )
    if launcher == Launcher.MPIRUN:
        mpirun = ["mpirun", "-np", count, "--host", f"localhost:{count}", "--bind-to", "none"]
        return [*env, *mpirun, *_pinned(choice, _MPI_LOCAL_RANK), *arguments]
    srun = ["srun", "--nodes=1", f"--ntasks={count}", "--cpu-bind=none"]
    if reading.host:
        srun.append(f"--nodelist={_slurm_node(reading.host) if is_live else reading.host}")
    # A new job cannot ask for particular GPUs, so it must have the node to be sure of these.
    srun += ["--gpu-bind=none"] if "SLURM_JOB_ID" in os.environ else ["--exclusive"]
    # Slurm sets the variables itself as it starts a task, so ours come after it.
    return [*srun, *env, *_pinned(choice, "$SLURM_LOCALID"), *arguments]


def _docker(reading: Reading, choice: Choice, variables: dict[str, str]) -> list[str]:
    """Docker's usual 64 MiB of shared memory are too little for NCCL."""
    words = ["docker", "run", "--rm", "--shm-size=8g"]
    if cpus := job_cpus(choice.ranks):
        words.append(f"--cpuset-cpus={ranges.compress(cpus)}")
    if reading.is_amd:
        words += ["--device=/dev/kfd", "--device=/dev/dri"]
    else:
        # Without the inner quotes, Docker would end the list at its first comma.
        words += ["--gpus", f'"device={",".join(g.uuid or str(g.index) for g in choice.gpus)}"']
        if not all(gpu.uuid for gpu in choice.gpus):  # the container numbers its GPUs from 0
            inside = sorted(gpu.index for gpu in choice.gpus)
            order = ",".join(str(inside.index(gpu.index)) for gpu in choice.gpus)
            variables = variables | {"CUDA_VISIBLE_DEVICES": order}
    return [*words, *(f"--env={name}={value}" for name, value in variables.items())]


def _accelerate(count: int, arguments: Sequence[str]) -> list[str]:
    """`--gpu_ids` keeps a saved configuration from choosing other GPUs.

    `--multi_gpu` would replace FSDP, DeepSpeed or Megatron with plain data parallelism.
    """
    words = ["accelerate", "launch", "--num_machines", "1", "--num_processes", str(count)]
    options = _before_the_script(arguments)
    has_own_mode = any(map(_ACCELERATE_MODE.match, options)) or _has_a_saved_accelerate_mode()
    mode = ["--multi_gpu"] if count > 1 and not has_own_mode else []
    return [*words, "--gpu_ids", "all", *mode]


def _before_the_script(arguments: Sequence[str]) -> Iterator[str]:
    """A word that is no option is the script, unless it may be the value of the one before."""
    may_be_a_value = False
    for word in arguments:
        if not word.startswith("-") and (word.endswith(".py") or not may_be_a_value):
            return
        yield word
        may_be_a_value = word.startswith("-") and not _TAKES_NO_VALUE.fullmatch(word)


def _has_a_saved_accelerate_mode() -> bool:
    import yaml

    saved = _hugging_face_home() / "accelerate/default_config.yaml"
    with suppress(OSError, RecursionError, yaml.YAMLError, KeyError, TypeError):
        mode = yaml.load(saved.read_bytes(), yaml.BaseLoader)["distributed_type"]
        return mode in ("FSDP", "DEEPSPEED", "MEGATRON_LM")
    return False


def _hugging_face_home() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    return Path(os.path.expanduser(home))  # noqa: PTH111  # pathlib raises for an unknown user


def _slurm_node(host: str) -> str:
    """Slurm's name for this host, which its configuration may set apart from the host name."""
    if "SLURMD_NODENAME" not in os.environ:
        with suppress(OSError, subprocess.SubprocessError, IndexError):
            ask = ["scontrol", "show", "aliases", host]
            answer = subprocess.run(ask, capture_output=True, text=True, timeout=5, check=True)
            return answer.stdout.split()[0]
    return host


def _server(launcher: Launcher, count: int, tp: int | None, arguments: Sequence[str]) -> list[str]:
    """Fills in the sizes that the user's own options leave open, so that every GPU is used."""
    stated = _stated_sizes(arguments)
    replicas = stated.get("data", 1) if "--enable-dp-attention" not in arguments else 1
    tensor = stated.get("tensor") or tp or max(1, count // replicas // stated.get("pipeline", 1))
    is_open = not (tp or stated.keys() & {"tensor", "pipeline"})
    tensor = _usable_size(tensor, is_open, arguments)
    stages = stated.get("pipeline") or max(1, count // replicas // tensor)
    if tensor * stages * replicas != count or tensor != (tp or tensor):
        raise UsageError(
            f"The parallel sizes after -- do not fit {count} GPUs in groups of {tp or tensor}. "
            "Change them, or leave them out."
        )
    sizes = [] if "tensor" in stated else ["--tensor-parallel-size", str(tensor)]
    if stages > 1 and "pipeline" not in stated:
        sizes += ["--pipeline-parallel-size", str(stages)]
    begins_with_option = bool(arguments) and arguments[0].startswith("-")
    if launcher == Launcher.SGLANG:
        model_flag = [] if begins_with_option else ["--model-path"]
        return ["python3", "-m", "sglang.launch_server", *sizes, *model_flag, *arguments]
    model_words = 0 if begins_with_option else 1
    return ["vllm", "serve", *arguments[:model_words], *sizes, *arguments[model_words:]]


def _usable_size(tp: int, is_open: bool, arguments: Sequence[str]) -> int:
    """An open size falls to one that the model can use, and pipeline stages take up the rest."""
    if "--enable-dp-attention" in arguments:  # which divides the heads in another way
        return tp
    words = (word.rpartition("=")[2] for word in arguments)
    model = next(filter(None, map(_model_named, words)), None)
    if model is None:
        if tp & (tp - 1):
            logging.getLogger("gputopo").warning(
                "Few models can use a tensor-parallel size of %d, which is not a power of two. "
                "Name the model's folder to have it checked, or choose a size with --tp.",
                tp,
            )
        return tp
    if not is_open and model.why_not_split(tp):
        raise model.refusal(tp)
    return max(size for size in model.tp_sizes(tp) if tp % size == 0)


def _model_named(name: str) -> Transformer | None:
    """From its folder, or from Hugging Face's cache."""
    hub = Path(os.environ.get("HF_HUB_CACHE") or _hugging_face_home() / "hub")
    cached = hub / f"models--{name.replace('/', '--')}"
    with suppress(UsageError, OSError, ValueError):
        if name and Path(name).is_dir():
            return read_transformer(name)
        return read_transformer(cached / "snapshots" / (cached / "refs/main").read_text().strip())
    return None


def _stated_sizes(arguments: Sequence[str]) -> dict[str, int]:
    words = [part for word in arguments for part in word.replace("_", "-").split("=", 1)]
    return {
        kind: int(value)
        for flag, value in pairwise(words)
        for kind in ("tensor", "pipeline", "data")
        if re.fullmatch(rf"--{kind}-parallel-size|--?{kind[0]}p(?:-size)?", flag)
        and re.fullmatch("[1-9][0-9]{0,5}", value)
    }


def _pinned(choice: Choice, local_rank: str | None, interpreter: str = "") -> list[str]:
    """A shell that pins itself to its rank's CPUs, and then becomes the program that follows.

    The launchers' own ways to bind differ between versions, and need a file or a plugin.
    """
    steps = [f"export LOCAL_RANK={local_rank}"] if local_rank else []
    shares = {n: ranges.compress(rank.cpus) for n, rank in enumerate(choice.ranks) if rank.cpus}
    if shares:
        every = ranges.compress(cpu for rank in choice.ranks for cpu in rank.cpus or ())
        is_partial = len(shares) < len(choice.ranks)
        cases = " ".join(f"{n}) c={cpus};;" for n, cpus in shares.items())
        # The shell's own id is written ${$}, because torchrun would turn $$ into $.
        pin = "taskset -pc $c ${$} >/dev/null"
        if is_partial:
            cases, pin = f"{cases} *) c=;;", f'[ -z "$c" ] || {pin}'
        steps += [f"export {JOB_CPUS_VARIABLE}={every}", f"case $LOCAL_RANK in {cases} esac", pin]
    return ["sh", "-c", "; ".join([*steps, f'exec {interpreter}"$@"']), "sh"]
