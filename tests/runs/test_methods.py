"""Muon, causal and staged objectives, masks, teachers and freezing, in whole runs."""

import json
import shutil

import pytest
import torch

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.errors import UserError
from tests.convert.test_export import save
from tests.finetune.conftest import write_config, write_task
from tests.support.project import NO_DROPOUT, command

QUICK = ["max_duration=9ba", "train_loader.batch_size_warmup_tokens=null", "eval_interval=3ba", "save_interval=3ba"]
QUICK += ["scheduler.t_decay=0ba", "train_loader.num_workers=0", "device_train_microbatch_size=4"]
SHARDED, CAUSAL = "fsdp_config.sharding_strategy=FULL_SHARD", "objective.name=causal_lm"
HYBRID = SHARDED if torch.__version__ < "2.8" else "fsdp_config.data_parallel_replicate_degree=2"
STAGES = "objective={name: masked_lm, causal_until: 4ba}"
METHODS = {
    "stages": [
        *("optimizer={name: normuon, weight_decay: 0.1, freeze: {layers: [0], until: 5ba}}", STAGES),
        *("train_loader.dataset.masking=spans", "train_loader.num_workers=1"),
    ],
    "teacher": [
        "optimizer={name: muon, layer_decay: 0.8, freeze: {roles: [embedding]}}",
        *("objective={name: masked_lm, teacher: {path: teacher}}", "train_loader.dataset.masking=words"),
    ],
    "decoder": ["optimizer.name=muon", "objective={name: causal_lm, teacher: {path: teacher}}"],
}


class Watch(flexbert.Callback):
    """Keeps the weights after each step, and can stop the run."""

    def __init__(self, stop_at=None):
        self.stop_at, self.weights = stop_at, []

    def on_start(self, run):
        self.after_step(run)

    def after_step(self, run):
        self.weights.append({name: each.detach().clone() for name, each in run.model.named_parameters()})
        if run.step == self.stop_at:
            self.stop_at = None
            run.stop()

    def moved(self, step):
        return {name for name, each in self.weights[step].items() if not each.equal(self.weights[step - 1][name])}


def train(*settings, watch=None):
    return flexbert.train("config.yaml", *QUICK, *settings, callbacks=[watch] if watch else [])


@pytest.mark.parametrize("method", METHODS)
def test_a_resume_is_exact_before_at_and_after_a_switch(project, method):
    save(project, "teacher", causal_mask=method == "decoder")
    train(*METHODS[method], "run_name=unbroken")
    for step in (3, 4, 5, 9):
        assert train(*METHODS[method], watch=Watch(stop_at=step)).step == step
    project.assert_identical("run", "unbroken")


@pytest.mark.parametrize(
    ("method", "layouts"),
    [
        ("stages", [(2, "seed=17"), (3, SHARDED), (4, HYBRID)]),
        ("teacher", [(3, "seed=17"), (2, SHARDED), (1, "seed=17")]),
        ("decoder", [(1, "seed=17"), (2, "seed=17"), (1, "seed=17")]),
    ],
)
def test_any_layout_trains_as_one_rank_does(project, method, layouts):
    save(project, "teacher", causal_mask=method == "decoder")
    train(*METHODS[method], NO_DROPOUT, "run_name=plain")
    for end, (ranks, layout) in zip((3, 6, 9), layouts, strict=True):
        project.train(*QUICK, *METHODS[method], NO_DROPOUT, layout, f"max_duration={end}ba", ranks=ranks)
    assert project.column("loss") == pytest.approx(project.column("loss", "plain"), abs=1e-5)
    torch.testing.assert_close(project.weights(), project.weights("plain"), atol=2e-5, rtol=0)


