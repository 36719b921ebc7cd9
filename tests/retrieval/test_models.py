"""From pairs to an exported model, its scores, and models that others published."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import flexbert
from flexbert.convert.read import read_model
from flexbert.data.batch import StepBatch
from flexbert.tasks.retrieval import evaluation
from flexbert.tasks.retrieval.judgments import Collection
from flexbert.tasks.retrieval.load import open_retriever
from tests.retrieval.conftest import make_rows, write_beir, write_rows
from tests.support.project import command

library = pytest.importorskip("sentence_transformers", minversion="6.2")
pytrec_eval = pytest.importorskip("pytrec_eval")


def finetune(kind, *more, model="published", train="train.jsonl", dev="beir", out="run", code=0):
    files = ["--train", train, *(["--eval", dev] if dev else []), "--out", out]
    said = command("finetune", model, "--kind", kind, *files, "--lr", 5e-3, *more, code=code)
    return said if code else json.loads(Path(out, "metrics.json").read_text())


def evaluate(model, *more, test="beir"):
    return json.loads(command("evaluate", model, "--test", test, "--json", *more))


def by_trec(qrels, run):
    """The means of pytrec_eval's measures. It has no cut for the reciprocal rank, so later ones count as 0."""
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100", "recip_rank"}).evaluate(run).values()
    table = [
        [each["ndcg_cut_10"], each["recall_100"], each["recip_rank"] * (each["recip_rank"] >= 0.1)] for each in found
    ]
    return dict(zip(("ndcg@10", "recall@100", "mrr@10"), np.mean(table, 0), strict=True))


def by_library(model, folder="beir"):
    queries, corpus = (
        {row["_id"]: row["text"] for row in map(json.loads, Path(folder, f"{name}.jsonl").read_text().splitlines())}
        for name in ("queries", "corpus")
    )
    qrels = {}
    for query, name, gain in map(str.split, Path(folder, "qrels/test.tsv").read_text().splitlines()[1:]):
        qrels.setdefault(query, {})[name] = int(gain)
    if isinstance(model, library.CrossEncoder):
        scores = model.predict([(q, d) for q in queries.values() for d in corpus.values()]).reshape(len(queries), -1)
    else:
        scores = model.similarity(model.encode_query([*queries.values()]), model.encode_document([*corpus.values()]))
    run = {query: dict(zip(corpus, own, strict=True)) for query, own in zip(queries, scores.tolist(), strict=True)}
    return by_trec(qrels, {query: {name: own[name] for name in own if name != query} for query, own in run.items()})


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "library_class", "keys"),
    [
        ("embedding", "SentenceTransformer", ["task.query_prompt='w84 '", "task.matryoshka=[16]"]),
        ("splade", "SparseEncoder", []),
        ("colbert", "MultiVectorEncoder", ["task.query_length=8", "task.skiplist_words=[w90]"]),
    ],
)
def test_a_retriever_learns_and_is_the_same_in_sentence_transformers(project, kind, library_class, keys):
    best = finetune(kind, "--epochs", 5, *keys)
    assert best["ndcg@10"] > 0.7
    command("export", "run", "export")
    expected = by_library(getattr(library, library_class)("export", device="cpu"))
    for scores in (best, evaluate("run"), evaluate("export")):
        assert_scores(scores, expected)

    flexbert.load_model("run").save_pretrained("from-python")
    assert_scores(evaluate("from-python"), expected)
    assert evaluate("export", "--document-prompt", "w5 w50 ")["ndcg@10"] != expected["ndcg@10"]

    # As the library saves it, it trains on with its prompts and layers.
    getattr(library, library_class)("export", device="cpu").save("saved", create_model_card=False)
    assert_scores(finetune(kind, "--lr", 1e-12, "max_duration=1ba", model="saved", out="again"), expected)


def test_a_reranker_learns_and_is_scored_on_a_first_stage(project):
    rows = [row | {"positive": f"{row['positive']} w84"} for row in make_rows(200, negatives=2)]
    best = finetune("reranker", "--epochs", 3, "--batch-size", 16, train=write_rows("marked.jsonl", rows), dev=None)
    assert best["mrr@10"] > 0.95
    command("export", "run", "export")
    theirs = library.CrossEncoder("export", device="cpu")
    assert "--first-stage" in command("evaluate", "export", "--test", "beir", code=2)
    assert_scores(evaluate("export", "--first-stage", "published"), by_library(theirs))

    Path("first.run").write_text(
        "".join(f"q{number} Q0 p{number} 1 0.5 mine\n" for number in range(10)) + "q0 Q0 p9 2 0 x"
    )
    assert evaluate("run", "--first-stage", "first.run")["recall@100"] == 10 / 40
    write_rows("new.jsonl", [{"query": "w5", "document": "w50 w84"}])
    found = json.loads(command("predict", "export", "new.jsonl"))["prediction"]
    assert found == pytest.approx(theirs.predict([("w5", "w50 w84")])[0], abs=1e-4)


