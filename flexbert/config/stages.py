"""A recipe: a file with `stages: [a.yaml, b.yaml]`. Each stage is an ordinary run that starts from the one before.

Loading a recipe gives each stage its own folder, and fills in keys such as `load_path` and `reset_time`. So the trainer
knows nothing of recipes.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from flexbert.config.chaining import starting_from
from flexbert.config.load import Source, is_recipe, load_config, read_source, variables_of, with_overrides
from flexbert.config.run import RunConfig
from flexbert.config.variables import KNOWN_KEYS, references_in
from flexbert.errors import UserError
from flexbert.system.remote import Remote, is_url

MAX_STAGES = 100
_EXAMPLE = "stages: [pretrain.yaml, decay.yaml]"
_START_KEYS = ("load_path", "load_weights_only", "reset_time", "reset_data", "restart_override", "continue_data_from")


@dataclass(frozen=True)
class Stage:
    """One run of a recipe. Its name is its file's, without the suffix."""

    name: str
    config: RunConfig

    @property
    def has_begun(self) -> bool:
        """Whether its folder holds a checkpoint after step 0."""
        url, folder = self.config.save_folder, self.config.run_folder
        if not (url and folder):
            return False
        names = Remote(url).listing() if is_url(url) else [path.name for path in folder.glob("*.pt")]
        return any(fnmatch(name, "ep*-ba[1-9]*-rank0.pt") for name in names)


def stages_left(stages: list[Stage]) -> list[Stage]:
    """Return the stages from the last one that has begun. A restart needs nothing of those before it."""
    begun = (number for number in range(len(stages) - 1, 0, -1) if stages[number].has_begun)
    return stages[next(begun, 0) :]


def load_stages(source: Source, overrides: Sequence[str] = ()) -> list[Stage]:
    """Load a recipe's stages. An ordinary config gives one stage, which has no name.

    Args:
        source: A YAML file, or its content.
        overrides: `key=value` changes every stage, and `stages.NAME.key=value` changes one.
    """
    written, path = read_source(source)
    if not is_recipe(written):
        return [Stage("", load_config(source, overrides))]

    of_recipe = [each for each in overrides if re.match("(stages|run_name|save_folder)=", each)]
    shared = with_overrides(written, of_recipe)
    files = _stage_files(shared.pop("stages"), path)
    for_all, for_one = _split_overrides([each for each in overrides if each not in of_recipe], list(files))
    variables = {name: variables_of(file) | references_in([shared, for_all]) for name, file in files.items()}
    unused_by = {name: set().union(*variables.values()) - used - KNOWN_KEYS for name, used in variables.items()}
    if "extends" in shared:
        raise UserError(f"{path} is a recipe, which cannot use `extends`. List all its stages in it.")
    if not shared.get("save_folder", True):
        raise UserError(f"{path} is a recipe, so each stage must save for the next. Give it a folder as save_folder.")

    for_all_keys = {*shared, *map(_top_key, for_all)} - {"run_name", "save_folder"}
    if "load_path" in for_all_keys:  # then `load_weights_only` and the like go with it, to the first stage
        for_all_keys = set()

    stages: list[Stage] = []
    as_written: list[RunConfig] = []
    for name, file in files.items():
        settings = {key: value for key, value in shared.items() if key not in unused_by[name]} | _names(shared, name)
        changes = [each for each in for_all if _top_key(each) not in unused_by[name]] + for_one[name]
        typed_keys = set(map(_top_key, for_one[name]))
        own_keys = {*map(str, read_source(file)[0]), *typed_keys, *for_all_keys}
        try:
            written_config = _load_apart(name, file, changes, settings, stages, own_keys)
            config = written_config.loaded_from(path, overrides, name).replace(autoresume=True)
            if stages:
                config = starting_from(stages[-1].config, config, as_written, own_keys)
            if "load_path" in typed_keys:  # as in the advice after a divergence
                config = config.replace(**{key: getattr(written_config, key) for key in _START_KEYS})
        except UserError as error:
            raise UserError(f"Stage {name}: {error}") from None
        stages.append(Stage(name, config))
        as_written.append(written_config)
    _check_stages(stages, [*for_all, *(each for changes in for_one.values() for each in changes)])
    return stages


