import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import iterqa_fast as iq
from iterqa_fast.ops import cells, layout
from iterqa_fast.ops._dispatch import backends
from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.recurrence import recurrence
from tests.targets import (
    assert_close,
    check,
    check_16_bit,
    evaluate,
    far_apart,
    padded,
    reference,
    relative_error,
    targets_of,
)

pytestmark = targets_of("lstm")


def problem(lengths, steps, inputs=5, hidden=6, directions=2, state=True, bias=True, cell="lstm"):
    rows = getattr(cells, cell.upper()).blocks * hidden
    tensors = {"x": padded(lengths, steps, inputs)[0], "lengths": torch.tensor(lengths).long()}
    shapes = {"w_ih": (rows, inputs), "w_hh": (rows, hidden)}
    if bias:
        shapes |= {"b_ih": (rows,), "b_hh": (rows,)}
    for k in range(directions):
        for name, shape in shapes.items():
            tensors[f"{name}{k}"] = torch.randn(shape) / hidden**0.5
    if state:
        names = "hc" if cell == "lstm" else "h"
        tensors |= zip(names, torch.randn(2, directions, len(lengths), hidden))
    return tensors


def directions_of(weights):
    groups = [[w for name, w in weights.items() if name.endswith(k)] for k in "01"]
    return [group for group in groups if group]


def cell_of(weights):
    rows, hidden = weights["w_hh0"].shape
    return cells.GRU if rows == 3 * hidden else cells.LSTM


def run(x, lengths, h=None, c=None, **weights):
    """y, then the final state's parts."""
    if cell_of(weights) is cells.GRU:
        return iq.ops.gru(x, directions_of(weights), lengths, h)
    y, (hn, cn) = iq.ops.lstm(x, directions_of(weights), lengths, None if h is None else (h, c))
    return y, hn, cn


def run_training(trained):
    """`run`, with every input frozen but the named ones."""

    def partly(**inputs):
        return run(**{name: x if name in trained else x.detach() for name, x in inputs.items()})

    return partly


def run_rows(rows, at, h=None, c=None, **weights):
    state = tuple(part for part in (h, c) if part is not None) or None
    y, final = recurrence(cell_of(weights), rows, at, directions_of(weights), state)
    return y, *final


@pytest.mark.parametrize("hidden", [1, 17, 50, 64, 80, 100, 120, 128])
def test_hidden_sizes(target, cell, hidden):
    check(target, cell, run, problem([3, 2], 3, hidden=hidden, cell=cell))


@pytest.mark.parametrize("hidden", [129, 150, 200, 300, 1150])
def test_large_hidden_sizes_run_or_are_refused_with_the_size(target, cell, hidden):
    tensors = problem([3, 1], 3, hidden=hidden, cell=cell)
    device = torch.device(target.device)
    reason = backends.refusal(
        target.backend, cell, device, torch.float32, hidden, cell_of(tensors).code
    )
    if reason is None:
        check(target, cell, run, tensors)
        return
    assert target.backend != "cpu"
    with iq.use_backend(target.backend), pytest.raises(RuntimeError, match=str(hidden)):
        evaluate(run, tensors, device=target.device)


@pytest.mark.parametrize(
    ("directions", "state", "bias"), [(1, True, True), (1, False, False), (2, False, True)]
)
def test_options(target, cell, directions, state, bias):
    check(
        target,
        cell,
        run,
        problem([4, 6, 1], 6, directions=directions, state=state, bias=bias, cell=cell),
    )


def test_long_sequences_in_a_large_batch(target, cell):
    lengths = [21, 9] if target.simulated else [300, *torch.randint(0, 301, [36]).tolist()]
    check(target, cell, run, problem(lengths, max(lengths), inputs=200, hidden=50, cell=cell))


