"""Replaced-token detection (ELECTRA; Clark et al., 2020), with embeddings shared as in DeBERTaV3 (He et al., 2021).

A generator, which is a shallower masked LM, fills the masked places with samples. The encoder, as the discriminator,
tells for every token whether it was replaced:

    loss = mean over masked tokens of the generator's cross-entropy
           + discriminator_weight x mean over all tokens of the encoder's binary cross-entropy

The encoder's embedding table is stop_grad(the generator's table) + a residual table. The model holds that sum, so every
reader of a checkpoint gets an ordinary encoder. The residual exists only while the optimizer steps: see `updating`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.config.run import RunConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.collate import Documents
from flexbert.data.masking import Masker
from flexbert.errors import UserError
from flexbert.kernels.cross_entropy import Totals, linear_cross_entropy
from flexbert.kernels.layers import Linear, matmul_operands
from flexbert.kernels.select import Kernels
from flexbert.model.flops import training_flops
from flexbert.model.initialization import initialize
from flexbert.registry import register
from flexbert.system.ranks import local, sum_over_ranks
from flexbert.tasks.heads import FlexBertForMaskedLM, PredictionHead
from flexbert.tasks.masked_lm import MaskedLM
from flexbert.tasks.task import TARGET_LOSSES, Metrics

BLOCK_LOGITS = 1 << 24  # the logits that are sampled from at a time, in fp32
GROUP_SIZE = 128  # the tokens in a group of the vocabulary; see `sample_tokens`


class DetectionHead(nn.Module):
    """Gives each token a logit for having been replaced."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.hidden = PredictionHead(config)
        self.output = Linear(config.hidden_size, 1, True, "final")
        initialize(self, config)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        return self.output(self.hidden(hidden, kernels)).squeeze(1).float()


