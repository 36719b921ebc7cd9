"""Writing a model as a folder for transformers. The folder is compared with the model before it appears."""

import json
import logging
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import position_limit, quiet_transformers
from flexbert.convert.stored import StoredModel, save_weights
from flexbert.data.identity import PROBE_TEXT
from flexbert.data.tokenizer import Tokenizer, fast_backend, load_tokenizer, portable_files, tokenizer_from
from flexbert.errors import FlexBertError, UserError
from flexbert.model.savable import SavableModel
from flexbert.system.files import atomic_folder, write_files
from flexbert.system.ranks import is_sharded

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest output
_FIRST_VERSIONS = {
    "ModernBertDecoder": "4.54",
    "ModernBertForQuestionAnswering": "4.51",
    "ModernBertForMultipleChoice": "4.55",
}
_CARD = """---
library_name: transformers
tags: [{family}]
---

# {name}

A {description} with {parameters:,} parameters, exported by flexbert. It needs transformers {version} or later.

```python
from transformers import AutoTokenizer, {auto_class}

tokenizer = AutoTokenizer.from_pretrained("{name}"{trust})
model = {auto_class}.from_pretrained("{name}"{trust})
```

Before you publish it, describe its training data, licence and evaluation here.
"""


def save_pretrained(model: SavableModel, out: Path) -> None:
    """Export one of our models to a folder that may exist: a model in it is replaced, and other files stay."""
    if any(map(is_sharded, model.parameters())):
        raise UserError("This model is sharded over the ranks. Save flexbert.load_model(run.folder) instead.")
    head: Any = type(model).for_config(model.config)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out) as scratch, torch.random.fork_rng([]):  # new models draw random weights
        on_cpu = head(model.config.for_any_machine()).eval()
        on_cpu.load_state_dict(model.state_dict())
        on_cpu.origin = model.origin or StoredModel("The model", {})
        tokenizer_files = on_cpu.origin.tokenizer_files
        new = Path(scratch) / out.resolve().name
        export_for_transformers(on_cpu, head, tokenizer_from(tokenizer_files) if tokenizer_files else None, new)
        for path in filter(Path.is_file, sorted(new.rglob("*"))):
            target = out / path.relative_to(new)
            if path.name != "README.md" or not target.exists():
                target.parent.mkdir(exist_ok=True)
                path.replace(target)


def export_for_transformers(model: Any, head: type[SavableModel], tokenizer: Tokenizer | None, out: Path) -> float:
    """Write a model for transformers: as a standard ModernBERT if that can express it, and else with its own code.

    Args:
        model: One of ours or a baseline, on the CPU and in eval mode, with its `origin`.
        head: Our class for its head.
        tokenizer: The tokenizer to write beside it.
        out: A new folder.

    Returns:
        The largest difference between the model's outputs and those that transformers computes from the folder.
    """
    stored: StoredModel = model.origin
    settings = {key: stored.task_inputs[key] for key in head.exported_inputs if stored.task_inputs.get(key) is not None}
    own_keys = {huggingface.TASK_INPUTS: settings} if settings else {}
    with atomic_folder(out) as folder:
        if isinstance(model, SavableModel):
            _write_model(model, head, tokenizer, folder, own_keys)
            longest = model.config.max_position_embeddings
        else:
            model.config.update(own_keys)
            with quiet_transformers():
                model.save_pretrained(folder)
            longest = position_limit(model.config)
        if tokenizer:
            longest = (head.truncates and stored.task_inputs.get("max_seq_len")) or longest
            write_files(folder, portable_files(tokenizer, longest, _has_token_types(model)))
            _compare_tokenizers(tokenizer, load_tokenizer(str(folder)), _has_token_types(model))
        stored.save_modules(folder)
        config = json.loads((folder / "config.json").read_bytes())
        write_files(folder, {"README.md": _model_card(out.name, model, head, config)})
        return compare_outputs(model, _open_in_transformers(folder, head, config), head)


