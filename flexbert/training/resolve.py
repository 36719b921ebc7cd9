"""Resolve a config against its data, its pretrained model and its checkpoint, into one frozen description of a run.

`open_inputs` needs no other rank, so it runs before the ranks connect. `resolve_run` adds where the run starts. The
trainer, `plan`, `doctor` and `sweep` all read the result, and the checkpoint stores its `description`.
"""

import copy
import json
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from flexbert import registry
from flexbert.checkpoint.format import Checkpoint, RunDescription, list_checkpoints
from flexbert.checkpoint.history import data_history
from flexbert.checkpoint.start import FIRST_START_OPTIONS, Start, names_checkpoint, should_resume
from flexbert.config.changes import milestones
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.duration import Duration
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock, Timeline
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import StoredModel, weights_digest
from flexbert.data.batch import StepBatch
from flexbert.data.hashing import digest_of
from flexbert.data.identity import check_same_tokenizer
from flexbert.data.order.mixture import samples_in_an_epoch
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import Plan, sizes_of
from flexbert.data.provenance import check_sources
from flexbert.data.sources import Sources, open_sources
from flexbert.data.tokenizer import Tokenizer, fast_backend, portable_files
from flexbert.errors import UserError
from flexbert.optim.schedules import Schedule
from flexbert.redact import redact
from flexbert.system.node import once_per_node
from flexbert.system.progress import phase
from flexbert.system.startup import resolve_precision
from flexbert.tasks.build import ResumedTask, build_corpus_task, open_labelled_data
from flexbert.tasks.probes import Probe, open_probes
from flexbert.tasks.task import Task
from flexbert.training import monitors, trackers  # noqa: F401  (they register their entries)
from flexbert.training.hf_bert import load_hf_config
from flexbert.training.pretrained import find_tokenizer, open_pretrained, own_checkpoint, resolve_architecture
from flexbert.watch.spikes import SpikeLog

log = logging.getLogger(__name__)

_SOURCES_LISTED = 20


@dataclass(frozen=True)
class Inputs:
    """What a run reads, opened and checked, and its config with all that follows from them filled in."""

    config: RunConfig
    task: Task
    tokenizer: Tokenizer
    train: Sources
    evaluation: Sources
    pretrained: StoredModel | None
    probes: dict[str, Probe] = field(default_factory=dict)
    hf_config: Any = None  # transformers' config, if the model is `hf_bert`

    @property
    def model_config(self) -> Any:
        return self.hf_config or self.config.model.architecture

    @cached_property
    def tokenizer_files(self) -> dict[str, str]:
        return portable_files(self.tokenizer) if self.tokenizer.is_fast else {}

    def with_model_options(self, options: Mapping[str, Any]) -> "Inputs":
        """Return a copy in which the model has these options."""
        if not self.hf_config:
            section = self.config.model.with_architecture(self.model_config.replace(**options))
            return replace(self, config=self.config.replace(model=section))
        hf_config = copy.deepcopy(self.hf_config)
        hf_config.update(dict(options))
        if self.config.task and (names := self.config.task.label_names):
            numbers = {name: number for number, name in enumerate(names)}
            hf_config.update({"id2label": dict(enumerate(names)), "label2id": numbers})
        return replace(self, hf_config=hf_config)

    def stored_model(self) -> StoredModel:
        """Return all that a saved model holds besides its weights."""
        stored = StoredModel(self.config.run_name, {}, task=self.task.head_name, tokenizer_files=self.tokenizer_files)
        if self.hf_config:
            stored = replace(stored, hf_config=json.loads(self.hf_config.to_json_string(use_diff=False)))
        else:
            stored = replace(stored, config=self.model_config.replace(compile_model=False))
        return self.task.describe_model(stored)

    def check_tokenizer_of(self, stored: StoredModel, fix: str) -> None:
        """Raise an error that ends with `fix` unless that model was trained with this run's tokenizer."""
        if self.tokenizer.is_fast:
            check_same_tokenizer(stored.tokenizer_files, fast_backend(self.tokenizer), stored.origin, fix)

    def evaluation_digests(self) -> dict[str, str]:
        """Return a hash of each evaluation set's content, by its name."""
        return {name: self.task.source_digest(source) for name, source in self.evaluation.items()}

    def other_digests(self) -> dict[str, str]:
        """Return digests of the plug-ins' files, of the task's own inputs and of the probes' data."""
        files = [Path(name).expanduser() for name in self.config.imports if name.endswith(".py")]
        plug_ins = {f"the plug-in {path.name}": digest_of(path.read_bytes().hex()) for path in files if path.is_file()}
        probes = {f"the data of the probe {name}": probe.fingerprint for name, probe in self.probes.items()}
        return plug_ins | self.task.input_digests() | probes


