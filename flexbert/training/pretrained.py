"""Resolve the model of a run: the pretrained one that it starts from, its tokenizer and its architecture."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import Checkpoint, open_checkpoint, whole_checkpoints
from flexbert.checkpoint.start import should_resume
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import DEFAULT_PRETRAINED
from flexbert.config.run import RunConfig
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer, load_tokenizer, resolve_special_tokens, tokenizer_from
from flexbert.errors import UserError
from flexbert.system.hub import from_the_hub
from flexbert.system.progress import phase
from flexbert.tasks.build import with_keys_of_model

log = logging.getLogger(__name__)

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_VOCABULARY_PADDING = 1024  # the most rows that an embedding table has beyond its tokenizer's


def open_pretrained(config: RunConfig, expected: Checkpoint | None = None) -> tuple[RunConfig, StoredModel | None]:
    """Return the config with `model.name` resolved, and the pretrained model that it names, if any.

    In fine-tuning, the name follows from the model, so that one config serves any encoder. `expected` is as in
    `choose_start`.
    """
    section = config.model
    if config.task and section.use_pretrained:
        section = section.replace(pretrained_checkpoint=section.pretrained_checkpoint or section.pretrained_name)
    stored = None
    if section.pretrained_source:
        stored = from_checkpoint(expected) if expected else _read_pretrained(config, section.pretrained_source)
    if config.task and stored and stored.hf_config:
        section = section.replace(name="hf_bert")
    elif config.task and stored and stored.config and section.name == "hf_bert":
        section = section.replace(name="flex_bert")
    config = config.replace(model=section)
    return with_keys_of_model(config, stored) if stored else config, stored


def _read_pretrained(config: RunConfig, source: str) -> StoredModel:
    """Read `source`; or, on a restart, the run's own checkpoint, since the original may be gone by then."""
    if newest := own_checkpoint(config):
        stored, schedule = from_checkpoint(newest), config.algorithms.rope_schedule
        if stored.config and schedule:  # the stored base is the scheduled one
            return replace(stored, config=stored.config.replace(rotary_emb_base=schedule.min_rope_theta))
        return stored
    with phase(f"Opening {source}"):
        stored = read_model(source)
    return replace(stored, config=stored.config and stored.config.for_any_machine())


def own_checkpoint(config: RunConfig) -> Checkpoint | None:
    """Return the checkpoint that this job will resume from, if it is a restart."""
    if not (config.run_folder and should_resume(config)):
        return None
    newest = next(whole_checkpoints(config.run_folder, verify=False), None)
    return newest if newest and newest.step else None


def find_tokenizer(config: RunConfig, pretrained: StoredModel | None = None) -> Tokenizer:
    """Load the tokenizer that the config names, or else that of the pretrained model."""
    name = config.model.tokenizer_name
    pretrained = None if name else pretrained or open_pretrained(config)[1]
    with phase("Loading the tokenizer"):
        if pretrained and pretrained.tokenizer_files:
            files: dict[str, str] | None = pretrained.tokenizer_files
        elif pretrained and not config.model.pretrained_model_name:
            raise UserError(
                f"{pretrained.origin} holds no tokenizer. Save the one that it was trained with in its folder, or "
                "name that one by model.tokenizer_name=NAME."
            )
        else:
            name = name or config.model.pretrained_name
            files = None if Path(name).expanduser().is_dir() else _stored_tokenizer(config)
        tokenizer = tokenizer_from(files) if files else load_tokenizer(str(name))
    resolve_special_tokens(tokenizer, config.stated_token_ids)
    return tokenizer


def _stored_tokenizer(config: RunConfig) -> dict[str, str] | None:
    """Return the tokenizer's files from the checkpoint that the run starts from, if it used the same tokenizer.

    A restart then does not need the hub.
    """
    checkpoint = own_checkpoint(config)
    if not checkpoint and config.load_path:
        with suppress(UserError):  # it may be a URL, or a stage still to be trained; `choose_start` reports the rest
            checkpoint = open_checkpoint(Path(config.load_path).expanduser())
    if not (checkpoint and checkpoint.saved):
        return None
    keys = ("tokenizer_name", "pretrained_model_name")
    is_the_same = all(checkpoint.config["model"].get(key) == getattr(config.model, key) for key in keys)
    return checkpoint.saved.run.tokenizer if is_the_same else None


def resolve_architecture(
    config: RunConfig, tokenizer: Tokenizer, pretrained: StoredModel | None, is_causal: bool | None
) -> FlexBertConfig:
    """Return the architecture, fitted to the tokenizer and to the length of the data.

    Args:
        config: The run's.
        tokenizer: The run's.
        pretrained: The model whose options are the defaults.
        is_causal: Whether the task needs a decoder; None if either will do.
    """
    section = config.model
    inherited = pretrained.config if pretrained else None
    model = section.build_architecture(inherited, None if inherited else _sizes_of_named_model(config))
    if is_causal is None:
        is_causal = all(section.stated_causality) if section.stated_causality else model.causal_mask

    vocab_size = model.vocab_size
    if inherited and "vocab_size" not in section.options and not 0 <= vocab_size - len(tokenizer) < _VOCABULARY_PADDING:
        vocab_size = len(tokenizer)
    if len(tokenizer) > _round_up_to_8(vocab_size):
        if not model.allow_embedding_resizing:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens, but model.model_config.vocab_size is "
                f"{vocab_size}. Raise it, or set allow_embedding_resizing: true beside it."
            )
        log.info(f"vocab_size grows from {vocab_size} to {_round_up_to_8(len(tokenizer))}, to fit the tokenizer.")
        vocab_size = len(tokenizer)

    longest, positions = config.longest_document, model.max_position_embeddings
    if model.embedding_layer != "absolute_pos":  # then it only tells exports how long a text may be
        is_stated = inherited or "max_position_embeddings" in section.options
        positions = max(longest, positions) if is_stated else longest
    elif longest > positions:
        raise UserError(
            f"max_seq_len is {longest}, but model.model_config.max_position_embeddings is "
            f"{positions}. Raise it, or use embedding_layer: sans_pos with RoPE."
        )
    return model.replace(
        causal_mask=is_causal,
        vocab_size=_round_up_to_8(vocab_size),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=positions,
    )


def _round_up_to_8(vocab_size: int) -> int:
    """Round up to a multiple of 8, which matmuls need for their full speed."""
    return -(-vocab_size // 8) * 8


def _sizes_of_named_model(config: RunConfig) -> dict[str, Any]:
    """Return the layer and vocabulary sizes of `pretrained_model_name`, as defaults; `{}` if none are needed."""
    from transformers import PretrainedConfig

    name = config.model.pretrained_name
    is_only_a_tokenizer = Path(name).is_dir() and not Path(name, "config.json").exists()
    if name.split("/")[-1] == DEFAULT_PRETRAINED or is_only_a_tokenizer or set(_SIZES) <= set(config.model.options):
        return {}
    try:
        stored = from_the_hub("config", name, PretrainedConfig.get_config_dict, bool(own_checkpoint(config)))[0]
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the sizes of model.pretrained_model_name, {name}: {str(error).splitlines()[0]} "
            f"Remove that key, or give all of {', '.join(_SIZES)}."
        ) from None
    return {key: stored[key] for key in (*_SIZES, "max_position_embeddings") if key in stored}
