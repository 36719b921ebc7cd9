"""The losses of retrievers, and which documents each query of a batch meets.

Texts are known by keys, which are hashes of their tokens. So copies of a text are one text, in any microbatch and on
any rank.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.data.batch import Microbatch
from flexbert.tasks.retrieval.search import to_device


def text_key(token_ids: np.ndarray) -> int:
    """Return a signed 64-bit hash of a text's tokens, which identifies its copies in any microbatch or rank."""
    digest = hashlib.blake2b(token_ids.astype(np.int32).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class BatchLayout(NamedTuple):
    """Which texts a microbatch holds, and how they belong together. Microbatches are joined field by field."""

    text_keys: np.ndarray  # [texts]
    is_query: np.ndarray  # [texts]; there is one query for each row
    vector_counts: np.ndarray  # [texts]
    candidate_counts: np.ndarray  # [rows]: the row's own documents, of which the first is its positive
    candidate_keys: np.ndarray  # of all rows, end to end
    candidate_scores: np.ndarray  # the teacher's, likewise
    relevant: np.ndarray  # [pairs, 2]: the keys of a query, and of a document that is known to be relevant to it

    @classmethod
    def of(cls, batch: Microbatch) -> "BatchLayout":
        """Read the layout's arrays from a microbatch, on the host."""
        return cls(*(batch.host_array(name) for name in cls._fields))

    @classmethod
    def joined(cls, parts: Sequence["BatchLayout"]) -> "BatchLayout":
        """Concatenate the layouts of several microbatches into that of one batch."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


class Targets(NamedTuple):
    """What the losses need to know of a block of rows. Columns are those of the block's scores."""

    candidates: Tensor  # [rows, most candidates]: the columns of each row's own documents
    exists: Tensor  # the same shape: false where a row has no more
    teacher: Tensor  # the same shape: the teacher's scores
    is_masked: Tensor  # [rows, documents]: relevant to the query, and so no negative


class Contrast:
    """A batch as a matrix, with a row for each query and a column for each distinct document. It is on the host."""

    def __init__(self, layout: BatchLayout) -> None:
        self.queries = np.flatnonzero(layout.is_query)  # each row's text
        documents = np.flatnonzero(~layout.is_query)
        keys, first_copies = np.unique(layout.text_keys[documents], return_index=True)
        self.documents = documents[first_copies]  # each column's text

        self._exists = np.arange(layout.candidate_counts.max()) < layout.candidate_counts[:, None]
        self.candidates = np.zeros(self._exists.shape, np.int64)
        self.candidates[self._exists] = keys.searchsorted(layout.candidate_keys)
        self.teacher = np.zeros(self._exists.shape, np.float32)
        self.teacher[self._exists] = layout.candidate_scores

        self._query_keys = layout.text_keys[self.queries]
        itself = np.column_stack([self._query_keys] * 2)  # in symmetric pairs, a query is also another's document
        relevant = np.concatenate([layout.relevant, itself])
        relevant = relevant[np.isin(relevant[:, 1], keys)]
        self._relevant_to, self._relevant_columns = relevant[:, 0], keys.searchsorted(relevant[:, 1])

    @property
    def has_negatives(self) -> bool:
        """Whether any query meets a document that is not known to be relevant to it."""
        queries = np.unique(self._query_keys)
        cells = queries.searchsorted(self._relevant_to) * len(self.documents) + self._relevant_columns
        return len(np.unique(cells)) < len(queries) * len(self.documents)

    def targets(self, rows: np.ndarray, device: torch.device) -> Targets:
        """Return, on `device`, these rows' own documents, their teacher scores, and the mask of false negatives."""
        queries, query_of_row = np.unique(self._query_keys[rows], return_inverse=True)
        wanted = np.isin(self._relevant_to, queries)
        cells = queries.searchsorted(self._relevant_to[wanted]) * len(self.documents) + self._relevant_columns[wanted]
        is_relevant = torch.zeros(len(queries), len(self.documents), dtype=torch.bool, device=device)
        is_relevant.view(-1).index_fill_(0, to_device(cells, device), True)
        arrays = (self.candidates, self._exists, self.teacher)
        candidates, exists, teacher = (to_device(array[rows], device) for array in arrays)
        is_masked = is_relevant.index_select(0, to_device(query_of_row, device)).scatter_(1, candidates[:, :1], False)
        return Targets(candidates, exists, teacher, is_masked)


def contrastive(scores: Tensor, targets: Targets) -> Tensor:
    """Return each row's InfoNCE loss over the batch's documents. Others that are relevant to its query are masked."""
    logits = scores.masked_fill(targets.is_masked, -torch.inf)
    return F.cross_entropy(logits, targets.candidates[:, 0], reduction="none")


def listwise(scores: Tensor, targets: Targets) -> Tensor:
    """Return each row's cross-entropy of its positive among its own documents alone."""
    logits = scores.masked_fill(targets.is_masked, -torch.inf).gather(1, targets.candidates)
    is_copy = F.pad(targets.candidates[:, 1:] == targets.candidates[:, :1], (1, 0))
    return -_log_softmax(logits, targets.exists & ~is_copy)[:, 0]


def kl(scores: Tensor, targets: Targets) -> Tensor:
    """Return each row's KL divergence from the teacher's softmax over the row's own documents."""
    student = _log_softmax(scores.gather(1, targets.candidates), targets.exists)
    teacher = _log_softmax(targets.teacher, targets.exists)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


def margin_mse(scores: Tensor, targets: Targets) -> Tensor:
    """Return each row's mean squared error in how far its first document scores above each of its others."""
    errors = scores.gather(1, targets.candidates) - targets.teacher
    exists = targets.exists[:, 1:]
    return ((errors[:, :1] - errors[:, 1:]).square() * exists).sum(1) / exists.sum(1).clamp(min=1)


ROW_LOSSES = {"contrastive": contrastive, "listwise": listwise, "kl": kl, "margin_mse": margin_mse}


def cosent(scores: Tensor, labels: np.ndarray) -> Tensor:
    """Return log(1 + the sum of exp(scores[i] - scores[j])) over all i and j with labels[i] < labels[j]."""
    order = np.argsort(labels, kind="stable")
    lower = labels[order].searchsorted(labels[order])  # how many have a lower label
    ranked = scores[to_device(order, scores.device)]
    is_lowest = to_device(lower == 0, scores.device)
    terms = ranked.logcumsumexp(0)[to_device(lower - 1, scores.device)] - ranked
    return F.pad(terms.masked_fill(is_lowest, -torch.inf), (1, 0)).logsumexp(0)


def _log_softmax(logits: Tensor, exists: Tensor) -> Tensor:
    """Return each row's log-softmax over the entries where `exists` is true, and 0 at the others."""
    return logits.masked_fill(~exists, -torch.inf).log_softmax(1).masked_fill(~exists, 0)
