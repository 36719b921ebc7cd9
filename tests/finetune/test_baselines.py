"""Encoders of transformers' own, and upstream's fine-tuning YAML."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import flexbert
from flexbert.config.load import load_benchmark_file, load_config
from flexbert.errors import UserError
from flexbert.experiments.benchmarks import TaskRun, upstream_plans
from tests.finetune.conftest import write_task
from tests.finetune.test_answers import questions, write_squad
from tests.finetune.test_evaluate import in_the_fork_server, write_splits  # noqa: F401
from tests.finetune.test_tasks import by_transformers, config_for, predictions
from tests.support import faults
from tests.support.project import command

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


def save_encoder(family, folder="baseline"):
    options = {"hidden_dim" if family == "distilbert" else "intermediate_size": 24, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **options))
    model.save_pretrained(folder)
    shutil.copytree("tokenizer", folder, dirs_exist_ok=True)
    return model


def finetune(source, *arguments, files=("train.jsonl", "eval.jsonl")):
    command("finetune", source, "--train", files[0], "--eval", files[1], "--out", "run", "--lr", 5e-3, *arguments)
    best = json.loads(Path("run/metrics.json").read_text())
    return best[best["metric"]]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", "pair"),
        ("distilbert", "token_classification"),
        ("roberta", "regression"),
        ("distilbert", "multiple_choice"),
        ("electra", "multi_label"),
    ],
)
def test_any_encoder_learns_and_its_export_predicts_the_same_in_transformers(project, family, kind):
    save_encoder(family)
    rows = write_task(project.folder, kind)
    assert finetune("baseline", "--epochs", 6, "--max-seq-len", 32) > 0.9
    command("export", "run", "out")
    expected = [by_transformers(kind, row) for row in rows[:8]]
    assert predictions("run")[:8] == (list(map(int, expected)) if kind == "pair" else expected)  # as labelled
    assert ("token_type_ids" in transformers.AutoTokenizer.from_pretrained("out")("w5")) == (family != "distilbert")


def test_it_answers_questions_and_starts_from_the_encoders_own_weights(project):
    model = save_encoder("bert")
    write_squad("train.json", questions(100, unanswerable=False))
    assert finetune("baseline", "--max-seq-len", 24, files=["train.json"] * 2) > 0.9
    unused = [each.get_input_embeddings().weight[60:] for each in (flexbert.load_model("run"), model)]
    torch.testing.assert_close(*unused, rtol=0.01, atol=0)
    command("export", "run", "out")


def test_an_hf_bert_run_is_fine_tuned_on_two_ranks_and_resumes_exactly(project):
    save_encoder("distilbert")
    config = yaml.safe_load(Path("config.yaml").read_text())
    config["model"] = {"name": "hf_bert", "pretrained_checkpoint": "baseline"}
    pretrained = flexbert.train(config, "max_duration=1ba", "run_name=pretrained", "train_loader.num_workers=0")
    unused = [
        each.distilbert.embeddings.position_embeddings.weight[60:]
        for each in (pretrained.model, save_encoder("distilbert"))
    ]
    torch.testing.assert_close(*unused)

    write_task(project.folder, "regression")
    config = partial(config_for, epochs=1, checkpoint="pretrained")
    project.train("save_interval=3ba", config=config("unbroken"), ranks=2)
    project.start("save_interval=3ba", config=config("run"), ranks=2, fault=partial(faults.die_in_save, 6)).wait()
    shutil.rmtree("pretrained")
    assert "Resumed at step 3" in project.train("save_interval=3ba", config=config("run"), ranks=2).log
    project.assert_identical("run", "unbroken")


def test_what_does_not_fit_is_refused(project):
    save_encoder("roberta")
    write_task(project.folder, "classification")
    arguments = ["--train", "train.jsonl", "--eval", "eval.jsonl", "--out", "run"]
    assert "takes 511 positions" in command("finetune", "baseline", *arguments, code=2)
    config = json.loads(Path("baseline/config.json").read_text()) | {"max_position_embeddings": 512}
    for change, message in (({"num_hidden_layers": 3}, "lacks roberta"), ({"model_type": "gpt2"}, "Name an encoder")):
        Path("baseline/config.json").write_text(json.dumps(config | change))
        assert message in command("finetune", "baseline", *arguments, "--max-seq-len", 32, code=2)


CLASSIFICATION = """
tokenizer_name: tokenizer
max_seq_len: 16
load_path:
model: {name: hf_bert, num_labels: 2, use_pretrained: true, pretrained_model_name: baseline}
train_loader: {split: train, tokenizer_name: "${tokenizer_name}", max_seq_len: "${max_seq_len}", shuffle: true,
  drop_last: true, num_workers: 0}
