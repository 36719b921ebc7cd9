"""`flexbert doctor`: check everything that a run depends on, before its job waits in a queue."""

import os
import resource
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from flexbert.checkpoint.format import Checkpoint, list_checkpoints
from flexbert.checkpoint.start import choose_start
from flexbert.config.run import RunConfig
from flexbert.config.stages import Stage, stages_left
from flexbert.data.order.plan import Plan, first_phase
from flexbert.errors import FlexBertError
from flexbert.experiments.plan import Forecast, nearest_existing, warnings_of_stages
from flexbert.kernels.select import choose_kernels
from flexbert.system.processes import usable_cores
from flexbert.system.progress import format_seconds, phase
from flexbert.system.ranks import gather, local_world_size, rank, sum_over_ranks, world_size
from flexbert.system.startup import dtype_of, supported_precision
from flexbert.training.checks import check_run
from flexbert.training.modeling import new_model
from flexbert.training.parallel import connect, mesh_shape, peer_to_peer_hint
from flexbert.training.resolve import Inputs, open_inputs, resolve_run
from flexbert.training.stages import check_weights_fit, expected_end, finished_stages
from flexbert.training.trackers import check_trackers_are_installed
from flexbert.watch.metrics_file import recent_speed

_SAMPLED_DOCUMENTS = 2000


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    level: str  # ok, warning or error
    text: str  # unless it is ok, this ends with the fix


def finding(is_fine: bool, text: str, fix: str, level: str = "warning") -> Finding:
    """Return `text` as an "ok" finding if `is_fine`, or else at `level` with `fix` appended."""
    return Finding("ok", text) if is_fine else Finding(level, f"{text} {fix}")


Findings = dict[tuple[str, Finding], list[str]]
"""The ranks that reported each (topic, finding)."""


def examine_stages(stages: list[Stage]) -> Iterator[tuple[str, Findings]]:
    """Yield a heading and the findings for each stage that is left, and then for the recipe. Call it on all ranks."""
    left, forecasts = stages_left(stages), list[Forecast]()
    for stage in left:
        expected = expected_end(forecasts[-1].run) if forecasts else None
        doctor = Doctor(stage.config, expected)
        yield stage.name and f"Stage {stage.name}", doctor.examine()
        if not all(gather(doctor.forecast is not None)) or doctor.forecast is None:
            break
        forecasts.append(doctor.forecast)
    if len(stages) == 1:
        return
    found = [Finding("warning", text) for text in warnings_of_stages(forecasts)]
    if unchecked := ", ".join(stage.name for stage in left[len(forecasts) + 1 :]):
        found.append(Finding("error", f"Not checked, since the stage before has an error: {unchecked}."))
    try:
        found += [Finding("ok", f"{stage.name} has finished.") for stage, _ in finished_stages(stages, world_size())]
    except FlexBertError as error:
        found.append(Finding("error", str(error)))
    if found:
        yield "The recipe", {("stages", each): [f"rank {rank()}"] * world_size() for each in found}


