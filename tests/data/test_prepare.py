import gzip
import json
import multiprocessing
import os
import random
import signal
from itertools import pairwise

import numpy as np
import pytest

from flexbert.config.load import read_yaml, resolve
from flexbert.config.prepare import PrepareConfig
from flexbert.data.prepare import duplicates, job
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from tests.support.corpus import make_documents
from tests.support.jobs import processes_in, wait_until
from tests.support.project import ROOT, command

PREPARE = ["prepare", "--tokenizer", "tokenizer", "--workers", 1]


def write_texts(path, documents):
    path.write_text("".join(json.dumps({"text": " ".join(f"w{id}" for id in ids[1:-1])}) + "\n" for ids in documents))


def documents_in(folder):
    dataset = NoStreamingDataset(folder)
    return [dataset[number].tolist() for number in range(len(dataset))]


def bytes_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tokens_are_the_tokenizers_and_the_split_is_stable(project):
    documents = [document.tolist() for document in make_documents(600)]
    for name, count in (("small", 300), ("large", 600)):
        write_texts(project.folder / f"{name}.jsonl", documents[:count])
        command(*PREPARE, f"{name}.jsonl", "--out", name, "--validation", 0.2)
    train, held_out = (documents_in(project.folder / "large" / split) for split in ("train", "validation"))
    assert train == [document for document in documents if document not in held_out] and 90 < len(held_out) < 150
    assert documents_in(project.folder / "small/validation") == [each for each in documents[:300] if each in held_out]
    assert NoStreamingDataset(project.folder / "large/train")[0].dtype == np.uint8


@pytest.mark.parametrize(
    ("mode", "expected", "kept"),
    [("split", [[2, 5, 6, 7, 3], [2, 8, 3]], "4 of the texts' 4"), ("cut", [[2, 5, 6, 7, 3]], "3 of the texts' 4")],
)
def test_long_texts(project, mode, expected, kept):
    (project.folder / "a.txt").write_text("w5 w6 w7 w8")
    assert kept in command(*PREPARE, "a.txt", "--out", "out", "--max-seq-len", 5, "--long-documents", mode)
    assert documents_in(project.folder / "out/train") == expected


