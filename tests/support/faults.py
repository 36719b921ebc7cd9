"""Things that go wrong inside a rank. Pass one to a job with `functools.partial`."""

import io
import os
import resource
import signal
import time
from multiprocessing import resource_sharer
from pathlib import Path

import numpy
import psutil
import torch

from flexbert import main
from flexbert.training import modeling
from flexbert.training.parallel import Parallel
from flexbert.training.trainer import Trainer


def rank():
    return int(os.environ["RANK"])


def die_in_save(step, pause=0):
    """A kill -9 with half of that step's checkpoint written."""
    save = torch.save

    def save_half(content, file):
        if content["state"]["timestamp"]["Timestamp"]["batch"] != step:
            return save(content, file)
        whole = io.BytesIO()
        save(content, whole)
        file.write(whole.getvalue()[: whole.tell() // 2])
        time.sleep(pause)
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_half


def die_before_stage(name):
    """A kill -9 once the stage before has finished, and before this one has read or written anything."""
    run = main.run

    def run_or_die(config, *others):
        if config.run_folder.name == name:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(config, *others)

    main.run = run_or_die


def limit(name, value):
    resource.setrlimit(getattr(resource, name), (value, value))


def before_step(step, action, on_rank=None):
    """`action` gets the trainer."""
    train_step = Trainer.train_step

    def intercepted(self, batch):
        if batch.step == step and on_rank in (None, rank()):
            action(self)
        train_step(self, batch)

    Trainer.train_step = intercepted


def as_on_a_gpu(dtype=torch.float32, then=None):
    """Each step is read late, and the products are in `dtype`. `then` is a further fault."""
    fit = Trainer.fit

    def fit_late(self, eval_first):
        self.reads_late = True
        fit(self, eval_first)

    Trainer.fit, modeling.dtype_of = fit_late, lambda precision: dtype
    if then:
        then()


def fill_the_disk(trainer):
    """From now on the kernel refuses to write past 50 kB in any file."""
    limit("RLIMIT_FSIZE", 50_000)


def send_to_self(number, trainer=None):
    time.sleep(1.2)  # long enough for a heartbeat to say where the rank is
    os.kill(os.getpid(), number)


def kill_a_worker(trainer):
    psutil.Process().children()[0].kill()


def kill_a_worker_in_a_handover(trainer):
    """The rank finds the connection broken before any signal tells it why."""

    def detach(self):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        kill_a_worker(trainer)
        raise ConnectionResetError(104, "Connection reset by peer")

    resource_sharer.DupFd.detach = detach


def block_for_ever(*unused):
    os.read(os.pipe()[0], 1)


def crash(trainer):
    raise ZeroDivisionError("something unforeseen")


def poison_the_loss(trainer):
    next(trainer.run.model.parameters()).data.fill_(torch.nan)


def poison_a_gradient(trainer):
    next(trainer.run.model.parameters()).register_hook(lambda gradient: gradient * torch.inf)


def in_batch(step, on_rank, action, split="train"):
    """Wherever that batch is made: in a loader worker, if there are any."""
    from flexbert.data.loader import RankBatches

    make = RankBatches.__getitem__

    def intercepted(self, number):
        if (number, self.rank, self.one_pass) == (step, on_rank, split == "validation"):
            action()
        return make(self, number)

    RankBatches.__getitem__ = intercepted


def slow_disk(seconds):
    """Each checkpoint takes that long to write, a little at a time."""
    save = torch.save

    def save_slowly(content, file):
        whole = io.BytesIO()
        save(content, whole)
        for part in numpy.array_split(numpy.frombuffer(whole.getvalue(), "u1"), 10 * seconds):
            file.write(part.tobytes())
            time.sleep(0.1)

    torch.save = save_slowly


def wait_for_stop(trainer=None):
    """Hold the run here until the test has made its request."""
    Path("waiting").touch()
    while not Path("requested").exists():
        time.sleep(0.01)
    time.sleep(0.8)  # for the watchdog to look


def plant(spikes=(), damage=(), nans=()):
    """Batches that go wrong whenever they are trained: the loss is tenfold, or they leave huge weights, or NaNs."""
    train_step, forward = Trainer.train_step, Parallel.__call__
    factor = 1

    def step_badly(self, batch):
        nonlocal factor
        factor = 10 if batch.step in spikes else 1
        train_step(self, batch)
        factor = 1
        if batch.step in damage or batch.step in nans:
            next(self.run.model.parameters()).data.mul_(1000 if batch.step in damage else torch.nan)

    def forward_badly(self, *arguments):
        means = forward(self, *arguments)
        return {**means, "loss": means["loss"] * factor}

    Trainer.train_step, Parallel.__call__ = step_badly, forward_badly


def several(*faults):
    for fault in faults:
        fault()


def hang_in_save():
    torch.save = block_for_ever


def slow_forward(seconds, on_rank):
    forward = Parallel.__call__
    if rank() == on_rank:
        Parallel.__call__ = lambda *arguments: time.sleep(seconds) or forward(*arguments)
