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

RANKS, LIMIT, GRACE = 3, 5, 45
SETTINGS = [
    *("save_interval=3ba", "save_num_checkpoints_to_keep=4", "eval_interval=0", "device_train_microbatch_size=8"),
    *("scheduler.t_decay=0dur", "optimizer.lr=1e-3", f"stall_timeout={LIMIT}"),
    "spike_guard={action: rollback, window: 16, patience: 3, look_back: 2}",
]
# How often each fault that ends a job is drawn.
ENDINGS = {"kill": 8, "kill in a save": 5, "kill in start-up": 1, "stopped rank": 1, "dead worker": 3, "full disk": 3}


def planted(chance, steps):
    """In each stretch of 50 steps: eight spikes, and a batch that ruins the weights or makes them NaN."""
    plan = {"spikes": set(), "damage": set(), "nans": set()}
    for start in range(0, steps, 50):
        plan[chance.choice(["damage", "nans"])].add(start + chance.randrange(12, 17))
        plan["spikes"].update(start + offset for offset in chance.sample(range(24, 56, 3), 8))
    return plan


def strike(project, job, kind, rank):
    if kind == "kill in start-up":
        job.kill()  # as a launcher does
    elif kind == "kill in a save":
        job.wait_for(lambda: any(project.folder.glob("run/.ep*.partial")) or not job.running)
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
    return "DataLoader worker" in job.logs[rank]


def damage_the_newest(project, chance):
    (path,) = project.folder.glob(f"run/ep*-ba{project.checkpoints()[-1]}-rank0.pt")
    with path.open("r+b") as file:
        file.seek(chance.randrange(path.stat().st_size - 4096))
        file.write(chance.randbytes(4096))


def soak(project, count, seed=0, endings=ENDINGS, say=lambda text: None):
    """Returns how many faults of each kind there were, the last step, and the longest that a job outlived a fault."""
    chance, seen, longest = random.Random(seed), Counter(), 0
    plan = planted(chance, 100 * count)
    options = {"ranks": RANKS, "fault": partial(faults.plant, **plan)}
    order = [kind for kind, weight in endings.items() for _ in range(weight)]
    upcoming = []
    while seen.total() < count:
        upcoming = upcoming or chance.sample(order, len(order))
        kind, job = upcoming.pop(), project.start(*SETTINGS, "max_duration=1000000ba", **options)
        phrase, times = ("Connecting", 1) if kind == "kill in start-up" else ("Saved ep", chance.randrange(2, 6))
        job.wait_for(lambda job=job, phrase=phrase, times=times: job.logs[0].count(phrase) >= times)
        for _ in range(chance.randrange(6) * (kind != "kill in start-up")):
            job.signal(signal.SIGSTOP, rank := chance.randrange(RANKS))
            time.sleep(chance.uniform(0, 0.1))
            job.signal(signal.SIGCONT, rank)
            seen["rank stopped for a moment"] += 1
        time.sleep(chance.uniform(0, 0.1))
        strike(project, job, kind, chance.randrange(RANKS))
        struck = time.monotonic()
        job.wait(patience=LIMIT + GRACE)
        longest = max(longest, time.monotonic() - struck)
        assert set(job.codes) <= {1, 5, -signal.SIGKILL}, job.log  # those that Slurm requeues
        seen[kind] += 1
        if len(project.checkpoints()) > 3 and kind != "kill in start-up" and chance.random() < 0.4:
            damage_the_newest(project, chance)
            seen["damaged checkpoint"] += 1
        for name, steps in plan.items():
            seen[f"planted {name}"] = max(seen[f"planted {name}"], sum(step <= project.step() for step in steps))
        say(f"{seen.total()} faults, step {project.step()}")

    last = project.step() // 50 * 50 + 60  # between two troubles
    project.train(*SETTINGS, f"max_duration={last}ba", **options)
    project.start(*SETTINGS, f"max_duration={last}ba", "run_name=spikes-alone", "stall_timeout=60", **options).wait(
        3600
    ).succeeded()
    project.assert_identical("run", "spikes-alone")
    assert (project.folder / "run/spikes.json").read_text() == (project.folder / "spikes-alone/spikes.json").read_text()
    wait_until(lambda: not processes_in(project.folder), "the jobs' processes to go", patience=10)
    return seen, last, longest
