"""Collectives over the ranks, and helpers for tensors that are sharded among them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from flexbert.errors import FlexBertError, explain
from flexbert.system.progress import WAITING, activity

Result = TypeVar("Result")


def rank() -> int:
    """Return this process's global rank, or 0 if there is no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """Return the number of ranks, or 1 if there is no process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def local_world_size() -> int:
    """Return the number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def sum_over_ranks(values: Tensor) -> Tensor:
    """Replace `values` by their sum over the ranks, and return them. Call it on all ranks."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def gather(value: Result) -> list[Result]:
    """Return the list of every rank's value. Call it on all ranks."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def fail_together(error: FlexBertError | None) -> None:
    """If any rank passes an error, raise that of the lowest such rank on all of them. Call it on all ranks."""
    for reported in filter(None, gather(error)):
        raise reported


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0, and return its result or raise its error on every rank. Call it on all ranks."""
    outcome: list = [None, None]  # the result, and the error
    if rank() == 0:
        try:
            outcome[0] = work()
        except FlexBertError as error:
            outcome[1] = explain(error)  # here, since the other ranks do not get an error's causes
    activity.mark(WAITING)
    if world_size() > 1:
        dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def is_sharded(tensor: Any) -> bool:
    """Return whether `tensor` is a DTensor, as FSDP makes of each parameter."""
    return hasattr(tensor, "to_local")  # a DTensor, whose module is slow to import


def local(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, or the tensor if it is not sharded. Use it under `no_grad`."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def copies_of(tensor: Any) -> int:
    """Return the number of ranks that hold each of the tensor's elements."""
    return world_size() // tensor.device_mesh.size(-1) if is_sharded(tensor) else world_size()


def placed_like(whole: Tensor, other: Any) -> Tensor:
    """Return a copy of `whole` with the device and sharding of `other`. Every rank must pass the same values."""
    whole = whole.to(other.device, copy=True)
    if not is_sharded(other):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, other.device_mesh, other.placements, src_data_rank=None)
