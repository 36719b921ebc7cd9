"""Compare a run with an earlier one, in all that decides its result. This is the one test of "already done"."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from flexbert.config.duration import Duration
from flexbert.config.run import RunConfig
from flexbert.config.section import parse
from flexbert.errors import UserError
from flexbert.redact import redact

# Where and how fast a run works, what it shows, and the places of inputs, which are compared by their content.
_HARMLESS = re.compile(
    r"(run_name|allow|imports|device|device_\w+_size|global_eval_batch_size|compile_config|fsdp_config|\w+_timeout|save_\w+"
    r"|autoresume|load_path|load_ignore_options|continue_data_from"
    r"|progress_bar|log_to_console|console_log_interval|python_log_level|callbacks|loggers"
    r"|model\.(pretrained_checkpoint|tokenizer_name|gradient_checkpointing|disable_train_metrics)"
    r"|(task|probes\.[^.]+)\.(train|eval|queries|passages|qrels|format|columns|encoding)"
    r"|init_from_checkpoint\.checkpoint_\w+|objective\.teacher\.path"
    r"|\w+_loader\.(num_workers|pin_memory|prefetch_factor|persistent_workers|timeout)"
    r"|\w+_loader\.dataset\.(streams\..+\.)?(local|remote|split|cache_limit|check_tokenizer|download_\w+|validate_hash))(\..*)?"
)
_NEW_DEFAULT = ("spike_guard.action", "warn", "auto")  # a run of 0.2.0 stored the default of its time
FIRST_START_KEY = re.compile(
    r"load_weights_only|reset_time|init_from_checkpoint\.mode|objective\.teacher\.copy_layers"
    r"|model\.(use_pretrained|model_config\.(init_\w+|initializer_range))"
)
_MILESTONE_KEY = re.compile(
    r"scheduler\.(t_warmup|drops\.\d+\.at)|optimizer\.freeze\.\d+\.until|algorithms\.ema\.ema_start|objective\.\w+_until"
)


class Provenance(NamedTuple):
    """What a run is made from."""

    settings: dict[str, Any]
    digests: dict[str, str | None]  # of each input, by a name for messages; None where it is unknown

    def changes_since(self, earlier: "Provenance") -> dict[str, str]:
        """Return a message for each changed setting or input that affects the result, by dotted key or input name."""
        changes = changes_between(earlier.settings, self.settings)
        for name, digest in self.digests.items():
            if digest and earlier.digests.get(name) not in (None, digest):
                changes[name] = f"{name} has changed"
        return changes

    def require_same(self, earlier: "Provenance", state: str, fix: str) -> None:
        """Raise a `UserError` if a setting or an input that affects the result differs from the earlier run's.

        Args:
            earlier: What those results were made from.
            state: The start of the message, which says what they are.
            fix: The end of the message.
        """
        changes = list(self.changes_since(earlier).values())
        if changes:
            raise UserError(f"{state}, and since then {listed_changes(changes)}. Nothing was trained. {fix}")


def with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return stored settings with defaults for the keys they lack. If they do not validate, return them as is."""
    with suppress(UserError):  # they name a plug-in that has not been imported
        return parse(RunConfig, settings, "A checkpoint").to_dict()
    return settings


def flatten(settings: Any, prefix: str = "", into_lists: bool = False) -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys. With `into_lists`, list items are keyed by their index."""
    flat: dict[str, Any] = {}
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        if value and (isinstance(value, dict) or (into_lists and isinstance(value, list))):
            flat |= flatten(value, f"{prefix}{key}.", into_lists)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def milestones(settings: dict[str, Any]) -> dict[str, Duration]:
    """Return the times, by dotted key, at which a run moves from one stage to the next, as when its warmup ends."""
    times = {}
    for key, value in flatten(settings, into_lists=True).items():
        if isinstance(value, str) and _MILESTONE_KEY.fullmatch(key):
            with suppress(ValueError):  # a plug-in's key may hold anything
                times[key] = Duration.parse(value)
    if settings["scheduler"]["name"] == "one_minus_sqrt":  # it has no warmup
        del times["scheduler.t_warmup"]
    return times


def changes_between(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Return each change of a setting that affects the result, in words, by its dotted key."""
    before, now = redact(before), redact(now)  # a checkpoint holds no secret to compare with
    return {
        key: f"{key} was {_format_setting(old)} and is now {_format_setting(new)}"
        for key, old, new in _find_differences(before, now, ())
        if not _HARMLESS.fullmatch(key) and (key, old, new) != _NEW_DEFAULT
    }


def listed_changes(changes: list[str]) -> str:
    """Join the first five descriptions of changes for a message, and count the rest."""
    return "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if len(changes) > 5 else "")


def _find_differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, old value and new value of each difference between two nested dicts."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _find_differences(old.get(key), new.get(key), (*path, str(key)))
    elif old != new:
        yield ".".join(path), old, new


def _format_setting(value: Any) -> str:
    """Format a setting for a message: "unset" for None, "set" for a section, else its first 60 characters."""
    return "unset" if value is None else "set" if isinstance(value, dict) else f"{value!s:.60}"
