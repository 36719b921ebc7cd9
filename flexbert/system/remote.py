"""Remote storage through fsspec: every wait has a limit, and every outage is retried."""

import io
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from flexbert.errors import FlexBertError, Outage, UserError, how_to_install, is_outage, is_refusal, summarize
from flexbert.system.files import atomic_write
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

Result = TypeVar("Result")
RETRIES = 4
FIRST_PAUSE_SECONDS = 0.5
_DOWNLOAD_BYTES = 1 << 25  # in one request
# What fsspec's filesystems call a file's version: S3 and HTTP, local and GCS, Azure, the hub, and others.
_VERSION_KEYS = ("ETag", "mtime", "etag", "blob_id", "xet_hash", "Last-Modified", "last_modified", "modify", "created")


class Missing(UserError):
    """A remote file does not exist."""


class Entry(NamedTuple):
    """A file in a listing."""

    size: int
    version: str  # see `version_of`


def is_url(name: object) -> bool:
    """Return whether `name` has a scheme, such as s3://. That includes file://."""
    return "://" in str(name)


def version_of(info: Mapping[str, Any]) -> str:
    """Return a text that changes when a file is written again, from fsspec's `info`. Empty if the store has none."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def retry(
    what: str,
    work: Callable[[], Result],
    retries: int = RETRIES,
    should_retry: Callable[[Exception], bool] = is_outage,
) -> Result:
    """Return `work()`, calling it again after each outage, with growing pauses.

    Args:
        what: The URL or name that `work` reaches, for messages.
        work: A call that is safe to repeat.
        retries: Calls after the first, before `Outage` is raised.
        should_retry: Errors for which it is false are raised as they are.
    """
    for attempt in range(retries + 1):
        try:
            result = work()
            activity.ticks += 1
            return result
        except Outage:
            raise  # an inner call has had its retries
        except Exception as error:
            if not should_retry(error):
                raise
            problem = summarize(error)
        if attempt < retries:
            log.warning(f"Trying {what} again, after {problem}")
            time.sleep(min(FIRST_PAUSE_SECONDS * 2**attempt, 20))
    raise Outage(f"Gave up on {what} after {retries + 1} tries ({problem}). Check the store and the network.")


def filesystem_of(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec filesystem and its path there. Call it again after a fork, which breaks connections."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **(_s3_options() if url.startswith(("s3://", "s3a://")) else {}))
    except (ImportError, ValueError) as error:
        fix = how_to_install("s3") if url.startswith("s3") else "Check the URL, or install fsspec's package for it."
        raise UserError(f"Cannot open {url}: {error}. {fix}") from None


def open_url(url: str) -> IO[bytes]:
    """Open a local or remote file for reading. After an outage, a remote one goes on from the byte it had reached."""
    if is_url(url):
        return io.BufferedReader(_ReconnectingReader(url), 1 << 20)
    filesystem, path = filesystem_of(url)
    return filesystem.open(path, "rb")


@dataclass(frozen=True)
class Remote:
    """A remote folder. A request is given `timeout` seconds, and is made again up to `retries` times."""

    url: str
    retries: int = RETRIES
    timeout: float = 120.0

    def __truediv__(self, name: str) -> str:
        """Return the URL of the file `name` in this folder."""
        return f"{self.url.rstrip('/')}/{name}"

    def listing(self) -> dict[str, Entry]:
        """Return every file under the folder, by its relative path. A folder that does not exist is empty."""

        def find(filesystem: Any, path: str) -> dict[str, Entry]:
            filesystem.invalidate_cache()
            try:
                found = filesystem.find(path, detail=True)
                if not found:  # `find` hides errors, and a run whose folder looks empty would start again
                    filesystem.ls(path)
            except FileNotFoundError as error:
                if is_outage(error):
                    raise
                return {}
            return {
                name.removeprefix(path).lstrip("/"): Entry(info["size"], version_of(info))
                for name, info in found.items()
            }

        return self._request("", find)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return a file's bytes from `start` up to `end`; all of them by default."""

        def cat(filesystem: Any, path: str) -> bytes:
            content = filesystem.cat_file(path, start=start, end=end)
            if end is not None and len(content) != end - (start or 0):
                raise OSError(f"got {len(content):,} of {end - (start or 0):,} bytes")
            return content

        return self._request(name, cat)

    def download(self, name: str, size: int, to: Path) -> None:
        """Copy the file `name`, of `size` bytes, to a local path."""
        with atomic_write(to) as file:
            for start in range(0, size, _DOWNLOAD_BYTES):
                file.write(self.read(name, start, min(size, start + _DOWNLOAD_BYTES)))

    def upload(self, file: Path, name: str) -> None:
        """Copy a local file to `name`. There is no timeout: the watchdog sees each part that arrives as progress."""
        from fsspec.callbacks import Callback

        def put(filesystem: Any, path: str) -> None:
            if filesystem.protocol[0] in ("file", "memory"):  # object stores need no folders, and write atomically
                filesystem.makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            progress = Callback(hooks={"progress": lambda *_, **__: activity.note_write()})
            filesystem.put_file(str(file), path, callback=progress)

        self._request(name, put, has_timeout=False)
        activity.note_write()

    def remove(self, name: str) -> None:
        self._request(name, lambda filesystem, path: filesystem.rm_file(path))

    def move(self, name: str, new_name: str) -> None:
        new_path = filesystem_of(self / new_name)[1]
        self._request(name, lambda filesystem, path: filesystem.mv(path, new_path), has_timeout=False)

    def _request(self, name: str, work: Callable[[Any, str], Result], has_timeout: bool = True) -> Result:
        """Return `work(filesystem, path)` for the file `name`, with this folder's retries and, by default, timeout."""
        return _request(self / name, work, self.retries, self.timeout if has_timeout else None)


