"""`flexbert prepare`: tokenizing a corpus in a way that survives kills and divides over machines.

The inputs are grouped into parts by their sizes alone, and each part's shards by its texts alone.
So the bytes written do not depend on the number of workers or tasks, or on where a kill fell.

A part is a group of consecutive input files. A task is one invocation, such as one of a Slurm array.
"""

import json
import logging
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from flexbert.config.prepare import PrepareConfig
from flexbert.data import identity
from flexbert.data.checks import check_texts
from flexbert.data.hashing import digest_of
from flexbert.data.identity import Identity, backend_of, encode_alike
from flexbert.data.pairs import token_ids_in
from flexbert.data.parts import content_digest, file_version, group_by_size
from flexbert.data.prepare.duplicates import Duplicates
from flexbert.data.prepare.encoder import SPLITS, Encoder, PairEncoder
from flexbert.data.prepare.texts import Condition, Filter, Text, in_batches, read_texts
from flexbert.data.records import InputFile, find_inputs
from flexbert.data.storage.checksums import PageChecksums, checksums_name, write_checksums
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.manifest import INDEX_NAME
from flexbert.data.storage.mds_writer import ShardWriter, write_index
from flexbert.data.tokenizer import Tokenizer, portable_files
from flexbert.errors import UserError, check_format
from flexbert.system.files import atomic_write, remove_partial_files, write_files, write_json, writing
from flexbert.system.locks import locked
from flexbert.system.processes import ordered_map
from flexbert.system.progress import phase
from flexbert.system.remote import is_url, open_url

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 1 split long texts in mid-word
SUMMARY_NAME = "prepared.json"
PROGRESS_NAME = ".progress"
_BATCH_CHARACTERS = 1 << 18
_FEWEST_TEXTS_CHECKED = 100  # in a part that is not the only one
# These are stored only if they are set.
_LATER_KEYS = ("keep", "drop", "drop_duplicates", "min_tokens", "quoting", "pairs", "query_prompt", "document_prompt")


