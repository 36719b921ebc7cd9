"""The model card of an export: what the model is, how to use it, and what its checkpoints record of its training.

A card is written to be published, so it names files and folders by their last part alone.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from flexbert.checkpoint.format import Checkpoint
from flexbert.config.model_section import GrowthConfig
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel, weights_digest
from flexbert.errors import FlexBertError
from flexbert.system.files import final_name, write_files
from flexbert.system.progress import format_count
from flexbert.watch.metrics_file import read_backwards

_MOST_LISTED = 100
_FIRST_VERSIONS = {
    "ModernBertDecoder": "4.54",
    "ModernBertForQuestionAnswering": "4.51",
    "ModernBertForMultipleChoice": "4.55",
}
_SENTENCE = '"The Rhine flows through Cologne."'
_QUESTION = '"Which river flows through Cologne?"'
_PIPELINES = {  # by the end of the class's name: the pipeline, and its arguments
    "ForMaskedLM": ("fill-mask", 'f"The Rhine flows through {pipe.tokenizer.mask_token}."'),
    "ForCausalLM": ("text-generation", '"The Rhine flows", max_new_tokens=8'),
    "ForSequenceClassification": ("text-classification", f"{_SENTENCE}, top_k=None"),
    "ForTokenClassification": ("token-classification", f'{_SENTENCE}, aggregation_strategy="simple"'),
}
_PLAIN_CALLS = {  # for the classes that have no pipeline in some version of transformers: the tag, and the code
    "": (
        "feature-extraction",
        f'print(model(**tokenizer({_SENTENCE}, return_tensors="pt")).last_hidden_state.shape)',
    ),
    "ForQuestionAnswering": (
        "question-answering",
        f'inputs = tokenizer({_QUESTION}, {_SENTENCE}, return_tensors="pt")\n'
        "output = model(**inputs)\n"
        "start, end = output.start_logits.argmax(), output.end_logits.argmax()\n"
        'print(tokenizer.decode(inputs["input_ids"][0, start : end + 1]))',
    ),
    "ForMultipleChoice": (
        "multiple-choice",
        'choices = ["The Rhine", "The Danube"]\n'
        f'inputs = tokenizer([{_QUESTION}] * 2, choices, padding=True, return_tensors="pt")\n'
        "print(choices[model(**{name: ids[None] for name, ids in inputs.items()}).logits.argmax()])",
    ),
}


class Usage(NamedTuple):
    """How to run an export."""

    library: str
    pipeline_tag: str
    snippet: str


def opening_arguments(folder: Path) -> str:
    """Return the arguments, as Python code, by which a library opens this export."""
    trust = ", trust_remote_code=True" if any(folder.glob("*.py")) else ""
    return json.dumps(final_name(folder.name), ensure_ascii=False) + trust


def usage_in_transformers(folder: Path, stored: StoredModel, suffix: str) -> Usage:
    """Return how to run an export whose class is `AutoModel` with this suffix."""
    arguments = opening_arguments(folder)
    if suffix in _PIPELINES:
        tag, call = _PIPELINES[suffix]
        if stored.task_inputs.get("text_pair") and tag == "text-classification":
            call = call.replace(_SENTENCE, f'{{"text": {_QUESTION}, "text_pair": {_SENTENCE}}}')
        code = f'from transformers import pipeline\n\npipe = pipeline("{tag}", {arguments})\nprint(pipe({call}))'
        return Usage("transformers", tag, code)
    tag, call = _PLAIN_CALLS.get(suffix, (_PLAIN_CALLS[""][0], ""))
    lines = [
        f"from transformers import {', '.join(sorted([f'AutoModel{suffix}', 'AutoTokenizer']))}\n",
        f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
        f"model = AutoModel{suffix}.from_pretrained({arguments})",
        call,
    ]
    return Usage("transformers", tag, "\n".join(lines))


def write_card(folder: Path, stored: StoredModel, usage: Usage) -> None:
    """Write README.md in an export that has its config.json.

    Args:
        folder: The export.
        stored: The model that it was written from.
        usage: How to run it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    stages, first_model = _stages(stored)
    base_model = first_model if first_model and _is_on_the_hub(first_model) else None
    architecture = config["architectures"][0]
    header = {
        "library_name": usage.library,
        "pipeline_tag": usage.pipeline_tag,
        "base_model": base_model,
        "datasets": sorted({name.split(":")[1] for each in stages for name in _files(each) if _is_dataset(name)}),
        "tags": list(dict.fromkeys([config["model_type"], "flexbert"])),
    }
    version = next((version for start, version in _FIRST_VERSIONS.items() if architecture.startswith(start)), "4.48")
    shape = " with {num_hidden_layers} layers of width {hidden_size:,}".format(**config) if stored.config else ""
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {_escape_markdown(final_name(folder.name))}",
        f"A {architecture}{shape}, exported by flexbert. It needs transformers {version} or later.",
        f"## Use\n\n```python\n{usage.snippet.strip()}\n```",
    ]
    if stored.labels:
        parts.append(f"## Labels\n\n{_listed(map(_escape_markdown, stored.labels))}")
    if stages:
        start = (
            f"from {_escape_markdown(base_model or _last_part(first_model))}" if first_model else "from random weights"
        )
        rows = [_stage_row(number, stage) for number, stage in enumerate(stages, start=1)]
        table = _markdown_table(["Stage", "Task", "Steps", "Tokens", "Length", "Data"], rows)
        parts.append(f"## Training\n\nIt was trained {start}.\n\n{table}")
        scores = [[_escape_markdown(name), f"{value:.4f}"] for name, value in _scores(stages[-1]).items()]
        if scores:
            note = "On the run's own evaluation data" + (
                ", which picked this checkpoint." if _best(stages[-1]) else "."
            )
            parts.append(f"## Scores\n\n{note}\n\n{_markdown_table(['Metric', 'Value'], scores)}")
    parts.append("<!-- Before you publish it, add its licence, its languages, and what it should not be used for. -->")
    write_files(folder, {"README.md": "\n\n".join(parts) + "\n"})


