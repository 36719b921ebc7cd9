"""Running the probes on the model in training. The ranks share the forward passes, and each gets every score."""

import time
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flexbert.data.batch import StepBatch
from flexbert.data.collate import stream_layout
from flexbert.data.order.dealing import deal
from flexbert.finetune.probes import Probe
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import rank, sum_over_ranks, world_size
from flexbert.training.parallel import Parallel


class Prober:
    """It takes no gradient and draws no random number, so the run goes on as if it were not there."""

    def __init__(self, probes: Mapping[str, Probe], parallel: Parallel, microbatch_tokens: int) -> None:
        self.probes, self.parallel, self.microbatch_tokens = probes, parallel, microbatch_tokens

    def __call__(self) -> dict[str, dict[str, float]]:
        """A collective: each probe's metric, and the seconds that it took."""
        scores = {}
        for name, probe in self.probes.items():
            started = time.perf_counter()
            with phase(f"Probing {name}", stage="evaluation"), self.parallel.evaluating():
                scores[name] = {probe.metric: probe(self.embed), "seconds": round(time.perf_counter() - started, 3)}
        return scores

    def embed(self, sequences: list[np.ndarray], places: list[np.ndarray] | None) -> Tensor:
        """A collective. Every rank makes the same number of passes, as FSDP needs."""
        lengths = np.array([len(sequence) for sequence in sequences])
        rows = np.cumsum([0, *(map(len, places) if places else [1] * len(sequences))])
        device, features = self.parallel.device, None
        for part in deal(lengths, world_size(), self.microbatch_tokens)[rank()]:
            activity.mark("forward pass")
            own = part if len(part) else np.array([0])
            arrays = stream_layout(lengths[own]) | {"input_ids": np.concatenate([sequences[each] for each in own])}
            hidden = self.parallel.learner.hidden_states(StepBatch.single(arrays), device).float()
            features = hidden.new_zeros(int(rows[-1]), hidden.shape[1]) if features is None else features
            for each, states in zip(part, hidden.split(lengths[own].tolist()), strict=False):
                features[rows[each] : rows[each + 1]] = (
                    states[torch.from_numpy(places[each])] if places else states.mean(0)
                )
        assert features is not None
        return sum_over_ranks(features).cpu()
