"""Writing files: whole or not at all, never over the user's own, and with a message when the disk or path is wrong."""

import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from flexbert.errors import FileError, FlexBertError, UserError, is_outage, os_error_in

PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a wrong path in the block into a `FileError` that names `path`."""
    try:
        yield
    except FlexBertError:
        raise
    except Exception as error:
        cause = os_error_in(error)
        if cause is None or (is_outage(error) and cause.errno != errno.ESTALE):
            raise
        if cause.errno in (errno.EEXIST, errno.ENOTDIR):
            blocker = next((each for each in (path, *path.parents) if os.path.isfile(each)), None)
            cause = OSError(cause.errno, f"{blocker} is a file, not a folder") if blocker else cause
        raise FileError.from_os_error(cause, f"write {path}") from None


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that appears at `path` whole or not at all. For a path that the user named, see `write_output`.

    Args:
        path: The file to create or replace.
        durable: Also sync it to disk, so that it survives a power cut.
    """
    partial = _partial_name(path)
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
        if durable:
            _sync_folder(path.parent)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    """Write `value` as JSON, by `atomic_write`."""
    with atomic_write(path, durable=durable) as file:
        file.write(json.dumps(value, indent=1, sort_keys=True).encode())


def write_files(folder: Path, files: dict[str, str], *, private: bool = False) -> None:
    """Create `folder`, and write each text of `files` in it atomically, under the last component of its name.

    Only their owner can read `private` files.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_write(folder / Path(name).name) as file:  # a stored name must not lead out of the folder
            if private:
                os.fchmod(file.fileno(), 0o600)
            file.write(text.encode())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then appears at `path` whole or not at all. `path` must be new or empty."""
    with writing(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} already exists. Choose another name, or remove it.")
        target = path.resolve()
        partial = _partial_name(target)
        try:
            partial.mkdir(parents=True)
            yield partial
            partial.replace(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def check_output(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Raise unless a command may write `path`, and create its folder. Call it before long work, to fail early.

    A command replaces only its own earlier output, and only if nobody has changed that since.

    Args:
        path: The file that the user named.
        inputs: The files, folders and globs that the command reads. None is replaced, even if it was an output once.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if not path.exists():
            return
        if any(_includes(str(each), path) for each in inputs):
            raise UserError(f"{path} is also an input. Choose another --out.")
        if not path.is_file():
            raise UserError(f"{path} is not a regular file. Choose another --out.")
        if path.stat().st_size and not _receipt_of(path).exists():
            raise UserError(f"{path} already exists, and would be lost. Choose another --out, or remove it.")


@contextmanager
def write_output(path: Path, inputs: Iterable[str | Path] = ()) -> Iterator[IO[bytes]]:
    """Open a command's output file as `atomic_write` does, if `check_output` allows it."""
    check_output(path, inputs)
    old_receipt = _receipt_of(path) if path.exists() else None
    with atomic_write(path.resolve() if path.is_symlink() else path) as file:
        yield file
        file.flush()
        receipt = _receipt_of(path, os.fstat(file.fileno()))  # before the file appears, in case of a kill in between
        with suppress(OSError):  # without its receipt, the file only counts as the user's
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    if old_receipt and old_receipt != receipt:
        with suppress(OSError):
            old_receipt.unlink()


@contextmanager
def suppress_missing() -> Iterator[None]:
    """Ignore that a file is missing. NFS reports one that another node has removed as a stale handle."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and error.errno != errno.ESTALE:
            raise


def point_link(link: Path, target: str) -> None:
    """Create or move a symbolic link, with no moment at which it is missing."""
    partial = _partial_name(link)
    with writing(link):
        partial.symlink_to(target)
        partial.replace(link)
        _sync_folder(link.parent)


def is_writable(folder: Path) -> bool:
    """Create `folder` if possible, and return whether files can be written in it."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def cache_folder() -> Path:
    """Return `FLEXBERT_CACHE`, or else `flexbert` in the user's cache folder."""
    return _cache_folder(*map(os.environ.get, ("FLEXBERT_CACHE", "XDG_CACHE_HOME", "HOME")))


@cache  # each of a mixture's thousands of sources asks several times
def _cache_folder(chosen: str | None, caches: str | None, home: str | None) -> Path:
    """Return the cache path for these values of FLEXBERT_CACHE, XDG_CACHE_HOME and HOME."""
    return Path(chosen) if chosen else Path(caches or Path(home or Path.home()) / ".cache") / "flexbert"


def partial_files(folder: Path) -> Iterator[Path]:
    """Yield the files in `folder` that are being written, or whose writers were killed."""
    return folder.glob(f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}")


def remove_partial_files(folder: Path) -> None:
    """Remove the files that killed writers left. The caller must be the folder's only writer."""
    for path in filter(Path.is_file, partial_files(folder)):
        with suppress_missing():
            path.unlink()


def final_name(name: str) -> str:
    """Return the name that a `.NAME.xxxxxxxx.partial` file will be renamed to. Other names are returned as they are."""
    return name[1:].rsplit(".", 2)[0] if name.endswith(PARTIAL_SUFFIX) else name


def _includes(name: str, path: Path) -> bool:
    """Return whether the file, folder or glob `name` includes the file at `path`."""
    name = os.path.expanduser(name)
    matches = [name] if os.path.exists(name) else glob.iglob(name, recursive=True)
    found = (Path(match).resolve() for match in matches if os.path.exists(match))
    return any(path.samefile(each) or path.resolve().is_relative_to(each) for each in found)


def _partial_name(path: Path) -> Path:
    """Return a unique hidden path beside `path`, to write to before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _receipt_of(path: Path, status: os.stat_result | None = None) -> Path:
    """Return the path of the marker that exists if `write_output` wrote `path` at its present size and mtime."""
    status = status or path.stat()
    identity = repr((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return cache_folder() / "outputs" / hashlib.blake2b(identity.encode(), digest_size=12).hexdigest()


def _sync_folder(folder: Path) -> None:
    """Fsync a folder, so that a rename in it survives a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
