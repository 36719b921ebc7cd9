"""How the weights are updated: the `optimizer`, `scheduler`, `algorithms` and `fsdp_config` sections."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from flexbert.config.duration import Duration, Tokens, TrainingTime
from flexbert.config.plugins import Choice
from flexbert.config.section import Probability, Section, Switches
from flexbert.errors import UserError

Beta = Annotated[float, Field(ge=0, lt=1)]
Role = Literal["embedding", "matrix", "norm", "bias", "head"]

EVERY_OPTIMIZERS_KEYS = ("groups", "layer_decay", "freeze")  # a plug-in optimizer has these too

DType = Literal["fp32", "float32", "bf16", "bfloat16", "amp_bf16", "fp16", "float16", "half", "amp_fp16", "amp"]
# One checkpoint file, which any number of ranks can resume, needs the first three.
_REQUIRED = {
    "state_dict_type": "full",
    "use_orig_params": True,
    "load_monolith_rank0_only": False,
    "cpu_offload": False,
}


class FreezeOptions(Section):
    roles: list[Role] = Field(default_factory=list)
    """Freeze every parameter with one of these roles."""
    layers: list[NonNegativeInt] = Field(default_factory=list)
    """Freeze these blocks too, counted from 0."""
    until: TrainingTime | None = None
    """When the frozen parameters start to train; never, by default."""

    @model_validator(mode="after")
    def _require_roles_or_layers(self) -> "FreezeOptions":
        if not (self.roles or self.layers):
            raise ValueError("Give roles or layers to freeze.")
        return self


class GroupOptions(Section):
    lr: PositiveFloat | None = None
    """The group's peak learning rate; `optimizer.lr` by default."""
    weight_decay: NonNegativeFloat | None = None
    """The group's weight decay; `optimizer.weight_decay` by default."""


def _as_list(rules: Any) -> Any:
    """Return the freeze rules as a list, whether the config gives one rule, several or none."""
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
    def _refuse_momentum_unless_muon(self) -> "OptimizerConfig":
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
        """Return how often the EMA is updated, and its decay: the old average's weight in each update."""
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


class FSDPOptions(Section):
    no_effect = frozenset({
        *_REQUIRED, "activation_checkpointing_reentrant", "auto_wrap", "backward_prefetch", "backward_prefetch_limit",
        "forward_prefetch", "forward_prefetch_limit", "ignored_modules", "keep_low_precision_grads",
        "limit_all_gathers", "load_planner", "process_group", "save_planner", "sharded_ckpt_prefix_dir",
        "sync_module_states", "te_checkpoint_wrapper", "te_shard_fp8_weight", "verbose",
    })  # fmt: skip

    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2", "NO_SHARD"] = (
        "FULL_SHARD"
    )
    """`SHARD_GRAD_OP` and `_HYBRID_SHARD_ZERO2` keep a block's weights gathered until its backward pass."""
    data_parallel_shard_degree: int = -1
    """The number of ranks that share one copy of the model; -1 divides all ranks among the replicas."""
    data_parallel_replicate_degree: int | None = None
    """The number of copies of the model; one by default."""
    mixed_precision: Literal["DEFAULT", "PURE", "FULL"] | dict[str, DType | None] = "DEFAULT"
    """`DEFAULT` gathers weights in `precision`. `PURE` also reduces gradients in it. `FULL` does both in fp32."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, as `model.gradient_checkpointing` does."""
    activation_cpu_offload: bool = False
    """Keep the activations that the backward pass needs in CPU memory."""

    def shards(self, ranks: int) -> int:
        """Return the FSDP shard degree (how many ranks split one copy of the model) in a job of `ranks` ranks."""
        if self.sharding_strategy == "NO_SHARD" or ranks == 1:
            return 1
        if self.data_parallel_shard_degree > 0:
            return self.data_parallel_shard_degree
        return max(1, ranks // abs(self.data_parallel_replicate_degree or 1))

    @field_validator("sharding_strategy", "mixed_precision", mode="before")
    @classmethod
    def _to_upper_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _check_required(cls, values: Any) -> Any:
        """Raise if an FSDP option is set to another value than the only supported one, given in `_REQUIRED`."""
        for key, needed in _REQUIRED.items():
            if isinstance(values, dict) and values.get(key, needed) != needed:
                raise ValueError(f"{key} must be {str(needed).lower()}. Remove the key.")
        return values
