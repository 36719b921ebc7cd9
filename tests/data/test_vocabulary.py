"""flexbert tokenizer."""
# ruff: noqa: RUF001

import random
import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from flexbert.data.prepare.vocabulary import WORDS
from flexbert.data.tokenizer import files_for, load_tokenizer
from flexbert.system.files import write_files
from tests.support.project import command

SCRIPTS = {
    "english": "the language of people",
    "hindi": "हिन्दी भाषा किताब विद्यार्थी \u095bमीन",
    "bengali": "বাংলা মানুষের হ\u09dfেছে",
    "tamil": "தமிழ் மொழி புத்தகம்",
    "sinhala": "ශ්\u200dරී ලංකාව",
    "thai": "หนังสือ น้ำ ที่นี่",
    "khmer": "ភាសាខ្មែរ សៀវភៅ",
    "tibetan": "བོད་སྐད་ སློབ་གྲྭ་",
    "arabic": "الْعَرَبِيَّة كِتَاب",
    "persian": "می\u200cخواهم کتاب\u200cها",
    "hebrew": "שָׁלוֹם צה\u05f4ל",
    "ukrainian": "п'ять м\u2019яч мова",
    "vietnamese": unicodedata.normalize("NFD", "tiếng Việt người"),
    "korean": "한국어 사람들",
    "chinese": "语言 图书馆",
}


def write_script(folder, name, lines=30):
    draw = random.Random(name)
    text = "".join(" ".join(draw.choices(SCRIPTS[name].split(), k=8)) + ".\n" for _ in range(lines))
    (folder / f"{name}.txt").write_text(text)
    return folder / f"{name}.txt"


def pieces(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def row_of(printed, name):
    return next(line.split()[1:] for line in printed.splitlines() if name in line)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    printed = command("tokenizer", *(write_script(folder, name) for name in SCRIPTS), "--out", folder / "out")
    return load_tokenizer(str(folder / "out")), printed


@pytest.mark.parametrize("name", SCRIPTS)
def test_frequent_words_are_whole_in_every_script(mixed, name):
    tokenizer, printed = mixed
    assert [len(pieces(tokenizer, f" {word}")) for word in SCRIPTS[name].split()] == [1] * len(SCRIPTS[name].split())
    assert row_of(printed, f"{name}.txt")[-1] == f"{9 / 8:.2f}"  # eight words and a full stop


@given(st.text())
@example(" ".join(SCRIPTS.values()))
@example("  Don't , \t\r\n\x00 👩\u200d👩\u200d👧 ❤\ufe0f \u212b e\u0301 \u0301 .")
def test_every_text_decodes_back_unchanged(mixed, text):
    assert mixed[0].decode(mixed[0](text).input_ids, skip_special_tokens=True) == text


@given(st.text("ast'ld 1.\n\té中я"))
def test_text_without_marks_is_split_as_gpt2_splits_it(text):
    ours, theirs = pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)
    if "я'я" not in text:
        assert [at for _, at in ours.pre_tokenize_str(text)] == [at for _, at in theirs.pre_tokenize_str(text)]


def test_nfc_gives_both_spellings_the_same_tokens(tmp_path):
    command("tokenizer", write_script(tmp_path, "vietnamese"), "--nfc", "--out", tmp_path / "out")
    tokenizer = load_tokenizer(str(tmp_path / "out"))
    assert pieces(tokenizer, " Vi\u1ec7t") == pieces(tokenizer, " Vie\u0323\u0302t")


def test_weights_give_a_small_input_its_share_of_a_small_vocabulary(tmp_path):
    arguments = ["tokenizer", write_script(tmp_path, "english", 400), write_script(tmp_path, "korean", 4)]
    arguments += ["--vocab-size", 278]
    plain = row_of(command(*arguments, "--out", tmp_path / "plain"), "korean")
    weighed = row_of(command(*arguments, "--weights", "1,3", "--out", tmp_path / "weighed"), "korean")
    assert (plain[0], weighed[0]) == ("0.7%", "75.0%") and float(weighed[-1]) < float(plain[-1]) / 3
    capped = command(*arguments, "--weights", "1,1", "--max-characters", 4000, "--out", tmp_path / "capped")
    assert float(row_of(capped, "korean")[0][:-1]) == pytest.approx(50, abs=1)


