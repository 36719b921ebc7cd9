"""Writing a model as a folder: a standard ModernBERT, or our own format. Either is checked before it appears."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from flexbert.convert import huggingface
from flexbert.convert.load import build_model, load_model
from flexbert.convert.stored import StoredModel, save_weights
from flexbert.data.tokenizer import Tokenizer, portable_files, tokenizer_from
from flexbert.errors import FlexBertError, UserError
from flexbert.files import atomic_folder, write_files
from flexbert.model.savable import SavableModel
from flexbert.model.tasks import MODELS
from flexbert.ranks import is_sharded

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest logit
_CARD = """---
library_name: transformers
tags: [{family}]
---

# {name}

A {description} with {parameters:,} parameters, exported by flexbert. It needs transformers 4.48 or later.

```python
from transformers import AutoTokenizer, {auto_class}

tokenizer = AutoTokenizer.from_pretrained("{name}")
model = {auto_class}.from_pretrained("{name}")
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
        try:
            export_for_transformers(stored, tokenizer, new := Path(scratch) / out.resolve().name)
        except huggingface.NotModernBert:
            log.warning(f"This is no standard ModernBERT, so only flexbert.load_model opens {out}.")
            export_for_flexbert(stored, tokenizer, new)
        for path in new.iterdir():
            if path.name != "README.md" or not (out / path.name).exists():
                path.replace(out / path.name)


def export_for_transformers(stored: StoredModel, tokenizer: Tokenizer | None, out: Path) -> float:
    """Returns how far transformers' logits are from ours."""
    import transformers

    kind = huggingface.CLASSES[stored.task]
    config = stored.hf_config or huggingface.config_for(stored.architecture, stored.task, stored.labels, tokenizer)
    ours = build_model(stored)
    with atomic_folder(out) as folder:
        if stored.hf_config:
            ours.save_pretrained(folder)  # type: ignore[operator]
        else:
            write_files(folder, {"config.json": json.dumps(config, indent=1)})
            save_weights(huggingface.weights_for(stored.weights, stored.architecture), folder)
        card = _CARD.format(
            name=out.name,
            family=config["model_type"],
            description=f"{config['model_type']} model for {stored.task.replace('_', ' ')}",
            parameters=sum(parameter.numel() for parameter in ours.parameters()),
            auto_class=f"AutoModelFor{kind}",
        )
        files = portable_files(tokenizer, config["max_position_embeddings"]) if tokenizer else {}
        write_files(folder, {"README.md": card, **files})
        theirs = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
        return _check_logits(ours, theirs, stored)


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
    expected, found = (model(input_ids=input_ids, attention_mask=mask.long()).logits for model in (ours, written))
    error = (found - expected)[mask if expected.ndim == 3 else ...].abs().max().item()
    if not error <= _TOLERANCE * max(1, expected.abs().max().item()):
        raise FlexBertError(
            f"The export's logits differ from the model's by {error:.3g}, so nothing was written. If the weights "
            "are finite, this is a fault in flexbert or in this version of transformers: please report it."
        )
    return error
