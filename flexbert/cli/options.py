"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Config = Annotated[Path, Argument(help="A training config, or a recipe.", metavar="CONFIG", show_default=False)]
Overrides = Annotated[list[str] | None, Argument(help="Changes to the config.", metavar="[key=value]...")]
Model = Annotated[
    str, Argument(help="A checkpoint, a run's folder, a model's folder or a hub name.", metavar="CHECKPOINT")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int | None, Option(min=1, help="Processes to use; one a core by default.")]
TokenDtype = Annotated[str | None, Option(help="The type of token ids that are stored as bytes, such as uint16.")]
Columns = Annotated[str | None, Option(help="Names for the columns of a CSV or TSV with no header: text,label.")]
Encoding = Annotated[str | None, Option(help="The files' encoding, if it is not UTF-8.")]
Quoting = Annotated[str | None, Option(help="csv if quotes enclose the fields of a TSV; none if they are text.")]
Allow = Annotated[list[str] | None, Option(help="Accept what this check of the data refuses. The error names it.")]


def given(**options: Any) -> dict[str, Any]:
    """Return the options that are neither None nor False, so that the others keep the config's defaults."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def is_yaml(name: str | Path) -> bool:
    return Path(name).suffix.lower() in (".yaml", ".yml")


def split_names(names: str | None) -> list[str] | None:
    """Split a comma-separated flag into names. Return None if it is unset or empty."""
    return [name.strip() for name in names.split(",")] if names else None
