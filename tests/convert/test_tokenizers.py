"""Tokenizers that a task adapts, as transformers then loads and calls them."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from flexbert.data.tokenizer import add_prefix_space, portable_files, separate_pairs, tokenizer_from
from flexbert.errors import UserError

WORDS = ["the", "Cat", "sat", "on", "Oslo", "1984", "'s", ".", "naïve", "中文"]
SPLITTERS = {
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "llama-3": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\S+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
    "metaspace": pre_tokenizers.Metaspace(prepend_scheme="never"),
    "bert": pre_tokenizers.BertPreTokenizer(),
}


def train(splitter="gpt-2", template=None, **roles):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = SPLITTERS[splitter]
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([" ".join(WORDS * 2), *WORDS, "a a"], trainer)
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


@pytest.fixture(scope="module", params=SPLITTERS)
def taggers_tokenizer(request):
    tokenizer = train(request.param, "<s> $A </s>")
    for _ in range(2):  # the second time changes nothing
        add_prefix_space(tokenizer.backend_tokenizer)
    return tokenizer_from(portable_files(tokenizer))


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6))
def test_a_taggers_tokenizer_reads_words_and_text_alike(taggers_tokenizer, words):
    from_text = taggers_tokenizer(" ".join(words), return_offsets_mapping=True)
    assert from_text.input_ids == taggers_tokenizer(words, is_split_into_words=True).input_ids
    assert from_text.input_ids[0] == 0 and from_text.input_ids[-1] == 1
    if isinstance(taggers_tokenizer.backend_tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        return  # whose offsets always include the space
    assert "".join(" ".join(words)[start:end] for start, end in from_text.offset_mapping) == "".join(words)


@pytest.mark.parametrize(("template", "before"), [(None, []), ("<s> $A", [0])])
def test_a_pair_gets_a_separator_and_a_single_text_stays_as_it_was(template, before):
    tokenizer = train(template=template, eos_token="</s>")
    first, second = (tokenizer(text, add_special_tokens=False).input_ids for text in ("the Cat", "sat"))
    separate_pairs(tokenizer)
    tokenizer = tokenizer_from(portable_files(tokenizer))
    assert tokenizer("the Cat", "sat").input_ids == [*before, *first, 1, *second]
    assert tokenizer("the Cat").input_ids == [*before, *first]


def test_a_pair_with_no_token_to_separate_it_is_an_error():
    with pytest.raises(UserError, match="no separator"):
        separate_pairs(train())
