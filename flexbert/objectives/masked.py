"""Masked language modelling."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from flexbert.config.data import LoaderConfig, Masking
from flexbert.config.duration import Duration
from flexbert.config.objective import TeacherConfig
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.collate import Collator, DocumentCollator, Documents
from flexbert.data.masking import Masker
from flexbert.data.order.plan import Plan
from flexbert.data.tokenizer import masker_for
from flexbert.model.baseline import padded_groups
from flexbert.model.padded import Output
from flexbert.objectives.causal import LanguageModelling, next_tokens
from flexbert.registry import register


@register("objective", "masked_lm")
class MaskedLM(LanguageModelling):
    """Predict the tokens that were hidden. Until `causal_until`, predict the next token instead."""

    accuracy_name = "masked_accuracy"

    def __init__(self, teacher: TeacherConfig | None = None, causal_until: Duration | None = None) -> None:
        super().__init__(teacher)
        self.causal_until = causal_until
        self._maskers: dict[str, Masker] = {}  # a mixture has a collator for each of its evaluation sets

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        super().setup(model, config)
        self.masker = masker_for(self.tokenizer)
        self.needs_padding = config.model.name == "hf_bert"

    def follow(self, model: Any, clock: Clock) -> None:
        if not self.causal_until:
            return
        is_causal = not clock.has_reached(self.causal_until)
        self.stage, self.accuracy_name = ("causal", "accuracy") if is_causal else ("masked", "masked_accuracy")
        model.bert.set_causal(is_causal)

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        """Each loader masks in its own way, so that evaluations compare however a run was trained."""
        if (options := loader.dataset.model_dump_json(include=set(Masking.model_fields))) not in self._maskers:
            self._maskers[options] = masker_for(self.tokenizer, loader.dataset)
        collate = partial(self.collate, masker=self._maskers[options])
        return DocumentCollator(plan, loader.dataset, len(self.tokenizer), collate)

    def collate(self, documents: Documents, masker: Masker | None = None) -> Arrays:
        if self.stage == "causal":
            return next_tokens(documents)
        masker = masker or self.masker
        return masker(documents.tokens, documents.draws, documents.mask_rate, documents.position_ids)._asdict()

    def predict(self, model: nn.Module, batch: Microbatch) -> Output:
        return _on_padded_rows(model, batch) if self.needs_padding else super().predict(model, batch)


def _on_padded_rows(model: Any, batch: Microbatch) -> Output:
    """For a model of transformers."""
    tokens, labels = batch.inputs["input_ids"].long(), batch.inputs["labels"].long()
    is_target = torch.zeros_like(tokens, dtype=torch.bool)
    is_target[batch.inputs["target_indices"].long()] = True

    parts = []  # documents come longest first, so the groups are in the targets' order
    for _, places in padded_groups(batch.packing):
        on_device = torch.from_numpy(places).to(tokens.device)
        real = on_device >= 0
        rows = tokens[on_device].masked_fill(~real, model.config.pad_token_id or 0)
        parts.append(model(input_ids=rows, attention_mask=real.long()).logits[is_target[on_device] & real])
    logits, count = torch.cat(parts).float(), max(1, len(labels))
    losses = F.cross_entropy(logits, labels, reduction="none")
    loss, accuracy = losses.sum() / count, (logits.argmax(1) == labels).sum() / count
    return Output(loss=loss, z_loss=torch.zeros_like(loss), accuracy=accuracy, target_losses=losses.detach())
