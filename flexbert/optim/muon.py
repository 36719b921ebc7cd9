"""Muon (Jordan et al., 2024) and NorMuon (Li et al., 2025) for the blocks' matrices, and StableAdamW for the rest.

Matrices of one shape are stacked, and each rank orthogonalizes a share of the stack.

A weight's `parts` are the row counts of the matrices fused in it, such as Q, K and V. Each is orthogonalized alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from flexbert.optim.adamw import StableAdamW, not_cancelled
from flexbert.optim.groups import decay_groups, parameter_roles
from flexbert.registry import register
from flexbert.system.ranks import is_sharded, local, rank, sum_over_ranks, world_size

Parts = tuple[int, ...]  # the number of rows of each matrix in a fused weight, such as Q, K and V

UPDATE_RMS = 0.2  # about AdamW's, so that its rates and decay carry over (Liu et al., 2025)


class Muon(StableAdamW):
    """Orthogonalized Nesterov momentum for the matrices in `parts`, and StableAdamW for the other parameters."""

    takes_over_from: tuple[str, ...] = ("StableAdamW",)  # its first moment serves as the momentum

    def __init__(
        self,
        parameters: Iterable[Any],
        parts: Mapping[Tensor, Parts],
        momentum: float = 0.95,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(parameters, **options)
        self.parts = parts
        self.dtype = dtype or _fast_dtype(self.device)
        for group in (self.defaults, *self.param_groups):
            group["momentum"] = momentum

    @torch.no_grad()
    def step(self, closure: None = None, *, cancel: Tensor | None = None) -> None:  # type: ignore[override]
        """Update the blocks' matrices by Muon, and the rest by StableAdamW. If `cancel` is true, change nothing."""
        stacks: dict[tuple[Parts, int, float], dict[Tensor, Any]] = defaultdict(dict)
        for group in self.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            others = [parameter for parameter in trained if parameter not in self.parts]
            if others:
                self._step_group(group, others, not_cancelled(cancel, others[0].device))
            for matrix in (parameter for parameter in trained if parameter in self.parts):
                stacks[self.parts[matrix], matrix.shape[1], group["momentum"]][matrix] = group
        for (parts, _, momentum), groups in stacks.items():
            self._step_stack(groups, parts, momentum, cancel)

    def _step_stack(self, groups: dict[Tensor, Any], parts: Parts, momentum: float, cancel: Tensor | None) -> None:
        """Apply one Muon step to same-shaped matrices as a batch. `groups` maps each to its parameter group."""
        matrices = list(groups)
        applied = not_cancelled(cancel, matrices[0].device)
        gradients = torch.stack([local(matrix.grad) for matrix in matrices]).where(applied, 0)  # [stack, rows, columns]
        stored = [self._momentum(matrix) for matrix in matrices]
        means = torch.stack(stored).lerp_(gradients, (1 - momentum) * applied)
        torch._foreach_copy_(stored, means.unbind())
        directions = gradients.lerp_(means, momentum).to(self.dtype)

        if is_sharded(matrices[0]):
            updates = _orthogonalize_shards(directions, parts, _shard_group(matrices[0]))
        else:
            updates = _orthogonalize_copies(directions, parts)
        updates = self._rescale(updates.to(means.dtype), matrices, parts, applied)

        weights, steps = list(map(local, matrices)), updates.unbind()
        decays = [self.decay(group) for group in groups.values()]
        if any(decays):
            torch._foreach_add_(steps, torch._foreach_mul(weights, decays))
        torch._foreach_mul_(steps, [group["lr"] for group in groups.values()])
        updates.mul_(applied)
        torch._foreach_sub_(weights, steps)

    def _momentum(self, matrix: Tensor) -> Tensor:
        """Return this rank's shard of the matrix's momentum. Create it if need be, and drop any Adam second moment."""
        state = self.state[matrix]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(matrix)
        state.pop("exp_avg_sq", None)  # after a switch from StableAdamW
        return local(state["exp_avg"])

    def _rescale(self, updates: Tensor, matrices: list[Tensor], parts: Parts, applied: Tensor) -> Tensor:
        """Return the orthogonalized updates as they are. NorMuon overrides this to normalize each row."""
        return updates


class NorMuon(Muon):
    """Muon that also divides each neuron's update by its running RMS, so that all neurons learn alike."""

    takes_over_from = ("Muon", "StableAdamW")
    BETA = 0.95

    def _rescale(self, updates: Tensor, matrices: list[Tensor], parts: Parts, applied: Tensor) -> Tensor:
        """Divide each row of the updates by its running RMS, and scale each fused matrix to `UPDATE_RMS`.

        Every rank keeps the running RMS of all rows, even under FSDP.
        """
        squares = updates.new_zeros(len(matrices), sum(parts))  # [stack, rows]
        own = _own_rows(matrices[0])
        squares[:, own] = updates.square().mean(2)
        if is_sharded(matrices[0]):
            dist.all_reduce(squares, group=_shard_group(matrices[0]))
        stored = [self._row_squares(matrix) for matrix in matrices]
        running = torch.stack(stored).lerp_(squares, (1 - self.BETA) * applied)
        torch._foreach_copy_(stored, running.unbind())

        factors = 1 / (running.sqrt() + 1e-10)
        for factor, square in zip(factors.split(parts, 1), squares.split(parts, 1), strict=True):
            factor *= UPDATE_RMS / ((factor.square() * square).mean(1, keepdim=True).sqrt() + 1e-10)
        return updates.mul_(factors[:, own, None])

    def _row_squares(self, matrix: Tensor) -> Tensor:
        """Return the running mean square of each row's update, for all rows of the matrix. It starts at zero."""
        state = self.state[matrix]
        if "row_squares" not in state:
            state["row_squares"] = local(matrix).new_zeros(len(matrix))
        return state["row_squares"]


