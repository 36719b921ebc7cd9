"""Upstream's fine-tuning YAML: that of `sequence_classification.py`, `_colbert.py`, `glue.py` and `eval.py`."""

import logging
from collections.abc import Container
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from pydantic import Field, PositiveInt

from flexbert.config.model import FlexBertConfig
from flexbert.config.model_section import mosaic_bert_options
from flexbert.config.section import Section, parse
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_QNLI = "dataset:nyu-mll/glue:qnli"
_HEAD = ("head_class_act", "head_class_bias", "head_class_norm", "pooling_type")


def is_for_benchmarks(values: Container[Any]) -> bool:
    """Return whether a config's top-level keys are those of upstream's `glue.py` or `eval.py`."""
    return "tasks" in values and "default_seed" in values


def translated(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Translate one of upstream's fine-tuning configs into ours. Any other config is returned as it is."""
    if is_for_benchmarks(values):
        raise UserError(f"{path} lists benchmark tasks, as upstream's glue.py does. Run: flexbert evaluate {path}")
    if "train_dataset_id" in values and "model_name_or_path" in values:
        return _from_colbert(values, path)
    loader = values.get("train_loader")
    is_for_classification = isinstance(loader, dict) and "split" in loader and "dataset" not in loader
    return _from_classification(values) if is_for_classification else values


class _ColBertSettings(Section):
    """The `train_params` that upstream hands to the ColBERT package, with that package's defaults."""

    lr: float = 3e-6
    bsize: PositiveInt = 32
    use_ib_negatives: bool = False
    dim: PositiveInt = 128
    query_maxlen: PositiveInt = 32
    attend_to_mask_tokens: bool = False


def _from_colbert(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Translate upstream's ColBERT config: one epoch over its triples, evaluated at the end. Our own keys win."""
    settings = parse(_ColBertSettings, values.get("train_params") or {}, path, "train_params")
    sets = {}
    for name in values.get("eval_datasets") or []:  # as ir_datasets names them: beir/scifact/test, beir/scidocs
        parts = name.split("/")
        split = parts[-1] if parts[-1] in ("train", "dev") else "test"
        sets["-".join(parts[1:])] = f"{'/'.join(parts[:2])}/qrels/{split}.tsv"
    task = {
        "kind": "colbert",
        "train": f"triples:{values['train_dataset_id']}",
        "eval": sets or [],
        "text_pair": "positive",
        "max_seq_len": 300,
        "loss": ["listwise", "contrastive"] if settings.use_ib_negatives else "listwise",
        "query_length": settings.query_maxlen,
        "attend_to_expansion_tokens": settings.attend_to_mask_tokens,
        "dense": [{"out_features": settings.dim, "bias": False, "activation": "identity"}],
    }
    config: dict[str, Any] = {
        "model": {"name": "flex_bert", "pretrained_checkpoint": values["model_name_or_path"]},
        "task": task,
        "optimizer": {"name": "adamw", "lr": settings.lr, "betas": [0.9, 0.999], "eps": 1e-8},
        "scheduler": {"name": "constant_with_warmup"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 2.0}},
        "global_train_batch_size": settings.bsize,
        "global_eval_batch_size": 1024,
        "max_duration": "2000sp" if values.get("debug") else "1ep",
        "eval_interval": "1dur",
        "count_padding_tokens": False,
    }
    theirs = {"model_name_or_path", "train_dataset_id", "train_params", "eval_datasets", "n_gpu", "tmp_dir", "debug"}
    for key in (key for key in values if key not in theirs):
        is_section = isinstance(config.get(key), dict) and isinstance(values[key], dict)
        config[key] = config[key] | values[key] if is_section else values[key]
    return config


def _from_classification(values: dict[str, Any]) -> dict[str, Any]:
    """Translate a config of `sequence_classification.py`. That script names the data itself, so QNLI is the default."""
    values, model = dict(values), dict(values.get("model") or {})
    train, evaluation = (dict(values.get(name) or {}) for name in ("train_loader", "eval_loader"))
    task = values.get("task") or {}
    if "train" not in task:
        log.warning(
            "This config names no data, so it trains on QNLI, as upstream's sequence_classification.py does until it "
            "is edited. For your own data, add task.train=FILE task.eval=FILE."
        )
        splits = {"train": f"{_QNLI}:{train['split']}", "eval": f"{_QNLI}:{evaluation.get('split', 'validation')}"}
        task = {**splits, "text": "question", "text_pair": "sentence", **task}
    if train.get("shuffle") is False:
        log.warning("train_loader.shuffle is false, but fine-tuning always shuffles.")
    values["task"] = {"max_seq_len": train.get("max_seq_len", 512), **task}
    if classes := model.pop("num_labels", None):
        model["model_config"] = {**(model.get("model_config") or {}), "num_labels": classes}
        values["task"] = {"kind": "regression", **values["task"]} if classes == 1 else values["task"]
    values["model"] = model_from(model, values.pop("load_path", None), train.get("tokenizer_name"))
    for name, loader in (("train_loader", train), ("eval_loader", evaluation)):
        values[name] = {
            key: loader[key] for key in loader.keys() - {"split", "tokenizer_name", "max_seq_len", "shuffle"}
        }
    return values


def model_from(model: dict[str, Any], checkpoint: str | None, tokenizer: str | None) -> dict[str, Any]:
    """Translate upstream's fine-tuning `model` section, with upstream's defaults for the classifier head."""
    model = {"name": "mosaic_bert", "tokenizer_name": tokenizer, **model}
    options = model.get("model_config") or {}
    if checkpoint:
        model["pretrained_checkpoint"] = checkpoint
    if model["name"] == "hf_bert":
        return model
    model.pop("use_pretrained", None)  # which upstream reads for hf_bert alone
    defaults = {key: FlexBertConfig.model_fields[key].default for key in _HEAD}
    defaults |= mosaic_bert_options({}) if model["name"] == "mosaic_bert" else {}
    return model | {"model_config": {key: defaults[key] for key in _HEAD} | options}


class TrainerOptions(Section):
    """What upstream hands to a task's job."""

    no_effect = frozenset({"save_num_checkpoints_to_keep", "save_interval", "save_overwrite", "eval_interval"})

    max_duration: str | None = None
    batch_size: PositiveInt | None = None
    max_sequence_length: PositiveInt | None = None
    device_train_microbatch_size: int | str | None = None
    train_subset_num_batches: int | None = None
    eval_subset_num_batches: int | None = None


class BenchmarkTask(Section):
    """One entry of `tasks`."""

    seeds: list[int] | None = None
    options: dict[str, Any] = Field(alias="model_config", default_factory=dict)
    optimizer: dict[str, Any] | None = None
    trainer_kwargs: TrainerOptions = Field(default_factory=TrainerOptions)


class BenchmarkFile(Section):
    """The YAML of `glue.py` and `eval.py`."""

    no_effect = frozenset({"parallel", "save_finetune_checkpoint_prefix"})  # every free GPU is used

    base_run_name: str | None = None
    default_seed: int
    precision: str | None = None
    tokenizer_name: str | None = None
    model: dict[str, Any]
    starting_checkpoint_load_path: str | None = None
    local_pretrain_checkpoint_folder: str | None = None
    save_finetune_checkpoint_folder: str | None = None
    optimizer: dict[str, Any] | None = None
    scheduler: dict[str, Any]
    algorithms: dict[str, Any] | None = None
    callbacks: dict[str, Any] | None = None
    loggers: dict[str, Any] | None = None
    round_2_task_names: dict[str, list[str]] | None = Field({"mnli": ["rte", "mrpc", "stsb"], "swag": ["copa"]})
    tasks: dict[str, BenchmarkTask]

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint to fine-tune, or its copy in `local_pretrain_checkpoint_folder` if there is one."""
        if not (named := self.starting_checkpoint_load_path):
            return None
        if named.startswith("<"):
            raise UserError(f"starting_checkpoint_load_path is still {named}. Set it to your checkpoint.")
        copy = Path(self.local_pretrain_checkpoint_folder or ".", urlparse(named).path.lstrip("/").replace("/", "|"))
        return str(copy) if copy.exists() else named

    def warm_start_of(self, task: str) -> str | None:
        """Return the task whose fine-tuned model this one starts from, as RTE starts from MNLI's."""
        firsts = (first for first, later in (self.round_2_task_names or {}).items() if task in later)
        return next((first for first in firsts if first in self.tasks), None)
