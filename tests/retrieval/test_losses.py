"""Each loss and its gradients, against sentence-transformers; and gradient caching, against the plain loss."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from flexbert.config.task import TaskConfig
from flexbert.convert.huggingface import weights_for
from flexbert.convert.read import read_model
from flexbert.data.batch import StepBatch
from flexbert.data.order.line import SAMPLE
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks.build import open_labelled_data
from flexbert.tasks.retrieval import search
from flexbert.tasks.retrieval.losses import BatchLayout, Contrast
from flexbert.tasks.retrieval.search import Vectors, best_dot_products, bounds_of
from tests.retrieval.conftest import make_rows, write_rows
from tests.support.models import gradients, save_small_modernbert

library = pytest.importorskip("sentence_transformers", minversion="6.2")
ROWS = 7


@dataclass
class PlainStep:
    """A `Step` without the trainer."""

    model: torch.nn.Module
    task: torch.nn.Module
    microbatches: list
    total: float = 0.0
    passes: list = field(default_factory=list)

    def forward(self, batch, function=None, *, last=False):
        self.passes.append((torch.is_grad_enabled(), last))
        result = (function or self.task.loss)(self.model, batch)
        return {"loss": result} if not function and torch.is_tensor(result) else result

    def backward(self, loss, targets):
        (loss * targets / sum(batch.targets for batch in self.microbatches)).backward()

    def record(self, batch, metrics):
        self.total += metrics["loss"].item() * batch.targets / sum(batch.targets for batch in self.microbatches)


def make_step(rows, kind="embedding", parts=1, folder="published", chosen=None, **keys):
    options = TaskConfig(kind=kind, train=write_rows("rows.jsonl", rows), eval="rows.jsonl", max_seq_len=32, **keys)
    task, examples, _ = open_labelled_data(options, load_tokenizer("published"))
    torch.manual_seed(0)
    model = task.load_model(read_model(folder))
    samples = np.zeros(len(chosen or rows), SAMPLE)
    samples["index"] = chosen or range(len(rows))
    collate = task.collator(type("Plan", (), {"sources": {"": examples}, "names": [""]}), None)
    pieces = np.array_split(samples, parts)
    batch = StepBatch.pack([collate(piece, 1) for piece in pieces], [len(piece) for piece in pieces])
    return PlainStep(model, task, batch.microbatches())


def columns_of(rows):
    return list(zip(*([row["query"], row["positive"], *row.get("negatives", [])] for row in rows), strict=True))


def assert_same(step, their_loss, their_transformer):
    step.task.forward_backward(step)
    their_loss.backward()
    assert step.total == pytest.approx(their_loss.item(), rel=1e-5, abs=1e-5)
    found = {name: gradient for name, gradient in gradients(step.model).items() if not name.startswith("task_head")}
    if "classifier.bias" not in found:  # which `weights_for` would take for a weight to scale
        found = weights_for(found, step.model.config)
    else:
        found = {name.replace("bert.encoder.", "model.").replace("bert.", "model."): found[name] for name in found}
    expected = gradients(their_transformer)
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    assert largest > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * max(1, largest))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(search, "BLOCK_CELLS", 50)


@pytest.mark.parametrize("name", ["pairs", "negatives", "matryoshka", "kl", "margin_mse", "cosent"])
def test_an_embedders_loss(project, name):
    from sentence_transformers.sentence_transformer import losses

    theirs = library.SentenceTransformer("published", device="cpu")
    negatives = 0 if name in ("pairs", "cosent") else 2
    rows = make_rows(ROWS, negatives, scores=name in ("kl", "margin_mse", "cosent"))
    if name == "cosent":
        rows[1]["scores"] = rows[4]["scores"]  # a tie

    def scaled(first, second):
        return 20 * torch.cosine_similarity(first, second)

    in_batch = losses.MultipleNegativesRankingLoss(theirs)
    loss, keys = {
        "pairs": (in_batch, {}),
        "negatives": (in_batch, {}),
        "matryoshka": (losses.MatryoshkaLoss(theirs, in_batch, [32, 16, 8]), {"matryoshka": [16, 8]}),
        "kl": (losses.DistillKLDivLoss(theirs, scaled), {"loss": "kl"}),
        "margin_mse": (losses.MarginMSELoss(theirs, scaled), {"loss": "margin_mse"}),
        "cosent": (losses.CoSENTLoss(theirs), {}),
    }[name]
    labels = torch.tensor([row.get("scores", [0]) for row in rows]).squeeze(1)
    expected = loss([theirs.preprocess(list(texts)) for texts in columns_of(rows)], labels)
    assert_same(make_step(rows, parts=3, **keys), expected, theirs[0].auto_model)


def test_splades_loss(project):
    from sentence_transformers.sparse_encoder import losses

    theirs, rows = library.SparseEncoder("published", device="cpu"), make_rows(ROWS, 2)
    loss = losses.SpladeLoss(theirs, losses.SparseMultipleNegativesRankingLoss(theirs), 0.03, 0.05)
    expected = sum(loss([theirs.preprocess(list(texts)) for texts in columns_of(rows)], None).values())
    step = make_step(rows, "splade", parts=3, query_penalty=0.05, document_penalty=0.03)
    assert_same(step, expected, theirs[0].auto_model)


@pytest.mark.parametrize(("name", "attends"), [("contrastive", True), ("kl", True), ("contrastive", False)])
def test_colberts_loss(project, name, attends):
    from sentence_transformers.multi_vector_encoder import losses

    save_small_modernbert("published", transformers.ModernBertModel, num_hidden_layers=2, local_attention=16)
    rows = make_rows(ROWS, 2, scores=name == "kl")
    keys = {"query_length": 8, "attend_to_expansion_tokens": attends, "skiplist_words": ["w90"], "query_prompt": "w84 "}
    step = make_step(rows, "colbert", parts=3, loss=name, **keys)
    stored = read_model("published")
    stored.module_files = step.task.module_files(step.model)
    stored.save_modules(project.folder / "published")
    theirs = library.MultiVectorEncoder("published", device="cpu")

    queries, *documents = columns_of(rows)
    features = [theirs.preprocess(list(queries), prompt="w84 ", task="query")]
    features += [theirs.preprocess(list(texts), task="document") for texts in documents]
    loss = losses.MultiVectorDistillKLDivLoss if name == "kl" else losses.MultiVectorMultipleNegativesRankingLoss
    expected = loss(theirs)(features, torch.tensor([row.get("scores", [0]) for row in rows]))
    assert_same(step, expected, theirs[0].auto_model)
    torch.testing.assert_close(step.model.task_head[0].weight.grad, theirs[1].linear.weight.grad, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["binary", "mse", "listwise"])
def test_a_rerankers_loss(project, name):
    from sentence_transformers.cross_encoder import losses

    options = {"num_labels": 1, "classifier_pooling": "mean", "num_hidden_layers": 2}
    save_small_modernbert("published", transformers.ModernBertForSequenceClassification, **options)
    theirs = library.CrossEncoder("published", device="cpu")
    rows = make_rows(ROWS, 3 * (name == "listwise"), scores=True)
    queries = [row["query"] for row in rows]
    if name == "listwise":
        del rows[2]["negatives"][-1], rows[2]["scores"][-1]
        documents = [[row["positive"], *row["negatives"]] for row in rows]
        expected = losses.ListNetLoss(theirs)([queries, documents], [torch.tensor(row["scores"]) for row in rows])
    else:
        for number, row in enumerate(rows):
            row["scores"] = number % 2 if name == "binary" else row["scores"][0]
        loss = losses.BinaryCrossEntropyLoss if name == "binary" else losses.MSELoss
        labels = torch.tensor([float(row["scores"]) for row in rows])
        expected = loss(theirs)([queries, [row["positive"] for row in rows]], labels)
    step = make_step(rows, "reranker", parts=2)
    assert step.task.options.own_keys()["loss"] == name
    assert_same(step, expected, theirs.model)


@pytest.mark.parametrize("kind", ["embedding", "colbert", "splade"])
def test_cached_gradients_are_the_plain_ones_with_dropout_on(project, kind):
    dropout = dict.fromkeys(("embedding_dropout", "mlp_dropout", "attention_dropout"), 0.2)
    save_small_modernbert("published", num_hidden_layers=2, **dropout)
    step = make_step(make_rows(ROWS, 1), kind, parts=3)
    model, task = step.model.train(), step.task
    torch.manual_seed(1)
    task.forward_backward(step)
    cached = gradients(model)
    # Two microbatches are run twice, and the gradients are reduced once.
    assert step.passes == [(False, False), (False, False), (True, False), (True, False), (True, True)]

    def plain_loss(seed):
        torch.manual_seed(seed)
        layout = BatchLayout.joined([BatchLayout.of(batch) for batch in step.microbatches])
        vectors = Vectors(torch.cat([task.embed(model, each) for each in step.microbatches]), bounds_of(layout[2]))
        return sum(term.sum() for _, term in task.loss_terms(vectors, Contrast(layout), np.arange(ROWS))) / ROWS

    model.zero_grad()
    plain_loss(1).backward()
    torch.testing.assert_close(cached, gradients(model), rtol=1e-4, atol=1e-5)
    assert step.total == pytest.approx(plain_loss(1).item()) and step.total != pytest.approx(plain_loss(2).item())


def test_a_step_that_fits_runs_once(project):
    step = make_step(make_rows(ROWS))
    step.task.forward_backward(step)
    assert step.passes == [(True, True)]


def test_known_positives_and_copies_are_no_negatives(project):
    rows = [
        {"query": "w5", "positive": "w50", "negatives": ["w51", "w53"]},
        {"query": "w5", "positive": "w51"},  # so the first row's negative is none
        {"query": "w6", "positive": "w50"},  # a copy
        {"query": "w7", "positive": "w52", "negatives": ["w6"]},  # another row's query
        {"query": "w5", "positive": "w52"},  # not in the batch, but known
    ]
    negatives = [["w53", "w6"], ["w53", "w6"], ["w51", "w52", "w53"], ["w50", "w51", "w53", "w6"]]
    step = make_step(rows, parts=2, chosen=[0, 1, 2, 3])
    step.task.forward_backward(step)
    theirs, expected = library.SentenceTransformer("published", device="cpu"), []
    for row, others in zip(rows, negatives, strict=False):
        scores = theirs.similarity(theirs.encode([row["query"]]), theirs.encode([row["positive"], *others]))
        expected.append(-(20 * scores[0]).log_softmax(0)[0].item())
    assert step.total == pytest.approx(np.mean(expected), abs=1e-5)


def test_a_batch_with_no_negatives_is_an_error(project):
    step = make_step([{"query": f"w{number}", "positive": "w50"} for number in range(5, 9)], parts=2)
    with pytest.raises(UserError, match="4 rows has no negatives"):
        step.task.forward_backward(step)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 12))
def test_best_dot_products_are_those_of_the_whole_matrix(lengths, count):
    generator = torch.Generator().manual_seed(0)
    probes, values = (torch.randn(size, 4, generator=generator, requires_grad=True) for size in (count, sum(lengths)))
    found = best_dot_products(probes, Vectors(values, bounds_of(lengths)))
    expected = torch.stack([part.amax(1) for part in (probes @ values.T).split(lengths, 1)], 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), (probes, values)) for each in (found, expected))
    )
