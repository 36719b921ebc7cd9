"""A tiny recipe: pretraining, context extension on other data, decay on both, and an embedding stage."""

import json
from pathlib import Path

from tests.retrieval.conftest import make_rows, write_rows
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import command

STAGES = {
    "pretrain": """
extends: config.yaml
data_local: web
max_seq_len: 16
max_duration: 8ba
train_loader: {num_workers: 0, batch_size_warmup_min_size: null, batch_size_warmup_tokens: null}
scheduler: {t_decay: 0ba}
""",
    "extend": """
extends: pretrain.yaml
data_local: long
max_seq_len: 32
model: {model_config: {rotary_emb_base: 160000.0}}
optimizer: {lr: 1e-3}
scheduler: {name: constant_with_warmup, t_warmup: 0ba}
""",
    "decay": """
extends: extend.yaml
train_loader: {dataset: {local: null, streams: {web: {local: web}, long: {local: long}}}}
scheduler: {name: one_minus_sqrt, t_decay: 1dur}
max_duration: 6ba
""",
    "embed": """
objective: {name: embedding}
train_loader: {dataset: {local: pairs, split: train, max_seq_len: 64, shuffle: true}, num_workers: 0}
optimizer: {name: adamw, lr: 1e-3}
scheduler: {name: linear_decay_with_warmup, t_warmup: 1ba}
max_duration: 4ba
global_train_batch_size: 8
count_padding_tokens: false
""",
}

# A plug-in that kills rank 1 once within the second stage, and once between the third and the fourth.
KILLS = """
import os, signal
from pathlib import Path
import flexbert

def kill_once(name):
    if os.environ["RANK"] == "1" and not Path(name).exists():
        Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)

@flexbert.register("callback", "kills")
class Kills(flexbert.Callback):
    def after_step(self, run):
        if (run.folder.name, run.step) == ("extend", 7):
            kill_once("killed-within")

    def on_end(self, run):
        if run.folder.name == "decay":
            kill_once("killed-between")
"""


def write(project):
    for seed, name in enumerate(("web", "long"), 2):
        write_dataset(project.folder / name / "train", make_documents(200, seed))
    rows = write_rows("pairs.jsonl", make_rows(40))
    command("prepare", rows, "--pairs", "--tokenizer=tokenizer", "--out=pairs", "--validation=0", "--workers=1")
    for name, text in STAGES.items():
        Path(f"{name}.yaml").write_text(text)
    Path("recipe.yaml").write_text(f"stages: [{'.yaml, '.join(STAGES)}.yaml]\nsave_folder: runs\ndevice: cpu\n")


def batch(stage, step, *overrides):
    return json.loads(command("batch", "recipe.yaml", "--stage", stage, "--step", step, "--json", *overrides))


def assert_no_document_is_repeated(project):
    """The batches are those that were trained, by their digests."""
    seen = []
    for stage, default in (("pretrain", "web"), ("extend", "long"), ("decay", None)):
        for record in project.metrics(f"runs/{stage}"):
            found = batch(stage, record["step"])
            assert found["batch_digest"] == record["batch_digest"]
            seen += [(default or each["source"], each["epoch"], each["index"]) for each in found["documents"]]
    assert len(set(seen)) == len(seen) > 200 and {epoch for _, epoch, _ in seen} == {0}
