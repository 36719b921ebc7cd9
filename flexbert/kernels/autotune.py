"""Autotuning: time each operation's candidates on the user's GPU, at the run's shapes, and take the fastest right one.

Every rank takes part, and all decide from the same pooled results. A resume keeps its checkpoint's choice, since
another kernel would round differently. A new run takes its choice from the cache. Either way it is checked again.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.operations import OPERATIONS, Candidate, Operation, operations_of
from flexbert.kernels.select import Kernels, Selection, is_fault
from flexbert.kernels.trials import TOLERANCES, attempt, distance, seconds
from flexbert.system.files import cache_folder, write_json
from flexbert.system.progress import activity, phase

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TIMING_ROUNDS = 3

Gather = Callable[[Any], list[Any]]
"""Takes this rank's value, and returns every rank's, in rank order."""


class Result(NamedTuple):
    """How one candidate did. With neither a time nor a failure, some rank did not try it."""

    seconds: float | None = None  # forward and backward
    deterministic: bool = True
    failure: str | None = None

    @property
    def is_final(self) -> bool:
        """Whether the result may be cached: the candidate was timed, or it needs too much shared memory."""
        return self.seconds is not None or (self.failure is not None and not is_fault(self.failure))


class Outcome(NamedTuple):
    """What autotuning decided."""

    kernels: Kernels
    choice: dict[str, Any]  # plain values, for a checkpoint
    table: dict[str, dict[str, Result]]  # by operation and candidate, for the operations that were timed just now


def autotune_kernels(
    config: FlexBertConfig,
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    *,
    gather: Gather = lambda value: [value],
    kept: dict[str, Any] | None = None,
    again: bool = False,
    wide: bool = False,
) -> Outcome:
    """Choose the fastest right implementation of each operation. Call it on all ranks.

    Args:
        config: The model.
        device: Where the candidates run.
        dtype: The type of the matmuls.
        lengths: The lengths of a typical microbatch's documents.
        gather: Exchanges a value among the ranks.
        kept: A checkpoint's `Outcome.choice`, which is taken if it was made for this GPU and model.
        again: Ignore the cache.
        wide: Try more tile sizes, with no time limit.
    """
    selection = Selection(config, device, dtype)
    tuner = _Autotuner(selection, lengths, gather, wide)
    setting = _setting(config, device, dtype)
    offered = {operation.name: list(selection.candidates(operation)) for operation in operations_of(config)}
    # On GPUs, a rank that lacks a package still takes part in every exchange.
    operations = [OPERATIONS[name] for name, names in offered.items() if names or device.type == "cuda"]

    if operations:
        cache = _cache_file(setting, offered, lengths)
        resumed = _names_in(kept, setting)
        if kept and not resumed:
            log.info(
                "The checkpoint's kernels were chosen for another GPU or setting, so the bits may differ from here."
            )
        cached = {} if again else _names_in(_read(cache), setting)
        known: dict[str, str] = next(filter(None, gather(resumed or cached)), {})
        all_known = all(name in known for name, names in offered.items() if names)
        with phase("Checking the kernels" if all_known else "Autotuning the kernels"):
            for operation in operations:
                if not tuner.keep(operation, known.get(operation.name)):
                    tuner.tune(operation)
        if resumed and selection.names != resumed:
            log.warning("Not all of the checkpoint's kernels run here, so the bits may differ from an unbroken run's.")
        if any(tuner.table.values()) and not resumed:
            _write(cache, _choice(setting, tuner.final_names()))

    tuner.log_cost_of_determinism()
    outcome = Outcome(selection.finish(), _choice(setting, selection.names), tuner.table)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return outcome


@dataclass
class _Autotuner:
    selection: Selection
    lengths: list[int]
    gather: Gather
    wide: bool
    table: dict[str, dict[str, Result]] = field(default_factory=dict)

    def keep(self, operation: Operation, name: str | None) -> bool:
        """Select the earlier choice `name` if it passes its check on every rank, and return whether it did."""
        if name is None:
            return False
        candidate = self.selection.candidates(operation, wide=True).get(name)
        if not all(self.gather(candidate is not None)):
            return False
        assert candidate
        failure = _describe_failures(self.gather(self.selection.check(operation, name, candidate)))
        self.selection.report(operation, name, failure)
        if not failure:
            self.selection.take(operation, name, candidate)
        return not failure

    def tune(self, operation: Operation) -> None:
        """Check and time the operation's candidates on every rank, and take the fastest."""
        candidates = self.selection.candidates(operation, self.wide)
        results = self._check_within_budget(operation, candidates)
        passed = {name: candidates[name] for name, result in results.items() if not result.failure}
        if passed:
            results |= self._time_at_full_size(operation, passed)
        results = _combine_rank_results(self.gather({name: results.get(name, Result()) for name in candidates}))
        self.table[operation.name] = results

        for name, result in results.items():
            self.selection.report(operation, name, result.failure)
        untried = sum(result.seconds is None and result.failure is None for result in results.values())
        if untried:
            log.info(f"Autotuning {operation.name} left {untried} of {len(results)} candidates to the next new run.")
        winner = _fastest(results, self.selection.config.wants_determinism)
        if not winner:  # the reference would be no more exact, and far slower
            winner = _fastest(results, deterministic=False)
            if winner:
                log.warning(
                    f"No deterministic kernel passed for {operation.name}. With {winner}, a resume is not bit-exact."
                )
        if winner:
            self.selection.take(operation, winner, candidates[winner])

    def final_names(self) -> dict[str, str]:
        """Return the choices that may be cached: those for which no candidate was skipped or faulty."""
        return {
            operation: name
            for operation, name in self.selection.names.items()
            if all(result.is_final for result in self.table.get(operation, {}).values())
        }

    def log_cost_of_determinism(self) -> None:
        """Log how many ms a microbatch loses to deterministic kernels, if any candidate was not one."""
        config, cost = self.selection.config, 0.0
        for operation, results in self.table.items():
            exact, fastest = _fastest(results, deterministic=True), _fastest(results, deterministic=False)
            if exact and fastest:
                difference = (results[exact].seconds or 0) - (results[fastest].seconds or 0)
                cost += difference * len(OPERATIONS[operation].layers(config))
        if any(not result.deterministic for results in self.table.values() for result in results.values()):
            price = f"{1e3 * cost:.2f} ms a microbatch" if cost else "nothing here"
            state = "on" if config.wants_determinism else "off"
            log.info(f"Bit-exact kernels cost {price}. They are {state}, by model_config.deterministic.")

    def _check_within_budget(self, operation: Operation, candidates: dict[str, Candidate]) -> dict[str, Result]:
        """Check the candidates on short documents, skipping Triton ones after `operation.autotune_seconds`.

        The budget starts once one of our Triton candidates has passed, and only those count against it. So no other
        operation, reference or package can use it up.
        """
        results: dict[str, Result] = {}
        one_passed, spent = False, 0.0
        for name, candidate in candidates.items():
            is_ours = name.startswith("triton")
            if is_ours and one_passed and spent >= operation.autotune_seconds and not self.wide:
                continue
            started = time.monotonic()
            failure = self.selection.check(operation, name, candidate)
            if is_ours and one_passed:
                spent += time.monotonic() - started
            one_passed |= is_ours and not failure
            results[name] = Result(None, candidate.deterministic, failure)
            activity.ticks += 1
        return results

    def _time_at_full_size(self, operation: Operation, candidates: dict[str, Candidate]) -> dict[str, Result]:
        """Check the candidates again, since a data race may show only when the GPU is full, and then time them."""
        device, trial = self.selection.device, self.selection.trial(operation, self.lengths)
        # Where the reference does not fit in memory, the short check stands alone.
        expected, _ = attempt(partial(trial.run, operation.reference), f"the reference of {operation.name}", device)

        def is_repeatable(candidate: Candidate) -> bool:
            """Return whether two runs give the same bits. Raise an error if the result is far from the reference."""
            found = trial.run(candidate.run)
            error = distance(found, expected) if expected else 0.0
            if error > 2 * TOLERANCES[self.selection.dtype]:  # both are rounded
                raise ArithmeticError(f"it is {error:.2g} away from its reference, at {sum(self.lengths):,} tokens")
            return all(map(torch.equal, found, trial.run(candidate.run)))

        results = {}
        for name, candidate in candidates.items():
            repeatable, failure = attempt(partial(is_repeatable, candidate), f"{operation.name} by {name}", device)
            results[name] = Result(None, candidate.deterministic and repeatable is not False, failure)
        # In rounds, so that a GPU that is still warming up favours none.
        for _ in range(_TIMING_ROUNDS if device.type == "cuda" else 1):
            for name in [name for name, result in results.items() if not result.failure]:
                taken = time_of(name, partial(trial.run, candidates[name].run), device)
                results[name] = results[name]._replace(seconds=min(taken, results[name].seconds or taken))
                activity.ticks += 1
        return results


