"""What we write replaces nothing of the user's, explains its failures, survives damage and holds no secret."""

import json
import logging
import random
import resource
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import flexbert
from flexbert.checkpoint.folder import RunFolder
from flexbert.errors import FileError, UserError
from flexbert.experiments.run_config import save_config
from flexbert.redact import redact, remember_secrets
from flexbert.system.files import atomic_folder, write_files, write_output
from flexbert.watch.metrics_file import MetricsFile, read_backwards
from tests.support.project import CONFIG, command, contents_of

QUICK = ["config.yaml", "train_loader.num_workers=0", "eval_interval=0", "autoresume=false"]


def write(path, text, inputs=()):
    with write_output(path, inputs) as file:
        file.write(text.encode())


def test_an_output_replaces_only_an_earlier_output_that_is_unchanged(tmp_path):
    out, link = tmp_path / "new/out.csv", tmp_path / "link.csv"
    write(out, "first")
    write(out, "second")
    link.symlink_to(out)
    for name in (link, out.parent, f"{tmp_path}/**/o*.csv"):
        with pytest.raises(UserError, match="is also an input"):
            write(out, "third", inputs=[name])
    assert out.read_text() == "second"
    out.write_text("corrected by hand")
    for path in (out, link):
        with pytest.raises(UserError, match="would be lost"):
            write(path, "fourth")
    assert out.read_text() == "corrected by hand"


@pytest.mark.parametrize(
    ("mine", "arguments"),
    [
        ("out/demo.yaml", ["demo"]),
        ("out/tokenizer_config.json", ["tokenizer", "texts.txt"]),
        ("out/tokenizer/vocab.txt", ["prepare", "texts.txt", "--tokenizer=tokenizer"]),
        ("out/config.yaml", ["finetune", "model", "--train=a.csv", "--eval=a.csv"]),
        ("out/results.json", ["evaluate", "model", "--tasks=sst2"]),
    ],
)
def test_no_command_replaces_a_file_of_the_users(project, mine, arguments):
    Path("texts.txt").write_text("w5 w6\n")
    if "model" in arguments:
        flexbert.train(*QUICK, "max_duration=1ba", "run_name=model")
    write_files(Path(mine).parent, {mine: "mine"})
    assert "--out" in command(*arguments, "--out=out", code=2)
    assert contents_of("out") == {Path(mine): b"mine"}


def test_a_full_disk_is_a_message_whichever_library_meets_it(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FileError, match=r"Cannot write .*model: File too large. Make room") as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with atomic_folder(tmp_path / "model") as folder:
                save_file({"weight": torch.zeros(1000)}, folder / "model.safetensors")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.exit_code == 1 and not list(tmp_path.iterdir())


def test_a_file_in_place_of_a_folder_is_the_users_mistake(project):
    (project.folder / "notes").write_text("mine")
    with pytest.raises(FileError, match="notes is a file, not a folder") as raised:
        write_files(project.folder / "notes/deeper", {"a.txt": ""})
    assert raised.value.exit_code == 2
    project.start("save_folder=notes").failed(2, "notes is a file, not a folder")
    assert "notes is a file" in command("init", "notes", code=2)


def test_every_run_that_is_overwritten_is_kept_with_its_metrics(project):
    earlier = []
    for seed in (1, 2, 3):
        flexbert.train(*QUICK, "max_duration=2ba", f"seed={seed}", "save_overwrite=true")
        earlier += [(project.folder / "run" / name).read_bytes() for name in ("ep0-ba2-rank0.pt", "metrics.jsonl")]
    assert len(set(earlier)) == 6 and set(earlier) <= set(contents_of("run").values())

    flexbert.train(*QUICK, "max_duration=3ba", "run_name=other")
    folder, other = RunFolder(Path("run"), keep=1), Path("other/ep0-ba3-rank0.pt")
    with pytest.raises(UserError, match="run already holds checkpoints"):  # or rotation would remove them
        folder.set_aside_later_checkpoints(3, other, overwrite=False)
    folder.set_aside_later_checkpoints(3, other, overwrite=True)
    assert not project.checkpoints() and set(earlier) <= set(contents_of("run").values())


def test_a_remote_run_that_is_overwritten_is_kept_too(project):
    store = fsspec.filesystem("memory")
    for seed in (1, 2, 3):
        flexbert.train(*QUICK, "max_duration=1ba", f"seed={seed}", "save_overwrite=true", "save_folder=memory://kept")
    for name in ("ep0-ba1-rank0.pt", "metrics.jsonl"):
        assert len({store.cat(f"/kept/{folder}{name}") for folder in ("", "superseded/", "superseded/2/")}) == 3


@pytest.mark.parametrize("seed", range(20))
def test_damage_to_the_metrics_loses_only_the_lines_that_it_touches(tmp_path, seed):
    chance = random.Random(seed)
    lines = [json.dumps({"step": step, "text": "x" * chance.randrange(3000)}).encode() + b"\n" for step in range(1, 21)]
    content = bytearray(b"".join(lines))
    start = chance.randrange(len(content) - 4096)
    content[start : start + 4096] = chance.choice([bytes(4096), chance.randbytes(4096)])
    (tmp_path / "metrics.jsonl").write_bytes(content)
    intact = [step for step, line in enumerate(lines, start=1) if b"\n" + line in b"\n" + content]
    assert [record["step"] for record in read_backwards(tmp_path)] == intact[::-1]
    MetricsFile(tmp_path, last_step=15).append({"step": 16})
    assert [record["step"] for record in read_backwards(tmp_path)][::-1] == [s for s in intact if s <= 15] + [16]


