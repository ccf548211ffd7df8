"""Adds runs to bench/results/speed.json, and draws the manual's tables and pictures from it.

    pytest bench/ --benchmark-only --benchmark-json bench.json
    python -m bench.report bench.json

A run replaces only the rows that it measured, for its own machine and number of threads. In the
README and in docs/performance.md, only what stands between `<!-- x -->` and `<!-- /x -->` changes.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from .contests import TF32, Comparison, Contest, Machine, load, read_run, save
from .plots import is_swept, plot_speedups
from .summary import milliseconds, named, threads, times
from .workloads import GRU, ITERATIVE, LSTM, MATCH, READER, STANDARD

ROOT = Path(__file__).parents[1]
DATA, PAGE, README = "bench/results/speed.json", "docs/performance.md", "README.md"
TOPICS = ("accelerate", "training", "cells", "inference")
NOTHING = "Nothing has been measured yet."

HEADLINES = {  # a comparison's label -> the README's words for it
    f"dense LSTM reader, {READER}": "`accelerate`, step of a reader with LSTMs on padded input",
    f"dense GRU reader, {READER}": "The same with GRUs",
    f"packed LSTM reader, {READER}": "The same with LSTMs on packed input",
    f"packed GRU reader, {READER}": "The same with GRUs on packed input",
    f"bi-LSTM, {LSTM}": "`BiLSTM`, forward and backward",
    f"bi-GRU, {GRU}": "`BiGRU`, forward and backward",
    f"co-attention, {STANDARD}": "`CoAttention`, forward and backward",
    f"Match-LSTM, {MATCH}": "`MatchLSTM`, forward and backward",
    f"iterative step, {ITERATIVE}": "Training step of `iterative`",
    f"bi-LSTM inference, {LSTM.but(batch=1)}": "`BiLSTM` inference, one passage",
    f"bi-LSTM inference, {LSTM.but(batch=1, length=11)}": "`BiLSTM` inference, 11 tokens",
}

Row = dict[int, Comparison]
"""One workload on one machine, by the number of threads."""


def merged(stored: Iterable[Contest], measured: Iterable[Contest]) -> list[Contest]:
    """Rivals are timed in one run, so a contest replaces a stored one whole or not at all."""
    contests = {contest.key: contest for contest in stored}
    for new in measured:
        missing = contests.get(new.key, new).contenders - new.contenders
        if missing or not (new.ours and new.peers):
            lacking = ", ".join(sorted(missing)) or ("a peer" if new.ours else "ours")
            print(f"Not stored, since the run did not time {lacking}: {new.label('ours')}")
        else:
            contests[new.key] = new
    return list(contests.values())


def by_hardware(contests: Sequence[Contest]) -> dict[str, list[Contest]]:
    """The machine with the most rows comes first."""
    ranked = Counter(contest.machine.hardware for contest in contests).most_common()
    return {name: [c for c in contests if c.machine.hardware == name] for name, _ in ranked}


def rows_of(contests: Iterable[Contest]) -> list[Row]:
    rows: dict[tuple[str, bool], Row] = {}
    for contest in contests:
        for comparison in contest.comparisons():
            key = comparison.label, comparison.peer_name.endswith(TF32)
            rows.setdefault(key, {})[contest.machine.threads] = comparison
    return list(rows.values())


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(line)} |" for line in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def speedup_columns(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """The headings, one for each number of threads, and each row's cells. Losses are bold."""

    def cell(comparison: Comparison) -> str:
        return f"**{times(comparison)}**" if comparison.is_loss else times(comparison)

    counts = sorted({count for row in rows for count in row})
    headings = [threads(count) if count else "Speed-up" for count in counts]
    return headings, [[cell(row[n]) if n in row else "" for n in counts] for row in rows]


def table(rows: Sequence[Row]) -> str:
    """Our time and memory are those on the most threads."""
    headings, speedups = speedup_columns(rows)
    lines = []
    for row, cells in zip(rows, speedups):
        c = row[max(row)]
        peers = " / ".join(dict.fromkeys(row[count].peer_name for count in sorted(row)))
        # Another runtime's memory is not made of torch's tensors, and reads as zero.
        memory = f"{c.ours.peak_mb / c.peer.peak_mb:.0%}" if c.peer.peak_mb >= 1 else ""
        lines.append([c.label, peers, *cells, milliseconds(c.ours.ms), memory])
    return markdown(["Work", "Fastest peer", *headings, "Ours, ms", "Memory"], lines)


