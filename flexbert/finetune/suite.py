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
from typing import Any

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, list_checkpoints
from flexbert.convert.read import read_model
from flexbert.data.hashing import digest_of
from flexbert.errors import FlexBertError, UserError
from flexbert.files import write_json
from flexbert.finetune.benchmarks import BENCHMARKS, SUITES
from flexbert.finetune.gpus import free_gpus
from flexbert.finetune.run_config import write_config
from flexbert.progress import phase

log = logging.getLogger(__name__)

_LARGE_WIDTH = 1024


@dataclass(frozen=True)
class Trial:
    model: str  # a name for the checkpoint
    task: str
    seed: int

    def folder(self, out: Path) -> Path:
        return out / self.model / self.task / f"seed{self.seed}"


@dataclass
class Suite:
    out: Path
    data: Path | None
    overrides: list[str]

    def run(self, source: str, names: list[str], seeds: list[int]) -> list[dict[str, Any]]:
        """Returns and saves a row for each checkpoint, task and evaluation set."""
        tasks, self._models = _tasks_in(names), _models_in(source)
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
        with phase("Fine-tuning", len(order), "runs") as running, ThreadPoolExecutor(self._devices.qsize()) as pool:
            for trial in order:
                start = starts.get(trial)
                runs[trial] = pool.submit(self._run, trial, start, runs[start] if start else None)
                runs[trial].add_done_callback(lambda _: running.advance())

        self.failures = [str(error) for run in runs.values() if (error := run.exception())]
        rows = self._summary([trial for trial in trials if not runs[trial].exception()])
        if rows:
            write_json(self.out / "results.json", rows)
        return rows

    def _run(self, trial: Trial, start: Trial | None, started: Future[None] | None) -> None:
        folder = trial.folder(self.out)
        config = self._write_config(trial, start)
        settings = digest_of((config.read_text(), self.overrides))
        if (folder / "done").exists():
            if (folder / "done").read_text() != settings:
                raise UserError(f"{folder} was run with other settings. Choose another --out.")
            return
        if started and started.exception():
            raise FlexBertError(f"{folder} did not run, because its warm start failed.")

        device = self._devices.get()
        try:
            self._train(config, device)
        finally:
            self._devices.put(device)
        (folder / "done").write_text(settings)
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
        command = [sys.executable, "-m", "flexbert.main", str(config), *self.overrides]
        path = config.with_name("log.txt")
        with path.open("a") as output:
            run = subprocess.run(command, env=environment, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
        if run.returncode:
            raise FlexBertError(f"{path} ends: {path.read_text().rsplit('error: ', 1)[-1].strip()[-400:]}")

    def _write_config(self, trial: Trial, start: Trial | None) -> Path:
        row, (checkpoint, width) = BENCHMARKS[trial.task], self._models[trial.model]
        lr, weight_decay, epochs = row.large if row.large and width >= _LARGE_WIDTH else row.base
        task = {"text": row.text, "text_pair": row.text_pair, "metric": row.metric, "max_seq_len": 256, **row.task}
        task |= {"train": self._split(trial.task, "train"), "allow_empty": True}
        task |= {"eval": {split.split(":")[0].lower(): self._split(trial.task, split) for split in row.eval_splits}}
        optimizer = {"name": "decoupled_adamw", "lr": lr, "weight_decay": weight_decay}
        checkpoint = str(start.folder(self.out) / BEST_NAME) if start else checkpoint
        return write_config(trial.folder(self.out), checkpoint, task, optimizer, epochs, row.batch_size, trial.seed)

    def _split(self, task: str, split: str) -> str:
        if self.data:
            return str(self.data / task / f"{split.replace(':', '/')}[.-]*")
        dataset = BENCHMARKS[task].dataset
        return f"dataset:{dataset.split(':')[0] if ':' in split else dataset}:{split}"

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


def _models_in(source: str) -> dict[str, tuple[str, int]]:
    """By a name that tells them apart: each checkpoint of a run's folder, or the one model named; and its width."""
    paths = [str(path) for _, path in list_checkpoints(Path(source))] or [source]
    models = [read_model(path) for path in paths]
    return {Path(each.origin).name.removesuffix(".pt"): (each.origin, each.architecture.hidden_size) for each in models}
