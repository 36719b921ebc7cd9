"""Collectives over the ranks, and helpers for tensors that are sharded among them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from flexbert.errors import FlexBertError
from flexbert.system.progress import WAITING, activity

Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def sum_over_ranks(values: Tensor) -> Tensor:
    """A collective, in place."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def gather(value: Result) -> list[Result]:
    """A collective: every rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def fail_together(error: FlexBertError | None) -> None:
    """A collective: if any rank has an error, all of them raise the first."""
    for reported in filter(None, gather(error)):
        raise reported


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """A collective: rank 0 does the work, and all ranks get its result or its error."""
    outcome: list = [None, None]  # the result, and the error
    if rank() == 0:
        try:
            outcome[0] = work()
        except FlexBertError as error:
            outcome[1] = error
    activity.mark(WAITING)
    if world_size() > 1:
        dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")  # a DTensor, whose module is slow to import


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, for work under `no_grad`."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def copies_of(tensor: Any) -> int:
    """How many ranks hold each of its elements."""
    return world_size() // tensor.device_mesh.size(-1) if is_sharded(tensor) else world_size()


def placed_like(whole: Tensor, other: Any) -> Tensor:
    """A copy on the device of `other`, and sharded as that is. Every rank must have the whole."""
    whole = whole.to(other.device, copy=True)
    if not is_sharded(other):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, other.device_mesh, other.placements, src_data_rank=None)
