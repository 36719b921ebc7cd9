"""The tasks of `flexbert evaluate` and their configs: named benchmarks, the user's own, and upstream's YAML."""

import glob
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flexbert.config.load import literal, read_yaml, resolve
from flexbert.config.section import suggest
from flexbert.config.upstream_finetuning import BenchmarkFile, model_from
from flexbert.errors import UserError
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


class Tuning(NamedTuple):
    lr: float
    weight_decay: float  # decoupled from the learning rate
    epochs: int


@dataclass(frozen=True)
class Benchmark:
    dataset: str  # on the hub, as NAME:CONFIG
    text: str
    text_pair: str | None
    metric: str
    batch_size: int
    base: Tuning
    large: Tuning | None = None
    task: dict[str, Any] = field(default_factory=dict)  # other keys of the `task` section
    eval_splits: tuple[str, ...] = ("validation",)  # CONFIG:SPLIT for one of another config
    warm_start: str | None = None


_GLUE, _SUPER, _MMLU = "nyu-mll/glue", "aps/super_glue", "answerdotai/MLMMLU"
_SENTENCES = ("sentence1", "sentence2")
_INFERENCE = ("premise", "hypothesis")

# GLUE's rates, decays and epochs are those of Table 6 of the ModernBERT paper. All else is upstream's defaults.
# fmt: off
GLUE = {
    "cola": Benchmark(f"{_GLUE}:cola", "sentence", None, "matthews", 32, Tuning(8e-5, 1e-6, 5), Tuning(3e-5, 8e-6, 5)),
    "mnli": Benchmark(f"{_GLUE}:mnli", *_INFERENCE, "accuracy", 64, Tuning(5e-5, 5e-6, 1), Tuning(3e-5, 1e-5, 1),
                      eval_splits=("validation_matched", "validation_mismatched")),
    "mrpc": Benchmark(f"{_GLUE}:mrpc", *_SENTENCES, "f1", 32, Tuning(5e-5, 5e-6, 10), Tuning(8e-5, 5e-6, 2),
                      warm_start="mnli"),
    "qnli": Benchmark(f"{_GLUE}:qnli", "question", "sentence", "accuracy", 16, Tuning(8e-5, 5e-6, 2),
                      Tuning(3e-5, 5e-6, 2)),
    "qqp": Benchmark(f"{_GLUE}:qqp", "question1", "question2", "accuracy", 16, Tuning(5e-5, 5e-6, 10),
                     Tuning(5e-5, 8e-6, 2)),
    "rte": Benchmark(f"{_GLUE}:rte", *_SENTENCES, "accuracy", 16, Tuning(5e-5, 1e-5, 3), Tuning(5e-5, 8e-6, 3),
                     warm_start="mnli"),
    "sst2": Benchmark(f"{_GLUE}:sst2", "sentence", None, "accuracy", 16, Tuning(8e-5, 1e-5, 2), Tuning(1e-5, 1e-6, 3)),
    "stsb": Benchmark(f"{_GLUE}:stsb", *_SENTENCES, "spearman", 32, Tuning(8e-5, 5e-6, 10), Tuning(8e-5, 1e-5, 10),
                      {"kind": "regression"}, warm_start="mnli"),
}
SUPERGLUE = {
    "boolq": Benchmark(f"{_SUPER}:boolq", "question", "passage", "accuracy", 48, Tuning(5e-5, 5e-6, 5)),
    "cb": Benchmark(f"{_SUPER}:cb", *_INFERENCE, "macro_f1", 16, Tuning(1e-5, 1e-5, 30)),
    "copa": Benchmark(f"{_SUPER}:copa", "{premise} What was the {question}?", None, "accuracy", 16,
                      Tuning(1e-5, 5e-6, 30), task={"choices": ["choice1", "choice2"]}, warm_start="swag"),
    "multirc": Benchmark(f"{_SUPER}:multirc", "{paragraph} {question}", "answer", "f1", 48, Tuning(5e-5, 5e-6, 6),
                         task={"group": "{paragraph} {question}"}),
    "rte": GLUE["rte"],
    "wic": Benchmark(f"{_SUPER}:wic", *_SENTENCES, "accuracy", 16, Tuning(3e-5, 3e-6, 3)),
}
OTHERS = {
    "swag": Benchmark("allenai/swag:regular", "sent1", None, "accuracy", 32, Tuning(1e-5, 5e-6, 1),
                      task={"choices": [f"{{sent2}} {{ending{number}}}" for number in range(4)]}),
    "eurlex": Benchmark("coastalcph/lex_glue:eurlex", "text", None, "micro_f1", 32, Tuning(5e-5, 1e-6, 4), None,
                        {"label": "labels", "label_names": list(map(str, range(100))), "max_seq_len": 512},
                        ("test",)),
    "ultrafeedback": Benchmark("rbiswasfc/ultrafeedback-binary-classification:", "{prompt} {sep_token} {response_a}",
                               "response_b", "auroc", 64, Tuning(1e-5, 1e-6, 3), None, {"max_seq_len": 2048},
                               ("test",)),
    "mlmmlu_amateur_semipro": Benchmark(f"{_MMLU}:Amateur", "question", None, "accuracy", 32, Tuning(2e-5, 5e-6, 2),
                                        None, {"choices": "options", "label": "answer_index", "max_seq_len": 384},
                                        ("test", "Semipro:test")),
    "mlmmlu_rookie_reserve": Benchmark(f"{_MMLU}:Rookie", "question", None, "accuracy", 32, Tuning(3e-5, 5e-6, 3),
                                       None, {"choices": "choices", "label": "answer", "max_seq_len": 384},
                                       ("test", "Reserve:test")),
}
# What upstream's own YAML files train with, where that is not the paper's.
UPSTREAM_GLUE = {
    "cola": Tuning(5e-5, 5e-6, 10), "mnli": Tuning(5e-5, 1e-6, 2), "mrpc": Tuning(8e-5, 8e-6, 10),
    "qnli": Tuning(1e-5, 1e-6, 10), "qqp": Tuning(3e-5, 3e-6, 5), "rte": Tuning(1e-5, 1e-5, 3),
    "sst2": Tuning(3e-5, 3e-6, 3), "stsb": Tuning(3e-5, 3e-6, 10),
}
# fmt: on
BENCHMARKS = GLUE | SUPERGLUE | OTHERS
SUITES = {"glue": GLUE, "superglue": SUPERGLUE, "all": BENCHMARKS}


