"""How transformers' ModernBERT and its decoder map onto FlexBERT: its options and its parameter names."""

import copy
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flexbert.checkpoint.names import from_transformers, qkv_names
from flexbert.config.model import FlexBertConfig
from flexbert.config.section import parse
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError

if TYPE_CHECKING:
    from flexbert.convert.export import SavableModel

# Our options that have only one value in ModernBERT.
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
# ModernBERT's keys that need more than renaming, or have no effect here.
OTHER_OPTIONS = (
    "deterministic_flash_attn", "global_rope_theta", "local_rope_theta", "norm_bias", "norm_eps", "reference_compile",
    "repad_logits_with_grad", "sparse_pred_ignore_index",
)  # fmt: skip
# What transformers stores in any model's config, and upstream's `alibi_starting_size`.
GENERAL_KEYS = (
    "_attn_implementation_autoset", "_commit_hash", "_name_or_path", "alibi_starting_size", "architectures", "auto_map",
    "directionality", "dtype", "finetuning_task", "id2label", "label2id", "model_type", "output_attentions",
    "output_hidden_states", "output_past", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
    "pooler_size_per_head", "pooler_type", "return_dict", "tokenizer_class", "torch_dtype", "transformers_version",
)  # fmt: skip
ACTIVATIONS = {  # from their names to ours
    **{name: name for name in ("gelu", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "swish", "tanh")},
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "linear": None,
}
DECODER = "modernbert-decoder"
NO_HEAD = "encoder"  # `StoredModel.task` for a model without a head
TASK_INPUTS = "flexbert_task_inputs"  # the key in config.json for a head's `exported_inputs`


def transformers_config(stored: dict[str, Any], origin: object) -> Any:
    """Return transformers' own config for a config.json, whether version 4 or 5 wrote it and whichever reads it."""
    import transformers

    ropes = stored.get("rope_parameters") or {}
    if not all(isinstance(rope, dict) for rope in ropes.values()):
        raise UserError(
            f"The rope_parameters of {origin} are not by layer type, so transformers refuses it too. In its "
            'config.json, write them as {"full_attention": {...}, "sliding_attention": {...}}.'
        )
    for rope in filter(None, [stored.get("rope_scaling"), *ropes.values()]):
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise UserError(f"{origin} scales its RoPE by {rope}, which FlexBERT cannot do. Name another model.")

    global_base = ropes.get("full_attention", {}).get("rope_theta") or stored.get("global_rope_theta", 160000.0)
    local_base = ropes.get("sliding_attention", {}).get("rope_theta") or stored.get("local_rope_theta", 10000.0)
    period = _global_period(stored, origin)
    values = copy.deepcopy(stored) | {"global_rope_theta": global_base, "local_rope_theta": local_base or global_base}
    values["global_attn_every_n_layers"] = period
    window = stored.get("local_attention", 128)
    if not (isinstance(window, int) and window >= 2):
        if period != 1 and stored.get("num_hidden_layers") != 1:
            raise UserError(f"{origin} has local layers, but its local_attention is {window}. Correct its config.json.")
        values["local_attention"] = 128  # no layer uses it
    try:
        return transformers.AutoConfig.for_model(**values)
    except Exception as error:  # its validators raise many kinds
        raise UserError(f"transformers refuses the config.json of {origin}: {' '.join(str(error).split())}") from None


def config_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """Return our config for the config.json of a ModernBERT or its decoder. Errors name `origin`."""
    if stored.get("model_type") == DECODER:
        return _decoder_config_from(stored, origin)
    if stored.get("model_type") != "modernbert":
        raise UserError(f"{origin} is a {stored.get('model_type')} model, not a ModernBERT.")
    theirs = transformers_config(stored, origin)
    values = {name: getattr(theirs, name) for name in OPTIONS}
    for name in ("hidden_activation", "classifier_activation"):
        if values[name] not in ACTIVATIONS:
            raise UserError(f"{origin} has {name}: {values[name]}, and FlexBERT has only {', '.join(ACTIVATIONS)}.")
        values[name] = ACTIVATIONS[values[name]]
    values["local_attention"] -= values["local_attention"] % 2  # each side gets half, rounded down
    if (values["pad_token_id"] or 0) >= values["vocab_size"]:
        raise UserError(f"The pad_token_id of {origin} is past its vocab_size. Correct its config.json.")

    options: dict[str, Any] = {ours: values[name] for name, our_names in OPTIONS.items() for ours in our_names}
    options |= FIXED_OPTIONS | {
        "init_method": "full_megatron",
        "norm_kwargs": {"eps": theirs.norm_eps, "bias": theirs.norm_bias},
        "rotary_emb_base": _rope_base(theirs, "full_attention", "global_rope_theta"),
        "local_attn_rotary_emb_base": _rope_base(theirs, "sliding_attention", "local_rope_theta"),
        "global_attn_every_n_layers": _global_period(stored, origin),
    }
    return parse(FlexBertConfig, options, origin)


