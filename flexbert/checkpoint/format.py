"""Reading Composer checkpoints, ours and upstream's, without running any code that they hold."""

import datetime
import importlib
import logging
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from flexbert.checkpoint.names import (
    from_transformers,
    is_ettins_decoder,
    is_from_transformers,
    is_mosaic_bert,
    with_our_names,
)
from flexbert.errors import FlexBertError, UserError, check_format
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LATEST_NAME = "latest-rank0.pt"
BEST_NAME = "best-rank0.pt"
SCORES_NAME = "metrics.json"  # of the best checkpoint
WANDB_ID_NAME = "wandb-run-id"
_NAME = re.compile(r"ep(\d+)-ba(\d+)-rank0\.pt")


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path, *, verify: bool = False) -> "Checkpoint":
        """Tensors are mapped, not read. `verify` checks them too, so whoever is to use them must ask for it."""
        checkpoint = cls(path, _state_in(load_plain_values(path, verify), path))
        if checkpoint.flexbert_state:
            check_format(str(path), checkpoint.flexbert_state["format_version"], FORMAT_VERSION)
        return checkpoint

    @property
    def flexbert_state(self) -> dict[str, Any]:
        """What flexbert adds to Composer's format. Empty if upstream wrote the file."""
        return self.state.get("flexbert", {})

    @property
    def timestamp(self) -> dict[str, Any]:
        if "timestamp" not in self.state:
            raise UserError(f"{self.path} holds only weights. Set load_weights_only: true.")
        return self.state["timestamp"]["Timestamp"]

    @property
    def step(self) -> int:
        return self.timestamp["batch"]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return {name.removeprefix("model."): tensor for name, tensor in self.state["model"].items()}


def load_plain_values(path: Path, verify: bool) -> Any:
    """What `torch.save` wrote. All but the tensors is always checked against the file's checksums."""
    try:
        with path.open("rb") as file:
            is_from_before_zip = path.suffix == ".bin" and file.read(1) == pickle.PROTO
            if not is_from_before_zip:
                _check_archive(file, verify)
        with torch.serialization.safe_globals(_plain_types()):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=not is_from_before_zip)
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint at {path}. Check the path, on every node.") from None
    except pickle.UnpicklingError as error:
        needs = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds Python objects{f' ({needs[1]})' if needs else ''}, which could run code when "
            "loaded. If you trust it, load it yourself and save its plain values and tensors."
        ) from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, UnicodeDecodeError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({error}).") from None
    except OSError as error:
        raise FlexBertError(f"Cannot read {path}: {error.strerror}. Check its filesystem.") from None


def _check_archive(file: IO[bytes], with_tensors: bool) -> None:
    with zipfile.ZipFile(file) as archive:
        if not any(entry.CRC for entry in archive.infolist()):  # torch can be told to compute none
            return
        for entry in archive.infolist():
            if with_tensors or "/data/" not in entry.filename:
                with archive.open(entry) as content:  # which raises at its end
                    while content.read(1 << 24):
                        activity.ticks += 1


def checkpoint_name(epoch: int, step: int) -> str:
    return f"ep{epoch}-ba{step}-rank0.pt"


def step_of(name: str) -> int | None:
    return int(match[2]) if (match := _NAME.fullmatch(name)) else None


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """A run's checkpoints and their steps, oldest first."""
    return sorted((step, path) for path in folder.glob("*.pt") if (step := step_of(path.name)) is not None)


def whole_checkpoints(folder: Path, *, verify: bool) -> Iterator[Checkpoint]:
    """Newest first. The `latest` link is not trusted: a kill may have come before it moved."""
    for _, path in reversed(list_checkpoints(folder)):
        try:
            yield Checkpoint.open(path, verify=verify)
        except DamagedCheckpoint as error:
            log.warning(f"{error} Trying the one before it.")


def open_checkpoint(path: Path, *, verify: bool = False) -> Checkpoint:
    """A checkpoint's file, or the newest whole one in a run's folder."""
    if not path.is_dir():
        return Checkpoint.open(path.resolve() if path.is_symlink() else path, verify=verify)
    if checkpoint := next(whole_checkpoints(path, verify=verify), None):
        return checkpoint
    raise UserError(f"{path} holds no whole checkpoint. Name a run's save_folder, or a .pt file.")


def _state_in(content: Any, path: Path) -> dict[str, Any]:
    if isinstance(content, dict) and content and all(map(torch.is_tensor, content.values())):
        content = {"state": {"model": content}}  # a bare state dict
    if not isinstance(content, dict) or "model" not in content.get("state", {}):
        raise UserError(f"{path} is not a Composer checkpoint: it has no state.model.")
    state = content["state"]
    if not state.keys() & {"optimizers", "integrations"} and is_from_transformers(state["model"]):
        state["model"] = from_transformers(state["model"])
    if is_mosaic_bert(state["model"]) or is_ettins_decoder(state["model"]):
        state |= {key: with_our_names(state[key]) for key in ("model", "optimizers", "algorithms") if key in state}
    return state


def _plain_types() -> list[Any]:
    """What Composer stores besides tensors: times, a version string, and NumPy's random state."""
    core = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
    rebuild = importlib.import_module(f"{core}.multiarray")._reconstruct
    return [
        *(datetime.timedelta, torch.torch_version.TorchVersion, np.ndarray, np.dtype, np.dtypes.UInt32DType),
        *((rebuild, f"numpy.{name}.multiarray._reconstruct") for name in ("core", "_core")),
    ]
