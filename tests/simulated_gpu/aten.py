"""Replace each of torch's CUDA kernels by its CPU kernel, run on the same memory.

What CUDA refuses is refused, such as mixed devices, and what makes the host wait on CUDA waits here.
"""

import os
import warnings
from functools import partial

import torch
import torch.distributed as dist

from tests.simulated_gpu import attention, calls, is_shapes_only

aten = torch.ops.aten
CPU = torch.device("cpu")
LARGEST_COMPUTED = 10_000  # elements, in shapes-only mode

# These launch no kernel, so torch's own CUDA code runs.
NATIVE = {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"}
NATIVE |= {"view", "view_as_complex", "view_as_real", "as_strided", "unfold", "_reshape_alias"}
NATIVE |= {"_local_scalar_dense", "_fused_sdp_choice"}
# The host needs these results, or their sizes.
WAITING = {"nonzero", "masked_select", "equal", "bincount", "repeat_interleave"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
INDEXING = {"index", "_index_put_impl_"}

captured = []  # the work of the CUDA graph that is being captured, if any


def on_host(x):
    """Return a CPU tensor on the same memory. Like an address in a kernel's arguments, it keeps nothing alive."""
    storage = x.untyped_storage()
    if x.numel() and not storage.nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered (the tensor's storage is freed)")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(alias, x.storage_offset(), x.shape, x.stride())


def is_skipped(tensors):
    return is_shapes_only() and any(x.numel() > LARGEST_COMPUTED for x in tensors)


def enqueue(work):
    """Run `work` now. A CUDA graph that is being captured also keeps it, with the addresses that it has."""
    if captured:
        assert torch.cuda.is_current_stream_capturing(), "work outside the stream that is being captured"
        captured[-1].append(work)
    return work()


def _map(function, tree):
    if isinstance(tree, list):
        return [_map(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple(_map(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: _map(function, item) for key, item in tree.items()}
    return function(tree)


class _Call:
    """One call of an operation, with its arguments moved to the CPU."""

    def __init__(self, op, compute, args, kwargs):
        self.op, self.compute = op, compute
        self.originals = {}  # the CUDA tensors, by the id of their CPU aliases
        self.devices, self.generator, self.has_cpu_tensor = set(), None, False
        self.args, self.kwargs = _map(self._to_host, (args, kwargs))
        takes_cpu_indices = op._opname in INDEXING and args[0].is_cuda
        if len(self.devices) != 1 or (self.has_cpu_tensor and not takes_cpu_indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {self.devices} and cpu!")
        (self.device,) = self.devices

    def _to_host(self, x):
        if isinstance(x, torch.Tensor):
            if not x.is_cuda:
                self.has_cpu_tensor |= x.ndim > 0
                return x
            self.devices.add(x.device)
            alias = on_host(x)
            self.originals[id(alias)] = x
            return alias
        if isinstance(x, torch.device) and x.type == "cuda":
            self.devices.add(torch.device("cuda", torch.cuda.current_device() if x.index is None else x.index))
            return CPU
        if isinstance(x, torch.Generator):
            if x.device.type != "cuda":
                raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu', in {self.op}")
            self.generator = x
            return None
        return x

    def waits(self):
        name = self.op._opname
        if name not in INDEXING:
            return name in WAITING
        has_mask = any(index is not None and index.dtype == torch.bool for index in self.args[1])
        is_masked_fill = name == "_index_put_impl_" and self.args[2].numel() == 1
        return self.has_cpu_tensor or (has_mask and not is_masked_fill)

    def run(self):
        for key, out in self.kwargs.items():
            if id(out) in self.originals and not out.numel():  # an alias cannot be resized to fit the result
                self.kwargs[key] = torch.empty(0, dtype=out.dtype)
                self.originals[id(self.kwargs[key])] = self.originals.pop(id(out))
        work = partial(self.compute, *self.args, **self.kwargs)
        if torch.Tag.nondeterministic_seeded in self.op.tags:
            work = partial(_with_cuda_seed, work, self.generator or torch.cuda.default_generators[self.device.index])
        targets = []

        def to_device(x):
            if not isinstance(x, torch.Tensor):
                return x
            original = self.originals.get(id(x))
            in_place = original is not None and original.shape == x.shape
            result = self._result_like(x)
            targets.append(None if in_place else on_host(result).copy_(x))
            return result

        result = _map(to_device, work())
        if captured:
            enqueue(partial(_replay, work, targets))
        return result

    def run_shapes_only(self):
        """Return results that are allocated but not computed. Small ones hold ones, so that losses are finite."""
        if self.op is aten.equal.default:
            return True

        def to_meta(x):
            if id(x) not in self.originals:
                return x
            meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            self.originals[id(meta)] = self.originals[id(x)]
            return meta

        def to_device(x):
            if not isinstance(x, torch.Tensor):
                return x
            result = self._result_like(x)
            if id(x) not in self.originals and x.numel() <= LARGEST_COMPUTED:
                on_host(result).fill_(1)
            return result

        args, kwargs = _map(to_meta, (self.args, self.kwargs))
        return _map(to_device, _call(self.op, *args, **kwargs))

    def _result_like(self, x):
        original = self.originals.get(id(x))
        if original is None:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self.device)
        return original if original.shape == x.shape else original.resize_(x.shape)


def _kernel(op, compute, *args, **kwargs):
    name = op._opname
    calls[name] += 1
    call = _Call(op, compute, args, kwargs)
    if call.waits():
        torch.cuda.current_stream().synchronize()
    # The indices of an index_select may be among what was not computed.
    if name not in INDEXING and (is_skipped(call.originals.values()) or (name == "index_select" and is_shapes_only())):
        return call.run_shapes_only()
    return call.run()


def _call(op, *args, **kwargs):
    """The dispatcher unwraps a Python number that stood for a tensor, which then needs another overload."""
    numbers = (declared for declared, x in zip(op._schema.arguments, args, strict=False) if isinstance(x, int | float))
    unwrapped = any(str(declared.type) == "Tensor" for declared in numbers)
    return (op.overloadpacket if unwrapped else op)(*args, **kwargs)


def _replay(work, targets):
    results = []
    _map(results.append, work())
    for target, result in zip(targets, filter(torch.is_tensor, results), strict=True):
        if target is not None:
            target.copy_(result)


def _with_cuda_seed(work, generator):
    """Seed the CPU's generator from the GPU's, and advance that. A graph draws anew at each replay."""
    seed, cpu_state = 0, torch.get_rng_state()
    if not captured:
        seed = hash((generator.initial_seed(), generator.get_offset())) % 2**63
        generator.set_offset(generator.get_offset() + 4)
    torch.default_generator.manual_seed(seed)
    try:
        return work()
    finally:
        torch.set_rng_state(cpu_state)


def _matmul(op, *args, **kwargs):
    """Accumulate in fp32, from inputs that are rounded to TF32 where torch allows that."""

    def widen(x):
        if not (torch.is_tensor(x) and x.is_floating_point()) or x.dtype == torch.float64:
            return x
        if x.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
            return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return x.float()

    return op(*map(widen, args), **kwargs).to(args[0].dtype)


def _index_add(op, x, dim, index, source, **kwargs):
    """CUDA sums with atomics, in an order that differs from run to run."""
    if not torch.are_deterministic_algorithms_enabled():
        order = torch.randperm(len(index), generator=torch.Generator().manual_seed(int(os.urandom(4).hex(), 16)))
        index, source = index[order], source.index_select(dim, order)
    return op(x, dim, index, source, **kwargs)


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, out, dim, input_dtype):
    return op(grad, out, dim, grad.dtype).to(input_dtype)


def _rms_norm(op, x, shape, weight, eps):
    scale = (x.to(torch.promote_types(x.dtype, torch.float32)).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(op, grad, x, shape, scale, weight, wanted):
    y, scaled = x * scale, grad * (1 if weight is None else weight)
    x_grad = (scale * (scaled - y * (scaled * y).mean(-1, keepdim=True))).to(x.dtype)
    return x_grad, None if weight is None else (grad * y).flatten(0, -2).sum(0).to(weight.dtype)


# Where the CPU has no kernel, or one that behaves otherwise.
SPECIAL = {
    **attention.KERNELS,
    **dict.fromkeys(["mm", "addmm", "bmm", "baddbmm"], _matmul),
    **dict.fromkeys(["index_add", "index_add_"], _index_add),
    **dict.fromkeys(["_softmax", "_log_softmax"], _softmax),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], _softmax_backward),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


def _copy(native, keys, to, source, non_blocking=False):
    """Between the host and the GPU, use torch's own copy, with its waits and its events on pinned memory."""
    source = torch.as_tensor(source)
    if is_skipped([to]):
        return to
    if to.is_cuda and source.is_cuda:
        enqueue(partial(on_host(to).copy_, on_host(source)))
        return to
    if to.dtype == source.dtype and to.shape == source.shape and to.is_contiguous() and source.is_contiguous():
        return native.call_boxed(keys, to, source, non_blocking)
    converted = torch.empty(to.shape, dtype=to.dtype, device=source.device).copy_(source)
    return to.copy_(torch.empty_like(converted, device=to.device).copy_(converted, non_blocking and to.is_cuda))


def _replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    native_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if (
            namespace == "aten"
            and name not in NATIVE
            and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        ):
            op = getattr(getattr(aten, name), overload or "default")
            compute = partial(_call if overload else SPECIAL.get(name, _call), op)
            library.impl(op, partial(_kernel, op, compute), "CUDA", allow_override=True)
    library.impl("copy_", partial(_copy, native_copy), "CUDA", with_keyset=True, allow_override=True)
    return library


def _patch_graphs(Graph):
    capture_begin, capture_end, replay = Graph.capture_begin, Graph.capture_end, Graph.replay

    def begin(graph, *args, **kwargs):
        capture_begin(graph, *args, **kwargs)
        captured.append([])

    def end(graph):
        graph.work = captured.pop()
        capture_end(graph)

    @torch.no_grad()
    def run_again(graph):
        replay(graph)
        for work in graph.work:
            work()

    Graph.capture_begin, Graph.capture_end, Graph.replay = begin, end, run_again


def _init_process_group(original, backend, **options):
    """Like NCCL, gloo then refuses CPU tensors."""
    return original(backend.replace("cuda:nccl", "nccl").replace("nccl", "cuda:gloo"), **options)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden
    _library = _replace_kernels()
_patch_graphs(torch.cuda.CUDAGraph)
dist.init_process_group = partial(_init_process_group, dist.init_process_group)
