"""Run a command on simulated GPUs."""

import argparse
import os

from tests.simulated_gpu import GPUS, KERNEL_MODES, environment

parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("--gpu", choices=GPUS, default="H100")
parser.add_argument("--count", type=int, default=1)
parser.add_argument("--memory-mib", type=int)
parser.add_argument("--kernels", choices=KERNEL_MODES, default="stand-ins")
parser.add_argument("--shapes-only", action="store_true")
parser.add_argument("--driver", type=int, default=13000)
parser.add_argument("command", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command = options.pop("command") or parser.error("name a command to run")
os.execvpe(command[0], command, os.environ | environment(**options))
