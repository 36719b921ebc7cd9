"""The optimizer and its learning-rate schedule."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from flexbert.config.duration import Duration, TrainingTime
from flexbert.config.plugins import Choice
from flexbert.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]
Role = Literal["embedding", "matrix", "norm", "bias", "head"]

EVERY_OPTIMIZERS_KEYS = ("groups", "layer_decay", "freeze")  # a plug-in optimizer has these too


class FreezeOptions(Section):
    roles: list[Role] = Field(default_factory=list)
    """Freeze every parameter with one of these roles."""
    layers: list[NonNegativeInt] = Field(default_factory=list)
    """Freeze these blocks too, counted from 0."""
    until: TrainingTime | None = None
    """When the frozen parameters start to train; never, by default."""

    @model_validator(mode="after")
    def _check_it_names_something(self) -> "FreezeOptions":
        if not (self.roles or self.layers):
            raise ValueError("Give roles or layers to freeze.")
        return self


class GroupOptions(Section):
    lr: PositiveFloat | None = None
    """The group's peak learning rate; `optimizer.lr` by default."""
    weight_decay: NonNegativeFloat | None = None
    """The group's weight decay; `optimizer.weight_decay` by default."""


def _as_list(rules: Any) -> Any:
    return [rules] if isinstance(rules, dict) else rules or []


class OptimizerConfig(Choice):
    no_effect = frozenset({"log_grad_norm"})

    name: Literal["decoupled_stableadamw", "stableadamw", "decoupled_adamw", "adamw", "muon", "normuon"]
    """The optimizer. In the `decoupled` ones, weight decay does not scale with `lr`. See [methods](methods.md)."""
    lr: PositiveFloat
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """The decay rates of the two moments."""
    momentum: Beta | None = None
    """`muon` and `normuon`: the momentum of the blocks' matrices; 0.95 by default."""
    eps: PositiveFloat = 1e-6
    """Added to the update's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """The strength of weight decay."""
    filter_bias_norm_wd: bool = False
    """Apply no weight decay to biases and norms."""
    deterministic: bool = False
    """Has no effect: every step is reproducible bit for bit."""
    groups: dict[Role, GroupOptions] = Field(default_factory=dict)
    """A learning rate or weight decay by role: `embedding`, `matrix` (in the blocks), `norm`, `bias` or `head`."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Multiply the learning rate by this for each block below the head, and once more for the embeddings."""
    freeze: Annotated[list[FreezeOptions], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Which parameters are not trained, and until when: one rule or a list of them."""

    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments().items() if value is not None}

    @model_validator(mode="after")
    def _check_momentum(self) -> "OptimizerConfig":
        if self.momentum is not None and "muon" not in self.name:
            raise ValueError(f"momentum is for muon and normuon. For {self.name}, set betas.")
        return self


class RateDrop(Section):
    at: TrainingTime
    """When the learning rate drops."""
    factor: PositiveFloat
    """What the learning rate is multiplied by from then on."""


class SchedulerConfig(Choice):
    name: Literal[
        "constant_with_warmup",
        "linear_decay_with_warmup",
        "cosine_with_warmup",
        "warmup_stable_decay",
        "cosine_inverse_sqrt",
        "one_minus_sqrt",
    ]
    """The shape of the schedule."""
    t_warmup: TrainingTime = Duration(0, "dur")
    """How long the learning rate rises. `one_minus_sqrt` has no warmup."""
    t_decay: TrainingTime = Duration(0.1, "dur")
    """How long the final decay of `warmup_stable_decay` and `one_minus_sqrt` lasts."""
    t_max: TrainingTime = Duration(1, "dur")
    """Where `one_minus_sqrt` ends. As in upstream, the others end at `max_duration`."""
    alpha_f: NonNegativeFloat = 0.0
    """The final learning rate, as a share of the peak."""
    drops: list[RateDrop] = Field(default_factory=list)
    """Permanent cuts of the learning rate, on top of the schedule. A decoupled weight decay falls with it."""
    t_cosine: TrainingTime = Duration(0.25, "dur")
    """`cosine_inverse_sqrt`: how long the cosine lasts."""
    t_cooldown: TrainingTime = Duration(0, "dur")
    """`cosine_inverse_sqrt`: how long the final cooldown lasts."""
    alpha_s: NonNegativeFloat = 0.0
    """`cosine_inverse_sqrt`: the first learning rate, as a share of the peak."""
    warmup_schedule: Literal["linear", "cosine"] = "linear"
    """`cosine_inverse_sqrt`: the shape of the warmup."""
    cooldown_schedule: Literal["linear", "cosine"] = "linear"
    """`cosine_inverse_sqrt`: the shape of the cooldown."""
