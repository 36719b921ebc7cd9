"""Commands that look at tokenized data."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Config, Json, Overrides, TokenDtype, Workers, is_yaml
from flexbert.errors import UserError

if TYPE_CHECKING:
    from flexbert.config.run import RunConfig
    from flexbert.data.storage.dataset import NoStreamingDataset
    from flexbert.data.storage.index import Cut

_DOCUMENTS_LISTED = 20


def index(
    target: Annotated[Path, Argument(help="A config, a recipe, or prepared data.", metavar="CONFIG|DATASET")],
    overrides: Overrides = None,
    max_seq_len: Annotated[int | None, Option(min=1, help="For a dataset: also sum its lengths at this cut.")] = None,
    checksums: Annotated[bool, Option(help="Read all the data, so that every later read can be checked.")] = True,
    token_dtype: TokenDtype = None,
    workers: Workers = None,
) -> None:
    """Build the length index and the checksums ahead of a job, so that no GPU waits for it."""
    from flexbert.config.stages import load_stages, stages_left
    from flexbert.data.storage.checksums import write_checksums
    from flexbert.data.storage.dataset import NoStreamingDataset
    from flexbert.data.storage.index import Cut
    from flexbert.data.storage.manifest import find_splits
    from flexbert.data.storage.remote_shards import RemoteShardFiles
    from flexbert.system.processes import usable_cores

    datasets: list[tuple[NoStreamingDataset, Cut | None]] = []
    if is_yaml(target):
        configs = [stage.config for stage in stages_left(load_stages(target, overrides or []))]
        if all(config.task for config in configs):
            raise UserError(f"{target} fine-tunes, and a task's examples need no index.")
        datasets = _datasets_of(configs, workers)
    elif overrides:
        raise UserError("Name one dataset, or a config with key=value overrides.")
    else:
        cut = Cut(max_seq_len) if max_seq_len else None
        datasets = [(NoStreamingDataset(folder, workers, token_dtype), cut) for folder in find_splits(target)]
    for dataset, cut in datasets:
        if cut:
            dataset.index.block_totals(cut)
        if checksums and not isinstance(dataset.files, RemoteShardFiles):  # that would download all of it
            write_checksums(dataset.files, dataset.index, workers or usable_cores())
        print(f"{dataset.files.origin}: {len(dataset):,} documents, {dataset.index.meta.tokens:,} tokens")


def _datasets_of(configs: list["RunConfig"], workers: int | None) -> list[tuple["NoStreamingDataset", "Cut | None"]]:
    """Open the datasets that these stages read, each with the way in which its documents are cut."""
    from flexbert.data.order.plan import order_of
    from flexbert.data.sources import open_sources

    def tokenizer() -> Any:
        """Return the first stage's tokenizer, since a later stage's may be in a checkpoint that is yet to be saved."""
        from flexbert.training.pretrained import find_tokenizer

        return find_tokenizer(config if config.model.tokenizer_name else configs[0])

    datasets: list[Any] = []
    for config in configs:
        for loader in [] if config.task else config.loaders_in_use:
            datasets += [(source, order_of(loader).cut) for source in open_sources(loader, tokenizer, workers).values()]
    return datasets


def batch(
    config: Config,
    step: Annotated[int, Option(min=1, help="The step, counted from 1.")],
    overrides: Overrides = None,
    stage: Annotated[str | None, Option(help="For a recipe: the stage's name.")] = None,
    world_size: Annotated[int, Option(min=1, help="For the batch-size warmup of a run with no checkpoint.")] = 1,
    as_json: Json = False,
) -> None:
    """Show the documents of any step, past or future, without training."""
    from flexbert.config.stages import load_stages
    from flexbert.training.lookup import describe_step
    from flexbert.training.stages import expected_start

    stages = load_stages(config, overrides or [])
    names = [each.name for each in stages]
    if (stage or "") not in names:
        fix = f"Pass --stage with one of: {', '.join(names)}." if names[0] else "Remove --stage."
        raise UserError(f"{config} {'is' if names[0] else 'is not'} a recipe. {fix}")
    so_far = stages[: names.index(stage or "") + 1]
    description = describe_step(so_far[-1].config, step, world_size, expected_start(so_far, world_size))
    print(json.dumps(description) if as_json else _format_step(description))


def _format_step(description: dict[str, Any]) -> str:
    documents = description["documents"]
    lines = [
        f"step {description['step']}: {len(documents):,} documents, {description['tokens']:,} tokens, "
        f"batch_digest {description['batch_digest']}",
        *("  " + "  ".join(f"{key} {value}" for key, value in each.items()) for each in documents[:_DOCUMENTS_LISTED]),
    ]
    if len(documents) > _DOCUMENTS_LISTED:
        lines.append(f"  and {len(documents) - _DOCUMENTS_LISTED:,} more; --json lists them all")
    return "\n".join(lines)
