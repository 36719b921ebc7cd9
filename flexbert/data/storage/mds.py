"""Reading MDS, the shard format of mosaicml-streaming.

A shard is a uint32 count of samples, a uint32 offset for each and one for the end, a JSON header,
and the samples. A sample is a uint32 size for each column of varying size, then the columns.
"""

import json
import math
import struct
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from flexbert.errors import UserError

_DTYPE_CODES = {
    8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 32: "uint32", 33: "int32", 64: "uint64", 65: "int64",
}  # fmt: skip
_UINT32, _BOUNDS = struct.Struct("<I"), struct.Struct("<II")

Buffer = bytes | memoryview
Columns = tuple[tuple[str, str, int | None], ...]  # each one's name, encoding, and size if that is fixed


@dataclass(frozen=True)
class Column:
    """Where one column lies in each sample, and how it is encoded."""

    offset: int  # the size table, and the fixed-size columns before this one
    sizes_before: int  # how many entries of the size table belong to earlier columns
    dtype: np.dtype | None  # None where each sample names its own
    fixed_length: int | None
    is_raw: bool  # bytes or text, with no header of its own

    def read(self, buffer: Buffer, sample_start: int) -> np.ndarray:
        """Return this column of the sample at byte `sample_start`, as a flat view of `buffer`."""
        at = sample_start + self.offset
        if self.sizes_before:
            at += sum(struct.unpack_from(f"<{self.sizes_before}I", buffer, sample_start))
        dtype, length = self.dtype, self.fixed_length
        if self.is_raw:
            size = _UINT32.unpack_from(buffer, sample_start + 4 * self.sizes_before)[0]
            return np.frombuffer(buffer, np.uint8, size, at).view(dtype)
        if dtype is None:
            dtype, at = np.dtype(_DTYPE_CODES[buffer[at]]), at + 1
        if length is None:
            axes, width = buffer[at] >> 2, 1 << (buffer[at] & 3)
            length, at = 1, at + 1
            for _ in range(axes):
                length = length * int.from_bytes(buffer[at : at + width], "little")
                at = at + width
        return np.frombuffer(buffer, dtype, length, at)


@dataclass(frozen=True)
class Layout:
    """The columns of a shard, and how to read a document from a sample."""

    columns: Columns
    raw_dtype: str = "uint8"  # of token ids that are stored as bytes

    @cached_property
    def names(self) -> list[str]:
        return [name for name, _, _ in self.columns]

    @cached_property
    def token_column(self) -> str | None:
        """The column of token ids. One named `tokens` counts only if its encoding can hold ids."""
        kinds = {name: encoding.split(":")[0] for name, encoding, _ in self.columns}
        if "input_ids" in kinds:
            return "input_ids"
        is_ids = kinds.get("tokens") in ("bytes", "ndarray") or (kinds.get("tokens") == "str" and "text" not in kinds)
        return "tokens" if is_ids else None

    @cached_property
    def input_ids(self) -> Column:
        """The reader of the column of token ids, which may be named `tokens`."""
        return self.column(self.token_column or "input_ids", self.raw_dtype)

    @cached_property
    def attention_mask(self) -> Column | None:
        """The reader of the `attention_mask` column, or None if there is none."""
        return self.column("attention_mask") if "attention_mask" in self.names else None

    def column(self, name: str, raw_dtype: str = "uint8") -> Column:
        """Return the reader of the column `name`. A bytes or str column is viewed as `raw_dtype`."""
        position = self.names.index(name)
        sizes = [size for _, _, size in self.columns]
        encoding = self.columns[position][1]
        kind, dtype, shape = [*encoding.split(":"), "", ""][:3]
        if kind in ("bytes", "str"):
            dtype = raw_dtype
        elif kind in ("int", *_DTYPE_CODES.values()):
            dtype, shape = "int64" if kind == "int" else kind, "1"
        elif kind != "ndarray" or (dtype and dtype not in _DTYPE_CODES.values()):
            raise TypeError(f"the column {name} is {encoding}, not integers or bytes")
        return Column(
            offset=4 * sizes.count(None) + sum(filter(None, sizes[:position])),
            sizes_before=sizes[:position].count(None),
            dtype=np.dtype(dtype) if dtype else None,
            fixed_length=math.prod(map(int, shape.split(","))) if shape else None,
            is_raw=kind in ("bytes", "str"),
        )

    def tokens(self, buffer: Buffer, sample_start: int) -> np.ndarray:
        """Return the token ids of the sample at byte `sample_start`, without any that its attention mask hides."""
        tokens = self.input_ids.read(buffer, sample_start)
        if self.attention_mask and len(tokens):
            # A mask that is stored as bytes has several for each token.
            return tokens[self.attention_mask.read(buffer, sample_start).reshape(len(tokens), -1).any(axis=1)]
        return tokens

    def values(self, shard: bytes, sample_start: int, names: list[str]) -> dict[str, Any]:
        """Return the named columns of a sample, which must hold text, numbers or JSON."""
        varying = sum(size is None for _, _, size in self.columns)
        sizes = iter(struct.unpack_from(f"<{varying}I", shard, sample_start))
        values, end = {}, sample_start + 4 * varying
        for name, encoding, size in self.columns:
            start = end
            end += next(sizes) if size is None else size
            if name in names:
                values[name] = _decode(name, encoding, shard[start:end])
        return values

    def lengths(self, shard: Buffer, offsets: np.ndarray) -> np.ndarray:
        """Return every sample's number of tokens; from the offset table alone, where that is enough."""
        ids = self.input_ids
        sizes = [size for _, _, size in self.columns]
        first = int(offsets[0])
        if sizes.count(None) == 1 and ids.dtype is not None and not (ids.fixed_length or self.attention_mask):
            size = np.diff(offsets) - np.uint32(4 + sum(filter(None, sizes)))
            width = ids.dtype.itemsize
            if not ids.is_raw:  # an array begins with a byte, and its length in 1, 2 or 4 bytes
                size -= np.where(size < 3 + (1 << 8) * width, 2, 3).astype(np.uint32)
                size[size >= 2 + (1 << 16) * width] -= 2
            if ids.is_raw or shard[first + ids.offset] >> 2 == 1:  # it has one axis
                return size // width
        return np.array([len(self.tokens(shard, start)) for start in offsets[:-1].tolist()], np.uint32)


