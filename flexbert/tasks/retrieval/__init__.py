"""Retrieval: embedders, rerankers, ColBERT and SPLADE. `retriever.py` holds what those that embed texts share."""

from flexbert.tasks.retrieval import colbert, embedding, reranker, splade  # noqa: F401  (they register themselves)
