"""Labels as pandas, datasets, CoNLL and transformers' examples write them."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from flexbert.config.task import TaskConfig
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks.build import open_labelled_data
from tests.support.corpus import write_tokenizer

datasets.disable_progress_bars()
NAMES = ["it's", 'a "b"', "x, y", "né", "back\\slash", "[odd]"]
TAGS = ["O", "B-X", "I-X", "B-Y"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer(str(folder))


@pytest.fixture
def read(tokenizer, tmp_path, monkeypatch):
    """The kind, the names, and each example's tokens and labels."""
    monkeypatch.chdir(tmp_path)

    def read(name, eval=None, **keys):
        task, _, sets = open_labelled_data(TaskConfig(train=name, eval=eval or name, **keys), tokenizer)
        (examples,) = sets.values()
        tokens = [[each[0].tolist() for each in example.sequences] for example in examples]
        return task.name, task.options.label_names, tokens, [label.ravel().tolist() for label in examples.labels]

    return read


def write_lines(name, labels, text="w5 w6"):
    Path(name).write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for label in labels))
    return name


def random_task(form, generator):
    """Its rows, and the kind, names and numbered labels that they mean."""
    words = [[f"w{each}" for each in generator.integers(5, 90, generator.integers(1, 30))] for _ in range(24)]
    columns = {"text": [" ".join(each) for each in words]}
    classes = [[int(each)] for each in generator.permutation(24) % 6]
    bits = (generator.random((24, 6)) < 0.4).astype(int).tolist()
    bits[:2] = [[1] * 6, [0] * 6]
    names, digits = sorted(NAMES), list("012345")
    if form == "tags":
        tags = [generator.integers(4, size=len(each)).tolist() for each in words]
        columns = {"text": words, "label": [[sorted(TAGS)[tag] for tag in row] for row in tags]}
        return columns, ("token_classification", sorted(TAGS), tags)
    if form == "choices":
        columns["choices"] = [[*NAMES[:5], words[0][0]] for _ in words]
    scores = (generator.integers(-4000, 4000, 24) / 8).tolist()
    labels, *meaning = {
        "names": ([names[each] for (each,) in classes], "classification", names, classes),
        "numbers": ([each for (each,) in classes], "classification", digits, classes),
        "floats": ([float(each) for (each,) in classes], "classification", digits, classes),
        "scores": (scores, "regression", None, [[each] for each in scores]),
        "lists": ([[names[at] for at in np.flatnonzero(row)] for row in bits], "multi_label", names, bits),
        "ids": ([np.flatnonzero(row).tolist() for row in bits], "multi_label", digits, bits),
        "vectors": (bits, "multi_label", digits, bits),
        "float vectors": (np.array(bits, float).tolist(), "multi_label", digits, bits),
        "bool vectors": (np.array(bits, bool).tolist(), "multi_label", digits, bits),
        "choices": ([each for (each,) in classes], "multiple_choice", None, classes),
    }[form]
    return columns | {"label": labels}, tuple(meaning)


WRITERS = {
    "pandas.csv": lambda columns, name: pd.DataFrame(columns).to_csv(name),
    "pandas.tsv": lambda columns, name: pd.DataFrame(columns).to_csv(name, sep="\t", index=False),
    "pandas.jsonl": lambda columns, name: pd.DataFrame(columns).to_json(name, orient="records", lines=True),
    "pandas.json": lambda columns, name: pd.DataFrame(columns).to_json(name, orient="records"),
    "columns.json": lambda columns, name: pd.DataFrame(columns).to_json(name),
    "pandas.parquet": lambda columns, name: pd.DataFrame(columns).to_parquet(name),
    "pandas.feather": lambda columns, name: pd.DataFrame(columns).to_feather(name),
    "datasets.csv": lambda columns, name: datasets.Dataset.from_dict(columns).to_csv(name),
    "datasets.tsv": lambda columns, name: datasets.Dataset.from_dict(columns).to_csv(name, sep="\t"),
    "datasets.json": lambda columns, name: datasets.Dataset.from_dict(columns).to_json(name),
    "datasets.parquet": lambda columns, name: datasets.Dataset.from_dict(columns).to_parquet(name),
    "saved": lambda columns, name: datasets.Dataset.from_dict(columns).save_to_disk(name),
}
FORMS = ["names", "numbers", "floats", "scores", "lists", "ids", "vectors", "float vectors", "bool vectors", "tags"]


@pytest.mark.parametrize("form", [*FORMS, "choices"])
def test_each_writer_and_format_gives_the_same_examples(read, form):
    columns, meaning = random_task(form, np.random.default_rng(len(form)))
    found = {}
    for name, write in WRITERS.items():
        write(columns, name)
        kind, names, found[name], labels = read(name)
        assert (kind, names, labels) == meaning, name
        assert found[name] == found["pandas.csv"], name


