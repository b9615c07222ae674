"""The child process in which all CUDA work happens."""

import ctypes
import gc
from contextlib import suppress
from importlib import metadata

from gputopo import child
from gputopo.bandwidth.protocol import MissingLibrary, WorkerJob, first_line

_NVRTC_WHEELS = {"cupy-cuda12x": "nvidia-cuda-nvrtc-cu12", "cupy-cuda13x": "nvidia-cuda-nvrtc"}


def _work(job: WorkerJob, send: child.Send) -> None:
    gc.disable()  # importing CuPy makes many objects and no garbage
    try:
        _load_wheel_libraries()
        from gputopo.bandwidth.engine.session import Session
    except Exception as error:  # a broken CuPy raises more than ImportError
        send(MissingLibrary(library="CuPy", detail=first_line(error)))
    else:
        gc.freeze()
        gc.enable()
        Session(job, send).run()


def _load_wheel_libraries() -> None:
    """CuPy 13 looks for NVRTC only in a toolkit. CuPy 14 looks in NVIDIA's wheels too."""
    for cupy_wheel, nvrtc_wheel in _NVRTC_WHEELS.items():
        with suppress(metadata.PackageNotFoundError, OSError):
            if metadata.version(cupy_wheel).startswith("13."):
                for file in metadata.files(nvrtc_wheel) or ():
                    if file.name.startswith(("libnvrtc.so.", "libnvrtc-builtins.so.")):
                        ctypes.CDLL(str(file.locate()))


if __name__ == "__main__":
    child.serve(WorkerJob, _work)
