"""Putting stored weights into a model, or saying why they do not fit."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flexbert.data.hashing import digest_of
from flexbert.errors import UserError

CONFIG_DIFFERS = "Its config does not describe its weights. Copy or download it again, or correct its config.json."
_MODEL_DIFFERS = "Use the model_config that it was trained with."


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the weights' names and values, which does not depend on how they are stored."""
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
