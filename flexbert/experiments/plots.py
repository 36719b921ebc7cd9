"""The picture of `flexbert report`: losses, scores, gradient norm, learning rate and throughput, by tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flexbert.errors import UserError, import_extra
from flexbert.system.files import atomic_write, write_output

STANDARD_ERROR = "standard_error"  # logged beside a probe's metric

_POINTS = 300
_MAX_LINES = 8  # of sources or evaluation sets in a panel
_MAX_METRICS = 4
_LINE_STYLES = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 3)), (0, (3, 1, 3, 4)))
_MARKERS = {"spike": "^", "skipped spike": "x"}
_RULES = {"restart": ":", "rollback": "-", "new stage": "-"}  # any other event is a change of the data
_NORMS = ("grad_norm", "gradient_norms/l2_norm", "l2_norm/grad/global")  # older runs have only their callbacks'


class Event(NamedTuple):
    """Something that happened at a point in a run. With a `loss`, it is drawn as a marker on the loss curve."""

    tokens: float
    label: str
    loss: float | None = None


@dataclass
class Curve:
    """One run, or stages that follow one another."""

    name: str
    series: dict[str, np.ndarray]  # by metric, [points, 2]: tokens and values
    events: list[Event] = field(default_factory=list)
    best: dict[str, tuple[float, float]] = field(default_factory=dict)  # the best checkpoint's point, by metric


class Panel(NamedTuple):
    """One plot in the picture."""

    title: str
    lines: dict[str, str]  # for each metric, the name of its evaluation set or source, or ""
    is_evaluation: bool = False


def is_drawn(key: str) -> bool:
    """Return whether the picture uses this key of metrics.jsonl."""
    is_score = key.startswith(("metrics/eval/", "probe/")) and not key.endswith(("/samples", "/seconds"))
    is_source = key.startswith("data/") and key.endswith(("/loss", "/epochs"))
    return is_score or is_source or key in ("loss", "lr", "tokens_per_second", *_NORMS)


def plot_curves(curves: list[Curve], out: Path, in_run_folder: bool = False) -> None:
    """Write the picture. In every panel a curve has the same colour, and a set or source the same line style.

    Args:
        curves: What to draw.
        out: The file to write. Its suffix decides the format.
        in_run_folder: Whether `out` is a run's own report, which is always replaced.
    """
    panels = list(_panels(curves))
    rows = 1 + len(panels) // 2
    figure = import_extra("matplotlib.figure", "plots").Figure((12, 1.5 + 2.4 * rows), layout="constrained")
    grid = figure.add_gridspec(rows, 2, height_ratios=[1.7] + [1] * (rows - 1))
    top = figure.add_subplot(grid[0, :])
    others = [figure.add_subplot(grid[divmod(place + 2, 2)], sharex=top) for place in range(len(panels) - 1)]
    names = list(dict.fromkeys(name for panel in panels for name in panel.lines.values() if name))
    styles = {"": _LINE_STYLES[0]} | {name: _LINE_STYLES[place % _MAX_LINES] for place, name in enumerate(names)}
    colours = [_colour(number, len(curves)) for number in range(len(curves))]
    for axes, panel in zip([top, *others], panels, strict=True):
        for curve, colour in zip(curves, colours, strict=True):
            _draw_curve(axes, panel, curve, colour, styles)
        _label_panel(axes, panel, styles)
    for curve, colour in zip(curves, colours, strict=True):
        _mark_events(top, curve, colour)
    top.xaxis.set_major_formatter(lambda tokens, _: _format_tick(tokens))
    for axes in (top, *others[-2:]):
        axes.set_xlabel("Tokens")
    for axes in figure.axes:
        _add_legend(axes)
    handles = [top.plot([], [], color=colour)[0] for colour in colours]
    columns = max(1, min(4, 120 // max(len(curve.name) + 8 for curve in curves)))
    legend = figure.legend(handles, ["name"] * len(handles), loc="outside upper center", ncols=columns, frameon=False)
    for text, curve in zip(legend.get_texts(), curves, strict=True):
        text.set_text(_escape_dollars(curve.name))  # as a label, a name that starts with "_" would be dropped

    file_format = out.suffix[1:].lower() or "png"
    if file_format not in figure.canvas.get_supported_filetypes():
        raise UserError(f"Cannot write {out}: {file_format} is not a picture format. End --out in .png, .svg or .pdf.")
    with atomic_write(out, durable=False) if in_run_folder else write_output(out) as file:
        figure.savefig(file, format=file_format, dpi=120)


def _panels(curves: list[Curve]) -> Iterator[Panel]:
    """Yield the panels that some curve has data for, starting with the training loss."""
    keys = sorted({key for curve in curves for key in curve.series})
    yield Panel("Training loss", {"loss": ""})

    by_metric: dict[str, dict[str, str]] = {}
    for key in keys:
        if key.startswith("metrics/eval/"):
            set_name, _, metric = key.removeprefix("metrics/eval/").rpartition("/")
            by_metric.setdefault(metric, {})[key] = set_name
    deciding = {key.rpartition("/")[2] for curve in curves for key in curve.best}
    for metric in sorted(by_metric, key=lambda metric: (metric != "loss", metric not in deciding))[:_MAX_METRICS]:
        yield Panel(f"Evaluation {metric}", dict(list(by_metric[metric].items())[:_MAX_LINES]), is_evaluation=True)
    for key in keys:
        if key.startswith("probe/") and not key.endswith(STANDARD_ERROR):
            yield Panel(key, {key: ""}, is_evaluation=True)

    norms = {next((key for key in _NORMS if key in curve.series), "") for curve in curves} - {""}
    if norms:
        yield Panel("Gradient norm", dict.fromkeys(sorted(norms), ""))
    yield Panel("Learning rate", {"lr": ""})
    yield Panel("Tokens a second", {"tokens_per_second": ""})

    epochs = {key: points[-1, 1] for curve in curves for key, points in curve.series.items() if key.endswith("/epochs")}
    sources = sorted(key.removesuffix("/epochs") for key in sorted(epochs, key=lambda x: -epochs[x])[:_MAX_LINES])
    some = f" (the {len(sources)} most repeated of {len(epochs):,})" if len(sources) < len(epochs) else ""
    for metric in ("loss", "epochs"):
        lines = {f"{name}/{metric}": name.removeprefix("data/") for name in sources if f"{name}/{metric}" in keys}
        if lines:
            yield Panel(f"{metric.capitalize()} by source{some}", lines)


def _draw_curve(axes: Any, panel: Panel, curve: Curve, colour: Any, styles: dict[str, Any]) -> None:
    """Plot one run's metrics in a panel, with error bars and a star at the best checkpoint where it has them."""
    for key, name in panel.lines.items():
        if key not in curve.series:
            continue
        points = curve.series[key]
        style = {"color": colour, "linestyle": styles[name], "linewidth": 1.2}
        if panel.is_evaluation:
            axes.plot(*points.T, marker="o", markersize=3.5, **style)
        else:
            _draw_binned(axes, points, 10 * _POINTS if key == "lr" else _POINTS, **style)
        errors = curve.series.get(f"{key.rpartition('/')[0]}/{STANDARD_ERROR}")
        if errors is not None:
            values = np.interp(errors[:, 0], *points.T)
            axes.errorbar(errors[:, 0], values, errors[:, 1], fmt="none", color=colour, linewidth=0.8, capsize=2)
        if key in curve.best:
            axes.plot(*curve.best[key], "*", color=colour, markersize=13, markeredgecolor="black")
            axes.plot([], [], "*", color="white", markersize=10, markeredgecolor="black", label="best checkpoint")


