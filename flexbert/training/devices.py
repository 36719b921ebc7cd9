"""Choose this rank's device, and connect to the other ranks."""

import logging
import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from flexbert.config.run import RunConfig
from flexbert.errors import FlexBertError, UserError
from flexbert.kernels.cpu import keep_freed_memory
from flexbert.system.node import keep_compiler_caches_apart
from flexbert.system.processes import usable_cores
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import gather, local_world_size
from flexbert.watch import slurm

log = logging.getLogger(__name__)


def connect(config: RunConfig) -> torch.device:
    """Take this rank's device, and join the launcher's other ranks unless the caller already has."""
    if config.device == "gpu" and not torch.cuda.is_available():
        raise UserError("device is gpu, but torch finds no CUDA device. Check the driver, or remove the key.")
    if not config.device and not torch.cuda.is_available() and slurm.gpus_on_this_node():
        raise _no_gpu()
    keep_compiler_caches_apart()
    kind = config.device or ("gpu" if torch.cuda.is_available() else "cpu")
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if kind == "gpu" else kind)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // local_world_size())))
    if kind == "cpu":
        keep_freed_memory()
    elif kind == "gpu":
        torch.cuda.set_device(device)
        check_torch_fits_the_card(device)
        torch.set_float32_matmul_precision("high")  # TF32, as upstream has it
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1 and not dist.is_initialized():
        if hint := peer_to_peer_hint():
            log.warning(hint)
        with phase(f"Connecting {ranks} ranks at {os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"):
            activity.mark(activity.doing)
            dist.init_process_group("nccl" if kind == "gpu" else "gloo", timeout=timedelta(seconds=config.dist_timeout))
            gather(None)
    return device


def check_torch_fits_the_card(device: torch.device) -> None:
    """A build for older cards finds this one, and fails only at its first kernel."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, only for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build that has; Blackwell needs one for CUDA 12.8 "
            "or later. `make setup` does, and so does `uv pip install --overrides torch-overrides.txt .`"
        ) from None


def _no_gpu() -> FlexBertError:
    """In a job that has run before, it is this node that is broken, and a requeue can leave it out."""
    problem = f"This job has {slurm.gpus_on_this_node()} GPUs on {socket.gethostname()}, but torch finds none"
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        slurm.blame([int(os.environ.get("RANK", 0))])
        return FlexBertError(f"{problem}. Check the node's driver.")
    return UserError(
        f"{problem}. Check the driver, that torch is a build for these cards, and that srun asks for them with "
        "--gpus-per-node. To train on CPUs anyway, set device: cpu."
    )


def disconnect() -> None:
    if not dist.is_initialized():
        return
    if dist.get_backend() == "gloo":
        # Its threads need the GIL to free the last collective's tensors, and torch 2.7 joins them while holding it.
        # A barrier does not wait for that, and nothing else that is public does.
        time.sleep(0.1)
    dist.destroy_process_group()


def peer_to_peer_hint() -> str | None:
    """Said before the first collective, because that is where these cards hang."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if "GeForce" in card and "NCCL_P2P_DISABLE" not in os.environ:
        return f"Peer-to-peer transfers can hang on consumer cards such as the {card}. Set NCCL_P2P_DISABLE=1."
    return None
