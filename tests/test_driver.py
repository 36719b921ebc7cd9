"""The build of torch that `make setup` installs, by the machine's driver and GPUs."""

import subprocess
import sys

import pytest
import torch

from flexbert.system import driver
from flexbert.system.driver import TORCH_BUILDS, Driver
from tests.support.project import ROOT

DEFAULT = "--overrides torch-overrides.txt"


@pytest.mark.parametrize(
    ("found", "options"),
    [
        (None, DEFAULT),
        (Driver((13, 0), (90, 90)), DEFAULT),
        (Driver((13, 2), (75,)), DEFAULT),
        (Driver((12, 8), (90,)), f"{DEFAULT} --torch-backend cu126"),
        (Driver((12, 2)), f"{DEFAULT} --torch-backend cu126"),  # a login node
        (Driver((13, 0), (70,)), f"{DEFAULT} --torch-backend cu126"),  # a V100
        (Driver((12, 8), (100,)), "--torch-backend cu128"),  # a B200
        (Driver((11, 4), (80,)), "--torch-backend cu118"),
    ],
)
def test_setup_takes_the_build_that_fits(monkeypatch, capsys, found, options):
    monkeypatch.setattr(driver, "find_driver", lambda: found)
    driver.main()
    assert capsys.readouterr().out.strip() == options


def test_setup_stops_if_no_build_fits(monkeypatch):
    monkeypatch.setattr(driver, "find_driver", lambda: Driver((10, 2), (70,)))
    with pytest.raises(SystemExit, match="Update the driver"):
        driver.main()


def test_a_build_can_be_named_before_any_package_is_installed():
    command = [sys.executable, "-S", "-m", "flexbert.system.driver"]
    named = subprocess.run([*command, "cu126"], cwd=ROOT, capture_output=True, text=True)
    assert named.stdout.strip() == f"{DEFAULT} --torch-backend cu126"
    unknown = subprocess.run([*command, "12.6"], cwd=ROOT, capture_output=True, text=True)
    assert unknown.returncode and "Choose from cu130, cu126" in unknown.stderr


@pytest.mark.parametrize("build", [each for each in TORCH_BUILDS if torch.__version__.startswith(f"{each.torch}.")])
def test_the_builds_agree_with_torchs_own_table(build):
    if not hasattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC"):
        pytest.skip("this torch has no table of its builds")
    theirs = torch.cuda.PYTORCH_RELEASES_CODE_CC["{}.{}".format(*build.cuda)]["x86_64"]
    assert (build.capabilities[0], build.capabilities[-1] // 10) == (min(theirs), max(theirs) // 10)
    assert f"torch=={build.torch}.*" in (ROOT / "torch-overrides.txt").read_text()
