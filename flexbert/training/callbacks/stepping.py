"""What makes each step a function of its number, so that a resumed run repeats an unbroken one."""

import logging

import torch
from composer import Callback, Logger, State
from composer.utils import dist

from flexbert.data.hashing import key_of
from flexbert.data.order.plan import Plan
from flexbert.optim.schedules import Schedule

log = logging.getLogger(__name__)


class Stepping(Callback):
    def __init__(self, plan: Plan, schedule: Schedule) -> None:
        self.plan = plan
        self.schedule = schedule

    def batch_start(self, state: State, logger: Logger) -> None:
        seed = int(key_of("dropout", state.rank_zero_seed, state.batch.step, dist.get_global_rank()))
        torch.default_generator.manual_seed(seed)
        if state.device.name != "cpu":
            (torch.cuda if state.device.name == "gpu" else torch.mps).manual_seed(seed)

        # Composer's own schedulers run one step late.
        share = self.schedule(state.timestamp.state_dict())
        for group in state.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * share

    def batch_end(self, state: State, logger: Logger) -> None:
        if (skipped := state.batch.step - state.timestamp.batch.value) > 0:
            log.info(f"Passed over steps {state.batch.step - skipped} to {state.batch.step - 1}, by skip_steps.")
            state.timestamp = state.timestamp.copy(batch=state.batch.step)
        epoch = int(self.plan.epochs_after(state.batch.step))
        if epoch != state.timestamp.epoch.value:
            state.timestamp = state.timestamp.copy(epoch=epoch, batch_in_epoch=0, sample_in_epoch=0, token_in_epoch=0)
