"""What a run does about spikes in its loss or gradient norm."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from flexbert.config.section import Section


class SpikeGuardConfig(Section):
    action: Literal["warn", "skip", "rollback"] = "warn"
    """`skip` cancels a spike's update. `rollback` also goes back to a checkpoint if the loss stays high or is NaN."""
    deviations: PositiveFloat = 6.0
    """How many standard deviations above its recent level make the loss, or the gradient norm's logarithm, a spike."""
    window: int = Field(128, ge=16)
    """The steps over which that deviation is measured."""
    patience: PositiveInt = 20
    """After this many spikes in a row, `rollback` goes back, and the other actions take them as the new level."""
    look_back: NonNegativeInt = 8
    """A rollback also passes over this many steps before the spike, whose updates may have caused it."""
    max_rollbacks: NonNegativeInt = 3
    """Rollbacks for one trouble, each within `window` steps of the last, before the run stops."""
