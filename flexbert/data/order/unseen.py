"""The rest of an epoch that upstream began: which documents it had used, kept in a file beside the checkpoints.

The file is a line of JSON padded to 4,096 bytes, the block totals of what is left as [2, blocks]
little-endian int64, and one bit for each document, lowest first, set if it was used.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.storage.index import BLOCK, Cut, LengthIndex
from flexbert.errors import UserError, check_format
from flexbert.system.files import atomic_write

FORMAT_VERSION = 1
_HEADER_BYTES = 4096


@dataclass
class UnseenDocuments:
    path: Path
    header: dict[str, Any]
    totals: np.ndarray
    used_bits: np.ndarray

    @classmethod
    def write(
        cls, path: Path, index: LengthIndex, cut: Cut, used: np.ndarray, facts: dict[str, Any]
    ) -> "UnseenDocuments":
        """Save `used`, a flag for each document, with `facts` in the header. Return the opened file."""
        used_bits = np.packbits(used, bitorder="little")
        body = _totals_left(index, cut, used_bits).astype("<i8").tobytes() + used_bits.tobytes()
        header = {**facts, "format_version": FORMAT_VERSION, "documents": len(used), "cut": str(cut)}
        line = json.dumps({**header, "sha256": _checksum(header, body)}).ljust(_HEADER_BYTES - 1) + "\n"
        with atomic_write(path) as file:
            file.writelines([line.encode(), body])
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> "UnseenDocuments":
        """Memory-map the file, and check its format version and checksum."""
        try:
            content = np.memmap(path, np.uint8, "r")
            header = json.loads(content[:_HEADER_BYTES].tobytes())
            body = content[_HEADER_BYTES:]
            check_format(str(path), header["format_version"], FORMAT_VERSION)
            whole = header.pop("sha256") == _checksum(header, body.data)
        except UserError:
            raise
        except (ValueError, KeyError):
            whole = False
        if not whole:
            raise UserError(
                f"{path} is damaged. Restore it from a backup. Or delete it and start again from upstream's "
                "checkpoint, or set reset_data: true."
            )
        split = 16 * -(-header["documents"] // BLOCK)
        return cls(path, header, body[:split].view("<i8").reshape(2, -1), body[split:])

    @property
    def epoch(self) -> int:
        """The number of the epoch that upstream had begun."""
        return self.header["epoch"]

    def is_used(self, documents: np.ndarray) -> np.ndarray:
        """Return whether upstream had already trained on each of these document indices in its last epoch."""
        return self.used_bits[documents >> 3] >> (documents & 7) & 1 == 1

    def block_totals(self, index: LengthIndex, cut: Cut) -> np.ndarray:
        """Return the tokens and samples of the unused documents in each 1,024-document block, as [2, blocks]."""
        return self.totals if str(cut) == self.header["cut"] else _totals_left(index, cut, self.used_bits)


def _totals_left(index: LengthIndex, cut: Cut, used_bits: np.ndarray) -> np.ndarray:
    """Count the tokens and samples of the unused documents in each 1,024-document block, as [2, blocks]."""
    parts, start = [], 0
    for lengths in index.chunks():
        used = np.unpackbits(used_bits[start // 8 :][: -(-len(lengths) // 8)], count=len(lengths), bitorder="little")
        parts.append(cut.block_totals(lengths * (1 - used)))
        start += len(lengths)
    return np.concatenate(parts, axis=1)


def _checksum(header: dict[str, Any], body: bytes | memoryview) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    digest.update(body)
    return digest.hexdigest()