def _stage_files(listed: Any, recipe: Path) -> dict[str, Path]:
    """Return each stage's file, by the stage's name. Paths count from the recipe's folder."""
    if not (isinstance(listed, list) and listed and all(isinstance(each, str) and each for each in listed)):
        raise UserError(f"{recipe}: `stages` must list config files, as in `{_EXAMPLE}`.")
    if len(listed) > MAX_STAGES:
        raise UserError(f"{recipe} has {len(listed):,} stages, and the limit is {MAX_STAGES}. Split it.")
    files: dict[str, Path] = {}
    for file in (recipe.parent / os.path.expanduser(each) for each in listed):
        if not file.is_file():
            raise UserError(f"{recipe}: There is no stage file {file}. A path counts from the recipe's folder.")
        if file.stem in files:
            raise UserError(f"{recipe} has two stages named {file.stem}. Give each stage's file its own name.")
        if is_recipe(read_source(file)[0]):
            raise UserError(f"{recipe}: The stage {file} is itself a recipe. List its stages in its place.")
        files[file.stem] = file
    return files


def _split_overrides(overrides: Sequence[str], names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the overrides for all stages, and each stage's own without their `stages.NAME.` prefix."""
    for_all, for_one = list[str](), {name: list[str]() for name in names}
    for override in overrides:
        name = max((each for each in names if override.startswith(f"stages.{each}.")), key=len, default=None)
        if name:
            for_one[name].append(override.removeprefix(f"stages.{name}."))
        elif _top_key(override) == "stages":
            raise UserError(
                f"{override!r} names no stage. Write stages.NAME.key=value, with one of: {', '.join(names)}."
            )
        else:
            for_all.append(override)
    return for_all, for_one


def _top_key(override: str) -> str:
    return re.split(r"[.=]", override)[0]


def _names(recipe: Mapping[str, Any], stage: str) -> dict[str, str]:
    """Return a stage's `run_name` and `save_folder`, for those of the two that the recipe sets."""
    run_name, folder = recipe.get("run_name"), str(recipe.get("save_folder") or "").rstrip("/")
    names = {}
    if run_name:
        names["run_name"] = f"{run_name}-{stage}"
        folder = folder.replace("${run_name}", str(run_name)).replace("{run_name}", str(run_name))
    if folder:
        names["save_folder"] = f"{folder}/{stage}"
    return names


def _load_apart(
    name: str, file: Path, changes: list[str], settings: dict[str, Any], earlier: list[Stage], own_keys: set[str]
) -> RunConfig:
    """Load a stage, and append its name to a `run_name` or `save_folder` that it only inherits from an earlier one."""
    config = load_config(file, changes, settings)
    if "run_name" not in own_keys and any(stage.config.run_name == config.run_name for stage in earlier):
        config = load_config(file, changes, settings | {"run_name": f"{config.run_name}-{name}"})

    taken = {stage.config.run_folder.resolve(): stage.name for stage in earlier if stage.config.run_folder}
    if config.run_folder and config.run_folder.resolve() in taken and "save_folder" not in own_keys:
        config = config.replace(save_folder=f"{str(config.save_folder).rstrip('/')}-{name}")
    if config.run_folder and config.run_folder.resolve() in taken:
        raise UserError(
            f"It and stage {taken[config.run_folder.resolve()]} both save to {config.save_folder}. Give each its own "
            "save_folder; or set save_folder in the recipe, and each stage gets a folder inside it."
        )
    return config


def _check_stages(stages: list[Stage], overrides: list[str]) -> None:
    """Raise for settings that an ordinary run may have, and a stage may not."""
    for stage in stages[:-1]:
        if not stage.config.save_folder:
            raise UserError(f"Stage {stage.name} saves nothing, so the next could not start. Give it a save_folder.")
    if len({stage.config.device for stage in stages} - {None}) > 1:
        raise UserError("The stages name different devices, but one job runs them all. Set `device` in the recipe.")
    if "autoresume=false" in map(str.lower, overrides):
        raise UserError("A recipe always goes on where it stopped. To start over, give it another save_folder.")
