"""`flexbert evaluate`: a fine-tuning run for each checkpoint, task and seed, on the devices that are free."""

import glob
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
from flexbert.errors import FlexBertError, UserError
from flexbert.files import write_json
from flexbert.finetune.benchmarks import BENCHMARKS, SUITES
from flexbert.finetune.done import Done
from flexbert.finetune.gpus import free_gpus
from flexbert.finetune.run_config import CONFIG_NAME, save_config, task_config, with_checked_overrides
from flexbert.progress import phase

log = logging.getLogger(__name__)

_LARGE_WIDTH = 1024


class _Model(NamedTuple):
    origin: str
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
    data: Path | None
    overrides: list[str]

    def run(self, source: str, names: list[str], seeds: list[int]) -> list[dict[str, Any]]:
        """Returns and saves a row for each checkpoint, task and evaluation set."""
        tasks, self._models = _tasks_in(names), _models_in(source, self.out)
        self._devices: queue.Queue[str | None] = queue.Queue()
        devices: list[str | None] = [*free_gpus()]
        for device in devices or [None]:
            self._devices.put(device)

        trials = [Trial(model, task, seed) for model in self._models for task in tasks for seed in seeds]
        warm = {trial: BENCHMARKS[trial.task].warm_start for trial in trials}
        starts = {trial: Trial(trial.model, first, seeds[0]) for trial, first in warm.items() if first}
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
        is_warm_start = any(each.warm_start == trial.task for each in BENCHMARKS.values())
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
        row, (checkpoint, width, _) = BENCHMARKS[trial.task], self._models[trial.model]
        lr, weight_decay, epochs = row.large if row.large and width >= _LARGE_WIDTH else row.base
        task = {"text": row.text, "text_pair": row.text_pair, "metric": row.metric, "max_seq_len": 256, **row.task}
        task |= {"train": self._split(trial.task, "train"), "allow_empty": True}
        task |= {"eval": {split.split(":")[0].lower(): self._split(trial.task, split) for split in row.eval_splits}}
        optimizer = {"name": "decoupled_adamw", "lr": lr, "weight_decay": weight_decay}
        checkpoint = str(start.folder(self.out) / BEST_NAME) if start else checkpoint
        config = task_config(trial.folder(self.out), checkpoint, task, optimizer, epochs, row.batch_size, trial.seed)
        return with_checked_overrides(trial.folder(self.out), config, self.overrides)

    def _split(self, task: str, split: str) -> str:
        if self.data:
            return glob.escape(str(self.data / task / split.replace(":", "/"))) + "[.-]*"
        dataset = BENCHMARKS[task].dataset
        return f"dataset:{dataset.split(':')[0] if ':' in split else dataset}:{split}"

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
            for name, metrics in json.loads((trial.folder(self.out) / SCORES_NAME).read_text())["sets"].items():
                scores[trial.model, trial.task, name].append(metrics[BENCHMARKS[trial.task].metric])
        return [
            {"checkpoint": model, "task": task, "set": name, "metric": BENCHMARKS[task].metric, "scores": values}
            | {"mean": statistics.mean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
            for (model, task, name), values in scores.items()
        ]


def _tasks_in(names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in BENCHMARKS and name not in SUITES]:
        raise UserError(f"There is no task '{unknown[0]}'. Choose from {', '.join([*SUITES, *BENCHMARKS])}.")
    return list(dict.fromkeys(task for name in names for task in SUITES.get(name, [name])))


def _models_in(source: str, out: Path) -> dict[str, _Model]:
    """Each checkpoint of a run's folder, or the one model named, by a name that no other model in `out` has."""
    models = {}
    for stored in map(read_model, [str(path) for _, path in list_checkpoints(Path(source))] or [source]):
        path = Path(stored.origin).resolve()
        taken = {folder.name for folder in out.glob("*") if (theirs := _sources_in(folder)) and path not in theirs}
        name = Path(stored.origin).name.removesuffix(".pt") or path.name
        name = free_name(f"{path.parent.name}-{name}", taken) if name in taken else name
        models[name] = _Model(stored.origin, stored.architecture.hidden_size, weights_digest(stored.weights))
    return models


def _sources_in(folder: Path) -> set[Path]:
    """What the runs of one model's folder started from."""
    return {Path(read_yaml(path).model.pretrained_checkpoint).resolve() for path in folder.glob(f"*/*/{CONFIG_NAME}")}
