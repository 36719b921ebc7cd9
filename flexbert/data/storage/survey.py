"""What a dataset holds, and whether all of it is sound."""

from typing import Any

import numpy as np

from flexbert.data.storage import mds
from flexbert.data.storage.checksums import PageChecksums, checksums_name
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.index import BLOCK
from flexbert.data.tokenizer import Tokenizer
from flexbert.system.processes import ordered_map, usable_cores
from flexbert.system.progress import phase


def describe_dataset(
    dataset: NoStreamingDataset, cuts: list[int], samples: int, tokenizer: Tokenizer
) -> dict[str, Any]:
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
    shown = {number: dataset[number][:64].tolist() for number in numbers}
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
    """Read every byte, and check it against all that is known of it. Returns the largest token id."""
    files = dataset.files
    pages = PageChecksums(files, dataset.index.folder / checksums_name(dataset.index))

    def verify(number: int) -> int:
        content = pages.load(number)
        start, end = files.first_documents[number : number + 2]
        with files.reading(number):
            offsets = mds.offset_table(content, files.shards[number].samples)
            documents = [files.layout(number).tokens(content, offset) for offset in offsets[:-1].tolist()]
            indexed = dataset.index.read_blocks(np.arange(start // BLOCK, (end - 1) // BLOCK + 1))[start % BLOCK :]
            if list(map(len, documents)) != indexed[: end - start].tolist():
                raise ValueError("its documents' lengths are not those in the index")
            tokens = np.concatenate(documents)
            if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= (vocabulary or np.inf):
                raise ValueError(f"its token ids, from {tokens.min()} to {tokens.max()}, do not fit the tokenizer")
        return int(tokens.max(initial=0))

    largest = 0
    with phase(f"Verifying {files.origin}", len(files.shards), "shards") as verifying:
        for found in ordered_map(verify, range(len(files.shards)), min(usable_cores(), len(files.shards))):
            largest = max(largest, found)
            verifying.advance()
    return largest
