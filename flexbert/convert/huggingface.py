"""How transformers' ModernBERT and its decoder map onto FlexBERT: its options and its parameter names."""

import re
from typing import Any

import torch
from torch import Tensor

from flexbert.checkpoint.names import from_transformers, qkv_names
from flexbert.config.model import FlexBertConfig
from flexbert.config.section import parse
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.model.tasks import LANGUAGE_MODELS

# What ModernBERT has no option for.
FIXED_OPTIONS = {
    "bert_layer": "prenorm",
    "attention_layer": "rope",
    "mlp_layer": "glu",
    "embedding_layer": "sans_pos",
    "normalization": "layernorm",
    "embed_norm": True,
    "final_norm": True,
    "skip_first_prenorm": True,
    "head_pred_norm": True,
    "head_class_norm": True,
}
# Each of ModernBERT's options, and ours that it sets.
OPTIONS = {
    "vocab_size": ["vocab_size"],
    "hidden_size": ["hidden_size"],
    "intermediate_size": ["intermediate_size"],
    "num_hidden_layers": ["num_hidden_layers"],
    "num_attention_heads": ["num_attention_heads"],
    "max_position_embeddings": ["max_position_embeddings"],
    "pad_token_id": ["pad_token_id"],
    "tie_word_embeddings": ["tie_word_embeddings"],
    "decoder_bias": ["decoder_bias"],
    "hidden_activation": ["hidden_act"],
    "local_attention": ["sliding_window"],
    "attention_bias": ["attn_qkv_bias", "attn_out_bias"],
    "mlp_bias": ["mlp_in_bias", "mlp_out_bias"],
    "classifier_bias": ["head_pred_bias", "head_class_bias"],
    "classifier_activation": ["head_pred_act", "head_class_act"],
    "classifier_pooling": ["pooling_type"],
    "classifier_dropout": ["head_class_dropout"],
    "attention_dropout": ["attention_probs_dropout_prob", "attn_out_dropout_prob"],
    "embedding_dropout": ["embed_dropout_prob"],
    "mlp_dropout": ["mlp_dropout_prob"],
    "initializer_range": ["init_std"],
    "initializer_cutoff_factor": ["init_cutoff_factor"],
    "num_labels": ["num_labels"],
    "problem_type": ["problem_type"],
}
ACTIVATIONS = {  # theirs, and ours
    **{name: name for name in ("gelu", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "swish", "tanh")},
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "linear": None,
}
CLASSES = {
    "masked_lm": "MaskedLM",
    "causal_lm": "CausalLM",
    "sequence_classification": "SequenceClassification",
    "token_classification": "TokenClassification",
    "multiple_choice": "MultipleChoice",
    "question_answering": "QuestionAnswering",
}
DECODER = "modernbert-decoder"
TASK_INPUTS = "flexbert_task_inputs"  # in a config.json: how answers are picked, which transformers has no key for


def config_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """From a config.json that transformers 4 or 5 wrote."""
    from transformers import ModernBertConfig

    if stored.get("model_type") == DECODER:
        return _decoder_from(stored, origin)
    if stored.get("model_type") != "modernbert":
        raise UserError(f"{origin} is a {stored.get('model_type')} model, not a ModernBERT.")
    theirs = ModernBertConfig(**stored)  # for its defaults
    options: dict[str, Any] = dict(FIXED_OPTIONS)
    for name, our_names in OPTIONS.items():
        value = getattr(theirs, name)
        options |= dict.fromkeys(our_names, ACTIVATIONS.get(value, value))

    ropes = stored.get("rope_parameters") or {}
    if stored.get("rope_scaling") or any(rope.get("rope_type", "default") != "default" for rope in ropes.values()):
        raise UserError(f"{origin} scales its RoPE, which FlexBERT cannot do.")
    global_base = ropes.get("full_attention", {}).get("rope_theta") or stored.get("global_rope_theta", 160000.0)
    local_base = ropes.get("sliding_attention", {}).get("rope_theta") or stored.get("local_rope_theta", 10000.0)
    options |= {
        "init_method": "full_megatron",
        "norm_kwargs": {"eps": theirs.norm_eps, "bias": theirs.norm_bias},
        "rotary_emb_base": global_base,
        "local_attn_rotary_emb_base": local_base or -1,
        "global_attn_every_n_layers": _global_period(stored, origin),
    }
    return parse(FlexBertConfig, options, origin)