def test_stages_are_a_decoders_run_and_then_an_encoders_from_its_checkpoint(project):
    train(STAGES, "train_loader.num_workers=1", "model.disable_train_metrics=false")
    train(CAUSAL, "max_duration=4ba", "run_name=by-hand")
    train("run_name=by-hand")
    project.assert_identical("run", "by-hand")
    assert ["metrics/train/accuracy" in each for each in project.metrics()] == [True] * 4 + [False] * 5
    kinds = [type(flexbert.load_model(f"run/ep0-ba{step}-rank0.pt")) for step in (3, 9)]
    assert kinds == [flexbert.FlexBertForCausalLM, flexbert.FlexBertForMaskedLM]


def test_the_spike_guard_takes_a_new_stage_for_a_lasting_shift(project):
    settings = "optimizer.lr=3e-2", "spike_guard={action: skip}", "max_duration=90ba", "eval_interval=0"
    train(
        "objective={name: masked_lm, causal_until: 80ba}",
        *settings,
        "save_interval=1dur",
        "device_train_microbatch_size=9",
    )
    losses = project.column("loss")
    assert losses[80] > 2 * losses[79] and not any(each.get("skipped") for each in project.metrics()[80:])


def test_a_decoders_loss_is_that_of_its_documents_and_an_encoder_goes_on_as_one(project):
    train("run_name=encoder", "max_duration=3ba")
    watch, settings = Watch(), [CAUSAL, NO_DROPOUT, "model.pretrained_checkpoint=encoder"]
    model = train(*settings, "max_duration=1ba", watch=watch).model
    torch.testing.assert_close(watch.weights[0], dict(flexbert.load_model("encoder").named_parameters()))
    model.load_state_dict(project.weights("encoder"))
    rows = [
        torch.tensor(project.documents[each["index"]][:32]) for each in project.batch(1, *QUICK, *settings)["documents"]
    ]
    losses = [
        torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="none") for row in rows
    ]
    assert project.column("loss") == pytest.approx([torch.cat(losses).mean().item()])


def test_a_run_switches_to_muon_with_stableadamws_moments(project, caplog):
    train("max_duration=3ba", "run_name=first")
    train("load_path=first", "optimizer.name=muon", "max_duration=4ba", "optimizer.momentum=0.999999")
    assert "switches from StableAdamW to Muon" in caplog.text and project.column("step") == [4]
    name = "model.bert.encoder.layers.1.mlp.Wi.weight"
    before, after = (
        open_checkpoint(project.folder / run).state["optimizers"][kind]["state"][name]
        for run, kind in (("first", "StableAdamW"), ("run", "Muon"))
    )
    torch.testing.assert_close(after["exp_avg"], before["exp_avg"], atol=1e-7, rtol=1e-4)
    assert "exp_avg_sq" not in after
    train("optimizer.name=muon", "max_duration=5ba", "optimizer.momentum=0.999999")
    groups = open_checkpoint(project.folder / "run").state["optimizers"]["Muon"]["param_groups"]
    assert project.column("step") == [4, 5] and all(group["decouple_lr"] for group in groups)
    with pytest.raises(UserError, match=r"another optimizer\.name"):
        train()


def test_frozen_parameters_stay_as_they_are_until_their_time(project):
    rules = "[{roles: [norm]}, {roles: [matrix, head], until: 3ba}, {layers: [1], until: 5ba}]"
    train(f"optimizer.freeze={rules}", "optimizer.weight_decay=1e-3", "max_duration=6ba", watch=(watch := Watch()))
    learning = {name for name in watch.weights[0] if "norm" not in name}
    assert watch.moved(2) == watch.moved(3) == {"bert.embeddings.tok_embeddings.weight", "decoder.bias"}
    assert watch.moved(4) == watch.moved(5) == {name for name in learning if ".1." not in name}
    assert watch.moved(6) == learning


