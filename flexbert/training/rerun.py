"""Starting a run again: what has changed since its checkpoint, and whether a finished run's results still stand."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, Checkpoint, RunDescription, open_checkpoint
from flexbert.checkpoint.start import is_asked_to_resume
from flexbert.config.changes import FIRST_START_KEY, Provenance, flatten, listed_changes, with_defaults
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.model_section import GrowthConfig, ModelSection
from flexbert.config.run import RunConfig
from flexbert.convert.read import read_model
from flexbert.convert.stored import weights_digest
from flexbert.data.hashing import digest_of
from flexbert.errors import UserError
from flexbert.system.files import write_json
from flexbert.system.remote import is_url
from flexbert.training.resolve import ResolvedRun

log = logging.getLogger(__name__)

_FIRST_WEIGHTS = "the model that it started from"


def check_rerun(run: ResolvedRun, may_change: bool = True) -> bool:
    """Compare a run with the checkpoint in its own folder, and raise for a change that cannot take effect.

    Args:
        run: The run that is about to start.
        may_change: Whether an unfinished run may go on under other settings.

    Returns:
        Whether the run only continues what its checkpoint began, with nothing changed.
    """
    config, start, last = run.config, run.start, run.start.continued
    if not (last and config.run_folder and (start.resumes_itself or start.is_in(config.run_folder))):
        return False
    if not last.saved:  # upstream records no settings
        return False
    may_change &= not run.is_finished and (is_asked_to_resume(config) or not start.resumes_itself)
    earlier, now = _provenance(last.saved.run), _provenance(run.description)
    source = _initial_weights_source(now.settings)
    is_new_source = source != _initial_weights_source(earlier.settings)
    if source and earlier.digests[_FIRST_WEIGHTS] and (config.task or is_new_source or not may_change):
        now.digests[_FIRST_WEIGHTS] = _digest_of_source(config, source, asks_the_hub=is_new_source or not may_change)

    if not may_change:
        now.require_same(
            earlier, f"The run in {config.run_folder} has trained to step {last.step}", _how_to_change(run)
        )
    changes = now.changes_since(earlier)
    if start.resumes_itself:
        has_only_moved = (
            earlier.digests[_FIRST_WEIGHTS] and now.digests[_FIRST_WEIGHTS] and _FIRST_WEIGHTS not in changes
        )
        _check_changes_apply(config, last.step, changes, source if is_new_source and not has_only_moved else None)
    if changes:
        listed = listed_changes(list(changes.values()))
        log.warning(
            f"Since step {last.step}, {listed}. The run goes on from that step; to start over, {_new_run_hint(config)}."
        )
    if run.is_finished and not last.saved.run.input_digests:
        log.warning("An earlier release trained this run, so its evaluation data and first weights cannot be checked.")
    best = last.state["callbacks"].get("Scorer", {}).get("best")
    if run.is_finished and best and not start.url:
        _check_best(config.run_folder, best)
    return not changes


def _provenance(run: RunDescription) -> Provenance:
    """Return the run's settings and its inputs' digests, by the names that messages use, to compare two runs."""
    stored = run.input_digests
    digests = {
        _FIRST_WEIGHTS: stored.get("weights"),
        "the evaluation data": digest_of(stored["evaluation"]) if "evaluation" in stored else None,
        **stored.get("others", {}),
    }
    for name, fingerprint in run.phases[-1].fingerprints.items():
        digests["the training data" + ("" if name == DEFAULT_SOURCE else f" of the stream {name}")] = fingerprint
    return Provenance(with_defaults(run.config), digests)


def _check_changes_apply(config: RunConfig, step: int, changes: dict[str, str], new_source: str | None) -> None:
    """Raise for a change that a run in progress cannot take, such as other weights to start from."""
    settings = flatten(config.to_dict())
    too_late = [text for key, text in changes.items() if FIRST_START_KEY.fullmatch(key) and settings.get(key)]
    if new_source:
        too_late.append(f"the config now starts it from {new_source}")
    if too_late:
        raise UserError(
            f"The run in {config.run_folder} is at step {step}, and {listed_changes(too_late)}. That applies only "
            f"when a run first starts. Change it back; or, for a new stage, {_new_run_hint(config)}."
        )
    if config.task and "the evaluation data" in changes:
        raise UserError(
            f"The evaluation data has changed since the run in {config.run_folder} began, so its scores cannot be "
            f"compared with its best so far. Put that data back, or {_new_run_hint(config)}."
        )


def _new_run_hint(config: RunConfig) -> str:
    """Return the advice on how to start a separate run, for an error message."""
    return "choose another save_folder" + (" (--out)" if config.task else "")


def _how_to_change(run: ResolvedRun) -> str:
    """Return the advice for a user whose run has a checkpoint that was trained with other settings."""
    if not run.is_finished and is_asked_to_resume(run.config):
        return "Undo that, or choose another --out."
    go_on = "" if run.is_finished else "To go on with the run, set autoresume: true. "
    settings = map(run.config.override, [f"load_path={run.start.path}", "load_weights_only=true"])
    return (
        f"{go_on}To train anew, {_new_run_hint(run.config)}; to start that from these weights, "
        f"add {' '.join(settings)}."
    )


def _initial_weights_source(settings: dict[str, Any]) -> str | None:
    """Return the path or name that a run with these settings gets its initial weights from; None if random."""
    model, growth = settings["model"], settings["init_from_checkpoint"]
    if settings["load_path"] or growth:
        return settings["load_path"] or GrowthConfig(**growth).source
    return ModelSection.model_validate(model).pretrained_source


def _digest_of_source(config: RunConfig, source: str, asks_the_hub: bool) -> str | None:
    """Return a digest of the initial weights at `source`, or None if they cannot be checked.

    That is so for a URL, a file in the run's own folder, an unreadable model, and a hub name unless `asks_the_hub`.
    """
    path, folder = Path(source).expanduser().resolve(), config.run_folder
    if is_url(source) or (folder and folder.resolve() in (path, path.parent)) or not (asks_the_hub or path.exists()):
        return None
    try:
        model = open_checkpoint(path) if config.load_path else read_model(source)
    except UserError as error:
        log.warning(f"The model that this run started from cannot be checked: {error}")
        return None
    return weights_digest(model.weights)


def _check_best(folder: Path, best: dict[str, Any]) -> None:
    """Raise if the best checkpoint is missing or damaged. Rewrite metrics.json if it differs from the scores `best`."""
    try:
        step = Checkpoint.open(folder / BEST_NAME, verify=True).step
        if step != best["step"]:
            raise UserError(f"{folder / BEST_NAME} is of step {step}, not of step {best['step']}.")
    except UserError as error:
        raise UserError(
            f"The run has finished, but its best checkpoint is lost. {error} Restore it from a backup, "
            "or train again in another save_folder (--out)."
        ) from None
    with suppress(OSError, ValueError):
        if digest_of(json.loads((folder / SCORES_NAME).read_bytes())) == digest_of(best):
            return
    log.warning(f"{folder / SCORES_NAME} was missing or changed, and is written again from the checkpoint.")
    write_json(folder / SCORES_NAME, best)
