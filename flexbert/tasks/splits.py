"""Hold out an evaluation set from the training rows, and check what a task's sets hold."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np

from flexbert.data.checks import check_texts, count_text, refuse, unknown_id
from flexbert.data.records import Record
from flexbert.data.tokenizer import fast_backend
from flexbert.errors import UserError
from flexbert.tasks.examples import Examples
from flexbert.tasks.rows import Rows, columns_in, text_in
from flexbert.tasks.supervised import SupervisedTask

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_FEWEST_DISTINCT = 20  # a column with fewer texts holds a prompt or a topic, which both sides may share
_MOST_OVERLAP = 0.2
_ROWS_SAMPLED = 1000


def hold_out(task: SupervisedTask, rows: Rows) -> tuple[Rows, Rows]:
    """Split rows into a training set and an evaluation set of about a tenth (up to 10,000), by their texts' hashes.

    Rows that share a text or a `group`, even through other rows, stay on one side.
    """
    from scipy.sparse import coo_array, csgraph

    options = task.options
    columns = [column for column in (options.text, options.text_pair) if column]
    hashes = [_hashes(_normalized_text(row, column) for row in rows) for column in columns]
    varied = [each for each in hashes if len(np.unique(each)) >= _FEWEST_DISTINCT]
    hashes = varied or [max(hashes, key=lambda each: len(np.unique(each)))]
    if options.group:
        hashes.append(_hashes(f"\0{_normalized_text(row, options.group)}" for row in rows))

    # The texts are the nodes of a graph, in the order of their hashes, and each row joins its own.
    texts, nodes = np.unique(np.concatenate(hashes), return_inverse=True)
    firsts = nodes[: len(rows)]
    edges = coo_array((np.ones(len(nodes), bool), (np.tile(firsts, len(hashes)), nodes)), shape=(len(texts),) * 2)
    components = csgraph.connected_components(edges, directed=False)[1]
    lowest_text = np.unique(components, return_index=True)[1]
    cluster_of_row = lowest_text[components[firsts]]

    clusters, sizes = np.unique(cluster_of_row, return_counts=True)
    wanted = min(max(1, round(_HELD_OUT_SHARE * len(rows))), _MOST_HELD_OUT)
    is_small = sizes <= min(3 * wanted, len(rows) / 2)
    if not is_small.any():
        raise UserError(f"The rows of {rows.origin} share too many texts to hold out a tenth of them. Pass --eval.")
    count = np.searchsorted(np.cumsum(sizes[is_small]), wanted) + 1
    is_held_out = np.isin(cluster_of_row, clusters[is_small][:count])
    log.info(f"There is no --eval, so {is_held_out.sum():,} of the {len(rows):,} rows in {rows.origin} are held out.")
    return rows.subset(rows.origin, ~is_held_out), rows.subset(f"{rows.origin} (held out)", is_held_out)


def check_overlap(task: SupervisedTask, train: Rows, evaluation: Rows) -> None:
    """Warn of evaluation rows that are also in the training set, and raise if there are many.

    The limit is 20% of them, and more where the training set repeats its own texts. Naming the same files for both
    sets is taken as meant, as in a test of overfitting. A copy under another name is not.
    """
    if train.origin == evaluation.origin:
        log.warning(f"{train.origin} is scored on the rows that it trains on. Leave out --eval to hold some out.")
        return
    trained, scored = (_hashes(repr(task.texts(row)) for row in rows) for rows in (train, evaluation))
    shared = int(np.isin(scored, trained).sum())
    problem = f"{shared:,} of the {len(scored):,} rows in {evaluation.origin} are also in {train.origin}."
    # Texts that recur within the training set, as short commands do, recur as often in any other set.
    expected = 1 - (np.unique(trained, return_counts=True)[1] == 1).sum() / len(trained)
    if shared / len(scored) > _MOST_OVERLAP + 2 * expected or np.array_equal(trained, scored):
        refuse("overlap", task.options.allow, f"{problem} Remove them from one, or leave out --eval.")
    if shared:
        log.warning(f"{problem} The scores count them.")


def check_inputs(task: SupervisedTask, rows: Rows) -> None:
    """Refuse a set whose texts are only numbers, or mostly unknown tokens, judging by evenly spaced rows."""
    backend, counts = fast_backend(task.tokenizer), Counter[str]()
    unknown = unknown_id(backend)
    for row in islice(rows, 0, None, 1 + len(rows) // _ROWS_SAMPLED):
        sequence = task.texts(row)[0]
        text = sequence if isinstance(sequence, str) else " ".join(sequence)
        if any("{" in column for column in task.input_columns):  # a template's own words would hide its columns'
            text = " ".join(str(row.values[name]) for column in task.input_columns for name in columns_in(column))
        count_text(counts, text, np.array(backend.encode(text, add_special_tokens=False).ids), unknown)
    # Numbers point to a wrong column, unless the file itself declares a pair of texts by these two names.
    is_declared = list(task.input_columns) == ["text", "text_pair"] and not task.options.columns
    check_texts(counts, rows.origin, [*task.options.allow, *(["numbers"] if is_declared else [])])


def show_first_example(task: SupervisedTask, examples: Examples) -> None:
    """Log the first example as the model sees it."""
    ids = examples[0].sequences[0][0]
    text = task.tokenizer.decode(ids[:60].tolist()) + " ..." * (len(ids) > 60)
    label, names = examples.labels[0], task.options.label_names
    shown = label.ravel()[:20].tolist()
    if names and label.dtype.kind == "i":
        shown = [names[number] for number in (shown if label.ndim == 1 else np.flatnonzero(label))]
    log.info(f"The first example reads {text!r}, and is labelled {shown}.")


def _normalized_text(row: Record, column: str) -> str:
    """Return a column's text or words, without the case and spacing in which copies of a text may differ."""
    value = row.values.get(column)
    text = " ".join(map(str, value)) if isinstance(value, list) else text_in(row, column, allow_empty=True)
    return " ".join(text.casefold().split())


def _hashes(texts: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of each text."""
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    return np.fromiter((int.from_bytes(digest, "little") for digest in digests), np.uint64)
