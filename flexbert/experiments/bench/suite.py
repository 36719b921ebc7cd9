"""The measurements: the matmul ceiling, the race, each kernel, a whole step, and the trainer."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch

from flexbert.convert.huggingface import config_from
from flexbert.errors import UserError
from flexbert.experiments.bench.measure import matmul_rates
from flexbert.experiments.bench.steps import Contest
from flexbert.experiments.bench.trainer import time_trainer
from flexbert.experiments.bench.workload import SHAPES, Documents
from flexbert.kernels.candidates import REFERENCES
from flexbert.kernels.cpu import keep_freed_memory
from flexbert.kernels.race import race_kernels
from flexbert.kernels.trials import make_trial, seconds
from flexbert.model.flops import training_flops
from flexbert.system.progress import phase

log = logging.getLogger(__name__)


def run_suite(
    shape: str | None,
    max_seq_len: int,
    count: int | None,
    full_length: bool,
    vocabulary: int,
    budget: float,
    wide: bool = False,
) -> dict[str, Any]:
    from transformers import ModernBertConfig

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "mps" if torch.backends.mps.is_available() else "cpu")
    dtype = torch.float32
    if device.type == "cpu":
        keep_freed_memory()  # as in training; transformers gains from it too
    if on_gpu:
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    shape = shape or ("base" if on_gpu else "small")
    if shape not in SHAPES:
        raise UserError(f"There is no shape '{shape}'. Choose from {', '.join(SHAPES)}.")
    # On a GPU, few enough rows that the padded model fits too: about one of 1,024 tokens for each GB.
    rows = torch.cuda.get_device_properties(device).total_memory // 2**30 * 0.75 if on_gpu else 8
    count = count or max(1, int(rows * 1024 / max_seq_len))
    documents = Documents.like_the_web(count, max_seq_len, vocabulary, full_length)

    special_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    their_config = ModernBertConfig(**SHAPES[shape], **special_ids, vocab_size=vocabulary, sparse_prediction=True)
    config = config_from(their_config.to_dict(), shape)
    race = race_kernels(config, device, dtype, documents.lengths, again=True, wide=wide)
    contest = Contest(their_config, config, race.kernels, documents, device, dtype)
    flops = sum(training_flops(contest.config, np.array(documents.lengths), len(documents.target_indices)).values())

    with phase("Measuring matrix products"):
        rates = matmul_rates(device, dtype, budget)
    ceiling = max(rates.values())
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
            for operation, results in race.table.items()
        },
        "kernels": _time_kernels(contest, budget / 4),
        "steps": {name: _time_step(contest, name, budget, flops / ceiling) for name in contest.entrants()},
        "trainer": time_trainer(config, documents, max_seq_len, device, dtype, budget),
    }


def _time_kernels(contest: Contest, budget: float) -> dict[str, dict[str, Any]]:
    kernels = contest.kernels
    timings = {}
    with phase("Measuring each kernel, forward and backward"):
        for operation in kernels.names:
            reference = REFERENCES[operation]
            trial = make_trial(
                operation, contest.config, contest.documents.lengths, contest.device, contest.dtype, kernels.rope
            )
            chosen = getattr(kernels, operation)
            times = {each: seconds(partial(trial.run, each), contest.device, budget) for each in {chosen, reference}}
            timings[operation] = {
                "name": kernels.names[operation],
                "seconds": times[chosen],
                "reference_seconds": times[reference],
            }
    return timings | {"score": timings["cross_entropy_chunk"]}  # its name in the first release


def _time_step(contest: Contest, name: str, budget: float, seconds_at_ceiling: float) -> dict[str, Any]:
    try:
        with phase(f"Measuring a step of {name}"):
            result = contest.measure(name, budget)
    except (RuntimeError, ImportError, ValueError) as error:  # out of memory, say; the others still count
        log.warning(f"{name} failed: {error}")
        return {"error": str(error).splitlines()[0]}
    speed = sum(contest.documents.lengths) / result["seconds"]
    return {**result, "tokens_per_second": speed, "share_of_ceiling": seconds_at_ceiling / result["seconds"]}
