"""`Work`: what `predict` and `embed` share. It reads rows in chunks, and puts a model's results beside them."""

import hashlib
import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from flexbert.config.task import TaskConfig
from flexbert.convert.stored import weights_digest
from flexbert.data.hashing import digest_of
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, find_inputs
from flexbert.data.records.record import free_name, select
from flexbert.data.tokenizer import fast_backend
from flexbert.errors import UserError
from flexbert.inference.output import Results
from flexbert.inference.runner import Runner, Tag
from flexbert.system.progress import phase
from flexbert.tasks.rows import checked_text, columns_in, read_file

log = logging.getLogger(__name__)

CHUNK_ROWS = 2048
CHUNK_CHARACTERS = 1 << 18
_MOST_COUNTED = 1 << 15  # of one row's characters, so that rows with large columns still fill a microbatch


class Work:
    """Something that a model does to rows. A subclass writes `process`.

    Args:
        runner: The model on its device.
        options: Says how to read files.
        columns: The columns, or templates of them, that every row must have.
    """

    verb: str  # for the log, such as "Predicting"
    prompt = ""  # what the model sees before each text

    def __init__(self, runner: Runner, options: TaskConfig, columns: Sequence[str]) -> None:
        self.runner, self.options = runner, options
        wanted = tuple(dict.fromkeys(name for column in columns for name in columns_in(column)))
        self.reading = ReadOptions(
            wanted, (), options.columns, options.encoding, options.format, keeps_others=True, quoting=options.quoting
        )
        self.chunk_rows = CHUNK_ROWS
        self._splitter: Splitter | None = None
        self._first_columns: set[str] = set()
        self._new_names: dict[str, str] = {}

    def process(self, chunks: Iterable[tuple[Tag, list[Record]]]) -> Iterator[tuple[Tag, Results]]:
        """Run the model on (tag, records) chunks, and yield (tag, results) in order. A tag is only passed through."""
        raise NotImplementedError

    def warn_of_cut_rows(self, count: int) -> None:
        log.warning(
            f"{count:,} rows were cut to {self.options.max_seq_len} tokens. See --max-seq-len and --split-long."
        )

    def split_long_texts(self) -> None:
        """From now on, read a long text as several rows that each fit the model. `piece` numbers them."""
        task, columns = self.runner.learner.task, self.reading.wanted
        if columns != (self.options.text,) or not getattr(task, "truncates", True):
            raise UserError("--split-long needs a model that cuts texts, and reads one column. Remove it.")
        self._splitter = Splitter(fast_backend(task.tokenizer), columns[0], self.options.max_seq_len, self.prompt)

    def settings(self) -> dict[str, Any]:
        """Return all that decides the results besides the rows, as JSON values, by names for messages."""
        learner, stored = self.runner.learner, self.runner.stored
        weights = {name: tensor.cpu() for name, tensor in learner.state_dict().items()}
        files = {name: content.hex() for name, content in stored.module_files.items()}
        return {
            "model": digest_of([weights_digest(weights), stored.description(), stored.tokenizer_files, files]),
            "task's code": _source_digest(type(learner.task)),
            "version of flexbert": version("flexbert"),
            "precision": self.runner.precision,
            "options": self.options.model_dump(mode="json", exclude={"train", "eval"}),
            "--split-long": bool(self._splitter),
            "columns": sorted(self._first_columns),
        }

    def open(self, names: Sequence[str]) -> list[InputFile]:
        """Return the files that `names` stand for. The first row's columns decide the names of the new ones."""
        files = find_inputs(names, self.options.format, split=None)
        first = next((record for file in files for record in self.read(file)), None)
        if first is None:
            raise UserError(f"{', '.join(names)} has no rows.")
        self._first_columns = set(first.values)
        return files

    def read(self, file: InputFile) -> Iterator[Record]:
        """Yield a file's records with all their columns. A bad one is an error."""
        return read_file(file, self.options.kind, self.reading)

    def run(self, chunks: Iterable[tuple[Tag, list[Record]]]) -> Iterator[tuple[Tag, Results]]:
        """Yield each chunk's tag with its results, in order, after splitting long texts if that was asked for."""
        splitter = self._splitter
        return self.process(((tag, splitter.split(records)) for tag, records in chunks) if splitter else chunks)

    def results(self, records: list[Record], columns: dict[str, Any], cut: int) -> Results:
        """Return a chunk's results, with names for the new columns that the input does not use."""
        for name in columns:
            if name not in self._new_names:
                self._new_names[name] = free_name(name, self._first_columns)
                if self._new_names[name] != name:
                    renamed = self._new_names[name]
                    log.warning(f"The input has a column '{name}' already, so the model's goes into '{renamed}'.")
        for name in self._new_names.values():
            for record in records:
                if name in record.values:
                    raise BadRecord(record.place, f"The column '{name}' would be overwritten. Rename it.")
        return Results(records, {self._new_names[name]: column for name, column in columns.items()}, cut)

    def process_files(self, names: Sequence[str]) -> Iterator[Results]:
        """Yield the results for the rows of files, in this process alone."""
        files = self.open(names)
        return self._process_all(record for file in files for record in self.read(file))

    def process_in_memory(self, rows: list[str | Mapping[str, Any]]) -> Iterator[Results]:
        """Yield the results for rows that `rows_in_memory` has returned."""
        records, wanted = [], self.reading.wanted
        for number, row in enumerate(rows):
            if isinstance(row, str) and len(wanted) != 1:
                columns = ", ".join(wanted) or "query, document"
                raise UserError(f"This model reads several columns. Give each row as a dict of {columns}.")
            record = select(f"rows[{number}]", {wanted[0]: row} if isinstance(row, str) else row, self.reading)
            if isinstance(record, BadRecord):
                raise record
            records.append(record)
        self._first_columns = {name for record in records for name in record.values}
        return self._process_all(records, len(records))

    def _process_all(self, records: Iterable[Record], total: int | None = None) -> Iterator[Results]:
        """Yield the results a chunk at a time with a progress bar, and then warn of any truncated rows."""
        cut = 0
        with phase(self.verb, total, "rows") as progress:
            for _, results in self.run(in_chunks(records, self.chunk_rows)):
                cut += results.cut
                progress.advance(len(results.records))
                yield results
        if cut:
            self.warn_of_cut_rows(cut)


