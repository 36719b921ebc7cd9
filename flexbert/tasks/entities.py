"""Find the entities that a sentence's tags mark, as seqeval does, and split raw text into words.

IOB and IOE are read as conlleval reads them, which forgives a wrong first tag. Schemes that mark both ends of an
entity (IOBES, BILOU, BMES) are read strictly.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from flexbert.data.cells import parse_cell

_PREFIXED = re.compile(r"(?P<role>[BIESLUM])(?:[-_](?P<type>.+))?")
_SUFFIXED = re.compile(r"(?P<type>.+)-(?P<role>[BIESLUM])")
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}
_OUTSIDE = ("O", "")

# Punctuation, in Latin, Arabic, Devanagari and East Asian forms; and then kana and Chinese characters.
_ALONE = r""".,;:!?¡¿()\[\]{}"'«»\u2014-\u2026\u060c\u061f\u0964\u3001-\u30ff\u3400-\u9fff\uff01-\uff0f\uff1a-\uff1f"""
_LETTERS = rf"[^\s{_ALONE}]+"
_POSSESSIVE = r"['\u2019]s\b"
_JOINT = rf"(?!{_POSSESSIVE})[.'\u2019]|(?<=\d)[,:](?=\d)"  # example.com, don't, 1,000
_WORD = re.compile(rf"(?:[^\W\d{_ALONE}]\.){{2,}}|{_POSSESSIVE}|{_LETTERS}(?:(?:{_JOINT}){_LETTERS})*|\.+|\S")

Entity = tuple[str, int, int]  # its type, and its first and last words
Span = tuple[int, int, str]  # an entity in raw text: its first character, the one after its last, and its type


def are_entity_tags(names: Iterable[str]) -> bool:
    """Return whether these tags belong to a scheme such as IOB, as `B-PER` does."""
    names = set(names)
    if any(name.startswith(("B-", "I-")) for name in names):
        return True
    inside = names - {"O"}
    tags = [_role_and_type(name) for name in inside]
    return bool(tags) and _OUTSIDE not in tags and (inside != names or all(type for _, type in tags))


class TagScheme:
    """Decodes sequences of tag numbers into entities, given the tags' names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.tags = [_role_and_type(name) for name in names]
        roles = {role for role, _ in self.tags}
        self.is_strict = {"B", "E"} <= roles or "S" in roles

    def entities(self, numbers: Iterable[int]) -> list[Entity]:
        """Return (type, first word, last word) for each entity in one sentence's tag numbers."""
        tags = [self.tags[number] for number in numbers]
        found: list[Entity] = []
        for place, ((role_before, type_before), (role, type)) in enumerate(pairwise([_OUTSIDE, *tags])):
            if role in "IE" and role_before in "BI" and type == type_before:
                found[-1] = (type, found[-1][1], place)
            elif role != "O":
                found.append((type, place, place))
        if self.is_strict:
            return [entity for entity in found if tags[entity[1]][0] + tags[entity[2]][0] in ("BE", "SS")]
        return found


def _role_and_type(name: str) -> tuple[str, str]:
    """Split a tag such as `B-PER` into its IOBES letter and its entity type; ("O", "") if it has no such form."""
    if match := _PREFIXED.fullmatch(name) or _SUFFIXED.fullmatch(name):
        return _AS_IOBES.get(match["role"], match["role"]), match["type"] or ""
    return _OUTSIDE


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return each word's start and end. As in tagged corpora, punctuation, 's and Chinese characters stand alone."""
    return [word.span() for word in _WORD.finditer(text)]


def spans_in(cell: Any) -> list[Span] | None:
    """Return a cell's entities as (start, end, type), or None if it is not in a known format of character spans.

    The formats are those of doccano, spaCy, Prodigy and Label Studio. Rejected spans are left out.
    """
    items = parse_cell(cell)
    items = items.get("entities") if isinstance(items, dict) else items
    if not isinstance(items, list):
        return None
    spans = []
    for item in items:
        if isinstance(item, dict) and item.get("answer") in ("reject", "ignore"):
            continue
        if isinstance(item, dict):
            offsets = [item.get(key, item.get(f"{key}_offset")) for key in ("start", "end")]
            label = next((item[key] for key in ("label", "labels", "type", "entity") if key in item), None)
            item = [*offsets, label[0] if isinstance(label, list) and len(label) == 1 else label]
        if not isinstance(item, list | tuple) or len(item) != 3 or not isinstance(item[2], str | int):
            return None
        if not all(str(offset).isdecimal() for offset in item[:2]):
            return None
        spans.append((int(item[0]), int(item[1]), str(item[2])))
    return spans


def tag_words(text: str, spans: list[Span]) -> tuple[list[str], list[str]]:
    """Return the words of a text and their IOB tags. A word is split where an entity starts or ends inside it."""
    edges = {offset for start, end, _ in spans for offset in (start, end)}
    words, tags, previous = [], [], None
    for word_start, word_end in word_spans(text):
        inside = sorted(edges.intersection(range(word_start + 1, word_end)))
        for start, end in pairwise([word_start, *inside, word_end]):
            span = next((span for span in spans if span[0] <= start < span[1]), None)
            words.append(text[start:end])
            tags.append(f"{'I' if span == previous else 'B'}-{span[2]}" if span else "O")
            previous = span
    return words, tags
