"""Masking by words and by spans, against the tokenizers' own record of which word each token is in."""

from functools import cache
from itertools import groupby

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from flexbert.config.data import Masking
from flexbert.data.collate import stream_layout
from flexbert.data.hashing import draw
from flexbert.data.masking import Masker, Words
from flexbert.errors import UserError
from tests.support.corpus import MASK, SPECIALS
from tests.support.project import ROOT

TEXTS = [" ".join(each.split()) for each in (ROOT / "LICENSE").read_text().split("\n\n")]
TEXTS += ["Żółć isn't naïve... at 12,345 km/h (they'd say) Привет 🙂🙂!"]
COPIES = 300


@cache
def trained(kind):
    options = {"vocab_size": 330, "special_tokens": SPECIALS, "show_progress": False}
    model, splitter, decoder, trainer = {
        "bytes": (models.BPE(), pre_tokenizers.ByteLevel(), decoders.ByteLevel(), trainers.BpeTrainer(**options)),
        "pieces": (
            *(models.WordPiece(unk_token="[UNK]"), pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()),
            trainers.WordPieceTrainer(**options),
        ),
        "metaspace": (models.BPE(), pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.BpeTrainer(**options)),
        "suffix": (
            *(models.BPE(), pre_tokenizers.WhitespaceSplit(), decoders.BPEDecoder()),
            trainers.BpeTrainer(end_of_word_suffix="</w>", **options),
        ),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
    tokenizer.train_from_iterator([*TEXTS, "中文没有空格"], trainer)
    return tokenizer


def mask(tokenizer, documents, rate, first=0, **options):
    """What the model sees, and which tokens are targets."""
    masker = Masker(tokenizer.get_vocab_size(), MASK, range(5), Masking(**options), Words.of(tokenizer))
    lengths = np.array([len(each) for each in documents])
    positions, keys = stream_layout(lengths)["position_ids"], draw(np.uint64(1), first + np.arange(len(lengths)))
    masked = masker(np.concatenate(documents), draw(np.repeat(keys, lengths), positions), rate, positions)
    return masked.input_ids, np.isin(np.arange(lengths.sum()), masked.target_indices)


@pytest.mark.parametrize("masking", ["words", "spans"])
@pytest.mark.parametrize("kind", ["bytes", "pieces", "metaspace", "suffix"])
def test_no_word_is_split_and_the_rate_is_met(kind, masking):
    encodings = trained(kind).encode_batch(TEXTS)
    documents = [np.array([2, *each.ids, 3]) for each in encodings] * COPIES
    words = np.concatenate([[-1, *each.word_ids, -2] for each in encodings] * COPIES)
    shown, is_target = mask(trained(kind), documents, 0.3, masking=masking)

    goes_on, is_masked = words[1:] == words[:-1], is_target & (shown == MASK)
    assert goes_on.mean() > 0.2 and not (goes_on & (is_target[1:] != is_target[:-1])).any()
    assert (goes_on & (is_masked[1:] != is_masked[:-1])).mean() < 1e-3  # a random token can be the mask
    assert not is_target[words < 0].any()
    assert is_target[words >= 0].mean() == pytest.approx(0.3, abs=0.01)

    start = sum(map(len, documents[:7]))
    alone = mask(trained(kind), documents[7:8], 0.3, first=7, masking=masking)[0]
    assert np.array_equal(alone, shown[start : start + len(alone)])


@pytest.mark.parametrize(("masking", "mean"), [("words", 1), ("spans", 4.46)])
def test_spans_have_geometric_lengths_of_at_most_ten_words(masking, mean):
    """At so low a rate, two seldom touch. Lengths of p = 0.2 cut into tens have a mean of 5 x (1 - 0.8 ** 10)."""
    documents = [np.array(trained("pieces").encode("the " * 2000).ids)] * 300
    lengths = np.array(
        [
            len(list(run))
            for is_target, run in groupby(mask(trained("pieces"), documents, 0.01, masking=masking)[1])
            if is_target
        ]
    )
    assert lengths.mean() == pytest.approx(mean, rel=0.06) and (lengths > 10).mean() < 0.01


def test_without_spaces_each_token_is_a_word():
    tokens = np.array(trained("metaspace").encode("中文没有空格").ids)
    assert len(Words.of(trained("metaspace")).starts(tokens, np.arange(len(tokens)))) == len(tokens) >= 6


@pytest.mark.parametrize(("masked", "random"), [(1, 0), (0, 1), (0.5, 0.2), (0.7, 0.3)])
def test_the_split_of_the_targets(masked, random):
    tokens = np.full(200_000, 9)
    masker = Masker(10**6, MASK, range(5), Masking(mask_replace_prob=masked, random_replace_prob=random))
    input_ids, targets, _ = masker(tokens, draw(np.uint64(1), np.arange(len(tokens))), 0.5)
    shares = [(input_ids[targets] == each).mean() for each in (MASK, 9)]
    assert shares == pytest.approx([masked, 1 - masked - random], abs=0.005)


def test_a_tokenizer_that_cannot_tell_its_words_is_refused():
    with pytest.raises(UserError, match="no decoder"):
        Words.of(Tokenizer(models.BPE({"a": 0}, [])))
