"""`flexbert bench`: time this device's matmuls, each kernel, a step beside transformers', and the real trainer.

It needs neither Composer nor the hub.
"""

import gc
import logging
import math
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from flexbert.config.model import FlexBertConfig
from flexbert.convert.huggingface import config_from, weights_from
from flexbert.errors import UserError
from flexbert.experiments.workload import MASK_RATE, SHAPES, RandomDocuments
from flexbert.kernels import cpu
from flexbert.kernels.autotune import autotune_kernels
from flexbert.kernels.operations import OPERATIONS
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels
from flexbert.kernels.trials import seconds, wait_for
from flexbert.main import train
from flexbert.model.flops import training_flops
from flexbert.optim.adamw import StableAdamW
from flexbert.system.progress import phase
from flexbert.system.startup import choose_device, dtype_of, supported_precision
from flexbert.tasks.heads import FlexBertForMaskedLM
from flexbert.training.run import Callback, Run

log = logging.getLogger(__name__)

# A model, and for each microbatch a function that returns its share of the step's loss.
ModelAndLosses = tuple[nn.Module, list[Callable[[], Tensor]]]

_WARM_UP_STEPS, _PROFILED_STEPS = 2, 2
# Patterns for the names of a GPU's kernels, or of a CPU's operations. The first that matches counts.
_STEP_PARTS = {
    "attention": "attention|flash|fmha",
    "QKV matmul with RoPE": "rope_matmul",
    "MLP matmuls with the GLU": "glu_matmul",
    "matrix products": "gemm|nvjet|cutlass|cublas|::(add)?mm$|linear_pointwise",
    "RoPE": "rope",
    "GLU": "glu|gelu",
    "add and norm": "add_norm|layer_norm",
    "softmax and loss": "cross_entropy",
    "optimizer": "^_moments|^_update|multi_tensor",
}


def run_bench(
    shape: str | None,
    max_seq_len: int,
    count: int | None,
    full_length: bool,
    vocab_size: int,
    budget: float,
    wide: bool = False,
) -> dict[str, Any]:
    """Take every measurement, and return the results that `flexbert bench --json` prints.

    Args:
        shape: A key of `SHAPES`. By default, `base` on a GPU and `small` elsewhere.
        max_seq_len: The length at which documents are cut.
        count: The documents in a step. By default, chosen by the device's memory.
        full_length: Make every document `max_seq_len` long.
        vocab_size: The size of the model's vocabulary.
        budget: Seconds for which to repeat each measurement.
        wide: Autotune over more tile sizes than a run does.
    """
    from transformers import ModernBertConfig

    device = choose_device("mps" if torch.backends.mps.is_available() else None)
    on_gpu = device.type == "cuda"
    dtype = dtype_of(supported_precision("amp_bf16", device))
    if device.type == "cpu":
        cpu.keep_freed_memory()  # as in training; transformers gains from it too
    shape = shape or ("base" if on_gpu else "small")
    if shape not in SHAPES:
        raise UserError(f"There is no shape '{shape}'. Choose from {', '.join(SHAPES)}.")
    # On a GPU, few enough rows that the padded model fits too: about one of 1,024 tokens for each GB.
    rows = torch.cuda.get_device_properties(device).total_memory // 2**30 * 0.75 if on_gpu else 8
    count = count or max(1, int(rows * 1024 / max_seq_len))
    documents = RandomDocuments.generate(count, max_seq_len, vocab_size, full_length)

    special_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    hf_config = ModernBertConfig(**SHAPES[shape], **special_ids, vocab_size=vocab_size, sparse_prediction=True)
    config = config_from(hf_config.to_dict(), shape)
    tuned = autotune_kernels(config, device, dtype, documents.lengths, again=True, wide=wide)
    bench = Bench(hf_config, config, tuned.kernels, documents, device, dtype)

    with phase("Measuring matmuls"):
        rates = matmul_rates(device, dtype, budget)
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"{device.type}, {torch.get_num_threads()} threads",
        "torch": str(torch.__version__),
        "dtype": str(dtype).removeprefix("torch."),
        "shape": shape,
        "documents": len(documents.lengths),
        "tokens": sum(documents.lengths),
        "matmul_flops_per_second": rates,
        "race": {
            operation: {name: result._asdict() for name, result in results.items()}
            for operation, results in tuned.table.items()
        },
        "kernels": bench.time_kernels(budget / 4),
        "steps": bench.time_steps(budget, max(rates.values())),
        "trainer": bench.time_trainer(max_seq_len, budget),
    }