def test_padding_never_matters(target, cell):
    tensors = problem([5, 2], 7, state=False, cell=cell)
    got = check(target, cell, run, tensors)
    assert got["output 0"].shape[1] == 7
    for name in ("output 0", "d x"):
        assert not got[name][0, 5:].any()
        assert not got[name][1, 2:].any()
    alone = tensors | {"x": tensors["x"][1:, :2], "lengths": torch.tensor([2])}
    assert relative_error(got["output 0"][1:, :2], reference(run, alone)["output 0"]) < 2e-5


@pytest.mark.parametrize(("lengths", "steps"), [([3, 0, 1], 3), ([0, 0], 2), ([0], 0), ([], 4)])
def test_empty_sequences_keep_their_initial_state(target, cell, lengths, steps):
    tensors = problem(lengths, steps, cell=cell)
    got = check(target, cell, run, tensors)
    empty = tensors["lengths"] == 0
    for k, name in enumerate("hc" if cell == "lstm" else "h", 1):
        assert torch.equal(got[f"output {k}"].cpu()[:, empty], tensors[name][:, empty])


@pytest.mark.parametrize("convert", [list, np.array, lambda n: torch.tensor(n).int(), torch.tensor])
def test_lengths_of_any_kind(target, cell, convert):
    def converted(lengths, **rest):
        return run(lengths=convert(lengths.tolist()), **rest)

    check(target, cell, converted, problem([2, 3], 3, cell=cell))


def test_lengths_that_the_host_cannot_read(target, cell):
    def on_the_device(x, lengths, **rest):
        return run_rows(x, layout.grid(3, 4, lengths), **rest)

    check(target, cell, on_the_device, problem([2, 0, 4], 4, cell=cell))


def test_small_activations(target, cell):
    """Without biases, each layer over a narrow input shrinks them: tanh must not cancel."""

    def stacked(x, lengths, **weights):
        for layer in "abc":
            own = {name[1:]: w for name, w in weights.items() if name[0] == layer}
            x = run(x, lengths, **own)[0]
        return [x]

    tensors = {"x": 0.01 * torch.randn(2, 3, 1), "lengths": torch.tensor([3, 2])}
    for layer, inputs in zip("abc", (1, 9, 9)):
        made = problem([], 0, inputs, 9, 1, state=False, bias=False, cell=cell)
        tensors |= {layer + name: made[name] / 2 for name in ("w_ih0", "w_hh0")}
    check(target, cell, stacked, tensors)


def test_without_lengths(target, cell):
    check(
        target,
        cell,
        lambda lengths, **rest: run(lengths=None, **rest),
        problem([3, 3], 3, cell=cell),
    )


def test_kernels_clamp_lengths_that_nobody_could_check(target, cell):
    def unchecked(x, lengths, **rest):
        return run_rows(x.flatten(0, 1), layout.grid(2, 3, lengths), **rest)

    tensors = problem([3, 0], 3, cell=cell) | {"lengths": torch.tensor([1 << 40, -1])}
    if target.backend != "cpu":
        check(target, cell, unchecked, tensors)
        return
    with iq.use_backend("cpu"), pytest.raises(RuntimeError, match="length"):
        unchecked(**tensors)


def test_time_major(target, cell):
    def time_major(x, lengths, **rest):
        x = x.transpose(0, 1).contiguous()
        return run_rows(x, layout.padded("lengths", lengths.cpu(), x, batch_first=False), **rest)

    check(target, cell, time_major, problem([2, 4, 3], 4, cell=cell))


def test_packed(target, cell):
    def packed(x, lengths, **rest):
        pack = pack_padded_sequence(x, lengths.cpu(), batch_first=True)
        return run_rows(
            pack.data, layout.packed(pack.batch_sizes, len(pack.data), x.device), **rest
        )

    check(target, cell, packed, problem([5, 3, 3, 1], 5, cell=cell))


