"""Commands that plan, sweep and compare runs."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Config, Json, Overrides
from flexbert.cli.tables import print_table
from flexbert.errors import FlexBertError, UserError, import_extra
from flexbert.system.progress import format_bytes, format_seconds
from flexbert.system.startup import quick_imports

if TYPE_CHECKING:
    from flexbert.config.run import RunConfig

_RUNS_SIDE_BY_SIDE = 4  # more get a row each


def plan(
    config: Config,
    overrides: Overrides = None,
    devices: Annotated[int, Option(min=1, help="The number of devices, over all nodes.")] = 1,
    tokens_per_second: Annotated[float | None, Option(min=1, help="The speed of all devices together.")] = None,
    rate_from: Annotated[Path | None, Option(help="A run to take the speed from; this run by default.")] = None,
    as_json: Json = False,
) -> None:
    """Show a run's steps, tokens, epochs, schedules, memory, disk and hours, without training."""
    from flexbert.config.load import load_config
    from flexbert.watch.metrics_file import recent_speed

    settings = load_config(config, overrides or [])
    if not tokens_per_second and (measured := rate_from or settings.run_folder):
        tokens_per_second = recent_speed(measured)
        if rate_from and not tokens_per_second:
            raise UserError(f"{rate_from} has no steps yet. Name the save_folder of a run that has trained.")
    with quick_imports():
        from flexbert.checkpoint.start import choose_start
        from flexbert.experiments.plan import Forecast
        from flexbert.training.checks import check_run
        from flexbert.training.resolve import open_inputs, resolve_run

    inputs = open_inputs(settings)
    run = resolve_run(inputs, choose_start(inputs.config, verify=False), devices)
    check_run(run)
    found = Forecast(run, devices, tokens_per_second).to_dict()
    if as_json:
        print(json.dumps(found))
    else:
        _print_plan(found, settings)


def sweep(
    config: Config,
    overrides: Annotated[list[str], Argument(help="Each combination is a run.", metavar="key=value[,value...]...")],
    out: Annotated[Path, Option(help="The folder for the runs' folders and the report.")] = Path("sweep"),
    devices: Annotated[int, Option(min=1, help="The devices of each run, on this machine.")] = 1,
    slurm: Annotated[Path | None, Option(help="Submit this job script as an array: your train.sbatch.")] = None,
    sbatch: Annotated[str, Option(help="Further options for sbatch, such as '--nodes=2 --time=60'.")] = "",
) -> None:
    """Train a grid of overrides, such as optimizer.lr=1e-3,3e-3 seed=1,2. Runs that are done are skipped."""
    if sbatch and not slurm:
        raise UserError("--sbatch goes with --slurm. Name your train.sbatch with that.")
    if slurm and devices > 1:
        raise UserError("Slurm decides a run's devices. In place of --devices, pass --sbatch '--gpus-per-node=N'.")
    import_extra("matplotlib.figure", "plots")  # now, and not after the last run
    with quick_imports():
        from flexbert.experiments.jobs import run_jobs, submit_array
        from flexbert.experiments.sweep import grid_jobs, unfinished
        from flexbert.watch.metrics_file import read_backwards

    out = out.expanduser()
    jobs = grid_jobs(config, overrides, out)
    left = unfinished(jobs, out)
    if slurm and left:
        array = submit_array({jobs.index(job): job for job in left}, out, slurm, sbatch)
        print(
            f"Submitted {len(left)} of {len(jobs)} runs as job {array}. They write report.txt and report.png in {out}."
        )
        return
    errors = run_jobs(left, "Sweeping", devices)
    if any(next(read_backwards(job.folder), None) for job in jobs):
        report([out])
    if errors:
        raise FlexBertError("\n  ".join([f"{len(errors)} of {len(jobs)} runs did not finish.", *errors.values()]))


