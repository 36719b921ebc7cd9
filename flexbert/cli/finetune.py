"""Commands that fine-tune a model, and use it."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Columns, Encoding, Model, Overrides, given, split_names
from flexbert.cli.tables import print_table
from flexbert.errors import FlexBertError, UserError

Text = Annotated[str | None, Option(help="The text's column, or a template like '{title}: {body}'; text by default.")]
TextPair = Annotated[str | None, Option(help="The same for a second text.")]
Choices = Annotated[str | None, Option(help="For multiple choice: a column of lists, or columns: a,b,c.")]
Format = Annotated[
    str | None, Option(help="jsonl, csv, tsv, conll, parquet or arrow, if the files' names do not tell.")
]
_LONGER = "Longer texts are cut, and words to tag are read in windows"


def finetune(
    checkpoint: Model,
    train: Annotated[list[str], Option(help="Training data. Repeat it for several files.")],
    eval: Annotated[list[str], Option(help="Evaluation data, which decides the best checkpoint.")],
    out: Annotated[Path, Option(help="The run's folder.")],
    overrides: Overrides = None,
    kind: Annotated[
        str | None,
        Option(help="classification, multi_label, regression, token_classification or multiple_choice; by the data."),
    ] = None,
    text: Text = None,
    text_pair: TextPair = None,
    choices: Choices = None,
    label: Annotated[str | None, Option(help="The label's column; label by default.")] = None,
    label_names: Annotated[
        str | None, Option(help="All labels in order: a,b,c. By default, those in the schema or the data.")
    ] = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    max_seq_len: Annotated[int | None, Option(min=1, help=f"{_LONGER}; 512 by default.")] = None,
    epochs: Annotated[float, Option(min=0.001, help="The most passes over the data.")] = 3,
    patience: Annotated[int, Option(min=1, help="Stop after so many epochs without a new best.")] = 2,
    lr: Annotated[float, Option(help="The peak learning rate.")] = 5e-5,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step.")] = 32,
    seed: int = 17,
) -> None:
    """Fine-tune on your own files. It writes OUT/config.yaml, which `composer train.py` can run too."""
    from flexbert.checkpoint.format import SCORES_NAME
    from flexbert.finetune.run_config import save_config, task_config, with_checked_overrides
    from flexbert.main import main
    from flexbert.training.run import Callback, Run

    class SaveConfig(Callback):
        """Only once the run is accepted, so that a refused command changes nothing."""

        def on_start(self, run: Run) -> None:
            save_config(out, config)

    task = given(
        kind=kind,
        train=train,
        eval=eval,
        text=text,
        text_pair=text_pair,
        choices=split_names(choices),
        label=label,
        label_names=split_names(label_names),
        format=format,
        columns=split_names(columns),
        encoding=encoding,
        max_seq_len=max_seq_len,
        patience=patience,
    )
    config = task_config(out, checkpoint, task, {"lr": lr}, epochs, batch_size, seed)
    config = with_checked_overrides(out, config, overrides or [])
    main([], config, [SaveConfig()])

    if not (out / SCORES_NAME).exists():
        return print(f"The run had no evaluation, so there are no scores. Next: flexbert predict {out} FILE")
    best = json.loads((out / SCORES_NAME).read_text())
    scores = next(iter(best["sets"].values()))
    print_table(["Metric", f"Best, at step {best['step']}"], [[name, f"{value:.4f}"] for name, value in scores.items()])
    print(f"Next: flexbert predict {out} FILE, or flexbert export {out} FOLDER")


def predict(
    checkpoint: Model,
    inputs: Annotated[list[str], Argument(help="The files to label.", metavar="INPUT...")],
    out: Annotated[Path | None, Option(help="A .csv, .tsv or .jsonl file. By default, JSON Lines are printed.")] = None,
    text: Text = None,
    text_pair: TextPair = None,
    choices: Choices = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    max_seq_len: Annotated[
        int | None, Option(min=1, help=f"{_LONGER}; by default, as in the model's training.")
    ] = None,
) -> None:
    """Label a file with a fine-tuned model. Each row keeps its columns, and gains `prediction`."""
    from flexbert.convert.read import read_model
    from flexbert.data.records import ReadOptions
    from flexbert.finetune.output import write_json_lines, write_rows
    from flexbert.finetune.predict import predict_rows

    if out and out.resolve() in (Path(name).resolve() for name in inputs):
        raise UserError(f"{out} is also an input. Choose another --out.")
    changes = given(text=text, text_pair=text_pair, choices=split_names(choices), max_seq_len=max_seq_len)
    options = ReadOptions((), header=split_names(columns), encoding=encoding, format=format, keeps_others=True)
    rows = predict_rows(read_model(checkpoint), inputs, changes, options)
    if out:
        write_rows(rows, out)
        print(f"Wrote {out}")
    else:
        write_json_lines(rows, sys.stdout)


def evaluate(
    checkpoint: Annotated[
        str, Argument(help="A model, or a run's folder for all its checkpoints.", metavar="CHECKPOINT")
    ],
    out: Annotated[Path, Option(help="A folder for the runs and results.json. What it holds is not run again.")],
    overrides: Overrides = None,
    tasks: Annotated[str, Option(help="glue, superglue, all, or names: sst2,rte.")] = "glue",
    seeds: Annotated[int, Option(min=1, help="Runs of each task.")] = 3,
    data: Annotated[Path | None, Option(help="Read DATA/TASK/SPLIT.* instead of the hub.")] = None,
) -> None:
    """Score checkpoints on GLUE, SuperGLUE and other tasks, on the GPUs that are free."""
    from flexbert.finetune.suite import Suite

    suite = Suite(out, data, overrides or [])
    rows = suite.run(checkpoint, split_names(tasks) or [], list(range(1, seeds + 1)))
    _print_scores(rows)
    if suite.failures:
        headline = f"{len(suite.failures)} runs failed; the same command tries them again."
        raise FlexBertError("\n".join([headline, *suite.failures[:5]]))


def _print_scores(rows: list[dict[str, Any]]) -> None:
    table = []
    means = defaultdict[str, dict[str, float]](dict)  # a task counts once, by its first set
    for row in rows:
        spread = "" if row["std"] is None else f"± {100 * row['std']:.1f}"
        table.append([row["checkpoint"], row["task"], row["set"], row["metric"], f"{100 * row['mean']:.1f}", spread])
        means[row["checkpoint"]].setdefault(row["task"], row["mean"])
    table += [[name, "mean", "", "", f"{100 * sum(each.values()) / len(each):.1f}", ""] for name, each in means.items()]
    print_table(["Checkpoint", "Task", "Set", "Metric", "Mean", "Std"], table)
