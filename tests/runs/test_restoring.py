"""The order in which a run looks for its start, and the options of a new stage."""

import shutil

import pytest

from tests.support.corpus import make_documents, write_dataset
from tests.support.project import Project

STAGE = ["run_name=stage", "load_path=run", "max_duration=8ba", "train_loader.batch_size_warmup_tokens=null"]
CONSTANT = ["scheduler.name=constant_with_warmup", "scheduler.t_warmup=0ba"]


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("first"))
    project.train("max_duration=6ba", "save_interval=2ba")
    return project.folder / "run"


@pytest.fixture
def project(project, first_stage):
    shutil.copytree(first_stage, project.folder / "run", symlinks=True)
    return project


def indices(project, steps, *overrides):
    return [document["index"] for step in steps for document in project.batch(step, *overrides)["documents"]]


def test_load_path_goes_on_with_the_clock_and_the_data(project):
    project.train(*STAGE, *CONSTANT)
    assert project.column("step", "stage") == [7, 8] and project.column("lr", "stage") == [3e-3, 3e-3]
    assert project.column("batch_digest", "stage")[0] == project.batch(7)["batch_digest"]


def test_a_new_stage_resets_once_and_not_at_each_restart(project):
    stage = [*STAGE, *CONSTANT, "reset_time=true", "restart_override=true", "optimizer.lr=1e-3", "autoresume=false"]
    project.train(*stage, "run_name=unbroken")
    project.train(*stage, "max_duration=4ba")
    assert "Resumed at step 4" in project.train(*stage, env={"SLURM_RESTART_COUNT": 1}).log
    project.assert_identical("stage", "unbroken")
    assert project.column("step", "stage") == list(range(1, 9)) and set(project.column("lr", "stage")) == {1e-3}
    assert indices(project, [1], *stage)[:8] == indices(project, range(7, 11))[:8]


def test_restart_override_gives_the_configs_decay(project):
    from flexbert.checkpoint.format import open_checkpoint

    project.train(*STAGE, "restart_override=true", "optimizer.lr=1e-3", "optimizer.weight_decay=1e-6")
    groups = open_checkpoint(project.folder / "stage").state["optimizers"]["StableAdamW"]["param_groups"]
    assert [(group["max_lr"], group["weight_decay"], group["step"]) for group in groups] == [
        (1e-3, 0, 8),
        (1e-3, 1e-6, 8),
    ]


def test_reset_data_false_goes_on_from_the_next_document_at_a_new_length(project):
    stage = [*STAGE, "reset_time=true", "reset_data=false", "max_seq_len=40"]
    project.train(*stage)
    assert indices(project, [1, 2], *stage)[:20] == indices(project, [7, 8, 9])[:20]
    assert project.column("batch_digest", "stage")[0] == project.batch(1, *stage)["batch_digest"]


def test_load_weights_only_starts_all_else_anew(project):
    project.train(*STAGE, "load_weights_only=true")
    assert project.column("step", "stage")[0] == 1
    assert project.column("loss", "stage")[0] < project.column("loss")[0] - 0.01


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("max_seq_len=16", ["max_seq_len was 32 and is now 16", "reset_data: false"]),
        ("train_loader.dataset.shuffle_seed=1", ["shuffle_seed was 9176 and is now 1", "reset_data: true"]),
        ("model.model_config.intermediate_size=8", ["does not fit the model", "mlp.Wi.weight is [48, 32]"]),
        ("optimizer.name=adamw", ["another optimizer.name", "load_weights_only"]),
        ("autoresume=false", ["has trained to step 6", "set autoresume: true"]),
    ],
)
def test_a_changed_setting_is_refused(project, override, phrases):
    project.start(override).failed(2, *phrases)
    assert project.checkpoints() == [2, 4, 6] and project.step() == 6


def test_changed_data_is_refused_on_all_ranks_until_reset_data_accepts_it(project):
    write_dataset(project.folder / "data/train", make_documents(120, seed=9))
    project.start(ranks=2).failed(2, "training data has changed", "reset_data: true")
    project.train("reset_data=true", "max_duration=8ba")
    project.train("reset_data=true", "max_duration=10ba")  # it does not restart the data again
    epochs = project.column("epoch")
    assert epochs[6] < epochs[5] and epochs[6:] == sorted(epochs[6:]) and len(epochs) == 10


def test_moved_data_is_the_same_data(project):
    shutil.copytree(project.folder / "data", project.folder / "moved", ignore=shutil.ignore_patterns("flexbert-index"))
    assert "Resumed at step 6" in project.train("data_local=moved", "max_duration=7ba").log


def test_save_overwrite_sets_later_checkpoints_aside_and_rotation_spares_load_path(project):
    settings = ["autoresume=false", "load_path=run/ep0-ba2-rank0.pt", "save_overwrite=true", "save_interval=1ba"]
    project.train(*settings, "max_duration=5ba", "save_num_checkpoints_to_keep=1")
    assert project.checkpoints() == [2, 5] and project.checkpoints("run/superseded") == [4, 6]
    assert project.column("step") == [1, 2, 3, 4, 5]


def test_a_checkpoint_past_the_end_is_not_taken_for_a_finished_run(project):
    project.start(*STAGE, "max_duration=5ba").failed(2, "already past max_duration", "reset_time")
