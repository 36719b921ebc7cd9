"""Checking that a dataset's ids are those of a run's tokenizer: by the identity that it holds, or else by a sample."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.config.data import DatasetConfig
from flexbert.data.identity import FILE_NAME, Identity, backend_of
from flexbert.data.prepare.job import SUMMARY_NAME
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import ShardFiles
from flexbert.data.tokenizer import Tokenizer, fast_backend, special_ends
from flexbert.errors import UserError
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

_DOCUMENTS_SAMPLED, _FEWEST_TO_JUDGE = 32, 8
_NEARLY_ALL = 0.9  # a fraction of the sampled documents
_MASKED = "hold the tokenizer's mask token, so they may be masked already, or from another tokenizer"
_PADDED = "are padded, and no attention_mask column says so: the padding will be trained on and counted"
_SOURCES_SHOWN, _TOKENS_SHOWN = 3, 40
_SOURCES_ALWAYS_SAMPLED = 20  # more would slow a resume, or cost a remote or compressed source a whole shard each


def check_sources(
    sources: Mapping[str, NoStreamingDataset], tokenizer: Tokenizer, config: DatasetConfig, is_a_restart: bool
) -> None:
    """Raise an error if a source was not made with `tokenizer`. On a restart, fewer sources are sampled."""
    backend, checked, unknown, told = fast_backend(tokenizer), set[str | None](), [], set[str]()
    for source in sources.values():
        identity = stored_identity(source.files)
        if identity is None:
            unknown.append(source)
        elif identity not in checked:
            checked.add(identity)
            own = source.files.folder.parent / "tokenizer"
            fix = f"Set model.tokenizer_name to {own if own.is_dir() else 'that one'}, or prepare the data again."
            Identity.from_json(identity, f"{source.origin}/{FILE_NAME}").check(backend, source.origin, fix)

    for place, source in enumerate(unknown):
        if place >= _SOURCES_ALWAYS_SAMPLED and (is_a_restart or not source.is_plain):
            continue
        activity.ticks += 1
        in_first_shard = source.files.shards[0].samples
        numbers = np.linspace(0, min(in_first_shard, 4 * _DOCUMENTS_SAMPLED) - 1, _DOCUMENTS_SAMPLED, dtype=int)
        documents = list(filter(len, source.files.read(np.unique(numbers))))
        if not documents:
            continue
        doubt = _check_special_tokens(documents, tokenizer, backend, config, source.origin)
        if doubt in (_MASKED, _PADDED) and not is_a_restart:
            raise UserError(
                f"The documents of {source.origin} {doubt}. {_preview(documents, backend)} Write the data again; or "
                "if this is meant, set the dataset's check_tokenizer: false."
            )
        if doubt and doubt not in told:
            told.add(doubt)
            log.warning(f"The documents of {source.origin} {doubt}. {_preview(documents, backend)}")
        elif place < _SOURCES_SHOWN:
            log.info(f"{source.origin} does not name its tokenizer. {_preview(documents, backend)}")


def stored_identity(files: ShardFiles) -> str | None:
    """Return the fingerprint (`Identity`, as JSON) of the tokenizer that made a dataset, or None if it is unknown.

    If no fingerprint is stored, it is computed from the `tokenizer` folder that `prepare` wrote beside the split.
    """
    if isinstance(files, RemoteShardFiles):
        return files.texts.get(FILE_NAME)
    with suppress(FileNotFoundError):
        return (files.folder / FILE_NAME).read_text("utf-8", "replace")
    with suppress(FileNotFoundError):
        is_of_text = "tokenized_texts" not in (files.folder.parent / SUMMARY_NAME).read_text()
        if is_of_text and files.folder.name in ("train", "validation"):
            return _identity_in(files.folder.parent / "tokenizer" / "tokenizer.json")
    return None


_identities: dict[int, str] = {}  # by the hash of a tokenizer's text, which a mixture's sources mostly share


def _identity_in(path: Path) -> str:
    """Return the fingerprint, as JSON, of the tokenizer.json at `path`. It is cached by the file's text."""
    text = path.read_text("utf-8", "replace")
    if hash(text) not in _identities:
        _identities[hash(text)] = Identity.of(backend_of({"tokenizer.json": text}, path.parents[1])).to_json()
    return _identities[hash(text)]


def _check_special_tokens(
    documents: list[np.ndarray], tokenizer: Tokenizer, backend: Any, config: DatasetConfig, origin: str
) -> str | None:
    """Raise an error if the documents begin and end with another tokenizer's special tokens.

    Return the text of a lesser problem, such as padding or mask tokens in the data, or None.
    """
    prefix, suffix = special_ends(backend)
    first, last = _common_id(documents, 0), _common_id(documents, -1)
    inside = Counter(np.concatenate([document[1:-1] for document in documents]).tolist())
    never_framing = {tokenizer.pad_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id}
    framing = {*prefix, *suffix, config.bos_token_id, config.eos_token_id}
    framing |= {getattr(tokenizer, f"{role}_token_id") for role in ("cls", "sep", "bos", "eos")}
    framing |= backend.get_added_tokens_decoder().keys() - never_framing  # such as a language's tag

    if first is not None and len(documents) >= _FEWEST_TO_JUDGE:
        # Where texts were joined, a start follows an end. Text that is cut to a length may have lost its end.
        stands_apart = inside[first] <= (0 if last is None else inside[last])
        is_foreign = first not in framing and (first in never_framing or last not in framing - {None})
        is_swapped = [last, first] == prefix + suffix and first != last
        is_a_word = first not in never_framing and last is None and first < backend.get_vocab_size()
        if stands_apart and ((is_foreign and not is_a_word) or is_swapped):
            ours = f"begins a text with the id {prefix[0]}" if prefix else "has no such special token"
            raise UserError(
                f"{origin} seems to be made with another tokenizer: its documents begin with the id {first}, and "
                f"this one {ours}. {_preview(documents, backend)} Set model.tokenizer_name to the tokenizer that "
                "made the data. If it is the right one, set the dataset's check_tokenizer: false."
            )
    if inside[tokenizer.mask_token_id] > len(documents):
        return _MASKED
    is_padding = tokenizer.pad_token_id not in framing
    if is_padding and inside[tokenizer.pad_token_id] > len(documents):
        return _PADDED
    if prefix and first != prefix[0] and config.eos_token_id is None and config.bos_token_id is None:
        return f"do not begin with {backend.id_to_token(prefix[0])}, so they may be from another tokenizer"
    return None


def _common_id(documents: list[np.ndarray], place: int) -> int | None:
    """Return the token id that at least 90% of the documents have at index `place`, or None."""
    ((token, count),) = Counter(int(document[place]) for document in documents).most_common(1)
    return token if count >= _NEARLY_ALL * len(documents) else None


def _preview(documents: list[np.ndarray], backend: Any) -> str:
    """Return a sentence that shows the start of the first document, decoded by `backend`."""
    ids = documents[0][:_TOKENS_SHOWN].astype(np.int64).clip(0, 2**31).tolist()
    return f"With this one, the first reads: {backend.decode(ids, skip_special_tokens=False)!r}"
