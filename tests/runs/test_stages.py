"""Recipes of several stages. tests/runs/test_slurm.py has one under sbatch."""

import gc
import json
import os
import shutil
import signal
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.config.stages import load_stages
from flexbert.errors import UserError
from flexbert.training.trainer import Trainer
from tests.support import faults, recipe
from tests.support.models import save_small_modernbert
from tests.support.project import NO_DROPOUT, ROOT, Project, command, contents_of

TWO = "stages=[pretrain.yaml,extend.yaml]"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("recipe"))
        recipe.write(project := Project(folder))
        project.train(config="recipe.yaml")
    return folder


@pytest.fixture
def project(project, finished):
    shutil.copytree(finished, project.folder, symlinks=True, dirs_exist_ok=True)
    return project


def test_a_recipe_gives_what_its_stages_give_when_chained_by_hand(project):
    previous = []
    for stage in recipe.STAGES:
        flexbert.train(f"{stage}.yaml", f"save_folder=hand/{stage}", "device=cpu", *previous)
        project.assert_identical(f"hand/{stage}", f"runs/{stage}")
        previous = [f"load_path=hand/{stage}", "reset_time=true", "restart_override=true"]
        if stage == "decay":
            previous = ["model.pretrained_checkpoint=hand/decay"]
    assert project.column("lr", "runs/extend") == [1e-3] * 8
    recipe.assert_no_document_is_repeated(project)
    command("export", "runs/embed", "out")
    assert json.loads(Path("out/config.json").read_text())["global_rope_theta"] == 160000


def test_kills_within_and_between_stages_change_nothing(project):
    def start(fault):
        return project.start("save_folder=broken", config="recipe.yaml", fault=fault).wait()

    assert start(partial(faults.die_in_save, 8)).codes == [-9]  # the first stage's last save
    assert start(partial(faults.die_before_stage, "extend")).codes == [-9]
    assert start(partial(faults.die_in_save, 8)).codes == [-9]
    shutil.rmtree("broken/pretrain/.watch")
    for path in Path("broken/pretrain").glob("*.pt"):  # a restart needs nothing of a past stage
        path.unlink()
    assert "Resumed at step 4" in start(None).succeeded().log
    for stage in ("extend", "decay", "embed"):
        project.assert_identical(f"broken/{stage}", f"runs/{stage}")


@pytest.mark.gpu
def test_a_recipe_on_gpus_trains_on_the_batches_of_a_cpu_to_nearly_its_losses(project):
    stages = "stages=[pretrain.yaml,extend.yaml,embed.yaml]", "max_duration=2ba", NO_DROPOUT
    project.train(*stages, "save_folder=cpu", config="recipe.yaml")
    project.train(
        *stages, "save_folder=gpu", "device=gpu", config="recipe.yaml", ranks=min(2, torch.cuda.device_count())
    )
    for stage in ("pretrain", "extend", "embed"):
        assert project.column("batch_digest", f"gpu/{stage}") == project.column("batch_digest", f"cpu/{stage}")
        assert project.column("loss", f"gpu/{stage}") == pytest.approx(project.column("loss", f"cpu/{stage}"), rel=0.03)


def signal_after_the_last_save():
    fit = Trainer.fit

    def fit_and_signal(self, eval_first):
        fit(self, eval_first)
        if faults.rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.1)

    Trainer.fit = fit_and_signal


def test_a_request_to_stop_at_a_stages_end_stops_all_ranks_before_the_next(project):
    job = project.start(TWO, "save_folder=new", config="recipe.yaml", ranks=2, fault=signal_after_the_last_save)
    job.failed(3, "stopped before stage extend")
    found = json.loads(command("status", "recipe.yaml", "save_folder=new", "--json"))
    assert [each["state"] for each in found.values()] == ["finished", "stopped", "waiting", "waiting"]


def test_a_callback_that_stops_a_stage_stops_the_recipe_and_a_stage_frees_its_model(project):
    models = []

    class StopInTheSecond(flexbert.Callback):
        def on_start(self, run):
            assert not any(model() for model in models)
            models.append(weakref.ref(run.model))

        def after_step(self, run):
            if len(models) == 2:
                run.stop()

    gc.disable()  # so that only the recipe's own collection can free it
    try:
        run = flexbert.train("recipe.yaml", "save_folder=new", callbacks=[StopInTheSecond()])
    finally:
        gc.enable()
    assert (run.folder.name, run.step, run.is_finished) == ("extend", 1, False) and not Path("new/decay").exists()


