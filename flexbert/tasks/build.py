"""Build the task that a config or a trained model calls for, and open its labelled data."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flexbert import registry
from flexbert.config.data import ReadingOrder
from flexbert.config.plugins import ObjectiveConfig, check_keys
from flexbert.config.run import RunConfig
from flexbert.config.section import parse
from flexbert.config.task import TaskConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer, warn_of_unused_special_tokens
from flexbert.errors import UserError
from flexbert.system.progress import phase
from flexbert.tasks.classification import Classification
from flexbert.tasks.examples import Examples
from flexbert.tasks.heads import FlexBertEncoder, is_fine_tuned
from flexbert.tasks.kinds import kind_from_columns, kind_from_labels
from flexbert.tasks.labels import quoted_list
from flexbert.tasks.rows import Rows, column_names, read_rows
from flexbert.tasks.splits import check_inputs, check_overlap, hold_out, show_first_example
from flexbert.tasks.supervised import SupervisedTask
from flexbert.tasks.task import Task
from flexbert.tasks.token_classification import TokenClassification

log = logging.getLogger(__name__)


class ResumedTask(NamedTuple):
    """How a run that has already begun read its training data."""

    kind: str
    label_names: list[str] | None
    fingerprint: str


class LabelledData(NamedTuple):
    """A supervised task, with its training set and its evaluation sets."""

    task: SupervisedTask
    train: Examples
    evaluation: dict[str, Examples]


def build_corpus_task(config: RunConfig, tokenizer: Tokenizer) -> tuple[Task, ObjectiveConfig | None]:
    """Return the pretraining task, and the config's `objective` section (None if it has none) with its defaults."""
    default = "causal_lm" if True in config.model.stated_causality else "masked_lm"
    section = config.objective or ObjectiveConfig(name=default)
    task, keys = _build_registered_task(section.name, section.arguments(), tokenizer, "objective")
    if isinstance(task, SupervisedTask):
        if not task.reads_shards:
            raise UserError(f"{section.name} learns from labelled files. Name it in task.kind, and remove `objective`.")
        task.options = TaskConfig(kind=section.name, train=[], max_seq_len=config.longest_document, **keys)
        task.resolve_keys()
    task.check_config(config)
    return task, config.objective and section.replace(**keys)


def build_supervised_task(options: TaskConfig, tokenizer: Tokenizer) -> SupervisedTask:
    """Return the task that `options.kind` names, in evaluation mode. It has yet to see any data."""
    task, keys = _build_registered_task(str(options.kind), options.own_keys(), tokenizer, "task")
    if not isinstance(task, SupervisedTask):
        raise UserError(f"{options.kind} learns from a corpus. Name it in objective.name, and remove `task`.")
    if options.choices and options.kind != "multiple_choice" and registry.is_built_in("task", task.name):
        raise UserError(f"Only multiple choice has choices, and the task is {options.kind}. Remove --choices.")
    task.options = options.replace(**keys)
    task.resolve_keys()
    return task.eval()


def _build_registered_task(
    name: str, given: Mapping[str, Any], tokenizer: Tokenizer, section: str
) -> tuple[Task, dict[str, Any]]:
    """Return a registered task, and its keys as a config stores them."""
    keys = check_keys("task", name, given, section, TaskConfig.model_fields if section == "task" else ())
    task = registry.build("task", name, keys.arguments)
    if not isinstance(task, Task) or not hasattr(task, "training"):
        raise UserError(f"The task {name} must subclass flexbert.Task, and call super().__init__().")
    task.name, task.tokenizer = name, tokenizer
    return task, keys.stored


