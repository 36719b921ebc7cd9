"""The command that shows what a checkpoint or a dataset holds."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Json, TokenDtype
from flexbert.cli.tables import print_table
from flexbert.errors import UserError

_USUAL_CUTS = [128, 512, 1024, 8192]


def inspect(
    path: Annotated[Path, Argument(help="A checkpoint, a run's folder or a dataset.", metavar="CHECKPOINT|DATASET")],
    max_seq_len: Annotated[
        int | None, Option(min=1, help="Dataset: show the share of tokens lost at this cut.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="Dataset: decodes the samples. Prepared data has its own.")] = None,
    samples: Annotated[int, Option(min=0, help="Dataset: how many documents to show.")] = 3,
    verify: Annotated[
        bool, Option("--verify", help="Check every byte of a dataset, or of all a run's checkpoints.")
    ] = False,
    token_dtype: TokenDtype = None,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's step, tokens, data position and config; or a dataset's size, lengths and samples."""
    if not path.exists():
        raise UserError(f"There is nothing at {path}. Name a checkpoint, a run's folder or a dataset.")
    if path.is_file() or any(path.glob("*.pt")):
        _show_checkpoint(path, as_json, verify)
        return

    from flexbert.data.identity import Identity
    from flexbert.data.prepare.job import SUMMARY_NAME
    from flexbert.data.provenance import stored_identity
    from flexbert.data.storage.dataset import NoStreamingDataset, describe_dataset, verify_dataset
    from flexbert.data.storage.indexing import check_against_index
    from flexbert.data.storage.manifest import find_splits
    from flexbert.data.storage.shards import ShardFiles
    from flexbert.data.tokenizer import fast_backend, load_tokenizer

    for folder in find_splits(path):
        if verify:
            check_against_index(ShardFiles(folder))
        dataset = NoStreamingDataset(folder, token_dtype=token_dtype)
        own = folder.parent / "tokenizer" if (folder.parent / SUMMARY_NAME).exists() else None
        decoder = load_tokenizer(tokenizer or str(own)) if tokenizer or own else None
        if decoder and (identity := stored_identity(dataset.files)):
            Identity.from_json(identity, folder).check(fast_backend(decoder), folder, "Name that one with --tokenizer.")
        found = describe_dataset(dataset, [max_seq_len] if max_seq_len else _USUAL_CUTS, samples, decoder)
        if verify:
            found["largest_token_id"] = verify_dataset(dataset, decoder and len(decoder))
        if as_json:
            print(json.dumps(found))
        else:
            _print_dataset(found)


def _show_checkpoint(path: Path, as_json: bool, verify: bool) -> None:
    import yaml

    from flexbert.checkpoint.format import open_checkpoint
    from flexbert.convert.describe import describe_checkpoint

    for each in sorted(path.glob("*.pt")) if verify else ():
        open_checkpoint(each, verify=True)
    found = describe_checkpoint(path)
    print(json.dumps(found) if as_json else yaml.safe_dump(found, sort_keys=False, allow_unicode=True).rstrip())


def _print_dataset(found: dict[str, Any]) -> None:
    headline = "{dataset}: {documents:,} documents, {tokens:,} tokens, {shards:,} shards; the longest has {longest:,}"
    print(headline.format(**found))
    counts = found["documents_up_to_length"]
    most = max(counts.values())
    rows = [[f"{edge:,}", f"{count:,}", "#" * round(40 * count / most)] for edge, count in counts.items()]
    print_table(["Length up to", "Documents", ""], rows)
    losses = (f"{lost:.1%} at max_seq_len {cut}" for cut, lost in found["share_lost_at_max_seq_len"].items())
    print(f"Tokens lost: {', '.join(losses)}")
    for number, start in found["samples"].items():
        print(f"Document {number} begins: {start!r}")
    if "largest_token_id" in found:
        verdict = (
            "is sound" if found["has_checksums"] else "is sound in form, but has no checksums to show a changed token"
        )
        print(f"Every shard {verdict}. The largest token id is {found['largest_token_id']}.")
    print()
