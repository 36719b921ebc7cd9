"""What a rank and slurm/train.sbatch tell each other, through the folder that the script names."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def stop_file() -> Path | None:
    """Return the file that train.sbatch creates when the job must stop, or None outside that script."""
    folder = _attempt_folder()
    return folder and folder / "stop"


def record_save(run_folder: Path) -> None:
    """Tell train.sbatch that this attempt (one start of a job that may be requeued) has saved a checkpoint."""
    if folder := _attempt_folder():
        _write("saved", "\n".join(sorted({*_folders_saved_to(folder), str(run_folder)})))


def has_saved_to(run_folder: Path) -> bool:
    """Return whether an earlier attempt of this job saved a checkpoint in `run_folder`."""
    folder = _attempt_folder()
    if not folder:
        return False
    earlier = (folder.with_name(f"attempt{number}") for number in range(int(os.environ.get("SLURM_RESTART_COUNT", 0))))
    return any(str(run_folder) in _folders_saved_to(each) for each in earlier)


def _folders_saved_to(attempt: Path) -> list[str]:
    """Return the run folders that an attempt has saved to: one for each stage that it has trained."""
    with suppress(OSError):
        return (attempt / "saved").read_text().splitlines()
    return []


def is_requeued() -> bool:
    """Return whether Slurm has started this job before."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def record_exit(code: int) -> None:
    """Tell train.sbatch this rank's exit code. The launcher passes on only its lowest rank's."""
    _write(f"exit-{int(code)}")


def blame(ranks: Iterable[int]) -> None:
    """Tell train.sbatch which ranks stalled or crashed the job. It excludes a host that is blamed repeatedly."""
    for rank in ranks:
        _write(f"blamed-rank{rank}")


def gpus_on_this_node() -> int:
    """Return the number of GPUs that Slurm gave the job on this node, or 0 outside Slurm."""
    return int(os.environ.get("FLEXBERT_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def _write(name: str, text: str = "") -> None:
    """Write a file for train.sbatch to read. Do nothing outside that script, or if the write fails."""
    if folder := _attempt_folder():
        with suppress(OSError):
            (folder / name).write_text(text)


def _attempt_folder() -> Path | None:
    """Return the folder that train.sbatch made for this start of the job, or None outside that script."""
    return Path(folder) if (folder := os.environ.get("FLEXBERT_ATTEMPT_DIR")) else None
