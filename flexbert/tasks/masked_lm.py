"""Masked language modeling."""

from functools import cached_property, partial
from typing import Any

from flexbert.config.data import LoaderConfig, Masking
from flexbert.config.duration import TrainingTime
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.data.batch import Arrays
from flexbert.data.collate import Collator, DocumentCollator, Documents
from flexbert.data.masking import Masker
from flexbert.data.order.plan import Plan
from flexbert.data.tokenizer import masker_for
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.causal_lm import LanguageModeling, next_token_targets
from flexbert.tasks.distillation import TeacherConfig


@register("task", "masked_lm")
class MaskedLM(LanguageModeling):
    """Predicts the tokens that were masked.

    Args:
        teacher: Distill from this frozen encoder.
        causal_until: Train as a decoder, on next tokens, until this point of the run, such as `0.25dur`.
    """

    is_causal = False
    accuracy_name = "masked_accuracy"

    def __init__(self, teacher: TeacherConfig | None = None, causal_until: TrainingTime | None = None) -> None:
        super().__init__(teacher)
        self.causal_until = causal_until
        self._maskers: dict[str, Masker] = {}  # by their options, since a mixture may have many evaluation sets

    def check_config(self, config: RunConfig) -> None:
        """Also refuse masking settings that are missing, or that leave nothing to predict."""
        super().check_config(config)
        if self.causal_until and (self.teacher_config or config.model.name == "hf_bert"):
            raise UserError("objective.causal_until needs model.name: flex_bert, and no teacher. Remove it.")
        for name, loader in (("train_loader", config.train_loader), ("eval_loader", config.eval_loader)):
            if loader and "mlm_probability" not in loader.dataset.model_fields_set:
                raise UserError(f"{name}.dataset.mlm_probability: This key is required. Add it to the file.")
            if loader and loader.dataset.suppress_masking:
                raise UserError(f"{name}.dataset.suppress_masking is for causal_lm. Remove it, or set that objective.")
        for name, loader in zip(("train_loader", "eval_loader"), config.loaders_in_use, strict=False):
            corpus = loader.dataset
            lowest_rate = min(corpus.masking_rate(at) for at in (0, *(change.at for change in corpus.schedule)))
            if lowest_rate * config.global_train_batch_size * corpus.max_seq_len < 1:
                raise UserError(f"{name}.dataset.mlm_probability is so low that a batch has no targets. Raise it.")
            if corpus.mask_replace_prob + corpus.random_replace_prob == 0:
                raise UserError(f"{name}.dataset shows every target as it is. Raise its mask_replace_prob.")

    @cached_property
    def masker(self) -> Masker:
        """A `Masker` with the default options (single tokens), for a caller that has no loader config."""
        return masker_for(self.tokenizer)

    def follow(self, model: Any, clock: Clock) -> None:
        """With `causal_until`, make the model causal before that point of the run, and bidirectional from then on."""
        if not self.causal_until:
            return
        in_causal_stage = not clock.has_reached(self.causal_until)
        self.stage = "causal" if in_causal_stage else "masked"
        self.accuracy_name = "accuracy" if in_causal_stage else "masked_accuracy"
        model.bert.set_causal(in_causal_stage)

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        """Return a collator that masks by this loader's own options, so that evaluation does not follow training's."""
        options = loader.dataset.model_dump_json(include=set(Masking.model_fields))
        if options not in self._maskers:
            self._maskers[options] = masker_for(self.tokenizer, loader.dataset)
        collate = partial(self.collate, masker=self._maskers[options])
        return DocumentCollator(plan, loader.dataset, len(self.tokenizer), collate)

    def collate(self, documents: Documents, masker: Masker | None = None) -> Arrays:
        if self.stage == "causal":
            return next_token_targets(documents)
        masker = masker or self.masker
        return masker(documents.tokens, documents.draws, documents.mask_rate, documents.position_ids)._asdict()
