"""Autotuning, with planted candidates and planted timings."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from flexbert.errors import FlexBertError
from flexbert.kernels import autotune, select
from flexbert.kernels.operations import OPERATIONS, Candidate, Operation
from tests.support.models import small_config

CPU, LENGTHS = torch.device("cpu"), [40, 3, 21]
right = OPERATIONS["glu"].reference
calls = count()
rank = threading.local()


def wrong_gradient(*arguments):
    out = right(*arguments)
    return 2 * out - out.detach()


def wrong_when_full(x, *others):
    return right(x, *others) * (1 if len(x) < sum(LENGTHS) else 1.1)


def unrepeatable(*arguments):
    return right(*arguments) * (1 + 1e-6 * (next(calls) % 2))


def broken(*arguments):
    raise RuntimeError("no kernel image")


def broken_on_rank_1(*arguments):
    return broken() if rank.number == 1 else right(*arguments)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Takes the candidates for the GLU by name: (implementation, seconds). Returns the names that get timed."""
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path))

    def plant(**planted):
        def offered(operation, *unused):
            glu = {name: Candidate(run, "atomics" not in name) for name, (run, _) in planted.items()}
            return glu if operation.name == "glu" else {}

        def time_of(name, work, device):
            timed.append(name)
            seconds = planted[name][1]
            return seconds[rank.number] if isinstance(seconds, list) else seconds

        timed = []
        monkeypatch.setattr(Operation, "candidates", offered)
        monkeypatch.setattr(autotune, "time_of", time_of)
        return timed

    return plant


def run(lengths=LENGTHS, config=None, **options):
    return autotune.autotune_kernels(config or small_config(), CPU, torch.float32, lengths, **options)


def on_two_ranks(**options):
    barrier, values = threading.Barrier(2, timeout=60), [None, None]

    def gather(value):
        values[rank.number] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def main(number):
        rank.number = number
        return run(gather=gather, **options)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(main, range(2)))


def test_the_fastest_right_one_wins_and_each_wrong_one_is_named(plant, caplog):
    plant(
        slow=(right, 9), a=(wrong_gradient, 1), b=(wrong_when_full, 1), c=(broken, 1), fast=(right, 5), last=(right, 6)
    )
    state = torch.get_rng_state()
    kernels = run().kernels
    assert kernels.names["glu"] == "fast" and torch.equal(state, torch.get_rng_state())
    assert [failure.split()[2] for failure in kernels.failures] == ["a", "b", "c"]
    assert "at 64 tokens" in caplog.text and "no kernel image" in caplog.text


def test_with_no_right_one_the_reference_runs(plant, caplog):
    plant(a=(wrong_gradient, 1))
    for kernels in (run().kernels, select.choose_kernels(small_config(), CPU, torch.float32)):
        assert kernels.glu is right and kernels.names["glu"] == "reference"
    assert caplog.text.count("glu by a failed its check") == 2


@pytest.mark.parametrize("inexact", [{"atomics": (right, 0.001)}, {"undeclared": (unrepeatable, 0.001)}])
def test_only_a_key_lets_an_inexact_one_win_and_the_log_has_the_price(plant, inexact, caplog):
    plant(exact=(right, 0.003), **inexact)
    assert run().kernels.names["glu"] == "exact"
    assert "cost 6.00 ms a microbatch. They are on" in caplog.text  # 2 ms in each of three layers
    assert run(config=small_config(deterministic=False)).kernels.names["glu"] in inexact
    assert run(config=small_config(deterministic=False, deterministic_fa2=True)).kernels.names["glu"] == "exact"


def test_the_ranks_agree_on_what_is_right_on_all_and_fastest_on_the_slowest(plant, caplog):
    plant(first=(right, [1, 9]), second=(right, [9, 1]), even=(right, [5, 5]), quick=(broken_on_rank_1, [0.1, 0.1]))
    assert [outcome.kernels.names["glu"] for outcome in on_two_ranks()] == ["even", "even"]
    assert caplog.text.count("glu by quick failed its check (on rank 1: RuntimeError") == 2


def test_a_kept_choice_that_fails_on_one_rank_is_dropped_by_all(plant, caplog):
    plant(a=(right, 1), b=(right, 2))
    kept = run().choice
    plant(a=(broken_on_rank_1, 1), b=(right, 2))
    assert [outcome.kernels.names["glu"] for outcome in on_two_ranks(kept=kept)] == ["b", "b"]
    assert "the bits may differ" in caplog.text


def test_the_cache_is_by_shapes_and_versions(plant, monkeypatch, tmp_path):
    plant(a=(right, 1), b=(right, 2))
    run()
    timed = plant(a=(right, 2), b=(right, 1))
    assert run([39, 22]).kernels.names["glu"] == "a" and not timed
    assert run([400, 30]).kernels.names["glu"] == "b"
    assert run(config=small_config(intermediate_size=24)).kernels.names["glu"] == "b"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "9.9")
        assert run().kernels.names["glu"] == "b"
    assert run().kernels.names["glu"] == "a"
    for file in tmp_path.glob("kernels/*"):
        file.write_text("{")
    assert run().kernels.names["glu"] == "b"


