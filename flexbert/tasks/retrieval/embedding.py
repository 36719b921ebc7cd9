"""Dense embedders: one vector for each text."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch
from flexbert.errors import UserError
from flexbert.model.padded import pool
from flexbert.registry import register
from flexbert.tasks.heads import is_fine_tuned
from flexbert.tasks.retrieval.judgments import find_qrels
from flexbert.tasks.retrieval.modules import DenseLayer, Module, SentenceModel, dense_modules, module_files
from flexbert.tasks.retrieval.retriever import Losses, Retriever
from flexbert.tasks.retrieval.search import Vectors

log = logging.getLogger(__name__)

_POOLING_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}


@register("task", "embedding")
class Embedding(Retriever):
    """Embeds each text as one vector. A run takes the pooling, prompts and layers of the embedder that it starts from.

    Args:
        loss: `contrastive`, `listwise`, `kl`, `margin_mse` or `cosent`, or a list of them to add up. By default,
            positives give `contrastive`, a teacher's scores add `kl`, and scored pairs give `cosent`.
        scale: What similarities are multiplied by in the loss: 1 / the temperature.
        negatives: The most negatives to take from a row; all by default.
        query_prompt: Put before each query, such as `search_query: `.
        document_prompt: Put before each document.
        pooling: How the tokens' states become one vector: their `mean` or `max`, the first (`cls`), or the `last`.
        matryoshka: Sizes at which the first components of a vector are trained too, such as `[256, 64]`.
        similarity: `cosine`, or `dot` for the plain dot product.
        normalize: Give vectors unit length.
        dense: Linear layers after the pooling, each with `out_features`, `bias` and `activation`.
    """

    name = "embedding"
    vector_form = "dense"
    library_class = "SentenceTransformer"
    model_keys = (*Retriever.model_keys, "pooling", "similarity", "normalize", "dense")

    def __init__(
        self,
        loss: Losses = None,
        scale: PositiveFloat = 20.0,
        negatives: NonNegativeInt | None = None,
        query_prompt: str = "",
        document_prompt: str = "",
        pooling: Literal["mean", "cls", "max", "last"] = "mean",
        matryoshka: list[PositiveInt] | None = None,
        similarity: Literal["cosine", "dot"] = "cosine",
        normalize: bool = True,
        dense: list[DenseLayer] | None = None,
    ) -> None:
        super().__init__(loss, scale, negatives, query_prompt, document_prompt)
        self.pooling, self.similarity_name, self.normalize = pooling, similarity, normalize
        self.matryoshka, self.dense = matryoshka or [], dense or []

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        width = self.dense[-1]["out_features"] if self.dense else model_config.hidden_size
        if max(self.matryoshka, default=0) > width:
            raise UserError(f"matryoshka has the size {max(self.matryoshka)}, but vectors have {width}. Lower it.")
        if self.pooling == "cls" and getattr(model_config, "causal_mask", False):
            raise UserError("A decoder's first token sees no other. Set the task's pooling to last or mean.")
        return super().model_options(model_config, stated, pretrained)

    def embed(self, model: Any, batch: Microbatch) -> Tensor:
        def encode(rows: Tensor | None = None) -> Tensor:
            return model.bert(batch.inputs["input_ids"], batch.packing, rows=rows).float()

        vectors = self.project(model, pool(encode, batch.packing, self.pooling))
        return F.normalize(vectors) if self.normalize else vectors

    def similarity(self, queries: Vectors, documents: Vectors, size: int | None = None) -> Tensor:
        """Return the scores as [queries, documents], by the vectors' first `size` components."""
        first, second = queries.values[:, :size], documents.values[:, :size]
        if self.similarity_name == "cosine" or (size and self.normalize):
            first, second = F.normalize(first), F.normalize(second)
        return first @ second.T

    def trained_similarities(self, queries: Vectors, documents: Vectors) -> Iterator[Tensor]:
        """Yield the score matrix of the whole vectors, and then that of each smaller Matryoshka size."""
        smaller = sorted(set(self.matryoshka) - {queries.values.shape[1]})
        return (self.similarity(queries, documents, size) for size in (None, *smaller))

    @classmethod
    def keys_of_model(cls, stored: StoredModel, files: Sequence[str] = ()) -> dict[str, Any] | None:
        """Also recognize a plain encoder as an embedder, if `files` is a BEIR folder."""
        is_plain = not (is_fine_tuned(stored.task) or stored.module_files or stored.task_inputs)
        if is_plain and find_qrels(files, ["test"]):
            return cls.keys_of_plain_encoder(stored)
        return super().keys_of_model(stored, files)

    @staticmethod
    def keys_of_plain_encoder(stored: StoredModel) -> dict[str, Any]:
        """Warn that the model was not trained to embed, and return its task keys: a `max_seq_len` of at most 512."""
        log.warning(f"{stored.origin} was not trained to embed. A text's vector is the mean of its tokens' states.")
        return {"max_seq_len": min(512, SentenceModel(stored).text_keys()["max_seq_len"])}

    @classmethod
    def published_keys(cls, model: SentenceModel) -> dict[str, Any] | None:
        pooling = model.find("Pooling")
        if not pooling:
            return None
        model.check_modules("Pooling", "Dense", "Normalize")
        keys, config = model.text_keys(), pooling.config
        flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
        modes = config.get("pooling_mode") or flags or "mean"
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        ours = next((name for name, flag in _POOLING_FLAGS.items() if mode in (name, flag)), None)
        if not ours:
            raise model.refuse(f"the pooling {mode}")
        if not config.get("include_prompt", True):
            raise model.refuse("a pooling that leaves out the prompt")
        similarity = model.config.get("similarity_fn_name") or "cosine"
        if similarity not in ("cosine", "dot"):
            raise model.refuse(f"the similarity {similarity}")
        normalize = bool(model.find("Normalize"))
        return keys | {"pooling": ours, "similarity": similarity, "normalize": normalize, "dense": model.dense_layers()}

    def module_files(self, model: Any) -> dict[str, bytes]:
        flags = {f"pooling_mode_{flag}": name == self.pooling for name, flag in _POOLING_FLAGS.items()}
        pooling = {"word_embedding_dimension": model.config.hidden_size, **flags, "include_prompt": True}
        modules = [Module("sentence_transformers.models.Pooling", pooling)]
        modules += dense_modules(getattr(model, "task_head", nn.Sequential()), "sentence_transformers.models.Dense")
        if self.normalize:
            modules.append(Module("sentence_transformers.models.Normalize", {}))
        config = {"model_type": self.library_class, "prompts": self.prompts, "similarity_fn_name": self.similarity_name}
        return module_files(modules, config, self.options.max_seq_len)
