"""Telling which tokens were replaced at random, as a plug-in with a head of its own.

flexbert train config.yaml imports=examples/objective.py objective.name=replaced_tokens
"""

import numpy as np
import torch
import torch.nn.functional as F

import flexbert


@flexbert.register("objective", "replaced_tokens")
class ReplacedTokens(flexbert.Objective):
    def __init__(self, rate: float = 0.15):
        super().__init__()
        self.rate = rate

    def setup(self, model, config):
        self.head = torch.nn.Linear(model.config.hidden_size, 1)

    def collate(self, documents):
        others = (documents.random(1) * len(self.tokenizer)).astype(np.int64)
        input_ids = np.where(documents.random() < self.rate, others, documents.tokens)
        return {"input_ids": input_ids, "labels": (input_ids != documents.tokens).astype(np.float32)}

    def loss(self, model, batch):
        hidden = model.bert(batch.inputs["input_ids"], batch.packing)  # [tokens, hidden size]
        logits, labels = self.head(hidden)[:, 0].float(), batch.inputs["labels"]
        return {
            "loss": F.binary_cross_entropy_with_logits(logits, labels),
            "accuracy": ((logits > 0) == labels).float().mean(),
        }
