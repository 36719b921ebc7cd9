"""A picture of runs by the tokens trained: loss, probes, gradient norm, rate, throughput and sources."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flexbert.errors import UserError, import_extra
from flexbert.system.files import atomic_write

_POINTS = 300
_SOURCES_DRAWN = 8
_LINE_STYLES = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 3)), (0, (3, 1, 3, 4)))
_MARKERS = {"spike": "^", "skipped spike": "x"}
_RULES = {"restart": ":", "rollback": "-", "new stage": "-"}  # any other event is a change of the data
_NORMS = ("grad_norm", "gradient_norms/l2_norm", "l2_norm/grad/global")  # older runs have only their callbacks'


class Event(NamedTuple):
    """Something that happened at a place in a run. With a `loss`, it is a point on that curve."""

    tokens: float
    label: str
    loss: float | None = None


@dataclass
class Curve:
    """One run, or stages that follow one another."""

    name: str
    series: dict[str, np.ndarray]  # by metric, [points, 2]: tokens and values
    events: list[Event] = field(default_factory=list)


class Panel(NamedTuple):
    """Its `lines` give each metric's label. Those in `sparse` are evaluations, and get markers."""

    title: str
    lines: dict[str, str]
    sparse: bool = False


def is_drawn(key: str) -> bool:
    is_score = key.startswith(("metrics/eval/", "probe/")) and not key.endswith(("/samples", "/seconds"))
    is_source = key.startswith("data/") and key.endswith(("/loss", "/epochs"))
    return is_score or is_source or key in ("loss", "lr", "tokens_per_second", *_NORMS)


