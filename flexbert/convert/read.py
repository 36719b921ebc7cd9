"""Reading a model, whoever stored it: flexbert, upstream or transformers."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from flexbert.checkpoint.fetch import local_copy
from flexbert.checkpoint.format import BEST_NAME, Checkpoint, open_checkpoint
from flexbert.checkpoint.mosaic_names import is_mosaic_bert, with_our_names
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import mosaic_bert_options
from flexbert.config.section import parse
from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import is_baseline
from flexbert.convert.stored import FORMAT_VERSION, StoredModel
from flexbert.data.tokenizer import TOKENIZER_FILES, load_tokenizer, portable_files
from flexbert.errors import UserError, check_format
from flexbert.hub import from_the_hub
from flexbert.remote import is_url

_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model")
_MOSAIC_KEYS = ("hidden_dropout_prob", "classifier_dropout", "type_vocab_size", "token_type_embeddings")


def read_model(path_or_hub_name: str | Path) -> StoredModel:
    origin, path = str(path_or_hub_name), Path(path_or_hub_name).expanduser()
    if is_url(origin):
        path, _ = local_copy(origin)
    elif not path.exists() and path.suffix != ".pt":
        path = _download(origin)
    if (path / BEST_NAME).is_file():
        path /= BEST_NAME
    return _from_folder(path, origin) if (path / "config.json").is_file() else from_checkpoint(open_checkpoint(path))


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    if own := checkpoint.flexbert_state:
        stored = _described(str(checkpoint.path), own["model"], checkpoint.weights, own["tokenizer"])
        stored.surgery = [name for name in ("alibi", "gated_linear_units") if own["config"]["algorithms"].get(name)]
        return stored
    return _from_upstream(checkpoint)


def _from_upstream(checkpoint: Checkpoint) -> StoredModel:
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
    options = {key: value for key, value in config.items() if key in (*FlexBertConfig.model_fields, *_MOSAIC_KEYS)}
    if bool(options.get("causal_mask")) != ("CausalLM" in kind):
        raise UserError(
            f"{origin} is a {kind} with causal_mask: {options.get('causal_mask')}, which contradict each other. "
            "To go on from it, give the right options in a config, with load_path."
        )
    if options.get("embedding_layer") != "absolute_pos":
        options["max_position_embeddings"] = max(8192, options["max_position_embeddings"])  # it never set this
    description = {"model_name": "flex_bert" if "FlexBert" in kind else "mosaic_bert", "model_config": options}
    if "classifier.weight" in checkpoint.weights:
        description["task"] = "multiple_choice" if "MultipleChoice" in kind else "sequence_classification"
        options["num_labels"] = len(checkpoint.weights["classifier.weight"])
    return _described(origin, description, checkpoint.weights, files)


def _described(
    origin: str, description: dict[str, Any], weights: dict[str, Tensor], files: dict[str, str]
) -> StoredModel:
    stored = StoredModel(origin, weights, tokenizer_files=files, task_inputs=description.get("task_inputs", {}))
    stored.task = description.get("task", "masked_lm")
    stored.labels = description.get("labels", [])
    family, options = description["model_name"], description["model_config"]
    if family == "hf_bert":
        stored.hf_config = options
    else:
        options = mosaic_bert_options(options) if family == "mosaic_bert" else options
        stored.config = parse(FlexBertConfig, options, origin)
    return stored


def _from_folder(path: Path, origin: str) -> StoredModel:
    try:
        config = json.loads((path / "config.json").read_bytes())
        weights = {name: tensor for file in path.glob("model*.safetensors") for name, tensor in load_file(file).items()}
        files = {name: (path / name).read_text("utf-8") for name in TOKENIZER_FILES if (path / name).exists()}
    except (json.JSONDecodeError, UnicodeDecodeError, SafetensorError) as error:
        raise UserError(f"The model in {origin} is damaged ({error}). Copy or download it again.") from None
    if not weights:
        raise UserError(f"{origin} has no model.safetensors. Save it again with a recent transformers.")
    if "model_config" in config:
        check_format(origin, config.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        return _described(origin, config, with_our_names(weights) if is_mosaic_bert(weights) else weights, files)
    stored = StoredModel(origin, weights, tokenizer_files=files, task_inputs=config.get(huggingface.TASK_INPUTS, {}))
    stored.task, stored.labels = huggingface.task_of(config)
    if not is_baseline(config):
        family = remote_code if config.get("model_type") == remote_code.MODEL_TYPE else huggingface
        stored.config = family.config_from(config, origin)
        stored.weights = huggingface.weights_from(weights, stored.config)
        return stored
    stored.hf_config = config
    if files or any(any(path.glob(name)) for name in _VOCABULARIES):  # an older one's files need its config.json
        stored.tokenizer_files = portable_files(load_tokenizer(str(path)))
    return stored


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", *TOKENIZER_FILES, *_VOCABULARIES, "model*.safetensors"]
        return Path(from_the_hub("model", name, partial(snapshot_download, allow_patterns=files)))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is neither a path here nor a model that the hub serves ({str(error).splitlines()[0]})"
        ) from None