def _request(url: str, work: Callable[[Any, str], Result], retries: int, timeout: float | None) -> Result:
    """Return `work(filesystem, path)`. Stores have errors of their own, so all but a clear refusal are retried."""

    def attempt() -> Result:
        """Make one request within the timeout. If S3 refuses a HEAD, send a GET to learn the reason."""
        filesystem, path = filesystem_of(url)
        try:
            return _call_with_timeout(lambda: work(filesystem, path), timeout)
        except PermissionError as error:
            filesystem.clear_instance_cache()  # the next attempt reads the credentials again, which may be renewed
            if getattr(error.__cause__, "operation_name", None) != "HeadObject":
                raise
        # S3 gives no reason when it refuses a HEAD request. A GET tells a skewed clock from a missing permission.
        _call_with_timeout(lambda: filesystem.cat_file(path, start=0, end=1), timeout)
        raise ConnectionError("the store refused a request, and then allowed one")

    try:
        return retry(url, attempt, retries, lambda error: not (isinstance(error, FlexBertError) or is_refusal(error)))
    except FlexBertError:
        raise
    except FileNotFoundError:
        raise Missing(f"{url} is missing. Check the path, or upload it again.") from None
    except Exception as error:
        if getattr(filesystem_of(url)[0], "anon", False):  # a requeue may help: a node can fail to get its role
            raise Outage(f"{url} is not public, and there are no AWS credentials. Set some.") from None
        raise UserError(f"No access to {url} ({error}). Check the credentials.") from None


class _ReconnectingReader(io.RawIOBase):
    """A remote file that is opened again after a failed read."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._file = _request(url, lambda filesystem, path: filesystem.open(path, "rb"), RETRIES, Remote.timeout)
        self._size = self._file.size
        self._seekable = self._file.seekable()

    def readinto(self, buffer: Any) -> int:
        """Read into `buffer`, and return the number of bytes. After an outage, reopen the file and retry."""

        def read(filesystem: Any, path: str) -> tuple[Any, bytes]:
            file = self._file or filesystem.open(path, "rb")
            self._file = None  # until the read has succeeded
            if file.tell() != self._position:
                file.seek(self._position)
            return file, file.read(len(buffer))

        self._file, content = _request(self._url, read, RETRIES, Remote.timeout)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set and return the position of the next read. No request is made until then."""
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable


def _call_with_timeout(work: Callable[[], Result], seconds: float | None) -> Result:
    """Return `work()` from a thread that can be abandoned, since not every filesystem takes a timeout."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="remote storage", daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def _s3_options() -> dict[str, Any]:
    """Return s3fs's options. As in Composer, `S3_ENDPOINT_URL` names the store, and public buckets need no login."""
    options: dict[str, Any] = {} if _has_aws_credentials() else {"anon": True}
    if os.environ.get("S3_ENDPOINT_URL"):
        options["endpoint_url"] = os.environ["S3_ENDPOINT_URL"]
    return options


@cache
def _has_aws_credentials() -> bool:
    """Return whether fsspec's config sets up S3 access, or botocore finds credentials. The answer is cached."""
    import botocore.session
    import fsspec.config

    if {"key", "profile", "anon", "client_kwargs"} & fsspec.config.conf.get("s3", {}).keys():
        return True
    try:
        found = retry("the AWS credentials", botocore.session.get_session().get_credentials) is not None
    except botocore.exceptions.BotoCoreError as error:
        raise UserError(f"Cannot read the AWS credentials: {error}") from None
    if not found:
        log.info("There are no AWS credentials, so only public buckets can be read.")
    return found
