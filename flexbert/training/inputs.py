"""Opening what a run reads, and checking that it fits together. No other rank is needed for this."""

import logging
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

from flexbert.checkpoint.format import list_checkpoints, whole_checkpoints
from flexbert.checkpoint.start import should_resume
from flexbert.config.data import DEFAULT_SOURCE, ReadingOrder
from flexbert.config.run import RunConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.identity import check_same_tokenizer
from flexbert.data.provenance import check_sources
from flexbert.data.sources import Sources, open_sources
from flexbert.data.tokenizer import Tokenizer, fast_backend, portable_files
from flexbert.finetune.examples import Begun, open_examples
from flexbert.finetune.probes import Probe, open_probes
from flexbert.system.node import once_per_node
from flexbert.system.progress import phase
from flexbert.training.architecture import settle_architecture, settle_head
from flexbert.training.hf_bert import load_hf_config
from flexbert.training.pretrained import find_tokenizer, open_pretrained

log = logging.getLogger(__name__)


@dataclass
class Inputs:
    """The tokenizer, the data and the pretrained model."""

    tokenizer: Tokenizer
    train: Sources
    evaluation: Sources
    pretrained: StoredModel | None
    hf_config: Any = None
    probes: dict[str, Probe] = field(default_factory=dict)

    @cached_property
    def tokenizer_files(self) -> dict[str, str]:
        return portable_files(self.tokenizer) if self.tokenizer.is_fast else {}

    def check_tokenizer_of(self, stored: StoredModel, fix: str) -> None:
        if self.tokenizer.is_fast:
            check_same_tokenizer(stored.tokenizer_files, fast_backend(self.tokenizer), stored.origin, fix)


def open_inputs(config: RunConfig) -> Inputs:
    pretrained = open_pretrained(config)
    tokenizer = find_tokenizer(config, pretrained)
    with phase("Opening the data"):
        if config.task:
            examples, sets = open_examples(config.task, tokenizer, _as_begun(config))
            inputs = Inputs(tokenizer, {DEFAULT_SOURCE: examples}, sets, pretrained)
        else:
            train, *evaluation = (open_sources(loader, lambda: tokenizer) for loader in config.loaders_in_use)
            inputs = Inputs(tokenizer, train, evaluation[0] if evaluation else {}, pretrained)
            _check_corpora(config, inputs)
        inputs.probes = open_probes(config, tokenizer)

    if config.model.name == "hf_bert":
        inputs.hf_config = load_hf_config(config, tokenizer, pretrained)
    else:
        settle_architecture(config, tokenizer, pretrained)
    if config.task:
        choices = max(each.most_choices for each in (examples, *sets.values()))
        settle_head(config, inputs.hf_config, pretrained, choices, examples.target_scale())
        for each in (examples, *sets.values()):  # an example holds all its choices
            longest = config.task.max_seq_len * choices
            each.reading = ReadingOrder(max_seq_len=longest, shuffle=each is examples, shuffle_seed=config.seed)
    return inputs


def _check_corpora(config: RunConfig, inputs: Inputs) -> None:
    is_a_restart = bool(config.run_folder and should_resume(config) and list_checkpoints(config.run_folder))
    trained_on = {source.index.meta.fingerprint for source in inputs.train.values()}
    if seen := [source.origin for source in inputs.evaluation.values() if source.index.meta.fingerprint in trained_on]:
        log.warning(f"The run also trains on its evaluation data, {seen[0]}, so that loss is not a held-out one.")
    for loader, sources in zip(config.loaders_in_use, (inputs.train, inputs.evaluation), strict=False):
        if loader.dataset.check_tokenizer and inputs.tokenizer.is_fast:
            check = partial(check_sources, cast(Any, sources), inputs.tokenizer, loader.dataset, is_a_restart)
            once_per_node(["tokenizer of", loader.dataset.to_dict()], check)


def _as_begun(config: RunConfig) -> Begun | None:
    folder = config.run_folder if should_resume(config) else None
    newest = folder and next(whole_checkpoints(folder, verify=False), None)
    if not (newest and (own := newest.flexbert_state) and (task := own["config"]["task"])):
        return None
    return Begun(task["kind"], task["label_names"], own["eras"][-1]["fingerprints"][DEFAULT_SOURCE])
