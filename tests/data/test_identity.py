"""Wherever two tokenizers meet, a mismatch is an error or is mapped."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch

import flexbert
from flexbert.data.identity import Identity
from flexbert.errors import UserError
from tests.support.corpus import CLS, MASK, PAD, SEP, make_documents, write_dataset, write_tokenizer
from tests.support.project import command, contents_of

QUICK = ["max_duration=1ba", "eval_interval=0", "train_loader.num_workers=0"]
OTHER = "model.tokenizer_name=other"


def edited(folder, edit, name="other"):
    path = write_tokenizer(folder / name) / "tokenizer.json"
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def swap(first="w7", second="w8"):
    def edit(content):
        vocabulary = content["model"]["vocab"]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]

    return edit


def add_tokens(folder, *tokens, name="other"):
    path = str(write_tokenizer(folder / name) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens(list(tokens))
    tokenizer.save(path)


def prepare(project, out="prepared", tokenizer="tokenizer", **options):
    texts = project.folder / "texts.txt"
    if not texts.exists():
        texts.write_text("".join(" ".join(f"w{n}" for n in each[1:-1]) + "\n" for each in project.documents))
    return command("prepare", texts, "--tokenizer", tokenizer, "--out", out, "--workers", 1, **options)


def train(*overrides):
    return flexbert.train("config.yaml", *QUICK, *overrides)


@pytest.mark.parametrize("form", ["in place", "copied alone", "remote", "in a mixture", "from version 0.1.0"])
def test_prepared_data_refuses_a_tokenizer_that_differs_in_two_ids(project, form):
    prepare(project)
    edited(project.folder, swap())
    data = ["data_local=prepared"]
    if form == "copied alone":
        shutil.copytree("prepared/train", "copy/train")
        data = ["data_local=copy"]
    elif form == "remote":
        data = [f"train_loader.dataset.remote=file://{project.folder}/prepared", "data_local=fetched"]
    elif form == "in a mixture":
        data = ["train_loader.dataset.streams={a: {local: data}, b: {local: prepared}}"]
    elif form == "from version 0.1.0":
        (project.folder / "prepared/train/flexbert-tokenizer.json").unlink()
    with pytest.raises(UserError, match="train was made with another tokenizer"):
        train(*data, OTHER)
    assert train(*data).step == 1


def test_added_tokens_and_another_serialization_are_no_mismatch(project, caplog):
    prepare(project)
    edited(
        project.folder, lambda content: content["model"].update(vocab=dict(sorted(content["model"]["vocab"].items())))
    )
    train("data_local=prepared", OTHER, "save_folder=same")
    assert (
        "prepared/train: " in prepare(project, tokenizer="other")
        and "tokenizer" not in caplog.text.split("Opening")[-1]
    )
    add_tokens(project.folder, "<new>")
    train("data_local=prepared", OTHER, "model.model_config.vocab_size=104")
    assert "has 1 more tokens than that of prepared/train" in caplog.text


def test_one_id_that_was_added_for_two_tokens_is_a_mismatch(project):
    add_tokens(project.folder, "<code>", name="first")
    add_tokens(project.folder, "<math>")
    prepare(project, tokenizer="first")
    with pytest.raises(UserError, match="the id 96 is '<code>' there and '<math>' here"):
        train("data_local=prepared", OTHER, "model.model_config.vocab_size=104")


def test_the_same_ids_under_another_normalizer_are_an_error(project):
    prepare(project)
    edited(project.folder, lambda content: content.update(pre_tokenizer={"type": "Whitespace"}))
    with pytest.raises(UserError, match="splits text in another way"):
        train("data_local=prepared", OTHER)
    assert "other tokenizer" in prepare(project, tokenizer="other", code=2)


@pytest.mark.parametrize(("token", "splitter", "differs"), [("<b>", "Whitespace", True), ("Quick", None, False)])
def test_an_added_token_neither_hides_another_normalizer_nor_passes_for_one(project, token, splitter, differs):
    backend = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
    identity = Identity.of(backend)
    backend.add_tokens([token])
    if splitter:
        backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    with pytest.raises(UserError, match="splits text in another way") if differs else contextlib.nullcontext():
        identity.check(backend, "the data", "")


def test_a_checkpoint_refuses_another_tokenizer_wherever_its_weights_are_taken_as_they_are(project, caplog):
    train()
    edited(project.folder, swap())
    before = contents_of("run")
    for start in (
        ["max_duration=2ba"],
        ["run_name=next", "load_path=run", "reset_time=true"],
        ["run_name=next", "load_path=run", "load_weights_only=true"],
        ["run_name=next", "init_from_checkpoint.checkpoint_load_path=run"],
    ):
        with pytest.raises(UserError, match="was made with another tokenizer"):
            train(OTHER, *start)
    assert "another tokenizer" in command("export", "run", "out", "--tokenizer", "other", code=2)
    assert "another tokenizer" in command("doctor", "config.yaml", OTHER, "max_duration=2ba", code=2, both=True)
    assert contents_of("run") == before

    mapped = train(OTHER, "run_name=mapped", "model.pretrained_checkpoint=run", "optimizer.lr=1e-12").model
    table = project.weights()["bert.embeddings.tok_embeddings.weight"]
    torch.testing.assert_close(mapped.bert.embeddings.tok_embeddings.weight[[7, 8]], table[[8, 7]])
    assert "The vocabulary has changed" in caplog.text
    assert "another tokenizer" in command("average", "run", "mapped", "--out", "mean", code=2)


@pytest.mark.parametrize(("first", "last"), [(90, 91), (PAD, SEP), (SEP, CLS), (50281, 50282)])
def test_data_from_others_is_refused_if_it_has_another_tokenizers_frame(project, first, last):
    inside = [np.clip(document[1:-1], 5, 80) for document in make_documents(40)]
    write_dataset(project.folder / "theirs/train", [[first, *each, last] for each in inside])
    with pytest.raises(UserError, match=f"its documents begin with the id {first}.*the first reads"):
        train("data_local=theirs")
    if first < 96:
        assert train("data_local=theirs", "train_loader.dataset.check_tokenizer=false").step == 1


@pytest.mark.parametrize(
    ("frame", "said"),
    [
        (lambda each: each, "does not name its tokenizer. With this one, the first reads: '[CLS] w"),
        (lambda each: each[:8], "does not name its tokenizer"),
        (lambda each: each[1:-1], "do not begin with [CLS]"),
        (lambda each: [90, *np.clip(each[1:-1], 5, 80)], "do not begin with [CLS]"),
        (lambda each: [CLS, MASK, *each[1:-1], MASK, SEP], "may be masked already"),
        (lambda each: [*each[:9], *[PAD] * 9], "the padding will be trained on"),
    ],
    ids=["right", "cut", "bare", "one first word", "masked", "padded"],
)
def test_data_from_others_is_shown_with_any_doubt(project, caplog, frame, said):
    write_dataset(project.folder / "theirs/train", map(frame, make_documents(40)))
    if "masked" in said or "padding" in said:
        with pytest.raises(UserError, match=f"{said}.*check_tokenizer: false"):
            train("data_local=theirs")
    else:
        train("data_local=theirs")
        assert said in caplog.text


def test_a_tokenizer_that_never_adds_its_special_tokens_is_pointed_out(project):
    edited(project.folder, lambda content: content.update(post_processor=None))
    assert "declares the special tokens [CLS] and [SEP] but never adds" in prepare(project, "a", "other", both=True)
    assert "declares" not in prepare(project, "b", both=True)


def test_evaluating_on_the_training_data_is_pointed_out(project, caplog):
    train("eval_interval=1ba", "eval_subset_num_batches=1")
    assert "not a held-out one" not in caplog.text
    train("run_name=next", "eval_interval=1ba", "eval_subset_num_batches=1", "eval_loader.dataset.split=train")
    assert "also trains on its evaluation data, data/train" in caplog.text
