"""Read CoNLL: a word and its tags on each line, and a blank line between sentences. CoNLL-U has ten columns."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.lines import numbered_lines
from flexbert.data.records.record import BadRecord, ReadOptions, Record, missing_column, select

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# A document's start; a comment; the span of a word that CoNLL-U splits. "#" and "# O" are words with their tags.
_NOT_A_WORD = re.compile(r"-DOCSTART-|# [^\t]*=|# (newdoc|newpar|id)\b|\d+[-.]\d+(\t[^\t]*){9}$")
Sentence = list[tuple[int, list[str]]]  # each word's line number and fields


def read_conll(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield a record for each sentence, with a list for each column."""
    names = list(options.header or [])
    for number, sentence in enumerate(_sentences(file, options)):
        if number == 0 and not missing_column(sentence[0][1], options):
            names = names or sentence[0][1]
            sentence = sentence[1:]
        if not sentence:
            continue
        place = f"{file.url}, line {sentence[0][0]}"
        names = names or _usual_names(place, first_sentences(file, options), options.wanted)
        odd = [(line, fields) for line, fields in sentence if len(fields) != len(names)]
        if odd:
            problem = f"This line has {len(odd[0][1])} fields, and the file {len(names)} columns. Give each word all."
            yield BadRecord(f"{file.url}, line {odd[0][0]}", problem)
        else:
            yield select(place, {name: [row[at] for _, row in sentence] for at, name in enumerate(names)}, options)


def first_sentences(file: InputFile, options: ReadOptions) -> list[Sentence]:
    """Return the sentences in the file's first 500 lines, from which its columns are guessed."""
    return list(_sentences(file, options, most_lines=500))


def _sentences(file: InputFile, options: ReadOptions, most_lines: int | None = None) -> Iterator[Sentence]:
    """Yield each sentence as (line number, fields) for each word, without comments and document markers."""
    with file.open_text(options.encoding) as text:
        lines = islice(numbered_lines(file, text), most_lines)
        for _, run in groupby(lines, lambda entry: not str(entry[1]).strip()):
            rows = []
            for number, line in run:
                if isinstance(line, BadRecord):
                    raise line
                line = line.rstrip(" \t\n")
                if line.strip() and not _NOT_A_WORD.match(line):
                    fields = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
                    rows.append((number, [field.strip(" ") for field in fields]))
            words = [fields for _, fields in rows if not fields[0].startswith("#")]
            if _has_word_numbers(words) or not (words or all(len(fields) == 2 for _, fields in rows)):
                rows = [row for row in rows if not row[1][0].startswith("#")]  # no word comes first, so it is a comment
            while words and rows[0][1][0] == "#" and len(rows[0][1]) != len(words[0]):
                del rows[0]
            if rows:
                yield rows


def _has_word_numbers(rows: list[list[str]]) -> bool:
    """Return whether the first of three or more columns counts up by one."""
    if not rows or len(rows[0]) < 3 or not rows[0][0].isdecimal():
        return False
    return all(fields[0] == str(number) for number, fields in enumerate(rows, start=int(rows[0][0])))


def _usual_names(place: str, sentences: list[Sentence], wanted: Sequence[str]) -> list[str]:
    """Guess the column names of a file with no header: the word comes first, or after its number, and the tag last."""
    width = len(sentences[0][0][1])
    text, label = [*wanted, "label"][:2]
    if not all(_has_word_numbers([fields for _, fields in sentence]) for sentence in sentences):
        return [text, *(f"column{number}" for number in range(2, width)), label][:width]
    if width == len(_CONLLU_COLUMNS):
        usual = {"form": text} | ({} if label in _CONLLU_COLUMNS else {"upos": label})
        return [usual.get(name, name) for name in _CONLLU_COLUMNS]
    names = ["id", text, label, *(f"column{number + 1}" for number in range(3, width))]
    if width > 3:
        raise BadRecord(place, f"The first column counts the words. Name each, as in --columns {','.join(names)}.")
    return names
