"""Commands that start or watch a run."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Config, Json, Overrides, is_yaml
from flexbert.cli.tables import print_table
from flexbert.errors import UserError
from flexbert.system.files import write_files
from flexbert.system.progress import format_count, format_seconds
from flexbert.system.startup import quick_imports

RunFolder = Annotated[
    Path, Argument(help="A run's save_folder, a folder of runs, a config or a recipe.", metavar="RUN_FOLDER")
]


class Template(str, Enum):
    base = "base"
    continued = "continued"
    fast = "fast"
    retriever = "retriever"
    small = "small"


def init(
    folder: Annotated[Path, Argument(help="Where to write them.", metavar="FOLDER")] = Path(),
    template: Annotated[
        Template,
        Option(
            help="base: ModernBERT-base's three stages. retriever: those, and two that make it an embedder. "
            "continued: from its published weights. fast: one stage of a faster recipe. small: for a CPU."
        ),
    ] = Template.base,
    tokens: Annotated[str | None, Option(help="Scale all pretraining to this many tokens, such as 20B.")] = None,
) -> None:
    """Write a starting config.yaml, any later stages with their recipe.yaml, and the Slurm scripts."""
    from flexbert.experiments.templates import RECIPE_NAME, project_files

    texts = project_files(template.value, tokens)
    if taken := [name for name in texts if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} already exists. Move it, or name another folder.")
    write_files(folder, texts)
    print(f"Wrote {', '.join(str(folder / name) for name in texts)}")
    whose, name = ("each stage's", RECIPE_NAME) if RECIPE_NAME in texts else ("the config's", "config.yaml")
    print(f"Set {whose} data, then check it: flexbert doctor {folder / name}")


def train(config: Config, overrides: Overrides = None) -> None:
    """Train in this process. For several devices, use `composer -m flexbert.main CONFIG`."""
    from flexbert.main import main

    main([str(config), *(overrides or [])])


def demo(
    out: Annotated[Path, Option(help="A folder to work in.")] = Path("demo"),
    steps: Annotated[int, Option(min=10, help="How long to train.")] = 400,
) -> None:
    """Train a small ModernBERT on Python's own library, kill it halfway, and resume."""
    from flexbert.experiments.demo import run_demo

    run_demo(out, steps)


def doctor(config: Config, overrides: Overrides = None) -> None:
    """Check a config, its data and this machine. For all ranks: composer -m flexbert.cli doctor CONFIG."""
    from flexbert.config.stages import load_stages

    stages = load_stages(config, overrides or [])
    with quick_imports():
        from flexbert.experiments.doctor import examine_stages
        from flexbert.system.ranks import world_size

    errors = 0
    for name, findings in examine_stages(stages):
        if name:
            print(name)
        for (topic, finding), ranks in findings.items():
            some = f" [{', '.join(ranks[:3])}{' ...' if len(ranks) > 3 else ''}]"
            print(f"{finding.level:8}{topic}: {finding.text}{some if len(ranks) < world_size() else ''}")
            errors += finding.level == "error"
    if errors:
        raise UserError(f"{errors} of these would stop the run.")


def status(run_folder: RunFolder, overrides: Overrides = None, as_json: Json = False) -> None:
    """Say whether a run is running, stalled or finished, with its speed, time left, last scores and checkpoint."""
    from flexbert.config.stages import load_stages
    from flexbert.watch.status import run_status, runs_in, stage_status

    if is_yaml(run_folder) and not run_folder.is_dir():
        stages = load_stages(run_folder, overrides or [])
        by_stage = {stage.name: stage_status(stage.config.run_folder) for stage in stages}
        found, show = (by_stage[""], _print_status) if "" in by_stage else (by_stage, _print_stages)
    elif overrides:
        raise UserError("Name one folder, or a config or recipe with key=value overrides.")
    elif (folders := runs_in(run_folder)) in ([], [run_folder]):
        found, show = run_status(run_folder), _print_status
    else:
        found, show = {str(each.relative_to(run_folder)): run_status(each) for each in folders}, _print_runs
    if as_json:
        print(json.dumps(found))
    else:
        show(found)


def _print_stages(found: dict[str, Any]) -> None:
    """Print a row for each stage, and then the details of the last one that has started."""
    _print_runs(found, "Stage")
    for name in [name for name, run in found.items() if run["state"] != "waiting"][-1:]:
        print(f"Stage {name}: ", end="")
        _print_status(found[name])


def _print_runs(found: dict[str, Any], title: str = "Run") -> None:
    rows = []
    for name, run in found.items():
        progress = [str(run["step"]), f"{min(1, run['done']):.1%}", f"{run['loss']:.4f}"] if "step" in run else [""] * 3
        left = format_seconds(run["seconds_left"]) if "seconds_left" in run else ""
        rows.append([name, run["state"], *progress, left, _format_scores(run, most=2)])
    print_table([title, "State", "Step", "Done", "Loss", "Left", "Last scores"], rows)


def _format_scores(found: dict[str, Any], most: int | None = None) -> str:
    return " | ".join([f"{name} {value:.4f}" for name, value in found.get("scores", {}).items()][:most])


def _print_status(found: dict[str, Any]) -> None:
    from flexbert.watch.spikes import Rollback, Spike

    print(": ".join(filter(None, [found["state"], found["detail"]])))
    if "step" in found:
        parts = [
            f"step {found['step']} ({min(1, found['done']):.1%})",
            f"{format_count(found['tokens'])} tokens",
            f"loss {found['loss']:.4f}",
            f"{format_count(found['tokens_per_second'])} tokens/s",
        ]
        if "seconds_left" in found:
            parts.append(f"{format_seconds(found['seconds_left'])} left")
        print(" | ".join(parts))
    if "scores" in found:
        print(f"Scores at step {found['scores_step']}: {_format_scores(found)}")
    if "checkpoint" in found:
        print(f"Last checkpoint: {found['checkpoint']}")
    for rank in found.get("slow_ranks", []):
        print(f"Slow: {rank}")
    if spikes := found.get("spikes"):
        print(f"Spikes: {len(spikes)}, with {found['skipped_steps']} steps skipped. The last: {Spike(**spikes[-1])}")
    if rollbacks := found.get("rollbacks"):
        print(f"Rollbacks: {len(rollbacks)}. The last {Rollback(**rollbacks[-1])}")
    if "last_report" in found:
        print(f"The last stall or crash is described in {found['last_report']}")
