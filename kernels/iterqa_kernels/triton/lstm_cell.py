"""The LSTM cell's arithmetic.

    i, f, o = sigmoid(z_i, z_f, z_o)    g = tanh(z_g)    c = f c_before + i g    h = o tanh(c)

Every tile is float32 [U, 4], one element to a thread: a row for each hidden unit, a lane for each
gate. The lanes of z and of the gates are i, f, g, o; those of h and of c hold four copies.
"""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _tanh(x: tl.tensor, sigmoid_2x: tl.tensor) -> tl.tensor:
    """Near zero, where 2 sigmoid(2x) - 1 cancels, the series keeps the relative error small."""
    square = x * x
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0))
    return tl.where(square < 0.01, series, 2.0 * sigmoid_2x - 1.0)


@triton.jit
def _lane(gates: tl.tensor, lane: tl.constexpr) -> tl.tensor:
    """One gate, [U, 1], by two shuffles. Triton 3.6 takes `tl.gather` through shared memory."""
    return tl.sum(tl.where(tl.arange(0, 4)[None, :] == lane, gates, 0.0), 1)[:, None]


@triton.jit
def cell(z: tl.tensor, c_before: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gates after their activations, c and h."""
    is_g = tl.arange(0, 4)[None, :] == 2
    sigmoid = _sigmoid(z * tl.where(is_g, 2.0, 1.0))
    gates = tl.where(is_g, _tanh(z, sigmoid), sigmoid)
    i, f, g, o = _lane(gates, 0), _lane(gates, 1), _lane(gates, 2), _lane(gates, 3)
    c = f * c_before + i * g
    return gates, c, o * _tanh(c, _sigmoid(2.0 * c))


@triton.jit
def cell_gradients(
    gates: tl.tensor, c_before: tl.tensor, c: tl.tensor, dh: tl.tensor, dc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of z and of c_before, and h again. Only the last lines wait for dh."""
    lane = tl.arange(0, 4)[None, :]
    i, f, g, o = _lane(gates, 0), _lane(gates, 1), _lane(gates, 2), _lane(gates, 3)
    squashed = _tanh(c, _sigmoid(2.0 * c))
    slope = tl.where(lane == 2, 1.0 - gates * gates, gates * (1.0 - gates))
    partner = tl.where(lane < 2, tl.where(lane == 0, g, c_before), tl.where(lane == 2, i, squashed))
    dc += dh * (o * (1.0 - squashed * squashed))
    dz = tl.where(lane == 3, dh, dc) * (slope * partner)
    return dz, dc * f, o * squashed
