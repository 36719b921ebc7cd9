"""`flexbert evaluate`: an encoder on many tasks, or a finished model on a test set."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flexbert.cli.finetune import AsTrained, Choices, Format, Imports, Label, Text, TextPair, Unanswerable
from flexbert.cli.inference import MicrobatchTokens, Precision, compute_of
from flexbert.cli.options import Allow, Columns, Encoding, Json, Quoting, given, is_yaml, split_names
from flexbert.cli.tables import print_table
from flexbert.errors import FlexBertError, UserError


def evaluate(
    checkpoint: Annotated[
        str,
        Argument(
            help="A model; a run's folder, for all its checkpoints; or upstream's GLUE YAML.", metavar="CHECKPOINT"
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        Argument(help="Changes to the config; or, with --test or --probes, more models.", metavar="[key=value]..."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="A folder for the runs and results.json. What it holds is not run again.")
    ] = None,
    tasks: Annotated[
        str | None,
        Option(help="glue (the default), superglue, all, names, or your own folders and YAML files: sst2,mine."),
    ] = None,
    seeds: Annotated[int | None, Option(min=1, help="Runs of each task; 3 by default.")] = None,
    data: Annotated[Path | None, Option(help="Read DATA/TASK/SPLIT.* instead of the hub.")] = None,
    test: Annotated[
        list[str] | None,
        Option(help="Score a finished model on this file or BEIR folder; or a language model, on plain text."),
    ] = None,
    probes: Annotated[Path | None, Option(help="Run the `probes` of this YAML file on the frozen model.")] = None,
    text_unit: Annotated[
        str | None, Option(help="For a language model, a text file's documents: line (the default), paragraph or file.")
    ] = None,
    mask_rate: Annotated[
        float | None, Option(min=0.001, max=1, help="The share of tokens that a masked LM predicts; 0.15 by default.")
    ] = None,
    text: Text = None,
    text_pair: TextPair = None,
    choices: Choices = None,
    label: Label = None,
    label_names: Annotated[str | None, Option(help="The file's names for the model's labels, in order: a,b,c.")] = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    allow: Allow = None,
    max_seq_len: AsTrained = None,
    unanswerable: Unanswerable = False,
    query_prompt: Annotated[str | None, Option(help="For a retriever: put this before each query.")] = None,
    document_prompt: Annotated[str | None, Option(help="For a retriever: put this before each document.")] = None,
    first_stage: Annotated[
        str | None, Option(help="For a reranker on a BEIR folder: the retriever, or TREC run, that gives candidates.")
    ] = None,
    precision: Precision = None,
    microbatch_tokens: MicrobatchTokens = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Fine-tune checkpoints on GLUE, SuperGLUE or your own tasks; or, with --test, score a finished model."""
    from flexbert.config.plugins import import_plug_ins

    reading = given(
        text=text,
        text_pair=text_pair,
        label=label,
        format=format,
        encoding=encoding,
        quoting=quoting,
        allow=allow or None,
        max_seq_len=max_seq_len,
    )
    reading |= given(choices=split_names(choices), label_names=split_names(label_names), columns=split_names(columns))
    reading |= given(text_unit=text_unit, mask_rate=mask_rate, unanswerable=unanswerable, first_stage=first_stage)
    reading |= given(query_prompt=query_prompt, document_prompt=document_prompt)
    choosing = given(tasks=tasks, seeds=seeds)
    if test or probes:
        settings = [each for each in overrides or [] if "=" in each and not Path(each).exists()]
        if settings or choosing or data:
            raise UserError("--test trains nothing, so it takes no --tasks, --seeds, --data or key=value. Remove them.")
        import_plug_ins(imports or [], Path.cwd())
        models, compute = [checkpoint, *(overrides or [])], compute_of(precision, microbatch_tokens)
        return _score(models, test or [], probes, reading, compute, out, as_json)
    if precision or microbatch_tokens:
        raise UserError("--precision and --microbatch-tokens are for --test. For the runs, pass precision=VALUE.")
    if imports:
        overrides = [f"imports={json.dumps(imports)}", *(overrides or [])]
    if reading:
        key = next(iter(reading))
        raise UserError(f"--{key.replace('_', '-')} is for --test. To set it for every task, pass task.{key}=VALUE.")

    from flexbert.experiments.benchmarks import plans_for
    from flexbert.experiments.suite import run_suite

    source: str | None = checkpoint
    if not is_yaml(checkpoint):
        plans = plans_for(split_names(tasks) or ["glue"], list(range(1, (seeds or 3) + 1)), data)
    elif choosing:
        raise UserError(f"{checkpoint} has its own tasks and seeds. Remove --{next(iter(choosing))}.")
    else:
        source, plans, folder = _from_upstream(Path(checkpoint), overrides or [], data)
        out, overrides = out or folder, []
    if not out:
        raise UserError("Name a folder for the runs with --out. To score a fine-tuned model instead, pass --test FILE.")
    rows, errors = run_suite(source, plans, out, overrides or [])
    if as_json:
        print(json.dumps(rows))
    else:
        _print_means(rows)
    if errors:
        headline = f"{len(errors)} runs failed; the same command tries them again."
        raise FlexBertError("\n".join([headline, *errors[:5]]))


