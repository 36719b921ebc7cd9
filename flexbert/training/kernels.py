"""Settling a run's kernels before its first step: the race at its own shapes, and the check of what was compiled."""

from typing import Any

import numpy as np
import torch

from flexbert.config.run import RunConfig
from flexbert.errors import FlexBertError, UserError
from flexbert.kernels.race import race_kernels
from flexbert.model.compile_check import compiled_fault
from flexbert.model.encoder import FlexBertModel
from flexbert.objectives.objective import Learner
from flexbert.system.progress import phase
from flexbert.system.ranks import fail_together, gather, world_size
from flexbert.training.run_plan import RunPlan

_TOKENS_BEFORE_THE_SEARCH = 32_768  # enough to fill a card, where the microbatch's size is yet to be found


def settle_kernels(config: RunConfig, run_plan: RunPlan, learner: Learner, device: torch.device) -> dict[str, Any]:
    """A collective. Returns the choice, for the checkpoints."""
    encoder = getattr(learner.model, "bert", None)
    if not isinstance(encoder, FlexBertModel):
        return {}
    if encoder.config.cuda_graphs and (config.fsdp_config or encoder.is_compiled or encoder.gradient_checkpointing):
        raise UserError(
            "model_config.cuda_graphs goes with none of fsdp_config, compile_model, compile_config and "
            "gradient_checkpointing. Turn it off, or them."
        )
    max_seq_len, last = run_plan.plan.phase.order.max_seq_len, run_plan.start.continued
    kept = last.flexbert_state.get("kernels", {}) if last else {}
    outcome = race_kernels(
        *(encoder.config, device, learner.dtype, _first_microbatch(config, run_plan)),
        gather=gather,
        kept=kept if kept.get("max_seq_len") == max_seq_len else None,
    )
    encoder.use_kernels(outcome.kernels, device)

    if encoder.is_compiled:
        with phase("Compiling the blocks, and checking them"):
            with torch.autocast(device.type, learner.dtype, enabled=learner.dtype != torch.float32):
                fault = compiled_fault(encoder)
            advice = "Set compile_model: false, and remove compile_config."
            fail_together(FlexBertError(f"Compiled, {fault}. {advice}") if fault else None)
    return outcome.choice | {"max_seq_len": max_seq_len}


def _first_microbatch(config: RunConfig, run_plan: RunPlan) -> list[int]:
    """The lengths of about as many of the next step's documents, the same on every rank."""
    lengths = run_plan.plan.samples(run_plan.start.step + 1)["length"].astype(np.int64)
    lengths = np.random.default_rng(0).permutation(lengths)  # a mixture's come source after source
    size, max_seq_len = config.device_train_microbatch_size, run_plan.plan.phase.order.max_seq_len
    tokens = min(lengths.sum() / world_size(), _TOKENS_BEFORE_THE_SEARCH if size == "auto" else size * max_seq_len)
    return lengths[: max(1, np.count_nonzero(lengths.cumsum() <= tokens))].tolist() or [max_seq_len]
