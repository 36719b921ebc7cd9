"""Commands that plan, sweep and compare runs."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Config, Json, Overrides, is_yaml
from flexbert.cli.tables import print_table
from flexbert.errors import FlexBertError, UserError, import_extra
from flexbert.system.progress import format_bytes, format_count, format_seconds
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
    """Show the steps, tokens, epochs, schedules, memory, disk and hours of a run, or of each stage of a recipe."""
    from flexbert.config.stages import load_stages
    from flexbert.watch.metrics_file import recent_speed

    stages = load_stages(config, overrides or [])
    if rate_from and not tokens_per_second:
        tokens_per_second = recent_speed(rate_from)
        if not tokens_per_second:
            raise UserError(f"{rate_from} has no steps yet. Name the save_folder of a run that has trained.")
    with quick_imports():
        from flexbert.experiments.plan import forecast_stages, totals_of_stages

    forecasts = forecast_stages(stages, devices, tokens_per_second)
    found = {name: forecast.to_dict() for name, forecast in forecasts.items()}
    totals = totals_of_stages(forecasts.values())
    if as_json:
        print(json.dumps(found.get("") or totals | {"stages": found}))
        return
    for name, forecast in forecasts.items():
        if name:
            print(f"\nStage {name}, in {forecast.config.save_folder}")
        _print_plan(found[name], forecast.config)
    if "" not in found:
        _print_totals(found, totals)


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
        report([str(out)])
    if errors:
        raise FlexBertError("\n  ".join([f"{len(errors)} of {len(jobs)} runs did not finish.", *errors.values()]))


def report(
    runs_given: Annotated[
        list[str],
        Argument(help="Runs' save_folders, folders of runs, configs or recipes with any key=value.", metavar="RUN..."),
    ],
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf; report.png by default.")] = None,
    as_json: Json = False,
) -> None:
    """Compare runs: print the settings that differ and the final scores, and draw their curves by tokens."""
    with quick_imports():
        from flexbert.experiments.compare import curves_of, differing_settings, read_runs, scores_at_equal_tokens
        from flexbert.experiments.plots import plot_curves

    run_folders = _run_folders(runs_given)
    runs = read_runs(run_folders)
    settings, scores = differing_settings(runs), {run.name: run.scores() for run in runs}
    curves = curves_of(runs)
    at_equal_tokens = scores_at_equal_tokens(curves)
    if not as_json:
        # For one run, standard output is only the picture's path, which scripts take.
        with redirect_stdout(sys.stdout if len(runs) > 1 else sys.stderr):
            are_stages = len(curves) == 1 < len(runs)  # stages differ in most settings, and are not rivals
            _print_comparison("Run", {} if are_stages else settings, scores)
            if len(at_equal_tokens) > 1:
                _print_comparison("At equal tokens", {}, at_equal_tokens)
    own_report = run_folders[0] / "report.png"
    out = out or (own_report if len(run_folders) == 1 else Path("report.png"))
    plot_curves(curves, out, in_run_folder=out == own_report)
    found = {"settings": settings, "scores": scores, "at_equal_tokens": at_equal_tokens, "picture": str(out)}
    print(json.dumps(found) if as_json else out)


def _run_folders(arguments: list[str]) -> list[Path]:
    """Return the folders that `report` is given. A config or a recipe stands for those of its runs that have steps."""
    from flexbert.config.stages import load_stages
    from flexbert.watch.metrics_file import read_backwards

    configs = [each for each in arguments if is_yaml(each) and Path(each).is_file()]
    overrides = [each for each in arguments if configs and "=" in each and not Path(each).exists()]
    folders = []
    for each in arguments:
        if each in configs:
            saved_to = filter(None, (stage.config.run_folder for stage in load_stages(each, overrides)))
            trained = [folder for folder in saved_to if next(read_backwards(folder), None)]
            if not trained:
                raise UserError(f"No run of {each} has steps yet. Give the overrides that it was trained with.")
            folders += trained
        elif each not in overrides:
            folders.append(Path(each))
    return folders


def _print_totals(stages: dict[str, dict[str, Any]], totals: dict[str, Any]) -> None:
    """Print a row for each stage of a recipe, and one for all of them."""

    def row(name: str, found: dict[str, Any], disk: int) -> list[str]:
        tokens = map(format_count, (found["tokens"], found["tokens_left"]))
        time = "unknown" if found["hours"] is None else format_seconds(3600 * found["hours"])
        return [name, f"{found['steps']:,}", *tokens, time if found["tokens_left"] else "done", format_bytes(disk)]

    rows = [row(name, found, found["disk"]["needed"] if found["disk"] else 0) for name, found in stages.items()]
    header = ["Stage", "Steps", "Tokens", "Tokens left", "Time left", "Disk needed"]
    print_table(header, [*rows, row("all", totals, totals["disk_needed"])])
    for warning in totals["warnings"]:
        print(f"warning: {warning}")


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
