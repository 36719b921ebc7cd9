"""SQuAD's format: one JSON object, whose articles hold paragraphs, which hold questions."""

import json
import re
from collections.abc import Iterator
from typing import Any

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.record import BadRecord, ReadOptions, Record, select

MAX_FILE_CHARACTERS = 1 << 29  # it is read whole. SQuAD 2.0 has 42M.
_OPENING = re.compile(r'\s*\{[^{\[]*"data"\s*:\s*\[\s*\{.*"(paragraphs|context|question)"\s*:', re.DOTALL)


def is_squad(file: InputFile, options: ReadOptions) -> bool:
    with file.open_text(options.encoding) as text:
        return bool(_OPENING.match(text.read(1 << 16)))


def read_squad(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """A record for each question, with the columns that `datasets` gives it."""
    with file.open_text(options.encoding) as text:
        content = text.read(MAX_FILE_CHARACTERS + 1)
    if len(content) > MAX_FILE_CHARACTERS:
        raise BadRecord(file.url, f"This file is past the limit of {MAX_FILE_CHARACTERS:,} characters. Split it.")
    try:
        rows = [row for article in json.loads(content)["data"] for row in _questions(article)]
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadRecord(file.url, f"This is not JSON ({error}). If it was cut short, copy it again.") from None
    except (KeyError, TypeError) as error:
        problem = f"In SQuAD's format, each of the `paragraphs` has a `context` and a list of `qas` ({error!r})."
        raise BadRecord(file.url, problem) from None
    for number, row in enumerate(rows, start=1):
        yield select(f"{file.url}, question {row.get('id', number)}", row, options)


def _questions(article: dict[str, Any]) -> list[dict[str, Any]]:
    if "paragraphs" not in article:  # transformers' examples list the questions themselves
        return [{**article}]
    title = {"title": article["title"]} if "title" in article else {}
    return [{**qa, **title, "context": each["context"]} for each in article["paragraphs"] for qa in each["qas"]]
