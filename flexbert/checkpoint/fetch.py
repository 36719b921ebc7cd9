"""Checkpoints in remote storage are used through local copies."""

import logging
from collections.abc import Iterable
from pathlib import Path

from flexbert.checkpoint.format import LATEST_NAME, Checkpoint, DamagedCheckpoint, step_of
from flexbert.data.hashing import digest_of
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import cache_folder
from flexbert.system.locks import locked
from flexbert.system.progress import phase
from flexbert.system.remote import Entry, Remote

log = logging.getLogger(__name__)


def remote_checkpoints(entries: Iterable[str]) -> list[tuple[int, str]]:
    """Their steps and names, oldest first."""
    return sorted((step, name) for name in entries if (step := step_of(name)) is not None)


def fetch(remote: Remote, entries: dict[str, Entry], name: str, folder: Path) -> Path:
    """Once for each filesystem, with any file that a rescued run keeps beside its checkpoints."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".fetch.lock"):
            for each in [*(each for each in entries if each.endswith(".rest") and "/" not in each), name]:
                if not (folder / each).exists() or (folder / each).stat().st_size != entries[each].size:
                    with phase(f"Downloading {remote / each}"):
                        remote.download(each, entries[each].size, folder / each)
    except OSError as error:
        raise FlexBertError(f"Cannot write to {folder}: {error.strerror}.") from None
    return folder / name


def fetch_newest(remote: Remote, folder: Path | None = None) -> tuple[Path, str] | None:
    """The newest whole checkpoint of a remote run: its local copy, and its URL."""
    entries = remote.listing()
    for _, name in reversed(remote_checkpoints(entries)):
        path = fetch(remote, entries, name, folder or _home(remote, entries[name]))
        try:
            return Checkpoint.open(path, verify=True).path, remote / name
        except DamagedCheckpoint:
            log.warning(f"{remote / name} is damaged. Trying the one before it.")
    return None


def local_copy(url: str, folder: Path | None = None) -> tuple[Path, str]:
    """Of a checkpoint's URL or a run's."""
    parent, name = url.rstrip("/").rsplit("/", 1)
    if name.endswith(".pt") and name != LATEST_NAME:
        if name in (entries := Remote(parent).listing()):
            return fetch(Remote(parent), entries, name, folder or _home(Remote(parent), entries[name])), url
    elif newest := fetch_newest(Remote(parent if name == LATEST_NAME else url)):
        return newest
    raise UserError(f"There is no whole checkpoint at {url}. Check the URL.")


def _home(remote: Remote, entry: Entry) -> Path:
    return cache_folder() / "checkpoints" / digest_of((remote.url, entry))
