"""Writing a model as a folder, for transformers or in our own format. Either is checked before it appears."""

import json
import logging
from dataclasses import replace
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import position_limit
from flexbert.convert.load import build_model, load_model
from flexbert.convert.stored import StoredModel, save_weights
from flexbert.data.tokenizer import Tokenizer, portable_files, tokenizer_from
from flexbert.errors import FlexBertError, UserError
from flexbert.model.savable import SavableModel
from flexbert.model.tasks import MODELS
from flexbert.system.files import atomic_folder, write_files
from flexbert.system.ranks import is_sharded

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest logit
_AUTO_CLASSES = "transformers", "AutoModel"
_ANSWER_KEYS = ("max_answer_tokens", "unanswerable")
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
    """As in transformers, the folder may exist: a model in it is replaced, and other files stay."""
    if any(map(is_sharded, model.parameters())):
        raise UserError("This model is sharded over the ranks. Save flexbert.load_model(run.folder) instead.")
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    task = next(name for kind in type(model).__mro__ for name in MODELS if MODELS[name] is kind)
    stored = replace(model.origin or StoredModel("The model", {}), weights=weights, config=model.config, task=task)
    tokenizer = tokenizer_from(stored.tokenizer_files) if stored.tokenizer_files else None
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out) as scratch, torch.random.fork_rng([]):  # the check draws new models
        export_for_transformers(stored, tokenizer, new := Path(scratch) / out.resolve().name)
        for path in new.iterdir():
            if path.name != "README.md" or not (out / path.name).exists():
                path.replace(out / path.name)


def export_for_transformers(stored: StoredModel, tokenizer: Tokenizer | None, out: Path) -> float:
    """A standard ModernBERT where that can express it. Returns how far transformers' logits are from ours."""
    task, ours = stored.present_task, build_model(stored)
    picking = {key: stored.task_inputs[key] for key in _ANSWER_KEYS if stored.task_inputs.get(key) is not None}
    own_keys = {huggingface.TASK_INPUTS: picking} if picking else {}
    with atomic_folder(out) as folder:
        if config := stored.hf_config:
            ours.config.update(own_keys)
            ours.save_pretrained(folder)
        else:
            config = _write_model(stored, tokenizer, folder, own_keys)
        has_own_code, kind = config["model_type"] == remote_code.MODEL_TYPE, huggingface.CLASSES[task]
        card = _CARD.format(
            name=out.name,
            family=config["model_type"],
            description=f"{config['model_type']} model for {task.replace('_', ' ')}",
            parameters=sum(parameter.numel() for parameter in ours.parameters()),
            auto_class=f"AutoModelFor{kind}",
            version="4.54" if config["model_type"] == huggingface.DECODER else "4.48",
            trust=", trust_remote_code=True" if has_own_code else "",
        )
        longest = position_limit(ours.config) if stored.hf_config else config["max_position_embeddings"]
        has_types = config.get("type_vocab_size", config.get("num_token_types", 0)) > 1
        write_files(folder, {"README.md": card, **(portable_files(tokenizer, longest, has_types) if tokenizer else {})})
        # The modeling file's original, so that no copy is left in transformers' cache of modules.
        home, prefix = (f"{__package__}.{remote_code.MODULE}", "FlexBert") if has_own_code else _AUTO_CLASSES
        theirs = getattr(import_module(home), f"{prefix}For{kind}").from_pretrained(folder)
        return _check_logits(ours, theirs, stored)


def _write_model(
    stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, own_keys: dict[str, Any]
) -> dict[str, Any]:
    """Returns its config.json."""
    architecture, task = stored.architecture, stored.present_task
    weights = huggingface.weights_for(stored.weights, architecture)
    if obstacles := huggingface.obstacles(architecture, task):
        log.warning(
            f"ModernBERT cannot express {'; '.join(obstacles)}. "
            "So the folder gets its own modeling file: open it with trust_remote_code=True."
        )
        config, name = remote_code.config_for(architecture, task, stored.labels, tokenizer), f"{remote_code.MODULE}.py"
        write_files(folder, {name: (files(__package__) / name).read_text("utf-8")})
    else:
        config = huggingface.config_for(architecture, task, stored.labels, tokenizer)
        weights = huggingface.as_decoder(weights) if architecture.causal_mask else weights
    write_files(folder, {"config.json": json.dumps(config | own_keys, indent=1)})
    save_weights(weights, folder)
    return config


def export_for_flexbert(stored: StoredModel, tokenizer: Tokenizer | None, out: Path) -> float:
    if tokenizer:
        stored = replace(stored, tokenizer_files=portable_files(tokenizer))
    with atomic_folder(out) as folder:
        stored.save(folder)
        return _check_logits(build_model(stored), load_model(folder), stored)


@torch.no_grad()
def _check_logits(ours: nn.Module, written: nn.Module, stored: StoredModel) -> float:
    config = stored.description()["model_config"]
    length = min(config["max_position_embeddings"] - 2, max(config.get("sliding_window") or 0, 64) + 31)
    input_ids = torch.randint(config["vocab_size"], (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [length // 3 + 1]])
    if stored.task == "multiple_choice":
        input_ids, mask = input_ids[None], mask[None]
    outputs = [model(input_ids=input_ids, attention_mask=mask.long()) for model in (ours, written)]
    if stored.task == "question_answering":
        expected, found = (torch.stack([each.start_logits, each.end_logits], -1)[mask] for each in outputs)
    else:
        expected, found = (each.logits for each in outputs)
    error = (found - expected)[mask if expected.ndim == 3 else ...].abs().max().item()
    if not error <= _TOLERANCE * max(1, expected.abs().max().item()):
        raise FlexBertError(
            f"The export's logits differ from the model's by {error:.3g}, so nothing was written. If the weights "
            "are finite, this is a fault in flexbert or in this version of transformers: please report it."
        )
    return error
