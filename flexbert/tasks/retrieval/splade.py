"""SPLADE: a text's vector has a weight for each token of the vocabulary, and most are zero."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from flexbert.config.timeline import Clock
from flexbert.data.batch import Microbatch
from flexbert.model.adapter import TransformersAdapter
from flexbert.registry import register
from flexbert.tasks.retrieval.losses import Contrast
from flexbert.tasks.retrieval.modules import Module, SentenceModel, module_files
from flexbert.tasks.retrieval.retriever import Losses, Retriever
from flexbert.tasks.retrieval.search import Vectors, best_dot_products

_RAMP = 1 / 3  # the share of the run over which the penalties rise


@register("task", "splade")
class Splade(Retriever):
    """Weighs each term by log(1 + relu(its largest masked-LM logit in the text)), and scores by the dot product.

    Args:
        loss: `contrastive`, `listwise`, `kl`, `margin_mse` or `cosent`, or a list of them to add up. By default, it
            follows from the rows, as for `embedding`.
        scale: What scores are multiplied by in the loss.
        negatives: The most negatives to take from a row; all by default.
        query_prompt: Put before each query.
        document_prompt: Put before each document.
        query_penalty: The weight of the FLOPS penalty, which makes queries sparse. It rises from 0, quadratically,
            over the first third of the run.
        document_penalty: The weight of the FLOPS penalty on documents, which rises likewise.
    """

    name = "splade"
    head_name = "masked_lm"
    vector_form = "sparse"
    library_class = "SparseEncoder"
    couples_microbatches = True  # the penalties are on means over the batch

    def __init__(
        self,
        loss: Losses = None,
        scale: PositiveFloat = 1.0,
        negatives: NonNegativeInt | None = None,
        query_prompt: str = "",
        document_prompt: str = "",
        query_penalty: NonNegativeFloat = 5e-4,
        document_penalty: NonNegativeFloat = 3e-4,
    ) -> None:
        super().__init__(loss, scale, negatives, query_prompt, document_prompt)
        self.query_penalty, self.document_penalty = query_penalty, document_penalty
        self.ramp = 1.0

    def follow(self, model: nn.Module, clock: Clock) -> None:
        """Set the sparsity penalties' ramp, which rises quadratically to 1 over the first third of the run."""
        self.ramp = min(1.0, clock.done / _RAMP) ** 2

    def embed(self, model: Any, batch: Microbatch) -> Tensor:
        input_ids, packing = batch.inputs["input_ids"], batch.packing
        hidden: Any
        if isinstance(model, TransformersAdapter):
            every_token = torch.arange(len(input_ids), device=input_ids.device)
            hidden = model(input_ids, packing=packing, target_indices=every_token).logits
            decoder = model.model.get_output_embeddings()
        else:
            hidden, decoder = model.head(model.bert(input_ids, packing), model.bert.kernels()), model.decoder
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        # Both functions rise with the logit, so the maximum can come first. One cast serves all blocks.
        tokens = Vectors(hidden.to(dtype), packing.host_cu_seqlens.numpy())
        logits = best_dot_products(decoder.weight.to(dtype), tokens).T.float()
        return F.relu(logits if decoder.bias is None else logits + decoder.bias).log1p().contiguous()

    @staticmethod
    def transformers_logits(model: Any, **inputs: Tensor) -> Tensor:
        """Return the masked-LM head's hidden states, and not logits, by bypassing its vocabulary projection."""
        decoder = model.get_output_embeddings()
        decoder.forward = lambda hidden: hidden
        try:
            return model(**inputs).logits
        finally:
            del decoder.forward

    def penalty(self, vectors: Vectors, contrast: Contrast) -> Tensor:
        """Return the FLOPS regularizer: the summed squares of each term's mean weight, for queries and documents."""
        queries, documents = (
            vectors.take(texts).values.mean(0).square().sum() for texts in (contrast.queries, contrast.documents)
        )
        return self.ramp * (self.query_penalty * queries + self.document_penalty * documents)

    @classmethod
    def published_keys(cls, model: SentenceModel) -> dict[str, Any] | None:
        pooling = model.find("SpladePooling")
        if not pooling:
            return None
        model.check_modules("SpladePooling")
        settings = pooling.config.get("pooling_strategy", "max"), pooling.config.get("activation_function", "relu")
        if settings != ("max", "relu"):
            raise model.refuse(f"a SpladePooling by {' and '.join(settings)}")
        return model.text_keys()

    def module_files(self, model: Any) -> dict[str, bytes]:
        package = "sentence_transformers.sparse_encoder.models"
        pooling = {
            "pooling_strategy": "max",
            "activation_function": "relu",
            "word_embedding_dimension": model.config.vocab_size,
        }
        config = {"model_type": self.library_class, "prompts": self.prompts, "similarity_fn_name": "dot"}
        modules = [Module(f"{package}.SpladePooling", pooling)]
        return module_files(modules, config, self.options.max_seq_len, f"{package}.MLMTransformer")
