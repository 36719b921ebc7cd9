"""Turn texts into vectors: one for each text, one for each token, or a sparse one."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.records import Record
from flexbert.errors import UserError
from flexbert.inference.output import Results
from flexbert.inference.runner import Compute, ModelOrName, Runner, Tag, open_model
from flexbert.inference.work import Work, rows_in_memory
from flexbert.system.startup import Precision
from flexbert.tasks.examples import Example
from flexbert.tasks.retrieval.load import retriever_task
from flexbert.tasks.retrieval.retriever import Role

log = logging.getLogger(__name__)

VectorType = Literal["float32", "float16", "int8", "binary"]

_SPARSE_CHUNK_ROWS = 256  # until it reaches the host, a sparse vector is as wide as the vocabulary


def embed(
    model: ModelOrName,
    texts: Iterable[str | Mapping[str, Any]],
    *,
    role: Role = "document",
    prompt: str | None = None,
    dimensions: int | None = None,
    dtype: VectorType = "float32",
    precision: Precision | None = None,
    microbatch_tokens: int | None = None,
    **options: Any,
) -> Any:
    """Return the texts' vectors as an array, [texts, dimensions].

    A ColBERT model gives a list of arrays, each [tokens, dimensions], and a SPLADE model a SciPy sparse array.

    Args:
        model: An embedder's path or name, or a loaded one, which runs on the device that it is on.
        texts: Texts, or dicts with a `text`; or a pandas DataFrame.
        role: `query` or `document`. It picks the model's prompt.
        prompt: What to put before each text, in place of that prompt.
        dimensions: Keep only the first so many, and normalize again.
        dtype: `float32`, `float16`, `int8` (each vector scaled to fill the range) or `binary` (signs, 8 to a byte).
        precision: On a GPU: amp_bf16, amp_fp16 or fp32. By default, that of the model's training.
        microbatch_tokens: The most tokens in one forward pass.
        options: Keys of the config's `task` section, such as `text="{title} {text}"` or `max_seq_len=256`.
    """
    rows = rows_in_memory(texts)
    embedder = Embedder(model, options, Shape(role, prompt, dimensions, dtype), Compute(precision, microbatch_tokens))
    # With no texts, a made-up one gives the shape of the empty result.
    sample = rows or [dict.fromkeys(embedder.reading.wanted, "a")]
    chunks = [list(results.columns.values()) for results in embedder.process_in_memory(sample)]
    if embedder.task.vector_form == "dense":
        return np.concatenate([chunk[0] for chunk in chunks])[: len(rows)]
    first = [entry for chunk in chunks for entry in chunk[0]]
    if embedder.task.vector_form == "tokens":
        return first[: len(rows)]
    from scipy.sparse import csr_array

    values = np.concatenate([entry for chunk in chunks for entry in chunk[1]], dtype=np.float32)
    shape = len(first), embedder.model.config.vocab_size
    return csr_array((values, np.concatenate(first), np.cumsum([0, *map(len, first)])), shape)[: len(rows)]


@dataclass(frozen=True)
class Shape:
    """Which vectors to compute. See `embed` for the fields."""

    role: Role = "document"
    prompt: str | None = None
    dimensions: int | None = None
    dtype: VectorType = "float32"


class Embedder(Work):
    """A retriever, set up to embed rows.

    Args:
        model: Its path or name, or the loaded model.
        changes: Keys of `task` that differ from the model's own.
        shape: Which vectors to compute.
        compute: How to run the model.
    """

    verb = "Embedding"

    def __init__(self, model: ModelOrName, changes: Mapping[str, Any], shape: Shape, compute: Compute) -> None:
        opened = open_model(model)
        self.task = retriever_task(opened.stored, changes, opened.tokenizer)
        self.model: Any = self.task.load_model(opened.stored) if opened.module is None else opened.module
        if self.task.dense and not hasattr(self.model, "task_head"):
            raise UserError("This loaded model lacks the layers that follow its encoder. Pass the model's path.")
        self.shape = self._validate_shape(shape)
        self.prompt = self.task.prompts[self.shape.role] if self.shape.prompt is None else self.shape.prompt
        if self.prompt:
            log.info(f"Each {self.shape.role} gets the prompt {self.prompt!r}.")
        super().__init__(Runner(opened, self.model, self.task, compute), self.task.options, [self.task.options.text])
        if self.task.vector_form == "sparse":
            self.chunk_rows = min(self.chunk_rows, _SPARSE_CHUNK_ROWS)

    def _validate_shape(self, shape: Shape) -> Shape:
        """Return `shape`, or raise if its role, prompt, type or dimensions do not suit this model."""
        for name, value, known in (("role", shape.role, get_args(Role)), ("type", shape.dtype, get_args(VectorType))):
            if value not in known:
                raise UserError(f"There is no {name} {value!r}. Choose from {', '.join(known)}.")
        if shape.prompt in get_args(Role):
            raise UserError(f"--prompt is the text itself. For the model's own prompt, pass --role {shape.prompt}.")
        if self.task.vector_form != "dense" and (shape.dimensions or not shape.dtype.startswith("float")):
            raise UserError("--dimensions, int8 and binary need one dense vector for each text. Remove them.")
        width = self.task.dense[-1]["out_features"] if self.task.dense else self.model.config.hidden_size
        if shape.dimensions is not None and not 0 < shape.dimensions <= width:
            raise UserError(f"--dimensions is {shape.dimensions}, but the model has {width}. Name 1 to {width}.")
        return shape

    def settings(self) -> dict[str, Any]:
        return super().settings() | {f"--{name}": value for name, value in asdict(self.shape).items()}

    def process(self, chunks: Iterable[tuple[Tag, list[Record]]]) -> Iterator[tuple[Tag, Results]]:
        def encoded() -> Iterator[tuple[Any, list[Example]]]:
            """Yield each chunk's (tag, records, number of truncated texts), with its tokenized examples."""
            for tag, records in chunks:
                examples = self.encode([self.task.text(record, self.options.text) for record in records])
                yield (tag, records, sum(example.was_cut for example in examples)), examples

        for (tag, records, cut), vectors in self.runner.run(self, encoded()):
            yield tag, self.results(records, self._columns(vectors), cut)

    def encode(self, texts: Sequence[str]) -> list[Example]:
        """Tokenize texts after their prompt, and fit them to the model's length."""
        examples = []
        for whole in self.task.uncut_ids(texts, self.shape.role, self.prompt):
            ids = self.task.fit(whole, self.shape.role)
            examples.append(Example([ids[None]], was_cut=len(ids) < len(whole)))
        return examples

    def model_inputs(self, examples: list[Example]) -> Arrays:
        return self.task.text_inputs([example.sequences[0][0] for example in examples], self.shape.role)

    def outputs(self, model: Any, batch: Microbatch) -> Tensor:
        """Return a microbatch's vectors, cut to `dimensions` and normalized again if that was asked for."""
        vectors = self.task.embed(model, batch)
        if not self.shape.dimensions:
            return vectors
        first = vectors[:, : self.shape.dimensions].contiguous()
        return F.normalize(first) if getattr(self.task, "normalize", False) else first

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        """Return each text's vector, or its tokens' vectors."""
        if self.task.vector_form == "tokens":
            return np.split(outputs.numpy(), self.model_inputs(examples)["vector_bounds"][1:-1])
        return list(outputs.numpy())

    def _columns(self, vectors: list[np.ndarray]) -> dict[str, Any]:
        """Return the output columns in the wanted dtype: `embedding`, or `indices` and `values` for sparse vectors."""
        dtype = self.shape.dtype
        if self.task.vector_form == "dense":
            return {"embedding": narrowed(np.array(vectors), dtype)}
        if self.task.vector_form == "tokens":
            return {"embedding": [narrowed(each, dtype) for each in vectors]}
        indices = [np.flatnonzero(each).astype(np.int32) for each in vectors]
        values = [narrowed(each[own], dtype) for each, own in zip(vectors, indices, strict=True)]
        return {"indices": indices, "values": values}


def narrowed(vectors: np.ndarray, dtype: VectorType) -> np.ndarray:
    """Convert fp32 vectors to `dtype`. int8 scales each row by its own maximum, and binary packs the signs."""
    if dtype == "binary":
        return np.packbits(vectors > 0, axis=1)
    if dtype == "int8":
        largest = np.abs(vectors).max(1, keepdims=True).clip(min=1e-30)
        return np.rint(vectors / largest * 127).astype(np.int8)
    if np.abs(vectors).max(initial=0) > np.finfo(dtype).max:
        raise UserError(f"The vectors have values that are too large for {dtype}. Choose another --dtype.")
    return vectors.astype(dtype, copy=False)
