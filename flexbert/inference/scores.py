"""Score finished models without training them: on a labelled set, on held-out text, and by the probes."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert import registry
from flexbert.config.load import read_yaml, resolve
from flexbert.config.prepare import TextInputs
from flexbert.config.section import parse
from flexbert.config.task import ProbeConfig
from flexbert.convert.baseline import config_of, position_limit
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, StepBatch
from flexbert.data.collate import Documents, stream_layout
from flexbert.data.hashing import digest_of, draw, key_of
from flexbert.data.prepare.texts import in_batches, read_texts
from flexbert.data.records import find_inputs
from flexbert.data.tokenizer import fast_backend
from flexbert.errors import UserError
from flexbert.inference.predict import Predictor
from flexbert.inference.runner import Compute, Runner, open_model, pack_by_tokens
from flexbert.system.progress import phase
from flexbert.tasks.build import keys_of_model
from flexbert.tasks.causal_lm import LanguageModeling
from flexbert.tasks.load import build_model
from flexbert.tasks.probes import LinearProbe, RetrievalProbe, microbatch_features
from flexbert.tasks.task import MetricSums, Task

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 18
_SHORTEST_BUCKET = 128
_USUAL_MASK_RATE = 0.15
_LANGUAGE_MODEL_KEYS = {"text_unit", "mask_rate"}


@dataclass(frozen=True)
class HeldOutText:
    """The text that language models are scored on.

    Args:
        inputs: Its files, and how to read them.
        max_seq_len: Where documents are cut.
        mask_rate: The share of tokens that an encoder predicts.
    """

    inputs: TextInputs
    max_seq_len: int
    mask_rate: float


def score_models(
    names: Sequence[str], files: list[str], probes: Path | None, reading: Mapping[str, Any], compute: Compute
) -> list[dict[str, Any]]:
    """Return each model's scores: a fine-tuned one's by its task, and a language model's by predicting tokens.

    Args:
        names: The models.
        files: The test set, or none to run only the probes.
        probes: A YAML file with a `probes` section, such as a training config.
        reading: The flags that say how to read the files.
        compute: How to run the models.
    """
    probe_configs = _read_probes(probes) if probes else {}
    longest = reading.get("max_seq_len")
    if files and len(names) > 1 and not longest:  # so that all language models see the same tokens
        limits = [longest_input(stored) for stored in map(read_model, names) if is_language_model(stored, files)]
        longest = min(limits, default=None)
    all_scores = []
    for name in names:
        stored, scores = read_model(name), dict[str, Any]()
        predicts_tokens = is_language_model(stored, files)
        if files and not predicts_tokens:
            _refuse_flags(reading.keys() & _LANGUAGE_MODEL_KEYS, f"{name} is not a language model")
            scores |= Predictor(stored, files, reading, compute).score()
        if probe_configs or predicts_tokens:
            model = PretrainedModel(stored, compute)
            if files and predicts_tokens:
                scores |= model.score_text(_held_out_text(files, reading, longest or longest_input(stored), name))
            if probe_configs:
                scores["probes"] = model.score_probes(probe_configs)
        all_scores.append(scores)
    digests = {scores["targets_digest"] for scores in all_scores if "targets_digest" in scores}
    if len(digests) > 1:
        log.warning(
            "These models differ in their tokenizers or objectives, so they predict different tokens: their losses "
            "and accuracies cannot be compared. Compare them by --probes, or by fine-tuning."
        )
    return all_scores


def _read_probes(path: Path) -> dict[str, ProbeConfig]:
    """Return the config of each probe in a YAML file's `probes` section, by name."""
    sections = resolve(read_yaml(path), path).get("probes")
    if not sections or not isinstance(sections, dict):
        raise UserError(f"{path} has no `probes`. Add that section, as a training config has it.")
    return {name: parse(ProbeConfig, keys, f"{path}, probes.{name}") for name, keys in sections.items()}


