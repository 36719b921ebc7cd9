"""The file that lets `flexbert evaluate` skip a run, once the run's checkpoints are gone."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, Checkpoint
from flexbert.config.changes import changes_between, listed_changes
from flexbert.config.load import read_yaml, resolve, with_overrides
from flexbert.data.hashing import digest_of
from flexbert.data.records.inputs import DATASET_PREFIX, content_digest, find_inputs
from flexbert.errors import UserError, check_format
from flexbert.experiments.run_config import CONFIG_NAME
from flexbert.system.files import write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # the first was only a digest of the settings


@dataclass
class Done:
    """What a run is made from."""

    folder: Path
    config: dict[str, Any]
    weights: str
    data: dict[str, str | None]

    @classmethod
    def of(cls, folder: Path, config: dict[str, Any], weights: str) -> "Done":
        task = resolve(OmegaConf.create(config), folder)["task"]
        sets = task["eval"] if isinstance(task["eval"], dict) else {"eval": task["eval"]}
        names = {"training data": task["train"]} | {f"set {name}": each for name, each in sets.items()}
        return cls(folder, config, weights, {what: _data_digest(each) for what, each in names.items()})

    def holds(self, needs_best: bool, overrides: list[str]) -> bool:
        """Whether the run is finished and whole. It is an error if it was made from anything else."""
        if not (path := self.folder / "done").exists():
            return False
        if not isinstance(stored := _read_json(path), dict):
            stored = self._from_first_format(path.read_text(errors="replace"), overrides)
        check_format(str(path), stored["format_version"], FORMAT_VERSION)
        changes = list(changes_between(stored["config"], self.config).values())
        changes += [f"the {what} has changed" for what in self.data if stored["data"].get(what) != self.data[what]]
        changes += ["the model's weights have changed"] if stored["weights"] != self.weights else []
        if changes:
            raise UserError(
                f"{self.folder} was run with other settings: {listed_changes(changes)}. Choose another --out."
            )
        with suppress(UserError):
            if needs_best:
                Checkpoint.open(self.folder / BEST_NAME, verify=True)
            if stored["scores"] == self._scores() != digest_of(None):
                return True
        log.warning(f"The results in {self.folder} are not whole, so the run is made again.")
        return False

    def write(self) -> None:
        made_from = {"config": self.config, "weights": self.weights, "data": self.data}
        write_json(self.folder / "done", {"format_version": FORMAT_VERSION, "scores": self._scores(), **made_from})

    def _from_first_format(self, digest: str, overrides: list[str]) -> dict[str, Any]:
        path = self.folder / CONFIG_NAME
        if not path.exists() or digest != digest_of((path.read_text(), overrides)):
            raise UserError(f"{self.folder} was run with other settings, or is damaged. Choose another --out.")
        log.warning(f"An earlier release ran {self.folder}, so its model and data cannot be checked.")
        config = with_overrides(read_yaml(path), overrides)
        return {
            "format_version": 1,
            "config": config,
            "weights": self.weights,
            "data": self.data,
            "scores": self._scores(),
        }

    def _scores(self) -> str:
        return digest_of(_read_json(self.folder / SCORES_NAME))


def _read_json(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())


def _data_digest(names: str | list[str]) -> str | None:
    """None for data that cannot be read, which its run will then explain. The hub is not asked."""
    names = [names] if isinstance(names, str) else names
    datasets = [name for name in names if name.startswith(DATASET_PREFIX)]
    with suppress(UserError):
        return digest_of([datasets, content_digest(find_inputs([name for name in names if name not in datasets]))])
    return None
