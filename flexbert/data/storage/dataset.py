"""A tokenized corpus with random access."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.order.line import WINDOW_BLOCKS
from flexbert.data.storage import mds
from flexbert.data.storage.checksums import BackgroundChecks, arrange_checks
from flexbert.data.storage.index import Cut, LengthIndex, Meta, Size
from flexbert.data.storage.indexing import open_index
from flexbert.data.storage.remote_index import open_remote_index
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import UserError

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
            _state_the_cost(files)

    def findings(self, cut: Cut) -> dict[str, Any]:
        """What opening plain shards has found, for `from_findings`."""
        return {
            "folder": str(self.files.folder),
            "index": str(self.index.folder),
            "checksums": self.files.checksums_path and str(self.files.checksums_path),
            "checks_shards": self.files.check_shards is not None,
            "meta": asdict(self.index.meta),
            "size": self.index.size(cut),
        }

    @classmethod
    def from_findings(cls, findings: dict[str, Any], cut: Cut) -> "NoStreamingDataset":
        """A dataset that another rank has just checked. No file is touched until a step needs it."""
        dataset = cls.__new__(cls)
        dataset.index = LengthIndex(Path(findings["index"]), Meta(**findings["meta"]))
        dataset.index.sizes[cut] = Size(*findings["size"])
        dataset.files = ShardFiles(Path(findings["folder"]))
        dataset.files.raw_dtype = dataset.index.meta.raw_dtype
        dataset.files.checksums_path = findings["checksums"] and Path(findings["checksums"])
        if findings["checks_shards"]:
            dataset.files.check_shards = BackgroundChecks(dataset.files, dataset.index)
        dataset.origin = dataset.files.origin
        dataset.is_plain = dataset.files.is_plain = True
        return dataset

    def __len__(self) -> int:
        return self.index.meta.documents

    def __getitem__(self, document: int) -> np.ndarray:
        if not 0 <= document < len(self):
            raise IndexError(f"No document {document} among {len(self)}")
        return self.files.read(np.array([document]))[0]


def _check_columns(files: ShardFiles, token_dtype: str | None) -> None:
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


def _state_the_cost(files: ShardFiles) -> None:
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
