"""Remote storage through fsspec, with a limit on every wait and a name for every failure."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from flexbert.errors import FlexBertError, UserError, how_to_install
from flexbert.system.files import atomic_write
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_DOWNLOAD_BYTES = 1 << 25


class Missing(UserError):
    pass


class Entry(NamedTuple):
    size: int
    version: str  # changes when the file is written again


def is_url(name: object) -> bool:
    return "://" in str(name)


def filesystem_of(url: str) -> tuple[Any, str]:
    """Call it in the process that uses it: a connection does not survive a fork."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **(_s3_options() if url.startswith(("s3://", "s3a://")) else {}))
    except (ImportError, ValueError) as error:
        fix = how_to_install("s3") if url.startswith("s3") else "Check the URL, or install fsspec's package for it."
        raise UserError(f"Cannot open {url}: {error}. {fix}") from None


def _s3_options() -> dict[str, Any]:
    """As in Composer and streaming: `S3_ENDPOINT_URL` names the store, and public buckets need no credentials."""
    endpoint = {"endpoint_url": url} if (url := os.environ.get("S3_ENDPOINT_URL")) else {}
    return endpoint | ({} if _has_aws_credentials() else {"anon": True})


@cache
def _has_aws_credentials() -> bool:
    import botocore.session
    import fsspec.config

    if {"key", "profile", "anon", "client_kwargs"} & fsspec.config.conf.get("s3", {}).keys():
        return True
    try:
        found = botocore.session.get_session().get_credentials() is not None
    except botocore.exceptions.BotoCoreError as error:
        raise UserError(f"Cannot read the AWS credentials: {error}") from None
    if not found:
        log.info("There are no AWS credentials, so only public buckets can be read.")
    return found


@dataclass(frozen=True)
class Remote:
    """A remote folder."""

    url: str
    retries: int = 4
    timeout: float = 120.0

    def __truediv__(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    def listing(self) -> dict[str, Entry]:
        """Every file under the folder, by its path in it."""

        def find(filesystem: Any, path: str) -> dict[str, Entry]:
            filesystem.invalidate_cache()
            found = filesystem.find(path, detail=True)
            return {
                name.removeprefix(path).lstrip("/"): Entry(info["size"], str(info.get("ETag") or info.get("mtime")))
                for name, info in found.items()
            }

        return self._try("", find)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        def cat(filesystem: Any, path: str) -> bytes:
            content = filesystem.cat_file(path, start=start, end=end)
            if end is not None and len(content) != end - (start or 0):
                raise OSError(f"got {len(content):,} of {end - (start or 0):,} bytes")
            return content

        return self._try(name, cat)

    def download(self, name: str, size: int, to: Path) -> None:
        with atomic_write(to) as file:
            for start in range(0, size, _DOWNLOAD_BYTES):
                file.write(self.read(name, start, min(size, start + _DOWNLOAD_BYTES)))

    def upload(self, file: Path, name: str) -> None:
        """It has no time limit of its own. Each part that arrives counts as progress for the watchdog."""
        from fsspec.callbacks import Callback

        def put(filesystem: Any, path: str) -> None:
            if filesystem.protocol[0] in ("file", "memory"):  # object stores need no folders, and write atomically
                filesystem.makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            filesystem.put_file(
                str(file), path, callback=Callback(hooks={"progress": lambda *_, **__: activity.note_write()})
            )

        self._try(name, put, limited=False)
        activity.note_write()

    def remove(self, name: str) -> None:
        self._try(name, lambda filesystem, path: filesystem.rm_file(path))

    def move(self, name: str, new_name: str) -> None:
        self._try(name, lambda filesystem, path: filesystem.mv(path, filesystem_of(self / new_name)[1]), limited=False)

    def _try(self, name: str, work: Callable[[Any, str], Result], limited: bool = True) -> Result:
        url = self / name
        filesystem, path = filesystem_of(url)
        for attempt in range(self.retries + 1):
            try:
                result = _within(self.timeout if limited else None, lambda: work(filesystem, path))
                activity.ticks += 1
                return result
            except FileNotFoundError:
                raise Missing(f"{url} is missing. Check the path, or upload it again.") from None
            except PermissionError as error:
                if getattr(filesystem, "anon", False):  # a requeue may help: a node can fail to get its role's
                    raise FlexBertError(f"{url} is not public, and there are no AWS credentials. Set some.") from None
                raise UserError(f"No access to {url} ({error}). Check the credentials.") from None
            except Exception as error:  # each store's library has errors of its own
                problem = f"{type(error).__name__}: {error}"
                if attempt < self.retries:
                    log.warning(f"Trying {url} again, after {problem}")
                    time.sleep(min(0.5 * 2**attempt, 20))
        raise FlexBertError(
            f"Gave up on {url} after {self.retries + 1} tries ({problem}). Check the store and the network."
        )


def _within(seconds: float | None, work: Callable[[], Result]) -> Result:
    """Not every filesystem takes a timeout, so the call runs in a thread that can be left behind."""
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
