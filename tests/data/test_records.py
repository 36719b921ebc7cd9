"""Files as people save them."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet
import pytest

from flexbert.data.records import BadRecord, ReadOptions, delimited, find_inputs, read_records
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
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "cr.csv": CSV.replace("\n", "\r").encode(),
    "utf16.tsv": between_fields("\t").encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "semicolons.csv": between_fields(";").encode(),
    "excel.csv": ("sep=;\n" + between_fields(";")).encode(),
    "header.CSV": CSV.replace("id,text", "ID, Text ").encode(),
    "blank-rows.csv": (CSV.replace("\n2,", "\n\n,\n2,") + ",\n\n").encode(),
    "title.csv": ("Reviews, exported today\n\n" + CSV).encode(),
    "joined.csv": CSV.replace("\n3,", "\nid,text\n3,").encode(),
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-16"),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "zipped.json.gz": gzip.compress(JSONL.encode("utf-8-sig")),
    "zipped.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME)
def test_each_gives_the_clean_files_texts(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert read(tmp_path / name) == TEXTS


def test_tables_and_datasets(tmp_path):
    import datasets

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


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("text_at", [0, 1, 2])
def test_stray_quotes_hide_no_row(tmp_path, caplog, monkeypatch, delimiter, text_at):
    """Each line is read or reported; or else a warning names the place where lines were joined."""
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 200)  # so that most quotes lie past the sample
    generator, path = random.Random(text_at), tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
    for _ in range(150):
        rows = [["id", "label"], *([str(number), generator.choice("ab")] for number in range(40))]
        for number, row in enumerate(rows):
            row.insert(text_at, generator.choice(["some words", "one", '"it has, commas"']) if number else "text")
        spoilt = generator.sample(range(1, 41), generator.randint(1, 4))
        for number in spoilt:
            at = generator.choice([text_at, text_at, generator.randrange(3)])
            field = rows[number][at]
            cut = generator.choice([0, len(field), generator.randrange(len(field))])
            rows[number][at] = f'{field[:cut]}"{field[cut:]}'
        path.write_text(content := "".join(delimiter.join(row) + "\n" for row in rows))
        caplog.clear()
        found = outcomes(path)
        assert len(found) == 40 or "is read as one text" in caplog.text, content
        assert sum(isinstance(each, BadRecord) for each in found) <= len(spoilt), content


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_what_the_csv_module_writes_is_read_whole(tmp_path, monkeypatch, delimiter):
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 200)
    generator, path = random.Random(0), tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
    for _ in range(100):
        pieces = ["word", " ", '"', ", ", "\n", "\n\n", "7", "'"]
        texts = ["".join(generator.choices(pieces, k=generator.randint(1, 12))) + "." for _ in range(30)]
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
        assert read(path) == texts


def test_an_unclosed_quote_costs_one_row_of_a_thousand(tmp_path):
    lines = [f"{number},text {number}" for number in range(1000)]
    lines[10] = '10,"never closed'
    (tmp_path / "a.csv").write_text("\n".join(["id,text", *lines]))
    found = outcomes(tmp_path / "a.csv")
    assert "line 12: " in str(found.pop(10))
    assert [int(each.values["id"]) for each in found] == [*range(10), *range(11, 1000)]


def test_a_spreadsheets_total_is_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,stars\ngood,5\nbad,1\nTotal,6\n")
    assert (
        read(tmp_path / "a.csv") == ["good", "bad", "Total"]
        and "line 4 looks like a spreadsheet's total" in caplog.text
    )
