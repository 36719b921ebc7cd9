"""Masked language modelling."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from flexbert.config.run import RunConfig
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.collate import Documents
from flexbert.data.tokenizer import masker_for
from flexbert.model.padded import Output
from flexbert.objectives.objective import TARGET_LOSSES, Means, Objective
from flexbert.registry import register


@register("objective", "masked_lm")
class MaskedLM(Objective):
    """Predict the tokens that were hidden."""

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        self.masker = masker_for(self.tokenizer)
        self.needs_padding = config.model.name == "hf_bert"
        self.logs_accuracy = not config.model.disable_train_metrics
        self.logs_z_loss = not self.needs_padding and config.model.architecture.loss_kwargs.return_z_loss

    def collate(self, documents: Documents) -> Arrays:
        return self.masker(documents.tokens, documents.draws, documents.mask_rate)._asdict()

    def loss(self, model: nn.Module, batch: Microbatch) -> Means:
        output: Any = (
            _on_padded_rows(model, batch) if self.needs_padding else model(**batch.inputs, packing=batch.packing)
        )
        if not self.training:
            return {"loss": output.loss - output.z_loss, "masked_accuracy": output.accuracy}
        means = {"loss": output.loss, TARGET_LOSSES: output.target_losses}
        if self.logs_accuracy:
            means["masked_accuracy"] = output.accuracy
        if self.logs_z_loss:
            means["loss/train/z_loss"] = output.z_loss
        return means


def _on_padded_rows(model: Any, batch: Microbatch) -> Output:
    """For a model of transformers."""
    tokens = batch.inputs["input_ids"].long()
    labels = batch.inputs["labels"].long()
    lengths = batch.packing.host_cu_seqlens.diff().numpy()
    is_target = torch.zeros_like(tokens, dtype=torch.bool)
    is_target[batch.inputs["target_indices"].long()] = True
    # Documents come longest first. Those within a factor of two share a pass, so under half is padding.
    groups = np.split(lengths, 1 + np.flatnonzero(np.diff(np.log2(lengths.max() / lengths).astype(int))))
    sizes = [int(group.sum()) for group in groups]
    parts = []
    for group, ids, wanted in zip(groups, tokens.split(sizes), is_target.split(sizes), strict=True):
        real = torch.from_numpy(np.arange(group.max()) < group[:, None]).to(tokens.device)
        rows = tokens.new_full(real.shape, model.config.pad_token_id or 0).masked_scatter(real, ids)
        logits = model(input_ids=rows, attention_mask=real.long()).logits
        parts.append(logits[torch.zeros_like(real).masked_scatter(real, wanted)])
    logits, count = torch.cat(parts).float(), max(1, len(labels))
    losses = F.cross_entropy(logits, labels, reduction="none")
    loss, accuracy = losses.sum() / count, (logits.argmax(1) == labels).sum() / count
    return Output(loss=loss, z_loss=torch.zeros_like(loss), accuracy=accuracy, target_losses=losses.detach())
