"""`flexbert finetune`, and the flags that say how to read a task's files."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from flexbert.cli.options import Allow, Columns, Encoding, Model, Overrides, Quoting, given, split_names
from flexbert.cli.tables import print_table
from flexbert.errors import UserError

Text = Annotated[str | None, Option(help="The text's column, or a template like '{title}: {body}'; text by default.")]
TextPair = Annotated[str | None, Option(help="The column or template of a second text.")]
Choices = Annotated[str | None, Option(help="For multiple choice: a column of lists, or columns: a,b,c.")]
Format = Annotated[
    str | None, Option(help="jsonl, csv, tsv, conll, parquet or arrow, if the files' names do not tell.")
]
Label = Annotated[str | None, Option(help="The label's column, or a column for each label: a,b,c; label by default.")]
_LONGER = "Longer texts are cut; words to tag and contexts are read in windows"
AsTrained = Annotated[int | None, Option(min=1, help=f"{_LONGER}; by default, as in the model's training.")]
Imports = Annotated[list[str] | None, Option(help="A module or .py file that registers the task, if it is your own.")]
Unanswerable = Annotated[
    bool, Option("--unanswerable", help="Let a question have no answer, for a model that others trained so.")
]


def finetune(
    checkpoint: Model,
    train: Annotated[list[str], Option(help="Training data. Repeat it for several files.")],
    out: Annotated[Path, Option(help="The run's folder.")],
    overrides: Overrides = None,
    eval: Annotated[
        list[str] | None,
        Option(help="Evaluation data, which picks the best checkpoint. By default, a tenth of --train."),
    ] = None,
    allow: Allow = None,
    kind: Annotated[
        str | None,
        Option(
            help="classification, multi_label, regression, token_classification, multiple_choice, "
            "question_answering, embedding, reranker, colbert or splade; or a task of your own. "
            "By default, it follows from the data."
        ),
    ] = None,
    text: Text = None,
    text_pair: TextPair = None,
    choices: Choices = None,
    label: Label = None,
    label_names: Annotated[
        str | None, Option(help="All labels in order: a,b,c. By default, those in the schema or the data.")
    ] = None,
    class_weights: Annotated[str | None, Option(help="balanced, or a weight for some labels: spam=5,ham=1.")] = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    max_seq_len: Annotated[int | None, Option(min=1, help=f"{_LONGER}; 512 by default.")] = None,
    epochs: Annotated[float, Option(min=0.001, help="The most passes over the data.")] = 3,
    patience: Annotated[int, Option(min=1, help="Stop after so many epochs without a new best.")] = 2,
    lr: Annotated[float, Option(help="The peak learning rate.")] = 5e-5,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step.")] = 32,
    seed: Annotated[int, Option(help="Decides the order of the examples, the new head's weights and dropout.")] = 17,
    imports: Imports = None,
) -> None:
    """Fine-tune on your own files. It writes OUT/config.yaml, which `composer train.py` can run too."""
    from flexbert.checkpoint.format import SCORES_NAME
    from flexbert.experiments.finetune import plan_run
    from flexbert.main import main

    task = given(
        kind=kind,
        train=train,
        eval=eval or None,
        allow=allow or None,
        text=text,
        text_pair=text_pair,
        choices=split_names(choices),
        label=label,
        label_names=split_names(label_names),
        class_weights=_parse_class_weights(class_weights),
        format=format,
        columns=split_names(columns),
        encoding=encoding,
        quoting=quoting,
        max_seq_len=max_seq_len,
        patience=patience,
    )
    config, save_config = plan_run(out, checkpoint, task, lr, epochs, batch_size, seed, imports, overrides or [])
    main([], config, [save_config])

    next_step = f"Next: flexbert predict {out} FILE (`embed`, for a retriever), or flexbert export {out} FOLDER"
    if not (out / SCORES_NAME).exists():
        return print(f"The run had no evaluation, so there are no scores. {next_step}")
    best = json.loads((out / SCORES_NAME).read_text())
    scores = next(iter(best["sets"].values()))
    print_table(["Metric", f"Best, at step {best['step']}"], [[name, f"{value:.4f}"] for name, value in scores.items()])
    print(next_step)


def _parse_class_weights(flag: str | None) -> str | dict[str, float] | None:
    """Parse `spam=5,ham=1` into a dict. `balanced` and None are returned as they are."""
    if flag in (None, "balanced"):
        return flag
    try:
        return {name.strip(): float(weight) for name, weight in (each.rsplit("=", 1) for each in flag.split(","))}
    except ValueError:
        raise UserError(f"Cannot read --class-weights {flag}. Write balanced, or a list like spam=5,ham=1.") from None