@dataclass(frozen=True)
class ResolvedRun:
    """What this job will train: from which checkpoint, on which documents, at which rates, until when."""

    inputs: Inputs
    start: Start
    phases: list[DataPhase]  # the data settings of the run so far; `plan` follows the last
    plan: Plan
    timeline: Timeline
    schedule: Callable[[Clock], float]
    pinned: dict[str, str]  # see `_pin_milestones`

    @property
    def config(self) -> RunConfig:
        return self.inputs.config

    @property
    def ended_early(self) -> bool:
        """Whether this job resumes its own run, and that run has already been ended by early stopping."""
        last = self.start.checkpoint
        return bool(self.start.resumes_itself and last and last.saved and last.saved.ended_early)

    @property
    def is_finished(self) -> bool:
        """Whether the checkpoint that the run continues has reached `max_duration`, or has stopped early."""
        last = self.start.continued
        return last is not None and (self.ended_early or Clock.from_timestamp(self.timeline, last.timestamp).done >= 1)

    @cached_property
    def clocks(self) -> "Clocks":
        return Clocks(self)

    @cached_property
    def warmup(self) -> Duration:
        """How long the learning rate rises."""
        return milestones(self.config.to_dict()).get("scheduler.t_warmup", Duration(0, "ba"))

    @cached_property
    def description(self) -> RunDescription:
        """The run as plain values, for its checkpoints."""
        inputs = self.inputs
        digests = {
            "weights": self._digest_of_first_weights(),
            "evaluation": inputs.evaluation_digests(),
            "others": inputs.other_digests(),
        }
        model = inputs.stored_model().description()
        settings = redact(self.config.to_dict())
        return RunDescription(settings, model, inputs.tokenizer_files, self.phases, digests, self.pinned)

    def _digest_of_first_weights(self) -> str | None:
        """Return a hash of the weights that the run first started from, or None if they were random or unknown."""
        start, growth = self.start, self.config.init_from_checkpoint
        if start.checkpoint and (start.resumes_itself or start.is_in(self.config.run_folder)):
            return start.checkpoint.saved.run.input_digests.get("weights") if start.checkpoint.saved else None
        first = start.checkpoint or (read_model(growth.source) if growth else self.inputs.pretrained)
        return weights_digest(first.weights) if first else None

    def stage_at(self, step: int, *others: Any) -> list[Any]:
        """Return a value that changes whenever the loss is expected to jump, so that the spike guard starts afresh.

        Args:
            step: Counted from 1.
            others: What else changes how the run learns, such as the task's own stage.
        """
        data_phase, corpus = self.plan.phase, self.config.train_loader.corpus
        position = data_phase.position_after(step - 1)
        changes = sum(change.at <= position for change in corpus.schedule) if corpus else 0
        mask_rate = corpus and corpus.mlm_probability
        return [data_phase.steps_before, changes, mask_rate, self.inputs.task.name, *filter(None, others)]

    def clock_after(self, clock: Clock, batch: StepBatch) -> Clock:
        """Return the clock once this batch has been trained."""
        data_phase, tokens = self.plan.phase, batch.global_tokens
        if self.config.count_padding_tokens:
            tokens = data_phase.batch_size_at(batch.step) * data_phase.order.max_seq_len
        return clock.after(batch.step, batch.global_samples, tokens, int(self.plan.epochs_after(batch.step)))


