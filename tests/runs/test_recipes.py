"""The configs under yamls/, scaled down by overrides."""

import json
import shutil
import subprocess
from functools import partial

import pytest
import torch
import transformers

import flexbert
from flexbert.checkpoint.history import data_history
from flexbert.checkpoint.start import Start
from flexbert.config.load import load_config
from flexbert.config.timeline import Clock, Timeline
from flexbert.data.sources import open_sources
from flexbert.data.tokenizer import load_tokenizer
from flexbert.optim.schedules import Schedule
from tests.retrieval.conftest import make_rows, write_rows
from tests.support import faults
from tests.support.corpus import write_dataset, write_tokenizer
from tests.support.models import save_small_modernbert
from tests.support.project import ROOT, STREAMING_PYTHON, command

YAMLS = ROOT / "yamls"
SMALL = ["data_local=data", "global_train_batch_size=8", "device_train_microbatch_size=4", "device=cpu"]
SMALL += ["allow=[short_run]"]
STAGES = {"pretrain": 16, "context-extension": 32, "decay": 32}


def sizes(width, layers):
    options = {"hidden_size": width, "intermediate_size": 24, "num_hidden_layers": layers, "num_attention_heads": 2}
    return ["tokenizer_name=tokenizer", f"model.model_config={options | {'vocab_size': 96}}"]


def test_every_config_is_tested():
    expected = {f"modernbert/{size}-{stage}.yaml" for size in ("base", "large") for stage in STAGES}
    expected |= {"modernbert/base-fast.yaml", "modernbert/base.yaml", "modernbert/large.yaml"}  # test_stages.py
    expected |= {"continued-pretraining.yaml", "mosaic-bert.yaml", "small.yaml"}  # the docs' test trains the last
    expected |= {"retrieval/nomic-stage1.yaml", "retrieval/nomic-stage2.yaml"}  # as the template `retriever`
    assert {str(path.relative_to(YAMLS)) for path in YAMLS.rglob("*.yaml")} == expected


def test_three_stages_then_growing_averaging_and_export_with_a_kill_in_each_stage(project):
    from sentence_transformers import SentenceTransformer

    for size, shape in (("base", sizes(16, 2)), ("large", sizes(32, 4))):
        for stage, length in STAGES.items():
            settings = [*SMALL, *shape, "eval_data_local=data", f"max_seq_len={length}", "max_duration=900tok"]
            settings += ["model.model_config.sliding_window=8", "save_interval=1ba"]
            settings += ["scheduler.t_warmup=100tok"] * (stage == "pretrain")
            config, run = YAMLS / f"modernbert/{size}-{stage}.yaml", f"checkpoints/modernbert-{size}-{stage}"
            first = project.start(*settings, config=config, fault=partial(faults.die_in_save, 3)).wait().log
            again = project.train(*settings, config=config).log
            assert ("new stage" in first, "Grew" in first) == (
                stage != "pretrain",
                (size, stage) == ("large", "pretrain"),
            )
            assert "Resumed at step 2" in again and "new stage" not in again and "Grew" not in again
            assert project.column("step", run) == list(range(1, project.step(run) + 1))
    assert project.column("lr", run)[0] == 5e-5 > project.column("lr", run)[1]

    command("average", run, "--last", 3, "--out", "mean")
    command("export", "mean", "out")
    text = "w5 w6 [MASK] " + " ".join(f"w{number}" for number in range(8, 30))
    ours = flexbert.load_model("mean")(load_tokenizer("out")(text, return_tensors="pt").input_ids).logits
    assert transformers.pipeline("fill-mask", "out", device="cpu")(text)[0]["token"] == ours[0, 3].argmax()
    assert SentenceTransformer("out", device="cpu").encode([text, "w9"]).shape == (2, 32)

    if not STREAMING_PYTHON.exists():
        pytest.skip("the last check needs transformers 4.48: run `make test`")
    old = json.loads(subprocess.check_output([STREAMING_PYTHON, ROOT / "tests/support/open_export.py", "out", text]))
    assert old["version"].startswith("4.48") and old["guess"] == ours[0, 3].argmax()
    torch.testing.assert_close(torch.tensor(old["logits"]), ours, atol=1e-4, rtol=1e-4)


def test_the_fast_template_goes_from_causal_to_masked_and_exports_an_encoder(project):
    command("init", "fast", "--template", "fast")
    settings = [*SMALL, *sizes(16, 2), "max_seq_len=32", "max_duration=2000tok", "eval_interval=0"]
    settings += ["train_loader.dataset.schedule=[{at: 1200tok, mlm_probability: 0.15}]"]
    settings += ["train_loader.batch_size_warmup_global_min_size=4", "train_loader.batch_size_warmup_tokens=200tok"]
    seen = []

    class Kind(flexbert.Callback):
        def after_step(self, run):
            seen.append(run.model.config.causal_mask)

    run = flexbert.train("fast/config.yaml", *settings, callbacks=[Kind()])
    assert seen[0] and not seen[-1] and seen == sorted(seen, reverse=True)
    assert list(torch.load(run.folder / "latest-rank0.pt", weights_only=False)["state"]["optimizers"]) == ["Muon"]
    command("export", run.folder, "out")
    assert transformers.AutoConfig.from_pretrained("out").architectures == ["ModernBertForMaskedLM"]