def open_labelled_data(
    options: TaskConfig, tokenizer: Tokenizer, seed: int = 0, resumed: ResumedTask | None = None
) -> LabelledData:
    """Read and tokenize a task's sets. What `options` leaves to the data is resolved in the task's own `options`.

    Args:
        options: The config's `task` section.
        tokenizer: The model's.
        seed: Decides the order of the training set.
        resumed: From the checkpoint, if this run has begun.
    """
    warn_of_unused_special_tokens(tokenizer, "the examples")
    as_before = resumed and _read_as_before(options, tokenizer, resumed)
    task, train, held_out = as_before or _open_training_set(options, tokenizer, checks=not resumed, adapts=True)
    task.learn_from_examples(train)
    task.check_examples(train, is_training=not resumed)
    names = task.options.label_names
    log.info(f"The task is {task.name}" + (f", with the labels {quoted_list(names)}." if names else "."))

    show_first_example(task, train)

    sets = {}
    for name, files in options.eval.items():
        rows = task.read(files) if files else held_out
        assert rows is not None
        if files and not resumed:
            check_inputs(task, rows)
        sets[name] = task.tokenize_evaluation(rows)
        if files and not resumed:
            check_overlap(task, train.rows, rows)
        task.check_examples(sets[name], is_training=False)
    most_sequences = max(int(examples.sequence_counts.max()) for examples in (train, *sets.values()))
    for examples in (train, *sets.values()):
        longest = options.max_seq_len * most_sequences
        examples.reading = ReadingOrder(max_seq_len=longest, shuffle=examples is train, shuffle_seed=seed)
    return LabelledData(task, train, sets)


def _open_training_set(
    options: TaskConfig, tokenizer: Tokenizer, checks: bool = False, adapts: bool = False, truncates: bool = False
) -> tuple[SupervisedTask, Examples, Rows | None]:
    """Return the task, its tokenized training set, and the held-out rows (None if every evaluation set has files).

    `checks` runs the sanity checks of the texts, `adapts` lets the task change the tokenizer, and `truncates` cuts long
    rows even in a task that would read them in windows.
    """
    task, rows = read_training_rows(options, tokenizer)
    task.truncates |= truncates
    if adapts:  # a run that has begun keeps the tokenizer that it has
        task.adapt_tokenizer(rows.first)
    if checks:
        check_inputs(task, rows)
    rows, held_out = (rows, None) if all(options.eval.values()) else hold_out(task, rows)
    return task, task.tokenize(rows), held_out


def read_training_rows(options: TaskConfig, tokenizer: Tokenizer) -> tuple[SupervisedTask, Rows]:
    """Read the training rows, and return them with the task, whose kind they decide unless the user has."""
    if not options.text_pair and "text_pair" in column_names(options.train, options):
        options = options.replace(text_pair="text_pair")
    kind, rows = options.kind or kind_from_columns(options), None
    if not kind:
        origin, columns = ", ".join(options.train), (options.text, options.text_pair, options.label, options.group)
        with phase(f"Reading {origin}"):
            rows = Rows(origin, read_rows(options.train, options, filter(None, columns)))
        kind = kind_from_labels(options, rows)
    task = build_supervised_task(options.replace(kind=kind), tokenizer)
    task.find_columns(options.train)
    rows = task.convert(rows) if rows else task.read(options.train)
    task.learn_from_rows(rows)
    return task, rows


def _read_as_before(
    options: TaskConfig, tokenizer: Tokenizer, resumed: ResumedTask
) -> tuple[SupervisedTask, Examples, Rows | None] | None:
    """Return the result of `_open_training_set` that has the resumed run's data fingerprint, or None if none has.

    It tries the config's options, then keeping rows that are marked as rejected, then also truncating a tagger's long
    rows. A checkpoint may have been trained in any of these ways, and must keep its data order.
    """
    options = options.replace(kind=options.kind or resumed.kind, label_names=options.label_names or resumed.label_names)
    as_marked = options.replace(allow=[*options.allow, "marked_rows"])
    for reading, truncates in ((options, False), (as_marked, False), (as_marked, True)):
        if truncates and options.kind != "token_classification":
            continue
        with suppress(UserError):
            task, train, held_out = _open_training_set(reading, tokenizer, truncates=truncates)
            if train.fingerprint == resumed.fingerprint:
                return task, train, held_out
    return None