class Clocks:
    """Computes the run's clock after any future step, by a seek in the data order and without listing the steps."""

    def __init__(self, run: ResolvedRun) -> None:
        config = run.config
        self.plan, self.counts_padding = run.plan, config.count_padding_tokens
        timeline, last = run.timeline, run.start.continued
        self.start = Clock.from_timestamp(timeline, last.timestamp) if last else Clock(timeline)
        decisions = SpikeLog.read(config.run_folder) if config.run_folder and run.start.resumes_itself else None
        rollbacks = [(each.first, each.last) for each in (decisions or SpikeLog()).rollbacks]
        self.skipped = sorted([*config.skip_steps, *rollbacks])
        self._sizes: dict[int, np.ndarray] = {}
        self.end = self.start if run.is_finished else self.after(self.step_reaching(timeline.end))

    def after(self, step: int) -> Clock:
        """Return the step, sample and token counts that the run will have after `step`, less any skipped steps."""
        stretches, position = list(self._unskipped_ranges(step)), self.plan.phase.position_after
        if not stretches:
            return self.start
        tokens, samples = self.trained(step).sum(axis=0).tolist()
        if self.counts_padding:
            tokens = sum(position(last) - position(before) for before, last in stretches)
        last = stretches[-1][1]
        return self.start.after(last, samples, tokens, int(self.plan.epochs_after(last)))

    def trained(self, step: int) -> np.ndarray:
        """Return [sources, 2]: each source's tokens and samples from this job's start up to `step`."""
        parts = (
            self._consumed_after(last) - self._consumed_after(before) for before, last in self._unskipped_ranges(step)
        )
        return sum(parts, np.zeros((len(self.plan.lines), 2), np.int64))

    def step_reaching(self, duration: Duration) -> int:
        """Return the first step after which `duration` has been trained."""
        wanted, start = self.start.timeline.resolve(duration), self.start
        origin, left = self.plan.phase.position_after(start.step), wanted.value - start.elapsed(wanted.unit)

        def gain(step: int) -> int:
            """Return how much this job will have trained after `step`, in the unit of the wanted duration."""
            return self.after(step).elapsed(wanted.unit) - start.elapsed(wanted.unit)

        # A clock runs nearly in step with the run position, so a few guesses land beside the answer.
        guess = start.step + 1
        for _ in range(3):
            if gained := gain(guess):
                guess = self.step_at(origin + (self.plan.phase.position_after(guess) - origin) * left / gained)
        low, high, reach = guess - 1, guess, 1
        while gain(high) < left:
            low, high, reach = high, high + reach, 2 * reach
        while low > start.step and gain(low) >= left:
            low, high, reach = max(start.step, low - reach), low, 2 * reach
        return bisect_left(range(high), left, low + 1, key=gain)

    def step_at(self, position: float) -> int:
        """Return the first step of this job that ends at or past `position`, in budgeted tokens since the run began."""
        return bisect_left(range(1 << 48), position, self.start.step + 1, key=self.plan.phase.position_after)

    def _unskipped_ranges(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield each range of steps up to `step` that is not skipped, as (the step before it, its last step)."""
        before = self.start.step
        for low, high in [*self.skipped, (step + 1, step + 1)]:
            if before < (last := min(low - 1, step)):
                yield before, last
            before = max(before, high)

    def _consumed_after(self, step: int) -> np.ndarray:
        """Return [sources, 2]: the tokens and samples of each source that come before its cursor after `step`."""
        if step not in self._sizes:
            cursors = self.plan.cursors_after(step)
            self._sizes[step] = np.array([line.size_before(cursors[line.source]) for line in self.plan.lines])
        return self._sizes[step]


def open_inputs(config: RunConfig, expected: Checkpoint | None = None) -> Inputs:
    """Open the pretrained model, the tokenizer and the data, build the task, and resolve the architecture.

    `expected` stands in for the pretrained model, when planning a recipe's later stage.
    """
    config = config.replace(callbacks=config.callbacks.checked("callback"), loggers=config.loggers.checked("logger"))
    config, pretrained = open_pretrained(config, expected)
    tokenizer = find_tokenizer(config, pretrained)
    with phase("Opening the data"):
        if config.task:
            task, train, sets = open_labelled_data(config.task, tokenizer, config.seed, _resumed_task(config))
            config = config.replace(task=task.options)
            inputs = Inputs(config, task, tokenizer, {DEFAULT_SOURCE: train}, sets, pretrained)
        else:
            inputs = _open_corpora(config, tokenizer, pretrained)
        inputs = replace(inputs, probes=open_probes(config, tokenizer))

    config, stated = inputs.config, config.model.options
    if config.model.name == "hf_bert":
        inputs = replace(inputs, hf_config=load_hf_config(config, tokenizer, pretrained))
    else:
        architecture = resolve_architecture(config, tokenizer, pretrained, inputs.task.is_causal)
        inputs = replace(inputs, config=config.replace(model=config.model.with_architecture(architecture)))
    options = inputs.task.model_options(inputs.model_config, stated, pretrained)
    for key in (key for key in options if key in stated and stated[key] != options[key]):
        log.warning(f"{key} is {stated[key]}, but the task has {options[key]}, which the model now has too.")
    return inputs.with_model_options(options)


def resolve_run(inputs: Inputs, start: Start, world_size: int) -> ResolvedRun:
    """Return the run that these inputs give from `start`. Every rank works out the same one.

    Args:
        inputs: From `open_inputs`.
        start: From `choose_start`.
        world_size: The number of ranks, which decides the batch-size warmup of a new run.
    """
    if start.checkpoint:
        inputs = _fit_to_checkpoint(inputs, start, start.checkpoint)
    if inputs.config.device in (None, "gpu") and torch.cuda.is_available():
        precision = resolve_precision(inputs.config.precision, torch.device("cuda"))
        inputs = replace(inputs, config=inputs.config.replace(precision=precision))
    config, sources = inputs.config, inputs.train

    phases, unseen = data_history(config, sources, start, world_size)
    plan = Plan(sources, phases[-1], unseen)
    plan.samples(start.step + 1)  # the seek, which the loader's workers will inherit
    sizes, corpus = sizes_of(sources, plan.phase.order), config.train_loader.corpus
    epoch = Duration(samples_in_an_epoch(corpus, sizes) if corpus else sizes[DEFAULT_SOURCE].samples, "sp")
    if any(line.epoch_size == line.order.epoch_limit for line in plan.lines):
        epoch = Duration(config.train_subset_num_batches, "ba")
    timeline = Timeline(config.max_duration, epoch)
    inputs, pinned = _pin_milestones(inputs, start, plan, timeline)
    config = inputs.config
    schedule = registry.build("scheduler", config.scheduler.name, config.scheduler.arguments())
    if isinstance(schedule, Schedule):
        schedule(Clock(timeline))  # so that a mistake shows before the model is built

    run = ResolvedRun(inputs, start, phases, plan, timeline, schedule, pinned)
    if run.is_finished and start.path and not start.is_in(config.run_folder):
        raise UserError(
            f"{start.path} is already past max_duration ({config.max_duration}). "
            "Raise max_duration, or set reset_time: true to start a new stage."
        )
    if corpus:
        _log_sources(plan)
    return run


def _fit_to_checkpoint(inputs: Inputs, start: Start, checkpoint: Checkpoint) -> Inputs:
    """Check the checkpoint's tokenizer, and return the inputs with what a resume keeps from the checkpoint.

    That is the options of the run's first start, such as `load_path`, and those of a fine-tuning task's head.
    """
    config = inputs.config
    trained = from_checkpoint(checkpoint, config.load_ignore_options)
    mapping = "to map its embeddings, start a new run from it by model.pretrained_checkpoint"
    inputs.check_tokenizer_of(trained, f"Set model.tokenizer_name to that one; or, {mapping}.")
    if start.resumes_itself and checkpoint.saved:  # how the run began stays on record when the config drops it
        if names_checkpoint(config, checkpoint):
            config = config.replace(load_path=None)
        began = {key: getattr(config, key) or checkpoint.config[key] for key in FIRST_START_OPTIONS}
        inputs = replace(inputs, config=config.replace(**began))
    if not config.task:
        return inputs
    options = trained.config.to_dict() if trained.config else trained.hf_config or {}
    return inputs.with_model_options(inputs.task.options_to_keep(options))


def _pin_milestones(inputs: Inputs, start: Start, plan: Plan, timeline: Timeline) -> tuple[Inputs, dict[str, str]]:
    """Replace a fraction of the run, such as `causal_until: 0.25dur`, by a fixed time where it would otherwise move.

    A milestone that the run has passed stays where it was when `max_duration` changes. And a run of a single step has
    no warmup, which would leave it with a learning rate of 0.

    Returns:
        The inputs with those times, and the fraction that the config gave for each key.
    """
    config, last = inputs.config, start.continued
    asked = {key: time for key, time in milestones(config.to_dict()).items() if time.unit == "dur" and time.value}
    times = {}
    if last and last.saved:
        clock = Clock.from_timestamp(
            Timeline(Duration.parse(last.config["max_duration"]), timeline.epoch), last.timestamp
        )
        for key, stored in milestones(last.config).items():
            if key not in asked or str(asked[key]) != last.saved.run.pinned.get(key, str(stored)):
                continue
            time = clock.timeline.resolve(stored)
            can_mix_units = key != "scheduler.t_warmup" or not time.value or time.unit == timeline.end.unit
            if clock.has_reached(time) and time != timeline.resolve(asked[key]) and can_mix_units:
                times[key] = time
    elif not last and "scheduler.t_warmup" in asked and timeline.end.unit != "ba":
        samples, tokens = plan.samples(1), plan.phase.position_after(1)
        tokens = tokens if config.count_padding_tokens else int(samples["length"].sum())
        if Clock(timeline, 1, len(samples), tokens).done >= 1:
            times["scheduler.t_warmup"] = Duration(0, "ba")

    for key, time in times.items():
        log.info(f"{key} is {asked[key]}, which in this run is {time}.")
        config = config.replace_at(key, time)
    is_task_changed = any(key.startswith("objective.") for key in times)
    task = build_corpus_task(config, inputs.tokenizer)[0] if is_task_changed else inputs.task
    return replace(inputs, config=config, task=task), {key: str(asked[key]) for key in times}


def _open_corpora(config: RunConfig, tokenizer: Tokenizer, pretrained: StoredModel | None) -> Inputs:
    """Open the sources of a pretraining run, and check that they were tokenized with this tokenizer."""
    task, objective = build_corpus_task(config, tokenizer)
    opened = [open_sources(loader, lambda: tokenizer) for loader in config.loaders_in_use]
    train, evaluation = opened[0], opened[1] if len(opened) > 1 else {}

    trained_on = {source.index.meta.fingerprint for source in train.values()}
    if seen := [source.origin for source in evaluation.values() if source.index.meta.fingerprint in trained_on]:
        log.warning(f"The run also trains on its evaluation data, {seen[0]}, so that loss is not a held-out one.")
    is_a_restart = bool(config.run_folder and should_resume(config) and list_checkpoints(config.run_folder))
    for loader, sources in zip(config.loaders_in_use, opened, strict=True):
        if loader.dataset.check_tokenizer and tokenizer.is_fast:
            check = partial(check_sources, cast(Any, sources), tokenizer, loader.dataset, is_a_restart)
            once_per_node(["tokenizer of", loader.dataset.to_dict()], check)
    task.learn_from_sources(train)
    return Inputs(config.replace(objective=objective), task, tokenizer, train, evaluation, pretrained)


def _resumed_task(config: RunConfig) -> ResumedTask | None:
    """Return the task's kind, label names and data fingerprint from the checkpoint to resume, or None without one."""
    newest = own_checkpoint(config)
    if not (newest and newest.saved and newest.config["task"]):
        return None
    task, last_phase = newest.config["task"], newest.saved.run.phases[-1]
    return ResumedTask(task["kind"], task["label_names"], last_phase.fingerprints[DEFAULT_SOURCE])


def _log_sources(plan: Plan) -> None:
    """Log each source's size and the tokens lost to truncation at `max_seq_len`. Over 20 sources are summed."""
    groups = [(plan.sources[line.source].origin, [line]) for line in plan.lines]
    for name, lines in groups if len(groups) <= _SOURCES_LISTED else [(f"{len(groups):,} sources", plan.lines)]:
        documents = sum(line.index.meta.documents for line in lines)
        tokens = sum(line.tokens for line in lines)
        left_out = 1 - tokens / sum(line.index.meta.tokens for line in lines)
        log.info(
            f"{name}: {documents:,} documents and {tokens:,} tokens an epoch; "
            f"the cut at {plan.phase.order.max_seq_len} leaves out {left_out:.1%}"
        )
