"""What a checkpoint holds, as plain values."""

from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import Checkpoint, open_checkpoint
from flexbert.convert.read import from_checkpoint
from flexbert.data.order.phase import DataPhase
from flexbert.errors import UserError


def describe_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = open_checkpoint(path, verify=True)
    own, clock = checkpoint.flexbert_state, checkpoint.timestamp
    distinct = {tensor.data_ptr(): tensor.numel() for tensor in checkpoint.weights.values()}
    description = {
        "path": str(checkpoint.path),
        "written_by": f"flexbert, format {own['format_version']}" if own else "upstream",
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
    phase = DataPhase.from_dict(own["eras"][-1]).moved_to(checkpoint.step)
    sources = {
        name: {"cursor": cursor, "fingerprint": phase.fingerprints[name]} for name, cursor in phase.cursors.items()
    }
    position = {
        "run_position": phase.position,
        "next_batch_size": phase.batch_size_at(checkpoint.step + 1),
        "sources": sources,
    }
    return description | {"data_position": position, "config": own["config"]}


def _model_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint that cannot be used as it is can still be looked at."""
    try:
        return from_checkpoint(checkpoint).description()
    except UserError as error:
        return {"problem": str(error)}
