"""Write a model as a folder, for transformers or in our own format. It is checked before it appears."""

import json
import logging
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.resources import files
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import position_limit, quiet_transformers
from flexbert.convert.card import usage_in_transformers, write_card
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel, save_weights
from flexbert.data.identity import PROBE_TEXT
from flexbert.data.tokenizer import Tokenizer, fast_backend, load_tokenizer, portable_files, tokenizer_from
from flexbert.errors import FlexBertError, UserError
from flexbert.model.encoder import FlexBertModel
from flexbert.system.files import atomic_folder, write_files
from flexbert.system.ranks import is_sharded

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest output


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
    training_only: tuple[str, ...] = ()  # modules that a task has added, and that an export leaves out

    @property
    def config(self) -> FlexBertConfig:
        """The encoder's config, which a schedule may replace during a run."""
        return self.bert.config

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the model was stored with, as transformers loads it; None if there was none."""
        return tokenizer_from(self.origin.tokenizer_files) if self.origin and self.origin.tokenizer_files else None

    @property
    def labels(self) -> list[str]:
        """The names of the head's outputs, in order; empty if they have none."""
        return list(self.origin.labels) if self.origin else []

    @classmethod
    def for_config(cls, config: FlexBertConfig) -> "type[SavableModel]":
        """Return the class that runs this head's weights under `config`. By default it is this class."""
        return cls

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """Run a model with this head, ours or transformers', and return the outputs that an export must reproduce.

        Args:
            model: The model to run.
            inputs: `input_ids`, `attention_mask` and perhaps `token_type_ids`, each [rows, length].
        """
        return model(**inputs).logits[inputs["attention_mask"].bool()]

    @classmethod
    def export(cls, model: Any, tokenizer: Tokenizer | None, folder: Path) -> float:
        """Fill a folder for transformers, and check it. Override this to write more, or something else.

        Args:
            model: One of this class or a baseline, on the CPU and in eval mode, with its `origin`.
            tokenizer: The tokenizer to write beside it.
            folder: An empty folder, which appears under its own name only if this returns.

        Returns:
            The largest difference between the model's outputs and those that transformers computes from the folder.
        """
        stored: StoredModel = model.origin
        settings = {key: stored.task_inputs.get(key) for key in cls.exported_inputs}
        settings = {key: value for key, value in settings.items() if value is not None}
        if stored.precision != StoredModel.precision:
            settings["precision"] = stored.precision
        own_keys = {huggingface.TASK_INPUTS: settings} if settings else {}
        if isinstance(model, SavableModel):
            _write_model(model, cls, tokenizer, folder, own_keys)
            longest = model.config.max_position_embeddings
        else:
            model.config.update(own_keys)
            with quiet_transformers():
                model.save_pretrained(folder)
            longest = position_limit(model.config)
        if tokenizer:
            longest = (cls.truncates and stored.task_inputs.get("max_seq_len")) or longest
            write_files(folder, portable_files(tokenizer, longest, has_token_types(model)))
            _compare_tokenizers(tokenizer, load_tokenizer(str(folder)), has_token_types(model))
        stored.save_modules(folder)
        config = json.loads((folder / "config.json").read_bytes())
        write_card(folder, stored, usage_in_transformers(folder, stored, cls.transformers_suffix))
        return compare_outputs(model, open_in_transformers(folder, config), cls)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write the model and its tokenizer to `folder`, for transformers and `flexbert.load_model`.

        As in transformers, the folder may exist: a model in it is replaced, and other files stay.
        """
        if any(map(is_sharded, self.parameters())):
            raise UserError("This model is sharded over the ranks. Save flexbert.load_model(run.folder) instead.")
        out = Path(folder)
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out) as scratch, torch.random.fork_rng([]):  # new models draw random weights
            model = self._copy_on_cpu()
            # The weights may have changed since they were loaded, so a checkpoint's scores are not theirs.
            model.origin = replace(self.origin, checkpoint=None) if self.origin else StoredModel("The model", {})
            tokenizer = tokenizer_from(model.origin.tokenizer_files) if model.origin.tokenizer_files else None
            new = Path(scratch) / out.resolve().name
            new.mkdir()
            model.export(model, tokenizer, new)
            for path in filter(Path.is_file, sorted(new.rglob("*"))):
                target = out / path.relative_to(new)
                if path.name != "README.md" or not target.exists():
                    target.parent.mkdir(exist_ok=True)
                    path.replace(target)

    def _copy_on_cpu(self) -> "SavableModel":
        """Return a copy in eval mode, which is not compiled and chooses its kernels anew."""
        head: Any = self.for_config(self.config)
        model = head(self.config.for_any_machine())
        weights = self.state_dict()
        model.load_state_dict({name: weights[name] for name in weights if name.split(".")[0] not in self.training_only})
        return model.eval()


def save_model(stored: StoredModel, out: Path) -> None:
    """Write a model with any head to a new folder in our own format, and check that it reads back."""
    for name, tensor in stored.weights.items():
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not finite in {stored.origin}. Name a checkpoint from before it diverged.")
    with atomic_folder(out) as folder:
        stored.save(folder)
        read_model(folder)  # which verifies the weights' checksum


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
    if has_token_types(model):
        inputs["token_type_ids"] = (positions > length // 4) * inputs["attention_mask"]
    expected, found = (head.comparable_outputs(each, inputs) for each in (model, written))
    error = (found - expected).abs().max().item()
    if not error <= _TOLERANCE * max(1, expected.abs().max().item()):
        raise FlexBertError(
            f"The export's logits differ from the model's by {error:.3g}, so nothing was written. If the weights "
            "are finite, this is a fault in flexbert or in this version of transformers: please report it."
        )
    return error


def _compare_tokenizers(tokenizer: Tokenizer, written: Tokenizer, with_types: bool) -> None:
    """Raise an error unless transformers' usual calls give the ids that we train on: for a text, a pair and words."""
    backend, words = fast_backend(tokenizer), PROBE_TEXT.split()
    for texts, is_split in (([PROBE_TEXT], False), ([PROBE_TEXT, words[0]], False), ([words], True)):
        expected = backend.encode(*texts, is_pretokenized=is_split)
        found = written(*texts, is_split_into_words=is_split, verbose=False)
        if found["input_ids"] != expected.ids or (with_types and found["token_type_ids"] != expected.type_ids):
            raise FlexBertError(
                "The export's tokenizer gives other ids than the model's, so nothing was written. This is a fault in "
                "flexbert or in this version of transformers: please report it."
            )


def has_token_types(model: Any) -> bool:
    """Return whether a model, ours or transformers', has more than one token type embedding."""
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


def open_in_transformers(folder: Path, config: dict[str, Any]) -> Any:
    """Load an export. Our modeling file is imported from the package, to leave no copy in transformers' cache."""
    module = f"{__package__}.{remote_code.MODULE}" if remote_code.is_ours(config) else "transformers"
    model_class = getattr(import_module(module), config["architectures"][0])
    with quiet_transformers():
        return model_class.from_pretrained(folder)
