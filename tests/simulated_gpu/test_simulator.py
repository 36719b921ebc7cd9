"""The simulated GPU catches what it claims to catch."""

import pytest
import torch

from tests import simulated_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulate")]


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_reading_a_value_or_a_size_is_a_wait():
    x = torch.arange(4, device="cuda")
    with simulated_gpu.record_waits() as waits:
        y = x * 2
        assert not waits
        assert y.sum().item() == 12 and len(y[y > 2]) == 2
    assert [kind for kind, _ in waits] == ["stream", "stream"]


def test_a_copy_to_the_host_arrives_only_when_it_is_waited_for():
    copy = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1, 1]


def test_a_kernel_that_overruns_a_tensor_is_refused(simulate):
    from flexbert.kernels.triton.glu import glu_pass

    simulate(kernels="interpreter")
    projected, result = torch.ones(3, 16, device="cuda"), torch.zeros(3, 8, device="cuda")
    glu_pass[1, 1](projected, result, None, 3, 16, 8, True, 4, 8)
    with pytest.raises(Exception, match="out of bounds"):
        glu_pass[1, 1](projected, result, None, 4, 16, 8, True, 4, 8)
