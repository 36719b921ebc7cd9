"""What a step costs besides its arithmetic, and the loop as a GPU runs it: read late, and in 16 bits."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from flexbert.checkpoint.format import open_checkpoint
from flexbert.checkpoint.start import Start
from flexbert.training.step import QueuedStep
from flexbert.training.trainer import Trainer
from tests.support import faults
from tests.support.project import NO_DROPOUT, SHORT_RUN

READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "cpu", "nonzero"}
QUIET = ["max_duration=5ba", "save_interval=0", "eval_interval=0", "train_loader.batch_size_warmup_tokens=null"]


def trace_the_steps():
    """Writes each step's collectives, and which step's numbers the host read during it."""
    train_step, read, events = Trainer.train_step, QueuedStep.read, []

    class Reads(TorchFunctionMode):
        """What a GPU would hold is what follows from the weights. `QueuedStep` alone copies such things to the host."""

        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            given = torch.utils._pytree.tree_leaves((arguments, options))
            if any(isinstance(each, torch.nn.Parameter) or hasattr(each, "on_device") for each in given):
                is_for_a_cpu = "/kernels/" in sys._getframe(1).f_code.co_filename  # tests/kernels checks a GPU's
                if function.__name__ in READS and not is_for_a_cpu:
                    events.append(f"waited in {function.__name__}")
                to_host = function.__name__ == "to" and "cpu" in given
                changed = given[:1] if function.__name__ == "__setitem__" else []
                for each in filter(torch.is_tensor, [*torch.utils._pytree.tree_leaves(result), *changed]):
                    each.on_device = True
                if to_host:
                    return result.clone()
            return result

    def traced_step(self, batch):
        events.clear()
        count = torch.distributed.group.WORLD._get_sequence_number_for_group  # DDP's own collectives move it too
        before = count()
        with Reads():
            train_step(self, batch)
        collectives = count() - before
        print("TRACE", json.dumps([batch.step, len(batch.samples), collectives, events]), flush=True)

    def traced_read(self):
        events.append(f"read step {self.batch.step}")
        return read(self)

    Trainer.train_step, QueuedStep.read = traced_step, traced_read


@pytest.mark.parametrize(("optimizer", "dtype"), [("decoupled_stableadamw", torch.float32), ("adamw", torch.float16)])
def test_a_step_has_two_collectives_and_the_host_waits_only_for_the_step_before(project, optimizer, dtype):
    settings = [*QUIET, f"optimizer.name={optimizer}", "device_train_microbatch_size=1", "algorithms.ema={}"]
    settings += ["algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 1}"]
    job = project.train(*settings, ranks=2, fault=partial(faults.as_on_a_gpu, dtype, trace_the_steps))
    for log in job.logs:
        steps = [json.loads(line[6:]) for line in log.splitlines() if line.startswith("TRACE")]
        assert len(steps) == 5
        for step, microbatches, collectives, events in steps[1:-1]:  # the last step also checks the weights
            assert microbatches > 2 and collectives == 2  # one bucket of gradients, and the metrics
            assert events == [f"read step {step - 1}"]


def test_reading_late_changes_nothing(project, unbroken):
    project.train(*SHORT_RUN, ranks=2, fault=faults.as_on_a_gpu)
    project.assert_identical("run", unbroken)
    assert project.checkpoints() == [4, 8, 12]


def test_read_late_a_bad_step_still_leaves_the_weights_alone(project):
    fault = partial(faults.before_step, 6, poison_and_check_next)
    project.start(fault=partial(faults.as_on_a_gpu, then=fault)).failed(6, "not finite at step 6", "unchanged")
    assert project.step() == 5


def poison_and_check_next(trainer):
    before = [parameter.clone() for parameter in trainer.run.model.parameters()]
    faults.poison_a_gradient(trainer)

    def compare(_):
        torch.testing.assert_close(list(trainer.run.model.parameters()), before, rtol=0, atol=0)
        print("The weights are unchanged.", flush=True)

    faults.before_step(7, compare)


def test_read_late_a_stop_saves_within_two_steps(project, unbroken):
    fault = partial(faults.as_on_a_gpu, then=partial(faults.before_step, 5, faults.wait_for_stop))
    job = project.start(*SHORT_RUN, ranks=2, fault=fault).wait_for((project.folder / "waiting").exists)
    for name in ("run/STOP", "requested"):
        (project.folder / name).touch()
    job.failed(4, "stopped after step 6")
    project.train(*SHORT_RUN, ranks=2)
    project.assert_identical("run", unbroken)


def overflow_at_step_3():
    faults.before_step(3, lambda trainer: trainer.state.loss_scale.value.fill_(2.0**30))


def test_fp16_passes_over_overflows_and_resumes_with_its_scale(project):
    fault = partial(faults.as_on_a_gpu, torch.float16, overflow_at_step_3)
    settings = [NO_DROPOUT, "max_duration=24ba", "scheduler.t_decay=0ba"]
    project.train(*settings, "run_name=unbroken", fault=fault)
    project.train(*settings, "max_duration=5ba", fault=fault)
    state = open_checkpoint(project.folder / "run").state
    assert state["scaler"]["ClosureGradScaler"]["scale"] == 2**27
    assert state["optimizers"]["StableAdamW"]["param_groups"][0]["step"] == 2
    project.train(*settings, fault=fault)
    project.assert_identical("run", "unbroken")
    assert open_checkpoint(project.folder / "run").state["optimizers"]["StableAdamW"]["param_groups"][0]["step"] > 5


def go_back_once():
    train_step = Trainer.train_step

    def intercepted(self, batch):
        if batch.step == 7:
            Trainer.train_step = train_step
            self.restore(Start(Path("run/ep0-ba4-rank0.pt"), resumes_itself=True))
            batch = next(self.loader)
        train_step(self, batch)

    Trainer.train_step = intercepted


def test_a_restore_in_mid_run_is_exact(project, unbroken):
    job = project.train(*SHORT_RUN, ranks=2, fault=partial(faults.as_on_a_gpu, then=go_back_once))
    assert "Resumed at step 4" in job.log
    project.assert_identical("run", unbroken)


STOCK_COMPOSER = """
import sys, torch, optimi, flexbert
assert flexbert.train("config.yaml", "max_duration=4ba").step == 4 and "composer" not in sys.modules

