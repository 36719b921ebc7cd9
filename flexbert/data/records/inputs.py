"""Find and open the inputs that a user names: files, folders, globs, URLs and Hugging Face datasets."""

import glob
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from flexbert.data.hashing import digest_of
from flexbert.data.storage.manifest import INDEX_NAME
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import FlexBertError, Outage, UserError, import_extra, is_outage
from flexbert.system.files import cache_folder
from flexbert.system.remote import Remote, filesystem_of, is_url, open_url, retry

log = logging.getLogger(__name__)

DATASET_PREFIX = "dataset:"
SUFFIXES = {
    "arrow": "arrow|feather",
    "conll": "conll|conllu|iob|iob2|bio",
    "csv": "csv",
    "fasta": "fasta|fa|faa|fna",
    "jsonl": "jsonl|ndjson|json",
    "parquet": "parquet",
    "text": "txt|text|md|rst",
    "tsv": "tsv|tab",
}
_NOT_DATA = (
    r"readme(\.md)?|licen[cs]e|_[a-z]+|(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}.*|.*\.(py|sh|png|jpg)"
)
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?:ing)?(?![a-z])")


@dataclass(frozen=True)
class InputFile:
    url: str
    format: str
    size: int | None = None
    shard: int = 0  # of an MDS or Hugging Face dataset
    local_copy: str | None = field(default=None, repr=False)  # read in place of `url`
    streams: bool = field(default=True, repr=False)  # a Hugging Face dataset is streamed, or else cached

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the file, and decompress it if it is compressed."""
        with open_url(self.local_copy or self.url) as stored, xopen(stored, "rb", threads=0) as file:
            yield file

    @contextmanager
    def open_text(self, encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
        """Open the file as text. Bytes that do not decode become lone surrogates, so that their line can be named."""
        with self.open_bytes() as file:
            yield io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape", newline)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn errors from reading the file into an `Outage` or a `UserError` that names it."""
        try:
            yield
        except FlexBertError:
            raise
        except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
            if is_outage(error):
                raise Outage(f"Lost the connection to {self.url} ({error}). Run this again.") from None
            raise UserError(f"Cannot read {self.url} as {self.format}: {error}. Is it whole?") from None


def find_inputs(
    names: Sequence[str], format: str | None = None, split: str | None = "train", streams: bool = True
) -> list[InputFile]:
    """Return the files that `names` stand for, in that order. Those of a folder or a glob are sorted.

    Args:
        names: Files, folders, globs, URLs, or `dataset:NAME[:CONFIG[:SPLIT]]`.
        format: The format of all files. By default, each file's suffix tells.
        split: The split to take of a saved `DatasetDict`. With None, a choice of splits is an error.
        streams: Whether to stream a Hugging Face dataset, or to download it into the cache of `datasets`.
    """
    if format and format not in SUFFIXES:
        raise UserError(f"There is no format '{format}'. Choose from {', '.join(SUFFIXES)}.")
    files = []
    for name in names:
        if name.startswith(DATASET_PREFIX):
            shards = open_dataset(name, streams).num_shards if streams else 1
            files += [InputFile(name, "dataset", shard=shard, streams=streams) for shard in range(shards)]
            continue
        try:
            files += retry(name, partial(_find_files, name, format, split))
        except OSError as error:
            raise UserError(f"Cannot list {name}: {error}") from None
    return files


@lru_cache(maxsize=1)
def open_shards(url: str) -> ShardFiles:
    """Open the MDS dataset at a path or URL. The last one is cached."""
    if is_url(url):
        return RemoteShardFiles(Remote(url), cache_folder(), cache_limit=None, whole_shards=True)
    return ShardFiles(Path(url))


def shard_inputs(url: str, files: ShardFiles) -> list[InputFile]:
    """Return an `InputFile` for each shard of an MDS dataset."""
    return [InputFile(url, "mds", shard.raw.size, number) for number, shard in enumerate(files.shards)]


def local_dataset_files(name: str) -> list[Path]:
    """Return the files, apart from hidden ones, of a `dataset:NAME` that is a folder; nothing if it is on the hub."""
    folder = name.removeprefix(DATASET_PREFIX).split(":")[0]
    found = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True) if os.path.isdir(folder) else []
    return sorted(Path(each) for each in found if os.path.isfile(each))


def local_dataset_version(name: str) -> str:
    """Return a digest of the sizes and times of a local dataset's files, or "" for one on the hub."""
    stamps = [
        (str(file.absolute()), file.stat().st_size, file.stat().st_mtime_ns) for file in local_dataset_files(name)
    ]
    return digest_of(stamps) if stamps else ""


def open_dataset(name: str, streams: bool) -> Any:
    """Load `dataset:NAME[:CONFIG[:SPLIT]]` from the Hugging Face hub or a folder."""
    path, config, split = [*name.removeprefix(DATASET_PREFIX).split(":", 2), "", ""][:3]
    datasets = import_extra("datasets", "data")
    load = partial(datasets.load_dataset, path, config or None, split=split or "train", streaming=streams)
    if version := local_dataset_version(name):  # `datasets` would find its cache by the folder's name and card alone
        load = partial(load, cache_dir=str(Path(datasets.config.HF_DATASETS_CACHE, f"flexbert-{version}")))
    try:
        return retry(name, load)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load {name}: {str(error).splitlines()[0]}") from None


