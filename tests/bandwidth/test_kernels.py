"""The CUDA kernels, compiled by the real NVRTC and run on the CPU."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.sim.toolchain import KERNELS, compile_cxx, installed

pytestmark = pytest.mark.xdist_group("kernels")  # or each worker would compile them again

ARCHITECTURES = (70, 75, 80, 86, 89, 90, 100, 120)
# The disassembler comes from CUDA 13, which has dropped Volta.
READABLE_ARCHITECTURES = tuple(sm for sm in ARCHITECTURES if sm >= 80)
KERNEL_NAMES = re.findall(r"__global__ void (\w+)", KERNELS.read_text())
UNROLLED_LOADS = 12


@functools.cache
def cubin(sm: int) -> bytes:
    nvrtc = ctypes.CDLL(str(installed("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    program = ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer) == 0
        return buffer.raw

    source = KERNELS.read_bytes()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None) == 0
    )
    options = (ctypes.c_char_p * 1)(f"-arch=sm_{sm}".encode())
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = output("ProgramLog").decode()
    assert status == 0, log
    assert "kernels.cu" not in log, log
    return output("CUBIN")


@pytest.fixture(scope="module", params=READABLE_ARCHITECTURES, ids="sm_{}".format)
def instructions(request, tmp_path_factory) -> dict[str, list[str]]:
    """Each kernel's opcodes, with their modifiers, in order."""
    path = tmp_path_factory.mktemp("sass") / "kernels.cubin"
    path.write_bytes(cubin(request.param))
    tools = installed("nvidia/cu13/bin/cuobjdump").parent
    listing = subprocess.check_output(
        [tools / "cuobjdump", "-sass", path], env=os.environ | {"PATH": str(tools)}, text=True
    )
    opcode = r"/\*[0-9a-f]{4}\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)"
    functions = listing.split("Function : ")[1:]
    return {body.split()[0]: re.findall(opcode, body) for body in functions}


@pytest.fixture(scope="module")
def kernel_check(tmp_path_factory) -> Path:
    program = tmp_path_factory.mktemp("asan") / "kernel_check"
    source = Path(__file__).parents[1] / "sim/kernel_check.cpp"
    sanitizers = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    compile_cxx("-O1", "-g", *sanitizers, f"-I{KERNELS.parent}", source, "-o", program)
    return program


def starting_with(prefix: str | tuple[str, ...], opcodes: list[str]) -> list[str]:
    return [opcode for opcode in opcodes if opcode.startswith(prefix)]


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_kernel_compiles_without_a_warning(sm):
    assert KERNEL_NAMES
    for name in KERNEL_NAMES:
        assert f".text.{name}\0".encode() in cubin(sm)


def test_buffers_are_read_and_written_128_bits_at_a_time(instructions):
    for name in set(KERNEL_NAMES) - {"gate", "delay", "link_chain", "follow_chain"}:
        accesses = starting_with(("LDG", "STG"), instructions[name])
        assert accesses, name
        assert [opcode for opcode in accesses if ".128" not in opcode] == [], name


def test_no_kernel_spills_registers(instructions):
    for name in KERNEL_NAMES:
        assert starting_with(("LDL", "STL"), instructions[name]) == [], name


def test_the_copy_keeps_several_loads_in_flight(instructions):
    accesses = starting_with(("LDG", "STG"), instructions["copy16"])
    assert "L" * UNROLLED_LOADS in "".join(opcode[0] for opcode in accesses)


@pytest.mark.parametrize(("blocks", "threads"), [(1, 1), (1, 32), (3, 7), (28, 256), (132, 512)])
def test_kernels_are_right_and_stay_in_bounds_on_any_grid(kernel_check, blocks, threads):
    grid = blocks * threads
    unrolled = grid * UNROLLED_LOADS
    sizes = {0, 1, 1009, grid - 1, grid + 1, unrolled - grid, unrolled - 1, unrolled, unrolled + 1}
    if grid < 10_000:
        sizes |= {unrolled - grid + 1, 2 * unrolled - 1, 3 * unrolled + grid // 2}
    result = subprocess.run(
        [kernel_check, *map(str, [blocks, threads, *sizes])],
        # The leak checker needs ptrace, which many containers forbid.
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
