"""Mixtures, schedules and skips."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.data.batch import StepBatch
from flexbert.data.order.plan import Plan, first_phase
from flexbert.data.sources import open_sources
from flexbert.errors import UserError
from tests.data.test_batches import batches_of
from tests.support import faults
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import NO_DROPOUT

DATASET = "train_loader.dataset"
SIZES = {"web": (400, 44), "code": (100, 12), "books": (9, 90)}


@pytest.fixture
def project(project):
    for seed, (name, (count, longest)) in enumerate(SIZES.items()):
        write_dataset(project.folder / "data" / name, make_documents(count, seed, longest))
    return project


def streams(key=None, **weights):
    return [
        f"{DATASET}.streams.{name}={ {'split': name} | ({key: weight} if key else {}) }"
        for name, weight in weights.items()
    ]


def plan_of(project, *overrides):
    loader = project.config(*overrides).train_loader
    return Plan(sources := open_sources(loader), first_phase(loader, sources, 8))


def totals(plan, steps, weigh_by="length"):
    samples = np.concatenate([plan.samples(step) for step in steps])
    counts = np.bincount(samples["source"], samples[weigh_by] if weigh_by else None, len(plan.names))
    return dict(zip(plan.names, counts, strict=True))


def test_token_shares_hold_to_within_a_document_at_every_step(project):
    shares, so_far = {"web": 0.55, "code": 0.3, "books": 0.15}, Counter()
    plan = plan_of(project, *streams("share", **shares))
    for step in range(1, 300):
        now = totals(plan, [step])
        so_far.update(now)
        for name, share in shares.items():
            assert abs(now[name] - share * 256) <= 32 and abs(so_far[name] - share * 256 * step) <= 32


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(
    ("weights", "documents"),
    [
        (streams(web=0, code=0), 4),
        (streams("proportion", web=0.25, code=0.75), 1 / 3),
        (streams("repeat", web=0.5, code=4), 1 / 2),
        (streams("choose", web=30, code=10), 3),
    ],
)
def test_upstreams_weights_count_documents(project, weights, documents, packing):
    counts = totals(plan_of(project, *weights, f"train_loader.sequence_packing={packing}"), range(1, 600), None)
    assert counts["web"] / counts["code"] == pytest.approx(documents, rel=0.03)


def test_temperature_and_its_schedule(project):
    schedule = f"{DATASET}.schedule=[{{at: 51200tok, temperature: 2}}, {{at: 102400tok, shares: {{code: 1}}}}]"
    plan = plan_of(project, *streams(web=0, code=0), schedule)
    natural = plan.lines[1].tokens / plan.lines[0].tokens
    first, second, third = (totals(plan, range(start, start + 200)) for start in (1, 201, 401))
    assert [each["web"] / each["code"] for each in (first, second, third)] == pytest.approx(
        [natural, natural**0.5, 0], rel=0.02
    )


def test_the_masking_rate_follows_its_schedule(project):
    batches = batches_of(project, f"{DATASET}.schedule=[{{at: 25600tok, mlm_probability: 0.05}}]", microbatch_size=8)
    before, after = (sum(batches[step].targets for step in range(start, start + 100)) for start in (1, 101))
    assert before / after == pytest.approx(6, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*streams("proportion", web=1), *streams("repeat", code=2)], "every one a `proportion`"),
        (streams("share", web=0, code=0), "weight of 0"),
        ([*streams(web=0), f"{DATASET}.schedule=[{{at: 5tok, shares: {{wbe: 1}}}}]"], r"streams \['web'\]"),
        (["skip_steps=[9-3]"], "range of them"),
    ],
)
def test_mistakes(project, overrides, message):
    with pytest.raises(UserError, match=message):
        project.config(*overrides)


def test_a_mixture_resumes_exactly_across_an_epochs_end_and_a_scheduled_change(project):
    settings = [*streams("share", web=5, code=3, books=2), "max_duration=20ba"]
    settings += [f"{DATASET}.schedule=[{{at: 2500tok, shares: {{web: 1, code: 1, books: 1}}}}]"]
    settings += ["eval_loader.dataset.streams={held_out: {split: validation}, books: {split: books}}"]
    project.train(*settings, "run_name=unbroken")
    for step in (8, 16):
        project.start(*settings, fault=partial(faults.die_in_save, step)).wait()
    project.train(*settings)
    project.assert_identical("run", "unbroken")
    last = project.metrics()[-1]
    assert last["data/books/epochs"] > 2 > 1 > last["data/web/epochs"] and last["data/code/tokens"] > 1000
    assert (last["metrics/eval/held_out/samples"], last["metrics/eval/books/samples"]) == (11, 9)


def test_no_source_repeats_or_skips_when_shares_and_sources_change(project):
    stages = [{"web": 1, "code": 1}, {"web": 3, "books": 1}, {"web": 1, "code": 2, "books": 1}]
    for number, shares in enumerate(stages, start=1):
        project.train(*streams("share", **shares), f"max_duration={5 * number}ba")
    shown = [project.batch(step, *streams("share", **stages[-1])) for step in range(1, 16)]
    assert [each["batch_digest"] for each in shown] == project.column("batch_digest")
    for name in SIZES:
        seen = [document["index"] for each in shown for document in each["documents"] if document["source"] == name]
        (line,) = plan_of(project, *streams(**{name: 0})).lines
        assert len(seen) > 9 and seen == line.take(0, 9000)["index"][: len(seen)].tolist()


def test_skip_steps_leaves_later_batches_unchanged(project):
    project.train("max_duration=12ba", "run_name=all")
    project.train("max_duration=4ba")
    assert "Passed over steps 7 to 9" in project.train("max_duration=12ba", "skip_steps=[5, 7-9]").log
    digests = dict(zip(project.column("step", "all"), project.column("batch_digest", "all"), strict=True))
    assert project.column("step") == [1, 2, 3, 4, 6, 10, 11, 12] and project.checkpoints() == [4, 10, 12]
    assert project.column("batch_digest") == [digests[step] for step in project.column("step")]
    assert project.column("tokens")[-1] == sum(project.column("batch_tokens"))


def test_splitting_uses_every_token_of_long_documents(project):
    overrides = [f"{DATASET}.split=books", f"{DATASET}.long_documents=split", "train_loader.sequence_packing=false"]
    batches = batches_of(project, *overrides, f"{DATASET}.mlm_probability=0", microbatch_size=8)
    pieces = np.sort(batches.plan.lines[0].take(0, batches.plan.lines[0].epoch_size), order=["index", "piece"])
    assert np.array_equal(batches.collate(pieces, 1)["input_ids"], np.concatenate(make_documents(9, 2, 90)))
    assert "piece" in project.batch(1, *overrides)["documents"][0]


def many_streams(count, first=0):
    """They read the three datasets in turn, each in an order of its own."""
    names = list(SIZES)
    weights = {f"s{number}": {"split": names[number % 3], "share": 1 + number % 5} for number in range(first, count)}
    return f"{DATASET}.streams={weights}"


def test_a_mixture_that_grows_and_shrinks_resumes_exactly_and_no_source_repeats_or_skips(project):
    stages = [many_streams(3), many_streams(14), many_streams(14, first=2), many_streams(14)]
    for number, stage in enumerate(stages, start=1):
        project.train(stage, f"max_duration={6 * number}ba", "eval_interval=0")
    assert [phase.version for phase in open_checkpoint(project.folder / "run").saved.run.phases] == [
        1,
        2,
        2,
        2,
    ]
    shown = [project.batch(step, stages[-1]) for step in range(1, 25)]
    assert [each["batch_digest"] for each in shown] == project.column("batch_digest")
    assert all(abs(each["tokens"] - 256) < 32 for each in shown[6:])

    plan = plan_of(project, stages[-1])
    for line in plan.lines:
        seen = [each["index"] for step in shown for each in step["documents"] if each["source"] == line.source]
        assert len(seen) > 2 and seen == line.take(0, 9000)["index"][: len(seen)].tolist()

    project.train(
        stages[-1], "max_duration=24ba", "eval_interval=0", "run_name=again", "load_path=run/ep0-ba20-rank0.pt", ranks=2
    )
    assert project.column("batch_digest", "again") == project.column("batch_digest")[20:]


def test_a_config_may_list_thousands_of_streams(project):
    streams = "".join(f"      s{number}: {{local: data, split: web, share: 1}}\n" for number in range(1800))
    text = (project.folder / "config.yaml").read_text().replace("    split: train\n", f"    streams:\n{streams}")
    (project.folder / "config.yaml").write_text(text)
    assert len(project.config().train_loader.dataset.streams) == 1800


def test_one_rank_of_a_node_checks_the_sources_and_the_others_open_them_when_needed(project, monkeypatch):
    loader = project.config(many_streams(9)).train_loader
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    expected = Plan(first := open_sources(loader), first_phase(loader, first, 8)).samples(5)

    monkeypatch.setenv("LOCAL_RANK", "1")
    (project.folder / "data").rename("away")
    plan = Plan(second := open_sources(loader), first_phase(loader, second, 8))
    with pytest.raises(UserError, match="There is no dataset"):  # asking again checks again
        open_sources(loader)
    (project.folder / "away").rename("data")
    assert np.array_equal(plan.samples(5), expected) and np.array_equal(second["s4"][7], first["s4"][7])


def test_each_sources_loss_is_the_mean_over_its_targets(project):
    settings = [*streams("share", web=1, code=1), NO_DROPOUT, "train_loader.batch_size_warmup_tokens=null"]
    project.train(*settings, "max_duration=9ba", "save_interval=8ba", ranks=2)
    model, batches = flexbert.load_model("run/ep0-ba8-rank0.pt"), batches_of(project, *settings, microbatch_size=8)
    samples = batches.plan.samples(9)
    for number, name in enumerate(batches.plan.names):
        alone = StepBatch.single(batches.collate(samples[samples["source"] == number], 9))
        loss = model(**alone.inputs, packing=alone.packing).loss.item()
        assert project.metrics()[-1][f"data/{name}/loss"] == pytest.approx(loss, abs=1e-5)


def test_many_sources_take_turns_in_the_metrics_whatever_restarts_come_between(project):
    settings = [many_streams(30), "eval_interval=0", "scheduler.t_decay=0dur"]
    project.train(*settings, "max_duration=15ba", "run_name=unbroken")
    for steps in (7, 15):
        project.train(*settings, f"max_duration={steps}ba")
    found, expected = (
        [{k: v for k, v in each.items() if k.startswith("data/")} for each in project.metrics(run)]
        for run in ("run", "unbroken")
    )
    assert found == expected and max(map(len, found)) <= 30 and len(set().union(*found)) == 90
