"""Add ONNX graphs to an exported folder, where sentence-transformers and text-embeddings-inference look for them."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flexbert.convert.baseline import position_limit
from flexbert.convert.export import has_token_types, open_in_transformers
from flexbert.errors import FlexBertError, import_extra, summarize
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

GRAPH_NAME = "onnx/model.onnx"
INT8_NAME = "onnx/model_int8.onnx"

_TOLERANCE = 1e-3  # of the largest output
_LEAST_INT8_COSINE = 0.9
_OUTPUT_NAMES = ("logits", "start_logits", "end_logits", "last_hidden_state")
_LARGEST_SINGLE_FILE = 1 << 30  # a protobuf holds 2 GB


class _Graph(nn.Module):
    """A transformers model with tensors alone for its outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def named_outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        """Run the model, and return its logits or last hidden state by name."""
        output = self.model(**inputs)
        return {name: output[name] for name in _OUTPUT_NAMES if name in output}

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> tuple:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return tuple(self.named_outputs(input_ids=input_ids, attention_mask=attention_mask, **types).values())


def require_onnx() -> None:
    """Raise an error that says what to install, unless the extra is there."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")


@torch.no_grad()
def add_onnx(folder: Path, int8: bool) -> float:
    """Write the ONNX graph of the model in `folder`, and check it in onnxruntime at other shapes than it was traced at.

    Args:
        folder: An export for transformers.
        int8: Also write a copy whose matmuls run in int8.

    Returns:
        The largest difference between the graph's outputs and those of transformers.
    """
    stored_config = json.loads((folder / "config.json").read_bytes())
    model = open_in_transformers(folder, stored_config).eval()
    model.config.use_cache = False
    graph, path = _Graph(model).eval(), folder / GRAPH_NAME
    has_choices = stored_config["architectures"][0].endswith("ForMultipleChoice")
    longest = position_limit(model.config)
    window = max(stored_config.get("local_attention") or 0, stored_config.get("sliding_window") or 0, 64)
    is_large = 4 * sum(parameter.numel() for parameter in model.parameters()) > _LARGEST_SINGLE_FILE

    def inputs_of(rows: int, length: int) -> dict[str, Tensor]:
        """Return random inputs of `rows` by `length`, capped at the model's limit. Multiple choice adds an axis."""
        inputs = _sample_inputs(model, rows * (rows + 1 if has_choices else 1), min(length, longest))
        return {name: each.unflatten(0, (rows, -1)) for name, each in inputs.items()} if has_choices else inputs

    path.parent.mkdir()
    with phase("Tracing the model for ONNX"):
        _trace(graph, inputs_of(2, 9), path, is_large)
    checks = [inputs_of(1, 3), inputs_of(3, window + 31)]
    expected = _flattened([[each.numpy() for each in graph(**inputs)] for inputs in checks], checks)
    error = float(np.abs(_run(path, checks) - expected).max())
    if not error <= _TOLERANCE * max(1, np.abs(expected).max()):
        raise FlexBertError(
            f"The ONNX graph's outputs differ from the model's by {error:.3g}, so nothing was written. This is a "
            "fault in flexbert, or in this version of torch or onnxruntime: please report it."
        )
    if int8:
        with phase("Quantizing"):
            _quantize(path, folder / INT8_NAME, is_large)
        found = _run(folder / INT8_NAME, checks)
        cosine = float(found @ expected / np.linalg.norm(found) / np.linalg.norm(expected))
        report = log.info if cosine >= _LEAST_INT8_COSINE else log.warning
        report(
            f"In int8, the outputs on random tokens have a cosine of {cosine:.4f} with fp32's. Score it on your data."
        )
    return error


def _sample_inputs(model: Any, rows: int, length: int) -> dict[str, Tensor]:
    """Return random tokens, with padding in every row but the first."""
    input_ids = torch.randint(model.config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(length)
    mask = (positions < (length // torch.arange(1, rows + 1)).clamp(min=2)[:, None]).long()
    types = {"token_type_ids": (positions > length // 4) * mask} if has_token_types(model) else {}
    return {"input_ids": input_ids, "attention_mask": mask, **types}


def _trace(graph: _Graph, inputs: dict[str, Tensor], path: Path, is_large: bool) -> None:
    """Export the model to ONNX at `path`, with dynamic axes. If `is_large`, the weights go in a separate file."""
    axes = ["batch", "choices", "sequence"] if inputs["input_ids"].ndim == 3 else ["batch", "sequence"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporter's advice is for those who write models
            program: Any = torch.onnx.export(
                graph,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(graph.named_outputs(**inputs)),
                dynamic_shapes=[dict(enumerate(axes)) for _ in inputs],
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FlexBertError(f"torch cannot trace this model for ONNX: {summarize(error.__cause__ or error)}") from None
    for node in program.model.graph:
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.save(path, external_data=is_large)


def _quantize(source: Path, target: Path, is_large: bool) -> None:
    """Store the matmuls' weights in int8, with a scale for each output. Inputs are quantized as the graph runs."""
    quantization, graph = import_extra("onnxruntime.quantization", "onnx"), import_extra("onnx", "onnx").load(source)
    del graph.graph.value_info[:]  # the quantizer infers the shapes anew, and transposes some weights
    logging.disable(logging.WARNING)  # it advises steps that the exporter has taken
    try:
        quantization.quantize_dynamic(
            graph,
            target,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # with all 8 bits of the weights, the sums overflow on processors without VNNI
            use_external_data_format=is_large,
        )
    finally:
        logging.disable(logging.NOTSET)


def _run(path: Path, batches: list[dict[str, Tensor]]) -> np.ndarray:
    """Run the ONNX file on the CPU, and return all batches' outputs as one vector, without those at padding."""
    session = import_extra("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = [session.run(None, {name: each.numpy() for name, each in inputs.items()}) for inputs in batches]
    return _flattened(outputs, batches)


def _flattened(outputs: list[list[np.ndarray]], batches: list[dict[str, Tensor]]) -> np.ndarray:
    """Return the outputs for all batches as one vector, without those at padding."""
    parts = []
    for own, inputs in zip(outputs, batches, strict=True):
        is_token = inputs["attention_mask"].bool().numpy()
        parts += [(each[is_token] if each.shape[: is_token.ndim] == is_token.shape else each).ravel() for each in own]
    return np.concatenate(parts)
