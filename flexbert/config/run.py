"""The top level of a training config."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from flexbert.config.data import LoaderConfig
from flexbert.config.duration import Duration, TrainingTime
from flexbert.config.limits import check_number
from flexbert.config.model_section import GrowthConfig, ModelSection
from flexbert.config.optimization import (
    EVERY_OPTIMIZERS_KEYS,
    AlgorithmsConfig,
    FSDPOptions,
    OptimizerConfig,
    SchedulerConfig,
    SpikeGuardConfig,
)
from flexbert.config.plugins import NamedEntries, ObjectiveConfig, Pluggable
from flexbert.config.section import Section, Switch
from flexbert.config.task import Names, ProbeConfig, TaskConfig

log = logging.getLogger(__name__)


def _check_microbatch_size(size: Any) -> Any:
    """Return a microbatch size as a positive integer or "auto", or raise."""
    size = int(size) if isinstance(size, str) and size.isdecimal() else size
    if size != "auto" and not (type(size) is int and size > 0):
        raise ValueError(f"Give a whole number above zero, or auto, not {size!r}.")
    return size


MicrobatchSize = Annotated[int | Literal["auto"], BeforeValidator(_check_microbatch_size)]


def _parse_step_range(steps: Any) -> Any:
    """Parse `1200-1250`, `[1200, 1250]` or one step into the first and last step, inclusive."""
    ends = steps if isinstance(steps, list | tuple) else str(steps).split("-")
    if not all(str(end).strip().isdigit() for end in ends) or len(ends) not in (1, 2) or int(ends[0]) > int(ends[-1]):
        raise ValueError(f"Give a step or a range of them, such as 1200-1250, not {steps!r}.")
    return int(ends[0]), int(ends[-1])


StepRange = Annotated[tuple[int, int], BeforeValidator(_parse_step_range)]


Check = Literal[
    "short_run", "short_documents", "strong_weight_decay", "unused_settings", "new_architecture", "divergence"
]
_MAX_BARE_EPOCHS = 100


class CompileOptions(Section):
    mode: Literal["default", "max-autotune-no-cudagraphs"] | None = None
    """CUDA graphs are left out, because shapes change at every step."""
    backend: str = "inductor"
    """The compiler."""
    dynamic: bool | None = True
    """`true` compiles once for all numbers of tokens."""
    fullgraph: bool = False
    """Make a graph break an error."""
    options: dict[str, Any] | None = None
    """The compiler's own options."""
    disable: bool = False
    """Do not compile."""


@dataclass(frozen=True)
class _Arguments:
    """The file and overrides that a config was loaded from. They do not count when configs are compared."""

    file: str = field(default="CONFIG", compare=False)
    overrides: tuple[str, ...] = field(default=(), compare=False)
    stage: str | None = field(default=None, compare=False)  # its name, if `file` is a recipe