def _held_out_text(files: list[str], reading: Mapping[str, Any], max_seq_len: int, name: str) -> HeldOutText:
    """Build a language model's test set from the `reading` flags. Raise for flags that are for fine-tuned models."""
    keys = {key: value for key, value in reading.items() if key not in ("max_seq_len", "mask_rate")}
    _refuse_flags(keys.keys() - TextInputs.model_fields.keys(), f"{name} is not a fine-tuned model")
    inputs = parse(TextInputs, {**keys, "inputs": files}, "The text")
    return HeldOutText(inputs, max_seq_len, reading.get("mask_rate", _USUAL_MASK_RATE))


def _refuse_flags(keys: Collection[str], reason: str) -> None:
    """Raise if there are any `keys`, saying that their flag does not apply for this `reason`."""
    if keys:
        raise UserError(f"{reason}, so --{min(keys).replace('_', '-')} does not apply. Remove it.")


def is_language_model(stored: StoredModel, files: Sequence[str] = ()) -> bool:
    """Return whether the model's head predicts tokens, and no other task claims it for these files."""
    task = registry.entries("task").get(stored.task)
    return isinstance(task, type) and issubclass(task, LanguageModeling) and not keys_of_model(stored, files)


def longest_input(stored: StoredModel) -> int:
    """Return the most tokens that the model's config says it takes."""
    return position_limit(config_of(stored)) if stored.hf_config else stored.architecture.max_position_embeddings


