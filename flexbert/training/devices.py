"""Giving each rank its device, and connecting the ranks."""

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
from flexbert.system.startup import choose_device, set_nccl_defaults
from flexbert.watch import slurm

log = logging.getLogger(__name__)


def connect(config: RunConfig) -> torch.device:
    """Return this rank's device, after joining the launcher's other ranks unless the caller already has."""
    device = _device_of_this_rank(config)
    keep_compiler_caches_apart()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // local_world_size())))
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        options = config.model.options
        set_nccl_defaults(deterministic=bool(options.get("deterministic", True) or options.get("deterministic_fa2")))

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1 and not dist.is_initialized():
        if hint := peer_to_peer_hint():
            log.warning(hint)
        with phase(f"Connecting {ranks} ranks at {os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"):
            activity.mark(activity.doing)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(seconds=config.dist_timeout))
            gather(None)
    return device


def disconnect() -> None:
    """Leave the process group, if there is one."""
    if not dist.is_initialized():
        return
    if dist.get_backend() == "gloo":
        # Its threads need the GIL to free the last collective's tensors, and torch 2.7 joins them while holding it.
        # A barrier does not wait for that, and nothing else that is public does.
        time.sleep(0.1)
    dist.destroy_process_group()


def peer_to_peer_hint() -> str | None:
    """Return a warning for consumer GPUs, on which the first collective can hang."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if "GeForce" in name and "NCCL_P2P_DISABLE" not in os.environ:
        return f"Peer-to-peer transfers can hang on consumer GPUs such as the {name}. Set NCCL_P2P_DISABLE=1."
    return None


def _device_of_this_rank(config: RunConfig) -> torch.device:
    try:
        device = choose_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cpu" and not config.device and slurm.gpus_on_this_node():
            raise UserError(
                f"This job has {slurm.gpus_on_this_node()} GPUs on {socket.gethostname()}, but torch finds none. "
                "Check the node's driver, and that srun asks for them with --gpus-per-node. To train on CPUs anyway, "
                "set device: cpu."
            )
    except UserError as error:
        if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            raise
        # The job has run before, so it is this node that is broken, and a requeue can leave it out.
        slurm.blame([int(os.environ.get("RANK", 0))])
        raise FlexBertError(str(error)) from None
    return device
