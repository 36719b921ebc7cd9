"""Writing token arrays as MDS, byte for byte as mosaicml-streaming would."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.storage.manifest import INDEX_NAME
from flexbert.system.files import atomic_write, write_json

SHARD_BYTES = 1 << 26


def narrowest_dtype(vocabulary_size: int) -> np.dtype:
    """Return the smallest unsigned integer dtype that holds every token id."""
    return np.min_scalar_type(vocabulary_size - 1)


def encode_sample(tokens: np.ndarray) -> bytes:
    """Return the bytes of an MDS sample whose one column is the ndarray `tokens`."""
    width_code = 0 if len(tokens) < 1 << 8 else 1 if len(tokens) < 1 << 16 else 2
    array = bytes([1 << 2 | width_code]) + len(tokens).to_bytes(1 << width_code, "little") + tokens.tobytes()
    return len(array).to_bytes(4, "little") + array


class ShardWriter:
    """Collects encoded samples, and writes a shard whenever they fill one."""

    def __init__(self, folder: Path, dtype: np.dtype, shard_bytes: int = SHARD_BYTES, stem: str = "shard") -> None:
        self.folder = folder
        self.stem = stem
        self.bytes_since_flush = 0
        self.shard_bytes = shard_bytes
        self.entries: list[dict[str, Any]] = []
        self._header = {
            "column_encodings": [f"ndarray:{dtype.name}"],
            "column_names": ["input_ids"],
            "column_sizes": [None],
            "compression": None,
            "format": "mds",
            "hashes": [],
            "size_limit": shard_bytes,
            "version": 2,
        }
        self._header_bytes = json.dumps(self._header, sort_keys=True).encode()
        self._samples: list[bytes] = []
        self._size = 0

    def add(self, sample: bytes) -> None:
        """Buffer an encoded sample. If it would overflow `shard_bytes`, write the buffered ones as a shard first."""
        if 8 + len(self._header_bytes) + self._size + 4 + len(sample) > self.shard_bytes:
            self._write_shard()
        self._samples.append(sample)
        self._size += 4 + len(sample)
        self.bytes_since_flush += 4 + len(sample)

    def flush(self) -> None:
        """Write the buffered samples as a shard, even if it is not full."""
        self._write_shard()
        self.bytes_since_flush = 0

    def _write_shard(self) -> None:
        if not self._samples:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        count = len(self._samples)
        name = f"{self.stem}.{len(self.entries):05d}.mds"
        offsets = np.cumsum([4 * (count + 2) + len(self._header_bytes), *map(len, self._samples)])
        with atomic_write(self.folder / name) as file:
            file.write(np.array([count, *offsets], "<u4").tobytes() + self._header_bytes)
            file.writelines(self._samples)
        raw_data = {"basename": name, "bytes": int(offsets[-1]), "hashes": {}}
        self.entries.append({**self._header, "raw_data": raw_data, "samples": count, "zip_data": None})
        self._samples, self._size = [], 0


def write_index(folder: Path, entries: Sequence[dict[str, Any]]) -> None:
    """Write index.json with the shards' `entries`. Call it last, since it marks the dataset as complete."""
    write_json(folder / INDEX_NAME, {"shards": entries, "version": 2})
