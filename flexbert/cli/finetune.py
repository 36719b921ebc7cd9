"""`flexbert finetune` and `flexbert predict`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
            help="classification, multi_label, regression, token_classification, multiple_choice or "
            "question_answering; or a task of your own. By default, it follows from the data."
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
    from flexbert.experiments.run_config import save_config, task_config, with_checked_overrides
    from flexbert.main import main
    from flexbert.training.run import Callback, Run

    class SaveConfig(Callback):
        """Writes the config only once the run is accepted, so that a refused command changes nothing."""

        def on_start(self, run: Run) -> None:
            save_config(out, config)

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
    config = task_config(out, checkpoint, task, {"lr": lr}, epochs, batch_size, seed) | given(imports=imports)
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
    quoting: Quoting = None,
    max_seq_len: AsTrained = None,
    unanswerable: Unanswerable = False,
    imports: Imports = None,
) -> None:
    """Label a file with a fine-tuned model. Each row keeps its columns, and gains `prediction`."""
    from flexbert.config.plugins import import_plug_ins
    from flexbert.convert.read import read_model
    from flexbert.inference.output import write_json_lines, write_rows
    from flexbert.inference.predict import Predictor
    from flexbert.system.files import check_output

    if out:
        check_output(out, inputs)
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
    )
    rows = Predictor(read_model(checkpoint), inputs, changes).predict()
    if out:
        write_rows(rows, out, inputs)
        print(f"Wrote {out}")
    else:
        write_json_lines(rows, sys.stdout)


def _parse_class_weights(flag: str | None) -> str | dict[str, float] | None:
    if flag in (None, "balanced"):
        return flag
    try:
        return {name.strip(): float(weight) for name, weight in (each.rsplit("=", 1) for each in flag.split(","))}
    except ValueError:
        raise UserError(f"Cannot read --class-weights {flag}. Write balanced, or a list like spam=5,ham=1.") from None
