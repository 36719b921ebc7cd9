"""Checkpoints in remote storage are used through local copies."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flexbert.checkpoint.format import LATEST_NAME, Checkpoint, DamagedCheckpoint, step_of
from flexbert.data.hashing import digest_of
from flexbert.errors import UserError
from flexbert.system.files import cache_folder, suppress_missing, write_json, writing
from flexbert.system.locks import locked
from flexbert.system.progress import phase
from flexbert.system.remote import Entry, Remote

log = logging.getLogger(__name__)

_VERSIONS_NAME = ".versions.json"


def remote_checkpoints(entries: Iterable[str]) -> list[tuple[int, str]]:
    """Return the step and name of each checkpoint among a listing's names, oldest first."""
    return sorted((step, name) for name in entries if (step := step_of(name)) is not None)


def fetch(remote: Remote, entries: dict[str, Entry], name: str, folder: Path) -> Path:
    """Download the file `name` into `folder`, unless the copy there has the store's version. Return its path.

    The `.rest` files that a rescued run keeps beside its checkpoints come with it. `entries` is the remote's listing.
    """
    rest_files = [each for each in entries if each.endswith(".rest") and "/" not in each]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".fetch.lock"):
            for each in [*rest_files, name]:
                if not _is_current(folder / each, entries[each]):
                    with phase(f"Downloading {remote / each}"):
                        remote.download(each, entries[each].size, folder / each)
                    record_version(folder / each, entries[each])
    return folder / name


def record_version(copy: Path, entry: Entry) -> None:
    """Record that the local file `copy` equals the remote file that `entry` describes."""
    versions = {name: stamp for name, stamp in _read_versions(copy.parent).items() if copy.with_name(name).exists()}
    write_json(copy.with_name(_VERSIONS_NAME), versions | {copy.name: _stamp(copy, entry)}, durable=False)


def _is_current(copy: Path, entry: Entry) -> bool:
    """Return whether neither the local copy nor the remote file has changed since the download."""
    return bool(entry.version) and copy.exists() and _read_versions(copy.parent).get(copy.name) == _stamp(copy, entry)


def _stamp(copy: Path, entry: Entry) -> list[int | str]:
    return [entry.size, entry.version, copy.stat().st_size, copy.stat().st_mtime_ns]


def _read_versions(folder: Path) -> dict[str, list[int | str]]:
    with suppress_missing(), suppress(ValueError):
        return json.loads((folder / _VERSIONS_NAME).read_bytes())
    return {}


def fetch_newest(remote: Remote, folder: Path | None = None) -> tuple[Path, str] | None:
    """Download a remote run's newest undamaged checkpoint, by default into the cache. Return its path and URL."""
    entries = remote.listing()
    for _, name in reversed(remote_checkpoints(entries)):
        path = fetch(remote, entries, name, folder or _folder_in_cache(remote, entries[name]))
        try:
            return Checkpoint.open(path, verify=True).path, remote / name
        except DamagedCheckpoint:
            log.warning(f"{remote / name} is damaged. Trying the one before it.")
    return None


def local_copy(url: str, folder: Path | None = None) -> tuple[Path, str]:
    """Download the checkpoint at `url`, or the newest if `url` is a run's folder. Return its path and URL."""
    parent, name = url.rstrip("/").rsplit("/", 1)
    if name.endswith(".pt") and name != LATEST_NAME:
        if name in (entries := Remote(parent).listing()):
            return fetch(Remote(parent), entries, name, folder or _folder_in_cache(Remote(parent), entries[name])), url
    elif newest := fetch_newest(Remote(parent if name == LATEST_NAME else url)):
        return newest
    raise UserError(f"There is no whole checkpoint at {url}. Check the URL.")


def _folder_in_cache(remote: Remote, entry: Entry) -> Path:
    return cache_folder() / "checkpoints" / digest_of((remote.url, entry))