import composer
class Wrapped(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.model = flexbert.FlexBertForMaskedLM(flexbert.load_model("run").config)
    def forward(self, batch): return self.model(batch, labels=batch)
    def loss(self, outputs, batch): return outputs.loss.clone()

model = Wrapped()
groups = [{"params": [each for each in model.parameters() if each.ndim == rank]} for rank in (1, 2)]
optimizer = optimi.StableAdamW(groups, lr=1.0, triton=False)
trainer = composer.Trainer(model=model, optimizers=optimizer, load_path="run/ep0-ba4-rank0.pt", device="cpu")
assert trainer.state.timestamp.batch.value == 4
torch.testing.assert_close(model.model.state_dict(), flexbert.load_model("run").state_dict(), rtol=0, atol=0)
stored = torch.load("run/ep0-ba4-rank0.pt", weights_only=False)["state"]["optimizers"]["StableAdamW"]["state"]
moment = optimizer.state[model.model.head.dense.weight]["exp_avg"]
assert torch.equal(moment, stored["model.head.dense.weight"]["exp_avg"])
loader = torch.utils.data.DataLoader([torch.arange(5, 30)] * 99)
trainer.fit(train_dataloader=loader, duration="1ba", spin_dataloaders=False)
assert optimizer.param_groups[1]["step"] == 5 and optimizer.param_groups[1]["beta2"] == 0.98
"""


def test_a_run_does_not_import_composer_and_stock_composer_goes_on_from_its_checkpoint(project):
    subprocess.run([sys.executable, "-c", STOCK_COMPOSER], check=True)
