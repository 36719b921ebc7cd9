"""`flexbert evaluate`: a fine-tuning run for each checkpoint, task and seed, on the devices that are free."""

import json
import logging
import statistics
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, Checkpoint, list_checkpoints
from flexbert.config.changes import Provenance
from flexbert.config.load import read_yaml, resolve, with_overrides
from flexbert.convert.read import read_model
from flexbert.convert.stored import weights_digest
from flexbert.data.hashing import digest_of
from flexbert.data.parts import content_digest
from flexbert.data.records.inputs import DATASET_PREFIX, find_inputs, local_dataset_files
from flexbert.data.records.record import free_name
from flexbert.errors import UserError, check_format
from flexbert.experiments.benchmarks import BENCHMARKS, TaskPlan, TaskRun
from flexbert.experiments.jobs import Job, run_jobs
from flexbert.experiments.run_config import CONFIG_NAME, save_config, with_checked_overrides
from flexbert.redact import redact
from flexbert.system.files import write_json

log = logging.getLogger(__name__)

DONE_NAME = "done"  # stands for a finished run's checkpoints, which are deleted
DONE_FORMAT_VERSION = 2  # the first was only a digest of the settings


class _Model(NamedTuple):
    origin: str | None  # None where upstream's YAML file says how the model starts
    width: int
    digest: str


class _Trial(NamedTuple):
    """One fine-tuning run."""

    model: str
    task: str
    seed: int

    def folder(self, out: Path) -> Path:
        return out / self.model / self.task / f"seed{self.seed}"


