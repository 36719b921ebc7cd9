"""What lets a model be saved as a model of transformers is."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from flexbert.config.model import FlexBertConfig


class SavableModel(nn.Module):
    """It remembers the tokenizer and the labels that it was loaded or trained with."""

    config: FlexBertConfig
    origin: Any = None  # a StoredModel without its weights

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """For transformers and `load_model`: as a standard ModernBERT if it is one, and else with its own code."""
        from flexbert.convert.export import save_pretrained

        save_pretrained(self, Path(folder))
