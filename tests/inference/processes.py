"""Commands as real processes. Each imports this module, so it imports little."""

import os
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

from flexbert import cli
from flexbert.inference import job, work
from tests.support.jobs import Job

SMALL_SIZES = [(work, "CHUNK_ROWS", 8), (job, "PART_BYTES", 2000), (job, "SHARD_BYTES", 4000)]


def start(*arguments, ranks=1, before=None):
    """Start `flexbert ...` as real processes, with small chunks. Each calls `before` first."""
    return Job(Path.cwd(), [], ranks, fault=partial(_run_command, arguments, before))


def _run_command(arguments, before):
    for module, name, value in SMALL_SIZES:
        setattr(module, name, value)
    if before:
        before()
    sys.argv = ["flexbert", *map(str, arguments)]
    cli.main()


def die_at_file_operation(number):
    """Be killed just before that operation on the output, or on the files beside it."""
    numbers = count()

    def hook(event, arguments):
        is_operation = event in ("open", "os.rename", "os.mkdir", "os.link", "os.remove", "os.rmdir")
        if is_operation and ".killed" in str(arguments[0]) and next(numbers) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
