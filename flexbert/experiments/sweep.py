"""`flexbert sweep`: a run for each combination of overrides, here or as a Slurm array."""

import json
import logging
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from flexbert.checkpoint.start import choose_start
from flexbert.config.changes import listed_changes
from flexbert.config.load import load_config
from flexbert.data.hashing import digest_of
from flexbert.errors import ExitCode, UserError
from flexbert.experiments.gpus import free_gpus
from flexbert.system.files import is_writable, write_files
from flexbert.system.progress import phase
from flexbert.training.inputs import open_inputs
from flexbert.training.rerun import changes_since, check_rerun
from flexbert.training.run_plan import plan_run
from flexbert.watch.metrics_file import read_backwards

log = logging.getLogger(__name__)

JOB_NAME = "array.job"
_LONGEST_VALUE = 32  # in a folder's name


@dataclass(frozen=True)
class Trial:
    """One point of the grid. `arguments` are those of its training command."""

    folder: Path
    arguments: list[str]


def trials_of(config: Path, overrides: list[str], out: Path) -> list[Trial]:
    """An override whose value has commas outside brackets and quotes is an axis of the grid."""
    axes: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, values = override.partition("=")
        if not equals or key in axes or key in ("run_name", "save_folder", "autoresume"):
            raise UserError(f"Cannot sweep {override!r}. Give each key once, as key=1,2; --out decides the folders.")
        axes[key] = _split_values(values)
    varied = [key for key, values in axes.items() if len(values) > 1]
    if not varied:
        raise UserError("Give some key several values, such as optimizer.lr=1e-3,3e-3.")
    if wrong := [key for key in varied if "" in axes[key] or len(set(axes[key])) < len(axes[key])]:
        raise UserError(f"{wrong[0]} has an empty or a repeated value. List each once, with commas and no spaces.")

    endings = Counter(key.split(".")[-1] for key in varied)
    short = {key: ending if endings[ending := key.split(".")[-1]] == 1 else key for key in varied}
    trials = []
    for point in product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        name = ",".join(f"{_as_name(short[key])}={_as_name(chosen[key])}" for key in sorted(varied))
        chosen |= {
            "run_name": name,
            "save_folder": json.dumps(str(out / name), ensure_ascii=False),
            "autoresume": "true",
        }
        trials.append(Trial(out / name, [str(config), *(f"{key}={value}" for key, value in chosen.items())]))
    return trials


def unfinished(trials: list[Trial], out: Path) -> list[Trial]:
    """Every trial is checked as a run would check it, so that a mistake in the last shows before the first starts."""
    configs = [load_config(trial.arguments[0], trial.arguments[1:]) for trial in trials]
    _check_no_array_is_left(out)
    left = []
    for trial, config in zip(trials, configs, strict=True):
        if config.run_folder != trial.folder:
            raise UserError(f"A config reads {trial.folder} as {config.run_folder}. Choose a plainer, local --out.")
        inputs = open_inputs(config)
        start = choose_start(config)  # the newest checkpoint that passes its checksums
        last = start.checkpoint if start.resumes_itself else None
        # A run alone may go on under new settings, but then it could not be compared with the others.
        if last and last.flexbert_state and (changes := changes_since(last, config, inputs, thorough=True)):
            raise UserError(
                f"Since {trial.folder} was trained, {listed_changes(list(changes.values()))}. "
                "Undo that, or choose another --out."
            )
        if not plan_run(config, inputs.train, start, 1).is_finished:
            left.append(trial)
        elif next(read_backwards(trial.folder), {}).get("step") != start.step:
            raise UserError(f"{trial.folder} has finished, but has lost its last metrics. Delete it to train it again.")
        else:
            check_rerun(config, inputs, start)
            log.info(f"{trial.folder} is done.")
    return left


def _make_folders(trials: list[Trial]) -> None:
    if refused := [trial.folder for trial in trials if not is_writable(trial.folder)]:
        raise UserError(f"Cannot write to {refused[0]}. Choose another --out.")


