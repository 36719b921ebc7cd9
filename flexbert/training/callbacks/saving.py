"""When to save, and what a checkpoint holds."""

import time
from collections.abc import Callable
from typing import Any

from composer import Callback, Logger, State

from flexbert.checkpoint.folder import RunFolder
from flexbert.checkpoint.format import FORMAT_VERSION, checkpoint_name
from flexbert.config.duration import Duration
from flexbert.config.timeline import Timeline, clocks_of_step
from flexbert.progress import phase
from flexbert.training.algorithms import EMA
from flexbert.training.callbacks.agreement import Agreement
from flexbert.training.ranks import on_rank_zero
from flexbert.watch import slurm


class Saver(Callback):
    def __init__(
        self,
        folder: RunFolder,
        interval: Duration,
        timeline: Timeline,
        agreement: Agreement,
        extras: Callable[[int], dict[str, Any]],
        before_save: Callable[[], None],
    ) -> None:
        self.folder = folder
        self.interval = interval
        self.timeline = timeline
        self.agreement = agreement
        self.extras = extras
        self.before_save = before_save

    def fit_start(self, state: State, logger: Logger) -> None:
        self._saved_at = time.monotonic()

    def before_forward(self, state: State, logger: Logger) -> None:
        if self.interval.unit == "sec":  # the ranks' clocks differ, so they must agree
            self.agreement.save_wanted = 0 < self.interval.value <= time.monotonic() - self._saved_at

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        before, now = clocks_of_step(state)
        due = self.agreement.verdict.save_wanted or self.timeline.is_due(self.interval, before, now)
        if due or self.agreement.stop or self.timeline.is_finished(now):
            self.save(state)

    def save(self, state: State) -> None:
        name = checkpoint_name(state.timestamp.epoch.value, state.timestamp.batch.value)
        with phase(f"Saving {self.folder.path / name}", stage="save"):
            content = self._content(state)

            def write() -> None:
                self.before_save()
                self.folder.save(name, content)
                slurm.record_save()

            on_rank_zero(write)
        self._saved_at = time.monotonic()

    def save_weights(self, state: State, name: str) -> None:
        """A checkpoint without the optimizer, which rotation leaves alone."""
        with phase(f"Saving {self.folder.path / name}", stage="save"):
            content = self._content(state)
            del content["state"]["optimizers"]
            on_rank_zero(lambda: self.folder.write(name, content))

    def _content(self, state: State) -> dict[str, Any]:
        for algorithm in state.algorithms:
            if isinstance(algorithm, EMA):
                algorithm.make_live(average=True)
        ending = {
            "finished": self.timeline.is_finished(state.timestamp.state_dict()),
            "ended_early": self.timeline.ended_early,
        }
        own = {"format_version": FORMAT_VERSION, **self.extras(state.timestamp.batch.value), **ending}
        return {"state": {**state.state_dict(), "flexbert": own}, "rng": None}  # every step seeds its own
