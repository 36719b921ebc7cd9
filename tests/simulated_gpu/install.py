"""Patch torch, Triton and flexbert as each is imported, so that the program's own import order is kept."""

import sys
import zlib
from functools import wraps
from importlib import import_module
from importlib.machinery import PathFinder

from tests.simulated_gpu import is_shapes_only, runtime


def install():
    runtime()
    sys.meta_path.insert(0, _PatchingFinder)


def _skip_if_shapes_only(owner, name, result=None):
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args: result if is_shapes_only() else original(*args)))


def _patch_spike_guard(module):
    _skip_if_shapes_only(module.SpikeGuard, "observe", {})
    _skip_if_shapes_only(module.SpikeGuard, "check_end")


def _patch_torch(torch):
    import_module("tests.simulated_gpu.aten")
    _skip_if_shapes_only(torch.nn.Embedding, "reset_parameters")


def _patch_trials(trials):
    _skip_if_shapes_only(trials, "distance", 0.0)
    _skip_if_shapes_only(trials, "dropout_error", 0.0)


def _patch_autotune(autotune):
    """Give each candidate a fixed, arbitrary time, with our Triton kernels the fastest."""
    autotune.time_of = lambda name, *unused: 2 - name.startswith("triton") + zlib.crc32(name.encode()) / 2**32


_PATCHES = {
    "torch": _patch_torch,
    "triton": lambda triton: import_module("tests.simulated_gpu.triton_launch"),
    "flexbert.kernels.autotune": _patch_autotune,
    "flexbert.kernels.trials": _patch_trials,
    "flexbert.optim.adamw": lambda adamw: _skip_if_shapes_only(adamw, "check_passes"),
    "flexbert.training.spike_guard": _patch_spike_guard,
    "flexbert.model.initialization": lambda module: _skip_if_shapes_only(module, "initialize"),
}


class _PatchingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec
