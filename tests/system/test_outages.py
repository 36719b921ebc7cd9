"""What is retried, what requeues and what is the user's mistake: real clients against servers on loopback."""

import errno
import os
import random
import re
from functools import partial
from pathlib import Path

import fsspec
import pytest
from huggingface_hub import hf_hub_download

from flexbert.checkpoint.remote import fetch
from flexbert.data.storage.cache import Cache
from flexbert.errors import FlexBertError, Outage, UserError, exit_on_error
from flexbert.system import remote
from flexbert.system.hub import from_the_hub
from flexbert.system.locks import Lock, locked
from flexbert.system.remote import Entry, Remote, open_url
from tests.support.server import serve


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)


def use_s3_at(url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("S3_ENDPOINT_URL", url)


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


@pytest.mark.parametrize(
    ("status", "code", "exit_code"),
    [(400, "ExpiredToken", 1), (403, "RequestTimeTooSkewed", 1), (403, "AccessDenied", 2), (404, "NoSuchKey", 2)],
)
def test_an_s3_outage_is_retried_and_requeues_and_a_refusal_is_the_users(monkeypatch, status, code, exit_code):
    failures = [s3_error(status, code)] * 50
    with serve(lambda request: failures.pop() if failures else (200, b"content")) as url:
        use_s3_at(url, monkeypatch)
        with pytest.raises(FlexBertError, match="s3://bucket/key") as raised:
            Remote("s3://bucket", retries=1).read("key")
        assert raised.value.exit_code == exit_code
        if exit_code == 1:
            del failures[2:]
            assert Remote("s3://bucket").read("key") == b"content" and not failures


def test_a_store_that_is_down_does_not_look_like_an_empty_folder():
    with serve(lambda request: (503, b"")) as url, pytest.raises(Outage):
        Remote(f"{url}/run", retries=0).listing()


@pytest.mark.parametrize(("status", "expected"), [(503, Outage), (404, OSError)])
def test_a_hub_that_is_down_is_not_a_missing_model(tmp_path, monkeypatch, status, expected):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the hub's client has retries of its own
    with serve(lambda request: (status, b"", {"X-Error-Code": "RepoNotFound"} if status == 404 else {})) as url:
        load = partial(hf_hub_download, filename="config.json", endpoint=url, cache_dir=tmp_path, token=False)
        with pytest.raises(expected):
            from_the_hub("config", "lab/model", load)


def test_an_outage_exits_1_even_if_a_caller_blamed_the_user(capsys):
    with pytest.raises(SystemExit, match="1"), exit_on_error():
        try:
            raise ConnectionResetError
        except OSError:
            raise UserError("Cannot read it.") from None
    assert "The cause is an outage" in capsys.readouterr().err


def test_a_download_goes_on_after_a_dropped_connection():
    content, drops = random.Random(0).randbytes(12_000_000), [False, True, False]

    def answer(request):
        if "Range" not in request.headers:
            return 200, content
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        part = content[first : last + 1]
        return 206, part[:99] if drops and drops.pop() else part, {"Content-Length": len(part)}

    with serve(answer) as url, open_url(f"{url}/corpus.txt") as file:
        assert file.read() == content and len(drops) < 2


def test_an_object_that_is_rewritten_at_the_same_size_is_fetched_again(tmp_path):
    (tmp_path / "store").mkdir()
    store = Remote(f"file://{tmp_path}/store")
    for moment, text in enumerate(["old", "new"], start=1):
        (tmp_path / "store/a.pt").write_text(text)
        os.utime(tmp_path / "store/a.pt", (moment, moment))
        assert fetch(store, store.listing(), "a.pt", tmp_path / "copies").read_text() == text
    entries = store.listing()
    (tmp_path / "store/a.pt").write_text("now")
    assert fetch(store, entries, "a.pt", tmp_path / "copies").read_text() == "new"  # the same version is not fetched
    assert fetch(store, {"a.pt": Entry(3, "")}, "a.pt", tmp_path / "copies").read_text() == "now"


def test_a_file_on_the_hub_has_its_blobs_version(monkeypatch):
    def answer(request):
        files = [{"type": "file", "path": "a.pt", "size": 3, "oid": "b10b"}]
        return 200, files if "/tree/" in request.path else {"id": "lab/model", "sha": "0" * 40}

    with serve(answer) as url:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": url, "token": False})
        assert Remote("hf://lab/model").listing() == {"a.pt": Entry(3, "b10b")}


def stale_once(function):
    errors = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


def test_a_stale_nfs_handle_counts_as_a_missing_file(tmp_path, monkeypatch):
    assert Cache(tmp_path, 1000, 10).use("page", lambda: b"bytes", stale_once(Path.read_bytes)) == b"bytes"
    monkeypatch.setattr(Lock, "_holders", stale_once(Lock._holders))
    with locked(tmp_path / "lock"):
        assert len(list((tmp_path / "lock.held").iterdir())) == 1
