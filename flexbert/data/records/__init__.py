"""Reading users' files as records, in whatever form they were saved."""

from collections.abc import Callable, Iterator

from flexbert.data.records import conll, delimited, lines, shards, squad, tables
from flexbert.data.records.inputs import InputFile, find_inputs
from flexbert.data.records.record import BadRecord, ReadOptions, Record

__all__ = ["BadRecord", "InputFile", "ReadOptions", "Record", "find_inputs", "read_records"]

_READERS: dict[str, Callable[[InputFile, ReadOptions], Iterator[Record | BadRecord]]] = {
    "text": lines.read_text,
    "jsonl": lines.read_json_lines,
    "csv": delimited.read_delimited,
    "tsv": delimited.read_delimited,
    "conll": conll.read_conll,
    "squad": squad.read_squad,
    "parquet": tables.read_parquet,
    "arrow": tables.read_arrow,
    "mds": lambda file, options: shards.read_shard(file.url, file.shard, options),
    "dataset": tables.read_dataset,
}


def read_records(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """A record that cannot be read comes as a `BadRecord`, for the caller to raise or to count."""
    with file.explaining_errors():
        yield from _READERS[file.format](file, options)