def test_plan_and_batch_foresee_every_stage_exactly(project):
    plan = json.loads(command("plan", "recipe.yaml", "save_folder=new", "--tokens-per-second=1000", "--json"))
    for stage, found in plan["stages"].items():
        last = project.metrics(f"runs/{stage}")[-1]
        assert (found["steps"], found["tokens"]) == (last["step"], last["tokens"])
    assert list(plan["stages"]) == list(recipe.STAGES)
    assert plan["tokens"] == sum(each["tokens"] for each in plan["stages"].values())
    assert plan["stages"]["extend"]["tokens_per_second"] < plan["stages"]["pretrain"]["tokens_per_second"] == 1000
    assert plan["hours"] == pytest.approx(sum(each["hours"] for each in plan["stages"].values()))
    assert (
        recipe.batch("decay", 3, "save_folder=new")["batch_digest"] == project.column("batch_digest", "runs/decay")[2]
    )
    assert "Stage embed" in command("doctor", "recipe.yaml", "save_folder=new")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("stages.embed.train_loader.dataset.local=nowhere", "nowhere"),
        ("stages.decay.model.model_config.intermediate_size=8", "does not fit the model"),
        ("stages.embed.model.model_config.hidden_size=16", "does not fit the model"),
        ("stages.decay.model.model_config.num_attention_heads=4", "compute something else"),
        ("stages.embed.model.model_config.num_attention_heads=4", "compute something else"),
        ("stages.decay.model.model_config.rotary_emb_base=10000", "would go back to 10000"),
        ("stages.decay.max_seq_len=256", "longest document"),
        ("stages.decay.objective={name: masked_lm, teacher: {path: gone.pt}}", "gone.pt"),
    ],
)
def test_a_mistake_in_a_later_stage_shows_before_the_first_begins(project, override, phrase):
    arguments = "recipe.yaml", "save_folder=new", override
    with pytest.raises(UserError) as error:
        flexbert.train(*arguments)
    for said in (str(error.value), *(command(name, *arguments, code=2, both=True) for name in ("plan", "doctor"))):
        assert phrase in said and (f"Stage {override.split('.')[1]}" in said or "teacher" in override)
    assert not list(Path("new").rglob("*.pt"))


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("stages.pretrain.optimizer.lr=1e-4", "optimizer.lr was 0.003"),
        ("stages.extend.max_duration=12ba", "stage embed has begun"),
        ("stages=[pretrain.yaml,extend.yaml,embed.yaml]", "other weights"),
    ],
)
def test_a_change_to_a_past_stage_is_refused(project, override, phrase):
    before = contents_of("runs")
    assert flexbert.train("recipe.yaml").is_finished
    with pytest.raises(UserError, match=phrase):
        flexbert.train("recipe.yaml", override)
    assert contents_of("runs") == before


def test_a_finished_recipe_may_be_moved_or_kept_remotely_without_its_old_checkpoints(project):
    shutil.move("runs", "moved")
    assert flexbert.train("recipe.yaml", "save_folder=moved").is_finished

    remote = "recipe.yaml", TWO, f"save_folder=file://{project.folder}/store", "max_duration=2ba"
    flexbert.train(*remote)
    shutil.rmtree("checkpoints")
    for path in Path("store/pretrain").glob("*.pt"):
        path.unlink()
    assert flexbert.train(*remote).is_finished


def test_the_advice_after_a_divergence_changes_only_that_stage(project):
    settings = [TWO, "save_folder=new", "stages.extend.max_duration=12ba"]
    shutil.copytree("runs/pretrain", "new/pretrain", symlinks=True)
    log = project.start(*settings, config="recipe.yaml", fault=partial(faults.plant, nans={10})).failed(6).log
    project.train(*settings, *log.split("learning rate, add: ")[1].splitlines()[0].split(), config="recipe.yaml")
    assert project.column("lr", "new/extend-lower-lr") == [2.5e-4] * 4 and project.step("new/extend-lower-lr") == 12
    project.assert_identical("new/pretrain", "runs/pretrain")


def test_a_stage_that_names_only_its_changes_to_the_model_inherits_the_rest(project):
    text = Path("config.yaml").read_text()
    rest = text[text.index("train_loader:") :] + "max_seq_len: 32\ndata_local: long\n"
    Path("bare.yaml").write_text(rest + "model: {model_config: {rotary_emb_base: 20000}}")
    run = flexbert.train("recipe.yaml", "stages=[pretrain.yaml,bare.yaml]", "stages.bare.max_duration=2ba")
    assert (run.model.config.hidden_size, run.model.config.rotary_emb_base) == (32, 20000)

    save_small_modernbert(project.folder / "published")
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    Path("theirs.yaml").write_text(
        rest + "model: {name: hf_bert, pretrained_model_name: published, use_pretrained: true}"
    )
    Path("bare.yaml").write_text(rest)
    run = flexbert.train("recipe.yaml", "stages=[theirs.yaml,bare.yaml]", "save_folder=new", "max_duration=2ba")
    assert type(run.model).__name__ == "ModernBertForMaskedLM"


