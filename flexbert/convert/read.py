"""Reading a model, whoever stored it: flexbert, upstream or transformers."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from flexbert.checkpoint.format import BEST_NAME, Checkpoint, DamagedCheckpoint, list_checkpoints, open_checkpoint
from flexbert.checkpoint.names import is_mosaic_bert, with_our_names
from flexbert.checkpoint.remote import local_copy
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import mosaic_bert_options
from flexbert.config.section import NO_SUGGESTION, parse, suggest
from flexbert.convert import folder, huggingface
from flexbert.convert.stored import FORMAT_VERSION, StoredModel
from flexbert.data.tokenizer import TOKENIZER_FILES
from flexbert.errors import UserError, check_format
from flexbert.system.remote import is_url

_MOSAIC_KEYS = ("hidden_dropout_prob", "classifier_dropout", "type_vocab_size", "token_type_embeddings")


def read_model(path_or_hub_name: str | Path) -> StoredModel:
    """Read a model's weights, config and tokenizer.

    Args:
        path_or_hub_name: A checkpoint or its URL, a run's folder, a model's folder, or a model's name on the hub.
            Of a run, the best checkpoint is read if there is one, and otherwise the newest.
    """
    origin, path = str(path_or_hub_name), Path(path_or_hub_name).expanduser()
    if is_url(origin):
        path, _ = local_copy(origin)
    elif not path.exists() and path.suffix != ".pt":
        path = folder.download(origin)
    if (path / BEST_NAME).is_file():
        path /= BEST_NAME
    if (path / "config.json").is_file() and "model_config" in folder.read_json(path / "config.json"):
        return _from_our_folder(path, origin)
    if folder.is_model_folder(path):
        return folder.read_folder(path, origin)
    if path.suffix in (".safetensors", ".json") and path.is_file():
        raise UserError(f"{origin} is only one file of a model. Name its folder, which has config.json too.")
    saved = list_checkpoints(path) if path.is_dir() else []
    if path.is_dir() and not saved:
        raise UserError(f"{origin} has no checkpoint and no config.json. {_advice_for(path)}")
    try:
        return from_checkpoint(open_checkpoint(saved[-1][1] if saved else path, verify=True))
    except DamagedCheckpoint as error:
        earlier = f", or name an earlier one, such as {saved[-2][1]}" if len(saved) > 1 else ""
        raise DamagedCheckpoint(f"{error} Copy it again{earlier}.") from None


def from_checkpoint(checkpoint: Checkpoint, ignored_options: Collection[str] = ()) -> StoredModel:
    """Return the model in a checkpoint, ours or upstream's. `ignored_options` are left out of upstream's config."""
    if checkpoint.saved:
        run = checkpoint.saved.run
        stored = _model_from_description(str(checkpoint.path), run.model, checkpoint.weights, run.tokenizer)
        stored.surgery = [name for name in ("alibi", "gated_linear_units") if run.config["algorithms"].get(name)]
        stored.checkpoint = checkpoint.path
        stored.precision = run.config["precision"]
        return stored
    return _from_upstream(checkpoint, ignored_options)


def _from_upstream(checkpoint: Checkpoint, ignored_options: Collection[str]) -> StoredModel:
    """Return the model in an upstream Composer checkpoint, with its config and tokenizer if it embeds them."""
    origin = str(checkpoint.path)
    integration = checkpoint.state.get("integrations", {}).get("huggingface")
    if not integration:
        return StoredModel(origin, checkpoint.weights)

    files = {Path(name).stem + ".json": file["content"] for name, file in integration.get("tokenizer", {}).items()}
    files = {name: json.dumps(content) for name, content in files.items() if name in TOKENIZER_FILES}
    config = integration["model"]["config"]["content"]
    kind = integration["model"]["config"]["class"]
    if kind.startswith("transformers."):
        return StoredModel(origin, checkpoint.weights, hf_config=config, tokenizer_files=files)
    config = {key: value for key, value in config.items() if key not in ignored_options}
    _refuse_unknown_options(config, origin)
    options = {key: value for key, value in config.items() if key in (*FlexBertConfig.model_fields, *_MOSAIC_KEYS)}
    if "causal_mask" not in ignored_options and bool(options.get("causal_mask")) != ("CausalLM" in kind):
        raise UserError(
            f"{origin} is a {kind} with causal_mask: {options.get('causal_mask')}, which contradict each other. "
            "To go on from it, give the right options in a config, with load_path and "
            "load_ignore_options: [causal_mask]."
        )
    if options.get("embedding_layer") != "absolute_pos":
        options["max_position_embeddings"] = max(8192, options["max_position_embeddings"])  # it never set this
    description = {"model_name": "flex_bert" if "FlexBert" in kind else "mosaic_bert", "model_config": options}
    if "classifier.weight" in checkpoint.weights:
        description["task"] = huggingface.head_name(kind)
        options["num_labels"] = len(checkpoint.weights["classifier.weight"])
    return _model_from_description(origin, description, checkpoint.weights, files)


def _refuse_unknown_options(config: dict[str, Any], origin: str) -> None:
    """Raise an error for an option that we do not know: the fork that wrote it may have computed something else."""
    known = {*FlexBertConfig.model_fields, *FlexBertConfig.no_effect, *_MOSAIC_KEYS, *huggingface.GENERAL_KEYS}
    if "ModernBert" in str(config.get("architectures")):  # upstream began from its config.json, and read none of it
        known |= {*huggingface.OPTIONS, *huggingface.OTHER_OPTIONS}
    if config.get("qk_norm"):  # upstream has no such option, and a fork's norm need not be ours
        known.remove("qk_norm")
    if unknown := sorted(config.keys() - known):
        hint = suggest(unknown[0], known & FlexBertConfig.model_fields.keys()).removeprefix(NO_SUGGESTION)
        raise UserError(
            f"{origin} was trained with the option {unknown[0]}: {config[unknown[0]]}, which flexbert does not know. "
            f"{hint} To go on from it, give "
            f"the right options in a config, with load_path and load_ignore_options: [{', '.join(unknown)}]."
        )


def _model_from_description(
    origin: str, description: dict[str, Any], weights: dict[str, Tensor], files: dict[str, str]
) -> StoredModel:
    """Build a `StoredModel` from the dict that `StoredModel.description` writes, its weights and tokenizer `files`."""
    stored = StoredModel(origin, weights, tokenizer_files=files, task_inputs=description.get("task_inputs", {}))
    stored.task = description.get("task", stored.task)
    stored.labels = description.get("labels", [])
    stored.precision = description.get("precision", stored.precision)
    family, options = description["model_name"], description["model_config"]
    if family == "hf_bert":
        stored.hf_config = options
    else:
        options = mosaic_bert_options(options) if family == "mosaic_bert" else options
        stored.config = parse(FlexBertConfig, options, origin)
    return stored


def _from_our_folder(path: Path, origin: str) -> StoredModel:
    """Read a model folder in flexbert's own format, as `StoredModel.save` writes it."""
    description = folder.read_json(path / "config.json")
    check_format(origin, description.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    weights = folder.read_weights(path, origin)
    if is_mosaic_bert(weights):
        weights = with_our_names(weights)
    files = {name: (path / name).read_text("utf-8", "replace") for name in TOKENIZER_FILES if (path / name).exists()}
    stored = _model_from_description(origin, description, weights, files)
    _, stored.module_files = folder.split_sentence_model(path)
    return stored


def _advice_for(path: Path) -> str:
    """Return what to name in place of a folder that holds no model itself."""
    patterns = ("*/config.json", "*/adapter_config.json", "*/*-rank0.pt", "*/*/config.json")
    inside = sorted({str(file.parent) for pattern in patterns for file in path.glob(pattern)})
    inside += sorted(map(str, path.glob("*.pt")))
    if inside:
        return f"Name one of the models in it: {', '.join(inside[:5])}."
    return "Name a run's save_folder, a .pt file, or a folder that save_pretrained wrote."
