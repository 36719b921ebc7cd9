"""The rules that a resolved run must pass before step 1. `train`, `plan`, `doctor` and `sweep` all apply them.

Each rule yields a `Problem` for what is probably a mistake and would spoil the result. `allow` accepts one by name.
"""

import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from flexbert.config.changes import changes_between, listed_changes, milestones, with_defaults
from flexbert.config.model import FlexBertConfig
from flexbert.config.optimization import OptimizerConfig, SchedulerConfig
from flexbert.convert.read import from_checkpoint
from flexbert.errors import UserError
from flexbert.optim.schedules import Schedule
from flexbert.training.rerun import check_rerun
from flexbert.training.resolve import ResolvedRun

log = logging.getLogger(__name__)

_HYPERPARAMETER_KEY = re.compile(r"optimizer\.(lr|betas|eps|weight_decay|momentum|layer_decay|groups\.\w+\.\w+)")
_ADAPTABLE_OPTION = re.compile(r"\w*(rotary_emb_base|sliding_window|global_attn|causal)")  # a stage may change these
_MAX_UNTRAINED_SHARE = 0.05  # of a moving average of the weights
_MAX_DECOUPLED_DECAY = 1e-3  # Composer warns from here
_MAX_DECAY_PER_STEP = 0.02
_MAX_TRIAL_STEPS = 100


class Problem(NamedTuple):
    """A reason to refuse a run."""

    name: str | None  # what accepts it in `allow`; None if nothing does
    text: str  # the cause, and then the fix
    key: str | None = None  # the setting that does not fit in the run's length, if that is the problem


def check_run(run: ResolvedRun, may_change: bool = True) -> None:
    """Raise a `UserError` that lists every problem of the run which the config's `allow` does not accept.

    If it returns and `run.is_finished`, the results in the run's folder are those that this config would give.

    Args:
        run: From `resolve_run`.
        may_change: Whether a run that has begun may go on under other settings.
    """
    if check_rerun(run, may_change) or run.is_finished:
        return  # what has begun can always be finished
    rules = (
        _check_single_step_learns,
        _check_schedules_fit_run,
        _check_ema_half_life,
        _check_weight_decay,
        _check_model_fits_in_ram,
        _check_dataset_location_is_read,
        _check_documents_fill_context,
        _check_optimizer_unchanged,
        _check_architecture_unchanged,
    )
    allowed = run.config.allow
    problems = [problem for rule in rules for problem in rule(run) if problem.name not in allowed]
    if cut_short := [problem for problem in problems if _is_cut_short_by_a_trial(run, problem)]:
        keys = ", ".join(dict.fromkeys(str(problem.key) for problem in cut_short))
        log.warning(f"max_duration={run.config.max_duration} makes this a trial, which ends too soon for {keys}.")
        problems = [problem for problem in problems if problem not in cut_short]
    if not problems:
        return
    lines = [problem.text for problem in problems]
    if all(problem.name for problem in problems):
        names = ",".join(dict.fromkeys([*allowed, *(str(problem.name) for problem in problems)]))
        lines.append(f"To train like this anyway, add '{run.config.override(f'allow=[{names}]')}'.")
    raise UserError("\n".join(lines))


def _is_cut_short_by_a_trial(run: ResolvedRun, problem: Problem) -> bool:
    """Return whether the setting is the file's own, and only an override of `max_duration` cuts it short."""
    overridden = run.config.overridden_keys
    if not (problem.key and run.clocks.end.step <= _MAX_TRIAL_STEPS and "max_duration" in overridden):
        return False
    return not any(f"{problem.key}.".startswith(f"{key}.") for key in overridden)


