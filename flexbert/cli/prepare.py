"""Commands that read raw text."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flexbert.cli.options import Allow, Columns, Encoding, Quoting, Workers, given, is_yaml, split_names
from flexbert.cli.tables import print_table
from flexbert.errors import UserError

if TYPE_CHECKING:
    from flexbert.data.prepare.vocabulary import Input

Inputs = Annotated[
    list[str], Argument(help="Files, folders, globs, URLs, or dataset:NAME:CONFIG:SPLIT.", metavar="INPUT...")
]
Format = Annotated[str | None, Option(help="text, jsonl, csv, tsv, parquet, arrow or fasta, if the names do not tell.")]
Text = Annotated[str | None, Option(help="The column or key that holds the text; text by default.")]
TextUnit = Annotated[str | None, Option(help="A document in a text file: a line (default), paragraph or file.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Skip and count records that cannot be read.")]


def prepare(
    inputs: Inputs,
    tokenizer: Annotated[str | None, Option(help="A tokenizer's folder or hub name.")] = None,
    out: Annotated[str | None, Option(help="Where to write train/ and validation/.")] = None,
    max_seq_len: Annotated[int | None, Option(help="The longest document; no limit by default.")] = None,
    long_documents: Annotated[str | None, Option(help="split (default) or cut texts past that length.")] = None,
    validation: Annotated[float | None, Option(help="The share of texts to hold out; 0.01 by default.")] = None,
    shard_mb: Annotated[float | None, Option(help="The size of a shard; 64 by default.")] = None,
    pairs: Annotated[bool, Option("--pairs", help="Rows are queries with documents, for a retriever.")] = False,
    query_prompt: Annotated[str | None, Option(help="With --pairs: put this before each query.")] = None,
    document_prompt: Annotated[str | None, Option(help="With --pairs: put this before each document.")] = None,
    keep: Annotated[list[str] | None, Option(help="Keep only such rows: 'language=en,de', 'score>=3'.")] = None,
    drop: Annotated[list[str] | None, Option(help="Drop such rows. Both options may be given often.")] = None,
    drop_duplicates: Annotated[bool, Option("--drop-duplicates", help="Keep the first copy of each text.")] = False,
    min_tokens: Annotated[int | None, Option(help="Drop texts with fewer tokens.")] = None,
    format: Format = None,
    text: Text = None,
    columns: Columns = None,
    text_unit: TextUnit = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    skip_bad: SkipBad = False,
    allow: Allow = None,
    workers: Workers = None,
) -> None:
    """Tokenize text into MDS shards. INPUT may also be one YAML file of these options."""
    from flexbert.config.load import read_yaml, resolve
    from flexbert.config.prepare import PrepareConfig
    from flexbert.config.section import parse
    from flexbert.data.prepare.job import Job
    from flexbert.data.tokenizer import load_tokenizer
    from flexbert.system.processes import array_task, usable_cores

    flags = given(
        tokenizer=tokenizer,
        out=out,
        max_seq_len=max_seq_len,
        long_documents=long_documents,
        validation=validation,
        shard_mb=shard_mb,
        pairs=pairs,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        keep=keep or None,
        drop=drop or None,
        drop_duplicates=drop_duplicates,
        min_tokens=min_tokens,
        allow=allow or None,
        **given(format=format, text=text, columns=split_names(columns), text_unit=text_unit),
        **given(encoding=encoding, quoting=quoting, skip_bad=skip_bad),
    )
    is_a_file = len(inputs) == 1 and is_yaml(inputs[0])
    settings = (resolve(read_yaml(Path(inputs[0])), inputs[0]) if is_a_file else {"inputs": inputs}) | flags
    if missing := [name for name in ("tokenizer", "out") if name not in settings]:
        raise UserError(f"Pass --{missing[0]}.")
    config = parse(PrepareConfig, settings, inputs[0] if is_a_file else "The command")
    job = Job(config, load_tokenizer(config.tokenizer))
    if counts := job.run(workers or usable_cores(), *array_task()):
        _print_summary(job.out, counts)
        print(job.account(counts))


def tokenizer(
    inputs: Inputs,
    out: Annotated[Path, Option(help="The folder to write it to.")],
    vocab_size: Annotated[int, Option(help="The number of tokens, with the special ones.")] = 32768,
    max_characters: Annotated[int, Option(min=1, help="How much text to learn from.")] = 2_000_000_000,
    weights: Annotated[str | None, Option(help="Each input's share of that text, such as 2,1,1.")] = None,
    extend: Annotated[str | None, Option(help="Add to this tokenizer, and keep its ids: a folder or hub name.")] = None,
    nfc: Annotated[bool, Option("--nfc", help="Normalize text to NFC, as ModernBERT's tokenizer does.")] = False,
    format: Format = None,
    text: Text = None,
    columns: Columns = None,
    text_unit: TextUnit = None,
    encoding: Encoding = None,
    quoting: Quoting = None,
    skip_bad: SkipBad = False,
) -> None:
    """Train a byte-level BPE tokenizer, or extend a tokenizer, and show its tokens per word on each input."""
    from flexbert.config.prepare import TextInputs
    from flexbert.config.section import parse
    from flexbert.data.prepare.vocabulary import TextSample, extend_tokenizer, train_tokenizer

    if extend and nfc:
        raise UserError("An extended tokenizer normalizes text as it did before. Leave out --nfc.")
    flags = given(format=format, text=text, columns=split_names(columns), text_unit=text_unit)
    flags |= given(encoding=encoding, quoting=quoting, skip_bad=skip_bad)
    sample = TextSample(
        parse(TextInputs, {"inputs": inputs, **flags}, "The command"), max_characters, _parse_weights(weights)
    )
    if extend:
        old, new = extend_tokenizer(sample, out, vocab_size, extend)
    else:
        old, new = None, train_tokenizer(sample, out, vocab_size, nfc)
    _print_tokens_per_word(sample.inputs, new, old)
    size = new.get_vocab_size()
    added = f", {size - old.get_vocab_size():,} of them new," if old else ""
    shortfall = f" (the text has too few distinct words for {vocab_size:,})" if size < vocab_size else ""
    print(f"Wrote a tokenizer of {size:,} tokens{added} to {out}{shortfall}.")
    if bad := sum(each.bad for each in sample.inputs):
        print(f"{bad:,} bad records were skipped.")


def _parse_weights(text: str | None) -> list[float] | None:
    """Parse `--weights`, such as `2,1,1`, into positive numbers. Return None if it is unset."""
    try:
        weights = None if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        weights = [0]
    if not all(0 < weight < math.inf for weight in weights or []):
        raise UserError(f"--weights takes numbers above zero, such as 2,1,1, and not {text!r}.")
    return weights


def _print_tokens_per_word(inputs: list["Input"], new: Any, old: Any) -> None:
    """Print each input's characters per token and tokens per word with the `new` tokenizer, and with `old` if given."""

    def ratios_of(texts: list[str]) -> list[str]:
        """Return the table's cells for these texts. A word is what lies between spaces."""
        words, characters = sum(len(text.split()) for text in texts), sum(map(len, texts))
        tokens, *before = (
            sum(map(len, each.encode_batch_fast(texts, add_special_tokens=False))) for each in (new, old) if each
        )
        ratios = (characters, tokens), (tokens, words), *((count, words) for count in before)
        return [f"{above / below:.2f}" if below else "" for above, below in ratios]

    total = sum(each.characters for each in inputs)
    header = ["Input", "Share", "Characters per token", "Tokens per word", *(["Before"] if old else [])]
    print_table(header, ([each.name, f"{each.characters / total:.1%}", *ratios_of(each.excerpt)] for each in inputs))


def _print_summary(out: Path, counts: dict[str, int]) -> None:
    for split in ("train", "validation"):
        documents = counts.get(f"{split}_documents", 0)
        tokens = counts.get(f"{split}_tokens", 0)
        print(f"{out / split}: {documents:,} documents, {tokens:,} tokens" if documents else f"No {split} split.")
    kept, found = counts["kept_tokens"], counts["text_tokens"]
    print(f"Kept {kept:,} of the texts' {found:,} tokens ({kept / found:.1%}).")
