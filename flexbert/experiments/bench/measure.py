"""Gauges of memory and of matrix products that are right on any device."""

from collections.abc import Callable
from functools import partial

import torch

from flexbert.kernels import cpu
from flexbert.kernels.trials import seconds


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `work` holds at once, beyond what was there before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    return int(torch.tensor([0, *(size for _, size in changes)]).cumsum(0).max())


def matmul_rates(device: torch.device, dtype: torch.dtype, budget: float) -> dict[str, float]:
    """FLOP/s of the fastest of a few large products, by each library that training uses."""
    libraries: dict[str, Callable[..., object]] = {"torch": torch.nn.functional.linear}
    if device.type == "cpu" and cpu.prefers_onednn():
        libraries["oneDNN"] = cpu.product
    rates = dict.fromkeys(libraries, 0.0)
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        left, right = torch.randn(2, size, size, device=device, dtype=dtype)
        for name, multiply in libraries.items():
            fastest = min(seconds(partial(multiply, left, other), device, budget / 4) for other in (right, right.T))
            rates[name] = max(rates[name], 2 * size**3 / fastest)
    return rates
