"""How two configs differ, in what decides a run's result."""

import re
from collections.abc import Iterator
from typing import Any

# Where and how fast a run works, what it shows, and the places of inputs, which are compared by their content.
_HARMLESS = re.compile(
    r"(run_name|imports|device|device_\w+_size|global_eval_batch_size|compile_config|fsdp_config|\w+_timeout|save_\w+"
    r"|autoresume|load_path|load_ignore_options|progress_bar|log_to_console|console_log_interval|python_log_level|callbacks|loggers"
    r"|model\.(tokenizer_name|gradient_checkpointing|disable_train_metrics)"
    r"|(task|probes\.[^.]+)\.(train|eval|queries|passages|qrels|format|columns|encoding)"
    r"|init_from_checkpoint\.checkpoint_\w+|objective\.teacher\.path"
    r"|\w+_loader\.(num_workers|pin_memory|prefetch_factor|persistent_workers|timeout)"
    r"|\w+_loader\.dataset\.(streams\..+\.)?(local|remote|split|cache_limit|check_tokenizer|download_\w+|validate_hash))(\..*)?"
)
_NEW_DEFAULT = ("spike_guard.action", "warn", "auto")  # a run of 0.2.0 stored the default of its time


def changes_between(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Each change in words, by its dotted key."""
    return {
        key: f"{key} was {_shown(old)} and is now {_shown(new)}"
        for key, old, new in _differing(before, now, ())
        if not _HARMLESS.fullmatch(key) and (key, old, new) != _NEW_DEFAULT
    }


def listed_changes(changes: list[str]) -> str:
    return "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if len(changes) > 5 else "")


def _differing(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differing(old.get(key), new.get(key), (*path, str(key)))
    elif old != new:
        yield ".".join(path), old, new


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else f"{value!s:.60}"
