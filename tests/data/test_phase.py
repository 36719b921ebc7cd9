import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexbert.data.order.line import Order
from flexbert.data.order.phase import DataPhase, batch_size_warmup


def era_with(warmup, batch_size, max_seq_len=1, packing=True):
    return DataPhase(Order(max_seq_len, packing), batch_size, warmup, ((0, {"a": 1.0}),), {"a": ""}, {"a": 0})


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 3), st.integers(1, 40), st.integers(1, 5000), st.booleans())
def test_the_closed_form_equals_stepping(smallest, increment, world_size, full, tokens, packing):
    warmup = batch_size_warmup(smallest, increment, world_size, full, tokens)
    phase, position = era_with(warmup, full, 8, packing), 0
    for step in range(1, 120):
        size = next((size for until, size in warmup if position < until), full)
        position += 8 * size
        assert (phase.batch_size_at(step), phase.position_after(step)) == (size, position)
        assert phase.cursors_after(step) == {"a": position if packing else position // 8}
    assert phase.moved_to(17).cursors_after(119) == phase.cursors_after(119)
    assert phase.batch_size_at(10**9) == full


def test_a_warmup_that_starts_at_the_full_size_is_none():
    assert batch_size_warmup(8, 8, 2, 16, 1000) == ()


def test_each_size_of_the_warmup_lasts_equally_many_steps():
    phase = era_with(batch_size_warmup(1, 1, 2, 8, 120), 8)
    assert [phase.batch_size_at(step) for step in range(1, 33)] == [2] * 10 + [4] * 10 + [6] * 10 + [8] * 2


@pytest.mark.parametrize("case", range(3))
def test_the_warmup_is_upstreams(shared, case):
    case = json.loads((shared / "reference/schedules.json").read_text())["batch_size_warmup"][case]
    world_size, microbatch = case["world_size"], case["device_train_microbatch_size"]
    full = case["device_batch_size"] * world_size
    warmup = batch_size_warmup(
        case["batch_size_warmup_min_size"], microbatch, world_size, full, case["batch_size_warmup_tokens"]
    )
    sizes = [next((size for until, size in warmup if n * world_size < until), full) for n in case["rank_tokens"]]
    assert [size // world_size // microbatch for size in sizes] == case["microbatches"]
