"""Learning from a frozen teacher's softened predictions at the targets (Hinton et al., 2015)."""

from typing import Any

import torch
from torch import Tensor

from flexbert.config.objective import TeacherConfig
from flexbert.config.run import RunConfig
from flexbert.convert.load import build_model
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError
from flexbert.kernels.cpu import product
from flexbert.kernels.cross_entropy import linear_cross_entropy
from flexbert.model.padded import Output

BLOCK_LOGITS = 1 << 24  # of each model, in fp32, at a time


class Teacher:
    """Not a module, so that it stays out of the checkpoints, the optimizer, DDP and FSDP. Every rank has all of it."""

    def __init__(self, options: TeacherConfig, tokenizer: Tokenizer, config: RunConfig) -> None:
        self.options = options
        self.tokens = len(tokenizer)  # past these, each model pads its table in its own way
        stored = read_model(options.path)
        _check_it_can_teach(stored, tokenizer, config.model.architecture.causal_mask)
        self.model: Any = build_model(stored).requires_grad_(False)

    def teach(self, student: Any, batch: Microbatch) -> tuple[Output, dict[str, Tensor]]:
        """The student's output, whose loss is (1 - weight) x its own + weight x T² x KL(teacher, student).

        It runs inside the chunked cross-entropy, so neither model's logits exist whole.
        """
        labels, own, weight = batch.inputs["labels"], student.config.loss_kwargs, self.options.weight
        if self.model.decoder.weight.device != labels.device:
            self.model.to(labels.device)
        with torch.no_grad():
            states = _before_the_decoder(self.model, batch)
        decoder, bias = self.model.decoder.weight, self.model.decoder.bias
        decoder = decoder[: self.tokens].to(states.dtype)
        bias = None if bias is None else bias[: self.tokens].to(states.dtype)
        temperature, cross_entropy = self.options.temperature, student.bert.kernels().cross_entropy_chunk
        their_scale = self.model.config.loss_kwargs.logit_scale / temperature
        divergences = []

        def block(logits: Tensor, rows: Tensor, scale: float, smoothing: float, z_weight: float, grad: bool) -> Tensor:
            theirs = (product(states[rows], decoder, bias).float() * their_scale).log_softmax(1)
            ours = (logits[:, : self.tokens].float() * (scale / temperature)).log_softmax(1)
            divergences.append((theirs.exp() * (theirs - ours)).sum())
            results = cross_entropy(logits, labels[rows], scale, smoothing, z_weight, grad)
            if grad:  # `logits` is now the gradient of the student's own loss
                logits *= 1 - weight
                logits[:, : self.tokens] += ours.exp_().sub_(theirs.exp_()).mul_(weight * temperature * scale)
            return results

        def chunk(logits: Tensor, rows: Tensor, *options: Any) -> Tensor:
            size = max(1, BLOCK_LOGITS // logits.shape[1])
            blocks = zip(logits.split(size), rows.split(size), strict=True)
            return torch.cat([block(*each, *options) for each in blocks], dim=1)

        totals = linear_cross_entropy(
            *(_before_the_decoder(student, batch), student.decoder.weight, student.decoder.bias),
            labels=torch.arange(len(labels), device=labels.device),  # so that a chunk knows its rows
            scale=own.logit_scale,
            smoothing=own.label_smoothing,
            z_weight=own.lse_square_scale,
            kernel=chunk,
        )
        sums = *totals[:3], sum(divergences, torch.zeros_like(totals.z_loss))
        loss, z_loss, accuracy, divergence = (total / max(1, len(labels)) for total in sums)
        parts = {"cross_entropy": loss.detach() - z_loss, "teacher_kl": divergence}
        loss = loss + weight * (temperature**2 * divergence - loss.detach())  # it already has the mixed gradient
        return Output(loss=loss, z_loss=z_loss, accuracy=accuracy, target_losses=totals.target_losses), parts


def _before_the_decoder(model: Any, batch: Microbatch) -> Tensor:
    """[targets, hidden size]."""
    hidden = model.bert(batch.inputs["input_ids"], batch.packing, rows=batch.inputs["target_indices"])
    return model.head(hidden, model.bert.kernels())


def _check_it_can_teach(teacher: StoredModel, tokenizer: Tokenizer, student_is_causal: bool) -> None:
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
