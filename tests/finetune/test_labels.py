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
from tests.support.project import command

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
        ([-1, 0, 1], "--label-names=-1,0,1", {"label_names": ["-1", "0", "1"]}, [0]),
        (["-", "yes", "no"], "--label-names=no,yes", {"label_names": ["no", "yes"]}, [1]),
        (["#DIV/0!", 0, 1], "Correct or remove such rows", {"label_names": ["0", "1", "#DIV/0!"]}, [2]),
        (["n/a", 0, 1], "--label-names=0,1,n/a", {"label_names": ["0", "1", "n/a"]}, [2]),
    ],
)
def test_a_guess_that_could_go_two_ways_names_the_flag(read, labels, advice, keys, expected):
    with pytest.raises(UserError, match=advice):
        read(write_lines("a.jsonl", labels))
    assert read("a.jsonl", **keys)[3][0] == expected


@pytest.mark.parametrize(
    ("labels", "text", "keys", "check"),
    [
        (["a"] * 3, "w5 w6", {"label_names": ["a", "b"]}, "one_class"),
        ([2.5] * 3, "w5 w6", {}, "one_class"),
        ([["a", "b", "c"]] * 3, "w5 w6", {}, "one_class"),
        ([f"id{number}" for number in range(9)], "w5 w6", {}, "many_classes"),
        ([[f"a{number}", f"b{number}"] for number in range(30)], ["w5", "w6"], {}, "many_classes"),
        (["a", "b"], "W5 W6 w7 " * 5, {}, "unknown_tokens"),
        (["a", "b"], "1 2", {"allow": ["unknown_tokens"]}, "numbers"),
        ([[[0, 2, "X"]], []], "w15 w16", {}, "spans"),
        ([[[0, 7, "X"], [4, 7, "Y"]], []], "w15 w16", {}, "spans"),
    ],
)
def test_a_task_that_makes_no_sense_is_refused_unless_allowed(read, labels, text, keys, check):
    write_lines("a.jsonl", labels, text)
    with pytest.raises(UserError, match=f"--allow {check}"):
        read("a.jsonl", **keys)
    assert read("a.jsonl", **keys | {"allow": [*keys.get("allow", []), check, "unknown_tokens"]})[3]


def write_rows(name, rows):
    table = pd.DataFrame(rows)
    if name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        table.to_csv(name) if name.endswith(".csv") else table.to_parquet(name)
    return name


SPANS = {
    "doccano": lambda spans: [list(span) for span in spans],
    "spacy": lambda spans: {"entities": [list(span) for span in spans]},
    "prodigy": lambda spans: [{"start": a, "end": b, "label": c} for a, b, c in spans],
    "relations": lambda spans: [{"id": 1, "start_offset": a, "end_offset": b, "label": c} for a, b, c in spans],
    "label studio": lambda spans: [{"start": a, "end": b, "labels": [c]} for a, b, c in spans],
}


