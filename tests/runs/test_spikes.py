"""The spike guard: in real runs, and on made-up curves."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import flexbert
from flexbert.config.duration import Duration
from flexbert.config.timeline import Clock, Timeline
from flexbert.training.spike_guard import SpikeGuard
from flexbert.watch.spikes import SpikeLog
from tests.support import faults
from tests.support.project import ROOT, command

QUICK = ["eval_interval=0", "train_loader.num_workers=0", "device_train_microbatch_size=8", "max_duration=40ba"]
QUICK += ["scheduler.t_decay=0dur", "save_num_checkpoints_to_keep=1"]
ROLLBACK = [*QUICK, "spike_guard={action: rollback, patience: 4, look_back: 2}"]


def marked(project, key, run="run"):
    return [record["step"] for record in project.metrics(run) if record.get(key)]


def advised(log):
    return re.search(r"add: (.*)", log)[1].split()


def spikes_in(project, losses, norms, action="skip"):
    guard, timeline = SpikeGuard(project.config(f"spike_guard.action={action}")), Timeline(*[Duration(10**6, "ba")] * 2)
    return [
        step
        for step, (loss, norm) in enumerate(zip(losses.tolist(), norms.tolist(), strict=True))
        if guard.judge(Clock(timeline, step), loss, norm, bool(guard.is_spike(torch.tensor(loss), torch.tensor(norm))))
    ]


def curves(seed, noise):
    chance = np.random.default_rng(seed)
    losses = (2 + 8 / np.sqrt(1 + np.arange(1000) / 20)) * (1 + noise * chance.standard_normal(1000))
    return losses, chance.lognormal(0, 0.15, 1000)


@pytest.mark.parametrize("noise", [0.001, 0.01, 0.03])
@pytest.mark.parametrize("seed", range(3))
def test_a_falling_noisy_loss_has_only_the_spikes_that_were_put_in(project, seed, noise):
    losses, norms = curves(seed, noise)
    losses[[5, 300, 301, 302, 700]] *= [3, 1.5, 1.5, 1.5, 1.5]
    norms[[9, 500]] *= [30, 5]
    assert spikes_in(project, losses, norms) == [5, 9, 300, 301, 302, 500, 700]


def test_a_lasting_shift_becomes_the_new_level_and_a_creeping_rise_is_caught(project):
    losses, norms = curves(0, 0.01)
    losses[400:] += 2
    losses[800] *= 1.5
    assert spikes_in(project, losses, norms) == [*range(400, 420), 800]
    losses, norms = curves(0, 0.01)
    losses[500:] *= np.linspace(1, 2, 500)
    assert 600 < spikes_in(project, losses, norms)[0] < 850


def test_a_run_that_ends_diverged_fails_each_time_and_keeps_the_checkpoint_from_before(project):
    project.train(*QUICK, "max_duration=4ba")
    settings = [*QUICK, "optimizer.lr=50", "restart_override=true", "global_train_batch_size=7"]
    log = project.start(*settings).failed(6, "The run has diverged", "go on from step 4").log
    assert "A spike at step 6" in log and "may have diverged" in log
    shown = command(*shlex.split(re.search(r"`flexbert (batch config.yaml --step 6 .*)`", log)[1]))
    assert project.column("batch_digest")[5] in shown
    assert max(project.column("loss")) > 1000 and not marked(project, "skipped")
    project.start(*settings).failed(6, "The run has diverged")
    assert project.checkpoints() == [4, 36] and command("status", "run").startswith("failed")
    assert flexbert.train("config.yaml", *settings, "allow=[divergence]").step == 40


class Spoiler(flexbert.Callback):
    """Scales the head up after each step of `up`, and down after each of `down`. It also counts the checkpoints."""

    def __init__(self, up, down=()):
        self.up, self.down, self.most = up, down, 0

    def after_step(self, run):
        run.model.head.norm.weight.data.mul_(64 if run.step in self.up else 1 / 64 if run.step in self.down else 1)

    def after_save(self, run):
        self.most = max(self.most, len(list(run.folder.rglob("ep*.pt"))))


def test_by_default_a_run_heals_itself_within_the_disk_space_that_plan_gave(project):
    settings = [*QUICK, "spike_guard={action: auto, patience: 4, window: 16}", "max_duration=90ba", "save_interval=2ba"]
    disk = json.loads(command("plan", "config.yaml", *settings, "--json"))["disk"]
    spoiler = Spoiler(up={20, 25, 30, 35, 50, 80}, down={21, 26, 31, 36})
    run = flexbert.train("config.yaml", *settings, callbacks=[spoiler])
    assert len(SpikeLog.read(run.folder).rollbacks) == 2 and run.metrics["loss"] < project.column("loss")[0]
    assert spoiler.most + 1 == disk["needed"] // disk["checkpoint"] == 5  # one more is being written
    assert [path.name.split("-")[1] for path in run.folder.rglob("ep*.pt")] == ["ba90"]


def test_by_default_a_rise_that_comes_from_the_data_is_accepted(project):
    settings = [*QUICK, "spike_guard={action: auto, patience: 4, look_back: 2}", "save_num_checkpoints_to_keep=-1"]
    log = project.train(*settings, fault=partial(faults.plant, spikes=range(23, 99))).log
    assert log.count("Rolling back") == 1 and "the data has changed" in log
    assert marked(project, "skipped") == [27, 28, 29, 30] and project.checkpoints()[0] == 4


@pytest.mark.parametrize(
    ("shuffle", "ending", "diverged"),
    [
        (True, [2.6] * 50, False),
        (True, [6.0] * 300, True),  # lasting, so the spike limits adapt to it
        (True, [6.0] * 300 + [2.5] * 20, False),
        (True, [6.0] * 2, False),
        (True, [50.0], True),
        (True, np.linspace(2.5, 5, 2000), True),
        (False, [6.0] * 300, False),  # harder data
        (False, [15.0] * 300, True),
    ],
)
def test_which_endings_count_as_diverged(project, shuffle, ending, diverged):
    guard = SpikeGuard(project.config("spike_guard.action=auto", f"train_loader.dataset.shuffle={shuffle}"))
    guard.rolls_back = False
    losses = np.concatenate([np.linspace(10, 2.4, 300), [2.4] * 200, ending])
    losses += np.random.default_rng(0).normal(0, 0.02, len(losses))
    timeline = Timeline(*[Duration(len(losses), "ba")] * 2)
    for step, loss in enumerate(losses.tolist(), 1):
        guard.judge(Clock(timeline, step), loss, 1.0, bool(guard.is_spike(torch.tensor(loss), torch.tensor(1.0))))
    guard.load_state_dict(guard.state_dict())
    guard.check_final_loss(Clock(timeline, len(losses)))
    assert bool(guard.trouble) == diverged
    assert shuffle or diverged or not guard.log.spikes


@pytest.mark.parametrize("late", [False, True])
def test_skipping_a_spike_leaves_the_weights_of_a_run_that_never_saw_its_batch(project, late):
    plant = partial(faults.plant, spikes={3, 25, 26})
    settings = [
        *QUICK,
        "scheduler.t_warmup=0ba",
        "algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 1}",
    ]
    project.train(
        *settings, "spike_guard.action=skip", fault=partial(faults.as_on_a_gpu, then=plant) if late else plant
    )
    project.train(*settings, "skip_steps=[3, 25-26]", "run_name=without")
    assert marked(project, "skipped") == [3, 25, 26] and project.column("step") == list(range(1, 41))
    torch.testing.assert_close(project.weights(), project.weights("without"), rtol=0, atol=0)
    assert "Spikes: 2, with 3 steps skipped. The last: steps 25 to 26" in command("status", "run")


def test_a_scheduled_change_is_no_spike(project):
    schedule = "train_loader.dataset.schedule=[{at: 5632tok, mlm_probability: 0.5}]"
    settings = [*ROLLBACK, schedule, "train_loader.batch_size_warmup_tokens=null"]
    project.train(*settings, fault=partial(faults.plant, spikes=range(23, 99)))
    assert project.column("step") == list(range(1, 41)) and not marked(project, "spike")


@pytest.mark.parametrize(("late", "ranks"), [(False, 2), (True, 1)])
def test_rollbacks_pass_over_the_guilty_steps_whatever_kills_come_between(project, late, ranks):
    plant = partial(faults.plant, nans={2}, damage={22})
    plant = partial(faults.as_on_a_gpu, then=plant) if late else plant
    log = project.train(*ROLLBACK, "run_name=unbroken", ranks=ranks, fault=plant).log
    assert "back to step 0, because the loss on rank 0" in log and "back to step 20, because the loss has stayed" in log
    # The second trouble is near the first, so it passes over more.
    project.train(*QUICK, "skip_steps=[1-3, 21-30]", "run_name=by-hand", ranks=ranks)
    project.assert_identical("unbroken", "by-hand")
    assert marked(project, "rollbacks", "unbroken") == [4, 31]

    for step in (24, 31):  # within the trouble, and just after the rollback
        project.start(
            *ROLLBACK, ranks=ranks, fault=partial(faults.several, plant, partial(faults.die_in_save, step))
        ).wait()
    assert "Rolling back" not in project.train(*ROLLBACK, "save_interval=7ba", ranks=ranks, fault=plant).log
    project.assert_identical("run", "unbroken")
    assert "Rollbacks: 2. The last passed over steps 21 to 30" in command("status", "run")
    command("report", "run", "--out", "report.svg")
    assert "rollback" in Path("report.svg").read_text()


@pytest.mark.parametrize("steps", [12, 200])
def test_a_run_that_rollbacks_cannot_mend_stops_with_advice_that_works(project, steps):
    settings = [*ROLLBACK, f"max_duration={steps}ba", "optimizer.lr=50"]
    log = project.start(*settings).failed(6, "Rolling back cannot mend that", "optimizer.lr=12.5").log
    assert ("try 3 of 3" in log) == (steps == 200)


@pytest.mark.parametrize(("step", "way"), [(2, "start again, as no checkpoint"), (10, "go on from step 8")])
def test_the_advice_after_a_nan_changes_the_learning_rate(project, step, way):
    log = project.start(*QUICK, fault=partial(faults.plant, nans={step})).failed(6, way).log
    project.train(*QUICK, *advised(log))
    assert project.column("lr", "run-lower-lr")[-1] == 3e-3 / 4
    assert project.column("step", "run-lower-lr")[0] == (9 if step == 10 else 1)


def log_to_a_strict_wandb():
    """Offline W&B, whose rows also go to a file if the service would take them: each must be after the last."""
    import wandb

    log = wandb.Run.log

    def log_twice(run, data, step, commit):
        if step >= run.step:
            with Path("rows.jsonl").open("a") as file:
                print(json.dumps(data), file=file)
        log(run, data, step=step, commit=commit)

    wandb.Run.log = log_twice


def test_trackers_show_the_steps_after_a_rollback(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.train(
        *ROLLBACK,
        "loggers={wandb: {}, tensorboard: {}}",
        "save_interval=10ba",
        fault=partial(faults.several, log_to_a_strict_wandb, partial(faults.plant, damage={28})),
    )
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [*range(1, 32), *range(21, 27), *range(33, 41)]
    assert [row["step"] for row in rows if row.get("skipped")] == [29, 30, 31] and rows[-8]["rollbacks"] == 1
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == project.column("step")


def test_a_stored_record_of_spikes_is_read(project):
    project.train(*QUICK, "max_duration=4ba")
    shutil.copy(ROOT / "tests/release/v2/spikes.json", "run/spikes.json")
    assert json.loads(command("status", "run", "--json"))["skipped_steps"] == 3
    project.train(*QUICK, "max_duration=12ba")
    assert project.column("step") == [1, 2, 3, 4, 5, 10, 11, 12] and len(SpikeLog.read(Path("run")).rollbacks) == 1
