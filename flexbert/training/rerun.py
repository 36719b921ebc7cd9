"""Starting a run again: what has changed since its checkpoint, and whether a finished run's results still stand."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, Checkpoint, open_checkpoint
from flexbert.checkpoint.start import Start
from flexbert.config.changes import changes_between, listed_changes
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.run import RunConfig
from flexbert.config.section import parse
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.weights import weights_digest
from flexbert.data.hashing import digest_of
from flexbert.errors import UserError
from flexbert.system.files import write_json
from flexbert.system.remote import is_url
from flexbert.training.resolve import Inputs

log = logging.getLogger(__name__)


def check_start(inputs: Inputs, start: Start) -> None:
    """A checkpoint's weights are taken as they are, so they must mean to this run what they meant to that one."""
    config = inputs.config
    if not start.checkpoint:
        return
    stored = from_checkpoint(start.checkpoint, config.load_ignore_options)
    mapping = "to map its embeddings, start a new run from it by model.pretrained_checkpoint"
    inputs.check_tokenizer_of(stored, f"Set model.tokenizer_name to that one; or, {mapping}.")
    if start.resumes_itself:
        check_rerun(inputs, start)
    elif stored.config and not inputs.hf_config and (changes := stored.config.changes_to(config.model.architecture)):
        log.warning(f"From {stored.origin} to this run, {listed_changes(changes)}.")


def check_rerun(inputs: Inputs, start: Start) -> None:
    """A run in progress is told of changes. A finished one refuses them, since they would have no effect."""
    config = inputs.config
    if not (start.resumes_itself and (last := start.checkpoint) and (own := last.saved) and config.run_folder):
        return
    is_over = bool(own.finished and (own.ended_early or "max_duration" not in _new_settings(config, last)))
    changes, digests = changes_since(last, inputs, thorough=is_over), own.run.input_digests

    listed, folder = listed_changes(list(changes.values())), config.run_folder
    anew = "choose another save_folder" + (" (--out)" if config.task else "")
    if is_over and changes:
        raise UserError(
            f"The run in {folder} ended at step {last.step}, and since then {listed}. Nothing was trained. To train "
            f"with that, {anew}; to start it from these weights, add load_path={last.path} load_weights_only=true."
        )
    if config.task and "evaluation" in changes:
        raise UserError(
            f"The evaluation data has changed since the run in {folder} began, so its scores cannot be compared "
            f"with its best so far. Put that data back, or {anew}."
        )
    if changes:
        log.warning(f"Since step {last.step}, {listed}. The run goes on from that step; to start over, {anew}.")
    if is_over and not digests:
        log.warning("An earlier release trained this run, so its evaluation data and first weights cannot be checked.")
    if is_over and (best := last.state["callbacks"].get("Scorer", {}).get("best")) and not start.url:
        _check_best(folder, best)


def changes_since(last: Checkpoint, inputs: Inputs, thorough: bool) -> dict[str, str]:
    """Each in words. Only if `thorough` does it cover the training data, which a resume checks for itself."""
    assert last.saved
    config = inputs.config
    changes, digests = _new_settings(config, last), last.saved.run.input_digests
    if digests.get("evaluation") not in (None, inputs.evaluation_digests()):
        changes["evaluation"] = "the evaluation data has changed"
    for name, digest in inputs.other_digests().items():
        if digests.get("others", {}).get(name, digest) != digest:
            changes[name] = f"{name} has changed"
    if thorough:
        trained_on = last.saved.run.phases[-1].fingerprints
        for name, source in inputs.train.items():
            if trained_on.get(name) != source.index.meta.fingerprint:
                which = "" if name == DEFAULT_SOURCE else f" of the stream {name}"
                changes[f"data {name}"] = f"the training data{which} has changed"
    if (thorough or config.task) and (model := _changed_source(config, digests.get("weights"), asks_the_hub=thorough)):
        changes["weights"] = f"{model} no longer holds the weights that the run started from"
    return changes


def _new_settings(config: RunConfig, last: Checkpoint) -> dict[str, str]:
    earlier = last.config
    with suppress(UserError):  # an earlier release had fewer keys
        earlier = parse(RunConfig, earlier, last.path).to_dict()
    return changes_between(earlier, config.to_dict())


def _changed_source(config: RunConfig, digest: str | None, asks_the_hub: bool) -> str | None:
    """The model that the run started from may be gone by now, which changes nothing."""
    growth = config.init_from_checkpoint
    source = config.load_path or (growth.source if growth else config.model.pretrained_source)
    if not (source and digest) or is_url(source):
        return None
    path, folder = Path(source).expanduser().resolve(), config.run_folder
    if (folder and folder.resolve() in (path, path.parent)) or not (asks_the_hub or path.exists()):
        return None
    try:
        model = open_checkpoint(path) if config.load_path else read_model(source)
    except UserError as error:
        log.warning(f"The model that this run started from cannot be checked: {error}")
        return None
    return source if weights_digest(model.weights) != digest else None


def _check_best(folder: Path, best: dict[str, Any]) -> None:
    """The last checkpoint has the best scores too, so their file can be written again."""
    try:
        if (step := Checkpoint.open(folder / BEST_NAME, verify=True).step) != best["step"]:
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
