"""Every fix that a message proposes exists, and works when followed."""

import ast
import re
import shlex
from pathlib import Path

import pytest

import flexbert
from flexbert.errors import UserError
from tests.release.test_surface import COMMANDS, surface
from tests.support.project import ROOT, command

OTHERS_FLAGS = {
    "--gpus-per-node",
    "--array",
    "--shm-size",
    "--help",
    "--jobs",
    "--nodes",
    "--noheader",
    "--time",
    "--nproc",
    "--output",
    "--overrides",
    "--parsable",
    "--test-only",
    "--torch-backend",
    "--version",
}
OTHERS_KEYS = {"base_model_name_or_path"}  # peft's
QUICK = ["max_duration=1ba", "train_loader.num_workers=0"]


def texts_in_the_source():
    for path in sorted(ROOT.glob("flexbert/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node.value


def flags_of(*names):
    return {flag for name in names for parameter in COMMANDS[name].params for flag in parameter.opts}


def test_every_flag_and_command_in_a_message_exists():
    for place, text in texts_in_the_source():
        named = re.findall(r"(?:`|: )flexbert (\w+)", text)
        assert set(named) <= set(COMMANDS), place
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text)) <= flags_of(*COMMANDS) | OTHERS_FLAGS, place
        for name, flag in re.findall(r"`flexbert (\w+) [^`]*?(--[a-z0-9-]+)", text):
            assert flag in flags_of(name), place


def test_a_reader_of_tasks_names_only_flags_that_finetune_has():
    for place, text in texts_in_the_source():
        if re.search(r"data/records|tasks/(examples|kinds|labels|rows|supervised)", place):
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text)) <= flags_of("finetune"), place


def test_every_key_in_a_message_exists():
    keys = {line.removeprefix("key ") for line in surface() if line.startswith("key ")}
    sections = "|".join({key.split(".")[0] for key in keys if "." in key})
    for place, text in texts_in_the_source():
        for key in re.findall(rf"(?<![\w./])(?:{sections})(?:\.[a-z_0-9]+)+(?![\w(])", text):
            key = re.sub(r"\.\d+\b", "", key)  # an index into a list
            assert (
                key in keys
                or "upstream_finetuning" in place
                or key.endswith((".safetensors", ".py", ".eval", ".bert", ".task_head"))
            ), f"{place}: {key}"
        for key in re.findall(r"\b(?:[Ss]et|[Rr]aise|[Ll]ower|[Rr]emove) ([a-z]+_[a-z_]+)\b", text):
            assert any(each.split(".")[-1] == key for each in keys | OTHERS_KEYS), f"{place}: {key}"


@pytest.mark.parametrize(
    ("mistake", "advice", "followed"),
    [
        ("save_folder=null", "Set one", "save_folder=out"),
        (
            "model.model_config.vocab_size=8",
            "allow_embedding_resizing: true",
            "model.model_config.allow_embedding_resizing=true",
        ),
        (
            "model.model_config={embedding_layer: absolute_pos, max_position_embeddings: 8}",
            "embedding_layer: sans_pos",
            "model.model_config.embedding_layer=sans_pos",
        ),
        ("model.model_config.sliding_window=-1", "or remove it", "model.model_config.global_attn_every_n_layers=-1"),
        (
            "model.model_config.loss_kwargs.return_z_loss=true",
            "lse_square_scale above 0",
            "model.model_config.loss_kwargs.lse_square_scale=1e-4",
        ),
        ("model.model_config.rotary_emb_dim=3", "Set rotary_emb_dim to an even", "model.model_config.rotary_emb_dim=4"),
        (
            "model.model_config={cuda_graphs: true, attention_backend: sdpa}",
            "Set it to auto",
            "model.model_config.attention_backend=auto",
        ),
        ("train_loader.dataset.split=null", "set the dataset's `split`", "train_loader.dataset.split=train"),
        ("train_loader.dataset.suppress_masking=true", "or set that objective", "objective.name=causal_lm"),
        ("train_loader.dataset.mask_replace_prob=1", "Lower one", "train_loader.dataset.random_replace_prob=0"),
        ("scheduler.t_warmup=1", "Write 1ba", "scheduler.t_warmup=1ba"),
        ("optimizer.momentum=0.9", "for muon", "optimizer.name=muon"),
        ("train_loader.mask_token_id=7", "Remove that key", "train_loader.mask_token_id=null"),
    ],
)
def test_advice_on_a_new_run_works(project, mistake, advice, followed):
    with pytest.raises(UserError, match=re.escape(advice)):
        flexbert.train("config.yaml", *QUICK, mistake)
    assert flexbert.train("config.yaml", *QUICK, mistake, followed).step == 1