def _from_upstream(path: Path, overrides: list[str], data: Path | None) -> tuple[str | None, Any, Path | None]:
    """Return the checkpoint, the task plans and the output folder of an upstream GLUE file, after `overrides`."""
    from flexbert.config.load import load_benchmark_file
    from flexbert.experiments.benchmarks import upstream_plans

    file = load_benchmark_file(path, overrides)
    folder = file.save_finetune_checkpoint_folder
    if folder and "://" in folder:
        folder = None
    return file.checkpoint, upstream_plans(file, data), Path(folder) if folder else None


def _score(
    models: list[str],
    files: list[str],
    probes: Path | None,
    reading: dict[str, Any],
    compute: Any,
    out: Path | None,
    as_json: bool,
) -> None:
    """Score models on test files or probes, print the results, and write `out`/test.json if `out` is given.

    `reading` holds the flags that say how to read the files. The JSON is an object for one model, and else a list.
    """
    from flexbert.inference.scores import score_models
    from flexbert.redact import redact
    from flexbert.system.files import check_output, write_output

    if out:
        check_output(out / "test.json")
    scores = score_models(models, files, probes, reading, compute)
    named = [redact({"checkpoint": name, "files": files}) | each for name, each in zip(models, scores, strict=True)]
    if out:
        with write_output(out / "test.json") as file:
            file.write(json.dumps(named if len(models) > 1 else named[0], indent=1).encode())
    if as_json:
        print(json.dumps(named if len(models) > 1 else scores[0]))
    else:
        _print_scores(named)


def _print_scores(scores: list[dict[str, Any]]) -> None:
    """Print a column of metrics for each model, and then each model's scores by class."""
    columns = []
    for each in scores:
        metrics = {name: value for name, value in each.items() if isinstance(value, float)}
        column = dict(metrics)
        for name in metrics:
            for bucket in each.get("by_length", []):
                column[f"{name}, up to {bucket['up_to']:,} tokens"] = bucket[name]
        for probe, values in each.get("probes", {}).items():
            column |= {f"{probe}: {name}": value for name, value in values.items()}
        columns.append(column)
    names = dict.fromkeys(name for column in columns for name in column)
    header = [each["checkpoint"] for each in scores]
    if len(scores) == 1 and "rows" in scores[0]:
        header = [f"On {scores[0]['rows']:,} rows"]
    table = [[name, *(f"{column[name]:.4f}" if name in column else "" for column in columns)] for name in names]
    print_table(["Metric", *header], table)

    for each in scores:
        table = [
            [name, *(f"{own[key]:.4f}" for key in ("precision", "recall", "f1")), f"{own['support']:,}"]
            for name, own in each.get("classes", {}).items()
        ]
        if table:
            title = "Class" if len(scores) == 1 else f"Class, by {each['checkpoint']}"
            print_table([title, "Precision", "Recall", "F1", "Support"], table)


def _print_means(rows: list[dict[str, Any]]) -> None:
    """Print the scores in percent. A loss keeps its own unit, and is left out of the mean over the tasks."""
    from flexbert.tasks.task import Task

    table = []
    means = defaultdict[str, dict[str, float]](dict)  # a task counts once, by its first set
    for row in rows:
        scale, form = (1, ".4g") if row["metric"] in Task.lower_is_better else (100, ".1f")
        spread = "" if row["std"] is None else f"± {scale * row['std']:{form}}"
        table.append(
            [row["checkpoint"], row["task"], row["set"], row["metric"], f"{scale * row['mean']:{form}}", spread]
        )
        if row["metric"] not in Task.lower_is_better:
            means[row["checkpoint"]].setdefault(row["task"], row["mean"])
    table += [[name, "mean", "", "", f"{100 * sum(each.values()) / len(each):.1f}", ""] for name, each in means.items()]
    print_table(["Checkpoint", "Task", "Set", "Metric", "Mean", "Std"], table)