def _source_digest(task: type) -> str:
    """Return a hash of the files that define a class's methods. A plug-in's file is run, and so has no module."""
    paths = {Path(each.__code__.co_filename) for each in vars(task).values() if inspect.isfunction(each)}
    return digest_of(sorted(path.read_bytes().hex() for path in paths if path.is_file()))


class Splitter:
    """Splits a column's long texts between words, into pieces that each fit a model.

    Args:
        backend: The model's Rust tokenizer.
        column: The text's.
        max_seq_len: The most tokens that the model takes, with its special ones and the prompt.
        prompt: What the model sees before each piece.
    """

    def __init__(self, backend: Any, column: str, max_seq_len: int, prompt: str) -> None:
        self.backend, self.column = backend, column
        self.room = max_seq_len - len(backend.encode(prompt)) - (2 if prompt else 0)  # a prompt may join differently
        if self.room < 1:
            raise UserError(f"max_seq_len is {max_seq_len}, which leaves no room for text. Raise it.")

    def split(self, records: list[Record]) -> list[Record]:
        """Return a record for each piece, with its number in `piece`. A row's pieces, joined, are its text."""
        texts = [checked_text(record, self.column, record.values[self.column], allow_empty=True) for record in records]
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        pieces = []
        for record, text, encoding in zip(records, texts, encodings, strict=True):
            if "piece" in record.values:
                raise BadRecord(record.place, "The column 'piece' would be overwritten. Rename it.")
            for number, (start, end) in enumerate(pairwise([0, *self._cuts(text, encoding), len(text)])):
                pieces.append(Record(record.place, record.values | {self.column: text[start:end], "piece": number}))
        return pieces

    def _cuts(self, text: str, encoding: Any) -> Iterator[int]:
        """Yield the character offsets at which to split a text, between words if possible. No piece is blank."""
        if len(encoding) <= self.room:
            return
        offsets, words = encoding.offsets, encoding.word_ids
        first, start, end_of_text = 0, 0, len(text.rstrip())
        while len(offsets) - first > self.room:
            last = first + self.room
            places = [at for at in range(last, first, -1) if offsets[at][0] >= offsets[at - 1][1]] or [last]
            first = next((at for at in places if words[at] != words[at - 1]), places[0])
            cut = offsets[first - 1][1]
            if cut < end_of_text and text[start:cut].strip():
                start = cut
                yield cut


def rows_in_memory(rows: Any) -> list[str | Mapping[str, Any]]:
    """Return the rows that a caller passed as a list of texts and dicts, or raise an error that says what to pass."""
    if hasattr(rows, "columns") and hasattr(rows, "to_dict") and not hasattr(rows, "features"):  # a DataFrame
        rows = rows.to_dict("records")
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"Pass a list of texts or dicts, not one {type(rows).__name__}: write [row] for one row.")
    rows = list(rows)
    for number, row in enumerate(rows):
        if not (isinstance(row, str) or (isinstance(row, Mapping) and all(isinstance(key, str) for key in row))):
            raise BadRecord(f"rows[{number}]", f'{row!r:.40} is not a text or a dict. Write it as {{"text": ...}}.')
    return rows


def in_chunks(records: Iterable[Record], most_rows: int) -> Iterator[tuple[str, list[Record]]]:
    """Yield (key, records) for chunks of up to `most_rows` rows. The key hashes the chunk's index and content."""
    records = iter(records)
    for number in count():
        chunk, texts, size = [], [str(number)], 0
        for record in records:
            text = repr(record.values)
            chunk.append(record)
            texts.append(text)
            size += min(len(text), _MOST_COUNTED)
            if len(chunk) == most_rows or size >= CHUNK_CHARACTERS:
                break
        if not chunk:
            return
        yield hashlib.sha256("".join(texts).encode()).hexdigest()[:16], chunk
