"""`flexbert evaluate`: a fine-tuning run for each checkpoint, task and seed, on the devices that are free."""

import json
import logging
import os
import queue
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, list_checkpoints
from flexbert.config.load import read_yaml
from flexbert.convert.read import read_model
from flexbert.convert.weights import weights_digest
from flexbert.data.records.record import free_name
from flexbert.errors import FlexBertError
from flexbert.experiments.benchmarks import BENCHMARKS
from flexbert.experiments.done import Done
from flexbert.experiments.gpus import free_gpus
from flexbert.experiments.run_config import CONFIG_NAME, save_config, with_checked_overrides
from flexbert.experiments.task_plans import Start, TaskPlan
from flexbert.system.files import write_json
from flexbert.system.progress import phase

log = logging.getLogger(__name__)


class _Model(NamedTuple):
    origin: str | None  # None where the plans say how the model starts
    width: int
    digest: str


@dataclass(frozen=True)
class Trial:
    """One fine-tuning run."""

    model: str  # a name for the checkpoint
    task: str
    seed: int

    def folder(self, out: Path) -> Path:
        return out / self.model / self.task / f"seed{self.seed}"


@dataclass
class Suite:
    """The runs that one folder holds."""

    out: Path
    plans: dict[str, TaskPlan]
    overrides: list[str]

    def run(self, source: str | None) -> list[dict[str, Any]]:
        """Returns and saves a row for each checkpoint, task and evaluation set."""
        plans, self._models = self.plans, _models_in(source, self.out) if source else {"model": _Model(None, 0, "")}
        self._devices: queue.Queue[str | None] = queue.Queue()
        devices: list[str | None] = [*free_gpus()]
        for device in devices or [None]:
            self._devices.put(device)

        trials = [Trial(model, task, seed) for model in self._models for task in plans for seed in plans[task].seeds]
        starts = {
            trial: Trial(trial.model, first, (plans[first].seeds or plans[trial.task].seeds)[0])
            for trial in trials
            if (first := plans[trial.task].warm_start)
        }
        runs: dict[Trial, Future[None]] = {}
        # Warm starts are queued first, so nothing waits for a run that has no thread.
        order = list(dict.fromkeys([*starts.values(), *sorted(trials, key=starts.__contains__)]))
        # Every run is checked before any starts, so that a refused command changes nothing.
        configs = {trial: self._config(trial, starts.get(trial)) for trial in order}
        marks = {
            trial: Done.of(trial.folder(self.out), configs[trial], self._models[trial.model].digest) for trial in order
        }
        are_done = {trial: marks[trial].holds(trial in starts.values(), self.overrides) for trial in order}
        with phase("Fine-tuning", len(order), "runs") as running, ThreadPoolExecutor(self._devices.qsize()) as pool:
            for trial in order:
                started = runs[starts[trial]] if trial in starts else None
                work = (self._run, trial, configs[trial], marks[trial], started)
                runs[trial] = pool.submit(lambda: None) if are_done[trial] else pool.submit(*work)
                runs[trial].add_done_callback(lambda _: running.advance())

        self.failures = [str(error) for run in runs.values() if (error := run.exception())]
        rows = self._summary([trial for trial in trials if not runs[trial].exception()])
        if rows:
            self._save_results(rows)
        return rows

    def _run(self, trial: Trial, config: dict[str, Any], done: Done, started: Future[None] | None) -> None:
        folder = trial.folder(self.out)
        if started and started.exception():
            raise FlexBertError(f"{folder} did not run, because its warm start failed.")

        device = self._devices.get()
        try:
            self._train(save_config(folder, config), device)
        finally:
            self._devices.put(device)
        done.write()
        is_warm_start = any(
            each.warm_start == trial.task for plans in (BENCHMARKS, self.plans) for each in plans.values()
        )
        for path in folder.glob("*.pt"):
            if not (is_warm_start and path.name == BEST_NAME):
                path.unlink()
        log.info(f"Finished {folder}")

    def _train(self, config: Path, device: str | None) -> None:
        # Each run is a job of one rank, whatever launched this process.
        environment = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
        if device:
            environment["CUDA_VISIBLE_DEVICES"] = device
        command = [sys.executable, "-m", "flexbert.main", str(config.absolute())]
        path = config.with_name("log.txt")
        with path.open("a") as output:
            run = subprocess.run(command, env=environment, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
        if run.returncode:
            raise FlexBertError(f"{path} ends: {path.read_text().rsplit('error: ', 1)[-1].strip()[-400:]}")

    def _config(self, trial: Trial, start: Trial | None) -> dict[str, Any]:
        folder, model = trial.folder(self.out), self._models[trial.model]
        checkpoint = str(start.folder(self.out) / BEST_NAME) if start else model.origin
        config = self.plans[trial.task].config(Start(folder, checkpoint, model.width, trial.seed))
        return with_checked_overrides(folder, config, self.overrides)

    def _save_results(self, rows: list[dict[str, Any]]) -> None:
        """Beside those of other checkpoints and tasks, from earlier commands."""
        path, new = self.out / "results.json", {(row["checkpoint"], row["task"]) for row in rows}
        try:
            earlier = [row for row in json.loads(path.read_bytes()) if (row["checkpoint"], row["task"]) not in new]
        except (OSError, ValueError):
            earlier = []
        write_json(path, earlier + rows)

    def _summary(self, trials: list[Trial]) -> list[dict[str, Any]]:
        scores = defaultdict(list)
        for trial in trials:
            best = json.loads((trial.folder(self.out) / SCORES_NAME).read_text())
            for name, metrics in best["sets"].items():
                scores[trial.model, trial.task, name, best["metric"]].append(metrics[best["metric"]])
        return [
            {"checkpoint": model, "task": task, "set": name, "metric": metric, "scores": values}
            | {"mean": statistics.mean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
            for (model, task, name, metric), values in scores.items()
        ]


def _models_in(source: str, out: Path) -> dict[str, _Model]:
    """Each checkpoint of a run's folder, or the one model named, by a name that no other model in `out` has."""
    models = {}
    for stored in map(read_model, [str(path) for step, path in list_checkpoints(Path(source)) if step] or [source]):
        path = Path(stored.origin).resolve()
        taken = {folder.name for folder in out.glob("*") if (theirs := _sources_in(folder)) and path not in theirs}
        name = Path(stored.origin).name.removesuffix(".pt") or path.name
        name = free_name(f"{path.parent.name}-{name}", taken) if name in taken else name
        width = stored.config.hidden_size if stored.config else (stored.hf_config or {}).get("hidden_size", 0)
        models[name] = _Model(stored.origin, width, weights_digest(stored.weights))
    return models


def _sources_in(folder: Path) -> set[Path]:
    """What the runs of one model's folder started from."""
    named = (read_yaml(path).model.get("pretrained_checkpoint") for path in folder.glob(f"*/*/{CONFIG_NAME}"))
    return {Path(each).resolve() for each in named if each}