def run_suite(
    source: str | None, plans: dict[str, TaskPlan], out: Path, overrides: list[str]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Fine-tune on each task with each seed, except where that is already done, and write results.json.

    Args:
        source: A model, or a run's folder for all its checkpoints. None if the plans name the model.
        plans: The tasks, by name.
        out: The folder for the runs and the results.
        overrides: `key=value` changes to every run's config.

    Returns:
        A row of scores for each checkpoint, task and evaluation set; and the error of each run that failed.
    """
    models = _models_in(source, out) if source else {"model": _Model(None, 0, "")}
    trials = [_Trial(model, task, seed) for model in models for task in plans for seed in plans[task].seeds]
    warm_starts = {}
    for trial in trials:
        if first := plans[trial.task].warm_start:
            warm_starts[trial] = _Trial(trial.model, first, (plans[first].seeds or plans[trial.task].seeds)[0])
    keeps_best = {plan.warm_start for plan in plans.values()} | {row.warm_start for row in BENCHMARKS.values()}

    # Every run is checked before any starts, so that a refused command changes nothing.
    _read_results(out)
    jobs: dict[_Trial, Job] = {}
    configs = {}
    for trial in dict.fromkeys([*warm_starts.values(), *sorted(trials, key=warm_starts.__contains__)]):
        folder, model, warm_start = trial.folder(out), models[trial.model], warm_starts.get(trial)
        checkpoint = str(warm_start.folder(out) / BEST_NAME) if warm_start else model.origin
        config = plans[trial.task].config(TaskRun(folder, checkpoint, model.width, trial.seed))
        configs[trial] = with_checked_overrides(folder, config, overrides)
        record = {"config": configs[trial], "weights": model.digest, "data": _data_digests(configs[trial], folder)}
        if not _is_done(folder, record, overrides, needs_best=trial in warm_starts.values()):
            after = jobs.get(warm_start) if warm_start else None
            finish = partial(_finish, folder, record, keep_best=trial.task in keeps_best)
            jobs[trial] = Job(folder, [str(folder.absolute() / CONFIG_NAME)], after, finish)

    for trial, job in jobs.items():
        save_config(job.folder, configs[trial])
    errors = run_jobs(list(jobs.values()), "Fine-tuning")
    rows = _summarize([trial for trial in trials if jobs.get(trial) not in errors], out)
    if rows:
        _save_results(rows, out)
    return rows, list(errors.values())


def _is_done(folder: Path, record: dict[str, Any], overrides: list[str], needs_best: bool) -> bool:
    """Return whether a run has finished, with its scores (and best checkpoint, if `needs_best`) intact.

    Raise if it was made from another config, weights or data than those in `record`.
    """
    path = folder / DONE_NAME
    if not path.exists():
        return False
    stored = _read_json_or_none(path)
    if not isinstance(stored, dict):
        stored = record | _read_first_format(path, overrides)
    check_format(str(path), stored["format_version"], DONE_FORMAT_VERSION)
    _provenance(record).require_same(_provenance(stored), f"The run in {folder} has finished", "Choose another --out.")
    with suppress(UserError):
        if needs_best:
            Checkpoint.open(folder / BEST_NAME, verify=True)
        if stored["scores"] == _scores_digest(folder) != digest_of(None):
            return True
    log.warning(f"The results in {folder} are not whole, so the run is made again.")
    return False


def _provenance(record: dict[str, Any]) -> Provenance:
    """Return the config and the input digests in a `done` file's record, in the form that compares two runs."""
    digests = {f"the {name}": digest or "unreadable" for name, digest in record["data"].items()}
    return Provenance(record["config"], digests | {"the model that it started from": record["weights"]})


def _read_first_format(path: Path, overrides: list[str]) -> dict[str, Any]:
    """Return the record for a version 1 `done` file, which holds only a digest of config.yaml and the overrides."""
    folder, config = path.parent, path.with_name(CONFIG_NAME)
    if not config.exists() or path.read_text(errors="replace") != digest_of((config.read_text(), overrides)):
        raise UserError(f"{folder} was run with other settings, or is damaged. Choose another --out.")
    log.warning(f"An earlier release ran {folder}, so its model and data cannot be checked.")
    return {
        "format_version": 1,
        "config": with_overrides(read_yaml(config), overrides),
        "scores": _scores_digest(folder),
    }


def _data_digests(config: dict[str, Any], folder: Path) -> dict[str, str | None]:
    """Return a digest of the training set and of each evaluation set (None if unreadable), without asking the hub."""
    task = resolve(OmegaConf.create(config), folder)["task"]
    sets = task["eval"] if isinstance(task.get("eval"), dict) else {"eval": task.get("eval", [])}
    digests: dict[str, str | None] = {}
    for what, names in ({"training data": task["train"]} | {f"set {name}": sets[name] for name in sets}).items():
        names = [names] if isinstance(names, str) else names
        datasets = [name for name in names if name.startswith(DATASET_PREFIX) and not local_dataset_files(name)]
        files = [name for name in names if name not in datasets]
        try:
            digests[what] = digest_of([datasets, content_digest(find_inputs(files))])
        except UserError:  # the run will say why
            digests[what] = None
    return digests


def _scores_digest(folder: Path) -> str:
    """Return a digest of the run's metrics.json; that of None if the file is missing or damaged."""
    return digest_of(_read_json_or_none(folder / SCORES_NAME))


def _read_json_or_none(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())


def _finish(folder: Path, record: dict[str, Any], keep_best: bool) -> None:
    """Write the run's `done` file, and delete its checkpoints, except the best one if `keep_best`."""
    write_json(
        folder / DONE_NAME, {"format_version": DONE_FORMAT_VERSION, "scores": _scores_digest(folder), **redact(record)}
    )
    for path in folder.glob("*.pt"):
        if not (keep_best and path.name == BEST_NAME):
            path.unlink()


def _summarize(trials: list[_Trial], out: Path) -> list[dict[str, Any]]:
    """Return a row for each checkpoint, task and evaluation set, with its seeds' scores, their mean and their std."""
    scores = defaultdict(list)
    for trial in trials:
        best = json.loads((trial.folder(out) / SCORES_NAME).read_text())
        for name, metrics in best["sets"].items():
            scores[trial.model, trial.task, name, best["metric"]].append(metrics[best["metric"]])
    return [
        {"checkpoint": model, "task": task, "set": name, "metric": metric, "scores": values}
        | {"mean": statistics.mean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
        for (model, task, name, metric), values in scores.items()
    ]


def _save_results(rows: list[dict[str, Any]], out: Path) -> None:
    """Write results.json, keeping its rows for other checkpoints and tasks."""
    new = {(row["checkpoint"], row["task"]) for row in rows}
    kept = [row for key, row in _read_results(out) if key not in new]
    write_json(out / "results.json", kept + rows)


def _read_results(out: Path) -> list[tuple[tuple[str, str], dict[str, Any]]]:
    """Return the rows of results.json, each with its checkpoint and task. Raise if the file is not one of ours."""
    path = out / "results.json"
    try:
        rows = json.loads(path.read_bytes()) if path.exists() else []
        return [((row["checkpoint"], row["task"]), row) for row in rows]
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{path} holds something else, and would be lost. Move it, or choose another --out.") from None


def _models_in(source: str, out: Path) -> dict[str, _Model]:
    """Return each trained checkpoint of a run's folder, or the one model named, by a name that is unique in `out`."""
    saved = list_checkpoints(Path(source))
    trained = [str(path) for step, path in saved if step > 0]
    if saved and not trained:
        raise UserError(f"{source} holds only the untrained weights of step 0. Wait for the run's first checkpoint.")
    models = {}
    for stored in map(read_model, trained or [source]):
        path = Path(stored.origin).resolve()
        sources = {folder.name: _sources_in(folder) for folder in out.glob("*")}
        taken = {name for name, theirs in sources.items() if theirs and path not in theirs}
        name = Path(stored.origin).name.removesuffix(".pt") or path.name
        name = free_name(f"{path.parent.name}-{name}", taken) if name in taken else name
        width = stored.config.hidden_size if stored.config else (stored.hf_config or {}).get("hidden_size", 0)
        models[name] = _Model(stored.origin, width, weights_digest(stored.weights))
    return models


def _sources_in(folder: Path) -> set[Path]:
    """Return the checkpoints that the runs in one model's folder started from."""
    named = (read_yaml(path).model.get("pretrained_checkpoint") for path in folder.glob(f"*/*/{CONFIG_NAME}"))
    return {Path(each).resolve() for each in named if each}
