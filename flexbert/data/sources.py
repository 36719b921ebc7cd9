"""Opening the datasets that a loader's config names, in whatever form they are stored."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from flexbert.config.data import DatasetConfig, LoaderConfig, Location
from flexbert.config.prepare import PrepareConfig
from flexbert.data.checks import RefusedData
from flexbert.data.hashing import digest_of
from flexbert.data.prepare.job import SUMMARY_NAME, Job
from flexbert.data.records.inputs import shard_inputs
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.index import Cut, LengthIndex
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import IO_THREADS, ShardFiles
from flexbert.data.tokenizer import Tokenizer, fast_backend
from flexbert.errors import UserError
from flexbert.system.files import cache_folder, is_writable
from flexbert.system.locks import locked
from flexbert.system.node import once_per_node
from flexbert.system.processes import usable_cores
from flexbert.system.progress import activity, phase
from flexbert.system.remote import Remote


class Source(Protocol):
    """What the data order needs of a corpus, or of a task's examples."""

    @property
    def index(self) -> LengthIndex: ...
    @property
    def origin(self) -> str: ...
    @property
    def is_plain(self) -> bool: ...


Sources = Mapping[str, Source]


def open_sources(
    loader: LoaderConfig, tokenizer: Callable[[], Tokenizer] | None = None, workers: int | None = None
) -> dict[str, NoStreamingDataset]:
    """Open the datasets of `loader`, by name.

    One rank of each node checks every local source, so that a mistake shows before the model is built. The others
    open a source when a step first needs it.

    Args:
        loader: The loader's config.
        tokenizer: Returns the tokenizer. It is called only for data that is still text.
        workers: The processes that index or tokenize; one for each core by default.
    """
    config, locations = loader.dataset, loader.dataset.locations
    cut = Cut(config.max_seq_len, split=config.long_documents == "split")
    sources: dict[str, NoStreamingDataset] = {}

    def open_all(names: list[str]) -> None:
        """Open these sources into `sources`, and tokenize any that is still text."""
        with ThreadPoolExecutor(IO_THREADS) as pool:
            each = pool.map if any(locations[name].remote for name in names) else map
            found = list(each(lambda name: _open_files(locations[name], config), names))
        for name, files in zip(names, found, strict=True):
            if tokenizer and not files.layout(0).token_column and "text" in files.layout(0).names:
                files = ShardFiles(
                    _tokenize_once(files, tokenizer(), workers or usable_cores(), config.check_tokenizer)
                )
            sources[name] = NoStreamingDataset(files, workers, locations[name].token_dtype)
            activity.ticks += 1

    def check_local_sources() -> dict[str, Any]:
        """Open the local sources, and return the summaries from which other ranks can open them lazily."""
        open_all([name for name, location in locations.items() if location.remote in (None, location.local)])
        return {name: source.summary(cut) for name, source in sources.items() if source.is_plain}

    for name, summary in once_per_node(["sources", config.to_dict()], check_local_sources).items():
        if name not in sources:
            sources[name] = NoStreamingDataset.from_summary(summary, cut)
    open_all([name for name in locations if name not in sources])
    return {name: sources[name] for name in locations}


def _open_files(location: Location, dataset: DatasetConfig) -> ShardFiles:
    """Return a dataset's shards: the local ones if they are complete or there is no remote, or else the remote ones."""
    url = "/".join(filter(None, [(location.remote or "").rstrip("/"), location.split]))
    local = Path(location.local).expanduser() / (location.split or "") if location.local else None
    if local and location.remote in (None, location.local):
        return ShardFiles(local, dataset.cache_limit)
    if local:
        with suppress(UserError):  # a whole local copy needs no network
            files = ShardFiles(local, dataset.cache_limit)
            if files.stamp:
                return files
    remote = Remote(url, location.download_retry or 0, location.download_timeout or 60)
    folder = local or cache_folder() / "remote" / digest_of(url)
    return RemoteShardFiles(remote, folder, dataset.cache_limit, whole_shards=bool(location.validate_hash))


def _tokenize_once(files: ShardFiles, tokenizer: Tokenizer, workers: int, checks: bool) -> Path:
    """Return the folder of a text dataset's tokens. The first process to come tokenizes it, once for a tokenizer."""
    some = range(0, len(files.shards), 1 + len(files.shards) // 16)
    probes = [files.probe(number).hex() for number in some] if files.is_plain else []
    name = f"flexbert-tokens-{digest_of((files.listing, probes, fast_backend(tokenizer).to_str()))}"
    homes = [files.folder / name, cache_folder() / "tokens" / name]
    out = next((home for home in homes if (home / SUMMARY_NAME).exists()), None)
    if not out:
        out = next(filter(is_writable, homes), homes[-1])
        with phase(f"Tokenizing {files.origin} once, into {out}"), locked(out / ".first-come.lock"):
            allow: Any = ["numbers"] if checks else ["numbers", "unknown_tokens"]
            config = PrepareConfig(
                inputs=[files.origin], tokenizer=tokenizer.name_or_path, out=str(out), validation=0, allow=allow
            )
            try:
                Job(config, tokenizer, shard_inputs(files.origin, files)).run(workers)
            except RefusedData as error:
                raise UserError(
                    f"{error.problem} If this is meant, set the dataset's check_tokenizer: false."
                ) from None
    return out / "train"
