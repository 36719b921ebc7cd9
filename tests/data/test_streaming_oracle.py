"""Our reader and writer against the real mosaicml-streaming."""

import json
import shutil
import subprocess

import pytest

from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.errors import UserError
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import ROOT, STREAMING_PYTHON, command

DOCUMENTS = [document.tolist() for document in make_documents(80, longest=390)]
FORMS = [
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "any_dtype", "two_axes"),
    *("fixed_neighbours", "varying_neighbours", "padded", "left_padded", "merged"),
    *("zstd:7", "gz", "bz2", "br:3", "snappy", "bytes_int64", "bytes_uint32", "bytes_with_len", "bytes_padded"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not STREAMING_PYTHON.exists():
        pytest.skip("needs mosaicml-streaming: run `make test`")
    folder = tmp_path_factory.mktemp("streaming")
    (folder / "documents.json").write_text(json.dumps(DOCUMENTS))
    write_dataset(folder / "ours", DOCUMENTS, shard_bytes=8192)
    subprocess.run([STREAMING_PYTHON, ROOT / "tests/support/streaming_oracle.py", folder], check=True)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_we_read_what_it_writes(folder, form):
    dataset = NoStreamingDataset(folder / form)
    assert [dataset[number].tolist() for number in range(len(dataset))] == DOCUMENTS
    assert next(dataset.index.chunks()).tolist() == list(map(len, DOCUMENTS))


def test_it_reads_what_we_write(folder):
    assert json.loads((folder / "read.json").read_text()) == DOCUMENTS


def test_we_write_the_same_bytes(folder):
    ours, theirs = (
        [path.read_bytes() for path in sorted((folder / name).glob("*.mds"))] for name in ("ours", "uint16")
    )
    assert len(ours) > 1 and ours == theirs


def test_an_ambiguous_width_must_be_named(folder):
    with pytest.raises(UserError, match=r"ambiguous.*token_dtype"):
        NoStreamingDataset(folder / "bytes_uint16")
    assert NoStreamingDataset(folder / "bytes_uint16", token_dtype="uint16")[7].tolist() == DOCUMENTS[7]


def test_a_compressed_shard_is_checked_against_its_hash(folder, tmp_path):
    shutil.copytree(folder / "gz", tmp_path / "gz", ignore=shutil.ignore_patterns("flexbert-*"))
    shard = tmp_path / "gz/shard.00001.mds.gz"
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"shard.00001.mds.gz is damaged \(it fails its xxh64 hash"):
        NoStreamingDataset(tmp_path / "gz")


def test_text_is_tokenized_once_by_one_rank_and_trains_as_its_tokens_do(folder, project):
    settings = ["train_loader.dataset.split=null", "max_duration=2ba"]
    job = project.train(*settings, f"data_local={folder}/text", ranks=2)
    assert job.log.count("Tokenizing part 1 of") == 2  # its start and its end
    assert "Tokenizing" not in project.train(*settings, f"data_local={folder}/text", "max_duration=4ba").log
    project.train(*settings, f"data_local={folder}/uint8", "run_name=tokens", ranks=2)
    assert project.column("loss")[:2] == project.column("loss", "tokens")


def test_prepare_reads_text_shards(folder, project):
    command("prepare", folder / "text", "--tokenizer", "tokenizer", "--out", "out", "--validation", 0)
    assert [each.tolist() for each in NoStreamingDataset(project.folder / "out/train")] == DOCUMENTS
    filters = ["--keep", "length<200", "--drop", "meta.first>50", "--keep", "score=0.9"]
    command("prepare", folder / "text", "--tokenizer", "tokenizer", "--out", "some", "--validation", 0, *filters)
    kept = [each.tolist() for each in NoStreamingDataset(project.folder / "some/train")]
    assert kept == [ids for ids in DOCUMENTS if len(ids) < 200 and ids[1] <= 50]
