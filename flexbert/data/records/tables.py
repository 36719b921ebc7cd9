"""Read files that have a schema: Parquet, Arrow, Hugging Face datasets, and MDS shards of text."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from flexbert.data.records.inputs import InputFile, open_dataset, open_shards
from flexbert.data.records.record import BadRecord, ReadOptions, Record, match_columns, missing_column, select
from flexbert.data.storage import mds
from flexbert.errors import import_extra

_BATCH_ROWS = 512
_Row = tuple[dict[str, Any], dict[str, list[str]]]  # its values, and the names of its columns' classes


def read_parquet(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    with file.open_bytes() as stream:
        table = import_extra("pyarrow.parquet", "data").ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(file, table.schema_arrow.names, options)
        batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        yield from _records(file.url, _rows(batches, table.schema_arrow), options)


def read_arrow(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    ipc = import_extra("pyarrow.ipc", "data")
    with file.open_bytes() as stream:
        is_file_format = stream.read(6) == b"ARROW1"
    with file.open_bytes() as stream:
        reader = ipc.open_file(stream) if is_file_format else ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        columns = _columns(file, reader.schema.names, options)
        yield from _records(file.url, _rows((batch.select(columns) for batch in batches), reader.schema), options)


def read_dataset(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield the rows of a Hugging Face dataset: those of one shard if it is streamed, or else all."""
    dataset = open_dataset(file.url, file.streams)
    class_names = _class_names(dataset.features.to_dict() if dataset.features else {})
    rows = dataset.shard(dataset.num_shards, file.shard) if file.streams else dataset
    origin = f"{file.url}, shard {file.shard}" if file.streams else file.url
    yield from _records(origin, ((row, class_names) for row in rows), options)


def read_mds(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield the samples of one shard of an MDS dataset of text."""
    files = open_shards(file.url)
    layout = files.layout(file.shard)
    wanted = _columns(file, layout.names, options)
    shard, content = files.name_of(file.shard), files.load(file.shard)
    with files.reading(file.shard):
        for row, start in enumerate(mds.offset_table(content, files.shards[file.shard].samples)[:-1].tolist()):
            yield select(f"{shard}, sample {row}", layout.values(content, start, wanted), options)


def _columns(file: InputFile, names: list[str], options: ReadOptions) -> list[str]:
    """Return which of the file's columns `names` to read, or raise an error if a wanted one is missing."""
    problem = missing_column(names, options)
    if problem:
        raise BadRecord(file.url, problem)
    return sorted(set(match_columns(names, options).values()))


def _rows(batches: Iterable[Any], schema: Any) -> Iterator[_Row]:
    """Yield each row of Arrow record batches as a dict, with the class names of its label columns."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = _class_names(described.get("info", {}).get("features") or {})
    for batch in batches:
        names = class_names | _categories(batch)
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from ((row, names) for row in batch.slice(start, _BATCH_ROWS).to_pylist())


def _records(origin: str, rows: Iterable[_Row], options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield the wanted columns of each row as a `Record`, with its row number and class names."""
    for number, (row, names) in enumerate(rows, start=1):
        record = select(f"{origin}, row {number}", row, options)
        if names and isinstance(record, Record):
            as_asked = {name: names[column] for name, column in match_columns(names, options).items()}
            record = Record(record.place, record.values, as_asked)
        yield record


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the class names of each column that `datasets` calls a ClassLabel, or a list of them."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = feature["names"]
    return found


def _categories(batch: Any) -> dict[str, list[str]]:
    """Return the class names of each column that pandas calls an ordered Categorical, if they are words."""
    ordered = (field.name for field in batch.schema if getattr(field.type, "ordered", False))
    found = {name: batch.column(name).dictionary.to_pylist() for name in ordered}
    return {column: names for column, names in found.items() if all(isinstance(name, str) for name in names)}
