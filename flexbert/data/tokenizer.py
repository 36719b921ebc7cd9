"""Loading tokenizers, adapting them to a task, and storing them."""

import copy
import json
import logging
import tempfile
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers, processors

from flexbert.config.data import Masking
from flexbert.data.masking import Masker, Words
from flexbert.errors import Outage, UserError
from flexbert.system.files import write_files
from flexbert.system.hub import from_the_hub

log = logging.getLogger(__name__)

Tokenizer = Any  # transformers' tokenizer classes differ between its versions
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


def has_tokenizer(folder: Path) -> bool:
    """Return whether a folder holds a vocabulary, in any of the files that transformers saves one in."""
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def load_tokenizer(name: str) -> Tokenizer:
    """Return the tokenizer in a folder, or that of a model on the hub, as transformers' `AutoTokenizer` loads it."""
    from transformers import AutoTokenizer, PretrainedConfig

    folder = Path(name).expanduser()
    advice = "Name a folder that a tokenizer's save_pretrained wrote, or a model on the Hugging Face hub."
    if folder.is_dir() and not has_tokenizer(folder):
        raise UserError(f"Cannot load the tokenizer {name!r}: it has no tokenizer.json or other vocabulary. {advice}")
    load = partial(AutoTokenizer.from_pretrained, trust_remote_code=False)
    settings = folder / "tokenizer_config.json"
    if not (folder / "tokenizer.json").exists() and settings.exists() and b'"tokenizer_class"' in settings.read_bytes():
        load = partial(load, config=PretrainedConfig())  # or transformers 5 wants a ModernBERT's tokenizer.json
    elif (folder / "modeling_flexbert.py").exists():
        load = partial(load, config=PretrainedConfig())  # or it warns that it does not know the model's type
    try:
        tokenizer = from_the_hub("tokenizer", folder if folder.is_dir() else name, load)
    except Outage:
        raise
    except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
        where = "from its folder" if folder.is_dir() else "as no folder has that name, and the hub did not serve it"
        cause = textwrap.shorten(str(error), 300)
        raise UserError(f"Cannot load the tokenizer {name!r} {where}: {cause}\n{advice}") from None
    if tokenizer.init_kwargs.get("auto_map"):
        raise UserError(f"The tokenizer {name!r} has its own code (auto_map), which flexbert does not run. {advice}")
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise UserError(
            f"The tokenizer {name!r} has only special tokens: {type(tokenizer).__name__} found no vocabulary that it "
            "reads. Add its tokenizer.json, or correct the tokenizer_class in its tokenizer_config.json."
        )
    return tokenizer


def tokenizer_from(files: dict[str, str]) -> Tokenizer:
    """Return the tokenizer that `portable_files` stored."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        return load_tokenizer(folder)


def portable_files(tokenizer: Tokenizer, max_length: int | None = None, token_types: bool = False) -> dict[str, str]:
    """Return a tokenizer's files as text, by name. Unlike `save_pretrained`'s, they load in transformers 4 and 5.

    Args:
        tokenizer: A fast tokenizer.
        max_length: Where `truncation=True` cuts a text, if not where it does now.
        token_types: Whether it is to return `token_type_ids`.
    """
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return files_for(fast_backend(tokenizer), roles, max_length or tokenizer.model_max_length, token_types)


def files_for(
    backend: Any, special_tokens: dict[str, str], max_length: int, token_types: bool = False
) -> dict[str, str]:
    """Return `portable_files` for a Rust tokenizer. `special_tokens` maps roles, such as `mask_token`, to tokens."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
        "model_max_length": max_length,
        **special_tokens,
    }
    if getattr(backend.pre_tokenizer, "add_prefix_space", False):
        config["add_prefix_space"] = True  # or transformers 4 turns it off
    return {"tokenizer_config.json": json.dumps(config, indent=1), "tokenizer.json": backend.to_str()}


def fast_backend(tokenizer: Tokenizer) -> Any:
    """Return a copy of the Rust tokenizer inside, which neither pads nor truncates."""
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer {tokenizer.name_or_path} has no tokenizer.json. Use its fast version.")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return backend


def lowercase_inputs(tokenizer: Tokenizer) -> None:
    """Make a tokenizer lowercase every text first."""
    _prepend_normalizer(tokenizer.backend_tokenizer, normalizers.Lowercase())


