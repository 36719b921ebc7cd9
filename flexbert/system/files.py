"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from flexbert.errors import FlexBertError, UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that appears at `path` whole or not at all. If `durable`, it also survives a power cut."""
    partial = _partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync_folder(path.parent)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    with atomic_write(path, durable=durable) as file:
        file.write(json.dumps(value, indent=1, sort_keys=True).encode())


def write_files(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_write(folder / Path(name).name) as file:  # a stored name must not lead out of the folder
            file.write(text.encode())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` whole or not at all."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another name, or remove it.")
    partial = _partial_name(path.absolute())
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise FlexBertError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def point_link(link: Path, target: str) -> None:
    """Create or move a symbolic link, with no moment at which it is missing."""
    partial = _partial_name(link)
    partial.symlink_to(target)
    partial.replace(link)
    _sync_folder(link.parent)


def remove_partial_files(folder: Path) -> None:
    """Clear away what killed writers left. The caller must be the folder's only writer."""
    for path in partial_files(folder):
        path.unlink(missing_ok=True)


def is_writable(folder: Path) -> bool:
    """Creates the folder if it can."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def cache_folder() -> Path:
    return _cache_folder(*map(os.environ.get, ("FLEXBERT_CACHE", "XDG_CACHE_HOME", "HOME")))


@cache  # each of a mixture's thousands of sources asks several times
def _cache_folder(chosen: str | None, caches: str | None, home: str | None) -> Path:
    return Path(chosen) if chosen else Path(caches or Path(home or Path.home()) / ".cache") / "flexbert"


def partial_files(folder: Path) -> Iterator[Path]:
    return folder.glob(f".*{PARTIAL_SUFFIX}")


def final_name(name: str) -> str:
    """The name that a file has once it is whole."""
    return name[1:].rsplit(".", 2)[0] if name.endswith(PARTIAL_SUFFIX) else name


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
