"""An MDS dataset's index.json: its shards, and how to tell that a shard's bytes are right."""

import bz2
import gzip
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flexbert.data.storage.mds import Buffer, Columns
from flexbert.errors import UserError, import_extra

INDEX_NAME = "index.json"


class Blob(NamedTuple):
    """A shard's file, compressed or not."""

    name: str
    size: int
    hashes: dict[str, str]

    def check_size(self, size: int) -> None:
        if size != self.size:
            problem = "it is truncated: " if size < self.size else ""
            raise ValueError(f"{problem}it has {size:,} bytes, and {INDEX_NAME} says {self.size:,}")

    def check(self, content: Buffer) -> None:
        """Check `content` against the file's size, and against the first of its hashes if it has any."""
        self.check_size(len(content))
        for algorithm, expected in list(self.hashes.items())[:1]:
            library = import_extra("xxhash", "data") if algorithm.startswith("xxh") else hashlib
            if getattr(library, algorithm)(content).hexdigest() != expected:
                raise ValueError(f"it fails its {algorithm} hash")


@dataclass(frozen=True)
class Shard:
    samples: int
    columns: Columns
    raw: Blob
    zipped: Blob | None
    compression: str | None

    def unzip(self, content: bytes) -> bytes:
        """Check a compressed shard's size and hash, and return its decompressed bytes."""
        assert self.zipped and self.compression
        self.zipped.check(content)
        codec = self.compression.split(":")[0]
        if codec == "gz":
            return gzip.decompress(content)
        if codec == "bz2":
            return bz2.decompress(content)
        pyarrow = import_extra("pyarrow", "data")
        return pyarrow.decompress(content, self.raw.size, {"br": "brotli"}.get(codec, codec), asbytes=True)


def parse_manifest(content: bytes, origin: object) -> list[Shard]:
    """Return the non-empty shards that the bytes of an index.json list. Errors name `origin`."""
    try:
        shards = [_shard_from(entry, origin) for entry in json.loads(content)["shards"] if entry["samples"]]
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{origin}/{INDEX_NAME} is not a readable MDS index ({error!r}). Restore or rewrite it."
        ) from None
    if not shards:
        raise UserError(f"The dataset in {origin} is empty. Check that its conversion succeeded.")
    return shards


def read_manifest(folder: Path) -> list[Shard]:
    """Return the non-empty shards that the folder's index.json lists."""
    try:
        return parse_manifest((folder / INDEX_NAME).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(_why_no_dataset(folder)) from None
    except OSError as error:
        raise UserError(f"Cannot read {folder / INDEX_NAME}: {error.strerror}.") from None


def find_splits(folder: Path) -> list[Path]:
    """Return the folder itself if it is a dataset, or else its subfolders that are."""
    splits = sorted(path.parent for path in folder.glob(f"*/{INDEX_NAME}"))
    return splits if splits and not (folder / INDEX_NAME).exists() else [folder]


def _why_no_dataset(folder: Path) -> str:
    """Return the error message for a folder with no index.json, with the likeliest fix."""
    near = folder if folder.is_dir() else folder.parent
    splits = sorted(path.parent.name for path in near.glob(f"*/{INDEX_NAME}"))
    if (folder / ".progress").exists() or (folder.parent / ".progress").exists():
        fix = "`flexbert prepare` has not finished there: run it again."
    elif folder.name == "validation" and (near / "prepared.json").exists():
        fix = "`flexbert prepare` held out no text. Prepare it again, into a new --out, with a larger --validation."
    elif splits == ["train"] and folder.name.startswith(("val", "eval", "dev", "test")):
        fix = f"{near} holds only training data. Point `local` and `split` at data that is held out."
    elif splits:
        fix = f"{near} holds the splits {', '.join(splits[:8])}: set the dataset's `split` to one of them."
    elif not near.exists() and not folder.is_absolute():
        fix = f"Paths start from the current folder, {Path.cwd()}. Run from the right one, or set `local`."
    else:
        fix = "Point the dataset's `local` and `split` at MDS data, or make some with `flexbert prepare`."
    return f"There is no dataset in {folder}: it has no {INDEX_NAME}. {fix}"


def _shard_from(entry: dict[str, Any], origin: object) -> Shard:
    if entry["format"] != "mds":
        raise UserError(f"{origin} has {entry['format']} shards, not MDS. Convert them with `flexbert prepare`.")
    columns = tuple(zip(entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True))
    zipped = _blob_from(entry["zip_data"]) if entry.get("zip_data") else None
    return Shard(entry["samples"], columns, _blob_from(entry["raw_data"]), zipped, entry["compression"])


def _blob_from(entry: Any) -> Blob:
    return Blob(entry["basename"], entry["bytes"], entry.get("hashes") or {})
