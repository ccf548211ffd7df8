"""Both passes of one or two programs, which a back end runs side by side. All is float32."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Layout
from .gradient import Gradient, differentiate, saved_values
from .values import Program, Value, join


class Tokens(NamedTuple):
    layout: Layout
    rows: int
    has_padding: bool  # rows that no step writes, and that must be zero


class Job(NamedTuple):
    program: Program
    reverse: bool
    inputs: Sequence[Tensor]  # with dense rows; a weight may be transposed
    states: Sequence[Tensor]  # [B, W]. A back end gets dense ones, and leaves the final ones there
    outputs: Sequence[Tensor] = ()  # [R, W], for a back end to fill


Run = Callable[[Tokens, Sequence[Job]], None]


def saved_width(program: Program) -> int:
    return sum(x.size for x in saved_values(program))


def forward(run: Run, tokens: Tokens, jobs: Sequence[Job], save: bool) -> list[Job]:
    """The jobs with their final states and their outputs, which end with the saved rows."""
    if save:
        jobs = [job._replace(program=_saving(job.program)) for job in jobs]
    return _completed(run, tokens, jobs)


def _saving(program: Program) -> Program:
    return program._replace(outputs=(*program.outputs, join(saved_values(program))))


def _completed(run: Run, tokens: Tokens, jobs: Sequence[Job]) -> list[Job]:
    like = jobs[0].states[0]
    allocate = like.new_zeros if tokens.has_padding else like.new_empty
    jobs = [
        job._replace(
            states=[x.clone(memory_format=torch.contiguous_format) for x in job.states],
            outputs=[allocate(tokens.rows, x.size) for x in job.program.outputs],
        )
        for job in jobs
    ]
    run(tokens, jobs)
    return jobs


class Seeds(NamedTuple):
    """What backward needs besides a job's program and inputs."""

    saved: Tensor
    d_output: Tensor  # of the first output
    d_states: Sequence[Tensor]
    needed: tuple[bool, ...]  # for each input


def backward(
    run: Run, tokens: Tokens, jobs: Sequence[Job], seeds: Sequence[Seeds]
) -> list[list[Tensor | None]]:
    """For each job, the gradients of its inputs and then of its states. None stands for zeros."""
    gradients = [differentiate(job.program, seed.needed) for job, seed in zip(jobs, seeds)]
    done = _completed(run, tokens, [*map(_backward_job, jobs, seeds, gradients)])
    return [*map(_collected, done, seeds, gradients)]


def _backward_job(job: Job, seeds: Seeds, gradient: Gradient) -> Job:
    weights = {x.parameter for x in job.program.values() if x.name == "weight"}
    inputs = [x.T if number in weights else x for number, x in enumerate(job.inputs)]
    sums = [seeds.saved.new_zeros(job.inputs[number].shape) for number in gradient.of_fixed]
    inputs += [seeds.saved, seeds.d_output]
    return Job(gradient.program, not job.reverse, inputs, [*seeds.d_states, *sums])


def _collected(done: Job, seeds: Seeds, gradient: Gradient) -> list[Tensor | None]:
    outputs = dict(zip(done.program.outputs, done.outputs))

    def rows(x: Value) -> Tensor:
        base, offset = x.origin
        return outputs[x] if x in outputs else done.inputs[base.parameter].narrow(1, offset, x.size)

    found = {number: rows(x) for number, x in gradient.of_tokens.items()}
    found |= {number: done.states[state] for number, state in gradient.of_fixed.items()}
    for number, a, g in gradient.of_weights:
        product = rows(a).T @ rows(g)
        found[number] = found[number] + product if number in found else product
    return [*map(found.get, range(len(seeds.needed))), *done.states[: len(seeds.d_states)]]
