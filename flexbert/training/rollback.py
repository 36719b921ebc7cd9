"""Going back to the last good checkpoint of a run that has diverged, or saying how to do that by hand."""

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
    """On rank 0: record the decision, and return where to go on from. Before `earliest`, the data was another.

    Which steps are passed over does not depend on which good checkpoint there is, so kills do not change the run.
    """
    if folder and guard.rolls_back:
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
            folder.set_aside_later_checkpoints(checkpoint.step, None, overwrite=True)
            guard.log.rollbacks.append(rollback)
            guard.log.write(folder.path)
            return resume_from(checkpoint, config, url)
    raise Diverged(_advice(config, guard, trouble, folder))


def _advice(config: RunConfig, guard: SpikeGuard, trouble: Trouble, folder: RunFolder | None) -> str:
    """It names a new save_folder, since autoresume would take this one's newest weights, and their learning rate."""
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
    lines = [
        f"{trouble.cause[0].upper()}{trouble.cause[1:]}. "
        + ("Rolling back cannot mend that." if guard.rolls_back else "The weights were not updated."),
        f"To {way} at a lower learning rate, add: {' '.join(settings)}",
    ]
    if not config.task:
        other_way = "a higher spike_guard.max_rollbacks" if guard.rolls_back else "spike_guard.action=rollback"
        lines.append(
            f"If the data is at fault (see `{guard.batch_command(trouble.began)}`), pass over it with "
            f"skip_steps=[{trouble.began}-{trouble.clock.step}], or with {other_way}."
        )
    return "\n".join(lines)
