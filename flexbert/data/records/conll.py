"""CoNLL: a word and its tags on each line, and a blank line between sentences. CoNLL-U has ten columns."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.lines import numbered_lines
from flexbert.data.records.record import BadRecord, ReadOptions, Record, missing_column, select

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"-DOCSTART-|# [^\t]*=|# (newdoc|newpar|id)\b|\d+[-.]\d+(\t[^\t]*){9}$")
_SNIFFED_LINES = 500

Sentence = list[tuple[int, list[str]]]  # each word's line number and fields


def read_conll(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """A record is a sentence, with a list for each column."""
    names = list(options.header or [])
    for number, sentence in enumerate(_sentences(file, options)):
        if number == 0 and not missing_column(sentence[0][1], options):
            names = names or sentence[0][1]
            if not (sentence := sentence[1:]):
                continue
        place = f"{file.url}, line {sentence[0][0]}"
        names = names or _usual_names(place, sentence, options.wanted)
        if odd := [(line, fields) for line, fields in sentence if len(fields) != len(names)]:
            problem = f"This line has {len(odd[0][1])} fields, and the file {len(names)} columns. Give each word all."
            yield BadRecord(f"{file.url}, line {odd[0][0]}", problem)
        else:
            columns = {name: [fields[at] for _, fields in sentence] for at, name in enumerate(names)}
            yield select(place, columns, options)


def first_tags(file: InputFile, options: ReadOptions) -> list[str]:
    """The last column of the first lines, if the file is laid out like CoNLL whatever its name says."""
    sentences = list(_sentences(file, options, _SNIFFED_LINES))
    rows = [fields for sentence in sentences for _, fields in sentence]
    is_table = len({len(fields) for fields in rows}) == 1 and len(rows[0]) > 1
    if not is_table or not 1 < len(sentences) < len(rows) - 1:
        return []
    return [] if any(re.search(r"\s|^\[['\"]", fields[0]) for fields in rows) else [fields[-1] for fields in rows]


def _sentences(file: InputFile, options: ReadOptions, most_lines: int | None = None) -> Iterator[Sentence]:
    def split(line: str | BadRecord) -> list[str]:
        if isinstance(line, BadRecord):
            raise line
        line = line.strip(" \t\n")
        return [field.strip(" ") for field in re.split("\t" if "\t" in line else " +", line)] if line else []

    with file.open_text(options.encoding) as text:
        lines = islice(numbered_lines(file, text), most_lines)
        words = ((number, split(line)) for number, line in lines if not _NOT_A_WORD.match(str(line)))
        yield from (list(run) for is_sentence, run in groupby(words, lambda word: bool(word[1])) if is_sentence)


def _usual_names(place: str, sentence: Sentence, wanted: Sequence[str]) -> list[str]:
    """The word comes first and the tag last, but for CoNLL-U."""
    width = len(sentence[0][1])
    text, label = [*wanted, "label"][:2]
    if [fields[0] for _, fields in sentence] != [str(number + 1) for number in range(len(sentence))] or width < 3:
        return [text, *(f"column{number}" for number in range(2, width)), label][:width]
    if width == len(_CONLLU_COLUMNS):
        usual = {"form": text} | ({} if label in _CONLLU_COLUMNS else {"upos": label})
        return [usual.get(name, name) for name in _CONLLU_COLUMNS]
    example = ",".join(["id", text, label, *(f"column{number + 1}" for number in range(3, width))])
    raise BadRecord(place, f"The first column counts the words. Name the columns, as in --columns {example}.")
