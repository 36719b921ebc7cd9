"""Plan and then train a recipe at its real size on a simulated GPU that computes only shapes."""

import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist

import flexbert
from flexbert.experiments.workload import RandomDocuments
from flexbert.training import parallel
from tests import simulated_gpu
from tests.support.project import ROOT, command

RECIPES = ROOT / "yamls/modernbert"
VOCAB_SIZE = 50368
SETTINGS = [
    "device=gpu",
    "data_local=data",
    "tokenizer_name=tokenizer",
    "train_loader.dataset.split=train",
    "train_loader.num_workers=0",
    "scheduler.t_warmup=1ba",
    "spike_guard.action=warn",
    "save_folder=null",  # the weights are not computed
    "autoresume=false",
    "allow=[short_run]",
    "init_from_checkpoint=null",
    "eval_interval=0",
]


def write_inputs(folder):
    """Write a tokenizer, and documents with the lengths of web text."""
    documents = RandomDocuments.generate(6000, 8192, VOCAB_SIZE)
    documents.write_tokenizer(folder / "tokenizer")
    documents.write_dataset(folder / "data/train")
    RandomDocuments.generate(200, 8192, VOCAB_SIZE).write_dataset(folder / "data/validation")


def growing_batches(rows, steps):
    """Return the settings for a batch that grows to `rows` over most of the steps, so microbatches vary."""
    return [
        f"global_train_batch_size={rows}",
        "train_loader.batch_size_warmup_global_min_size=2",
        f"train_loader.batch_size_warmup_tokens={rows * 1024 * steps * 2 // 5}tok",
        f"max_duration={steps}ba",
    ]


def full_batches(rows, steps):
    """Return the settings for a batch of `rows` from the first step."""
    no_warmup = [f"train_loader.batch_size_warmup_{key}=null" for key in ("tokens", "global_min_size")]
    return [f"global_train_batch_size={rows}", f"max_duration={steps}ba", *no_warmup]


def measure(config, overrides, ranks=1):
    """Return the plan's memory and the run's peaks, in bytes. This process must not have used the GPU yet.

    With several `ranks`, this process is rank 0, and torch's fake process group stands in for the others.
    """
    arguments = [str(config), *SETTINGS, *overrides]
    plan = json.loads(command("plan", *arguments, "--devices", ranks, "--json"))
    if ranks > 1:
        _fake_the_other_ranks(ranks)
    sizes = []

    class Sizes(flexbert.Callback):
        def after_step(self, run):
            sizes.append(run.metrics["trainer/device_train_microbatch_size"])

    flexbert.train(*arguments, callbacks=[Sizes()])
    return {
        "steps": len(sizes),
        "microbatch_sizes": sorted(set(sizes)),
        "planned": plan["memory"],
        "planned_tokens": plan["microbatch_tokens"],
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "total": torch.cuda.mem_get_info()[1],
    }


def measure_on(gpu, folder, config, overrides, ranks=1):
    """Run `measure` in a new process on one of `simulated_gpu.GPUS`. `folder` has had `write_inputs`."""
    arguments = [sys.executable, "-m", "tests.simulated_gpu.full_size", str(ranks), str(config), *overrides]
    environment = {**os.environ, **simulated_gpu.environment(gpu, shapes_only=True)}
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


def _fake_the_other_ranks(ranks):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class WithoutReduction(parallel.DistributedDataParallel):  # the fake all-reduce returns nothing, which DDP refuses
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.register_comm_hook(None, noop_hook)

    parallel.DistributedDataParallel = WithoutReduction
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[2], sys.argv[3:], int(sys.argv[1]))))
