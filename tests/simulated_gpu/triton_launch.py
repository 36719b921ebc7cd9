"""Run each Triton launch in the interpreter or by its stand-in, as SIMULATED_GPU_KERNELS says at that moment.

Triton's interpreter computes bf16 wrongly, and runs programs in order. Here it rounds correctly, shuffles them, and
refuses a load or store that does not lie within one of the kernel's tensors.
"""

import os
from functools import cache, partial

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simulated_gpu import aten, calls, is_shapes_only, stand_ins

_compile_and_launch = JITFunction.run
_Builder, _builder = interpreter.InterpreterBuilder, interpreter.interpreter_builder
_random = np.random.default_rng(0)


def _run(kernel, *args, grid, warmup, **options):
    mode, name = os.environ["SIMULATED_GPU_KERNELS"], kernel.fn.__name__
    compiled = None
    if warmup or mode == "compiler":
        compiled = _compile_and_launch(kernel, *args, grid=grid, warmup=warmup, **options)
    if warmup:
        return compiled
    calls[name] += 1
    args = [_on_host(x) for x in args]
    if mode == "interpreter":
        aten.enqueue(partial(_interpret, kernel, grid, args))
        return None
    args = [x.base if isinstance(x, TensorDescriptor) else x for x in args]
    if not (aten.is_skipped(filter(torch.is_tensor, args)) or (is_shapes_only() and _takes_addresses(kernel))):
        aten.enqueue(partial(getattr(stand_ins, name), *args))
    return compiled


def _takes_addresses(kernel):
    """The optimizer's kernels find their tensors, which may be large, in a small table."""
    return "stable_adamw" in kernel.module


def _on_host(x):
    if isinstance(x, TensorDescriptor):
        return TensorDescriptor(_on_host(x.base), x.shape, x.strides, x.block_shape)
    if torch.is_tensor(x) and not x.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return aten.on_host(x) if torch.is_tensor(x) else x


def _interpret(kernel, grid, args):
    orders = [_random.permutation(size).tolist() for size in (*grid, 1, 1)[:3]]

    def set_shuffled_index(*index):
        _Builder.set_grid_idx(_builder, *(order[n] for order, n in zip(orders, index, strict=True)))

    tensors = [x.base if isinstance(x, TensorDescriptor) else x for x in args]
    if _takes_addresses(kernel):
        tensors += [x for row in stand_ins.table_rows(args[0]) for x in row]
    extents = [_extent(x) for x in tensors if torch.is_tensor(x) and x.numel()]

    def load(pointers, mask, *rest, **options):
        _check_bounds(pointers, mask, extents)
        return _Builder.create_masked_load(_builder, pointers, mask, *rest, **options)

    def store(pointers, values, mask, *rest, **options):
        _check_bounds(pointers, mask, extents)
        return _Builder.create_masked_store(_builder, pointers, values, mask, *rest, **options)

    _builder.set_grid_idx, _builder.create_masked_load, _builder.create_masked_store = set_shuffled_index, load, store
    library_patches = interpreter._patch_lang(tl.max.fn)  # for Triton's own helpers, which use `tl.core`
    try:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.interpret = True
            interpreter.GridExecutor(_as_python(kernel.fn), kernel.arg_names, grid)(*args)
    finally:
        library_patches.restore()


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.element_size()


def _check_bounds(pointers, mask, extents):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(first <= low and high <= last for first, last in extents):
            raise IndexError("a load or store is out of bounds")


@cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _values(x):
    """NumPy has no bf16, so the interpreter holds it as 16-bit integers."""
    return (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype.scalar == tl.bfloat16 else x.data


def _cast(x, dtype, *rounding):
    if dtype.scalar != tl.bfloat16:
        return interpreter.TensorHandle(_values(x).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
    rounded = torch.from_numpy(np.array(_values(x), np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), dtype.scalar)


def _dot(left, right, total, *precision):
    product = _values(left).astype(np.float32) @ _values(right).astype(np.float32)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


JITFunction.run = _run
JITFunction.__call__ = lambda helper, *args, **kwargs: _as_python(helper.fn)(*args, **kwargs)
_builder.cast_impl = _builder.create_fp_to_fp = _cast
_builder.create_dot = _dot
triton.knobs.propagate_env = False  # flexbert must not see TRITON_INTERPRET