def _draw_binned(axes: Any, points: np.ndarray, bin_count: int, **style: Any) -> None:
    """Draw the mean of each bin of steps, in a band from its minimum to its maximum, so that a spike still shows."""
    size = -(-len(points) // bin_count)
    bins = np.split(points, range(size, len(points), size))
    tokens, means = np.array([each.mean(axis=0) for each in bins]).T
    axes.plot(tokens, means, **style)
    least, most = np.array([(each[:, 1].min(), each[:, 1].max()) for each in bins]).T
    axes.fill_between(tokens, least, most, color=style["color"], alpha=0.15, linewidth=0)


def _label_panel(axes: Any, panel: Panel, styles: dict[str, Any]) -> None:
    """Set a panel's title, grid and y axis, and add legend entries for its line styles."""
    for name in filter(None, panel.lines.values()):
        axes.plot([], [], color="0.3", linestyle=styles[name], linewidth=1.2, label=f" {_escape_dollars(name)}")
    axes.set_title(_escape_dollars(panel.title), loc="left", fontsize=10)
    if panel.lines.keys() & set(_NORMS):
        axes.set_yscale("log")
    elif "tokens_per_second" in panel.lines:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(lambda tokens, _: _format_tick(tokens))
    elif "lr" in panel.lines:
        axes.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
        axes.yaxis.get_offset_text().set(x=1, horizontalalignment="right")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _mark_events(axes: Any, curve: Curve, colour: Any) -> None:
    """Draw a curve's events. The legend names spikes and restarts, which can be many; others get a label in place."""
    for tokens, label, loss in curve.events:
        if loss is not None:
            axes.plot(tokens, loss, _MARKERS[label], color=colour, label=label)
        elif label in ("restart", "rollback"):
            axes.axvline(tokens, color=colour, ls=_RULES[label], lw=1, label=label)
        else:
            axes.axvline(tokens, color=colour, linestyle=_RULES.get(label, "--"), linewidth=0.8)
            place = {"xycoords": ("data", "axes fraction"), "xytext": (3, 0), "textcoords": "offset points"}
            if not any(text.xy[0] == tokens and text.get_text() == label for text in axes.texts):
                axes.annotate(label, (tokens, 0.98), rotation=90, va="top", color="0.3", fontsize=8, **place)


def _add_legend(axes: Any) -> None:
    if named := {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(named.values(), named, frameon=False, fontsize=8, ncols=1 + len(named) // 5)


def _colour(number: int, count: int) -> Any:
    """Return the matplotlib colour of curve `number` out of `count`."""
    from matplotlib import colormaps

    return f"C{number}" if count <= 10 else colormaps["turbo"](number / (count - 1))


def _escape_dollars(text: str) -> str:
    """Escape dollar signs, which matplotlib reads as mathematics."""
    return text.replace("$", r"\$")


def _format_tick(count: float) -> str:
    """Format a count for an axis, as in `1.5M` or `20B`."""
    power = int(np.clip(np.log10(max(1, abs(count))) // 3, 0, 4))
    return f"{count / 1000**power:g}{' kMBT'[power]}".strip()
