"""What a run measures, and where it sends the metrics."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from flexbert.config.plugins import PluggableSwitches
from flexbert.config.section import Section


class NoOptions(Section):
    pass


class SpeedMonitorOptions(Section):
    window_size: PositiveInt = 1
    """The number of steps that the speed is averaged over."""
    gpu_flops_available: PositiveFloat | None = None
    """A GPU's peak FLOP/s, for MFU on a GPU that flexbert does not know."""


class GradNormOptions(Section):
    log_optimizer_metrics: bool = True
    """`false` turns the callback off."""
    batch_log_interval: PositiveInt = 10
    """Steps between measurements."""


class OptimizerMonitorOptions(Section):
    log_optimizer_metrics: bool = True
    """Log the moments' norms too, where the optimizer reports them."""
    batch_log_interval: PositiveInt = 10
    """Steps between measurements."""


class GarbageCollectionOptions(Section):
    batch_interval: PositiveInt = 100_000
    """Steps between full collections."""


class PackingEfficiencyOptions(Section):
    log_interval: PositiveInt = 10
    """Steps between measurements."""


class CallbacksConfig(PluggableSwitches):
    kind = "callback"

    speed_monitor: SpeedMonitorOptions | None = None
    """Log throughput."""
    lr_monitor: NoOptions | None = None
    """Log the learning rate of each parameter group."""
    memory_monitor: NoOptions | None = None
    """Log GPU memory."""
    runtime_estimator: NoOptions | None = None
    """Log the time left."""
    optimizer_monitor: OptimizerMonitorOptions | None = None
    """Log each parameter's gradient norm."""
    log_grad_norm: GradNormOptions | None = None
    """Log the L1 and L2 norms of the whole gradient."""
    scheduled_gc: GarbageCollectionOptions | None = None
    """Collect garbage at the same steps on all ranks, so that none waits for another."""
    dataloader_speed: NoOptions | None = None
    """Log how long each step waited for its batch."""
    packing_efficiency: PackingEfficiencyOptions | None = None
    """Log the share of computed tokens that are real."""


class WandBOptions(Section):
    no_effect = frozenset({"log_artifacts", "rank_zero_only"})

    project: str | None = None
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team that owns the project."""
    group: str | None = None
    """The W&B group to put the run in."""
    name: str | None = None
    """The run's name; `run_name` by default."""
    tags: Annotated[list[str] | None, BeforeValidator(lambda tags: [tags] if isinstance(tags, str) else tags)] = None
    """The run's tags."""
    init_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `wandb.init`."""


class TensorBoardOptions(Section):
    no_effect = frozenset({"flush_interval", "rank_zero_only"})

    log_dir: str | None = None
    """The folder for events, in a subfolder named `run_name`. By default they go to `tensorboard` in `save_folder`."""


class MLflowOptions(Section):
    tracking_uri: str | None = None
    """The MLflow server or database. By default `MLFLOW_TRACKING_URI`, or else MLflow's local store."""
    experiment_name: str = "flexbert"
    """The MLflow experiment, which is created if it does not exist."""
    run_name: str | None = None
    """The run's name in MLflow; the top-level `run_name` by default."""
    tags: dict[str, str] = Field(default_factory=dict)
    """The run's tags."""


class LoggersConfig(PluggableSwitches):
    kind = "logger"

    wandb: WandBOptions | None = None
    """Log to Weights & Biases, as one run across restarts."""
    tensorboard: TensorBoardOptions | None = None
    """Write TensorBoard events."""
    mlflow: MLflowOptions | None = None
    """Log to MLflow, as one run across restarts."""
