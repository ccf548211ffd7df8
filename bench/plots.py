"""Speed-up over the fastest peer, against the passages' length and against the batch size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from .contests import Contest
from .workloads import ITERATIVE, LSTM, STANDARD

LINES = {"bi-LSTM": LSTM, "co-attention": STANDARD, "iterative step": ITERATIVE}
"""Each work, and the size round which it is swept."""

PANELS = {
    "length": "Tokens in every passage (no padding to skip)",
    "batch": "Batch size (SQuAD's lengths)",
}


def position(contest: Contest, varied: str) -> int | None:
    """Where a contest lies along the panel that varies "length" or "batch", if it is in it.

    On a GPU the picture is of CUDA graphs, since without them it would show the host's speed.
    """
    x, graphed = getattr(contest.size, varied), contest.machine.device == "cuda"
    base = LINES.get(contest.work)
    return x if base and contest.size == base.but(**{varied: x}, graphed=graphed) else None


def is_swept(contest: Contest) -> bool:
    """Whether the picture shows it, and it is not one of the standard sizes."""
    standard = contest.size.but(graphed=False) == LINES.get(contest.work)
    return not standard and any(position(contest, varied) for varied in PANELS)


def plot_speedups(contests: Sequence[Contest], title: str, path: Path) -> None:
    """`contests` are from one machine and one number of threads."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    highest, lowest = 1.0, 1.0
    for axes, (varied, label) in zip(panels, PANELS.items()):
        ticks = set()
        for work, marker in zip(LINES, "osD"):
            points = {
                x: next(contest.comparisons()).speedup
                for contest in contests
                if contest.work == work and (x := position(contest, varied))
            }
            axes.plot(sorted(points), [points[x] for x in sorted(points)], f"{marker}-", label=work)
            ticks |= set(points)
            highest, lowest = max([highest, *points.values()]), min([lowest, *points.values()])
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xlim(min(ticks, default=1) / 1.2, max(ticks, default=1) * 1.2)
        axes.set(xscale="log", yscale="log", xlabel=label, xticks=sorted(ticks))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.grid(alpha=0.3)
    panels[0].set_yticks([0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 50, 100])
    panels[0].set(ylim=(lowest / 1.2, highest * 1.3), ylabel="Speed-up over the fastest peer")
    panels[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
