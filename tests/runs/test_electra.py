"""Replaced-token detection against a plain PyTorch reference, and as a run that resumes, exports and fine-tunes."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy.stats import chisquare

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.data.batch import StepBatch
from flexbert.data.collate import Documents
from flexbert.data.hashing import draw, key_of
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks import electra
from flexbert.tasks.heads import FlexBertEncoder
from flexbert.training.trainer import Trainer
from tests import simulated_gpu
from tests.finetune.conftest import write_task
from tests.runs.test_distillation import MostLogits
from tests.support.corpus import MASK, PAD, VOCABULARY, write_tokenizer
from tests.support.models import padded_batch, small_config
from tests.support.project import NO_DROPOUT, Project, command

ELECTRA, MODEL = "objective.name=electra", "model.model_config."
QUICK = ["train_loader.num_workers=0", "train_loader.batch_size_warmup_tokens=null", "scheduler.t_decay=0ba"]
TABLE = "bert.embeddings.tok_embeddings.weight"
GENERATOR_TABLE = f"generator.{TABLE}"


def norm(x, weights, name):
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"])


def plain_encoder(weights, prefix, table, ids, qk_norm):
    """The test project's ModernBERT on one document: two heads, and a window of 4 each way in the odd layers."""
    x, places = norm(F.embedding(ids, table, PAD), weights, f"{prefix}.embeddings.norm"), torch.arange(len(ids))
    angles = places[:, None] * 10_000 ** -(torch.arange(8, dtype=x.dtype) / 8)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    for layer in range(sum(name.startswith(prefix) and "Wqkv" in name for name in weights)):
        block = f"{prefix}.encoder.layers.{layer}"
        normed = norm(x, weights, f"{block}.attn_norm") if layer else x
        q, k, v = (normed @ weights[f"{block}.attn.Wqkv.weight"].T).view(-1, 3, 2, 16).permute(1, 2, 0, 3)
        q, k = (each * cos + torch.cat([-each[..., 8:], each[..., :8]], -1) * sin for each in (q, k))
        if qk_norm:
            q, k = (each / (each.square().mean(-1, keepdim=True) + 1e-5).sqrt() for each in (q, k))
        scores = (q @ k.mT / 4).masked_fill((places[:, None] - places).abs() > (4 if layer % 2 else 99), -torch.inf)
        x = x + (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ weights[f"{block}.attn.Wo.weight"].T
        value, gate = (norm(x, weights, f"{block}.mlp_norm") @ weights[f"{block}.mlp.Wi.weight"].T).chunk(2, -1)
        x = x + (F.gelu(value) * gate) @ weights[f"{block}.mlp.Wo.weight"].T
    return norm(x, weights, f"{prefix}.final_norm")


def plain_electra(weights, documents, qk_norm):
    """The two mean losses. `weights[TABLE]` is the residual, and a document is (tokens, masked, places, uniforms)."""

    def head(x, name):
        return norm(F.gelu(x @ weights[f"{name}.dense.weight"].T), weights, f"{name}.norm")

    shared, generator_losses, detection_losses = weights[GENERATOR_TABLE], [], []
    for tokens, masked, places, uniforms in documents:
        hidden = head(plain_encoder(weights, "generator.bert", shared, masked, qk_norm), "generator.head")
        logits = hidden[places] @ shared.T + weights["generator.decoder.bias"]
        generator_losses.append(F.cross_entropy(logits, tokens[places], reduction="none"))
        corrupted = tokens.clone()
        for place, row, (first, second) in zip(places, logits.detach(), uniforms.tolist(), strict=True):
            groups = row[:VOCABULARY].softmax(0).split(electra.GROUP_SIZE)
            group = np.searchsorted(np.cumsum([each.sum() for each in groups]), first)
            in_group = np.searchsorted((groups[group].cumsum(0) / groups[group].sum()).numpy(), second)
            corrupted[place] = int(group * electra.GROUP_SIZE + in_group)
        hidden = plain_encoder(weights, "bert", shared.detach() + weights[TABLE], corrupted, qk_norm)
        logits = (
            head(hidden, "detector.hidden") @ weights["detector.output.weight"][0] + weights["detector.output.bias"]
        )
        detection_losses.append(-F.logsigmoid(torch.where(corrupted != tokens, logits, -logits)))
    return torch.cat(generator_losses).mean(), torch.cat(detection_losses).mean()


def documents_in(microbatches):
    for each in microbatches:
        inputs, bounds = each.inputs, each.packing.host_cu_seqlens.tolist()
        for start, end in pairwise(bounds):
            own = (start <= inputs["masked_indices"]) & (inputs["masked_indices"] < end)
            tokens, masked = (inputs[name][start:end].long() for name in ("labels", "input_ids"))
            yield tokens, masked, inputs["masked_indices"][own].long() - start, inputs["uniforms"][own]


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_losses_gradients_and_updates_are_those_of_plain_pytorch(project, monkeypatch, device, qk_norm):
    """Three steps of several microbatches and chunks, beside a model that holds a real residual table, in float64."""
    for name in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(f"flexbert.kernels.cross_entropy.{name}", 104 * 8)
    monkeypatch.setattr(electra, "BLOCK_LOGITS", 104 * 5)
    monkeypatch.setattr(electra, "GROUP_SIZE", 20)
    steps, first, train_step = [], {}, Trainer.train_step

    def copies(tensors):
        return {name: tensor.detach().cpu().double() for name, tensor in tensors}

    def watched_step(trainer, batch):
        torch.set_float32_matmul_precision("highest")  # a GPU run has TF32, whose rounding would hide a small fault
        first.update(first or copies(trainer.run.model.named_parameters()))
        steps.append({"documents": list(documents_in(batch.microbatches())), "passes": len(batch.samples)})
        train_step(trainer, batch)

    @flexbert.register("optimizer", "watched_sgd")
    def watched_sgd(model):
        def record(*_):
            steps[-1]["gradients"] = copies((name, each.grad) for name, each in model.named_parameters())

        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=5)
        optimizer.register_step_pre_hook(record)
        return optimizer

    monkeypatch.setattr(Trainer, "train_step", watched_step)
    config = project.folder / "config.yaml"
    lines = [line for line in config.read_text().splitlines() if not line.startswith("optimizer")]
    config.write_text("\n".join([*lines, "optimizer: {name: watched_sgd}"]))
    sizes = [f"{MODEL}vocab_size=104", f"{MODEL}init_std=0.2", f"{MODEL}qk_norm={qk_norm}", "global_train_batch_size=4"]
    settings = [*QUICK, NO_DROPOUT, *sizes, "scheduler.t_warmup=0ba", "max_duration=3ba", "eval_loader=null"]
    run = flexbert.train(config, ELECTRA, *settings, f"device={device}", "precision=fp32")

    assert torch.equal(first[TABLE], first[GENERATOR_TABLE]) and min(step["passes"] for step in steps) > 1
    weights = {name: each.requires_grad_() for name, each in (first | {TABLE: 0 * first[TABLE]}).items()}
    optimizer, errors = torch.optim.SGD(weights.values(), lr=0.01, weight_decay=5), {"loss": 0, "gradients": 0}
    for step, record in zip(steps, project.metrics(), strict=True):
        optimizer.zero_grad()
        generator, detection = plain_electra(weights, step["documents"], qk_norm)
        (loss := generator + 50 * detection).backward()
        found = [record[key] for key in ("loss", "metrics/train/generator_loss", "metrics/train/discriminator_loss")]
        expected = [loss.item(), generator.item(), detection.item()]
        errors["loss"] = max(errors["loss"], *np.abs(np.divide(found, expected) - 1))
        for name, weight in weights.items():
            error = (step["gradients"][name] - weight.grad).norm() / weight.grad.norm()
            errors["gradients"] = max(errors["gradients"], error.item())
        optimizer.step()
    print(f"The largest relative errors: {errors}")
    assert errors["loss"] < 1e-5 and errors["gradients"] < 1e-4
    merged = weights | {TABLE: weights[GENERATOR_TABLE] + weights[TABLE]}
    torch.testing.assert_close(copies(run.model.named_parameters()), copies(merged.items()), atol=1e-5, rtol=0)
    assert not run.model.bert.kernels().failures


