"""The linear layer, and its two passes for the kernels that do its product themselves."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from flexbert.kernels import cpu

Projection = Callable[[Tensor], Tensor]
"""A kernel may use the weights of a `Linear` without calling it. Anything else, such as a LoRA layer, is called."""


class Linear(nn.Linear):
    """A linear layer that takes the quicker matrix library on a CPU."""

    def reset_parameters(self) -> None:
        """Whoever builds it draws its weights."""

    def forward(self, input: Tensor) -> Tensor:
        # Only in training: inference rounds as transformers does.
        if self.training and input.is_cpu and cpu.suits_onednn(input, self.weight):
            return cpu.OneDNNLinear.apply(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


def cast_like(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.to(x.dtype)


def linear_backward(grad: Tensor, x: Tensor, weight: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of the input, the weight and the bias. With no weight, the layer is the identity.

    Autograd casts each to its parameter's type.
    """
    if weight is None:
        return [grad, None, None]
    return [
        grad.mm(weight) if needed[0] else None,
        grad.t().mm(x) if needed[1] else None,
        grad.sum(0) if needed[2] else None,
    ]