def _stages(stored: StoredModel) -> tuple[list[Checkpoint], str | None]:
    """Return the checkpoints that led to a model, the first one first; and the model before them, if there was one.

    An earlier run counts only if it is on this disk, and still has the weights that the next one started from.
    """
    stages: list[Checkpoint] = []
    source, path = None, stored.checkpoint
    while path and path not in [stage.path for stage in stages]:
        stage = Checkpoint.open(path)
        assert stage.saved
        stages.insert(0, stage)
        config, model = stage.config, stage.config["model"]
        named = model.get("pretrained_model_name") if model.get("use_pretrained") else None
        growth = config.get("init_from_checkpoint")
        candidates = [
            config.get("load_path"),
            growth and GrowthConfig(**growth).source,
            model.get("pretrained_checkpoint"),
        ]
        source, path = next(filter(None, [*candidates, named]), None), None
        if source and Path(source).expanduser().exists():
            with suppress(FlexBertError):  # the card then only names it
                earlier = read_model(source)
                is_same = weights_digest(earlier.weights) == stage.saved.run.input_digests.get("weights")
                path = earlier.checkpoint if is_same else None
    return stages, source


def _stage_row(number: int, stage: Checkpoint) -> list[str]:
    """Return the cells of one training run in the card's table: number, task, steps, tokens, length and data."""
    assert stage.saved
    run, config = stage.saved.run, stage.config
    task = (config.get("task") or {}).get("kind") or (config.get("objective") or {}).get("name") or run.model["task"]
    dataset = (config.get("train_loader") or {}).get("dataset") or {}
    length = (config.get("task") or dataset).get("max_seq_len")
    if config.get("task"):
        sources = [name if _is_dataset(name) else _last_part(name) for name in _files(stage)]
    elif dataset.get("streams"):
        sources = list(run.phases[-1].fingerprints)
    else:
        sources = [_last_part(dataset.get("remote") or dataset.get("local") or "")]
    tokens = format_count(stage.timestamp["token"])
    return [
        str(number),
        _escape_markdown(task),
        f"{stage.step:,}",
        tokens,
        f"{length:,}",
        _listed(map(_escape_markdown, sources)),
    ]


def _files(stage: Checkpoint) -> list[str]:
    """Return the training inputs that a fine-tuning checkpoint's config names, or [] for pretraining."""
    return (stage.config.get("task") or {}).get("train") or []


def _best(stage: Checkpoint) -> dict[str, Any]:
    """Return the scores that made this checkpoint its run's best, if it is."""
    best = stage.state.get("callbacks", {}).get("Scorer", {}).get("best") or {}
    return best if best.get("step") == stage.step else {}


def _scores(stage: Checkpoint) -> dict[str, float]:
    """Return the scores of this very checkpoint: from the file itself, or else from the run's metrics beside it."""
    sets = _best(stage).get("sets")
    if sets:
        return {f"{name}/{key}" if len(sets) > 1 else key: sets[name][key] for name in sets for key in sets[name]}
    line = next((each for each in read_backwards(stage.path.parent) if each["step"] == stage.step), {})
    scores = {
        key.removeprefix("metrics/eval/"): value for key, value in line.items() if key.startswith("metrics/eval/")
    }
    return {key: value for key, value in scores.items() if isinstance(value, float)}


def _is_dataset(name: str) -> bool:
    """Return whether `name` is a `dataset:OWNER/NAME` on the Hugging Face hub, and not a local folder."""
    return bool(re.match(r"dataset:[\w.-]+/[\w.-]+(:|$)", name)) and not Path(name.split(":")[1]).exists()


def _is_on_the_hub(name: str) -> bool:
    """Return whether this machine has fetched a model of that name. A folder that is gone may look like one too."""
    from huggingface_hub import try_to_load_from_cache

    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists()
    return bool(is_name) and isinstance(try_to_load_from_cache(name, "config.json"), str)


def _last_part(name: str) -> str:
    """Return the end of a path or URL, with its folder if that is only a checkpoint's or a pattern."""
    *folders, last = name.split("?")[0].rstrip("/").split("/")
    return f"{folders[-1]}/{last}" if folders and (last.endswith(".pt") or "*" in last) else last


def _escape_markdown(value: str) -> str:
    """Return a user's text so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(value.split()))


def _listed(names: Iterable[str]) -> str:
    """Join the names with commas. After the first 100, only count the rest."""
    names = list(names)
    more = f", and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
