"""v1/ holds what version 0.1.0 wrote and what its runs went on to do; v2/ and v3/ what 0.2.0 and 0.3.0 added.

Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import flexbert
from flexbert.data.identity import Identity
from flexbert.data.provenance import stored_identity
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.inference.journal import Journal, read_entry
from flexbert.system.remote import Remote
from tests.support.jobs import Job
from tests.support.project import command

V1 = Path(__file__).with_name("v1")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_as_expected(run):
    for found, expected in zip(read_lines(run / "metrics.jsonl"), read_lines(run / "expected.jsonl"), strict=True):
        expected |= {key: pytest.approx(expected[key], rel=1e-4) for key in ("loss", "lr")}
        assert {key: found[key] for key in expected} == expected


@pytest.fixture
def v3(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1.with_name("v3"), tmp_path / "v3"))
    return Path.cwd()


@pytest.fixture
def v2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1.with_name("v2"), tmp_path / "v2"))
    return Path.cwd()


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return Path.cwd()


@pytest.mark.parametrize(
    ("config", "run", "ranks"), [("config", "run", 1), ("config", "run", 2), ("rescued", "rescued", 1)]
)
def test_a_version_1_run_resumes_on_the_same_batches(v1, config, run, ranks):
    Job(v1, [f"{config}.yaml"], ranks=ranks).succeeded()
    assert_as_expected(v1 / run)


@pytest.mark.parametrize("case", read_lines(V1 / "mixture.jsonl"), ids=lambda case: " ".join(case["arguments"]))
def test_a_mixture_has_the_order_of_version_1(v1, case):
    shown = json.loads(command("batch", "mixture.yaml", "--json", *case["arguments"]))
    assert shown["batch_digest"] == case["batch_digest"]


def test_version_1_prepared_data_passes_its_checksums_and_is_read_remotely_by_its_index(v1):
    found = json.loads(command("inspect", "prepared/train", "--verify", "--json"))
    first_text = Path("texts.txt").read_text().splitlines()[0]
    assert found["samples"]["0"] == f"[CLS] {first_text} [SEP]"

    files = RemoteShardFiles(Remote(f"file://{v1}/prepared/train"), v1 / "fetched", None, whole_shards=False)
    remote = NoStreamingDataset(files)
    assert files.by_pages and files.checksums is not None
    assert remote[7].tolist() == NoStreamingDataset(v1 / "prepared/train")[7].tolist()


def test_a_version_1_index_is_used_as_it_is(tmp_path):
    folder = shutil.copytree(V1 / "data/train", tmp_path / "train")

    def written():
        return {path: path.stat().st_mtime_ns for path in (folder / "flexbert-index").glob("*.*")}

    before = written()
    assert len(NoStreamingDataset(folder)) == 120
    assert before and written() == before


def test_a_version_1_model_folder_has_its_checkpoints_weights():
    saved, trained = flexbert.load_model(V1 / "model"), flexbert.load_model(V1 / "run")
    input_ids = torch.arange(5, 30)[None]
    torch.testing.assert_close(saved(input_ids).logits, trained(input_ids).logits, rtol=0, atol=0)


def test_version_1_prepared_data_is_not_prepared_again_and_gains_checksums_of_its_documents(v1):
    assert NoStreamingDataset(v1 / "prepared/train").files.checksums_path
    settings = json.loads(Path("prepared/prepared.json").read_text())["settings"]
    flags = [
        f"--{key.replace('_', '-')}={settings[key]}"
        for key in ("validation", "max_seq_len")
        if settings[key] is not None
    ]
    arguments = "prepare", "texts.txt", "--tokenizer", "tokenizer", "--out", "prepared", *flags
    assert "is already prepared" in command(*arguments, both=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_with_normuon_stages_spans_and_the_second_order_resumes_on_the_same_batches(v2, ranks):
    Job(v2, ["config.yaml"], ranks=ranks).succeeded()
    assert_as_expected(v2 / "run")


def test_stored_data_knows_its_tokenizer_its_inputs_and_its_documents(v2):
    arguments = "--tokenizer", "prepared/tokenizer", "--out", "prepared", "--validation", 0, "--drop-duplicates"
    assert "is already prepared" in command("prepare", "texts.txt", *arguments, both=True)
    dataset = NoStreamingDataset(v2 / "prepared/train")
    assert dataset.files.checksums_path and sum(map(len, dataset)) == 1064
    stored = Identity.from_json(stored_identity(dataset.files), "v2")
    assert stored == Identity.of(Tokenizer.from_file("prepared/tokenizer/tokenizer.json"))


def test_an_export_with_its_own_code_gives_the_answers_that_it_gave(v2):
    command("predict", "answerer", "questions.jsonl", "--out", "now.jsonl")
    for found, expected in zip(read_lines(v2 / "now.jsonl"), read_lines(v2 / "answers.jsonl"), strict=True):
        assert found == expected | {"probability": pytest.approx(expected["probability"], abs=1e-5)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_recipe_of_electra_stages_resumes_with_a_renamed_source_and_returns_to_a_bookmarked_one(v3, ranks):
    Job(v3, ["recipe.yaml", "stages=[first.yaml,second.yaml,third.yaml,fourth.yaml]"], ranks=ranks).succeeded()
    assert_as_expected(v3 / "runs/third")
    assert_as_expected(v3 / "runs/fourth")


def test_a_run_on_stored_pairs_resumes_in_the_third_order(v3):
    start = "model.pretrained_checkpoint=runs/fourth", "spike_guard.action=skip"
    Job(v3, ["embed.yaml", *start, "save_folder=embedding", "device=cpu", "autoresume=true"]).succeeded()
    assert_as_expected(v3 / "embedding")


def test_version_2_prepared_data_is_not_prepared_again(v3):
    arguments = "--tokenizer", "tokenizer", "--out", "web", "--validation", 0, "--max-seq-len", 24
    assert "is already prepared" in command("prepare", "web.txt", *arguments, both=True)


def test_an_embedder_with_qk_norm_gives_the_vectors_that_it_gave_and_that_its_journal_holds(v3):
    command("embed", "embedder", "texts.jsonl", "--out", "now.npy")
    expected = np.load("expected.npy")
    np.testing.assert_allclose(np.load("now.npy"), expected, atol=1e-5)
    (part,) = (path for path in Path(".vectors.npy.progress").iterdir() if path.is_dir())
    entries = sorted(Journal(part).entries().values())
    assert entries and all(entry.rows == 4 for entry in entries)
    for number, entry in enumerate(entries):
        stored = np.frombuffer(read_entry(entry)[-expected[:4].nbytes :], np.float32).reshape(4, -1)
        np.testing.assert_allclose(stored, expected[4 * number : 4 * number + 4], atol=1e-5)


def test_a_version_2_done_file_counts(v3):
    assert "33.3" in command("evaluate", "embedder", "--tasks", "mine", "--seeds", 1, "--out", "scores")
    assert not Path("scores/embedder/mine/seed1/log.txt").exists()
