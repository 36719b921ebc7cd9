"""What is learnt. Each objective has its batch, loss and metrics, and the trainer knows none of them by name."""

from flexbert.objectives import causal, masked, supervised  # noqa: F401  (they register themselves)
