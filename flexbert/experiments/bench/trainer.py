"""The real trainer on made-up data: how fast it goes, and where a step's time goes."""

import math
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from flexbert.config.model import FlexBertConfig
from flexbert.data.prepare.vocabulary import SPECIAL_TOKENS
from flexbert.data.storage.mds_writer import ShardWriter, encode_sample, narrowest_dtype, write_index
from flexbert.data.tokenizer import files_for
from flexbert.experiments.bench.workload import MASKED_SHARE, Documents
from flexbert.kernels.trials import wait_for
from flexbert.main import train
from flexbert.system.files import write_files
from flexbert.training.run import Callback, Run

_WARM_UP_STEPS, _PROFILED_STEPS = 2, 2
_PRECISIONS = {torch.bfloat16: "amp_bf16", torch.float16: "amp_fp16", torch.float32: "fp32"}
# By the names of a card's kernels, or of a CPU's operations. The first that matches counts.
_PARTS = {
    "attention": "attention|flash|fmha",
    "QKV product with RoPE": "rope_product",
    "MLP products with the GLU": "glu_product",
    "matrix products": "gemm|nvjet|cutlass|cublas|::(add)?mm$|linear_pointwise",
    "RoPE": "rope",
    "GLU": "glu|gelu",
    "add and norm": "add_norm|layer_norm",
    "softmax and loss": "cross_entropy",
    "optimizer": "^_moments|^_update|multi_tensor",
}


class _Stopwatch(Callback):
    """Times steps for about `budget` seconds, then profiles two more."""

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

    def parts(self) -> dict[str, float]:
        """Seconds of a step, under the profiler."""
        parts: Counter[str] = Counter()
        on_card = self.device.type == "cuda"
        for event in self.profiler.key_averages():
            if on_card and event.device_type != DeviceType.CUDA:
                continue
            part = next((name for name, pattern in _PARTS.items() if re.search(pattern, event.key)), "other operations")
            parts[part] += event.self_device_time_total if on_card else event.self_cpu_time_total
        seconds = {part: spent / 1e6 / _PROFILED_STEPS for part, spent in parts.most_common() if spent}
        rest = "waiting for the host" if on_card else "outside torch's operations"
        return seconds | {rest: max(0.0, self.profiled_seconds / _PROFILED_STEPS - sum(seconds.values()))}


def time_trainer(
    config: FlexBertConfig,
    documents: Documents,
    max_seq_len: int,
    device: torch.device,
    dtype: torch.dtype,
    budget: float,
) -> dict[str, Any]:
    """A microbatch has as many tokens as `documents`. A step has four of them on a GPU, and else one."""
    rows, stopwatch = math.ceil(len(documents.input_ids) / max_seq_len), _Stopwatch(device, budget)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_tokenizer(folder / "tokenizer", config.vocab_size)
        _write_data(folder / "data", documents, config.vocab_size)
        dataset = {"local": str(folder / "data"), "split": None, "max_seq_len": max_seq_len, "shuffle": True}
        settings = {
            "model": {
                "name": "flex_bert",
                "tokenizer_name": str(folder / "tokenizer"),
                "model_config": config.to_dict(),
                "disable_train_metrics": True,
            },
            "train_loader": {"dataset": dataset | {"mlm_probability": MASKED_SHARE}, "sequence_packing": True},
            "optimizer": {"name": "decoupled_stableadamw", "lr": 1e-5},
            "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
            "max_duration": "1000000ba",
            "global_train_batch_size": rows * (4 if device.type == "cuda" else 1),
            "device_train_microbatch_size": rows + 1,  # a step may run over by a document
            "device": "gpu" if device.type == "cuda" else device.type,
            "precision": _PRECISIONS[dtype],
            "log_to_console": False,
            "progress_bar": False,
        }
        train(settings, callbacks=[stopwatch])
    return {
        "tokens_per_second": statistics.median(step["tokens_per_second"] for step in stopwatch.steps),
        "seconds": statistics.median(step["seconds"] for step in stopwatch.steps),
        "parts": stopwatch.parts(),
    }


def _write_tokenizer(folder: Path, size: int) -> None:
    words = [*SPECIAL_TOKENS.values(), *map(str, range(len(SPECIAL_TOKENS), size))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, SPECIAL_TOKENS["unk"]))
    write_files(folder, files_for(tokenizer, {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}, 8192))


def _write_data(folder: Path, documents: Documents, vocabulary: int) -> None:
    folder.mkdir()
    writer = ShardWriter(folder, dtype := narrowest_dtype(vocabulary))
    for tokens in documents.input_ids.split(documents.lengths):
        writer.add(encode_sample(np.asarray(tokens.numpy(), dtype)))
    writer.flush()
    write_index(folder, writer.entries)
