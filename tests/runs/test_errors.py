"""Each fault is a clear error on all ranks, with no hang, and leaves the last good checkpoint."""

from functools import partial

import pytest

from flexbert.checkpoint.format import open_checkpoint
from tests.support import faults
from tests.support.corpus import make_documents, write_dataset, write_tokenizer


def test_empty_data(project):
    write_dataset(project.folder / "data/train", [])
    project.start(ranks=2).failed(2, "data/train is empty")


def test_a_truncated_shard(project):
    shard = project.folder / "data/train/shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-2])
    project.start(ranks=2).failed(2, "shard.00001.mds", "truncated")


def test_a_mistyped_key(project):
    project.start("save_intervall=5ba", ranks=2).failed(2, "Did you mean 'save_interval'?")


def test_a_token_past_the_vocabulary(project):
    project.documents[100][1] = 5000
    write_dataset(project.folder / "data/train", project.documents)
    job = project.start("train_loader.dataset.shuffle=false", ranks=3)
    job.failed(2, "shard.00001.mds, sample", "token id 5000", "96 tokens")
    assert open_checkpoint(project.folder / "run/latest-rank0.pt", verify=True).step == 8


def test_a_token_past_the_vocabulary_in_the_evaluation_data(project):
    write_dataset(project.folder / "data/validation", [*make_documents(5), [2, 96, 3]])
    project.start("eval_interval=2ba", ranks=2).failed(2, "validation/shard.00000.mds, sample 5")


def test_a_full_disk_at_a_save(project):
    project.start(ranks=2, fault=partial(faults.before_step, 6, faults.fill_the_disk)).failed(
        1, "Cannot save run/ep0-ba8-rank0.pt", "Make room"
    )
    assert open_checkpoint(project.folder / "run/latest-rank0.pt", verify=True).step == 4
    assert project.checkpoints() == [4] and not list(project.folder.glob("run/.*.partial"))
    assert "Resumed at step 4" in project.train("max_duration=8ba").log


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("model.tokenizer_name=./nowhere/at/all", "Cannot load the tokenizer"),
        ("model.tokenizer_name=larger", "allow_embedding_resizing"),
        ("load_path=nothing.pt", "no checkpoint at nothing.pt"),
    ],
)
def test_other_mistakes_end_the_run_before_the_model_is_built(project, override, phrase):
    write_tokenizer(project.folder / "larger", size=200)
    assert "Building the model" not in project.start(override).failed(2, phrase).log
