"""Resume from an upstream checkpoint, which holds no data position, without repeating the documents it has seen."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from flexbert.checkpoint.format import Checkpoint
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.run import RunConfig
from flexbert.data.hashing import digest_of
from flexbert.data.order.line import Line
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.order.upstream_order import UpstreamRun, used_documents
from flexbert.data.sources import Sources
from flexbert.errors import UserError
from flexbert.system.files import atomic_write, cache_folder, writing
from flexbert.system.locks import locked
from flexbert.system.progress import phase

log = logging.getLogger(__name__)


def rescue(
    config: RunConfig, sources: Sources, checkpoint: Checkpoint, wanted: DataPhase
) -> tuple[DataPhase, UnseenDocuments]:
    """Work out which documents upstream had yet to use in its epoch. Return a data phase that starts with them."""
    if config.train_loader.dataset.streaming or list(sources) != [DEFAULT_SOURCE] or wanted.order.epoch_limit:
        raise UserError(
            f"{checkpoint.path} holds no data position, and upstream's order cannot be worked out with streaming: "
            "true, streams or train_subset_num_batches. Set reset_data: true to go on with the weights, optimizer "
            "and clock, and the data in a new order."
        )
    clock = checkpoint.timestamp
    world_size, microbatch_size = upstream_layout(checkpoint)
    device_batch_size = max(1, config.global_train_batch_size // world_size)
    run = UpstreamRun(
        order=wanted.order,
        epoch=clock["epoch"],
        samples=clock["sample_in_epoch"],
        tokens=clock["token_in_epoch"],
        world_size=world_size,
        microbatch_size=min(microbatch_size, device_batch_size),
        device_batch_size=device_batch_size,
        counts_padding=config.count_padding_tokens,
    )
    index = sources[DEFAULT_SOURCE].index
    folder = _folder_for_unseen(config)
    path = folder / f"upstream-epoch-{digest_of([asdict(run), index.meta.fingerprint])}.rest"
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".rest.lock"):  # one rank works it out
            if not path.exists():
                with phase("Working out which documents upstream had used"):
                    used, doubt = used_documents(run, index)
                    facts = {"epoch": run.epoch, "used": int(used.sum()), "doubt": doubt}
                    UnseenDocuments.write(path, index, wanted.order.cut, used, facts)

    unseen = UnseenDocuments.open(path)
    log.info(
        "Upstream had used {used:,} of the {documents:,} documents in epoch {epoch}, if this config's data and "
        "shuffle_seed are the ones that it had. The rest come first. The uncertainty: up to about {doubt:,} "
        "documents are repeated, and as many missed.".format(**unseen.header)
    )
    cursor = Line(DEFAULT_SOURCE, index, wanted.order, unseen).start_of(unseen.epoch)
    return replace(wanted, cursors={DEFAULT_SOURCE: cursor}, rest={"name": path.name, "epoch": unseen.epoch}), unseen


def upstream_layout(checkpoint: Checkpoint) -> tuple[int, int]:
    """Return the number of ranks and the microbatch size that an upstream checkpoint was trained with."""
    metadata = checkpoint.state.get("metadata", {})
    if "world_size" not in metadata:
        raise UserError(f"{checkpoint.path} does not say how many ranks wrote it. Set reset_data: true.")
    return metadata["world_size"], int(metadata["device_train_microbatch_size"])


def find_unseen(config: RunConfig, checkpoint: Checkpoint, data_phase: DataPhase) -> UnseenDocuments | None:
    """Open the file that lists the documents an upstream run had not used, if `data_phase` names one that exists.

    If the file is only beside the checkpoint, it is copied to this run's folder.
    """
    if not data_phase.rest:
        return None
    own = _folder_for_unseen(config) / data_phase.rest["name"]
    beside = checkpoint.path.parent / data_phase.rest["name"]
    if beside.exists() and not own.exists() and own.parent.is_dir():
        with beside.open("rb") as original, atomic_write(own) as copy:
            shutil.copyfileobj(original, copy)
    return next((UnseenDocuments.open(path) for path in (own, beside) if path.exists()), None)


def _folder_for_unseen(config: RunConfig) -> Path:
    """Return where the list of documents that upstream had not used is kept: the run's folder, or the cache."""
    return config.run_folder or cache_folder() / "rescues"
