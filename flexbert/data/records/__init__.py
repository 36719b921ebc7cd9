"""Read users' files as records, as their writers meant. Where two readings fit, the error names the deciding flag."""

from collections.abc import Callable, Iterator

from flexbert.data.records import conll, delimited, lines, tables
from flexbert.data.records.inputs import InputFile, find_inputs
from flexbert.data.records.record import BadRecord, ReadOptions, Record

__all__ = ["BadRecord", "InputFile", "ReadOptions", "Record", "find_inputs", "read_records"]

_READERS: dict[str, Callable[[InputFile, ReadOptions], Iterator[Record | BadRecord]]] = {
    "text": lines.read_text,
    "fasta": lines.read_fasta,
    "jsonl": lines.read_json,
    "csv": delimited.read_delimited,
    "tsv": delimited.read_delimited,
    "conll": conll.read_conll,
    "parquet": tables.read_parquet,
    "arrow": tables.read_arrow,
    "mds": tables.read_mds,
    "dataset": tables.read_dataset,
}


def read_records(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield the records of `file`. One that cannot be read is a `BadRecord`, for the caller to raise or to count."""
    with file.explaining_errors():
        yield from _READERS[file.format](file, options)
