"""Which calls run on which card and in which dtype. test_kernels.py checks that they cover all."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.targets import Target

from . import calls, interpreter, on_cuda, on_triton

BACKENDS = {"cuda": on_cuda, "triton": on_triton}
F32, BF16, F16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Case(NamedTuple):
    backend: str
    card: str
    dtype: torch.dtype
    call: Callable
    sizes: tuple

    def __str__(self):
        words = [self.backend, self.card, self.dtype, self.call.__name__, *self.sizes]
        return "-".join(map(str, words)).replace("torch.", "").replace(" ", "")

    def run(self, execute=interpreter.run):
        """Checks the call's results. Returns the names of the kernels that it launched."""
        names = set()

        def note_and_execute(launch):
            names.add(launch.name)
            execute(launch)

        torch.manual_seed(0)
        with BACKENDS[self.backend].launching(self.card, note_and_execute):
            self.call(Target("ptx", self.backend, "cpu"), self.dtype, *self.sizes)
        return names


def cuda(card, dtype, call, *sizes):
    return Case("cuda", card, dtype, call, sizes)


def triton(card, dtype, call, *sizes):
    return Case("triton", card, dtype, call, sizes)


def each_dtype(backend, card, call, widths, *rest):
    return [backend(card, dtype, call, width, *rest) for width in widths for dtype in DTYPES]


QUICK = [
    cuda("sm_90", F32, calls.lstm, 50, "ragged", (3, 0, 4)),
    cuda("sm_90", BF16, calls.gru, 101, "packed"),
    cuda("sm_90", F32, calls.gru, 153, "one_direction", (2, 0, 3)),
    cuda("sm_90", F32, calls.match_lstm, 20),
    cuda("sm_90", F16, calls.general_attention, 12),
    triton("sm_90", F32, calls.lstm, 50, "ragged", (3, 0, 4)),
    triton("sm_80", BF16, calls.joined_attention, 24),
    triton("sm_90", F32, calls.span_loss, 140),
    triton("sm_80", F16, calls.best_spans, 140),
    triton("sm_90", F32, calls.embedding, 50),
    triton("sm_90", F32, calls.cell, "LSTMCell", 40),
]

SLOW = [
    # The CUDA library has a kernel for each dtype and each bucket of sizes.
    *each_dtype(cuda, "sm_90", calls.lstm, [31, 52, 53, 80, 100, 101, 128, 152], "one_direction"),
    *each_dtype(cuda, "sm_90", calls.gru, [49, 80, 81, 128, 152], "one_direction"),
    *each_dtype(cuda, "sm_90", calls.match_lstm, [32, 33, 96, 97, 128]),
    *each_dtype(cuda, "sm_90", calls.coattention, [9, 132]),
    # Wide layers, whose kernels take every size. A tile of theirs has 16 sequences.
    *each_dtype(cuda, "sm_90", calls.lstm, [153], "one_direction"),
    *each_dtype(cuda, "sm_90", calls.gru, [153], "one_direction"),
    *each_dtype(cuda, "sm_75", calls.lstm, [101], "one_direction"),
    cuda("sm_75", F32, calls.gru, 512, "one_direction", (2, 1)),
    cuda("sm_90", F32, calls.gru, 161, "one_direction", (4, 3, 3, 3, 2, 2, 2, 2, *[1] * 9)),
    # The largest that a T4 holds on chip.
    *each_dtype(cuda, "sm_75", calls.lstm, [100], "one_direction"),
    *each_dtype(cuda, "sm_75", calls.gru, [128], "one_direction"),
    *each_dtype(cuda, "sm_75", calls.match_lstm, [96]),
    *each_dtype(cuda, "sm_75", calls.coattention, [12]),
    cuda("sm_75", F32, calls.coattention, 1023, (9,), (3,)),
    # Past the 250 rows that a recurrence plans at a time, and the longest question.
    cuda("sm_90", F32, calls.lstm, 6, "padded", (251, 3)),
    cuda("sm_90", F32, calls.match_lstm, 6, (2,), (512,)),
    # Triton lays its tiles out anew for each size, so these include the models' own.
    triton("sm_80", BF16, calls.gru, 70),
    triton("sm_90", F16, calls.lstm, 17, "padded", (8, 1, 5)),
    triton("sm_80", F32, calls.lstm, 128, "packed"),
    triton("sm_90", F32, calls.gru, 9),
    triton("sm_90", F32, calls.general_attention, 12),
    triton("sm_90", F16, calls.coattention, 100),
    triton("sm_80", F32, calls.coattention_in_tf32, 20),
    triton("sm_80", BF16, calls.span_loss, 600),
    triton("sm_90", F16, calls.span_loss, 30),
    triton("sm_90", F32, calls.best_spans, 600),
    triton("sm_90", BF16, calls.best_spans, 30),
    triton("sm_80", BF16, calls.embedding, 300),
    triton("sm_90", F16, calls.embedding, 7),
    *(
        triton(card, dtype, call, width)
        for call in (calls.pairing, calls.interaction, calls.shared_dropout)
        for card, dtype, width in [("sm_90", F32, 100), ("sm_80", BF16, 131), ("sm_90", F16, 48)]
    ),
    triton("sm_80", F32, calls.word_matches),
    triton("sm_90", F32, calls.newton_schulz, (40, 33), (5, 9)),
    triton("sm_80", BF16, calls.newton_schulz, (7, 35)),
    triton("sm_90", F16, calls.newton_schulz, (9, 4)),
    # A generated kernel takes every size, and computes in float32.
    triton("sm_80", F32, calls.cell, "layer-norm LSTM", 40),
    triton("sm_90", F32, calls.cell, "highway LSTM", 9),
    triton("sm_80", F32, calls.cell, "zoneout GRU", 130),
    triton("sm_90", F32, calls.cell, "gated attention", 20),
    triton("sm_80", F32, calls.every_operator),
    triton("sm_80", BF16, calls.match_lstm, 40),
    triton("sm_90", F16, calls.match_lstm, 9),
]
