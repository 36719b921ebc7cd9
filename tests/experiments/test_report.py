"""flexbert report."""

import json
from pathlib import Path

import numpy as np
import pytest

import flexbert
from flexbert.experiments.compare import curves_of, read_runs
from flexbert.watch.spikes import Spike, SpikeLog
from tests.experiments.test_plan import CHANGE, MIXTURE
from tests.support.project import Project, command

SETTINGS = [*MIXTURE, "train_loader.num_workers=0", "device_train_microbatch_size=8", "max_duration=12ba"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("runs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        for name, own in {
            "first": [CHANGE, "eval_first=true"],
            "other": ["optimizer.lr=1e-3", "max_duration=4ba"],
            "second": ["load_path=runs/first", "reset_time=true", "max_duration=3ba"],
            "branch": [CHANGE, "load_path=runs/first/ep0-ba4-rank0.pt", "max_duration=6ba"],
        }.items():
            flexbert.train("config.yaml", *SETTINGS, *own, f"save_folder=runs/{name}")
    return project


def curves(project, *names):
    return curves_of(read_runs([project.folder / "runs" / name for name in names]))


def test_it_gives_the_settings_that_differ_and_the_final_scores(trained, monkeypatch):
    monkeypatch.chdir(trained.folder)
    found = json.loads(command("report", "runs/first", "runs/other", "--json", "--out", "both.svg"))
    assert found["settings"].keys() == {"optimizer.lr", "max_duration", "eval_first", "train_loader.dataset.schedule"}
    assert found["settings"]["optimizer.lr"] == {"first": 3e-3, "other": 1e-3}
    for name in ("first", "other"):
        last = trained.metrics(f"runs/{name}")[-1]
        for key in ("step", "tokens", "metrics/eval/loss", "metrics/eval/masked_accuracy"):
            assert found["scores"][name][key] == last[key]
    losses, short = trained.column("loss", "runs/first"), trained.metrics("runs/other")[-1]
    assert found["scores"]["first"]["loss"] == pytest.approx(np.mean(losses[-3:]))
    longer, shorter = found["at_equal_tokens"]["first"], found["at_equal_tokens"]["other"]
    reached = sum(tokens <= short["tokens"] for tokens in trained.column("tokens", "runs/first"))
    assert (longer["tokens"], longer["loss"]) == (short["tokens"], losses[reached - 1])
    assert (shorter["loss"], shorter["metrics/eval/loss"]) == (short["loss"], short["metrics/eval/loss"])
    initial, tenth = trained.metrics("runs/first")[0]["initial/metrics/eval/loss"], trained.metrics("runs/first")[9]
    slope = (tenth["metrics/eval/loss"] - initial) / tenth["tokens"]
    assert longer["metrics/eval/loss"] == pytest.approx(initial + slope * short["tokens"])
    picture = Path("both.svg").read_text()
    assert all(text in picture for text in ("Evaluation loss", "Epochs by source", "tiny", "new mixture, masking 15%"))


def test_a_stage_joins_the_run_that_it_follows_and_a_branch_leaves_it(trained):
    first, second, branch = (trained.column("tokens", f"runs/{name}") for name in ("first", "second", "branch"))
    (joined,) = curves(trained, "second", "first")
    assert joined.name == "first → second"
    assert joined.series["loss"][:, 0].tolist() == [*first, *(first[-1] + tokens for tokens in second)]
    assert joined.series["metrics/eval/loss"][0].tolist() == [
        0,
        trained.metrics("runs/first")[0]["initial/metrics/eval/loss"],
    ]
    assert (first[-1], "new stage", None) in joined.events
    apart = {curve.name: curve.series["loss"][:, 0].tolist() for curve in curves(trained, "")}
    assert apart.keys() == {"first", "second", "branch", "other"}
    assert apart["branch"] == branch == first[4:6] and apart["second"][0] == first[-1] + second[0]


def test_events_stand_at_their_steps(trained):
    folder, tokens = trained.folder / "runs/first", trained.column("tokens", "runs/first")
    SpikeLog(spikes=[Spike(first=3, last=3, loss=9.0, skipped=True)]).write(folder)
    (curve,) = curves(trained, "first")
    drawn = np.diff([0, *trained.column("data/tiny/tokens", "runs/first")])
    last = np.flatnonzero(drawn == drawn[0])[-1]  # of the steps under the old shares
    assert curve.events == [(tokens[2], "skipped spike", 9.0), (tokens[last], "new mixture, masking 15%", None)]


def write_made_up_run(folder, level):
    """Two evaluation sets, a probe, and a best checkpoint at step 20."""
    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, 41):
            record = {"step": step, "tokens": 100 * step, "loss": level / step, "lr": 0.1, "tokens_per_second": 9}
            if step % 10 == 0:
                for name, shift in (("dev", 0), ("ood", -0.2)):
                    record |= {f"metrics/eval/{name}/f1": 0.9 - abs(step - 20) / 50 / level + shift}
                    record |= {f"metrics/eval/{name}/loss": level / step - shift}
                record |= {"probe/topic/accuracy": step / 50 / level, "probe/topic/standard_error": 0.03}
            print(json.dumps(record), file=file)
    best = {"metric": "f1", "f1": 0.9, "step": 20, "sets": {"dev": {"f1": 0.9}, "ood": {"f1": 0.7}}}
    (folder / "metrics.json").write_text(json.dumps(best))


def test_colours_styles_the_best_checkpoint_and_error_bars(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    write_made_up_run(tmp_path / "a", 1)
    write_made_up_run(tmp_path / "b", 2)
    assert json.loads(command("report", tmp_path, "--json"))["at_equal_tokens"] == {}
    panels = {axes.get_title("left"): axes for axes in figures[0].axes}

    def drawn(title, marker):
        return [line for line in panels[title].lines if line.get_marker() == marker and len(line.get_xdata())]

    for title in ("Evaluation loss", "Evaluation f1"):
        looks = [(line.get_color(), line.get_linestyle()) for line in drawn(title, "o")]
        assert looks == [("C0", "-"), ("C0", "--"), ("C1", "-"), ("C1", "--")]
    assert [line.get_xydata().tolist() for line in drawn("Evaluation f1", "*")] == [[[2000, 0.9]]] * 2
    bar = panels["probe/topic/accuracy"].collections[0].get_segments()[0]
    assert bar.ravel().tolist() == pytest.approx([1000, 0.17, 1000, 0.23])
