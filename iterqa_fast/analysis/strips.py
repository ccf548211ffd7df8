"""Pictures along one passage, wrapped into strips so that every token keeps a legible label."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from iterqa_fast.analysis.measures import Reading
from iterqa_fast.analysis.style import BLUE, GREEN, ORANGE, RED, label

MOST_PASSAGE_TOKENS = 420
MOST_QUESTION_TOKENS = 40
_STRIP_TOKENS = 60
_TOKEN_CHARACTERS = 14

# In inches: one token, the margins beside the strips, and the room for the heading and labels.
_CELL, _LEFT, _RIGHT, _HEADING, _LABELS = 0.175, 1.25, 0.25, 1.0, 1.15
_WIDTH = _LEFT + _STRIP_TOKENS * _CELL + _RIGHT

_GOLD_MARK: dict[str, Any] = {"edgecolor": GREEN, "linewidth": 2.5, "fill": False}
_PREDICTED_MARK: dict[str, Any] = {
    "edgecolor": RED,
    "linewidth": 1.5,
    "linestyle": "--",
    "fill": False,
}


def attention_map(reading: Reading, name: str, run: str) -> Figure:
    """One round's weights: each passage token's column sums to 1 over the question."""
    question = reading.question[:MOST_QUESTION_TOKENS]
    weights = reading.attention[name][:, : len(question)]
    darkest = _greatest(weights[shown_tokens(reading)])
    figure = Figure()
    for axes, tokens in _strips(figure, reading, height=len(question) * _CELL):
        image = axes.imshow(
            weights[tokens].T,
            cmap="Blues",
            vmin=0,
            vmax=darkest,
            extent=(tokens[0] - 0.5, tokens[-1] + 0.5, len(question) - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        names = [label(token, _TOKEN_CHARACTERS) for token in question]
        axes.set_yticks(range(len(question)), names, fontsize=9)
        axes.tick_params(length=0)
    scale = _add_axes(figure, left=_WIDTH - _RIGHT - 2, top=0.62, width=2, height=0.1)
    figure.colorbar(image, cax=scale, orientation="horizontal", ticks=[0, darkest], format="%.2f")
    _heading(figure, reading, f"{label(run, 40)}: attention, {name}", [])
    return figure


def span_probabilities(reading: Reading, run: str) -> Figure:
    """Each token's probability of starting and of ending the answer."""
    figure = Figure()
    top = 1.08 * _greatest(reading.probabilities)
    for axes, tokens in _strips(figure, reading, height=1.1):
        for values, side, colour in zip(reading.probabilities, (-0.2, 0.2), (BLUE, ORANGE)):
            axes.bar(np.array(tokens) + side, values[tokens], width=0.4, color=colour, snap=False)
        axes.set(ylim=(0, top), ylabel="Probability")
    keys = [Patch(color=BLUE, label="start"), Patch(color=ORANGE, label="end")]
    _heading(figure, reading, f"{label(run, 40)}: start and end probabilities", keys)
    return figure


def shown_tokens(reading: Reading) -> range:
    """The whole passage or, of a long one, the part around the predicted answer."""
    spare = max(len(reading.passage) - MOST_PASSAGE_TOKENS, 0)
    centre = reading.predicted[0] if reading.predicted else 0
    first = min(max(centre - MOST_PASSAGE_TOKENS // 2, 0), spare)
    return range(first, first + len(reading.passage) - spare)


def _greatest(values: np.ndarray) -> float:
    """The top of a scale for `values`: always above zero."""
    return float(np.nan_to_num(values).max()) or 1.0


def _strips(figure: Figure, reading: Reading, height: float) -> Iterator[tuple[Axes, range]]:
    """Size the figure, and yield each strip's axes, already labelled and marked, and its tokens."""
    shown = shown_tokens(reading)
    rows = [shown[first : first + _STRIP_TOKENS] for first in range(0, len(shown), _STRIP_TOKENS)]
    figure.set_size_inches(_WIDTH, _HEADING + len(rows) * (height + _LABELS))
    for number, tokens in enumerate(rows):
        top = _HEADING + number * (height + _LABELS)
        axes = _add_axes(figure, _LEFT, top, len(tokens) * _CELL, height)
        axes.set(xlim=(tokens[0] - 0.5, tokens[-1] + 0.5), xticks=[])
        _label_tokens(axes, reading, tokens, height)
        _mark_spans(axes, reading, tokens)
        yield axes, tokens


def _add_axes(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Axes at a place given in inches from the top left."""
    across, down = figure.get_size_inches()
    return figure.add_axes(
        (left / across, 1 - (top + height) / down, width / across, height / down)
    )


def _label_tokens(axes: Axes, reading: Reading, tokens: range, height: float) -> None:
    for token in tokens:
        is_gold = reading.gold is not None and reading.gold[0] <= token <= reading.gold[1]
        axes.text(
            token,
            -0.06 / height,
            label(reading.passage[token], _TOKEN_CHARACTERS),
            transform=axes.get_xaxis_transform(),
            rotation=60,
            rotation_mode="anchor",
            horizontalalignment="right",
            verticalalignment="center",
            fontsize=9,
            color=GREEN if is_gold else "black",
            fontweight="bold" if is_gold else "normal",
        )


def _mark_spans(axes: Axes, reading: Reading, tokens: range) -> None:
    for span, mark in (reading.gold, _GOLD_MARK), (reading.predicted, _PREDICTED_MARK):
        if span is None:
            continue
        first, last = max(span[0], tokens[0]), min(span[1], tokens[-1])
        if first <= last:
            box = Rectangle((first - 0.5, 0), last - first + 1, 1, clip_on=False, zorder=3, **mark)
            box.set_transform(axes.get_xaxis_transform())
            axes.add_artist(box)


def _heading(figure: Figure, reading: Reading, title: str, keys: list[Patch]) -> None:
    shown = shown_tokens(reading)
    if len(shown) < len(reading.passage):
        title += f" (tokens {shown[0] + 1:,} to {shown[-1] + 1:,} of {len(reading.passage):,})"
    inches = figure.dpi_scale_trans
    top = figure.get_figheight()
    figure.text(_LEFT, top - 0.27, title, transform=inches, fontsize=12, fontweight="bold")
    figure.text(_LEFT, top - 0.5, label(reading.example.question, 130), transform=inches)
    if reading.gold is not None:
        keys = [*keys, Patch(label="gold answer", **_GOLD_MARK)]
    figure.legend(
        handles=[*keys, Patch(label="predicted answer", **_PREDICTED_MARK)],
        loc="center left",
        bbox_to_anchor=(_LEFT, top - 0.74),
        bbox_transform=inches,
        ncols=4,
        borderaxespad=0,
        borderpad=0,
    )
