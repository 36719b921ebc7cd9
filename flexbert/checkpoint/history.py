"""The data side of restoring: which documents come next, given the config and the checkpoint."""

import logging
from dataclasses import replace
from typing import NamedTuple

from flexbert.checkpoint.format import Checkpoint
from flexbert.checkpoint.rescue import find_unseen, rescue, upstream_layout
from flexbert.checkpoint.start import Start
from flexbert.config.run import RunConfig
from flexbert.data.order.changes import carry_on, differences
from flexbert.data.order.phase import DataPhase, Warmup, batch_size_warmup
from flexbert.data.order.plan import first_phase
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.sources import Sources
from flexbert.errors import UserError

log = logging.getLogger(__name__)

# These cut the same order of documents another way, so the run can go on from the next one.
_CUTTING_KEYS = {"max_seq_len", "sequence_packing", "long_documents"}


class History(NamedTuple):
    phases: list[DataPhase]  # the last one gives the steps still to come
    unseen: UnseenDocuments | None = None


def data_history(config: RunConfig, sources: Sources, start: Start, world_size: int) -> History:
    warmup = _warmup(config, world_size, config.device_train_microbatch_size)
    batch_size, subset = config.global_train_batch_size, config.train_subset_num_batches
    wanted = first_phase(config.train_loader, sources, batch_size, warmup, subset)
    checkpoint = start.checkpoint
    if checkpoint is None or start.weights_only:
        return History([wanted])
    if not checkpoint.saved:
        return _after_upstream(config, sources, start, checkpoint, wanted)

    phases = list(checkpoint.saved.run.phases)
    cursors, unseen = checkpoint.saved.cursors, None
    had_warmup = checkpoint.config["train_loader"]["batch_size_warmup_tokens"]
    if config.train_loader.batch_size_warmup_tokens and had_warmup and not start.renews_warmup:
        wanted = replace(wanted, warmup=phases[-1].warmup)  # it was worked out for the first start's devices
    if start.restarts_data:
        _warn_of_repeats(phases[-1], wanted)
        phases.append(
            replace(wanted, steps_before=checkpoint.step, position=phases[-1].position_after(checkpoint.step))
        )
    else:
        _check_same_data(phases[-1], wanted, start, config)
        unseen = find_unseen(config, checkpoint, phases[-1])
        last = phases[-1].moved_to(checkpoint.step, cursors)
        corpus = config.train_loader.corpus
        upcoming = carry_on(last, wanted, sources, unseen, corpus.order_version if corpus else None)
        if upcoming != last:  # an unchanged phase goes on as it is, so that restarts leave no trace in its rounding
            phases.append(upcoming)
    if start.reset_time:
        phases = [replace(phases[-1].moved_to(checkpoint.step, cursors), steps_before=0, position=0)]
    return History(phases, unseen)


def _after_upstream(
    config: RunConfig, sources: Sources, start: Start, checkpoint: Checkpoint, wanted: DataPhase
) -> History:
    if not start.reset_time:
        wanted = replace(wanted, steps_before=checkpoint.step, position=checkpoint.timestamp["token"])
    if not start.renews_warmup and config.train_loader.batch_size_warmup_tokens:
        wanted = replace(wanted, warmup=_warmup(config, *upstream_layout(checkpoint)))
    if start.restarts_data:
        return History([wanted])
    phase, unseen = rescue(config, sources, checkpoint, wanted)
    return History([phase], unseen)


def _warmup(config: RunConfig, world_size: int, microbatch_size: int | str) -> Warmup:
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
    found = differences(stored, wanted)
    can_go_on = set(found) <= _CUTTING_KEYS
    if not found or (can_go_on and start.reset_data is False):
        return
    fix = "set reset_data: true to start the data over"
    if start.resumes_itself and config.reset_data:
        fix = f"start a new save_folder with load_path={start.path}, since reset_data has already applied in this one"
    if can_go_on:
        fix = f"set reset_data: false to go on from the next document, or {fix}"
    raise UserError(f"Cannot go on from {start.path}: {'; '.join(found.values())}. Change that back, or {fix}.")


def _warn_of_repeats(stored: DataPhase, wanted: DataPhase) -> None:
    same_data = set(stored.fingerprints.items()) & set(wanted.fingerprints.items())
    if same_data and not {"shuffle", "shuffle_seed"} & set(differences(stored, wanted)):
        log.warning(
            "The data restarts in the same order, so this run repeats what the checkpoint has seen. "
            "Set reset_data: false to go on from the next document, or choose another shuffle_seed."
        )
    else:
        log.info("The data starts from its beginning.")
