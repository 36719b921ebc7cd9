"""Data and checkpoints on S3."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import uuid
from functools import partial

import numpy as np
import pytest

from flexbert.data.order.line import Line, Order
from flexbert.data.sources import open_sources
from flexbert.data.storage.checksums import PAGE_BYTES
from flexbert.errors import FlexBertError
from tests.runs.test_spikes import QUICK, ROLLBACK
from tests.support import faults
from tests.support.corpus import write_dataset
from tests.support.jobs import free_port
from tests.support.project import SHORT_RUN, command
from tests.support.s3 import LocalS3


@pytest.fixture(scope="module")
def s3():
    server = LocalS3()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
    server.close()


@pytest.fixture
def bucket(s3):
    s3.faults.clear()
    s3.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return name


def from_s3(bucket, local="fetched"):
    return [
        f"{loader}.dataset.{key}"
        for loader in ("train_loader", "eval_loader")
        for key in (f"remote=s3://{bucket}", f"local={local}")
    ]


def upload_large_corpus(project, s3, bucket):
    """16 MB in 4 shards."""
    documents = list(np.random.default_rng(0).integers(5, 96, (4000, 500)))
    write_dataset(project.folder / "large/train", documents, "int64", shard_bytes=1 << 22)
    command("index", "large", "--checksums", "--workers", 1)
    s3.upload(project.folder / "large", bucket)
    return documents


def open_remote(project, bucket, *overrides, local="fetched"):
    return open_sources(project.config(*from_s3(bucket, local), *overrides).train_loader)["default"]


@pytest.mark.parametrize("indexed", [True, False])
def test_two_ranks_train_and_evaluate_through_faults_and_a_kill_as_from_a_local_copy(
    project, unbroken, s3, bucket, indexed
):
    if indexed:
        command("index", "data", "--checksums")
    s3.upload(project.folder / "data", bucket)
    shutil.rmtree("data")
    settings = [*SHORT_RUN, *from_s3(bucket), "eval_interval=2ba", f"train_loader.dataset.streaming={indexed}"]
    s3.faults += ["503", "drop", "503", "drop"]
    log = project.start(*settings, ranks=2).wait_for(lambda: project.step() >= 5).kill().log
    assert not s3.faults and ("has no index" in log) != indexed
    shutil.rmtree("fetched")  # as on new nodes
    project.train(*settings, ranks=2)
    project.assert_identical("run", unbroken)


def test_a_late_start_fetches_no_more_than_an_early_one_and_not_the_corpus(project, s3, bucket):
    from flexbert.data.order.plan import Plan, first_phase

    documents, fetched = upload_large_corpus(project, s3, bucket), {}
    for step in (10, 1_000_000):
        s3.sent, source = 0, {"default": open_remote(project, bucket, local=f"at{step}")}
        wanted = Plan(source, first_phase(project.config().train_loader, source, 4)).samples(step)["index"]
        assert np.array_equal(source["default"].files.read(wanted), [documents[index] for index in wanted])
        fetched[step] = s3.sent
    # A document takes a page of its shard's offsets, and one or two of tokens.
    assert 0 < max(fetched.values()) <= 4 * 3 * PAGE_BYTES < 16e6 / 5


@pytest.mark.parametrize("mode", ["validate_hash=null", "validate_hash=sha1"])
def test_the_cache_keeps_to_its_limit(project, s3, bucket, mode):
    documents = upload_large_corpus(project, s3, bucket)
    dataset = open_remote(project, bucket, "train_loader.dataset.cache_limit=9mb", f"train_loader.dataset.{mode}")
    for index in range(0, 4000, 61):
        assert np.array_equal(dataset[index], documents[index])
        assert (
            sum(path.stat().st_size for path in dataset.files.cache.folder.glob("*.*") if path.is_file()) <= 9 * 2**20
        )


def test_a_stalled_read_times_out_and_a_dead_store_is_named(project, s3, bucket, caplog):
    documents = upload_large_corpus(project, s3, bucket)
    dataset = open_remote(project, bucket, "train_loader.dataset={download_timeout: 2, download_retry: 1}")
    s3.faults += ["stall"]
    assert np.array_equal(dataset[0], documents[0]) and "no answer in 2 s" in caplog.text
    s3.faults += ["stall"] * 2
    with pytest.raises(FlexBertError, match=r"Gave up on s3://.*shard.00003.mds after 2 tries"):
        dataset[3999]


def test_a_corrupt_or_missing_shard_is_named(project, s3, bucket):
    command("index", "data", "--checksums")
    s3.upload(project.folder / "data", bucket)
    key = "train/shard.00001.mds"
    s3.client.put_object(
        Bucket=bucket, Key=key, Body=(project.folder / "data" / key).read_bytes()[:-4] + b"\x09\0\x03\0"
    )
    project.start(*from_s3(bucket), ranks=2).failed(2, f"s3://{bucket}/{key} is damaged", "checksum")
    s3.client.delete_object(Bucket=bucket, Key=key)
    project.start(*from_s3(bucket)).failed(2, f"s3://{bucket}/{key} is missing")


def test_a_remote_save_folder_and_load_path(project, s3, bucket):
    project.train(*SHORT_RUN, "run_name=unbroken")
    settings, run = (
        [*SHORT_RUN, f"save_folder=s3://{bucket}/run", "save_num_checkpoints_to_keep=2"],
        f"checkpoints/{bucket}/run",
    )
    project.start(*settings).wait_for(lambda: "run/ep0-ba8-rank0.pt.flexbert" in s3.keys(bucket)).kill()
    s3.client.put_object(Bucket=bucket, Key="run/ep0-ba12-rank0.pt", Body=b"damaged")
    shutil.rmtree("checkpoints")
    assert "Resumed at step 8" in project.train(*settings).log
    project.assert_identical(run, "unbroken")
    saved = [key for key in s3.keys(bucket) if key.startswith("run/ep") and key.endswith(".pt")]
    assert saved == ["run/ep0-ba12-rank0.pt", "run/ep0-ba8-rank0.pt"] and project.checkpoints(run) == [12]

    project.train(*SHORT_RUN, f"load_path=s3://{bucket}/run/ep0-ba8-rank0.pt")
    assert project.column("loss") == project.column("loss", "unbroken")[8:]
    assert "within" in command("export", f"s3://{bucket}/run", "out")


def test_prepare_reads_urls(project, s3, bucket):
    s3.client.put_object(Bucket=bucket, Key="texts/a.txt", Body=b"w5 w6\nw7\n")
    assert "2 documents, 7 tokens" in command(
        "prepare", f"s3://{bucket}/texts/*.txt", "--tokenizer", "tokenizer", "--out", "out"
    )


@pytest.mark.parametrize(("nodes", "workers"), [(1, 1), (1, 6), (2, 3)])
def test_a_windows_requests_grow_with_nodes_and_not_with_workers(project, s3, bucket, nodes, workers):
    write_dataset(project.folder / "long/train", [[2, 3], [2, 9, 3], [2, 9, 9, 3]] * 30_000, shard_bytes=1 << 22)
    command("index", "long", "--max-seq-len=32")
    s3.upload(project.folder / "long", bucket)

    def seek(index):
        return Line("default", index, Order(32), window_blocks=3).take(999, 2000).tolist()

    def seek_in_a_worker(index):
        sys.exit(seek(index) != expected)

    expected = seek(open_sources(project.config("data_local=long").train_loader)["default"].index)
    indexes = [open_remote(project, bucket, local=f"node{node}").index for node in range(nodes)]
    s3.requests.clear()
    seek(open_remote(project, bucket, local="alone").index)
    alone = sum(path.endswith(".lengths") for path in s3.requests)
    s3.requests.clear()
    forked = [
        multiprocessing.get_context("fork").Process(target=seek_in_a_worker, args=[each]) for each in indexes * workers
    ]
    for process in forked:
        process.start()
    for process in forked:
        process.join()
    assert {process.exitcode for process in forked} == {0}
    assert 0 < alone * nodes == sum(path.endswith(".lengths") for path in s3.requests)


def test_a_nodes_ranks_list_a_dataset_once(project, s3, bucket):
    command("index", "data")
    s3.upload(project.folder / "data", bucket)
    s3.requests.clear()
    project.train(*from_s3(bucket), "max_duration=1ba", "eval_interval=0", ranks=3)
    assert s3.requests.count(f"/{bucket}") == s3.requests.count(f"/{bucket}/train/index.json") == 1


def test_a_public_bucket_at_s3_endpoint_url_needs_no_credentials(s3, bucket, tmp_path):
    s3.client.put_object(Bucket=bucket, Key="public", Body=b"for all", ACL="public-read")
    s3.client.put_object(Bucket=bucket, Key="private", Body=b"for us")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"S3_ENDPOINT_URL": s3.environment["AWS_ENDPOINT_URL"], "HOME": str(tmp_path)}
    # Were S3_ENDPOINT_URL ignored, the requests would still stay on loopback.
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    script = f"from flexbert.system.remote import Remote; store = Remote('s3://{bucket}', 0)\n"
    script += "print(store.read('public')); store.read('private')"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "for all" in done.stdout and "private is not public, and there are no AWS credentials" in done.stderr


def test_a_remote_run_keeps_a_checkpoint_to_roll_back_to(project, s3, bucket):
    settings = [*ROLLBACK, f"save_folder=s3://{bucket}/run"]
    log = project.train(*settings, "max_duration=32ba", fault=partial(faults.plant, damage={22})).log
    assert "Rolling back to step 20" in log
    assert "run/spikes.json" in s3.keys(bucket) and not any("ba24" in key for key in s3.keys(bucket))
    shutil.rmtree("checkpoints")
    project.train(*settings)
    project.train(*QUICK, "skip_steps=[21-26]", "run_name=by-hand")
    project.assert_identical(f"checkpoints/{bucket}/run", "by-hand")
