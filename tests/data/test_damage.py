"""Every reader of a shard or a model checks it, and no check destroys its evidence."""

import hashlib
import json
import os
import random
import resource
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import flexbert
from flexbert.data.prepare import encoder
from flexbert.data.storage import checksums, mds, shards
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.errors import UserError
from tests.data.test_identity import QUICK, prepare, train
from tests.support.jobs import wait_until
from tests.support.project import command, contents_of

SHARD = Path("prepared/train/shard.00000.00000.mds")


def flip(path, at, keeps_time=False):
    status, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    if keeps_time:  # as when a disk rots
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("lost", [None, "meta.json", "*.lengths", "*.documents"])
def test_a_flipped_bit_is_named_by_every_command_and_every_time(project, lost):
    prepare(project)
    for path in SHARD.parent.glob(f"flexbert-index/{lost}"):
        path.unlink()
    flip(SHARD, -2)
    for _ in range(2):
        for arguments in (["inspect", "prepared", "--verify"], ["index", "prepared", "--checksums"]):
            assert f"{SHARD} is damaged" in command(*arguments, code=2)
        assert f"{SHARD} is damaged" in prepare(project, code=2)
        with pytest.raises(UserError, match=f"{SHARD} is damaged"):
            train("data_local=prepared")
    flip(SHARD, -2)
    assert "Every shard is sound." in command("inspect", "prepared", "--verify")
    assert len(list(SHARD.parent.glob("flexbert-index/*.crc32"))) == 1


def test_damage_that_no_time_or_probe_shows_is_found_when_the_document_is_read(project):
    prepare(project)
    flip(SHARD, -2, keeps_time=True)
    dataset = NoStreamingDataset(SHARD.parent)
    assert dataset[0].tolist() == project.documents[0].tolist()
    with pytest.raises(UserError, match=rf"{SHARD} is damaged \(its sample {len(dataset) - 1} fails its checksum"):
        dataset[len(dataset) - 1]


def test_verify_claims_no_more_than_it_can_know_of_data_without_checksums(project):
    assert "has no checksums" in command("inspect", "data/train", "--verify")
    flip(Path("data/train/shard.00000.mds"), -4)
    for _ in range(2):
        assert "has changed since it was indexed" in command("inspect", "data/train", "--verify", code=2)
    with pytest.raises(UserError, match="has changed since it was indexed"):
        train()


def test_index_writes_checksums_by_default(project):
    command("index", "data/train")
    flip(Path("data/train/shard.00000.mds"), -2, keeps_time=True)
    with pytest.raises(UserError, match="fails its checksum"):
        list(NoStreamingDataset(Path("data/train")))


@pytest.mark.parametrize("patience", [20, 0])
def test_a_large_dataset_with_only_mds_hashes_is_checked_once_beside_the_reads(project, monkeypatch, patience):
    monkeypatch.setattr(checksums, "_BYTES_READ_UNASKED", 0)
    monkeypatch.setattr(checksums, "_PATIENCE", patience)
    folder = Path("data/train")
    manifest = json.loads((folder / "index.json").read_text())
    for blob in (shard["raw_data"] for shard in manifest["shards"]):
        blob["hashes"] = {"sha1": hashlib.sha1((folder / blob["basename"]).read_bytes()).hexdigest()}
    (folder / "index.json").write_text(json.dumps(manifest))
    flip(folder / "shard.00000.mds", -4)
    dataset = NoStreamingDataset(folder)
    with pytest.raises(UserError, match=r"shard.00000.mds is damaged \(it fails its sha1"):
        wait_until(lambda: dataset[0] is None, "the check")

    flip(folder / "shard.00000.mds", -4)
    NoStreamingDataset(folder)[0]
    wait_until(lambda: list(folder.glob("flexbert-index/checked-*/0-*")), "the check")
    monkeypatch.setattr(checksums, "_PATIENCE", 1000)
    monkeypatch.setattr(checksums.PageChecksums, "load", None)
    assert NoStreamingDataset(folder)[0].tolist() == project.documents[0].tolist()


