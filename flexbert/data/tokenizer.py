"""Loading and storing tokenizers."""

import copy
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from flexbert.config.data import Masking
from flexbert.data.masking import Masker, Words
from flexbert.errors import UserError
from flexbert.system.files import write_files
from flexbert.system.hub import from_the_hub

log = logging.getLogger(__name__)

Tokenizer = Any  # transformers' tokenizer classes differ between its versions
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def load_tokenizer(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    try:
        return from_the_hub("tokenizer", folder if folder.is_dir() else name, AutoTokenizer.from_pretrained)
    except (OSError, ValueError) as error:
        where = "from its folder" if folder.is_dir() else "as no folder has that name, and the hub did not serve it"
        raise UserError(
            f"Cannot load the tokenizer {name!r} {where}: {str(error).splitlines()[0]}\n"
            "Name a folder that holds tokenizer.json, or a model on the Hugging Face hub."
        ) from None


def tokenizer_from(files: dict[str, str]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        return load_tokenizer(folder)


def portable_files(tokenizer: Tokenizer, max_length: int | None = None, token_types: bool = False) -> dict[str, str]:
    """The text of each file, by name. Unlike `save_pretrained`'s, they load in both transformers 4 and 5."""
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return files_for(fast_backend(tokenizer), roles, max_length or tokenizer.model_max_length, token_types)


def files_for(
    backend: Any, special_tokens: dict[str, str], max_length: int, token_types: bool = False
) -> dict[str, str]:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
        "model_max_length": max_length,
        **special_tokens,
    }
    return {"tokenizer_config.json": json.dumps(config, indent=1), "tokenizer.json": backend.to_str()}


def fast_backend(tokenizer: Tokenizer) -> Any:
    """A copy of the Rust tokenizer inside, which neither pads nor truncates."""
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer {tokenizer.name_or_path} has no tokenizer.json. Use its fast version.")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return backend


def special_ends(backend: Any) -> tuple[list[int], list[int]]:
    """The ids that it puts before a text, and after it."""
    wrapped = backend.encode("a")
    inside = [place for place, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
    return wrapped.ids[: inside[0]], wrapped.ids[inside[-1] + 1 :]


def warn_of_unused_special_tokens(tokenizer: Tokenizer, what: str) -> None:
    declared = [token for token in (tokenizer.cls_token, tokenizer.sep_token) if token]
    if declared and not tokenizer.num_special_tokens_to_add():
        log.warning(
            f"The tokenizer declares the special tokens {' and '.join(declared)} but never adds them, so {what} will "
            "have none. Give it a post-processor, as `flexbert tokenizer` does."
        )


def masker_for(tokenizer: Tokenizer, options: Masking | None = None) -> Masker:
    if tokenizer.mask_token_id is None:
        raise UserError(f"The tokenizer {tokenizer.name_or_path} has no mask token. Add one, or use another.")
    added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    words = Words.of(fast_backend(tokenizer)) if options and options.masking != "tokens" else None
    return Masker(len(tokenizer), tokenizer.mask_token_id, {*tokenizer.all_special_ids, *added}, options, words)


def settle_special_tokens(tokenizer: Tokenizer, stated: dict[str, int]) -> None:
    """`stated` has a config's ids by key. A loader's fills a role that the tokenizer lacks, as Gemma's lacks a mask."""
    for key, number in stated.items():
        role = key.rsplit(".", 1)[-1].removesuffix("_id")
        own = getattr(tokenizer, f"{role}_id")
        if ".dataset." in key and (
            number in tokenizer.added_tokens_decoder or (own is None and number < len(tokenizer))
        ):
            continue  # texts may be joined by another special token
        if own not in (None, number):
            raise UserError(
                f"{key} is {number}, but the tokenizer's {role}, {getattr(tokenizer, role)}, has the id {own}. "
                "Remove that key, or name the tokenizer that it was written for."
            )
        if own is None and "loader" in key:
            if number not in tokenizer.added_tokens_decoder:
                raise UserError(f"{key} is {number}, which is none of the tokenizer's added tokens. Correct it.")
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(number))
