"""`embed` and `mine`, against sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sentence_transformers as library
import torch

import flexbert
from tests.inference.conftest import logits_by_transformers, make_texts, read_rows, write_corpus, write_rows
from tests.support.project import command

pytestmark = pytest.mark.usefixtures("folder", "small_chunks")

TEXTS = make_texts(21)
PAIRS = [{"query": query, "positive": text} for query, text in zip(make_texts(21, 1, 6), TEXTS, strict=True)]


def trained(kind, **keys):
    """Train one step from rows in memory, and export the model."""
    flexbert.finetune("masked", PAIRS[4:], PAIRS[:4], out="run", kind=kind, epochs=1, max_seq_len=16, **keys)
    command("export", "run", "exported")
    return "exported"


@pytest.fixture
def embedder():
    modules = library.SentenceTransformer("masked", device="cpu")
    model = library.SentenceTransformer(
        modules=[*modules], prompts={"query": "w7 ", "document": "w8 w9 "}, device="cpu"
    )
    model.append(library.sentence_transformer.modules.Normalize())
    model.max_seq_length = 16
    model.save("embedder")
    return model


def test_vectors_are_sentence_transformers_in_every_form(embedder):
    write_rows("texts.jsonl", [{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    expected = embedder.encode_document(TEXTS)
    cut = sum(len(text.split()) > 12 for text in TEXTS)
    assert f"{cut} rows were cut to 16" in command("embed", "embedder", "texts.jsonl", "--out", "o.npy", both=True)
    assert np.allclose(np.load("o.npy"), expected, atol=1e-5)
    assert np.array_equal(flexbert.embed("embedder", TEXTS), np.load("o.npy"))
    printed = [json.loads(line)["embedding"] for line in command("embed", "embedder", "texts.jsonl").splitlines()]
    assert np.array_equal(np.float32(printed), np.load("o.npy"))

    command("embed", "embedder", "texts.jsonl", "--out", "o.parquet", "--role", "query", "--dtype", "float16")
    table = pd.read_parquet("o.parquet")
    assert [*table.id] == [*range(21)] and table.embedding[0].dtype == np.float16
    assert np.allclose(np.stack(table.embedding), embedder.encode_query(TEXTS), atol=1e-3)

    loaded = flexbert.load_model("embedder")
    narrow = embedder.encode(TEXTS, prompt="w11 ", truncate_dim=8, normalize_embeddings=True)
    assert np.allclose(flexbert.embed(loaded, TEXTS, prompt="w11 ", dimensions=8), narrow, atol=1e-5)
    bits = embedder.encode_document(TEXTS, precision="ubinary")
    assert np.array_equal(flexbert.embed(loaded, TEXTS, dtype="binary"), bits)
    small = flexbert.embed(loaded, TEXTS, dtype="int8")
    assert small.dtype == np.int8 and embedder.similarity_pairwise(np.float32(small), expected).min() > 0.9999
    assert flexbert.embed(loaded, []).shape == (0, 32)
    for keys, advice in [
        ({"dimensions": 33}, "1 to 32"),
        ({"prompt": "query"}, "--role query"),
        ({"dtype": "x"}, "int8"),
    ]:
        with pytest.raises(flexbert.UserError, match=advice):
            flexbert.embed(loaded, TEXTS, **keys)
    assert "does not embed" in command("embed", "classifier", "texts.jsonl", code=2)


def test_long_texts_are_split_into_pieces_that_lose_nothing(embedder):
    texts = ["w5", *make_texts(9, longest=70), "w6 " * 25]
    write_rows("texts.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)])
    assert "were cut" not in command("embed", "embedder", "texts.jsonl", "--out", "o.jsonl", "--split-long", both=True)
    table = pd.DataFrame(read_rows("o.jsonl"))
    assert [*table.groupby("id").text.sum()] == texts and [*table.piece] == [*table.groupby("id").cumcount()]
    assert len(table) == sum(-(-len(text.split()) // 10) for text in texts)
    assert np.allclose([*table.embedding], embedder.encode_document([*table.text]), atol=1e-5)
    assert ".parquet" in command("embed", "embedder", "texts.jsonl", "--out", "o.npy", "--split-long", code=2)


def test_colbert_gives_each_token_a_vector():
    model = trained("colbert")
    theirs = library.MultiVectorEncoder(model, device="cpu")
    write_rows("texts.jsonl", [{"text": text} for text in TEXTS])
    command("embed", "run", "texts.jsonl", "--out", "o.parquet")
    found = [*map(np.stack, pd.read_parquet("o.parquet").embedding), *flexbert.embed(model, TEXTS, role="query")]
    for ours, expected in zip(found, [*theirs.encode_document(TEXTS), *theirs.encode_query(TEXTS)], strict=True):
        np.testing.assert_allclose(ours, np.asarray(expected), atol=1e-5)
    assert "Write .parquet" in command("embed", model, "texts.jsonl", "--out", "o.npy", code=2)


def test_splade_gives_the_terms_that_are_not_zero():
    model = trained("splade")
    expected = library.SparseEncoder(model, device="cpu").encode_document(TEXTS).to_dense().numpy()
    assert np.allclose(flexbert.embed(model, TEXTS).toarray(), expected, atol=1e-5)
    write_rows("texts.jsonl", [{"text": text} for text in TEXTS])
    command("embed", model, "texts.jsonl", "--out", "o.jsonl")
    for row, vector in zip(read_rows("o.jsonl"), expected, strict=True):
        assert row["indices"] == [*np.flatnonzero(vector)] and np.allclose(row["values"], vector[vector > 0], atol=1e-5)


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "nomic-ai/modernbert-embed-base"])
def test_published_models_give_sentence_transformers_vectors(name):
    from huggingface_hub import snapshot_download

    try:
        path = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
    texts = ["Who wrote it?", "Köln liegt am Rhein 🙂", "The Rhine flows through Cologne, on its way north. " * 14]
    write_rows("texts.jsonl", [{"text": text} for text in texts])
    command("embed", path, "texts.jsonl", "--out", "o.npy", "--prompt", "search_document: ")
    expected = library.SentenceTransformer(path, device="cpu").encode(texts, prompt="search_document: ")
    assert np.abs(np.load("o.npy") - expected).max() < 1e-4


@pytest.mark.parametrize("margin", [0, 0.05])
def test_mined_negatives_are_the_best_below_the_margin_that_are_not_known_positives(embedder, margin):
    corpus = [row["text"] for row in write_corpus()]
    pairs = [{"query": PAIRS[number % 7]["query"], "positive": corpus[number]} for number in range(21)]
    write_rows("pairs.jsonl", pairs)
    write_rows("corpus/repeats.jsonl", [{"text": text} for text in corpus[:60]])
    flags = ["--corpus", "corpus", "--negatives", 3, "--margin", margin, "--reranker", "scorer"]
    command("mine", "embedder", "pairs.jsonl", "--out", "mined.jsonl", *flags)

    distinct, expected = list(dict.fromkeys(corpus)), []
    scores = embedder.encode_query([pair["query"] for pair in pairs]) @ embedder.encode_document(distinct).T
    for pair, own in zip(pairs, scores, strict=True):
        known = {pair["query"], *(each["positive"] for each in pairs if each["query"] == pair["query"])}
        positive = own[distinct.index(pair["positive"])]
        allowed = [distinct[at] for at in np.argsort(-own) if own[at] <= positive - margin * abs(positive)]
        negatives = [text for text in allowed if text not in known][:3]
        expected += [pair | {"negatives": negatives}] if negatives else []
    mined = read_rows("mined.jsonl")
    assert [{key: row[key] for key in expected[0]} for row in mined] == expected and len(expected) > 15
    texts = [(mined[2]["query"], text) for text in (mined[2]["positive"], *mined[2]["negatives"])]
    assert torch.allclose(torch.tensor(mined[2]["scores"]), logits_by_transformers("scorer", texts)[:, 0], atol=1e-5)


def test_mined_rows_train_an_embedder_and_bad_ones_are_refused(embedder):
    pd.DataFrame(PAIRS).to_csv("pairs.csv", header=["anchor", "positive"], index=False)
    command("mine", "embedder", "pairs.csv", "--out", "mined.parquet", "--negatives", 2, "--margin", 0)
    assert {text for texts in pd.read_parquet("mined.parquet").negatives for text in texts} <= set(TEXTS)
    assert flexbert.finetune("embedder", "mined.parquet", out="run", kind="embedding", epochs=1).step == 1
    assert "Lower --margin" in command("mine", "embedder", "pairs.csv", "--out", "x.jsonl", "--margin", 1e6, code=2)
    assert "not a reranker" in command(
        "mine", "embedder", "pairs.csv", "--out", "x.jsonl", "--reranker", "classifier", code=2
    )
    write_rows("scored.jsonl", [PAIRS[0] | {"label": 0}])
    assert "line 1" in command("mine", "embedder", "scored.jsonl", "--out", "x.jsonl", code=2)
    assert not Path("x.jsonl").exists()
