"""The `spike_guard` section: what a run does about spikes in its loss or gradient norm."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from flexbert.config.section import Section


class SpikeGuardConfig(Section):
    action: Literal["auto", "warn", "skip", "rollback"] = "auto"
    """`warn` logs a spike. `skip` also cancels its update. `rollback` also returns to a checkpoint if the loss stays
    high or is NaN. `auto` rolls back but accepts a rise that comes from the data; in fine-tuning it is `warn`."""
    deviations: PositiveFloat = 6.0
    """A step is a spike if its loss, or log gradient norm, is this many standard deviations above the recent median."""
    window: int = Field(128, ge=16)
    """The number of recent steps over which the standard deviations are measured."""
    patience: PositiveInt = 20
    """After this many spikes in a row the run rolls back, or else accepts them as the new normal level."""
    look_back: NonNegativeInt = 8
    """A rollback also passes over this many steps before the spike, whose updates may have caused it."""
    max_rollbacks: NonNegativeInt = 3
    """The run stops after this many rollbacks in a row, each within `window` steps of the one before."""
    allow_divergence: bool = False
    """Let a run finish although its final loss is far above its lowest. By default it exits with code 6."""
