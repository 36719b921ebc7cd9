"""What a run learns."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, model_validator

from flexbert.config.duration import TrainingTime
from flexbert.config.plugins import Choice
from flexbert.config.section import Probability, Section


class TeacherConfig(Section):
    path: str
    """A checkpoint, a folder or a hub name. It must have the student's tokenizer."""
    weight: Probability = 0.5
    """The teacher's share of the loss. The rest is the labels'."""
    temperature: PositiveFloat = 2.0
    """Divides both models' logits in the teacher's share."""
    copy_layers: bool | list[NonNegativeInt] = False
    """Start the student from the teacher's embeddings, head and these layers; with `true`, evenly spaced ones."""


class ObjectiveConfig(Choice):
    name: Literal["masked_lm", "causal_lm", "supervised"]
    """`supervised` learns the labels of `task`. A plug-in's name works too. See [methods](methods.md)."""
    causal_until: TrainingTime | None = None
    """`masked_lm`: train as a decoder until then, such as `0.25dur`."""
    teacher: TeacherConfig | None = None
    """`masked_lm` and `causal_lm`: distil from this frozen model."""

    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments().items() if value is not None}

    @model_validator(mode="after")
    def _check_options(self) -> "ObjectiveConfig":
        if self.causal_until and (self.name != "masked_lm" or self.teacher):
            raise ValueError("causal_until is for masked_lm without a teacher. Remove it.")
        if self.teacher and self.name == "supervised":
            raise ValueError("A teacher is for masked_lm and causal_lm. Remove it.")
        return self
