"""The job runner of `sweep` and `evaluate`: many training runs, on this machine's free GPUs or as a Slurm array."""

import logging
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from flexbert.errors import ExitCode, UserError
from flexbert.system.files import is_writable, write_files
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

ARRAY_ID_NAME = "array.job"
_BUSY_MEGABYTES = 1000
_MESSAGE_CHARACTERS = 400


@dataclass(eq=False)
class Job:
    """One training run, in a process of its own."""

    folder: Path  # its save_folder, which also gets log.txt
    arguments: list[str]  # of train.py: a config file, then overrides
    after: "Job | None" = None  # must succeed first, if it is among the jobs to run
    on_success: Callable[[], None] | None = None


def run_jobs(jobs: list[Job], title: str, devices: int = 1) -> dict[Job, str]:
    """Run jobs side by side on the free GPUs, or in turn on the CPU. One that fails does not stop the others.

    Args:
        jobs: The jobs, each listed later than the one that it comes `after`.
        title: The name of the progress bar.
        devices: The number of ranks of each job.

    Returns:
        The error message of each job that failed.
    """
    if not jobs:
        return {}
    gpus = free_gpus()
    if 0 < len(gpus) < devices:
        raise UserError(f"Each run is to have {devices} GPUs, and {len(gpus)} are free. Lower --devices.")
    slots: queue.Queue[list[str]] = queue.Queue()
    for first in range(0, max(1, len(gpus) - devices + 1), devices):
        slots.put(gpus[first : first + devices])
    make_folders(jobs)
    errors: dict[Job, Future[str | None]] = {}

    def run(job: Job) -> str | None:
        """Train one job on a free set of GPUs, after the job that it depends on. Return its error message, or None."""
        if job.after in errors and errors[job.after].result():
            return f"{job.folder} did not run, because it starts from {job.after.folder}, which failed."
        slot = slots.get()
        try:
            return _train(job, slot, devices)
        finally:
            slots.put(slot)

    with phase(title, len(jobs), "runs") as progress, ThreadPoolExecutor(slots.qsize()) as pool:
        try:
            for job in jobs:
                errors[job] = pool.submit(run, job)
                errors[job].add_done_callback(lambda _: progress.advance())
            messages = {job: error.result() for job, error in errors.items()}
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more
    return {job: message for job, message in messages.items() if message}


def _train(job: Job, gpus: list[str], ranks: int) -> str | None:
    """Run the job as a subprocess with its output in log.txt. Return its error message, or None if it succeeds."""
    # Whatever launched this process, the job is not one of its ranks.
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    launcher = ["-m", "composer", "--nproc", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "flexbert.main", *job.arguments]
    path = job.folder / "log.txt"
    log.info(f"Training {job.folder}, with its log in {path.name}")
    with path.open("a") as output:
        earlier_bytes = output.tell()
        code = subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if code == ExitCode.FINISHED:
        if job.on_success:
            job.on_success()
        return None
    printed = path.read_bytes()[earlier_bytes:].decode(errors="replace").strip()
    _, found, error = printed.rpartition("error: ")
    ending = error if found else printed.rpartition("\n")[2]
    return f"Exit code {code}, and {path} ends: {ending[:_MESSAGE_CHARACTERS]}"


def make_folders(jobs: list[Job]) -> None:
    for job in jobs:
        if not is_writable(job.folder):
            raise UserError(f"Cannot write to {job.folder}. Choose another --out.")


def free_gpus() -> list[str]:
    """Return the UUIDs of the visible GPUs with under 1,000 MB in use; `[]` without GPUs. Raise if all are busy."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        gpus = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    except (OSError, subprocess.CalledProcessError):
        log.info("There is no GPU, so the runs take turns on the CPU.")
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    allowed = [gpu for gpu in gpus if visible is None or set(gpu[:2]) & set(visible.split(","))]
    free = [uuid for _, uuid, used in allowed if not used.isdigit() or int(used) < _BUSY_MEGABYTES]
    if allowed and not free:
        raise UserError("Every GPU is in use. Wait for one, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
    return free


def submit_array(jobs: dict[int, Job], out: Path, script: Path, options: str) -> str:
    """Submit jobs as one Slurm array, and return its id. Each task that finishes or diverges rewrites the report.

    Args:
        jobs: The jobs, by their index in the array.
        out: The folder that holds the jobs' folders. It gets the array's script, its logs and the report.
        script: The user's train.sbatch.
        options: Further options for sbatch, as they would be typed.
    """
    try:
        header, body = _split_header(script.read_text("utf-8"))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {script} ({error}). Name the train.sbatch that `flexbert init` writes.") from None
    python = Path(sys.executable)
    report = shlex.join([str(python), "-m", "flexbert.cli", "report", "--", str(out)])
    table = shlex.quote(str(out / "report.txt"))
    lines = [
        "# ---- Added by `flexbert sweep`. Each task that finishes or diverges makes the report again.",
        "case $SLURM_ARRAY_TASK_ID in",
        *(f"  {index}) set -- {shlex.join(job.arguments)} ;;" for index, job in jobs.items()),
        "esac",
        f"PATH={shlex.quote(str(python.parent))}:$PATH",
        f"report() {{ [[ $? == [06] ]] && {report} >{table}.$SLURM_JOB_ID 2>&1 && mv {table}.$SLURM_JOB_ID {table}; }}",
        "trap report EXIT",
        "# ---- End of the addition.",
    ]
    text = header + "\n".join(lines) + "\n\n" + body
    tasks = ",".join(map(str, jobs))
    arguments = [f"--array={tasks}", f"--output={str(out).replace('%', '%%')}/slurm-%A_%a.out", *shlex.split(options)]
    _sbatch("--test-only", *arguments, script=text)  # so that a refusal leaves nothing behind
    make_folders(list(jobs.values()))
    write_files(out, {"array.sbatch": text}, private=True)  # an override or the script may hold a secret
    array_id = _sbatch("--parsable", *arguments, str(out.absolute() / "array.sbatch")).strip().split(";")[0]
    write_files(out, {ARRAY_ID_NAME: array_id})
    return array_id


def check_no_array_is_running(out: Path) -> None:
    """Raise if the array that was last submitted for the folder `out` is still queued or running."""
    if (out / ARRAY_ID_NAME).exists() and shutil.which("squeue"):
        array_id = (out / ARRAY_ID_NAME).read_text().strip()
        if subprocess.run(["squeue", "--noheader", f"--jobs={array_id}"], capture_output=True).stdout.strip():
            raise UserError(f"Job {array_id} is still at work on {out}. Wait for it, or run: scancel {array_id}")


def _sbatch(*arguments: str, script: str = "") -> str:
    """Run sbatch with `script` on its standard input, and return its output. Raise a `UserError` if it fails."""
    try:
        answer = subprocess.run(["sbatch", *arguments], input=script, capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"Cannot run sbatch: {error.strerror}. Leave out --slurm to train here.") from None
    if answer.returncode:
        raise UserError(f"sbatch refused the array: {answer.stderr.strip()}\nChange --sbatch, or the script.")
    return answer.stdout


def _split_header(script: str) -> tuple[str, str]:
    """Split a job script before its first command, where Slurm stops reading `#SBATCH` lines."""
    first_command = re.search(r"^[ \t]*[^#\s]", script, re.MULTILINE)
    cut = first_command.start() if first_command else len(script)
    return script[:cut], script[cut:]