@register("task", "electra")
class Electra(MaskedLM):
    """Tells which tokens a small generator has replaced. Every token is a target.

    Args:
        generator_layers: The generator's depth; by default, half the encoder's. It has the encoder's width.
        discriminator_weight: The weight of the encoder's loss, where the generator's has 1.
    """

    head_name = "encoder"  # what `export` and `load_model` give; only checkpoints hold the two modules below
    added_modules = ("generator", "detector")

    def __init__(self, generator_layers: PositiveInt | None = None, discriminator_weight: PositiveFloat = 50.0) -> None:
        super().__init__()
        self.generator_layers, self.discriminator_weight = generator_layers, discriminator_weight
        self._tokens_per_mask: Tensor | float = 1.0  # in the step's global batch

    def check_config(self, config: RunConfig) -> None:
        """Also refuse a model of transformers, and growing a smaller model."""
        if config.model.name == "hf_bert":
            raise UserError("The objective electra cannot train an hf_bert. Set model.name: flex_bert.")
        if config.init_from_checkpoint:
            raise UserError(
                "The objective electra cannot grow a model. Remove init_from_checkpoint; or grow it in a masked_lm "
                "run, and name that run in model.pretrained_checkpoint."
            )
        super().check_config(config)

    def add_layers(self, model: Any, pretrained: StoredModel | None) -> None:
        """Add the generator and the detection head, with random weights."""
        depth = self.generator_layers or max(1, model.config.num_hidden_layers // 2)
        model.generator = FlexBertForMaskedLM(model.config.replace(num_hidden_layers=depth))
        model.detector = DetectionHead(model.config)
        model.training_only = self.added_modules
        self._is_generator_new = not (pretrained and any(name.startswith("generator.") for name in pretrained.weights))

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        """Start a new generator from the encoder's embeddings, so that the residual table starts at zero."""
        if self._is_generator_new:
            for merged, shared in _embedding_tables(model):
                shared.detach().copy_(merged.detach())

    def collate(self, documents: Documents, masker: Masker | None = None) -> Arrays:
        """Return the generator's masked input, two keyed random numbers for each mask, and every token as a label."""
        masked = super().collate(documents, masker)
        places = masked["target_indices"]
        uniforms = np.stack([documents.random(stream)[places] for stream in range(2)], axis=1)
        return {
            "input_ids": masked["input_ids"],
            "masked_indices": places,
            "uniforms": (np.floor(uniforms * 2**24) / 2**24).astype(np.float32),  # rounding could give 1
            "target_indices": np.arange(len(documents.tokens), dtype=np.int32),
            "labels": documents.tokens.astype(np.int32),
        }

    def begin_step(self, batch: StepBatch, device: torch.device) -> None:
        """Count the masks of the global batch, on the device, since they are the generator's denominator."""
        masks = torch.full((), _count_masks(batch), device=device)
        self._tokens_per_mask = batch.global_tokens / sum_over_ranks(masks).clamp(min=1)

    def loss(self, model: Any, batch: Microbatch) -> Metrics:
        """Return the loss and its parts as means over all tokens.

        In training, the generator's sums are scaled so that a step's means are those over its masked tokens. In
        evaluation, `evaluate` does that.
        """
        originals, places = batch.inputs["labels"], batch.inputs["masked_indices"].long()
        generator, samples = self._generate(model, batch)
        corrupted = originals.scatter(0, places, samples.to(originals.dtype))
        is_replaced = corrupted != originals  # a sample that equals the original is not a replacement
        logits = model.detector(model.bert(corrupted, batch.packing), model.bert.kernels())
        detection_losses = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="none")

        scale = self._tokens_per_mask if self.training else 1.0
        tokens, detection_loss = len(originals), detection_losses.mean()
        metrics = {
            "loss": generator.loss * scale / tokens + self.discriminator_weight * detection_loss,
            "generator_loss": (generator.loss - generator.z_loss) * scale / tokens,
            "generator_accuracy": generator.correct * scale / tokens,
            "discriminator_loss": detection_loss,
            "discriminator_accuracy": ((logits > 0) == is_replaced).float().mean(),
            "replaced_share": is_replaced.float().mean(),
        }
        if not self.training:
            return metrics | {"masked_share": logits.new_full((), len(places) / tokens)}
        generator_losses = torch.zeros_like(logits).scatter(0, places, generator.target_losses * scale)
        return metrics | {TARGET_LOSSES: generator_losses + self.discriminator_weight * detection_losses.detach()}

    def _generate(self, model: Any, batch: Microbatch) -> tuple[Totals, Tensor]:
        """Return the generator's summed loss, and a sample for each mask. Its logits exist only a chunk at a time."""
        generator, inputs = model.generator, batch.inputs
        _follow_rope_schedule(generator, model.config)
        kernels, options = generator.bert.kernels(), generator.config.loss_kwargs
        labels = inputs["labels"].index_select(0, inputs["masked_indices"])
        samples = [torch.empty_like(labels[:0], dtype=torch.int64)]

        def chunk(logits: Tensor, rows: Tensor, *kernel_options: Any) -> Tensor:
            """Sample from a chunk of logits, before the cross-entropy kernel overwrites them."""
            size = max(1, BLOCK_LOGITS // logits.shape[1])
            real = logits[:, : len(self.tokenizer)]  # the rest only pads the table
            for block, uniforms in zip(real.split(size), inputs["uniforms"][rows].split(size), strict=True):
                samples.append(sample_tokens(block.float() * options.logit_scale, uniforms))
            return kernels.cross_entropy_chunk(logits, labels[rows], *kernel_options)

        hidden = generator.bert(inputs["input_ids"], batch.packing, rows=inputs["masked_indices"])
        totals = linear_cross_entropy(
            *matmul_operands(generator.head(hidden, kernels), generator.decoder),
            labels=torch.arange(len(labels), device=labels.device),  # so that a chunk knows its rows
            scale=options.logit_scale,
            smoothing=options.label_smoothing,
            z_weight=options.lse_square_scale,
            kernel=chunk,
        )
        return totals, torch.cat(samples)

    @contextmanager
    def updating(self, model: nn.Module) -> Iterator[None]:
        """Show the optimizer the residual in place of the encoder's table, and then add the generator's new table.

        The residual has the gradient of the sum. So weight decay shrinks the residual, and the generator's updates
        reach the encoder. A frozen table stays as it is.
        """
        tables = [(merged, shared) for merged, shared in _embedding_tables(model) if merged.grad is not None]
        pairs = [(local(merged.detach()), local(shared.detach())) for merged, shared in tables]
        for merged, shared in pairs:
            merged.sub_(shared)
        try:
            yield
        finally:
            for residual, shared in pairs:
                residual.add_(shared)

    def training_flops(self, model: Any, batch: StepBatch) -> float:
        """Return the FLOPs of the generator, the encoder and the detection head."""
        lengths, width = batch.lengths, model.config.hidden_size
        generator = training_flops(model.generator.config, lengths, _count_masks(batch))
        encoder = training_flops(model.config, lengths, 0)
        return sum(generator.values()) + sum(encoder.values()) + 6.0 * int(lengths.sum()) * width * (width + 1)

    def evaluate(self, source: Any, batches: Iterable[Microbatch], forward: Callable[..., Any]) -> dict[str, float]:
        """Return the scores on one set, with the generator's as means over its masked tokens."""
        scores = super().evaluate(source, batches, forward)
        masked_share = scores.pop("masked_share") or 1.0
        scores |= {name: scores[name] / masked_share for name in ("generator_loss", "generator_accuracy")}
        return scores | {"loss": scores["generator_loss"] + self.discriminator_weight * scores["discriminator_loss"]}


def sample_tokens(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Return a token for each row, drawn from the softmax of its logits.

    One random number picks a group of the vocabulary, and the other a token in it. Against one pass of cumulative sums
    over the whole vocabulary, that has far fewer boundaries which a rounding error can move past the random number.

    Args:
        logits: [rows, vocabulary], in fp32.
        uniforms: [rows, 2], each in [0, 1).
    """
    vocabulary = logits.shape[1]
    groups = F.pad(logits.softmax(1), (0, -vocabulary % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    group = _inverse_cdf(groups.sum(2), uniforms[:, 0])
    in_group = groups[torch.arange(len(groups), device=groups.device), group]
    return (group * GROUP_SIZE + _inverse_cdf(in_group, uniforms[:, 1])).clamp(max=vocabulary - 1)


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return, for each row, the first index at which the cumulative weight exceeds that share of the row's total."""
    cumulative = weights.cumsum(1)
    return (cumulative[:, :-1] <= uniforms[:, None] * cumulative[:, -1:]).sum(1)


def _count_masks(batch: StepBatch) -> int:
    """Return the masked tokens on this rank, without those of filler microbatches."""
    return sum(len(each.inputs["masked_indices"]) for each in batch.microbatches() if each.samples)


def _embedding_tables(model: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the encoder's and the generator's table of tokens, and those of positions if the model has them."""
    encoder, generator = model.bert.embeddings, model.generator.bert.embeddings
    names = ["tok_embeddings"] if encoder.position_embeddings is None else ["tok_embeddings", "position_embeddings"]
    return [(getattr(encoder, name).weight, getattr(generator, name).weight) for name in names]


def _follow_rope_schedule(generator: FlexBertForMaskedLM, encoder: FlexBertConfig) -> None:
    """Give the generator the encoder's RoPE bases, which a schedule may have changed."""
    if generator.config.rotary_emb_base != encoder.rotary_emb_base:
        generator.bert.config = encoder.replace(num_hidden_layers=generator.config.num_hidden_layers)
