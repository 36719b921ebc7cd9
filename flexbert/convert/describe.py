"""Describe a checkpoint, for `flexbert inspect`."""

from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import Checkpoint, open_checkpoint
from flexbert.convert.read import from_checkpoint
from flexbert.errors import UserError
from flexbert.redact import redact


def describe_checkpoint(path: Path) -> dict[str, Any]:
    """Verify a checkpoint, and return its counters, size, data position and config, with secrets redacted."""
    checkpoint = open_checkpoint(path, verify=True)
    own, clock = checkpoint.saved, checkpoint.timestamp
    distinct = {tensor.data_ptr(): tensor.numel() for tensor in checkpoint.weights.values()}
    description = {
        "path": str(checkpoint.path),
        "written_by": f"flexbert, format {checkpoint.state['flexbert']['format_version']}" if own else "upstream",
        "run_name": checkpoint.state.get("run_name"),
        "step": clock["batch"],
        "tokens": clock["token"],
        "samples": clock["sample"],
        "epoch": clock["epoch"],
        "parameters": sum(distinct.values()),
        "world_size": checkpoint.state.get("metadata", {}).get("world_size"),
    }
    if not own:
        return description | {"data_position": None, "config": {"model": _model_of(checkpoint)}}
    phase = own.run.phases[-1].moved_to(checkpoint.step)
    sources = {
        name: {"cursor": cursor, "fingerprint": phase.fingerprints[name]} for name, cursor in phase.cursors.items()
    }
    position = {
        "run_position": phase.position,
        "next_batch_size": phase.batch_size_at(checkpoint.step + 1),
        "sources": sources,
    }
    return description | {"data_position": position, "config": redact(own.run.config)}


def _model_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Describe the model in an upstream checkpoint, or the reason why it cannot be used."""
    try:
        return from_checkpoint(checkpoint).description()
    except UserError as error:
        return {"problem": str(error)}
