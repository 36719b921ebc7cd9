"""A setting is applied or refused, and a run that cannot work is refused before its first step."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.config.changes import changes_between, flatten
from flexbert.config.duration import Duration
from flexbert.config.load import load_config
from flexbert.config.run import RunConfig
from flexbert.convert.stored import weights_digest
from flexbert.errors import FlexBertError, UserError
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import Project, command, contents_of

QUICK = ["train_loader.num_workers=0", "device_train_microbatch_size=8", "allow=[]", "max_duration=6ba"]
QUICK += ["train_loader.batch_size_warmup_min_size=null", "train_loader.batch_size_warmup_tokens=null"]
DATASET = "train_loader.dataset"
STREAMS = f"{DATASET}.streams={{a: {{local: a, split: train}}, b: {{local: b, split: train}}}}"


def train(*overrides, **options):
    return flexbert.train("config.yaml", *QUICK, *overrides, **options)


def refusal(*overrides):
    """`train` and `plan` give the same one, and change nothing."""
    before = contents_of("run")
    with pytest.raises(UserError) as error:
        train(*overrides)
    assert str(error.value) in command("plan", "config.yaml", *QUICK, *overrides, code=2)
    assert contents_of("run") == before
    return str(error.value)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (f"{DATASET}.mlm_probability=0", "mlm_probability is so low"),
        ("eval_loader.dataset.mlm_probability=1e-9", "eval_loader.dataset.mlm_probability"),
        (f"{DATASET}.schedule=[{{at:_300tok,mlm_probability:_0}}]", "mlm_probability is so low"),
        (f"{DATASET}.mask_replace_prob=0 {DATASET}.random_replace_prob=0", "shows every target as it is"),
        ("max_duration=1ba scheduler.t_warmup=1ba", "would learn nothing"),
        ("scheduler.t_warmup=5000tok", "scheduler.t_warmup is 5000tok, but the run ends after 6 steps"),
        ("scheduler.t_decay=9ba", "scheduler.t_decay is 9ba"),
        ("scheduler.t_max=3ba", "ends at max_duration"),
        ("scheduler.drops=[{at:_6ba,factor:_0.5}]", "scheduler.drops.0.at is 6ba"),
        ("objective.name=masked_lm objective.causal_until=1ep", "objective.causal_until is 1ep"),
        ("optimizer.freeze={roles:_[matrix],until:_1dur}", "optimizer.freeze.0.until"),
        ("train_loader.batch_size_warmup_min_size=2 train_loader.batch_size_warmup_tokens=9000tok", "its full size"),
        (f"{DATASET}.schedule=[{{at:_9000tok,mlm_probability:_0.1}}]", "before that change"),
        ("algorithms.rope_schedule={}", "rope_schedule.warmup_tokens"),
        ("algorithms.ema={half_life:_3ba}", "would still be 25% the weights that it started from"),
        ("algorithms.ema={smoothing:_0.999,ema_start:_0.5dur}", "algorithms.ema.smoothing"),
        ("optimizer.weight_decay=0.01", "AdamW's 0.01 is 3e-05 here"),
        ("optimizer.groups.head.weight_decay=0.5", "optimizer.groups.head.weight_decay"),
        ("optimizer.name=adamw optimizer.weight_decay=100", "takes 30% off"),
        (f"{DATASET}.streams.a.local=data/validation {DATASET}.split=null data_local=long", "local is long"),
        ("model.model_config.hidden_size=128000 model.model_config.num_hidden_layers=999", "memory cannot hold"),
        ("learning_rate=0.1", "overriding it would change nothing"),
        ("save_interval=5000", "Write 5000ba for steps"),
    ],
)
def test_a_run_that_cannot_work_is_refused(project, overrides, phrase):
    assert phrase in refusal(*(each.replace(":_", ": ") for each in overrides.split()))


def test_a_trial_of_a_few_steps_may_end_within_the_files_warmup(project, caplog):
    config = Path("config.yaml")
    config.write_text(config.read_text().replace("t_warmup: 2ba", "t_warmup: 500ba"))
    assert "scheduler.t_warmup is 500ba" in refusal("max_duration=101ba")
    assert train().step == 6 and "a trial, which ends too soon for scheduler.t_warmup" in caplog.text


def test_doctor_and_sweep_refuse_it_too_and_the_advice_accepts_it(project):
    settings = ["scheduler.t_warmup=50ba", "optimizer.weight_decay=0.002"]
    message = refusal(*settings)
    assert message in command("doctor", "config.yaml", *QUICK, *settings, code=2, both=True)
    assert message in command("sweep", "config.yaml", *QUICK, *settings, "seed=1,2", code=2)
    assert train(*settings, re.search(r"add '(.*)'", message)[1]).step == 6


def test_a_run_of_one_step_learns(project):
    settings = ["max_duration=5sp", "scheduler={name: constant_with_warmup, t_warmup: 0.5dur}"]
    assert train(*settings).metrics["lr"] == 3e-3 and train(*settings).step == 1


def test_another_rate_is_refused_or_applied_from_load_path_and_at_a_resume(project):
    longer = ["max_duration=9ba", "scheduler.t_decay=0ba"]
    train()
    for place in (["run_name=next", "load_path=run"], []):
        assert "optimizer.lr was 0.003 and is now 0.01. Set restart_override" in refusal(
            *longer, *place, "optimizer.lr=0.01"
        )
    grid = ["load_path=run", "optimizer.lr=1e-3,1e-2"]
    assert "restart_override" in command("sweep", "config.yaml", *QUICK[:3], *QUICK[4:], *longer, *grid, code=2)
    assert train(*longer, "optimizer.lr=0.01", "restart_override=true").metrics["lr"] == 0.01
    assert train(*longer, "max_duration=10ba", "optimizer.lr=0.02", "restart_override=true").metrics["lr"] == 0.02


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ("load_path=run reset_time=true max_duration=3ba", "Nothing was trained"),
        ("load_path=run reset_time=true max_duration=30ba", "reset_time was False and is now True. That applies only"),
        ("load_path=run/ep0-ba4-rank0.pt max_duration=30ba", "now starts it from run/ep0-ba4-rank0.pt"),
        ("load_path=run autoresume=false max_duration=5ba", "max_duration was 6ba and is now 5ba"),
        ("autoresume=false max_duration=30ba", "set autoresume: true"),
        ("load_path=run run_name=next reset_time=true max_seq_len=512", "the longest document has"),
        ("load_path=run run_name=next reset_time=true model.model_config.num_attention_heads=4", "goes from 2 to 4"),
    ],
)
def test_a_second_stage_that_would_not_happen_is_refused(project, overrides, phrase):
    train()
    assert phrase in refusal(*overrides.split())


def test_what_has_happened_stays_so_when_a_run_is_extended(project):
    settings = ["objective={name: masked_lm, causal_until: 0.5dur}", "scheduler={t_warmup: 0.4dur, t_decay: 0ba}"]
    settings += ["optimizer.freeze={roles: [matrix], until: 0.7dur}", "model.disable_train_metrics=false"]
    for steps in (6, 14, 16, 16):
        config = train(*settings, f"max_duration={steps}ba").config.to_dict()
    assert ["metrics/train/accuracy" in each for each in project.metrics()] == [True] * 3 + [False] * 13
    assert project.column("lr")[2:] == [3e-3] * 14
    assert open_checkpoint(Path("run")).config == config and config["optimizer"]["freeze"][0]["until"] == "4ba"


@pytest.mark.parametrize("order_version", [1, 2])
def test_a_new_stage_goes_on_in_each_source_that_it_shares(project, order_version):
    for seed, name in enumerate("abc"):
        write_dataset(project.folder / name / "train", make_documents(400, seed))
    first = [STREAMS, "data_local=null", f"{DATASET}.order_version={order_version}", "eval_interval=0"]
    stage = [*first, "run_name=next", "load_path=run", "reset_time=true", f"{DATASET}.streams.b.local=c"]
    stage += ["max_seq_len=24"]

    def documents(steps, *overrides, source):
        batches = (project.batch(step, *QUICK, *overrides)["documents"] for step in steps)
        return [each["index"] for batch in batches for each in batch if each["source"] == source]

    train(*first)
    train(*stage, "max_duration=2ba")
    train(*stage)
    assert documents(range(1, 7), *stage, source="a")[:12] == documents(range(7, 13), *first, source="a")[:12]
    alone = [*stage, "run_name=alone", "load_path=null"]
    assert documents(range(1, 7), *stage, source="b")[:12] == documents(range(1, 7), *alone, source="b")[:12]
    again = [*stage, "run_name=again", "reset_data=true"]
    assert documents(range(1, 7), *again, source="a")[:12] == documents(range(1, 7), *first, source="a")[:12]
    assert project.column("batch_digest", "next")[3] == project.batch(4, *QUICK, *stage)["batch_digest"]


@pytest.mark.parametrize(("factor", "cause"), [(float("nan"), "weights are not finite"), (1e3, "times larger")])
def test_a_run_whose_last_update_ruins_it_does_not_finish(project, factor, cause):
    class Ruin(flexbert.Callback):
        def after_step(self, run):
            next(run.model.parameters()).data.mul_(factor if run.step >= 6 else 1)

    for action in ("warn", "auto"):
        with pytest.raises(FlexBertError, match=cause) as error:
            train(f"spike_guard.action={action}", callbacks=[Ruin()])
        assert error.value.exit_code == 6 and max(project.checkpoints()) == 4


# A property of every key.

BASE = [
    *QUICK,
    "allow=[short_run]",
    "model.model_config.num_hidden_layers=2",
    "scheduler={t_warmup: 5ba, t_decay: 2ba}",
    "train_loader.batch_size_warmup_global_min_size=4",
    "train_loader.batch_size_warmup_tokens=500tok",
    "algorithms={gradient_clipping: {clipping_type: norm, clipping_threshold: 1}, ema: {half_life: 2ba}}",
    "eval_interval=2ba",
    "save_interval=3ba",
    "max_duration=8ba",
]
STARTS = {"new": [], "load_path": ["load_path=begun"], "resume": []}
NO_EFFECT = {  # the keys that change nothing in the run that BASE gives, by the reason
    "for GPUs or speed": r"precision|(residual|reduce)_dtype|compile_model|kernels|fa2$|deterministic|cuda_graphs",
    "upstream's, with no effect there": r"head_pred_dropout|loss_function|ignore_index|streaming",
    "for other heads": r"num_labels|target_(mean|std)|pooling_type|head_class_",
    "for other models": r"allow_embedding_resizing|max_position_embeddings|num_initial_layers|init_cutoff_factor",
    "the same with two layers": r"global_attn_every_n_layers|local_attn_rotary_emb_base",
    "for mixtures": r"temperature|one_source_a_step",
    "for another schedule": r"scheduler\.(t_cosine|t_cooldown|alpha_s|\w+_schedule)",
    "for spikes": r"spike_guard",
    "the same on this data": r"\.masking$|eval_subset_num_batches",
    "allows a change to the optimizer": r"restart_override",
}
NO_EFFECT_AT = {"new": r"load_weights_only|reset_time", "load_path": r"model_config\.init_", "resume": r"eval_first"}


def other_values(config):
    """For each key that holds a switch, a number, a duration or one of some names: other values that it can take."""
    schema = RunConfig.model_json_schema()
    names = {}
    for section in (schema, *schema["$defs"].values(), flexbert.FlexBertConfig.model_json_schema()):
        for key, field in section.get("properties", {}).items():
            names.setdefault(key, set()).update(*(each.get("enum", []) for each in (field, *field.get("anyOf", []))))
    settings = config.to_dict()
    settings["model"]["model_config"] = config.model.architecture.to_dict()
    for key, value in flatten(settings).items():
        choices = sorted(names.get(key.split(".")[-1], set()) - {value}, key=str) if isinstance(value, str) else []
        if isinstance(value, bool):
            yield key, [not value]
        elif isinstance(value, int | float):
            yield key, [2 * value if value > 0 else 2] if isinstance(value, int) else [value / 2 or 0.25]
        elif re.fullmatch(r"[\d.]+(ba|dur|tok)", str(value)):
            yield key, [f"{int(Duration.parse(value).value) + 4}ba"]
        elif choices:
            yield key, choices


def outcome(start, name, *overrides):
    """All that the run computed."""
    if start == "resume":
        shutil.copytree("begun", name, symlinks=True)
    flexbert.train("config.yaml", *BASE, *STARTS[start], f"save_folder={name}", *overrides)
    records = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    numbers = [{key: each[key] for key in each if not re.search("seconds?$|^time$", key)} for each in records]
    return numbers, weights_digest(open_checkpoint(Path(name)).weights)


@pytest.mark.parametrize("start", STARTS)
def test_a_changed_key_takes_effect_or_is_refused_or_is_declared_to_have_none(tmp_path, monkeypatch, start):
    """It tries a seeded sample of the keys. FLEXBERT_KEYS=REGEX tries all that match."""
    monkeypatch.chdir(Project(tmp_path).folder)

    class Pause(flexbert.Callback):
        def after_step(self, run):
            run.stop_requested = run.step == 3

    flexbert.train("config.yaml", *BASE, "save_folder=begun", callbacks=[Pause()])
    config, draw = load_config("config.yaml", BASE), random.Random(start)
    changes = [(key, draw.choice(values)) for key, values in other_values(config)]
    changes = [
        (key, value) for key, value in changes if key not in ("device", "model.use_pretrained")
    ]  # need a GPU, the hub
    wanted = os.environ.get("FLEXBERT_KEYS")
    changes = [each for each in changes if re.search(wanted, each[0])] if wanted else draw.sample(changes, 8)
    unchanged, ignored = outcome(start, "unchanged"), []
    for number, (key, value) in enumerate(changes):
        try:
            found = outcome(start, f"run{number}", f"{key}={value}")
        except UserError:
            continue
        shown = flatten(json.loads(command("inspect", f"run{number}", "--json"))["config"])
        assert shown[key] == value, key
        is_declared = not changes_between({key: None}, {key: value})  # it is about speed, logging or saving
        is_declared |= any(re.search(keys, key) for keys in (*NO_EFFECT.values(), NO_EFFECT_AT[start]))
        if found == unchanged and not is_declared:
            ignored.append(f"{key}={value}")
    assert not ignored, " ".join(ignored)
