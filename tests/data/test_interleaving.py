"""Version 2 of a mixture's order, against a scheduler that goes a document at a time."""

import heapq
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexbert.data.hashing import draw
from flexbert.data.order.line import Order
from flexbert.data.order.mixture import _head_start, windows_of
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import Plan
from flexbert.data.storage.index import IndexInMemory
from flexbert.errors import UserError

V2 = Path(__file__).parents[1] / "release/v2/order.json"


def sources_of(counts, longest=40):
    return {
        f"s{number:04}": SimpleNamespace(
            index=IndexInMemory(1 + draw(np.uint64(number), np.arange(count)) % np.uint64(longest))
        )
        for number, count in enumerate(counts)
    }


def plan_of(sources, order, rows, *weights, every=700):
    shares = tuple(
        (every * n, {name: w / sum(each) for name, w in zip(sources, each, strict=True)})
        for n, each in enumerate(weights)
    )
    cursors = dict.fromkeys(sources, 0)
    return Plan(sources, DataPhase(order, rows, (), shares, {}, cursors, version=2, windows=windows_of(shares)))


def one_at_a_time(plan):
    """Yields (source, index, piece, size) for ever: the next sample of whichever source is owed its offset first."""
    phase = plan.phase
    unit = 1 if phase.order.sequence_packing else phase.order.max_seq_len
    ends = [*(start / unit for start, _ in phase.shares[1:]), float("inf")]

    def due(line, offset):
        left = offset + _head_start(line)
        for (start, weights), end in zip(phase.shares, ends, strict=True):
            if (rate := weights[line.source]) and left < rate * (end - start / unit):
                return start / unit + left / rate
            left -= rate and rate * (end - start / unit)
        return float("inf")

    queue = sorted((due(line, 0), number, 0) for number, line in enumerate(plan.lines))
    while True:
        _, number, offset = queue[0]
        (sample,) = plan.lines[number].take(offset, offset + 1)
        size = int(sample["length"]) if phase.order.sequence_packing else 1
        yield number, sample["index"], sample["piece"], size
        heapq.heapreplace(queue, (due(plan.lines[number], offset + size), number, offset + size))


@given(
    st.data(), st.lists(st.integers(1, 60), min_size=1, max_size=12), st.booleans(), st.sampled_from(["cut", "split"])
)
def test_any_step_is_what_a_scheduler_reaches_a_document_at_a_time(data, counts, packing, long_documents):
    weights = st.lists(st.sampled_from([0, 0.001, 1, 3, 50]), min_size=len(counts), max_size=len(counts)).filter(any)
    order = Order(16, packing, long_documents=long_documents)
    arguments = (
        sources_of(counts),
        order,
        rows := data.draw(st.integers(1, 6)),
        *data.draw(st.lists(weights, min_size=1, max_size=3)),
    )
    budget, steps, cursors, offset = rows * (16 if packing else 1), {}, np.zeros((31, len(counts)), int), 0
    for source, index, piece, size in one_at_a_time(plan_of(*arguments)):
        if (step := 1 + offset // budget) > 30:
            break
        steps.setdefault(step, []).append((source, index, piece))
        cursors[step:, source] += size
        offset += size

    plan = plan_of(*arguments)
    for step in data.draw(st.permutations(range(1, 31))):
        assert plan.samples(step)[["source", "index", "piece"]].tolist() == steps[step]
        assert list(plan.cursors_after(step).values()) == cursors[step].tolist()


@pytest.mark.parametrize("first", [1, 10**9])
def test_with_1800_sources_each_step_is_within_a_document_of_its_budget_and_each_source_of_its_share(first):
    weights = 1 / np.arange(1, 1801)
    plan = plan_of(sources_of([300] * 1800), Order(32), 8, weights)
    assert all(abs(plan.samples(step)["length"].sum() - 256) < 32 for step in range(first, first + 300))
    cursors = np.array(list(plan.cursors_after(first + 299).values()))
    owed = (first + 299) * 256 * weights / weights.sum()
    assert np.all(np.abs(cursors - owed) <= 32 + 1800 * 32 * weights / weights.sum())
    reported = [plan.progress_by_source(step) for step in range(first, first + 150)]
    assert len(set().union(*reported)) == 2 * 1800 and max(len(json.dumps(each)) for each in reported) < 1500


def test_a_source_is_not_sought_before_it_is_near_its_turn():
    sources = sources_of([50, 50, 50])
    sources["s0002"].index.read_blocks = None
    plan = plan_of(sources, Order(16), 4, [1, 1, 0], [1, 1, 1], every=64_000)
    assert len(plan.samples(500))
    with pytest.raises(TypeError, match="not callable"):
        plan.samples(1001)


def test_the_order_of_version_2_never_changes():
    stored = json.loads(V2.read_text())
    plan = Plan(sources_of(stored["documents"]), DataPhase.from_dict(stored["phase"]))
    assert {step: plan.digest(plan.samples(int(step))) for step in stored["digests"]} == stored["digests"]
    with pytest.raises(UserError, match="data order has format version 4"):
        DataPhase.from_dict(replace(plan.phase, version=4).to_dict())
