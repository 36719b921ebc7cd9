import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.storage.index import Cut
from flexbert.errors import UserError
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import BIN, command


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "data", make_documents(300))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_lengths_come_right_where_the_shape_header_grows(tmp_path, dtype):
    lengths = [1, 2, 254, 255, 256, 257, 65534, 65535, 65536, 65537, 0, 3]
    documents = [np.arange(length) % 100 for length in lengths]
    dataset = NoStreamingDataset(write_dataset(tmp_path, documents, dtype, 1 << 24))
    assert next(dataset.index.chunks()).tolist() == lengths
    assert all(np.array_equal(dataset[number], document) for number, document in enumerate(documents))


def test_the_index_is_built_once_and_travels_with_a_copy(folder, tmp_path, caplog):
    fingerprint = NoStreamingDataset(folder).index.meta.fingerprint
    caplog.clear()
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert NoStreamingDataset(copy).index.meta.fingerprint == fingerprint
    assert "Indexing" not in caplog.text


def test_one_changed_token_changes_the_fingerprint(folder):
    before = NoStreamingDataset(folder).index.meta.fingerprint
    documents = make_documents(300)
    documents[150][1] ^= 1
    shutil.rmtree(folder / "flexbert-index")
    assert NoStreamingDataset(write_dataset(folder, documents)).index.meta.fingerprint != before


def test_where_the_data_cannot_take_an_index_it_goes_to_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path / "cache"))
    (folder / "flexbert-index").touch()  # permissions would not stop root
    index = NoStreamingDataset(folder).index
    assert index.path.is_relative_to(tmp_path / "cache")
    assert index.block_totals(Cut(32))[1].sum() == 300


def test_a_damaged_index_is_rebuilt_and_a_newer_one_refused(folder):
    index = NoStreamingDataset(folder).index
    whole = index.path.read_bytes()
    index.path.write_bytes(whole[:100])
    assert NoStreamingDataset(folder).index.path.read_bytes() == whole

    meta = index.folder / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        NoStreamingDataset(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "shard.00001.mds").unlink(), r"shard.00001.mds is missing"),
        (lambda folder: (folder / "shard.00001.mds").write_bytes(b"abc"), r"shard.00001.mds is damaged .*truncated"),
        (lambda folder: (folder / "index.json").write_text('{"shards": []}'), "is empty"),
        (lambda folder: (folder / "index.json").write_text('{"shar'), "not a readable MDS index"),
        (lambda folder: (folder / "index.json").unlink(), "no dataset in"),
        (lambda folder: (path := folder / "shard.00002.mds").write_bytes(bytes(path.stat().st_size)), "offset table"),
    ],
)
def test_damage_is_named_even_after_indexing(folder, damage, message):
    NoStreamingDataset(folder)
    damage(folder)
    with pytest.raises(UserError, match=message):
        NoStreamingDataset(folder)


def test_a_wrong_split_lists_the_right_ones(project):
    with pytest.raises(UserError, match="splits train, validation"):
        NoStreamingDataset(project.folder / "data" / "val")


def test_twenty_thousand_shards_under_a_low_limit_of_open_files(tmp_path):
    write_dataset(tmp_path, [[2, 9, 3]])
    index = json.loads((tmp_path / "index.json").read_text())
    (entry,), content = index["shards"], (tmp_path / "shard.00000.mds").read_bytes()
    index["shards"] = [{**entry, "raw_data": {**entry["raw_data"], "basename": f"{n}.mds"}} for n in range(20_000)]
    for number in range(20_000):
        (tmp_path / f"{number}.mds").write_bytes(content)
    (tmp_path / "index.json").write_text(json.dumps(index))
    script = f"""
import pathlib, resource, numpy
from flexbert.data.storage.dataset import NoStreamingDataset
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
print(numpy.sum(NoStreamingDataset(pathlib.Path("{tmp_path}")).files.read(numpy.arange(20_000))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(14 * 20_000)


def test_of_several_processes_one_builds_the_index(tmp_path):
    write_dataset(tmp_path, make_documents(20_000))
    runs = [subprocess.Popen([BIN / "flexbert", "index", tmp_path], stdout=-1, stderr=-2, text=True) for _ in range(3)]
    outputs = [run.communicate()[0] for run in runs]
    assert all("20,000 documents" in output for output in outputs)
    assert sum("Indexing" in output for output in outputs) == 1


def test_the_index_command_takes_a_config(project):
    assert "120 documents" in command("index", "config.yaml", "max_seq_len=20")
    assert list(project.folder.glob("data/train/flexbert-index/*.cut20.npy"))
    assert list(project.folder.glob("data/validation/flexbert-index/*.lengths"))
