"""Progress for a person to read: a line at intervals, and a bar on a terminal."""

import logging
import sys
import time
from typing import Any

import rich.console
from rich.progress import Progress

from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.system.progress import format_count, format_seconds

log = logging.getLogger(__name__)

LONGEST_SILENCE_SECONDS = 60.0


class Console:
    """Logs a line at each `console_log_interval`, and at least once a minute."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self._bar: Progress | None = None
        self._logged_at: float | None = None
        self._records: list[dict[str, Any]] = []

    def step(self, record: dict[str, Any], before: Clock, now: Clock) -> None:
        """Take a step's metrics, update the bar, and log a line if one is due. The clocks are from around the step."""
        if not self._records:
            self._done_before = before.done
        self._records.append(record)
        if self.config.progress_bar and sys.stderr.isatty():
            self._draw_bar(record)

        interval, patience = self.config.console_log_interval, LONGEST_SILENCE_SECONDS
        if interval.unit == "sec":
            patience = min(patience, interval.value)
        due = self.config.log_to_console and now.crossed(interval, before)
        if due or record["done"] >= 1 or not self._logged_at or time.monotonic() - self._logged_at > patience:
            log.info(self._summary())
            self._logged_at, self._records = time.monotonic(), []

    def evaluation(self, label: str, step: int, scores: dict[str, float]) -> None:
        """Log one line with the scores of the evaluation set or probe called `label`."""
        parts = (f"{name} {value:{',' if isinstance(value, int) else '.4f'}}" for name, value in scores.items())
        log.info(f"{label} at step {step} | {' | '.join(parts)}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _summary(self) -> str:
        """Return the line for the last step, with means over the steps since the line before."""
        last = self._records[-1]
        keys = ("loss", "seconds", "batch_tokens", "mfu")
        total = {key: sum(each.get(key, 0) for each in self._records) for key in keys}
        pace = (last["done"] - self._done_before) / total["seconds"]
        parts = [
            f"step {last['step']} ({min(last['done'], 1):.1%})",
            f"loss {total['loss'] / len(self._records):.4f}",
            f"lr {last['lr']:.2e}",
            f"{format_count(last['tokens'])} tokens",
            f"epoch {last['epoch']:.2f}",
            f"{format_count(total['batch_tokens'] / total['seconds'])} tokens/s",
            f"MFU {total['mfu'] / len(self._records):.1%}" if total["mfu"] else "",
            f"{format_seconds((1 - last['done']) / pace)} left" if pace > 0 and last["done"] < 1 else "",
        ]
        return " | ".join(filter(None, parts))

    def _draw_bar(self, record: dict[str, Any]) -> None:
        if self._bar is None:
            self._bar = Progress(console=rich.console.Console(stderr=True), transient=True)
            self._task = self._bar.add_task("", total=1, completed=record["done"])
            self._bar.start()
        description = f"step {record['step']}, loss {record['loss']:.3f}"
        self._bar.update(self._task, completed=record["done"], description=description)
