"""`flexbert sweep`: a run for each combination of overrides, here or as a Slurm array."""

import json
import logging
import re
from collections import Counter
from itertools import product
from pathlib import Path

from flexbert.checkpoint.start import choose_start
from flexbert.config.load import load_config
from flexbert.data.hashing import digest_of
from flexbert.errors import UserError
from flexbert.experiments.jobs import Job, check_no_array_is_running
from flexbert.training.checks import check_run
from flexbert.training.resolve import open_inputs, resolve_run
from flexbert.watch.metrics_file import read_backwards

log = logging.getLogger(__name__)

_LONGEST_VALUE = 32  # in a folder's name


def grid_jobs(config: Path, overrides: list[str], out: Path) -> list[Job]:
    """Return a job for each point of the grid.

    Args:
        config: The config file that all runs share.
        overrides: Each is `key=value`. One with commas outside brackets and quotes is an axis of the grid.
        out: The folder for the runs' folders.
    """
    axes: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, values = override.partition("=")
        if not equals or key in axes or key in ("run_name", "save_folder", "autoresume"):
            raise UserError(f"Cannot sweep {override!r}. Give each key once, as key=1,2; --out decides the folders.")
        axes[key] = _split_values(values)
    varied = [key for key, values in axes.items() if len(values) > 1]
    if not varied:
        raise UserError("Give some key several values, such as optimizer.lr=1e-3,3e-3.")
    for key in varied:
        if "" in axes[key] or len(set(axes[key])) < len(axes[key]):
            raise UserError(f"{key} has an empty or a repeated value. List each once, with commas and no spaces.")

    endings = {key: key.split(".")[-1] for key in varied}
    counts = Counter(endings.values())
    short = {key: ending if counts[ending] == 1 else key for key, ending in endings.items()}
    jobs = []
    for point in product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        name = ",".join(f"{_as_name(short[key])}={_as_name(chosen[key])}" for key in sorted(varied))
        chosen |= {
            "run_name": name,
            "save_folder": json.dumps(str(out / name), ensure_ascii=False),
            "autoresume": "true",
        }
        jobs.append(Job(out / name, [str(config), *(f"{key}={value}" for key, value in chosen.items())]))
    return jobs


def unfinished(jobs: list[Job], out: Path) -> list[Job]:
    """Return the jobs that have yet to finish. All are checked, so that a mistake shows before the first starts."""
    configs = [load_config(job.arguments[0], job.arguments[1:]) for job in jobs]
    check_no_array_is_running(out)
    left = []
    for job, config in zip(jobs, configs, strict=True):
        if config.run_folder != job.folder:
            raise UserError(f"A config reads {job.folder} as {config.run_folder}. Choose a plainer, local --out.")
        inputs = open_inputs(config)
        run = resolve_run(inputs, choose_start(inputs.config), 1)
        check_run(run, may_change=False)  # or it could not be compared with the others
        if not run.is_finished:
            left.append(job)
        elif next(read_backwards(job.folder), {}).get("step") != run.start.step:
            raise UserError(f"{job.folder} has finished, but has lost its last metrics. Delete it to train it again.")
        else:
            log.info(f"{job.folder} is done.")
    return left


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"""(?<![^,\[{: ])(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return values


def _as_name(value: str) -> str:
    """Return a value as part of a folder's name. One that must be shortened or altered gets a hash."""
    plain = re.sub(r"[^\w.+-]+", "_", value).strip("_")[-_LONGEST_VALUE:]
    return value if plain == value else f"{plain}-{digest_of(value)[:4]}"
