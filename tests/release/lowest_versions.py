"""A tour that uses each dependency once. `make test-lowest` runs it on the lowest versions that we allow."""

import gzip
import json
from pathlib import Path

import datasets
import mlflow
import peft  # noqa: F401
import pyarrow.parquet
import typer.main

import flexbert
from flexbert import cli
from tests.support.project import command


def test_every_command_has_help():
    for name in typer.main.get_command(cli.app).commands:
        assert "Usage" in command(name, "--help")


def test_prepare_reads_parquet_a_saved_dataset_and_a_compressed_file(project):
    rows = {"text": ["w5 w6", "w7 w8"]}
    pyarrow.parquet.write_table(pyarrow.table(rows), "a.parquet")
    datasets.Dataset.from_dict(rows).save_to_disk("saved")
    Path("b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "w9"}).encode()))
    assert "5 documents" in command(
        "prepare", "a.parquet", "saved", "b.jsonl.gz", "--tokenizer=tokenizer", "--out=made"
    )


def test_a_run_reaches_every_tracker_resumes_and_is_reported_and_exported(project, caplog):
    uri = f"sqlite:///{project.folder}/mlflow.db"
    loggers = f"loggers={{wandb: {{}}, tensorboard: {{}}, mlflow: {{tracking_uri: '{uri}'}}}}"
    for steps in (2, 4):
        flexbert.train("config.yaml", loggers, f"max_duration={steps}ba", "train_loader.num_workers=0")
    assert not [record for record in caplog.records if "failed" in record.getMessage()]
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("flexbert").experiment_id])
    assert len(client.get_metric_history(run.info.run_id, "loss")) == 4
    assert list(Path("run/tensorboard").iterdir()) and list(Path("wandb").glob("offline-run-*"))
    assert command("status", "run").startswith("finished")
    assert Path(command("report", "run").strip()).stat().st_size
    assert "within" in command("export", "run", "exported")