def keys_of_model(stored: StoredModel, files: Sequence[str] = (), kind: str | None = None) -> dict[str, Any]:
    """Return the `kind` and the config keys of the first task that recognizes a stored model; `{}` if none does.

    Args:
        stored: The model.
        files: What it is asked to label or score, if anything.
        kind: Ask only this task.
    """
    for name, entry in registry.entries("task").items():
        if kind in (None, name) and isinstance(entry, type) and issubclass(entry, Task):
            keys = entry.keys_of_model(stored, files)
            if keys is not None:
                return {"kind": name, **keys}
    return {}


def with_keys_of_model(config: RunConfig, pretrained: StoredModel) -> RunConfig:
    """Return the config with the task's keys that it leaves out taken from the model that the run starts from."""
    section: Any = config.task or config.objective
    kind = config.task.kind if config.task else section and section.name
    keys = keys_of_model(pretrained, kind=kind) if kind else {}
    keys.pop("kind", None)
    longest = keys.pop("max_seq_len", None)
    if longest and config.task:
        keys["max_seq_len"] = min(longest, config.task.max_seq_len)
    keys = {key: keys[key] for key in keys if key not in section.model_fields_set or getattr(section, key) is None}
    if not keys:
        return config
    return config.replace(**{"task" if config.task else "objective": section.replace(**keys)})


def task_of_model(
    stored: StoredModel, tokenizer: Tokenizer, files: list[str], changes: Mapping[str, Any], longest: float
) -> SupervisedTask:
    """Return the task that a fine-tuned model was trained on, set up to read `files`.

    Args:
        stored: The model. One that was trained elsewhere has the task that its head implies.
        tokenizer: The model's.
        files: What is to be labelled or scored.
        changes: Keys of `task` that differ from those of the training run.
        longest: The most tokens that the model takes.
    """
    recognized = keys_of_model(stored, files)
    if not (recognized or is_fine_tuned(stored.task)):
        no_head = ", and has no head that predicts tokens" if stored.task == FlexBertEncoder.stored_name else ""
        raise UserError(f"{stored.origin} is not a fine-tuned model{no_head}. Make one with `flexbert finetune`.")
    config = stored.description()["model_config"]
    outputs = len(stored.labels) or config.get("num_labels") or len(config.get("id2label") or "01")
    kind = stored.task
    if kind == "sequence_classification":
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        kind = "multi_label" if is_multi_label else "regression" if outputs == 1 else "classification"

    saved = recognized | {key: value for key, value in stored.task_inputs.items() if value is not None}
    label_type = saved.pop("label_type", "text")
    defaults = {"kind": kind, "max_seq_len": min(longest, TaskConfig.model_fields["max_seq_len"].default)}
    options = parse(TaskConfig, {**defaults, **saved, **changes, "train": files, "eval": files}, "The task")
    if options.max_seq_len > longest:
        raise UserError(f"{stored.origin} takes {longest} tokens at most. Lower --max-seq-len.")
    if "text" not in saved and not recognized and not options.text_pair and "text_pair" in column_names(files, options):
        options = options.replace(text_pair="text_pair")

    task = build_supervised_task(options, tokenizer)
    if isinstance(task, Classification):
        names = options.label_names or stored.labels or [str(number) for number in range(outputs)]
        if len(names) != outputs:
            raise UserError(f"--label-names lists {len(names)}, but the model has {outputs} labels. Name each.")
        task.resolve(label_names=names)
        task.label_type = label_type
    if isinstance(task, TokenClassification):  # version 0.2.0 stored a kind, and no label_type
        task.tags_lone_spaces = "kind" not in saved or "label_type" in stored.task_inputs
        task.is_trained = True
    task.find_columns(files)
    return task
