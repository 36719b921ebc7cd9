"""The config that `flexbert finetune` and `flexbert evaluate` write, to be run like any other."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from flexbert.config.changes import changes_between, listed_changes
from flexbert.config.load import literal, read_yaml, with_overrides
from flexbert.errors import UserError
from flexbert.redact import redact
from flexbert.system.files import write_files
from flexbert.watch import metrics_file

CONFIG_NAME = "config.yaml"
_HEADER = "# Written by flexbert. `composer train.py` can run it too.\n"


def task_config(
    out: Path,
    checkpoint: str | None,
    task: dict[str, Any],
    optimizer: dict[str, Any],
    epochs: float,
    batch_size: int,
    seed: int,
) -> dict[str, Any]:
    """Return the config of a fine-tuning run. Paths and names in it are escaped, so none is interpolated.

    Args:
        out: The run's folder.
        checkpoint: The pretrained model.
        task: The `task` section.
        optimizer: Keys of the `optimizer` section, over the defaults for AdamW.
        epochs: How long to train.
        batch_size: The global batch size.
        seed: The run's seed.
    """
    config = {
        "run_name": out.resolve().name,
        "model": {"name": "flex_bert", "pretrained_checkpoint": checkpoint},
        "task": task,
        "optimizer": {"name": "adamw", "weight_decay": 0.01, "filter_bias_norm_wd": True, **optimizer},
        "scheduler": {"name": "linear_decay_with_warmup", "t_warmup": "0.06dur"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "max_duration": f"{epochs:g}ep",
        "global_train_batch_size": batch_size,
        "global_eval_batch_size": 256,
        "count_padding_tokens": False,
        "seed": seed,
        "eval_interval": "1ep",
        "progress_bar": True,
        "console_log_interval": "0.1dur",
        "save_folder": str(out).replace("{", "{{").replace("}", "}}"),
        "save_interval": "20m",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
    }
    return literal(config)


def with_checked_overrides(out: Path, config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the config with its overrides. Raise if `out` holds a run with other settings, or another config.yaml."""
    merged = with_overrides(config, overrides)
    if merged["save_folder"] != config["save_folder"]:
        raise UserError("--out names the run's folder. Remove save_folder=.")
    if (out / CONFIG_NAME).exists() and any(out.glob("*.pt")):
        earlier = with_overrides(read_yaml(out / CONFIG_NAME), overrides)
        if changes := list(changes_between(earlier, merged).values()):
            raise UserError(f"{out} holds a run with other settings: {listed_changes(changes)}. Choose another --out.")
    elif (out / CONFIG_NAME).exists() and not _has_generated_config(out):
        raise UserError(f"{out / CONFIG_NAME} already exists, and would be lost. Choose another --out.")
    return merged


def _has_generated_config(out: Path) -> bool:
    """Return whether flexbert wrote the config.yaml in `out`: it has our header, or metrics.jsonl is beside it."""
    return (out / CONFIG_NAME).read_bytes().startswith(_HEADER.encode()) or (out / metrics_file.NAME).exists()


def save_config(out: Path, config: dict[str, Any]) -> Path:
    """Write the config as config.yaml in `out`, and return that file's path. It is private if it has a secret."""
    write_files(out, {CONFIG_NAME: _HEADER + OmegaConf.to_yaml(config)}, private=redact(config) != config)
    return out / CONFIG_NAME
