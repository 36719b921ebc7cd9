"""What NVIDIA's driver reports, and which build of torch fits it.

It needs only the standard library: `make setup` runs it before torch is installed.
"""

import ctypes
import sys
from dataclasses import dataclass

# From cuda.h.
_ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE = 34, 100
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver on this machine."""

    cuda: tuple[int, int]  # the newest version of CUDA that it supports
    capabilities: tuple[int, ...] = ()  # of each visible GPU: 90 for compute capability 9.0
    error: int = 0  # CUDA's error code, if the driver could not start


@dataclass(frozen=True)
class TorchBuild:
    """A build of torch that flexbert runs on."""

    torch: str
    cuda: tuple[int, int]
    capabilities: range  # the GPUs that it has kernels for

    @property
    def backend(self) -> str:
        """Its name for uv's `--torch-backend`."""
        return f"cu{self.cuda[0]}{self.cuda[1]}"

    def fits(self, driver: Driver) -> bool:
        """Return whether the driver's CUDA major version is at least this build's, and it has kernels for all GPUs."""
        return driver.cuda[0] >= self.cuda[0] and all(each in self.capabilities for each in driver.capabilities)


# The best first. `pip install torch` gives the first; 2.7 is the release that Composer pins.
TORCH_BUILDS = [
    TorchBuild("2.14", (13, 0), range(75, 130)),
    TorchBuild("2.14", (12, 6), range(50, 100)),
    TorchBuild("2.7", (12, 8), range(75, 130)),
    TorchBuild("2.7", (11, 8), range(37, 100)),
]


def find_driver() -> Driver | None:
    """Return what the driver says of itself and of the visible GPUs, or None if there is no driver."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        """Call a CUDA driver function, and return the integer that it writes to its first argument."""
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    error = cuda.cuInit(0)
    if error == _ERROR_STUB_LIBRARY:
        return None
    major, rest = divmod(ask("cuDriverGetVersion"), 1000)
    version = (major, rest // 10)
    if error:
        return Driver(version, error=0 if error == _ERROR_NO_DEVICE else error)
    gpus = [ask("cuDeviceGet", number) for number in range(ask("cuDeviceGetCount"))]
    capabilities = tuple(
        10 * ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, gpu)
        + ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, gpu)
        for gpu in gpus
    )
    return Driver(version, capabilities)


def best_build(driver: Driver) -> TorchBuild | None:
    """Return the best build of torch for a driver and its GPUs, or None if none fits."""
    return next((build for build in TORCH_BUILDS if build.fits(driver)), None)


def install_advice(driver: Driver) -> str:
    """Return the sentences that tell a user how to get a torch that fits."""
    build = best_build(driver)
    if build is None:
        return "No build of torch that flexbert runs on fits this driver and GPU. Update the driver."
    return (
        f"Install torch {build.torch} for CUDA {build.cuda[0]}.{build.cuda[1]}. In a checkout, remove .venv and run "
        f"`make setup TORCH_BUILD={build.backend}`. Elsewhere, install flexbert in a new environment with "
        f"`uv pip install {install_options(build)}`."
    )


def install_options(build: TorchBuild) -> str:
    """Return the options that make `uv pip install` choose this build of torch."""
    default = TORCH_BUILDS[0]
    options = ["--overrides torch-overrides.txt"] if build.torch == default.torch else []
    if build != default:
        options.append(f"--torch-backend {build.backend}")
    return " ".join(options)


def main(backend: str = "") -> None:
    """Print uv's options for the named build, or else for the one that fits this machine."""
    by_backend = {build.backend: build for build in TORCH_BUILDS}
    if backend and backend not in by_backend:
        sys.exit(f"error: TORCH_BUILD is {backend}. Choose from {', '.join(by_backend)}.")
    build = by_backend.get(backend, TORCH_BUILDS[0])
    driver = None if backend else find_driver()
    if driver:
        build = best_build(driver) or sys.exit(f"error: {install_advice(driver)}")
    print(install_options(build))


if __name__ == "__main__":
    main(*sys.argv[1:])
