"""Plots, as SVG."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sqs_bench.summary import Estimate

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_LEGEND_INCHES = 1.2
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "sqs", "font.size": 9.5, "text.parse_math": False}


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Mapping[float, float]]
    log_x: bool = False
    level: float | None = None  # A dashed line across,
    level_name: str = ""  # and its name in the legend.


@dataclass(frozen=True)
class Tiles:
    title: str
    x_label: str
    y_label: str
    cells: Mapping[tuple[float, float], tuple[str, str]]  # By x and y: a name, which gives the colour, and a text.


def lines(panels: Sequence[Panel], title: str = "", caption: str = "") -> bytes:
    """A name has one colour in all panels, which share a legend."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
        rows = -(-len(panels) // columns)
        figure = _figure(max(5.5, 3.9 * columns), 3.1 * rows, title, caption)
        colours = _colours(name for panel in panels for name in panel.series)
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            for name, points in panel.series.items():
                axes.plot(list(points), list(points.values()), "o-", color=colours[name], label=name, markersize=4)
            if panel.log_x:
                axes.set_xscale("log")
                axes.set_xticks(list(points), [f"{x:g}" for x in points])
                axes.minorticks_off()
            axes.set(title=panel.title, xlabel=panel.x_label)
            _style_axes(axes, panel.y_label, panel.level, panel.level_name)
        return _svg(figure)


def tiles(panels: Sequence[Tiles], title: str, caption: str) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _figure(3.9 * len(panels), 3.1, title, caption)
        colours = _colours(name for panel in panels for name, _ in panel.cells.values())
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), place)
            xs, ys = (sorted(set(values)) for values in zip(*panel.cells, strict=True))
            for (x, y), (name, text) in panel.cells.items():
                centre = xs.index(x), ys.index(y)
                axes.bar(centre[0], 0.96, 0.96, centre[1] - 0.48, color=colours[name], alpha=0.55, label=name)
                axes.text(*centre, text, ha="center", va="center")
            axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
            axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
            axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
            axes.spines[:].set_visible(False)
        return _svg(figure)


def bars(
    title: str, y_label: str, series: Mapping[str, Mapping[str, float | Estimate]], level: float | None = None
) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _figure(7.8, 3.3)
        axes = figure.add_subplot()
        width = 0.8 / len(series)
        colours = _colours(series)
        for index, (name, groups) in enumerate(series.items()):
            values, errors = _split(list(groups.values()))
            places = [group + (index + 0.5) * width - 0.4 for group in range(len(groups))]
            axes.bar(places, values, width * 0.92, yerr=errors, color=colours[name], label=name, capsize=2)
            for place, value in zip(places, values, strict=True):
                axes.text(place, value / 20, f"{value:.2f}", ha="center", color="white", weight="bold")
            axes.set_xticks(range(len(groups)), list(groups))
        axes.set_title(title)
        _style_axes(axes, y_label, level)
        return _svg(figure)


def _split(points: Sequence[float | Estimate]) -> tuple[list[float], list[list[float]] | None]:
    values = [point.value if isinstance(point, Estimate) else point for point in points]
    if not (spread := [point for point in points if isinstance(point, Estimate)]):
        return values, None
    return values, [[max(0, p.value - p.low) for p in spread], [max(0, p.high - p.value) for p in spread]]


def _colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(_COLOURS), strict=False))


def _figure(width: float, height: float, title: str = "", caption: str = "") -> Figure:
    figure = Figure((width + _LEGEND_INCHES, height + 0.3 * bool(title) + 0.4 * bool(caption)), layout="constrained")
    if title:
        figure.suptitle(title, weight="bold")
    if caption:
        figure.supxlabel(caption, fontsize=8.5, color="#444")
    return figure


def _style_axes(axes: Axes, y_label: str, level: float | None, level_name: str = "") -> None:
    if level is not None:
        axes.axhline(level, color="#444", linestyle="--", linewidth=0.9, label=level_name)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)


def _svg(figure: Figure) -> bytes:
    """The legend stands beside the panels, where it can hide nothing."""
    named: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        named.update(zip(names, handles, strict=True))
    figure.legend(list(named.values()), list(named), loc="outside right center", frameon=False, fontsize=8.5)
    output = io.BytesIO()
    figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()
