"""`flexbert report`: read runs' folders, compare their settings and scores, and find which run follows which."""

import json
import logging
import math
import os
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, step_of, whole_checkpoints
from flexbert.config.changes import flatten, with_defaults
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.errors import UserError
from flexbert.experiments.plots import Curve, Event, is_drawn
from flexbert.redact import redact
from flexbert.watch.metrics_file import NAME, read_backwards
from flexbert.watch.spikes import SpikeLog

log = logging.getLogger(__name__)

_NAMES = ("run_name", "save_folder")  # they differ between any two runs, and say nothing
_SMOOTHED_SHARE, _SMOOTHED_STEPS = 0.02, 10
_EQUAL_TOKENS = 0.99  # packed runs of one length differ by a few documents


class RunRecord:
    """A run's metrics, and the settings of its newest checkpoint."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.last = next(read_backwards(folder), {})
        if not self.last:
            raise UserError(f"{folder / NAME} has no steps yet. Name the save_folder of a run that has trained.")
        self._read_metrics()
        self.best = json.loads((folder / SCORES_NAME).read_bytes()) if (folder / SCORES_NAME).exists() else None
        checkpoint = next(whole_checkpoints(folder, verify=False), None)
        run = checkpoint.saved.run if checkpoint and checkpoint.saved else None
        self.settings: dict[str, Any] = redact(with_defaults(run.config)) if run else {}
        self.phases = run.phases if run else []

    def _read_metrics(self) -> None:
        """Read metrics.jsonl into flat arrays, since a run may have millions of steps."""
        columns: defaultdict[str, array] = defaultdict(lambda: array("d"))
        wanted: dict[str, bool] = {}
        for record in read_backwards(self.folder):
            tokens = record.get("tokens", 0)
            for key, value in record.items():
                if key not in wanted:
                    wanted[key] = key in ("step", "resumed") or is_drawn(key.removeprefix("initial/"))
                if wanted[key] and isinstance(value, int | float):
                    columns[key].extend((tokens, value))
        series = {key: np.array(column).reshape(-1, 2)[::-1] for key, column in columns.items()}
        self.tokens, self.steps = series.pop("step").T
        self.restarts = series.pop("resumed", np.empty((0, 2)))[:, 0]
        self.tokens_before = 0 if record["step"] == 1 else max(0, tokens - record.get("batch_tokens", 0))
        for key in [key for key in series if key.startswith("initial/")]:
            first, name = (self.tokens_before, series.pop(key)[0, 1]), key.removeprefix("initial/")
            series[name] = np.vstack([first, *series.get(name, [])])
        self.series = series

    def tokens_at(self, step: float) -> float:
        """Return the tokens trained after `step`, interpolated between the logged steps."""
        return float(np.interp(step, self.steps, self.tokens))

    def scores(self) -> dict[str, float]:
        """Return the smoothed final loss, the last evaluation's scores, and a fine-tuning run's best score."""
        scores: dict[str, float] = {key: self.last[key] for key in ("step", "tokens", "done") if key in self.last}
        scores["loss"] = smoothed_loss(self.series["loss"])
        scores |= {key: float(points[-1, 1]) for key, points in self.series.items() if _is_score_key(key)}
        if self.best:
            scores[f"best/{self.best['metric']}"] = self.best[self.best["metric"]]
        return scores

    def best_point(self, offset: float) -> dict[str, tuple[float, float]]:
        """Return `{metric key: (tokens + offset, score)}` for the best checkpoint, or `{}` if the run has none."""
        if not self.best:
            return {}
        metric, first_set = self.best["metric"], _deciding_set(self.best)
        key = f"metrics/eval/{metric}" if first_set == DEFAULT_SOURCE else f"metrics/eval/{first_set}/{metric}"
        return {key: (offset + self.tokens_at(self.best["step"]), self.best[metric])}

    def events(self) -> Iterator[Event]:
        """Yield the run's restarts, spikes, rollbacks and data changes, each at its token count, for the plot."""
        yield from (Event(tokens, "restart") for tokens in self.restarts if tokens > self.tokens[0])
        decisions = SpikeLog.read(self.folder) or SpikeLog()
        for spike in decisions.spikes:
            yield Event(self.tokens_at(spike.first), "skipped spike" if spike.skipped else "spike", spike.loss)
        yield from (Event(self.tokens_at(each.first - 1), "rollback") for each in decisions.rollbacks)
        for step in self._steps_before_changes():
            before, after = self._data_at(step), self._data_at(step + 1)
            changes = ["new mixture"] * (before[0] != after[0]) + [f"masking {after[1]:.0%}"] * (before[1] != after[1])
            if changes:
                yield Event(self.tokens_at(step), ", ".join(changes))

    def step_loaded_from(self, other: "RunRecord") -> float | None:
        """Return the step of `other` that this run started from, or None if it started elsewhere."""
        named = self.settings.get("load_path") or self.settings.get("model", {}).get("pretrained_checkpoint")
        if not named or other is self:
            return None
        source = Path(named).expanduser()
        folder = source.parent if source.suffix == ".pt" else source
        # Paths count from where that job ran, and both folders may have moved since.
        as_written = os.path.relpath(folder, Path(self.settings["save_folder"]).expanduser())
        if other.folder.resolve() not in (folder.resolve(), Path(os.path.normpath(self.folder.resolve() / as_written))):
            return None
        if self.steps[0] > 1:  # its clock went on
            return self.steps[0] - 1
        if source.name == BEST_NAME and other.best:
            return other.best["step"]
        return step_of(source.name) or other.steps[-1]

    @property
    def _corpus(self) -> dict[str, Any]:
        """The stored `train_loader.dataset` section; empty in fine-tuning, or without a checkpoint."""
        return self.settings.get("train_loader", {}).get("dataset") or {}

    def _steps_before_changes(self) -> list[int]:
        """Return the sorted steps after which the data mixture or the masking rate may have changed."""
        steps, last = {phase.steps_before for phase in self.phases}, int(self.steps[-1])
        for phase in self.phases if self._corpus else []:
            positions = [start for start, _ in phase.shares] + [change["at"] for change in self._corpus["schedule"]]
            steps |= {bisect_left(range(last), at, phase.steps_before, key=phase.position_after) for at in positions}
        return sorted(step for step in steps if self._corpus and self.steps[0] <= step < last)

    def _data_at(self, step: int) -> tuple[dict[str, float], float]:
        """Return the sources' weights and the masking rate at a step."""
        phase = next((phase for phase in reversed(self.phases) if phase.steps_before < step), self.phases[0])
        position, rate = phase.position_after(step - 1), self._corpus["mlm_probability"]
        for change in self._corpus["schedule"]:
            if change["at"] <= position and change["mlm_probability"] is not None:
                rate = change["mlm_probability"]
        return next(weights for start, weights in reversed(phase.shares) if start <= position), rate


