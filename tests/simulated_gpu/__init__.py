"""A simulated CUDA GPU, so that CUDA code paths can be tested on a CPU.

Tensors are ordinary ones on a real `cuda:0`, and flexbert runs unmodified. torch's own allocator, streams, autograd
threads, CUDA graphs, DDP and FSDP all run. Speed, machine code, order between streams, NCCL (gloo stands in), cuDNN
and Inductor are not simulated.

    runtime.cpp       replaces libcudart and libcuda: device memory is host memory
    aten.py           replaces each of torch's CUDA kernels by its CPU kernel
    attention.py      the attention kernels, which have no CPU kernel
    triton_launch.py  sends a Triton launch to the interpreter or to stand_ins.py
    install.py        puts all that in place as torch, Triton and flexbert are imported

To run any command on it: `python -m tests.simulated_gpu --gpu T4 python train.py config.yaml`.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig
import traceback
import zlib
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class GPU(NamedTuple):
    name: str
    capability: int
    memory_mib: int  # roughly what is left beside CUDA's context
    shared_memory_kib: int


GPUS = {
    "H100": GPU("NVIDIA H100 80GB HBM3", 90, 80_500, 227),
    "B200": GPU("NVIDIA B200", 100, 182_000, 227),
    "A100": GPU("NVIDIA A100-SXM4-40GB", 80, 40_000, 163),
    "4090": GPU("NVIDIA GeForce RTX 4090", 89, 23_600, 99),
    "T4": GPU("Tesla T4", 75, 14_900, 64),
}
KERNEL_MODES = ("interpreter", "stand-ins", "compiler")

calls = Counter()
"""How often each ATen operation and each Triton kernel has run on the GPU in this process, by name."""


def environment(gpu="H100", *, count=1, memory_mib=None, kernels="stand-ins", shapes_only=False, driver=13000):
    """Return the environment variables that give a new process simulated GPUs.

    Args:
        gpu: A key of `GPUS`, or a `GPU`.
        count: How many there are.
        memory_mib: Overrides the GPU's memory. Unless `shapes_only` is set, what is used of it is real memory.
        kernels: "interpreter" runs the real Triton kernels, slowly. "stand-ins" runs a few lines of torch for each.
            "compiler" passes each launch through Triton's real compiler and launcher, and then runs the stand-in.
        shapes_only: Allocate large tensors but do not compute them, so that a model runs at its real size.
        driver: The newest CUDA version that the driver supports, as 1000 x major + 10 x minor.
    """
    gpu = GPUS.get(gpu, gpu)
    paths = [str(HERE / "site"), str(HERE.parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "SIMULATED_GPU": gpu.name,
        "SIMULATED_GPU_CAPABILITY": str(gpu.capability),
        "SIMULATED_GPU_MEMORY_MIB": str(memory_mib or gpu.memory_mib),
        "SIMULATED_GPU_SHARED_MEMORY_KIB": str(gpu.shared_memory_kib),
        "SIMULATED_GPU_COUNT": str(count),
        "SIMULATED_GPU_DRIVER": str(driver),
        "SIMULATED_GPU_KERNELS": kernels,
        "SIMULATED_GPU_SHAPES_ONLY": "1" if shapes_only else "",
        "TRITON_LIBCUDA_PATH": str(_build().parent),
        "TRITON_INTERPRET": "0",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }


def is_active():
    return "SIMULATED_GPU" in os.environ


def is_shapes_only():
    return bool(os.environ.get("SIMULATED_GPU_SHAPES_ONLY"))


@cache
def runtime():
    """Load the stand-in for CUDA's libraries. The first call must come before torch is imported."""
    return ctypes.CDLL(str(_build()), ctypes.RTLD_GLOBAL)


@contextmanager
def record_waits():
    """Yield a list that gets an entry each time the host waits for the GPU.

    An entry is what was waited for, "event", "stream" or "device", and where in flexbert, as `file:function`.
    """
    waits = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def on_wait(kind):
        frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = (code for code in frames if "/flexbert/" in code.co_filename and "/tests/" not in code.co_filename)
        code = next(ours, None)
        place = f"{code.co_filename.rpartition('/flexbert/')[2]}:{code.co_name}" if code else "elsewhere"
        waits.append((kind.decode(), place))

    hook = ctypes.c_void_p.in_dll(runtime(), "simulated_on_wait")
    hook.value = ctypes.cast(on_wait, ctypes.c_void_p).value
    try:
        yield waits
    finally:
        hook.value = None


def _build():
    """Compile runtime.cpp against the headers in torch's and Triton's wheels, once for each version of it."""
    source = HERE / "runtime.cpp"
    library = HERE.parents[1] / "build" / f"simulated-gpu-{zlib.crc32(source.read_bytes()):08x}" / "libcuda.so.1"
    if not library.exists():
        packages = Path(sysconfig.get_path("purelib"))
        headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
        if not all(folder.is_dir() for folder in headers):
            raise RuntimeError("The simulated GPU needs torch's CUDA 13 build and Triton, on Linux.")
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_name(f"unfinished-{os.getpid()}")
        options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in headers)]
        subprocess.run(["g++", *options, source, "-o", unfinished, "-ldl"], check=True)
        unfinished.replace(library)
    return library
