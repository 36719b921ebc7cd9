"""The race: on the user's card and at the run's shapes, the fastest right candidate of each operation wins.

Every rank runs it, and all decide from the same pooled results. A resume keeps its checkpoint's choice, since another
kernel would round differently; a new run takes the choice from the cache. Either way it is checked again.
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
from flexbert.kernels.candidates import REFERENCES, Candidate, candidates, layers_of, operations_of
from flexbert.kernels.select import Check, Kernels, Selection, attempt
from flexbert.kernels.trials import TOLERANCES, distance, seconds
from flexbert.system.files import cache_folder, write_json
from flexbert.system.progress import activity, phase

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
BUDGET_SECONDS = 40.0  # nearly all of it goes to compiling; past its share, an operation tries no more of our tiles
_SHARES = {"attention": 3, "local_attention": 3, "rope": 1, "glu": 2, "add_norm": 0.5, "cross_entropy_chunk": 0.5}
_ROUNDS = 3

Gather = Callable[[Any], list[Any]]
"""From a value to every rank's, in the ranks' order."""


class Result(NamedTuple):
    """How one candidate did."""

    seconds: float | None = None  # forward and backward
    deterministic: bool = True
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        """A tile that is too large for a small card is no fault."""
        return self.failure is not None and "OutOfResources" not in self.failure


class Outcome(NamedTuple):
    """What a race decided."""

    kernels: Kernels
    choice: dict[str, Any]  # plain values, for a checkpoint
    table: dict[str, dict[str, Result]]  # by operation and candidate, for those that were timed just now


def race_kernels(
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
    """`lengths` are a microbatch's documents, and `kept` is a checkpoint's choice. `again` ignores the cache."""
    race = _Race(Selection(config, device, dtype), lengths, gather, wide)
    setting = _setting(config, device, dtype)
    operations = [each for each in operations_of(config) if candidates(each, config, device, dtype)]
    if device.type == "cuda":  # a rank that lacks a package still takes part in every exchange
        operations = operations_of(config)

    if operations:
        cache = _cache_file(setting, lengths)
        resumed = _names_in(kept, setting)
        if kept and not resumed:
            log.info(
                "The checkpoint's kernels were chosen for another card or setting, so the bits may differ from here."
            )
        known: dict[str, str] = next(
            filter(None, gather(resumed or ({} if again else _names_in(_read(cache), setting)))), {}
        )
        with phase("Checking the kernels" if known else "Racing the kernels"):
            started, total, spent = time.monotonic(), sum(_SHARES[each] for each in operations), 0.0
            for operation in operations:
                spent += _SHARES[operation]
                if not race.keep(operation, known.get(operation)):
                    race.run(operation, torch.inf if wide else started + BUDGET_SECONDS * spent / total)
        if resumed and race.selection.names != resumed:
            log.warning("Not all of the checkpoint's kernels run here, so the bits may differ from an unbroken run's.")

    choice = {"format_version": FORMAT_VERSION, "setting": setting, "names": race.selection.names}
    results = [result for each in race.table.values() for result in each.values()]
    if results and not resumed and not any(result.is_wrong for result in results):  # that may be mended by next time
        _write(cache, choice)
    race.log_cost_of_determinism()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return Outcome(race.selection.finish(), choice, race.table)


@dataclass
class _Race:
    selection: Selection
    lengths: list[int]
    gather: Gather
    wide: bool
    table: dict[str, dict[str, Result]] = field(default_factory=dict)

    def keep(self, operation: str, name: str | None) -> bool:
        """Takes an earlier winner, if it is still right on every rank."""
        if name is None:
            return False
        candidate = self._candidates(operation, wide=True).get(name)
        failure = Check(self.selection, operation).failure(name, candidate) if candidate else "it is not offered here"
        if failure := _by_rank(self.gather(failure)):
            self.selection.report(operation, name, failure)
        elif candidate:
            self.selection.take(operation, name, candidate)
        return not failure

    def run(self, operation: str, deadline: float) -> None:
        entrants = self._candidates(operation, self.wide)
        results = self.table[operation] = _pool(self.gather(self._measure(operation, entrants, deadline)))
        for name, result in results.items():
            if result.is_wrong:
                self.selection.report(operation, name, str(result.failure))
        if winner := _fastest(results, self.selection.config.wants_determinism):
            self.selection.take(operation, winner, entrants[winner])
        elif winner := _fastest(results, deterministic=False):  # the reference would be no more exact, and far slower
            log.warning(f"No deterministic kernel passed for {operation}. With {winner}, a resume is not bit-exact.")
            self.selection.take(operation, winner, entrants[winner])

    def log_cost_of_determinism(self) -> None:
        config, cost = self.selection.config, 0.0
        for operation, results in self.table.items():
            exact, fastest = (
                results[name].seconds if (name := _fastest(results, each)) else None for each in (True, False)
            )
            if exact and fastest:
                kinds = layers_of(operation, config)
                cost += (exact - fastest) * sum(layer in kinds for layer in config.layers)
        if any(not result.deterministic for results in self.table.values() for result in results.values()):
            price = f"{1e3 * cost:.2f} ms a microbatch" if cost else "nothing here"
            state = "on" if config.wants_determinism else "off"
            log.info(f"Bit-exact kernels cost {price}. They are {state}, by model_config.deterministic.")

    def _candidates(self, operation: str, wide: bool) -> dict[str, Candidate]:
        selection = self.selection
        return candidates(operation, selection.config, selection.device, selection.dtype, wide)

    def _measure(self, operation: str, entrants: dict[str, Candidate], deadline: float) -> dict[str, Result]:
        check, results = Check(self.selection, operation), dict[str, Result]()
        for name, candidate in entrants.items():
            has_ours = any(each.startswith("triton") and not result.failure for each, result in results.items())
            if not (name.startswith("triton") and has_ours and time.monotonic() > deadline):
                results[name] = Result(None, candidate.deterministic, check.failure(name, candidate))
                activity.ticks += 1
        passed = {name: entrants[name] for name, result in results.items() if not result.failure}
        return results | self._measure_at_full_size(operation, passed) if passed else results

    def _measure_at_full_size(self, operation: str, entrants: dict[str, Candidate]) -> dict[str, Result]:
        """They are checked once more, since a mistake between threads may show only when the card is full."""
        device, trial = self.selection.device, self.selection.trial(operation, self.lengths)
        # Where the reference does not fit in memory, the short check stands alone.
        right, _ = attempt(partial(trial.run, REFERENCES[operation]), f"the reference of {operation}", device)

        def repeats_itself(candidate: Candidate) -> bool:
            found = trial.run(candidate.run)
            if right and (error := distance(found, right)) > 2 * TOLERANCES[self.selection.dtype]:  # both are rounded
                raise ArithmeticError(f"it is {error:.2g} away from its reference, at {sum(self.lengths):,} tokens")
            return all(map(torch.equal, found, trial.run(candidate.run)))

        results = {}
        for name, candidate in entrants.items():
            repeats, failure = attempt(partial(repeats_itself, candidate), f"{operation} by {name}", device)
            results[name] = Result(None, candidate.deterministic and repeats is not False, failure)
        # In rounds, so that a card that is still warming up favours nobody.
        for _ in range(_ROUNDS if device.type == "cuda" else 1):
            for name in [name for name, result in results.items() if not result.failure]:
                taken = time_of(name, partial(trial.run, entrants[name].run), device)
                results[name] = results[name]._replace(seconds=min(taken, results[name].seconds or taken))
                activity.ticks += 1
        return results


def time_of(name: str, work: Callable[[], object], device: torch.device) -> float:
    return seconds(work, device, budget=0, warm=True)


def _pool(tables: list[dict[str, Result]]) -> dict[str, Result]:
    """The ranks move in step, so a candidate is as slow as on the slowest, and wrong if it is wrong on any."""
    pooled = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        results = [table.get(name, Result()) for table in tables]
        times = [result.seconds for result in results if result.seconds is not None]
        pooled[name] = Result(
            max(times) if len(times) == len(tables) else None,
            all(result.deterministic for result in results),
            _by_rank([result.failure for result in results]),
        )
    return pooled


def _by_rank(failures: list[str | None]) -> str | None:
    ranks = [rank for rank, failure in enumerate(failures) if failure]
    if len(ranks) in (0, len(failures)):
        return failures[0]
    return f"on rank {', '.join(map(str, ranks))}: {failures[ranks[0]]}"


def _fastest(results: dict[str, Result], deterministic: bool) -> str | None:
    times = {
        name: result.seconds
        for name, result in results.items()
        if result.seconds is not None and (result.deterministic or not deterministic)
    }
    return min(times, key=times.__getitem__, default=None)


def _setting(config: FlexBertConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """What a choice was made for. While this stays the same, a resume keeps it."""
    keys = (
        *("hidden_size", "intermediate_size", "num_attention_heads", "sliding_window", "residual_dtype"),
        *("attention_layer", "attention_probs_dropout_prob", "rotary_emb_dim", "rotary_emb_interleaved"),
        *("attention_backend", "kernels", "use_fa2", "wants_determinism", "cuda_graphs"),
    )
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"card": card, "dtype": str(dtype), **{key: getattr(config, key) for key in keys}}


def _names_in(choice: Any, setting: dict[str, Any]) -> dict[str, str]:
    fits = (
        isinstance(choice, dict) and choice.get("format_version") == FORMAT_VERSION and choice.get("setting") == setting
    )
    return choice.get("names", {}) if fits else {}


def _cache_file(setting: dict[str, Any], lengths: list[int]) -> Path:
    versions = {"torch": str(torch.__version__)}
    for package in ("flexbert", "triton", "flash-attn", "flash-attn-3", "flash-attn-4"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    sizes = [(count - 1).bit_length() for count in (sum(lengths), max(lengths))]  # to the next power of two
    digest = hashlib.sha256(json.dumps([setting, versions, sizes]).encode()).hexdigest()
    return cache_folder() / "kernels" / f"{digest[:24]}.json"


def _read(cache: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(cache.read_text())


def _write(cache: Path, choice: dict[str, Any]) -> None:
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_json(cache, choice, durable=False)
    except OSError as error:
        log.warning(f"Cannot cache the race's result in {cache.parent} ({error.strerror}). Set FLEXBERT_CACHE.")
