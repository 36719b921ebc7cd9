"""Roll a diverged run back to its last good checkpoint, or tell the user how to recover."""

import logging

from flexbert.checkpoint.folder import RunFolder
from flexbert.checkpoint.start import Start, resume_from
from flexbert.config.run import RunConfig
from flexbert.errors import ExitCode, FlexBertError
from flexbert.training.spike_guard import SpikeGuard, Trouble

log = logging.getLogger(__name__)


class Diverged(FlexBertError):
    """The same steps would fail again, so Slurm does not requeue the job."""

    exit_code = ExitCode.NOT_FINITE


def roll_back(config: RunConfig, guard: SpikeGuard, trouble: Trouble, folder: RunFolder | None, earliest: int) -> Start:
    """Record a rollback and return the checkpoint to restore, or raise `Diverged`. Call it on rank 0.

    The steps that are passed over do not depend on which good checkpoint is found, so kills do not change the run.

    Args:
        config: The run's config.
        guard: The guard that detected the trouble. The rollback is added to its log.
        trouble: What went wrong, and since which step.
        folder: The run's folder, if it has one.
        earliest: The earliest step to go back to. The data settings were different before it.
    """
    if folder and guard.rolls_back and trouble.may_roll_back:
        saved = [step for step in folder.saved_steps() if earliest <= step < trouble.began]
        trusted = [step for step in saved if step < trouble.began - config.spike_guard.look_back]
        found = folder.first_whole([*reversed(trusted), *saved[len(trusted) :]])
        if found and (rollback := guard.plan_rollback(trouble, restored=found[0].step)):
            checkpoint, url = found
            log.warning(
                f"Rolling back to step {checkpoint.step}, because {trouble.cause}. The run will pass over steps "
                f"{rollback.first} to {rollback.last} (try {rollback.attempt} of {config.spike_guard.max_rollbacks})."
            )
            # In this order, a kill in between leaves a run that comes to the same decision again.
            folder.discard_later_checkpoints(checkpoint.step)
            guard.log.rollbacks.append(rollback)
            guard.log.write(folder.path)
            return resume_from(checkpoint, config, url)
    raise Diverged(_divergence_message(config, guard, trouble, folder))


def _divergence_message(config: RunConfig, guard: SpikeGuard, trouble: Trouble, folder: RunFolder | None) -> str:
    """Return the message for a run that has diverged: the cause, and the overrides with which to go on."""
    suspect = guard.first_suspect(trouble.began)
    found = folder and folder.first_whole([step for step in reversed(folder.saved_steps()) if 0 < step < suspect])
    settings = [f"optimizer.lr={config.optimizer.lr / 4:g}"]
    if config.save_folder:
        settings.append(f"save_folder={config.save_folder.rstrip('/')}-lower-lr")
    if found:
        settings += [f"load_path={found[1] or found[0].path}", "restart_override=true"]
        settings += [
            f"{key}=false" for key in ("reset_time", "reset_data", "load_weights_only") if getattr(config, key)
        ]
    way = f"go on from step {found[0].step}" if found else "start again, as no checkpoint is from before the trouble,"
    outcome = "Rolling back cannot mend that." if guard.rolls_back else "The weights were not updated."
    if not trouble.may_roll_back:
        outcome = "The final weights were not saved."
    lines = [
        f"{trouble.cause[0].upper()}{trouble.cause[1:]}. {outcome}",
        f"To {way} at a lower learning rate, add: {' '.join(map(config.override, settings))}",
    ]
    if not config.task:
        other_way = "a higher spike_guard.max_rollbacks" if guard.rolls_back else "spike_guard.action=rollback"
        skip = config.override(f"skip_steps=[{trouble.began}-{trouble.clock.step}]")
        lines.append(
            f"If the data is at fault (see `{guard.batch_command(trouble.began)}`), pass over it with "
            f"{skip}, or with {other_way}."
        )
    if guard.diverged_at and not trouble.may_roll_back:
        lines.append(f"If the loss is meant to rise, add '{config.override('allow=[divergence]')}'.")
    return "\n".join(lines)
