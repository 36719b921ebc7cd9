"""MDS shards of text."""

import json
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.records.record import BadRecord, ReadOptions, Record, match_columns, missing_column
from flexbert.data.storage import mds
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import ShardFiles
from flexbert.system.files import cache_folder
from flexbert.system.remote import Remote, is_url


def _number(dtype: str, content: bytes) -> Any:
    return np.frombuffer(content, dtype).item()


_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["str", "str_int", "str_float", "str_decimal"], partial(bytes.decode, errors="surrogateescape")),
    **{name: partial(_number, name) for name in _NUMBERS},
    "int": partial(_number, "int64"),
    "json": json.loads,
}


@lru_cache(maxsize=1)
def open_shards(url: str) -> ShardFiles:
    """For reading each shard once, which caches nothing."""
    if is_url(url):
        return RemoteShardFiles(Remote(url), cache_folder(), cache_limit=None, whole_shards=True)
    return ShardFiles(Path(url))


def read_shard(url: str, number: int, options: ReadOptions) -> Iterator[Record | BadRecord]:
    files = open_shards(url)
    layout = files.layout(number)
    if problem := missing_column(layout.names, options):
        raise BadRecord(url, problem)
    names = match_columns(layout.names, options)
    encodings = {name: encoding for name, encoding, _ in layout.columns}
    for column in names.values():
        if encodings[column] not in _DECODERS:
            raise BadRecord(url, f"The column {column} is not text or a number. Tokenized data needs no preparing.")

    shard, content = files.name_of(number), files.load(number)
    with files.reading(number):
        for row, start in enumerate(mds.offset_table(content, files.shards[number].samples)[:-1].tolist()):
            cells = _cells(layout.columns, content, start)
            values = {
                name: _DECODERS[encodings[column]](bytes(content[cells[column]])) for name, column in names.items()
            }
            yield Record(f"{shard}, sample {row}", values)


def _cells(columns: mds.Columns, content: mds.Buffer, start: int) -> dict[str, slice]:
    """A sample begins with the sizes of the columns whose size varies."""
    count = sum(size is None for _, _, size in columns)
    varying, end = iter(struct.unpack_from(f"<{count}I", content, start)), start + 4 * count
    return {name: slice(end, end := end + (next(varying) if size is None else size)) for name, _, size in columns}