def test_scored_pairs_train_by_cosent(project):
    generator = np.random.default_rng(0)
    pairs = generator.integers(5, 17, (400, 2))
    Path("sts.csv").write_text(
        "sentence1,sentence2,score\n" + "".join(f"w{a},w{b + 40},{abs(a - b)}\n" for a, b in pairs)
    )
    best = finetune("embedding", "--epochs", 4, train="sts.csv", dev="sts.csv")
    assert best["metric"] == "spearman" and best["spearman"] > 0.7
    assert evaluate("run", test="sts.csv")["spearman"] == pytest.approx(best["spearman"], abs=1e-3)


def test_a_published_bert_keeps_its_pooling_prompts_and_layers(project):
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    Path("published/model.safetensors").unlink()
    transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=96, initializer_range=0.3, **sizes)
    ).save_pretrained("published")
    stack = [modules.Transformer("published", max_seq_length=9), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
    prompts = {"query": "w83 ", "document": "w84 "}
    theirs = library.SentenceTransformer(modules=stack, prompts=prompts, similarity_fn_name="dot", device="cpu")
    theirs.save("theirs", create_model_card=False)

    task, model = open_retriever(read_model("theirs"))
    texts = ["w5 w6", "w7 " * 20]
    found = task.embed(task.adapt(model), StepBatch.single(task.text_inputs(task.token_ids(texts, "query"), "query")))
    torch.testing.assert_close(found, theirs.encode_query(texts, convert_to_tensor=True).clone())
    finetune("embedding", "--lr", 1e-12, "max_duration=1ba", model="theirs")
    command("export", "run", "export")
    assert_scores(by_library(library.SentenceTransformer("export", device="cpu")), by_library(theirs))

    finetune("splade", "max_duration=1ba", out="sparse")
    command("export", "sparse", "sparse-export")
    assert_scores(evaluate("sparse"), by_library(library.SparseEncoder("sparse-export", device="cpu")))


def test_a_large_corpus_is_searched_in_pieces(project, monkeypatch):
    monkeypatch.setattr(evaluation, "_DOCUMENTS_AT_ONCE", 64)
    rows, generator = make_rows(700), np.random.default_rng(0)
    corpus = {str(number): row["positive"] for number, row in enumerate(rows)}
    queries = {name: corpus[name] for name in ("1", "2", "3")}  # each is in the corpus, as in ArguAna
    qrels = {name: {str(other): int(other % 3) for other in generator.integers(5, 700, 200)} for name in ("1", "2")}
    write_beir("large", queries, corpus, qrels)
    assert_scores(evaluate("published", test="large"), by_library(library.SentenceTransformer("published"), "large"))


documents = st.integers(0, 150).map(str)


@given(st.dictionaries(documents, st.integers(-1, 3), min_size=1), st.integers(0, 1000))
def test_the_metrics_are_pytrec_evals(gains, seed):
    scores = np.random.default_rng(seed).integers(0, 40, 130)  # with many ties
    run, qrels = {"q": {str(name): float(score) for name, score in enumerate(scores)}}, {"q": gains}
    assert_scores(Collection({"q": ""}, qrels, None).score(run), by_trec(qrels, run))


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("embedding", {"query": " ", "positive": "w5"}, "line 3: A text in 'query' is empty"),
        ("embedding", {"query": "w5", "positive": []}, "line 3: The column 'positive' is empty"),
        (
            "embedding",
            {"query": "w5", "pos": ["w6"], "neg": ["w7"], "scores": [1]},
            "line 3: There are 2 documents and 1",
        ),
        ("embedding", {"query": "w5", "positive": "w6", "score": "high"}, "line 3: The column 'score' holds 'high'"),
        (
            "embedding",
            {"query": "w5", "documents": ["w6", "w7"], "scores": [3, 2]},
            "line 3: The loss contrastive needs",
        ),
        ("embedding", {"a": "w5", "b": "w6"}, "line 3: There is no column 'query', only 'a', 'b'"),
        ("embedding", {"query": "w5", "positive": "w6", "negatives": "['w7', 'w8', 'w"}, "line 3: The list in"),
        ("reranker", {"query": "w5", "positive": "w6"}, "has no negatives"),
    ],
)
def test_a_bad_row_is_an_error_with_its_place(project, kind, row, message):
    assert message in finetune(kind, train=write_rows("bad.jsonl", [*make_rows(2), row]), code=2)
