"""Load a YAML file with `key=value` overrides as a checked config."""

import io
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flexbert.config import upstream_finetuning
from flexbert.config.limits import TEXT_LOADER, check_depth, check_expansion
from flexbert.config.plugins import import_plug_ins
from flexbert.config.run import RunConfig
from flexbert.config.section import parse, suggest
from flexbert.config.variables import KNOWN_KEYS, aliased_keys, check_unused_key, references_in
from flexbert.errors import UserError
from flexbert.redact import remember_secrets

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any]
"""A YAML file, or its content."""

_PATH_KEYS = ("save_folder", "load_path", "continue_data_from")
# Paths and names, which YAML would turn from 1e-3 into 0.001, and from 010 into 8.
_TEXT_KEY = re.compile(
    r"(run_name|save_folder|load_path|continue_data_from|extends|stages|inputs|out|tokenizer|text|columns|(eval_)?data_(local|remote)"
    r"|model\.(pretrained_checkpoint|pretrained_model_name|tokenizer_name)|init_from_checkpoint\.checkpoint_\w+"
    r"|\w+_loader\.dataset\.(streams\..+\.)?(local|split)|task\.(train|eval(\..+)?|text\w*|label\w*|columns))"
)


def load_config(source: Source, overrides: Sequence[str] = (), shared: Mapping[str, Any] | None = None) -> RunConfig:
    """Load and check a training config. The modules under `imports` are imported, so that it can name their plug-ins.

    Args:
        source: A YAML file, or its content.
        overrides: Changes to it, each as `key=value`.
        shared: The settings of the recipe that it is a stage of. They apply over the file, and under the overrides.
    """
    path = Path("The config") if isinstance(source, Mapping) else Path(source)
    written, used_in_files = _load_with_extends(source if isinstance(source, Mapping) else None, path)
    if is_recipe(written):
        raise UserError(f"{path} is a recipe of several runs, and this takes one. Name one of its stages' files.")
    try:
        _merge(written, _from_mapping(shared or {}))
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"The recipe's settings do not fit over {path}: {_one_line_message(error)}") from None
    keys_in_file = set(written)
    _apply_overrides(written, overrides)
    values = upstream_finetuning.translated(resolve(written, path), path)

    # A variable that a file refers to is no mistake, even if that reference has been overridden since.
    used = references_in(OmegaConf.to_container(written))
    overridden = {re.split(r"[.=]", override)[0] for override in overrides}
    for key in sorted(set(values) - KNOWN_KEYS - used - (used_in_files - overridden), key=str):
        if key in used_in_files:
            log.warning(f"Nothing uses the top-level key '{key}'.")
        else:
            check_unused_key(str(key), values[key], path, in_file=key in keys_in_file)
            if key in overridden and "unused_settings" not in str(values.get("allow")):
                raise UserError(
                    f"Nothing in {path} uses '{key}', so overriding it would change nothing. Give the full key, "
                    "such as optimizer.lr; or, to pass it anyway, add 'allow=[unused_settings]'."
                )

    settings = {key: value for key, value in values.items() if key in KNOWN_KEYS}
    remember_secrets(OmegaConf.to_container(written), settings)
    import_plug_ins(values.get("imports") or [], path.parent)
    config = parse(RunConfig, settings, path)
    config = config.loaded_from(Path("CONFIG") if isinstance(source, Mapping) else path, overrides)
    variables = {**values, "run_name": config.run_name}
    config = config.replace(**{key: _fill_placeholders(key, getattr(config, key), variables) for key in _PATH_KEYS})
    may_inherit_architecture = config.model.pretrained_source or shared is not None
    if config.model.name != "hf_bert" and not may_inherit_architecture:
        config.model.build_architecture()  # so that a mistake in its options shows at once
    if problem := config.train_loader.half_a_warmup:
        log.warning(problem)
    return config