def report(
    run_folders: Annotated[list[Path], Argument(help="Runs' save_folders, or a folder of runs.", metavar="RUN...")],
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf; report.png by default.")] = None,
    as_json: Json = False,
) -> None:
    """Compare runs: print the settings that differ and the final scores, and draw their curves by tokens."""
    with quick_imports():
        from flexbert.experiments.compare import curves_of, differing_settings, read_runs, scores_at_equal_tokens
        from flexbert.experiments.plots import plot_curves

    runs = read_runs(run_folders)
    settings, scores = differing_settings(runs), {run.name: run.scores() for run in runs}
    curves = curves_of(runs)
    at_equal_tokens = scores_at_equal_tokens(curves)
    if not as_json:
        # For one run, standard output is only the picture's path, which scripts take.
        with redirect_stdout(sys.stdout if len(runs) > 1 else sys.stderr):
            _print_comparison("Run", settings, scores)
            if len(at_equal_tokens) > 1:
                _print_comparison("At equal tokens", {}, at_equal_tokens)
    own_report = run_folders[0] / "report.png"
    out = out or (own_report if len(run_folders) == 1 else Path("report.png"))
    plot_curves(curves, out, in_run_folder=out == own_report)
    found = {"settings": settings, "scores": scores, "at_equal_tokens": at_equal_tokens, "picture": str(out)}
    print(json.dumps(found) if as_json else out)


def _print_comparison(title: str, settings: dict[str, dict[str, Any]], scores: dict[str, dict[str, float]]) -> None:
    """Print the runs' differing settings and their scores: a column for each run, or a row if there are over 4."""

    def shown(key: str, score: float) -> str:
        """Format a score for the table: `done` as a percentage, integers with commas, the rest to 4 decimals."""
        return f"{min(1, score):.0%}" if key == "done" else format(score, "," if isinstance(score, int) else ".4f")

    rows = {
        key: {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
        for key, row in settings.items()
    }
    for name, own in scores.items():
        for key, score in own.items():
            label = "loss (smoothed)" if key == "loss" else key.removeprefix("metrics/")
            rows.setdefault(label, {})[name] = shown(key, score)
    table = [[title, *scores], *([key, *(row.get(name, "") for name in scores)] for key, row in rows.items())]
    header, *body = table if len(scores) <= _RUNS_SIDE_BY_SIDE else zip(*table, strict=True)
    print_table(header, body)


def _print_plan(forecast: dict[str, Any], settings: "RunConfig") -> None:
    """Print one run's forecast, from `Forecast.to_dict`: its size, sources, schedule, memory, disk and time."""
    print("{parameters:,} parameters; {steps:,} steps, {tokens:,} tokens, {samples:,} samples".format(**forecast))
    if forecast["first_step"] > forecast["steps"]:
        print("The run has finished.")
    elif forecast["first_step"] > 1:
        print("It goes on from step {first_step:,}, with {tokens_left:,} tokens left.".format(**forecast))
    sources = forecast["sources"].items()
    rows = [[name, f"{each['size']:,}", f"{each['tokens']:,}", f"{each['epochs']:,.2f}"] for name, each in sources]
    print_table(["Source", "Its tokens", "To train on", "Epochs"], rows)
    if forecast["schedule"]:
        styles = {"step": ",", "tokens": ",", "lr": ".2e", "batch_size": ",", "mask_rate": ".1%"}
        rows = [
            ["" if row[key] is None else format(row[key], styles[key]) for key in styles]
            for row in forecast["schedule"]
        ]
        print_table(["Step", "Tokens", "Learning rate", "Batch size", "Masking"], rows)

    memory, device = dict(forecast["memory"]), forecast["device"].upper()
    total = format_bytes(memory.pop("total"))
    print(f"Memory: about {total} on each {device}, with {forecast['microbatch_tokens']:,} tokens in a microbatch")
    print("  " + ", ".join(f"{name} {format_bytes(size)}" for name, size in memory.items()))
    if device == "CPU" and not settings.device:
        print("  This machine has no GPU. To plan for one, add device=gpu.")
    if device == "GPU" and settings.device_train_microbatch_size == "auto":
        print("  device_train_microbatch_size is auto, so a GPU with less memory gets smaller microbatches.")
    if disk := forecast["disk"]:
        each, needed, free = (format_bytes(disk[key]) for key in ("checkpoint", "needed", "free"))
        print(f"Disk: {needed} for checkpoints of {each}, with {free} free")
    if forecast["hours"] is None:
        print("Time: unknown. Pass --tokens-per-second, or --rate-from a short run on the same devices.")
    else:
        print(f"Time: {format_seconds(3600 * forecast['hours'])} at {forecast['tokens_per_second']:,.0f} tokens/s")
    for warning in forecast["warnings"]:
        print(f"warning: {warning}")
