"""Finding the GPUs that nobody else is using."""

import logging
import os
import subprocess

from flexbert.errors import UserError

log = logging.getLogger(__name__)

_BUSY_MEGABYTES = 1000


def free_gpus() -> list[str]:
    """Those that this process may use, and on which nothing else holds memory."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        cards = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    except (OSError, subprocess.CalledProcessError):
        log.info("There is no GPU, so the runs take turns on the CPU.")
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    allowed = [card for card in cards if visible is None or set(card[:2]) & set(visible.split(","))]
    free = [uuid for _, uuid, used in allowed if not used.isdigit() or int(used) < _BUSY_MEGABYTES]
    if allowed and not free:
        raise UserError("Every GPU is in use. Wait for one, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
    return free
