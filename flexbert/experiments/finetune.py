"""Fine-tuning in one call: what `flexbert finetune` and `flexbert.finetune` share."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from flexbert.data.records import BadRecord
from flexbert.errors import UserError
from flexbert.experiments.run_config import save_config, task_config, with_checked_overrides
from flexbert.inference.output import to_json
from flexbert.inference.work import rows_in_memory
from flexbert.main import train as train_by_config
from flexbert.system.files import write_files
from flexbert.training.run import Callback, Run

Data = str | PathLike[str] | Iterable[str | PathLike[str]] | Iterable[Mapping[str, Any]]


def finetune(
    model: str | PathLike[str],
    train: Data,
    eval: Data | None = None,
    *,
    out: str | PathLike[str],
    epochs: float = 3,
    lr: float = 5e-5,
    batch_size: int = 32,
    seed: int = 17,
    overrides: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    **task: Any,
) -> Run:
    """Fine-tune as `flexbert finetune` does, and return the run. Its `folder` holds the best checkpoint.

    Args:
        model: The pretrained model's path or name.
        train: Files; or rows in memory, as dicts or a pandas DataFrame, which are saved in `out` for a resume.
        eval: The same, to pick the best checkpoint. By default, a tenth of `train` is held out.
        out: The run's folder.
        epochs: The most passes over the data.
        lr: The peak learning rate.
        batch_size: Examples in a step.
        seed: Decides the order of the examples, the new head's weights and dropout.
        overrides: Changes to the config, each as `key=value`.
        callbacks: As `flexbert.train` takes them.
        task: Keys of the config's `task` section, such as `kind`, `text` or `max_seq_len`.
    """
    if not isinstance(model, str | PathLike):
        raise UserError("finetune takes a model's path or name. Save a loaded one first, with save_pretrained.")
    out, new_files = Path(out), dict[str, str]()
    task = {"patience": 2, **task}
    for name, data in (("train", train), ("eval", eval)):
        if data is not None:
            task[name] = _as_files(name, data, out, new_files)
    config, save = plan_run(out, os.fspath(model), task, lr, epochs, batch_size, seed, None, overrides)
    write_files(out, {name: text for name, text in new_files.items() if not (out / name).exists()})
    return train_by_config(config, callbacks=[save, *callbacks])


def _as_files(name: str, data: Any, out: Path, new_files: dict[str, str]) -> list[str]:
    """Return the files of a set. Rows in memory are added to `new_files`, under a name that their content decides."""
    if isinstance(data, str | PathLike):
        return [os.fspath(data)]
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | PathLike) for each in data):
        return [os.fspath(each) for each in data]
    rows = rows_in_memory(data)
    if not rows:
        raise UserError(f"`{name}` has no rows.")
    for number, row in enumerate(rows):
        if isinstance(row, str):
            raise BadRecord(f"{name}[{number}]", 'A text alone has no label. Write it as {"text": ..., "label": ...}.')
    text = "".join(to_json(dict(row)) + "\n" for row in rows)  # type: ignore[arg-type]
    content = text.encode(errors="backslashreplace")
    file_name = f"{name}-{hashlib.sha256(content).hexdigest()[:8]}.jsonl"
    new_files[file_name] = content.decode()
    return [str(out / file_name)]


def plan_run(
    out: Path,
    checkpoint: str,
    task: dict[str, Any],
    lr: float,
    epochs: float,
    batch_size: int,
    seed: int,
    imports: list[str] | None,
    overrides: Sequence[str],
) -> tuple[dict[str, Any], Callback]:
    """Return a fine-tuning run's config, and the callback that saves it in `out`. See `finetune` for the arguments."""
    config = task_config(out, checkpoint, task, {"lr": lr}, epochs, batch_size, seed)
    config = with_checked_overrides(out, config | ({"imports": imports} if imports else {}), overrides)

    class SaveConfig(Callback):
        """Writes the config only once the run is accepted, so that a refused command changes nothing."""

        def on_start(self, run: Run) -> None:
            save_config(out, config)

    return config, SaveConfig()
