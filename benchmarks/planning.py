"""`flexbert plan` against the runs that it plans: steps, tokens, and a CPU's peak memory."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from subprocess import DEVNULL

from benchmarks.common import VOCABULARY, web_lengths, write_corpus
from flexbert.watch.metrics_file import read_backwards
from tests.support.corpus import write_tokenizer
from tests.support.project import BIN, ROOT

SHARED = ["model.tokenizer_name=tokenizer", "eval_interval=0", "device=cpu", "train_loader.num_workers=0"]
SMALL = [ROOT / "yamls/small.yaml", f"model.model_config.vocab_size={VOCABULARY}"]
BASE = [ROOT / "yamls/modernbert/base-pretrain.yaml", "data_local=data", "scheduler.t_warmup=0ba"]
BASE += ["train_loader.batch_size_warmup_tokens=null", "train_loader.batch_size_warmup_global_min_size=null"]
BASE += ["global_train_batch_size=2", "device_train_microbatch_size=2", "max_seq_len=512", "max_duration=2500tok"]
CASES = {
    "small": [*SMALL, "max_duration=20000tok"],
    "small, 8 x 1,024 tokens": [*SMALL, "max_seq_len=1024", "global_train_batch_size=8", "max_duration=3ba"],
    "base, 2 x 512 tokens": BASE,
    "base, recomputed": [*BASE, "model.gradient_checkpointing=true"],
}


def main():
    write_tokenizer(Path("tokenizer"), VOCABULARY)
    write_corpus(Path("data/train"), web_lengths(2000))
    for name, settings in CASES.items():
        with tempfile.TemporaryDirectory(dir=".") as run:
            arguments = [*map(str, settings), *SHARED, f"save_folder={run}"]
            plan = json.loads(subprocess.check_output([BIN / "flexbert", "plan", *arguments, "--json"], stderr=DEVNULL))
            job = subprocess.Popen([BIN / "flexbert", "train", *arguments], stderr=DEVNULL)
            _, status, usage = os.wait4(job.pid, 0)
            last, peak = next(read_backwards(Path(run))), usage.ru_maxrss * 1024
        assert not status and (plan["steps"], plan["tokens"]) == (last["step"], last["tokens"])
        planned = plan["memory"]["total"]
        print(f"{name}: {planned / 1e9:.2f} GB planned, {peak / 1e9:.2f} GB measured ({planned / peak - 1:+.0%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
