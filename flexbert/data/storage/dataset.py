"""Open a tokenized corpus for random access, describe it, and verify it."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.order.line import WINDOW_BLOCKS
from flexbert.data.pairs import token_ids_in
from flexbert.data.storage import mds
from flexbert.data.storage.checksums import BackgroundChecks, PageChecksums, arrange_checks, checksums_name
from flexbert.data.storage.index import BLOCK, Cut, LengthIndex, Meta, Size
from flexbert.data.storage.indexing import open_index
from flexbert.data.storage.remote_shards import RemoteShardFiles, open_remote_index
from flexbert.data.storage.shards import ShardFiles
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.system.processes import ordered_map, usable_cores
from flexbert.system.progress import phase

log = logging.getLogger(__name__)


class NoStreamingDataset:
    """MDS shards of token ids, and their length index."""

    def __init__(
        self, files: ShardFiles | Path, index_workers: int | None = None, token_dtype: str | None = None
    ) -> None:
        files = ShardFiles(files) if isinstance(files, Path) else files
        _check_columns(files, token_dtype)
        self.files = files
        self.origin = files.origin
        self.is_plain = files.is_plain
        self.index: LengthIndex
        if isinstance(files, RemoteShardFiles):
            self.index = open_remote_index(files, index_workers)
        else:
            self.index = open_index(files, index_workers)
        if not self.index.meta.tokens:
            raise UserError(f"The dataset in {files.origin} is empty: no document has a token. Check its conversion.")
        if files.is_plain:
            arrange_checks(files, self.index)
        elif not files.by_pages:
            _log_cache_size(files)

    def summary(self, cut: Cut) -> dict[str, Any]:
        """Return what another rank needs to open these plain shards with `from_summary`."""
        return {
            "folder": str(self.files.folder),
            "index": str(self.index.folder),
            "checksums": self.files.checksums_path and str(self.files.checksums_path),
            "checks_shards": self.files.check_shards is not None,
            "meta": asdict(self.index.meta),
            "size": self.index.size(cut),
        }

    @classmethod
    def from_summary(cls, summary: dict[str, Any], cut: Cut) -> "NoStreamingDataset":
        """Open a dataset that another rank has just checked. No file is touched until a step needs it."""
        dataset = cls.__new__(cls)
        dataset.index = LengthIndex(Path(summary["index"]), Meta(**summary["meta"]))
        dataset.index.sizes[cut] = Size(*summary["size"])
        dataset.files = ShardFiles(Path(summary["folder"]))
        dataset.files.raw_dtype = dataset.index.meta.raw_dtype
        dataset.files.checksums_path = summary["checksums"] and Path(summary["checksums"])
        if summary["checks_shards"]:
            dataset.files.check_shards = BackgroundChecks(dataset.files, dataset.index)
        dataset.origin = dataset.files.origin
        dataset.is_plain = dataset.files.is_plain = True
        return dataset

    def __len__(self) -> int:
        return self.index.meta.documents

    def __getitem__(self, document: int) -> np.ndarray:
        """Return the token ids of a whole document, not truncated."""
        if not 0 <= document < len(self):
            raise IndexError(f"No document {document} among {len(self)}")
        return self.files.read(np.array([document]))[0]


def _check_columns(files: ShardFiles, token_dtype: str | None) -> None:
    """Check that every shard has token ids. If they are stored as bytes, set `files.raw_dtype` to their type."""
    first_with: dict[mds.Columns, int] = {}
    for number, shard in enumerate(files.shards):
        first_with.setdefault(shard.columns, number)
    for columns, number in first_with.items():
        layout = mds.layout_of(columns)
        if not layout.token_column:
            raise UserError(
                f"{files.origin} has the columns {', '.join(layout.names)}, but no input_ids. "
                "Tokenize it with `flexbert prepare`."
            )
        try:
            is_raw, _ = layout.input_ids.is_raw, layout.attention_mask
        except TypeError as error:
            raise UserError(f"In {files.origin}, {error}. Write the data again with `flexbert prepare`.") from None
        if is_raw:
            with files.reading(number):
                dtype = token_dtype or mds.infer_raw_dtype(layout, files.content(number), files.shards[number].samples)
            if not dtype:
                raise UserError(
                    f"{files.origin} stores its token ids as bytes, and their width is ambiguous. "
                    "Set the dataset's token_dtype, most likely to uint16."
                )
            files.raw_dtype = "u" + dtype.removeprefix("u")


def _log_cache_size(files: ShardFiles) -> None:
    """Log the disk space that caching whole shards needs, and warn if `cache_limit` is below the dataset's size."""
    sizes = [shard.raw.size for shard in files.shards]
    in_use = sum(sizes) * min(1, WINDOW_BLOCKS / len(sizes))
    log.info(
        f"The shards of {files.origin} are fetched whole into {files.cache.folder}. A shuffled run uses up to "
        f"{in_use / 1e9:.3g} GB of them at a time, and {sum(sizes) / 1e9:.3g} GB in an epoch."
    )
    if files.cache_limit and files.cache_limit < sum(sizes):
        log.warning(
            "cache_limit is below that, so shards will be fetched many times. Raise it, or store them uncompressed."
        )