def test_samples_follow_the_softmax_and_not_the_masks(project):
    task, count = electra.Electra(), 200_000
    task.tokenizer = load_tokenizer("tokenizer")
    places = np.arange(count)
    arrays = task.collate(Documents(np.full(count, 9), np.array([0, count]), places, draw(key_of("a"), places), 0.15))
    uniforms = torch.from_numpy(arrays["uniforms"])
    logits = torch.randn(300, generator=torch.Generator().manual_seed(0))
    logits[[0, 127, 128, 299]] = -torch.inf
    possible = logits.isfinite()
    for rows in (slice(None), arrays["input_ids"][arrays["masked_indices"]] != MASK):
        samples = electra.sample_tokens(logits.expand(len(uniforms[rows]), -1), uniforms[rows])
        counts = samples.bincount(minlength=300)
        assert not counts[~possible].any()
        assert chisquare(counts[possible], logits[possible].double().softmax(0) * len(samples)).pvalue > 0.001
    ends = torch.tensor([[0.0, 0.0], [1 - 2**-24] * 2])
    assert electra.sample_tokens(logits.expand(2, -1), ends).tolist() == [1, 298]


def test_it_resumes_exactly_and_trains_alike_on_any_layout(project):
    settings = [ELECTRA, *QUICK, "optimizer={name: muon, weight_decay: 0.1}", "algorithms.ema.half_life=2ba"]
    settings += ["eval_interval=2ba", f"{MODEL}num_hidden_layers=4"]
    flexbert.train("config.yaml", *settings, "max_duration=4ba", "run_name=unbroken")
    for end in (2, 4):
        flexbert.train("config.yaml", *settings, f"max_duration={end}ba")
    project.assert_identical("run", "unbroken")

    settings += [NO_DROPOUT, "run_name=elastic"]
    flexbert.train("config.yaml", *settings, "max_duration=4ba", "run_name=plain", "device_train_microbatch_size=9")
    project.train(*settings, "max_duration=2ba", "device_train_microbatch_size=1", ranks=2)
    log = project.train(*settings, "max_duration=4ba", "fsdp_config.activation_checkpointing=true", ranks=2).log
    assert "is sharded over" in log
    for ours, plain in zip(project.metrics("elastic"), project.metrics("plain"), strict=True):
        keys = [key for key in plain if key in ("loss", "grad_norm") or key.startswith("metrics/")]
        assert {key: ours[key] for key in keys} == pytest.approx({key: plain[key] for key in keys}, rel=1e-4)
    torch.testing.assert_close(project.weights("elastic"), project.weights("plain"), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a short run, with a checkpoint at each of its two steps."""
    project = Project(tmp_path_factory.mktemp("electra"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        settings = "max_duration=2ba", "save_interval=1ba", "scheduler.t_warmup=0ba"
        flexbert.train("config.yaml", ELECTRA, *QUICK, *settings).model.save_pretrained("saved")
    return project.folder / "run"


def test_every_reader_gets_the_encoder_with_its_merged_table(project, trained):
    weights = open_checkpoint(trained).weights
    assert not torch.equal(weights[TABLE], weights[GENERATOR_TABLE])
    command("export", trained, "exported")
    inputs, _ = padded_batch([20, 7])
    expected = flexbert.load_model(trained)(**inputs).last_hidden_state[real := inputs["attention_mask"].bool()]
    for folder in ("exported", trained.with_name("saved")):
        model, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
        assert model.config.architectures == ["ModernBertModel"] and not any(report.values())
        assert torch.equal(model.embeddings.tok_embeddings.weight, weights[TABLE])
        torch.testing.assert_close(model(**inputs).last_hidden_state[real], expected, atol=1e-4, rtol=0)
    assert "fill-mask" not in Path("exported/README.md").read_text()

    command("average", trained, "--out", "mean")
    tables = [open_checkpoint(path).weights[TABLE] for path in trained.glob("ep*.pt")]
    torch.testing.assert_close(flexbert.load_model("mean").state_dict()[TABLE], sum(tables) / 2)

    write_task(project.folder, "classification")
    overrides = ["optimizer.freeze.roles=[embedding]", "train_loader.num_workers=0", "eval_loader.num_workers=0"]
    run = flexbert.finetune(trained, "train.jsonl", "eval.jsonl", out="tuned", lr=1e-2, overrides=overrides)
    assert run.metrics["metrics/eval/accuracy"] > 0.9 and torch.equal(run.model.state_dict()[TABLE], weights[TABLE])


def test_a_later_stage_carries_the_generator_on(project, trained):
    def first_weights(name, *settings):
        """The first step of the warmup has a rate of 0."""
        flexbert.train("config.yaml", *QUICK, "max_duration=1ba", "eval_loader=null", f"run_name={name}", *settings)
        return project.weights(name)

    weights, close = open_checkpoint(trained).weights, {"atol": 1e-7, "rtol": 0}
    longer = first_weights("longer", ELECTRA, f"load_path={trained}", "reset_time=true", "max_seq_len=40")
    torch.testing.assert_close(longer, weights, **close)
    torch.testing.assert_close(
        first_weights("new", ELECTRA, f"model.pretrained_checkpoint={trained}"), weights, **close
    )

    masked = first_weights("masked", f"model.pretrained_checkpoint={trained}")
    torch.testing.assert_close(masked["decoder.weight"], weights[TABLE], **close)
    write_tokenizer(project.folder / "larger", 120)
    larger = "model.tokenizer_name=larger", f"{MODEL}vocab_size=120"
    for name, source, shared in (("from-masked", "masked", TABLE), ("from-electra", trained, GENERATOR_TABLE)):
        found = first_weights(name, ELECTRA, f"model.pretrained_checkpoint={source}", *larger)
        torch.testing.assert_close(found[TABLE][:VOCABULARY], weights[TABLE], **close)
        torch.testing.assert_close(found[GENERATOR_TABLE][:VOCABULARY], weights[shared], **close)

    for settings in ([ELECTRA, "load_path=masked"], [f"load_path={trained}"]):
        with pytest.raises(UserError, match=r"another head.*model\.pretrained_checkpoint"):
            first_weights("refused", *settings, "load_weights_only=true")


def test_what_needs_a_masked_lm_is_refused(project, trained):
    Path("text.txt").write_text("w5 w6 w7\n")
    assert "no head that predicts tokens" in command("evaluate", trained, "--test", "text.txt", code=2)
    for settings, message in (
        ([f"objective={{name: masked_lm, teacher: {{path: {trained}}}}}"], "no head that predicts tokens"),
        ([ELECTRA, "objective.causal_until=0.25dur"], "Unknown key 'causal_until'"),
        ([ELECTRA, f"{MODEL}causal_mask=true"], "is causal"),
        ([ELECTRA, f"init_from_checkpoint.checkpoint_load_path={trained}"], "cannot grow"),
    ):
        with pytest.raises(UserError, match=message):
            flexbert.train("config.yaml", *settings)


def test_a_plan_counts_the_generator(project, trained):
    plain, ours = (json.loads(command("plan", "config.yaml", "--json", *keys)) for keys in ([], [ELECTRA]))
    weights = open_checkpoint(trained).weights
    assert ours["parameters"] == sum(each.numel() for name, each in weights.items() if "decoder.weight" not in name)
    assert ours["memory"]["activations"] > 1.2 * plain["memory"]["activations"]


def test_the_generators_logits_exist_only_in_chunks(project, monkeypatch):
    monkeypatch.setattr("flexbert.kernels.cross_entropy.CPU_CHUNK_LOGITS", VOCABULARY * 5)
    task, model = electra.Electra(), FlexBertEncoder(small_config(vocab_size=VOCABULARY))
    task.tokenizer, places = load_tokenizer("tokenizer"), np.arange(40, dtype=np.int32)
    task.add_layers(model, None)
    layout = {"cu_seqlens": np.array([0, 40], np.int32), "position_ids": places}
    arrays = task.collate(Documents(places + 5, *layout.values(), draw(key_of("a"), places), 1.0))
    with MostLogits() as most:
        task.loss(model, StepBatch.single(layout | arrays))
    assert most.rows == 5


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_only_to_read_the_step_before(project, simulate):
    counts = {}

    class Count(flexbert.Callback):
        def after_step(self, run):
            counts[run.step] = len(waits)

    settings = "device=gpu", "precision=amp_bf16", "device_train_microbatch_size=auto", "optimizer.name=muon"
    with simulated_gpu.record_waits() as waits:
        flexbert.train("config.yaml", ELECTRA, *settings, "max_duration=8ba", "save_interval=9ba", callbacks=[Count()])
    assert [kind for kind, _ in waits[counts[3] : counts[6]]] == ["event"] * 6
    assert np.isfinite(project.column("loss")).all()