def read_runs(paths: list[Path]) -> list[RunRecord]:
    """Read runs' folders, or folders of runs such as a sweep's. A run's name is its path below their common parent."""
    folders = []
    for path in paths:
        inside = [] if (path / NAME).exists() else sorted(each.parent for each in path.glob(f"*/{NAME}"))
        folders += [folder for folder in inside if next(read_backwards(folder), None)] or [path]
    places = {Path(os.path.abspath(folder)): folder for folder in folders}
    common = os.path.commonpath([place.parent for place in places])
    runs = [RunRecord(folder, str(place.relative_to(common))) for place, folder in places.items()]
    if unknown := [run.name for run in runs if not run.settings and len(runs) > 1]:
        log.warning(f"The settings of {', '.join(unknown)} are not shown, because only a checkpoint holds them.")
    return runs


def smoothed_loss(points: np.ndarray) -> float:
    """Return the mean loss over the last 2% of the tokens, or over 10 steps if that is more.

    Args:
        points: [steps, 2], the tokens and the loss. Of a very short run, at most the last quarter is used.
    """
    first, last = points[0, 0], points[-1, 0]
    recent = int((points[:, 0] > last - _SMOOTHED_SHARE * (last - first)).sum())
    count = max(recent, min(_SMOOTHED_STEPS, math.ceil(len(points) / 4)))
    return float(points[-count:, 1].mean())


