"""Check an exported retriever or reranker against the model that it was written from."""

import logging
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flexbert.convert import card
from flexbert.convert.baseline import quiet_transformers
from flexbert.convert.stored import StoredModel
from flexbert.errors import FlexBertError

log = logging.getLogger(__name__)

SAMPLE_TEXTS = ("Which river flows through Köln?", "The Rhine, at 1,230 km, flows through Cologne. " * 12)

_TOLERANCE = 1e-3  # of the largest output
_PIPELINE_TAGS = {"CrossEncoder": "text-ranking", "SparseEncoder": "feature-extraction"}


def write_card(folder: Path, stored: StoredModel, library_class: str, call: str) -> None:
    """Write the model card. `call` is the Python expression that scores `documents` for a `query` with `model`."""
    lines = [
        f"from sentence_transformers import {library_class}\n",
        f"model = {library_class}({card.opening_arguments(folder)})",
        'query = "Which river flows through Cologne?"',
        'documents = ["The Rhine flows through Cologne.", "Vienna lies on the Danube."]',
        f"print({call})",
    ]
    tag = _PIPELINE_TAGS.get(library_class, "sentence-similarity")
    card.write_card(folder, stored, card.Usage("sentence-transformers", tag, "\n".join(lines)))


def check_in_library(
    folder: Path, library_class: str, expected: Sequence[Tensor], outputs: Callable[[Any], Sequence[Tensor]]
) -> float:
    """Load the export in sentence-transformers, and return its largest difference from the `expected` outputs.

    It returns 0 if that class is not installed or the export has its own code, and raises if the difference is large.

    Args:
        folder: The export.
        library_class: The name of the class that opens it.
        expected: Our outputs.
        outputs: Computes them with an object of that class.
    """
    library = import_module("sentence_transformers") if find_spec("sentence_transformers") else None
    if not hasattr(library, library_class) or any(folder.glob("*.py")):
        why = "it has its own code" if hasattr(library, library_class) else "that class is not installed"
        log.info(f"The folder was not tried in sentence-transformers' {library_class}, since {why}.")
        return 0.0
    with quiet_transformers():
        error = largest_difference(expected, outputs(getattr(library, library_class)(str(folder), device="cpu")))
    log.info(f"Loaded as sentence-transformers' {library_class}, its outputs are within {error:.1e} of ours.")
    return error


def largest_difference(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """Return the largest difference between two lists of outputs, or raise an error if it is large."""
    ours, theirs = (torch.cat([each.to_dense().flatten() for each in outputs]) for outputs in (expected, found))
    error = (ours - theirs).abs().max().item() if ours.shape == theirs.shape else torch.inf
    if not error <= _TOLERANCE * max(1, ours.abs().max().item()):
        raise FlexBertError(
            f"The export's outputs differ from the model's by {error:.3g}, so nothing was written. This is a fault "
            "in flexbert or in this version of sentence-transformers: please report it."
        )
    return error
