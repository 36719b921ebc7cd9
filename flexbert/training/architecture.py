"""Fitting the model's options to the tokenizer, the data and the task."""

import logging
from pathlib import Path
from typing import Any

from flexbert.config.model_section import DEFAULT_PRETRAINED
from flexbert.config.run import RunConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.model.tasks import LANGUAGE_MODELS
from flexbert.system.hub import from_the_hub
from flexbert.training.pretrained import own_checkpoint

log = logging.getLogger(__name__)

_PROBLEM_TYPES: dict[Any, Any] = {"regression": "regression", "multi_label": "multi_label_classification"}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def settle_architecture(config: RunConfig, tokenizer: Tokenizer, pretrained: StoredModel | None) -> None:
    section = config.model
    inherits = pretrained.config if pretrained else None
    model = section.settle(inherits, None if inherits else _sizes_of_named_model(config))
    if config.trains_a_decoder is not None:
        model.causal_mask = config.trains_a_decoder
    elif section.stated_causality:
        model.causal_mask = all(section.stated_causality)

    if inherits and "vocab_size" not in section.options and not 0 <= model.vocab_size - len(tokenizer) < 1024:
        model.vocab_size = len(tokenizer)
    rounded = -(-model.vocab_size // 8) * 8
    if len(tokenizer) > rounded:
        if not model.allow_embedding_resizing:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens, but model.model_config.vocab_size is "
                f"{model.vocab_size}. Raise it, or set allow_embedding_resizing: true beside it."
            )
        rounded = -(-len(tokenizer) // 8) * 8
        log.info(f"vocab_size grows from {model.vocab_size} to {rounded}, to fit the tokenizer.")
    model.vocab_size, model.pad_token_id = rounded, tokenizer.pad_token_id

    longest = config.longest_document
    if model.embedding_layer != "absolute_pos":  # there it only tells exports how long a text may be
        stated = inherits or "max_position_embeddings" in section.options
        model.max_position_embeddings = max(longest, model.max_position_embeddings if stated else 0)
    elif longest > model.max_position_embeddings:
        raise UserError(
            f"max_seq_len is {longest}, but model.model_config.max_position_embeddings is "
            f"{model.max_position_embeddings}. Raise it, or use embedding_layer: sans_pos with RoPE."
        )


def settle_head(
    config: RunConfig, hf_config: Any, pretrained: StoredModel | None, most_choices: int, scale: dict[str, float]
) -> None:
    """`scale` has the options that standardize the labels."""
    task, options, model = config.task, config.model.options, hf_config or config.model.architecture
    assert task is not None
    if not hf_config and (not pretrained or pretrained.task in LANGUAGE_MODELS):
        # As ModernBERT has it, so that the head starts from the masked-LM head and the model can be exported.
        like_modernbert = {
            "head_class_act": model.head_pred_act,
            "head_class_bias": model.head_pred_bias,
            "head_class_norm": model.head_pred_norm,
            "pooling_type": "last" if model.causal_mask else "mean",
        }
        for key in like_modernbert.keys() - options.keys():
            setattr(model, key, like_modernbert[key])
    pools = task.kind not in ("token_classification", "question_answering")
    if not hf_config and pools and model.causal_mask and model.pooling_type == "cls":
        raise UserError("A decoder's first token sees no other. Set model.model_config.pooling_type to last or mean.")
    outputs = {"multiple_choice": most_choices, "question_answering": 2}.get(
        task.kind or "", len(task.label_names or [0])
    )
    if options.get("num_labels", outputs) != outputs:
        log.warning(f"num_labels is {options['num_labels']}, but the task has {outputs}, which the model now has too.")
    model.num_labels = outputs
    if hf_config:
        names = task.label_names or [f"LABEL_{number}" for number in range(outputs)]
        hf_config.id2label, hf_config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
    for key, value in scale.items():
        setattr(model, key, options.get(key, value))
    model.problem_type = _PROBLEM_TYPES.get(task.kind, "single_label_classification")


def _sizes_of_named_model(config: RunConfig) -> dict[str, Any]:
    """As in upstream, `pretrained_model_name` gives the sizes that `model_config` leaves out."""
    from transformers import PretrainedConfig

    section = config.model
    name = section.pretrained_name
    folder = Path(section.pretrained_name)
    is_only_a_tokenizer = folder.is_dir() and not (folder / "config.json").exists()
    if name.split("/")[-1] == DEFAULT_PRETRAINED or is_only_a_tokenizer or set(_SIZES) <= set(section.options):
        return {}
    try:
        stored = from_the_hub("config", name, PretrainedConfig.get_config_dict, bool(own_checkpoint(config)))[0]
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the sizes of model.pretrained_model_name, {name}: {str(error).splitlines()[0]} "
            f"Remove that key, or give all of {', '.join(_SIZES)}."
        ) from None
    return {key: stored[key] for key in (*_SIZES, "max_position_embeddings") if key in stored}
