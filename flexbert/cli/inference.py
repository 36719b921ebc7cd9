"""Commands that run a finished model over files."""

import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flexbert.cli.finetune import AsTrained, Choices, Format, Imports, Text, TextPair, Unanswerable
from flexbert.cli.options import Columns, Encoding, Model, Quoting, given, split_names
from flexbert.errors import UserError
from flexbert.system.startup import quick_imports

if TYPE_CHECKING:
    from flexbert.inference.runner import Compute
    from flexbert.inference.work import Work


class PrecisionChoice(str, Enum):
    amp_bf16 = "amp_bf16"
    amp_fp16 = "amp_fp16"
    fp32 = "fp32"


Inputs = Annotated[list[str], Argument(help="Files, folders, globs, URLs or dataset:NAME.", metavar="INPUT...")]
_FORMATS = "A .parquet, .jsonl, .csv, .tsv or .npy file; or, with no suffix, a folder of Parquet shards."
Shards = Annotated[bool, Option("--shards", help="Make --out a folder of shards, in the format of its suffix.")]
Precision = Annotated[PrecisionChoice | None, Option(help="On a GPU; by default, that of the model's training.")]
MicrobatchTokens = Annotated[int | None, Option(min=1, help="The most tokens in one forward pass.")]


def predict(
    checkpoint: Model,
    inputs: Inputs,
    out: Annotated[Path | None, Option(help=f"{_FORMATS} By default, JSON Lines are printed.")] = None,
    text: Text = None,
    text_pair: TextPair = None,
    choices: Choices = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    max_seq_len: AsTrained = None,
    unanswerable: Unanswerable = False,
    allow_empty: Annotated[
        bool, Option("--allow-empty", help="Label empty texts too, and do not stop at them.")
    ] = False,
    shards: Shards = False,
    precision: Precision = None,
    microbatch_tokens: MicrobatchTokens = None,
    imports: Imports = None,
) -> None:
    """Label files with a fine-tuned model. Each row keeps its columns, and gains `prediction`. It resumes if killed."""
    with quick_imports():
        from flexbert.config.plugins import import_plug_ins
        from flexbert.inference.predict import Predictor

    import_plug_ins(imports or [], Path.cwd())
    changes = given(
        text=text,
        text_pair=text_pair,
        choices=split_names(choices),
        format=format,
        columns=split_names(columns),
        encoding=encoding,
        quoting=quoting,
        max_seq_len=max_seq_len,
        unanswerable=unanswerable,
        allow_empty=allow_empty,
    )
    compute = compute_of(precision, microbatch_tokens)
    _run(lambda: Predictor(checkpoint, inputs, changes, compute), inputs, out, shards)


def compute_of(precision: PrecisionChoice | None, microbatch_tokens: int | None) -> "Compute":
    """Set up this process to run a model, and return the flags that say how."""
    from flexbert.inference.runner import Compute, set_up_process

    set_up_process()
    return Compute(precision.value if precision else None, microbatch_tokens)  # type: ignore[arg-type]


def _run(build_work: Callable[[], "Work"], inputs: list[str], out: Path | None, shards: bool) -> None:
    """Do this process's share of a job; or, with no `out`, print the rows. The model loads once `out` is accepted."""
    from flexbert.inference.job import Job, Share
    from flexbert.inference.output import JsonLines

    worker = Share.of_this_process()
    if not out:
        if shards or worker.count > 1:
            raise UserError("Shards, several ranks and job arrays need an output. Name it with --out.")
        for results in build_work().process_files(inputs):
            sys.stdout.write(JsonLines().encode(results).decode())
        return
    job = Job(out, inputs, shards)
    work = build_work()
    counts = job.run(work, worker)
    if counts:
        if counts["cut"]:
            work.warn_of_cut_rows(counts["cut"])
        print(f"Wrote {out}: {counts['rows']:,} rows")
