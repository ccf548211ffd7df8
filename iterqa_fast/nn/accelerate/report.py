"""What `accelerate`, `restore` and `quantize` return."""

import textwrap
from dataclasses import dataclass, field

from .trial import Trial

_WIDTH = 100


@dataclass(repr=False)
class Report:
    """What `accelerate`, `restore` or `quantize` did, by the names of `model.named_modules()`.

    Attributes:
        converted: the layers whose class changed.
        left: the recurrent modules that stay as they were, each with the reason.
        fallbacks: the converted layers that run as they did before, with their present options,
            dtype and device, each with the reason.
        runs: what will run for each converted layer.
        trials: the figures of each layer that a trial reached.
        advice: what would gain more.
    """

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)
    runs: dict[str, str] = field(default_factory=dict)
    trials: dict[str, Trial] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    verb: str = "converted"  # what the printed report says of those layers

    def __repr__(self) -> str:
        verdicts = dict.fromkeys(self.converted, self.verb) | self.runs | self.fallbacks
        verdicts |= {name: f"left: {why}" for name, why in self.left.items()}
        rows = [(shown(name), verdict) for name, verdict in verdicts.items()]
        width = max((len(name) for name, _ in rows), default=0)
        count, idle = len(self.converted), sum(name in self.fallbacks for name in self.converted)
        caveat = f" ({idle} will run as before)" if idle else ""
        title = f"{count} layer{'s' * (count != 1)} {self.verb}{caveat}, {len(self.left)} left"
        lines = [title, *(f"  {name:{width}}  {verdict}" for name, verdict in rows)]
        lines += [textwrap.fill(f"Next: {a}", _WIDTH, subsequent_indent="  ") for a in self.advice]
        return "\n".join(lines)


def shown(name: str) -> str:
    return name or "(the model)"
