"""The whole `flexbert embed` command beside sentence-transformers, transformers' pipeline and onnxruntime.

Usage: python -m benchmarks.embedding XQUAD_JSON [--passages 48] [--systems a,b]. Each system is a new process on one
thread, which reads JSON Lines and writes .npy. Times are CPU seconds: of the process, and of its embedding alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "nomic-ai/modernbert-embed-base"
PROMPTS = {"passages": "search_document: ", "questions": "search_query: "}
BATCH = 32  # sentence-transformers' default


def by_flexbert(model, source, prompt, out):
    from flexbert import cli
    from flexbert.inference.job import Job

    started, run = [], Job.run
    Job.run = lambda *arguments: started.append(time.process_time()) or run(*arguments)
    cli.app(["embed", model, source, "--prompt", prompt, "--out", out], standalone_mode=False)
    return started[0]


def by_sentence_transformers(model, source, prompt, out):
    from sentence_transformers import SentenceTransformer

    embedder, started = SentenceTransformer(model, device="cpu"), time.process_time()
    np.save(out, embedder.encode(texts_in(source, prompt), batch_size=BATCH))
    return started


def by_pipeline(model, source, prompt, out):
    """At its default, a text at a time, which has no padding."""
    from transformers import pipeline

    pipe, started = pipeline("feature-extraction", model, device="cpu"), time.process_time()
    np.save(out, [each[0].mean(0).numpy() for each in pipe(texts_in(source, prompt), return_tensors=True)])
    return started


def by_onnxruntime(model, source, prompt, out, graph="model.onnx"):
    """In sorted batches of 8, which pad little."""
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{model}/onnx/{graph}", options)
    tokenizer, started = Tokenizer.from_file(f"{model}/tokenizer.json"), time.process_time()
    sequences, vectors = [each.ids for each in tokenizer.encode_batch(texts_in(source, prompt))], {}
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    for start in range(0, len(order), 8):
        numbers = order[start : start + 8]
        lengths = np.array([len(sequences[number]) for number in numbers])
        mask = np.arange(lengths[0]) < lengths[:, None]
        input_ids = np.zeros(mask.shape, np.int64)
        input_ids[mask] = np.concatenate([sequences[number] for number in numbers])
        (hidden,) = session.run(None, {"input_ids": input_ids, "attention_mask": mask.astype(np.int64)})
        vectors |= zip(numbers, (hidden * mask[..., None]).sum(1), strict=True)
    np.save(out, [vectors[number] for number in range(len(order))])
    return started


SYSTEMS = {
    "flexbert": by_flexbert,
    "sentence-transformers": by_sentence_transformers,
    "pipeline": by_pipeline,
    "onnxruntime": by_onnxruntime,
    "onnxruntime-int8": lambda *arguments: by_onnxruntime(*arguments, graph="model_int8.onnx"),
}


def texts_in(source, prompt):
    return [prompt + json.loads(line)["text"] for line in Path(source).read_text().splitlines()]


def matmul_rate():
    """Return the best FLOP/s of either of torch's libraries, on a large square matmul, by CPU time."""
    import torch

    from flexbert.kernels import cpu

    square, best = torch.randn(1536, 1536), 0.0
    for multiply in [torch.nn.functional.linear, cpu.matmul] * 8:
        started = time.process_time()
        multiply(square, square)
        best = max(best, 2 * 1536**3 / (time.process_time() - started))
    return best


def measure(system, model, source, prompt, out):
    """Return the CPU seconds of a new process, and of its embedding alone."""
    arguments = [sys.executable, "-m", "benchmarks.embedding", "--one", system, model, source, prompt, out]
    before = os.times()
    printed = subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4]), float(printed.split()[-1])


def main():
    from huggingface_hub import snapshot_download

    from flexbert.convert.read import read_model
    from flexbert.data.tokenizer import load_tokenizer
    from flexbert.model.flops import training_flops

    parser = argparse.ArgumentParser()
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--passages", type=int, default=48)
    parser.add_argument("--systems", default=",".join(SYSTEMS))
    parser.add_argument(
        "--onnx", help="The model, as `flexbert export --format onnx --int8` wrote it, to save that step."
    )
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}

    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    articles = json.loads(options.xquad.read_text())["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]][: options.passages]
    asked = [(number, each["question"]) for number, own in enumerate(paragraphs) for each in own["qas"][:4]]
    texts = {"passages": [each["context"] for each in paragraphs], "questions": [text for _, text in asked]}
    tokenizer, config = load_tokenizer(model), read_model(model).config
    with tempfile.TemporaryDirectory() as folder:
        onnx = options.onnx or f"{folder}/onnx"
        if "onnx" in options.systems and not options.onnx:
            subprocess.run(
                [sys.executable, "-m", "flexbert.cli", "export", model, onnx, "--format", "onnx", "--int8"], check=True
            )
        for system in options.systems.split(","):
            vectors = {}
            for name, prompt in PROMPTS.items():
                source, out = Path(folder) / f"{name}.jsonl", Path(folder) / f"{system}-{name}.npy"
                source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[name]))
                lengths = np.array([len(ids) for ids in tokenizer(texts_in(source, prompt))["input_ids"]])
                whole, alone = measure(system, onnx if "onnx" in system else model, source, prompt, out)
                flops, rate = sum(training_flops(config, lengths, 0).values()) / 3, matmul_rate()
                print(
                    f"{system}, {len(lengths)} {name} of {lengths.mean():.0f} tokens: {whole:.1f} s in all; "
                    f"{lengths.sum() / alone:,.0f} tokens/s once loaded, "
                    f"{flops / alone / rate:.0%} of {rate / 1e9:.0f} GFLOP/s",
                    flush=True,
                )
                vectors[name] = np.load(out) / np.linalg.norm(np.load(out), axis=1, keepdims=True)
            scores = vectors["questions"] @ vectors["passages"].T
            ranks = (scores > scores[range(len(asked)), [number for number, _ in asked]][:, None]).sum(1)
            print(f"{system}: nDCG@10 {np.where(ranks < 10, 1 / np.log2(ranks + 2), 0).mean():.4f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        loaded = SYSTEMS[sys.argv[2]](*sys.argv[3:])
        print(time.process_time() - loaded)
    else:
        main()
