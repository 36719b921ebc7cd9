"""Setting up a process: the settings that flexbert makes for the user, the device, and the precision.

A setting that the user has made is left alone. Importing this module does not import torch.
"""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from flexbert.errors import UserError
from flexbert.system.driver import Driver, find_driver, install_advice

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

Precision = Literal["amp_bf16", "amp_fp16", "fp32"]

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_CPU_ADVICE = "To use the CPU, set device: cpu in the config, or CUDA_VISIBLE_DEVICES= in the environment."


def set_library_defaults() -> None:
    """Set the variables that OpenMP and transformers read. Call it before they are imported, if possible."""
    if "OMP_WAIT_POLICY" not in os.environ:  # idle threads spin for long, which halves a busy machine's speed
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers downloads code when a model runs on a GPU


def set_gpu_defaults() -> None:
    """Turn on TF32 and expandable segments, without which microbatches of varying sizes fragment the memory."""
    import torch

    torch.set_float32_matmul_precision("high")
    set_by_a_call = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    if not set_by_a_call and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        # Not by the variable, which torch has read already if the caller has used the GPU.
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
        configure("expandable_segments:True")


def set_nccl_defaults(deterministic: bool) -> None:
    """If `deterministic`, turn off NCCL's NVLS algorithms, whose order of summation varies. Call it before init."""
    if deterministic:
        os.environ.setdefault("NCCL_ALGO", "^NVLS,NVLSTree")  # the second is for several nodes


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector during imports, and then freeze all objects so that it never scans them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def choose_device(kind: str | None = None, index: int = 0) -> "torch.device":
    """Return the device to work on, with flexbert's settings applied.

    Args:
        kind: `gpu`, `cpu` or `mps`. By default, a GPU if the machine has one.
        index: Which of the visible GPUs to take.

    Raises:
        UserError: If there is a GPU that this build of torch cannot use. The message names a build that can.
    """
    set_library_defaults()
    import torch

    if kind in ("cpu", "mps"):
        return torch.device(kind)
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        if kind == "gpu":
            raise UserError("device is gpu, but torch finds no CUDA device. Check the driver, or remove the key.")
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {index} has no GPU: {torch.cuda.device_count()} are visible. Start at most that many ranks "
            "on this node, or check CUDA_VISIBLE_DEVICES."
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
    except RuntimeError:  # with PYTORCH_NVML_BASED_CUDA_CHECK, an old driver shows only here
        _refuse_unusable_gpu()
        raise
    _check_torch_has_kernels(device)
    set_gpu_defaults()
    return device


def supported_precision(asked: Precision, device: "torch.device") -> Precision:
    """Return `asked`, but fp32 on any device other than CUDA, and amp_fp16 for amp_bf16 on a GPU before Ampere."""
    import torch

    if device.type != "cuda":
        return "fp32"
    if asked == "amp_bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "amp_fp16"
    return asked


def resolve_precision(asked: Precision, device: "torch.device") -> Precision:
    """Return the precision that a run trains in, and say so if that is not the configured one."""
    precision = supported_precision(asked, device)
    if precision != asked:
        log.info(f"Training in {precision}: {asked} needs a {'newer ' if device.type == 'cuda' else ''}GPU.")
    return precision


def dtype_of(precision: Precision) -> "torch.dtype":
    """Return the type that matmuls run in at this precision."""
    import torch

    return {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16, "fp32": torch.float32}[precision]


def _refuse_unusable_gpu() -> None:
    """Raise an error if the driver shows a GPU that torch has failed to find or start."""
    import torch

    driver = None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else find_driver()
    if driver and driver.error:
        raise UserError(f"NVIDIA's driver fails to start, with error {driver.error}. Check nvidia-smi. {_CPU_ADVICE}")
    if driver and driver.capabilities:
        built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        raise UserError(
            f"This machine has a GPU that torch cannot use: its driver supports CUDA {driver.cuda[0]}.{driver.cuda[1]}"
            f", and torch {torch.__version__} is built for {built_for}. {install_advice(driver)} {_CPU_ADVICE}"
        )


def _check_torch_has_kernels(device: "torch.device") -> None:
    """Raise an error if torch was not built for this GPU, which would otherwise fail at its first kernel."""
    import torch

    if not torch.version.cuda:  # ROCm names its architectures otherwise
        return
    major, minor = torch.cuda.get_device_capability(device)
    built_for = torch.cuda.get_arch_list()
    for form, their_major, their_minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        # Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later ones.
        if (int(their_major), int(their_minor)) <= (major, minor) and (form == "compute" or int(their_major) == major):
            return
    driver = find_driver()
    assert driver, "torch has just used it"
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, only for "
        f"{', '.join(built_for)}. {install_advice(Driver(driver.cuda, (10 * major + minor,)))}"
    )
