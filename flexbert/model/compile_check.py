"""Checking compiled blocks as they are compiled: each against its eager self, on the same inputs."""

import torch
from torch import Tensor

from flexbert.kernels.packing import Packing
from flexbert.kernels.trials import TOLERANCES, distance
from flexbert.model.blocks import Block
from flexbert.model.encoder import FlexBertModel
from flexbert.model.parts import Context


def compiled_fault(encoder: FlexBertModel) -> str | None:
    """Call it under the run's autocast. It leaves the gradients, the mode and the random state as they were."""
    device, was_training = encoder.embeddings.tok_embeddings.weight.device, encoder.training
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # These are the graphs that training will use. Only where the compiler draws masks of its own must the
        # comparison do without dropout.
        try:
            fault = _first_fault(encoder.train(), device) and _first_fault(encoder.eval(), device)
        except RuntimeError as error:  # as where a kernel runs eagerly but does not compile, like varlen on ROCm
            fault = f"the blocks fail with {type(error).__name__}: {str(error).strip()[:600]}"
    encoder.train(was_training)
    return fault


def _first_fault(encoder: FlexBertModel, device: torch.device) -> str | None:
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
        found = _both_passes(block, inputs, context)[1]
        with torch.compiler.set_stance("force_eager"):
            inputs, right = _both_passes(block, inputs, context)
        if (error := distance(found, right)) > 3 * TOLERANCES[kernels.dtype]:
            return f"block {number} is {error:.2g} away from its eager form"
    return None


def _both_passes(
    block: Block, inputs: list[Tensor | None], context: Context
) -> tuple[list[Tensor | None], list[Tensor]]:
    """The block's outputs as it gives them, and all that is compared."""
    torch.default_generator.manual_seed(0)
    if context.packing.position_ids.is_cuda:
        torch.cuda.manual_seed(0)
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = list(block(*leaves, context))
    results = [x for x in outputs if x is not None]
    learning = [x for x in (*leaves, *block.parameters()) if x is not None and x.requires_grad]
    grads = torch.autograd.grad(results, learning, [torch.randn_like(x) for x in results])
    return outputs, [*(x.detach() for x in results), *grads]
