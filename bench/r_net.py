"""A training step of examples/r_net.py, with its cell on `iq.nn.Recurrent` and in a Python loop.

python -m bench.r_net
"""

import argparse
import statistics
import time

import torch
from torch import Tensor

import iterqa_fast as iq
from examples.r_net import RNet
from iterqa_fast.models.blueprints import find
from iterqa_fast.training.optimizer import Optimizer
from iterqa_fast.training.presets import preset

from .workloads import Size

_WORDS, _WIDTH = 5000, 100
_TOLERANCE = 1e-3


class Contender:
    """The model as `iterqa train` builds and updates it. Both contenders start alike."""

    def __init__(self, loop: bool, device: str) -> None:
        torch.manual_seed(0)
        blueprint = find(RNet)
        vectors = 0.5 * torch.randn(_WORDS, _WIDTH)
        self.model = blueprint.build(vectors, {"loop": loop}).to(device)
        settings = preset(blueprint.name)
        self.optimizer = Optimizer(self.model, settings)
        self.optimizer.rate.fill_(settings.learning_rate)

    def step(self, batch: list[Tensor]) -> tuple[float, float]:
        """Forward, backward, clipping and Adam. Returns the loss and the gradient's norm."""
        torch.manual_seed(0)
        *inputs, answers = batch
        loss = iq.ops.span_loss(*self.model(*inputs), answers, answers)
        return loss.item(), self.optimizer.minimize(loss).item()


def _batch(passages: Tensor, questions: Tensor, device: str) -> list[Tensor]:
    p_ids, q_ids = (torch.randint(_WORDS, (len(x), int(x.max()))) for x in (passages, questions))
    return [x.to(device) for x in (p_ids, passages, q_ids, questions, passages // 2)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="passes over the five batches")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    fused, looped = (Contender(loop, options.device) for loop in (False, True))
    batches = [_batch(*lengths, options.device) for lengths in Size(options.batch_size).batches()]
    with iq.ops.record_backends() as used:
        first = fused.step(batches[0])
    torch.testing.assert_close(first, looped.step(batches[0]), rtol=_TOLERANCE, atol=0)

    seconds: dict[Contender, list[float]] = {fused: [], looped: []}
    for batch in batches * options.rounds:
        for contender, times in seconds.items():
            began = time.perf_counter()
            contender.step(batch)
            times.append(time.perf_counter() - began)
    ours, theirs = (1e3 * statistics.median(times) for times in seconds.values())
    print(
        f"The median step of {options.batch_size} questions with SQuAD's lengths, on "
        f"{options.device} (threads: {torch.get_num_threads()}):\n"
        f"{ours:8.0f} ms with iq.nn.Recurrent (back end: {', '.join(sorted(used['scan']))})\n"
        f"{theirs:8.0f} ms with a Python loop"
    )


if __name__ == "__main__":
    main()
