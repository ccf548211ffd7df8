"""Runs a stock layer and ours side by side."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import iterqa_fast as iq
from tests.targets import assert_close


def twins(*sizes, cell="lstm", device="cpu", **options):
    """A float64 stock layer on the CPU, and ours in float32 with the same weights."""
    ours = getattr(iq.nn, cell.upper())(*sizes, **options)
    stock = getattr(torch.nn, cell.upper())(*sizes, **options)
    stock.load_state_dict(ours.state_dict())
    return stock.double(), ours.to(device)


def states(cell, *shape):
    """The parts of a random initial state."""
    return torch.randn(2 if cell == "lstm" else 1, *shape)


def hx_of(state):
    return None if not state else state[0] if len(state) == 1 else state


def accelerated(model, device="cpu"):
    model = copy.deepcopy(model).to(device)
    assert iq.accelerate(model).converted
    return model


def by_packing(lstm, x, lengths, state=None):
    """What `lengths=` replaces."""
    pack = pack_padded_sequence(x, lengths, lstm.batch_first, enforce_sorted=False)
    y, state = lstm(pack, hx_of(state))
    steps = x.shape[1 if lstm.batch_first else 0]
    return pad_packed_sequence(y, lstm.batch_first, total_length=steps)[0], state


def tensors_in(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    if isinstance(result, torch.Tensor):
        return [result]
    return [tensor for part in result for tensor in tensors_in(part)]


def outcome(use, model, *inputs, like=None):
    """The outputs of `use(model, *inputs)`, and the gradients of its inputs and parameters."""
    like = next(model.parameters()) if like is None else like
    leaves = [x.detach().to(like).requires_grad_() for x in inputs]
    model.zero_grad()
    outputs = tensors_in(use(model, *leaves))
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    sum((y * seed).sum() for y, seed in zip(outputs, seeds)).backward()
    named = [*enumerate(leaves), *model.named_parameters()]
    results = {f"output {k}": y.detach() for k, y in enumerate(outputs)}
    return results | {f"d {name}": x.grad for name, x in named if x.grad is not None}


def compare(target, use, stock, ours, *inputs, use_stock=None):
    """Our module on the target gives the outputs and gradients of the stock one."""
    with target.running("gru" if isinstance(ours, torch.nn.GRU) else "lstm"):
        got = outcome(use, ours, *inputs)
    assert_close(got, outcome(use_stock or use, stock, *inputs))


def call(lstm, x, *state):
    return lstm(x, hx_of(state))


def backward_steps(y):
    """How many autograd nodes lead to y."""
    seen, pending = set(), [y.grad_fn]
    while pending:
        seen.add(node := pending.pop())
        pending += [before for before, _ in node.next_functions if before]
    return len(seen)
