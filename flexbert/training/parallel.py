"""Connecting the ranks, and spreading the model over them: a copy on each with DDP, or shards with FSDP."""

import logging
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from flexbert.config.optimization import FSDPOptions
from flexbert.config.run import RunConfig
from flexbert.data.batch import Microbatch
from flexbert.errors import FlexBertError, UserError
from flexbert.kernels.cpu import keep_freed_memory
from flexbert.model.encoder import encoders_in
from flexbert.system.node import keep_compiler_caches_apart
from flexbert.system.processes import usable_cores
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import gather, local_world_size, world_size
from flexbert.system.startup import choose_device, set_nccl_defaults
from flexbert.tasks.task import Learner
from flexbert.training.memory import DryRun, release_memory
from flexbert.watch import slurm

log = logging.getLogger(__name__)

_DTYPES = {torch.float32: ("fp32", "float32"), torch.bfloat16: ("bf16", "bfloat16", "amp_bf16")}


def connect(config: RunConfig) -> torch.device:
    """Set up this rank's threads and device, join the process group unless there is one, and return the device."""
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
    """Return a warning on a GeForce GPU without NCCL_P2P_DISABLE, where collectives can hang; else None."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if "GeForce" in name and "NCCL_P2P_DISABLE" not in os.environ:
        return f"Peer-to-peer transfers can hang on consumer GPUs such as the {name}. Set NCCL_P2P_DISABLE=1."
    return None


def _device_of_this_rank(config: RunConfig) -> torch.device:
    """Return this rank's device. Raise if Slurm gave the job GPUs and torch finds none, unless `device` is set."""
    try:
        device = choose_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cpu" and not config.device and slurm.gpus_on_this_node():
            raise UserError(
                f"This job has {slurm.gpus_on_this_node()} GPUs on {socket.gethostname()}, but torch finds none. "
                "Check the node's driver, and that srun asks for them with --gpus-per-node. To train on CPUs anyway, "
                "set device: cpu."
            )
    except UserError as error:
        if not slurm.is_requeued():
            raise
        # The job has run before, so it is this node that is broken, and a requeue can leave it out.
        slurm.blame([int(os.environ.get("RANK", 0))])
        raise FlexBertError(str(error)) from None
    return device


