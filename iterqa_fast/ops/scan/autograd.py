"""Takes programs through the gate to a back end, in both passes.

`Op` cannot serve here, since a program takes any number of tensors.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.scan import passes
from iterqa_kernels.scan.operations import OPERATIONS, Shapes
from iterqa_kernels.scan.passes import Job, Tokens
from iterqa_kernels.scan.values import Value

from ...reference import scan as reference
from .._dispatch import backends, compat, gate
from .._dispatch.gradients import by_reference
from ..layout import Padder


def run(backend: str, tokens: Tokens, jobs: Sequence[Job]) -> list[list[Tensor]]:
    """For each job, y [R, W] and then the final states."""
    tensors = [x for job in jobs for x in (*job.inputs, *job.states)]
    outlines = [job._replace(inputs=[None] * len(job.inputs), states=()) for job in jobs]  # type: ignore[list-item]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    results = iter(FusedScan.apply(backend, tokens, outlines, trains, *tensors))
    return [[*islice(results, 1 + len(job.states))] for job in jobs]


def _filled(outlines: Sequence[Job], items: Iterator[Any]) -> list[Job]:
    """The jobs with the next items as their inputs and states."""
    return [
        job._replace(
            inputs=[*islice(items, len(job.inputs))],
            states=[*islice(items, len(job.program.states))],
        )
        for job in outlines
    ]


def _admit(tokens: Tokens, job: Job, others: Sequence[tuple[Tensor, Sequence[int]]] = ()) -> Job:
    """The job as a kernel takes it, if all tensors are as its program and the `others` say."""
    batch, expected = tokens.layout.batch, [*others]
    expected += [(x, (batch, state.size)) for x, state in zip(job.states, job.program.states)]
    for x in job.program.values():
        shapes = {"token": (tokens.rows, x.size), "fixed": (batch, x.size), "weight": x.shape}
        if x.name in shapes:
            expected.append((job.inputs[x.parameter], shapes[x.name]))
    types = [(tuple(shape), torch.float32) for _, shape in expected]
    device = job.states[0].device
    gate.admit(["a tensor of the cell"] * len(types), [x for x, _ in expected], types, device)
    return job._replace(inputs=gate.as_rows(job.inputs))


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, tokens: Tokens, outlines: list[Job], save: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        jobs = [_admit(tokens, job) for job in _filled(outlines, iter(tensors))]
        done = passes.forward(backends.kernel(backend, "scan").run, tokens, jobs, save)
        ctx.backend, ctx.tokens, ctx.outlines = backend, tokens, outlines
        ctx.save_for_backward(*tensors, *[x for job in done for x in job.outputs[1:]])
        return tuple(x for job in done for x in (job.outputs[0], *job.states))

    @staticmethod
    @compat.not_compiled_alone
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tokens, needed, tensors = ctx.tokens, ctx.needs_input_grad[4:], ctx.saved_tensors
        tensors, saved = tensors[: len(needed)], tensors[len(needed) :]
        with torch.autocast(tensors[0].device.type, enabled=False):
            if torch.is_grad_enabled() or compat.is_traced() or gate.obstacle(grads):
                forward = partial(_replayed, tokens, ctx.outlines)
                return None, None, None, None, *by_reference(forward, tensors, grads, needed)
            jobs, seeds, remaining = [], [], iter(gate.as_rows(grads))
            needs = _filled(ctx.outlines, iter(needed))
            for job, need, rows in zip(_filled(ctx.outlines, iter(tensors)), needs, saved):
                wanted = tuple(map(bool, need.inputs))
                dy, *d_states = islice(remaining, 1 + len(job.states))
                others = [(rows, (tokens.rows, passes.saved_width(job.program)))]
                others += [(dy, (tokens.rows, job.program.outputs[0].size))]
                jobs.append(_admit(tokens, job._replace(states=d_states), others))
                seeds.append(passes.Seeds(gate.as_rows([rows])[0], dy, d_states, wanted))
            kernel = backends.kernel(ctx.backend, "scan")
            gradients = passes.backward(kernel.run, tokens, jobs, seeds)
        return None, None, None, None, *[d for each in gradients for d in each]


def _replayed(tokens: Tokens, outlines: Sequence[Job], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The forward pass in plain PyTorch.

    The loop runs the program, since the cell may have changed, and would draw other masks.
    """
    return [y for job in _filled(outlines, iter(tensors)) for y in _in_pytorch(tokens, job)]


def _in_pytorch(tokens: Tokens, job: Job) -> list[Tensor]:
    like, values = job.states[0], job.program.values()
    padder = Padder(tokens.layout, like.new_empty(tokens.rows, 0))
    by_token = [x for x in values if x.name == "token"]
    # The first token stands in for padding, since the program may divide by a token's value.
    firsts = [job.inputs[x.parameter][:1].detach().sum(0) for x in by_token]

    def step(inputs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        real, *inputs = inputs
        inputs = [torch.where(real, x, first) for x, first in zip(inputs, firsts)]
        known = dict(zip([*by_token, *job.program.states], [x[:, None] for x in (*inputs, *state)]))
        for x in values:
            if x not in known:
                known[x] = _evaluated(x, [known[operand] for operand in x.operands], job)
        return [known[x].flatten(1) for x in job.program.updates]

    xs = [padder.mask[..., None], *[padder.pad(job.inputs[x.parameter]) for x in by_token]]
    y, final = reference.scan(step, xs, job.states, padder.mask, job.reverse)
    return [padder.unpad(y), *final]


def _evaluated(x: Value, operands: Sequence[Tensor], job: Job) -> Tensor:
    """[B, rows, columns], or a weight."""
    shape = (len(job.states[0]), *x.shape)
    if x.name == "constant":
        return job.states[0].new_full(shape, x.parameter)
    if not operands:
        return job.inputs[x.parameter] if x.name == "weight" else job.inputs[x.parameter][:, None]
    if x.name == "view":
        return operands[0].flatten(1).narrow(1, x.parameter, x.size).reshape(shape)
    operation = OPERATIONS[x.name]
    if operation.shapes is Shapes.REDUCTION:
        return operation.plain(*operands, 2 if x.shape[1] == 1 else 1)
    return operation.plain(*operands).expand(shape)
