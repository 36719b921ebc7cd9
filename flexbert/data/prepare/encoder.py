"""Tokenize texts into encoded MDS samples. This runs in the worker processes of `prepare`."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from flexbert.config.prepare import PrepareConfig
from flexbert.data import pairs
from flexbert.data.checks import count_text, unknown_id
from flexbert.data.masking import Words
from flexbert.data.prepare.texts import Dropped, Text, bytes_of
from flexbert.data.storage.mds_writer import encode_sample, narrowest_dtype
from flexbert.data.tokenizer import Tokenizer, fast_backend, special_ends, warn_of_unused_special_tokens
from flexbert.errors import UserError

SPLITS = ("validation", "train")
PIECE = 1 << 17  # characters
_MARGIN = 1 << 12  # at a piece's end, where what follows could change the tokens
_TRIES = 64  # cut points tried in one piece of a long text
_PAIR_TEXT_TOKENS = 512  # the limit for each text of a pair, if max_seq_len is not set


class Encoded(NamedTuple):
    samples: dict[str, list[bytes]]  # by split
    counts: Counter[str]


class Encoder:
    """Tokenizes a batch of texts, splits the long ones, and counts what it sees."""

    def __init__(self, tokenizer: Tokenizer, config: PrepareConfig) -> None:
        self.config = config
        self.backend = fast_backend(tokenizer)
        self.vocabulary_size = len(tokenizer)
        self.unknown_id = unknown_id(self.backend)
        self.dtype = narrowest_dtype(len(tokenizer))
        self.prefix, self.suffix = (np.array(ids, self.dtype) for ids in special_ends(self.backend))
        warn_of_unused_special_tokens(tokenizer, "the documents")
        if config.max_seq_len and config.max_seq_len <= len(self.prefix) + len(self.suffix):
            raise UserError(f"max_seq_len is {config.max_seq_len}, which the special tokens alone fill. Raise it.")
        self.words: Words | None = None
        if config.max_seq_len and config.long_documents == "split":
            with suppress(UserError):  # a tokenizer with no decoder has no words to keep whole
                self.words = Words.of(self.backend)

    def __call__(self, texts: list[Text]) -> Encoded:
        """Tokenize `texts`. Return their MDS samples by split, and counts of the tokens and the dropped records."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # there is a process for each core
        result = Encoded({split: [] for split in SPLITS}, Counter(records=len(texts)))
        result.counts.update(text.reason for text in texts if isinstance(text, Dropped))
        usable = [text for text in texts if isinstance(text, str | np.ndarray)]
        short = [text if isinstance(text, str) and len(text) <= PIECE else "" for text in usable]
        for text, encoding in zip(usable, self.backend.encode_batch_fast(short, add_special_tokens=False), strict=True):
            prefix, suffix = self.prefix, self.suffix
            if not isinstance(text, str):
                prefix, ids, suffix = self._split_off_special_tokens(text)
                result.counts["tokenized_texts"] += 1
            elif len(text) > PIECE:
                ids = encode_in_pieces(self.backend, text, self.dtype)
            else:
                ids = np.array(encoding.ids, self.dtype)
            if len(ids) < (self.config.min_tokens or 1):
                result.counts["short" if len(ids) else "empty"] += 1
                continue
            split = self._split_of(text)
            room = self.config.max_seq_len - len(prefix) - len(suffix) if self.config.max_seq_len else len(ids)
            kept = ids[:room] if self.config.long_documents == "cut" else ids
            for piece in self._pieces(kept, room):
                sample = np.concatenate([prefix, piece, suffix])
                result.samples[split].append(encode_sample(sample))
                result.counts[f"{split}_tokens"] += len(sample)
            result.counts["kept_tokens"] += len(kept)
            count_text(result.counts, text, ids, self.unknown_id)
        result.counts.update({f"{split}_documents": len(samples) for split, samples in result.samples.items()})
        return result

    def _split_off_special_tokens(self, ids: np.ndarray) -> list[np.ndarray]:
        """Split token ids into [prefix, body, suffix]. The ends are empty unless both are the tokenizer's."""
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocabulary_size:
            raise UserError(
                f"The inputs hold token ids from {ids.min()} to {ids.max()}, and {self.config.tokenizer} has "
                f"{self.vocabulary_size:,} tokens. Pass the --tokenizer that made them."
            )
        parts = np.split(ids.astype(self.dtype), [len(self.prefix), max(len(self.prefix), len(ids) - len(self.suffix))])
        if np.array_equal(parts[0], self.prefix) and np.array_equal(parts[2], self.suffix):
            return parts
        return [self.prefix[:0], ids.astype(self.dtype), self.suffix[:0]]

    def _pieces(self, ids: np.ndarray, room: int) -> Iterator[np.ndarray]:
        """Split `ids` into pieces of at most `room`, between words unless that would leave a piece half empty."""
        while len(ids) > room:
            end = room
            if self.words:
                last_word = self.words.starts(ids[: room + 1], np.arange(room + 1))[-1]
                end = last_word if 2 * last_word >= room else room
            yield ids[:end]
            ids = ids[end:]
        yield ids

    def _split_of(self, text: str | np.ndarray) -> str:
        """Return "train" or "validation" by a hash of the text, so that all copies of it get the same split."""
        draw = int.from_bytes(hashlib.blake2b(bytes_of(text), digest_size=8).digest(), "little")
        return "validation" if draw < self.config.validation * 2**64 else "train"


class PairEncoder(Encoder):
    """Tokenizes queries with their documents, each row into one sample. A query's rows all go to one split."""

    def __init__(self, tokenizer: Tokenizer, config: PrepareConfig) -> None:
        super().__init__(tokenizer, config)
        self.dtype = pairs.packed_dtype(len(tokenizer))
        longest = min(config.max_seq_len or _PAIR_TEXT_TOKENS, pairs.LARGEST_COUNT)
        self.room = longest - len(self.prefix) - len(self.suffix)

    def __call__(self, texts: list[Text]) -> Encoded:
        """Tokenize the pairs in `texts`, with prompts and truncation. Return their MDS samples by split, and counts."""
        result = super().__call__(texts)  # which counts the records, and those that are dropped
        config, counts = self.config, result.counts
        prompts = pairs.prompts_checksum(config.query_prompt, config.document_prompt)
        for pair in (text for text in texts if isinstance(text, pairs.Pair)):
            prompted = [config.query_prompt + pair.query, *(config.document_prompt + each for each in pair.documents)]
            encodings = self.backend.encode_batch_fast(prompted, add_special_tokens=False)
            bodies = [np.array(encoding.ids, self.dtype) for encoding in encodings]
            if min(map(len, bodies)) < (config.min_tokens or 1):
                counts["short" if config.min_tokens else "empty"] += 1
                continue
            framed = [np.concatenate([self.prefix, ids[: self.room], self.suffix]) for ids in bodies]
            split = self._split_of(pair.query)
            result.samples[split].append(encode_sample(pairs.pack(pair.with_texts(framed), prompts, self.dtype)))
            counts[f"{split}_documents"] += 1
            counts[f"{split}_tokens"] += sum(map(len, framed))
            counts["kept_tokens"] += sum(min(len(ids), self.room) for ids in bodies)
            count_text(counts, pair.documents[0], np.concatenate(bodies), self.unknown_id)
        return result


def encode_in_pieces(backend: Any, text: str, dtype: np.dtype) -> np.ndarray:
    """Return the ids of a long text, tokenized piece by piece, since the library takes 170 bytes a character."""
    parts, start, size = [], 0, PIECE
    while start + size < len(text):
        piece = text[start : start + size]
        encoding = backend.encode(piece, add_special_tokens=False)
        cut = _clean_cut(backend, piece, encoding)
        if cut:
            parts.append(np.array(encoding.ids[: cut[0]], dtype))
            start, size = start + cut[1], PIECE
        else:
            size *= 2
    return np.concatenate([*parts, np.array(backend.encode(text[start:], add_special_tokens=False).ids, dtype)])


def _clean_cut(backend: Any, piece: str, encoding: Any) -> tuple[int, int] | None:
    """Return (token index, character index) near the end of `piece` from which tokenizing anew gives the same ids.

    Return None if no such point is found.
    """
    ids, ends = encoding.ids, [end for _, end in encoding.offsets]
    last = int(np.searchsorted(ends, len(piece) - _MARGIN))
    places = sorted(range(last, max(0, last - 16 * _TRIES), -1), key=lambda at: not piece[ends[at - 1]].isspace())
    for at in places[:_TRIES]:
        if ends[at - 1] and backend.encode(piece[ends[at - 1] :], add_special_tokens=False).ids == ids[at:]:
            return at, ends[at - 1]
    return None
