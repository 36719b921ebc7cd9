"""Sample a corpus, and train a byte-level BPE tokenizer on it or add tokens to an existing one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from flexbert.config.prepare import TextInputs
from flexbert.data.prepare.texts import BAD, read_texts
from flexbert.data.records import InputFile, find_inputs
from flexbert.data.tokenizer import TOKENIZER_FILES, fast_backend, files_for, load_tokenizer, portable_files
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import write_files
from flexbert.system.progress import phase

EXCERPT_CHARACTERS = 1 << 19
SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}

# Letters, combining marks, zero-width joiners, and the signs inside Armenian, Hebrew, Tibetan and Mongolian words.
_LETTERS = r"[\p{L}\p{M}\u200c\u200d\u055b\u055c\u055e\u05f3\u05f4\u0f0b\u180e]*"
_WORD = rf"\p{{L}}{_LETTERS}(?:(?<=\p{{Cyrillic}})['\u2019]\p{{Cyrillic}}{_LETTERS})*"  # Ukrainian's have apostrophes
# All other text is split as GPT-2 and ModernBERT split it.
WORDS = rf"'s|'t|'re|'ve|'m|'ll|'d| ?{_WORD}| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_FIRST_SYMBOL = 0x10000  # no character from here on is white space


@dataclass
class Input:
    """A file, folder or glob as the user named it, and what was read of it."""

    name: str
    files: list[InputFile]
    characters: int = 0  # with their repeats
    bad: int = 0
    excerpt: list[str] = field(default_factory=list)


class TextSample:
    """The text that a tokenizer learns from: the start of every file, up to `max_characters` in all.

    `weights` are the inputs' shares of the characters. An input that is too small for its share is repeated.
    """

    def __init__(self, settings: TextInputs, max_characters: int, weights: Sequence[float] | None = None) -> None:
        if weights and len(weights) != len(settings.inputs):
            raise UserError(
                f"There are {len(weights)} weights for {len(settings.inputs)} inputs. Give one for each, "
                "and put a glob in quotes to make its files one input."
            )
        self.settings, self.max_characters = settings, max_characters
        self.inputs = [Input(name, find_inputs([name], settings.format)) for name in settings.inputs]
        self.shares = [weight / sum(weights) for weight in weights] if weights else None

    def __iter__(self) -> Iterator[str]:
        """Yield the texts. Iterate only once, since it fills in the inputs' counts."""
        repeats = self._repeats(self.shares) if self.shares else [1] * len(self.inputs)
        for number, each in enumerate(self.inputs):
            if self.shares:
                budget = self.max_characters * self.shares[number]
            else:  # every file gets an even share of what those before it left
                left = self.max_characters - sum(other.characters for other in self.inputs)
                budget = left * len(each.files) / sum(len(other.files) for other in self.inputs[number:])
            read = 0
            for text in self._start_of(each, budget):
                if read < EXCERPT_CHARACTERS:
                    each.excerpt.append(text[:EXCERPT_CHARACTERS])
                read += len(text)
                while each.characters + len(text) / 2 < read * repeats[number]:
                    each.characters += len(text)
                    yield text

    def _repeats(self, shares: list[float]) -> list[float]:
        """Return how often to repeat each input, so that each makes up its fraction `shares` of the characters."""
        with phase("Measuring the inputs"):
            pairs = list(zip(self.inputs, shares, strict=True))
            sizes = [sum(map(len, self._start_of(each, self.max_characters * share))) for each, share in pairs]
        if 0 in sizes:
            raise UserError(f"{self.inputs[sizes.index(0)].name} holds no text. Check it, and --text.")
        total = min(self.max_characters, max(size / share for size, share in zip(sizes, shares, strict=True)))
        return [total * share / size for size, share in zip(sizes, shares, strict=True)]

    def _start_of(self, each: Input, budget: float) -> Iterator[str]:
        """Yield about `budget` characters of an input, taken evenly from the start of each of its files."""
        read = each.bad = 0
        for number, file in enumerate(each.files):
            until = read + (budget - read) / (len(each.files) - number)
            for text in read_texts([file], self.settings):
                each.bad += text == BAD
                if isinstance(text, str):
                    yield text
                    read += len(text)
                    if read >= until:
                        break


