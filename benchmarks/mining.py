"""Training an embedder on Banking77 with mined negatives, beside training it without.

Usage: python -m benchmarks.mining FOLDER, where FOLDER has train.csv and test.csv. A pair is two training questions
with one intent. A test question's relevant documents are the training questions with its intent.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd

import flexbert
from tests.support.project import command

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PER_INTENT, QUERIES_PER_INTENT, NEGATIVES = 12, 6, 2


def write_data(data, folder):
    train = pd.read_csv(data / "train.csv").groupby("category").sample(PER_INTENT, random_state=0)
    test = pd.read_csv(data / "test.csv").groupby("category").sample(QUERIES_PER_INTENT, random_state=0)
    pairs = [
        {"query": query, "positive": positive}
        for texts in train.groupby("category").text.agg(list)
        for query, positive in zip(texts, [*texts[1:], texts[0]], strict=True)
    ]
    pd.DataFrame(pairs).to_json(folder / "pairs.jsonl", orient="records", lines=True)
    (folder / "beir/qrels").mkdir(parents=True)
    for name, table in (("corpus", train), ("queries", test)):
        table["_id"] = [f"{name[0]}{number}" for number in range(len(table))]
        table[["_id", "text"]].to_json(folder / f"beir/{name}.jsonl", orient="records", lines=True)
    judged = test.merge(train, on="category")[["_id_x", "_id_y"]].assign(score=1)
    judged.to_csv(folder / "beir/qrels/test.tsv", sep="\t", index=False, header=["query-id", "corpus-id", "score"])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(Path(sys.argv[1]), folder)
        before = json.loads(command("evaluate", MODEL, "--test", folder / "beir", "--json"))
        print(f"Before training: nDCG@10 {before['ndcg@10']:.4f}", flush=True)
        command("mine", MODEL, folder / "pairs.jsonl", "--negatives", NEGATIVES, "--out", folder / "mined.jsonl")
        for train in ("pairs", "mined"):
            out = folder / train  # one epoch, so the test set picks no checkpoint
            flexbert.finetune(
                MODEL, folder / f"{train}.jsonl", folder / "beir", out=out, kind="embedding", epochs=1, seed=1
            )
            print(f"On {train}: nDCG@10 {json.loads((out / 'metrics.json').read_text())['ndcg@10']:.4f}", flush=True)


if __name__ == "__main__":
    main()
