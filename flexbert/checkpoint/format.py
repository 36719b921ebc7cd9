"""The checkpoint format: Composer's, with our own state beside it. Reading one never runs code from the file."""

import datetime
import importlib
import logging
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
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
from flexbert.data.order.phase import DataPhase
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
    """A file that is cut short, or fails its checksums."""


@dataclass(frozen=True)
class RunDescription:
    """What a run is, with everything resolved. Its checkpoints store it, and every command reads it."""

    config: dict[str, Any]
    model: dict[str, Any]  # as `StoredModel.description` gives it
    tokenizer: dict[str, str]  # the text of each file
    phases: list[DataPhase]  # the data settings of each stretch of steps
    input_digests: dict[str, Any]  # of its first `weights`, its `evaluation` sets, and `others` that it reads
    pinned: dict[str, str] = field(default_factory=dict)  # the fraction asked for, where `config` has a fixed time


@dataclass(frozen=True)
class SavedState:
    """What flexbert adds to Composer's layout. A field with a default is one that earlier releases did not store."""

    run: RunDescription
    finished: bool = False
    ended_early: bool = False
    cursors: dict[str, int] | None = None  # each source's offset in its data order
    kernels: dict[str, Any] = field(default_factory=dict)  # what autotuning chose
    microbatch: dict[str, Any] = field(default_factory=dict)  # each GPU's microbatch size, and what it was fitted to
    plug_ins: dict[str, Any] = field(default_factory=dict)  # the state of the task and of the scheduler
    spike_guard: dict[str, Any] = field(default_factory=dict)
    spared_steps: list[int] = field(default_factory=list)  # rotation keeps the last checkpoint up to each
    source_losses: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the state under the names that the file stores."""
        run = self.run
        return {
            "format_version": FORMAT_VERSION,
            "config": run.config,
            "model": run.model,
            "tokenizer": run.tokenizer,
            "eras": [phase.to_dict() for phase in run.phases],
            "inputs": run.input_digests,
            "pinned": run.pinned,
            **{each.name: getattr(self, each.name) for each in fields(self)[1:]},
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SavedState":
        """Build the state from a checkpoint's `state["flexbert"]`, with defaults for the fields that it lacks."""
        phases = [DataPhase.from_dict(phase) for phase in stored["eras"]]
        digests, pinned = stored.get("inputs", {}), stored.get("pinned", {})
        run = RunDescription(stored["config"], stored["model"], stored["tokenizer"], phases, digests, pinned)
        return cls(run, **{each.name: stored[each.name] for each in fields(cls)[1:] if each.name in stored})


@dataclass
class Checkpoint:
    """A checkpoint of ours or of upstream's. `state` is in Composer's layout."""

    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path, *, verify: bool = False) -> "Checkpoint":
        """Open a file, with its tensors memory-mapped. `verify` also checks their checksums, which reads all of it."""
        checkpoint = cls(path, _extract_state(load_plain_values(path, verify), path))
        if "flexbert" in checkpoint.state:
            check_format(str(path), checkpoint.state["flexbert"]["format_version"], FORMAT_VERSION)
        return checkpoint

    @cached_property
    def saved(self) -> SavedState | None:
        """What flexbert stores beside Composer's state, or None if another program wrote the file."""
        return SavedState.from_dict(self.state["flexbert"]) if "flexbert" in self.state else None

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config of the run that wrote it; empty if upstream did."""
        return self.saved.run.config if self.saved else {}

    @property
    def timestamp(self) -> dict[str, Any]:
        """Composer's counters, such as `batch` and `token`. It raises if the file holds only weights."""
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
    """Load what `torch.save` wrote, running no code from it. The tensors' checksums are checked only with `verify`."""
    try:
        with path.open("rb") as file:
            is_from_before_zip = path.suffix == ".bin" and file.read(1) == pickle.PROTO
            if not is_from_before_zip:
                _verify_checksums(file, verify)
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


def _verify_checksums(file: IO[bytes], with_tensors: bool) -> None:
    """Raise `BadZipFile` if a CRC in a `torch.save` file is wrong. Tensor data is read only `with_tensors`."""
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
    """Return the step in a file name such as `ep0-ba100-rank0.pt`, or None for any other name."""
    return int(match[2]) if (match := _NAME.fullmatch(name)) else None


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """Return the step and path of each checkpoint in a run's folder, oldest first."""
    return sorted((step, path) for path in folder.glob("*.pt") if (step := step_of(path.name)) is not None)


def whole_checkpoints(folder: Path, *, verify: bool) -> Iterator[Checkpoint]:
    """Yield a run's undamaged checkpoints, newest first, by listing the folder: the `latest` link may be stale."""
    for _, path in reversed(list_checkpoints(folder)):
        try:
            yield Checkpoint.open(path, verify=verify)
        except DamagedCheckpoint as error:
            log.warning(f"{error} Trying the one before it.")


def open_checkpoint(path: Path, *, verify: bool = False) -> Checkpoint:
    """Open a checkpoint's file, or the newest undamaged one in a run's folder."""
    if not path.is_dir():
        return Checkpoint.open(path.resolve() if path.is_symlink() else path, verify=verify)
    if checkpoint := next(whole_checkpoints(path, verify=verify), None):
        return checkpoint
    raise UserError(f"{path} holds no whole checkpoint. Name a run's save_folder, or a .pt file.")


def _extract_state(content: Any, path: Path) -> dict[str, Any]:
    """Return the Composer state in a loaded file, with our names for its parameters."""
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
    """Return the types that Composer stores besides tensors: times, a version string, and NumPy's random state."""
    core = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
    rebuild = importlib.import_module(f"{core}.multiarray")._reconstruct
    return [
        *(datetime.timedelta, torch.torch_version.TorchVersion, np.ndarray, np.dtype, np.dtypes.UInt32DType),
        *((rebuild, f"numpy.{name}.multiarray._reconstruct") for name in ("core", "_core")),
    ]
