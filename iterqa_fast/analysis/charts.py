"""Pictures of a whole file or run. Mappings are keyed by the runs' names."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from iterqa_fast.analysis.style import BLUE, PALETTE, label

_WIDTH = 12
_MOST_BINS = 50
_SCORED_SETS: dict[str, tuple[Any, str]] = {"dev": ("-", "o"), "holdout": ("--", "s")}


def f1_by_type(scores: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Bars for each question type, with the runs side by side."""
    figure = Figure((_WIDTH, 4.2), layout="constrained")
    axes = figure.subplots()
    types = next(iter(scores.values()))["by_type"]
    width = 0.8 / len(scores)
    for number, (score, colour) in enumerate(zip(scores.values(), cycle(PALETTE))):
        places = np.arange(len(types)) - 0.4 + (number + 0.5) * width
        bars = axes.bar(places, [score["by_type"][t]["f1"] for t in types], width, color=colour)
        axes.bar_label(bars, fmt="{:.0f}", fontsize=9 if len(scores) < 5 else 7)
    axes.set_xticks(range(len(types)), [f"{t}\n({v['questions']:,})" for t, v in types.items()])
    axes.set(ylim=(0, 105), ylabel="F1", xlabel="Question type (questions)")
    _name_runs(figure, list(scores), list(scores))
    return figure


def training_curves(logs: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """The training loss, and F1 and exact match on each set that the runs scored."""
    figure = Figure((_WIDTH, 4.2), layout="constrained")
    loss, f1, exact_match = figure.subplots(1, 3, sharex=True)
    for rows, colour in zip(logs.values(), cycle(PALETTE)):
        epochs, losses = _series(rows, "loss")
        loss.plot(epochs, losses, color=colour, linewidth=1, marker="." if len(epochs) < 9 else "")
        for part, (line, marker) in _SCORED_SETS.items():
            for axes, key in (f1, "f1"), (exact_match, "exact_match"):
                points = _series(rows, f"{part}_{key}")
                axes.plot(*points, color=colour, linestyle=line, marker=marker, markersize=4)
    for axes, title in (loss, "Training loss"), (f1, "F1"), (exact_match, "Exact match"):
        axes.set(title=title, xlabel="Epoch")
        axes.grid(alpha=0.3)
    loss.set_xlim(left=0)
    sets = [
        Line2D([], [], color="grey", linestyle=line, marker=marker, markersize=4, label=part)
        for part, (line, marker) in _SCORED_SETS.items()
        if any(f"{part}_f1" in row for rows in logs.values() for row in rows)
    ]
    exact_match.legend(handles=sets, loc="center left", bbox_to_anchor=(1, 0.5))
    _name_runs(figure, list(logs), [name for name, rows in logs.items() if rows])
    return figure


def _series(rows: Sequence[Mapping[str, Any]], key: str) -> tuple[list[float], list[float]]:
    rows = [row for row in rows if key in row]
    return [row["epoch"] for row in rows], [row[key] for row in rows]


def _name_runs(figure: Figure, runs: list[str], drawn: list[str]) -> None:
    """A legend of the `drawn` runs. A run's place among `runs` decides its colour."""
    colours = dict(zip(runs, cycle(PALETTE)))
    keys = [Patch(color=colours[run]) for run in drawn]
    names = [label(run, 30) for run in drawn]
    figure.legend(keys, names, loc="outside upper center", ncols=min(len(drawn), 4))


def length_histograms(passage_lengths: np.ndarray, question_lengths: np.ndarray) -> Figure:
    """How many questions have a passage, or are themselves, of each length."""
    figure = Figure((_WIDTH, 3.4), layout="constrained")
    lengths = {"Passage": passage_lengths, "Question": question_lengths}
    for axes, (name, values) in zip(figure.subplots(1, 2), lengths.items()):
        # Whole-number bins: any others would catch unequal numbers of lengths.
        step = int(np.ptp(values)) // _MOST_BINS + 1
        _histogram(axes, values, np.arange(values.min(), values.max() + step + 1, step) - 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5], min_n_ticks=1))
        title = f"{name} length: median {np.median(values):,.0f}, longest {values.max():,}"
        axes.set(title=title, xlabel="Tokens", ylabel="Questions")
    return figure


def gradient_histogram(norms: Sequence[float], clip_norm: float, run: str) -> Figure:
    """The gradient's norms. `clip_norm` is the one to which training clips it, or 0."""
    figure = Figure((_WIDTH / 2, 3.4), layout="constrained")
    axes = figure.subplots()
    _histogram(axes, np.array(norms), np.histogram_bin_edges(norms, bins=16))
    clipping = f"training clips it to {clip_norm:g}" if clip_norm else "training does not clip it"
    title = f"{label(run, 24)}: gradient norm at initialisation"
    axes.set(title=title, xlabel=f"Norm ({clipping})", ylabel="Batches")
    return figure


def _histogram(axes: Axes, values: np.ndarray, edges: np.ndarray) -> None:
    axes.hist(values, bins=edges.tolist(), color=BLUE, edgecolor="white", linewidth=0.5)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