def read_source(source: Source) -> tuple[DictConfig, Path]:
    """Return what a config itself holds, without the files that it extends, and its path for messages."""
    if isinstance(source, Mapping):
        return _from_mapping(source), Path("The config")
    return read_yaml(Path(source)), Path(source)


def is_recipe(written: DictConfig) -> bool:
    """Return whether a file lists `stages`. In an ordinary config, that name may be a variable."""
    content = cast(dict[str, Any], OmegaConf.to_container(written))
    is_a_variable = "stages" in references_in(content) or isinstance(content.get("stages"), int)
    return "stages" in content and not is_a_variable


def variables_of(path: Path) -> set[str]:
    """Return the top-level keys that a config, or a file that it extends, refers to."""
    return _load_with_extends(None, path)[1]


def load_benchmark_file(path: Path, overrides: Sequence[str]) -> upstream_finetuning.BenchmarkFile:
    """Load the YAML of upstream's `glue.py` or `eval.py`."""
    _apply_overrides(written := read_yaml(path), overrides)
    if not upstream_finetuning.is_for_benchmarks(written):
        raise UserError(f"{path} has no `tasks` and `default_seed`. If it is your own task, pass it to --tasks.")
    variables = set(re.findall(r"\{(\w+)", str(written))) - upstream_finetuning.BenchmarkFile.model_fields.keys()
    values = {key: value for key, value in resolve(written, path).items() if key not in variables}
    return parse(upstream_finetuning.BenchmarkFile, values, path)


def read_yaml(path: Path) -> DictConfig:
    """Parse a YAML file of `key: value` lines, without filling in its `${variables}`."""
    os.environ.setdefault("OMEGACONF_MAX_YAML_EXPANDED_NODES", "200000")  # its own limit allows 1,200 streams
    try:
        raw = path.read_bytes()
        check_depth(raw, path)
        content = OmegaConf.load(io.BytesIO(raw))  # YAML's own reader knows UTF-8, UTF-16 and their marks
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.YAMLError as error:
        detail = " ".join(re.sub(r'in "<[\w ]+>", ', "at ", str(error)).split())
        hint = " Indent with spaces, not tabs." if b"\t" in raw else ""
        raise UserError(f"{path} is not valid YAML: {detail}.{hint}") from None
    except (OSError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the config {path}: {_one_line_message(error)}") from None
    if not isinstance(content, DictConfig) or not content:
        raise UserError(f"{path} holds no `key: value` lines. Is it the config that you meant?")
    _restore_text_values(content, yaml.load(raw, TEXT_LOADER))
    return content


def _restore_text_values(content: DictConfig, typed: Any, key: str = "") -> None:
    """Restore, in place, the paths and names that YAML has read as numbers or booleans.

    `typed` is the same YAML parsed with every scalar left as text, and `key` is its dotted path in `content`.
    """
    if isinstance(typed, dict):
        for name, value in typed.items():
            _restore_text_values(content, value, f"{key}.{name}" if key else name)
    elif _TEXT_KEY.fullmatch(key):
        places = {f"{key}[{at}]": each for at, each in enumerate(typed)} if isinstance(typed, list) else {key: typed}
        for place, text in places.items():
            may_be_misread = re.fullmatch(r"(?i)[-+.\d][-+.:\w]*|yes|no|on|off", str(text))
            if may_be_misread and isinstance(OmegaConf.select(content, place), int | float):
                OmegaConf.update(content, place, text)


def _from_mapping(values: Mapping[str, Any]) -> DictConfig:
    """Convert a config given as a Python dict to OmegaConf's type. Paths become text; other objects raise."""
    try:
        plain = OmegaConf.to_container(values) if isinstance(values, DictConfig) else dict(values)
        return OmegaConf.create(json.loads(json.dumps(plain, default=os.fspath)))
    except (TypeError, RecursionError, OmegaConfBaseException) as error:
        raise UserError(
            f"A config holds only numbers, text, paths, lists and dicts ({_one_line_message(error)})."
        ) from None


def _load_with_extends(
    content: Mapping[str, Any] | None, path: Path, children: tuple[Path, ...] = ()
) -> tuple[DictConfig, set[str]]:
    """Merge a config over the files that it `extends`. Return it, and the top-level keys that any of them refers to.

    If `content` is None, it is read from `path`. `children` are the files that led here, to detect a cycle.
    """
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    written = read_yaml(path) if content is None else _from_mapping(content)
    used = references_in(OmegaConf.to_container(written)) | aliased_keys(path.read_bytes() if content is None else b"")
    if not (parent := written.pop("extends", None)):
        return written, used
    merged, used_above = _load_with_extends(None, path.parent / str(parent), (*children, path.resolve()))
    try:
        _merge(merged, written)
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"{path} does not fit over {parent}: {_one_line_message(error)}") from None
    return merged, used | used_above


