"""Tokenizing a long text in pieces, with the ids of the whole. The library takes 170 bytes for each character."""

from typing import Any

import numpy as np

PIECE = 1 << 17  # characters
_MARGIN = 1 << 12  # at a piece's end, where what follows could change the tokens
_TRIES = 64


def encode_in_pieces(backend: Any, text: str, dtype: np.dtype) -> np.ndarray:
    parts, start, size = [], 0, PIECE
    while start + size < len(text):
        piece = text[start : start + size]
        encoding = backend.encode(piece, add_special_tokens=False)
        if cut := _clean_cut(backend, piece, encoding):
            parts.append(np.array(encoding.ids[: cut[0]], dtype))
            start, size = start + cut[1], PIECE
        else:
            size *= 2
    return np.concatenate([*parts, np.array(backend.encode(text[start:], add_special_tokens=False).ids, dtype)])


def _clean_cut(backend: Any, piece: str, encoding: Any) -> tuple[int, int] | None:
    """A token and its first character, from which a fresh start gives the same tokens. Words' starts come first."""
    ids, ends = encoding.ids, [end for _, end in encoding.offsets]
    last = int(np.searchsorted(ends, len(piece) - _MARGIN))
    places = sorted(range(last, max(0, last - 16 * _TRIES), -1), key=lambda at: not piece[ends[at - 1]].isspace())
    for at in places[:_TRIES]:
        if ends[at - 1] and backend.encode(piece[ends[at - 1] :], add_special_tokens=False).ids == ids[at:]:
            return at, ends[at - 1]
    return None
