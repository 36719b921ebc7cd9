"""A supervised task of your own: which of two texts is preferred, by the Bradley-Terry loss.

Rows have the columns `first`, `second` and `label`, which is "first" or "second".

flexbert finetune MODEL --imports examples/task.py --kind preference --train train.csv --eval dev.csv --out judge
flexbert predict judge new.csv --imports examples/task.py
flexbert evaluate judge --test test.csv --imports examples/task.py
"""

import torch
import torch.nn.functional as F

import flexbert


@flexbert.register("task", "preference")
class Preference(flexbert.SupervisedTask):
    input_columns = ("first", "second")
    best_metric = "accuracy"

    def __init__(self, margin: float = 0.0):  # the config key task.margin
        super().__init__()
        self.margin = margin

    def texts(self, row):
        return [self.text(row, "first"), self.text(row, "second")]

    def label(self, row):
        signs = {"first": 1.0, "second": -1.0}
        if row.values["label"] not in signs:
            raise flexbert.UserError(f"{row.place}: The label must be first or second.")
        return signs[row.values["label"]]

    def build_head(self, hidden_size):
        return torch.nn.Linear(hidden_size, 1, bias=False)

    def outputs(self, model, batch):
        scores = model.task_head(self.pooled(model, batch)).view(-1, 2)  # [rows, texts]
        return scores[:, 0] - scores[:, 1]

    def criterion(self, outputs, labels):
        return -F.logsigmoid(outputs * labels - self.margin).mean()

    def metrics(self, outputs, labels):
        return {"accuracy": (outputs * labels > 0).mean()}

    def predict(self, output):
        return {"prediction": "first" if output > 0 else "second", "margin": float(output)}
