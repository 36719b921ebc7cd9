"""From a YAML file and `key=value` overrides to a checked config."""

import io
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flexbert.config.data import DatasetConfig, LoaderConfig
from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import ModelSection
from flexbert.config.optimization import OptimizerConfig, SchedulerConfig
from flexbert.config.plugins import import_plug_ins
from flexbert.config.run import RunConfig
from flexbert.config.section import Section, parse
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_PATH_KEYS = ("save_folder", "load_path")
_SECTIONS: dict[str, type[Section]] = {
    "model": ModelSection,
    "model.model_config": FlexBertConfig,
    "train_loader": LoaderConfig,
    "train_loader.dataset": DatasetConfig,
    "optimizer": OptimizerConfig,
    "scheduler": SchedulerConfig,
}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> RunConfig:
    """From a file, or from its content. Modules under `imports` are imported, so that their plug-ins can be named."""
    if isinstance(source, Mapping):
        path, written = Path("The config"), _from_mapping(source)
    else:
        path, written = Path(source), read_yaml(Path(source))
    written = _with_parents(written, path)
    keys_in_file = set(written)
    _apply_overrides(written, overrides)
    values = resolve(written, path)

    known = {*RunConfig.model_fields, *RunConfig.no_effect}
    referenced = set(re.findall(r"\{(\w+)", str(OmegaConf.to_container(written))))
    for key in sorted(map(str, set(values) - known - referenced)):
        _check_unused_key(key, known, path, in_file=key in keys_in_file)

    import_plug_ins(values.get("imports") or [], path.parent)
    config = parse(RunConfig, {key: value for key, value in values.items() if key in known}, path)
    if not isinstance(source, Mapping):
        config.remember_arguments(path, overrides)
    variables = {**values, "run_name": config.run_name}
    for key in _PATH_KEYS:
        setattr(config, key, _fill_placeholders(key, getattr(config, key), variables))
    if config.model.name != "hf_bert" and not config.model.pretrained_source:
        config.model.settle()
    return config


def read_yaml(path: Path) -> DictConfig:
    os.environ.setdefault("OMEGACONF_MAX_YAML_EXPANDED_NODES", "200000")  # its own limit allows 1,200 streams
    try:
        raw = path.read_bytes()
        content = OmegaConf.load(io.BytesIO(raw))  # YAML's own reader knows UTF-8, UTF-16 and their marks
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<file>", ', "at ").split())
        hint = " Indent with spaces, not tabs." if b"\t" in raw else ""
        raise UserError(f"{path} is not valid YAML: {detail}.{hint}") from None
    except (OSError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the config {path}: {_reason(error)}") from None
    if not isinstance(content, DictConfig) or not content:
        raise UserError(f"{path} holds no `key: value` lines. Is it the config that you meant?")
    return content


def _from_mapping(values: Mapping[str, Any]) -> DictConfig:
    try:
        plain = OmegaConf.to_container(values) if isinstance(values, DictConfig) else dict(values)
        return OmegaConf.create(json.loads(json.dumps(plain, default=os.fspath)))
    except (TypeError, OmegaConfBaseException) as error:
        raise UserError(f"A config holds only numbers, text, paths, lists and dicts ({_reason(error)}).") from None


def _with_parents(written: DictConfig, path: Path, children: tuple[Path, ...] = ()) -> DictConfig:
    """`extends` names another config, relative to this one, whose keys this one overrides."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    if not (parent := written.pop("extends", None)):
        return written
    parent_path = path.parent / str(parent)
    merged = _with_parents(read_yaml(parent_path), parent_path, (*children, path.resolve()))
    try:
        merged.merge_with(written)
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"{path} does not fit over {parent}: {_reason(error)}") from None
    return merged


def literal(value: Any) -> Any:
    """Values for a config, in whose text `${` means itself."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def with_overrides(values: Mapping[Any, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A config's content, with its `${variables}` still to be filled in."""
    _apply_overrides(written := _from_mapping(values), overrides)
    return cast(dict[str, Any], OmegaConf.to_container(written))


def resolve(written: DictConfig, origin: object) -> dict[str, Any]:
    """Fill in each `${variable}`."""
    try:
        return cast(dict[str, Any], OmegaConf.to_container(written, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(
            f"{origin}: cannot work out {error.full_key}: {_reason(error)}. "
            "Set that key in the file, or pass it as key=value."
        ) from None


def _apply_overrides(written: DictConfig, overrides: Sequence[str]) -> None:
    for override in overrides:
        if not re.match(r"\w[^=\s]*=", override):
            raise UserError(f"Cannot read the argument {override!r}. Write overrides as key=value.")
        try:
            written.merge_with(OmegaConf.from_dotlist([override]))
        except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
            raise UserError(f"Cannot apply {override!r}: {_reason(error)}") from None


def _check_unused_key(key: str, known: set[str], path: object, in_file: bool) -> None:
    """A top-level key may be a variable. One that nothing uses is more likely a mistake."""
    if close := get_close_matches(key.lower(), [*known, "extends"], n=1, cutoff=0.8):
        raise UserError(f"{path}: Unknown key '{key}'. Did you mean '{close[0]}'?")
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    if homes and not in_file:
        raise UserError(f"Nothing in {path} uses '{key}'. Did you mean '{homes[0]}.{key}'?")
    log.warning(f"Nothing uses the top-level key '{key}'.")


def _fill_placeholders(key: str, template: str | None, variables: dict[str, Any]) -> str | None:
    def value_of(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        if variables.get(match[1]) is None:
            raise UserError(f"{key} holds {match[0]}, but no top-level key '{match[1]}' is set. Set it.")
        return str(variables[match[1]])

    return re.sub(r"\{\{|\}\}|\{(\w+)\}", value_of, template) if template else None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).splitlines()[0]
