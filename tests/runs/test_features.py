"""Other model families, optimizers, algorithms and options, each across a restart."""

import json
import signal
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.checkpoint.names import with_our_names
from tests.data.test_batches import batches_of
from tests.support import faults
from tests.support.corpus import write_dataset
from tests.support.project import CONFIG, NO_DROPOUT, command

SIZES = "{vocab_size: 96, hidden_size: 32, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2}"
HF_BERT = ["model.name=hf_bert", "model.pretrained_model_name=bert"]
EMA = "algorithms.ema={half_life: 3ba, ema_start: 2ba}"
ROPE = "algorithms.rope_schedule={max_rope_theta: 40000, warmup_tokens: 900tok, batch_log_interval: 1}"
ALL_CALLBACKS = (
    "speed_monitor lr_monitor memory_monitor runtime_estimator optimizer_monitor scheduled_gc dataloader_speed"
)
VARIANTS = {
    "mosaic_bert": ["model.name=mosaic_bert", "optimizer.name=decoupled_adamw", "scheduler.name=cosine_with_warmup"],
    "hf_bert": [*HF_BERT, "optimizer.name=adamw", "model.gradient_checkpointing=true"],
    "hf_bert with surgery": [*HF_BERT, "algorithms.alibi.max_sequence_length=32", "algorithms.gated_linear_units={}"],
    "algorithms": [EMA, ROPE, "algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 0.1}"],
    "callbacks": [
        *(f"callbacks.{name}={{}}" for name in ALL_CALLBACKS.split()),
        *("optimizer.name=stableadamw", "scheduler.name=cosine_inverse_sqrt", "scheduler.t_cooldown=2ba"),
        "model.model_config.loss_kwargs={lse_square_scale: 1e-3, return_z_loss: true, label_smoothing: 0.1}",
    ],
}


@pytest.fixture
def project(project):
    """Adds plain.yaml, whose model has sizes and nothing else, and a BERT for it to be."""
    start, end = CONFIG.index("  model_config:"), CONFIG.index("train_loader:")
    (project.folder / "plain.yaml").write_text(f"{CONFIG[:start]}  model_config: {SIZES}\n{CONFIG[end:]}")
    transformers.BertConfig().save_pretrained(project.folder / "bert")
    return project


@pytest.mark.parametrize("name", VARIANTS)
def test_it_resumes_exactly(project, name):
    settings, config = (
        ["max_duration=9ba", "eval_interval=3ba", *VARIANTS[name]],
        "plain.yaml" if "bert" in name else "config.yaml",
    )
    project.train(*settings, "run_name=unbroken", config=config)
    project.start(*settings, config=config, fault=partial(faults.die_in_save, 8)).wait()
    assert "Resumed at step 4" in project.train(*settings, config=config).log
    project.assert_identical("run", "unbroken")
    assert project.metrics()[-1]["metrics/eval/loss"] == project.metrics("unbroken")[-1]["metrics/eval/loss"]


def test_hf_bert_has_our_batches_and_transformers_loss_and_exports(project):
    no_dropout = [f"model.model_config.{key}=0.0" for key in ("hidden_dropout_prob", "attention_probs_dropout_prob")]
    project.train(
        *HF_BERT, *no_dropout, "max_duration=5ba", "train_loader.batch_size_warmup_tokens=0", config="plain.yaml"
    )
    (batch,) = batches_of(project, microbatch_size=99)[5].microbatches()
    labels = torch.full((len(batch.inputs["input_ids"]),), -100)
    labels[batch.inputs["target_indices"]] = batch.inputs["labels"].long()
    lengths, pad = batch.packing.cu_seqlens.diff().tolist(), torch.nn.utils.rnn.pad_sequence
    rows = pad(list(batch.inputs["input_ids"].split(lengths)), True, -1)
    command("export", "run/ep0-ba4-rank0.pt", "out")
    model = transformers.BertForMaskedLM.from_pretrained("out")
    loss = model(rows.clamp(min=0), rows >= 0, labels=pad(list(labels.split(lengths)), True, -100)).loss
    assert project.column("loss")[4] == pytest.approx(loss.item(), abs=1e-5)


