"""A model as it is stored, and saving it in our own folder format.

That folder holds `config.json` (`format_version`, `model_name`, `task`, `model_config`, `labels`,
`task_inputs`), `model.safetensors` and the tokenizer's files.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.convert.weights import weights_digest
from flexbert.data.identity import check_same_tokenizer
from flexbert.data.tokenizer import Tokenizer, fast_backend
from flexbert.errors import UserError
from flexbert.model.tasks import MODELS
from flexbert.system.files import write_files

FORMAT_VERSION = 1
_DIGEST_KEY = "flexbert_digest"  # safetensors has no checksums of its own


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

    @property
    def architecture(self) -> FlexBertConfig:
        """The config, for a caller that cannot use a model without one."""
        if self.config is not None:
            return self.config
        what = f"is a {self.hf_config['model_type']} model" if self.hf_config else "does not record its architecture"
        raise UserError(f"{self.origin} {what}. This needs a FlexBERT, MosaicBERT or ModernBERT.")

    @property
    def present_task(self) -> str:
        """The head's name under the present config: a language model may turn from causal to masked in a run."""
        is_ours = self.config and self.task in MODELS
        return MODELS[self.task].for_config(self.config).stored_name if is_ours else self.task

    def check_tokenizer(self, tokenizer: Tokenizer, fix: str) -> None:
        """Raise an error that advises `fix`, unless `tokenizer` gives the ids that the weights were trained on."""
        check_same_tokenizer(self.tokenizer_files, fast_backend(tokenizer), self.origin, fix)
        rows = self.hf_config.get("vocab_size") if self.hf_config else self.config and self.config.vocab_size
        if rows and len(tokenizer) > rows:
            raise UserError(f"The tokenizer has {len(tokenizer):,} tokens, but {self.origin} knows {rows:,}. {fix}")

    def description(self) -> dict[str, Any]:
        """Return what checkpoints and our own config.json say of the model."""
        return {
            "model_name": "hf_bert" if self.hf_config else "flex_bert",
            "task": self.present_task,
            "model_config": self.hf_config or self.architecture.to_dict(),
            "labels": self.labels,
            "task_inputs": self.task_inputs,
        }

    def save(self, folder: Path) -> None:
        """Write the model to `folder` in our own format."""
        config = json.dumps({"format_version": FORMAT_VERSION, **self.description()}, indent=1)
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
