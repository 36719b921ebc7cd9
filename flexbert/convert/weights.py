"""Putting stored weights into a model, or saying why they do not fit."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flexbert.data.hashing import digest_of
from flexbert.errors import UserError


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Tells whether a model has changed, wherever it is stored."""
    raw = {name: tensor.detach().contiguous().view(-1).view(torch.uint8).numpy() for name, tensor in weights.items()}
    return digest_of({name: zlib.crc32(content.data) for name, content in raw.items()})


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    check_weights(model, weights, origin)
    model.load_state_dict(weights)


def check_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    wanted = model.state_dict()
    problems = [
        *(f"it lacks {name}" for name in wanted if name not in weights),
        *(f"it has {name}, which the model lacks" for name in weights if name not in wanted),
        *(
            f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} in the model"
            for name, tensor in wanted.items()
            if name in weights and weights[name].shape != tensor.shape
        ),
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(
            f"{origin} does not fit the model: {'; '.join(problems[:3])}{more}. "
            "Use the model_config that it was trained with."
        )