def test_a_run_with_damaged_metrics_resumes_and_is_reported(project):
    flexbert.train(*QUICK, "max_duration=4ba")
    path = project.folder / "run/metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"step": 3, "tok', b'{"step": 3\0\0\0\0\0\0'))
    assert json.loads(command("status", "run", "--json"))["step"] == 4
    assert flexbert.train(*QUICK, "max_duration=5ba", "autoresume=true").step == 5
    assert json.loads(command("report", "run", "--json"))["scores"]["run"]["step"] == 5


def test_secrets_are_hidden_and_nothing_else_is(monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "from-the-environment")
    remember_secrets({}, {"loggers": {"mine": {"hf_token": "typed-in-the-file"}}})
    shown = {
        "--key from-the-environment": "--key ${oc.env:LAB_API_KEY}",
        "rejected typed-in-the-file": "rejected ***",
        "postgresql://ann:p@ss@db/runs": "postgresql://ann:***@db/runs",
        "https://ghp123@git.example/a": "https://***@git.example/a",
        "https://store/a?v=2&X-Amz-Signature=abc&part=1": "https://store/a?v=2&X-Amz-Signature=***&part=1",
    }
    assert redact(list(shown)) == list(shown.values())
    assert redact({"settings": {"api_key": "k", "password": None}}) == {
        "settings": {"api_key": "***", "password": None}
    }
    plain = {"mask_token": "[MASK]", "tokenizer_name": "bert", "remote": "hf://lab/model@v2/a", "key": "text"}
    plain |= {"load_path": "abfs://container@account/run", "tracking_uri": "http://host:5000/a@b"}
    assert redact(plain) == plain
    assert str(UserError("Cannot open ftp://ann:pw@host")) == "Cannot open ftp://ann:***@host"


@pytest.mark.parametrize(("logger", "is_private"), [({"api_key": "abc"}, True), ({"project": "abc"}, False)])
def test_a_written_config_is_private_if_it_has_a_secret(tmp_path, logger, is_private):
    (tmp_path / "plain").touch()
    path = save_config(tmp_path, {"loggers": {"mine": logger}})
    assert "abc" in path.read_text()
    assert path.stat().st_mode == (0o100600 if is_private else (tmp_path / "plain").stat().st_mode)


def test_no_secret_is_stored_or_shown_and_the_run_still_knows_itself(project, monkeypatch):
    @flexbert.register("callback", "notify")
    class Notify(flexbert.Callback):
        def __init__(self, url: str, token: str, login: str):
            self.given = [url, token, login]

        def on_start(self, run):
            seen.extend(self.given)
            logging.getLogger("flexbert.notify").info(f"Posting to {self.given}")

    seen = []
    monkeypatch.setenv("HOOK", "https://chat.example/hooks/secret-one")
    monkeypatch.setenv("TEXTS", str(project.folder / "data"))
    options = "{url: '${oc.env:HOOK}', token: secret-two, login: 'smtp://ann:secret-3@mail'}"
    settings = [*QUICK, "max_duration=1ba", f"callbacks.notify={options}", "data_local=${oc.env:TEXTS}"]
    flexbert.train(*settings)
    assert all("secret-" in each for each in seen) and len(seen) == 3
    assert not [path for path, content in contents_of("run").items() if b"secret-" in content]
    shown = command("inspect", "run")
    assert "${oc.env:HOOK}" in shown and str(project.folder / "data") in shown and "secret-" not in shown
    assert flexbert.train(*settings).step == 1 and len(seen) == 3  # it has finished


def test_a_run_saves_by_default_and_its_resolved_config_gives_the_same_run(project):
    Path("config.yaml").write_text(CONFIG.replace('save_folder: "{run_name}"', ""))
    flexbert.train(*QUICK, "max_duration=2ba", "save_folder=null")
    assert not list(project.folder.rglob("*.pt"))
    flexbert.train(*QUICK, "max_duration=2ba", "save_interval=1ba")
    assert project.checkpoints("checkpoints/run") == [2]
    flexbert.train("checkpoints/run/resolved-config.yaml", "save_folder=again")
    project.assert_identical("checkpoints/run", "again")


def test_a_requeued_job_that_cannot_see_its_checkpoints_does_not_start_over(project, monkeypatch):
    for attempt in (0, 1):
        Path(f"attempt{attempt}").mkdir()
    monkeypatch.setenv("FLEXBERT_ATTEMPT_DIR", "attempt0")
    flexbert.train(*QUICK, "max_duration=1ba")
    Path("run").rename("on-another-node")
    monkeypatch.setenv("FLEXBERT_ATTEMPT_DIR", "attempt1")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(UserError, match="that all nodes share"):
        flexbert.train(*QUICK, "max_duration=2ba")
