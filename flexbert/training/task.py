"""The model and its batches, in the forms that Composer asks for."""

from typing import Any, cast

import torch
from composer import ComposerModel, DataSpec
from torch import Tensor, nn
from torchmetrics import Metric

from flexbert.config.model import FlexBertConfig
from flexbert.config.task import TaskConfig, TaskInputs
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.loader import Loader
from flexbert.model.padded import Output
from flexbert.model.tasks import model_task


class Task(ComposerModel):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @property
    def architecture(self) -> FlexBertConfig | None:
        return cast(FlexBertConfig, self.model.config)

    def description(self) -> dict[str, Any]:
        """What a checkpoint needs for the model to be built again."""
        return StoredModel("", {}, self.architecture).description()

    def forward(self, batch: Microbatch) -> Output:
        return self.model(**batch.inputs, packing=batch.packing)

    def eval_forward(self, batch: Microbatch, outputs: Output | None = None) -> Output:
        return outputs or self(batch)

    def loss(self, outputs: Any, batch: Microbatch, *args: Any, **kwargs: Any) -> Any:
        log_z_loss = outputs.z_loss is not None and self.architecture and self.architecture.loss_kwargs.return_z_loss
        # Composer scales the total in place.
        return {"total": outputs.loss.clone(), **({"z_loss": outputs.z_loss} if log_z_loss else {})}

    def get_metrics(self, is_train: bool = False) -> Any:
        return None if is_train else {}


class MaskedLMTask(Task):
    def __init__(self, model: nn.Module, train_metrics: bool) -> None:
        super().__init__(model)
        self.train_metrics = train_metrics

    def get_metrics(self, is_train: bool = False) -> Any:
        if is_train:
            return {"masked_accuracy": MeanOverTargets("accuracy")} if self.train_metrics else None
        return {"loss": MeanOverTargets("cross_entropy"), "masked_accuracy": MeanOverTargets("accuracy")}

    def update_metric(self, batch: Microbatch, outputs: Any, metric: Metric) -> None:
        metric.update(outputs, batch.targets)


class MeanOverTargets(Metric):
    full_state_update = False
    sums: Tensor

    def __init__(self, quantity: str) -> None:
        super().__init__()
        self.quantity = quantity
        dtype = torch.float32 if torch.backends.mps.is_available() else torch.float64
        self.add_state("sums", torch.zeros(2, dtype=dtype), dist_reduce_fx="sum")

    def update(self, outputs: Any, targets: int) -> None:
        mean = outputs.accuracy if self.quantity == "accuracy" else outputs.loss - outputs.z_loss
        self.sums[0] += mean.detach().to(self.sums) * targets
        self.sums[1] += targets

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1].clamp(min=1)


def data_spec(loader: Loader, device: torch.device, count_padding: bool) -> DataSpec:
    def count_tokens(batch: StepBatch | Microbatch) -> Any:
        if isinstance(batch, Microbatch):
            # Composer divides by the sum of these weights. Scaled up, an empty microbatch can
            # weigh 1, which avoids a zero and is far too little to shift the mean.
            return {"loss_generating": max(1, batch.targets << 32)}
        phase = loader.batches.plan.phase
        total = phase.batch_size_at(batch.step) * phase.order.max_seq_len if count_padding else batch.global_tokens
        return total if loader.batches.rank == 0 else 0  # Composer sums over the ranks

    return DataSpec(
        loader,
        split_batch=lambda batch, size: batch.microbatches(),
        microbatch_transforms=lambda microbatch: microbatch.to(device),
        get_num_samples_in_batch=lambda batch: sum(batch.samples),
        get_num_tokens_in_batch=count_tokens,
    )


class FineTuningTask(Task):
    def __init__(self, model: nn.Module, task: TaskConfig) -> None:
        super().__init__(model)
        self.task = task

    def forward(self, batch: Microbatch) -> Output:
        inputs = {name: value for name, value in batch.inputs.items() if name != "example_ids"}
        if self.task.kind == "regression":
            inputs["labels"] = inputs["labels"].view(torch.float32)
        return self.model(**inputs, packing=batch.packing)

    def description(self) -> dict[str, Any]:
        inputs = self.task.model_dump(include=set(TaskInputs.model_fields))
        task = model_task(self.task.kind)
        labels = self.task.label_names or []
        return StoredModel("", {}, self.architecture, task=task, labels=labels, task_inputs=inputs).description()
