"""`flexbert plan`: what a run will train on and what it will cost, worked out without training."""

import math
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flexbert.checkpoint.format import list_checkpoints
from flexbert.config.duration import Duration
from flexbert.config.stages import Stage
from flexbert.experiments.footprint import Footprint
from flexbert.model.flops import training_flops
from flexbert.system.progress import format_bytes
from flexbert.training.resolve import ResolvedRun
from flexbert.training.spike_guard import MAX_SPARED_CHECKPOINTS, rolls_back
from flexbert.training.stages import resolve_stages
from flexbert.watch.metrics_file import recent_speed

MANY_EPOCHS = 4
COSTLY_PROBES = 0.05  # of the run
_SOURCES_NAMED = 5


class Forecast:
    """What the rest of a run will take. Steps and tokens are exact; memory, disk and hours are estimates."""

    def __init__(self, run: ResolvedRun, devices: int, tokens_per_second: float | None = None) -> None:
        self.run, self.config, self.inputs, self.plan = run, run.config, run.inputs, run.plan
        self.devices, self.tokens_per_second = devices, tokens_per_second
        self.clocks = clocks = run.clocks
        self.start, self.end = clocks.start, clocks.end
        self.trained = clocks.trained(self.end.step)
        self.tokens_left = int(self.trained[:, 0].sum())
        self._lengths = self.plan.samples(max(self.end.step, self.start.step + 1))["length"]
        self.footprint = Footprint(run.inputs, self._lengths, self.plan.phase.order.max_seq_len, devices)

    @property
    def hours(self) -> float | None:
        return self.tokens_left / self.tokens_per_second / 3600 if self.tokens_per_second else None

    @property
    def flops_per_token(self) -> float:
        """The blocks' work for each token, which grows with the model and with the documents' length."""
        flops = training_flops(self.footprint.architecture, self._lengths, targets=0)
        return sum(flops.values()) / max(1, int(self._lengths.sum()))

    def to_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.footprint.parameters,
            "steps": self.end.step,
            "tokens": self.end.tokens,
            "samples": self.end.samples,
            "first_step": self.start.step + 1,
            "tokens_left": self.tokens_left,
            "sources": self.sources,
            "schedule": self.schedule(),
            "devices": self.devices,
            "device": self.footprint.device,
            "microbatch_tokens": self.footprint.microbatch_tokens,
            "memory": self.footprint.memory(),
            "disk": self.disk,
            "tokens_per_second": self.tokens_per_second,
            "hours": self.hours,
            "warnings": list(self.warnings()),
        }

    @cached_property
    def sources(self) -> dict[str, dict[str, float]]:
        """For each source: its size, the tokens still to be trained from it, and its epochs at the end."""
        cursors = self.plan.cursors_after(self.end.step)
        return {
            line.source: {"size": line.tokens, "tokens": tokens, "epochs": cursors[line.source] / line.epoch_size}
            for line, tokens in zip(self.plan.lines, self.trained[:, 0].tolist(), strict=True)
        }

    def schedule(self) -> list[dict[str, Any]]:
        """Return the learning rate, batch size and masking rate at each tenth of the run, and after each change."""
        clocks, phase, corpus = self.clocks, self.plan.phase, self.config.train_loader.corpus
        positions = [until for until, _ in phase.warmup[-1:]] + [
            each.at for each in (corpus.schedule if corpus else [])
        ]
        steps = {clocks.step_at(position) + 1 for position in positions}
        steps |= {round(step) for step in np.linspace(self.start.step, self.end.step, 11)} | {self.start.step + 1}
        if not self.start.has_reached(self.run.warmup):
            steps.add(clocks.step_reaching(self.run.warmup) + 1)
        shown = {clock.step: clock for clock in (clocks.after(step) for step in sorted(steps) if step <= self.end.step)}
        peak = self.config.optimizer.arguments().get("lr")
        return [
            {
                "step": step,
                "tokens": clock.tokens,
                "lr": peak and peak * self.run.schedule(clocks.after(step - 1)),
                "batch_size": phase.batch_size_at(step),
                "mask_rate": corpus and corpus.masking_rate(phase.position_after(step - 1)),
            }
            for step, clock in shown.items()
            if step > self.start.step
        ]

    @cached_property
    def disk(self) -> dict[str, int] | None:
        """The size and number of checkpoints, the most additional space that they need, and the free space."""
        if not (folder := self.config.run_folder):
            return None
        saves, keep = self._count_occurrences(self.config.save_interval), self.config.save_num_checkpoints_to_keep
        most = saves + 1 if saves and rolls_back(self.config) else saves  # one more before the first step
        if keep >= 0:
            at_once = max(1, keep) + MAX_SPARED_CHECKPOINTS + 1  # an old one is deleted after the new one is written
            most = min(most, max(1, at_once - len(list_checkpoints(folder))))
        most += bool(saves and self.config.task)  # the best checkpoint
        size, free = self.footprint.checkpoint_bytes, shutil.disk_usage(nearest_existing(folder)).free
        return {"checkpoint": size, "saves": saves, "needed": most * size, "free": free}

    def warnings(self) -> Iterator[str]:
        """Yield what is probably not intended in the run, each with its fix."""
        epochs = {name: source["epochs"] for name, source in self.sources.items() if source["tokens"]}
        repeated = sorted((name for name in epochs if round(epochs[name], 1) > MANY_EPOCHS), key=lambda x: -epochs[x])
        if repeated and not self.config.task:
            named = ", ".join(f"'{name}' {epochs[name]:,.1f} times" for name in repeated[:_SOURCES_NAMED])
            others = len(repeated) - _SOURCES_NAMED
            named += f", and {others:,} more over {MANY_EPOCHS} times" if others > 0 else ""
            yield f"The run repeats the source {named}. Add data, or lower its share or max_duration."

        if self.disk and self.disk["needed"] > self.disk["free"]:
            needed, free = (format_bytes(self.disk[key]) for key in ("needed", "free"))
            yield f"Checkpoints need {needed}, and {free} are free. Make room, or lower save_num_checkpoints_to_keep."
        if self.footprint.device == "gpu" and torch.cuda.is_available():
            needed_bytes, gpu = self.footprint.memory()["total"], torch.cuda.get_device_properties(0)
            if needed_bytes > gpu.total_memory:
                yield (
                    f"A device needs about {format_bytes(needed_bytes)}, and the {gpu.name} has "
                    f"{format_bytes(gpu.total_memory)}. Lower device_train_microbatch_size, or set it to auto."
                )
        # A forward pass is a third of the work of training on the same tokens.
        probed = sum(probe.tokens for probe in self.inputs.probes.values()) * self._count_occurrences(
            self.config.eval_interval
        )
        if (share := probed / 3 / max(1, self.tokens_left)) > COSTLY_PROBES:
            yield f"The probes add about {share:.0%} to the run. Raise eval_interval, or lower their max_examples."

    def _count_occurrences(self, interval: Duration) -> int:
        """Return how many times something at this interval will happen in the rest of the run, the end included."""
        if not (steps := self.end.step - self.start.step):
            return 0
        if interval.unit == "sec" or not interval.value:
            return max(1, math.ceil(3600 * (self.hours or 0) / (interval.value or math.inf)))
        every = self.run.timeline.resolve(interval)
        clocks = self.start, self.clocks.after(self.end.step - 1)
        first, last = (clock.elapsed(every.unit) // max(1, int(every.value)) for clock in clocks)
        return min(steps, last - first + 1)


def forecast_stages(stages: list[Stage], devices: int, tokens_per_second: float | None) -> dict[str, Forecast]:
    """Return each stage's forecast, by its name.

    Args:
        stages: A recipe's stages, or an ordinary config as one stage.
        devices: The number of ranks.
        tokens_per_second: The speed of the first stage that is left. By default, a stage has the speed that it has
            logged. One with no speed gets that of the stage before, scaled by their work for each token.
    """
    forecasts, before = {}, None
    for stage, run in resolve_stages(stages, devices):
        forecast = forecasts[stage.name] = Forecast(run, devices)
        if tokens_per_second and (not run.is_finished or stage is stages[-1]):
            forecast.tokens_per_second, tokens_per_second = tokens_per_second, None
        elif run.config.run_folder:
            forecast.tokens_per_second = recent_speed(run.config.run_folder)
        if not forecast.tokens_per_second and before and before.tokens_per_second:
            forecast.tokens_per_second = before.tokens_per_second * before.flops_per_token / forecast.flops_per_token
        before = forecast
    return forecasts


def totals_of_stages(forecasts: Collection[Forecast]) -> dict[str, Any]:
    """Return the steps, tokens, hours and bytes of checkpoints of all stages together, and their joint warnings."""
    hours = [each.hours for each in forecasts if each.tokens_left]
    return {
        "steps": sum(each.end.step for each in forecasts),
        "tokens": sum(each.end.tokens for each in forecasts),
        "tokens_left": sum(each.tokens_left for each in forecasts),
        "hours": None if None in hours else sum(filter(None, hours)),
        "disk_needed": sum(each.disk["needed"] for each in forecasts if each.disk),
        "warnings": list(warnings_of_stages(forecasts)),
    }


def warnings_of_stages(forecasts: Collection[Forecast]) -> Iterator[str]:
    """Yield a warning for each disk that has room for any one stage's checkpoints, but not for those of all."""
    disks = defaultdict(list)
    for each in forecasts:
        if each.disk and each.config.run_folder:
            disks[nearest_existing(each.config.run_folder).stat().st_dev].append(each.disk)
    for stages in disks.values():
        needs, free = [disk["needed"] for disk in stages], stages[0]["free"]
        if max(needs) <= free < sum(needs):
            yield (
                f"The stages' checkpoints need {format_bytes(sum(needs))} together, and {format_bytes(free)} are free. "
                "Make room, or lower save_num_checkpoints_to_keep."
            )


def nearest_existing(folder: Path) -> Path:
    """Return `folder` if it exists, and else its nearest parent that does."""
    return next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
