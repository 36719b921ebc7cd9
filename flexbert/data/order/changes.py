"""Carrying a run's place in its data over a change of settings."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import line_of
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
    phases: Sequence[DataPhase], step: int, wanted: DataPhase, sources: Sources, unseen: UnseenDocuments | None
) -> list[DataPhase]:
    """The history of a run that goes on after `step`, from the next document, with the settings of `wanted`."""
    last = phases[-1].moved_to(step)
    wanted = replace(wanted, rest=last.rest)
    cursors, fingerprints = last.cursors, last.fingerprints
    if last.order != wanted.order:
        if dropped := sorted(set(cursors) - set(sources)):
            log.warning(f"Forgetting the place in {', '.join(dropped)}, which this run no longer reads.")
        cursors = {
            name: line_of(name, sources, wanted, unseen).continuing(line_of(name, sources, last, unseen), cursors[name])
            for name in sources.keys() & cursors.keys()
        }
        fingerprints = {}
    phase = replace(
        wanted,
        steps_before=step,
        position=last.position,
        cursors={**wanted.cursors, **cursors},
        fingerprints={**fingerprints, **wanted.fingerprints},
    )
    # An unchanged phase goes on as it is, so that restarts leave no trace in the rounding of shares.
    return list(phases) if phase == last else [*phases, phase]
