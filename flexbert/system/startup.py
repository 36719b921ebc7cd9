"""Settings of the process that go with loading torch."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def shorten_openmp_spinning() -> None:
    """Call it before torch loads. Its idle threads spin for long, which halves the speed of a busy machine."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector off what the block imports. Walking torch's objects takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
