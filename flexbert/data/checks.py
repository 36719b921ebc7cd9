"""Checks on what was read, whatever form it had. `prepare` and the tasks share them."""

import json
import logging
import re
from collections import Counter
from collections.abc import Container
from typing import Any

import numpy as np

from flexbert.errors import UserError

log = logging.getLogger(__name__)

_MOST_UNKNOWN, _USUAL_UNKNOWN = 0.2, 0.02  # shares of the tokens
_FEWEST_UNKNOWN = 20  # fewer say nothing about a file
_MOST_NUMBERS = 0.9  # a share of the texts
_NUMBERS = re.compile(r"[\W_]*\d[\d\W_]*")


class RefusedData(UserError):
    """Data that is probably a mistake. The message names the flag that accepts it."""

    def __init__(self, problem: str, check: str = "") -> None:
        super().__init__(f"{problem} If this is meant, pass --allow {check} (in a config, list it in `allow`).")
        self.problem, self.check = problem, check

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return RefusedData, (self.problem, self.check)


def refuse(check: str, allowed: Container[str], problem: str) -> None:
    """Raise an error that states `problem`, unless the user has allowed `check`."""
    if check not in allowed:
        raise RefusedData(problem, check)


def unknown_id(backend: Any) -> int:
    """Return the id of a Rust tokenizer's unknown token, or -1 if it has none."""
    if type(backend.model).__name__ == "Unigram":
        number = json.loads(backend.to_str())["model"]["unk_id"]
    else:
        number = backend.token_to_id(backend.model.unk_token) if backend.model.unk_token else None
    return -1 if number is None else number


def count_text(counts: Counter[str], text: object, ids: np.ndarray, unknown: int) -> None:
    """Add a text and its `ids`, which hold no special tokens, to the `counts` that `check_texts` reads."""
    found = int(np.count_nonzero(ids == unknown)) if unknown >= 0 else 0
    counts["texts"] += 1
    counts["text_tokens"] += len(ids)
    counts["unknown_tokens"] += found
    counts["unknown_texts"] += 2 * found > len(ids)
    counts["number_texts"] += isinstance(text, str) and bool(_NUMBERS.fullmatch(text))


def check_texts(counts: Counter[str], origin: str, allowed: Container[str]) -> None:
    """Raise an error if over 90% of the texts are only numbers, or over 20% of the text is unknown tokens.

    Args:
        counts: What `count_text` has counted.
        origin: The files, for the message.
        allowed: The checks that the user has turned off.
    """
    texts = max(1, counts["texts"])
    if counts["number_texts"] > _MOST_NUMBERS * texts:
        problem = f"{counts['number_texts']:,} of the {texts:,} texts in {origin} are only numbers."
        refuse("numbers", allowed, f"{problem} Name the column of the text with --text or --columns.")
    share = counts["unknown_tokens"] / max(1, counts["text_tokens"])
    problem = (
        f"{share:.0%} of the tokens in {origin} are unknown to the tokenizer, and so are most of those in "
        f"{counts['unknown_texts']:,} of its {texts:,} texts."
    )
    # A whole sequence of DNA may be one unknown token, so the texts count as well as the tokens.
    if max(share, counts["unknown_texts"] / texts) > _MOST_UNKNOWN and counts["unknown_tokens"] >= _FEWEST_UNKNOWN:
        refuse("unknown_tokens", allowed, f"{problem} Use a tokenizer for this language and letter case.")
    elif share > _USUAL_UNKNOWN:
        log.warning(problem)