def train_tokenizer(sample: TextSample, out: Path, vocab_size: int, nfc: bool = False) -> Tokenizer:
    """Train a tokenizer, write it to `out`, and return it.

    Args:
        sample: The text to learn from.
        out: A folder that holds no tokenizer yet.
        vocab_size: The number of tokens. There are fewer if the text has too few distinct words.
        nfc: Whether the tokenizer normalizes text to NFC.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    least = len(alphabet) + len(SPECIAL_TOKENS)
    if vocab_size < least:
        raise UserError(f"--vocab-size must be at least {least}: one token for each byte, and the special tokens.")
    _refuse_existing_tokenizer(out)

    tokenizer = Tokenizer(models.BPE())
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = _words_as_bytes(), decoders.ByteLevel()
    # A word's token holds the space before it, so the mask token must take that space too.
    specials = [AddedToken(token, lstrip=role == "mask", special=True) for role, token in SPECIAL_TOKENS.items()]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    _train(tokenizer, sample, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    write_files(out, files_for(tokenizer, {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}, 8192))
    return tokenizer


def extend_tokenizer(sample: TextSample, out: Path, vocab_size: int, name: str) -> tuple[Tokenizer, Tokenizer]:
    """Add tokens to the tokenizer `name`, up to `vocab_size`, and write it to `out`. Return the old and the new one.

    Every old id keeps its token.
    """
    _refuse_existing_tokenizer(out)
    loaded = load_tokenizer(name)
    old = fast_backend(loaded)
    ids = dict(sorted(old.get_vocab().items(), key=lambda each: each[1]))
    if list(ids.values()) != list(range(len(ids))):
        raise UserError(f"The ids of {name} have gaps, so new tokens cannot follow them. Leave out --extend.")
    if vocab_size <= len(ids):
        raise UserError(f"{name} has {len(ids):,} tokens. Pass a larger --vocab-size: it counts the old and the new.")

    base = Tokenizer.from_str(old.to_str())
    split = base.pre_tokenizer
    if isinstance(split, pre_tokenizers.ByteLevel) and split.use_regex:
        base.pre_tokenizer = _words_as_bytes(split.add_prefix_space)  # or no new token could hold a combining mark
    stored = json.loads(base.to_str())
    # The model must also list the added tokens, or they would be numbered after the new ones.
    stored["model"] |= (_more_merges if stored["model"]["type"] == "BPE" else _more_pieces)(
        base, stored["model"], ids, sample, vocab_size
    )
    new = Tokenizer.from_str(json.dumps(stored))
    write_files(out, portable_files(loaded) | {"tokenizer.json": new.to_str()})
    return old, new


def _words_as_bytes(add_prefix_space: bool = False) -> Any:
    """Return a pre-tokenizer that splits text by the `WORDS` pattern, and then maps it to bytes."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # ByteLevel's own option would put a space before each piece of the split.
    prefix = [pre_tokenizers.Metaspace(" ", prepend_scheme="always", split=False)] * add_prefix_space
    return pre_tokenizers.Sequence([*prefix, pre_tokenizers.Split(Regex(WORDS), "isolated"), as_bytes])


def _more_merges(
    base: Tokenizer, model: dict[str, Any], ids: dict[str, int], sample: TextSample, size: int
) -> dict[str, Any]:
    """Return the vocabulary and merges of a BPE model that is trained further. Each old token acts as one character."""
    tokens, symbols = list(ids), [chr(_FIRST_SYMBOL + number) for number in ids.values()]
    # A space keeps apart what must not merge: added tokens, bytes that stand in for characters, and words.
    spelling = [f" {symbol}" if token.startswith("▁") else symbol for token, symbol in zip(ids, symbols, strict=True)]
    stand_ins = [model["unk_token"], *(f"<0x{byte:02X}>" for byte in range(256))]
    for number in (*base.get_added_tokens_decoder(), *(ids[token] for token in stand_ins if token in ids)):
        spelling[number] = " "

    def spelled(text: str) -> str:
        """Rewrite `text` with one character for each old token, and spaces where no merge may cross."""
        encoding = base.encode(text, add_special_tokens=False)
        words = encoding.word_ids
        places = zip(encoding.ids, words, [None, *words], strict=False)
        return "".join(
            spelling[number] if word == before else f" {spelling[number]}" for number, word, before in places
        )

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with_spares = 2 * size - len(ids) + 100  # a merge may spell a token that is there already
    trainer = trainers.BpeTrainer(vocab_size=with_spares, initial_alphabet=symbols, show_progress=False)
    _train(learner, map(spelled, sample), trainer)

    prefix = model["continuing_subword_prefix"] or ""

    def join(first: str, *others: str) -> str:
        """Concatenate tokens, without the continuing-subword prefix of all but the first."""
        return first + "".join(other.removeprefix(prefix) for other in others)

    vocabulary, merges = dict(ids), dict.fromkeys(map(tuple, model["merges"]))
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        if len(vocabulary) < size:
            merge = tuple(join(*(tokens[ord(symbol) - _FIRST_SYMBOL] for symbol in side)) for side in pair)
            merges[merge] = None
            vocabulary.setdefault(join(*merge), len(vocabulary))
    return {"vocab": vocabulary, "merges": list(merges)}


def _more_pieces(
    base: Tokenizer, model: dict[str, Any], ids: dict[str, int], sample: TextSample, size: int
) -> dict[str, Any]:
    """Return a WordPiece, Unigram or WordLevel vocabulary, with the tokens of a newly trained model that it lacks."""
    trainer = base.model.get_trainer()
    trainer.vocab_size, trainer.show_progress = size, False
    if model["type"] == "WordPiece":
        trainer.continuing_subword_prefix = model["continuing_subword_prefix"]
    _train(base, sample, trainer)
    learnt = json.loads(base.to_str())["model"]["vocab"]  # the most useful come first
    tokens = [*ids, *(token for token in dict(learnt) if token not in ids)][:size]
    if model["type"] != "Unigram":
        return {"vocab": {token: number for number, token in enumerate(tokens)}}
    scores = dict(learnt) | dict(model["vocab"])
    return {"vocab": [(token, scores.get(token, 0.0)) for token in tokens]}


def _train(tokenizer: Tokenizer, texts: Iterable[str], trainer: Any) -> None:
    """Train `tokenizer` on `texts` in place, with a progress report. Raise an error if there are none."""
    failures: list[FlexBertError] = []

    def read() -> Iterator[str]:
        try:
            for text in texts:
                yield text
                training.advance()
        except FlexBertError as error:  # it would not come through the library's Rust code whole
            failures.append(error)

    with phase("Training the tokenizer", unit="texts read") as training:
        tokenizer.train_from_iterator(read(), trainer)
        if failures:
            raise failures[0]
        if not training.done:
            raise UserError("The inputs hold no text. Check them, and --text.")


def _refuse_existing_tokenizer(out: Path) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file, not a folder. Choose another --out.")
    if any((out / name).exists() for name in (*TOKENIZER_FILES, "vocab.txt", "vocab.json")):
        raise UserError(f"{out} already holds a tokenizer, and data may depend on it. Choose another --out.")
