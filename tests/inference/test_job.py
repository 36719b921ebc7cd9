"""The job behind `predict` and `embed`: its formats, and what it guarantees after kills and on several workers."""

import csv
import json
import os
import random
import signal
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import flexbert
from flexbert.inference import job
from flexbert.inference.job import Share, shares_of_parts
from flexbert.inference.journal import Journal
from flexbert.inference.runner import Runner, pack_by_tokens
from flexbert.system.locks import locked
from tests import simulated_gpu
from tests.inference.conftest import LABELS, logits_by_transformers, make_texts, read_rows, write_corpus, write_rows
from tests.inference.processes import die_at_file_operation, start
from tests.support.project import command, contents_of

pytestmark = pytest.mark.usefixtures("folder", "small_chunks")

PREDICT = ["predict", "classifier", "corpus", "--out"]


@pytest.fixture
def computed(monkeypatch):
    """The number of examples in each chunk that a model has run on. Past `computed.limit` chunks, it is Ctrl-C."""

    class Sizes(list):
        limit = None

    def launch(self, forward, examples):
        if len(sizes) == sizes.limit:
            sizes.limit = None
            raise KeyboardInterrupt
        sizes.append(len(examples))
        return original(self, forward, examples)

    sizes, original = Sizes(), Runner._launch
    monkeypatch.setattr(Runner, "_launch", launch)
    return sizes


def hidden_files():
    return sorted(path.name for path in Path().glob(".*"))


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv", "o.tsv", "o.parquet", "shards"])
def test_each_format_has_transformers_probabilities_for_each_row_in_order(out):
    rows = write_corpus()
    assert "174 rows" in command(*PREDICT, out)
    if out == "o.jsonl":
        found = pd.DataFrame(read_rows(out))
    elif out.endswith("sv"):
        found = pd.read_csv(out, sep="," if out == "o.csv" else "\t", converters={"probabilities": json.loads})
    else:
        found = pd.read_parquet(out)
    expected = logits_by_transformers("classifier", [row["text"] for row in rows]).softmax(1)
    assert found[["id", "text"]].to_dict("records") == rows
    assert [*found.prediction] == [LABELS[best] for best in expected.argmax(1)]
    assert np.allclose(pd.DataFrame([*found.probabilities])[LABELS], expected, atol=1e-5)
    assert not hidden_files() and (out != "shards" or len(os.listdir(out)) > 3)


def test_scores_go_to_npy_and_names_of_labels_do_not():
    rows = write_corpus()
    command("predict", "scorer", "corpus", "--out", "o.npy")
    expected = logits_by_transformers("scorer", [row["text"] for row in rows])[:, 0]
    assert np.allclose(np.load("o.npy", mmap_mode="r"), expected, atol=1e-5)
    assert "Write .parquet" in command(*PREDICT, "names.npy", code=2)
    assert not hidden_files() and not Path("names.npy").exists()


