"""surface.txt lists what the docs and `--help` show, so that a review sees it change. `make docs` writes it."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import flexbert
from docs.reference import entries, sections_in
from flexbert import cli
from flexbert.config.model import FlexBertConfig
from flexbert.config.prepare import PrepareConfig
from flexbert.config.run import RunConfig
from flexbert.errors import ExitCode
from tests.support.project import ROOT, command

COMMANDS = typer.main.get_command(cli.app).commands
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/extending.md").read_text()))))
SURFACE = Path(__file__).with_name("surface.txt")


def keys_of(section, path):
    yield from (f"{path}{key}" for key in section.no_effect)
    for name, field in section.model_fields.items():
        yield (key := f"{path}{field.alias or name}")
        for inner in sections_in(field.annotation):
            yield from keys_of(inner, f"{key}.")


def surface():
    for name in flexbert.__all__:
        value = getattr(flexbert, name)
        yield f"python {name}"
        if name in ("Callback", "Objective", "SupervisedTask", "Task", "UserError"):
            methods = {key: each for key, each in vars(value).items() if callable(each) and key in DOCUMENTED}
            yield from (
                f"python {name} {key} {' '.join(inspect.signature(methods[key]).parameters)}" for key in methods
            )
            continue
        for function in (value, getattr(value, "forward", None)):
            if function and value is not FlexBertConfig:
                arguments = inspect.signature(function).parameters.values()
                for place, argument in enumerate(arguments):
                    if argument.kind != argument.KEYWORD_ONLY:  # those are the trainer's
                        yield f"python {name} {function.__name__} {place} {argument.name}"
    for name, each in COMMANDS.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for parameter in each.params for flag in parameter.opts if flag[0] == "-")
    yield from (f"exit {code.value} {code.name}" for code in ExitCode)
    yield from keys_of(RunConfig, "key ")
    yield from keys_of(FlexBertConfig, "key model.model_config.")
    for path, _, entry, keys in entries():
        yield from [f"key {path[:-1]}", *keys_of(keys, f"key {path}")]
        if getattr(entry, "reads_shards", False):
            yield from keys_of(keys, "key objective.")
    yield from keys_of(PrepareConfig, "recipe ")


def test_the_public_surface_is_what_is_promised():
    promised, found = set(SURFACE.read_text().splitlines()), set(surface())
    assert not promised - found, "keep these; or add the upgrade step to CHANGELOG.md, and run make docs"
    assert not found - promised, "run make docs"


def test_help_imports_nothing_heavy():
    script = "import sys, flexbert.cli; print(*{'torch', 'numpy', 'pydantic', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_init_writes_a_config_and_scripts_and_overwrites_nothing(tmp_path):
    command("init", tmp_path / "new", "--template", "continued")
    assert (tmp_path / "new/train.sbatch").read_text() == (ROOT / "slurm/train.sbatch").read_text()
    assert "already exists" in command("init", tmp_path / "new", code=2)
    assert (tmp_path / "new/config.yaml").read_text() == (ROOT / "yamls/continued-pretraining.yaml").read_text()


def test_the_version_is_the_projects():
    assert f'version = "{command("--version").split()[1]}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("module", "arguments", "line"),
    [
        ("matplotlib.figure", ["report", "run"], 'flexbert[plots]. To add that, run: pip install "matplotlib>='),
        ("pyarrow.parquet", ["tokenizer", "a.parquet", "--out", "out"], '"pyarrow>='),
    ],
)
def test_a_missing_extra_names_its_install_line(tmp_path, monkeypatch, module, arguments, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    Path("a.parquet").write_bytes(b"PAR1")
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    assert line in command(*arguments, code=2)


if __name__ == "__main__":
    SURFACE.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
