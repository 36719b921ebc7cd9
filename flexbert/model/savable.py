"""The base class of every model with a head, and what an export needs to know about a head."""

from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.model.encoder import FlexBertModel


class SavableModel(nn.Module):
    """The encoder with one kind of head.

    The class attributes and class methods also describe a transformers model with that kind of head.
    """

    stored_name: ClassVar[str]
    """The head's name in checkpoints and model folders."""
    transformers_suffix: ClassVar[str]
    """What follows `AutoModel` in the name of the transformers class, such as `ForMaskedLM`."""
    is_fine_tuned: ClassVar[bool] = False
    """Whether the head predicts something other than tokens. If so, the `head_class_*` options shape it."""
    has_labels: ClassVar[bool] = False
    """Whether its outputs have names, which an export lists as `id2label`."""
    truncates: ClassVar[bool] = False
    """Whether a long text is cut at `max_seq_len`. If so, an export's tokenizer cuts it there too."""
    exported_inputs: ClassVar[tuple[str, ...]] = ()
    """The task's settings that an export keeps in config.json, since transformers has no keys for them."""

    bert: FlexBertModel
    origin: Any = None  # a StoredModel without its weights, for the tokenizer and the labels

    @property
    def config(self) -> FlexBertConfig:
        """The encoder's config, which a schedule may replace during a run."""
        return self.bert.config

    @classmethod
    def for_config(cls, config: FlexBertConfig) -> "type[SavableModel]":
        """Return the class that runs this head's weights under `config`."""
        return cls

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """Run a model with this head, ours or transformers', and return the outputs that an export must reproduce.

        Args:
            model: The model to run.
            inputs: `input_ids`, `attention_mask` and perhaps `token_type_ids`, each [rows, length].
        """
        return model(**inputs).logits[inputs["attention_mask"].bool()]

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write the model and its tokenizer to `folder`, for transformers and `flexbert.load_model`."""
        from flexbert.convert.export import save_pretrained

        save_pretrained(self, Path(folder))
