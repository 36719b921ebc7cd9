"""Small datasets and tokenizers."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from flexbert.data.collate import DocumentCollator
from flexbert.data.masking import Masker
from flexbert.data.storage.mds_writer import ShardWriter, encode_sample, write_index
from flexbert.tasks.masked_lm import MaskedLM

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK = range(5)
VOCABULARY = 96


def write_tokenizer(folder, size=VOCABULARY):
    """Its ordinary tokens are the words w5, w6, ..., each with its number as its id."""
    words = [*SPECIALS, *(f"w{number}" for number in range(5, size))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {f"{token.strip('[]').lower()}_token": token for token in SPECIALS}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **roles}))
    return folder


def make_documents(count, seed=0, longest=44):
    """Each counts upwards from a random token, so there is something to learn."""
    generator = np.random.default_rng(seed)
    starts, lengths = generator.integers(VOCABULARY, size=count), generator.integers(1, longest, size=count)
    return [
        np.array([CLS, *(5 + (start + np.arange(length)) % (VOCABULARY - 5)), SEP])
        for start, length in zip(starts, lengths, strict=True)
    ]


def write_dataset(folder, documents, dtype="uint16", shard_bytes=4096):
    folder.mkdir(parents=True, exist_ok=True)
    writer = ShardWriter(folder, np.dtype(dtype), shard_bytes)
    for document in documents:
        writer.add(encode_sample(np.asarray(document, dtype)))
    writer.flush()
    write_index(folder, writer.entries)
    return folder


def masking_collator(plan, dataset, masker=None):
    objective = MaskedLM()
    objective.masker = masker or Masker(VOCABULARY, MASK, range(5))
    return DocumentCollator(plan, dataset, objective.masker.vocabulary_size, objective.collate)
