"""Bad arguments get an error that names them, before any back end sees them."""

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast import nn, ops
from iterqa_fast.ops import layout
from iterqa_fast.ops.layout import ragged

P, Q, LOGITS = torch.zeros(2, 5, 4), torch.zeros(2, 3, 4), torch.zeros(2, 5)
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
W = [torch.zeros(12, 4), torch.zeros(12, 3), torch.zeros(12), torch.zeros(12)]
H = torch.zeros(1, 2, 3)
MATCH = [w.detach() for w in nn.MatchLSTM(4, 3).parameters()]


def lstm(x=P, weights=(W,), lengths=None, state=None):
    return ops.lstm(x, weights, lengths, state)


def match(p=P, q=Q, p_lengths=(5, 2), q_lengths=(3, 1), weights=MATCH):
    return ops.match_lstm(p, q, p_lengths, q_lengths, weights)


def loss(start=LOGITS, end=LOGITS, starts=(0, 0), ends=(1, 1), mask=MASK):
    return ops.span_loss(start, end, starts, ends, mask)


def replaced(weights, k, weight):
    return [*weights[:k], weight, *weights[k + 1 :]]


VALUE_ERRORS = {
    r"x must have shape \[B, T, I\]; got \[5, 4\]": lambda: lstm(P[0]),
    "input_size = 4 features; got 3": lambda: lstm(P[..., :3]),
    "one or two directions": lambda: lstm(weights=W),
    "each with as many tensors": lambda: lstm(weights=[W, W[:2]]),
    r"must be \(w_ih, w_hh\) or": lambda: lstm(weights=[W[:3]]),
    r"w_ih must have shape \[12, 4\]; got \[8, 4\]": lambda: lstm(weights=[[W[0][:8], W[1]]]),
    r"b_hh must have shape \[12\]; got \[3\]": lambda: lstm(weights=[W, [*W[:3], W[3][:3]]]),
    "hidden size must be at least 1": lambda: lstm(weights=[[W[0][:0], W[1][:0, :0]]]),
    "w_ih is on device cpu but the input is on meta": lambda: lstm(P.to("meta")),
    r"c0 must have shape \[1, 2, 3\]; got \[1, 1, 3\]": lambda: lstm(state=(H, H[:, :1])),
    r"padded length 5; got lengths\[1\] = 6": lambda: lstm(lengths=[1, 6]),
    r"got lengths\[0\] = -1": lambda: lstm(lengths=np.array([-1, 2])),
    r"lengths must have shape \[2\]; got \[2, 5\]": lambda: lstm(lengths=MASK),
    r"lengths must have shape \[2\]; got \[\]": lambda: lstm(lengths=5),
    r"q must have shape \[2, N, 4\]; got \[1, 3, 4\]": lambda: ops.attend(P, Q[:1]),
    r"q must have shape \[2, N, 4\]; got \[2, 3, 2\]": lambda: ops.coattention(P, Q[..., :2]),
    "q is on device meta": lambda: ops.attend(P, Q.to("meta")),
    r"q_mask must have shape \[2, 3\]; got \[2, 5\]": lambda: ops.attend(P, Q, None, MASK),
    r"p_mask must have shape \[2, 5\]; got \[2\]": lambda: ops.attend(P, Q, MASK.sum(1)),
    "p_mask is on device meta": lambda: ops.attend(P, Q, MASK.to("meta")),
    r"q_values must have shape \[2, 3, Dq\]": lambda: ops.attention(P, Q, q_values=P),
    r"q_bias must have shape \[2, 3\]": lambda: ops.attention_weights(P, Q, q_bias=LOGITS),
    "p_bias is on device meta": lambda: ops.attention(P, Q, p_bias=LOGITS.to("meta")),
    "scale must be a finite number; got nan": lambda: ops.attention(P, Q, scale=torch.nan),
    "scale must be a finite number; got tensor": lambda: ops.attention(P, Q, scale=torch.ones(())),
    r"got q_lengths\[0\] = 4": lambda: match(q_lengths=[4, 1]),
    r"got p_lengths\[1\] = -2": lambda: match(p_lengths=[4, -2]),
    "p must have input_size = 4 features; got 2": lambda: match(P[..., :2], Q[..., :2]),
    r"weights must be \(w_p, .*; got 4": lambda: match(weights=MATCH[:4]),
    r"w_h must have shape \[30, 3\]": lambda: match(weights=replaced(MATCH, 2, MATCH[2].T)),
    r"w_q must have shape \[30, 4\]": lambda: match(weights=replaced(MATCH, 1, MATCH[2])),
    r"end_logits must have shape \[2, 5\]": lambda: loss(end=LOGITS[:, :4]),
    r"below 5; got starts\[0\] = 5": lambda: loss(starts=[5, 0]),
    r"real positions below 5; got ends\[1\] = 2, which the mask": lambda: loss(ends=[1, 2]),
    r"ends must have shape \[2\]": lambda: loss(ends=[1]),
    "max_len must be a positive integer; got 0": lambda: ops.best_spans(LOGITS, LOGITS, max_len=0),
    "top_k must be a positive integer; got 1.5": lambda: ops.best_spans(LOGITS, LOGITS, top_k=1.5),
    "hidden_size must be a positive integer; got 0": lambda: nn.BiLSTM(4, 0),
    "num_layers must be a positive integer; got True": lambda: nn.BiLSTM(4, 3, True),
    "dropout must be a number from 0 to 1; got 2": lambda: nn.BiLSTM(4, 3, dropout=2),
    "input_size must be a positive integer; got -1": lambda: nn.MatchLSTM(-1, 3),
    "variant must be one of .*; got 'qanet'": lambda: nn.BiDAFAttention(4, variant="qanet"),
    "scale must be a finite number; got 'sqrt'": lambda: nn.CoAttention(scale="sqrt"),
    r"p must have shape \[B, M, 6\]; got \[2, 5, 4\]": lambda: nn.BiDAFAttention(6)(P, Q),
    "add up to 9 but its data has 7": lambda: layout.packed(torch.tensor([5, 4]), 7, P.device),
    "must hold the batch's 7 tokens; got 6": lambda: ragged(MASK.sum(1), 5, 6),
}
TYPE_ERRORS = {
    "x must be a tensor; got ndarray": lambda: lstm(P.numpy()),
    "x must have a floating-point dtype; got torch.int64": lambda: lstm(P.long()),
    "x must be a dense tensor; got torch.sparse_coo": lambda: lstm(P.to_sparse()),
    "w_ih has dtype torch.float32 but the input has torch.float16": lambda: lstm(P.half()),
    r"state must be a pair of tensors \(h0, c0\); got Tensor": lambda: lstm(state=H),
    "lengths must have an integer dtype; got torch.float32": lambda: lstm(lengths=[2.0, 1.5]),
    "lengths must have an integer dtype; got torch.bool": lambda: lstm(lengths=[True, True]),
    "lengths must be 2 integers; got 'ab'": lambda: lstm(lengths="ab"),
    r"lengths must be 2 integers; got array\(": lambda: lstm(lengths=np.array(["a", "b"])),
    r"lengths must be 2 integers; got \[1000": lambda: lstm(lengths=[10**30, 1]),
    "q has dtype torch.float64 but the input has": lambda: ops.attend(P, Q.double()),
    "p_mask must be a tensor; got list": lambda: ops.attend(P, Q, [5, 2]),
    "q_lengths must be 2 integers; got None": lambda: match(q_lengths=None),
    "starts must have an integer dtype": lambda: loss(starts=torch.zeros(2)),
    "weight has dtype torch.float32": lambda: nn.BiDAFAttention(4)(P.double(), Q.double()),
    "x must be a tensor; got PackedSequence": lambda: nn.BiLSTM(4, 3)(
        torch.nn.utils.rnn.pack_sequence(list(P))
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_the_error_names_the_argument(message, backend):
    kind = ValueError if message in VALUE_ERRORS else TypeError
    with iq.use_backend(backend), pytest.raises(kind, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: lstm(P[..., :0], [[W[0][:, :0], W[1], W[2] + 1, W[3]]])[0],
        lambda: lstm(torch.ones(4).expand(2, 5, 4), [[(w + 1)[:1].expand_as(w) for w in W]])[0],
        lambda: lstm(P + 1, [[w + 1 for w in W]], np.array([5, 0, 2], np.uint8)[::-2])[0],
        lambda: lstm(P + 1, [[w + 1 for w in W]], torch.tensor(2).expand(2))[0],
        lambda: ops.attention(P[..., :0], Q[..., :0], q_values=Q + 1)[0],
        lambda: ops.attention(P, Q, q_values=Q[..., :0])[0],
        lambda: ops.attend(P, Q + 1, MASK.T.contiguous().T, torch.ones(1, 1).expand(2, 3)),
        lambda: ops.attend(P, torch.complex(Q, Q + 1).conj().imag),
        lambda: ops.attend(P[:, :1, :1], torch.complex(Q, Q + 1)[:, :1, :1].conj().imag),
        lambda: match(P[..., :0], Q[..., :0], weights=[w[:, :0] for w in MATCH[:2]] + MATCH[2:]),
        lambda: loss(mask=MASK.T.contiguous().T),
        lambda: ops.best_spans(LOGITS, LOGITS, MASK, np.int64(10**12), np.int32(20))[2],
    ],
)
def test_odd_but_legal_arguments_agree_with_the_reference(call):
    with iq.use_backend("reference"):
        want = call()
    with iq.use_backend("cpu"):
        torch.testing.assert_close(call(), want)
