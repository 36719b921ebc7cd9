"""One tokenizer for many scripts, on the translations that a Linux system has in /usr/share/locale."""

import json
import os
import struct
import tempfile
import unicodedata
from collections import Counter
from itertools import accumulate
from pathlib import Path

from tokenizers import Tokenizer

from flexbert.cli.prepare import tokenizer as train

LANGUAGES = ["de", "ru", "el", "he", "ar", "fa", "hi", "bn", "ta", "te", "ko", "vi"]
FREQUENT, CHARACTERS = 100, 200_000


def translations(language):
    """Those in gettext's catalogues, which hold a table of their lengths and offsets."""
    found = []
    for path in sorted(Path("/usr/share/locale", language).glob("LC_MESSAGES/[!i]*.mo")):  # iso_* list only names
        content = path.read_bytes()
        count, _, table = struct.unpack_from("<3I", content, 8)
        for size, start in struct.iter_unpack("<2I", content[table + 8 : table + 8 * count]):
            found += content[start : start + size].decode(errors="replace").split("\0")
    return [text for text, end in zip(found, accumulate(map(len, found)), strict=True) if end <= CHARACTERS]


def frequent_words(texts):
    words = Counter(word for text in texts for word in text.split(" ")[1:])
    is_word = lambda word: word and all(unicodedata.category(each)[0] in "LM" for each in word)  # noqa: E731
    return [word for word, _ in words.most_common() if is_word(word)][:FREQUENT]


def main():
    texts = {language: translations(language) for language in LANGUAGES}
    os.chdir(tempfile.mkdtemp())
    for language, own in texts.items():
        Path(f"{language}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
    weights = ",".join("1" * len(texts))
    train([f"{name}.jsonl" for name in texts], Path("out"), weights=weights)
    tokenizer = Tokenizer.from_file("out/tokenizer.json")
    for language, own in texts.items():
        whole = sum(len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1 for word in frequent_words(own))
        decoded = tokenizer.decode_batch([each.ids for each in tokenizer.encode_batch_fast(own)])
        changed = sum(before != after for before, after in zip(own, decoded, strict=True))
        print(f"{language}: {whole} of the top {FREQUENT} words are whole; {changed} of {len(own):,} texts change")
    train(["hi.jsonl"], Path("extended"), vocab_size=50368 + 2000, extend="answerdotai/ModernBERT-base")


if __name__ == "__main__":
    main()
