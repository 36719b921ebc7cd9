"""A thousand seeded faults on three ranks. Usage: python -m benchmarks.soak [FAULTS] [SEED]"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support.project import Project
from tests.support.soak import soak

LIMIT = 5


def main(count=1000, seed=0):
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["FLEXBERT_LOG_LEVEL"] = "debug"  # a kill in start-up waits for a phase to be named
    with tempfile.TemporaryDirectory() as name:
        seen, steps, longest = soak(Project(Path(name)), count, LIMIT, seed, say=partial(print, file=sys.stderr))
    print(f"{seen.total()} faults in {steps} steps: " + ", ".join(f"{kind} {n}" for kind, n in seen.most_common()))
    print(f"With a stall_timeout of {LIMIT} s, no job outlived its fault by more than {longest:.1f} s.")
    print("Every step's loss, the guard's decisions and the final weights are those of the run with the spikes alone.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
