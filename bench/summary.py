"""The last screen of a benchmark run, and how times and speed-ups are written everywhere."""

from collections.abc import Sequence

from .contests import Comparison, Contest, Machine

_HEADER = ("Work, batch×length, inputs×units", "Ours", "Fastest peer", "Peer", "Speed-up")


def milliseconds(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 99.95 else f"{ms:#.3g}"


def times(comparison: Comparison) -> str:
    return f"{comparison.speedup:.{2 if comparison.is_loss else 1}f}×"


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def named(machine: Machine) -> str:
    return machine.hardware + f", {threads(machine.threads)}" * bool(machine.threads)


def summary(contests: Sequence[Contest]) -> list[str]:
    """The machine, then a line for each workload of one run: the wins, then the losses."""
    sections: dict[str, list[tuple[str, ...]]] = {"Wins": [], "Losses": [], "Timed alone": []}
    for contest in contests:
        for c in contest.comparisons():
            row = c.label, milliseconds(c.ours.ms), c.peer_name, milliseconds(c.peer.ms), times(c)
            sections["Losses" if c.is_loss else "Wins"].append(row)
        if not contest.peers:  # `-k` has left them out
            for name, timing in contest.ours.items():
                row = contest.label(name), milliseconds(timing.ms), "", "", ""
                sections["Timed alone"].append(row)
        if not contest.ours:
            name = min(contest.peers, key=contest.peers.__getitem__)
            row = contest.label("ours"), "", name, milliseconds(contest.peers[name].ms), ""
            sections["Timed alone"].append(row)

    every_row = [_HEADER, *(row for rows in sections.values() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*every_row)]

    def aligned(row: Sequence[str]) -> str:
        cells = [f"{cell:{side}{width}}" for cell, side, width in zip(row, "<><>>", widths)]
        return "{} {}  {} {} {}".format(*cells).rstrip()

    machine = contests[0].machine
    lines = [
        named(machine),
        machine.versions,
        "Times are medians, in ms a call. docs/performance.md describes the works and the peers.",
        "",
        aligned(_HEADER),
    ]
    for title, rows in sections.items():
        if rows:
            lines += [f"-- {title}: {len(rows)} ".ljust(len(aligned(_HEADER)), "-")]
            lines += map(aligned, rows)
    return lines
