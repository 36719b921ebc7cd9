"""Small models, ours and transformers'."""

import torch
import transformers

from flexbert import FlexBertConfig
from flexbert.convert.huggingface import FIXED_OPTIONS

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def small_config(**options):
    sizes = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 3}
    layers = {"num_hidden_layers": 3, "sliding_window": 8, "global_attn_every_n_layers": 2}
    return FlexBertConfig(**FIXED_OPTIONS | sizes | layers | {"init_std": 0.1, "head_pred_act": "gelu"} | options)


def save_small_modernbert(folder, kind=transformers.ModernBertForMaskedLM, spread=0.2, **options):
    """With every parameter random, and attention sharp enough for positions to matter."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    config = transformers.ModernBertConfig(**sizes | tokens | {"num_hidden_layers": 4, "local_attention": 8} | options)
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(spread * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


def padded_batch(lengths, vocabulary=96):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    input_ids = torch.randint(5, vocabulary, mask.shape, generator=generator) * mask
    labels = input_ids.masked_fill((torch.rand(mask.shape, generator=generator) > 0.3) | (mask == 0), -100)
    return {"input_ids": input_ids, "attention_mask": mask}, labels


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def by_definition(q, k, v, packing, options):
    """Attention as one softmax over the whole stream, with a mask."""
    places = torch.arange(len(q), device=q.device)
    document, back = torch.bucketize(places, packing.cu_seqlens, right=True), places[:, None] - places
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    if options.slopes is not None:
        scores = scores - options.slopes[:, None, None] * back.abs()
    hidden = (document != document[:, None]) | (back.abs() > (len(q) if options.window is None else options.window))
    if options.causal:
        hidden |= back < 0
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