def cells_table(contests: Sequence[Contest]) -> str:
    """Each cell on the most threads, beside the plain loop, the best loop and our LSTM."""
    most, lines = max(contest.machine.threads for contest in contests), []
    for contest in [contest for contest in contests if contest.machine.threads == most]:
        (ours,), peers = contest.ours.values(), contest.peers
        best = min([name for name in peers if name.endswith("loop")], key=peers.__getitem__)
        gains = [f"{peers[name].ms / ours.ms:.1f}×" for name in ("plain loop", best)]
        lstm = f"{ours.ms / peers['iq.nn.LSTM'].ms:.2f}×" if "iq.nn.LSTM" in peers else ""
        lines.append([contest.work, milliseconds(ours.ms), gains[0], f"{gains[1]}, {best}", lstm])
    first = ", ".join(filter(None, [str(contests[0].size), threads(most) if most else ""]))
    header = [first, "Ours, ms", "Over the plain loop", "Over the best", "Time of `iq.nn.LSTM`"]
    return markdown(header, lines)


def described(contests: Sequence[Contest]) -> str:
    versions = "; ".join(dict.fromkeys(contest.machine.versions for contest in contests))
    return f"{contests[0].machine.hardware}, with {versions}"


def pictured(machines: dict[str, list[Contest]]) -> dict[Machine, list[Contest]]:
    """For a CPU and for a GPU: the first machine with sweeps, on its most threads with any."""
    chosen: dict[str, Machine] = {}
    for contests in machines.values():
        if swept := [contest.machine for contest in contests if is_swept(contest)]:
            chosen.setdefault(swept[0].device, max(swept, key=lambda machine: machine.threads))
    return {
        machine: [c for c in machines[machine.hardware] if c.machine.threads == machine.threads]
        for machine in chosen.values()
    }


def picture_name(machine: Machine) -> str:
    return f"speedup-{machine.device}.png"


def page_blocks(machines: dict[str, list[Contest]]) -> dict[str, str]:
    """A win that a picture shows is in no table."""
    pictures = pictured(machines)
    drawn = {c.key for contests in pictures.values() for c in contests if is_swept(c)}
    blocks = {
        "machines": [f"Measured on {described(contests)}." for contests in machines.values()],
        "pictures": [f"![Speed-up by length and batch size]({picture_name(m)})" for m in pictures],
    }
    for topic in TOPICS:
        blocks[topic] = []
        for hardware, contests in machines.items():
            listed = [
                contest
                for contest in contests
                if contest.topic == topic
                and (contest.key not in drawn or any(c.is_loss for c in contest.comparisons()))
            ]
            if listed:
                blocks[topic] += [f"On {hardware}:"] * (len(machines) > 1)
                blocks[topic] += [
                    cells_table(listed) if topic == "cells" else table(rows_of(listed))
                ]
    return {name: "\n\n".join(parts) or NOTHING for name, parts in blocks.items()}


def headline(machines: dict[str, list[Contest]]) -> str:
    """The README's table, from the first CPU."""
    contests = next((found for found in machines.values() if found[0].machine.device == "cpu"), [])
    by_label = {row[max(row)].label: row for row in rows_of(contests)}
    rows = {words: by_label[label] for label, words in HEADLINES.items() if label in by_label}
    if not rows:
        return NOTHING
    headings, speedups = speedup_columns(list(rows.values()))
    lines = [[words, *cells] for words, cells in zip(rows, speedups)]
    header = ["Speed-up over the fastest peer", *headings]
    return f"{markdown(header, lines)}\n\nMeasured on {described(contests)}."


def filled(path: Path, blocks: dict[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, block in blocks.items():
        marks = re.search(rf"<!-- {name} -->(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not marks:
            raise SystemExit(f"{path} lacks the marks <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: marks.start(1)]}\n{block}\n{text[marks.end(1) :]}"
    return text


def pages(contests: Sequence[Contest], root: Path) -> dict[Path, str]:
    """What each page should say."""
    machines = by_hardware(contests)
    blocks = {root / PAGE: page_blocks(machines), root / README: {"speed": headline(machines)}}
    return {path: filled(path, found) for path, found in blocks.items()}


def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", type=Path, help="what --benchmark-json wrote")
    contests = load(root / DATA)
    for path in parser.parse_args(arguments).runs:
        try:
            contests = merged(contests, read_run(path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not what `pytest bench/ --benchmark-json` writes: {error!r}")

    texts = pages(contests, root)
    save(contests, root / DATA)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    for machine, shown in pictured(by_hardware(contests)).items():
        plot_speedups(shown, named(machine), (root / PAGE).with_name(picture_name(machine)))


if __name__ == "__main__":
    main()