def run_here(trials: list[Trial], devices: int) -> list[str]:
    """Each takes `devices` of the free GPUs, or its turn on the CPU. Returns what went wrong."""
    gpus = free_gpus()
    if 0 < len(gpus) < devices:
        raise UserError(f"Each run is to have {devices} GPUs, and {len(gpus)} are free. Lower --devices.")
    slots: queue.Queue[list[str]] = queue.Queue()
    for first in range(0, max(1, len(gpus) - devices + 1), devices):
        slots.put(gpus[first : first + devices])
    _make_folders(trials)
    launcher = ["-m", "composer", "--nproc", str(devices)] if devices > 1 else []

    def train(trial: Trial) -> str | None:
        environment = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
        if slot := slots.get():
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot)
        path = trial.folder / "log.txt"
        log.info(f"Training {trial.folder}, with its log in {path.name}")
        try:
            with path.open("a") as output:
                command = [sys.executable, *launcher, "-m", "flexbert.main", *trial.arguments]
                code = subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        finally:
            slots.put(slot)
        sweeping.advance()
        last_lines = path.read_text(errors="replace").strip().splitlines() or [""]
        return None if code == ExitCode.FINISHED else f"Exit code {code}, and {path} ends: {last_lines[-1]}"

    with phase("Sweeping", len(trials), "runs") as sweeping, ThreadPoolExecutor(slots.qsize()) as pool:
        return list(filter(None, pool.map(train, trials)))


def submit(trials: list[Trial], everything: list[Trial], script: Path, options: str) -> str:
    """Submit a copy of the site's job script, in which each task takes its trial's arguments. Returns the job's id."""
    try:
        header, body = _split_header(script.read_text("utf-8"))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {script} ({error}). Name the train.sbatch that `flexbert init` writes.") from None
    out, python = trials[0].folder.parent, Path(sys.executable)
    report = shlex.join([str(python), "-m", "flexbert.cli", "report", "--", str(out)])
    table = shlex.quote(str(out / "report.txt"))
    lines = [
        "# ---- Added by `flexbert sweep`. Each task that finishes or diverges makes the report again.",
        "case $SLURM_ARRAY_TASK_ID in",
        *(f"  {everything.index(trial)}) set -- {shlex.join(trial.arguments)} ;;" for trial in trials),
        "esac",
        f"PATH={shlex.quote(str(python.parent))}:$PATH",
        f"report() {{ [[ $? == [06] ]] && {report} >{table}.$SLURM_JOB_ID 2>&1 && mv {table}.$SLURM_JOB_ID {table}; }}",
        "trap report EXIT",
        "# ---- End of the addition.",
    ]
    text = header + "\n".join(lines) + "\n\n" + body
    tasks = ",".join(str(everything.index(trial)) for trial in trials)
    arguments = [f"--array={tasks}", f"--output={str(out).replace('%', '%%')}/slurm-%A_%a.out", *shlex.split(options)]
    _sbatch("--test-only", *arguments, script=text)  # so that a refusal leaves nothing behind
    _make_folders(trials)
    write_files(out, {"array.sbatch": text})
    job = _sbatch("--parsable", *arguments, str(out.absolute() / "array.sbatch")).strip().split(";")[0]
    write_files(out, {JOB_NAME: job})
    return job


def _sbatch(*arguments: str, script: str = "") -> str:
    try:
        answer = subprocess.run(["sbatch", *arguments], input=script, capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"Cannot run sbatch: {error.strerror}. Leave out --slurm to train here.") from None
    if answer.returncode:
        raise UserError(f"sbatch refused the array: {answer.stderr.strip()}\nChange --sbatch, or the script.")
    return answer.stdout


def _check_no_array_is_left(out: Path) -> None:
    if (out / JOB_NAME).exists() and shutil.which("squeue"):
        job = (out / JOB_NAME).read_text().strip()
        if subprocess.run(["squeue", "--noheader", f"--jobs={job}"], capture_output=True).stdout.strip():
            raise UserError(f"Job {job} is still at work on {out}. Wait for it, or run: scancel {job}")


def _split_header(script: str) -> tuple[str, str]:
    """Slurm reads `#SBATCH` lines only up to the first command."""
    first_command = re.search(r"^[ \t]*[^#\s]", script, re.MULTILINE)
    cut = first_command.start() if first_command else len(script)
    return script[:cut], script[cut:]


def _split_values(text: str) -> list[str]:
    values, depth = [""], 0
    for piece in re.findall(r"""(?<![^,\[{: ])(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return values


def _as_name(value: str) -> str:
    """A value that a folder's name cannot hold keeps its end, and gets a hash to tell it from the others."""
    plain = re.sub(r"[^\w.+-]+", "_", value).strip("_")[-_LONGEST_VALUE:]
    return value if plain == value else f"{plain}-{digest_of(value)[:4]}"
