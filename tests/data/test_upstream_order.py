import json
from itertools import islice

import numpy as np
import pytest

from flexbert.data.order.line import Line, Order
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.order.upstream_order import UpstreamRun, used_documents
from flexbert.data.storage.index import Cut, IndexInMemory
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import UserError
from tests.support.upstream_packer import upstream_steps


def test_the_model_of_upstreams_packer_gives_its_recorded_batches(shared):
    folder = shared / "reference/legacy_run"
    files = ShardFiles(folder / "data/train")
    lengths = np.concatenate([files.measure(number)[0] for number in range(3)])
    steps = upstream_steps(np.minimum(lengths, 64).tolist(), 9176, 0, 1, 16, 4, 256)
    for recorded, (packed, padded_rows) in zip(
        json.loads((folder / "steps.json").read_text())[:55], steps, strict=False
    ):
        assert sorted(packed) == sorted(index for row in recorded["sample_indices"] for index in row)
        assert len(packed) + padded_rows == sum(recorded["microbatch_segments"])


@pytest.mark.parametrize(("shortest", "counts_padding"), [(1, False), (1, True), (40, True)])
def test_a_long_run_on_eight_ranks(shortest, counts_padding):
    """With no short documents to fill the gaps, the rows hold a good deal of padding."""
    lengths = np.random.default_rng(0).lognormal(3.3, 0.8, 250_000).astype(int) + shortest
    cut, truth, samples = np.minimum(lengths, 128).tolist(), np.zeros(len(lengths), bool), 0
    for rank in range(8):
        for packed, padded_rows in islice(upstream_steps(cut, 9176 + 2, rank, 8, 8, 4, 256), 900):
            truth[packed], samples = True, samples + len(packed) + padded_rows
    tokens = 8 * 900 * 4 * 256 if counts_padding else int(np.array(cut)[truth].sum())

    run = UpstreamRun(Order(128), 2, samples, tokens, 8, 2, 8, counts_padding)
    used, doubt = used_documents(run, IndexInMemory(lengths))
    repeated, missed = (truth & ~used).sum(), (used & ~truth).sum()
    assert max(repeated, missed) <= min(doubt, 0.005 * truth.sum())


def test_without_packing_it_is_exact():
    run = UpstreamRun(Order(16, sequence_packing=False), 1, 96, 0, 4, 2, 8, True)
    used, doubt = used_documents(run, IndexInMemory(np.full(500, 9)))
    assert doubt == 0
    assert set(np.flatnonzero(used)) == set(np.random.Generator(np.random.PCG64DXSM(9177)).permutation(500)[:96])


def test_counters_that_do_not_fit_the_data_are_refused():
    with pytest.raises(UserError, match="reset_data"):
        used_documents(UpstreamRun(Order(64), 0, 5000, 500_000, 1, 4, 16, False), IndexInMemory(np.full(99_000, 20)))


@pytest.mark.parametrize("order", [Order(32), Order(32, sequence_packing=False), Order(20, long_documents="split")])
def test_the_line_gives_the_rest_and_then_whole_epochs(tmp_path, order):
    generator = np.random.default_rng(0)
    index, used = IndexInMemory(generator.integers(1, 50, 3001)), generator.random(3001) < 0.7
    line = Line("default", index, order, UnseenDocuments.write(tmp_path / "rest", index, Cut(32), used, {"epoch": 3}))
    samples = line.take(line.start_of(3), 5 * line.epoch_size)
    for epoch, expected in ((3, np.flatnonzero(~used)), (4, np.arange(3001))):
        assert sorted(samples["index"][(samples["epoch"] == epoch) & (samples["piece"] == 0)]) == expected.tolist()

    (tmp_path / "copy").write_bytes((tmp_path / "rest").read_bytes()[:-9] + b"\0" * 9)
    with pytest.raises(UserError, match="damaged"):
        UnseenDocuments.open(tmp_path / "copy")
