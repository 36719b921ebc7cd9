"""Functions that torch.compile must not look into, and that cost an eager call nothing."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def custom_op(name: str, outputs: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function a custom op under torch.compile. Eager calls skip the dispatcher, which is slower than a launch.

    The function must change none of its arguments. `outputs` takes the same ones, and returns empty results.
    """

    def register(function: Function) -> Function:
        op = torch.library.custom_op(f"flexbert::{name}", function, mutates_args=())
        op.register_fake(outputs)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if torch.compiler.is_compiling() else function(*arguments)

        return cast(Function, call)

    return register
