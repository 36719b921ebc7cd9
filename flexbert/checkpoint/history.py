"""The data side of restoring: which documents come next, given the config and the checkpoint."""

import logging
from dataclasses import replace
from typing import NamedTuple

from flexbert.checkpoint.format import Checkpoint
from flexbert.checkpoint.rescue import find_unseen, rescue, upstream_layout
from flexbert.checkpoint.start import Start
from flexbert.config.run import RunConfig
from flexbert.data.order.bookmarks import set_aside, take_up
from flexbert.data.order.phase import DataPhase, Warmup, batch_size_warmup
from flexbert.data.order.plan import carry_on, differences, first_phase
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.sources import Sources
from flexbert.errors import UserError

log = logging.getLogger(__name__)

# These cut the same order of documents another way, so the run can go on from the next one.
_CUTTING_KEYS = {"max_seq_len", "sequence_packing", "long_documents"}
_WARMUP_KEYS = ("batch_size_warmup_min_size", "batch_size_warmup_global_min_size", "batch_size_warmup_tokens")


class History(NamedTuple):
    phases: list[DataPhase]  # the last one gives the steps still to come
    unseen: UnseenDocuments | None = None


def data_history(config: RunConfig, sources: Sources, start: Start, world_size: int) -> History:
    """Return the run's data phases (ranges of steps with the same data settings). The last is the upcoming one.

    Args:
        config: The run's config.
        sources: Its training data.
        start: The checkpoint that it starts from, and the options for that.
        world_size: The number of ranks, which decides the batch-size warmup of a new run.
    """
    warmup = _build_batch_size_warmup(config, world_size, config.device_train_microbatch_size)
    batch_size, subset = config.global_train_batch_size, config.train_subset_num_batches
    wanted = first_phase(config.train_loader, sources, batch_size, warmup, subset)
    start = start.data_from or start
    checkpoint = start.checkpoint
    if checkpoint is None or (start.weights_only and start.reset_data is not False and not start.reset_time):
        return History([wanted])
    if not checkpoint.saved:
        return _history_from_upstream(config, sources, start, checkpoint, wanted)

    phases, cursors = list(checkpoint.saved.run.phases), checkpoint.saved.cursors
    last = phases[-1].moved_to(checkpoint.step, cursors)
    has_same_warmup = all(
        checkpoint.config["train_loader"].get(key) == getattr(config.train_loader, key) for key in _WARMUP_KEYS
    )
    if has_same_warmup and start.continued and not start.restart_override:
        wanted = replace(wanted, warmup=last.warmup)  # it was worked out for the first start's devices

    unseen = None
    upcoming = replace(wanted, steps_before=last.steps_before, position=last.position)
    if not start.reset_data:
        if not (start.reset_time and start.reset_data is None):  # a new stage may read any data
            _check_same_data(last, wanted, start, config)
        kept, corpus = set_aside(last, wanted), config.train_loader.corpus
        upcoming = replace(upcoming, bookmarks=kept.bookmarks)
        if kept.cursors:
            unseen = find_unseen(config, checkpoint, kept)
            upcoming = carry_on(kept, wanted, sources, unseen, corpus.order_version if corpus else None)
        upcoming = take_up(upcoming, sources.keys() - kept.cursors.keys(), sources)
        _warn_of_new_pieces(last, upcoming)
    if not any(upcoming.cursors.values()) and not config.task:
        log.info("The data starts from its beginning.")
    if upcoming != last or not start.continued:  # else restarts would leave a trace in the phase's rounding
        phases.append(upcoming)
    if not start.continued:
        phases = [replace(phases[-1], steps_before=0, position=0)]
    return History(phases, unseen)


def _warn_of_new_pieces(last: DataPhase, upcoming: DataPhase) -> None:
    """Warn if split documents get other boundaries. An epoch scatters their pieces, so few are wholly unseen."""
    before, now = last.order.cut, upcoming.order.cut
    if before.split and before != now and any(upcoming.cursors.values()):
        log.warning(
            f"Documents over {min(last.order.max_seq_len, upcoming.order.max_seq_len):,} tokens were split at other "
            "places so far. In this epoch, some of their text is trained on again, and some not at all."
        )


def _history_from_upstream(
    config: RunConfig, sources: Sources, start: Start, checkpoint: Checkpoint, wanted: DataPhase
) -> History:
    """Return the data phases of a run that starts from upstream's checkpoint, which records no data position.

    Unless the data is reset, `rescue` works out which documents upstream had not used yet.
    """
    if start.continued:
        wanted = replace(wanted, steps_before=checkpoint.step, position=checkpoint.timestamp["token"])
    if not start.renews_warmup and config.train_loader.batch_size_warmup_tokens:
        wanted = replace(wanted, warmup=_build_batch_size_warmup(config, *upstream_layout(checkpoint)))
    if start.reset_data or (start.reset_time and start.reset_data is None):
        return History([wanted])
    phase, unseen = rescue(config, sources, checkpoint, wanted)
    return History([phase], unseen)


def _build_batch_size_warmup(config: RunConfig, world_size: int, microbatch_size: int | str) -> Warmup:
    """Return the batch-size warmup schedule for this number of ranks and microbatch size, or `()` if there is none."""
    loader, full = config.train_loader, config.global_train_batch_size
    smallest, tokens = loader.batch_size_warmup_min_size, loader.batch_size_warmup_tokens
    if tokens and not smallest and (overall := loader.batch_size_warmup_global_min_size):
        return batch_size_warmup(overall, overall, 1, full, tokens)
    if not smallest or not tokens:
        return ()
    increment = microbatch_size if isinstance(microbatch_size, int) else smallest  # what `auto` finds must not matter
    if world_size > 1 and smallest * world_size >= full:
        log.warning(
            f"On {world_size} ranks, batch_size_warmup_min_size fills the batch, so a new run has no warmup. "
            "Set batch_size_warmup_global_min_size in its place."
        )
    return batch_size_warmup(smallest, increment, world_size, full, tokens)


def _check_same_data(stored: DataPhase, wanted: DataPhase, start: Start, config: RunConfig) -> None:
    """Raise if the data or its order differs from the checkpoint's.

    With `reset_data: false` or `reset_time`, the keys that only cut documents into samples may differ.
    """
    found = differences(stored, wanted)
    can_go_on = set(found) <= _CUTTING_KEYS
    if not found or (can_go_on and (start.reset_data is False or start.reset_time)):
        return
    fix = "set reset_data: true to start the data over"
    if start.resumes_itself and config.reset_data:
        fix = f"start a new save_folder with load_path={start.path}, since reset_data has already applied in this one"
    if start.resumes_itself and config.task:
        fix = "choose another save_folder (--out)"
    elif can_go_on:
        fix = f"set reset_data: false to go on from the next document, or {fix}"
    raise UserError(f"Cannot go on from {start.path}: {'; '.join(found.values())}. Change that back, or {fix}.")
