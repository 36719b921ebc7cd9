"""The optimizers, schedulers, tasks, callbacks and loggers that a config can name: ours and users' alike."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from flexbert.errors import UserError

Factory = TypeVar("Factory", bound=Callable[..., Any])

KINDS = ("optimizer", "scheduler", "task", "callback", "logger")
BUILT_IN: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}
PLUG_INS: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str) -> Callable[[Factory], Factory]:
    """Decorate a class or a function, so that a config can choose it by name.

    The other keys of its section are its keyword arguments. An optimizer also gets the model first.

    Args:
        kind: `optimizer`, `scheduler`, `task` (or `objective`), `callback` or `logger`.
        name: What configs call it.
    """
    kind = "task" if kind == "objective" else kind
    if kind not in KINDS:
        raise UserError(f"flexbert.register has no kind {kind!r}. Choose from {', '.join(KINDS)}.")

    def add(factory: Factory) -> Factory:
        is_ours = getattr(factory, "__module__", "").startswith("flexbert.")
        (BUILT_IN if is_ours else PLUG_INS)[kind][name] = factory
        return factory

    return add


def entries(kind: str) -> Mapping[str, Callable[..., Any]]:
    """Return the registered classes and functions of one kind, by name. A plug-in overrides a built-in of its name."""
    return ChainMap(PLUG_INS[kind], BUILT_IN[kind])


def is_built_in(kind: str, name: str) -> bool:
    """Return whether no plug-in is registered under this name."""
    return name not in PLUG_INS[kind]


def build(kind: str, name: str, options: Mapping[str, Any], *given: Any) -> Any:
    """Call the class or function registered as `name`, as `entry(*given, **options)`."""
    return entries(kind)[name](*given, **options)
