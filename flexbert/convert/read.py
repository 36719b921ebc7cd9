"""Reading a model, whoever stored it: flexbert, upstream or transformers."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from flexbert.checkpoint.fetch import local_copy
from flexbert.checkpoint.format import (
    BEST_NAME,
    Checkpoint,
    DamagedCheckpoint,
    list_checkpoints,
    load_plain_values,
    open_checkpoint,
)
from flexbert.checkpoint.names import is_mosaic_bert, with_our_names
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import mosaic_bert_options
from flexbert.config.section import NO_SUGGESTION, parse, suggest
from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import is_baseline
from flexbert.convert.stored import FORMAT_VERSION, StoredModel, load_saved_weights
from flexbert.data.tokenizer import TOKENIZER_FILES, load_tokenizer, portable_files
from flexbert.errors import UserError, check_format
from flexbert.system.hub import from_the_hub
from flexbert.system.remote import is_url

_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model")
_MOSAIC_KEYS = ("hidden_dropout_prob", "classifier_dropout", "type_vocab_size", "token_type_embeddings")
_TRANSFORMERS_KEYS = (  # which it stores in any config, and upstream's `alibi_starting_size`
    "_attn_implementation_autoset", "_commit_hash", "_name_or_path", "alibi_starting_size", "architectures", "auto_map",
    "directionality", "dtype", "finetuning_task", "id2label", "label2id", "model_type", "output_attentions",
    "output_hidden_states", "output_past", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
    "pooler_size_per_head", "pooler_type", "return_dict", "tokenizer_class", "torch_dtype", "transformers_version",
)  # fmt: skip
_MODERNBERT_KEYS = (
    "deterministic_flash_attn", "global_rope_theta", "local_rope_theta", "norm_bias", "norm_eps", "reference_compile",
    "repad_logits_with_grad", "sparse_pred_ignore_index",
)  # fmt: skip


def read_model(path_or_hub_name: str | Path) -> StoredModel:
    origin, path = str(path_or_hub_name), Path(path_or_hub_name).expanduser()
    if is_url(origin):
        path, _ = local_copy(origin)
    elif not path.exists() and path.suffix != ".pt":
        path = _download(origin)
    if (path / BEST_NAME).is_file():
        path /= BEST_NAME
    if (path / "config.json").is_file():
        return _from_folder(path, origin)
    saved = list_checkpoints(path) if path.is_dir() else []
    try:
        return from_checkpoint(open_checkpoint(saved[-1][1] if saved else path, verify=True))
    except DamagedCheckpoint as error:
        earlier = f", or name an earlier one, such as {saved[-2][1]}" if len(saved) > 1 else ""
        raise DamagedCheckpoint(f"{error} Copy it again{earlier}.") from None


def from_checkpoint(checkpoint: Checkpoint, ignored_options: Collection[str] = ()) -> StoredModel:
    if own := checkpoint.flexbert_state:
        stored = _described(str(checkpoint.path), own["model"], checkpoint.weights, own["tokenizer"])
        stored.surgery = [name for name in ("alibi", "gated_linear_units") if own["config"]["algorithms"].get(name)]
        return stored
    return _from_upstream(checkpoint, ignored_options)


def _from_upstream(checkpoint: Checkpoint, ignored_options: Collection[str]) -> StoredModel:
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
        description["task"] = "multiple_choice" if "MultipleChoice" in kind else "sequence_classification"
        options["num_labels"] = len(checkpoint.weights["classifier.weight"])
    return _described(origin, description, checkpoint.weights, files)


def _refuse_unknown_options(config: dict[str, Any], origin: str) -> None:
    """A fork may have acted on one, and the model would then compute something else here."""
    known = {*FlexBertConfig.model_fields, *FlexBertConfig.no_effect, *_MOSAIC_KEYS, *_TRANSFORMERS_KEYS}
    if "ModernBert" in str(config.get("architectures")):  # upstream began from its config.json, and read none of it
        known |= {*huggingface.OPTIONS, *_MODERNBERT_KEYS}
    if unknown := sorted(config.keys() - known):
        raise UserError(
            f"{origin} was trained with the option {unknown[0]}: {config[unknown[0]]}, which flexbert does not know. "
            f"{suggest(unknown[0], FlexBertConfig.model_fields).removeprefix(NO_SUGGESTION)} To go on from it, give "
            f"the right options in a config, with load_path and load_ignore_options: [{', '.join(unknown)}]."
        )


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
        weights = _weights_in(path)
        files = {name: (path / name).read_text("utf-8") for name in TOKENIZER_FILES if (path / name).exists()}
    except (json.JSONDecodeError, UnicodeDecodeError, SafetensorError) as error:
        raise UserError(f"The model in {origin} is damaged ({error}). Copy or download it again.") from None
    if not weights:
        raise UserError(f"{origin} has neither model.safetensors nor pytorch_model.bin. Name a whole model.")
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


def _weights_in(folder: Path) -> dict[str, Tensor]:
    """Those that transformers would load. Other files, such as a model.fp16.safetensors, are not the model's."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        load = partial(load_plain_values, verify=True) if whole.endswith(".bin") else load_saved_weights
        if (folder / whole).exists():
            return load(folder / whole)
        if (index := folder / f"{whole}.index.json").exists():
            shards = sorted(folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values()))
            if missing := [shard for shard in shards if not shard.exists()]:
                raise UserError(f"{missing[0]} is missing, and {index.name} lists it. Copy or download it again.")
            return {name: tensor for shard in shards for name, tensor in load(shard).items()}
    return {}


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            files = ["config.json", *TOKENIZER_FILES, *_VOCABULARIES, weights, "*.index.json"]
            folder = Path(from_the_hub(weights, name, partial(snapshot_download, allow_patterns=files)))
            if any(folder.glob(weights)):
                break
        return folder
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is neither a path here nor a model that the hub serves ({str(error).splitlines()[0]})"
        ) from None