def plot_curves(curves: list[Curve], out: Path) -> None:
    """A curve has one colour throughout. A single curve spends the colours on its sources and sets instead."""
    panels = list(_panels(curves))
    rows = 1 + len(panels) // 2
    figure = import_extra("matplotlib.figure", "plots").Figure((12, 1.5 + 2.4 * rows), layout="constrained")
    grid = figure.add_gridspec(rows, 2, height_ratios=[1.7] + [1] * (rows - 1))
    top = figure.add_subplot(grid[0, :])
    others = [figure.add_subplot(grid[divmod(place + 2, 2)], sharex=top) for place in range(len(panels) - 1)]
    for axes, panel in zip([top, *others], panels, strict=True):
        _draw_panel(axes, panel, curves)
    for number, curve in enumerate(curves):
        _mark(top, curve, _colour(number, len(curves)) if len(curves) > 1 else "0.3")
    top.set_title(_plain(curves[0].name) if len(curves) == 1 else "Loss", loc="left")
    top.set_ylabel("Loss")
    top.xaxis.set_major_formatter(lambda tokens, _: _short(tokens))
    for axes in (top, *others[-2:]):
        axes.set_xlabel("Tokens")
    for axes in figure.axes:
        _add_legend(axes)
    if len(curves) > 1:
        keys = [top.plot([], [], color=_colour(number, len(curves)))[0] for number in range(len(curves))]
        columns = max(1, min(4, 120 // max(len(curve.name) + 8 for curve in curves)))
        legend = figure.legend(keys, ["name"] * len(keys), loc="outside upper center", ncols=columns, frameon=False)
        for text, curve in zip(legend.get_texts(), curves, strict=True):
            text.set_text(_plain(curve.name))
    try:
        with atomic_write(out, durable=False) as file:
            figure.savefig(file, format=out.suffix[1:] or "png", dpi=120)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {out}: {getattr(error, 'strerror', error)}. Choose another --out.") from None


def _panels(curves: list[Curve]) -> Iterator[Panel]:
    """Those that some curve has data for. The first is the loss."""
    keys = sorted({key for curve in curves for key in curve.series})
    evaluated = {key: key.removeprefix("metrics/") for key in keys if key.startswith("metrics/eval/")}
    losses = {key: label.removesuffix("/loss") for key, label in evaluated.items() if key.endswith("/loss")}
    yield Panel("", {"loss": "train", **dict(list(losses.items())[: _SOURCES_DRAWN - 1])})
    yield from (Panel(key, {key: ""}, sparse=True) for key in keys if key.startswith("probe/"))
    if scores := [key for key in evaluated if key not in losses][:_SOURCES_DRAWN]:
        yield Panel("Evaluation", {key: key.removeprefix("metrics/eval/") for key in scores}, sparse=True)
    if norms := {next((key for key in _NORMS if key in curve.series), "") for curve in curves} - {""}:
        yield Panel("Gradient norm", dict.fromkeys(sorted(norms), ""))
    yield Panel("Learning rate", {"lr": ""})
    yield Panel("Tokens a second", {"tokens_per_second": ""})

    epochs = {key: points[-1, 1] for curve in curves for key, points in curve.series.items() if key.endswith("/epochs")}
    sources = sorted(key.removesuffix("/epochs") for key in sorted(epochs, key=lambda x: -epochs[x])[:_SOURCES_DRAWN])
    some = f" (the {len(sources)} most repeated of {len(epochs):,})" if len(sources) < len(epochs) else ""
    for metric in ("loss", "epochs"):
        if lines := {f"{name}/{metric}": name.removeprefix("data/") for name in sources if f"{name}/{metric}" in keys}:
            yield Panel(f"{metric.capitalize()} by source{some}", lines)


def _draw_panel(axes: Any, panel: Panel, curves: list[Curve]) -> None:
    for place, (key, label) in enumerate(panel.lines.items()):
        is_sparse = panel.sparse or key.startswith("metrics/eval/")
        variant = place if label else 0
        style: dict[str, Any] = {"markersize": 3.5, "linewidth": 1.2, "marker": "o" if is_sparse else None}
        style["linestyle"] = _LINE_STYLES[variant if len(curves) > 1 else 0]
        for number, curve in enumerate(curves):
            if (points := curve.series.get(key)) is not None:
                colour = _colour(number, len(curves)) if len(curves) > 1 else f"C{variant}"
                _draw(axes, points, smooth=not is_sparse and key != "lr", color=colour, **style)
        if label:
            axes.plot([], [], color="0.3" if len(curves) > 1 else f"C{variant}", label=f" {_plain(label)}", **style)
    axes.set_title(_plain(panel.title), loc="left", fontsize=10)
    if panel.lines.keys() & set(_NORMS):
        axes.set_yscale("log")
    elif "tokens_per_second" in panel.lines:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(lambda tokens, _: _short(tokens))
    elif "lr" in panel.lines:
        axes.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
        axes.yaxis.get_offset_text().set(x=1, horizontalalignment="right")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw(axes: Any, points: np.ndarray, smooth: bool, **style: Any) -> None:
    """Means over bins of steps, in a band from their least to their most, so that a spike still shows."""
    size = -(-len(points) // (_POINTS if smooth else 10 * _POINTS))
    bins = np.split(points, range(size, len(points), size))
    tokens, means = np.array([each.mean(axis=0) for each in bins]).T
    axes.plot(tokens, means, **style)
    least, most = np.array([(each[:, 1].min(), each[:, 1].max()) for each in bins]).T
    axes.fill_between(tokens, least, most, color=style["color"], alpha=0.15, linewidth=0)


def _mark(axes: Any, curve: Curve, colour: Any) -> None:
    """Spikes and restarts can be many, so the legend names them. Other events are named where they stand."""
    for tokens, label, loss in curve.events:
        if loss is not None:
            axes.plot(tokens, loss, _MARKERS[label], color="C3", label=label)
        elif label in ("restart", "rollback"):
            axes.axvline(tokens, color="C3" if label == "rollback" else colour, ls=_RULES[label], lw=1, label=label)
        else:
            axes.axvline(tokens, color=colour, linestyle=_RULES.get(label, "--"), linewidth=0.8)
            place = {"xycoords": ("data", "axes fraction"), "xytext": (3, 0), "textcoords": "offset points"}
            if not any(text.xy[0] == tokens and text.get_text() == label for text in axes.texts):
                axes.annotate(label, (tokens, 0.98), rotation=90, va="top", color="0.3", fontsize=8, **place)


def _add_legend(axes: Any) -> None:
    if named := {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(named.values(), named, frameon=False, fontsize=8, ncols=1 + len(named) // 5)


def _colour(number: int, count: int) -> Any:
    from matplotlib import colormaps

    return f"C{number}" if count <= 10 else colormaps["turbo"](number / (count - 1))


def _plain(text: str) -> str:
    """matplotlib reads what lies between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def _short(count: float) -> str:
    power = int(np.clip(np.log10(max(1, abs(count))) // 3, 0, 4))
    return f"{count / 1000**power:g}{' kMBT'[power]}".strip()
