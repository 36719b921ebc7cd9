"""Blocks marked `bash` are run. Those marked `sh` need a cluster or a download, and have their flags checked."""

import csv
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import jsonschema
import pytest
import yaml

from docs import reference
from tests.release.test_surface import COMMANDS
from tests.support.project import BIN, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.M | re.S)


def write_a_users_files(folder):
    (folder / "texts").mkdir()
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py")):
        (folder / "texts" / f"{source.stem}.txt").write_text(source.read_text("utf-8", "replace"))
    draw = random.Random(0).choice
    for name, count in (("train", 640), ("dev", 40), ("new", 5)):
        rows = [f"it is {draw(['so', 'very', 'quite'])} {label},{label}\n" for label in ["good", "bad"] * count]
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(rows[:count]))


def run_the_docs(folder, from_the_hub):
    write_a_users_files(folder)
    first = ROOT / "docs/first-model.md"
    shown = [block for page in [first, *(page for page in PAGES if page != first)] for block in blocks(page, "bash")]
    script = "".join(block for block in shown if ("answerdotai/" in block) == from_the_hub)
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-exc", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_commands_run_from_modernbert_base_to_an_export(tmp_path, modernbert_base):
    run_the_docs(tmp_path, from_the_hub=True)
    assert json.loads((tmp_path / "my-continued/config.json").read_text())["num_hidden_layers"] == 22
    shutil.rmtree(tmp_path)  # it holds 2.4 GB, and pytest keeps the folders of three runs


def test_the_commands_run_from_text_to_a_classifier(tmp_path):
    run_the_docs(tmp_path, from_the_hub=False)
    assert json.loads((tmp_path / "classifier/metrics.json").read_text())["accuracy"] == 1
    rows = csv.DictReader((tmp_path / "labelled.csv").read_text("utf-8-sig").splitlines())
    assert [row["prediction"] for row in rows] == ["good", "bad", "good", "bad", "good"]


@each_page
def test_commands_flags_targets_and_links_exist(page):
    for line in "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines():
        program, name, *rest = [*shlex.split(line, comments=True), "", ""]
        if program == "flexbert":
            known = {option for parameter in COMMANDS[name].params for option in parameter.opts}
            assert {word for word in rest if word.startswith("--")} <= known, line
        if program == "make":
            assert f"\n{name}:" in (ROOT / "Makefile").read_text(), line
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference.markdown(), "run make docs"


def test_the_schema_takes_our_configs_and_not_a_wrong_value():
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert schema["properties"].keys() == json.loads(reference.schema())["properties"].keys(), "run make docs"
    for path in ROOT.glob("yamls/**/*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"precision": "fp8"}, schema)
