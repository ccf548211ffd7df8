"""Speed-up over the fastest peer, against the passages' length and against the batch size."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from .contests import Results
from .workloads import ITERATIVE, MATCH, STANDARD

LINES = {  # work -> the size round which it is swept
    "bi-LSTM": STANDARD,
    "bi-LSTM inference": STANDARD,
    "co-attention": STANDARD,
    "Match-LSTM": MATCH,
    "iterative step": ITERATIVE,
}
PANELS = {
    "length": "Tokens in every passage (no padding to skip)",
    "batch": "Batch size (SQuAD's lengths)",
}


def plot_speedups(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    graphed = results.machine["device"] == "cuda"
    for axes, (varied, label) in zip(panels, PANELS.items()):
        ticks = set()
        for (work, base), marker in zip(LINES.items(), "osD^v"):
            points = sorted(
                (x, contest.speedup())
                for contest in results
                if (contest.work, contest.graphed) == (work, graphed)
                and (x := getattr(contest.size, varied))
                and contest.size == base.but(**{varied: x})
            )
            axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, label=work)
            ticks |= {x for x, _ in points}
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", yscale="log", xlabel=label)
        axes.set_xticks(sorted(ticks))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.grid(alpha=0.3)
    limits = panels[0].get_ylim()
    panels[0].set_yticks([0.25, 0.5, 1, 2, 3, 5, 10, 20, 50, 100])
    panels[0].set(ylim=limits, ylabel="Speed-up over the fastest peer")
    panels[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(results.machine["hardware"], fontsize=10)
    figure.savefig(path, dpi=110)