def _decoder_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """Its window counts the token itself among the keys. Ours, like flash-attn's, counts only those before it."""
    keys = stored.get("sliding_window") or (stored.get("local_attention") or 128) // 2
    as_encoder = {key: value for key, value in stored.items() if key != "sliding_window"}
    encoder = config_from(as_encoder | {"model_type": "modernbert", "local_attention": 2 * (keys - 1)}, origin)
    return encoder.model_copy(update={"causal_mask": True, "pooling_type": "last"})


def task_of(stored: dict[str, Any]) -> tuple[str, list[str]]:
    """The task, and the names of its labels."""
    architecture = (stored.get("architectures") or [""])[0]
    task = next((task for task, name in CLASSES.items() if architecture.endswith(name)), "masked_lm")
    names = stored.get("id2label", {}) if task not in LANGUAGE_MODELS else {}
    return task, [names[key] for key in sorted(names, key=int)]


def config_for(config: FlexBertConfig, task: str, labels: list[str], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """A config.json in the keys of transformers 4.48, which 5 reads too."""
    ours = _options_in_use(config, task)
    their_activation = {name: theirs for theirs, name in ACTIVATIONS.items()}
    theirs = {name: ours[present[0]] for name, names in OPTIONS.items() if (present := [n for n in names if n in ours])}
    theirs |= {name: their_activation[theirs[name]] for name in ("hidden_activation", "classifier_activation")}
    local_base = config.local_attn_rotary_emb_base
    theirs |= {
        "model_type": "modernbert",
        "architectures": [f"ModernBertFor{CLASSES[task]}"],
        "norm_eps": config.norm_kwargs.eps,
        "norm_bias": config.norm_kwargs.bias,
        "global_rope_theta": config.rotary_emb_base,
        "local_rope_theta": local_base if local_base > 0 else config.rotary_emb_base,
        "global_attn_every_n_layers": max(1, config.global_attn_every_n_layers),
        "local_attention": config.sliding_window if config.sliding_window > 0 else 128,
        "classifier_pooling": "mean" if config.pooling_type == "mean" else "cls",
        "initializer_cutoff_factor": config.init_cutoff_factor or 3.0,
        **token_ids(config, tokenizer),
        **label_names(config, task, labels),
    }
    del theirs["num_labels"]
    if config.causal_mask:
        theirs |= {"model_type": DECODER, "architectures": ["ModernBertDecoderForCausalLM"]}
        theirs["local_attention"] += 2  # see _decoder_from
        stand_in = theirs["eos_token_id"] or 0  # it takes no null for an id
        theirs |= {key: stand_in for key, number in token_ids(config, tokenizer).items() if number is None}
    return theirs


def token_ids(config: FlexBertConfig, tokenizer: Tokenizer | None) -> dict[str, int | None]:
    def first_of(*roles: str) -> int | None:
        numbers = (getattr(tokenizer, f"{role}_token_id", None) for role in roles)
        return next((number for number in numbers if number is not None), None)

    return {
        "pad_token_id": (tokenizer or config).pad_token_id,
        **dict.fromkeys(("cls_token_id", "bos_token_id"), first_of("cls", "bos")),
        **dict.fromkeys(("sep_token_id", "eos_token_id"), first_of("sep", "eos")),
    }


def label_names(config: FlexBertConfig, task: str, labels: list[str]) -> dict[str, Any]:
    if task not in ("sequence_classification", "token_classification"):
        return {}
    labels = labels or [f"LABEL_{number}" for number in range(config.num_labels)]
    return {"id2label": dict(enumerate(labels)), "label2id": {name: number for number, name in enumerate(labels)}}


def _options_in_use(config: FlexBertConfig, task: str) -> dict[str, Any]:
    other_head = "head_class_" if task in LANGUAGE_MODELS else "head_pred_"
    return {name: value for name, value in config.to_dict().items() if not name.startswith(other_head)}


def obstacles(config: FlexBertConfig, task: str) -> list[str]:
    """Each option that ModernBERT has no way to say, with its value."""
    import transformers

    ours = _options_in_use(config, task)
    allowed: dict[str, list[Any]] = {name: [value] for name, value in FIXED_OPTIONS.items()}
    allowed |= {f"initial_{name}": [None, FIXED_OPTIONS[name]] for name in FIXED_OPTIONS if config.num_initial_layers}
    allowed |= {name: list(ACTIVATIONS.values()) for name in ("hidden_act", "head_pred_act", "head_class_act")}
    allowed |= {name: [None, config.head_size] for name in ("rotary_emb_dim", "local_attn_rotary_emb_dim")}
    allowed |= {"rotary_emb_interleaved": [False], "num_token_types": [0]}
    allowed |= {"attn_out_bias": [config.attn_qkv_bias], "mlp_out_bias": [config.mlp_in_bias]}
    if "head_class_act" in ours:
        allowed["pooling_type"] = ["cls", "mean"]
    found = [
        f"{name}: {ours[name]} (it has {values[-1]})"
        for name, values in allowed.items()
        if ours.get(name, values[0]) not in values
    ]
    others = {
        "a sliding_window with no global_attn_every_n_layers": config.layer(0).window is not None,
        "norm_kwargs.elementwise_affine: False": not config.norm_kwargs.elementwise_affine,
        "loss_kwargs.logit_scale": config.loss_kwargs.logit_scale != 1,
        "a classifier with causal_mask": config.causal_mask and task != "causal_lm",
        f"causal_mask in transformers {transformers.__version__} (4.54 can)": (
            config.causal_mask and not hasattr(transformers, "ModernBertDecoderConfig")
        ),
    }
    return found + [option for option, is_set in others.items() if is_set]


def weights_for(ours: dict[str, Tensor], config: FlexBertConfig) -> dict[str, Tensor]:
    if "classifier.weight" in ours:  # ModernBERT has no option for the targets' scale
        weight, bias = (ours[f"classifier.{part}"] * config.target_std for part in ("weight", "bias"))
        ours = ours | {"classifier.weight": weight, "classifier.bias": bias + config.target_mean}
    names = (name for name in ours if not (name == "decoder.weight" and config.tie_word_embeddings))
    return {re.sub(r"^bert\.(encoder\.)?", "model.", name): ours[name] for name in names}


def as_decoder(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The decoder has Q, K and V apart, and another name for the head."""
    weights = {re.sub(r"^head\.", "lm_head.", name): tensor for name, tensor in theirs.items()}
    for name in [name for name in weights if ".Wqkv." in name]:
        weights |= zip(qkv_names(name), weights.pop(name).chunk(3), strict=True)
    return weights


def weights_from(theirs: dict[str, Tensor], config: FlexBertConfig) -> dict[str, Tensor]:
    weights = from_transformers(theirs, config.tie_word_embeddings)
    if config.causal_mask and "classifier.weight" in weights:  # the decoder's may have no bias
        weights.setdefault("classifier.bias", torch.zeros_like(weights["classifier.weight"][:, 0]))
    return weights


def _global_period(stored: dict[str, Any], origin: object) -> int:
    if not (kinds := stored.get("layer_types")):
        return stored.get("global_attn_every_n_layers", 3)
    full = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    period = full[1] if len(full) > 1 else len(kinds)
    if full and full != list(range(0, len(kinds), period)):
        raise UserError(f"{origin} has global attention in layers {full}. FlexBERT needs them evenly spaced from 0.")
    return period if full else -1