class Doctor:
    """Each check is a method that yields its findings. `expected` is as in `choose_start`."""

    def __init__(self, config: RunConfig, expected: Checkpoint | None = None) -> None:
        self.config, self.expected = config, expected
        self.device = connect(config)
        self.local_ranks = local_world_size()
        self.inputs: Inputs | None = None
        self.forecast: Forecast | None = None

    def examine(self) -> Findings:
        """Run every check. Call it on all ranks."""
        checks: dict[str, Callable[[], Iterator[Finding]]] = {
            "data": self.data,
            "start": self.start,
            "plan": self.plan,
            "disk": self.disk,
            "limits": self.limits,
            "workers": self.workers,
            "kernels": self.kernels,
            "pinned memory": self.pinned_memory,
            "all-reduce": self.all_reduce,
        }
        mine = [("config", Finding("ok", "Every key is known and valid."))]
        for topic, check in checks.items():
            try:
                with phase(f"Checking: {topic}"):
                    mine.extend((topic, each) for each in check())
            except FlexBertError as error:
                mine.append((topic, Finding("error", str(error))))
        found: Findings = {}
        for number, (host, findings) in enumerate(gather((socket.gethostname(), mine))):
            for each in findings:
                found.setdefault(each, []).append(f"rank {number} on {host}")
        return found

    @cached_property
    def model(self) -> torch.nn.Module:
        """The run's model on the meta device, for its shapes. It raises if the data or the tokenizer did not open."""
        if self.inputs is None:
            raise FlexBertError("Not checked, since the data or the tokenizer did not open.")
        with torch.device("meta"):
            return new_model(self.inputs)

    def data(self) -> Iterator[Finding]:
        """Open the data and the tokenizer, and check the vocabulary's size and a sample of each source's documents."""
        check_trackers_are_installed(self.config)
        self.inputs = inputs = open_inputs(self.config, self.expected)
        self.config = inputs.config
        inputs.task.setup(self.model, self.config)
        vocab_size = inputs.model_config.vocab_size
        yield finding(
            vocab_size < len(inputs.tokenizer) + 1024,
            f"The tokenizer has {len(inputs.tokenizer):,} tokens, and the model {vocab_size:,}.",
            "Check tokenizer_name, or lower model.model_config.vocab_size.",
        )
        for loader, sources in zip(self.config.loaders_in_use, (inputs.train, inputs.evaluation), strict=False):
            for name, source in sources.items():
                plan = Plan({name: source}, first_phase(loader, {name: source}, _SAMPLED_DOCUMENTS))
                samples = plan.samples(1, one_pass=True)[:_SAMPLED_DOCUMENTS]
                inputs.task.collator(plan, loader)(samples, 1)
                lost = 1 - plan.lines[0].tokens / source.index.meta.tokens
                yield finding(
                    lost < 0.25 or loader is not self.config.train_loader,
                    f"{source.origin}: {source.index.meta.documents:,} documents; "
                    f"the {len(samples):,} read fit the vocabulary; "
                    f"the cut at max_seq_len leaves out {lost:.0%} of the tokens.",
                    "To use them, set the dataset's long_documents: split.",
                )

    def start(self) -> Iterator[Finding]:
        """Check the checkpoint that the run would start from, and apply the checks that training makes."""
        config = self.config
        if config.fsdp_config and world_size() > 1:
            mesh_shape(config.fsdp_config)
        start = choose_start(config, verify=rank() == 0, expected=self.expected)
        if self.inputs:
            run = resolve_run(self.inputs, start, world_size())
            speed = recent_speed(config.run_folder) if config.run_folder else None
            self.forecast = Forecast(run, world_size(), speed)
            check_weights_fit(run, self.expected)
            check_run(run)
        saved = list_checkpoints(config.run_folder) if config.run_folder else []
        later = any(step > start.step for step, _ in saved)
        first = self.expected.path if self.expected else "its initial weights"
        yield finding(
            not later or config.save_overwrite or start.resumes_itself,
            f"The run would start at step {start.step + 1}, from {start.path or first}.",
            "Its folder holds later checkpoints: set autoresume: true, or choose another save_folder.",
            "error",
        )

    def plan(self) -> Iterator[Finding]:
        """Report the run's last step and tokens, and the warnings of `flexbert plan`."""
        if self.forecast:
            yield Finding(
                "ok", f"The run ends at step {self.forecast.end.step:,}, {self.forecast.end.tokens:,} tokens."
            )
            yield from (Finding("warning", text) for text in self.forecast.warnings())

    def disk(self) -> Iterator[Finding]:
        """Check that `save_folder` is writable, and has room for two checkpoints."""
        if not (folder := self.config.run_folder):
            yield Finding("warning", "Nothing will be saved. Set save_folder.")
            return
        existing = nearest_existing(folder)
        if not os.access(existing, os.W_OK) or not existing.is_dir():
            yield Finding("error", f"{existing} is not a folder that you can write to. Choose another save_folder.")
        size = 3 * sum(parameter.nbytes for parameter in self.model.parameters())
        free = shutil.disk_usage(existing).free
        yield finding(
            free >= 2 * size,
            f"{free / 1e9:.0f} GB are free, and a checkpoint takes {size / 1e9:.2g} GB.",
            "Make room, or choose another save_folder.",
            "error",
        )

    def limits(self) -> Iterator[Finding]:
        """Check that the open-file limit and /dev/shm suffice for the loader's prefetched batches."""
        loader = self.config.train_loader
        waiting = loader.num_workers * (loader.prefetch_factor or 2) + 2
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        needed = 200 + 5 * waiting + world_size()
        yield finding(
            not 0 <= files < needed, f"A process may open {files:,} files.", f"Run `ulimit -n {2 * needed}` first."
        )
        if Path("/dev/shm").is_dir():
            step_bytes = 12 * self.config.global_train_batch_size * self.config.longest_document / world_size()
            free = shutil.disk_usage("/dev/shm").free
            wanted = step_bytes * waiting * self.local_ranks
            yield finding(
                free > 2 * wanted,
                f"/dev/shm has {free / 1e9:.2g} GB free, and batches in waiting take {wanted / 1e9:.2g} GB.",
                "Enlarge it (in Docker, --shm-size), or lower train_loader.num_workers.",
            )

    def workers(self) -> Iterator[Finding]:
        """Check that this node has a CPU core for each rank and each loader worker."""
        workers = self.config.train_loader.num_workers
        cores = usable_cores()
        yield finding(
            self.local_ranks * (1 + workers) <= cores,
            f"{self.local_ranks} ranks with {workers} loader workers each share {cores} cores.",
            f"Ask for more cores, or set train_loader.num_workers: {max(0, min(2, cores // self.local_ranks - 1))}.",
        )

    def kernels(self) -> Iterator[Finding]:
        """Report the kernels that this device would use, and warn of any that fail or of slow SDPA attention."""
        if self.config.model.name == "hf_bert":
            return
        dtype = dtype_of(supported_precision(self.config.precision, self.device))
        kernels = choose_kernels(self.config.model.architecture, self.device, dtype)
        for failure in kernels.failures:
            fix = "Check the driver, a C compiler, and that the package fits this torch."
            yield Finding("warning", f"{failure}. {fix}")
        yield finding(
            self.device.type != "cuda" or "sdpa" not in kernels.names.values(),
            f"On {self.device}: {kernels}.",
            "SDPA is many times slower: use amp_bf16 on an Ampere or later GPU, with attention_backend: auto.",
        )

    def pinned_memory(self) -> Iterator[Finding]:
        """Check that 64 MB can be pinned and copied to the GPU, if the loader pins memory."""
        if self.device.type != "cuda" or not self.config.train_loader.pin_memory:
            yield Finding("ok", "Not used.")
            return
        try:
            torch.empty(1 << 26, dtype=torch.uint8).pin_memory().cuda()
            yield Finding("ok", "64 MB were pinned and copied.")
        except RuntimeError as error:
            fix = "Raise `ulimit -l`, or set train_loader.pin_memory: false."
            yield Finding("error", f"Pinning failed ({error}). {fix}")

    def all_reduce(self) -> Iterator[Finding]:
        """Check and time a 32 MB all-reduce, and warn if the model's gradients would take over a second."""
        if world_size() == 1:
            yield Finding("ok", "Not tried on one rank. To time it, run `composer -m flexbert.cli doctor CONFIG`.")
            return
        if hint := peer_to_peer_hint():
            yield Finding("warning", hint)
        values = torch.zeros(1 << 23, device=self.device)
        for _ in range(2):  # the first also sets up the connections
            started = time.perf_counter()
            sum_over_ranks(values.fill_(1))
            correct = bool((values == world_size()).all())
        seconds = max(gather(time.perf_counter() - started))
        step = seconds * sum(parameter.nbytes for parameter in self.model.parameters()) / values.nbytes
        fix = "Check NCCL_SOCKET_IFNAME (or GLOO_SOCKET_IFNAME) and the fabric; NCCL_DEBUG=INFO shows the route."
        if not correct:
            yield Finding("error", f"The sum came out wrong. {fix}")
        rate = f"{values.nbytes / seconds / 1e9:.2g} GB/s: this model's gradients would take {format_seconds(step)}."
        yield finding(step < 1, rate, fix)
