"""No tracker can end or hold a run that has begun. The clients are real, and their servers are on loopback."""

import json
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flexbert
from flexbert.errors import UserError
from flexbert.training import trackers
from tests.support.jobs import wait_until
from tests.support.server import serve

QUICK = ["config.yaml", "train_loader.num_workers=0", "eval_interval=0"]


class MLflowServer:
    """Enough of MLflow's REST API for one run."""

    def __init__(self):
        self.status, self.requests, self.refused = 200, [], 0
        self.awake = threading.Event()
        self.awake.set()

    def __call__(self, request):
        self.awake.wait()
        if self.status != 200:
            self.refused += 1
            return self.status, b"No."
        self.requests.append(json.loads(request.body or "{}"))
        return 200, {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32}}}

    def steps(self, name):
        return [int(row["step"]) for each in self.requests for row in each.get("metrics", []) if row["key"] == name]


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    server = MLflowServer()
    with serve(server) as url:
        server.setting = f"loggers.mlflow.tracking_uri={url.replace('//', '//ann:hunter2hunter2@')}"
        yield server
        server.awake.set()


def test_the_steps_of_an_outage_arrive_after_it(project, mlflow):
    class Outage(flexbert.Callback):
        def after_step(self, run):
            run.metrics["data/c++/loss"] = 1.0
            if run.step == 4:
                wait_until(lambda: mlflow.refused, "a request to fail")
            mlflow.status = 503 if run.step in (2, 3) else 200

    flexbert.train(*QUICK, mlflow.setting, "max_duration=5ba", callbacks=[Outage()])
    assert mlflow.steps("loss") == mlflow.steps("data/c_2b_2b/loss") == [1, 2, 3, 4, 5]
    assert mlflow.requests[-1]["status"] == "FINISHED" and "hunter2" not in str(mlflow.requests)


def test_only_a_mistake_before_the_first_step_stops_a_run(project, mlflow, monkeypatch):
    mlflow.status = 401
    with pytest.raises(UserError, match=r"MLflow did not start.*tracking_uri"):
        flexbert.train(*QUICK, mlflow.setting)
    for steps, mlflow.status in enumerate([503, 503, 401], start=1):
        assert flexbert.train(*QUICK, mlflow.setting, f"max_duration={steps}ba").step == steps
    mlflow.awake.clear()
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2)
    assert flexbert.train(*QUICK, mlflow.setting, "max_duration=4ba").step == 4


@given(st.text(st.sampled_from("a./+ é#_:\n"), min_size=1))
def test_mlflow_accepts_every_name_that_we_send(name):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(trackers.mlflow_name(name))


def test_wandb_gets_a_new_run_for_a_deleted_one_and_learns_of_a_crash(project, monkeypatch):
    import wandb

    class Crash(flexbert.Callback):
        def after_step(self, run):
            raise RuntimeError("a crash")

    def init(id, **arguments):
        if id == "deleted-id":
            raise wandb.errors.CommError(f"run {id} was previously created and deleted; try a new run id")
        config, ignore = SimpleNamespace(update=lambda *_, **__: None), lambda *_, **__: None
        finish = lambda exit_code: ends.append((id, exit_code))  # noqa: E731
        return SimpleNamespace(config=config, define_metric=ignore, log=ignore, step=0, finish=finish)

    ends = []
    monkeypatch.setattr(wandb, "init", init)
    flexbert.train(*QUICK, "max_duration=1ba")
    (project.folder / "run" / trackers.WANDB_ID_NAME).write_text("deleted-id")
    flexbert.train(*QUICK, "loggers.wandb={}", "max_duration=2ba")
    with pytest.raises(RuntimeError, match="a crash"):
        flexbert.train(*QUICK, "loggers.wandb={}", callbacks=[Crash()])
    new_id = (project.folder / "run" / trackers.WANDB_ID_NAME).read_text()
    assert ends == [(new_id, 0), (new_id, 1)]
