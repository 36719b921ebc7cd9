"""What `flexbert evaluate` runs for each task: one of our benchmarks, the user's own, or one in upstream's YAML."""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flexbert.config.load import literal, read_yaml, resolve
from flexbert.config.section import suggest
from flexbert.config.upstream_finetuning import BenchmarkFile, model_from
from flexbert.errors import UserError
from flexbert.experiments.benchmarks import BENCHMARKS, SUITES, UPSTREAM_GLUE, Tuning
from flexbert.experiments.run_config import CONFIG_NAME, task_config

_LARGE_WIDTH = 1024
_EVALUATION_SPLITS = ("validation", "valid", "val", "dev", "eval")
_TUNING_KEYS = (
    "task",
    "optimizer",
    "scheduler",
    "algorithms",
    "max_duration",
    "global_train_batch_size",
    "eval_interval",
)


class TaskRun(NamedTuple):
    """What differs between a task's runs."""

    folder: Path
    checkpoint: str | None
    width: int
    seed: int


class TaskPlan(NamedTuple):
    """A task's runs. One with no seeds is only run for another to start from."""

    config: Callable[[TaskRun], dict[str, Any]]
    seeds: list[int]
    warm_start: str | None = None


def plans_for(names: list[str], seeds: list[int], data: Path | None) -> dict[str, TaskPlan]:
    plans: dict[str, TaskPlan] = {}
    for named in dict.fromkeys(task for name in names for task in SUITES.get(name, [name])):
        if named in BENCHMARKS:
            name, plan = named, TaskPlan(partial(_benchmark, named, data), seeds, BENCHMARKS[named].warm_start)
        else:
            name, settings = _own_task(named, data)
            plan = TaskPlan(partial(_own, settings), seeds)
        if name in plans or (name in BENCHMARKS and name != named):
            raise UserError(f"The task in {named} would be called '{name}', as another is. Rename it.")
        plans[name] = plan
    firsts = {plan.warm_start for plan in plans.values() if plan.warm_start} - plans.keys()
    return plans | {first: TaskPlan(partial(_benchmark, first, data), []) for first in firsts}


def upstream_plans(file: BenchmarkFile, data: Path | None) -> dict[str, TaskPlan]:
    if unknown := [name for name in file.tasks if name not in BENCHMARKS]:
        raise UserError(f"tasks: There is no task '{unknown[0]}'. Choose from {', '.join(BENCHMARKS)}.")
    return {
        name: TaskPlan(
            partial(_upstream, file, name, data), task.seeds or [file.default_seed], file.warm_start_of(name)
        )
        for name, task in file.tasks.items()
    }


def _benchmark(name: str, data: Path | None, start: TaskRun, tuning: Tuning | None = None) -> dict[str, Any]:
    row = BENCHMARKS[name]
    lr, weight_decay, epochs = tuning or (row.large if row.large and start.width >= _LARGE_WIDTH else row.base)

    def split(split: str) -> str:
        if data:
            return _files_of(data / name / split.replace(":", "/"))
        return f"dataset:{row.dataset.split(':')[0] if ':' in split else row.dataset}:{split}"

    task = {"text": row.text, "text_pair": row.text_pair, "metric": row.metric, "max_seq_len": 256, **row.task}
    task |= {"train": split("train"), "allow_empty": True}
    task |= {"eval": {each.split(":")[0].lower(): split(each) for each in row.eval_splits}}
    optimizer = {"name": "decoupled_adamw", "lr": lr, "weight_decay": weight_decay}
    return task_config(start.folder, start.checkpoint, task, optimizer, epochs, row.batch_size, start.seed)


def _own_task(named: str, data: Path | None) -> tuple[str, dict[str, Any]]:
    """Its name and its settings, from a YAML file, the folder of a `finetune` run, or a folder of splits."""
    path = data / named if data and not Path(named).exists() else Path(named)
    name = path.resolve().stem if path.is_file() else path.resolve().name
    if path.is_dir() and not (path / CONFIG_NAME).exists():
        splits = [each for each in _EVALUATION_SPLITS if glob.glob(_files_of(path / each))]
        if not (splits and glob.glob(_files_of(path / "train"))):
            raise UserError(f"The task's folder {path} needs train.* and validation.*, in any format. Add them.")
        return name, {"task": {"train": _files_of(path / "train"), "eval": {splits[0]: _files_of(path / splits[0])}}}
    if not path.exists():
        choices = f"Choose from {', '.join([*SUITES, *BENCHMARKS])}, or name your own task's folder or YAML file."
        raise UserError(f"There is no task '{named}'. {choices}")

    file = path / CONFIG_NAME if path.is_dir() else path
    values = resolve(read_yaml(file), file)
    if "task" not in values:  # then the file is that section alone
        values = {"task": values}
    if not (isinstance(values["task"], dict) and {"train", "eval"} <= values["task"].keys()):
        raise UserError(f"{file} is not a task. Give it the keys `train` and `eval`, which name its files.")
    if "model" not in values and (unknown := [key for key in values if key not in _TUNING_KEYS]):
        raise UserError(f"{file}: A task has no key '{unknown[0]}'. {suggest(str(unknown[0]), _TUNING_KEYS)}")
    name = file.resolve().parent.name if file.name == CONFIG_NAME else name
    return name, {key: values[key] for key in _TUNING_KEYS if key in values}


def _own(settings: dict[str, Any], start: TaskRun) -> dict[str, Any]:
    """With the defaults of `flexbert finetune`."""
    config = task_config(
        start.folder, start.checkpoint, {}, {"lr": 5e-5, **settings.get("optimizer", {})}, 3, 32, start.seed
    )
    return config | literal({key: settings[key] for key in settings.keys() - {"optimizer"}})


def _upstream(file: BenchmarkFile, name: str, data: Path | None, start: TaskRun) -> dict[str, Any]:
    """With the defaults of upstream's job for the task. Like it, this scores the last weights, and not the best."""
    task, tuning = file.tasks[name], UPSTREAM_GLUE.get(name, BENCHMARKS[name].base)
    config, given = _benchmark(name, data, start, tuning), task.trainer_kwargs
    model = file.model | {"model_config": (file.model.get("model_config") or {}) | task.options}
    usual = {"name": "decoupled_adamw", "lr": tuning.lr, "betas": [0.9, 0.98], "eps": 1e-6}
    duration = given.max_duration or config["max_duration"]
    settings = {
        "run_name": f"{file.base_run_name or 'glue'}_task={name}_seed={start.seed}",
        "model": model_from(model, start.checkpoint, file.tokenizer_name),
        "optimizer": task.optimizer or file.optimizer or usual | {"weight_decay": tuning.weight_decay},
        "algorithms": file.algorithms or {},
        "max_duration": duration,
        "eval_interval": duration,
        "global_train_batch_size": given.batch_size,
        **file.model_dump(include={"scheduler", "precision", "callbacks", "loggers"}),
        **given.model_dump(exclude={"max_duration", "batch_size", "max_sequence_length"}),
    }
    config["task"]["max_seq_len"] = given.max_sequence_length or config["task"]["max_seq_len"]
    return config | literal({key: value for key, value in settings.items() if value is not None})


def _files_of(split: Path) -> str:
    return glob.escape(str(split)) + "[.-]*"