def test_the_retriever_template_goes_from_random_weights_to_an_embedder_in_one_command(project):
    from sentence_transformers import SentenceTransformer

    command("init", "--template=retriever", "--tokens=20k", "lab")
    prompts = "--query-prompt=search_query: ", "--document-prompt=search_document: "
    rows = write_rows("rows.jsonl", make_rows(40, negatives=7))
    command("prepare", rows, "--pairs", *prompts, "--tokenizer=tokenizer", "--out=pairs", "--validation=0.2")
    for name in ("title-body", "question-answer", "msmarco", "nq"):
        shutil.copytree("pairs", f"data/{name}")
    settings = [*sizes(16, 2), "device=cpu", "global_train_batch_size=16", "train_loader.num_workers=0"]
    settings += ["data_local=data", "eval_data_local=data", "max_seq_len=64", "stages.config.max_seq_len=32"]
    settings += ["eval_interval=1dur", "save_interval=1dur", "stages.embed-negatives.objective.matryoshka=[8]"]
    run = flexbert.train("lab/recipe.yaml", *settings, "stages.decay.max_duration=3000tok")
    command("export", run.folder, "out")
    assert SentenceTransformer("out", device="cpu").encode_query(["w5 w6"]).shape == (1, 16)
    assert run.model.config.rotary_emb_base == 160000 and len(list(project.folder.glob("checkpoints/*"))) == 5


def test_mosaic_bert(project):
    project.train(*SMALL, *sizes(16, 2), "max_duration=2ba", config=YAMLS / "mosaic-bert.yaml")
    assert flexbert.load_model("checkpoints/mosaic-bert-base").config.attention_layer == "alibi"


def test_continued_pretraining_with_a_larger_vocabulary_outlives_its_source(project):
    save_small_modernbert(project.folder / "published")
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    write_tokenizer(project.folder / "larger", size=130)
    settings = [*SMALL, "max_seq_len=32", "model.pretrained_checkpoint=published", "model.tokenizer_name=larger"]
    log = project.train(*settings, "max_duration=2ba", config=YAMLS / "continued-pretraining.yaml").log
    assert "96 tokens keep their embeddings, and 34" in log
    shutil.rmtree("published")
    project.train(*settings, "max_duration=3ba", config=YAMLS / "continued-pretraining.yaml")
    assert flexbert.load_model("checkpoints/modernbert-continued").config.vocab_size == 136


def test_continued_pretraining_of_modernbert_base_starts_at_transformers_loss(project, modernbert_base):
    from flexbert.data.order.plan import Plan, first_phase
    from flexbert.data.tokenizer import masker_for
    from tests.support.corpus import masking_collator

    tokenizer, config = load_tokenizer(modernbert_base), YAMLS / "continued-pretraining.yaml"
    write_dataset(
        project.folder / "english/train", [tokenizer((ROOT / "LICENSE").read_text()[300:1900]).input_ids[:160]]
    )
    settings = ["data_local=english", "max_seq_len=160", "global_train_batch_size=1", "max_duration=1ba", "device=cpu"]
    settings += ["eval_interval=0", "save_folder=null", "autoresume=false"]
    log = project.train(*settings, config=config).log

    loader = load_config(config, settings).train_loader
    plan = Plan(sources := open_sources(loader), first_phase(loader, sources, 1))
    batch = masking_collator(plan, loader.dataset, masker_for(tokenizer))(plan.samples(1), 1)
    labels = torch.full((1, 160), -100)
    labels[0, batch["target_indices"]] = torch.from_numpy(batch["labels"]).long()
    with torch.no_grad():
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(modernbert_base)
        loss = theirs(torch.from_numpy(batch["input_ids"])[None].long(), labels=labels).loss
    assert float(log.split("| loss ")[1].split()[0]) == pytest.approx(loss.item(), abs=2e-4)


@pytest.mark.parametrize("world_size", [8, 48, 64])
@pytest.mark.parametrize(("size", "smallest", "full"), [("base", 768, 4608), ("large", 448, 4928)])
def test_the_batch_grows_as_published_on_any_number_of_gpus(project, size, smallest, full, world_size):
    config = load_config(
        YAMLS / f"modernbert/{size}-pretrain.yaml", ["data_local=data", "device_train_microbatch_size=7"]
    )
    (phase,) = data_history(config, open_sources(config.train_loader), Start(), world_size).phases
    assert [rows for _, rows in phase.warmup] == list(range(smallest, full, smallest))
    assert phase.warmup[-1][0] == config.train_loader.batch_size_warmup_tokens


@pytest.mark.parametrize(("tokens", "rate"), [(899e9, 5e-4), (900e9, 5e-5), (1700e9, 5e-5)])
def test_the_large_model_has_the_published_rates(tokens, rate):
    config = load_config(YAMLS / "modernbert/large-pretrain.yaml")
    clock = Clock(Timeline(config.max_duration, config.max_duration), tokens=int(tokens))
    assert config.optimizer.lr * Schedule(config.scheduler)(clock) == pytest.approx(rate)