def scores_at_equal_tokens(curves: list[Curve]) -> dict[str, dict[str, float]]:
    """Return each curve's scores at the point where the shortest ends, or nothing if all have the same length.

    A score between two evaluations is interpolated. One that no evaluation precedes, or none follows, is left out.
    """
    ends = [curve.series["loss"][-1, 0] for curve in curves]
    tokens = min(ends)
    if tokens >= _EQUAL_TOKENS * max(ends):
        return {}
    table = {}
    for curve in curves:
        losses = curve.series["loss"]
        if losses[0, 0] > tokens:  # a branch that starts later
            continue
        scores = {"tokens": int(tokens), "loss": smoothed_loss(losses[losses[:, 0] <= tokens])}
        for key, points in curve.series.items():
            if _is_score_key(key) and points[0, 0] <= tokens <= points[-1, 0]:
                scores[key] = float(np.interp(tokens, *points.T))
        table[curve.name] = scores
    return table


def _is_score_key(key: str) -> bool:
    return key.startswith(("metrics/", "probe/"))


def _deciding_set(best: dict[str, Any]) -> str:
    """Return the evaluation set that chose the best checkpoint. metrics.json repeats its scores at the top level."""
    return next(name for name, scores in best["sets"].items() if scores[best["metric"]] == best[best["metric"]])


def differing_settings(runs: list[RunRecord]) -> dict[str, dict[str, Any]]:
    """Return the value in each run, by run name, of each key on which the runs differ."""
    flat = {run.name: flatten(run.settings) for run in runs if run.settings}
    keys = dict.fromkeys(key for settings in flat.values() for key in settings if key not in _NAMES)
    table = {key: {name: settings.get(key) for name, settings in flat.items()} for key in keys}
    return {key: row for key, row in table.items() if len({json.dumps(value) for value in row.values()}) > 1}


def curves_of(runs: list[RunRecord]) -> list[Curve]:
    """Return the curves to draw. A run that starts from another of the runs is drawn from that point on.

    If it is the only one to do so, and starts at the other's end, the two become one curve.
    """
    parents = {run: (other, step) for run in runs for other in runs if (step := run.step_loaded_from(other))}
    curves: dict[RunRecord, Curve] = {}
    offsets: dict[RunRecord, float] = {}

    def place(run: RunRecord) -> None:
        """Add the run to `curves`, after the run that it started from, shifted by that one's tokens if need be."""
        if run in offsets:
            return
        offsets[run] = 0
        parent, step = parents.get(run, (run, 0))
        place(parent)
        if parent in curves:
            offsets[run] = offsets[parent] + (parent.tokens_at(step) if run.steps[0] == 1 else 0)
        series = {key: points + np.array([offsets[run], 0]) for key, points in run.series.items()}
        events = [event._replace(tokens=event.tokens + offsets[run]) for event in run.events()]
        is_only_child = sum(other is parent for other, _ in parents.values()) == 1
        if parent in curves and is_only_child and step == parent.steps[-1]:
            curve = curves[run] = curves[parent]
            curve.name += f" → {run.name}"
            curve.best |= run.best_point(offsets[run])
            curve.events += [Event(offsets[parent] + parent.tokens_at(step), "new stage"), *events]
            curve.series |= {key: np.vstack([curve.series.get(key, new[:0]), new]) for key, new in series.items()}
        else:
            curves[run] = Curve(run.name, series, events, run.best_point(offsets[run]))

    for run in runs:
        place(run)
    return list({id(curves[run]): curves[run] for run in runs}.values())
