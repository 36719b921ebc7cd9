"""Open any stored retriever: one of ours, or one that sentence-transformers or PyLate saved."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from flexbert import registry
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.tasks.build import keys_of_model
from flexbert.tasks.heads import is_fine_tuned
from flexbert.tasks.retrieval.embedding import Embedding
from flexbert.tasks.retrieval.retriever import Retriever, open_as, task_as


def open_retriever(stored: StoredModel, changes: Mapping[str, Any] | None = None) -> tuple[Retriever, nn.Module]:
    """Return a retriever's task, and its model on the CPU in eval mode. A plain encoder is pooled by the mean.

    Args:
        stored: The model.
        changes: Keys of the task that differ from the model's own, such as `max_seq_len`.
    """
    kind, keys = _kind_and_keys(stored, changes or {})
    return open_as(kind, stored, keys)


def retriever_task(stored: StoredModel, changes: Mapping[str, Any], tokenizer: Tokenizer) -> Retriever:
    """Return the task that `open_retriever` does, without building the model."""
    kind, keys = _kind_and_keys(stored, changes)
    return task_as(kind, stored, keys, tokenizer)


def _kind_and_keys(stored: StoredModel, changes: Mapping[str, Any]) -> tuple[type[Retriever], Mapping[str, Any]]:
    """Return the `Retriever` class for a stored model, and the task keys to override. Raise if it does not embed."""
    name = keys_of_model(stored).get("kind")
    if not (name or is_fine_tuned(stored.task) or stored.module_files):
        return Embedding, {**Embedding.keys_of_plain_encoder(stored), **changes}
    kind = registry.entries("task").get(name or "")
    if not (isinstance(kind, type) and issubclass(kind, Retriever)):
        raise UserError(f"{stored.origin} does not embed texts. Name an embedder, a ColBERT or a SPLADE model.")
    return kind, changes
