"""What a rank and slurm/train.sbatch tell each other, through the folder that the script names."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def stop_file() -> Path | None:
    """Return the file that the script creates when the job must stop, or None outside the script."""
    folder = _attempt_folder()
    return folder and folder / "stop"


def record_save() -> None:
    """Tell the script that this attempt has saved a checkpoint, and so has made progress."""
    _touch("saved")


def record_exit(code: int) -> None:
    """Tell the script this rank's exit code. The launcher passes on only its lowest rank's."""
    _touch(f"exit-{int(code)}")


def blame(ranks: Iterable[int]) -> None:
    """Name the ranks that held up the job. The script excludes a host that is named in several attempts."""
    for rank in ranks:
        _touch(f"blamed-rank{rank}")


def gpus_on_this_node() -> int:
    """Return the number of GPUs that Slurm gave the job on this node, or 0 outside Slurm."""
    return int(os.environ.get("FLEXBERT_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def _touch(name: str) -> None:
    if folder := _attempt_folder():
        with suppress(OSError):
            (folder / name).touch()


def _attempt_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("FLEXBERT_ATTEMPT_DIR")) else None
