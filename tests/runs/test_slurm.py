"""The job scripts, on a real Slurm cluster on loopback."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.experiments.test_sweep import SWEEP, finish_the_first_of
from tests.support import recipe
from tests.support.jobs import processes_in, wait_until
from tests.support.project import BIN, NO_DROPOUT, ROOT, command

LONG_RUN = ["max_duration=250ba", "save_interval=25ba", "eval_interval=100ba", "device_train_microbatch_size=8"]
pytestmark = pytest.mark.slurm


def run(*arguments):
    return subprocess.check_output(list(map(str, arguments)), text=True).strip()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    script, worker = ROOT / "tests/support/local-slurm", int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    short_path = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # a socket's path has a limit
    with short_path as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_BASE_PORT", str(16817 + 10 * worker))
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
        try:
            subprocess.run([script, "up", folder], check=True)
            yield
        finally:
            subprocess.run([script, "down", folder], check=True)


class Submitted:
    def __init__(self, *arguments, nodes=1, script=ROOT / "slurm/train.sbatch", options=()):
        self.id = run("sbatch", "--parsable", f"--nodes={nodes}", "--output=job.out", *options, script, *arguments)

    @property
    def output(self):
        return Path("job.out").read_text() if Path("job.out").exists() else ""

    def field(self, name):
        return run("scontrol", "show", "job", self.id).split(f"{name}=")[1].split()[0]

    def wait_for(self, condition):
        def is_over():
            return not run("squeue", "--noheader", "--jobs", self.id)

        wait_until(lambda: condition() or is_over(), lambda: self.output, patience=300, pause=0.1)
        assert condition(), self.output

    def ended(self, restarts, phrase=""):
        wait_until(lambda: not run("squeue", "--noheader", "--jobs", self.id), lambda: self.output, 300, pause=0.5)
        assert self.field("Restarts") == str(restarts) and phrase in self.output, self.output

    def preempt(self):
        run("sbatch", "--nodelist=n1", "--exclusive", "--output=/dev/null", "--wrap=true")

    def warn_of_the_time_limit(self):
        run("scancel", "--signal=USR1", "--batch", self.id)


def test_one_sbatch_survives_a_time_limit_and_a_dead_node(project):
    project.train(*LONG_RUN, "run_name=unbroken", ranks=2)
    job = Submitted("config.yaml", *LONG_RUN, nodes=2)
    job.wait_for(lambda: project.step() > 5)
    job.warn_of_the_time_limit()
    job.wait_for(lambda: "Requeueing" in job.output)
    stopped_at = project.step()
    assert project.checkpoints()[-1] == stopped_at

    job.wait_for(lambda: project.step() > stopped_at + 5)
    on_second_node = [each for each in processes_in(project.folder) if each.environ().get("SLURMD_NODENAME") == "n2"]
    for process in on_second_node:
        os.kill(process.pid, signal.SIGKILL)
    job.ended(restarts=2, phrase="The run has finished.")

    assert f"Resumed at step {stopped_at}," in job.output and "waiting for rank 1" in job.output
    project.assert_identical("run", "unbroken")
    assert "n2" in Path(f"logs/{job.id}/attempt1/blamed-hosts").read_text()
    assert all(path.stat().st_size for path in project.folder.glob("logs/*/attempt*/rank*.log"))
    assert len(list(project.folder.glob("logs/*/attempt*/rank*.log"))) == 6 and not processes_in(project.folder)


def test_one_sbatch_carries_a_recipe_through_kills_within_and_between_its_stages(project):
    recipe.write(project)
    project.train("save_folder=unbroken", config="recipe.yaml", ranks=2)
    Path("kills.py").write_text(recipe.KILLS)
    job = Submitted("recipe.yaml", "imports=[kills.py]", "callbacks.kills={}", nodes=2)
    job.ended(restarts=2, phrase="The run has finished.")

    attempts = job.output.split("train.sbatch: Attempt")[1:]
    assert [re.findall(r"Stage (\d) of 4", each) for each in attempts] == [["1", "2"], ["2", "3"], ["3", "4"]]
    assert "Resumed at step" in attempts[1] and "This run has already finished" in attempts[2]
    for stage in recipe.STAGES:
        project.assert_identical(f"runs/{stage}", f"unbroken/{stage}")
    recipe.assert_no_document_is_repeated(project)


def test_a_users_own_launch_line_saves_on_scancel_and_one_node_finishes_its_run(project):
    project.train(*LONG_RUN, NO_DROPOUT, "run_name=unbroken", ranks=2)
    Path("own.sbatch").write_text(f"""#!/bin/bash
for node in 0 1; do
  srun --nodes=1 --ntasks=1 --relative=$node composer --nproc 1 --world_size 2 --node_rank $node --base_rank $node \\
    --master_addr 127.0.0.1 --master_port $((20000 + SLURM_JOB_ID + {os.getpid() % 5000})) {ROOT}/train.py "$@" &