def test_modernbert_is_extended_to_hindi_and_keeps_its_ids(tmp_path, modernbert_base):
    arguments = ["tokenizer", write_script(tmp_path, "hindi"), "--extend", modernbert_base, "--out", tmp_path / "out"]
    assert "has 50,368 tokens. Pass a larger --vocab-size" in command(*arguments, code=2)
    printed = command(*arguments, "--vocab-size", 50500)
    old, new = load_tokenizer(modernbert_base), load_tokenizer(str(tmp_path / "out"))
    assert old.get_vocab().items() < new.get_vocab().items() and old.special_tokens_map == new.special_tokens_map
    assert sorted(new.get_vocab().values()) == list(range(len(new))) and f"{len(new) - 50368} of them new" in printed
    english = ("It's the   [MASK] of 1,234 people.\n", "A pair")
    assert new(*english).input_ids == old(*english).input_ids
    hindi = " हिन्दी भाषा किताब"
    assert len(pieces(new, hindi)) == 3 < len(pieces(old, hindi)) and new.decode(pieces(new, hindi)) == hindi
    after, before = map(float, row_of(printed, "hindi.txt")[-2:])
    assert after < 1.2 < 5 < before


BYTES = pre_tokenizers.ByteLevel.alphabet()
OTHERS = {
    "wordpiece": (models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer, {}),
    "unigram": (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer, {"unk_token": "[UNK]"}),
    "unsplit bpe": (models.BPE(), pre_tokenizers.Metaspace(split=False), trainers.BpeTrainer, {}),
    "prefixed bpe": (
        models.BPE(),
        pre_tokenizers.Whitespace(),
        trainers.BpeTrainer,
        {"continuing_subword_prefix": "##"},
    ),
    "spaced bytes": (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer, {"initial_alphabet": BYTES}),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_kinds_of_tokenizer_are_extended(tmp_path, kind):
    model, split, trainer, options = OTHERS[kind]
    old = Tokenizer(model)
    old.pre_tokenizer = split
    known = ["мо", "ом", "ва", "ав", "вв", "аа", "the", "of", "x."]
    old.train_from_iterator(known * 3, trainer(special_tokens=["[UNK]"], show_progress=False, **options))
    old.add_special_tokens(["[MASK]"])
    write_files(tmp_path / "old", files_for(old, {"unk_token": "[UNK]", "mask_token": "[MASK]"}, 99))
    (tmp_path / "a.txt").write_text("".join(f"мова {word} мова мова{word} вмова\n" for word in known))
    size = old.get_vocab_size() + 40
    command(
        "tokenizer", tmp_path / "a.txt", "--extend", tmp_path / "old", "--vocab-size", size, "--out", tmp_path / "new"
    )
    new = Tokenizer.from_file(str(tmp_path / "new/tokenizer.json"))
    assert old.get_vocab().items() < new.get_vocab().items() and new.get_vocab_size() <= size
    assert len(new.encode("мова мова")) == 2 < len(old.encode("мова мова"))
    assert new.encode("the[MASK]").ids == old.encode("the[MASK]").ids


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("a.txt --weights 1,2", "2 weights for 1 inputs"),
        ("a.txt --weights 0", "numbers above zero"),
        ("a.txt --weights nan", "numbers above zero"),
        ("a.txt blank.txt --weights 1,1", "blank.txt holds no text"),
        ("blank.txt", "hold no text"),
        ("a.txt --extend x --nfc", "Leave out --nfc"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, monkeypatch, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("some words")
    Path("blank.txt").write_text(" \n")
    assert phrase in command("tokenizer", *arguments.split(), "--out", "out", code=2)
    assert not Path("out").exists()
