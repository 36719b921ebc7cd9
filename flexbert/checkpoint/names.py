"""Others' names for our parameters: upstream's for MosaicBERT, Ettin's for a decoder, transformers' for ModernBERT."""

import re
from typing import Any

import torch

_RENAMES = {
    "embeddings.word_embeddings": "embeddings.tok_embeddings",
    "embeddings.LayerNorm": "embeddings.norm",
    "encoder.layer.": "encoder.layers.",
    "attention.self.Wqkv": "attn.Wqkv",
    "attention.output.dense": "attn.Wo",
    "attention.output.LayerNorm": "attn_norm",
    "mlp.gated_layers": "mlp.Wi",
    "mlp.wo": "mlp.Wo",
    "mlp.layernorm": "mlp_norm",
    "cls.predictions.transform.dense": "head.dense",
    "cls.predictions.transform.LayerNorm": "head.norm",
    "cls.predictions.decoder": "decoder",
    "bert.pooler.dense": "head.dense",
    "lm_head.": "head.",
}
_BUFFERS = (".inv_freq", ".position_ids")  # which some files hold, and transformers computes anew


def is_mosaic_bert(weights: dict[str, Any]) -> bool:
    """Return whether the weights have the names of upstream's MosaicBERT."""
    return any("attention.self.Wqkv" in name for name in weights)


def is_ettins_decoder(weights: dict[str, Any]) -> bool:
    """Return whether the weights have the names of the decoder in Ettin's fork."""
    return any("bert.embeddings.tok_embeddings" in name for name in weights) and any("lm_head." in n for n in weights)


def is_from_transformers(weights: dict[str, Any]) -> bool:
    """Return whether the weights have the names of transformers' ModernBERT."""
    return any(re.fullmatch(r"(model\.)*embeddings\.tok_embeddings\.weight", name) for name in weights)


def from_transformers(theirs: dict[str, Any], is_tied: bool = True) -> dict[str, Any]:
    """Return the weights of transformers' ModernBERT or its decoder under our names, with Q, K and V fused.

    If `is_tied`, a language model's missing embedding or decoder weight is filled in from the other.
    """
    weights = {_our_name(name): tensor for name, tensor in theirs.items() if not name.endswith(_BUFFERS)}
    for fused in [name.replace(".q_proj.", ".Wqkv.") for name in weights if ".q_proj." in name]:
        weights[fused] = torch.cat([weights.pop(name) for name in qkv_names(fused) if name in weights])
    tied = ("bert.embeddings.tok_embeddings.weight", "decoder.weight")
    if is_tied and "head.dense.weight" in weights and "classifier.weight" not in weights:
        kept = next((weights[name] for name in tied if name in weights), None)  # safetensors keeps one of the two
        weights = (dict.fromkeys(tied, kept) if kept is not None else {}) | weights
    return weights


def qkv_names(fused: str) -> list[str]:
    """Return the decoder's names for the three parts of a fused `Wqkv` weight."""
    return [fused.replace(".Wqkv.", f".{part}_proj.") for part in "qkv"]


def _our_name(name: str) -> str:
    """Translate a parameter's name in transformers' ModernBERT to ours."""
    name = re.sub(r"^(model\.)*", "", name).replace("lm_head.", "head.")
    return re.sub(r"^(?=embeddings|layers|final_norm)", "bert.", name).replace("bert.layers.", "bert.encoder.layers.")


def with_our_names(value: Any) -> Any:
    """Return `value` with MosaicBERT's and Ettin's parameter names replaced, at any depth of dicts and lists."""
    if isinstance(value, dict):
        return {with_our_names(key): with_our_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(with_our_names, value))
    if isinstance(value, str):
        for theirs, ours in _RENAMES.items():
            value = value.replace(theirs, ours)
    return value
