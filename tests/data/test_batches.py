"""Dealing, masking and loading."""

import hashlib
import multiprocessing
import os
import signal
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexbert.config.load import load_config
from flexbert.data.batch import StepBatch
from flexbert.data.collate import stream_layout
from flexbert.data.hashing import draw
from flexbert.data.loader import Loader, RankBatches
from flexbert.data.masking import Masker
from flexbert.data.order.dealing import deal
from flexbert.data.order.plan import Plan, first_phase
from flexbert.data.sources import open_sources
from flexbert.model.flops import document_costs, training_flops
from tests.support.corpus import MASK, VOCABULARY, masking_collator
from tests.support.project import ROOT

MASKER = Masker(VOCABULARY, MASK, range(5))


@given(st.lists(st.integers(1, 64), max_size=200), st.integers(1, 9), st.integers(1, 6))
def test_dealing_gives_each_sample_once_within_the_cap(lengths, world_size, microbatch_size):
    lengths = np.array(lengths, np.int32)
    dealt = deal(lengths, world_size, 64 * microbatch_size)
    parts = [part for rank in dealt for part in rank]
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert len(dealt) == world_size and len({len(rank) for rank in dealt}) == 1
    assert max(lengths[part].sum() for part in parts) <= 1.01 * 64 * microbatch_size
    loads = [sum(lengths[part].sum() for part in rank) for rank in dealt]
    assert max(loads) - min(loads) <= 64


def test_web_like_lengths_fill_the_expected_microbatches():
    lengths = np.minimum(np.random.default_rng(0).lognormal(6, 1.1, 20_000).astype(np.int32) + 1, 1024)
    lengths = lengths[np.cumsum(lengths) - lengths < 4608 * 1024]
    sizes = np.array([[lengths[part].sum() for part in rank] for rank in deal(lengths, 8, 96 * 1024)])
    assert sizes.shape == (8, 6)
    assert np.abs(sizes / (96 * 1024) - 1).max() < 0.002


def test_masks_are_80_10_10_and_spare_special_tokens():
    tokens = np.random.default_rng(0).integers(50, size=2_000_000)
    keys = np.repeat(draw(np.uint64(1), np.arange(20_000)), 100)
    input_ids, targets, labels = MASKER(tokens, draw(keys, np.arange(len(tokens)) % 100), 0.3)

    assert np.array_equal(labels, tokens[targets]) and labels.min() == 5
    assert np.array_equal(np.delete(input_ids, targets), np.delete(tokens, targets))
    assert len(targets) / (tokens >= 5).sum() == pytest.approx(0.3, abs=0.002)
    shown = input_ids[targets]
    assert (shown == MASK).mean() == pytest.approx(0.8 + 0.1 / VOCABULARY, abs=0.002)
    assert (shown == labels).mean() == pytest.approx(0.1 + 0.1 / VOCABULARY, abs=0.002)
    assert set(shown) == set(range(VOCABULARY))  # also tokens that the data never has


@pytest.mark.parametrize(("rate", "count"), [(0.0, 0), (1.0, 50)])
def test_the_extreme_rates(rate, count):
    assert len(MASKER(np.full(50, 9), draw(np.uint64(1), np.arange(50)), rate).labels) == count


def batches_of(project, *overrides, **layout):
    loader = project.config(*overrides).train_loader
    sources = open_sources(loader)
    plan = Plan(sources, first_phase(loader, sources, 8))
    return RankBatches(plan, masking_collator(plan, loader.dataset), **layout)


def masked_documents(batch):
    """Each as (its tokens, what the model sees, its targets)."""
    for microbatch in filter(lambda each: each.samples, batch.microbatches()):
        inputs, bounds = (
            {name: value.numpy() for name, value in microbatch.inputs.items()},
            microbatch.packing.cu_seqlens,
        )
        original, is_target = inputs["input_ids"].copy(), np.zeros(bounds[-1], bool)
        original[inputs["target_indices"]], is_target[inputs["target_indices"]] = inputs["labels"], True
        for start, end in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
            assert microbatch.packing.position_ids[start:end].tolist() == list(range(end - start))
            yield tuple(tuple(array[start:end].tolist()) for array in (original, inputs["input_ids"], is_target))