def _merge(base: DictConfig, change: DictConfig) -> None:
    """Merge `change` into `base`. A stream or an evaluation set that it sets to null is removed."""
    removed = []
    for key in ("train_loader.dataset.streams", "eval_loader.dataset.streams", "task.eval"):
        given = _unresolved_section(change, key)
        if (names := [name for name in given if given[name] is None]) and (inherited := _unresolved_section(base, key)):
            if unknown := [name for name in names if name not in inherited]:
                raise UserError(
                    f"{key} has no '{unknown[0]}' to remove. {suggest(str(unknown[0]), map(str, inherited))}"
                )
            removed += [(key, name) for name in names]
    base.merge_with(change)
    for key, name in removed:
        del OmegaConf.select(base, key)[name]


def _unresolved_section(config: DictConfig, key: str) -> dict[Any, Any]:
    """Return the dict at a dotted key, with its `${variables}` not filled in, or `{}` if there is none."""
    value: Any = OmegaConf.to_container(config)
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def literal(value: Any) -> Any:
    """Escape each `${` in these values, so that a config takes them as they are."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def with_overrides(values: Mapping[Any, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a config's content with the overrides applied, and its `${variables}` still to be filled in."""
    _apply_overrides(written := _from_mapping(values), overrides)
    return cast(dict[str, Any], OmegaConf.to_container(written))


def resolve(written: DictConfig, origin: object) -> dict[str, Any]:
    """Return the config as plain dicts with each `${variable}` filled in. `origin` names it in errors."""
    check_expansion(cast(dict[str, Any], OmegaConf.to_container(written)), origin)
    try:
        return cast(dict[str, Any], OmegaConf.to_container(written, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(
            f"{origin}: cannot work out {error.full_key}: {_one_line_message(error)}. "
            "Set that key in the file, or pass it as key=value."
        ) from None


def _apply_overrides(written: DictConfig, overrides: Sequence[str]) -> None:
    """Merge each `key=value` command-line argument into `written`, in place."""
    for override in overrides:
        if not re.match(r"\w[^=\s]*=", override):
            raise UserError(f"Cannot read the argument {override!r}. Write overrides as key=value.")
        try:
            key, typed = override.split("=", 1)
            check_depth(f"{'[' * key.count('.')}{']' * key.count('.')}", key[:40])
            check_depth(typed, key)
            _restore_text_values(change := OmegaConf.from_dotlist([override]), yaml.load(typed, TEXT_LOADER), key)
            _merge(written, change)
        except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
            raise UserError(f"Cannot apply {override!r}: {_one_line_message(error)}") from None


def _fill_placeholders(key: str, template: str | None, variables: dict[str, Any]) -> str | None:
    """Fill each `{name}` in a path with the top-level key of that name."""

    def value_of(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        if variables.get(match[1]) is None:
            raise UserError(f"{key} holds {match[0]}, but no top-level key '{match[1]}' is set. Set it.")
        return str(variables[match[1]])

    return re.sub(r"\{\{|\}\}|\{(\w+)\}", value_of, template) if template else None


def _one_line_message(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).splitlines()[0]