class PretrainedModel:
    """A pretrained model on its device, with the task that trained it."""

    def __init__(self, stored: StoredModel, compute: Compute) -> None:
        if stored.config:  # with label smoothing, the loss would not be the cross-entropy
            plain_loss = stored.config.loss_kwargs.replace(label_smoothing=0.0)
            stored = replace(stored, config=stored.config.replace(loss_kwargs=plain_loss))
        opened, model = open_model(stored), build_model(stored)
        self.stored, self.tokenizer = stored, opened.tokenizer
        head = getattr(model, "stored_name", stored.task)  # a run may have turned from causal to masked
        self.task: Any = registry.build("task", head, {}) if is_language_model(stored) else Task()
        self.task.tokenizer = opened.tokenizer
        self.runner = Runner(opened, model, self.task, compute)

    def score_text(self, text: HeldOutText) -> dict[str, Any]:
        """Return the `loss` and accuracy on the text, overall and `by_length`.

        The masks depend only on a document's number and its tokens. Two models' losses can be compared if their
        `targets_digest` is the same, which hashes the objective and the tokens.
        """
        if self.stored.hf_config and text.max_seq_len > longest_input(self.stored):
            raise UserError(f"{self.stored.origin} takes {longest_input(self.stored)} tokens. Lower --max-seq-len.")
        sums, documents, digest = (
            defaultdict[int, MetricSums](MetricSums),
            defaultdict[int, int](int),
            type(self.task).__name__,
        )
        with phase(f"Scoring {self.stored.origin}", unit="documents") as progress:
            for numbers, sequences in self._tokenize_in_batches(text):
                lengths = np.array([len(ids) for ids in sequences])
                digest = digest_of([digest, zlib.crc32(np.concatenate(sequences).tobytes())])
                buckets = np.maximum(_SHORTEST_BUCKET, 2 ** np.ceil(np.log2(lengths))).clip(max=text.max_seq_len)
                for bucket in np.unique(buckets).astype(int).tolist():
                    members = np.flatnonzero(buckets == bucket)
                    documents[bucket] += len(members)
                    for group in pack_by_tokens(lengths[members], self.runner.microbatch_tokens):
                        chosen = members[group]
                        arrays = self._masked(numbers[chosen], [sequences[each] for each in chosen], text.mask_rate)
                        batch = StepBatch.single(arrays)
                        if batch.targets:
                            sums[bucket].add(batch, self.runner(batch, self.task.loss))
                        progress.advance(len(group))
        if not sums:
            raise UserError(f"{', '.join(text.inputs.inputs)} has no token to predict. Name a longer text.")
        totals = {bucket: {name: float(value) for name, value in sums[bucket].items()} for bucket in sorted(sums)}
        overall = {name: sum(each[name] for each in totals.values()) for name in next(iter(totals.values()))}
        if not math.isfinite(overall["loss"]):
            raise UserError(
                f"{self.stored.origin} gives a loss that is NaN. Name a checkpoint from before it diverged."
            )
        by_length = [{"up_to": bucket, **_means(totals[bucket]), "rows": documents[bucket]} for bucket in totals]
        return _means(overall) | {"rows": sum(documents.values()), "by_length": by_length, "targets_digest": digest}

    def _tokenize_in_batches(self, text: HeldOutText) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Yield batches of (document indices, token ids), truncated at `max_seq_len`. Empty documents are skipped."""
        backend, seen, cut = fast_backend(self.tokenizer), 0, 0
        if text.max_seq_len <= backend.num_special_tokens_to_add(False):
            raise UserError(f"--max-seq-len is {text.max_seq_len}, which leaves no room for text. Raise it.")
        backend.enable_truncation(text.max_seq_len)
        files = find_inputs(text.inputs.inputs, text.inputs.format, split=None)
        for batch in in_batches(read_texts(files, text.inputs), _BATCH_CHARACTERS):
            encodings = backend.encode_batch_fast([each for each in batch if isinstance(each, str) and each.strip()])
            sequences = [np.array(encoding.ids, np.int64) for encoding in encodings if len(encoding)]
            cut += sum(bool(encoding.overflowing) for encoding in encodings)
            if sequences:
                yield seen + np.arange(len(sequences)), sequences
            seen += len(sequences)
        if cut:
            log.warning(f"{cut:,} of {seen:,} documents were cut to {text.max_seq_len:,} tokens. See --max-seq-len.")

    def _masked(self, numbers: np.ndarray, sequences: list[np.ndarray], rate: float) -> Arrays:
        """Return a microbatch with the task's targets. Masks are seeded by each document's index in `numbers`."""
        lengths = np.array([len(ids) for ids in sequences])
        layout = stream_layout(lengths)
        draws = draw(np.repeat(draw(key_of("held-out masks"), numbers), lengths), layout["position_ids"])
        documents = Documents(np.concatenate(sequences), layout["cu_seqlens"], layout["position_ids"], draws, rate)
        return layout | self.task.collate(documents)

    def score_probes(self, probes: Mapping[str, ProbeConfig]) -> dict[str, dict[str, float]]:
        """Return each probe's metric, and its standard error."""
        scores = {}
        for name, options in probes.items():
            options = options.replace(max_seq_len=min(options.max_seq_len, longest_input(self.stored)))
            probe = (RetrievalProbe if options.queries else LinearProbe)(options, self.tokenizer)
            with phase(f"Probing {name}"):
                value, error = probe(self._features)
            scores[name] = {probe.metric: value} | ({"standard_error": error} if math.isfinite(error) else {})
        return scores

    def _features(self, sequences: list[np.ndarray], positions: list[np.ndarray] | None) -> Tensor:
        """Return each sequence's mean hidden state, or its states at `positions`."""
        features: dict[int, Tensor] = {}
        for group in pack_by_tokens(np.array([len(ids) for ids in sequences]), self.runner.microbatch_tokens):
            features.update(zip(group, microbatch_features(self.runner, group, sequences, positions), strict=True))
        return torch.cat([features[number] for number in range(len(sequences))]).cpu()


def _means(sums: dict[str, float]) -> dict[str, float]:
    """Return the mean of each metric over the targets, and the number of `targets`."""
    targets = round(sums["targets"])
    return {name: total / targets for name, total in sums.items()} | {"targets": targets}
