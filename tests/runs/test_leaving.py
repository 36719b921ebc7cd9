"""A job that has finished ends. It is torch 2.7 that can deadlock here, so `make test-torch2.7` runs this too."""

import os
import sys

import torch.distributed as dist

from flexbert.system.ranks import gather
from flexbert.training.parallel import disconnect
from tests.support.jobs import Job


def join_and_leave_again_and_again():
    rank = int(os.environ["RANK"])
    for attempt in range(20):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2)
        assert gather(rank) == [0, 1]
        disconnect()
        assert not dist.is_initialized()
    sys.exit(0)


def test_ranks_can_leave_right_after_a_collective(tmp_path):
    Job(tmp_path, [], ranks=2, fault=join_and_leave_again_and_again).succeeded()
