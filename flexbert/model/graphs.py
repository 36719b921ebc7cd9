"""CUDA graphs of the blocks, for steps so short that the host cannot keep up, as in fine-tuning.

A microbatch is padded to the next of a few sizes with documents of one token, which get no gradient. Each size has a
graph of the forward pass and one of the backward pass, recorded when it first comes up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.errors import UserError
from flexbert.kernels.packing import Packing

DEVICES = ["cuda"]
FEWEST_TOKENS, MOST_TOKENS = 256, 8192  # above that, the GPU is slower than the host

Run = Callable[[Tensor, Packing], Tensor]


def bucket_size(tokens: int) -> int:
    """Return the padded token count of a CUDA graph: `tokens` rounded up to 256, 384, 512, 768, 1,024 and so on."""
    power = max(FEWEST_TOKENS, 1 << (tokens - 1).bit_length())
    return power * 3 // 4 if power > FEWEST_TOKENS and tokens <= power * 3 // 4 else power


class Recorder:
    """Records work as CUDA graphs. They share their memory, so only one microbatch may be in flight."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(self, *passes: Callable[[], None]) -> list[Callable[[], None]]:
        """Run each function once to warm up, then capture it as a CUDA graph. Return the graphs' replay functions."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for work in passes:  # compiles the kernels, and gives cuBLAS its workspace
                work()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        graphs = [torch.cuda.CUDAGraph() for _ in passes]
        for graph, work in zip(graphs, passes, strict=True):
            # The loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                work()
        return [graph.replay for graph in graphs]


class Graphs:
    """Runs the function `run`, whose parameters are those of `module`, as CUDA graphs: a pair for each padded size."""

    def __init__(self, module: nn.Module, run: Run, recorder: Recorder) -> None:
        self.module, self.run, self.recorder = module, run, recorder
        self.owners = [(owner, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False)]
        self.buckets: dict[int, _Bucket] = {}
        self.grads: list[Tensor] = []
        self.signature: object = None
        self.constants: list[object] = []  # kept alive
        self.forward_passes = 0

    def __call__(self, stream: Tensor, packing: Packing, constants: list[object]) -> Tensor:
        """Return `run(stream, packing)` by replaying its CUDA graph, with autograd.

        The graphs are captured again if a parameter's storage or one of `constants`, its other inputs, is replaced.
        """
        parameters = [getattr(owner, name) for owner, name in self.owners]
        signature = [*map(id, constants), *((each.data_ptr(), each.requires_grad) for each in parameters)]
        if signature != self.signature:
            self.signature, self.constants, self.buckets = signature, constants, {}
            self.grads = [torch.empty_like(each) for each in parameters if each.requires_grad]
        size = bucket_size(len(stream))
        if size not in self.buckets:
            self.buckets[size] = _Bucket(self, size, stream, packing)
        trainable = [each for each in parameters if each.requires_grad]
        return _Replay.apply(self, self.buckets[size], packing, stream, *trainable)

    @contextmanager
    def detached_parameters(self) -> Iterator[list[Tensor]]:
        """Within the block, replace the parameters by new leaves on the same memory, and yield the trainable ones.

        The originals are tied to the default stream and to DDP's hooks, which a CUDA graph must not capture.
        """
        originals = [getattr(owner, name) for owner, name in self.owners]
        leaves = [nn.Parameter(each.detach(), each.requires_grad) for each in originals]
        try:
            self._set_parameters(leaves)
            yield [leaf for leaf in leaves if leaf.requires_grad]
        finally:
            self._set_parameters(originals)

    def _set_parameters(self, parameters: list[nn.Parameter]) -> None:
        for (owner, name), parameter in zip(self.owners, parameters, strict=True):
            setattr(owner, name, parameter)


class _Bucket:
    """The two graphs of one size, and the tensors through which they read and write."""

    def __init__(self, graphs: Graphs, size: int, stream: Tensor, packing: Packing) -> None:
        """Allocate the static tensors for `size` tokens, and capture the forward and backward graphs."""
        device, kind = stream.device, stream.device.type
        self.blank = Packing.of_lengths([1] * size).to(device).with_spans()
        assert self.blank.spans is not None
        self.packing = replace(
            self.blank,
            position_ids=self.blank.position_ids.clone(),
            spans=self.blank.spans.clone(),
            max_seqlen=MOST_TOKENS,
        )
        self.stream, self.stream_grad = (stream.new_zeros(size, stream.shape[1]) for _ in range(2))
        self.out = self.out_grad = self.stream.new_empty(0)
        in_flight: list[Any] = []

        def forward() -> None:
            """Run the blocks on the static input, and copy the result to the static output."""
            leaf = self.stream.detach().requires_grad_()
            # Autocast's cache would keep the weights as they were when this was recorded.
            autocast = torch.autocast(kind, dtype, enabled=mixed, cache_enabled=False)
            with graphs.detached_parameters() as leaves, torch.enable_grad(), autocast:
                in_flight[:] = graphs.run(leaf, self.packing), [leaf, *leaves]
            if not self.out.numel():  # while warming up, so outside the graphs' shared memory
                self.out, self.out_grad = torch.zeros_like(in_flight[0]), torch.zeros_like(in_flight[0])
            self.out.copy_(in_flight[0].detach())

        def backward() -> None:
            """Backpropagate the static output gradient, and copy the results to the static gradients."""
            grads = torch.autograd.grad(in_flight[0], in_flight[1], self.out_grad)
            in_flight.clear()
            for target, grad in zip([self.stream_grad, *graphs.grads], grads, strict=True):
                target.copy_(grad)

        dtype, mixed = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # When a size first comes up depends on where the run last started, so this must draw no random numbers.
        with torch.random.fork_rng([device] if kind == "cuda" else []):
            self.forward, self.backward = graphs.recorder.record(forward, backward)

    def load(self, stream: Tensor, packing: Packing) -> None:
        """Copy a microbatch into the graphs' static inputs, and pad it with documents of one token."""
        tokens = len(stream)
        self.stream[:tokens], self.stream[tokens:] = stream, 0
        for name in ("position_ids", "spans"):
            target = getattr(self.packing, name)
            target[:tokens], target[tokens:] = getattr(packing, name), getattr(self.blank, name)[tokens:]