def describe_dataset(
    dataset: NoStreamingDataset, cuts: list[int], samples: int, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Return a dataset's sizes, the fraction of tokens lost at each length in `cuts`, and `samples` excerpts."""
    edges = 1 << np.arange(33)
    counts = np.zeros(33, np.int64)
    kept = dict.fromkeys(cuts, 0)
    longest = 0
    with phase("Reading the lengths", len(dataset), "documents") as reading:
        for lengths in dataset.index.chunks():
            counts += np.bincount(np.searchsorted(edges, lengths), minlength=33)
            kept = {cut: total + int(np.minimum(lengths, cut).sum(dtype=np.int64)) for cut, total in kept.items()}
            longest = max(longest, int(lengths.max()))
            reading.advance(len(lengths))
    meta = dataset.index.meta
    first, last = np.flatnonzero(counts)[[0, -1]]
    numbers = np.linspace(0, len(dataset) - 1, samples, dtype=int).tolist()
    shown = {number: token_ids_in(dataset[number])[:64].tolist() for number in numbers}
    return {
        "dataset": dataset.files.origin,
        "documents": meta.documents,
        "tokens": meta.tokens,
        "longest": longest,
        "shards": len(dataset.files.shards),
        "has_checksums": bool(dataset.files.shards[0].raw.hashes)
        or (dataset.index.folder / checksums_name(dataset.index)).exists(),
        "fingerprint": meta.fingerprint,
        "documents_up_to_length": {int(edges[bin]): int(counts[bin]) for bin in range(first, last + 1)},
        "share_lost_at_max_seq_len": {cut: 1 - total / meta.tokens for cut, total in kept.items()},
        "samples": {number: tokenizer.decode(ids) if tokenizer else ids for number, ids in shown.items()},
    }


def verify_dataset(dataset: NoStreamingDataset, vocabulary: int | None) -> int:
    """Check every byte against the checksums, the index and `vocabulary`. Return the largest token id."""
    files = dataset.files
    pages = PageChecksums(files, dataset.index.folder / checksums_name(dataset.index))

    def verify(number: int) -> int:
        """Check one shard's checksums, document lengths and token ids. Return its largest token id."""
        content = pages.load(number)
        start, end = files.first_documents[number : number + 2]
        with files.reading(number):
            offsets = mds.offset_table(content, files.shards[number].samples)
            documents = [files.layout(number).tokens(content, offset) for offset in offsets[:-1].tolist()]
            indexed = dataset.index.read_blocks(np.arange(start // BLOCK, (end - 1) // BLOCK + 1))[start % BLOCK :]
            if list(map(len, documents)) != indexed[: end - start].tolist():
                raise ValueError("its documents' lengths are not those in the index")
            tokens = np.concatenate(list(map(token_ids_in, documents)))
            if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= (vocabulary or np.inf):
                raise ValueError(f"its token ids, from {tokens.min()} to {tokens.max()}, do not fit the tokenizer")
        return int(tokens.max(initial=0))

    largest = 0
    with phase(f"Verifying {files.origin}", len(files.shards), "shards") as verifying:
        for found in ordered_map(verify, range(len(files.shards)), min(usable_cores(), len(files.shards))):
            largest = max(largest, found)
            verifying.advance()
    return largest