@pytest.mark.parametrize("capacity", [7, 25])
def test_ragged(target, cell, capacity):
    def on_ragged_rows(x, lengths, **rest):
        at = ragged(lengths, 4, capacity)
        rows = torch.cat([x.flatten(0, 1), x.new_ones(1, 5)])[at.places]
        return run_rows(rows, at.layout, **rest)

    check(target, cell, on_ragged_rows, problem([3, 0, 4], 4, cell=cell))


def test_strided_inputs_and_gradients(target, cell):
    def strided(x, w_hh0, w_ih0, **rest):
        sliced = torch.cat([x, x], -1)[..., 3:8]
        first = {"w_ih0": torch.cat([w_ih0, w_ih0], 1)[:, 1:6], "w_hh0": w_hh0.T.contiguous().T}
        y, *final = run(sliced, **first, **rest)
        return torch.cat([y.new_ones(2, 4, 1), y], -1), final[0].sum(), final[-1].mT

    def summed(x, **rest):
        return [run(x.mT.contiguous().mT, **rest)[0].sum()]

    check(target, cell, strided, problem([4, 2], 4, cell=cell))
    check(target, cell, summed, problem([4, 2], 4, cell=cell))


@pytest.mark.parametrize("output", [1, -1])
def test_a_loss_on_one_final_state_alone(target, cell, output):
    check(target, cell, lambda **inputs: [run(**inputs)[output]], problem([4, 2], 4, cell=cell))


@pytest.mark.parametrize("trained", [["x"], ["w_hh1", "b_hh0"], ["w_ih0", "b_ih1", "c"], ["h"]])
def test_frozen_inputs(target, cell, trained):
    check(target, cell, run_training(trained), problem([3, 2], 3, cell=cell))


def test_inference_equals_training(target, cell):
    tensors = {name: x.to(target.device) for name, x in problem([11, 2], 11, cell=cell).items()}
    with target.running(cell):
        trained = evaluate(run, tensors, device=target.device)
        for k, y in enumerate(run(**tensors)):
            assert torch.equal(y, trained[f"output {k}"])


def test_backward_twice_and_after_overwriting_the_output(target, cell):
    tensors = {name: x.to(target.device) for name, x in problem([3, 2], 3, cell=cell).items()}
    weight = tensors["w_hh0"].requires_grad_()
    with target.running(cell):
        loss = run(**tensors)[0].mul_(2).sum()
        first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_saturated_gates(target, cell):
    tensors = problem([3, 2], 3, cell=cell)
    tensors["x"] *= 1e4
    with target.running(cell):
        got = evaluate(run, tensors, device=target.device)
    assert all(x.isfinite().all() for x in got.values())
    assert relative_error(got["output 0"], reference(run, tensors)["output 0"]) < 2e-5


def test_a_nan_in_a_real_token_shows(target, cell):
    tensors = {name: x.to(target.device) for name, x in problem([3, 2], 3, cell=cell).items()}
    tensors["x"][0, 1, 0] = torch.nan
    with target.running(cell):
        y = run(**tensors)[0]
    assert y[0, 1].isnan().all()
    assert y[1].isfinite().all()


def test_offsets_past_32_bits(target, cell):
    tensors = problem([3], 3, cell=cell)

    def spread(x, **rest):
        rows = far_apart(x[0].detach(), x.device) if x.dtype == torch.float32 else x[0].detach()
        return run(rows[None], **rest)

    check(target, cell, spread, tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit(target, cell, dtype):
    check_16_bit(target, cell, run, problem([8, 1, 5], 8, inputs=24, hidden=50, cell=cell), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(target, cell, dtype):
    def autocast(x, **rest):
        with torch.autocast(x.device.type, dtype):
            return run(x, **rest)

    tensors = problem([4, 1], 4, cell=cell)
    with target.running(cell):
        got = evaluate(autocast, tensors, device=target.device)
    assert got["output 0"].dtype == dtype
    assert got["d w_hh0"].dtype == torch.float32
    assert_close(got, reference(run, tensors), 4 * torch.finfo(dtype).eps)
