"""The `flexbert` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from flexbert.cli import bench, data, evaluate, experiments, finetune, inference, inspect, models, prepare, runs
from flexbert.config.limits import check_number
from flexbert.errors import exit_on_error
from flexbert.system.progress import log_to_stderr
from flexbert.system.startup import set_library_defaults

app = typer.Typer(
    help="Pretrain and fine-tune ModernBERT-style encoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Training": [runs.demo, runs.init, runs.train, runs.doctor, runs.status, bench.bench],
    "Experiments": [experiments.plan, experiments.sweep, experiments.report],
    "Data": [prepare.prepare, prepare.tokenizer, data.index, data.batch],
    "Models": [inspect.inspect, models.export, models.average],
    "Fine-tuning": [finetune.finetune, evaluate.evaluate],
    "Inference": [inference.predict, inference.embed, inference.mine],
}


def _with_limits(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that it first refuses numeric options that are past their limits."""

    @wraps(command)
    def checked(**options: Any) -> None:
        for name, value in options.items():
            check_number(name, value, f"--{name.replace('_', '-')}")
        command(**options)

    return checked


for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(_with_limits(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"flexbert {version('flexbert')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    log_to_stderr()
    set_library_defaults()


def main() -> None:
    with exit_on_error():
        app()
