"""Models that stay transformers' own: `hf_bert`, and any encoder that is fine-tuned as a baseline."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from flexbert.convert.stored import StoredModel
from flexbert.errors import UserError

log = logging.getLogger(__name__)


def is_baseline(config: dict[str, Any]) -> bool:
    """Whether a config.json is of a model that FlexBERT does not express."""
    return not config.get("model_type", "modernbert").startswith(("modernbert", "flexbert"))


def config_of(stored: StoredModel) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    assert stored.hf_config
    family = stored.hf_config["model_type"]
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"{stored.origin} is a {family} model, which transformers has no encoder for. Name an encoder.")
    return CONFIG_MAPPING[family].from_dict(dict(stored.hf_config))


def position_limit(config: Any) -> int:
    """RoBERTa and its kin count positions from after the padding token's number."""
    skips = "roberta" in config.model_type or config.model_type in ("camembert", "longformer", "mpnet")
    return getattr(config, "max_position_embeddings", 512) - (config.pad_token_id + 1 if skips else 0)


def model_class(config: Any, task: str) -> Any:
    import transformers

    classes = getattr(transformers, f"MODEL_FOR_{task.upper()}_MAPPING")
    if type(config) not in classes:
        raise UserError(f"transformers has no {config.model_type} model for {task}. Name another encoder.")
    return classes[type(config)]


def load_baseline(stored: StoredModel, config: Any, task: str, new_head: bool = False, **options: Any) -> Any:
    """transformers knows the old names of its weights. Only a new head, and its pooler, may be missing from them."""
    if stored.surgery:
        raise UserError(f"algorithms.{stored.surgery[0]} changed {stored.origin} into a model that transformers lacks.")
    kind = model_class(config, task)
    encoder = f"{kind.base_model_prefix}."
    of_encoder = {name: tensor for name, tensor in stored.weights.items() if name.startswith(encoder)}
    weights = {name: x.float().clone() for name, x in ((new_head and of_encoder) or stored.weights).items()}
    try:
        with _quietly():
            model, report = kind.from_pretrained(
                None, config=config, state_dict=weights, torch_dtype=torch.float32, output_loading_info=True, **options
            )
    except (RuntimeError, ValueError):
        raise UserError(f"The weights of {stored.origin} do not have the shapes that its config gives.") from None
    new = sorted(report["missing_keys"])
    if missing := [name for name in new if not new_head or (name.startswith(encoder) and ".pooler." not in name)]:
        raise UserError(f"{stored.origin} lacks {missing[0]}, which a {kind.__name__} needs. Name a whole model.")
    if new_head:
        modules = ", ".join(sorted({name.rsplit(".", 1)[0] for name in new})) or "none"
        log.info(f"Loaded {stored.origin} as transformers' {kind.__name__}. New: {modules}.")
    return model


def scale_outputs(model: Any) -> None:
    """For training a regression on standardized labels, as our own models do by the same two options."""
    mean, std = model.config.target_mean, model.config.target_std

    def refuse(*arguments: Any, **options: Any) -> None:
        raise UserError("That would lose the labels' scale. Save flexbert.load_model(run.folder) instead.")

    if (mean, std) != (0, 1):
        _last_layer(model).register_forward_hook(lambda layer, inputs, output: output.float() * std + mean)
        model.save_pretrained = refuse


@torch.no_grad()
def fold_scale(model: Any) -> None:
    """After that training, since transformers knows neither option."""
    mean, std = vars(model.config).pop("target_mean", 0), vars(model.config).pop("target_std", 1)
    if (mean, std) != (0, 1):
        _last_layer(model).weight.mul_(std)
        _last_layer(model).bias.mul_(std).add_(mean)


def _last_layer(model: nn.Module) -> nn.Linear:
    return [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == 1][-1]


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