class TaskRun(NamedTuple):
    """The values that differ between the runs of one task."""

    folder: Path
    checkpoint: str | None
    width: int
    seed: int


class TaskPlan(NamedTuple):
    """How to build the config of a task's runs. A task with no seeds is run only as another's warm run."""

    config: Callable[[TaskRun], dict[str, Any]]
    seeds: list[int]
    warm_start: str | None = None


def plans_for(names: list[str], seeds: list[int], data: Path | None) -> dict[str, TaskPlan]:
    """Return the plan of each task, and of the tasks that they warm-start from.

    Args:
        names: Suites, benchmarks, or the user's own folders and YAML files.
        seeds: The seeds to run each task with.
        data: A folder of `TASK/SPLIT.*` files to read instead of the hub.
    """
    plans: dict[str, TaskPlan] = {}
    for named in dict.fromkeys(task for name in names for task in SUITES.get(name, [name])):
        if named in BENCHMARKS:
            name, plan = named, TaskPlan(partial(_benchmark_config, named, data), seeds, BENCHMARKS[named].warm_start)
        else:
            name, settings = _read_user_task(named, data)
            plan = TaskPlan(partial(_user_task_config, settings), seeds)
        if name in plans or (name in BENCHMARKS and name != named):
            raise UserError(f"The task in {named} would be called '{name}', as another is. Rename it.")
        plans[name] = plan
    firsts = {plan.warm_start for plan in plans.values() if plan.warm_start} - plans.keys()
    return plans | {first: TaskPlan(partial(_benchmark_config, first, data), []) for first in firsts}


