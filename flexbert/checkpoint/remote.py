"""Checkpoints in remote storage. They are used through local copies, and a run that saves there works locally."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flexbert.checkpoint.folder import RECORDS, RunFolder, free_superseded_name
from flexbert.checkpoint.format import (
    BEST_NAME,
    LATEST_NAME,
    SCORES_NAME,
    WANDB_ID_NAME,
    Checkpoint,
    DamagedCheckpoint,
    list_checkpoints,
    step_of,
)
from flexbert.config.run import RunConfig
from flexbert.data.hashing import digest_of
from flexbert.errors import UserError
from flexbert.system.files import cache_folder, suppress_missing, write_json, writing
from flexbert.system.locks import locked
from flexbert.system.progress import phase
from flexbert.system.remote import Entry, Remote, filesystem_of, is_url

log = logging.getLogger(__name__)

_VERSIONS_NAME = ".versions.json"
_OURS = ".flexbert"  # an empty file beside each checkpoint that rotation may remove
_COMPANIONS = (*RECORDS, WANDB_ID_NAME, BEST_NAME, SCORES_NAME)


def remote_checkpoints(entries: Iterable[str]) -> list[tuple[int, str]]:
    """Return the step and name of each checkpoint among a listing's names, oldest first."""
    return sorted((step, name) for name in entries if (step := step_of(name)) is not None)


def fetch(remote: Remote, entries: dict[str, Entry], name: str, folder: Path) -> Path:
    """Download the file `name` into `folder`, unless the copy there is up to date. Return its path.

    `entries` is the remote's listing. Any `.rest` files (the documents that an upstream run had not used) come too.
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
    """Return the remote file's size and version and the local copy's size and mtime, to detect a change in either."""
    return [entry.size, entry.version, copy.stat().st_size, copy.stat().st_mtime_ns]


def _read_versions(folder: Path) -> dict[str, list[int | str]]:
    """Return what `record_version` stored for each downloaded file in `folder`; `{}` if missing or damaged."""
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
    """Return the cache folder for downloads of one version of a remote checkpoint."""
    return cache_folder() / "checkpoints" / digest_of((remote.url, entry))


class RemoteRunFolder(RunFolder):
    """A `save_folder` that is a URL. Each checkpoint is written to a local folder, and then uploaded."""

    def __init__(self, path: Path, keep: int, remote: Remote, load_path: str | None) -> None:
        super().__init__(path, keep=1)
        self.remote = remote
        self.remote_keep = keep
        self.load_path = load_path

    def lock(self) -> None:
        """Lock the local folder, set aside checkpoints that were never uploaded, and download the run's other files."""
        super().lock()
        entries = self.remote.listing()
        never_uploaded = [path for _, path in list_checkpoints(self.path) if path.name not in entries]
        if never_uploaded:
            self._set_aside(never_uploaded)
        for name in entries.keys() & _COMPANIONS:
            fetch(self.remote, entries, name, self.path)

    def set_aside_later_checkpoints(self, step: int, loaded: Path | None, overwrite: bool) -> None:
        """Set aside what the run would replace, in the remote store as well as in the local folder."""
        # The local folder has a copy of the newest whole checkpoint, so this raises if that may not be moved.
        super().set_aside_later_checkpoints(step, loaded, overwrite)
        entries = self.remote.listing()
        later = [name for saved_at, name in remote_checkpoints(entries) if saved_at > step]
        if not later:
            return
        target = free_superseded_name(lambda name: any(each.startswith(f"{name}/") for each in entries))
        log.info(f"Keeping what this run replaces in {self.remote / target}")
        if step == 0:  # a new run must not inherit the old one's results or rollbacks
            later = [*entries.keys() & {*RECORDS, BEST_NAME, SCORES_NAME}, *later]
        for name in (entries.keys() & RECORDS).difference(later):
            self.remote.upload(self.path / name, f"{target}/{name}")
        for name in later:
            self.remote.move(name, f"{target}/{name}")

    def _is_outside_folder(self, checkpoint: Path) -> bool:
        return False  # every local file is a copy, so its place says nothing of which run wrote it

    def discard_later_checkpoints(self, step: int) -> None:
        entries = self.remote.listing()
        self._remove([name for saved_at, name in remote_checkpoints(entries) if saved_at > step], entries)
        super().discard_later_checkpoints(step)

    def save(self, name: str, content: dict[str, Any]) -> None:
        """Save locally, upload the checkpoint with the run's other files, and delete remote ones that are too old."""
        super().save(name, content)
        entries = self.remote.listing()
        note = self.path / ".note"
        companions = [*_COMPANIONS, *(path.name for path in self.path.glob("*.rest") if path.name not in entries)]
        for each in [*companions, name]:  # the checkpoint comes after all that a resume from it needs
            if (self.path / each).exists():
                self.remote.upload(self.path / each, each)
        key = filesystem_of(self.remote / name)[1].split("/", 1)[-1]
        for note_name, text in ((name + _OURS, ""), (f"{LATEST_NAME}.symlink", key)):  # the link, as Composer has it
            note.write_text(text)
            self.remote.upload(note, note_name)
        entries = self.remote.listing()
        if name in entries:  # a restart on this node then needs no download
            record_version(self.path / name, entries[name])
        self._remove_old_remote_checkpoints(entries, newest=name)

    def saved_steps(self) -> list[int]:
        return [step for step, _ in remote_checkpoints(self.remote.listing())]

    def _find(self, step: int) -> tuple[Path, str | None]:
        """Download the checkpoint of `step` if needed, and return its local path and its URL."""
        entries = self.remote.listing()
        name = dict(remote_checkpoints(entries))[step]
        return fetch(self.remote, entries, name, self.path), self.remote / name

    def _remove_old_remote_checkpoints(self, entries: dict[str, Entry], newest: str) -> None:
        saved = remote_checkpoints([*entries.keys() - {newest}, newest])
        self._remove(self._too_old(saved, self.remote_keep), entries)

    def _remove(self, names: list[str], entries: dict[str, Entry]) -> None:
        """Delete those of these checkpoints that flexbert wrote, except `load_path`."""
        for name in names:
            if name + _OURS in entries and self.remote / name != self.load_path:
                self.remote.remove(name)
                self.remote.remove(name + _OURS)


def run_folder_of(config: RunConfig) -> RunFolder | None:
    """Return the local or remote folder that a config saves to, or None if it saves nothing."""
    if not config.save_folder or not config.run_folder:
        return None
    keep = config.save_num_checkpoints_to_keep
    if is_url(config.save_folder):
        return RemoteRunFolder(config.run_folder, keep, Remote(config.save_folder), config.load_path)
    folder = RunFolder(config.run_folder, keep)
    if config.load_path:
        folder.spare(Path(config.load_path).expanduser())
    return folder