def time_of(name: str, work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that one run of the candidate called `name` takes."""
    return seconds(work, device, budget=0, warm=True)


def _combine_rank_results(tables: list[dict[str, Result]]) -> dict[str, Result]:
    """Combine the ranks' results: a candidate is as slow as on the slowest rank, and fails if it fails on any."""
    pooled = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        results = [table.get(name, Result()) for table in tables]
        times = [result.seconds for result in results if result.seconds is not None]
        pooled[name] = Result(
            max(times) if len(times) == len(tables) else None,
            all(result.deterministic for result in results),
            _describe_failures([result.failure for result in results]),
        )
    return pooled


def _describe_failures(failures: list[str | None]) -> str | None:
    """Return the first of the ranks' failures, naming the ranks if only some failed."""
    ranks = [rank for rank, failure in enumerate(failures) if failure]
    if len(ranks) in (0, len(failures)):
        return failures[0]
    return f"on rank {', '.join(map(str, ranks))}: {failures[ranks[0]]}"


def _fastest(results: dict[str, Result], deterministic: bool) -> str | None:
    """Return the name of the fastest timed candidate, among deterministic ones if `deterministic`, or None."""
    times = {
        name: result.seconds
        for name, result in results.items()
        if result.seconds is not None and (result.deterministic or not deterministic)
    }
    return min(times, key=times.__getitem__, default=None)


def _setting(config: FlexBertConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Return the GPU name, dtype and config values that a kernel choice depends on. A change invalidates it."""
    keys: tuple[str, ...] = (
        *("hidden_size", "intermediate_size", "num_attention_heads", "sliding_window", "residual_dtype"),
        *("attention_layer", "attention_probs_dropout_prob", "rotary_emb_dim", "rotary_emb_interleaved"),
        *("attention_backend", "kernels", "use_fa2", "wants_determinism", "cuda_graphs"),
    )
    if config.qk_norm:  # absent otherwise, as in the checkpoints of releases without it
        keys += ("qk_norm",)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"card": gpu, "dtype": str(dtype), **{key: getattr(config, key) for key in keys}}


def _choice(setting: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Return the record that checkpoints and the cache store: the chosen kernels' `names`, and their `setting`."""
    return {"format_version": FORMAT_VERSION, "setting": setting, "names": names}


def _names_in(choice: Any, setting: dict[str, Any]) -> dict[str, str]:
    """Return a stored choice's candidates by operation, or none if it was made for another setting."""
    if isinstance(choice, dict) and choice.get("format_version") == FORMAT_VERSION and choice.get("setting") == setting:
        return choice.get("names", {})
    return {}


def _cache_file(setting: dict[str, Any], offered: dict[str, list[str]], lengths: list[int]) -> Path:
    """Return the cache's file for this setting, these candidates, the packages' versions and this size of batch."""
    versions = {"torch": str(torch.__version__)}
    for package in ("flexbert", "triton", "flash-attn", "flash-attn-3", "flash-attn-4"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    sizes = [(count - 1).bit_length() for count in (sum(lengths), max(lengths))]  # to the next power of two
    digest = hashlib.sha256(json.dumps([setting, offered, versions, sizes]).encode()).hexdigest()
    return cache_folder() / "kernels" / f"{digest[:24]}.json"


def _read(cache: Path) -> Any:
    """Return the cached kernel choice, or None if its file is missing or damaged."""
    with suppress(OSError, ValueError):
        return json.loads(cache.read_text())


def _write(cache: Path, choice: dict[str, Any]) -> None:
    """Write a kernel choice to the cache file. A failure is only a warning."""
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_json(cache, choice, durable=False)
    except OSError as error:
        log.warning(f"Cannot cache the autotuned kernels in {cache.parent} ({error.strerror}). Set FLEXBERT_CACHE.")
