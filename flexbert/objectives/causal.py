"""Causal language modelling, and what it shares with the masked kind."""

from typing import Any

import numpy as np
from torch import nn

from flexbert.config.objective import TeacherConfig
from flexbert.config.run import RunConfig
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.collate import Documents
from flexbert.model.padded import Output
from flexbert.objectives.distillation import Teacher
from flexbert.objectives.objective import TARGET_LOSSES, Means, Objective
from flexbert.registry import register


class LanguageModelling(Objective):
    """Predict tokens: from the labels alone, or from a teacher's predictions too. Evaluation uses only the labels."""

    accuracy_name = "accuracy"

    def __init__(self, teacher: TeacherConfig | None = None) -> None:
        super().__init__()
        self.teacher_config = teacher

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        self.teacher = self.teacher_config and Teacher(self.teacher_config, self.tokenizer, config)
        self.logs_accuracy = not config.model.disable_train_metrics
        self.logs_z_loss = config.model.name != "hf_bert" and config.model.architecture.loss_kwargs.return_z_loss

    def predict(self, model: nn.Module, batch: Microbatch) -> Output:
        return model(**batch.inputs, packing=batch.packing)

    def loss(self, model: nn.Module, batch: Microbatch) -> Means:
        output: Any
        if self.teacher and self.training:
            output, means = self.teacher.teach(model, batch)
        else:
            output, means = self.predict(model, batch), {}
        if not self.training:
            return {"loss": output.loss - output.z_loss, self.accuracy_name: output.accuracy}
        means = {"loss": output.loss, TARGET_LOSSES: output.target_losses} | means
        if self.logs_accuracy:
            means[self.accuracy_name] = output.accuracy
        if self.logs_z_loss:
            means["loss/train/z_loss"] = output.z_loss
        return means


@register("objective", "causal_lm")
class CausalLM(LanguageModelling):
    """Predict each token from those before it."""

    def collate(self, documents: Documents) -> Arrays:
        return next_tokens(documents)


def next_tokens(documents: Documents) -> Arrays:
    """Every token but a document's last is a target, and its label is the token after it."""
    tokens = documents.tokens.astype(np.int32)
    targets = np.flatnonzero(documents.position_ids[1:]).astype(np.int32)
    return {"input_ids": tokens, "target_indices": targets, "labels": tokens[targets + 1]}
