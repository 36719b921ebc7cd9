"""`flexbert demo`: the whole pipeline on a CPU, with Python's standard library as the corpus."""

import json
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from flexbert.config.prepare import PrepareConfig, TextInputs
from flexbert.data.prepare.job import Job
from flexbert.data.prepare.vocabulary import TextSample, train_tokenizer
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import write_files
from flexbert.system.processes import usable_cores
from flexbert.watch.metrics_file import read_backwards

CONFIG_NAME = "demo.yaml"
PROMPTS = ["def __init__([MASK], name):", "for item [MASK] items:", "if value is not [MASK]:"]


def run_demo(out: Path, steps: int) -> None:
    """Prepare data in `out`, train for `steps` with a kill halfway, check that the resume is exact, and fill masks."""
    template = (files("flexbert") / "templates" / "small.yaml").read_text()
    config = f"# Written by `flexbert demo`, which replaces this folder's data and run when it runs again.\n{template}"
    is_a_demo = (out / CONFIG_NAME).is_file() and (out / CONFIG_NAME).read_text(errors="replace") == config
    if any(out.glob("*")) and not is_a_demo:
        raise UserError(f"{out} holds other files, or a demo that was changed. Choose an empty folder with --out.")
    for name in ("tokenizer", "data", "run"):
        shutil.rmtree(out / name, ignore_errors=True)
    write_files(out, {CONFIG_NAME: config})

    _print_heading("Making a corpus, a tokenizer and training data")
    corpus = out / "corpus.jsonl"
    write_files(out, {corpus.name: "".join(json.dumps({"text": text}) + "\n" for text in _library_passages())})
    train_tokenizer(TextSample(TextInputs(inputs=[str(corpus)]), 10**8), out / "tokenizer", vocab_size=2048)
    tokenizer = load_tokenizer(str(out / "tokenizer"))
    settings = PrepareConfig(
        inputs=[str(corpus)], tokenizer=str(out / "tokenizer"), out=str(out / "data"), max_seq_len=128
    )
    Job(settings, tokenizer).run(usable_cores())

    overrides = [f"max_duration={steps}ba", f"save_interval={steps // 5}ba"]
    command = [sys.executable, "-m", "flexbert.main", CONFIG_NAME, *overrides]
    _print_heading("Training, until a kill -9 halfway")
    with subprocess.Popen(command, cwd=out) as run:
        while next(read_backwards(out / "run"), {"step": 0})["step"] < steps // 2:
            if run.poll() is not None:
                raise FlexBertError("The demo's run ended early; its log is above.")
            time.sleep(0.02)
        run.kill()
    before = _read_losses_by_step(out / "run")

    _print_heading(f"Killed at step {max(before)}. The same command again")
    if code := subprocess.run(command, cwd=out).returncode:
        raise FlexBertError(f"The demo's run ended with exit code {code}; its log is above.")
    after = _read_losses_by_step(out / "run")
    if any(after[step] != before[step] for step in before):
        raise FlexBertError("The steps that were trained twice gave other losses the second time.")
    last = max(before)
    _print_heading(
        f"The resume was exact: step {last} had the loss {before[last]!r} before the kill, and {after[last]!r} after"
    )
    _print_heading("The model's guesses")
    _fill_masks(out)


def _print_heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def _library_passages() -> Iterator[str]:
    """Yield the paragraphs of over 100 characters in Python's top-level standard library files, each as one line."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for passage in path.read_text("utf-8", "replace").split("\n\n"):
            if len(passage) > 100:
                yield " ".join(passage.split())


def _read_losses_by_step(run: Path) -> dict[int, float]:
    return {record["step"]: record["loss"] for record in read_backwards(run)}


def _fill_masks(out: Path) -> None:
    """Print the trained model's three best guesses for the mask in each of `PROMPTS`."""
    from flexbert.tasks.load import load_model

    model = load_model(out / "run")
    tokenizer = load_tokenizer(str(out / "tokenizer"))
    for prompt in PROMPTS:
        input_ids = tokenizer(prompt, return_tensors="pt").input_ids
        guesses = model(input_ids).logits[input_ids == tokenizer.mask_token_id][0].topk(3).indices
        print(f"{prompt:32}", *(repr(tokenizer.decode([guess]).strip()) for guess in guesses.tolist()))