def test_a_shard_that_is_truncated_while_it_is_mapped_is_named(project):
    dataset = NoStreamingDataset(project.folder / "data/train")
    dataset[0]
    os.truncate("data/train/shard.00000.mds", 0)
    with pytest.raises(UserError, match=r"shard.00000.mds is damaged \(it is truncated"):
        dataset[1]
    shards._kept_map.cache_clear()


def test_an_index_that_would_cut_a_document_short_is_noticed(project):
    lengths = np.fromfile(path := NoStreamingDataset(project.folder / "data/train").index.path, "<u4")
    lengths.clip(max=5).tofile(path)
    with pytest.raises(UserError, match="is longer than the index says"):
        train()


def test_a_model_whose_logits_are_nan_labels_and_scores_nothing(project):
    Path("rows.csv").write_text("text,label\nw5,a\nw6,b\n")
    run = train()
    command("finetune", run.folder, "--train", "rows.csv", "--eval", "rows.csv", "--out", "tuned", "--epochs", 1)
    content = torch.load("tuned/best-rank0.pt", weights_only=False)
    content["state"]["model"]["model.classifier.bias"].fill_(torch.nan)
    torch.save(content, "broken.pt")
    assert "are NaN" in command("predict", "broken.pt", "rows.csv", "--out", "said.csv", code=2)
    assert "are NaN" in command("evaluate", "broken.pt", "--test", "rows.csv", code=2)


def limit_files_in_workers():
    os.register_at_fork(after_in_child=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)))


def test_a_worker_that_gets_no_shared_memory_says_so(project):
    job = project.start(*QUICK[:2], "stall_timeout=60", fault=limit_files_in_workers)
    assert job.wait().codes == [1] and "cannot get" in job.log and "shared memory" in job.log


def test_prepare_skips_only_work_whose_inputs_are_the_same_and_whose_outputs_are_whole(project):
    first = prepare(project)
    texts = project.folder / "texts.txt"
    texts.write_text(text := texts.read_text())
    shutil.rmtree("prepared/tokenizer")
    assert prepare(project) == first and Path("prepared/tokenizer/tokenizer.json").exists()

    before = contents_of("prepared")
    texts.write_text(text.replace("w11", "w12"))
    assert "texts.txt has changed since it went into prepared" in prepare(project, code=2)
    assert contents_of("prepared") == before
    texts.write_text(text)
    SHARD.unlink()
    assert f"{SHARD} is missing" in prepare(project, code=2)


def test_every_reader_refuses_damaged_weights(project):
    train("max_duration=2ba", "save_interval=1ba")
    command("export", "run", "exported")
    path = Path("run/ep0-ba2-rank0.pt")
    entry = max(zipfile.ZipFile(path).infolist(), key=lambda each: each.file_size * ("/data/" in each.filename))
    flip(path, entry.header_offset + 1000)
    flip(Path("exported/model.safetensors"), -3)
    Path("rows.csv").write_text("text,label\nw5,a\nw6,b\n")
    for model in (path, "run", "exported"):
        with pytest.raises(UserError, match="is damaged"):
            flexbert.load_model(model)
        with pytest.raises(UserError, match="is damaged"):
            train("run_name=next", f"model.pretrained_checkpoint={model}")
        for arguments in (
            ["export", model, "out"],
            ["average", model, "run/ep0-ba1-rank0.pt", "--out", "out"],
            ["finetune", model, "--train", "rows.csv", "--eval", "rows.csv", "--out", "out"],
        ):
            assert "is damaged" in command(*arguments, code=2)
    assert f"{path} is damaged" in command("inspect", "run", "--verify", code=2)
    assert "such as run/ep0-ba1-rank0.pt" in command("export", "run", "out", code=2)


