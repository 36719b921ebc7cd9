"""All that training changes, as one object. It can be stored or restored between any two steps."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from flexbert.checkpoint.format import Checkpoint, SavedState
from flexbert.checkpoint.saver import Buffers, snapshot
from flexbert.checkpoint.start import Start
from flexbert.config.changes import changes_between, with_defaults
from flexbert.config.timeline import Clock
from flexbert.errors import UserError
from flexbert.optim.ema import EMA
from flexbert.optim.optimizer import LossScale, build_optimizer, hyperparameters, load_named_state, named_state
from flexbert.system.ranks import is_sharded, placed_like, world_size
from flexbert.system.startup import supported_precision
from flexbert.tasks.task import Learner
from flexbert.training.memory import MicrobatchSize
from flexbert.training.resolve import ResolvedRun
from flexbert.training.spike_guard import SpikeGuard
from flexbert.training.step import SourceLosses

log = logging.getLogger(__name__)


class TrainState:
    """The weights, the optimizer, the clock and the rest of what a checkpoint holds."""

    def __init__(self, run: ResolvedRun, learner: Learner, device: torch.device, microbatch: MicrobatchSize) -> None:
        self.config = config = run.config
        self.description, self.plan = run.description, run.plan
        self.device = device
        self.learner = learner
        self.microbatch = microbatch
        self.names: dict[torch.Tensor, str] = {parameter: name for name, parameter in learner.named_parameters()}
        self.optimizer = build_optimizer(config.optimizer, learner.model, learner.task)
        self.schedule: Callable[[Clock], float] = run.schedule
        self.loss_scale = LossScale(device, enabled=learner.dtype == torch.float16)
        ema = config.algorithms.ema
        self.ema = ema and EMA(ema, dict(learner.named_parameters()), run.timeline)
        self.guard = SpikeGuard(config, overflows_are_normal=self.loss_scale.enabled)
        self.source_losses = SourceLosses(run.plan, config.train_loader.is_mixture, device)
        self.callbacks: dict[str, Any] = {}
        self.clock = Clock(run.timeline)
        self.seconds = 0.0  # in steps, over all of the run's jobs
        self.ended_early = False
        self._configured = hyperparameters(self.optimizer, config.optimizer)

    @property
    def is_finished(self) -> bool:
        return self.ended_early or self.clock.done >= 1

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the model has its moving average's weights, if the run keeps one."""
        return self.ema.swapped_in() if self.ema else nullcontext()

    def snapshot(
        self, kernels: dict[str, Any], weights_only: bool = False, buffers: Buffers | None = None
    ) -> dict[str, Any]:
        """Return a copy of the state on the host, in Composer's layout. Call it on all ranks.

        Args:
            kernels: What autotuning chose.
            weights_only: Leave out the optimizer.
            buffers: Host memory to copy the tensors into.
        """
        model: Any = self.learner.model
        origin = replace(model.origin, config=model.config) if model.origin.config else model.origin
        ours = SavedState(
            run=replace(self.description, model=origin.description()),  # a schedule may have changed it
            finished=self.is_finished,
            ended_early=self.ended_early,
            cursors=self.plan.cursors_after(self.clock.step),
            kernels=kernels,
            microbatch=self.microbatch.state_dict(),
            plug_ins=_collect_state_dicts(self._plug_ins()),
            spike_guard=self.guard.state_dict(),
            spared_steps=self.guard.spared_steps(self.clock),
            source_losses=self.source_losses.state_dict(),
        )
        precision = supported_precision(self.config.precision, self.device)
        layout = {"world_size": world_size(), "precision": precision, "device": self.config.device}
        optimizers = {type(self.optimizer).__qualname__: named_state(self.optimizer, self.names)}
        with self.averaged():
            state = {
                "model": self.learner.model.state_dict(prefix="model.", keep_vars=True),
                **({} if weights_only else {"optimizers": optimizers}),
                "algorithms": [("EMA", self.ema.state_dict())] if self.ema else [],
                "callbacks": _collect_state_dicts(self.callbacks),
                "scaler": {"ClosureGradScaler": self.loss_scale.state_dict()},
                "timestamp": {"Timestamp": self.clock.to_timestamp(self.seconds)},
                "rank_zero_seed": self.config.seed,
                "run_name": self.config.run_name,
                "schedulers": {},
                "integrations": {},
                "metadata": layout,
                "flexbert": ours.to_dict(),
            }
            return snapshot(state, buffers)

    def check_storable(self) -> None:
        """Raise an error now, and not at the first save, if a checkpoint cannot hold some plug-in's state."""
        snapshot(_collect_state_dicts(self.callbacks | self._plug_ins()))

    def restore(self, start: Start) -> None:
        """Load the checkpoint's weights; then, unless `start` rules them out, its optimizer, clock and other state."""
        if (checkpoint := start.checkpoint) is None:
            return
        _load_module(self.learner.model, checkpoint.weights)
        saved = checkpoint.saved or SavedState(self.description)  # upstream stores none of it
        if task_weights := saved.plug_ins.get(self._task_key):
            _load_module(self.learner.task, task_weights)
        if start.weights_only:
            return
        self._restore_optimizer(checkpoint)
        if self.ema:
            self.ema.load_state_dict(dict(checkpoint.state.get("algorithms", [])).get("EMA", {}))
            resumed = (
                self.clock if start.reset_time else Clock.from_timestamp(self.clock.timeline, checkpoint.timestamp)
            )
            if not resumed.has_reached(self.ema.start):
                self.ema.other = {}  # this config starts its average later
        if start.reset_time:
            log.info(f"Starting a new stage from {checkpoint.path}, with the clock at zero")
            return

        self.clock = clock = Clock.from_timestamp(self.clock.timeline, checkpoint.timestamp)
        self.seconds = checkpoint.timestamp["total_wct"].total_seconds()
        self.guard.load_state_dict(saved.spike_guard)
        changed = changes_between(with_defaults(checkpoint.config), self.config.to_dict()) if checkpoint.saved else {}
        if any(key.startswith(("model.", "objective", "task.", "train_loader.")) for key in changed):
            self.guard.enter(None)  # the loss may mean something else now
        self.source_losses.load_state_dict(saved.source_losses)
        self.loss_scale.load_state_dict(next(iter(checkpoint.state.get("scaler", {}).values()), {}))
        stored = checkpoint.state.get("callbacks", {}) | saved.plug_ins
        for name, part in (self.callbacks | self._plug_ins()).items():
            if stored.get(name) and name != self._task_key:
                part.load_state_dict(deepcopy(stored[name]))
        log.info(f"Resumed at step {clock.step}, {clock.tokens:,} tokens, epoch {clock.epoch}, from {checkpoint.path}")

    @property
    def _task_key(self) -> str:
        """The key under which a checkpoint stores the task's state."""
        return f"objective {self.learner.task.name}"

    def _plug_ins(self) -> dict[str, Any]:
        """Return the task and the scheduler, by the keys that their state is stored under."""
        return {self._task_key: self.learner.task, f"scheduler {self.config.scheduler.name}": self.schedule}

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        """Load the optimizer's state. Its settings are the config's, which may differ only by `restart_override`."""
        optimizer, stored = self.optimizer, checkpoint.state.get("optimizers", {})
        kinds = type(optimizer).__qualname__, *getattr(optimizer, "takes_over_from", ())
        kind = next((each for each in kinds if each in stored), None)
        if not kind or not load_named_state(optimizer, self.names, stored[kind]):
            raise UserError(
                f"{checkpoint.path} was trained with another optimizer.name, filter_bias_norm_wd, groups, "
                f"layer_decay or freeze (it holds {', '.join(stored) or 'no optimizer'}). "
                "Change that back, or start a new save_folder with load_path and load_weights_only: true."
            )
        if kind != kinds[0]:
            log.info(f"The optimizer switches from {kind} to {kinds[0]}, and keeps its moments.")
        # After its own restart_override, upstream has the peak rate only in its scheduler's state.
        for scheduler in checkpoint.state.get("schedulers", {}).values():
            for group, peak in zip(optimizer.param_groups, scheduler["base_lrs"], strict=True):
                group["initial_lr"] = peak

        found = hyperparameters(optimizer, self.config.optimizer)
        for group, theirs, wanted in zip(optimizer.param_groups, found, self._configured, strict=True):
            if len(kinds) > 1 and not self.config.restart_override:
                # A run that switched optimizers goes on decaying as before, which no key of the new one can say.
                wanted = wanted | {key: theirs[key] for key in ("decouple_lr", "max_lr")}
            differing = [key for key in wanted if theirs.get(key, wanted[key]) != wanted[key]]
            if differing and not self.config.restart_override:
                key = differing[0]
                raise UserError(
                    f"{checkpoint.path} was trained with the optimizer's {key.removeprefix('initial_')} at "
                    f"{theirs[key]}, and this config gives {wanted[key]}. Set restart_override: true to apply the "
                    "config's settings, or give it the checkpoint's."
                )
            group.update(wanted)


def _collect_state_dicts(parts: dict[str, Any]) -> dict[str, Any]:
    """Return the `state_dict` of each object by its name, leaving out those that have none or an empty one."""
    return {name: state for name, part in parts.items() if hasattr(part, "state_dict") and (state := part.state_dict())}


def _load_module(module: torch.nn.Module, stored: dict[str, Any]) -> None:
    """Load whole weights into a module in place, sharding those that it holds as shards."""
    sharded = {name: value for name, value in module.state_dict().items() if is_sharded(value)}
    module.load_state_dict(stored | {name: placed_like(stored[name], value) for name, value in sharded.items()})