def upstream_plans(file: BenchmarkFile, data: Path | None) -> dict[str, TaskPlan]:
    """Return the plan of each task in one of upstream's GLUE YAML files."""
    for name in file.tasks:
        if name not in BENCHMARKS:
            raise UserError(f"tasks: There is no task '{name}'. Choose from {', '.join(BENCHMARKS)}.")
    return {
        name: TaskPlan(
            partial(_upstream_config, file, name, data), task.seeds or [file.default_seed], file.warm_start_of(name)
        )
        for name, task in file.tasks.items()
    }


def _benchmark_config(name: str, data: Path | None, run: TaskRun, tuning: Tuning | None = None) -> dict[str, Any]:
    """Return the fine-tuning config of a named benchmark. `tuning` replaces its learning rate, decay and epochs."""
    row = BENCHMARKS[name]
    lr, weight_decay, epochs = tuning or (row.large if row.large and run.width >= _LARGE_WIDTH else row.base)

    def split(split: str) -> str:
        """Return the input for a split: a glob under `data` if that is given, or else a `dataset:` name on the hub."""
        if data:
            return _split_glob(data / name / split.replace(":", "/"))
        return f"dataset:{row.dataset.split(':')[0] if ':' in split else row.dataset}:{split}"

    task = {"text": row.text, "text_pair": row.text_pair, "metric": row.metric, "max_seq_len": 256, **row.task}
    task |= {"train": split("train"), "allow_empty": True}
    task |= {"eval": {each.split(":")[0].lower(): split(each) for each in row.eval_splits}}
    optimizer = {"name": "decoupled_adamw", "lr": lr, "weight_decay": weight_decay}
    return task_config(run.folder, run.checkpoint, task, optimizer, epochs, row.batch_size, run.seed)


def _read_user_task(named: str, data: Path | None) -> tuple[str, dict[str, Any]]:
    """Return a task's name and settings, from a YAML file, a `finetune` run's folder, or a folder of splits."""
    path = data / named if data and not Path(named).exists() else Path(named)
    name = path.resolve().stem if path.is_file() else path.resolve().name
    if path.is_dir() and not (path / CONFIG_NAME).exists():
        splits = [each for each in _EVALUATION_SPLITS if glob.glob(_split_glob(path / each))]
        if not (splits and glob.glob(_split_glob(path / "train"))):
            raise UserError(f"The task's folder {path} needs train.* and validation.*, in any format. Add them.")
        return name, {
            "task": {"train": _split_glob(path / "train"), "eval": {splits[0]: _split_glob(path / splits[0])}}
        }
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


def _user_task_config(settings: dict[str, Any], run: TaskRun) -> dict[str, Any]:
    """Return the config of a user's task, with the defaults of `flexbert finetune`."""
    config = task_config(run.folder, run.checkpoint, {}, {"lr": 5e-5, **settings.get("optimizer", {})}, 3, 32, run.seed)
    return config | literal({key: settings[key] for key in settings.keys() - {"optimizer"}})


def _upstream_config(file: BenchmarkFile, name: str, data: Path | None, run: TaskRun) -> dict[str, Any]:
    """Return a task's config with upstream's defaults. Like upstream, it scores the last weights, not the best."""
    task, tuning = file.tasks[name], UPSTREAM_GLUE.get(name, BENCHMARKS[name].base)
    config, given = _benchmark_config(name, data, run, tuning), task.trainer_kwargs
    model = file.model | {"model_config": (file.model.get("model_config") or {}) | task.options}
    usual = {"name": "decoupled_adamw", "lr": tuning.lr, "betas": [0.9, 0.98], "eps": 1e-6}
    duration = given.max_duration or config["max_duration"]
    settings = {
        "run_name": f"{file.base_run_name or 'glue'}_task={name}_seed={run.seed}",
        "model": model_from(model, run.checkpoint, file.tokenizer_name),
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


def _split_glob(split: Path) -> str:
    """Return a glob pattern for a split's files, such as `train.csv` or `train-00001.parquet` for `train`."""
    return glob.escape(str(split)) + "[.-]*"
