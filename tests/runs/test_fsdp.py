"""`fully_shard`, on CPUs."""

from functools import partial

import pytest
import torch

from flexbert.errors import UserError
from tests.support import faults
from tests.support.project import NO_DROPOUT

SETTINGS = [NO_DROPOUT, "scheduler.t_decay=0ba", "train_loader.batch_size_warmup_tokens=null", "eval_interval=3ba"]
SETTINGS += ["algorithms.ema.half_life=3ba", "callbacks.log_grad_norm.batch_log_interval=1", "save_interval=3ba"]
SHARDED = "fsdp_config.sharding_strategy=FULL_SHARD"
# The gloo of torch 2.7 cannot average over replicas.
HYBRID = SHARDED if torch.__version__ < "2.8" else "fsdp_config.data_parallel_replicate_degree=2"
CLIP = "algorithms.gradient_clipping={{clipping_type: {}, clipping_threshold: 0.1}}"


@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ([CLIP.format("norm")], [(2, "fsdp_config.activation_checkpointing=true"), (3, SHARDED), (2, "seed=17")]),
        (
            [CLIP.format("adaptive"), "optimizer.name=adamw"],
            [(1, SHARDED), (4, HYBRID), (3, "fsdp_config={}")],
        ),
    ],
)
def test_it_trains_as_one_rank_does_and_resumes_on_any_layout(project, settings, layouts):
    project.train(*SETTINGS, *settings, "max_duration=9ba", "run_name=plain")
    for end, (ranks, layout) in zip((3, 6, 9), layouts, strict=True):
        log = project.train(*SETTINGS, *settings, layout, f"max_duration={end}ba", ranks=ranks).log
        assert ("is sharded over" in log) == (ranks > 1 and "fsdp" in layout)
    for key in ("loss", "gradient_norms/l2_norm"):
        assert project.column(key) == pytest.approx(project.column(key, "plain"), abs=1e-5)
    assert project.metrics()[5]["metrics/eval/loss"] == pytest.approx(project.metrics("plain")[5]["metrics/eval/loss"])
    torch.testing.assert_close(project.weights(), project.weights("plain"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "option"),
    [
        (torch.bfloat16, "fsdp_config.sharding_strategy=shard_grad_op"),
        (torch.float16, "fsdp_config.activation_cpu_offload=true"),
    ],
)
def test_in_16_bits_it_stays_near_fp32_and_resumes_exactly(project, dtype, option):
    launch = {"ranks": 2, "fault": partial(faults.as_on_a_gpu, dtype)}
    project.train(*SETTINGS, "max_duration=6ba", "run_name=plain")
    project.train(*SETTINGS, option, "max_duration=6ba", "run_name=unbroken", **launch)
    for end in (3, 6):
        project.train(*SETTINGS, option, f"max_duration={end}ba", **launch)
    project.assert_identical("run", "unbroken")
    assert project.column("loss") == pytest.approx(project.column("loss", "plain"), abs=0.03)
    assert project.column("loss") != pytest.approx(project.column("loss", "plain"), abs=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("fsdp_config.sharding_stratgy=FULL_SHARD", "Did you mean 'sharding_strategy'"),
        ("fsdp_config.state_dict_type=sharded", "must be full"),
    ],
)
def test_settings_that_cannot_work(project, override, message):
    with pytest.raises(UserError, match=message):
        project.config(override)
