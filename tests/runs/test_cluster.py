"""What a long run meets on a real cluster: slow disks and ranks, missing GPUs, a shared home and a busy hub."""

import hashlib
import json
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from flexbert.checkpoint.saver import Saver, snapshot
from flexbert.system.progress import activity
from flexbert.training import monitors
from flexbert.training.reporting import Reporter
from tests.support import faults, jobs
from tests.support.jobs import free_port, wait_until
from tests.support.project import CONFIG, Project, command
from tests.support.soak import ENDINGS, soak

QUICK = ["eval_interval=0", "train_loader.num_workers=0", "device_train_microbatch_size=8"]
ONE_SAVE = [*QUICK, "save_interval=1000ba", "max_duration=1000000ba"]


def save_when_released(fails=False):
    save = torch.save

    def held(content, file):
        wait_until(Path("released").exists, "the test")
        if fails:
            raise OSError(5, "Input/output error")
        save(content, file)

    torch.save = held


def save_now(trainer):
    trainer.save()


def release_the_write(trainer):
    Path("released").touch()
    wait_until(lambda: not activity.writing and trainer.saver.error, "the write to fail")


def test_steps_go_on_during_a_save_which_holds_its_own_step_and_a_stop_waits_for_it(project):
    fault = partial(faults.several, save_when_released, partial(faults.before_step, 5, save_now))
    job = project.start(*ONE_SAVE, "scheduler.t_decay=0dur", fault=fault).wait_for(lambda: project.step() > 12)
    Path("run/STOP").touch()
    job.wait_for(lambda: job.log.count("Saving run") >= 3)
    assert job.running and not project.checkpoints()
    Path("released").touch()
    job.failed(4)
    assert project.checkpoints() == [4, project.step()]
    project.train(*QUICK, "scheduler.t_decay=0dur", "max_duration=4ba", "run_name=short")
    early, short = (torch.load(f"{run}/ep0-ba4-rank0.pt", weights_only=False)["state"] for run in ("run", "short"))
    torch.testing.assert_close(early["model"], short["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        *(next(iter(each["optimizers"].values()))["state"] for each in (early, short)), rtol=0, atol=0
    )


def test_a_copy_needs_no_memory_but_what_was_reserved(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer, saver = torch.optim.AdamW(model.parameters()), Saver(None)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    saver.reserve(optimizer)
    saver.close()
    monkeypatch.setattr(saver.buffers, "lender", partial(saver.buffers.lender, make=None))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    torch.testing.assert_close(snapshot(state, saver.buffers), state, rtol=0, atol=0)


def test_a_failed_write_ends_every_rank_within_a_step(project):
    hooks = partial(faults.before_step, 5, save_now), partial(faults.before_step, 9, release_the_write, on_rank=0)
    job = project.start(*ONE_SAVE, ranks=2, fault=partial(faults.several, partial(save_when_released, True), *hooks))
    job.failed(1, "Cannot save run/ep0-ba4-rank0.pt: Input/output error")
    assert project.step() == 8 and not project.checkpoints()


def test_a_hung_write_is_a_stall_although_steps_go_on(project):
    fault = partial(faults.several, faults.hang_in_save, partial(faults.before_step, 5, save_now))
    job = project.start(*ONE_SAVE, "save_interval=0ba", "save_timeout=2", fault=fault)
    job.failed(5, "saving run/ep0-ba4-rank0.pt made no progress", "save_timeout")


def test_a_job_whose_folder_was_taken_over_saves_nothing(project):
    fault = partial(faults.before_step, 3, lose_the_lock)
    project.start(*QUICK, fault=fault).failed(2, "Another job has taken over run")
    assert not project.checkpoints()


def lose_the_lock(trainer):
    shutil.rmtree("run/.lock.held")


def slow_callbacks(seconds, on_rank):
    after_step = Reporter.after_step
    if faults.rank() == on_rank:
        Reporter.after_step = lambda *given: time.sleep(seconds) or after_step(*given)


@pytest.mark.parametrize("slow", [faults.slow_forward, slow_callbacks])
def test_a_slow_rank_is_named_in_the_log_and_the_status_and_blamed(project, tmp_path, slow):
    fault, attempt = partial(slow, 0.1, on_rank=1), {"FLEXBERT_ATTEMPT_DIR": tmp_path}
    log = project.train(*QUICK, "max_duration=27ba", "save_interval=0ba", ranks=2, fault=fault, env=attempt).log
    named = f"rank 1 on {os.uname().nodename}, at "
    assert f"A slow rank: {named}" in log and f"Slow: {named}" in command("status", "run")
    assert [path.name for path in tmp_path.glob("blamed-*")] == ["blamed-rank1"]


@pytest.mark.parametrize(
    ("steps", "factor", "tokens", "named"),
    [(range(40), 1.5, 1, True), (range(40), 1.2, 1, False), ([20], 500, 1, False), (range(40), 2, 2, False)],
    ids=["slow", "a little slow", "one hiccup", "more work"],
)
def test_which_of_64_ranks_count_as_slow(monkeypatch, steps, factor, tokens, named):
    monkeypatch.setattr(monitors, "gather", lambda host: [f"node{rank // 8}" for rank in range(64)])
    monkeypatch.setattr(activity, "slow_ranks", [])
    watch, chance, node = monitors.SlowRanks(), np.random.default_rng(0), np.arange(64) // 8 == 3
    for step in range(40):
        seconds = chance.normal(1, 0.03, 64) * np.where(node & (step in steps), factor, 1)
        watch.add(seconds.tolist(), np.where(node, tokens, 1).tolist(), 3 * seconds.max())
    assert [text.split(",")[0] for text in activity.slow_ranks] == [f"rank {n} on node3" for n in range(24, 32)] * named
    for _ in range(24):
        watch.add([1] * 64, [1] * 64, 3)
    assert not activity.slow_ranks


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_job_that_has_gpus_refuses_the_cpu(project, tmp_path):
    job = {"FLEXBERT_GPUS": 8, "FLEXBERT_ATTEMPT_DIR": tmp_path}
    project.start("device=null", env=job).failed(2, "This job has 8 GPUs", "set device: cpu")
    project.start("device=null", env=job | {"SLURM_RESTART_COUNT": 1}).failed(1, "Check the node's driver")
    assert (tmp_path / "blamed-rank0").exists()
    project.train("max_duration=1ba", env=job)


def show_caches(trainer):
    import triton.knobs
    from torch._inductor.runtime.runtime_utils import cache_dir

    Path(f"caches{faults.rank()}").write_text(f"{triton.knobs.cache.dir} {cache_dir()}")


def test_each_rank_compiles_into_caches_of_its_own_outside_the_home(project, tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    pytest.importorskip("triton.knobs")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as importing torch's compiler leaves it
    fault = partial(faults.before_step, 1, show_caches)
    project.train(*QUICK, "max_duration=1ba", ranks=2, fault=fault, env={"HOME": tmp_path / "home"})
    folders = [each for rank in range(2) for each in Path(f"caches{rank}").read_text().split()]
    assert len(set(folders)) == 4 and not any("/home/" in each for each in folders)


class Hub(BaseHTTPRequestHandler):
    """Serves the project's tokenizer as any model, or answers 429."""

    def do_GET(self):
        self.server.requests += 1
        file = self.server.folder / self.path.rpartition("/")[2]
        status, body = (200, file.read_bytes()) if file.is_file() else (404, b"")
        if "/api/" in self.path:
            status, body = (
                200,
                b"[]"
                if "/tree/" in self.path
                else json.dumps({"id": "our/model", "sha": "1" * 40, "tags": []}).encode(),
            )
        self.send_response(429 if self.server.is_busy else status)
        headers = {"X-Repo-Commit": "1" * 40, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *unused):
        pass


def train_by_the_hub(folder, port):
    import tests.support.preload  # noqa: F401

    jobs.context = multiprocessing.get_context("fork")  # this process has done the imports already
    project = Project(folder)
    (folder / "config.yaml").write_text(CONFIG.replace("    num_hidden_layers: 2\n", ""))
    (folder / "tokenizer/config.json").write_text('{"num_hidden_layers": 2, "model_type": "bert"}')
    named = ["model.tokenizer_name=our/tokenizer", "model.pretrained_model_name=our/sizes", "max_duration=1ba"]
    with ThreadingHTTPServer(("127.0.0.1", port), Hub) as hub:
        hub.folder, hub.is_busy = folder / "tokenizer", False
        threading.Thread(target=hub.serve_forever, daemon=True).start()

        def requests_of(*settings, ranks=1, forgets="hub"):
            hub.requests = 0
            shutil.rmtree(folder / forgets, ignore_errors=True)
            project.train(*QUICK, *named, *settings, ranks=ranks)
            return hub.requests

        assert requests_of("run_name=one") == requests_of("run_name=three", ranks=3) > 0
        assert requests_of("run_name=three", "max_duration=2ba") > 0  # a new node has the sizes to ask for
        hub.is_busy = True
        assert requests_of("run_name=three", "max_duration=3ba", forgets="hub/hub/models--our--tokenizer") == 0
        sizes = "model.model_config.num_hidden_layers=2"
        assert requests_of("load_path=three", "reset_time=true", sizes) == 0


def test_a_node_asks_the_hub_once_and_a_restart_outlives_its_429s(tmp_path, monkeypatch):
    """In a new process, since huggingface_hub reads its address when it is imported."""
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{(port := free_port())}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(train_by_the_hub, tmp_path, port).result()


def test_a_short_soak(project):
    seen, _, _ = soak(project, 1, limit=2, endings=dict.fromkeys(ENDINGS, 1))
    assert seen.total() >= len(ENDINGS)