def die_at_commit(arguments, commits):
    """A kill -9 with a shard written and not yet recorded."""
    record = job.write_json

    def write_json(path, value):
        nonlocal commits
        if (commits := commits - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        record(path, value)

    job.write_json = write_json
    command(*arguments)


@pytest.mark.parametrize("filters", [[], ["--drop-duplicates", "--min-tokens", 3]])
def test_kills_workers_and_job_arrays_do_not_change_the_bytes(project, monkeypatch, filters):
    monkeypatch.setattr(job, "_BATCH_CHARACTERS", 2000)
    for number in range(3):
        write_texts(project.folder / f"{number}.jsonl", make_documents(500, seed=number))
    arguments = [*PREPARE, "?.jsonl", "--shard-mb", 0.004, "--validation", 0.1, *filters, "--out"]
    command(*arguments, "plain")

    for commits in (3, 4):
        process = multiprocessing.get_context("fork").Process(
            target=die_at_commit, args=([*arguments, "killed", "--workers", 2], commits)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        with pytest.raises(UserError, match="has not finished"):
            NoStreamingDataset(project.folder / "killed/train")
    wait_until(lambda: not processes_in(project.folder), "the workers to follow their parent")
    assert "other max_seq_len" in command(*arguments, "killed", "--max-seq-len", 9, code=2)
    command(*arguments, "killed", "--workers", 3)

    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for task in "10":
        assert not (project.folder / "array/train/index.json").exists()
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        command(*arguments, "array")
    assert (
        bytes_in(project.folder / "plain") == bytes_in(project.folder / "killed") == bytes_in(project.folder / "array")
    )
    assert len(list(project.folder.glob("plain/train/*.mds"))) > 6


def test_a_bad_record_stops_it_or_is_counted(project):
    (project.folder / "a.jsonl").write_text('{"text": "w5"}\n{"text": null}\n{"text": " "}\nnot JSON\n{"text": "w6"}\n')
    assert "a.jsonl, line 2: The column 'text' holds None" in command(*PREPARE, "a.jsonl", "--out", "out", code=2)
    assert not (project.folder / "out/train/index.json").exists()
    assert "1 were empty and 2 bad" in command(*PREPARE, "a.jsonl", "--out", "out", "--skip-bad")


def test_nothing_to_write_is_an_error_and_other_data_is_left_alone(project):
    (project.folder / "a.txt").write_text("\n\n")
    assert "No text is left" in command(*PREPARE, "a.txt", "--out", "out", code=2)
    assert "already holds a dataset" in command(*PREPARE, "a.txt", "--out", "data", code=2)


def test_a_recipe_with_flags_over_it(project):
    (project.folder / "a.csv").write_text("1,w5 w6\n")
    (project.folder / "recipe.yaml").write_text("inputs: [a.csv]\ncolumns: [id, body]\ntext: body\nout: nowhere")
    command(*PREPARE, "recipe.yaml", "--out", "out")
    assert documents_in(project.folder / "out/train") == [[2, 5, 6, 3]]
    for name in ("c4", "fineweb-edu"):
        assert PrepareConfig(**resolve(read_yaml(ROOT / f"data/{name}.yaml"), name)).out == f"data/{name}"


def test_a_trained_tokenizer_trains_and_exports_with_no_ids_typed(project):
    command("tokenizer", ROOT / "LICENSE", "--format", "text", "--vocab-size", 400, "--out", "mine")
    tokenizer, text = load_tokenizer("mine"), "The Licensor — 许可 [MASK]."
    ids = tokenizer(text).input_ids
    assert len(tokenizer) == 400 and tokenizer.decode(ids) == "[CLS]The Licensor — 许可[MASK].[SEP]"

    command("prepare", ROOT / "LICENSE", "--format", "text", "--tokenizer", "mine", "--out", "own")
    settings = ["data_local=own", "eval_interval=0", "max_duration=2ba", "model.tokenizer_name=own/tokenizer"]
    project.train(*settings, "model.model_config.allow_embedding_resizing=true")
    command("export", "run", "out")
    assert load_tokenizer("out")(text).input_ids == ids
    assert json.loads((project.folder / "out/config.json").read_text())["cls_token_id"] == ids[0]


def test_inspect_describes_and_verifies_a_dataset(project):
    (project.folder / "a.txt").write_text("w5\nw5 w6 w7 w8 w9 w10\n" + "w11 " * 12)
    command(*PREPARE, "a.txt", "--out", "out")
    found = json.loads(command("inspect", "out/train", "--max-seq-len", 8, "--verify", "--json"))
    assert (found["documents"], found["tokens"], found["largest_token_id"]) == (3, 25, 11)
    assert found["documents_up_to_length"] == {"4": 1, "8": 1, "16": 1} and found["samples"]["0"] == "[CLS] w5 [SEP]"
    assert found["share_lost_at_max_seq_len"] == {"8": pytest.approx(6 / 25)}
    assert "3 documents" in command("inspect", "out")

    (shard,) = project.folder.glob("out/train/*.mds")
    written = shard.stat()
    shard.write_bytes(shard.read_bytes()[:-2] + b"\x09\x03")
    os.utime(shard, ns=(written.st_atime_ns, written.st_mtime_ns))  # as rot would leave it
    assert f"{shard.name} is damaged (it fails its checksums)" in command("inspect", "out/train", "--verify", code=2)


@pytest.mark.parametrize("seed", range(3))
def test_the_first_copy_of_each_text_is_kept_across_runs_and_parts(project, monkeypatch, seed):
    monkeypatch.setattr(duplicates, "RUN_RECORDS", 25)
    draw = random.Random(seed)
    texts = [[draw.randrange(5, 9) for _ in range(draw.randrange(5))] for _ in range(400)]
    for number, (start, end) in enumerate(pairwise([0, 100, 100, 107, 400])):
        write_texts(project.folder / f"{number}.jsonl", [[2, *ids, 3] for ids in texts[start:end]])
    options = ["--shard-mb", 0.0003, "--validation", 0.3, "--min-tokens", 2, "--drop-duplicates"]
    printed = command(*PREPARE, "?.jsonl", "--out", "out", *options)

    distinct = list(dict.fromkeys(tuple(ids) for ids in texts if ids))
    expected = [[2, *ids, 3] for ids in distinct if len(ids) > 1]
    train, held_out = (documents_in(project.folder / "out" / split) for split in ("train", "validation"))
    assert sorted(train + held_out) == sorted(expected) and train == [ids for ids in expected if ids not in held_out]
    empty = texts.count([])
    assert f"Of 400 records, {empty} were empty" in printed
    assert f"Dropped: {400 - empty - len(distinct)} duplicates, 4 shorter than 2 tokens." in printed


ROWS = [
    {"text": "w5", "lang": "en", "score": 0.9, "spam": False, "meta": {"year": 2020}},
    {"text": "w6", "lang": "de", "score": 10.0, "spam": True, "meta": {"year": 1999}},
    {"text": "w7", "lang": "nan", "score": None, "spam": False, "meta": None},
    {"text": "w5", "lang": "EN ", "score": 2.0, "spam": False, "meta": {"year": 2024}},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_are_dropped_by_their_columns_alike_in_every_format(project, suffix):
    import pandas

    table = pandas.DataFrame(ROWS).astype({"score": "float32" if suffix == "parquet" else "float64"})
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_parquet("a.parquet")
    pandas.json_normalize(ROWS).to_csv("a.csv")
    cases = {
        "--keep lang=en,nan": [5, 7, 5],
        "--keep lang!=en --drop spam=true": [7],
        "--keep score>=0.9": [5, 6, 5],
        "--drop score<3": [6, 7],
        "--keep score=": [7],
        "--keep score==2": [5],
        "--keep meta.year>2000 --keep score<1": [5],
        "--drop score<1 --drop-duplicates": [6, 7, 5],
    }
    for number, (options, expected) in enumerate(cases.items()):
        printed = command(*PREPARE, f"a.{suffix}", "--out", number, *options.split())
        assert [ids[1] for ids in documents_in(project.folder / f"{number}/train")] == expected, options
    assert "Dropped: 1 by --drop 'score<1', 0 duplicates." in printed


@pytest.mark.parametrize(
    ("condition", "phrase"),
    [
        ("lang", "is not a condition"),
        ("score=>3", "is not a condition"),
        ("score>1,5", "one number"),
        ("language=en", "line 1: There is no column 'language'"),
        ("meta.month=1", "no column 'meta.month'"),
        ("lang>3", "holds 'en', which is not a number"),
        ("meta=1", "not one value"),
        ("lang=fr", "4 by --keep lang=fr"),
    ],
)
def test_a_condition_that_cannot_be_meant_is_refused(project, condition, phrase):
    (project.folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    assert phrase in command(*PREPARE, "a.jsonl", "--out", "out", "--keep", condition, code=2)
    command(*PREPARE, "a.jsonl", "--out", "out")
    assert "other keep" in command(*PREPARE, "a.jsonl", "--out", "out", "--keep", "lang=en", code=2)


def test_a_condition_on_a_list_looks_at_each_item(project):
    import pandas

    table = pandas.DataFrame({"text": ["w5", "w6", "w7", "w8"], "flags": [None, ["tiny", "noisy"], ["noisy"], []]})
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_csv("a.csv")
    cases = {"--drop flags=tiny": [5, 7, 8], "--keep flags!=noisy": [5, 8], "--keep flags=": [5, 8]}
    for name in ("a.jsonl", "a.csv"):
        for number, (options, expected) in enumerate(cases.items()):
            command(*PREPARE, name, "--out", f"{name}{number}", "--validation", 0, *options.split())
            assert [ids[1] for ids in documents_in(project.folder / f"{name}{number}/train")] == expected


@pytest.mark.parametrize(
    ("text", "check"),
    [("w5 W6 W7\n", "unknown_tokens"), ("w5 " * 50 + "\nacgt\n", "unknown_tokens"), ("1 2", "numbers")],
)
def test_texts_that_teach_nothing_are_refused_unless_allowed(project, text, check):
    (project.folder / "a.txt").write_text(text * 20)
    assert f"--allow {check}" in command(*PREPARE, "a.txt", "--out", "out", code=2)
    command(*PREPARE, "a.txt", "--out", "out", "--allow", "unknown_tokens", "--allow", check)


def test_token_ids_are_stored_as_they_are_without_their_padding(project):
    import datasets

    table = {
        "input_ids": [[2, 5, 6, 7, 3], [2, 8, 3, 0, 0], [9, 9]],
        "attention_mask": [[1] * 5, [1, 1, 1, 0, 0], [1, 1]],
    }
    datasets.Dataset.from_dict(table).save_to_disk("ids")
    command(*PREPARE, "ids", "--out", "out", "--max-seq-len", 4, "--validation", 0)
    assert documents_in(project.folder / "out/train") == [[2, 5, 6, 3], [2, 7, 3], [2, 8, 3], [9, 9]]
    (project.folder / "a.jsonl").write_text('{"input_ids": [2, 50000, 3]}')
    assert "the --tokenizer that made them" in command(*PREPARE, "a.jsonl", "--out", "other", code=2)


def test_a_long_text_is_split_between_words_unless_an_earlier_release_began_the_dataset(project, monkeypatch):
    command("tokenizer", ROOT / "LICENSE", "--format", "text", "--vocab-size", 400, "--out", "mine")
    (project.folder / "a.txt").write_text(text := " ".join((ROOT / "LICENSE").read_text().split()[20:400]))
    arguments = ["prepare", "a.txt", "--tokenizer", "mine", "--max-seq-len", 40, "--validation", 0, "--workers", 1]
    command(*arguments, "--out", "new")
    documents = documents_in(project.folder / "new/train")
    pieces = load_tokenizer("mine").batch_decode(documents, skip_special_tokens=True)
    assert [word for piece in pieces for word in piece.split()] == text.split() and max(map(len, documents)) == 40

    with monkeypatch.context() as earlier:
        earlier.setattr(job, "FORMAT_VERSION", 1)
        earlier.setattr(
            job.Job, "_do_part", lambda self, *_: job.write_json(self.progress / "part0.json", self._state(0))
        )
        command(*arguments, "--out", "old")
    command(*arguments, "--out", "old")
    assert {len(each) for each in documents_in(project.folder / "old/train")[:-1]} == {40}


def test_a_remote_input_is_downloaded_once(project, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    MemoryFileSystem().pipe("/corpus/a.tsv.gz", gzip.compress(b'text\tid\n"w5\nw6"\t1\nw7\t2\nw7\t3\n'))
    opened, real = [], MemoryFileSystem._open
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda *given, **keys: opened.append(1) or real(*given, **keys))
    command(*PREPARE, "memory://corpus", "--out", "out", "--drop-duplicates", "--validation", 0)
    assert documents_in(project.folder / "out/train") == [[2, 5, 6, 3], [2, 7, 3]] and len(opened) == 1
