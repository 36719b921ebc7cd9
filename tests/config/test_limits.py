"""Numbers with too many zeros, and callbacks with misnamed events."""

import pytest

import flexbert
from flexbert.errors import UserError
from tests.support.project import command


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("train config.yaml model.model_config.num_hidden_layers=5000", "num_hidden_layers is 5,000, past"),
        ("plan config.yaml global_train_batch_size=8000000000", "past the limit of 1,048,576"),
        ("plan config.yaml train_loader.num_workers=20000", "past the limit of 1,024"),
        ("plan config.yaml max_duration=1e999999999tok", "Check its zeros"),
        ("plan config.yaml skip_steps=[5-500000000000000]", "skip_steps is"),
        (f"plan config.yaml train_loader.dataset.shuffle_seed={10**30}", "shuffle_seed is"),
        ("plan config.yaml --devices 80000000", "--devices is 80,000,000"),
        ("batch config.yaml --step 20000000000", "--step is"),
        ("index data --max-seq-len 5000000000", "--max-seq-len is"),
        ("evaluate run --seeds 3000000", "--seeds is"),
    ],
)
def test_a_number_past_its_limit_is_refused(project, arguments, phrase):
    assert phrase in command(*arguments.split(), code=2)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("on_train_batch_end", "after_step"),
        ("batch_end", "after_step"),
        ("afterstep", "after_step"),
        ("on_evaluate", "after_eval"),
        ("on_save", "after_save"),
        ("fit_start", "on_start"),
        ("on_train_end", "on_end"),
        ("load_statedict", "load_state_dict"),
    ],
)
def test_a_misnamed_event_is_refused_with_the_nearest(name, nearest):
    with pytest.raises(UserError, match=f"Mine.{name} is not an event.*Did you mean {nearest}"):
        type("Mine", (flexbert.Callback,), {name: lambda self, run: None})


def test_a_helper_may_be_named_like_an_event():
    class Mine(flexbert.Callback):
        def after_step(self, run):
            return self.after_warmup(run)

        def after_warmup(self, run):
            return run > 3

    assert Mine().after_step(4)
