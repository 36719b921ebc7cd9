"""Choosing a run's kernels before its first step, and checking compiled blocks against their eager forms."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert.errors import FlexBertError, UserError
from flexbert.kernels.autotune import autotune_kernels
from flexbert.kernels.packing import Packing
from flexbert.kernels.trials import TOLERANCES, distance
from flexbert.model.encoder import FlexBertModel, encoders_in
from flexbert.model.parts import Block, Context
from flexbert.system.progress import phase
from flexbert.system.ranks import fail_together, gather, world_size
from flexbert.tasks.task import Learner
from flexbert.training.memory import GPU_MICROBATCH_TOKENS
from flexbert.training.resolve import ResolvedRun

_TOKENS_BEFORE_THE_SEARCH = 32_768  # enough to fill a GPU, where the microbatch's size is yet to be found


def resolve_kernels(run: ResolvedRun, learner: Learner, device: torch.device) -> dict[str, Any]:
    """Autotune the model's kernels, and return the choice for its checkpoints. Call it on all ranks."""
    config, encoder = run.config, getattr(learner.model, "bert", None)
    if not isinstance(encoder, FlexBertModel):
        return {}
    if encoder.config.cuda_graphs and (config.fsdp_config or encoder.is_compiled or encoder.gradient_checkpointing):
        raise UserError(
            "model_config.cuda_graphs cannot be combined with fsdp_config, compile_model, compile_config or "
            "gradient_checkpointing. Turn it off, or them."
        )
    max_seq_len, last = run.plan.phase.order.max_seq_len, run.start.continued
    kept = last.saved.kernels if last and last.saved else {}
    outcome = autotune_kernels(
        *(encoder.config, device, learner.dtype, _typical_microbatch_lengths(run)),
        gather=gather,
        kept=kept if kept.get("max_seq_len") == max_seq_len else None,
    )
    for each in encoders_in(learner.model):
        each.use_kernels(outcome.kernels, device)

    if encoder.is_compiled:
        with phase("Compiling the blocks, and checking them"):
            with torch.autocast(device.type, learner.dtype, enabled=learner.dtype != torch.float32):
                fault = compiled_fault(encoder)
            advice = "Set compile_model: false, and remove compile_config."
            fail_together(FlexBertError(f"Compiled, {fault}. {advice}") if fault else None)
    return outcome.choice | {"max_seq_len": max_seq_len}


def _typical_microbatch_lengths(run: ResolvedRun) -> list[int]:
    """Return the document lengths of about one microbatch of the next step, the same on every rank."""
    lengths = run.plan.samples(run.start.step + 1)["length"].astype(np.int64)
    lengths = np.random.default_rng(0).permutation(lengths)  # a mixture's come source after source
    size, max_seq_len = run.config.device_train_microbatch_size, run.plan.phase.order.max_seq_len
    tokens = _TOKENS_BEFORE_THE_SEARCH if size == "auto" else min(size * max_seq_len, GPU_MICROBATCH_TOKENS)
    tokens = min(tokens, lengths.sum() / world_size())
    return lengths[: max(1, np.count_nonzero(lengths.cumsum() <= tokens))].tolist() or [max_seq_len]


def compiled_fault(encoder: FlexBertModel) -> str | None:
    """Compare each compiled block with its eager form, and describe the first that differs, if any.

    Call it under the run's autocast. It leaves the gradients, the mode and the random state as they were.
    """
    device, was_training = encoder.embeddings.tok_embeddings.weight.device, encoder.training
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # These are the graphs that training will use. Only where the compiler draws masks of its own must the
        # comparison do without dropout.
        try:
            fault = _find_compiled_mismatch(encoder.train(), device) and _find_compiled_mismatch(encoder.eval(), device)
        except RuntimeError as error:  # as where a kernel runs eagerly but does not compile, like varlen on ROCm
            fault = f"the blocks fail with {type(error).__name__}: {str(error).strip()[:600]}"
    encoder.train(was_training)
    return fault


def _find_compiled_mismatch(encoder: FlexBertModel, device: torch.device) -> str | None:
    """Run each block compiled and eagerly on random input, and describe the first mismatch. None if all agree."""
    config, kernels = encoder.config, encoder.kernels()
    longest = max(config.sliding_window, 64) + 67
    if config.embedding_layer == "absolute_pos":
        longest = min(longest, config.max_position_embeddings)
    packing = Packing.of_lengths([longest, 1, 1 + longest // 5]).to(device).with_spans()
    input_ids = torch.randint(config.vocab_size, packing.position_ids.shape, device=device)
    inputs: list[Tensor | None] = [encoder.embeddings(input_ids, None, packing, kernels), None]
    rows = torch.arange(0, len(input_ids), 3, dtype=torch.int32, device=device)

    for number, (block, table) in enumerate(zip(encoder.blocks, encoder.rope_tables(longest, device), strict=True)):
        drops_rows = block is encoder.blocks[-1] and encoder.can_drop_rows(input_ids)
        context = Context(kernels, packing, table, rows if drops_rows else None)
        found = _run_forward_backward(block, inputs, context)[1]
        with torch.compiler.set_stance("force_eager"):
            inputs, expected = _run_forward_backward(block, inputs, context)
        error = distance(found, expected)
        if error > 3 * TOLERANCES[kernels.dtype]:
            return f"block {number} is {error:.2g} away from its eager form"
    return None


def _run_forward_backward(
    block: Block, inputs: list[Tensor | None], context: Context
) -> tuple[list[Tensor | None], list[Tensor]]:
    """Run the block forward and backward. Return its outputs, and the outputs and gradients to compare."""
    torch.default_generator.manual_seed(0)
    if context.packing.position_ids.is_cuda:
        torch.cuda.manual_seed(0)
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = list(block(*leaves, context))
    results = [x for x in outputs if x is not None]
    trainable = [x for x in (*leaves, *block.parameters()) if x is not None and x.requires_grad]
    grads = torch.autograd.grad(results, trainable, [torch.randn_like(x) for x in results])
    return outputs, [*(x.detach() for x in results), *grads]
