"""Timings, gathered by workload, and the file that keeps them."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .workloads import Size

TF32 = " TF32"
"""Ends the name of a peer whose cuDNN may use TF32, as it may under torch's default flags."""


class Machine(NamedTuple):
    device: str  # "cpu" or "cuda"
    hardware: str  # with any flag that changes what is measured
    threads: int  # 0 on a GPU
    versions: str


class Timing(NamedTuple):
    ms: float  # the median call
    peak_mb: float


class Comparison(NamedTuple):
    """One contender of ours beside the fastest peer: a line of the summary, or of a table."""

    contest: "Contest"
    label: str
    ours: Timing
    peer_name: str
    peer: Timing

    @property
    def speedup(self) -> float:
        return self.peer.ms / self.ours.ms

    @property
    def is_loss(self) -> bool:
        return round(self.speedup, 2) < 1


@dataclass
class Contest:
    """Every contender's timing of one work at one size, from one run."""

    machine: Machine
    topic: str  # the table of docs/performance.md that shows it
    work: str
    size: Size
    ours: dict[str, Timing] = field(default_factory=dict)
    peers: dict[str, Timing] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, int, str, Size]:
        return self.machine.hardware, self.machine.threads, self.work, self.size

    @property
    def contenders(self) -> set[str]:
        return {*self.ours, *self.peers}

    def label(self, ours: str) -> str:
        """The work and its size, and which of ours did it unless that is the only way."""
        return f"{self.work}{f' ({ours})' * (ours not in ('ours', 'cpu'))}, {self.size}"

    def comparisons(self) -> Iterator[Comparison]:
        """Each of ours beside the fastest peer of its precision, and on a GPU the one in TF32."""
        for in_tf32 in (False, True):
            if peers := [name for name in self.peers if name.endswith(TF32) == in_tf32]:
                fastest = min(peers, key=self.peers.__getitem__)
                for name, timing in self.ours.items():
                    yield Comparison(self, self.label(name), timing, fastest, self.peers[fastest])


def gather(machine: Machine, benchmarks: Iterable[Mapping[str, Any]]) -> list[Contest]:
    """The contests of one run, from its entries in pytest-benchmark's JSON."""
    contests: dict[tuple[Any, ...], Contest] = {}
    for benchmark in benchmarks:
        info = benchmark["extra_info"]
        contest = Contest(machine, info["topic"], info["work"], Size(**info["size"]))
        contest = contests.setdefault(contest.key, contest)
        side = contest.ours if info["ours"] else contest.peers
        ms, peak_mb = 1e3 * benchmark["stats"]["median"], info["peak_bytes"] / 1e6
        side[info["contender"]] = Timing(float(f"{ms:.4g}"), float(f"{peak_mb:.4g}"))
    return list(contests.values())


def read_run(path: Path) -> list[Contest]:
    """Reads what `--benchmark-json` wrote."""
    run = json.loads(path.read_bytes())
    return gather(Machine(**run["machine_info"]["iterqa_fast"]), run["benchmarks"])


def load(path: Path) -> list[Contest]:
    return [
        Contest(
            Machine(**row["machine"]),
            row["topic"],
            row["work"],
            Size(**row["size"]),
            *({name: Timing(**t) for name, t in row[side].items()} for side in ("ours", "peers")),
        )
        for row in json.loads(path.read_bytes())
    ]


def save(contests: Iterable[Contest], path: Path) -> None:
    """Writes a JSON list with a line for each contest, so that a diff shows what was measured."""

    def line(contest: Contest) -> str:
        row = dataclasses.asdict(contest) | {"machine": contest.machine._asdict()}
        for side in ("ours", "peers"):
            row[side] = {name: timing._asdict() for name, timing in row[side].items()}
        return "\n" + json.dumps(row)

    path.write_text(f"[{','.join(map(line, contests))}\n]\n", encoding="utf-8")
