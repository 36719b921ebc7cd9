import json

import pytest

from flexbert.config.duration import Duration
from flexbert.config.optimization import SchedulerConfig
from flexbert.config.timeline import Clock, Timeline
from flexbert.errors import UserError
from flexbert.optim.schedules import Schedule


def schedule_of(max_duration="100ba", **options):
    schedule, timeline = (
        Schedule(SchedulerConfig(**options)),
        Timeline(Duration.parse(max_duration), Duration(50, "sp")),
    )
    return lambda now: schedule(Clock(timeline, now, now, now))


@pytest.mark.parametrize("case", range(10))
def test_the_schedules_are_upstreams(shared, case):
    case = json.loads((shared / "reference/schedules.json").read_text())["lr"][case]
    schedule = schedule_of(case["max_duration"], **case["args"])
    for tokens, expected in zip(case["tokens"], case["multiplier"], strict=True):
        if expected is None:  # upstream divides by zero
            expected = 1.0
        if tokens <= Duration.parse(case["max_duration"]).value:  # no step starts past the end
            assert schedule(tokens) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "constant_with_warmup", "t_warmup": "20ba"}, [0, 0.5, 1, 1, 1]),
        ({"name": "linear_decay_with_warmup", "t_warmup": "0.2dur", "alpha_f": 0.2}, [0, 0.5, 1, 0.6, 0.2]),
        ({"name": "cosine_with_warmup", "t_warmup": "20ba"}, [0, 0.5, 1, 0.5, 0]),
        ({"name": "warmup_stable_decay", "t_warmup": "20tok", "t_decay": "50ba"}, [0, 0.5, 1, 0.8, 0]),
        ({"name": "warmup_stable_decay", "t_decay": "0tok"}, [1, 1, 1, 1, 1]),
        ({"name": "one_minus_sqrt", "t_decay": "40ba"}, [1, 1, 1, 1, 0]),
        ({"name": "linear_decay_with_warmup", "max_duration": "2ep", "t_warmup": "0.4ep"}, [0, 0.5, 1, 0.5, 0]),
    ],
)
def test_the_shapes(options, expected):
    assert list(map(schedule_of(**options), [0, 10, 20, 60, 100])) == pytest.approx(expected, abs=1e-9)


def test_units_that_cannot_be_compared_are_refused():
    with pytest.raises(UserError, match=r"scheduler\.t_warmup counts tok"):
        schedule_of(name="cosine_with_warmup", t_warmup="5tok")(0)
