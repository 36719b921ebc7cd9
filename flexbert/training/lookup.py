"""Look up the documents of any step, for `flexbert batch`."""

from typing import Any

from flexbert.checkpoint.format import Checkpoint
from flexbert.checkpoint.history import data_history
from flexbert.checkpoint.rescue import find_unseen
from flexbert.checkpoint.start import choose_start
from flexbert.config.run import RunConfig
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import Plan
from flexbert.data.sources import Sources, open_sources
from flexbert.errors import UserError
from flexbert.training.pretrained import find_tokenizer, open_pretrained


def describe_step(config: RunConfig, step: int, world_size: int, expected: Checkpoint | None = None) -> dict[str, Any]:
    """Return a step's batch digest, token count and documents. A past step uses its checkpoint's data settings.

    `expected` is as in `choose_start`.
    """
    if config.task:
        raise UserError("This config fine-tunes, and `flexbert batch` shows the documents of pretraining.")
    sources = open_sources(config.train_loader, lambda: find_tokenizer(*open_pretrained(config, expected)))
    start = choose_start(config, resume=True, verify=False, expected=expected)
    if start.continued and step <= start.step:
        phases = start.continued.saved.run.phases if start.continued.saved else []
        unseen = next((find_unseen(config, start.continued, phase) for phase in phases if phase.rest), None)
    else:
        phases, unseen = data_history(config, sources, start, world_size)
    phase = next((phase for phase in reversed(phases) if phase.steps_before < step), None)
    if phase is None:
        raise UserError(f"Step {step} was trained by upstream, which keeps no record of its batches.")

    plan = Plan(_sources_of(phase, sources, step), phase, unseen)
    samples = plan.samples(step)
    fields = ["index", *(["piece"] if phase.order.cut.split else []), "epoch", "length"]
    documents = [
        {"source": plan.names[source], **dict(zip(fields, values, strict=True))}
        for source, *values in samples[["source", *fields]].tolist()
    ]
    return {
        "step": step,
        "batch_digest": plan.digest(samples),
        "tokens": int(samples["length"].sum()),
        "documents": documents,
    }


def _sources_of(phase: DataPhase, sources: Sources, step: int) -> Sources:
    """Return the sources that a data phase read, or raise if one has changed since. `step` is for the message."""
    names = {name for _, weights in phase.shares for name in weights}
    for name in sorted(names):
        if name not in sources or sources[name].index.meta.fingerprint != phase.fingerprints[name]:
            raise UserError(
                f"Step {step} was trained on other data for the source '{name}'. Use the config of that time."
            )
    return {name: sources[name] for name in names}
