"""ColBERT: a vector for each token, scored by MaxSim."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from tokenizers import AddedToken
from torch import Tensor

from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.tokenizer import fast_backend
from flexbert.errors import UserError
from flexbert.kernels.packing import Packing
from flexbert.model.adapter import TransformersAdapter
from flexbert.registry import register
from flexbert.tasks.retrieval.modules import DenseLayer, SentenceModel, dense_modules, module_files
from flexbert.tasks.retrieval.retriever import Losses, Retriever, Role
from flexbert.tasks.retrieval.search import Vectors, best_dot_products, bounds_of, to_device

_PROJECTION = DenseLayer(out_features=128, bias=False, activation="identity")
_MARKERS = {"query": "[unused0]", "document": "[unused1]"}


@register("task", "colbert")
class ColBert(Retriever):
    """Scores a document by the sum, over the query's tokens, of each one's best cosine with a token of the document.

    Args:
        loss: `contrastive`, `listwise`, `kl`, `margin_mse` or `cosent`, or a list of them to add up. By default, it
            follows from the rows, as for `embedding`.
        scale: What scores are multiplied by in the loss.
        negatives: The most negatives to take from a row; all by default.
        query_prompt: Put before each query. By default `[unused0]`, if the tokenizer has that token.
        document_prompt: Put before each document. By default `[unused1]`, if the tokenizer has that token.
        query_length: The most tokens of a query.
        query_expansion: Fill each query up to `query_length` with mask tokens, whose vectors count.
        attend_to_expansion_tokens: Whether any token attends to those mask tokens. `true` uses the fast kernels.
        skiplist_words: Tokens of a document that get no vector; ASCII punctuation by default.
        dense: The linear layers after the encoder, each with `out_features`, `bias` and `activation`. By default,
            one projection to 128 dimensions.
    """

    name = "colbert"
    vector_form = "tokens"
    library_class = "MultiVectorEncoder"
    model_keys = (
        *Retriever.model_keys,
        *("query_length", "query_expansion", "attend_to_expansion_tokens", "skiplist_words", "dense"),
    )

    def __init__(
        self,
        loss: Losses = None,
        scale: PositiveFloat = 1.0,
        negatives: NonNegativeInt | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        query_length: PositiveInt = 32,
        query_expansion: bool = True,
        attend_to_expansion_tokens: bool = True,
        skiplist_words: list[str] | None = None,
        dense: list[DenseLayer] | None = None,
    ) -> None:
        super().__init__(loss, scale, negatives, query_prompt or "", document_prompt or "")
        self._stated_prompts = {"query": query_prompt, "document": document_prompt}
        self.query_length, self.query_expansion = query_length, query_expansion
        self.attend_to_expansion_tokens = attend_to_expansion_tokens
        self.skiplist_words = list(string.punctuation) if skiplist_words is None else skiplist_words
        self.dense = dense or [_PROJECTION]

    def resolve_keys(self) -> None:
        """Use `[unused0]` and `[unused1]` as the prompts that were not set, if the tokenizer has those tokens."""
        for role, marker in _MARKERS.items():
            if self._stated_prompts[role] is None and self._token_id(marker) is not None:
                self.prompts[role] = marker
        self.resolve(query_prompt=self.prompts["query"], document_prompt=self.prompts["document"], dense=self.dense)
        if self.query_expansion and self.tokenizer.mask_token_id is None:
            raise UserError("query_expansion needs a mask token, and the tokenizer has none. Set it to false.")

    def _token_id(self, token: str) -> int | None:
        return self.tokenizer.backend_tokenizer.token_to_id(token)

    @cached_property
    def _backend(self) -> Any:
        """The tokenizer, in which a prompt that starts with a token of the vocabulary keeps that token whole."""
        backend = fast_backend(self.tokenizer)
        for prompt in filter(str.strip, self.prompts.values()):
            marker = next((each for each in (prompt, prompt.split()[0]) if self._token_id(each) is not None), None)
            if marker and backend.encode(marker, add_special_tokens=False).tokens != [marker]:
                backend.add_special_tokens([AddedToken(marker, normalized=False, special=True)])
        return backend

    @cached_property
    def _skipped_ids(self) -> list[int]:
        """The token ids of `skiplist_words`, which get no vector in a document."""
        return [number for number in map(self._token_id, self.skiplist_words) if number is not None]

    def fit(self, ids: np.ndarray, role: Role) -> np.ndarray:
        """Truncate a text's tokens. A query is cut to `query_length`, and with `query_expansion` padded by masks."""
        if role == "document":
            return super().fit(ids, role)
        ids = self.cut(ids, self.query_length)
        if not self.query_expansion:
            return ids
        return np.pad(ids, (0, self.query_length - len(ids)), constant_values=self.tokenizer.mask_token_id)

    def stream_inputs(self, sequences: Sequence[np.ndarray], is_query: np.ndarray) -> Arrays:
        """Pack the texts, and add which tokens get a vector and each query's length before its mask tokens."""
        inputs = super().stream_inputs(sequences, is_query)
        bounds = inputs["cu_seqlens"]
        in_query = np.repeat(is_query, np.diff(bounds))
        has_vector = in_query | ~np.isin(inputs["input_ids"], self._skipped_ids) | (inputs["position_ids"] == 0)
        is_not_mask = inputs["input_ids"] != self.tokenizer.mask_token_id
        text_lengths = np.maximum.reduceat(inputs["position_ids"] * is_not_mask, bounds[:-1]) + 1
        return inputs | {
            "vector_bounds": bounds_of(has_vector)[bounds],
            "vector_tokens": np.flatnonzero(has_vector),
            "query_lengths": text_lengths[is_query],  # before their expansion
        }

    def embed(self, model: Any, batch: Microbatch) -> Tensor:
        input_ids, wanted, lengths = (batch.inputs[name] for name in ("input_ids", "vector_tokens", "query_lengths"))
        if self.attend_to_expansion_tokens or not (self.query_expansion and len(lengths)):
            return F.normalize(self.project(model, model.bert(input_ids, batch.packing, rows=wanted)))
        # The queries come first in the stream, and take a pass of their own.
        queries, documents = input_ids.tensor_split([len(lengths) * self.query_length])
        parts = [self._encode_expanded(model, queries, lengths)]
        if len(documents):
            packing = Packing.of_lengths(batch.packing.host_cu_seqlens.diff()[len(lengths) :])
            parts.append(model.bert(documents, packing.to(documents.device)))
        return F.normalize(self.project(model, torch.cat(parts).index_select(0, wanted)))

    def _encode_expanded(self, model: Any, input_ids: Tensor, lengths: Tensor) -> Tensor:
        """Return the hidden states of mask-padded queries, attending only to each one's first `lengths` tokens."""
        if isinstance(model, TransformersAdapter):
            mask = torch.arange(self.query_length, device=lengths.device) < lengths[:, None]
            output = model.model.base_model(input_ids=input_ids.view_as(mask).long(), attention_mask=mask.long())
            return output.last_hidden_state.flatten(0, 1)
        packing = Packing.of_lengths([self.query_length] * len(lengths)).to(lengths.device)
        return model.bert(input_ids, replace(packing, key_counts=lengths))

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        if getattr(model_config, "cuda_graphs", False) and not self.attend_to_expansion_tokens:
            raise UserError("cuda_graphs needs attend_to_expansion_tokens: true. Change one of the two.")
        return super().model_options(model_config, stated, pretrained)

    def similarity(self, queries: Vectors, documents: Vectors) -> Tensor:
        """Return the MaxSim scores as [queries, documents]."""
        best = best_dot_products(queries.values, documents)  # [the queries' tokens, documents]
        return torch.segment_reduce(best, "sum", offsets=to_device(queries.bounds, best.device), unsafe=True)

    @classmethod
    def published_keys(cls, model: SentenceModel) -> dict[str, Any] | None:
        config, mask = model.transformer_config | model.config, model.find("MultiVectorMask")
        if not (mask or "query_prefix" in config or config.get("model_type") == "ColBERT"):
            return None
        model.check_modules("Dense", "MultiVectorMask", "Normalize")
        keys = model.text_keys()
        if mask:  # saved by sentence-transformers
            expansion = config.get("query_expansion") or {}
            is_unusual = expansion.get("strategy", "fixed") != "fixed" or expansion.get("token")
            if is_unusual or mask.config.get("keep_only_token_ids") or not model.find("Normalize"):
                raise model.refuse("an unusual query expansion, token filter or normalization")
            keys["query_length"] = expansion.get("length") or config.get("query_length") or keys["max_seq_len"]
            keys["query_expansion"], attends = bool(expansion), expansion.get("attend")
            keys["skiplist_words"] = mask.config.get("skiplist_words") or []
        else:  # by PyLate, or by us
            for role in _MARKERS:
                prefix = config.get(f"{role}_prefix") or ""
                keys[f"{role}_prompt"] = prefix + keys[f"{role}_prompt"].removeprefix(prefix)
            keys["query_length"] = config.get("query_length") or 32
            keys["query_expansion"] = config.get("do_query_expansion") is not False
            keys["skiplist_words"], attends = config.get("skiplist_words"), config.get("attend_to_expansion_tokens")
        keys["max_seq_len"] = config.get("document_length") or keys["max_seq_len"]
        if not model.dense_layers():
            raise model.refuse("no projection")
        return keys | {"attend_to_expansion_tokens": bool(attends), "dense": model.dense_layers()}

    def module_files(self, model: Any) -> dict[str, bytes]:
        config = {
            "model_type": "ColBERT",
            "similarity_fn_name": "MaxSim",
            "query_prefix": self.prompts["query"],
            "document_prefix": self.prompts["document"],
            "query_length": self.query_length,
            "document_length": self.options.max_seq_len,
            "do_query_expansion": self.query_expansion,
            "attend_to_expansion_tokens": self.attend_to_expansion_tokens,
            "skiplist_words": self.skiplist_words,
        }
        modules = dense_modules(model.task_head, "pylate.models.Dense.Dense")
        return module_files(modules, config, self.options.max_seq_len)
