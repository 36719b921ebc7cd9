"""Distillation: learning from a frozen teacher's softened predictions at the targets (Hinton et al., 2015)."""

from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from flexbert.config.section import Probability, Section
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError
from flexbert.kernels.cpu import matmul
from flexbert.kernels.cross_entropy import linear_cross_entropy
from flexbert.kernels.layers import matmul_operands
from flexbert.model.padded import Output
from flexbert.tasks.load import build_model

BLOCK_LOGITS = 1 << 24  # of each model, in fp32, at a time


class TeacherConfig(Section):
    """The keys of `objective.teacher`."""

    path: str
    """The teacher: a checkpoint, a folder or a hub name. It must have the student's tokenizer."""
    weight: Probability = 0.5
    """The teacher's share of the loss. The rest is the cross-entropy with the labels."""
    temperature: PositiveFloat = 2.0
    """Divides both models' logits in the teacher's share of the loss."""
    copy_layers: bool | list[NonNegativeInt] = False
    """Start the student from the teacher's embeddings, head and these layers; with `true`, evenly spaced ones."""


class Teacher:
    """A frozen language model, whole on each rank. It is not a module, so checkpoints, DDP and FSDP leave it out."""

    def __init__(self, options: TeacherConfig, tokenizer: Tokenizer, student_is_causal: bool) -> None:
        self.options = options
        self.vocab_size = len(tokenizer)  # past these, each model pads its table in its own way
        stored = read_model(options.path)
        _check_teacher(stored, tokenizer, student_is_causal)
        self.model: Any = build_model(stored).requires_grad_(False)

    def distillation_loss(self, student: Any, batch: Microbatch) -> tuple[Output, dict[str, Tensor]]:
        """Return the student's output with the loss (1 - weight) x CE + weight x T² x KL, and those two terms.

        It runs inside the chunked cross-entropy, so neither model's logits exist whole.
        """
        labels, loss_options, weight = batch.inputs["labels"], student.config.loss_kwargs, self.options.weight
        if self.model.decoder.weight.device != labels.device:
            self.model.to(labels.device)
        with torch.no_grad():
            states = _decoder_inputs(self.model, batch)
        decoder, bias = self.model.decoder.weight, self.model.decoder.bias
        decoder = decoder[: self.vocab_size].to(states.dtype)
        bias = None if bias is None else bias[: self.vocab_size].to(states.dtype)
        temperature, cross_entropy = self.options.temperature, student.bert.kernels().cross_entropy_chunk
        teacher_scale = self.model.config.loss_kwargs.logit_scale / temperature
        divergences = []

        def block(logits: Tensor, rows: Tensor, scale: float, smoothing: float, z_weight: float, grad: bool) -> Tensor:
            """Return the cross-entropy results of some targets, and record their KL divergence from the teacher.

            With `grad`, `logits` is overwritten by the gradient of the mixed loss. `rows` are the targets' indices.
            """
            teacher_log_probs = (matmul(states[rows], decoder, bias).float() * teacher_scale).log_softmax(1)
            log_probs = (logits[:, : self.vocab_size].float() * (scale / temperature)).log_softmax(1)
            divergences.append((teacher_log_probs.exp() * (teacher_log_probs - log_probs)).sum())
            results = cross_entropy(logits, labels[rows], scale, smoothing, z_weight, grad)
            if grad:  # `logits` is now the gradient of the student's own loss
                logits *= 1 - weight
                kl_gradient = log_probs.exp_().sub_(teacher_log_probs.exp_())
                logits[:, : self.vocab_size] += kl_gradient.mul_(weight * temperature * scale)
            return results

        def chunk(logits: Tensor, rows: Tensor, *options: Any) -> Tensor:
            """Stand in for the cross-entropy kernel: run `block` on slices of at most `BLOCK_LOGITS` logits."""
            size = max(1, BLOCK_LOGITS // logits.shape[1])
            blocks = zip(logits.split(size), rows.split(size), strict=True)
            return torch.cat([block(*each, *options) for each in blocks], dim=1)

        totals = linear_cross_entropy(
            *matmul_operands(_decoder_inputs(student, batch), student.decoder),
            labels=torch.arange(len(labels), device=labels.device),  # so that a chunk knows its rows
            scale=loss_options.logit_scale,
            smoothing=loss_options.label_smoothing,
            z_weight=loss_options.lse_square_scale,
            kernel=chunk,
        )
        sums = *totals[:3], sum(divergences, torch.zeros_like(totals.z_loss))
        loss, z_loss, accuracy, divergence = (total / max(1, len(labels)) for total in sums)
        parts = {"cross_entropy": loss.detach() - z_loss, "teacher_kl": divergence}
        loss = loss + weight * (temperature**2 * divergence - loss.detach())  # it already has the mixed gradient
        return Output(loss=loss, z_loss=z_loss, accuracy=accuracy, target_losses=totals.target_losses), parts


def _decoder_inputs(model: Any, batch: Microbatch) -> Tensor:
    """Return the hidden states that go into the vocabulary projection: [targets, hidden size]."""
    hidden = model.bert(batch.inputs["input_ids"], batch.packing, rows=batch.inputs["target_indices"])
    return model.head(hidden, model.bert.kernels())


def _check_teacher(teacher: StoredModel, tokenizer: Tokenizer, student_is_causal: bool) -> None:
    """Raise unless the teacher is a language model with the student's causality and vocabulary."""
    if "decoder.weight" not in teacher.weights:
        raise UserError(f"The teacher, {teacher.origin}, has no head that predicts tokens. Name a language model.")
    if teacher.architecture.causal_mask != student_is_causal:
        kind, objective = ("an encoder", "masked_lm") if student_is_causal else ("a decoder", "causal_lm")
        raise UserError(f"The teacher, {teacher.origin}, is {kind}. Set objective.name: {objective}, or name another.")
    if not teacher.tokenizer_files:
        raise UserError(
            f"The teacher, {teacher.origin}, holds no tokenizer to compare with the student's. "
            "Give it one with `flexbert export --tokenizer`."
        )
    if tokenizer_from(teacher.tokenizer_files).get_vocab() != tokenizer.get_vocab():
        raise UserError(
            f"The teacher, {teacher.origin}, has another vocabulary than the student. "
            "Set model.tokenizer_name to its tokenizer, and prepare the data with that."
        )
