"""Models that transformers runs for us: `hf_bert`, and any other encoder that is fine-tuned as a baseline."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.convert.stored import StoredModel
from flexbert.errors import UserError

log = logging.getLogger(__name__)


def is_baseline(config: dict[str, Any]) -> bool:
    """Return whether transformers must run this config.json's model: any but a ModernBERT or FlexBERT."""
    return config["model_type"] not in ("modernbert", "modernbert-decoder", "flexbert")


def config_of(stored: StoredModel) -> Any:
    """Return transformers' config object for a baseline, which must be an encoder."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    assert stored.hf_config
    family = stored.hf_config["model_type"]
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"{stored.origin} is a {family} model, which transformers has no encoder for. Name an encoder.")
    try:
        return CONFIG_MAPPING[family].from_dict(dict(stored.hf_config))
    except Exception as error:  # its validators raise many kinds
        raise UserError(f"transformers refuses the config of {stored.origin}: {' '.join(str(error).split())}") from None


def position_limit(config: Any) -> int:
    """Return the most tokens that a model takes. RoBERTa and its like count positions from after the padding id."""
    skips = "roberta" in config.model_type or config.model_type in ("camembert", "longformer", "mpnet")
    return getattr(config, "max_position_embeddings", 512) - (config.pad_token_id + 1 if skips else 0)


def model_class(config: Any, suffix: str) -> Any:
    """Return the transformers class for a config object and a head's `transformers_suffix`."""
    import transformers

    classes = getattr(transformers, f"AutoModel{suffix}")._model_mapping
    if type(config) not in classes:
        raise UserError(f"transformers has no AutoModel{suffix} for {config.model_type}. Name another encoder.")
    return classes[type(config)]


def load_with_transformers(kind: Any, config: Any, weights: dict[str, Tensor], **options: Any) -> tuple[Any, list[str]]:
    """Load weights into a transformers class, which knows their older names too.

    Args:
        kind: The class.
        config: Its config object.
        weights: The tensors. The model may share their memory.
        options: For `from_pretrained`.

    Returns:
        The model in fp32 and in eval mode, and the names of the weights that it lacked and drew at random.
    """
    weights = {name: tensor.float() for name, tensor in weights.items()}
    with quiet_transformers():
        model, report = kind.from_pretrained(
            None, config=config, state_dict=weights, torch_dtype=torch.float32, output_loading_info=True, **options
        )
    return model, sorted(report["missing_keys"])


def load_baseline(stored: StoredModel, config: Any, suffix: str, new_head: bool = False, **options: Any) -> Any:
    """Return a transformers model with a copy of the stored weights.

    Args:
        stored: The model.
        config: Its config object, perhaps with other labels.
        suffix: The `transformers_suffix` of the head to build.
        new_head: Take only the encoder, and draw the head at random. Otherwise a missing weight is an error.
        options: For `from_pretrained`.
    """
    if stored.surgery:
        raise UserError(f"algorithms.{stored.surgery[0]} changed {stored.origin} into a model that transformers lacks.")
    kind = model_class(config, suffix)
    encoder = f"{kind.base_model_prefix}."
    of_encoder = {name: tensor for name, tensor in stored.weights.items() if name.startswith(encoder)}
    weights = {name: tensor.clone() for name, tensor in ((new_head and of_encoder) or stored.weights).items()}
    try:
        model, new = load_with_transformers(kind, config, weights, **options)
    except (RuntimeError, ValueError):
        raise UserError(f"The weights of {stored.origin} do not have the shapes that its config gives.") from None
    for name in new:
        if name.startswith("pooler."):  # a model without a head needs no pooler
            model.pooler = None
        elif not new_head or (name.startswith(encoder) and ".pooler." not in name):
            raise UserError(f"{stored.origin} lacks {name}, which a {kind.__name__} needs. Name a whole model.")
    if new_head:
        log.info(f"Loaded {stored.origin} as transformers' {kind.__name__}. New: {module_names(new)}.")
    return model


def module_names(weights: Iterable[str]) -> str:
    """Return the modules that these weights belong to, as text for the log."""
    return ", ".join(sorted({name.rsplit(".", 1)[0] for name in weights})) or "none"


def scale_outputs(model: Any) -> None:
    """Hook a regression model to return `output * target_std + target_mean`, and make its `save_pretrained` raise.

    With a mean of 0 and a deviation of 1, do nothing.
    """
    mean, std = model.config.target_mean, model.config.target_std

    def refuse(*arguments: Any, **options: Any) -> None:
        raise UserError("That would lose the labels' scale. Save flexbert.load_model(run.folder) instead.")

    if (mean, std) != (0, 1):
        _last_layer(model).register_forward_hook(lambda layer, inputs, output: output.float() * std + mean)
        model.save_pretrained = refuse


@torch.no_grad()
def fold_scale(model: Any) -> None:
    """Move `target_std` and `target_mean` into the last layer's weights, since transformers knows neither."""
    mean, std = vars(model.config).pop("target_mean", 0), vars(model.config).pop("target_std", 1)
    if (mean, std) != (0, 1):
        _last_layer(model).weight.mul_(std)
        _last_layer(model).bias.mul_(std).add_(mean)


def _last_layer(model: nn.Module) -> nn.Linear:
    """Return a regression model's output layer: its last `Linear` with one output."""
    return [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == 1][-1]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars."""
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
