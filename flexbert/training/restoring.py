"""Putting a checkpoint's optimizer state and clock into the trainer.

Composer's own loader is not used, because it runs code from the file: by unpickling, and by
evaluating the names of algorithms.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from composer import State
from composer.core import Serializable

from flexbert.checkpoint.format import Checkpoint
from flexbert.checkpoint.start import Start
from flexbert.errors import UserError
from flexbert.training.optimizer import hyperparameters

log = logging.getLogger(__name__)


def restore(state: State, start: Start) -> None:
    checkpoint = start.checkpoint
    if checkpoint is None or start.weights_only:
        return
    _restore_optimizer(state, checkpoint, start.restart_override)
    _restore_parts(state.algorithms, dict(checkpoint.state.get("algorithms", [])))
    if start.reset_time:
        log.info(f"Starting a new stage from {checkpoint.path}, with the clock at zero")
        return

    state.timestamp.load_state_dict(checkpoint.timestamp)
    if (seed := checkpoint.state["rank_zero_seed"]) != state.rank_zero_seed:
        log.warning(f"The run keeps its seed, {seed}, although the config now says {state.rank_zero_seed}.")
        state.rank_zero_seed = seed
    _restore_parts(state.callbacks, checkpoint.state.get("callbacks", {}))
    for scaler_state in checkpoint.state.get("scaler", {}).values():
        if scaler_state and state.scaler:
            state.scaler.load_state_dict(scaler_state)
    clock = checkpoint.timestamp
    place = f"step {clock['batch']}, {clock['token']:,} tokens, epoch {clock['epoch']}"
    log.info(f"Resumed at {place}, from {checkpoint.path}")


def _restore_parts(parts: Sequence[Serializable], stored: dict[str, Any]) -> None:
    for part in parts:
        if (part_state := stored.get(type(part).__qualname__)) and part.state_dict():
            part.load_state_dict(part_state)


def _restore_optimizer(state: State, checkpoint: Checkpoint, override: bool) -> None:
    optimizer = state.optimizers[0]
    stored = checkpoint.state.get("optimizers", {})
    kind = type(optimizer).__qualname__
    if kind not in stored or len(stored[kind]["param_groups"]) != len(optimizer.param_groups):
        raise UserError(
            f"{checkpoint.path} was trained with another optimizer.name or optimizer.filter_bias_norm_wd "
            f"(it holds {', '.join(stored) or 'no optimizer'}). Change that back, or set load_weights_only: true."
        )
    configured = [hyperparameters(group) for group in optimizer.param_groups]
    state.load_optim_state({"optimizers": {kind: _copied(stored[kind])}})

    # After its own restart_override, upstream has the peak rate only in its scheduler's state.
    for scheduler in checkpoint.state.get("schedulers", {}).values():
        for group, peak in zip(optimizer.param_groups, scheduler["base_lrs"], strict=True):
            group["initial_lr"] = peak

    kept: dict[str, Any] = {}
    for group, wanted in zip(optimizer.param_groups, configured, strict=True):
        if override:
            group.update(wanted)
        kept |= {key: value for key, value in hyperparameters(group).items() if value != wanted.get(key, value)}
    if kept:
        log.warning(
            f"The optimizer keeps the checkpoint's settings, {kept}. To use the config's, "
            "start from it with load_path and restart_override: true."
        )


def _copied(value: Any) -> Any:
    """Out of the memory-mapped file, which rotation may remove."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value
