"""Spreading work over processes that do not outlive their parent."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from flexbert.errors import FlexBertError

Item = TypeVar("Item")
Result = TypeVar("Result")

_adopted: Callable[[Any], Any]  # in a worker, the function that it runs


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Like `map`, in `workers` processes. It reads only a little ahead, so memory stays flat."""
    if workers <= 1:
        yield from map(function, items)
        return
    # Forked workers inherit the function, so however much it holds, it is never pickled.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (function, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call_adopted, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise FlexBertError("A worker was killed, perhaps for lack of memory. Try fewer workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(function: Callable[[Any], Any], parent: int) -> None:
    global _adopted
    _adopted = function
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how the pool ends its workers
    follow_parent(parent)


def _call_adopted(item: Any) -> Any:
    return _adopted(item)


def follow_parent(parent: int, outlives_sigterm: bool = False) -> None:
    """Leave requests to stop to the parent, and exit as soon as it is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Slurm and terminals signal every process of a job, and the parent still needs its workers to finish the step.
    for number in (signal.SIGINT, signal.SIGUSR1, *([signal.SIGTERM] if outlives_sigterm else [])):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, name="follow-parent", daemon=True).start()
