"""The drop-in layers against the stock ones, in the ways that real code calls them."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import iterqa_fast as iq
from tests.nn.helpers import by_packing, call, compare, hx_of, outcome, states, tensors_in, twins
from tests.targets import assert_close, padded

pytestmark = pytest.mark.filterwarnings("ignore:dropout option adds dropout")

OPTIONS = st.fixed_dictionaries(
    {
        "input_size": st.integers(1, 20),
        "hidden_size": st.integers(2, 40),
        "num_layers": st.integers(1, 3),
        "bias": st.booleans(),
        "batch_first": st.booleans(),
        "bidirectional": st.booleans(),
        "dropout": st.sampled_from([0.0, 0.5]),
    }
)
FORMS = ["dense", "unbatched", "sorted pack", "unsorted pack", "lengths"]


def test_any_options_layout_lengths_and_state(cell, target):
    examples, largest = (5, 3) if target.simulated else (200, 12)
    if target.backend == "triton":  # on a GPU, each example compiles several kernels
        examples = 5
    all_lengths = st.lists(st.integers(1, largest), min_size=1, max_size=largest)

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(OPTIONS, st.sampled_from(FORMS), all_lengths, st.integers(0, 2), st.booleans())
    def agrees(options, form, lengths, spare_steps, with_state):
        torch.manual_seed(0)
        stock, ours = (lstm.eval() for lstm in twins(**options, device=target.device, cell=cell))
        lengths = sorted(lengths, reverse=True) if form == "sorted pack" else lengths
        batch = [] if form == "unbatched" else [len(lengths)]
        steps = max(lengths) + spare_steps
        outer = [*batch, steps] if ours.batch_first else [steps, *batch]
        inputs = [torch.randn(*outer, ours.input_size)]
        if with_state:
            inputs += states(cell, len(ours.all_weights), *batch, ours.hidden_size)

        def use(lstm, x, *state):
            if form == "lengths" and lstm is stock:
                return by_packing(lstm, x, lengths, state or None)
            if form == "lengths":
                return lstm(x, hx_of(state), lengths=lengths)
            if form.endswith("pack"):
                x = pack_padded_sequence(x, lengths, lstm.batch_first, form == "sorted pack")
            return lstm(x, hx_of(state))

        compare(target, use, stock, ours, *inputs)

    agrees()


def test_a_pack_sorted_by_hand_and_rebuilt_after_dropout(cell, target):
    keep = torch.rand(7, 4) > 0.3

    def use(lstm, x):
        lengths, order = torch.tensor([2, 4, 1]).sort(descending=True)
        pack = pack_padded_sequence(x[order], lengths, batch_first=True)
        y, state = lstm(PackedSequence(pack.data * keep.to(x), pack.batch_sizes))
        return pad_packed_sequence(y, batch_first=True)[0][order.argsort()], state

    pair = twins(4, 3, bidirectional=True, device=target.device, cell=cell)
    compare(target, use, *pair, torch.randn(3, 4, 4))


def test_an_unsorted_pack_has_its_states_in_the_callers_order(cell, target):
    def use(lstm, x, *state):
        return by_packing(lstm, x, [2, 1, 4], state)

    pair = twins(4, 3, 2, bidirectional=True, device=target.device, cell=cell)
    compare(target, use, *pair, torch.randn(4, 3, 4), *states(cell, 4, 3, 3))


def test_zeros_in_dense_time_major_input_are_processed(cell, target):
    x = torch.randn(2, 4, 5)
    x[1, 1:] = 0
    pair = twins(5, 3, bidirectional=True, device=target.device, cell=cell)
    compare(target, lambda lstm, x: lstm(x.transpose(0, 1)), *pair, x)


@pytest.mark.parametrize("batch_first", [True, False])
def test_lengths_replace_packing_whatever_the_padding_holds(cell, target, batch_first):
    x, _ = padded([2, 3, 1], 5, 4)
    pair = twins(
        4, 3, 2, bidirectional=True, batch_first=batch_first, device=target.device, cell=cell
    )
    compare(
        target,
        lambda lstm, x: lstm(x, lengths=np.array([2, 3, 1], np.int32)),
        *pair,
        x if batch_first else x.transpose(0, 1),
        use_stock=lambda lstm, x: by_packing(lstm, x, [2, 3, 1]),
    )


def test_unbatched_input_without_biases_and_hx_as_a_list(target):
    pair = twins(4, 3, bias=False, batch_first=True, device=target.device)
    inputs = torch.randn(3, 4), *torch.randn(2, 1, 3)
    compare(target, lambda lstm, x, h, c: lstm(x, [h, c]), *pair, *inputs)


def test_learned_initial_states_and_a_loss_on_the_final_states_alone(cell, target):
    def use(lstm, x, *state):
        return lstm(x, hx_of([part.expand(-1, 3, -1) for part in state]))[1]

    pair = twins(4, 3, 2, bidirectional=True, device=target.device, cell=cell)
    compare(target, use, *pair, torch.randn(2, 3, 4), *states(cell, 4, 1, 3))


def test_single_steps_in_a_loop_with_gradients_through_the_state(cell, target):
    def use(lstm, x):
        state = None
        for token in x:
            y, state = lstm(token[None], state)
        return y, state

    compare(target, use, *twins(4, 3, device=target.device, cell=cell), torch.randn(3, 2, 4))


@pytest.mark.parametrize("hidden", [50, 80, 100, 120, 128, 150, 200])
def test_real_sizes(cell, hidden):
    lengths = [1000, 100, 7] if hidden == 50 else [30, 100, 7]
    stock, ours = twins(60, hidden, bidirectional=True, cell=cell)
    x = torch.randn(max(lengths), 3, 60)
    with iq.ops.record_backends() as used:
        got = outcome(lambda lstm, x: by_packing(lstm, x, lengths), ours, x)
    assert used == {cell: {"cpu"}}
    assert_close(got, outcome(lambda lstm, x: by_packing(lstm, x, lengths), stock, x))


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("packs", [False, True])
def test_dropout_acts_between_layers_with_the_stock_masks(cell, layers, packs):
    def use(lstm, x):
        torch.manual_seed(5)
        return by_packing(lstm, x, [2, 4, 3]) if packs else lstm(x)

    stock, ours = twins(4, 6, layers, dropout=0.4, bidirectional=True, cell=cell)
    x = torch.randn(4, 3, 4)
    with iq.use_backend("cpu"):
        trained, evaluated = outcome(use, ours, x), outcome(use, ours.eval(), x)
    assert_close(trained, outcome(use, stock, x))
    assert_close(evaluated, outcome(use, stock.eval(), x))
    assert torch.equal(trained["output 0"], evaluated["output 0"]) == (layers == 1)


@pytest.mark.parametrize("options", [{}, {"proj_size": 2}, {"dtype": torch.float64}], ids=str)
@pytest.mark.parametrize(("lengths", "steps"), [([3, 0, 1], 3), ([0, 0], 2), ([0], 0), ([], 2)])
@pytest.mark.filterwarnings("ignore::iterqa_fast.ops.FallbackWarning", "ignore:LSTM with proj")
def test_empty_sequences_keep_their_initial_state(options, lengths, steps):
    lstm = iq.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, **options)
    dtype, width, batch = lstm.weight_ih_l0.dtype, lstm.proj_size or 3, len(lengths)
    x, real = padded(lengths, steps, 4)
    h0, c0 = (torch.randn(4, batch, size, dtype=dtype) for size in (width, 3))
    y, (hn, cn) = lstm(x.to(dtype), (h0, c0), lengths=lengths)
    empty = torch.tensor(lengths) == 0
    assert y.shape == (batch, steps, 2 * width)
    assert torch.equal(y.ne(0).all(2), real)
    assert y.isfinite().all()
    assert torch.equal(hn[:, empty], h0[:, empty])
    assert torch.equal(cn[:, empty], c0[:, empty])


def test_a_dense_batch_of_zero(cell):
    stock, ours = twins(4, 3, bidirectional=True, cell=cell)
    with iq.use_backend("cpu"):
        got = outcome(call, ours, torch.randn(2, 0, 4))
    assert_close(got, outcome(call, stock, torch.randn(2, 0, 4)))


def test_batch_first_input_may_take_a_residual_in_place(cell):
    def use(layer, x):
        x = x.tanh() * 2
        x += layer(x)[0]
        return x

    stock, ours = twins(4, 4, cell=cell, batch_first=True)
    x = torch.randn(2, 5, 4)
    with iq.use_backend("cpu"):
        assert_close(outcome(use, ours, x), outcome(use, stock, x))


def test_results_can_be_viewed_overwritten_and_detached_in_place():
    def use(lstm, x):
        y, (h, c) = lstm(x)
        c.detach_()
        return y.relu_().view(-1), h.mul_(2).view(-1)

    stock, ours = twins(4, 3)
    x = torch.randn(5, 2, 4)
    with iq.use_backend("cpu"):
        assert_close(outcome(use, ours, x), outcome(use, stock, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(cell, target, dtype):
    def use(lstm, x, *state):
        with torch.autocast(x.device.type, dtype):
            return by_packing(lstm, x, [1, 3], state)

    stock, ours = twins(4, 8, 2, device=target.device, cell=cell)
    inputs = torch.randn(3, 2, 4), *states(cell, 2, 2, 8)
    with target.running(cell):
        got = outcome(use, ours, *inputs)
    twin = getattr(torch.nn, cell.upper())(4, 8, 2).to(target.device)
    stock_dtype = (
        dtype if ours.weight_ih_l0.is_cuda else outcome(use, twin, *inputs)["output 0"].dtype
    )
    assert got["output 0"].dtype == got["output 1"].dtype == stock_dtype
    assert got["d weight_hh_l1"].dtype == torch.float32
    assert_close(got, outcome(use, stock, *inputs), 4 * torch.finfo(dtype).eps)


F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    ("layers", "narrow", "of_input", "of_state"),
    [(2, narrow, x, None) for narrow in (BF16, F16) for x in (F32, BF16, F16)]
    + [(1, BF16, x, state) for x in (F32, BF16) for state in (F32, BF16)],
    ids=str,
)
def test_under_autocast_the_dtypes_mix_as_on_stock(cell, layers, narrow, of_input, of_state, packs):
    def use(layer):
        with torch.autocast("cpu", narrow):
            return tensors_in(by_packing(layer, x, [2, 3], state) if packs else layer(x, hx))

    (stock, ours), x = twins(4, 8, layers, cell=cell), torch.randn(3, 2, 4).to(of_input)
    state, hx = (), None
    if of_state:
        state = tuple((0.3 * part).to(of_state) for part in states(cell, layers, 2, 8))
        hx = state if cell == "lstm" else state[0]
    try:
        want = use(stock.float())
    except RuntimeError:
        pytest.skip("torch refuses these dtypes, or lacks them on this processor")
    with iq.use_backend("cpu"):
        torch.testing.assert_close(use(ours), want, rtol=0, atol=0.02)
