"""From what a user names (files, folders, globs, URLs, datasets) to open streams."""

import io
import json
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from xopen import xopen

from flexbert.data.hashing import digest_of
from flexbert.data.records.shards import open_shards
from flexbert.data.storage.manifest import INDEX_NAME
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import FlexBertError, UserError, import_extra
from flexbert.system.progress import activity
from flexbert.system.remote import filesystem_of

log = logging.getLogger(__name__)

DATASET_PREFIX = "dataset:"
FORMATS = {
    ".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".arrow": "arrow",
    ".feather": "arrow",    ".conll": "conll", ".conllu": "conll", ".iob": "conll", ".iob2": "conll", ".bio": "conll",
}  # fmt: skip
_FORMAT_NAMES = ", ".join(sorted(set(FORMATS.values())))
_NOT_DATA = {"readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class InputFile:
    url: str
    format: str
    size: int | None = None
    shard: int = 0  # of an MDS or Hugging Face dataset

    def version(self) -> str:
        """It changes when the file is written again."""
        if self.format in ("mds", "dataset"):
            return ""
        filesystem, path = filesystem_of(self.url)
        with self.explaining_errors():
            details = filesystem.info(path)
        return digest_of([str(details.get(key)) for key in ("mtime", "created", "ETag", "LastModified", "generation")])

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Decompressed."""
        filesystem, path = filesystem_of(self.url)
        with filesystem.open(path, "rb") as stored, xopen(stored, "rb", threads=0) as file:
            yield file

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[IO[str]]:
        """With every line ending as a newline. Bytes that do not decode become lone surrogates."""
        with self.open_bytes() as file:
            buffered = io.BufferedReader(file, 1 << 20)  # type: ignore[type-var]
            unicode = json.detect_encoding(buffered.peek(4))
            yield io.TextIOWrapper(
                buffered, encoding if encoding and unicode == "utf-8" else unicode, "surrogateescape"
            )

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except FlexBertError:
            raise
        except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
            raise UserError(f"Cannot read {self.url} as {self.format}: {error}. Is it whole?") from None


def find_inputs(names: Sequence[str], format: str | None = None) -> list[InputFile]:
    """In the order given; the files of a folder or a glob in sorted order."""
    if format and format not in FORMATS.values():
        raise UserError(f"There is no format '{format}'. Choose from {_FORMAT_NAMES}.")
    files = []
    for name in names:
        if name.startswith(DATASET_PREFIX):
            files += [InputFile(name, "dataset", shard=shard) for shard in range(open_dataset(name).num_shards)]
        else:
            files += _find_files(name, format)
    return files


def content_digest(files: Sequence[InputFile]) -> str:
    """Of the files' bytes, wherever they are. MDS shards and a hub's datasets count by their names and sizes."""
    sums = []
    for file in files:
        checksum = 0
        if file.format in ("mds", "dataset"):
            checksum = zlib.crc32(repr(file).encode())
        else:
            filesystem, path = filesystem_of(file.url)
            with file.explaining_errors(), filesystem.open(path, "rb") as stored:
                while chunk := stored.read(1 << 22):
                    checksum = zlib.crc32(chunk, checksum)
                    activity.ticks += 1
        sums.append((file.size, checksum))
    return digest_of(sums)


def shard_inputs(url: str, files: ShardFiles) -> list[InputFile]:
    return [InputFile(url, "mds", shard.raw.size, number) for number, shard in enumerate(files.shards)]


def open_dataset(name: str) -> Any:
    """`dataset:NAME[:CONFIG[:SPLIT]]`, from the Hugging Face hub or a folder, as a stream."""
    path, config, split = [*name.removeprefix(DATASET_PREFIX).split(":"), "", ""][:3]
    datasets = import_extra("datasets", "data")
    try:
        return datasets.load_dataset(path, config or None, split=split or "train", streaming=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load {name}: {str(error).splitlines()[0]}") from None


def _find_files(name: str, format: str | None) -> list[InputFile]:
    filesystem, path = filesystem_of(name)
    try:
        if filesystem.isfile(path):
            if not (format := format or _format_of(path)):
                raise UserError(
                    f"Cannot tell the format of {name} from its name. Pass --format if it is one of "
                    f"{_FORMAT_NAMES}, and otherwise save it as one."
                )
            return [InputFile(name, format, filesystem.size(path))]
        found = filesystem.find(path, detail=True) if filesystem.isdir(path) else filesystem.glob(path, detail=True)
    except OSError as error:
        raise UserError(f"Cannot list {name}: {error}") from None

    files, unknown, mds_folder = [], [], None
    manifests = [
        each.removesuffix(INDEX_NAME)
        for each in found
        if each.endswith(f"/{INDEX_NAME}") and "/flexbert-" not in each.removeprefix(path)
    ]
    for each, details in sorted(found.items()):
        url = filesystem.unstrip_protocol(each).removeprefix("file://")
        if owners := [folder for folder in manifests if each.startswith(folder)]:
            if (outermost := min(owners, key=len)) != mds_folder:  # a merged index covers its subfolders
                mds_folder = outermost
                url = url.removesuffix(each.removeprefix(outermost)).rstrip("/")
                files += shard_inputs(url, open_shards(url))
            continue
        hidden = "/." in each.removeprefix(re.split(r"[*?[]", path)[0].rstrip("/"))
        if details["type"] == "directory" or hidden or PurePosixPath(each).name.lower() in _NOT_DATA:
            continue
        if kind := format or _format_of(each):
            files.append(InputFile(url, kind, details["size"]))
        else:
            unknown.append(each)
    if unknown:
        log.warning(f"Leaving out {len(unknown)} files of unknown format, such as {unknown[0]}. See --format.")
    if not files:
        raise UserError(f"There is no file to read at {name}. Check the path.")
    return files


def _format_of(path: str) -> str | None:
    name = re.sub(r"\.(gz|zst|zstd)$", "", path.split("?")[0].lower())
    return FORMATS.get(PurePosixPath(name).suffix)
