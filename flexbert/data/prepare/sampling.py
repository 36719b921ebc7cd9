"""The text that a tokenizer learns from: the start of every file, with the inputs weighed against each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from flexbert.config.recipe import TextInputs
from flexbert.data.prepare.texts import BAD, read_texts
from flexbert.data.records import InputFile, find_inputs
from flexbert.errors import UserError
from flexbert.system.progress import phase

EXCERPT_CHARACTERS = 1 << 19


@dataclass
class Input:
    """A file, folder or glob as the user named it, and what was read of it."""

    name: str
    files: list[InputFile]
    characters: int = 0  # with their repeats
    bad: int = 0
    excerpt: list[str] = field(default_factory=list)


class TextSample:
    """`weights` are the inputs' shares of the characters. An input that is too small for its share is repeated."""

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
        """Read it once."""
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
        """As few as give each input its share while the others are read whole, or up to `max_characters`."""
        with phase("Measuring the inputs"):
            pairs = list(zip(self.inputs, shares, strict=True))
            sizes = [sum(map(len, self._start_of(each, self.max_characters * share))) for each, share in pairs]
        if 0 in sizes:
            raise UserError(f"{self.inputs[sizes.index(0)].name} holds no text. Check it, and --text.")
        total = min(self.max_characters, max(size / share for size, share in zip(sizes, shares, strict=True)))
        return [total * share / size for size, share in zip(sizes, shares, strict=True)]

    def _start_of(self, each: Input, budget: float) -> Iterator[str]:
        read = each.bad = 0
        for number, file in enumerate(each.files):
            until = read + (budget - read) / (len(each.files) - number)
            for text in read_texts([file], self.settings):
                each.bad += text == BAD
                if isinstance(text, str):
                    yield text
                    if (read := read + len(text)) >= until:
                        break