def _rope_base(config: Any, layer_type: str, older_key: str) -> float:
    """Return the RoPE theta of `layer_type`: from transformers 5's `rope_parameters`, or else from `older_key`."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return ropes.get(layer_type, {}).get("rope_theta") or getattr(config, older_key)


def _decoder_config_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """Return our causal config for the config.json of a ModernBERT decoder.

    Its window counts the token itself among the keys. Ours counts only those before it.
    """
    keys = stored.get("sliding_window") or (stored.get("local_attention") or 128) // 2
    as_encoder = {key: value for key, value in stored.items() if key != "sliding_window"}
    encoder = config_from(as_encoder | {"model_type": "modernbert", "local_attention": 2 * (keys - 1)}, origin)
    return encoder.model_copy(update={"causal_mask": True, "pooling_type": "last"})


def unread_keys(stored: dict[str, Any]) -> list[str]:
    """Return the keys of a ModernBERT's config.json that `config_from` does not know."""
    known = {*OPTIONS, *OTHER_OPTIONS, *GENERAL_KEYS, *FlexBertConfig.no_effect, TASK_INPUTS}
    return sorted(stored.keys() - known - {"global_attn_every_n_layers", "layer_types", "rope_parameters"})


def is_standard_class(name: str) -> bool:
    """Return whether transformers has a model class of this name, or a later version has it for ModernBERT."""
    import transformers

    match = re.fullmatch(r"ModernBert(?:Decoder)?(?:Model|(For\w+))", name)
    return (f"AutoModel{match[1] or ''}" if match else name) in dir(transformers)


def head_name(class_name: str) -> str:
    """Return the stored name of a model class's head: `token_classification` for `BertForTokenClassification`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name.rpartition("For")[2]).lower()


def task_of(stored: dict[str, Any], weights: dict[str, Tensor]) -> tuple[str, list[str]]:
    """Return a model's head name, such as `token_classification`, and its label names, from its config.json."""
    import transformers

    architecture = (stored.get("architectures") or [""])[0]
    head = re.search(r"For(?!PreTraining)[A-Z]\w+", architecture)
    if head and f"AutoModel{head[0]}" in dir(transformers):
        task = head_name(architecture)
    elif architecture.endswith("Model") or any(name.startswith("embeddings.") for name in weights):
        task = NO_HEAD
    else:
        task = StoredModel.task  # a model from pretraining, whatever its class was
    names = stored.get("id2label") or {}
    return task, [names[key] for key in sorted(names, key=int)]


