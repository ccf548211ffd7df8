import torch
from torch import nn

import iterqa_fast as iq
from tests.targets import padded

INPUTS, HIDDEN = 7, 5


class Problem:
    """A cell with random arguments. `function(**inputs)` is what `tests.targets.check` takes.

    The cell's `arguments(x, q, q_mask)` gives its xs, state and context.
    """

    def __init__(self, kind, lengths=(4, 0, 2, 5), steps=6, sizes=(INPUTS, HIDDEN), n=3, **options):
        self.layer = _Layer(kind(*sizes), lengths=list(lengths), **options)
        x, _ = padded(lengths, steps, sizes[0])
        q_mask = torch.arange(n) <= torch.arange(len(lengths))[:, None] % n
        q = torch.randn(len(lengths), n, sizes[1])
        self.arguments = self.layer.cell.arguments(x.nan_to_num(), q, q_mask)
        self.inputs = dict(self.layer.named_parameters())
        for name, given in zip(("x", "state", "context"), self.arguments):
            self.inputs |= {f"{name}{k}": part for k, part in enumerate(_parts(given))}
        self.inputs["x0"] = self.inputs["x0"] + 0 * x  # NaN as padding

    def function(self, **inputs):
        arguments = []
        for name, given in zip(("x", "state", "context"), self.arguments):
            parts = tuple(inputs.pop(f"{name}{k}") for k in range(len(_parts(given))))
            arguments.append(parts[0] if torch.is_tensor(given) else parts)
        y, final = torch.func.functional_call(self.layer, inputs, tuple(arguments))
        return [y, *_parts(final)]


class _Layer(nn.Module):
    def __init__(self, cell, **options):
        super().__init__()
        self.cell, self.options = cell, options

    def forward(self, xs, state, context):
        return iq.ops.scan(self.cell, xs, state, *context, **self.options)


def _parts(given):
    return [given] if torch.is_tensor(given) else list(given)
