"""The sections that change how a step works: `algorithms`, with the keys of Composer's, and `spike_guard`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from flexbert.config.duration import Duration, Tokens, TrainingTime
from flexbert.config.section import Probability, Section, Switches
from flexbert.errors import UserError


class GradientClippingOptions(Section):
    clipping_type: Literal["norm", "value", "adaptive"]
    """Clip the whole gradient's `norm`, each `value`, or (`adaptive`) each row's norm relative to its weights'."""
    clipping_threshold: NonNegativeFloat
    """The limit to clip to; 0 turns clipping off."""


class EMAOptions(Section):
    half_life: TrainingTime | None = Duration(1000, "ba")
    """The time after which a step's weights count half as much in the average."""
    smoothing: Probability | None = None
    """The old average's share in each update. Replaces `half_life`."""
    ema_start: TrainingTime = Duration(0, "dur")
    """When averaging begins."""
    update_interval: TrainingTime | None = None
    """How often the average is updated; every step by default."""

    def interval_and_smoothing(self) -> tuple[Duration, float]:
        """Return how often the average is updated, and the old average's share in each update."""
        half_life = self.half_life if self.smoothing is None else None
        interval = self.update_interval or Duration(1, "ep" if half_life and half_life.unit == "ep" else "ba")
        if self.smoothing is not None:
            return interval, self.smoothing
        if not (half_life and half_life.value and half_life.unit == interval.unit):
            raise UserError("algorithms.ema needs smoothing, or a half_life in the unit of its update_interval.")
        return interval, 2 ** (-interval.value / half_life.value)


class RopeScheduleOptions(Section):
    min_rope_theta: PositiveFloat = 10_000
    """Must equal the model's `rotary_emb_base`."""
    max_rope_theta: PositiveFloat = 80_000
    """The RoPE base at the end of the schedule."""
    rope_theta_increment: PositiveFloat = 10_000
    """How much the RoPE base rises each time."""
    warmup_tokens: Tokens = 25_000_000
    """The number of tokens over which the RoPE base rises."""
    increment_theta_immediately: bool = False
    """Raise the RoPE base for the first time at the start of the run."""
    batch_log_interval: PositiveInt = 10
    """Log the RoPE base once in this many steps."""


class AlibiOptions(Section):
    max_sequence_length: PositiveInt
    """The length of the longest document, in tokens."""
    train_sequence_length_scaling: float = Field(1.0, ge=1, le=1)
    """Must be 1. To train on shorter sequences, lower `max_seq_len`."""


class GatedLinearUnitsOptions(Section):
    gated_layer_bias: bool = False
    """Add a bias to the half of the GLU that goes through the activation."""
    non_gated_layer_bias: bool = False
    """Add a bias to the half of the GLU that has no activation."""


class AlgorithmsConfig(Switches):
    gradient_clipping: GradientClippingOptions | None = None
    """Clip gradients. StableAdamW does not need it."""
    ema: EMAOptions | None = None
    """Keep a moving average of the weights. Evaluation, checkpoints and exports use it."""
    rope_schedule: RopeScheduleOptions | None = None
    """Raise the RoPE base of the global layers in steps."""
    alibi: AlibiOptions | None = None
    """For `hf_bert`: replace position embeddings by ALiBi, as Composer does."""
    gated_linear_units: GatedLinearUnitsOptions | None = None
    """For `hf_bert`: replace each MLP by a GLU, as Composer does."""


class SpikeGuardConfig(Section):
    action: Literal["auto", "warn", "skip", "rollback"] = "auto"
    """`warn` logs a spike. `skip` also cancels its update. `rollback` also returns to a checkpoint if the loss stays
    high or is NaN. `auto` rolls back but accepts a rise that comes from the data; in fine-tuning it is `warn`."""
    deviations: PositiveFloat = 6.0
    """A step is a spike if its loss, or log gradient norm, is this many standard deviations above the recent median."""
    window: int = Field(128, ge=16)
    """The number of recent steps over which the standard deviations are measured."""
    patience: PositiveInt = 20
    """After this many spikes in a row the run rolls back, or else accepts them as the new normal level."""
    look_back: NonNegativeInt = 8
    """A rollback also passes over this many steps before the spike, whose updates may have caused it."""
    max_rollbacks: NonNegativeInt = 3
    """The run stops after this many rollbacks in a row, each within `window` steps of the one before."""