def config_for(
    config: FlexBertConfig, head: "type[SavableModel]", labels: list[str], tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Return a ModernBERT's config.json, in the keys of transformers 4.48, which 5 reads too.

    Args:
        config: An architecture with no `obstacles`.
        head: The model's class.
        labels: The names of its outputs, if they have any.
        tokenizer: Gives the ids of the special tokens.
    """
    ours = _options_in_use(config, head)
    theirs = {}
    for name, our_names in OPTIONS.items():
        values = [ours[each] for each in our_names if each in ours]
        if values and name != "num_labels":
            theirs[name] = values[0]
    their_activation = {name: their_name for their_name, name in ACTIVATIONS.items()}
    for name in ("hidden_activation", "classifier_activation"):
        theirs[name] = their_activation[theirs[name]]
    local_base = config.local_attn_rotary_emb_base
    theirs |= {
        "model_type": "modernbert",
        "architectures": [_class_name(config, head)],
        "norm_eps": config.norm_kwargs.eps,
        "layer_norm_eps": config.norm_kwargs.eps,  # which vLLM reads
        "norm_bias": config.norm_kwargs.bias,
        "global_rope_theta": config.rotary_emb_base,
        "local_rope_theta": local_base if local_base > 0 else config.rotary_emb_base,
        "global_attn_every_n_layers": max(1, config.global_attn_every_n_layers),
        "local_attention": config.sliding_window if config.sliding_window > 0 else 128,
        "classifier_pooling": "mean" if config.pooling_type == "mean" else "cls",
        "initializer_cutoff_factor": config.init_cutoff_factor or 3.0,
        **token_ids(config, tokenizer),
        **label_names(config, head, labels),
    }
    if head.has_labels:  # text-embeddings-inference takes 1 unless it is stated
        theirs["num_labels"] = len(theirs["id2label"])
    if config.causal_mask:
        theirs["model_type"] = DECODER
        theirs["local_attention"] += 2  # see _decoder_config_from
        stand_in = theirs["eos_token_id"] or 0  # the decoder's config takes no null for an id
        theirs |= {key: stand_in for key, number in token_ids(config, tokenizer).items() if number is None}
    return theirs


def _class_name(config: FlexBertConfig, head: "type[SavableModel]") -> str:
    """Return the name of transformers' ModernBERT class for this head, such as `ModernBertForMaskedLM`."""
    return f"ModernBert{'Decoder' if config.causal_mask else ''}{head.transformers_suffix or 'Model'}"


def token_ids(config: FlexBertConfig, tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Return the ids of the special tokens, by their keys in config.json."""

    def first_of(*roles: str) -> int | None:
        """Return the tokenizer's id for the first of these special token roles that it has, or None."""
        numbers = (getattr(tokenizer, f"{role}_token_id", None) for role in roles)
        return next((number for number in numbers if number is not None), None)

    return {
        "pad_token_id": (tokenizer or config).pad_token_id,
        **dict.fromkeys(("cls_token_id", "bos_token_id"), first_of("cls", "bos")),
        **dict.fromkeys(("sep_token_id", "eos_token_id"), first_of("sep", "eos")),
    }


def label_names(config: FlexBertConfig, head: "type[SavableModel]", labels: list[str]) -> dict[str, Any]:
    """Return `id2label` and `label2id` for config.json, if the head has labels."""
    if not head.has_labels:
        return {}
    labels = labels or [f"LABEL_{number}" for number in range(config.num_labels)]
    return {"id2label": dict(enumerate(labels)), "label2id": {name: number for number, name in enumerate(labels)}}


def _options_in_use(config: FlexBertConfig, head: "type[SavableModel]") -> dict[str, Any]:
    """Return the config as a dict, without `head_pred_*` for a classifier, or `head_class_*` for a language model."""
    other_head = "head_pred_" if head.is_fine_tuned else "head_class_"
    return {name: value for name, value in config.to_dict().items() if not name.startswith(other_head)}


def obstacles(config: FlexBertConfig, head: "type[SavableModel]") -> list[str]:
    """Return each option that the installed transformers' ModernBERT cannot express, with its value."""
    import transformers

    ours = _options_in_use(config, head)
    allowed: dict[str, list[Any]] = {name: [value] for name, value in FIXED_OPTIONS.items()}
    allowed |= {f"initial_{name}": [None, FIXED_OPTIONS[name]] for name in FIXED_OPTIONS if config.num_initial_layers}
    allowed |= {name: list(ACTIVATIONS.values()) for name in ("hidden_act", "head_pred_act", "head_class_act")}
    allowed |= {name: [None, config.head_size] for name in ("rotary_emb_dim", "local_attn_rotary_emb_dim")}
    allowed |= {"rotary_emb_interleaved": [False], "num_token_types": [0], "qk_norm": [False]}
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
        "a classifier with causal_mask": config.causal_mask and head.is_fine_tuned,
    }
    found += [option for option, is_set in others.items() if is_set]
    if not found and _class_name(config, head) not in dir(transformers):
        return [f"this model in transformers {transformers.__version__}, which has no {_class_name(config, head)}"]
    return found


def weights_for(ours: dict[str, Tensor], config: FlexBertConfig) -> dict[str, Tensor]:
    """Return our weights under ModernBERT's names, with a regression's scale folded in and no tied decoder."""
    if "classifier.weight" in ours:
        weight, bias = (ours[f"classifier.{part}"] * config.target_std for part in ("weight", "bias"))
        ours = ours | {"classifier.weight": weight, "classifier.bias": bias + config.target_mean}
    prefix = "" if all(name.startswith("bert.") for name in ours) else "model."
    names = (name for name in ours if not (name == "decoder.weight" and config.tie_word_embeddings))
    return {re.sub(r"^bert\.(encoder\.)?", prefix, name): ours[name] for name in names}


def as_decoder(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return ModernBERT's weights as its decoder has them: with Q, K and V apart, and the head named `lm_head`."""
    weights = {re.sub(r"^head\.", "lm_head.", name): tensor for name, tensor in theirs.items()}
    for name in [name for name in weights if ".Wqkv." in name]:
        weights |= zip(qkv_names(name), weights.pop(name).chunk(3), strict=True)
    return weights


def weights_from(theirs: dict[str, Tensor], config: FlexBertConfig) -> dict[str, Tensor]:
    """Return the weights of a ModernBERT or its decoder under our names."""
    weights = from_transformers(theirs, config.tie_word_embeddings)
    if config.causal_mask and "classifier.weight" in weights:  # the decoder's classifier may have no bias
        weights.setdefault("classifier.bias", torch.zeros_like(weights["classifier.weight"][:, 0]))
    return weights


def _global_period(stored: dict[str, Any], origin: object) -> int:
    """Return n, where layers 0, n, 2n, ... are global; or -1 if none is."""
    kinds = stored.get("layer_types")
    if not kinds:
        period = stored.get("global_attn_every_n_layers", 3)
        if not (isinstance(period, int) and period):
            raise UserError(f"{origin} has global_attn_every_n_layers: {period}. Correct its config.json.")
        return abs(period)  # transformers tests `layer % period`, so -1 makes every layer global
    full = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    period = full[1] if len(full) > 1 else len(kinds)
    if full and full != list(range(0, len(kinds), period)):
        raise UserError(
            f"The layer_types of {origin} have global attention in layers {full}. "
            "FlexBERT needs them evenly spaced from 0."
        )
    return period if full else -1
