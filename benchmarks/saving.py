"""How long a save of ModernBERT-base holds the step. Usage: python -m benchmarks.saving [FOLDER]"""

import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import flexbert
from benchmarks.common import VOCABULARY, web_lengths, write_corpus
from flexbert.system.files import atomic_write
from flexbert.training.trainer import Trainer
from tests.support.corpus import write_tokenizer
from tests.support.project import ROOT

SAVES, INTERVAL = 4, 3
SETTINGS = [
    *("tokenizer_name=tokenizer", "data_local=data", "max_seq_len=16", "device=cpu", "precision=fp32"),
    *("global_train_batch_size=1", "device_train_microbatch_size=1", "train_loader.batch_size_warmup_tokens=null"),
    *("train_loader.batch_size_warmup_global_min_size=null", "eval_interval=0", "spike_guard.action=warn"),
    *(
        f"max_duration={INTERVAL * SAVES}ba",
        "scheduler.t_warmup=0ba",
        f"save_interval={INTERVAL}ba",
        "save_num_checkpoints_to_keep=1",
    ),
]


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def save_by_torch_alone(trainer):
    """The least that a blocking save can do: it makes no copy."""
    with atomic_write(Path("plain.pt")) as file:
        torch.save([trainer.run.model.state_dict(), trainer.state.optimizer.state_dict()], file)


def main():
    logging.basicConfig(level=logging.WARNING)
    write_tokenizer(Path("tokenizer"), VOCABULARY)
    write_corpus(Path("data/train"), web_lengths(100))
    save, times = Trainer.save, []

    def timed_save(trainer):
        held, rest = seconds(lambda: save(trainer)), seconds(trainer.finish_saving)
        times.append((held, held + rest, seconds(lambda: save_by_torch_alone(trainer))))

    Trainer.save = timed_save
    flexbert.train(ROOT / "yamls/modernbert/base-pretrain.yaml", *SETTINGS)
    print(f"A checkpoint has {Path('plain.pt').stat().st_size / 1e9:.2f} GB. In wall time:")
    for name, chosen in (("the first save", times[:1]), ("later saves", times[1:])):
        held, whole, plain = map(statistics.median, zip(*chosen, strict=True))
        print(
            f"{name}: the step is held {held:.2f} s of {whole:.2f} s ({held / whole:.0%}); "
            f"torch.save and fsync alone take {plain:.2f} s ({held / plain:.0%})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        os.chdir(name)
        main()
