"""Read and write the files by which sentence-transformers turns a transformer's outputs into embeddings.

We write the older names of modules and keys, since text-embeddings-inference reads only those.
"""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from typing_extensions import TypedDict

from flexbert.convert.baseline import config_of, position_limit
from flexbert.convert.stored import StoredModel
from flexbert.errors import UserError

TRANSFORMER = "sentence_transformers.models.Transformer"
MODEL_CONFIG, TRANSFORMER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"

_ACTIVATIONS = {"identity": nn.Identity, "tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}


class DenseLayer(TypedDict):
    """A linear layer after the encoder, with its activation."""

    out_features: PositiveInt
    bias: bool
    activation: Literal["identity", "tanh", "relu", "gelu"]


class Module(NamedTuple):
    """One entry of modules.json, after the transformer."""

    type: str
    config: dict[str, Any]
    weights: dict[str, Tensor] | None = None

    @property
    def name(self) -> str:
        """The module's class name without its package, such as `Pooling`."""
        return self.type.rsplit(".", 1)[-1]


class SentenceModel:
    """What sentence-transformers or PyLate saved beside a model. Of any other model, all is empty."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        self.config = self._read_json(MODEL_CONFIG)
        self.transformer_config = self._read_json(TRANSFORMER_CONFIG)
        listed = self._read_json("modules.json") or []
        self.modules = [
            Module(each["type"], self._read_json(f"{each['path']}/config.json"), self._weights(each["path"]))
            for each in listed[1:]
        ]

    def find(self, name: str) -> Module | None:
        return next((module for module in self.modules if module.name == name), None)

    def refuse(self, what: str) -> UserError:
        """Return the error to raise for a model that has `what`, a feature that flexbert does not support."""
        return UserError(f"{self.stored.origin} has {what}, which flexbert does not compute. Name another model.")

    def check_modules(self, *known: str) -> None:
        """Raise an error unless the model has only these modules, in this order."""
        names = [module.name for module in self.modules]
        if not set(names) <= set(known) or names != sorted(names, key=known.index):
            raise self.refuse(f"the modules {', '.join(names)}")

    def text_keys(self) -> dict[str, Any]:
        """Return the task's keys for the prompts, and for the length of a text."""
        prompts, stored = self.config.get("prompts") or {}, self.stored
        document_prompts = (prompts.get(name) for name in ("document", "passage", "corpus"))
        positions = (
            position_limit(config_of(stored)) if stored.hf_config else stored.architecture.max_position_embeddings
        )
        of_tokenizer = json.loads(stored.tokenizer_files.get("tokenizer_config.json", "{}")).get("model_max_length")
        return {
            "query_prompt": prompts.get("query") or "",
            "document_prompt": next(filter(None, document_prompts), ""),
            "max_seq_len": min(positions, self.transformer_config.get("max_seq_length") or of_tokenizer or positions),
        }

    def dense_layers(self) -> list[DenseLayer]:
        """Return the size, bias and activation of each Dense module. Raise if one is not supported."""
        layers = []
        for config in (module.config for module in self.modules if module.name == "Dense"):
            activation = config.get("activation_function", "Tanh").rsplit(".", 1)[-1].lower()
            if activation not in _ACTIVATIONS or config.get("use_residual"):
                raise self.refuse("a Dense module with a residual, or an unusual activation")
            layers.append(
                DenseLayer(out_features=config["out_features"], bias=config.get("bias", True), activation=activation)
            )
        return layers

    def dense_weights(self) -> dict[str, Tensor]:
        """Return the weights of `dense_stack`: those of one of our checkpoints, or of the Dense modules."""
        weights = self.stored.weights
        own = {name.removeprefix("task_head."): weights[name] for name in weights if name.startswith("task_head.")}
        dense = (module for module in self.modules if module.name == "Dense")
        return own or {
            f"{2 * number}.{name.removeprefix('linear.')}": tensor
            for number, module in enumerate(dense)
            for name, tensor in (module.weights or {}).items()
        }

    def _read_json(self, name: str) -> Any:
        """Parse one of the model's sentence-transformers files; `{}` if it is missing."""
        try:
            return json.loads(self.stored.module_files.get(name, "{}"))
        except ValueError as error:
            raise UserError(f"The {name} of {self.stored.origin} is damaged ({error}). Copy it again.") from None

    def _weights(self, folder: str) -> dict[str, Tensor]:
        """Load the tensors in a module's subfolder; `{}` if it has none."""
        files = self.stored.module_files
        if f"{folder}/model.safetensors" in files:
            return safetensors.torch.load(files[f"{folder}/model.safetensors"])
        if f"{folder}/pytorch_model.bin" in files:
            return torch.load(io.BytesIO(files[f"{folder}/pytorch_model.bin"]), "cpu", weights_only=True)
        return {}


def dense_stack(width: int, layers: Sequence[DenseLayer]) -> nn.Sequential:
    """Return these layers as one module, for inputs of this width."""
    stack = nn.Sequential()
    for layer in layers:
        stack.append(nn.Linear(width, layer["out_features"], layer["bias"]))
        stack.append(_ACTIVATIONS[layer["activation"]]())
        width = layer["out_features"]
    return stack


def dense_modules(stack: nn.Sequential, type: str) -> list[Module]:
    """Convert a `dense_stack` to sentence-transformers' Dense modules, whose class path is `type`."""
    modules, layers = [], list[Any](stack)
    for linear, activation in zip(layers[::2], layers[1::2], strict=True):
        config = {
            "in_features": linear.in_features,
            "out_features": linear.out_features,
            "bias": linear.bias is not None,
            "activation_function": f"{activation.__module__}.{activation.__class__.__name__}",
        }
        modules.append(Module(type, config, {f"linear.{name}": each for name, each in linear.state_dict().items()}))
    return modules


def module_files(
    modules: Sequence[Module], config: Mapping[str, Any], max_seq_len: int, transformer: str = TRANSFORMER
) -> dict[str, bytes]:
    """Return the files of a model with these modules after its transformer, by their paths.

    Args:
        modules: In their order.
        config: The content of config_sentence_transformers.json.
        max_seq_len: Where texts are cut.
        transformer: The type of the first module.
    """
    listed = [{"idx": 0, "name": "0", "path": "", "type": transformer}]
    contents = {MODEL_CONFIG: config, TRANSFORMER_CONFIG: {"max_seq_length": max_seq_len, "do_lower_case": False}}
    files = {}
    for number, module in enumerate(modules, 1):
        path = f"{number}_{module.name}"
        listed.append({"idx": number, "name": str(number), "path": path, "type": module.type})
        if module.config:
            contents[f"{path}/config.json"] = module.config
        if module.weights:
            files[f"{path}/model.safetensors"] = safetensors.torch.save(module.weights)
    return files | {
        name: json.dumps(each, indent=1).encode() for name, each in (contents | {"modules.json": listed}).items()
    }