@pytest.mark.parametrize("objective", ["masked_lm", "causal_lm"])
def test_muon_fine_tunes_an_encoder_or_a_decoder(project, objective):
    save(project, "pretrained", causal_mask=objective == "causal_lm", num_hidden_layers=2)
    write_task(project.folder, "classification")
    optimizer = {"name": "muon", "lr": 1e-2, "layer_decay": 0.9, "freeze": {"roles": ["matrix"], "until": "2ba"}}
    config = write_config(
        project.folder / "run", "pretrained", {"train": "train.jsonl", "eval": "eval.jsonl"}, optimizer, 3, 32, 1
    )
    assert flexbert.train(config, "device=cpu").metrics["metrics/eval/accuracy"] > 0.9
    command("export", "run", "out")
    on_each = [command("predict", each, "eval.jsonl").splitlines() for each in ("run", "out")]
    assert [json.loads(line)["prediction"] for line in on_each[0]] == [
        json.loads(line)["prediction"] for line in on_each[1]
    ]


def test_ettins_keys_and_checkpoint(project):
    decoder = [
        "model.name=flex_gpt",
        "model.model_config={causal_mask: true, masked_prediction: false, pad_logits: true}",
    ]
    decoder += [
        f"{each}_loader.dataset={{suppress_masking: true, use_decoder_attn_mask: true, mlm_probability: 0}}"
        for each in ("train", "eval")
    ]
    model = train(*decoder, "max_duration=2ba", "run_name=decoder").model
    weights = {"model." + name.replace("head.", "lm_head."): each for name, each in model.state_dict().items()}
    config = {"class": "src.bert_layers.model.FlexBertForCausalLM", "content": model.config.to_dict()}
    torch.save(
        {"state": {"model": weights, "integrations": {"huggingface": {"model": {"config": config}}}}}, "ettin.pt"
    )
    tokens = torch.arange(5, 30)[None]
    torch.testing.assert_close(flexbert.load_model("ettin.pt")(tokens).logits, model(tokens).logits)

    crossing = "load_path=ettin.pt", "load_weights_only=true", "reset_time=true", "max_duration=1ba"
    assert not train("model.name=flex_gpt_to_bert", *crossing).model.config.causal_mask
    assert train("model.name=flex_bert_to_gpt", *crossing, "load_path=run", "run_name=back").model.config.causal_mask


def test_mmberts_keys_give_the_tokenizer_the_mask_that_it_lacks(project):
    train("run_name=plain", "max_duration=2ba")
    settings = shutil.copytree("tokenizer", project.folder / "gemma") / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace('"mask_token"', '"bos_token"'))
    keys = "train_loader={pad_token_id: 0, sep_token_id: 3, eos_token_id: 3, mask_token_id: 4}", "reset_time_once=true"
    train("model.tokenizer_name=gemma", *keys, "loggers.wandb=false", "max_duration=2ba").model.save_pretrained("out")
    project.assert_identical("run", "plain")
    assert '"mask_token": "[MASK]"' in (project.folder / "out/tokenizer_config.json").read_text()
    assert project.config(*keys).reset_time


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["train_loader.mask_token_id=1"],
            r"mask_token_id is 1, but the tokenizer's mask_token, \[MASK\], has the id 4",
        ),
        (["eval_loader.pad_token_id=3"], "eval_loader.pad_token_id is 3, but"),
        (["model.model_config.sep_token_id=50282"], "model_config.sep_token_id is 50282, but"),
        (["train_loader.bos_token_id=50"], "none of the tokenizer's added tokens"),
        (["train_loader.dataset.eos_token_id=50282"], "dataset.eos_token_id is 50282"),
        (["train_loader.dataset.suppress_masking=true"], "suppress_masking is for causal_lm"),
        (["train_loader.dataset.mask_replace_prob=1"], "add up to more than 1"),
        (["model.name=flex_gpt", "objective.name=masked_lm"], "Make them agree"),
        ([CAUSAL, "model.model_config.causal_mask=false"], "Make them agree"),
        ([CAUSAL, "objective.causal_until=3ba"], "causal_lm: Unknown key 'causal_until'"),
        (["optimizer.momentum=0.9"], "momentum is for muon"),
        (["optimizer.freeze.layers=[2]"], "the layer 2, which this model lacks"),
        (["optimizer.freeze.roles=[embedding, matrix, norm, bias, head]"], "leaves nothing to train"),
    ],
)
def test_what_cannot_work_is_refused(project, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