eval_loader: {split: validation, tokenizer_name: "${tokenizer_name}", max_seq_len: 16, shuffle: true, num_workers: 0}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.06dur, alpha_f: 0.02}
optimizer: {name: decoupled_adamw, lr: 5.0e-3, betas: [0.9, 0.98], eps: 1.0e-06, weight_decay: 1.0e-6}
max_duration: 4ep
eval_interval: 1ep
global_train_batch_size: 32
"""
BENCHMARKS = """
parallel: true
base_run_name: trial
default_seed: 19
precision: amp_bf16
tokenizer_name: tokenizer
model: {name: flex_bert, use_pretrained: true, pretrained_model_name: bert-base-uncased}
starting_checkpoint_load_path: latest-rank0.pt
local_pretrain_checkpoint_folder: run
save_finetune_checkpoint_prefix: ./tuned
save_finetune_checkpoint_folder: ${save_finetune_checkpoint_prefix}/${base_run_name}
callbacks: {lr_monitor: {}}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.06dur, alpha_f: 0.0}
tasks:
  mnli: {trainer_kwargs: {save_num_checkpoints_to_keep: 1}}
  rte: {seeds: [3, 5], trainer_kwargs: {save_num_checkpoints_to_keep: 0, max_duration: 2ba, batch_size: 4}}
"""


def test_upstreams_classification_file_runs_as_it_is(project, caplog):
    save_encoder("bert")
    Path("upstream.yaml").write_text(CLASSIFICATION)
    assert load_config("upstream.yaml").task.eval == {"default": ["dataset:nyu-mll/glue:qnli:validation"]}
    assert "trains on QNLI" in caplog.text
    write_task(project.folder, "classification")
    run = flexbert.train("upstream.yaml", "task.train=train.jsonl", "task.eval=eval.jsonl")
    assert run.metrics["metrics/eval/accuracy"] > 0.9 and run.config.task.max_seq_len == 16

    head = load_config("upstream.yaml", ["model.name=mosaic_bert", "load_path=a.pt"]).model
    assert (head.options["pooling_type"], head.options["head_class_act"], head.pretrained_source) == (
        "cls",
        "tanh",
        "a.pt",
    )


def test_upstreams_glue_file_runs_as_it_is(project, in_the_fork_server):  # noqa: F811
    flexbert.train("config.yaml", "max_duration=1ba", "train_loader.num_workers=0")
    Path("glue.yaml").write_text(BENCHMARKS)
    for task in ("mnli", "rte"):
        write_splits(project.folder / "sets", task)
    command("evaluate", "glue.yaml", "base_run_name=mine", "--data", "sets")
    rows = json.loads(Path("tuned/mine/results.json").read_text())
    assert [(row["task"], len(row["scores"])) for row in rows] == [("mnli", 1), ("mnli", 1), ("rte", 2)]
    (path,) = Path("tuned/mine").glob("*/rte/seed5/config.yaml")
    config = load_config(path)
    assert (config.optimizer.lr, config.global_train_batch_size, str(config.max_duration)) == (1e-5, 4, "2ba")
    assert config.model.pretrained_checkpoint.endswith("mnli/seed19/best-rank0.pt")

    with pytest.raises(UserError, match=r"flexbert evaluate glue\.yaml"):
        load_config("glue.yaml")
    with pytest.raises(UserError, match="Did you mean 'max_duration'"):
        load_benchmark_file(Path("glue.yaml"), ["tasks.rte.trainer_kwargs.max_duraton=1ep"])
    alone = load_benchmark_file(Path("glue.yaml"), [])
    del alone.tasks["mnli"]
    assert upstream_plans(alone, None)["rte"].warm_start is None
    assert (
        upstream_plans(alone, None)["rte"].config(TaskRun(Path("out"), None, 0, 3))["run_name"]
        == "trial_task=rte_seed=3"
    )
