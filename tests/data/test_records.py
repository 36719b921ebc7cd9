"""Files as people save them."""

import csv
import gzip
import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from flexbert.data.records import BadRecord, ReadOptions, find_inputs, read_records
from flexbert.data.records.record import MAX_RECORD_CHARACTERS
from flexbert.errors import UserError

TEXTS = ["Café; au lait, s'il vous plaît", 'She said "no"', "two\nlines"]
CSV = 'id,text\n1,"Café; au lait, s\'il vous plaît"\n2,"She said ""no"""\n3,"two\nlines"\n'
JSONL = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def between_fields(delimiter):
    return CSV.replace(",text", f"{delimiter}text").replace(',"', f'{delimiter}"')


def read(path, **options):
    records = [
        each for file in find_inputs([str(path)]) for each in read_records(file, ReadOptions(("text",), **options))
    ]
    for record in records:
        if isinstance(record, BadRecord):
            raise record
    return [record.values["text"] for record in records]


SAME = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace('"\n', '"\r\n').replace("text\n", "text\r\n").encode(),
    "cr.csv": CSV.replace('"\n', '"\r').replace("text\n", "text\r").encode(),
    "tabs.tsv": between_fields("\t").encode(),
    "spaced.csv": between_fields(", ").encode(),
    "semicolons.csv": between_fields(";").encode(),
    "excel.csv": ("sep=;\n" + between_fields(";")).encode(),
    "header.CSV": CSV.replace("id,text", "ID, Text ").encode(),
    "blank-rows.csv": (CSV.replace("\n2,", "\n\n,\n2,") + ",\n\n").encode(),
    "title.csv": ("Reviews of today\n\n" + CSV).encode(),
    "joined.csv": CSV.replace("\n3,", "\nid,text\n3,").encode(),
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-8-sig"),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "zipped.json.gz": gzip.compress(JSONL.encode("utf-8-sig")),
    "zipped.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME)
def test_each_gives_the_clean_files_texts(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert read(tmp_path / name) == TEXTS


def test_tables_and_datasets(tmp_path):
    table = pa.table({"id": [1, 2, 3], "Text": TEXTS})
    (tmp_path / "hub").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "hub/train-0.parquet")
    with pa.ipc.new_file(tmp_path / "table.arrow", table.schema) as writer:
        writer.write(table)
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    for name in (tmp_path / "hub", tmp_path / "table.arrow", tmp_path / "saved", f"dataset:{tmp_path}/hub::train"):
        assert read(name) == TEXTS


@pytest.mark.parametrize(
    ("unit", "expected"), [("line", ["a", "b", " c"]), ("paragraph", ["a\nb", " c"]), ("file", ["a\nb\n \n\n c"])]
)
def test_the_units_of_a_text_file(tmp_path, unit, expected):
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r\n \r\n\r\n c\r\n")
    assert read(tmp_path / "a.txt", text_unit=unit) == expected


def test_quotation_marks_in_a_plain_tsv_are_text(tmp_path):
    texts = ['"Well," he said', '"unclosed', "plain"]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path / "a.tsv", header=("text", "label")) == texts


def test_folders_and_globs_are_read_in_sorted_order_without_what_is_not_data(tmp_path):
    for name in ("b/2.txt", "a/1.txt", ".git/x.txt", "README.md", "picture.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == read(f"{tmp_path}/**/*.txt") == read(f"file://{tmp_path}") == ["a/1.txt", "b/2.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), r"line 2: This is not UTF-8.*--encoding"),
        ("a.csv", CSV.encode("utf-16"), r"line 1: This is not UTF-8.*--encoding.*utf-16"),
        ("a.txt", "text".encode("utf-16-be"), r"line 1: This is not UTF-8"),
        ("a.csv", b"id,body\n1,x\n2,text\n3,y\n", "line 1: This line may be a title or a row"),
        ("a.csv", b"text,stars\ngood,5\nbad,1\nso,2\nTotal,8\n", "line 5: This is a spreadsheet's total"),
        ("a.txt", b"__label__good fine\n", "fastText"),
        ("a.txt", b">chr1\n" + b"ACGT" * 15 + b"\n", "--format fasta"),
        ("a.txt", JSONL.encode(), "--format jsonl"),
        ("a.csv", b"id,body\n1,x\n", "line 1: There is no column 'text', only 'id', 'body'"),
        ("a.csv", b"id,text\n1,x\n2,a,b\n", "line 3: This row has 3 fields"),
        ("a.csv", b'id,text\n1,"open\n2,x\n', "line 2: This row cannot be split"),
        ("a.csv", b"text,Text\n1,2\n", "Two columns"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: This is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: There is no column 'text'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "Is it whole"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.xlsx", b"", "Pass --format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_record_past_the_limit_is_refused_before_the_rest_of_it_is_read(tmp_path):
    # The file is cut off further on, so reading the whole record would be another error.
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2 * MAX_RECORD_CHARACTERS, 1)[:-99])
    (file,) = find_inputs([str(tmp_path / "a.txt.gz")])
    assert "line 1: This record is past the limit of 16,777,216" in str(
        next(read_records(file, ReadOptions(("text",))))
    )