def _check_single_step_learns(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if the run has only one step, and the warmup gives that step a learning rate of 0."""
    clocks = run.clocks
    is_one_step = clocks.end.step == clocks.start.step + 1 == 1
    if is_one_step and isinstance(run.schedule, Schedule) and run.schedule(clocks.start) < 1e-6:
        yield Problem(
            "short_run",
            "The run has only one step, and the warmup gives that a learning rate of 0, so it would learn nothing. "
            "Train longer, use a smaller batch, or set scheduler.t_warmup=0ba.",
            "scheduler.t_warmup",
        )


def _check_schedules_fit_run(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem for each warmup, decay or scheduled change that ends after the run, or an unused `t_max`."""
    timeline, clocks, phase = run.timeline, run.clocks, run.plan.phase
    end, last_step = clocks.end, clocks.after(clocks.end.step - 1)

    def too_long(key: str, value: object, consequence: str) -> Problem:
        """Return the `short_run` problem for a config key whose time lies past the run's end."""
        length = f"{end.step:,} steps and {end.tokens:,} tokens"
        text = f"{key} is {value}, but the run ends after {length}, {consequence}. Lower it."
        return Problem("short_run", text, key)

    for key, time in milestones(run.config.to_dict()).items():
        if key == "scheduler.t_warmup":
            if not end.has_reached(time):
                yield too_long(key, time, "before the learning rate has warmed up")
        elif not last_step.has_reached(time):
            yield too_long(key, time, "so no step comes after that")

    scheduler = run.config.scheduler
    if isinstance(scheduler, SchedulerConfig):
        key = "t_cooldown" if scheduler.name == "cosine_inverse_sqrt" else "t_decay"
        has_final_decay = scheduler.name in ("warmup_stable_decay", "cosine_inverse_sqrt")
        if has_final_decay and not end.has_reached(getattr(scheduler, key)):
            yield too_long(f"scheduler.{key}", getattr(scheduler, key), "so the rate never has its peak")
        if scheduler.name == "one_minus_sqrt" and not end.has_reached(scheduler.t_max):
            yield too_long("scheduler.t_max", scheduler.t_max, "before the rate has decayed")
        if scheduler.name != "one_minus_sqrt" and timeline.resolve(scheduler.t_max) != timeline.end:
            text = f"scheduler.t_max is {scheduler.t_max}, but {scheduler.name} ends at max_duration. Remove it."
            yield Problem("unused_settings", text)

    loader = run.config.train_loader
    if phase.warmup and phase.position_after(end.step) < phase.warmup[-1][0]:
        key = "train_loader.batch_size_warmup_tokens"
        yield too_long(key, f"{loader.batch_size_warmup_tokens}tok", "before the batch has its full size")
    for change in loader.corpus.schedule if loader.corpus else []:
        if change.at > phase.position_after(end.step - 1):
            yield too_long("train_loader.dataset.schedule", f"to change at {change.at}tok", "before that change")
    rope = run.config.algorithms.rope_schedule
    if rope and rope.warmup_tokens > end.tokens:
        key = "algorithms.rope_schedule.warmup_tokens"
        yield too_long(key, f"{rope.warmup_tokens}tok", "before the base has reached max_rope_theta")


def _check_ema_half_life(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if the final EMA, which is what gets saved, would still be too much its initial weights."""
    ema, clocks = run.config.algorithms.ema, run.clocks
    if not ema or not clocks.end.has_reached(ema.ema_start):
        return
    interval, smoothing = ema.interval_and_smoothing()
    every, first = run.timeline.resolve(interval), run.timeline.resolve(ema.ema_start)
    share_of_run = 1 - first.value / max(1, clocks.end.elapsed(first.unit))
    old_share = smoothing ** (share_of_run * clocks.end.elapsed(every.unit) // max(1, every.value))
    starts_untrained = not (first.value or run.start.checkpoint or run.config.model.pretrained_source)
    if old_share > (_MAX_UNTRAINED_SHARE if starts_untrained else 0.5):
        key = "half_life" if ema.smoothing is None else "smoothing"
        yield Problem(
            "short_run",
            f"algorithms.ema.{key} is {getattr(ema, key)}, so after {clocks.end.step:,} steps the saved average "
            f"would still be {old_share:.0%} the weights that it started from. Lower it.",
        )


def _check_weight_decay(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if weight decay takes over 2% off the weights per step, or over 0.1% if it is decoupled."""
    optimizer = run.config.optimizer
    if not isinstance(optimizer, OptimizerConfig):
        return
    settings = {"optimizer": (optimizer.lr, optimizer.weight_decay)}
    for role, group in optimizer.groups.items():
        if group.weight_decay is not None:
            settings[f"optimizer.groups.{role}"] = (group.lr or optimizer.lr, group.weight_decay)
    is_decoupled = optimizer.name.startswith("decoupled")
    for section, (lr, decay) in settings.items():
        per_step = decay if is_decoupled else lr * decay
        if per_step > (_MAX_DECOUPLED_DECAY if is_decoupled else _MAX_DECAY_PER_STEP):
            hint = f" It is not multiplied by the rate: AdamW's {decay:g} is {lr * decay:g} here." * is_decoupled
            yield Problem(
                "strong_weight_decay",
                f"{section}.weight_decay is {decay:g}, so {optimizer.name} takes {100 * per_step:.3g}% off the "
                f"weights at every step.{hint} Lower it.",
            )


def _check_dataset_location_is_read(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if a dataset sets `local` or `remote`, but none of its streams reads from there."""
    for name, loader in zip(("train_loader", "eval_loader"), run.config.loaders_in_use, strict=False):
        corpus = loader.corpus
        for key in ("local", "remote") if corpus and corpus.streams else ():
            place = getattr(corpus, key)
            used = [getattr(location, key) or "" for location in loader.dataset.locations.values()]
            if place and not any(each.startswith(place.rstrip("/")) for each in used):
                yield Problem(
                    "unused_settings",
                    f"{name}.dataset.{key} is {place}, but each stream names its own, so that data is not read. "
                    "Add a stream for it, or set it to null.",
                )


def _check_documents_fill_context(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if `max_seq_len` has been raised, but no document exceeds both the old one and half the new."""
    checkpoint = run.start.checkpoint
    if not (checkpoint and checkpoint.saved and run.config.train_loader.corpus):
        return
    before = checkpoint.saved.run.phases[-1].order.max_seq_len
    now, longest = run.plan.phase.order.max_seq_len, 0
    if now <= before:
        return
    for source in run.plan.sources.values():
        for lengths in source.index.chunks():
            longest = max(longest, int(lengths.max()))
            if longest > max(before, now // 2):
                return
    yield Problem(
        "short_documents",
        f"max_seq_len goes from {before:,} to {now:,}, but the longest document has {longest:,} tokens, so later "
        f"positions would not be trained. Prepare the data again, from long texts and with --max-seq-len {now}.",
    )


def _check_model_fits_in_ram(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if the fp32 weights alone exceed this machine's RAM. `hf_bert` is not checked."""
    if run.inputs.hf_config:
        return
    model = run.inputs.model_config
    per_layer = 4 * model.hidden_size + 2 * model.intermediate_size
    parameters = model.hidden_size * (model.vocab_size + model.num_hidden_layers * per_layer)
    if 4 * parameters > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        text = f"The model has over {parameters:,} parameters, which this machine's memory cannot hold."
        yield Problem(None, f"{text} Check the sizes in model.model_config.")


def _check_optimizer_unchanged(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if optimizer hyperparameters differ from the checkpoint's without `restart_override`."""
    checkpoint = run.start.checkpoint
    if not checkpoint or run.start.weights_only or run.config.restart_override:
        return
    if "allow" not in checkpoint.config:  # up to 0.2.0, what is stored may not have been in force: see `TrainState`
        return
    changes = changes_between(with_defaults(checkpoint.config), run.config.to_dict())
    if "optimizer.name" in changes:  # only Muon has a momentum, so it comes and goes with the name
        changes.pop("optimizer.momentum", None)
    listed = listed_changes([text for key, text in changes.items() if _HYPERPARAMETER_KEY.fullmatch(key)])
    if listed:
        yield Problem(None, f"Since {checkpoint.path}, {listed}. Set restart_override: true to apply that, or undo it.")


def _check_architecture_unchanged(run: ResolvedRun) -> Iterator[Problem]:
    """Yield a problem if a changed model option would make the starting weights compute something else.

    A new RoPE base, attention window or causality, which training can adapt to, is only logged. But a new stage that
    lowers the RoPE base has most likely lost the setting of the stage before.
    """
    checkpoint, config = run.start.checkpoint, run.config
    trained = from_checkpoint(checkpoint, config.load_ignore_options) if checkpoint else run.inputs.pretrained
    if not (trained and trained.config) or run.inputs.hf_config:
        return
    changes = _spelled_out(trained.config).changes_to(_spelled_out(config.model.architecture))
    breaking = [change for change in changes if not _ADAPTABLE_OPTION.match(change)]
    if breaking := [change for change in breaking if checkpoint or not change.startswith("head_")]:  # a head may be new
        yield Problem(
            "new_architecture",
            f"From {trained.origin} to this run, {listed_changes(breaking)}, so its weights would compute something "
            "else. Set model.model_config as it was.",
        )
    is_new_stage, base = run.start.reset_time or bool(run.start.data_from), trained.config.rotary_emb_base
    if is_new_stage and config.model.architecture.rotary_emb_base < base:
        schedule = ", and algorithms.rope_schedule to null" if config.algorithms.rope_schedule else ""
        yield Problem(
            "new_architecture",
            f"{trained.origin} ends with a RoPE base of {base}, and this stage would go back to "
            f"{config.model.architecture.rotary_emb_base}. Set model.model_config.rotary_emb_base to {base}{schedule}.",
        )
    if changes and not run.start.resumes_itself and (checkpoint or is_new_stage):
        level = logging.INFO if is_new_stage else logging.WARNING
        log.log(level, f"From {trained.origin} to this run, {listed_changes(changes)}.")


def _spelled_out(model: FlexBertConfig) -> FlexBertConfig:
    """Return the model with one spelling for options that have several, so that only real changes show."""
    rope_dim = model.rotary_emb_dim or model.head_size
    return model.replace(
        rotary_emb_dim=rope_dim,
        local_attn_rotary_emb_dim=model.local_attn_rotary_emb_dim or rope_dim,
        normalization=model.normalization.removeprefix("triton_"),
    )