@torch.no_grad()
def compare_outputs(model: Any, written: Any, head: type[SavableModel]) -> float:
    """Return the largest difference between two models' outputs on a padded batch, or raise an error if it is large.

    Args:
        model: The original.
        written: The model as it was loaded from the new folder.
        head: Our class for their head.
    """
    config = model.config
    length = min(config.max_position_embeddings - 2, max(getattr(config, "sliding_window", None) or 0, 64) + 31)
    positions = torch.arange(length)
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)),
        "attention_mask": (positions < torch.tensor([[length], [length // 3 + 1]])).long(),
    }
    if _has_token_types(model):
        inputs["token_type_ids"] = (positions > length // 4) * inputs["attention_mask"]
    expected, found = (head.comparable_outputs(each, inputs) for each in (model, written))
    error = (found - expected).abs().max().item()
    if not error <= _TOLERANCE * max(1, expected.abs().max().item()):
        raise FlexBertError(
            f"The export's logits differ from the model's by {error:.3g}, so nothing was written. If the weights "
            "are finite, this is a fault in flexbert or in this version of transformers: please report it."
        )
    return error


def _compare_tokenizers(tokenizer: Tokenizer, written: Tokenizer, has_token_types: bool) -> None:
    """Raise an error unless transformers' usual calls give the ids that we train on: for a text, a pair and words."""
    backend, words = fast_backend(tokenizer), PROBE_TEXT.split()
    for texts, is_split in (([PROBE_TEXT], False), ([PROBE_TEXT, words[0]], False), ([words], True)):
        expected = backend.encode(*texts, is_pretokenized=is_split)
        found = written(*texts, is_split_into_words=is_split, verbose=False)
        if found["input_ids"] != expected.ids or (has_token_types and found["token_type_ids"] != expected.type_ids):
            raise FlexBertError(
                "The export's tokenizer gives other ids than the model's, so nothing was written. This is a fault in "
                "flexbert or in this version of transformers: please report it."
            )


def _has_token_types(model: Any) -> bool:
    return getattr(model.config, "num_token_types", getattr(model.config, "type_vocab_size", 0)) > 1


def _write_model(
    model: SavableModel, head: type[SavableModel], tokenizer: Tokenizer | None, folder: Path, own_keys: dict[str, Any]
) -> None:
    """Write config.json, the weights, and the modeling file if ModernBERT cannot express the model."""
    weights = huggingface.weights_for(model.state_dict(), model.config)
    obstacles = huggingface.obstacles(model.config, head)
    if obstacles:
        log.warning(
            f"ModernBERT cannot express {'; '.join(obstacles)}. "
            "So the folder gets its own modeling file: open it with trust_remote_code=True."
        )
        config = remote_code.config_for(model.config, head, model.origin.labels, tokenizer)
        name = f"{remote_code.MODULE}.py"
        write_files(folder, {name: (files(__package__) / name).read_text("utf-8")})
    else:
        config = huggingface.config_for(model.config, head, model.origin.labels, tokenizer)
        if model.config.causal_mask:
            weights = huggingface.as_decoder(weights)
    write_files(folder, {"config.json": json.dumps(config | own_keys, indent=1)})
    save_weights(weights, folder)


def _open_in_transformers(folder: Path, head: type[SavableModel], config: dict[str, Any]) -> Any:
    """Load an export. Our modeling file is imported from the package, to leave no copy in transformers' cache."""
    if remote_code.is_ours(config):
        model_class = getattr(import_module(f"{__package__}.{remote_code.MODULE}"), config["architectures"][0])
    else:
        model_class = getattr(import_module("transformers"), f"AutoModel{head.transformers_suffix}")
    with quiet_transformers():
        return model_class.from_pretrained(folder)


def _model_card(name: str, model: Any, head: type[SavableModel], config: dict[str, Any]) -> str:
    architecture = config["architectures"][0]
    return _CARD.format(
        name=name,
        family=config["model_type"],
        description=architecture,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        auto_class=f"AutoModel{head.transformers_suffix}",
        version=next((version for start, version in _FIRST_VERSIONS.items() if architecture.startswith(start)), "4.48"),
        trust=", trust_remote_code=True" if remote_code.is_ours(config) else "",
    )