def outcomes(path, **options):
    (file,) = find_inputs([str(path)])
    return list(read_records(file, ReadOptions(("text",), keeps_others=True, **options)))


def with_csv(path, table, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows([list(table), *zip(*table.values(), strict=True)])


WRITERS = {
    "module.csv": with_csv,
    "module.tsv": lambda path, table: with_csv(path, table, delimiter="\t"),
    "all.tsv": lambda path, table: with_csv(path, table, delimiter="\t", quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda path, table: with_csv(path, table, delimiter=";"),
    "pandas.csv": lambda path, table: pd.DataFrame(table).to_csv(path),
    "pandas.tsv": lambda path, table: pd.DataFrame(table).to_csv(path, sep="\t", index=False),
    "pandas.jsonl": lambda path, table: pd.DataFrame(table).to_json(
        path, orient="records", lines=True, force_ascii=False
    ),
    **{
        f"{orient}{indent}.json": lambda path, table, keys={"orient": orient, "indent": indent}: pd.DataFrame(
            table
        ).to_json(path, **keys)
        for orient in ("records", "columns", "index", "split", "table")
        for indent in (0, 2)
    },
    "pandas.parquet": lambda path, table: pd.DataFrame(table).to_parquet(path),
    "datasets.tsv": lambda path, table: datasets.Dataset.from_dict(table).to_csv(path, sep="\t"),
    "datasets.json": lambda path, table: datasets.Dataset.from_dict(table).to_json(path),
}
PIECES = [
    "word",
    "text",
    "total",
    "7",
    " ",
    '"',
    "'",
    ",",
    ";",
    "|",
    "\t",
    "\n",
    "\r\n",
    "\rx",
    "\\",
    "#",
    "é",
    "\u2028",
]


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_library_writes_is_read_back_equal_or_refused_with_the_flag_that_decides(tmp_path, name):
    generator, path = random.Random(name), tmp_path / name
    for _ in range(150 if name.endswith("sv") and "datasets" not in name else 8):
        pieces = generator.sample(PIECES, generator.randint(2, 8))  # few kinds, so that some files prove little
        texts = ["".join(generator.choices(pieces, k=generator.randint(1, 6))) for _ in range(generator.randint(1, 6))]
        texts = [text if text.strip(" \t\r\n\u2028,;") else f"{text}." for text in texts]
        columns = generator.sample(["text", "id", "label"], generator.randint(2 * ("semi" in name), 3))
        WRITERS[name](path, {column: texts if column == "text" else range(len(texts)) for column in [*columns, "text"]})
        try:
            found = read(path)
        except UserError as error:
            assert name.endswith(".tsv") and "may enclose a field" in str(error), path.read_bytes()
            found = read(path, quoting="csv")
        assert found == texts, path.read_bytes()


def test_a_plain_tsv_keeps_its_quotation_marks_and_its_rows(tmp_path):
    generator, path, refused = random.Random(0), tmp_path / "a.tsv", 0
    for _ in range(300):
        texts = [generator.choice(["a", '"a', 'a"', '"a"', 'a "b" c', '"a," he said']) for _ in range(4)]
        path.write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
        try:
            assert read(path) == texts
        except UserError as error:
            assert "--quoting none" in str(error) and read(path, quoting="none") == texts
            refused += 1
    assert 0 < refused < 30


def test_a_quoted_text_that_looks_like_rows_is_one_text(tmp_path):
    texts = ["fine", "Prices:\nmilk\t2\neggs\t3", "bad"]
    with_csv(tmp_path / "a.tsv", {"label": "aba", "text": texts}, delimiter="\t")
    with_csv(tmp_path / "a.csv", {"label": "aba", "text": [text.replace("\t", ",") for text in texts]})
    assert read(tmp_path / "a.tsv") == texts and len(read(tmp_path / "a.csv")) == 3


def test_an_unclosed_quote_costs_one_row_of_a_thousand(tmp_path):
    lines = [f"{number},text {number}" for number in range(1000)]
    lines[10] = '10,"never closed'
    (tmp_path / "a.csv").write_text("\n".join(["id,text", *lines]))
    found = outcomes(tmp_path / "a.csv")
    assert "line 12: " in str(found.pop(10))
    assert [int(each.values["id"]) for each in found] == [*range(10), *range(11, 1000)]


def test_a_saved_dataset_is_read_as_datasets_reads_it(tmp_path):
    splits = {"train": datasets.Dataset.from_dict({"text": TEXTS}), "test": datasets.Dataset.from_dict({"text": ["x"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    loaded = datasets.load_from_disk(tmp_path / "saved")["train"]
    loaded.map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    for name in ("saved", "saved/train", "saved/train/*.arrow"):
        assert read(tmp_path / name) == list(loaded["text"])
    with pytest.raises(UserError, match="holds the splits train, test"):
        find_inputs([str(tmp_path / "saved")], split=None)
    next(tmp_path.glob("saved/train/data-00001*")).unlink()
    with pytest.raises(UserError, match="data-00001"):
        read(tmp_path / "saved")


def test_a_folder_of_several_splits_is_read_only_if_asked_for_whole(tmp_path):
    for name in ("wiki.train.txt", "wiki.test.txt"):
        (tmp_path / name).write_text(name)
    with pytest.raises(UserError, match="holds the splits test, train"):
        read(tmp_path)
    assert read(f"{tmp_path}/*") == ["wiki.test.txt", "wiki.train.txt"]


def test_every_file_that_is_named_is_read_once_or_is_an_error(tmp_path):
    for name in ("corpus/web/a.txt", "disk/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "corpus/books").symlink_to("../disk")
    for name in ("corpus/*/*.txt", "corpus/**", "corpus/*"):
        assert read(f"{tmp_path}/{name}") == ["disk/b.txt", "corpus/web/a.txt"]
    (tmp_path / "corpus/web/loop").symlink_to("..")
    assert len(read(tmp_path / "corpus")) == 2
    (tmp_path / "disk/c.pdf").touch()
    with pytest.raises(UserError, match=r"Cannot tell the format of .*c\.pdf"):
        read(tmp_path / "corpus")
    (tmp_path / "corpus/gone").symlink_to("../unmounted")
    with pytest.raises(UserError, match="corpus/gone"):
        read(tmp_path / "corpus")


def test_fasta_gives_a_text_for_each_sequence(tmp_path):
    (tmp_path / "a.fa").write_text(">one\nMKV\nLAA\n\n>two > 1\r\nGG\r\n")
    assert read(tmp_path / "a.fa") == ["MKVLAA", "GG"]


@pytest.mark.parametrize(
    "content",
    [
        "0\t#1\tX\n1\tb\tY\n\n0\t7\tX\n",
        "# a note\n1\t#1\tX\n2\tb\tY\n\n#another\n# and more of it\n1\t7\tX\n",
        "# Checktree: yes\n1-2\tab@@_\n1\t#1\t_\tX@_\n2\tb\t_\tY@_\n2.1\te@@_\n\n1\t7\t_\tX@_\n",
        "# from a page\n#1 X\nb Y\n\n7 X\n",
    ],
)
def test_conll_gives_the_words_and_the_tags(tmp_path, content):
    (tmp_path / "a.conll").write_text(content.replace("@@_", "\t_" * 8).replace("@_", "\t_" * 6))
    records = read_records(find_inputs([str(tmp_path / "a.conll")])[0], ReadOptions(("text", "label")))
    assert [tuple(record.values.values()) for record in records] == [(["#1", "b"], ["X", "Y"]), (["7"], ["X"])]