def as_upstream_stores_it(model, path, **options):
    config = {"content": model.config.to_dict() | {"model_type": "bert"} | options, "class": "src.FlexBertForMaskedLM"}
    state = {"model": model.state_dict(prefix="model."), "integrations": {"huggingface": {"model": {"config": config}}}}
    torch.save({"state": state}, path)


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [("rotary_emb_base_local", 1e4, "local_attn_rotary_emb_base"), ("causal_mask", True, ""), ("qk_norm", True, "")],
)
def test_a_forks_option_in_a_checkpoint_is_refused_by_name(project, option, value, advice):
    as_upstream_stores_it(train().model, "fork.pt", **{option: value})
    message = command("export", "fork.pt", "out", "--tokenizer", "tokenizer", code=2)
    assert option in message and advice in message
    start = "run_name=next", "load_path=fork.pt", "load_weights_only=true"
    with pytest.raises(UserError, match=rf"load_ignore_options: \[{option}\]"):
        train(*start)
    assert train(*start, f"load_ignore_options=[{option}]").step == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_transformers_weights_load_from_torchs_files(project, zipped):
    expected = train().model.state_dict()
    command("export", "run", "exported")
    weights = {name: each.clone() for name, each in load_file("exported/model.safetensors").items()}
    os.remove("exported/model.safetensors")
    torch.save(weights, "exported/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(flexbert.load_model("exported").state_dict(), expected)
    torch.save({"state": {"model": weights}} if zipped else weights, "wrapped.pt")
    run = train("run_name=next", "load_path=wrapped.pt", "load_weights_only=true", "optimizer.lr=1e-12")
    torch.testing.assert_close(run.model.state_dict(), expected)


@pytest.mark.parametrize(
    ("encoding", "is_taken"), [("int", False), ("uint32", False), ("json", False), ("str", False), ("bytes", True)]
)
def test_a_column_named_tokens_beside_a_text_is_taken_only_if_it_can_hold_ids(encoding, is_taken):
    layout = mds.Layout((("text", "str", None), ("tokens", encoding, None)))
    assert layout.token_column == ("tokens" if is_taken else None)


def test_a_missing_validation_split_is_not_blamed_on_the_training_one(project):
    prepare(project)
    shutil.rmtree("prepared/validation", ignore_errors=True)
    with pytest.raises(UserError, match="a larger --validation"):
        train("eval_interval=1ba", "eval_loader.dataset.local=prepared")


WORDS = [
    "a",
    "aaaa",
    "the",
    "Fox's",
    "12345",
    "caf\u00e9",
    "\u4e2d\u6587",
    "\U0001f600",
    " ",
    "  ",
    "\n",
    ".",
    "x" * 150,
]


def trained(kind):
    model, trainer, splitter = {
        "bytes": (models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel(add_prefix_space=False)),
        "prefixed": (models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
        "wordpiece": (models.WordPiece(), trainers.WordPieceTrainer, pre_tokenizers.BertPreTokenizer()),
        "unigram": (models.Unigram(), trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizers.NFC()
    texts = ["".join(random.Random(seed).choices(WORDS, k=30)) for seed in range(30)]
    tokenizer.train_from_iterator(texts, trainer(vocab_size=90, special_tokens=["[UNK]"], show_progress=False))
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "prefixed", "wordpiece", "unigram"])
def test_a_long_text_gets_the_same_ids_in_pieces_as_whole(kind, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE", 2000)
    monkeypatch.setattr(encoder, "_MARGIN", 700)
    tokenizer = trained(kind)

    @settings(max_examples=12)
    @given(st.integers(0, 1000), st.lists(st.sampled_from(WORDS), min_size=1, max_size=8))
    def check(seed, words):
        text = "".join(random.Random(seed).choices(words, k=4000))[:7000]
        found = encoder.encode_in_pieces(tokenizer, text, np.dtype("uint16"))
        assert found.tolist() == tokenizer.encode(text, add_special_tokens=False).ids

    check()
