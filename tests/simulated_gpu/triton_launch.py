"""Run each Triton launch in the interpreter or by its stand-in, as SIMULATED_GPU_KERNELS says at that moment.

Triton's interpreter computes bf16 wrongly, and runs programs in order. Here it rounds correctly, and shuffles them.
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
_builder = interpreter.interpreter_builder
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
    # The optimizer's kernels take a small table of addresses, of tensors that may be large.
    if not (aten.is_skipped(filter(torch.is_tensor, args)) or (is_shapes_only() and "stable_adamw" in kernel.module)):
        aten.enqueue(partial(getattr(stand_ins, name), *args))
    return compiled


def _on_host(x):
    if isinstance(x, TensorDescriptor):
        return TensorDescriptor(_on_host(x.base), x.shape, x.strides, x.block_shape)
    if torch.is_tensor(x) and not x.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return aten.on_host(x) if torch.is_tensor(x) else x


def _interpret(kernel, grid, args):
    orders = [_random.permutation(size).tolist() for size in (*grid, 1, 1)[:3]]

    def set_shuffled_index(*index):
        interpreter.InterpreterBuilder.set_grid_idx(
            _builder, *(order[n] for order, n in zip(orders, index, strict=True))
        )

    _builder.set_grid_idx = set_shuffled_index
    library_patches = interpreter._patch_lang(tl.max.fn)  # for Triton's own helpers, which use `tl.core`
    try:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.interpret = True
            interpreter.GridExecutor(_as_python(kernel.fn), kernel.arg_names, grid)(*args)
    finally:
        library_patches.restore()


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