@pytest.mark.parametrize(
    ("mistake", "advice", "followed"),
    [
        ("autoresume=false max_duration=2ba", "autoresume: true", "autoresume=true"),
        ("autoresume=false seed=3", "choose another save_folder", "save_folder=next"),
        ("optimizer.lr=1e-4", "load_weights_only=true", "save_folder=next load_path=run load_weights_only=true"),
        ("max_duration=2ba max_seq_len=16", "reset_data", "reset_data=false"),
        ("max_duration=2ba train_loader.dataset.shuffle_seed=1", "reset_data", "reset_data=true"),
        ("max_duration=2ba train_loader.dataset.split=validation", "reset_data", "reset_data=true"),
        (
            "max_duration=2ba optimizer.name=adamw",
            "load_weights_only: true",
            "save_folder=next load_path=run load_weights_only=true",
        ),
        ("save_folder=next load_path=run", "reset_time: true", "reset_time=true"),
    ],
)
def test_advice_on_a_run_that_has_saved_works(project, mistake, advice, followed):
    flexbert.train("config.yaml", *QUICK)
    with pytest.raises(UserError, match=re.escape(advice)):
        flexbert.train("config.yaml", *QUICK, *mistake.split())
    assert "loss" in flexbert.train("config.yaml", *QUICK, *mistake.split(), *followed.split()).metrics


ROWS = "w5 w6,a\nw7,b\nw8 w9,a\nw6,b\n"


@pytest.mark.parametrize(
    ("name", "content", "advice", "followed"),
    [
        ("a.dat", "text,label\n" + ROWS, "--format", "--format csv"),
        ("a.txt", "text,label\n" + ROWS, "--format", "--format csv"),
        ("a.csv", ROWS, "--columns", "--columns text,label"),
        ("a.csv", "body,label\n" + ROWS, "--text", "--text body"),
        ("a.csv", "text,class\n" + ROWS, "--label", "--label class"),
        ("a.csv", "text,label\ncaf\xe9,a\n" + ROWS, "--encoding cp1252", "--encoding cp1252"),
        ("a.csv", 'text,label\nw5,"a,b"\nw6,a\nw7,"b,c"\nw8,c\n', "--kind multi_label", "--kind multi_label"),
        ("a.tsv", "w5\tX\nw6\tY\n\nw7\tY\nw8\tX\n", "--kind token_classification", "--kind token_classification"),
    ],
)
def test_advice_on_a_tasks_file_works(project, name, content, advice, followed):
    flexbert.train("config.yaml", *QUICK)
    Path(name).write_text(content, "cp1252")
    arguments = ["finetune", "run", "--train", name, "--eval", name, "--out", "out", "--epochs", 1]
    assert advice in command(*arguments, code=2)
    command(*arguments, *shlex.split(followed))
    assert Path("out/metrics.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "advice", "followed"),
    [
        ("a.dat", "w5\nw6\n", "--format", "--format text"),
        ("a.jsonl", '{"body": "w5"}\n', "--text", "--text body"),
        ("a.jsonl", '{"text": "w5"}\n{broken\n', "--skip-bad", "--skip-bad"),
        ("a.txt", "caf\xe9 w5\n", "--encoding cp1252", "--encoding cp1252"),
    ],
)
@pytest.mark.parametrize("program", ["prepare", "tokenizer"])
def test_advice_on_a_corpus_works(project, program, name, content, advice, followed):
    Path(name).write_text(content, "cp1252")
    own = "--tokenizer tokenizer --validation 0 --workers 1" if program == "prepare" else "--vocab-size 400"
    arguments = [program, name, "--out", "out", *own.split()]
    assert advice in command(*arguments, code=2)
    command(*arguments, *followed.split())