@pytest.mark.parametrize("form", SPANS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_entities_as_character_spans_become_tags(read, form, name):
    rows = {"w7 w8": [], "w5 w6  w7 w8/w9 w10 w11": [(0, 5, "X"), (7, 9, "X"), (13, 15, "Y")]}
    write_rows(name, [{"text": text, "label": SPANS[form](spans)} for text, spans in rows.items()])
    kind, names, _, labels = read(name, allow=["unknown_tokens"])
    assert (kind, names) == ("token_classification", ["B-X", "B-Y", "I-X", "I-Y", "O"])
    assert [" ".join(names[tag] for tag in row) for row in labels] == ["O O", "B-X I-X B-X O B-Y O O"]


def test_what_prodigy_rejects_is_left_out_and_a_row_may_lack_spans(read):
    span = [{"start": 0, "end": 2, "label": "X"}]
    rows = [{"answer": "accept"}, *({"answer": each, "spans": span} for each in ("reject", "accept", "ignore"))]
    write_rows("a.jsonl", [{"text": "w5 w6"} | row for row in rows])
    assert read("a.jsonl", label="spans")[3] == [[2, 2], [0, 2]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_column_for_each_label_or_a_mapping_of_them(read, name):
    flags = [{"z": 1, "a": 0}, {"z": 1, "a": 1}, {"z": -1, "a": -1}, {"z": 0, "a": 0}, {"z": 0, "a": 1}]
    write_rows(name, [{"text": "w5", **row, "cats": {key: float(row[key]) for key in row}} for row in flags])
    for label in ("z,a", "cats"):
        kind, names, _, labels = read(name, label=label)
        assert (kind, names, labels) == ("multi_label", ["z", "a"], [[1, 0], [1, 1], [0, 0], [0, 1]])
    write_rows(name, [{"text": "w5", **row} for row in flags[::4]])
    assert read(name, label="z,a")[::3] == ("classification", [[0], [1]])
    with pytest.raises(UserError, match=r"The label 'a' is '?0\.5"):
        read(write_rows(name, [{"text": "w5", "z": 1, "a": 0.5}]), label="z,a")


@pytest.mark.parametrize(
    ("choices", "labels"),
    [
        (["w5", "w6", "w7"], "CAB"),
        (["w5", "w6", "w7"], "312"),
        ({"text": ["w5", "w6", "w7"], "label": ["1", "2", "3"]}, "312"),
        ({"x": "w5", "y": "w6", "z": "w7"}, "zxy"),
        (["B", "C", "A"], "ABC"),
    ],
)
def test_a_choice_may_be_named_by_a_letter_or_counted_from_one(read, choices, labels):
    rows = [{"text": "w8 w9 w10 w11 w12", "choices": choices, "label": label} for label in labels]
    write_rows("dev.jsonl", rows[1:])
    assert read(write_rows("a.jsonl", rows))[3] == [[2], [0], [1]]
    assert read("a.jsonl", "dev.jsonl")[3] == [[0], [1]]


def test_labels_meet_by_name_or_not_at_all(read):
    def write(name, names):
        table = datasets.Dataset.from_dict({"text": ["w5" if name == "a.parquet" else "w6"] * 2, "label": [0, 1]})
        table.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(name)
        return name

    write("a.parquet", ["NO", "YES"])
    assert read("a.parquet", write("b.parquet", ["yes", "no"]))[3] == [[1], [0]]
    assert read("a.parquet", label_names=["bad", "good"])[3] == [[0], [1]]
    with pytest.raises(UserError, match="The label 'pos' is not one of the training data's"):
        read("a.parquet", write("b.parquet", ["pos", "neg"]))


def test_a_blank_word_has_no_tag_and_numbered_words_are_not_their_numbers(read):
    Path("a.conll").write_text("w5\tB-X\n \tO\nw6\tO\n\nw7\tO\nw8\tB-X\n")
    Path("b.txt").write_text("0 w5 B-X\n1 w6 O\n\n0 w7 O\n1 w8 B-X\n")
    assert read("a.conll")[2:] == read("b.txt")[2:] == ([[[2, 5, 6, 3]], [[2, 7, 8, 3]]], [[0, 1], [1, 0]])


def test_a_question_that_is_flagged_as_impossible_has_no_answer(read):
    answers = [{"text": "w6", "answer_start": 3}]
    questions = [{"question": "w7", "answers": answers, "is_impossible": flag} for flag in (False, True)]
    Path("a.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": "w5 w6", "qas": questions}]}]}))
    assert read("a.json")[3] == [[4, 4], [0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_without_an_evaluation_set_a_tenth_is_held_out_that_shares_no_text(tokenizer, tmp_path, seed):
    generator = np.random.default_rng(seed)
    texts = [f"w{5 + number // 80} w{5 + number % 80}" for number in generator.integers(900, size=600)]
    rows = [{"text": texts[at], "text_pair": texts[300 + at], "label": at % 2} for at in range(300)]

    def split(rows):
        data = open_labelled_data(TaskConfig(train=write_rows(f"{tmp_path}/a.jsonl", rows)), tokenizer)
        sets = data.train, *data.evaluation.values()
        return [sorted((row.values["text"], row.values["text_pair"]) for row in each.rows) for each in sets]

    train, held_out = split(rows)
    assert len(train) + len(held_out) == 300 and 30 <= len(held_out) < 45
    assert not {text for pair in train for text in pair} & {text for pair in held_out for text in pair}
    assert split(rows[::-1]) == [train, held_out]


def test_an_evaluation_set_that_is_trained_on_is_refused(read):
    rows = [{"text": f"w{number}", "label": number % 2} for number in range(5, 45)]
    write_rows("a.jsonl", rows[:30])
    assert len(read("a.jsonl", write_rows("b.jsonl", rows[29:]))[3]) == 11
    with pytest.raises(UserError, match=r"10 of the 20 rows in b\.jsonl are also in a\.jsonl.*--allow overlap"):
        read("a.jsonl", write_rows("b.jsonl", rows[20:]))
    write_rows("a.jsonl", rows[:4] * 9)  # its repeats would excuse any share
    with pytest.raises(UserError, match="36 of the 36 rows"):
        read("a.jsonl", write_rows("copy.jsonl", rows[:4] * 9))


def test_a_hub_dataset_is_cached_for_fine_tuning(read, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("hub").mkdir()
    write_rows("hub/train.parquet", [{"text": "w5", "label": label} for label in "ab"])
    assert read("dataset:hub")[3] == [[0], [1]] and list(tmp_path.glob("cache/**/*-train.arrow"))


def test_a_local_dataset_with_a_card_is_read_again_after_an_edit(read, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("mine").mkdir()
    Path("mine/README.md").write_text("---\nconfigs: [{config_name: all, data_files: rows.parquet}]\n---")
    write_tokenizer(Path("tokenizer"))
    prepare = "--tokenizer=tokenizer", "--out=out", "--validation=0", "--workers=1"
    for labels in ("ab", "bab"):
        write_rows("mine/rows.parquet", [{"text": "w5", "label": label} for label in labels])
        assert read("dataset:mine:all")[3] == [["ab".index(label)] for label in labels]
        said = command("prepare", "dataset:mine:all", *prepare, both=True, code=2 * (labels == "bab"))
    assert "changed" in said
