"""`algorithms.rope_schedule`: the global layers' RoPE base, as a function of the tokens trained."""

from typing import Any

from flexbert.config.optimization import RopeScheduleOptions
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.errors import UserError


class RopeSchedule:
    """Gives the model a config with the scheduled base, so that checkpoints and exports have it too."""

    def __init__(self, config: RunConfig, model: Any) -> None:
        self.options = options = config.algorithms.rope_schedule
        self.model, architecture = model, model.config
        if not options:
            return
        if not any(layer.rope_dim and layer.window is None for layer in architecture.layers):
            raise UserError("algorithms.rope_schedule needs global layers with RoPE. Set attention_layer: rope.")
        if architecture.rotary_emb_base != options.min_rope_theta:
            raise UserError(
                f"algorithms.rope_schedule.min_rope_theta is {options.min_rope_theta}, but the model's "
                f"rotary_emb_base is {architecture.rotary_emb_base}. Make them equal."
            )
        if architecture.sliding_window > 0 and architecture.local_attn_rotary_emb_base <= 0:
            # The local layers keep their base.
            model.bert.config = architecture.replace(local_attn_rotary_emb_base=architecture.rotary_emb_base)

    def follow(self, clock: Clock) -> None:
        """Set the model's RoPE base to the scheduled one for the tokens trained. Without a schedule, do nothing."""
        if self.options:
            self.model.bert.config = self.model.config.replace(rotary_emb_base=_theta(self.options, clock.tokens))

    def metrics(self, clock: Clock) -> dict[str, float]:
        """Return the RoPE base as a metric every `batch_log_interval` steps, and `{}` otherwise."""
        if not self.options or clock.step % self.options.batch_log_interval:
            return {}
        return {"trainer/rope_theta": _theta(self.options, clock.tokens)}


def _theta(options: RopeScheduleOptions, tokens: int) -> float:
    """Return the RoPE base after this many tokens. It rises in equal increments over `warmup_tokens`."""
    first = options.min_rope_theta + options.increment_theta_immediately * options.rope_theta_increment
    rises = (options.max_rope_theta - first) / options.rope_theta_increment
    if rises <= 0:
        return options.max_rope_theta
    every = max(1, options.warmup_tokens // rises)
    return min(options.max_rope_theta, first + tokens // every * options.rope_theta_increment)
