"""Seeded faults of every kind on three ranks, against a run that has only the planted spikes."""

import contextlib
import random
import resource
import signal
import time
from collections import Counter
from functools import partial

import psutil

from tests.support import faults
from tests.support.jobs import processes_in, wait_until

RANKS, GRACE = 3, 45
SETTINGS = [
    *("save_interval=3ba", "save_num_checkpoints_to_keep=4", "eval_interval=0", "device_train_microbatch_size=8"),
    *("scheduler.t_decay=0dur", "optimizer.lr=1e-3"),
    "spike_guard={action: rollback, window: 16, patience: 3, look_back: 2}",
]
# How often each fault that ends a job is drawn.
ENDINGS = {"kill": 8, "kill in a save": 5, "kill in start-up": 2, "stopped rank": 2, "dead worker": 4, "full disk": 4}


def planted(chance, steps):
    """In each stretch of 50 steps: eight spikes, and a batch that ruins the weights or makes them NaN."""
    plan = {"spikes": set(), "damage": set(), "nans": set()}
    for start in range(0, steps, 50):
        plan[chance.choice(["damage", "nans"])].add(start + chance.randrange(12, 17))
        plan["spikes"].update(start + offset for offset in chance.sample(range(24, 56, 3), 8))
    return plan


def is_saving(project):
    return any(project.folder.glob("run/.ep*.partial"))


def strike(project, job, kind, rank):
    if kind == "kill in start-up":
        job.kill()  # as a launcher does
    elif kind == "kill in a save":
        wait_until(lambda: is_saving(project) or not job.running, "a save")
        job.signal(signal.SIGKILL, rank=0)
    elif kind in ("kill", "stopped rank"):
        job.signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP, rank)
    elif kind == "dead worker":
        wait_until(lambda: not job.running or _kill_a_worker(job, rank), "a worker")
    else:
        psutil.Process(job.processes[0].pid).rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def _kill_a_worker(job, rank):
    """A rollback replaces the workers, so go on until the job has noticed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in job.workers(rank):
            worker.kill()
    return "a loader worker died" in job.log


def damage_the_newest(project, chance):
    (path,) = project.folder.glob(f"run/ep*-ba{project.checkpoints()[-1]}-rank0.pt")
    with path.open("r+b") as file:
        file.seek(chance.randrange(path.stat().st_size - 4096))
        file.write(chance.randbytes(4096))


def interrupt(project, job, kind, chance, limit):
    """Let the job make some progress, and end it. Returns what struck it, and the seconds that it lived on."""
    phrase, times = ("Connecting", 1) if kind == "kill in start-up" else ("Saved ep", chance.randrange(1, 4))
    rank, pauses, delay = chance.randrange(RANKS), chance.random() < 0.25, chance.uniform(0, 0.1)
    wait_until(lambda: job.logs[0].count(phrase) >= times or not job.running, lambda: job.log, pause=0.03)
    if not job.running:  # the machine's other work held a step past the limit
        assert set(job.codes) == {5}, job.log
        return ["stall under load"], 0
    if pauses:
        job.signal(signal.SIGSTOP, rank)
    time.sleep(delay)
    job.signal(signal.SIGCONT, rank)
    strike(project, job, kind, rank)
    struck = time.monotonic()
    job.wait(patience=limit + GRACE)
    assert set(job.codes) <= {1, 5, -signal.SIGKILL}, job.log  # those that Slurm requeues
    assert "Exception in thread watchdog" not in job.log and "report failed" not in job.log, job.log
    if kind == "kill in a save" and not is_saving(project):
        kind = "kill"  # the save was quicker
    return [kind, *["rank stopped for a moment"] * pauses], time.monotonic() - struck


def soak(project, count, limit, seed=0, endings=ENDINGS, say=lambda text: None):
    """Returns how many faults of each kind there were, the last step, and the longest that a job outlived a fault."""
    chance, seen, longest = random.Random(seed), Counter(), 0
    plan = planted(chance, 20 * count)
    options = {"ranks": RANKS, "fault": partial(faults.plant, **plan)}
    order = [kind for kind, weight in endings.items() for _ in range(weight)]
    upcoming = chance.sample(order, len(order))
    while seen.total() < count or upcoming:
        upcoming = upcoming or chance.sample(order, len(order))
        job = project.start(*SETTINGS, "max_duration=1000000ba", f"stall_timeout={limit}", **options)
        struck, outlived = interrupt(project, job, upcoming.pop(), chance, limit)
        seen.update(struck)
        longest = max(longest, outlived)
        if chance.random() < 0.35 and len(project.checkpoints()) > 3 and "kill in start-up" not in struck:
            damage_the_newest(project, chance)
            seen["damaged checkpoint"] += 1
        reached = project.step()
        for name, steps in plan.items():
            seen[f"planted {name}"] = max(seen[f"planted {name}"], sum(step <= reached for step in steps))
        say(f"{seen.total()} faults, step {reached}")

    last = project.step() // 50 * 50 + 60  # between two troubles
    for name in ("run", "spikes-alone"):
        project.start(*SETTINGS, f"max_duration={last}ba", f"run_name={name}", **options).wait(3600).succeeded()
    project.assert_identical("run", "spikes-alone")
    assert (project.folder / "run/spikes.json").read_text() == (project.folder / "spikes-alone/spikes.json").read_text()
    wait_until(lambda: not processes_in(project.folder), "the jobs' processes to go", patience=10)
    return seen, last, longest
