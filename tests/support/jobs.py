"""Runs as real processes, one for each rank, forked from a server that has the imports done."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from multiprocessing import forkserver, resource_tracker

import psutil

PATIENCE = 180

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preload"])
_started = []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, patience=PATIENCE, pause=0.005):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return result


def processes_in(folder):
    """Other processes that work in this folder: whatever a job there has left behind."""
    found = psutil.process_iter(["cwd"])
    helpers = (os.getpid(), forkserver._forkserver._forkserver_pid, resource_tracker._resource_tracker._pid)
    return [each for each in found if each.info["cwd"] == str(folder) and each.pid not in helpers]


class Job:
    def __init__(self, folder, arguments, ranks=1, env=None, fault=None, absent=()):
        """`fault` is called in each rank before it starts. The ranks in `absent` never do."""
        shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "NODE_RANK": 0}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        (folder / "job-logs").mkdir(exist_ok=True)
        self.log_paths, self.processes = [], []
        for rank in set(range(ranks)) - set(absent):
            variables = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank, **(env or {})}
            self.log_paths.append(folder / "job-logs" / f"{time.time_ns()}-rank{rank}.log")
            self.log_paths[-1].touch()
            process = context.Process(target=_run_rank, args=(folder, arguments, variables, self.log_paths[-1], fault))
            process.start()
            self.processes.append(process)
        _started.append(self)

    @property
    def logs(self):
        return [path.read_text() for path in self.log_paths]

    @property
    def log(self):
        return "\n".join(self.logs)

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    @property
    def running(self):
        return None in self.codes

    def wait(self, patience=PATIENCE):
        wait_until(lambda: not self.running, lambda: f"the job to end:\n{self.log}", patience, pause=0.02)
        return self

    def wait_for(self, condition):
        wait_until(lambda: condition() or not self.running, lambda: self.log)
        assert condition(), self.log
        return self

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def workers(self, rank):
        return psutil.Process(self.processes[rank].pid).children(recursive=True)

    def kill(self):
        self.signal(signal.SIGKILL)
        return self.wait()

    def succeeded(self):
        assert set(self.wait().codes) == {0}, self.log
        return self

    def failed(self, code, *phrases):
        """Every rank exited with `code` and said each phrase, without a traceback."""
        assert set(self.wait().codes) == {code}, self.log
        for log in self.logs:
            assert "Traceback" not in log, log
            for phrase in phrases:
                assert phrase in log, log
        return self


def kill_all():
    while _started:
        _started.pop().kill()


def _run_rank(folder, arguments, variables, log_path, fault):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log_path.open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    if fault:
        fault()

    from flexbert.main import main

    main(arguments)
