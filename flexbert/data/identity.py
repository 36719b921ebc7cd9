"""Telling tokenizers apart by what their ids mean, however they were serialized."""

import json
import logging
import re
from dataclasses import asdict, dataclass
from typing import Any

import tokenizers

from flexbert.data.hashing import digest_of
from flexbert.data.tokenizer import add_prefix_space, splits_words_as_text
from flexbert.errors import UserError, check_format

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "flexbert-tokenizer.json"  # beside a dataset's shards

_PLACEHOLDER = re.compile(r"[\[<].*(unused|reserved|placeholder).*[\]>]", re.IGNORECASE)  # which users rename
_LANDMARKS = 32  # about this many ordinary tokens are stored, to name a difference
PROBE_TEXT = (
    "The  Quick fox's 12345.67 caf\u00e9s, cafe\u0301 \ufb01ne \uff21!"
    "\n\tdef f(x_y): \u4e2d\u6587 \u0939\u093f\u0902\u0926\u0940 \U0001f600 "
)


@dataclass
class Identity:
    """A small fingerprint of a tokenizer. Another one matches if it has the same ids, even with more tokens."""

    size: int
    added: dict[str, str]  # by id: special tokens, added ones and placeholders, which are compared one by one
    vocabulary: str  # a digest of all other tokens
    landmarks: dict[str, str]  # a few of those, to show a difference by
    splitting: str  # a digest of the ids that a text with capitals, accents, digits and spaces gets
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, backend: Any) -> "Identity":
        """Return the fingerprint of a Rust tokenizer."""
        tokens = _tokens_by_id(backend)
        added = backend.get_added_tokens_decoder().keys() | {at for at in tokens if _PLACEHOLDER.fullmatch(tokens[at])}
        ordinary = sorted(tokens.keys() - added)
        size = 1 + max(ordinary, default=-1)
        return cls(
            size=size,
            added={str(at): tokens[at] for at in sorted(added)},
            vocabulary=digest_of([tokens.get(at) for at in range(size) if at not in added]),
            landmarks={str(at): tokens[at] for at in ordinary[:: -1 - len(ordinary) // _LANDMARKS]},
            splitting=digest_of(_probe_ids(backend)),
        )

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "Identity":
        """Read what `to_json` wrote. Errors name `origin`."""
        try:
            stored = json.loads(text)
            check_format(str(origin), stored["format_version"], FORMAT_VERSION)
            return cls(**stored)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise UserError(f"{origin} is damaged. Copy it again.") from None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def difference(self, backend: Any) -> str | None:
        """Describe how `backend`'s vocabulary conflicts with this one, or return None if it does not."""
        here = _tokens_by_id(backend)
        for number, token in (self.landmarks | self.added).items():
            found = here.get(int(number), token)
            if found != token and not (_PLACEHOLDER.fullmatch(token) or _PLACEHOLDER.fullmatch(found)):
                return f"the id {number} is {token!r} there and {found!r} here"
        if self.size - 1 > max(here):
            return f"it has at least {self.size:,} tokens there, and {len(here):,} here"
        same = self.vocabulary == digest_of([here.get(at) for at in range(self.size) if str(at) not in self.added])
        return None if same else "some ids mean other tokens"

    def check(self, backend: Any, what: object, fix: str) -> None:
        """Raise an error unless a Rust tokenizer matches this one.

        Args:
            backend: The tokenizer that is about to be used.
            what: The data or model that was made with this one, for the message.
            fix: What the error advises.
        """
        difference = self.difference(backend)
        if difference:
            raise UserError(f"{what} was made with another tokenizer: {difference}. {fix}")
        known = {*map(int, self.added), *range(self.size)}
        more = backend.get_vocab_size() - len(known)
        if more:
            count = f"{abs(more):,} {'more' if more > 0 else 'fewer'}"
            log.info(f"The tokenizer has {count} tokens than that of {what}. Those that they share have the same ids.")
        ids = _probe_ids(backend)
        if known.issuperset(ids) and digest_of(ids) != self.splitting:  # a new token would explain the difference
            raise UserError(
                f"The tokenizer of {what} has the same ids, but normalizes or splits text in another way. {fix}"
            )


def backend_of(files: dict[str, str], origin: object) -> Any:
    """Return the Rust tokenizer in a model's stored files. Errors name `origin`."""
    try:
        return tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"The tokenizer of {origin} is damaged ({error}). Copy it again.") from None


def check_same_tokenizer(files: dict[str, str], backend: Any, what: object, fix: str) -> None:
    """Raise an error if `backend` conflicts with the tokenizer stored in `files`. Only warn if none is stored."""
    if "tokenizer.json" not in files:
        log.warning(f"{what} holds no tokenizer, so nothing shows whether it was trained with this one.")
    elif files["tokenizer.json"] != backend.to_str():
        stored = backend_of(files, what)
        if splits_words_as_text(backend):  # as a tagger's does, which differs from its original only in that
            add_prefix_space(stored)
        Identity.of(stored).check(backend, what, fix)


def encode_alike(one: Any, other: Any) -> bool:
    """Return whether two Rust tokenizers have one fingerprint, and encode their whole decoded vocabulary alike."""
    if Identity.of(one) != Identity.of(other):
        return False
    size = one.get_vocab_size()
    texts = [PROBE_TEXT, *one.decode_batch([list(range(at, min(size, at + 64))) for at in range(0, size, 64)])]
    ours, theirs = ([each.ids for each in backend.encode_batch(texts)] for backend in (one, other))
    return ours == theirs


def _tokens_by_id(backend: Any) -> dict[int, str]:
    return {number: token for token, number in sorted(backend.get_vocab(with_added_tokens=True).items())}


def _probe_ids(backend: Any) -> list[int]:
    """Return the ids of `PROBE_TEXT`, which show how a tokenizer normalizes and splits text."""
    return backend.encode(PROBE_TEXT, add_special_tokens=False).ids
