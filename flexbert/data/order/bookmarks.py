"""Remember where a run left each dataset, by its content, so that no document is repeated when it comes back.

A dataset may be left out of a stage and return in a later one, or be read under another stream's name.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.data.order.line import Line, Order
from flexbert.data.order.phase import Bookmark, DataPhase
from flexbert.data.order.plan import line_of
from flexbert.data.sources import Sources


def set_aside(last: DataPhase, wanted: DataPhase) -> DataPhase:
    """Return `last` with a bookmark in place of each source that does not go on in `wanted` under the same name."""
    if last.order == wanted.order and wanted.fingerprints.items() <= last.fingerprints.items():
        return last  # nothing could be confused with a dropped source, so its cursor can stay
    kept: set[str] = set()
    if _shuffle_alike(last.order, wanted.order):
        kept = {name for name, content in last.fingerprints.items() if wanted.fingerprints.get(name) == content}
    is_rescued = bool(last.rest)  # then its cursor needs a file beside the checkpoint, which a bookmark cannot hold
    if is_rescued and last.order == wanted.order and DEFAULT_SOURCE not in wanted.fingerprints:
        kept.add(DEFAULT_SOURCE)

    bookmarks = [
        Bookmark(last.fingerprints[name], last.shuffle_keys.get(name, name), last.order, cursor, last.windows.get(name))
        for name, cursor in last.cursors.items()
        if cursor and name not in kept and not (is_rescued and name == DEFAULT_SOURCE)
    ]
    by_source: dict[str, Any] = {
        field: {name: value for name, value in getattr(last, field).items() if name in kept}
        for field in ("fingerprints", "cursors", "windows", "shuffle_keys")
    }
    rest = last.rest if DEFAULT_SOURCE in kept else None
    return replace(last, bookmarks=(*last.bookmarks, *bookmarks), rest=rest, **by_source)


def take_up(phase: DataPhase, new_names: Iterable[str], sources: Sources) -> DataPhase:
    """Return the phase in which each of these sources goes on from the bookmark of its content, if there is one."""
    for name in sorted(new_names):
        found = [
            each
            for each in phase.bookmarks
            if each.fingerprint == phase.fingerprints[name] and _shuffle_alike(each.order, phase.order)
        ]
        if not found:
            continue
        bookmark = next((each for each in found if each.shuffle_key == name), found[0])
        windows = {other: blocks for other, blocks in phase.windows.items() if other != name}
        phase = replace(
            phase,
            bookmarks=tuple(each for each in phase.bookmarks if each is not bookmark),
            shuffle_keys=phase.shuffle_keys | ({name: bookmark.shuffle_key} if bookmark.shuffle_key != name else {}),
            windows=windows | ({name: bookmark.window_blocks} if bookmark.window_blocks else {}),
        )
        before = Line(bookmark.shuffle_key, sources[name].index, bookmark.order, None, bookmark.window_blocks)
        cursor = line_of(name, sources, phase, None).continuing(before, bookmark.cursor)
        phase = replace(phase, cursors=phase.cursors | {name: cursor})
    return phase


def _shuffle_alike(first: Order, second: Order) -> bool:
    """Return whether two orders list documents in the same sequence, however each cuts them into samples."""
    return all(getattr(first, key) == getattr(second, key) for key in ("shuffle", "shuffle_seed", "epoch_limit"))
