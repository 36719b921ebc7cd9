"""The fault table of docs/stalls.md: each fault ends the job, is named, and changes nothing after a restart."""

import os
import signal
from functools import partial

import psutil
import pytest

from flexbert.watch.diagnosis import Diagnosis
from flexbert.watch.status import Heartbeat
from tests.support import faults
from tests.support.jobs import processes_in, wait_until
from tests.support.project import SHORT_RUN, command

LIMIT = 3
WAITING_FOR_1 = "The others are waiting for rank 1."


def on_rank_1(action):
    return {"fault": partial(faults.before_step, 6, action, on_rank=1)}


# For each: how to cause it, the exit code of the ranks that survive it, and what they must say.
FAULTS = {
    "a stopped rank": (
        on_rank_1(partial(faults.send_to_self, signal.SIGSTOP)),
        5,
        [WAITING_FOR_1, "stopped by a signal", "last seen in step 6", "stall_timeout"],
    ),
    "a killed rank": (
        on_rank_1(partial(faults.send_to_self, signal.SIGKILL)),
        1,
        [WAITING_FOR_1, "was killed", "last seen in step 6"],
    ),
    "a crashed rank": (on_rank_1(faults.crash), 1, [WAITING_FOR_1, "something unforeseen", "failed in step 6"]),
    "a killed loader worker": (on_rank_1(faults.kill_a_worker), 1, [WAITING_FOR_1, "a loader worker died"]),
    "a loader worker killed in a handover": (
        on_rank_1(faults.kill_a_worker_in_a_handover),
        1,
        [WAITING_FOR_1, "a loader worker died"],
    ),
    "a read that blocks for ever": (
        {"fault": partial(faults.in_batch, 6, 1, faults.block_for_ever)},
        5,
        [WAITING_FOR_1, "step 6, loading a batch", "read of the data", "Rank 1, loader worker", "in block_for_ever"],
    ),
    "a peer that never arrives": (
        {"absent": [1], "settings": [f"startup_timeout={LIMIT}"]},
        5,
        [WAITING_FOR_1, "rank 1: never arrived", "start-up, connecting 2 ranks"],
    ),
    "a peer that misses dist_timeout": ({"absent": [0], "settings": ["dist_timeout=2"]}, 1, ["rank 0: never arrived"]),
    "a stall in evaluation": (
        {"fault": partial(faults.in_batch, 2, 1, faults.block_for_ever, "validation"), "settings": ["eval_timeout=2"]},
        5,
        [WAITING_FOR_1, "evaluation at step 10, loading a batch", "eval_timeout"],
    ),
    "a kill in mid-save": (
        {"fault": partial(faults.die_in_save, 8, pause=1.2)},
        1,
        ["The others are waiting for rank 0.", "while saving ep0-ba8-rank0.pt"],
    ),
    "a NaN loss": (on_rank_1(faults.poison_the_loss), 6, ["loss on rank 1 is not finite at step 6"]),
    "an infinite gradient": (on_rank_1(faults.poison_a_gradient), 6, ["gradient is not finite at step 6"]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_the_run_resumes_exactly(project, unbroken, name):
    options, code, phrases = FAULTS[name]
    options = {"settings": [], **options}
    job = project.start(*SHORT_RUN, f"stall_timeout={LIMIT}", *options.pop("settings"), ranks=2, **options)
    job.wait(patience=LIMIT + 45)

    survivors = [log for log, found in zip(job.logs, job.codes, strict=True) if found != -signal.SIGKILL]
    assert survivors and set(job.codes) <= {code, -signal.SIGKILL}, job.log
    for log in survivors:
        assert all(phrase in log for phrase in phrases), log
    assert len(list(project.folder.glob("run/stall-report-*.txt"))) == (code != 6)
    wait_until(lambda: not processes_in(project.folder), "the job's processes to go", patience=5)

    project.train(*SHORT_RUN, ranks=2)
    project.assert_identical("run", unbroken)


def freeze_rank_1_and_break(owner, name, error):
    """The method then raises, unless a process asks about itself."""
    method = getattr(owner, name)

    def broken(self, *arguments, **options):
        if getattr(self, "pid", None) != os.getpid():
            raise error
        return method(self, *arguments, **options)

    setattr(owner, name, broken)
    faults.before_step(2, partial(faults.send_to_self, signal.SIGSTOP), on_rank=1)


@pytest.mark.parametrize(
    ("owner", "name", "error", "phrase"),
    [
        # As when a third rank has just killed the frozen one.
        (psutil.Process, "children", psutil.NoSuchProcess(1), WAITING_FOR_1),
        (Diagnosis, "summary", KeyError("a fault of ours"), "a fault of ours"),
    ],
)
def test_a_stalled_rank_exits_whatever_goes_wrong_on_the_way_out(project, owner, name, error, phrase):
    job = project.start(f"stall_timeout={LIMIT}", ranks=2, fault=partial(freeze_rank_1_and_break, owner, name, error))
    wait_until(lambda: job.codes[0] is not None, lambda: job.log)
    assert job.codes[0] == 5 and phrase in job.logs[0] and "has stalled" in job.logs[0], job.log
    assert ("Traceback" in job.logs[0]) == (owner is Diagnosis)


def test_slow_work_that_makes_progress_is_no_stall(project):
    project.train("max_duration=2ba", "save_timeout=2", ranks=2, fault=partial(faults.slow_disk, 5))


def test_a_second_job_is_refused_and_status_follows_the_first(project):
    hold = partial(faults.before_step, 6, faults.block_for_ever)
    job = project.start("stall_timeout=20", fault=hold).wait_for(lambda: project.step() == 5)
    assert command("status", "run").startswith("running")
    project.start().failed(2, "Another job is running in run", f"process {job.processes[0].pid}")
    job.wait_for(lambda: command("status", "run").startswith("stalled: no progress"))
    assert "step 5 (20.8%)" in command("status", "run") and " left" in command("status", "run")
    job.kill()
    assert command("status", "run").startswith("killed")
    project.start("max_duration=3ba").failed(2, "has trained to step 4", "Nothing was trained")
    assert command("status", "run").startswith("killed")
    project.train()
    assert command("status", "run").startswith("finished")
    assert "not a run's folder" in command("status", "data", code=2)


def simulated(rank, **changes):
    stacks = {"MainThread": "\n".join(f'File "/long/{"path/" * 40}.py", line {line} in f' for line in range(60))}
    usual = {"step": 70, "stage": "step", "doing": "backward pass", "marks": 9, "answers": "alarm", "stacks": stacks}
    return Heartbeat(rank, f"node{rank // 8}", 1, 0, **usual | changes)


@pytest.mark.parametrize(
    ("odd_ones", "phrases"),
    [
        ({700: {"marks": 3}}, ["waiting for rank 700", "on node87"]),
        ({rank: {"answers": None} for rank in range(16, 24)}, ["waiting for ranks 16-23", "node is down"]),
        ({rank: {"answers": None, "step": rank} for rank in range(0, 1024, 3)}, ["and 337 more"]),
        ({}, ["same place", "NCCL_P2P_DISABLE"]),
        (
            {5: {"marks": 3, "doing": "loading a batch", "stacks": {"Thread-1": 'File "a.py", line 1 in pin_memory'}}},
            ["pin_memory: false", "Rank 5, Thread-1"],
        ),
    ],
)
def test_a_report_on_1024_ranks_is_one_screen(odd_ones, phrases):
    diagnosis = Diagnosis("Stalled.", "alarm", [simulated(rank, **odd_ones.get(rank, {})) for rank in range(1024)])
    summary = diagnosis.summary()
    assert sum(1 + len(line) // 121 for line in summary.splitlines()) <= 24
    assert all(phrase in summary for phrase in phrases), summary
    assert "rank 1023 on node127" in diagnosis.details() and len(diagnosis.details().splitlines()) < 1200
