"""What a rank and slurm/train.sbatch tell each other, through the folder that the script names."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def stop_file() -> Path | None:
    """The script creates it ahead of the time limit."""
    folder = _attempt_folder()
    return folder and folder / "stop"


def record_save() -> None:
    """An attempt that saved has made progress."""
    _touch("saved")


def record_exit(code: int) -> None:
    """The launcher's own exit code is its lowest rank's, which may only be a victim."""
    _touch(f"exit-{int(code)}")


def blame(ranks: Iterable[int]) -> None:
    """The script leaves out a host whose ranks are blamed in several attempts."""
    for rank in ranks:
        _touch(f"blamed-rank{rank}")


def gpus_on_this_node() -> int:
    """As the script counted them, or Slurm for another script."""
    return int(os.environ.get("FLEXBERT_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def _touch(name: str) -> None:
    if folder := _attempt_folder():
        with suppress(OSError):
            (folder / name).touch()


def _attempt_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("FLEXBERT_ATTEMPT_DIR")) else None
