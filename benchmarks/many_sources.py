"""A mixture of mmBERT's size against one source: the cost of a resume, the steps' budgets, and the metrics' size."""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import web_lengths
from flexbert.config.load import load_config
from flexbert.data.order.plan import Plan, first_phase
from flexbert.data.sources import open_sources
from flexbert.data.storage.index import IndexInMemory
from flexbert.watch.metrics_file import read_backwards
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import Project

SOURCES, LARGE, LARGE_DOCUMENTS, SMALL_DOCUMENTS = 1800, 90, 2_000_000, 5000
REPEATS, STEPS = 3, 100
SETTINGS = ["save_interval=0ba", "eval_interval=0", "global_train_batch_size=64", "device_train_microbatch_size=64"]
SETTINGS += ["data_local=null"]


def write_configs(project):
    """Streams share two datasets on disk. Each is still opened, shuffled and sought on its own."""
    some = make_documents(SMALL_DOCUMENTS, longest=12)
    write_dataset(project.folder / "data/small", some, shard_bytes=1 << 26)
    write_dataset(project.folder / "data/large", some * (LARGE_DOCUMENTS // len(some)), shard_bytes=1 << 24)
    data = project.folder / "data"
    base = (project.folder / "config.yaml").read_text()
    for name, count in (("one", 1), ("many", SOURCES)):
        streams = "".join(
            f"      language{number:04}: {{local: {data}, split: {'large' if number < LARGE else 'small'}}}\n"
            for number in range(count)
        )
        text = base.replace("    split: train\n", f"    temperature: 2\n    streams:\n{streams}")
        (project.folder / f"{name}.yaml").write_text(text.replace("run_name: run", f"run_name: {name}"))


def resume(project, name):
    """The CPU seconds and the memory of a rank and its worker, from the end of their imports to their first step."""
    launched = time.time()
    job = project.start(*SETTINGS, "max_duration=1000000ba", config=f"{name}.yaml")
    job.wait_for(lambda: next(read_backwards(project.folder / name))["time"] > launched)
    rank = psutil.Process(job.processes[0].pid)
    seconds = sum(sum(each.cpu_times()[:2]) for each in [rank, *rank.children()])
    memory = rank.memory_info().rss + sum(each.memory_full_info().uss for each in rank.children())
    job.kill()
    return seconds, memory / 1e6


def budgets(project):
    """With the lengths of web text, at the recipe's batch and at a tiny one."""
    loader = load_config(project.folder / "many.yaml", ["max_seq_len=1024"]).train_loader
    large, small = (IndexInMemory(web_lengths(count)) for count in (LARGE_DOCUMENTS, SMALL_DOCUMENTS))
    sources = open_sources(loader)
    for source in sources.values():
        source.index = large if len(source) == LARGE_DOCUMENTS else small
    for rows in (4608, 8):
        plan = Plan(sources, first_phase(loader, sources, rows))
        for first in (1, 300_000):
            started = time.process_time()
            plan.samples(first)
            sought = time.process_time()
            tokens = np.array([plan.samples(step)["length"].sum() for step in range(first, first + 50)])
            print(
                f"{rows} rows from step {first}: at most {np.abs(tokens - rows * 1024).max()} tokens off the budget; "
                f"the seek takes {sought - started:.2f} s, and a step {20 * (time.process_time() - sought):.1f} ms"
            )


def main():
    with tempfile.TemporaryDirectory() as folder:
        project, names = Project(Path(folder)), ("one", "many")
        write_configs(project)
        for name in names:
            project.train(*SETTINGS, f"max_duration={STEPS}ba", config=f"{name}.yaml")
            size = (project.folder / name / "metrics.jsonl").stat().st_size
            print(f"{name}: metrics.jsonl grows {size / STEPS:,.0f} bytes a step")
        runs = [[resume(project, name) for name in names] for _ in range(REPEATS)]
        for name, (seconds, memory) in zip(names, np.median(runs, axis=0), strict=True):
            print(f"{name}: a resume takes {seconds:.2f} s and {memory:.0f} MB")
        budgets(project)


if __name__ == "__main__":
    main()