def test_composers_alibi_biases_attention(project):
    from flexbert.training.modeling import new_model
    from flexbert.training.resolve import open_inputs

    config = flexbert.config.load.load_config("plain.yaml", VARIANTS["hf_bert with surgery"])
    model = new_model(open_inputs(config)).eval()
    weights = model(torch.full((1, 9), 7), output_attentions=True).attentions[0][0, 0, 0]
    torch.testing.assert_close(weights, (-torch.arange(9) / 16).softmax(0))


def test_upstreams_mosaic_bert_names_are_translated_everywhere():
    name = "model.bert.encoder.layer.3.attention.output.LayerNorm.bias"
    ours = "model.bert.encoder.layers.3.attn_norm.bias"
    assert with_our_names({"state": {name: 1}, "groups": [{"params": [name]}]}) == {
        "state": {ours: 1},
        "groups": [{"params": [ours]}],
    }


def test_ema_is_the_moving_average_on_any_number_of_ranks(project):
    settings = [NO_DROPOUT, "max_duration=6ba", "save_interval=1ba", "train_loader.batch_size_warmup_tokens=0"]
    project.train(*settings, "run_name=plain")
    project.start(*settings, EMA, ranks=2, fault=partial(faults.die_in_save, 4)).wait()
    project.train(*settings, EMA)
    steps = [
        open_checkpoint(project.folder / f"plain/ep0-ba{step}-rank0.pt").weights["head.dense.weight"]
        for step in range(2, 7)
    ]
    average = steps[0]
    for weight in steps[1:]:
        average = average.lerp(weight, 1 - 2 ** (-1 / 3))
    torch.testing.assert_close(project.weights()["head.dense.weight"], average, atol=1e-4, rtol=0)
    assert project.column("loss") == pytest.approx(project.column("loss", "plain"), abs=1e-4)


def test_the_rope_schedule_raises_only_the_global_base_and_exports_have_it(project):
    project.train(ROPE, "max_duration=8ba")
    tokens = [0, *project.column("tokens")[:-1]]
    assert project.column("trainer/rope_theta") == [min(40_000, 10_000 * (1 + count // 300)) for count in tokens]
    assert [layer.rope_base for layer in flexbert.load_model("run").config.layers] == [40_000, 10_000]


def test_eval_first_subsets_epochs_and_tensorboard(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = [
        "eval_first=true",
        "eval_subset_num_batches=2",
        "global_eval_batch_size=3",
        "train_subset_num_batches=3",
    ]
    settings += ["max_duration=3ep", "train_loader.batch_size_warmup_tokens=0", "loggers.tensorboard={}"]
    settings += ["train_loader.dataset.shuffle=false", "eval_interval=1ep"]
    kill = partial(faults.before_step, 7, partial(faults.send_to_self, signal.SIGKILL))
    assert "eval at step 0" in project.start(*settings, fault=kill).wait().log
    assert "eval at step 0" not in project.train(*settings).log

    metrics = project.metrics()
    assert metrics[0]["initial/metrics/eval/samples"] == 6
    assert [record["step"] for record in metrics if "metrics/eval/loss" in record] == [3, 6, 9]
    first, again = ([each["index"] for each in project.batch(step, *settings)["documents"]] for step in (1, 7))
    assert first == again
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss/train/total")
    assert [event.step for event in events][-5:] == [5, 6, 7, 8, 9]
    assert events[-1].value == pytest.approx(metrics[-1]["loss"])


@pytest.mark.parametrize(("key", "token"), [("eos_token_id", 3), ("bos_token_id", 2)])
def test_separators_cut_joined_texts_apart(project, key, token):
    write_dataset(project.folder / "data/train", [[2, 9, 9, 3, 2, 8, 3, 2, 7]])
    batches = batches_of(
        project, f"train_loader.dataset.{key}={token}", "train_loader.sequence_packing=false", microbatch_size=9
    )
    assert np.array_equal(batches[1].lengths, [4, 3, 2] * 8)


def test_pretrained_checkpoint_takes_a_bare_state_dict(project):
    project.train("max_duration=4ba", "run_name=first")
    torch.save({f"model.{name}": tensor for name, tensor in project.weights("first").items()}, "bare.pt")
    project.train("max_duration=1ba", "model.pretrained_checkpoint=bare.pt")  # the first step's rate is 0
    torch.testing.assert_close(project.weights(), project.weights("first"))
    described = json.loads(command("inspect", "run", "--json"))
    assert described["step"] == 1 and described["data_position"]["sources"]["default"]["cursor"] == 64
    assert described["config"]["model"]["pretrained_checkpoint"] == "bare.pt"