def test_a_choice_after_a_failure_is_not_cached(plant):
    plant(a=(broken, 1), b=(right, 2))
    run()
    plant(a=(right, 1), b=(right, 2))
    assert run().kernels.names["glu"] == "a"


def test_a_resume_keeps_its_choice_on_the_same_kind_of_gpu_alone(plant, caplog):
    plant(a=(right, 1), b=(right, 2))
    kept = run().choice
    timed = plant(a=(right, 2), b=(right, 1))
    assert run(again=True).kernels.names["glu"] == "b"  # so the cache says otherwise
    timed.clear()
    assert run([400, 30], kept=kept).choice == run(kept=kept).choice == kept and not timed
    assert "differ" not in caplog.text
    assert run(kept=kept | {"setting": kept["setting"] | {"card": "A100"}}).kernels.names["glu"] == "b"
    assert "the bits may differ" in caplog.text


@pytest.fixture
def compiling(monkeypatch):
    """Return a function that makes an implementation take `seconds` on autotuning's clock, the first time it runs."""
    clock = [0.0]
    monkeypatch.setattr(autotune, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def compiling(implementation, seconds):
        costs = [seconds]

        def run(*arguments):
            clock[0] += costs.pop() if costs else 0
            return implementation(*arguments)

        return run

    return compiling


def test_a_choice_that_was_cut_short_is_not_cached_and_the_next_run_goes_on(plant, compiling, caplog):
    ours = {"triton_a": (compiling(right, 99), 4), "triton_b": (compiling(right, 99), 3), "triton_c": (right, 1)}
    timed = plant(**ours, flash=(right, 2))
    assert run().kernels.names["glu"] == "flash" and timed == ["triton_a", "triton_b", "flash"]
    assert "Autotuning glu left 1 of 4 candidates" in caplog.text
    assert run().kernels.names["glu"] == "triton_c"
    timed.clear()
    assert run().kernels.names["glu"] == "triton_c" and not timed


def test_a_wide_search_has_no_budget(plant, compiling):
    plant(triton_a=(right, 3), triton_b=(compiling(right, 99), 2), triton_c=(right, 1))
    assert run(wide=True).kernels.names["glu"] == "triton_c"


@pytest.mark.parametrize("slow", OPERATIONS)
def test_no_candidate_is_dropped_for_the_slowness_of_another_operation_or_package(
    slow, compiling, monkeypatch, tmp_path
):
    def candidates(operation):
        ours = {f"triton {n}": compiling(operation.reference, 999 if operation.name == slow else 1) for n in range(4)}
        runs = {"flash": compiling(operation.reference, 999), **ours}
        return {name: Candidate(run) for name, run in runs.items()}

    planted = {name: candidates(operation) for name, operation in OPERATIONS.items()}
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path))
    monkeypatch.setattr(Operation, "candidates", lambda operation, *unused: planted[operation.name])
    timed = {name: sum(each.seconds is not None for each in results.values()) for name, results in run().table.items()}
    assert timed == dict.fromkeys(OPERATIONS, 5) | {slow: 3}
    assert list(run().table) == [slow]  # the others were cached


def test_a_tile_too_large_for_shared_memory_is_passed_over_in_silence(plant, caplog):
    class OutOfResources(Exception):
        pass

    def too_large(*arguments):
        raise OutOfResources("shared memory, Required: 131072, Hardware limit: 101376")

    timed = plant(a=(too_large, 1), b=(right, 2))
    for kernels in (run().kernels, run().kernels, select.choose_kernels(small_config(), CPU, torch.float32)):
        assert kernels.names["glu"] == "b" and not kernels.failures
    assert timed == ["b"] and "failed" not in caplog.text


@pytest.mark.parametrize("failures", [1, 2])
def test_a_fault_of_the_compile_cache_is_tried_again_and_then_ends_the_run(plant, failures):
    errors = [OSError(116, "Stale file handle")] * failures

    def stale(*arguments):
        if errors:
            raise errors.pop()
        return right(*arguments)

    plant(a=(stale, 1))
    if failures == 1:
        assert run().kernels.names["glu"] == "a"
    else:
        with pytest.raises(FlexBertError, match=r"Stale file handle.*TRITON_CACHE_DIR"):
            run()


def test_a_cpu_does_not_autotune(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path))
    outcome = run(gather=None)
    assert set(outcome.kernels.names.values()) == {"reference", "sdpa"}
    assert not outcome.table and not any(tmp_path.iterdir()) and "Autotuning" not in caplog.text