def test_a_list_that_numpy_has_shortened_is_refused(read):
    datasets.Dataset.from_dict({"text": ["w5"] * 2, "label": [[0, 1] * 600] * 2}).to_csv("long.csv")
    with pytest.raises(UserError, match=r"long\.csv, line 2: The list in 'label'.* cannot be read"):
        read("long.csv")


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_a_schema_names_the_labels_and_marks_those_that_are_missing(read, caplog, name):
    def write(name, labels, feature, text="w5"):
        table = datasets.Dataset.from_dict({"text": [text] * len(labels), "label": labels}).cast_column(
            "label", feature
        )
        table.to_parquet(name) if "." in name else table.save_to_disk(name)

    write(name, [2, 0, -1, 0], datasets.ClassLabel(names=["zebra", "unseen", "ant"]))
    _, names, _, labels = read(name)
    assert (names, labels) == (["zebra", "unseen", "ant"], [[2], [0], [0]]) and "1 of 4 rows" in caplog.text
    write("other.parquet", [0, 1], datasets.ClassLabel(names=["ant", "zebra"]))
    assert read(name, "other.parquet")[3] == read(name, write_lines("a.jsonl", ["ant", "zebra"]))[3] == [[2], [0]]
    write("test.parquet", [-1, -1], datasets.ClassLabel(names=["ant", "zebra"]))
    with pytest.raises(UserError, match=r"No row of test\.parquet has a label"):
        read(name, "test.parquet")

    write(f"tags-{name}", [[1, 2], [0, -1]], datasets.Sequence(datasets.ClassLabel(names=TAGS)), ["w5", "w6"])
    kind, names, _, labels = read(f"tags-{name}")
    assert (kind, names, labels) == ("token_classification", TAGS, [[1, 2], [0]])


CONLL = {
    "a.conll": "-DOCSTART- -X- O\n\nw5 NN B-X\nw6 NN I-X\n\n\nw7 VB O\nw8 NN B-X\nw9 NN O\n",
    "a.tsv": "w5\tB-X\r\nw6\tI-X\r\n\t\r\nw7\tO\r\nw8\tB-X\r\nw9\tO\r\n\r\n",
    "a.txt": "w5 B-X\nw6 I-X\n\nw7 O\nw8 B-X\nw9 O",
    "header.tsv": "text\tlabel\nw5\tB-X\nw6\tI-X\n\nw7\tO\nw8\tB-X\nw9\tO\n",
    "a.conllu": "# text = w5 w6\n1-2\tw5w6@_\n1\tw5\t_\tB-X$\n2\tw6\t_\tI-X$\n\n"
    "1\tw7\t_\tO$\n2\tw8\t_\tB-X$\n3\tw9\t_\tO$\n",
}


@pytest.mark.parametrize("name", CONLL)
def test_conll_gives_sentences(read, name):
    Path(name).write_text(CONLL[name].replace("@_", "\t_" * 8).replace("$", "\t_" * 6), newline="")
    rows = [{"text": ["w5", "w6"], "label": ["B-X", "I-X"]}, {"text": ["w7", "w8", "w9"], "label": ["O", "B-X", "O"]}]
    Path("a.json").write_text(json.dumps(rows))
    assert read(name) == read("a.json")


@pytest.mark.parametrize(
    ("labels", "advice", "keys", "expected"),
    [
        (list(range(90, 231, 10)), "--kind regression or --kind classification", {"kind": "regression"}, [90]),
        (["a,b", "a", "b"], "--kind multi_label or --kind classification", {"kind": "multi_label"}, [1, 1]),
        ([-1, 0, 1, 2], "--label-names=0,1,2", {"label_names": ["0", "1", "2"]}, [0]),
        (["n/a", 0, 1], "--label-names=0,1,n/a", {"label_names": ["0", "1", "n/a"]}, [2]),
    ],
)
def test_a_guess_that_could_go_two_ways_names_the_flag(read, labels, advice, keys, expected):
    with pytest.raises(UserError, match=advice):
        read(write_lines("a.jsonl", labels))
    assert read("a.jsonl", **keys)[3][0] == expected


@pytest.mark.parametrize(
    ("labels", "keys", "warning"),
    [
        (["a"] * 3, {"label_names": ["a", "b"]}, "The label is constant"),
        ([2.5] * 3, {}, "The label is constant"),
        ([["a", "b", "c"]] * 3, {}, "The label is constant"),
        ([f"id{number}" for number in range(9)], {}, "a class for each row"),
    ],
)
def test_a_task_that_makes_no_sense_is_pointed_out(read, caplog, labels, keys, warning):
    read(write_lines("a.jsonl", labels), **keys)
    assert warning in caplog.text
