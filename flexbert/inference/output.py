"""The formats of a job's output. Each encodes a chunk as it is computed, and later joins the chunks into a file."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from flexbert.data.records import Record
from flexbert.errors import UserError, import_extra

Chunks = Callable[[], Iterator[bytes]]
"""Yields the encoded chunks of a file in order, anew at each call."""

_PLAIN_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?")
_NESTED = (list, dict, np.ndarray)
_ROW_GROUP_BYTES = 1 << 24


@dataclass
class Results:
    """A chunk of rows, with what the model adds to them."""

    records: list[Record]
    columns: dict[str, Any]  # each a list or an array, with an entry for each record; the first is the main one
    cut: int = 0  # the number of rows whose text was too long

    def table(self) -> dict[str, Any]:
        """Return the records' own columns and then the new ones, with None where a record lacks one."""
        rows = [record.values for record in self.records]
        return {
            name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))
        } | self.columns

    def rows(self) -> list[dict[str, Any]]:
        """Return each record's own columns, followed by the new ones."""
        rows = [dict(record.values) for record in self.records]
        for name, column in self.columns.items():
            for row, value in zip(rows, column, strict=True):
                row[name] = value
        return rows


def _to_json_value(value: Any) -> Any:
    """Convert a NumPy value to lists and numbers for JSON, and any other object to text. Floats get no extra digits."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return value.astype(str).astype(float).tolist()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_to_json_value).encode


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half a surrogate pair becomes the JSON escape that it came from


class Format:
    """Writes one kind of file."""

    def encode(self, results: Results) -> bytes:
        """Return one chunk's results as bytes, to be stored until `join`."""
        raise NotImplementedError

    def join(self, chunks: Chunks, file: IO[bytes]) -> None:
        """Write the whole output file from the encoded chunks."""
        raise NotImplementedError


class JsonLines(Format):
    """An object on each line."""

    def encode(self, results: Results) -> bytes:
        return _to_bytes("\n".join([*map(to_json, results.rows()), ""]))

    def join(self, chunks: Chunks, file: IO[bytes]) -> None:
        file.writelines(chunks())


class Delimited(Format):
    """A table that a spreadsheet opens safely. A chunk is a line of JSON with its header, and then its lines."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter

    def encode(self, results: Results) -> bytes:
        table = results.table()
        lines = self._lines(zip(*map(_cells, table.values()), strict=True))
        return json.dumps(list(table)).encode() + b"\n" + lines

    def join(self, chunks: Chunks, file: IO[bytes]) -> None:
        all_names = list({name: None for chunk in chunks() for name in json.loads(chunk.partition(b"\n")[0])})
        file.write(codecs.BOM_UTF8 + self._lines([map(_cell, all_names)]))  # the mark makes Excel read UTF-8
        for chunk in chunks():
            header, _, lines = chunk.partition(b"\n")
            names = json.loads(header)
            if names != all_names:
                csv.field_size_limit(max(csv.field_size_limit(), len(lines)))
                rows = csv.DictReader(io.StringIO(lines.decode(), newline=""), names, delimiter=self.delimiter)
                lines = self._lines([row.get(name) for name in all_names] for row in rows)
            file.write(lines)

    def _lines(self, rows: Any) -> bytes:
        """Return rows of cells as UTF-8 CSV or TSV lines."""
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self.delimiter).writerows(rows)
        return _to_bytes(text.getvalue())


def _cells(column: Any) -> Any:
    return column if set(map(type, column)) <= {int, float} else map(_cell, column)


def _cell(value: Any) -> Any:
    """Return a value for a table's cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if not isinstance(value, str):
        return to_json(value) if isinstance(value, _NESTED) else value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula and not _PLAIN_NUMBER.fullmatch(value) else value


