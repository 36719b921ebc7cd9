"""Commands that run a finished model over files."""

import os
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
SplitLong = Annotated[bool, Option("--split-long", help="Write a row for each piece of a long text, and cut none.")]
AllowEmpty = Annotated[bool, Option("--allow-empty", help="Take empty texts too, and do not stop at them.")]
AsTheModel = Annotated[int | None, Option(min=1, help="Longer texts are cut; the model's own length by default.")]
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
    allow_empty: AllowEmpty = False,
    split_long: SplitLong = False,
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
    _run(lambda: Predictor(checkpoint, inputs, changes, compute), inputs, out, shards, split_long)


def embed(
    checkpoint: Model,
    inputs: Inputs,
    out: Annotated[Path | None, Option(help=f"{_FORMATS} By default, JSON Lines are printed.")] = None,
    role: Annotated[str, Option(help="query or document. It picks the model's own prompt.")] = "document",
    prompt: Annotated[str | None, Option(help="The text to put before each row's, in place of that prompt.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep only the first so many, and normalize again.")] = None,
    dtype: Annotated[str, Option(help="float32, float16, int8, or binary for signs packed 8 to a byte.")] = "float32",
    text: Text = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    max_seq_len: AsTheModel = None,
    allow_empty: AllowEmpty = False,
    split_long: SplitLong = False,
    shards: Shards = False,
    precision: Precision = None,
    microbatch_tokens: MicrobatchTokens = None,
) -> None:
    """Embed files with an embedder, a ColBERT or a SPLADE model. It resumes if killed."""
    with quick_imports():
        from flexbert.inference.embed import Embedder, Shape

    changes = given(
        text=text,
        format=format,
        columns=split_names(columns),
        encoding=encoding,
        quoting=quoting,
        max_seq_len=max_seq_len,
        allow_empty=allow_empty,
    )
    shape = Shape(role, prompt, dimensions, dtype)  # type: ignore[arg-type]
    compute = compute_of(precision, microbatch_tokens)
    _run(lambda: Embedder(checkpoint, changes, shape, compute), inputs, out, shards, split_long)


def mine(
    checkpoint: Model,
    pairs: Annotated[list[str], Argument(help="Files of queries and their positives.", metavar="PAIRS...")],
    out: Annotated[Path, Option(help="A .jsonl or .parquet file, for `flexbert finetune --train`.")],
    corpus: Annotated[
        list[str] | None, Option(help="Documents with a `text`, and perhaps a `title`. By default, the pairs' own.")
    ] = None,
    negatives: Annotated[int, Option(min=1, max=1000, help="How many to add to each row.")] = 7,
    margin: Annotated[
        float, Option(min=0, help="A negative scores below the positive by at least this share of the latter's score.")
    ] = 0.05,
    reranker: Annotated[str | None, Option(help="A model that adds its `scores`, to distill from.")] = None,
    text: Annotated[str | None, Option(help="The query's column, if it has no usual name.")] = None,
    text_pair: Annotated[str | None, Option(help="The positive's column, if it has no usual name.")] = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    max_seq_len: AsTheModel = None,
    precision: Precision = None,
    microbatch_tokens: MicrobatchTokens = None,
) -> None:
    """Add hard negatives to pairs, by searching a corpus with an embedder."""
    with quick_imports():
        from flexbert.data.records import ReadOptions
        from flexbert.inference.mine import Mining, write_mined

    reading = ReadOptions(
        (), header=split_names(columns), keeps_others=True, **given(encoding=encoding, format=format, quoting=quoting)
    )
    mining = Mining(pairs, corpus or [], negatives, margin, reranker, {"query": text, "positive": text_pair}, reading)
    rows = write_mined(
        checkpoint, mining, out, given(max_seq_len=max_seq_len), compute_of(precision, microbatch_tokens)
    )
    print(f"Wrote {out}: {rows:,} rows. Next: flexbert finetune MODEL --kind embedding --train {out} --out FOLDER")


def compute_of(precision: PrecisionChoice | None, microbatch_tokens: int | None) -> "Compute":
    """Set up this process for inference, and return the precision and microbatch flags as a `Compute`."""
    from flexbert.inference.runner import Compute, set_up_process

    set_up_process()
    return Compute(precision.value if precision else None, microbatch_tokens)


def _run(build_work: Callable[[], "Work"], inputs: list[str], out: Path | None, shards: bool, split: bool) -> None:
    """Run this rank's portion of an inference job into `out`; or, with no `out`, print the rows as JSON Lines.

    `build_work` loads the model, and is called only once `out` has been checked. `split` is `--split-long`.
    """
    from flexbert.inference.job import Job, Share
    from flexbert.inference.output import JsonLines

    if not out and (shards or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        raise UserError("Shards and several ranks need an output. Name it with --out.")
    if split and out and out.suffix.lower() == ".npy":
        raise UserError("An .npy file cannot say which row a piece is of. With --split-long, write .parquet.")
    job = Job(out, inputs, shards) if out else None
    with quick_imports():  # it imports transformers
        work = build_work()
    if split:
        work.split_long_texts()
    if not job:
        for results in work.process_files(inputs):
            sys.stdout.write(JsonLines().encode(results).decode())
        return
    counts = job.run(work, Share.of_this_process())
    if counts:
        if counts["cut"]:
            work.warn_of_cut_rows(counts["cut"])
        print(f"Wrote {out}: {counts['rows']:,} rows")
