"""Causal language modeling, and what it shares with masked language modeling."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from flexbert.config.run import RunConfig
from flexbert.convert.read import read_model
from flexbert.convert.stored import weights_digest
from flexbert.convert.warm_start import take_layers
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.collate import Documents
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.distillation import Teacher, TeacherConfig
from flexbert.tasks.task import TARGET_LOSSES, Metrics, Task


class LanguageModeling(Task):
    """Predicts tokens, from the labels alone or also from a teacher's predictions. Evaluation uses only the labels."""

    accuracy_name = "accuracy"

    def __init__(self, teacher: TeacherConfig | None = None) -> None:
        super().__init__()
        self.teacher_config = teacher
        self.teacher: Teacher | None = None

    def check_config(self, config: RunConfig) -> None:
        """Refuse a model whose causality, family or first weights contradict this task or its teacher."""
        model, teacher = config.model, self.teacher_config
        if model.stated_causality - {self.is_causal}:
            raise UserError(
                f"The objective is {self.name}, but model.name or model.model_config.causal_mask says that the model "
                f"is {'not ' if self.is_causal else ''}causal. Make them agree, or use flex_bert with no causal_mask."
            )
        if model.name == "hf_bert" and (self.is_causal or teacher):
            raise UserError("causal_lm and objective.teacher need model.name: flex_bert.")
        if teacher and teacher.copy_layers and (model.pretrained_source or config.init_from_checkpoint):
            raise UserError("objective.teacher.copy_layers is not the only source of first weights. Remove one.")

    def first_weights(self, model: nn.Module) -> dict[str, Tensor] | None:
        """Return the student's initial weights, copied from the teacher, if `teacher.copy_layers` is set."""
        teacher = self.teacher_config
        if teacher and teacher.copy_layers:
            return take_layers(read_model(teacher.path), model, teacher.copy_layers)
        return None

    def frozen_bytes(self) -> int:
        weights = read_model(self.teacher_config.path).weights.values() if self.teacher_config else []
        return 4 * sum({tensor.data_ptr(): tensor.numel() for tensor in weights}.values())  # in fp32

    def input_digests(self) -> dict[str, str]:
        teacher = self.teacher_config
        return {"the teacher": weights_digest(read_model(teacher.path).weights)} if teacher else {}

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        if self.teacher_config:
            self.teacher = Teacher(self.teacher_config, self.tokenizer, bool(self.is_causal))
        self.logs_accuracy = not config.model.disable_train_metrics
        self.logs_z_loss = config.model.name != "hf_bert" and config.model.architecture.loss_kwargs.return_z_loss

    def loss(self, model: Any, batch: Microbatch) -> Metrics:
        """Return the loss and its metrics. Training includes any z-loss and distillation; evaluation has neither."""
        output: Any
        if self.teacher and self.training:
            output, metrics = self.teacher.distillation_loss(model, batch)
        else:
            output, metrics = model(**batch.inputs, packing=batch.packing), {}
        if not self.training:
            return {"loss": output.loss - output.z_loss, self.accuracy_name: output.accuracy}
        metrics = {"loss": output.loss, TARGET_LOSSES: output.target_losses} | metrics
        if self.logs_accuracy:
            metrics[self.accuracy_name] = output.accuracy
        if self.logs_z_loss:
            metrics["loss/train/z_loss"] = output.z_loss
        return metrics


@register("task", "causal_lm")
class CausalLM(LanguageModeling):
    """Predicts each token from those before it.

    Args:
        teacher: Distill from this frozen decoder.
    """

    is_causal = True

    def collate(self, documents: Documents) -> Arrays:
        return next_token_targets(documents)


def next_token_targets(documents: Documents) -> Arrays:
    """Make every token but a document's last a target, with the token after it as its label."""
    tokens = documents.tokens.astype(np.int32)
    targets = np.flatnonzero(documents.position_ids[1:]).astype(np.int32)
    return {"input_ids": tokens, "target_indices": targets, "labels": tokens[targets + 1]}
