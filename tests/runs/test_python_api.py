"""`flexbert.train`, and plug-ins."""

import collections
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import flexbert
from flexbert import registry
from flexbert.checkpoint.format import open_checkpoint
from flexbert.errors import FlexBertError, UserError
from flexbert.watch.stop import SIGNALS
from tests.support import faults
from tests.support.jobs import wait_until
from tests.support.project import CONFIG, ROOT, command

EXAMPLES = [ROOT / "examples" / f"{name}.py" for name in ("optimizer", "objective", "callback")]
WITH_EXAMPLES = [f"imports=[{', '.join(map(str, EXAMPLES))}]", "optimizer=null", "optimizer={name: lion, lr: 1e-3}"]
WITH_EXAMPLES += ["objective={name: replaced_tokens, rate: 0.2}", "callbacks.smoothed_loss.memory=0.5"]


class Recorder(flexbert.Callback):
    def __init__(self):
        self.events, self.weights = [], {}

    def on_start(self, run):
        self.events.append(("start", run.step))

    def after_step(self, run):
        self.events.append(("step", run.step))
        self.weights[run.step] = run.model.head.dense.weight.detach().clone()

    def after_eval(self, run):
        self.events.append(("eval", run.step, "metrics/eval/loss" in run.metrics))

    def after_save(self, run):
        self.events.append(("save", open_checkpoint(run.folder).step))

    def on_end(self, run):
        self.events.append(("end", run.step))

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def test_train_takes_a_path_or_a_dict_and_leaves_the_process_as_it_was(project):
    handlers, children = [signal.getsignal(each) for each in SIGNALS], multiprocessing.active_children()
    run = flexbert.train("config.yaml", "max_duration=6ba")
    assert (run.step, run.tokens, run.folder) == (6, project.column("tokens")[-1], Path("run"))
    assert project.metrics()[-1].items() <= run.metrics.items() and not run.model.training
    torch.testing.assert_close(run.model.state_dict(), project.weights(), rtol=0, atol=0)
    assert handlers == [signal.getsignal(each) for each in SIGNALS]
    assert set(multiprocessing.active_children()) <= set(children)
    assert "watchdog" not in [thread.name for thread in threading.enumerate()]

    content = yaml.safe_load(CONFIG) | {"save_folder": Path("other"), "max_duration": "6ba"}
    ThreadPoolExecutor().submit(flexbert.train, content).result()
    project.assert_identical("run", "other")

    finished = flexbert.train(content)
    assert (finished.step, finished.metrics["loss"]) == (6, run.metrics["loss"])
    torch.testing.assert_close(finished.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    assert command("status", "other").startswith("finished")


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_errors_are_raised_and_the_run_can_go_on(project, error):
    class Failing(Recorder):
        def after_step(self, run):
            if run.step == 6:
                raise error

    with pytest.raises(UserError, match="Did you mean"):
        flexbert.train("config.yaml", "max_duraton=3ba")
    with pytest.raises(error):
        flexbert.train("config.yaml", callbacks=[failing := Failing()])
    assert failing.events[-1] == ("end", 6)
    assert flexbert.train("config.yaml", "max_duration=7ba").step == 7 and project.column("step") == list(range(1, 8))


def test_a_stall_is_a_warning(project, caplog):
    class Stalling(flexbert.Callback):
        def after_step(self, run):
            wait_until(lambda: "No progress" in caplog.text, "the warning", patience=30)

    assert flexbert.train("config.yaml", "max_duration=1ba", "stall_timeout=0.5", callbacks=[Stalling()]).step == 1


@pytest.mark.parametrize("reads_late", [False, True])
def test_a_callback_sees_each_event_and_each_steps_own_weights(project, monkeypatch, reads_late):
    fit = faults.Trainer.fit
    monkeypatch.setattr(faults.Trainer, "fit", lambda self, eval_first: fit(_with(self, reads_late), eval_first))
    flexbert.train("config.yaml", "max_duration=3ba", "save_interval=1ba", "scheduler.t_decay=0ba", "run_name=each")
    settings = ["config.yaml", "scheduler.t_decay=0ba"]
    flexbert.train(*settings, "max_duration=3ba", "eval_first=true", callbacks=[first := Recorder()])
    steps = [("step", 1), ("step", 2), ("step", 3)]
    assert first.events == [("start", 0), ("eval", 0, True), *steps, ("eval", 3, True), ("save", 3), ("end", 3)]
    for step, weight in first.weights.items():
        assert torch.equal(weight, open_checkpoint(Path(f"each/ep0-ba{step}-rank0.pt")).weights["head.dense.weight"])

    flexbert.train(*settings, "max_duration=4ba", callbacks=[second := Recorder()])
    assert second.events[:8] == [*first.events[:6], ("start", 3), ("step", 4)]


def _with(trainer, reads_late):
    trainer.reads_late = reads_late
    return trainer


@pytest.mark.parametrize("sharding", ["fsdp_config=null", "fsdp_config={}"])
def test_the_examples_learn_and_resume_exactly_on_two_ranks(project, sharding):
    assert all(len(path.read_text().splitlines()) < 40 for path in EXAMPLES)
    settings = [*WITH_EXAMPLES, sharding, "max_duration=12ba", "optimizer.groups.head.lr=1e-2"]
    project.train(*settings, "run_name=unbroken", ranks=2)
    job = project.start(*settings, ranks=2, fault=partial(faults.die_in_save, 8))
    job.wait_for(lambda: job.codes[0] is not None).kill()
    assert "Resumed at step 4" in project.train(*settings, ranks=2).log
    project.assert_identical("run", "unbroken")
    assert project.column("smoothed_loss") == project.column("smoothed_loss", "unbroken")
    assert project.metrics()[-1]["metrics/eval/accuracy"] > 0.7 and project.column("loss")[-1] < 0.6
    assert flexbert.load_model("run") and not any(registry.PLUG_INS.values())  # opening it imported nothing


@pytest.mark.parametrize(("ranks", "last"), [(1, 1), (2, 2)])
def test_a_callback_stops_a_run_that_can_go_on(project, ranks, last):
    job = project.train(*WITH_EXAMPLES, "callbacks.smoothed_loss.stop_below=9", ranks=ranks)
    assert f"A callback stopped the run at step {last}" in job.log and project.checkpoints() == [last]
    assert f"Resumed at step {last}" in project.train(*WITH_EXAMPLES, "max_duration=3ba").log


def test_a_scheduler_and_a_logger_have_state_and_a_users_name_wins(project):
    @flexbert.register("scheduler", "cosine_with_warmup")
    class Halving:
        def __init__(self, first: float):
            self.share = 2 * first

        def __call__(self, clock):
            self.share /= 2
            return self.share

        def state_dict(self):
            return {"share": self.share}

        def load_state_dict(self, state):
            self.share = state["share"]

    @flexbert.register("logger", "scores")
    class Scores(flexbert.Callback):
        def after_step(self, run):
            seen.append((run.step, run.metrics["lr"], "metrics/eval/loss" in run.metrics))

    seen, settings = [], ["scheduler=null", "scheduler={name: cosine_with_warmup, first: 1}", "loggers.scores=null"]
    for end in (2, 3):
        flexbert.train("config.yaml", *settings, f"max_duration={end}ba")
    assert seen == [(1, 3e-3, False), (2, 1.5e-3, True), (3, 7.5e-4, True)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.name=sdg"], "Unknown optimizer 'sdg'.*`imports`"),
        (["optimizer=null", "optimizer={name: sgd}"], "lr: This key is required"),
        (["optimizer=null", "optimizer={name: sgd, lr: 1, momentun: 1}"], "Did you mean 'momentum'"),
        (["optimizer=null", "optimizer={name: sgd, lr: fast}"], "lr: Input should be a valid number"),
        (["callbacks.qeue={}"], "Did you mean 'queue'"),
        (["callbacks.speed_moniter={}"], "Did you mean 'speed_monitor'"),
        (["loggers.wandb.projct=x"], "Did you mean 'project'"),
        (["callbacks.queue.size=1"], "Unknown key 'size'"),
        (["callbacks.queue={}"], "cannot hold state.callback queue.seen, which is a deque"),
        (["optimizer.nesterov=true"], "Unknown key 'nesterov'"),
        (["imports=[no_such_module]"], "Cannot import no_such_module"),
        (["imports=nothing.py"], "There is no file nothing.py"),
        (["objective.name=supervised"], "go together"),
    ],
)
def test_a_mistake_with_a_plug_in_is_named_before_the_first_step(project, overrides, message):
    @flexbert.register("optimizer", "sgd")
    def sgd(model, lr: float, momentum=0.9):
        return torch.optim.SGD(model.parameters(), lr, momentum)

    @flexbert.register("callback", "queue")
    class Queue(flexbert.Callback):
        def state_dict(self):
            return {"seen": collections.deque()}

    with pytest.raises(FlexBertError, match=message):
        flexbert.train("config.yaml", *overrides)
    assert project.step() == 0


