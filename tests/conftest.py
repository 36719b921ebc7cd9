import os

# Before torch loads. Test processes share the cores, and talk to nothing but loopback and the hub.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["FLEXBERT_LOG_LEVEL"] = "debug"  # tests follow a job by its phases, however quick
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"

import gc
import logging
from pathlib import Path

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

from flexbert import registry
from tests import simulated_gpu
from tests.support import interpreter, jobs
from tests.support.project import Project

SHARED = Path(__file__).parents[2] / "shared"

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    interpreter.hurry_if_used()
    gc.freeze()  # or each full collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-simulated-gpu`")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["FLEXBERT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def clean_slate():
    """The log reaches `caplog`, even after a command has sent it to stderr; no job or TF32 outlives its test."""
    logger = logging.getLogger("flexbert")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.DEBUG)
    yield
    jobs.kill_all()
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def no_plug_in_outlives_its_test(monkeypatch):
    for kind in registry.KINDS:
        monkeypatch.setitem(registry.PLUG_INS, kind, {})


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def modernbert_base():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("answerdotai/ModernBERT-base", allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs answerdotai/ModernBERT-base from the hub: {error}")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def simulate(monkeypatch):
    """Return a function that takes `simulated_gpu.environment`'s arguments, and applies them to the jobs started next.

    This process keeps its own kind of GPU, but follows `kernels`, `memory_mib` and `shapes_only`.
    """
    if not simulated_gpu.is_active():
        pytest.skip("needs `make test-simulated-gpu`")
    torch.cuda.get_device_properties(0)  # torch reads them once

    def apply(*args, **options):
        for name, value in simulated_gpu.environment(*args, **options).items():
            monkeypatch.setenv(name, value)

    return apply