def matmul_rates(device: torch.device, dtype: torch.dtype, budget: float) -> dict[str, float]:
    """Return the best FLOP/s of a few large matmuls, for each library that training uses."""
    libraries: dict[str, Callable[..., object]] = {"torch": torch.nn.functional.linear}
    if device.type == "cpu" and cpu.prefers_onednn():
        libraries["oneDNN"] = cpu.matmul
    rates = dict.fromkeys(libraries, 0.0)
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        left, right = torch.randn(2, size, size, device=device, dtype=dtype)
        for name, multiply in libraries.items():
            fastest = min(seconds(partial(multiply, left, other), device, budget / 4) for other in (right, right.T))
            rates[name] = max(rates[name], 2 * size**3 / fastest)
    return rates


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the most tensor memory that `work` holds at once, beyond what was allocated before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    assert profiler.kineto_results is not None
    events = profiler.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    return int(torch.tensor([0, *(size for _, size in changes)]).cumsum(0).max())


@dataclass
class Bench:
    """One model shape and one batch of documents, on which flexbert and transformers are timed."""

    hf_config: Any
    config: FlexBertConfig
    kernels: Kernels
    documents: RandomDocuments
    device: torch.device
    dtype: torch.dtype

    def time_kernels(self, budget: float) -> dict[str, dict[str, Any]]:
        """Return the time of each operation's chosen kernel and of its reference, forward and backward."""
        kernels, timings = self.kernels, {}
        with phase("Measuring each kernel, forward and backward"):
            for operation, name in kernels.names.items():
                trial = OPERATIONS[operation].trial(
                    self.config, self.documents.lengths, self.device, self.dtype, kernels.rope
                )
                chosen, reference = getattr(kernels, operation), OPERATIONS[operation].reference
                times = {each: seconds(partial(trial.run, each), self.device, budget) for each in {chosen, reference}}
                timings[operation] = {"name": name, "seconds": times[chosen], "reference_seconds": times[reference]}
        return timings

    def time_steps(self, budget: float, matmul_rate: float) -> dict[str, dict[str, Any]]:
        """Return the speed, peak memory and first loss of a step of each model, all from the same weights."""
        builders: dict[str, Callable[[], ModelAndLosses]] = {
            "flexbert": self._our_model,
            "transformers, padded": self._hf_model,
        }
        if self.device.type != "cuda":
            builders["transformers, a document at a time"] = partial(self._hf_model, rows=1)
        else:
            builders["flexbert, compiled"] = partial(self._our_model, compiled=True)
            builders["transformers, padded, compiled"] = partial(self._hf_model, compiled=True)
            if find_spec("flash_attn"):
                builders["transformers, flash-attn"] = partial(self._hf_model, attention="flash_attention_2")

        lengths = np.array(self.documents.lengths)
        flops = sum(training_flops(self.config, lengths, len(self.documents.target_indices)).values())
        results: dict[str, dict[str, Any]] = {}
        for name, build in builders.items():
            gc.collect()
            try:
                with phase(f"Measuring a step of {name}"):
                    results[name] = step = self._time_step(*build(), budget)
                step["tokens_per_second"] = int(lengths.sum()) / step["seconds"]
                step["share_of_ceiling"] = flops / step["seconds"] / matmul_rate
            except (RuntimeError, ImportError, ValueError) as error:  # out of memory, say; the others still count
                log.warning(f"{name} failed: {error}")
                results[name] = {"error": str(error).splitlines()[0]}
        return results

    def time_trainer(self, max_seq_len: int, budget: float) -> dict[str, Any]:
        """Run the real trainer briefly. Return its tokens/s, seconds a step, and seconds by kind of operation."""
        rows = math.ceil(len(self.documents.input_ids) / max_seq_len)
        stopwatch = _Stopwatch(self.device, budget)
        with tempfile.TemporaryDirectory() as folder:
            tokenizer, data = Path(folder, "tokenizer"), Path(folder, "data")
            self.documents.write_tokenizer(tokenizer)
            self.documents.write_dataset(data)
            dataset = {"local": str(data), "split": None, "max_seq_len": max_seq_len, "shuffle": True}
            settings = {
                "model": {
                    "name": "flex_bert",
                    "tokenizer_name": str(tokenizer),
                    "model_config": self.config.to_dict(),
                    "disable_train_metrics": True,
                },
                "train_loader": {"dataset": dataset | {"mlm_probability": MASK_RATE}, "sequence_packing": True},
                "optimizer": {"name": "decoupled_stableadamw", "lr": 1e-5},
                "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
                "max_duration": "1000000ba",
                "global_train_batch_size": rows * (4 if self.device.type == "cuda" else 1),
                "device_train_microbatch_size": rows + 1,  # a step may run over by a document
                "device": "gpu" if self.device.type == "cuda" else self.device.type,
                "log_to_console": False,
                "save_folder": None,
            }
            train(settings, callbacks=[stopwatch])
        return {
            "tokens_per_second": statistics.median(step["tokens_per_second"] for step in stopwatch.steps),
            "seconds": statistics.median(step["seconds"] for step in stopwatch.steps),
            "parts": stopwatch.seconds_by_part(),
        }

    def _time_step(self, model: nn.Module, losses: list[Callable[[], Tensor]], budget: float) -> dict[str, float]:
        """Return the peak bytes, the seconds and the first loss of a full training step, timed for `budget` seconds."""
        optimizer = StableAdamW(model.parameters(), lr=1e-5)

        def step() -> Tensor:
            total = torch.zeros((), device=self.device)
            for compute_loss in losses:
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    loss = compute_loss()
                loss.backward()
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            return total

        first_loss = step().item()
        weights_and_moments = 3 * sum(parameter.nbytes for parameter in model.parameters())
        return {
            "peak_bytes": weights_and_moments + peak_bytes(step, self.device),
            "seconds": seconds(step, self.device, budget, warm=True),
            "first_loss": first_loss,
        }

    def _seeded_hf_model(self, attention: str) -> Any:
        """Build transformers' model with the same random weights on every call, and this attention backend."""
        from transformers import AutoModelForMaskedLM

        torch.manual_seed(0)
        return AutoModelForMaskedLM.from_config(self.hf_config, attn_implementation=attention)

    def _our_model(self, compiled: bool = False) -> ModelAndLosses:
        """Build flexbert's model with the transformers model's weights, and its one microbatch's loss function."""
        model = FlexBertForMaskedLM(self.config.model_copy(update={"compile_model": compiled}))
        model.load_state_dict(weights_from(self._seeded_hf_model("sdpa").state_dict(), self.config))
        model.bert.use_kernels(self.kernels, self.device)
        documents, targets = self.documents, self.documents.target_indices
        inputs = {"input_ids": documents.input_ids, "target_indices": targets, "labels": documents.labels[targets]}
        inputs = {name: value.to(self.device, torch.int32) for name, value in inputs.items()}
        packing = Packing.of_lengths(documents.lengths).to(self.device)
        return model.to(self.device), [lambda: model(**inputs, packing=packing).loss]

    def _hf_model(self, rows: int = 0, compiled: bool = False, attention: str = "sdpa") -> ModelAndLosses:
        """Build transformers' model, and a loss function for each microbatch of `rows` documents (0 for all in one)."""
        model = self._seeded_hf_model(attention).to(self.device)
        if compiled:
            for layer in model.model.layers:
                layer.compile()

        def weighted_loss(batch: dict[str, Tensor], weight: float) -> Tensor:
            return weight * model(**batch).loss

        count = len(self.documents.lengths)
        rows = rows or count
        losses: list[Callable[[], Tensor]] = []
        for start in range(0, count, rows):
            batch = self.documents.padded(slice(start, start + rows))
            weight = int((batch["labels"] != -100).sum()) / len(self.documents.target_indices)
            if weight:
                on_device = {name: value.to(self.device) for name, value in batch.items()}
                losses.append(partial(weighted_loss, on_device, weight))
        return model, losses


class _Stopwatch(Callback):
    """Times steps for about `budget` seconds, profiles two more, and stops the run."""

    def __init__(self, device: torch.device, budget: float) -> None:
        self.device, self.budget = device, budget
        self.steps: list[dict[str, Any]] = []
        self.profiler = profile(activities=[ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU])
        self.profiled_from, self.profiled_seconds = math.inf, 0.0

    def after_step(self, run: Run) -> None:
        if run.step == self.profiled_from + _PROFILED_STEPS:
            wait_for(self.device)
            self.profiled_seconds += time.perf_counter()
            self.profiler.stop()
            run.stop()
        elif _WARM_UP_STEPS < run.step < self.profiled_from:
            self.steps.append(run.metrics)
            if sum(step["seconds"] for step in self.steps) >= self.budget:
                wait_for(self.device)
                self.profiler.start()
                self.profiled_from, self.profiled_seconds = run.step, -time.perf_counter()

    def seconds_by_part(self) -> dict[str, float]:
        """Return the seconds that a profiled step spent in each kind of operation."""
        microseconds: Counter[str] = Counter()
        on_gpu = self.device.type == "cuda"
        for event in self.profiler.key_averages():
            if on_gpu and event.device_type != DeviceType.CUDA:
                continue
            matches = (name for name, pattern in _STEP_PARTS.items() if re.search(pattern, event.key))
            spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            microseconds[next(matches, "other operations")] += spent
        parts = {part: spent / 1e6 / _PROFILED_STEPS for part, spent in microseconds.most_common() if spent}
        rest = "waiting for the host" if on_gpu else "outside torch's operations"
        return parts | {rest: max(0.0, self.profiled_seconds / _PROFILED_STEPS - sum(parts.values()))}
