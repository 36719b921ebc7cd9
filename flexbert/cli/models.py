"""Commands that turn checkpoints into models to share."""

from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flexbert.cli.finetune import Imports
from flexbert.cli.options import Model
from flexbert.errors import UserError


class ExportFormat(str, Enum):
    transformers = "transformers"
    onnx = "onnx"
    flexbert = "flexbert"


def export(
    checkpoint: Model,
    out: Annotated[Path, Argument(help="A new folder.", metavar="OUT")],
    format: Annotated[
        ExportFormat, Option(help="onnx adds a graph to transformers' folder; flexbert is for load_model alone.")
    ] = ExportFormat.transformers,
    tokenizer: Annotated[str | None, Option(help="The tokenizer, if not the one in the checkpoint.")] = None,
    int8: Annotated[bool, Option("--int8", help="With --format onnx, add a graph with int8 matmuls.")] = False,
    imports: Imports = None,
) -> None:
    """Write a folder for transformers, and check its logits. It is a standard ModernBERT wherever it can be."""
    from flexbert.config.plugins import import_plug_ins
    from flexbert.convert.export import save_model
    from flexbert.convert.onnx import add_onnx, require_onnx
    from flexbert.convert.read import read_model
    from flexbert.data.tokenizer import load_tokenizer, portable_files, tokenizer_from
    from flexbert.tasks.load import export_model

    is_onnx = format == ExportFormat.onnx
    if is_onnx:
        require_onnx()
    elif int8:
        raise UserError("--int8 is for an ONNX graph. Pass --format onnx too.")
    import_plug_ins(imports or [], Path.cwd())
    stored = read_model(checkpoint)
    named = load_tokenizer(tokenizer) if tokenizer else None
    if named:
        stored.check_tokenizer(named, "Name the one that it was trained with, or leave out --tokenizer.")
    if format == ExportFormat.flexbert:
        save_model(replace(stored, tokenizer_files=portable_files(named)) if named else stored, out)
        print(f"Wrote {out}, for flexbert.load_model.")
    elif named or stored.tokenizer_files:
        add = partial(add_onnx, int8=int8) if is_onnx else None
        error = export_model(stored, named or tokenizer_from(stored.tokenizer_files), out, add)
        libraries = "transformers and onnxruntime" if is_onnx else "transformers"
        print(f"Wrote {out}. Loaded by {libraries}, its logits are within {error:.1e} of the checkpoint's.")
    else:
        raise UserError(f"{stored.origin} holds no tokenizer. Name one with --tokenizer.")


def average(
    checkpoints: Annotated[list[str], Argument(help="Models, or one run's folder.", metavar="CHECKPOINT...")],
    out: Annotated[Path, Option(help="A new folder, which `export` and `load_model` open.")],
    last: Annotated[int | None, Option(min=2, help="Of a run's folder, the newest so many; all by default.")] = None,
) -> None:
    """Merge checkpoints by the mean of their weights. A run's untrained step 0 is left out."""
    from flexbert.checkpoint.format import list_checkpoints, step_of
    from flexbert.convert.export import save_model
    from flexbert.convert.warm_start import average_models

    if len(checkpoints) == 1:
        checkpoints = [str(path) for _, path in list_checkpoints(Path(checkpoints[0]))]
    # A pattern such as run/*.pt names some checkpoints twice, through links. Step 0 is saved only to roll back to.
    files = {Path(name).resolve() for name in checkpoints if not Path(name).is_symlink()}
    checkpoints = [name for name in checkpoints if not (Path(name).is_symlink() and Path(name).resolve() in files)]
    checkpoints = [name for name in checkpoints if step_of(Path(name).name) != 0]
    if len(checkpoints) < (last or 2):
        raise UserError(f"Found {len(checkpoints)} checkpoints after step 0 to average, and need {last or 2}.")
    checkpoints = checkpoints[-last:] if last else checkpoints
    save_model(average_models(checkpoints), out)
    print(f"Wrote the mean of {', '.join(checkpoints)} to {out}.")
