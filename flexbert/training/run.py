"""What users' code sees of training: the run, and the events of a callback."""

import inspect
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from flexbert.config.run import RunConfig
from flexbert.errors import UserError

# As transformers, Lightning, Keras, Composer and OLMo-core name their events.
_EVENT_NAME = re.compile(r"(on|before|after|pre|post)_\w+|\w+_(start|begin|end|checkpoint)|run_event")
_NEAREST_EVENTS = {
    "eval|valid|epoch": "after_eval",
    "save|checkpoint": "after_save",
    "step|batch|log|backward|forward": "after_step",
    "start|begin|init|pre_|before_": "on_start",
    "end|finish|post_": "on_end",
}


@dataclass
class Run:
    """A run, as of the last step that has been reported."""

    config: RunConfig = field(repr=False)
    model: Any = field(repr=False)  # a torch module
    folder: Path | None
    step: int
    tokens: int
    metrics: dict[str, Any] = field(default_factory=dict)  # of that step; what a callback adds is logged
    stop_requested: bool = False
    is_finished: bool = False  # set at the end, unless a callback stopped the run before that

    def stop(self) -> None:
        """Ask for the run to save and end. Started again, it goes on."""
        self.stop_requested = True


class Callback:
    """Watches a run, on every rank. A logger is a callback that runs on rank 0, after the others and the evaluation."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Raise for a method that is named like an event but is none, since it would never be called."""
        super().__init_subclass__(**options)
        methods = {name: method.__code__ for name, method in inspect.getmembers(cls, inspect.isfunction)}
        helpers = {name for code in methods.values() for name in code.co_names}
        events = [name for name in vars(Callback) if not name.startswith("_")]
        for name in sorted(methods.keys() - helpers - set(events)):
            if not name.startswith("_") and (_EVENT_NAME.fullmatch(name) or get_close_matches(name, events, 1, 0.85)):
                nearest = next((event for words, event in _NEAREST_EVENTS.items() if re.search(words, name)), None)
                raise UserError(
                    f"{cls.__name__}.{name} is not an event, so it would never run. "
                    f"Did you mean {nearest or get_close_matches(name, events, 1, 0)[0]}? If it is a helper, rename it."
                )

    def on_start(self, run: Run) -> None:
        """Called before the first step of this job, and after `load_state_dict`."""

    def after_step(self, run: Run) -> None:
        """Called after each step. `run.model` has the step's weights; leave them and their gradients alone."""

    def after_eval(self, run: Run) -> None:
        """Called after each evaluation, with the scores in `run.metrics`."""

    def after_save(self, run: Run) -> None:
        """Called once a checkpoint is on disk. It was written in the background, so `run` may be further on."""

    def after_rollback(self, run: Run) -> None:
        """Called once the run has gone back to `run.step`, and after `load_state_dict`."""

    def on_end(self, run: Run) -> None:
        """Called when the job ends, in any way short of a kill."""

    def state_dict(self) -> dict[str, Any]:
        """Return plain values and tensors. Rank 0's are saved with the run, and every rank gets them back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
