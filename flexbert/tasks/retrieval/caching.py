"""Gradient caching: the gradient of a loss that couples all texts of a step, with one microbatch's memory.

1. Embed every microbatch without a graph.
2. Gather the vectors of all ranks, and take the loss's gradient with respect to them.
3. Embed each microbatch again with the same dropout, and push its part of that gradient through the model.

The last microbatch keeps its graph from the first pass, so a step that fits at once is not run twice.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert.data.batch import Microbatch
from flexbert.system.ranks import gather, rank, sum_over_ranks
from flexbert.tasks.retrieval.losses import BatchLayout
from flexbert.tasks.retrieval.search import Vectors, bounds_of
from flexbert.tasks.task import TARGET_LOSSES, Step

LossTerms = Callable[[Vectors, BatchLayout, np.ndarray], Iterator[tuple[slice, Tensor]]]
"""Takes a batch and the numbers of some rows. Yields terms of those rows' losses, each for a slice of them."""


class _RepeatablePass:
    """Runs `embed`. Every call draws the random numbers that the first one drew."""

    def __init__(self, embed: Callable[[Any, Microbatch], Tensor]) -> None:
        self.embed = embed
        self.state: Tensor | None = None

    def __call__(self, model: Any, batch: Microbatch) -> Tensor:
        device = batch.inputs["input_ids"].device
        generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        if self.state is None:
            self.state = generator.get_rng_state()
        else:
            generator.set_rng_state(self.state)
        return self.embed(model, batch)


def cached_forward_backward(step: Step, embed: Callable[[Any, Microbatch], Tensor], loss_terms: LossTerms) -> None:
    """Compute this rank's gradients of a loss over the global batch. Call it on all ranks.

    Args:
        step: This rank's microbatches, and how to run them.
        embed: Returns a microbatch's vectors.
        loss_terms: The loss. It is asked for this rank's rows, and sees the vectors of all ranks.
    """
    *earlier, last = step.microbatches
    passes = [_RepeatablePass(embed) for _ in earlier]
    with torch.no_grad():
        vectors = [step.forward(batch, run) for batch, run in zip(earlier, passes, strict=True)]
    vectors.append(step.forward(last, embed, last=not earlier))

    gradients, losses = _gradients_of_vectors(step.microbatches, vectors, loss_terms)

    step.backward((vectors.pop() * gradients[-1]).sum(), 1)
    for batch, run, gradient in zip(earlier, passes, gradients, strict=False):
        step.backward((step.forward(batch, run, last=batch is earlier[-1]) * gradient).sum(), 1)
    for batch, own in zip(step.microbatches, losses, strict=True):
        step.record(batch, {"loss": own.sum() / max(1, len(own)), TARGET_LOSSES: own})


def _gradients_of_vectors(
    batches: list[Microbatch], vectors: list[Tensor], loss_terms: LossTerms
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """All-gather the embeddings, and return each microbatch's gradient at its own, and its rows' losses.

    The gradient is that of the sum of all ranks' losses. Call it on all ranks.
    """
    layouts_by_rank = gather([BatchLayout.of(batch) for batch in batches if batch.samples])  # fillers take no part
    before = [layout for layouts in layouts_by_rank[: rank()] for layout in layouts]
    first_row = sum(len(layout.candidate_counts) for layout in before)
    first_vector = sum(int(layout.vector_counts.sum()) for layout in before)
    sizes = [len(own) if batch.samples else 0 for batch, own in zip(batches, vectors, strict=True)]
    places = (first_vector + bounds_of(sizes)).tolist()

    targets = [batch.targets for batch in batches]
    losses = vectors[0].new_zeros(sum(targets))
    gradients = [torch.zeros_like(own) for own in vectors]
    if not any(layouts_by_rank):  # no rank could read its rows, as the trainer is about to report
        return gradients, losses.split(targets)

    layout = BatchLayout.joined([layout for layouts in layouts_by_rank for layout in layouts])
    bounds = bounds_of(layout.vector_counts)
    gathered = vectors[0].new_zeros(int(bounds[-1]), vectors[0].shape[1])
    for own, start, size in zip(vectors, places, sizes, strict=False):
        gathered[start : start + size] = own.detach()[:size]
    sum_over_ranks(gathered)  # an all-gather that takes shares of any size

    gathered.requires_grad_()
    gathered.grad = total = torch.zeros_like(gathered)
    for rows, term in loss_terms(Vectors(gathered, bounds), layout, first_row + np.arange(len(losses))):
        term.sum().backward()
        losses[rows] += term.detach()
    sum_over_ranks(total)  # other ranks' queries have met this rank's documents

    for gradient, start, size in zip(gradients, places, sizes, strict=False):
        gradient[:size] = total[start : start + size]
    return gradients, losses.split(targets)
