"""The command that measures this device."""

import json
import math
from typing import Annotated, Any

from typer import Option

from flexbert.cli.options import Json
from flexbert.cli.tables import print_table


def bench(
    shape: Annotated[str | None, Option(help="tiny, small, base or large. base on a GPU, else small.")] = None,
    max_seq_len: Annotated[int, Option(min=8, help="The length at which documents are cut.")] = 1024,
    documents: Annotated[int | None, Option(min=1, help="Documents in a step; by default, what fits.")] = None,
    full_length: Annotated[bool, Option("--full-length", help="Make every document that long.")] = False,
    vocab_size: Annotated[int, Option(min=8, help="The model's vocabulary.")] = 50368,
    seconds: Annotated[float, Option(min=0, help="How long to repeat each measurement.")] = 8,
    wide: Annotated[bool, Option("--wide", help="Autotune over more tiles; runs reuse the result.")] = False,
    as_json: Json = False,
) -> None:
    """Autotune the kernels, and time a step beside transformers' and in the real trainer."""
    from flexbert.experiments.bench import run_bench

    results = run_bench(shape, max_seq_len, documents, full_length, vocab_size, seconds, wide)
    if as_json:
        print(json.dumps(results))
        return
    print("{device}; torch {torch}; {dtype}; shape {shape}; {documents} documents, {tokens:,} tokens".format(**results))
    rates = (f"{rate / 1e12:.3g} TFLOP/s by {name}" for name, rate in results["matmul_flops_per_second"].items())
    print(f"Matmul ceiling: {', '.join(rates)}")
    candidates = [row for entry in results["race"].items() for row in _candidate_rows(*entry)]
    if candidates:
        print_table(["Operation", "Candidate", "ms", "Note"], candidates)
    kernels = [_kernel_row(name, timing) for name, timing in results["kernels"].items()]
    print_table(["Kernel", "Runs as", "ms", "Reference, ms"], kernels)
    print_table(
        ["Step", "Tokens/s", "Of ceiling", "Peak GB", "First loss"],
        [_step_row(*row) for row in results["steps"].items()],
    )
    trainer, total = results["trainer"], sum(results["trainer"]["parts"].values())
    print(f"The trainer: {trainer['tokens_per_second']:,.0f} tokens/s, {1e3 * trainer['seconds']:,.1f} ms a step")
    parts = [[name, f"{1e3 * spent:,.1f}", f"{spent / total:.0%}"] for name, spent in trainer["parts"].items()]
    print_table(["Part of a profiled step", "ms", "Share"], parts)


def _candidate_rows(operation: str, results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Return a row for each candidate, the fastest first. Triton's slower tile sizes are left out."""
    rows = []
    for place, (name, result) in enumerate(sorted(results.items(), key=lambda entry: entry[1]["seconds"] or math.inf)):
        if result["failure"]:
            rows.append([operation, name, "", result["failure"].splitlines()[0][:100]])
        elif result["seconds"] and (place < 8 or not name.startswith("triton ")):
            rows.append(
                [operation, name, f"{1e3 * result['seconds']:.3f}", "" if result["deterministic"] else "not exact"]
            )
    return rows


def _kernel_row(operation: str, timing: dict[str, Any]) -> list[str]:
    """Return a table row: the operation, its chosen kernel, and the kernel's and the reference's milliseconds."""
    return [operation, timing["name"], f"{1e3 * timing['seconds']:.3f}", f"{1e3 * timing['reference_seconds']:.3f}"]


def _step_row(name: str, step: dict[str, Any]) -> list[str]:
    """Return a table row: the model, tokens/s, fraction of the peak matmul rate, peak GB and first loss."""
    if "error" in step:
        return [name, "failed", "", "", ""]
    speed = [f"{step['tokens_per_second']:,.0f}", f"{step['share_of_ceiling']:.0%}"]
    return [name, *speed, f"{step['peak_bytes'] / 1e9:.2f}", f"{step['first_loss']:.4f}"]
