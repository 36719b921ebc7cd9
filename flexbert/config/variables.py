"""Check the top-level keys that flexbert does not read: each must be a variable, and not a misplaced setting."""

import logging
import re
from difflib import get_close_matches
from typing import Any

import yaml

from flexbert.config.data import DatasetConfig, LoaderConfig
from flexbert.config.limits import TEXT_LOADER
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import ModelSection
from flexbert.config.optimization import OptimizerConfig, SchedulerConfig
from flexbert.config.run import RunConfig
from flexbert.config.section import Section, with_the_same_words
from flexbert.errors import UserError

log = logging.getLogger(__name__)

KNOWN_KEYS = {*RunConfig.model_fields, *RunConfig.no_effect}
_MODEL_AND_DATA: dict[str, type[Section]] = {
    "model": ModelSection,
    "model.model_config": FlexBertConfig,
    "train_loader": LoaderConfig,
    "train_loader.dataset": DatasetConfig,
}
_OPTIMIZATION: dict[str, type[Section]] = {"optimizer": OptimizerConfig, "scheduler": SchedulerConfig}


def references_in(value: Any) -> set[str]:
    """Return the top-level keys that `${name}`, `{name}` or a resolver's argument refers to."""
    if isinstance(value, dict | list):
        return set().union(*map(references_in, value.values() if isinstance(value, dict) else value))
    return set(re.findall(r"[{:,]\s*['\"]?\.*([\w-]+)", value)) if isinstance(value, str) and "{" in value else set()


def aliased_keys(source: bytes) -> set[str]:
    """Return the top-level keys that hold an `&anchor` which an `*alias` uses."""
    homes, used, key, depth, at_the_top = {}, set(), "", 0, 0
    for event in yaml.parse(source, TEXT_LOADER):
        if depth == 1 and isinstance(event, yaml.NodeEvent) and (at_the_top := at_the_top + 1) % 2:
            key = getattr(event, "value", "")
        if isinstance(event, yaml.AliasEvent):
            used.add(event.anchor)
        elif isinstance(event, yaml.NodeEvent):
            homes[event.anchor] = key
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
    return {homes[anchor] for anchor in used}


def check_unused_key(key: str, value: Any, origin: object, in_file: bool) -> None:
    """Raise with a suggestion if a top-level key that nothing reads looks like a mistake; else log a warning.

    `origin` names the config in messages. `in_file` is False for a key that came from the command line.
    """
    if key.split(".")[0] in KNOWN_KEYS:
        raise UserError(f"{origin}: Nothing reads '{key}'. In a file, nest each of its parts under the one before.")
    if close := get_close_matches(key.lower(), [*KNOWN_KEYS, "extends", "stages"], n=1, cutoff=0.8):
        raise UserError(f"{origin}: Unknown key '{key}'. Did you mean '{close[0]}'?")
    if home := _find_nested_key(key, _MODEL_AND_DATA if in_file else _MODEL_AND_DATA | _OPTIMIZATION):
        raise UserError(f"Nothing in {origin} uses '{key}'. Did you mean '{home}'? Set that, and remove '{key}'.")
    if any(isinstance(each, dict) for each in (value if isinstance(value, list) else [value])):
        ours = " To pass over batches, use skip_steps." if "skip" in key else ""
        raise UserError(f"{origin}: Nothing reads or refers to the section '{key}'. Remove it.{ours}")
    log.warning(f"Nothing uses the top-level key '{key}'.")


def _find_nested_key(key: str, sections: dict[str, type[Section]]) -> str | None:
    """Return the dotted path of the nested key, such as `optimizer.lr`, that a top-level `key` resembles, or None."""
    homes = {
        option: f"{name}.{option}"
        for name, section in reversed(sections.items())
        for option in (field.alias or field_name for field_name, field in section.model_fields.items())
        if option != "name"  # at the top, that is more likely the experiment's
    }
    key = key.lower().replace("-", "_")
    found = get_close_matches(key, homes, n=1, cutoff=0.92) or with_the_same_words(key, homes, at_least=3)
    return homes[found[0]] if found else None
