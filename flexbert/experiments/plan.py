"""`flexbert plan`: what a run will train on and what it will cost, worked out without training."""

import math
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flexbert.checkpoint.format import list_checkpoints
from flexbert.config.duration import Duration
from flexbert.experiments.footprint import Footprint
from flexbert.system.progress import format_bytes
from flexbert.training.resolve import ResolvedRun
from flexbert.training.spike_guard import MAX_SPARED_CHECKPOINTS, rolls_back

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
        self.hours = self.tokens_left / tokens_per_second / 3600 if tokens_per_second else None
        lengths = self.plan.samples(max(self.end.step, self.start.step + 1))["length"]
        self.footprint = Footprint(run.inputs, lengths, self.plan.phase.order.max_seq_len, devices)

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


def nearest_existing(folder: Path) -> Path:
    """Return `folder` if it exists, and else its nearest parent that does."""
    return next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