class _Replay(torch.autograd.Function):
    """Replays a bucket's graphs. Results are copied out, since the next replay overwrites them."""

    @staticmethod
    def forward(
        ctx: Any, graphs: Graphs, bucket: _Bucket, packing: Packing, stream: Tensor, *trainable: Tensor
    ) -> Tensor:
        """Replay the forward graph on `stream`, and return a copy of the output without its padding."""
        graphs.forward_passes += 1
        ctx.graphs, ctx.bucket, ctx.number = graphs, bucket, graphs.forward_passes
        bucket.load(stream, packing)
        bucket.forward()
        return bucket.out[: len(stream)].clone()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Replay the backward graph. It must follow its own forward pass, since the graphs share their memory."""
        graphs, bucket, tokens = ctx.graphs, ctx.bucket, len(out_grad)
        if ctx.number != graphs.forward_passes:
            raise UserError(
                "With cuda_graphs, each forward pass needs its one backward pass before the next. Turn it off."
            )
        graphs.forward_passes += 1
        bucket.out_grad[:tokens], bucket.out_grad[tokens:] = out_grad, 0
        bucket.backward()
        flat = torch.cat([grad.flatten() for grad in graphs.grads]) if graphs.grads else out_grad.new_empty(0)
        grads = map(Tensor.view_as, flat.split([grad.numel() for grad in graphs.grads]), graphs.grads)
        return None, None, None, bucket.stream_grad[:tokens].clone(), *grads