def _find_files(name: str, format: str | None, split: str | None) -> list[InputFile]:
    """Return the data files that one path, folder, glob or URL names. A folder that mixes splits is an error."""
    filesystem, path = filesystem_of(name)
    try:
        details = filesystem.info(path)  # `isfile` and `isdir` would hide an outage
    except FileNotFoundError as error:
        if is_outage(error):
            raise
        details = {}
    is_folder = details.get("type") == "directory"
    if details and not is_folder:
        return [InputFile(name, format or _format_of(name), details["size"])]
    if is_folder and filesystem.isfile(f"{path}/dataset_dict.json"):
        splits = json.loads(filesystem.cat_file(f"{path}/dataset_dict.json"))["splits"]
        if len(splits) > 1 and split not in splits:
            raise UserError(f"{name} holds the splits {', '.join(splits)}. Name one, as in {name}/{splits[-1]}.")
        chosen = f"{name.rstrip('/')}/{split if split in splits else splits[0]}"
        log.info(f"{name} holds the splits {', '.join(splits)}. Reading {chosen}.")
        return _find_files(chosen, format, split)

    sizes = _list_remote(filesystem, path, is_folder) if is_url(name) else _list_local(path, is_folder)
    root = re.split(r"[*?[]", path)[0].rstrip("/")
    files: list[InputFile] = []
    for each in _data_files(filesystem, sorted(each for each in sizes if "/." not in each.removeprefix(root))):
        url = filesystem.unstrip_protocol(each).removeprefix("file://")
        if each in sizes:
            files.append(InputFile(url, format or _format_of(each, found_in=name), sizes[each]))
        else:  # the folder of an MDS dataset
            files += shard_inputs(url, open_shards(url))
    if not files:
        raise UserError(f"There is no file to read at {name}. Check the path.")

    splits = sorted(word for file in files for word in _SPLIT.findall(file.url.split(root, 1)[-1].lower())[:1])
    if is_folder and "train" in splits and len(set(splits)) > 1 and 2 * len(splits) >= len(files):
        raise UserError(
            f"{name} holds the splits {', '.join(dict.fromkeys(splits))}. Name the files or the folder of one; "
            f"or to read them all, pass '{name.rstrip('/')}/*'."
        )
    return files


def _list_remote(filesystem: Any, path: str, is_folder: bool) -> dict[str, int]:
    """Return the size in bytes of each file under a remote folder or glob, by path."""
    found = filesystem.find(path, detail=True) if is_folder else filesystem.glob(path, detail=True)
    for folder in [each for each, details in found.items() if details["type"] == "directory"]:
        found |= filesystem.find(folder, detail=True)
    return {each: details["size"] for each, details in found.items() if details["type"] != "directory"}


def _list_local(path: str, is_folder: bool) -> dict[str, int]:
    """Return the size of each file, following links as a shell does. A file that has two names counts once."""
    sizes, seen = {}, set()
    pending = sorted([path] if is_folder else glob.glob(path, recursive=True), reverse=True)
    while pending:
        each = pending.pop().rstrip("/")
        real = os.path.realpath(each)
        if real in seen:
            continue
        seen.add(real)
        if os.path.isdir(each):
            pending += [f"{each}/{entry}" for entry in sorted(os.listdir(each), reverse=True) if entry[0] != "."]
        else:
            sizes[each] = os.path.getsize(each)
    return sizes


def _data_files(filesystem: Any, paths: list[str]) -> Iterator[str]:
    """Yield the paths that hold data, and the folders of MDS datasets. A saved dataset lists its own files."""
    mds_folders = sorted((each.removesuffix(INDEX_NAME) for each in paths if each.endswith(f"/{INDEX_NAME}")), key=len)
    unlisted = set[str]()
    for folder in {os.path.dirname(each) for each in paths if each.endswith(".arrow")}:
        if filesystem.isfile(f"{folder}/state.json"):
            state = json.loads(filesystem.cat_file(f"{folder}/state.json"))
            listed = {filesystem.info(f"{folder}/{entry['filename']}")["name"] for entry in state["_data_files"]}
            unlisted |= {each for each in paths if os.path.dirname(each) == folder and each not in listed}
    for each in paths:
        # The outermost, since a merged index covers its subfolders.
        mds_folder = next((folder for folder in mds_folders if each.startswith(folder)), None)
        if mds_folder and each == mds_folder + INDEX_NAME:
            yield mds_folder.rstrip("/")
        elif not (mds_folder or each in unlisted or re.fullmatch(_NOT_DATA, os.path.basename(each).lower())):
            yield each


def _format_of(path: str, found_in: str | None = None) -> str:
    """Return the format that a file's suffix names, ignoring a compression suffix, or raise an error."""
    for format, suffixes in SUFFIXES.items():
        if re.search(rf"\.({suffixes})(\.(gz|zst|zstd|bz2|xz))?$", path.split("?")[0].lower()):
            return format
    fix = f"To leave it out, name the others with a glob, as in '{found_in.rstrip('/*')}/*.txt'." if found_in else ""
    raise UserError(
        f"Cannot tell the format of {path} from its name. Pass --format if it is one of {', '.join(SUFFIXES)}, "
        f"and otherwise save it as one. {fix}".strip()
    )
