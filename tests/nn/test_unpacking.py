"""`pad_packed_sequence` on the packs that our LSTM returns."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq
from tests.nn.helpers import backward_steps


def our_pack(lengths=(3, 5, 1)):
    texts = [torch.randn(n, 2) for n in lengths]
    return iq.nn.LSTM(2, 3)(pack_sequence(texts, enforce_sorted=False))[0]


def plain(pack):
    return pack._replace(batch_sizes=torch.tensor(pack.batch_sizes.tolist()))


def unpacking_steps(pack):
    padded, _ = pad_packed_sequence(pack._replace(data=pack.data.detach().requires_grad_()))
    return backward_steps(padded)


@settings(derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    features=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    batch_first=st.booleans(),
    padding=st.sampled_from([0.0, 1.0, -7.0]),
    total_length=st.sampled_from([None, 9, 12]),
)
def test_equals_torch(lengths, features, dtype, batch_first, padding, total_length):
    data = (5 * torch.randn(sum(lengths), *features)).to(dtype)
    unsorted = our_pack(lengths)._replace(data=data.requires_grad_(dtype.is_floating_point))
    for pack in (unsorted, PackedSequence(data, unsorted.batch_sizes)):
        got, want = (
            pad_packed_sequence(p, batch_first, padding, total_length) for p in (pack, plain(pack))
        )
        assert [type(x) for x in got] == [torch.Tensor] * 2
        assert_close(got, want, rtol=0, atol=0, check_stride=True)
        if data.requires_grad:
            seed = torch.randn_like(want[0])
            grads = [torch.autograd.grad(y, data, seed) for y, _ in (got, want)]
            assert_close(*grads, rtol=0, atol=0)


def test_the_backward_pass_does_not_grow_with_the_distinct_lengths():
    few, many = our_pack([2, 1]), our_pack(range(1, 30))
    assert unpacking_steps(many) == unpacking_steps(few)
    assert unpacking_steps(plain(many)) > 29


def test_the_result_is_no_view():
    pack = our_pack()
    for each in (pack, PackedSequence(pack.data, pack.batch_sizes)):
        assert not pad_packed_sequence(each)[0].detach_().requires_grad


@pytest.mark.parametrize("index", [[0, 0, 2], [1], [2, 0, 1, 1]])
def test_indices_that_are_no_order_give_torchs_result(index):
    pack = our_pack()._replace(unsorted_indices=torch.tensor(index))
    assert_close(pad_packed_sequence(pack), pad_packed_sequence(plain(pack)), rtol=0, atol=0)


def test_a_checkpoint_may_unpack_under_a_mode_that_its_second_pass_lacks():
    class Passive(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def unpack(data):
        return pad_packed_sequence(pack._replace(data=data))[0].sin().sum()

    pack = our_pack()
    with Passive():
        got = checkpoint(unpack, pack.data, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y, pack.data) for y in (got, unpack(pack.data))))


def test_data_of_the_wrong_length_is_refused():
    pack = our_pack()
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        pad_packed_sequence(pack._replace(data=pack.data[:1]))


def test_copies_of_the_batch_sizes_are_plain_tensors():
    sizes, file = our_pack().batch_sizes, io.BytesIO()
    torch.save(sizes, file)
    file.seek(0)
    for made in (torch.load(file), copy.deepcopy(sizes), sizes + 0, torch.cat([sizes])):
        assert type(made) is torch.Tensor
        assert made.tolist() == [3, 2, 2, 1, 1]
    assert repr(sizes) == "tensor([3, 2, 2, 1, 1])"


@pytest.mark.parametrize("kind", [torch.nn.GRU, iq.nn.LSTM])
def test_another_layer_reads_the_pack(kind):
    layer, pack = kind(3, 2), our_pack()
    got, want = (pad_packed_sequence(layer(p)[0]) for p in (pack, plain(pack)))
    assert_close(got, want)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_scripted_code_unpacks_it():
    def unpack(pack: PackedSequence):
        return pad_packed_sequence(pack)

    pack = our_pack()
    assert_close(torch.jit.script(unpack)(pack), unpack(plain(pack)))


def test_compiled_code_unpacks_it():
    lstm = iq.nn.LSTM(2, 3)

    def encode(texts):
        pack, _ = lstm(pack_sequence(texts))
        pack = PackedSequence(pack.data.tanh(), pack.batch_sizes)
        return 2 * pad_packed_sequence(pack, batch_first=True)[0]

    compiled = torch.compile(encode, backend="aot_eager")
    for lengths in ([4, 2], [6, 6, 1]):
        texts = [torch.randn(n, 2) for n in lengths]
        got, want = compiled(texts), encode(texts)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sum(), lstm.weight_ih_l0) for y in (got, want)))
