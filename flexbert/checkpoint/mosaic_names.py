"""Upstream's names for MosaicBERT's parameters, Ettin's for a decoder's head, and ours."""

from typing import Any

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


def is_mosaic_bert(weights: dict[str, Any]) -> bool:
    return any("attention.self.Wqkv" in name for name in weights)


def is_ettins_decoder(weights: dict[str, Any]) -> bool:
    return any("bert.embeddings.tok_embeddings" in name for name in weights) and any("lm_head." in n for n in weights)


def with_our_names(value: Any) -> Any:
    """Renames parameters wherever they are named: in weights, an optimizer's state and groups, or an average."""
    if isinstance(value, dict):
        return {with_our_names(key): with_our_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(with_our_names, value))
    if isinstance(value, str):
        for theirs, ours in _RENAMES.items():
            value = value.replace(theirs, ours)
    return value
