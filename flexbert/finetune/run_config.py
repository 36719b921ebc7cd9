"""The config that `flexbert finetune` and `flexbert evaluate` write, to be run like any other."""

from pathlib import Path
from typing import Any

import yaml

from flexbert.errors import UserError
from flexbert.files import write_files


def write_config(
    out: Path,
    checkpoint: str,
    task: dict[str, Any],
    optimizer: dict[str, Any],
    epochs: float,
    batch_size: int,
    seed: int,
) -> Path:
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
        "save_folder": str(out),
        "save_interval": "20m",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
    }
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    path = out / "config.yaml"
    if path.exists() and path.read_text("utf-8") != text and any(out.glob("*.pt")):
        raise UserError(f"{out} holds a run with other settings; see its config.yaml. Choose another --out.")
    try:
        write_files(out, {path.name: text})
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}.") from None
    return path
