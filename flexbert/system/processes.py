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

from flexbert.errors import FlexBertError, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker_function: Callable[[Any], Any]  # in a worker, the function that it runs


def usable_cores() -> int:
    """Return the number of cores that this process may use. Under Slurm it is less than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def array_task() -> tuple[int, int]:
    """Return this task's number and the number of tasks in a Slurm job array, or 0 and 1 outside one."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    task, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "COUNT"))
    first = int(os.environ.get("SLURM_ARRAY_TASK_MIN", 0))
    if int(os.environ.get("SLURM_ARRAY_TASK_MAX", first + count - 1)) != first + count - 1:
        raise UserError("Give the job array one unbroken range, such as --array=0-15. Finished parts are skipped.")
    return task - first, count


def ordered_map(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, from `workers` processes. Few items are in memory at a time."""
    if workers <= 1:
        yield from map(function, items)
        return
    # Forked workers inherit the function, so however much it holds, it is never pickled.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call_in_worker, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise FlexBertError("A worker was killed, perhaps for lack of memory. Try fewer workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    """Set up a forked pool worker: store the `function` to run, and make it exit with the process `parent`."""
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how the pool ends its workers
    follow_parent(parent)


def _call_in_worker(item: Any) -> Any:
    return _worker_function(item)


def follow_parent(parent: int, outlives_sigterm: bool = False) -> None:
    """Make this worker ignore stop signals (SIGTERM too, if `outlives_sigterm`), and exit when `parent` is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Slurm and terminals signal every process of a job, and the parent still needs its workers to finish the step.
    for number in (signal.SIGINT, signal.SIGUSR1, *([signal.SIGTERM] if outlives_sigterm else [])):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, name="follow-parent", daemon=True).start()