def newton_schulz(matrices: Tensor) -> Tensor:
    """Return [stack, rows, columns] matrices with their singular values near 1, by five Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = F.normalize(matrices.mT if is_tall else matrices, dim=(1, 2), eps=1e-12)  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


def orthogonalize(stack: Tensor, parts: Parts) -> Tensor:
    """Orthogonalize a [stack, rows, columns] batch, and scale it to an RMS of about `UPDATE_RMS`.

    `parts` are the row counts of the fused matrices, such as Q, K and V, each of which is treated separately.
    """
    if len(parts) > 1 and len(set(parts)) == 1:  # equal parts can share the matmuls
        return orthogonalize(stack.reshape(-1, parts[0], stack.shape[2]), parts[:1]).view(stack.shape)
    scaled = [newton_schulz(part) * (UPDATE_RMS * math.sqrt(max(part.shape[1:]))) for part in stack.split(parts, 1)]
    return torch.cat(scaled, 1).contiguous()


def _orthogonalize_copies(stack: Tensor, parts: Parts) -> Tensor:
    """Orthogonalize a stack that is replicated, as in DDP. Each rank does some, and an all-reduce joins them."""
    updates, share = torch.zeros_like(stack), slice(rank(), None, world_size())
    if rank() < len(stack):
        updates[share] = orthogonalize(stack[share], parts)
    return sum_over_ranks(updates)


def _orthogonalize_shards(stack: Tensor, parts: Parts, group: Any) -> Tensor:
    """Orthogonalize a stack that FSDP shards by rows, and return this rank's rows. Call it on all of `group`.

    An all-to-all gives each rank some whole matrices, and another returns the results.
    """
    (count, own_rows, _), rows, ranks = stack.shape, sum(parts), group.size()
    share, height = math.ceil(count / ranks), math.ceil(rows / ranks)

    def all_to_all(sent: Tensor) -> Tensor:
        received = sent.new_empty(sent.shape)  # [ranks, share, height, columns]
        dist.all_to_all_single(received, sent.contiguous(), group=group)
        return received

    padded = F.pad(stack, (0, 0, 0, height - own_rows, 0, ranks * share - count))
    whole = all_to_all(padded.unflatten(0, (ranks, share))).transpose(0, 1).flatten(1, 2)[:, :rows]
    updates = F.pad(orthogonalize(whole, parts), (0, 0, 0, ranks * height - rows))
    return all_to_all(updates.unflatten(1, (ranks, height)).transpose(0, 1)).flatten(0, 1)[:count, :own_rows]


def _shard_group(matrix: Any) -> Any:
    """Return the process group over which FSDP shards this DTensor: its mesh's last dimension."""
    return matrix.device_mesh.get_group(matrix.device_mesh.ndim - 1)


def _own_rows(matrix: Tensor) -> slice:
    """Return the rows of `matrix` that this rank holds under FSDP, or all if it is not sharded."""
    if not is_sharded(matrix):
        return slice(None)
    group = _shard_group(matrix)
    height = math.ceil(len(matrix) / group.size())
    return slice(group.rank() * height, (group.rank() + 1) * height)


def _fast_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for Newton-Schulz: bf16 on a GPU that supports it natively, or else fp32."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def block_matrices(model: nn.Module) -> dict[Tensor, Parts]:
    """Return the blocks' weight matrices, each with the row counts of what it fuses: Q, K and V, or a GLU's two."""
    named, roles = dict(model.named_parameters()), parameter_roles(model)

    def parts(name: str, rows: int, width: int) -> Parts:
        """Return the row counts of the matrices that are fused in the weight `name`."""
        if name.endswith(".Wqkvff.weight"):
            return (width,) * 3 + ((rows - 3 * width) // 2,) * 2
        if name.endswith(".Wqkv.weight"):
            return (rows // 3,) * 3
        if name.endswith(".Wi.weight") and rows == 2 * named[name.replace(".Wi.", ".Wo.")].shape[1]:
            return (rows // 2,) * 2
        return (rows,)

    return {
        each: parts(name, *each.shape) for name, each in named.items() if roles[each] == "matrix" and each.ndim == 2
    }


def _register(name: str, optimizer: type[Muon]) -> None:
    """Register `optimizer` under `name` for configs, with the blocks' matrices as those that it orthogonalizes."""

    @register("optimizer", name)
    def build(model: nn.Module, filter_bias_norm_wd: bool, deterministic: bool, **options: Any) -> Muon:
        return optimizer(decay_groups(model.parameters(), filter_bias_norm_wd), block_matrices(model), **options)


_register("muon", Muon)
_register("normuon", NorMuon)