class RunConfig(Section):
    # Upstream computes the two device batch sizes itself, over whatever the file says.
    no_effect = frozenset({"spin_dataloaders", "device_eval_batch_size", "device_train_batch_size", "n_gpus"})

    run_name: str = Field(default_factory=lambda: os.environ.get("COMPOSER_RUN_NAME", "bert"))
    """Names the run in logs, and fills `{run_name}` in paths."""
    seed: int = Field(17, ge=0, lt=2**31)
    """Decides new weights and dropout."""
    imports: Names = Field(default_factory=list)
    """Modules or `.py` files that register plug-ins. See [extending](extending.md)."""
    model: ModelSection = Field(default_factory=ModelSection)
    init_from_checkpoint: GrowthConfig | None = None
    """Grow the model from a smaller one."""
    task: TaskConfig | None = None
    """Fine-tune on this task. The loaders then need no `dataset`."""
    train_loader: LoaderConfig
    eval_loader: LoaderConfig | None = None
    """The evaluation data, with the keys of `train_loader`."""
    objective: ObjectiveConfig | None = None
    """What is learnt from a corpus. By default, `causal_lm` for a causal model, and else `masked_lm`."""
    optimizer: Annotated[OptimizerConfig, Pluggable("optimizer", OptimizerConfig, shared=EVERY_OPTIMIZERS_KEYS)]
    scheduler: Annotated[SchedulerConfig, Pluggable("scheduler", SchedulerConfig)]
    algorithms: AlgorithmsConfig = Field(default_factory=AlgorithmsConfig)

    max_duration: TrainingTime
    """How long to train."""
    global_train_batch_size: PositiveInt
    """Rows in a step, over all ranks. It need not divide by their number."""
    device_train_microbatch_size: MicrobatchSize = "auto"
    """At most this x `max_seq_len` tokens go through the model at once. For `auto`, see [GPUs](gpus.md#memory)."""
    train_subset_num_batches: int = Field(-1, ge=-1)
    """End each epoch after this many full batches; -1 for all."""
    skip_steps: list[StepRange] = Field(default_factory=list)
    """Steps to pass over, such as `[1200-1250, 4007]`. Later steps keep their numbers and their batches."""
    spike_guard: SpikeGuardConfig = Field(default_factory=SpikeGuardConfig)
    allow: list[Check] = Field(default_factory=list)
    """Checks that this run may fail, such as `[short_run]`. See [checks](checks.md#settings)."""
    count_padding_tokens: bool = True
    """Count a step as `max_seq_len` tokens a row, instead of the tokens that it holds."""
    precision: Literal["amp_bf16", "amp_fp16", "fp32"] = "amp_bf16"
    """The type of the matmuls. A GPU without bf16 trains in `amp_fp16` instead, and a CPU always in `fp32`."""
    device: Literal["cpu", "gpu", "mps"] | None = None
    """A GPU if there is one, by default."""
    compile_config: CompileOptions | None = None
    """Arguments of `torch.compile` for each block. Unlike `compile_model`, it compiles on a CPU too."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The type in which the ranks sum their gradients. `bf16` halves the traffic, and rounds the sums to 8 bits."""
    fsdp_config: FSDPOptions | None = None
    """Shard the model over the ranks, with torch's `fully_shard`."""

    stall_timeout: NonNegativeFloat = 600.0
    """Seconds without progress in a step before the watchdog ends the job; 0 for no limit."""
    startup_timeout: NonNegativeFloat = 1200.0
    """Seconds without progress during start-up before the watchdog ends the job; 0 for no limit."""
    eval_timeout: NonNegativeFloat | None = None
    """Seconds without progress during an evaluation before the watchdog ends the job; `stall_timeout` by default."""
    save_timeout: NonNegativeFloat | None = None
    """Seconds without progress during a save before the watchdog ends the job; `stall_timeout` by default."""
    dist_timeout: PositiveFloat = 1800.0
    """Seconds that a rank waits for the others in any collective."""

    eval_interval: TrainingTime = Duration(1000, "ba")
    """How often to evaluate, besides at the end; 0 for never."""
    eval_first: Switch = False
    """Evaluate before the first step too."""
    probes: dict[str, ProbeConfig] = Field(default_factory=dict)
    """Your own tasks by name, scored on the frozen model at each evaluation. See [experiments](experiments.md)."""
    global_eval_batch_size: PositiveInt | None = None
    """Rows in an evaluation batch; `global_train_batch_size` by default."""
    device_eval_microbatch_size: MicrobatchSize | None = None
    """The size that training uses, by default and with `auto`."""
    eval_subset_num_batches: int = Field(-1, ge=-1)
    """Evaluate on this many batches only; -1 for all."""

    save_folder: str | None = "checkpoints/{run_name}"
    """Where checkpoints and metrics go; `null` saves nothing. For a URL, the run works in `checkpoints/BUCKET/PATH`."""
    save_interval: Duration = Duration(1000, "ba")
    """How often to save, besides at the end. Wall time works too: `30m`, `1h30m`."""
    save_num_checkpoints_to_keep: int = Field(-1, ge=-1)
    """How many checkpoints to keep; -1 keeps all. The newest is always kept. It is 1 if `save_folder` is not set."""
    save_overwrite: Switch = False
    """Start even though the folder holds later checkpoints. They move to `superseded/`."""
    autoresume: Switch = False
    """Go on from the newest whole checkpoint in `save_folder`. A job that Slurm requeued always does."""
    load_path: str | None = None
    """A checkpoint, or a run's folder, to start from. It may be a URL."""
    load_weights_only: Switch = False
    """Take only the weights from `load_path`."""
    load_ignore_options: list[str] = Field(default_factory=list)
    """A fork's options in the checkpoint's stored model config that this config has made up for."""
    restart_override: Switch = False
    """Use this config's optimizer settings. Without it, any that differ from the checkpoint's are an error."""
    reset_time: Switch = False
    """Start the clock at zero, for a new stage. A source that the checkpoint read goes on from its next document."""
    reset_time_once: Switch = False
    """mmBERT's name for `reset_time`."""
    continue_data_from: str | None = None
    """A run's folder. A source that it read goes on from its next document. It is for a run with no `load_path`."""
    reset_data: bool | None = None
    """`true` restarts the data. `false` goes on from the next document, also at a new `max_seq_len`."""

    progress_bar: bool = False
    """Show a progress bar on a terminal."""
    log_to_console: bool = True
    """Log a line every `console_log_interval`. There is one a minute in any case."""
    console_log_interval: Duration = Duration(10, "ba")
    """How often to log a line."""
    python_log_level: str | None = None
    """The level of Composer's own log, in a run that uses its algorithms."""
    callbacks: NamedEntries = Field(default_factory=NamedEntries)
    """Callbacks by name, each with its own keys, such as [`speed_monitor`](#callbacksspeed_monitor)."""
    loggers: NamedEntries = Field(default_factory=NamedEntries)
    """Loggers by name, each with its own keys: [`wandb`](#loggerswandb), `tensorboard`, `mlflow` or a plug-in."""

    _arguments: _Arguments = _Arguments()

    @model_validator(mode="before")
    @classmethod
    def _fill_in_finetuning_loaders(cls, values: Any) -> Any:
        """Fill in the loaders of a fine-tuning run. Its examples are in memory, so workers would gain nothing."""
        if not isinstance(values, dict) or not values.get("task"):
            return values
        loaders = {name: values.get(name) or {} for name in ("train_loader", "eval_loader")}
        return values | {name: {"num_workers": 0, **given, "dataset": None} for name, given in loaders.items()}

    @model_validator(mode="before")
    @classmethod
    def _keep_one_checkpoint_in_the_default_folder(cls, values: Any) -> Any:
        has_default_folder = isinstance(values, dict) and "save_folder" not in values
        return {"save_num_checkpoints_to_keep": 1} | values if has_default_folder else values

    @model_validator(mode="before")
    @classmethod
    def _read_mmberts_name_for_reset_time(cls, values: Any) -> Any:
        is_set = isinstance(values, dict) and values.get("reset_time_once") is True
        return values | {"reset_time": True} if is_set else values

    @field_validator("max_duration", "eval_interval", "save_interval", "console_log_interval", mode="before")
    @classmethod
    def _read_bare_number_as_epochs(cls, value: Any, info: ValidationInfo) -> Any:
        """Read a duration without a unit as epochs, with a warning. Above `_MAX_BARE_EPOCHS`, raise."""
        if type(value) is int and value > _MAX_BARE_EPOCHS:
            raise ValueError(f"{value} has no unit. Write {value}ba for steps, or {value}ep if you mean epochs.")
        if type(value) is int and value > 0:
            log.warning(f"{info.field_name} has no unit, so it means {value} epochs. For steps, write {value}ba.")
            return f"{value}ep"  # as Composer reads these four, and no other duration
        return value

    @field_validator("max_duration")
    @classmethod
    def _check_max_duration(cls, duration: Duration) -> Duration:
        """Raise if `max_duration` is zero, is a fraction of itself (`dur`), or has too many steps."""
        if duration.unit == "dur" or not duration.value:
            raise ValueError("Give a length above zero in tok, ba, sp or ep.")
        if duration.unit == "ba":
            check_number("steps", duration.value, "The number of steps")
        return duration

    @model_validator(mode="after")
    def _refuse_incompatible_sections(self) -> "RunConfig":
        is_hf = self.model.name == "hf_bert"
        algorithms = self.algorithms
        problems = {
            **{
                f"{name}.dataset: This key is required. Add it to the file.": loader
                and not (loader.corpus or self.task)
                for name, loader in (("train_loader", self.train_loader), ("eval_loader", self.eval_loader))
            },
            "autoresume needs a save_folder to resume from. Set one.": self.autoresume and not self.save_folder,
            "continue_data_from cannot be combined with load_path or reset_data. Remove it.": (
                self.continue_data_from and (self.load_path or self.reset_data)
            ),
            "algorithms.alibi and gated_linear_units are for hf_bert. Set attention_layer: alibi or mlp_layer: glu.": (
                not is_hf and (algorithms.alibi or algorithms.gated_linear_units)
            ),
            "algorithms.rope_schedule and init_from_checkpoint do not work on hf_bert. Use flex_bert.": (
                is_hf and (algorithms.rope_schedule or self.init_from_checkpoint)
            ),
            "algorithms.alibi and gated_linear_units are for pretraining. Remove them from a run with a `task`.": (
                self.task and (algorithms.alibi or algorithms.gated_linear_units)
            ),
            "A `task` and the objective `supervised` go together. Remove `objective`, or `task`.": (
                self.objective and (self.objective.name == "supervised") != bool(self.task)
            ),
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise ValueError(" ".join(found))
        return self

    def loaded_from(self, path: Path, overrides: Sequence[str], stage: str | None = None) -> "RunConfig":
        """Return a copy that knows its file, its overrides and its name in a recipe, for `command`."""
        copy = self.replace()
        copy._arguments = _Arguments(str(path), tuple(overrides), stage)
        return copy

    @property
    def overridden_keys(self) -> set[str]:
        """The dotted keys that were given as `key=value`."""
        own = f"stages.{self._arguments.stage}."
        return {override.partition("=")[0].removeprefix(own) for override in self._arguments.overrides}

    def override(self, setting: str) -> str:
        """Return a `key=value` as the user must type it to change this run, which may be one stage of a recipe."""
        return f"stages.{self._arguments.stage}.{setting}" if self._arguments.stage else setting

    def command(self, name: str, *options: object) -> str:
        """Return a shell line that runs another flexbert command on this config, with the same overrides."""
        given = self._arguments
        stage = ["--stage", given.stage] if given.stage else []
        return shlex.join(["flexbert", name, given.file, *stage, *map(str, options), *given.overrides])

    def stall_limit(self, stage: str) -> tuple[str, float]:
        """Return the name and seconds of the watchdog's timeout for "start-up", "step", "evaluation" or "save"."""
        key = {"start-up": "startup_timeout", "evaluation": "eval_timeout", "save": "save_timeout"}.get(stage)
        if key is None or getattr(self, key) is None:
            key = "stall_timeout"
        return key, getattr(self, key)

    @property
    def stated_token_ids(self) -> dict[str, int]:
        """The special tokens' ids that the config gives, by key."""
        sections: dict[str, Any] = {"train_loader": self.train_loader, "eval_loader": self.eval_loader or ()}
        sections |= {f"{name}.dataset": loader.corpus or () for name, loader in sections.items() if loader}
        return {
            f"{name}.{key}": value
            for name, section in (sections | {"model.model_config": self.model.options}).items()
            for key, value in dict(section).items()
            if re.fullmatch("(mask|pad|sep|cls|bos|eos)_token_id", key) and value is not None
        }

    @property
    def longest_document(self) -> int:
        """The largest `max_seq_len`, in tokens, of the task or of the loaders in use."""
        return self.task.max_seq_len if self.task else max(each.dataset.max_seq_len for each in self.loaders_in_use)

    @property
    def recomputes_blocks(self) -> bool:
        """Whether activation checkpointing is on, by either of its two keys."""
        return self.model.gradient_checkpointing or bool(self.fsdp_config and self.fsdp_config.activation_checkpointing)

    @property
    def loaders_in_use(self) -> list[LoaderConfig]:
        """The training loader, then the evaluation loader unless evaluation is off."""
        evaluates = self.eval_interval.value and self.eval_subset_num_batches
        return [self.train_loader, *([self.eval_loader] if self.eval_loader and evaluates else [])]

    @property
    def run_folder(self) -> Path | None:
        """The run's local folder: `save_folder`, or `checkpoints/BUCKET/PATH` for a URL. None if it saves nothing."""
        if self.save_folder and "://" in self.save_folder:
            return Path("checkpoints") / self.save_folder.split("://", 1)[1].strip("/")
        return Path(self.save_folder).expanduser() if self.save_folder else None
