"""Failures that end in a message instead of a traceback, and the rule that gives each its exit code.

- An outage may pass by itself: a timeout, a dropped connection, HTTP 429 or 5xx, an expired token, a skewed clock.
  It is retried (see `system.remote.retry`). If it lasts, the exit code is 1, and Slurm requeues the job.
- A full or failing disk is not retried, and also exits 1.
- A mistake stays until the user fixes it: a wrong path, a missing object, no permission. It exits 2, with no requeue.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from types import ModuleType

from flexbert.redact import redact

_FULL_DISK = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_WRONG_PATH = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG}
_WRONG_PATH |= {errno.ELOOP, errno.EACCES, errno.EPERM, errno.EROFS}
_OUTAGE_ERRNOS = {errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
_OUTAGE_S3_CODES = {"ExpiredToken", "TokenRefreshRequired", "RequestExpired", "RequestTimeTooSkewed", "RequestTimeout"}
# Base classes in Python, requests, urllib3, httpx, aiohttp and botocore. Going by name saves importing them all.
_OUTAGE_CLASSES = {"ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "Timeout", "MaxRetryError"}
_OUTAGE_CLASSES |= {"ProtocolError", "TransportError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"}
_OUTAGE_CLASSES |= {"CredentialRetrievalError", "Outage"}


class ExitCode(IntEnum):
    FINISHED = 0
    CRASHED = 1
    USER_ERROR = 2
    STOPPED = 3  # by a signal, with everything saved
    PAUSED = 4  # the same, but by a person: Ctrl-C or the stop file
    STALLED = 5
    NOT_FINITE = 6


class FlexBertError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_code = ExitCode.CRASHED
    label = "error"

    def __str__(self) -> str:
        return redact(Exception.__str__(self))


class UserError(FlexBertError, ValueError):
    """A mistake in the config, the data or the command line: running again will not help."""

    exit_code = ExitCode.USER_ERROR


class Outage(FlexBertError):
    """A store, the hub or the network is failing: running again may help."""


class FileError(FlexBertError, OSError):
    """An `OSError` whose message names the file and the fix."""

    @classmethod
    def from_os_error(cls, error: OSError, action: str) -> "FileError":
        """Return the error to raise for `error`. `action` completes "Cannot ...", as in "write out.csv"."""
        if error.errno in _FULL_DISK:
            fix = "Make room on its disk, and run again."
        elif error.errno in _WRONG_PATH:
            fix = "Check the path and its permissions."
        else:
            fix = "Check its filesystem."
        explained = cls(f"Cannot {action}: {error.strerror}. {fix}")
        explained.errno, explained.strerror = error.errno, error.strerror
        explained.exit_code = ExitCode.USER_ERROR if error.errno in _WRONG_PATH else ExitCode.CRASHED
        return explained


def is_outage(error: BaseException) -> bool:
    """Return whether `error`, or any error that led to it, may pass by itself.

    The causes matter because libraries rename errors: the hub's client reports a 503 as a missing file, and s3fs
    reports an expired token as a denied permission.
    """
    for cause in _causes(error):
        classes = {each.__name__ for each in type(cause).__mro__}
        if "OfflineModeIsEnabled" in classes:  # a ConnectionError, but the user chose it with HF_HUB_OFFLINE
            return False
        status, s3_code = _server_answer(cause)
        if classes & _OUTAGE_CLASSES or getattr(cause, "errno", None) in _OUTAGE_ERRNOS:
            return True
        if status in (408, 429) or 500 <= status < 600 or s3_code in _OUTAGE_S3_CODES:
            return True
    return False


def is_refusal(error: BaseException) -> bool:
    """Return whether a server that works has said that something is missing or forbidden."""
    refused = isinstance(error, FileNotFoundError | PermissionError) or _server_answer(error)[0] in (401, 403, 404)
    return refused and not is_outage(error)


def os_error_in(error: BaseException) -> OSError | None:
    """Return the system's error behind `error`, which torch and Rust libraries such as safetensors wrap."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return cause
        if match := re.search(r"\(os error (\d+)\)", str(cause)):
            return OSError(int(match[1]), os.strerror(int(match[1])))
        if not isinstance(cause, RuntimeError):
            break
    return None


def explain(error: BaseException) -> FlexBertError | None:
    """Return `error` as a `FlexBertError` with a message and exit code, or None if it looks like a bug."""
    if isinstance(error, UserError) and is_outage(error):
        return Outage(f"{error}\nThe cause is an outage, so running again may help.")
    if isinstance(error, FlexBertError):
        return error
    if is_outage(error):
        return Outage(f"A server or the network is failing ({summarize(error)}). Run again when it is back.")
    if cause := os_error_in(error):
        return FileError.from_os_error(cause, f"use {cause.filename or 'a file'}")
    return None


def summarize(error: BaseException) -> str:
    """Return an error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print the message of any error that `explain` knows, and exit with its code."""
    try:
        yield
    except Exception as error:
        explained = explain(error)
        if explained is None:
            raise
        print(f"{explained.label}: {explained}", file=sys.stderr, flush=True)
        sys.exit(explained.exit_code)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}, which did not import ({error}). {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    """Return a sentence with the pip command that installs the packages of one of flexbert's extras."""
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("flexbert") or [])
    packages = [f'"{package.strip()}"' for package, _, marker in lines if re.search(rf"extra == .{extra}.", marker)]
    return f"It comes with the extra flexbert[{extra}]. To add that, run: pip install {' '.join(packages)}"


def check_format(what: str, found: int, supported: int) -> None:
    """Raise if the stored thing called `what` has a newer format version than this release reads."""
    if found > supported:
        raise UserError(
            f"{what} has format version {found}, and this flexbert reads up to {supported}. Upgrade flexbert."
        )


def _causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the errors that led to it, outermost first."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _server_answer(error: BaseException) -> tuple[int, str | None]:
    """Return the HTTP status that an error carries (0 if none), and S3's error code."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else 0, None