def test_a_secret_in_a_variable_is_stored_nowhere(project):
    Path("recipe.yaml").write_text("stages: [pretrain.yaml]\napi_key: swordfish42\nrun_name: a\nsave_folder: new")
    flexbert.train("recipe.yaml", "loggers.tensorboard.log_dir=tb-${api_key}", "max_duration=2ba")
    assert not any(b"swordfish42" in content for content in contents_of("new").values())


def test_a_stage_that_was_deleted_is_not_passed_over(project):
    shutil.rmtree("runs/extend")
    with pytest.raises(UserError, match="Stage extend: It has not reached"):
        flexbert.train("recipe.yaml")


def test_other_optimizers_sizes_objectives_and_tasks_follow_each_other_and_the_data_goes_on(project):
    files = {
        "muon": "extends: pretrain.yaml\noptimizer: {name: muon, weight_decay: 0}",
        "wide": "extends: muon.yaml\ninit_from_checkpoint: {checkpoint_load_path: x}\n"
        "model: {model_config: {hidden_size: 48}}",
        "more": "extends: wide.yaml",
        "electra": "extends: more.yaml\nobjective: {name: electra}",
        "tune": "task: {train: labels.jsonl, max_seq_len: 16}\noptimizer: {name: adamw, lr: 1e-3}\n"
        "scheduler: {name: constant_with_warmup, t_warmup: 0ba}\nglobal_train_batch_size: 8\nmax_duration: 1ep",
        "again": "extends: more.yaml",
    }
    for name, text in files.items():
        Path(f"{name}.yaml").write_text(text)
    rows = [{"text": f"w{number} w{number + 1}", "label": "ab"[number % 2]} for number in range(5, 45)]
    Path("labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"stages=[pretrain.yaml,{'.yaml,'.join(files)}.yaml]", "save_folder=new", "max_duration=2ba"]
    run = flexbert.train("recipe.yaml", *settings)

    assert run.model.config.hidden_size == 48 and run.folder.name == "again"
    digests = [each for name in ["pretrain", *files][:4] for each in project.column("batch_digest", f"new/{name}")]
    assert digests == project.column("batch_digest", "runs/pretrain")
    assert project.column("batch_digest", "new/electra")[0] == recipe.batch("pretrain", 9)["batch_digest"]
    assert project.column("batch_digest", "new/again")[0] == recipe.batch("pretrain", 11)["batch_digest"]
    steps = {
        name: next(iter(open_checkpoint(Path("new", name)).state["optimizers"].values()))["param_groups"][0]["step"]
        for name in ("muon", "wide", "more")
    }
    assert steps == {"muon": 2, "wide": 2, "more": 4}
    weights = [project.weights(f"new/{name}")["bert.encoder.layers.1.mlp.Wo.weight"] for name in ("more", "tune")]
    torch.testing.assert_close(*weights, atol=0.02, rtol=0)


def test_status_report_and_index_take_a_recipe(project):
    shutil.rmtree("runs/embed")
    said = command("status", "recipe.yaml")
    assert said.count("finished") == 4 and "waiting" in said and "runs/decay/ep0-ba6-rank0.pt" in said
    report = json.loads(command("report", "recipe.yaml", "--json"))
    assert list(report["scores"]) == ["pretrain", "extend", "decay"] and Path(report["picture"]).is_file()
    assert "pairs/train: 40 documents" in command("index", "recipe.yaml", "--workers=1")
    assert "is a recipe" in command("sweep", "recipe.yaml", "seed=1,2", code=2)
    assert "--stage with one of: pretrain, extend" in command("batch", "recipe.yaml", "--step=1", code=2)


def folders(*overrides, text="stages: [pretrain.yaml, extend.yaml]"):
    Path("recipe.yaml").write_text(text)
    return [(each.config.run_name, each.config.save_folder) for each in load_stages("recipe.yaml", overrides)]


def test_each_stage_has_its_own_folder_and_settings(project):
    assert folders() == [("run", "run"), ("run-extend", "run-extend")]
    assert folders("run_name=a") == [("a-pretrain", "a-pretrain"), ("a-extend", "a-extend")]
    assert folders("run_name=a", "save_folder=x/{run_name}/")[1] == ("a-extend", "x/a/extend")
    assert folders(text="stages: [pretrain.yaml]\nroot: /r\nsave_folder: ${root}/s") == [("run", "/r/s/pretrain")]
    assert folders("save_folder=s") == [("run", "s/pretrain"), ("run-extend", "s/extend")]  # trackers go by the name

    Path("recipe.yaml").write_text("stages: [pretrain.yaml, embed.yaml]\nseed: 1\noptimizer: {eps: 1e-3}")
    changes = ["stages.embed.seed=3", "seed=2", "data_local=elsewhere", "load_path=first", "reset_data=true"]
    first, second = (each.config for each in load_stages("recipe.yaml", changes))
    assert (first.seed, second.seed, first.optimizer.eps, second.optimizer.eps) == (2, 3, 1e-3, 1e-3)
    assert (first.train_loader.dataset.local, second.train_loader.dataset.local) == ("elsewhere", "pairs")
    assert (first.load_path, second.load_path, second.reset_data) == ("first", None, None)
    assert all(each.config.reset_data for each in load_stages("recipe.yaml", ["reset_data=true"]))
    assert second.command("batch").startswith("flexbert batch recipe.yaml --stage embed stages.embed.seed=3")


@pytest.mark.parametrize(
    ("text", "overrides", "phrase"),
    [
        ("stages:", [], "must list config files"),
        ("stages: pretrain.yaml", [], "must list config files"),
        ("stages: [{seed: 1}]", [], "must list config files"),
        ("stages: [pretrain.yaml, gone.yaml]", [], "no stage file gone.yaml"),
        ("stages: [pretrain.yaml, pretrain.yaml]", [], "two stages named pretrain"),
        ("stages: [recipe.yaml]", [], "itself a recipe"),
        ("stage: [pretrain.yaml]", [], "Did you mean 'stages'"),
        ("stages: [pretrain.yaml, extend.yaml]\nmax_duraton: 1ba", [], "Did you mean 'max_duration'"),
        ("stages: [pretrain.yaml, extend.yaml]", ["stages.extnd.seed=1"], "one of: pretrain, extend"),
        ("stages: [pretrain.yaml, extend.yaml]", ["stages.extend.save_folder=./run"], "both save to"),
        ("stages: [pretrain.yaml, extend.yaml]", ["save_folder=null"], "Give it a folder"),
        ("stages: [pretrain.yaml, extend.yaml]", ["learning_rate=1"], "uses 'learning_rate'"),
        (
            "stages: [pretrain.yaml, extend.yaml]",
            ["stages.extend.objective={name: masked_lm, teacher: {path: x, copy_layers: true}}"],
            "not from teacher.copy_layers",
        ),
        ("stages: [pretrain.yaml, extend.yaml]", ["autoresume=false"], "always goes on"),
        ("stages: [pretrain.yaml, extend.yaml]", ["stages.extend.device=gpu"], "different devices"),
    ],
)
def test_a_mistake_in_a_recipe_names_its_fix(project, text, overrides, phrase):
    with pytest.raises(UserError, match=phrase):
        folders(*overrides, text=text)


def test_the_published_recipes_chain_their_stages():
    base, large = (load_stages(ROOT / f"yamls/modernbert/{size}.yaml") for size in ("base", "large"))
    assert [each.config.load_path for each in base] == [None, *(each.config.save_folder for each in base[:2])]
    assert large[1].config.init_from_checkpoint.source == base[0].config.save_folder
    assert large[2].config.load_path == large[1].config.save_folder


@pytest.mark.parametrize(("tokens", "budget"), [(None, 2019e9), ("20B", 20e9), ("3e6", 3e6), ("4T", 4e12)])
def test_init_writes_a_whole_recipe_for_a_budget(tmp_path, tokens, budget):
    command("init", tmp_path, "--template=retriever", *(["--tokens", tokens] if tokens else []))
    configs = [stage.config for stage in load_stages(tmp_path / "recipe.yaml")]
    assert [each.max_duration.value / budget for each in configs[:3]] == pytest.approx(
        [1719 / 2019, 250 / 2019, 50 / 2019], rel=1e-4
    )
    assert configs[0].scheduler.t_warmup.value == pytest.approx(budget * 3 / 2019, rel=1e-3)
    assert configs[0].global_train_batch_size == round(4608 * min(1, budget / 2019e9) ** 0.5)
    assert configs[3].model.pretrained_checkpoint == configs[2].save_folder and configs[3].max_duration.unit == "ep"
    assert configs[4].model.pretrained_checkpoint == configs[3].save_folder


@pytest.mark.parametrize("tokens", ["20", "lots", "1e99", "20 GB", "-5B"])
def test_init_refuses_a_budget_that_it_cannot_read(tmp_path, tokens):
    assert "such as 20B" in command("init", tmp_path / "new", f"--tokens={tokens}", code=2)
    assert not (tmp_path / "new").exists()
