"""A run whose save_folder is remote. It works in a local folder, and the remote one is the record."""

import logging
from pathlib import Path
from typing import Any

from flexbert.checkpoint.fetch import fetch, record_version, remote_checkpoints
from flexbert.checkpoint.folder import RECORDS, RunFolder, free_superseded_name
from flexbert.checkpoint.format import BEST_NAME, LATEST_NAME, SCORES_NAME, WANDB_ID_NAME, list_checkpoints
from flexbert.config.run import RunConfig
from flexbert.system.remote import Entry, Remote, filesystem_of, is_url

log = logging.getLogger(__name__)

_OURS = ".flexbert"  # an empty file beside each checkpoint that rotation may remove
_COMPANIONS = (*RECORDS, WANDB_ID_NAME, BEST_NAME, SCORES_NAME)


class RemoteRunFolder(RunFolder):
    def __init__(self, path: Path, keep: int, remote: Remote, load_path: str | None) -> None:
        super().__init__(path, keep=1)
        self.remote = remote
        self.remote_keep = keep
        self.load_path = load_path

    def lock(self) -> None:
        """Lock the local folder, and bring it in line with the remote one."""
        super().lock()
        entries = self.remote.listing()
        never_uploaded = [path for _, path in list_checkpoints(self.path) if path.name not in entries]
        if never_uploaded:
            self._set_aside(never_uploaded)
        for name in entries.keys() & _COMPANIONS:
            fetch(self.remote, entries, name, self.path)

    def set_aside_later_checkpoints(self, step: int, loaded: Path | None, overwrite: bool) -> None:
        # The local folder has a copy of the newest whole checkpoint, so this raises if that may not be moved.
        super().set_aside_later_checkpoints(step, loaded, overwrite)
        entries = self.remote.listing()
        later = [name for saved_at, name in remote_checkpoints(entries) if saved_at > step]
        if not later:
            return
        target = free_superseded_name(lambda name: any(each.startswith(f"{name}/") for each in entries))
        log.info(f"Keeping what this run replaces in {self.remote / target}")
        for name in entries.keys() & RECORDS:
            self.remote.upload(self.path / name, f"{target}/{name}")
        results = entries.keys() & {BEST_NAME, SCORES_NAME} if step == 0 else ()
        for name in [*results, *later]:
            self.remote.move(name, f"{target}/{name}")

    def _is_elsewhere(self, checkpoint: Path) -> bool:
        return False  # every local file is a copy, so its place says nothing of which run wrote it

    def discard_later_checkpoints(self, step: int) -> None:
        entries = self.remote.listing()
        self._remove([name for saved_at, name in remote_checkpoints(entries) if saved_at > step], entries)
        super().discard_later_checkpoints(step)

    def save(self, name: str, content: dict[str, Any]) -> None:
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
        self._rotate(entries, newest=name)

    def saved_steps(self) -> list[int]:
        return [step for step, _ in remote_checkpoints(self.remote.listing())]

    def _find(self, step: int) -> tuple[Path, str | None]:
        entries = self.remote.listing()
        name = dict(remote_checkpoints(entries))[step]
        return fetch(self.remote, entries, name, self.path), self.remote / name

    def _rotate(self, entries: dict[str, Entry], newest: str) -> None:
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