def test_columns_and_types_that_appear_late_are_kept():
    rows = [{"text": "w5", "score": 1, "note": None}] * 20 + [
        {"late": "=1,\n2", "text": "w6", "score": 0.5, "note": "a"}
    ]
    write_rows("corpus/a.jsonl", rows)
    command(*PREDICT, "o.csv")
    with open("o.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [(row["text"], row["late"]) for row in table] == [("w5", "")] * 20 + [("w6", "'=1,\n2")]
    command(*PREDICT, "o.parquet")
    table = pd.read_parquet("o.parquet")
    assert [*table.score] == [1] * 20 + [0.5] and [table.late[20], table.note[20]] == ["=1,\n2", "a"]
    write_rows("corpus/b.jsonl", [{"text": "w7", "score": "high"}])
    assert "score" in command(*PREDICT, "clash.parquet", code=2) and not Path("clash.parquet").exists()


@pytest.mark.parametrize("name", ["corpus", "corpus/*.jsonl", "link/1.jsonl"])
def test_no_input_is_replaced_however_it_is_named(name):
    write_corpus()
    Path("link").symlink_to("corpus")
    before = contents_of("corpus")
    assert "also an input" in command("predict", "classifier", name, "--out", "corpus/1.jsonl", code=2)
    assert "would be lost" in command("predict", "classifier", name, "--out", "corpus", code=2)
    assert contents_of("corpus") == before


def test_after_20_kills_on_one_to_three_ranks_the_output_is_that_of_one_calm_run():
    def contents(name):
        return [path.read_bytes() for path in (sorted(Path(name).iterdir()) if Path(name).is_dir() else [Path(name)])]

    rows, draw, launches, kills = write_corpus(), random.Random(0), count(), 0
    for number in count():  # a job that finishes before the last kill is followed by another
        out, calm, flags = f"{number}.killed.jsonl", f"{number}.calm.jsonl", ["--shards"] * (number % 2)
        command(*PREDICT, calm, *flags)
        assert [json.loads(line)["id"] for line in b"".join(contents(calm)).splitlines()] == [*range(len(rows))]
        while not Path(out).exists():
            before = partial(die_at_file_operation, draw.randrange(90)) if kills < 10 * (number + 1) else None
            ranks = start(*PREDICT, out, *flags, ranks=1 + next(launches) % 3, before=before).wait()
            assert set(ranks.codes) <= {0, -signal.SIGKILL}, ranks.log
            kills += ranks.codes.count(-signal.SIGKILL)
        assert contents(out) == contents(calm)
        command(*PREDICT, out, *flags)
        assert contents(out) == contents(calm) and not Path(f".{out}.progress").exists()
        if kills >= 20 and number:
            break


def test_an_interrupted_job_computes_no_row_twice_and_a_finished_one_none(computed):
    rows = write_corpus()
    computed.limit = 12
    command(*PREDICT, "o.jsonl", code=130)
    assert not Path("o.jsonl").exists()
    assert "differs in its model" in command("predict", "scorer", "corpus", "--out", "o.jsonl", code=2)
    assert "differs in its options" in command(*PREDICT, "o.jsonl", "--max-seq-len", 8, code=2)
    command(*PREDICT, "o.jsonl")
    assert "already written" in command(*PREDICT, "o.jsonl", both=True)
    assert sum(computed) == len(rows) == len(read_rows("o.jsonl"))
    cut = sum(len(row["text"].split()) > 6 for row in rows)
    assert f"{cut} rows were cut to 8" in command(*PREDICT, "o.jsonl", "--max-seq-len", 8, both=True)
    assert sum(computed) == 2 * len(rows)


def test_a_plug_ins_output_follows_its_code():
    write_corpus([3])
    config = json.loads(Path("classifier/config.json").read_text())
    Path("classifier/config.json").write_text(json.dumps(config | {"flexbert_task_inputs": {"kind": "mine"}}))
    for answer in (1, 2):
        Path("mine.py").write_text(
            "import flexbert\nfrom flexbert.tasks.classification import Classification\n"
            "@flexbert.register('task', 'mine')\nclass Mine(Classification):\n"
            f"  def predict(self, _): return dict(a={answer})"
        )
        command(*PREDICT, "o.jsonl", "--imports", "mine.py")
        assert [row["a"] for row in read_rows("o.jsonl")] == [answer] * 3


def test_a_task_of_an_array_takes_each_share_that_no_other_is_at(monkeypatch, computed):
    rows = write_corpus()
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    Path(".array.parquet.progress").mkdir()
    with locked(Path(".array.parquet.progress/share-0-of-5")):  # as if that task were running
        assert "Other workers have the rest" in command(*PREDICT, "array.parquet", both=True)
    assert 0.7 * len(rows) < sum(computed) < len(rows) and not Path("array.parquet").exists()
    for task in (5, 1):  # the second starts when all is done
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        command(*PREDICT, "array.parquet")
    assert sum(computed) == len(rows) and not hidden_files()
    command(*PREDICT, "of-its-own.parquet")  # as where each task has its own files
    assert Path("array.parquet").read_bytes() == Path("of-its-own.parquet").read_bytes()


def test_a_bad_row_and_a_changed_file_are_named_and_only_changed_rows_are_computed_again(computed):
    rows = write_corpus([40])
    with open("corpus/0.jsonl", "a") as file:
        file.write('{"id": 40, "te')
    assert "0.jsonl, line 41" in command(*PREDICT, "o.jsonl", code=2) and not Path("o.jsonl").exists()
    rows[3]["text"] = "w9 w9"
    rows = write_rows("corpus/0.jsonl", [*rows, {"id": 40, "text": "w5"}])
    computed.clear()
    assert "0.jsonl has changed" in command(*PREDICT, "o.jsonl", both=True) and computed == [8, 1]
    command(*PREDICT, "anew.jsonl")
    assert read_rows("o.jsonl") == read_rows("anew.jsonl")


def test_a_file_that_changes_during_the_job_is_named(monkeypatch):
    rows, append = write_corpus(), Journal.append

    def append_and_change(*arguments):
        append(*arguments)
        if len(list(Path().glob(".*/*/keys.json"))) == 1:
            write_rows("corpus/0.jsonl", rows[:5])

    monkeypatch.setattr(Journal, "append", append_and_change)
    assert "0.jsonl changed while" in command(*PREDICT, "o.jsonl", code=2) and not Path("o.jsonl").exists()


@pytest.mark.parametrize("damage", ["torn", "zeros", "flipped", "newer"])
def test_damaged_progress_never_reaches_the_output(computed, damage):
    write_corpus()
    computed.limit = 5
    command(*PREDICT, "o.jsonl", code=130)
    (log,) = Path().glob(".*/*/*.log")
    content = log.read_bytes()
    if damage == "newer":
        Path(".o.jsonl.progress/settings.json").write_text(json.dumps({"format_version": job.FORMAT_VERSION + 1}))
        assert "Upgrade flexbert" in command(*PREDICT, "o.jsonl", code=2)
        return
    changed = {"torn": content[:-9], "zeros": content + bytes(99), "flipped": content.replace(b"w5", b"w6", 1)}
    log.write_bytes(changed[damage])
    if damage == "flipped":
        assert "damaged on disk" in command(*PREDICT, "o.jsonl", code=1) and not Path("o.jsonl").exists()
    command(*PREDICT, "o.jsonl")
    command(*PREDICT, "anew.jsonl")
    assert read_rows("o.jsonl") == read_rows("anew.jsonl")


def test_the_time_left_follows_from_the_rows_that_are_left(monkeypatch):
    write_corpus([100])
    shown, advance = [], job._Speed.advance

    def at_two_rows_a_second(self, rows):
        self.started = job.time.monotonic() - (self.computed + rows) / 2
        advance(self, rows)
        shown.append(str(self.progress))

    monkeypatch.setattr(job._Speed, "advance", at_two_rows_a_second)
    command(*PREDICT, "o.jsonl")
    assert shown[4] == "Predicting: 40 rows, 2 rows/s, about 30 s left"


@pytest.mark.gpu
@pytest.mark.parametrize("flags, dtype", [([], torch.bfloat16), (["--precision", "fp32"], torch.float32)])
def test_a_gpu_runs_in_the_precision_of_training_and_is_awaited_once_a_chunk(monkeypatch, computed, flags, dtype):
    rows, collect, types, waits_so_far = write_corpus([40]), Runner._collect, set(), []

    def spy(self, forward, launched):
        types.update(output.dtype for output in launched.outputs)
        waits_so_far.append((len(computed), len(waits)))
        return collect(self, forward, launched)

    monkeypatch.setattr(Runner, "_collect", spy)
    torch.set_float32_matmul_precision("highest")
    with simulated_gpu.record_waits() if simulated_gpu.is_active() else nullcontext([]) as waits:
        command(*PREDICT, "o.jsonl", "--microbatch-tokens", 50, *flags)
    assert types == {dtype} and torch.get_float32_matmul_precision() == "high"
    assert [launched for launched, _ in waits_so_far] == [2, 3, 4, 5, 5]  # the GPU is a chunk ahead
    if simulated_gpu.is_active():  # after the first chunk, which checks the kernels
        assert waits[waits_so_far[0][1] :] == [("event", "inference/runner.py:_collect")] * 5
    found = [[*row["probabilities"].values()] for row in read_rows("o.jsonl")]
    expected = logits_by_transformers("classifier", [row["text"] for row in rows]).softmax(1)
    assert np.allclose(found, expected, atol=0.05 if dtype == torch.bfloat16 else 2e-3)


@pytest.mark.gpu
def test_a_gpu_embeds_as_transformers_does_and_is_awaited_once_a_chunk():
    model, texts = flexbert.load_model("masked").cuda(), make_texts(24)
    flexbert.embed(model, texts[:1])  # which checks the kernels
    with simulated_gpu.record_waits() if simulated_gpu.is_active() else nullcontext() as waits:
        vectors = flexbert.embed(model, texts, microbatch_tokens=50)
    assert waits in (None, [("event", "inference/runner.py:_collect")] * 3)
    encoder = transformers.AutoModel.from_pretrained("masked")
    for text, vector in zip(texts, vectors, strict=True):
        mean = encoder(torch.tensor([model.tokenizer(text)["input_ids"]])).last_hidden_state[0].mean(0)
        assert torch.cosine_similarity(mean, torch.tensor(vector), dim=0) > 0.995


@given(st.integers(1, 30), st.integers(1, 12))
def test_each_chunk_of_each_part_has_one_worker(parts, workers):
    shares = [shares_of_parts(parts, Share(number, workers)) for number in range(workers)]
    for part in range(parts):
        own = sorted(each[part] for each in shares if part in each)
        assert own and own == [Share(number, len(own)) for number in range(len(own))]


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(1, 60))
def test_microbatches_hold_each_example_once_within_their_limit(lengths, limit):
    groups = pack_by_tokens(np.array(lengths), limit)
    assert sorted(number for group in groups for number in group) == [*range(len(lengths))]
    assert all(len(group) == 1 or sum(lengths[each] for each in group) <= limit for group in groups)
