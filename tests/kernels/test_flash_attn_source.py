"""Our calls against the flash-attn packages' own source, which `make test` downloads but cannot build."""

import ast
import inspect
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from flexbert.kernels.attention import AttentionOptions, from_package
from flexbert.kernels.packing import Packing

SOURCES = Path(__file__).parents[2] / ".venv/flash-attn"
FILES = {
    2: "flash_attn/flash_attn_interface.py",
    3: "hopper/flash_attn_interface.py",
    4: "flash_attn/cute/interface.py",
}


def read(version, name):
    archive = next(SOURCES.glob("*.whl" if version == 4 else "*.tar.gz"), None)
    if archive is None:
        pytest.skip("needs flash-attn's source: run `make test`")
    if version == 4:
        return zipfile.ZipFile(archive).read(name).decode()
    with tarfile.open(archive) as members:
        return next(
            members.extractfile(each).read().decode() for each in members if each.name.split("/", 1)[-1] == name
        )


def function_in(source, name):
    return next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.name == name)


def signature_of(function):
    names = [argument.arg for argument in function.args.args]
    defaults = [inspect.Parameter.empty] * (len(names) - len(function.args.defaults))
    defaults += map(ast.literal_eval, function.args.defaults)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(name, kind, default=d) for name, d in zip(names, defaults, strict=True)]
    )


@pytest.mark.parametrize("version", FILES)
def test_each_call_fits_the_real_signature(version):
    signature = signature_of(function_in(read(version, FILES[version]), "flash_attn_varlen_func"))
    calls = []
    attend = from_package(
        lambda *given, **named: calls.append(signature.bind(*given, **named).arguments), version, True
    )
    (q, k, v), packing = torch.zeros(3, 9, 2, 8), Packing.of_lengths([2, 7])
    attend(q, k, v, packing, AttentionOptions())
    attend(q, k, v, packing, AttentionOptions(64))
    attend(q, k, v, packing, AttentionOptions(64, causal=True))

    unlimited, local, causal = calls
    assert causal["causal"] and causal["window_size"] == (64, 0)
    assert unlimited["window_size"] == signature.parameters["window_size"].default
    assert local["window_size"] == (64, 64) and local["deterministic"] and not local["causal"]
    assert local["q"] is q and local["k"] is k and local["v"] is v
    assert local["cu_seqlens_q"] is local["cu_seqlens_k"] is packing.cu_seqlens
    assert (local["max_seqlen_q"], local["max_seqlen_k"], packing.cu_seqlens.dtype) == (7, 7, torch.int32)


@pytest.mark.parametrize(
    ("version", "name"), [(2, "tests/test_util.py"), (3, "hopper/test_util.py"), (4, "flash_attn/cute/testing.py")]
)
def test_the_window_includes_both_ends(version, name):
    """By the mask that each package tests its own kernel against."""
    namespace = {"torch": torch, "rearrange": lambda indices, pattern: indices[:, None]}
    exec(ast.unparse(function_in(read(version, name), "construct_local_mask")), namespace)
    places = torch.arange(12)
    assert torch.equal(namespace["construct_local_mask"](12, 12, (4, 4)), (places - places[:, None]).abs() > 4)
    back = places[:, None] - places
    assert torch.equal(namespace["construct_local_mask"](12, 12, (4, 0)), (back > 4) | (back < 0))
