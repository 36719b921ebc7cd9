"""Turning texts into encoded MDS samples. This is what the worker processes do."""

import hashlib
import os
from collections import Counter
from typing import NamedTuple

import numpy as np

from flexbert.config.recipe import Recipe
from flexbert.data.prepare.long_texts import PIECE, encode_in_pieces
from flexbert.data.prepare.texts import Dropped, Text
from flexbert.data.storage.mds_writer import encode_sample, narrowest_dtype
from flexbert.data.tokenizer import Tokenizer, fast_backend, special_ends, warn_of_unused_special_tokens
from flexbert.errors import UserError

SPLITS = ("validation", "train")


class Encoded(NamedTuple):
    samples: dict[str, list[bytes]]  # by split
    counts: Counter[str]


class Encoder:
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self.recipe = recipe
        self.backend = fast_backend(tokenizer)
        self.dtype = narrowest_dtype(len(tokenizer))
        self.prefix, self.suffix = (np.array(ids, self.dtype) for ids in special_ends(self.backend))
        warn_of_unused_special_tokens(tokenizer, "the documents")
        self.room = recipe.max_seq_len and recipe.max_seq_len - len(self.prefix) - len(self.suffix)
        if self.room is not None and self.room < 1:
            raise UserError(f"max_seq_len is {recipe.max_seq_len}, which the special tokens alone fill. Raise it.")

    def __call__(self, texts: list[Text]) -> Encoded:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # there is a process for each core
        result = Encoded({split: [] for split in SPLITS}, Counter(records=len(texts)))
        result.counts.update(text.reason for text in texts if isinstance(text, Dropped))
        usable = [text for text in texts if isinstance(text, str)]
        encodings = self.backend.encode_batch_fast(
            [text * (len(text) <= PIECE) for text in usable], add_special_tokens=False
        )
        for text, encoding in zip(usable, encodings, strict=True):
            ids = (
                np.array(encoding.ids, self.dtype)
                if len(text) <= PIECE
                else encode_in_pieces(self.backend, text, self.dtype)
            )
            if len(ids) < (self.recipe.min_tokens or 1):
                result.counts["short" if len(ids) else "empty"] += 1
                continue
            split = self._split_of(text)
            room = self.room or len(ids)
            kept = ids[:room] if self.recipe.long_documents == "cut" else ids
            for start in range(0, len(kept), room):
                piece = np.concatenate([self.prefix, kept[start : start + room], self.suffix])
                result.samples[split].append(encode_sample(piece))
                result.counts[f"{split}_tokens"] += len(piece)
            result.counts["texts"] += 1
            result.counts["text_tokens"] += len(ids)
            result.counts["kept_tokens"] += len(kept)
        result.counts.update({f"{split}_documents": len(samples) for split, samples in result.samples.items()})
        return result

    def _split_of(self, text: str) -> str:
        """By content, so that a text keeps its side when the corpus grows, and its copies are on that side too."""
        draw = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
        return "validation" if draw < self.recipe.validation * 2**64 else "train"
