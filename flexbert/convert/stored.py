"""A model as it is stored: its record, our own folder format, and checks that weights fit a model.

That folder holds `config.json` (`format_version`, `model_name`, `task`, `model_config`, `labels`,
`task_inputs`), `model.safetensors` and the tokenizer's files.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.data.hashing import digest_of
from flexbert.data.identity import backend_of, check_same_tokenizer
from flexbert.data.tokenizer import Tokenizer, fast_backend
from flexbert.errors import UserError
from flexbert.system.files import write_files
from flexbert.system.startup import Precision

FORMAT_VERSION = 1
_DIGEST_KEY = "flexbert_digest"  # safetensors has no checksums of its own
CONFIG_DIFFERS = "Its config does not describe its weights. Copy or download it again, or correct its config.json."
_MODEL_DIFFERS = "Use the model_config that it was trained with."

_HEAD_DIFFERS = (
    "It has another head. Use the objective or task and the model_config that it was trained with; or, to start from "
    "its encoder, name it in model.pretrained_checkpoint of a new run."
)


@dataclass
class StoredModel:
    """A model's weights, with all that is needed to run them on text."""

    origin: str  # what messages call it
    weights: dict[str, Tensor]
    config: FlexBertConfig | None = None  # None for bare weights, and for a model that transformers runs
    hf_config: dict[str, Any] | None = None  # the config.json of a model that transformers runs
    task: str = "masked_lm"  # the stored name of its head
    labels: list[str] = field(default_factory=list)
    tokenizer_files: dict[str, str] = field(default_factory=dict)
    task_inputs: dict[str, Any] = field(default_factory=dict)
    surgery: list[str] = field(default_factory=list)  # Composer's algorithms that changed an `hf_bert` model
    module_files: dict[str, bytes] = field(default_factory=dict)  # sentence-transformers' pooling and other modules
    precision: Precision = "amp_bf16"  # of its training, where that is recorded
    checkpoint: Path | None = None  # the checkpoint of ours that it was read from, for its model card

    @property
    def architecture(self) -> FlexBertConfig:
        """The config, for a caller that cannot use a model without one."""
        if self.config is not None:
            return self.config
        what = f"is a {self.hf_config['model_type']} model" if self.hf_config else "does not record its architecture"
        raise UserError(f"{self.origin} {what}. This needs a FlexBERT, MosaicBERT or ModernBERT.")

    def check_tokenizer(self, tokenizer: Tokenizer, fix: str) -> None:
        """Raise an error that advises `fix`, unless `tokenizer` gives the ids that the weights were trained on."""
        backend = fast_backend(tokenizer)
        check_same_tokenizer(self.tokenizer_files, backend, self.origin, fix)
        if "tokenizer.json" in self.tokenizer_files:
            own = backend_of(self.tokenizer_files, self.origin)
            if any(
                own.num_special_tokens_to_add(pair) != backend.num_special_tokens_to_add(pair) for pair in (False, True)
            ):
                raise UserError(f"The tokenizer adds other special tokens than that of {self.origin}. {fix}")
        rows = self.hf_config.get("vocab_size") if self.hf_config else self.config and self.config.vocab_size
        if rows and len(tokenizer) > rows:
            raise UserError(f"The tokenizer has {len(tokenizer):,} tokens, but {self.origin} knows {rows:,}. {fix}")

    def description(self) -> dict[str, Any]:
        """Return what checkpoints and our own config.json say of the model."""
        return {
            "model_name": "hf_bert" if self.hf_config else "flex_bert",
            "task": self.task,
            "model_config": self.hf_config or self.architecture.to_dict(),
            "labels": self.labels,
            "task_inputs": self.task_inputs,
        }

    def save(self, folder: Path) -> None:
        """Write the model to `folder` in our own format."""
        config = json.dumps(
            {"format_version": FORMAT_VERSION, **self.description(), "precision": self.precision}, indent=1
        )
        write_files(folder, {"config.json": config, **self.tokenizer_files})
        save_weights(self.weights, folder)
        self.save_modules(folder)

    def save_modules(self, folder: Path) -> None:
        """Write the files by which sentence-transformers turns hidden states into embeddings, if there are any."""
        for name, content in self.module_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def save_weights(weights: dict[str, Tensor], folder: Path) -> None:
    """Write model.safetensors with a checksum, beside the config.json in `folder`."""
    separate = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(separate, folder / "model.safetensors", metadata={"format": "pt", _DIGEST_KEY: weights_digest(separate)})
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # safetensors makes it private


def load_saved_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, and verify its checksum if `save_weights` wrote it."""
    weights = load_file(path)
    with safe_open(path, "pt") as file:
        digest = (file.metadata() or {}).get(_DIGEST_KEY)
    if digest and digest != weights_digest(weights):
        raise UserError(f"{path} is damaged: its weights fail their checksum. Copy or export it again.")
    return weights


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the tensors' names and raw bytes. It changes with the dtype, but not with order or strides."""
    raw = {name: tensor.detach().contiguous().view(-1).view(torch.uint8).numpy() for name, tensor in weights.items()}
    return digest_of({name: zlib.crc32(content.data) for name, content in raw.items()})


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are equal, counting NaN as equal to NaN."""
    if first.shape != second.shape:
        return False
    if first.data_ptr() == second.data_ptr() or torch.equal(first, second):
        return True
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=0, equal_nan=True)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: object, fix: str = _MODEL_DIFFERS) -> None:
    """Copy `weights` into `model`, after `check_weights`, which takes the same arguments."""
    check_weights(model, weights, origin, fix)
    model.load_state_dict(weights)


def check_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: object, fix: str = _MODEL_DIFFERS) -> None:
    """Raise an error unless the model can hold exactly these weights.

    Args:
        model: The model, which may be on the meta device.
        weights: The tensors, by the model's names.
        origin: What the error calls the weights.
        fix: What the error advises.
    """
    wanted = model.state_dict(keep_vars=True)
    problems = [f"it lacks {name}" for name in wanted if name not in weights]
    problems += [f"it has {name}, which the model lacks" for name in weights if name not in wanted]
    for name, tensor in wanted.items():
        if name in weights and weights[name].shape != tensor.shape:
            problems.append(f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} in the model")
    if problems:
        if fix == _MODEL_DIFFERS and _has_other_head(wanted, weights):
            fix = _HEAD_DIFFERS
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"{origin} does not fit the model: {'; '.join(problems[:3])}{more}. {fix}")

    first_names: dict[int, str] = {}
    for name, parameter in wanted.items():
        first = first_names.setdefault(id(parameter), name)
        if not same_values(weights[first], weights[name]):
            raise UserError(
                f"The model ties {name} to {first}, but they differ in {origin}. "
                "Set model.model_config.tie_word_embeddings to false."
            )


def _has_other_head(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> bool:
    """Return whether both are the weights of a FlexBERT, with different modules beside the encoder."""
    ours, theirs = ({name.partition(".")[0] for name in each} for each in (wanted, weights))
    return "bert" in ours & theirs and ours != theirs