layout_of = cache(Layout)


def _decode(column: str, encoding: str, content: bytes) -> Any:
    """Decode one MDS value of text, a number or JSON. Any other encoding is an error."""
    if encoding.startswith("str"):
        return content.decode(errors="surrogateescape")
    if encoding.startswith(("int", "uint", "float")):
        return np.frombuffer(content, "int64" if encoding == "int" else encoding).item()
    if encoding == "json":
        return json.loads(content)
    raise UserError(f"The MDS column {column} is not text or a number. Tokenized MDS needs no preparing.")


def sample_bounds(shard: Buffer, row: int) -> tuple[int, int]:
    """Return the start and end, in bytes, of sample number `row` in a shard."""
    return _BOUNDS.unpack_from(shard, 4 + 4 * row)


def offset_table(shard: Buffer, samples: int) -> np.ndarray:
    """Return the [samples + 1] byte offsets of a shard's samples, after checking them against its size."""
    offsets = np.frombuffer(shard, "<u4", samples + 1, 4)
    if _UINT32.unpack_from(shard)[0] != samples or offsets[-1] != len(shard) or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError("its offset table does not fit its size")
    return offsets


def infer_raw_dtype(layout: Layout, shard: Buffer, samples: int) -> str | None:
    """Return the type of token ids that are stored as bytes, or None if the data does not show it."""
    starts = offset_table(shard, samples)[:-1][:256].tolist()
    documents = [layout.input_ids.read(shard, start) for start in starts]
    if "len" in layout.names:
        stated = [int(layout.column("len").read(shard, start)[0]) for start in starts]
        widths = {len(document) / length for document, length in zip(documents, stated, strict=True) if length}
        if len(widths) == 1 and (width := widths.pop()) in (1, 2, 4, 8):
            return f"uint{8 * int(width)}"
    # Narrow ids read as wide ones would be far past any vocabulary. Nothing tells 8 bits from 16.
    for dtype in map(np.dtype, ("uint64", "uint32")):
        if all(len(each) % dtype.itemsize == 0 and each.view(dtype).max(initial=0) < 1 << 20 for each in documents):
            return dtype.name
    return None