@pytest.mark.parametrize("packing", [True, False])
def test_no_layout_changes_the_documents_or_their_masks(project, packing):
    def global_batch(step, world_size, microbatch_size):
        layout = {"microbatch_size": microbatch_size, "world_size": world_size}
        ranks = [
            batches_of(project, f"train_loader.sequence_packing={packing}", rank=rank, **layout)
            for rank in range(world_size)
        ]
        return sorted(document for batches in ranks for document in masked_documents(batches[step]))

    for step in (1, 11, 10**6):
        assert global_batch(step, 1, 8) == global_batch(step, 3, 1) == global_batch(step, 20, 2)
    assert packing or len(global_batch(1, 1, 8)) == 8


def test_a_batch_holds_the_planned_documents_and_the_next_epoch_masks_them_anew(project):
    batches = batches_of(
        project, "train_loader.sequence_packing=false", "train_loader.dataset.shuffle=false", microbatch_size=8
    )
    first, again = (sorted(masked_documents(batches[step])) for step in (1, 16))
    assert [each[0] for each in first] == sorted(tuple(document[:32]) for document in project.documents[:8])
    assert [each[0] for each in again] == [each[0] for each in first] and again != first


def test_workers_give_the_steps_in_order(project):
    batches, config = batches_of(project, microbatch_size=2), project.config("train_loader.num_workers=3").train_loader
    loaded = list(Loader(batches, range(5, 15), config))
    assert [batch.buffer.tolist() for batch in loaded] == [batches[step].buffer.tolist() for step in range(5, 15)]


@pytest.fixture
def loader_with_a_dead_worker(project):
    """A loader whose worker died after step 1, while other work was going on."""
    config, others = project.config("train_loader.num_workers=1").train_loader, set(multiprocessing.active_children())
    with closing(Loader(batches_of(project, microbatch_size=2), range(1, 15), config)) as loader:
        next(loader)
        (worker,) = set(multiprocessing.active_children()) - others
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)  # the kernel's own may still be on its way
        yield loader


def test_a_dead_worker_is_an_error_of_the_next_batch_and_of_nothing_else(loader_with_a_dead_worker):
    with pytest.raises(RuntimeError, match=r"DataLoader worker .* Killed"):
        next(loader_with_a_dead_worker)


def test_a_seek_replaces_a_dead_worker(loader_with_a_dead_worker):
    loader_with_a_dead_worker.seek(range(5, 8))
    assert [batch.step for batch in loader_with_a_dead_worker] == [5, 6, 7]


def test_the_masks_never_change():
    """If this fails, every stored run would resume on other masks. Fix the code, not the digest."""
    masked = MASKER(np.arange(5000) % VOCABULARY, draw(np.uint64(77), np.arange(5000)), 0.3)
    assert (
        hashlib.sha256(b"".join(array.astype("<i8").tobytes() for array in masked)).hexdigest()[:12] == "1177fa919e55"
    )


def test_dealing_by_cost_evens_out_the_flops_of_long_documents():
    model = load_config(ROOT / "yamls/modernbert/base-context-extension.yaml").model.architecture
    lengths = np.minimum(np.random.default_rng(0).lognormal(6, 1.1, 3000).astype(np.int32) + 1, 8192)

    def busiest(costs):
        hands = [lengths[np.concatenate(rank)] for rank in deal(lengths, 64, 2 * 8192, costs)]
        assert sorted(np.concatenate(hands)) == sorted(lengths)
        flops = [sum(training_flops(model, hand, int(0.3 * hand.sum())).values()) for hand in hands]
        return max(flops) / np.mean(flops)

    assert busiest(document_costs(model, lengths)) < 1.01 < 1.04 < busiest(None)


def test_a_batch_holds_arrays_of_any_type_and_shape():
    arrays = {"labels": np.float64([[0.1, 2], [3, 4]]).T, "flags": np.array([True] * 3), "none": np.empty((0, 2), int)}
    microbatches = StepBatch.pack([stream_layout(np.array([3])) | arrays] * 2, [1, 0]).microbatches()
    assert [each.targets for each in microbatches] == [2, 0]
    for name, array in arrays.items():
        np.testing.assert_array_equal(microbatches[1].inputs[name].numpy(), array, strict=True)
