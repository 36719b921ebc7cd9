"""A loader worker's death is an error only where a batch is asked for.

Torch raises it from a SIGCHLD handler, inside whatever code is running. There it would pass for that code's
own failure: a whole checkpoint would be called damaged, or a good kernel broken.
"""

import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from types import FrameType

from flexbert.system.progress import LOADING, activity


@dataclass(frozen=True)
class _OnlyWhileLoading:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except RuntimeError:
            if activity.doing == LOADING:  # otherwise `check_alive` finds it, before the next batch
                raise


def defer_deaths() -> None:
    """Call it once workers have started, which is when torch sets its handler."""
    handler = signal.getsignal(signal.SIGCHLD)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(handler) and not isinstance(handler, _OnlyWhileLoading):
        signal.signal(signal.SIGCHLD, _OnlyWhileLoading(handler))


def check_alive(workers: Iterable[BaseProcess]) -> None:
    for worker in workers:
        if code := worker.exitcode:
            how = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
            raise RuntimeError(f"DataLoader worker (pid {worker.pid}) {how}.")
