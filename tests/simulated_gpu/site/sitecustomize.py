"""With this folder on PYTHONPATH, every Python process has the simulated GPU, including `composer`'s ranks."""

from tests.simulated_gpu.install import install

install()
