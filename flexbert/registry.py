"""The optimizers, schedulers, objectives, callbacks and loggers that a config can name: ours and users' alike."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from flexbert.errors import UserError

Factory = TypeVar("Factory", bound=Callable[..., Any])

KINDS = ("optimizer", "scheduler", "objective", "callback", "logger")
BUILT_IN: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}
PLUG_INS: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str) -> Callable[[Factory], Factory]:
    """Decorate a class or a function, so that a config can choose it by name.

    The other keys of its section are its keyword arguments. An optimizer also gets the model first.
    """
    if kind not in KINDS:
        raise UserError(f"flexbert.register has no kind {kind!r}. Choose from {', '.join(KINDS)}.")

    def add(factory: Factory) -> Factory:
        is_ours = getattr(factory, "__module__", "").startswith("flexbert.")
        (BUILT_IN if is_ours else PLUG_INS)[kind][name] = factory
        return factory

    return add


def build(kind: str, name: str, options: Mapping[str, Any], *given: Any) -> Any:
    """A user's entry wins, so that a name which a later release takes does not change their run."""
    return ChainMap(PLUG_INS[kind], BUILT_IN[kind])[name](*given, **options)