class Parallel:
    """The learner, wrapped for this job's ranks. Call it with a microbatch, inside `training` or `evaluating`.

    Args:
        config: The run's config, whose `fsdp_config` chooses between DDP and FSDP.
        learner: The model with its task, already on the device.
        device: This rank's device.
        dry_run: Warms the model up, and finds out whether it has unused parameters.
    """

    def __init__(self, config: RunConfig, learner: Learner, device: torch.device, dry_run: DryRun) -> None:
        self.learner, self.device = learner, device
        self.module: Any = learner
        self._offloads = bool(config.fsdp_config and config.fsdp_config.activation_cpu_offload)
        self._sharded: list[Any] = []
        self._is_reducing = False
        with phase("Warming up"):
            has_unused = dry_run.warm_up(learner)
            if world_size() == 1:
                return
            if device.type == "cuda":
                release_memory()
            if config.fsdp_config and config.fsdp_config.sharding_strategy != "NO_SHARD":
                self._sharded = _shard(learner, config.fsdp_config, config.reduce_dtype, device)
                return
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # torch 2.7 lacks its successor
            options: Any = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
            self.module = DistributedDataParallel(learner, find_unused_parameters=has_unused, **options)
            if config.reduce_dtype == "bf16":
                self.module.register_comm_hook(None, _reduce_in_bf16)
            # After its first backward pass DDP regroups its buckets, which changes the order of its sums.
            # Were that pass a real step, a resume would not be exact.
            dry_run.warm_up(self.module)

    def __call__(self, batch: Microbatch, function: Callable[..., Any] | None = None) -> Any:
        """Return `function(model, batch)`; by default, the task's metrics."""
        result = self.module(batch, self.device, function)
        self._is_reducing = torch.is_grad_enabled() and getattr(self.module, "require_backward_grad_sync", False)
        return result

    @property
    def can_restart_step(self) -> bool:
        """Whether this rank can redo its forward and backward passes of this step, as after running out of memory.

        It can as long as it has exchanged nothing with them: under DDP, that is until the step's last backward pass.
        A plug-in, or a task whose microbatches depend on each other, may have collectives of its own.
        """
        task = self.learner.task
        may_communicate = task.couples_microbatches or not type(task).__module__.startswith("flexbert.")
        return world_size() == 1 or not (self._sharded or self._is_reducing or may_communicate)

    @contextmanager
    def training(self, reduces_gradients: bool) -> Iterator[None]:
        """Return a context for one microbatch's forward pass: train mode, DDP's `no_sync` and CPU offload.

        Args:
            reduces_gradients: True for a step's last microbatch. FSDP reduces after every one, to save memory.
        """
        self._is_reducing = False
        if not (self.learner.training and self.learner.model.training):
            self.learner.train()
        with ExitStack() as stack:
            if isinstance(self.module, DistributedDataParallel) and not reduces_gradients:
                stack.enter_context(self.module.no_sync())
            if self._offloads:
                stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=self.device.type == "cuda"))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enclose forward passes that run in eval mode, without gradients."""
        self.learner.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in self._sharded:  # some would keep their gathered weights until a backward pass
                module.reshard()


def mesh_shape(options: FSDPOptions) -> tuple[int, int]:
    """Return the number of replicas and of shards in each, or raise an error if they do not fit the job's ranks."""
    replicas, shards = options.data_parallel_replicate_degree or 1, options.shards(world_size())
    if replicas < 1:
        replicas = world_size() // shards
    if replicas * shards != world_size() and options.sharding_strategy != "NO_SHARD":
        raise UserError(
            f"fsdp_config asks for {replicas} replicas of {shards} shards, but there are {world_size()} ranks. "
            "Change data_parallel_replicate_degree or data_parallel_shard_degree."
        )
    return replicas, shards


def _reduce_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """All-reduce a DDP bucket in bf16. It wraps torch's hook, which DDP refuses by name on a build without NCCL."""
    return bf16_compress_hook(group, bucket)


def _shard(learner: Learner, options: FSDPOptions, reduce_dtype: str, device: torch.device) -> list[nn.Module]:
    """Apply FSDP to each block, and to the rest as one more unit that stays in fp32. Return the sharded modules."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    replicas, shards = mesh_shape(options)
    shape, names = ((replicas, shards), ("replicate", "shard")) if replicas > 1 else ((shards,), ("shard",))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    weights = torch.float32 if options.mixed_precision == "FULL" else learner.dtype
    gradients = learner.dtype if options.mixed_precision == "PURE" else torch.float32
    if isinstance(options.mixed_precision, dict) and learner.dtype != torch.float32:
        weights, gradients = (_dtype(options.mixed_precision.get(key)) for key in ("param_dtype", "reduce_dtype"))
    if reduce_dtype == "bf16":
        gradients = torch.bfloat16
    policy = MixedPrecisionPolicy(weights, gradients, cast_forward_inputs=False)
    reshards = options.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")
    blocks = next((list(each) for each in learner.model.modules() if isinstance(each, nn.ModuleList)), [])
    blocks += [block for added in encoders_in(learner.model)[1:] for block in added.blocks]
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
    fully_shard(learner, mesh=mesh)
    log.info(f"The model is sharded over {shards} ranks.")
    return [*blocks, learner]


def _dtype(name: str | None) -> torch.dtype:
    """Return the torch dtype for a name in `fsdp_config.mixed_precision`. None means fp32."""
    return next((dtype for dtype, names in _DTYPES.items() if (name or "fp32") in names), torch.float16)
