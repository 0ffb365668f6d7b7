"""Charts, as Pillow images."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from PIL import Image

from detector.evaluation.metrics import CURVE_RECALLS
from detector.report.fonts import shortened

# `text.parse_math` off: a class called $x$ stays text.
styled = matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
)
_MOST_CLASSES = 100


def _panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((columns * width, rows * height), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


@styled
def learning_curves(epochs: Sequence[Mapping[str, Any]], primary_metric: str) -> Image.Image:
    terms, numbers = list(epochs[0]["train_loss"]), [each["epoch"] for each in epochs]
    terms = terms if len(terms) > 2 else terms[:1]
    figure, (score, *losses) = _panels(1 + len(terms), 4 if len(terms) > 5 else 3, 3.4, 2.5)
    score.plot(numbers, [each["score"] for each in epochs], ".-", color="C1")
    score.set_title(f"validation {primary_metric}")
    for axes, term in zip(losses, terms, strict=True):
        for key, name in (("train_loss", "training"), ("val_loss", "validation")):
            axes.plot(numbers, [each[key][term] for each in epochs], ".-", label=name)
        axes.set_title(f"{term.replace('_', ' ')} loss")
    losses[0].legend(frameon=False)
    for axes in (score, *losses):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _rendered(figure)


@styled
def precision_recall(curves: Mapping[str, np.ndarray]) -> Image.Image:
    """One small panel a class, all drawn on one set of axes: a hundred real subplots would take many seconds."""
    names = list(curves)[:_MOST_CLASSES]
    columns = max(1, min(len(names), 5 if len(names) <= 25 else 8))
    rows, side = max(1, math.ceil(len(names) / columns)), min(3.0, 10.5 / columns)
    figure = Figure((columns * side, rows * side), dpi=110)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, columns), ylim=(0, rows))
    axes.set_axis_off()
    for index, name in enumerate(names):
        left, bottom, span = index % columns + 0.2, rows - index // columns - 0.81, 0.68
        axes.fill_between(
            left + span * CURVE_RECALLS, bottom, bottom + span * curves[name], color="#cfe0f3", edgecolor="C0"
        )
        axes.plot([left, left, left + span], [bottom + span, bottom, bottom], color="black", linewidth=0.8)
        small: dict[str, Any] = {"size": 4.5 + 1.5 * side, "color": "dimgray", "ha": "center", "va": "center"}
        axes.text(
            left + span / 2, bottom + span + 0.02, shortened(name, 16), ha="center", va="bottom", size=6 + 2 * side
        )
        axes.text(left + span / 2, bottom - 0.055, "recall", **small)
        axes.text(left - 0.055, bottom + span / 2, "precision", rotation=90, **small)
        for x, y, text in ((-0.04, -0.05, "0"), (span, -0.05, "1"), (-0.04, span, "1")):
            axes.text(left + x, bottom + y, text, **small)
    return _rendered(figure)


@styled
def sweep_scores(trials: Sequence[Mapping[str, Any]], swept: Sequence[str], primary_metric: str) -> Image.Image:
    """The score against each swept setting."""
    scored = [trial for trial in trials if trial["score"] is not None]
    figure, panels = _panels(len(swept), 3, 3.5, 3.0)
    for axes, name in zip(panels, swept, strict=True):
        values = sorted(
            {trial[name] for trial in scored}, key=lambda value: (value != "none", isinstance(value, str), value)
        )
        is_continuous = len(values) > 6 and all(isinstance(value, int | float) and value > 0 for value in values)
        for state, label, fill in (("finished", "finished", "C0"), ("stopped", "stopped early", "none")):
            mine = [trial for trial in scored if trial["state"] == state]
            places = [trial[name] if is_continuous else values.index(trial[name]) for trial in mine]
            axes.scatter(places, [trial["score"] for trial in mine], label=label, facecolors=fill, edgecolors="C0")
        if is_continuous:
            axes.set_xscale("log")
            ticks = np.geomspace(values[0], values[-1], 4)
            axes.set_xticks(ticks, [f"{tick:.2g}" if tick < 10 else f"{tick:.0f}" for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            labels = [shortened(str(value), 14) for value in values]
            axes.set_xticks(range(len(values)), labels, rotation=30 * (sum(map(len, labels)) > 28))
            axes.set_xlim(-0.5, len(values) - 0.5)
        axes.set(xlabel=name, ylabel=f"validation {primary_metric}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return _rendered(figure)


@styled
def class_distribution(counts: Mapping[str, np.ndarray], classes: Sequence[str]) -> Image.Image:
    """`counts` has each split's objects by class."""
    order = np.argsort(-np.sum(list(counts.values()), axis=0), kind="stable")[:_MOST_CLASSES]
    figure, (axes,) = _panels(1, 1, 8, 1.4 + 0.24 * len(order))
    left = np.zeros(len(order))
    for split, mine in counts.items():
        bars = axes.barh(range(len(order)), mine[order], left=left, label=shortened(split))
        left = left + mine[order]
    axes.bar_label(bars, [f"{total:.0f}" for total in left], padding=3)
    axes.set_yticks(range(len(order)), [shortened(classes[label]) for label in order])
    axes.set(xlabel="objects", ylim=(len(order) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=len(counts), frameon=False)
    return _rendered(figure)


@styled
def box_sizes(sides: np.ndarray, shares: np.ndarray) -> Image.Image:
    """(M, 2) widths and heights in pixels, and (M,) sides as a share of their images'."""
    figure, (scatter, histogram) = _panels(2, 2, 4.5, 3.5)
    some = sides[:: len(sides) // 20_000 + 1]
    scatter.scatter(some[:, 0], some[:, 1], s=5, alpha=0.3, linewidths=0)
    scatter.set(xlabel="box width, pixels", ylabel="box height, pixels", xlim=0, ylim=0)
    histogram.hist(shares, bins=50, range=(0, 1))
    histogram.set(xlabel="box side as a share of the image's", ylabel="objects")
    return _rendered(figure)


@styled
def tensor_slices(slices: Mapping[str, np.ndarray]) -> Image.Image:
    figure, panels = _panels(len(slices), 3, 3.6, 2.8)
    for axes, (name, values) in zip(panels, slices.items(), strict=True):
        figure.colorbar(axes.imshow(values, cmap="Blues", vmin=0), ax=axes, shrink=0.8)
        axes.set_title(name)
    return _rendered(figure)
