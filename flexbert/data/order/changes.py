"""Carrying a run's place in its data over a change of settings."""

import logging
from dataclasses import asdict, replace

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.data.order.phase import ONE_SOURCE_A_STEP, DataPhase
from flexbert.data.order.plan import FEW_SOURCES, line_of
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.sources import Sources

log = logging.getLogger(__name__)


def differences(stored: DataPhase, wanted: DataPhase) -> dict[str, str]:
    """What would give the stored cursors another meaning, by the key that sets it."""
    before, now = asdict(stored.order), asdict(wanted.order)
    found = {key: f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]}
    for name, fingerprint in wanted.fingerprints.items():
        if stored.fingerprints.get(name, fingerprint) != fingerprint:
            which = "" if name == DEFAULT_SOURCE else f" of the stream {name}"
            found[f"data {name}"] = (
                f"the training data{which} has changed "
                f"(its fingerprint was {stored.fingerprints[name]} and is now {fingerprint})"
            )
    return found


def carry_on(
    last: DataPhase, wanted: DataPhase, sources: Sources, unseen: UnseenDocuments | None, version: int | None = None
) -> DataPhase:
    """The phase that goes on where `last` starts, from the next document, with the settings of `wanted`.

    A run keeps its version of the order, unless `version` asks for another or it has just outgrown version 1.
    """
    has_outgrown = len(last.shares[0][1]) <= FEW_SOURCES < len(sources)
    if ONE_SOURCE_A_STEP in (last.version, wanted.version):
        version = wanted.version
    version = version or (2 if has_outgrown else last.version)
    new_windows = {name: blocks for name, blocks in wanted.windows.items() if version == 2 and name not in last.cursors}
    wanted = replace(wanted, rest=last.rest, version=version, windows=last.windows | new_windows)

    cursors, fingerprints = last.cursors, last.fingerprints
    if last.order != wanted.order:
        dropped = sorted(set(cursors) - set(sources))
        if dropped:
            log.warning(f"Forgetting the place in {', '.join(dropped)}, which this run no longer reads.")
        cursors = {
            name: line_of(name, sources, wanted, unseen).continuing(line_of(name, sources, last, unseen), cursors[name])
            for name in sources.keys() & cursors.keys()
        }
        fingerprints = {}
    elif version == 2 and (last.version, last.shares) != (2, wanted.shares):
        # Version 1 leaves a cursor inside a document, which the merged line would count again.
        moved = (name for name in sources if cursors.get(name))
        cursors = cursors | {name: line_of(name, sources, last, unseen).next_start(cursors[name]) for name in moved}
    return replace(
        wanted,
        steps_before=last.steps_before,
        position=last.position,
        cursors={**wanted.cursors, **cursors},
        fingerprints={**fingerprints, **wanted.fingerprints},
    )
