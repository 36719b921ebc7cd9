"""`hf_bert`: build any encoder of transformers. Only its algorithms need Composer, and only this imports it."""

import logging
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from flexbert.config.model import FlexBertConfig
from flexbert.config.run import RunConfig
from flexbert.config.section import suggest
from flexbert.convert.baseline import config_of, load_baseline, model_class, position_limit, scale_outputs
from flexbert.convert.stored import StoredModel
from flexbert.data.identity import check_same_tokenizer
from flexbert.data.tokenizer import Tokenizer, fast_backend, load_tokenizer, portable_files
from flexbert.errors import UserError
from flexbert.kernels.sdpa import without_cudnn_attention
from flexbert.system.hub import from_the_hub
from flexbert.system.progress import phase
from flexbert.tasks.heads import MODELS, is_fine_tuned
from flexbert.training.pretrained import own_checkpoint


def load_hf_config(config: RunConfig, tokenizer: Tokenizer, pretrained: StoredModel | None) -> Any:
    """Return transformers' config with `model_config` applied. Raise if it does not fit the tokenizer or the data."""
    from transformers import AutoConfig

    name, options, vocabulary = config.model.pretrained_name, config.model.options, len(tokenizer)
    if pretrained and pretrained.hf_config and (config.task or not config.model.pretrained_model_name):
        name, hf_config = pretrained.origin, config_of(pretrained)
        hf_config, unused = hf_config.from_dict(hf_config.to_dict(), return_unused_kwargs=True, **options)
    else:
        try:
            load = partial(AutoConfig.from_pretrained, return_unused_kwargs=True, **options)
            hf_config, unused = from_the_hub("config", name, load, bool(own_checkpoint(config)))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load model.pretrained_model_name, {name}: {str(error).splitlines()[0]}") from None
    if unknown := sorted(unused.keys() & options.keys() - FlexBertConfig.no_effect - {"deterministic_fa2"}):
        key = unknown[0]
        raise UserError(f"model.model_config: {name} has no option '{key}'. {suggest(key, hf_config.to_dict())}")
    if config.model.tokenizer_name and not own_checkpoint(config):  # its embeddings are taken as they are
        fix, backend = "Remove model.tokenizer_name.", fast_backend(tokenizer)
        if pretrained:
            check_same_tokenizer(pretrained.tokenizer_files, backend, pretrained.origin, fix)
        elif config.model.use_pretrained:
            check_same_tokenizer(_tokenizer_files_of(name), backend, name, fix)
    if vocabulary > hf_config.vocab_size:
        raise UserError(f"The tokenizer has {vocabulary} tokens. Raise model.model_config.vocab_size to that.")
    longest = config.longest_document
    alibi = config.algorithms.alibi
    if longest > (limit := alibi.max_sequence_length if alibi else position_limit(hf_config)):
        raise UserError(f"max_seq_len is {longest}, but {name} takes {limit} positions. Lower it.")
    return hf_config


def _tokenizer_files_of(name: str) -> dict[str, str]:
    """Return the text of each tokenizer file of a folder or hub model; `{}` for a folder that has none."""
    is_bare = Path(name).is_dir() and not any(
        path.name.startswith(("tokenizer", "vocab")) for path in Path(name).iterdir()
    )
    return {} if is_bare else portable_files(load_tokenizer(name))


def new_hf_model(config: RunConfig, hf_config: Any, task: str, first: StoredModel | None, downloads: bool) -> Any:
    """Build a model of transformers, and apply Composer's algorithms to it.

    Args:
        config: The run's.
        hf_config: From `load_hf_config`.
        task: The name of the head.
        first: The model to take the weights from.
        downloads: Take the weights of `pretrained_model_name`. With neither, they are random.
    """
    import transformers

    algorithms = config.algorithms
    suffix = MODELS[task].transformers_suffix
    model_class(hf_config, suffix)
    auto_class = getattr(transformers, f"AutoModel{suffix}")
    options = {"attn_implementation": "eager"} if algorithms.alibi else {}
    try:
        if first:
            new_head = first.task != task or is_fine_tuned(task)
            model = load_baseline(first, hf_config, suffix, new_head, **options)
        elif downloads:
            load = partial(auto_class.from_pretrained, config=hf_config, **options)
            model = from_the_hub("weights", config.model.pretrained_name, load)
        else:
            model = auto_class.from_config(hf_config, **options)
        if algorithms.gated_linear_units:
            _import_composer(config).apply_gated_linear_units(
                model, optimizers=[], **algorithms.gated_linear_units.to_dict()
            )
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(
            f"Cannot build {config.model.pretrained_name} for {task}: {str(error).splitlines()[0]}"
        ) from None
    if algorithms.alibi:
        _import_composer(config).apply_alibi(model, algorithms.alibi.max_sequence_length)
        _move_alibi_to_the_mask(model)
    if hasattr(hf_config, "target_mean"):
        scale_outputs(model)
    if config.recomputes_blocks:
        # The recomputation runs outside the adapter, and must use the same attention kernel as the forward pass.
        model.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": lambda: (nullcontext(), without_cudnn_attention())}
        )
    return model.float()


def _import_composer(config: RunConfig) -> ModuleType:
    """Import `composer.functional`, and undo the signal handlers that it installs, which exit without saving."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    with phase("Importing Composer"):
        import composer.functional
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)
    if config.python_log_level:
        logging.basicConfig()
        logging.getLogger("composer").setLevel(config.python_log_level.upper())
    return composer.functional


def _move_alibi_to_the_mask(model: nn.Module) -> None:
    """Add the ALiBi bias to the attention mask, in place of Composer's attention, which predates transformers 5."""

    def add_to_mask(attention: Any, given: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Forward pre-hook: return the attention's arguments with the ALiBi bias added to its mask."""
        length = given[0].shape[1]
        mask = given[1] if len(given) > 1 else named.get("attention_mask")
        mask = attention.alibi[:, :, :length, :length] + (0 if mask is None else mask)
        return ((given[0], mask, *given[2:]), named) if len(given) > 1 else (given, named | {"attention_mask": mask})

    changed = [module for module in model.modules() if hasattr(module, "alibi")]
    if not changed:
        raise UserError(
            "algorithms.alibi works on BERT and RoBERTa only. For ALiBi, model.name: mosaic_bert is faster."
        )
    for attention in changed:
        del attention.forward
        attention.register_forward_pre_hook(add_to_mask, with_kwargs=True)