def test_imports_finds_a_module_beside_the_config_and_a_file_of_any_name(project):
    (project.folder / "sub").mkdir()
    for name in ("my_plug_in", "json"):
        source = f"import flexbert\n@flexbert.register('callback', '{name}')\nclass Mine(flexbert.Callback):\n"
        source += f"    def after_step(self, run): run.metrics['{name}'] = flexbert.__name__.count('e')"
        Path(f"sub/{name}.py").write_text(source)
    Path("sub/c.yaml").write_text("extends: ../config.yaml\nimports: [my_plug_in, json.py]\n")
    run = flexbert.train("sub/c.yaml", "callbacks={my_plug_in: , json: }", "max_duration=1ba")
    assert run.metrics["my_plug_in"] == run.metrics["json"] == 2


def test_mlflow_sees_one_run_across_restarts(project):
    import mlflow

    uri = f"sqlite:///{project.folder}/mlflow.db"
    for end in (4, 6):
        flexbert.train("config.yaml", f"loggers.mlflow.tracking_uri={uri}", f"max_duration={end}ba")
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("flexbert").experiment_id])
    losses = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss"))
    assert losses == list(enumerate(project.column("loss"), start=1))
    assert (run.info.status, run.info.run_name, run.data.params["seed"]) == ("FINISHED", "run", "17")