class Job:
    """The work of one `flexbert prepare`. Its state is in `out`, so that any number of tasks can share it."""

    def __init__(self, config: PrepareConfig, tokenizer: Tokenizer, files: list[InputFile] | None = None) -> None:
        self.config = config
        self.out = Path(config.out).expanduser()
        self.progress = self.out / PROGRESS_NAME
        self.encoder = (PairEncoder if config.pairs else Encoder)(tokenizer, config)
        self.tokenizer_files = portable_files(tokenizer)
        self.shard_bytes = int(config.shard_mb * 2**20)
        files = files or find_inputs(config.inputs, config.format)
        self.parts = list(group_by_size(files, 4 * self.shard_bytes))
        self.filters = [Filter(key, Condition(text)) for key in ("keep", "drop") for text in getattr(config, key)]
        self.duplicates = Duplicates(self.progress, len(self.parts)) if config.drop_duplicates else None
        unused = {key for key in _LATER_KEYS if not getattr(config, key)}
        self.settings = {
            **config.model_dump(mode="json", exclude={"out", "inputs", "tokenizer", "skip_bad", "allow", *unused}),
            "tokenizer": digest_of(self.tokenizer_files["tokenizer.json"]),
            "inputs": digest_of([(Path(file.url).name, file.format, file.size, file.shard) for file in files]),
            "format_version": FORMAT_VERSION,
        }

    def run(self, workers: int, task: int = 0, tasks: int = 1) -> dict[str, int] | None:
        """Tokenize every `tasks`th group of input files, from number `task`, in `workers` processes.

        Returns:
            The counts if all parts are done, by whichever tasks; or else None.
        """
        with writing(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
            with locked(self.out / ".lock"):
                counts = self._finished_counts()
                if counts:
                    self._check_finished(workers, reads_everything=task == 0)
                    log.info(f"{self.out} is already prepared.")
                    return counts
                self._begin()
            own = range(task, len(self.parts), tasks)
            if self.duplicates and own:
                self._find_duplicates(self.duplicates, own, workers)
            for number in own:
                self._do_part(number, workers)
            with locked(self.out / ".lock"):
                return self._finished_counts() or self._finish(workers)

    def account(self, counts: dict[str, int]) -> str:
        """Return a sentence that counts the records that were left out, by reason."""
        reasons = {str(each): f"by --{each.action} {shlex.quote(each.condition.text)}" for each in self.filters}
        reasons |= {"duplicates": "duplicates"} if self.duplicates else {}
        reasons |= {"short": f"shorter than {self.config.min_tokens:,} tokens"} if self.config.min_tokens else {}
        dropped = ", ".join(f"{counts.get(key, 0):,} {words}" for key, words in reasons.items())
        records, bad = counts.get("records", 0), counts.get("bad", 0)
        empty = records - bad - sum(counts.get(key, 0) for key in ("texts", *reasons))
        text = f"Of {records:,} records, {empty:,} were empty and {bad:,} bad ones were skipped."
        return f"{text} Dropped: {dropped}." if dropped else text

    def _finished_counts(self) -> dict[str, int] | None:
        """Return a finished dataset's counts, after checking its settings and deleting `.progress`; or None."""
        if not (self.out / SUMMARY_NAME).exists():
            return None
        summary = json.loads((self.out / SUMMARY_NAME).read_bytes())
        self._check_same(summary["settings"], self.out / "tokenizer")
        shutil.rmtree(self.progress, ignore_errors=True)
        return summary["counts"]

    def _begin(self) -> None:
        """Create the progress folder, or check an existing one's settings. Refuse to overwrite other data."""
        if any(self.progress.glob("part*.json")) or any(self.progress.glob("hashes*.json")):
            self._check_same(json.loads((self.progress / "settings.json").read_bytes()), self.progress)
        elif taken := [split for split in SPLITS if (self.out / split / INDEX_NAME).exists()]:
            raise UserError(f"{self.out / taken[0]} already holds a dataset. Choose another --out.")
        elif self._holds_another_tokenizer():
            raise UserError(f"{self.out / 'tokenizer'} already holds another tokenizer. Choose another --out.")
        self.progress.mkdir(exist_ok=True)
        write_files(self.progress, {"tokenizer.json": self.tokenizer_files["tokenizer.json"]})
        write_json(self.progress / "settings.json", self.settings)

    def _holds_another_tokenizer(self) -> bool:
        folder = self.out / "tokenizer"
        if not any(folder.glob("*")) or folder.resolve() == Path(self.config.tokenizer).expanduser().resolve():
            return False
        if not (folder / "tokenizer.json").exists():
            return True
        stored = backend_of({"tokenizer.json": (folder / "tokenizer.json").read_text("utf-8", "replace")}, folder)
        return not encode_alike(stored, self.encoder.backend)

    def _check_same(self, stored: dict[str, Any], tokenizer: Path) -> None:
        """Raise an error if the `stored` settings differ from this job's. A stored format version of 1 is adopted."""
        check_format(str(self.out), stored["format_version"], FORMAT_VERSION)
        if stored["format_version"] == 1:  # a dataset is finished in the way that it was begun
            self.settings["format_version"], self.encoder.words = 1, None
        path = tokenizer / "tokenizer.json"
        if stored["tokenizer"] != self.settings["tokenizer"] and path.exists():
            earlier = backend_of({path.name: path.read_text("utf-8", "replace")}, self.out)
            stored |= {"tokenizer": self.settings["tokenizer"]} if encode_alike(earlier, self.encoder.backend) else {}
        changed = [key for key in dict.fromkeys([*stored, *_LATER_KEYS]) if self.settings.get(key) != stored.get(key)]
        if changed:
            raise UserError(
                f"{self.out} holds data prepared with other {', '.join(changed)}. Choose another --out, or delete it."
            )

    def _check_finished(self, workers: int, reads_everything: bool) -> None:
        """Check that a finished dataset is whole, and its inputs unchanged. Only one task of an array reads it all."""
        summary = json.loads((self.out / SUMMARY_NAME).read_bytes())
        if "contents" not in summary:
            log.warning(f"An earlier release prepared {self.out}, so only its inputs' names and sizes are compared.")
        for part, contents in enumerate(summary.get("contents", [])):
            self._check_contents(part, contents)
        try:
            for split in (split for split in SPLITS if summary["counts"].get(f"{split}_documents")):
                dataset = NoStreamingDataset(self.out / split, workers)
                if len(dataset) != summary["counts"][f"{split}_documents"]:
                    raise UserError(f"{self.out / split} does not hold the documents that were written there.")
                if reads_everything:
                    PageChecksums(dataset.files, dataset.index.folder / checksums_name(dataset.index)).check_all(
                        workers
                    )
        except UserError as error:
            raise UserError(
                f"{self.out} was prepared, but is no longer whole. Delete it, and run this again.\n{error}"
            ) from None
        self._write_tokenizer()

    def _write_tokenizer(self) -> None:
        """Write the tokenizer's files that `out` lacks. Those that it has may be the user's own."""
        missing = {
            name: text for name, text in self.tokenizer_files.items() if not (self.out / "tokenizer" / name).exists()
        }
        if missing:
            write_files(self.out / "tokenizer", missing)

    def _check_contents(self, part: int, contents: list[list[str]] | None) -> None:
        """Raise an error if an input file of group `part` differs from its recorded [version, digest] in `contents`."""
        for file, (version, digest) in zip(self.parts[part], contents or [], strict=False):
            if file_version(file) != version and content_digest([file]) != digest:
                raise UserError(
                    f"{file.url} has changed since it went into {self.out}. Choose another --out, or delete it."
                )

    def _find_duplicates(self, duplicates: Duplicates, own: range, workers: int) -> None:
        """Hash all file groups, those in `own` first, and compare them. It never waits for a queued task."""
        others = [part for part in (*range(own[0], len(self.parts)), *range(own[0])) if part not in own]
        list(
            ordered_map(lambda part: duplicates.hash_part(part, self._read_part_texts(part)), [*own, *others], workers)
        )
        duplicates.compare()

    def _read_part_texts(self, part: int) -> Iterator[Text]:
        return read_texts(self._local_files(part), self.config, self.filters, takes_ids=True, pairs=self.config.pairs)

    def _local_files(self, part: int) -> list[InputFile]:
        """Return the input files of group `part`. Remote ones are downloaded once, and kept until the group is done."""
        files = []
        for number, file in enumerate(self.parts[part]):
            if is_url(file.url) and not file.url.startswith("file://") and file.format not in ("mds", "dataset"):
                copy = self.progress / f"downloads{part}" / f"{number}-{file_version(file)}"
                _download(file.url, copy)
                file = replace(file, local_copy=str(copy))
            files.append(file)
        return files

    def _state(self, part: int) -> dict[str, Any]:
        """Return the saved progress of input file group `part`: whether it is done, its counts and its shards."""
        path = self.progress / f"part{part}.json"
        return json.loads(path.read_bytes()) if path.exists() else {"done": False, "counts": {}, "shards": {}}

    def _do_part(self, part: int, workers: int) -> None:
        """Tokenize input file group `part` into shards, resuming from its saved progress."""
        with locked(self.progress / f"part{part}.lock"):
            state = self._state(part)
            self._check_contents(part, state.get("contents"))
            if state["done"]:
                return
            with phase(f"Reading part {part + 1} of {len(self.parts)}"):
                files = self._local_files(part)
                contents = state.get("contents") or [[file_version(file), content_digest([file])] for file in files]
            counts = Counter(state["counts"])
            writers = {
                split: ShardWriter(self.out / split, self.encoder.dtype, self.shard_bytes, f"shard.{part:05d}")
                for split in SPLITS
            }
            for split, entries in state["shards"].items():
                writers[split].entries = entries

            def commit(done: bool) -> None:
                """Flush the shards and save the progress for a resume. The first and last call check the texts."""
                is_first = not (self.progress / f"part{part}.json").exists()
                if (is_first or done) and (len(self.parts) == 1 or counts["texts"] >= _FEWEST_TEXTS_CHECKED):
                    others = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
                    check_texts(counts, files[0].url + others, self.config.allow)
                for writer in writers.values():
                    writer.flush()
                shards = {split: writer.entries for split, writer in writers.items()}
                write_json(
                    self.progress / f"part{part}.json",
                    {"done": done, "counts": counts, "shards": shards, "contents": contents},
                )

            texts = (
                self.duplicates.without_repeats(part, self._read_part_texts(part))
                if self.duplicates
                else self._read_part_texts(part)
            )
            texts = islice(texts, counts["records"], None)
            with phase(f"Tokenizing part {part + 1} of {len(self.parts)}", unit="records") as tokenizing:
                tokenizing.advance(counts["records"])
                for encoded in ordered_map(self.encoder, in_batches(texts, _BATCH_CHARACTERS), workers):
                    for split, samples in encoded.samples.items():
                        for sample in samples:
                            writers[split].add(sample)
                    counts.update(encoded.counts)
                    tokenizing.advance(encoded.counts["records"])
                    if writers["train"].bytes_since_flush > 0.95 * self.shard_bytes:
                        commit(done=False)
                commit(done=True)
            shutil.rmtree(self.progress / f"downloads{part}", ignore_errors=True)

    def _finish(self, workers: int) -> dict[str, int] | None:
        """Write the indexes, checksums and summary. Return the counts, or None if other tasks have work left."""
        states = [self._state(part) for part in range(len(self.parts))]
        left = sum(not state["done"] for state in states)
        if left:
            log.info(f"{left} of {len(states)} parts are left to other tasks. The last one finishes the dataset.")
            return None
        counts = sum((Counter(state["counts"]) for state in states), Counter[str]())
        if not counts["train_documents"]:
            shutil.rmtree(self.progress)
            raise UserError(
                f"No text is left to train on. {self.account(counts)} {counts['validation_documents']:,} documents "
                "went to validation. Check the inputs, --text, --validation and any filters."
            )
        self._write_tokenizer()
        for split in SPLITS:  # train comes last, as it is what makes the dataset usable
            entries = [entry for state in states for entry in state["shards"][split]]
            if entries:
                remove_partial_files(self.out / split)
                if not counts["tokenized_texts"]:  # nothing proves which tokenizer made those
                    write_files(self.out / split, {identity.FILE_NAME: Identity.of(self.encoder.backend).to_json()})
                write_index(self.out / split, entries)
                dataset = NoStreamingDataset(self.out / split, workers)
                write_checksums(dataset.files, dataset.index, workers)
        first = token_ids_in(dataset[0])[:40].tolist()
        log.info(f"The first document reads: {self.encoder.backend.decode(first, skip_special_tokens=False)!r}")
        contents = [state.get("contents") for state in states]
        write_json(self.out / SUMMARY_NAME, {"settings": self.settings, "counts": counts, "contents": contents})
        shutil.rmtree(self.progress)
        remove_partial_files(self.out)
        return counts


def _download(url: str, to: Path) -> None:
    """Download a file, unless this or another task has already."""
    to.parent.mkdir(exist_ok=True)
    with locked(to.with_suffix(".lock")):
        if not to.exists():
            with open_url(url) as remote, atomic_write(to) as copy:
                shutil.copyfileobj(remote, copy, 1 << 22)
