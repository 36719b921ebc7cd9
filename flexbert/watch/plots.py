"""A picture of a run: loss, learning rate and throughput, with its restarts, spikes and rollbacks."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.errors import UserError, import_extra
from flexbert.watch.metrics_file import NAME, read_backwards
from flexbert.watch.spikes import SpikeLog

_POINTS = 300
_PANELS = {"loss": "Loss", "lr": "Learning rate", "tokens_per_second": "Tokens a second"}


def plot_run(folder: Path, out: Path) -> None:
    series = defaultdict(list)
    for record in read_backwards(folder):
        for key in record:
            if key in _PANELS or key == "resumed" or (key.startswith("metrics/eval") and key.endswith("/loss")):
                series[key].append((record["step"], record[key]))
    if not series:
        raise UserError(f"{folder / NAME} has no steps yet. Name the save_folder of a run that has trained.")

    figure = import_extra("matplotlib.figure", "plots").Figure((9, 8), layout="constrained")
    panels = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
    for panel, (key, title) in zip(panels, _PANELS.items(), strict=True):
        _draw(panel, np.array(series.pop(key)[::-1]), smooth=key != "lr")
        panel.set_ylabel(title)
        for number, (step, _) in enumerate(series["resumed"]):
            panel.axvline(step - 0.5, color="0.4", linestyle=":", linewidth=1, label=None if number else "restart")
    del series["resumed"]
    for color, (key, points) in enumerate(sorted(series.items()), start=1):
        label = key.removeprefix("metrics/").removesuffix("/loss")
        panels[0].plot(*zip(*points, strict=True), "o-", color=f"C{color}", markersize=3, label=label)

    _mark(panels[0], SpikeLog.read(folder) or SpikeLog())
    panels[0].legend(frameon=False)
    panels[0].set_title(folder.resolve().name)
    panels[1].ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    panels[2].set_ylim(bottom=0)
    panels[2].set_xlabel("Step")
    try:
        figure.savefig(out, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {out}: {error}. Choose another --out.") from None


def _mark(panel: Any, decisions: SpikeLog) -> None:
    for skipped, label, marker in ((False, "spike", "^"), (True, "skipped spike", "x")):
        if spikes := [(each.first, each.loss) for each in decisions.spikes if each.skipped == skipped]:
            panel.plot(*zip(*spikes, strict=True), marker, color="C3", label=label)
    for number, each in enumerate(decisions.rollbacks):
        panel.axvspan(each.first - 0.5, each.last + 0.5, color="C3", alpha=0.2, label=None if number else "rollback")


def _draw(panel: Any, points: np.ndarray, smooth: bool) -> None:
    """Means over bins of steps, in a band from their least to their most, so that a spike still shows."""
    size = -(-len(points) // (_POINTS if smooth else 10 * _POINTS))
    bins = np.split(points, range(size, len(points), size))
    steps, means = np.array([each.mean(axis=0) for each in bins]).T
    panel.plot(steps, means, linewidth=1.3, label="train")
    least, most = np.array([(each[:, 1].min(), each[:, 1].max()) for each in bins]).T
    panel.fill_between(steps, least, most, alpha=0.2, linewidth=0)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