def separate_pairs(tokenizer: Tokenizer) -> None:
    """Make a tokenizer put a token between the texts of a pair, if it puts none: its separator, or its end of text."""
    backend = fast_backend(tokenizer)
    sequences = backend.encode(*[_sample_text(backend)] * 2).sequence_ids
    if None in sequences[sequences.index(0) : sequences.index(1)]:
        return
    separator = tokenizer.sep_token or tokenizer.eos_token
    if not separator:
        raise UserError(
            "The tokenizer puts no separator between the two texts of a pair, and has no sep_token or eos_token to "
            "put there. Name one in its tokenizer_config.json, or join the texts by a template: '{first} | {second}'."
        )
    prefix, suffix = (tokenizer.convert_ids_to_tokens(ids) for ids in special_ends(backend))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*prefix, "$A", *suffix],
        pair=[*prefix, "$A", separator, "$B:1", *(f"{token}:1" for token in suffix)],
        special_tokens=[(token, backend.token_to_id(token)) for token in dict.fromkeys([*prefix, separator, *suffix])],
    )
    log.info(f"The tokenizer put nothing between the two texts of a pair. This model's puts {separator} there.")


def splits_words_as_text(backend: Any) -> bool:
    """Return whether a Rust tokenizer gives a list of words the ids of those words joined by spaces."""
    words = ["the", "Cat", "sat", "."]
    return backend.encode(words, is_pretokenized=True).ids == backend.encode(" ".join(words)).ids


def add_prefix_space(backend: Any) -> None:
    """Make a Rust tokenizer give a word the same ids in running text and with `is_split_into_words=True`.

    A byte-level tokenizer keeps the space before a word in its token. So each input gets a space in front, and the
    offsets of a token leave its space out.
    """
    if splits_words_as_text(backend):
        return
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = True
    else:
        _prepend_normalizer(backend, normalizers.Prepend(" "))
    if any(start == 1 < end for start, end in backend.encode("a a").offsets):  # a token covers the space
        others = [backend.post_processor] if backend.post_processor else []
        backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), *others])


def _sample_text(backend: Any) -> str:
    """Return a text that has at least one token, even under a tokenizer that drops unknown characters."""
    if backend.encode("a", add_special_tokens=False).ids:
        return "a"
    return backend.decode(list(range(backend.get_vocab_size())[-64:]))


def _prepend_normalizer(backend: Any, normalizer: Any) -> None:
    backend.normalizer = normalizers.Sequence([normalizer, backend.normalizer]) if backend.normalizer else normalizer


def special_ends(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a Rust tokenizer puts before a text, and those that it puts after it."""
    wrapped = backend.encode(_sample_text(backend))
    inside = [place for place, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
    return wrapped.ids[: inside[0]], wrapped.ids[inside[-1] + 1 :]


def warn_of_unused_special_tokens(tokenizer: Tokenizer, what: str) -> None:
    """Warn that `what` will lack [CLS] and [SEP], if the tokenizer has them and never adds them."""
    declared = [token for token in (tokenizer.cls_token, tokenizer.sep_token) if token]
    if declared and not tokenizer.num_special_tokens_to_add():
        log.warning(
            f"The tokenizer declares the special tokens {' and '.join(declared)} but never adds them, so {what} will "
            "have none. Give it a post-processor, as `flexbert tokenizer` does."
        )


def masker_for(tokenizer: Tokenizer, options: Masking | None = None) -> Masker:
    """Return a `Masker` for this tokenizer's ids, which never masks a special token."""
    if tokenizer.mask_token_id is None:
        raise UserError(f"The tokenizer {tokenizer.name_or_path} has no mask token. Add one, or use another.")
    added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    words = Words.of(fast_backend(tokenizer)) if options and options.masking != "tokens" else None
    return Masker(len(tokenizer), tokenizer.mask_token_id, {*tokenizer.all_special_ids, *added}, options, words)


def resolve_special_tokens(tokenizer: Tokenizer, stated: dict[str, int]) -> None:
    """Check the special token ids that a config states against the tokenizer, and set any that it lacks.

    Args:
        tokenizer: If it lacks a role, as Gemma's lacks a mask token, it gets the id that a loader's section states.
        stated: The ids, by their dotted keys.
    """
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
