"""`flexbert sweep`: a run for each combination of overrides, here or as a Slurm array."""

import hashlib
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
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, Checkpoint, list_checkpoints, whole_checkpoints
from flexbert.checkpoint.start import choose_start
from flexbert.config.load import load_config
from flexbert.config.run import RunConfig
from flexbert.data.hashing import digest_of
from flexbert.errors import ExitCode, UserError, check_format
from flexbert.experiments.compare import flatten, with_defaults
from flexbert.files import write_files, write_json
from flexbert.finetune.gpus import free_gpus
from flexbert.progress import phase
from flexbert.training.inputs import Inputs, open_inputs
from flexbert.training.run_plan import plan_run
from flexbert.watch import metrics_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INPUTS_NAME = "inputs.json"
JOB_NAME = "array.job"
_LONGEST_VALUE = 32  # in a folder's name
# What a run learns does not depend on these, so they may change between its starts.
_INCIDENTAL = re.compile(
    r"save_\w+|\w+_timeout|loggers.*|\w*console\w*|progress_bar|device_\w+_microbatch_size"
    r"|\w+_loader\.(num_workers|prefetch_factor|timeout)"
)


@dataclass
class Trial:
    """One point of the grid. `arguments` are those of its training command."""

    folder: Path
    arguments: list[str]
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its inputs

    def begin(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / INPUTS_NAME, {"format_version": FORMAT_VERSION, "fingerprints": self.fingerprints})
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}. Choose another --out.") from None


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
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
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
        trial.fingerprints = _fingerprints(config, inputs)
        _check_is_unchanged(trial, config)
        start = choose_start(config)  # the newest checkpoint that passes its checksums
        if plan_run(config, inputs.train, start, 1).is_finished:
            _check_is_whole(trial.folder, config, start.step)
            log.info(f"{trial.folder} is done.")
        else:
            left.append(trial)
    return left


def run_here(trials: list[Trial], devices: int) -> list[str]:
    """Each takes `devices` of the free GPUs, or its turn on the CPU. Returns what went wrong."""
    gpus = free_gpus()
    if 0 < len(gpus) < devices:
        raise UserError(f"Each run is to have {devices} GPUs, and {len(gpus)} are free. Lower --devices.")
    slots: queue.Queue[list[str]] = queue.Queue()
    for first in range(0, max(1, len(gpus) - devices + 1), devices):
        slots.put(gpus[first : first + devices])
    for trial in trials:
        trial.begin()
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
    for trial in trials:
        trial.begin()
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


def _fingerprints(config: RunConfig, inputs: Inputs) -> dict[str, str]:
    sets = {"train": inputs.train, "eval": inputs.evaluation}
    found = {f"{kind} data {name}": each[name].index.meta.fingerprint for kind, each in sets.items() for name in each}
    growth = config.init_from_checkpoint
    files = [config.load_path, config.model.pretrained_source, growth and growth.source, *config.imports]
    paths = [path for name in files if name and (path := Path(name).expanduser()).exists()]
    return (
        found
        | {str(path): _digest_of_files(path) for path in paths}
        | {"tokenizer": digest_of(inputs.tokenizer.get_vocab())}
    )


@cache
def _digest_of_files(path: Path) -> str:
    """Of a file, a run's newest checkpoint, or the files in a model's folder."""
    newest = [each for _, each in list_checkpoints(path)[-1:]]
    digest = hashlib.blake2b(digest_size=8)
    for each in filter(Path.is_file, newest or (sorted(path.iterdir()) if path.is_dir() else [path])):
        with each.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()


def _check_is_unchanged(trial: Trial, config: RunConfig) -> None:
    """A folder that holds training may only be taken up with the settings and inputs that it began with."""
    folder = trial.folder
    if not (checkpoint := next(whole_checkpoints(folder, verify=False), None)):
        return
    try:
        record = json.loads((folder / INPUTS_NAME).read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{folder} holds a run, but no whole {INPUTS_NAME} of a sweep. Choose another --out.") from None
    check_format(str(folder / INPUTS_NAME), record["format_version"], FORMAT_VERSION)
    before, now = flatten(with_defaults(checkpoint.flexbert_state["config"])), flatten(config.to_dict())
    changed = [key for key in before | now if before.get(key) != now.get(key) and not _INCIDENTAL.fullmatch(key)]
    changed += [name for name, value in trial.fingerprints.items() if record["fingerprints"].get(name) != value]
    if changed:
        raise UserError(f"{folder} was trained with another {', '.join(changed[:5])}. Undo that, or change --out.")


def _check_is_whole(folder: Path, config: RunConfig, last_step: int) -> None:
    lost = [name for name in (SCORES_NAME, BEST_NAME) if config.task and not (folder / name).exists()]
    if next(metrics_file.read_backwards(folder), {}).get("step") != last_step:
        lost.append(f"the end of {metrics_file.NAME}")
    if lost:
        raise UserError(f"{folder} has finished, but has lost {lost[0]}. Delete the folder to train it again.")
    if config.task:
        Checkpoint.open(folder / BEST_NAME, verify=True)
