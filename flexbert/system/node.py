"""What the ranks of one node share, and what they keep apart. None of it needs them to be connected."""

import hashlib
import json
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flexbert.system.files import suppress_missing, write_json
from flexbert.system.locks import Holder, locked

_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")


def this_launch() -> list[str | None]:
    """Return the rendezvous and Slurm variables that identify this launch. A later one may have the same values."""
    return [os.environ.get(name) for name in _LAUNCH_VARIABLES]


def once_per_node(key: object, work: Callable[[], Any]) -> Any:
    """Return `work()`, which only the node's first rank to ask for `key` calls. Key and result must be JSON values."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        return work()
    path = _node_folder() / hashlib.blake2b(json.dumps([this_launch(), key]).encode(), digest_size=8).hexdigest()
    rank = os.environ.get("LOCAL_RANK")
    with locked(path):
        shared = None
        with suppress_missing(), suppress(ValueError):
            shared = json.loads(path.read_bytes())
        # A result is stale if it is from an earlier job, or if this rank has had it and is asking again.
        if not shared or rank in shared["ranks"] or not Holder(**shared["worker"]).is_alive():
            shared = {"result": work(), "worker": asdict(Holder.this_process()), "ranks": []}
        shared["ranks"].append(rank)
        if len(shared["ranks"]) < int(os.environ["LOCAL_WORLD_SIZE"]):
            write_json(path, shared, durable=False)
        else:
            path.unlink()
        return shared["result"]


def keep_compiler_caches_apart() -> None:
    """Give each rank its own Triton and Inductor caches. In a shared one, ranks replace each other's files."""
    default = os.path.join(tempfile.gettempdir(), "torchinductor_")  # importing its compiler sets the variables
    for variable, name in (("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor")):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get(variable, default).startswith(default):
            os.environ[variable] = str(_node_folder() / f"{name}{os.environ.get('LOCAL_RANK', 0)}")


def _node_folder() -> Path:
    """Return this node's scratch folder. Its name has the host's, since some clusters share even TMPDIR."""
    folder = Path(tempfile.gettempdir()) / f"flexbert-{os.getuid()}-{socket.gethostname()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
