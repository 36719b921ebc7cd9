"""Until experiments/bench.py imports it from its new place."""

from flexbert.tasks.heads import FlexBertForMaskedLM  # noqa: F401
