"""Locks, where the filesystem's own fail or are local, and where holders die."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flexbert.data.storage import shards
from flexbert.data.storage.cache import Cache
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.system import locks
from flexbert.system.locks import Held, Lock, locked
from tests.support.corpus import make_documents, write_dataset
from tests.support.jobs import wait_until

FORK = multiprocessing.get_context("fork")


def on_nodes(count, work):
    """Run `work(node)` in processes that each have a host name of their own."""

    def run(node):
        socket.gethostname = lambda: f"node{node}"
        work(node)

    processes = [FORK.Process(target=run, args=[node]) for node in range(count)]
    for process in processes:
        process.start()
    return processes


def all_succeed(processes):
    wait_until(lambda: not any(process.is_alive() for process in processes), "the processes")
    assert {process.exitcode for process in processes} == {0}


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """A process of the first attempt of Slurm job 7, on node0, that holds the lock."""
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (process,) = on_nodes(1, lambda _: (Lock(tmp_path / "lock").acquire(), time.sleep(300)))
    wait_until(lambda: any(tmp_path.glob("lock.held/*")), "the lock")
    yield process
    process.kill()


def test_threads_on_several_nodes_take_turns(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def count(_):
        with locked(tmp_path / "lock"):
            counter.write_text(str(int(counter.read_text()) + 1))

    all_succeed(on_nodes(3, lambda _: list(ThreadPoolExecutor(4).map(count, range(60)))))
    assert counter.read_text() == "180" and list(tmp_path.iterdir()) == [counter]


@pytest.mark.parametrize("mount", ["noflock", "localflock"])
def test_four_nodes_build_one_index(tmp_path, monkeypatch, mount):
    def kernel_lock(*unused):
        if mount == "noflock":
            raise OSError(errno.ENOSYS, "Function not implemented")

    def measure_slowly(files, number, measure=shards.ShardFiles.measure):
        (tmp_path / f"measured-{number}-by-{os.getpid()}").touch()
        time.sleep(0.1)
        return measure(files, number)

    def check(_):
        assert np.array_equal(next(NoStreamingDataset(folder).index.chunks()), list(map(len, documents)))

    monkeypatch.setattr(fcntl, "lockf", kernel_lock)
    monkeypatch.setattr(fcntl, "flock", kernel_lock)
    monkeypatch.setattr(shards.ShardFiles, "measure", measure_slowly)
    folder = write_dataset(tmp_path / "data", documents := make_documents(200))
    all_succeed(on_nodes(4, check))
    assert len(list(tmp_path.glob("measured-0-*"))) == 1


def test_a_living_holder_is_named_and_a_dead_one_on_this_node_is_replaced_at_once(tmp_path, holder, monkeypatch):
    with pytest.raises(Held, match=f"process {holder.pid} on node0, Slurm job 7"):
        Lock(tmp_path / "lock").acquire(patience=0)
    holder.kill()
    monkeypatch.setattr(socket, "gethostname", lambda: "node0")
    monkeypatch.setattr(locks, "LEASE_SECONDS", float("inf"))
    holder.join()
    Lock(tmp_path / "lock").acquire(patience=0)


def test_a_requeued_job_does_not_wait_for_its_own_dead_node(tmp_path, holder, monkeypatch):
    os.kill(holder.pid, signal.SIGSTOP)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(locks, "LEASE_SECONDS", float("inf"))
    Lock(tmp_path / "lock").acquire(patience=0)


def test_another_job_waits_out_the_lease_of_a_dead_node(tmp_path, holder, monkeypatch):
    os.kill(holder.pid, signal.SIGSTOP)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    (file,) = tmp_path.glob("lock.held/*")
    renewed = file.stat().st_mtime
    Lock(tmp_path / "lock").acquire(patience=0)
    assert time.time() > renewed + 0.99 and not file.exists()


@pytest.mark.parametrize("limit", [20_000, 300_000])
def test_a_cache_keeps_to_its_limit_under_many_writers(tmp_path, limit):
    def size_now():
        sizes = []
        for entry in list(os.scandir(tmp_path)):
            if entry.is_file() and os.path.exists(entry.path):
                sizes.append(1000)
        return sum(sizes)

    def read(path):
        assert size_now() <= limit
        return path.read_bytes()

    def use(number):
        content = f"{number:10}".encode() * 100
        assert Cache(tmp_path, limit, 1000).use(f"item{number}", lambda: content, read) == content

    all_succeed(on_nodes(4, lambda node: list(ThreadPoolExecutor(8).map(use, range(node * 90, node * 90 + 120)))))
    assert limit / 2 < size_now() <= limit