done
wait""")
    job = Submitted("config.yaml", *LONG_RUN, NO_DROPOUT, nodes=2, script="own.sbatch")
    job.wait_for(lambda: project.step() > 5)
    run("scancel", job.id)
    job.ended(restarts=0)
    assert project.checkpoints()[-1] == project.step() < 250

    Submitted("config.yaml", *LONG_RUN, NO_DROPOUT).ended(restarts=0, phrase="The run has finished.")
    assert project.column("batch_digest") == project.column("batch_digest", "unbroken")


def test_a_requeued_job_with_load_path_goes_on_from_its_own_checkpoint_and_scancel_ends_it(project):
    project.train("max_duration=4ba")
    job = Submitted("config.yaml", "autoresume=false", "load_path=run/ep0-ba4-rank0.pt", "max_duration=99999ba")
    job.wait_for(lambda: project.step() > 9)
    run("scontrol", "requeue", job.id)  # what preemption does
    job.wait_for(lambda: job.output.count("Resumed at") == 2)
    assert int(job.output.split("Resumed at step ")[2].split(",")[0]) > 9
    assert (
        job.output.split("Resumed at step ")[2].split(",")[0]
        == job.output.split("stopped after step ")[1].split(".")[0]
    )
    run("scancel", job.id)
    job.ended(restarts=1)
    assert job.field("JobState") == "CANCELLED"


def test_a_config_error_is_not_requeued(project):
    job = Submitted("config.yaml", "max_duraton=5ba")
    job.ended(restarts=0, phrase="Did you mean 'max_duration'")
    assert job.field("ExitCode") == "2:0"


def test_restarts_that_save_nothing_are_capped(project, monkeypatch):
    monkeypatch.setenv("FLEXBERT_MAX_RESTARTS", "1")
    job = Submitted("config.yaml", "startup_timeout=0.1")
    job.ended(restarts=1, phrase="2 attempts in a row saved nothing")
    assert job.field("ExitCode") == "5:0"


def test_a_job_array_shares_the_preparation_of_data(project):
    from flexbert.data.storage.dataset import NoStreamingDataset

    for number in range(3):
        Path(f"text{number}.txt").write_text("w5 w6 w7\n" * 999)
    arguments = ["prepare", "text*.txt", "--tokenizer=tokenizer", "--out=made", "--validation=0", "--shard-mb=0.002"]
    job = Submitted(*arguments, script=ROOT / "slurm/data.sbatch", options=["--array=1-2", "--output=task%a.out"])
    job.ended(restarts=0)
    parts = [re.findall(r"Tokenizing part (\d) of 3 took", Path(f"task{task}.out").read_text()) for task in (1, 2)]
    assert parts == [["1", "3"], ["2"]]
    assert len(NoStreamingDataset(project.folder / "made/train")) == 3 * 999


def test_a_sweep_submits_what_is_left_as_an_array_which_writes_the_report(project):
    arguments = [*SWEEP, "seed=1,2", "--slurm", ROOT / "slurm/train.sbatch"]
    assert "sbatch refused the array" in command(*arguments, "--sbatch", "--partition=nowhere", code=2)
    assert not Path("sweep").exists()
    finish_the_first_of("seed=1,2")
    assert "Submitted 1 of 2 runs" in command(*arguments, "--sbatch", "--nodes=1")
    job = Path("sweep/array.job").read_text()
    assert f"scancel {job}" in command(*arguments, code=2)
    wait_until(lambda: not run("squeue", "--noheader", "--jobs", job), "the array", patience=300, pause=0.5)
    (log,) = Path("sweep").glob("slurm-*.out")
    assert log.name == f"slurm-{job}_1.out" and "The run has finished." in log.read_text()
    assert f"{project.metrics('sweep/seed=2')[-1]['metrics/eval/loss']:.4f}" in Path("sweep/report.txt").read_text()
    assert Path("sweep/report.png").exists()


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """For tests of the script alone: puts a shell script on the PATH, and returns a copy of train.sbatch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()

    def write(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
        return shutil.copy(ROOT / "slurm/train.sbatch", tmp_path)

    return write


FINISH = 'touch "$FLEXBERT_ATTEMPT_DIR/exit-0"'


@pytest.mark.parametrize("option", ["--exclusive", "--gres=gpu:1", "--gpus-per-node=fake:2", "--export=PATH"])
def test_the_ranks_get_the_nodes_gpus_and_the_scripts_variables(stand_in, option):
    script = stand_in("composer", f'echo "$1 $2 on $CUDA_VISIBLE_DEVICES of $FLEXBERT_GPUS"; {FINISH}')
    job = Submitted("config.yaml", script=script, options=["--partition=gpu", option])
    job.ended(restarts=0, phrase="The run has finished.")
    assert "--nproc 2 on 0,1 of 2" in job.output


def test_a_task_of_an_array_requeues_only_itself(stand_in):
    # The last task has the array's own id.
    script = stand_in(
        "composer", f"echo $SLURM_ARRAY_TASK_ID >>starts; ((SLURM_ARRAY_TASK_ID <= SLURM_RESTART_COUNT)) && {FINISH}"
    )
    job = Submitted("config.yaml", script=script, options=["--array=0-1"])
    wait_until(lambda: not run("squeue", "--noheader", "--jobs", job.id), lambda: job.output, pause=0.5)
    assert sorted(Path("starts").read_text().split()) == ["0", "1", "1"]


def test_a_scontrol_that_times_out_is_asked_again(stand_in):
    # Every other call fails, so each of the script's questions meets a timeout.
    timed_out = "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1"
    stand_in("scontrol", f'if mkdir busy 2>/dev/null; then {timed_out}; fi; rmdir busy; exec /usr/bin/scontrol "$@"')
    script = stand_in("composer", f"[[ $SLURM_RESTART_COUNT && $MASTER_ADDR == 127.0.0.1 ]] && {FINISH}")
    job = Submitted("config.yaml", script=script)
    wait_until(lambda: "The run has finished." in job.output, lambda: job.output, pause=0.2)
    assert "No answer to 'scontrol requeue" in job.output and "Attempt 1" in job.output


@pytest.mark.parametrize(("nodes", "phrase"), [(1, "Excluding n1,"), (2, "Keeping n1,")])
def test_a_host_that_is_blamed_twice_is_left_out_if_the_job_can_do_without(stand_in, nodes, phrase):
    blame = '[[ $SLURMD_NODENAME == n1 ]] && touch "$FLEXBERT_ATTEMPT_DIR/blamed-rank$SLURM_NODEID"'
    script = stand_in("composer", f"if ((SLURM_RESTART_COUNT < 2)); then {blame}; else {FINISH}; fi")
    job = Submitted("config.yaml", script=script, nodes=nodes, options=["--exclude=g1"])
    job.ended(2, phrase)
    assert job.output.index("Attempt 1 on n") < job.output.index(phrase)
    assert ("Attempt 2 on n2," in job.output, job.field("ExcNodeList")) == (
        (True, "g1,n1") if nodes == 1 else (False, "g1")
    )


# A rank's stand-in. Its first attempt waits for SIGTERM, takes as long to save as the test wants, and records an exit.
SAVES_ON_SIGTERM = """((SLURM_RESTART_COUNT)) && echo >>restarts && exec touch "$FLEXBERT_ATTEMPT_DIR/exit-0"
exec python3 -c '
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("training", flush=True)
signal.sigwait([signal.SIGTERM])
print("saving", flush=True)
while not os.path.exists("saved"):
    time.sleep(0.05)
pathlib.Path(os.environ["FLEXBERT_ATTEMPT_DIR"], "exit-" + os.environ["CODE"]).touch()'"""


def preempt_a_stand_in(stand_in, partition, code):
    script = stand_in("composer", f"export CODE={code}\n{SAVES_ON_SIGTERM}")
    job = Submitted("config.yaml", script=script, options=[f"--partition={partition}"])
    job.wait_for(lambda: "training" in job.output)
    job.preempt()
    job.wait_for(lambda: "saving" in job.output)
    return job


def test_a_job_that_preemption_cancels_is_requeued_before_its_save_ends(stand_in):
    job = preempt_a_stand_in(stand_in, "cancel", code=3)
    job.wait_for(lambda: job.field("Restarts") == "1")
    Path("saved").touch()
    job.ended(restarts=1, phrase="The run has finished.")


def test_scancel_ends_a_job_even_in_its_grace_time(stand_in):
    job = preempt_a_stand_in(stand_in, "grace", code=3)
    time.sleep(2)  # Slurm's times are whole seconds
    run("scancel", job.id)
    Path("saved").touch()
    job.ended(restarts=0, phrase="cancelled")


def test_a_run_that_is_paused_in_its_grace_time_stays_so_if_slurm_requeues_it(stand_in):
    job = preempt_a_stand_in(stand_in, "requeue", code=4)
    Path("saved").touch()
    job.wait_for(lambda: "was paused" in job.output)
    wait_until(lambda: job.field("JobState") not in ("RUNNING", "COMPLETING"), "the job to end", pause=0.2)
    if job.field("Restarts") == "0":  # Slurm does this itself since 24.05
        run("scontrol", "requeue", job.id)
    job.ended(restarts=1, phrase="again after its end. The run was paused")
    assert job.field("ExitCode") == "4:0" and not Path("restarts").exists()


def test_in_a_grace_time_the_ranks_save_and_the_launcher_leaves_them_alone(project):
    job = Submitted("config.yaml", "max_duration=99999ba", "save_interval=9999ba", options=["--partition=grace"])
    job.wait_for(lambda: project.step() > 2)
    job.preempt()
    job.wait_for(lambda: job.field("Restarts") == "1")
    run("scancel", job.id)
    assert "Asked to stop (SIGTERM)" in job.output and project.checkpoints()[-1] == project.step()
    assert "Killing training processes" not in job.output  # which the launcher says as its 30 s begin