class Parquet(Format):
    """A typed table. A chunk is an Arrow stream, and the file has the narrowest types that hold all chunks."""

    def __init__(self) -> None:
        self.arrow = import_extra("pyarrow", "data")
        self.parquet = import_extra("pyarrow.parquet", "data")
        self.schema = self.arrow.schema([])

    def encode(self, results: Results) -> bytes:
        arrays = {}
        for name, values in results.table().items():
            with self._explain_type_errors(f"the column '{name}', from {results.records[0].place} on,"):
                arrays[name] = self._array(values)
        table = self.arrow.table(arrays)
        with self._explain_type_errors(f"the rows from {results.records[0].place} on"):
            self._widen_schema(table.schema)  # now, so that a clash does not show only at the end of the job
        stream = io.BytesIO()
        with self.arrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        return stream.getvalue()

    def join(self, chunks: Chunks, file: IO[bytes]) -> None:
        with self._explain_type_errors("these rows"):
            for chunk in chunks():
                self._widen_schema(self.arrow.ipc.open_stream(chunk).schema)
            with self.parquet.ParquetWriter(file, self.schema) as writer:
                group, size = [], 0
                for chunk in chunks():
                    group.append(self.arrow.ipc.open_stream(chunk).read_all())
                    size += len(chunk)
                    if size >= _ROW_GROUP_BYTES:
                        writer.write_table(self._row_group(group))
                        group, size = [], 0
                if group:
                    writer.write_table(self._row_group(group))

    def _array(self, values: Any) -> Any:
        """Convert a column to an Arrow array. Vectors become fixed-size lists, and matrices lists of those."""
        if isinstance(values, np.ndarray) and values.ndim == 2:
            return self.arrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        if isinstance(values[0], np.ndarray) and values[0].ndim == 2:
            offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
            return self.arrow.ListArray.from_arrays(offsets, self._array(np.concatenate(values)))
        return self.arrow.array(values)

    def _widen_schema(self, schema: Any) -> None:
        """Widen the file's schema so that it also holds a chunk with this one."""
        self.schema = self.arrow.unify_schemas([self.schema, schema], promote_options="permissive")

    def _row_group(self, tables: list[Any]) -> Any:
        """Concatenate chunks into one table with the file's schema."""
        return self.arrow.concat_tables([self.schema.empty_table(), *tables], promote_options="permissive")

    @contextmanager
    def _explain_type_errors(self, what: str) -> Iterator[None]:
        """Turn Arrow's type errors in the `with` block into a `UserError` that names `what`."""
        try:
            yield
        except (self.arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"Parquet cannot hold {what} as one type: {error}. Correct the input, or write .jsonl."
            ) from None


class Npy(Format):
    """The main new column alone, as one NumPy array. A chunk is a small file of the same format."""

    def encode(self, results: Results) -> bytes:
        name, column = next(iter(results.columns.items()))
        if not isinstance(column, np.ndarray) and not all(isinstance(value, int | float) for value in column):
            raise UserError(f"An .npy file holds numbers in one shape, and '{name}' is not. Write .parquet or .jsonl.")
        stream = io.BytesIO()
        np.save(stream, np.ascontiguousarray(column))
        return stream.getvalue()

    def join(self, chunks: Chunks, file: IO[bytes]) -> None:
        def arrays() -> Iterator[np.ndarray]:
            return (np.load(io.BytesIO(chunk)) for chunk in chunks())

        first = next(arrays())
        header = np.lib.format.header_data_from_array_1_0(first)
        header["shape"] = (sum(map(len, arrays())), *first.shape[1:])
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(array.astype(first.dtype, casting="safe", copy=False).tobytes() for array in arrays())


_FORMATS: dict[str, Callable[[], Format]] = {
    ".csv": lambda: Delimited(","),
    ".tsv": lambda: Delimited("\t"),
    ".jsonl": JsonLines,
    ".parquet": Parquet,
    ".npy": Npy,
}


def format_for(out: Path) -> Format:
    """Return the format that the suffix of `out` names."""
    if out.suffix.lower() not in _FORMATS:
        raise UserError(f"Cannot tell how to write {out}. End its name in one of {', '.join(_FORMATS)}.")
    return _FORMATS[out.suffix.lower()]()
