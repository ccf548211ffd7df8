"""The contract between an op and its back ends: every buffer, with its shape.

csrc/include/iterqa.h declares the same structures, field for field.

A tensor has one or two dimensions. Its last one is dense; its row stride and its alignment are
arbitrary. Buffers to fill arrive dense and uninitialised, and every element of an output or a
gradient must be written, padding rows with zeros. What backward never reads of a saved buffer may
stay unwritten. A back end allocates its own scratch, and `backward` leaves what `forward` saved as
it is. It gets its saved buffers back dense, and aligned to 16 bytes.

Activations share one dtype. Weights may have another: under autocast they stay float32.
A gradient has the shape and dtype of its tensor.

Sizes: B sequences, R rows (Rp in the passages, Rq in the questions), I inputs, H hidden units,
K directions.
"""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

IGNORED = -100
"""A gold start that leaves its example out of the span loss."""


class Layout(NamedTuple):
    """Where token t of sequence b lies among the rows of a matrix.

    | form   | row(b, t)                          | rows that b owns          |
    |--------|------------------------------------|---------------------------|
    | grid   | b * batch_stride + t * step_stride | steps                     |
    | ragged | starts[b] + t                      | starts[b + 1] - starts[b] |
    | packed | b + step_offsets[t]                | lengths[b]                |

    Every row has one owner. A sequence's first `lengths[b]` rows are real, unless `mask` says
    otherwise, and the rest are padding. Padding may hold NaN in a grid; in the ragged form it is
    finite, and may reach past `steps`. Kernels clamp a length to [0, min(steps, rows owned)].

    Where the host knows a grid's lengths, `tokens` is their sum, and the lengths need no clamping.
    A recurrence then saves its gates and cells in that many rows, the sequences end to end, and
    keeps padding out of its matrix products.
    """

    batch: int
    steps: int  # no sequence is longer
    batch_stride: int = 1  # 1 outside a grid
    step_stride: int = 1  # 1 outside a grid
    lengths: Tensor | None = None  # [B] int64; None when all equal `steps`
    starts: Tensor | None = None  # [B + 1] int64, from 0 to R
    step_offsets: Tensor | None = None  # [steps] int64; not for attention or Match-LSTM
    mask: Tensor | None = None  # [R] bool; for attention alone
    tokens: int = -1  # -1 outside a grid, without lengths, and where the host cannot read them


Spec = TypeVar("Spec")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Saved = TypeVar("Saved")


class Call(NamedTuple, Generic[Spec, Inputs, Outputs, Saved]):
    """One call of an op.

    Any field of the last four parts can be None, whatever its annotation says: in `saved` for
    inference, in `d_outputs` for a gradient of zero, in `d_inputs` for one that nobody needs.
    Only attention gets its `outputs` back in `backward`.
    """

    spec: Spec
    inputs: Inputs
    outputs: Outputs
    saved: Saved
    d_outputs: Outputs
    d_inputs: Inputs


class Nothing(NamedTuple):
    """What an op without a backward pass saves, and the spec of one without options."""


LSTM, GRU = 0, 1
"""The cells of a recurrence.

| cell | weights' rows, G blocks of H | slots           | state            |
|------|------------------------------|-----------------|------------------|
| LSTM | i, f, g, o                   | i, f, g, o      | h and c          |
| GRU  | r, z, n                      | r, z, n_x, n_h  | h; c0, cn absent |

A GRU's input product and b_ih fill r, z and n_x, and its recurrent product and b_hh r, z and n_h.
Then n = tanh(n_x + r * n_h) and h = (1 - z) * n + z * h_before.
"""


class RecurrenceSpec(NamedTuple):
    layout: Layout
    cell: int
    final_states: bool
    bfloat16: bool = False  # whether products may round their float32 factors to that


class RecurrenceInputs(NamedTuple):
    """The reverse weights are None for one direction."""

    x: Tensor  # [R, I]
    h0: Tensor | None  # [K * B, H]; None, with c0, for zeros
    c0: Tensor | None  # [K * B, H]
    w_ih: Tensor  # [G * H, I]
    w_hh: Tensor  # [G * H, H]
    b_ih: Tensor | None  # [G * H]
    b_hh: Tensor | None  # [G * H]
    w_ih_reverse: Tensor | None = None
    w_hh_reverse: Tensor | None = None
    b_ih_reverse: Tensor | None = None
    b_hh_reverse: Tensor | None = None

    @property
    def directions(self) -> int:
        return 1 if self.w_hh_reverse is None else 2


class RecurrenceOutputs(NamedTuple):
    y: Tensor  # [R, K * H]
    hn: Tensor | None  # [K * B, H], with final_states; h0 for an empty sequence
    cn: Tensor | None  # [K * B, H]


class RecurrenceSaved(NamedTuple):
    """Backward never reads y, so callers are free to overwrite it.

    The order within these is the back end's own. `gates` and `cells` have `layout.tokens` rows
    where that is known. A back end gets the last two if its module has `packed_size(K, H)`.
    """

    gates: Tensor  # [R, K * 4H]: the slots after their activations
    cells: Tensor  # [R, K * H] float32: an LSTM's c, a GRU's h
    stacked: Tensor | None  # [K * G * H, I]: the directions' w_ih, in the activations' dtype
    packed: Tensor | None  # [packed_size(K, H)] float32: w_hh, laid out for the backward pass


RecurrenceCall = Call[RecurrenceSpec, RecurrenceInputs, RecurrenceOutputs, RecurrenceSaved]


class Int8RecurrenceSpec(NamedTuple):
    layout: Layout
    cell: int
    hidden: int
    directions: int
    final_states: bool
    best_form: int  # 1 allows VNNI, and 2 AMX too, if the processor has them; the sums are the same


class Int8RecurrenceInputs(NamedTuple):
    """The weights are in strips, one direction after the other; int8_strips.py has their layout."""

    x: Tensor  # [R, I]
    h0: Tensor | None  # [K * B, H]
    c0: Tensor | None  # [K * B, H]
    from_x: Tensor  # int8: w_ih and b_ih, where a GRU's blocks go n, r, z
    from_h: Tensor  # int8: w_hh and b_hh


Int8RecurrenceCall = Call[Int8RecurrenceSpec, Int8RecurrenceInputs, RecurrenceOutputs, Nothing]


class AttentionSpec(NamedTuple):
    """S = scale * p qᵀ + p_bias + q_biasᵀ, over the real tokens of each example."""

    p_layout: Layout
    q_layout: Layout
    scale: float
    both: bool  # compute c_q as well as c_p
    row_max: bool
    join: bool  # c_p and c_q start with D more columns: a copy of p and of q


class AttentionInputs(NamedTuple):
    p: Tensor  # [Rp, D]
    q: Tensor  # [Rq, D]
    p_values: (
        Tensor | None
    )  # [Rp, Dp], only with `both`; None for p, whose gradient takes its share
    q_values: Tensor | None  # [Rq, Dq]; None for q
    p_bias: Tensor | None  # [Rp] float32
    q_bias: Tensor | None  # [Rq] float32


class AttentionOutputs(NamedTuple):
    """A token with nothing real to attend to gets a context and a maximum of zero."""

    c_p: Tensor  # [Rp, Dq]: softmax_j(S) q_values
    c_q: Tensor | None  # [Rq, Dp]: softmax_i(S)ᵀ p_values
    row_max: Tensor | None  # [Rp] float32: max_j S


class AttentionSaved(NamedTuple):
    p_stats: Tensor  # [Rp, 2] float32: each row's maximum, and its sum of exp(S - maximum)
    q_stats: Tensor | None  # [Rq, 2] float32: the same for columns, with `both`
    argmax: Tensor | None  # [Rp] int32, with `row_max`: the first j at the maximum, or -1


AttentionCall = Call[AttentionSpec, AttentionInputs, AttentionOutputs, AttentionSaved]


class MatchLstmSpec(NamedTuple):
    p_layout: Layout
    q_layout: Layout  # N = q_layout.steps


class MatchLstmInputs(NamedTuple):
    """Each of the two directions has 5H rows of weights: gates i, f, g, o, then attention.

    With z = w_p p_i + w_h h + bias and v_j = w_q q_j:
        alpha = softmax_j(w_score · tanh(z[4H:] + v_j[4H:]))
        gates = z[:4H] + sum_j alpha_j v_j[:4H]
    """

    p: Tensor  # [Rp, I]
    q: Tensor  # [Rq, I]
    w_p: Tensor  # [2 * 5H, I]
    w_q: Tensor  # [2 * 5H, I]
    w_h: Tensor  # [2 * 5H, H]
    bias: Tensor  # [2 * 5H]
    w_score: Tensor  # [2, H]


class MatchLstmOutputs(NamedTuple):
    y: Tensor  # [Rp, 2H]


class MatchLstmSaved(NamedTuple):
    gates: Tensor  # [Rp, 2 * 5H]: the gates after their activations, then z[4H:]
    cells: Tensor  # [Rp, 2H] float32
    alpha: Tensor  # [Rp, 2N] float32; entries past the question's length may stay unwritten
    v: Tensor  # [Rq, 2 * 5H]


MatchLstmCall = Call[MatchLstmSpec, MatchLstmInputs, MatchLstmOutputs, MatchLstmSaved]


class SpanLossSpec(NamedTuple):
    """An example counts when its gold start and end are both real positions."""

    starts: Tensor  # [B] int64
    ends: Tensor  # [B] int64
    mask: Tensor | None  # [B, M] bool


class SpanLogits(NamedTuple):
    start: Tensor  # [B, M]
    end: Tensor  # [B, M]


class SpanLossOutputs(NamedTuple):
    loss: Tensor  # [1] float32: the mean over the examples that count, or zero


class SpanLossSaved(NamedTuple):
    stats: Tensor  # [B, 6] float32, for the back end's own use


SpanLossCall = Call[SpanLossSpec, SpanLogits, SpanLossOutputs, SpanLossSaved]


class BestSpansSpec(NamedTuple):
    mask: Tensor | None  # [B, M] bool
    max_len: int  # from 1 to max(M, 1)
    top_k: int


class BestSpansOutputs(NamedTuple):
    """Spans with a real start and end and a score above -inf, best first.

    Ties go to the earlier start, then to the earlier end. Places left over hold -1, -1, -inf.
    """

    starts: Tensor  # [B, top_k] int64
    ends: Tensor  # [B, top_k] int64, inclusive
    scores: Tensor  # [B, top_k] float32: the sum of the two logits, each taken to float32


BestSpansCall = Call[BestSpansSpec, SpanLogits, BestSpansOutputs, Nothing]


class EmbedSpec(NamedTuple):
    p_rows: int  # Rp
    q_rows: int  # Rq


class EmbedInputs(NamedTuple):
    vectors: Tensor  # [V, E]; an id outside [0, V) takes the last one
    p_ids: Tensor  # [B, M] int32 or int64
    p_lengths: Tensor  # [B] int64
    q_ids: Tensor  # [B, N] int32 or int64
    q_lengths: Tensor  # [B] int64


class EmbedOutputs(NamedTuple):
    """Each text in ragged rows. Its spare rows are shared out evenly, and take the first vector."""

    p: Tensor  # [Rp, E]
    p_lengths: Tensor  # [B] int64, clamped to [0, M]
    p_starts: Tensor  # [B + 1] int64
    p_places: Tensor  # [Rp] int64: each row's b * M + t, or B * M for a spare row
    q: Tensor  # [Rq, E]
    q_lengths: Tensor
    q_starts: Tensor
    q_places: Tensor


EmbedCall = Call[EmbedSpec, EmbedInputs, EmbedOutputs, Nothing]


class DropoutSpec(NamedTuple):
    """The mask is a function of the seed, so backward is the same call on the gradient."""

    rate: float  # above 0 and below 1
    seed: Tensor  # [1] int64
    owners: Tensor | None  # [R] int64: rows with one owner share a mask; None for one each


class DropoutInputs(NamedTuple):
    x: Tensor  # [R, D]


class DropoutOutputs(NamedTuple):
    y: Tensor  # [R, D]


DropoutCall = Call[DropoutSpec, DropoutInputs, DropoutOutputs, Nothing]


WORD_MATCHES, SPELLING_MATCHES = 2, 3
"""The columns of each kind of match feature. iterqa_fast/ops/matches.py defines them."""

LONG_STEM, SHORT_STEM = 5, 3
"""The letters that spelling matches compare."""


class PairSpec(NamedTuple):
    p_layout: Layout  # ragged, with M steps
    q_layout: Layout  # ragged, with N steps
    word_matches: bool
    spelling_matches: bool


class PairInputs(NamedTuple):
    p: Tensor  # [Rp, E]
    q: Tensor  # [Rq, E]
    p_ids: Tensor  # [B, M] int32 or int64
    q_ids: Tensor  # [B, N] int32 or int64
    p_spellings: Tensor | None  # [B * M, L] uint8, with L >= LONG_STEM
    q_spellings: Tensor | None  # [B * N, L] uint8


class PairOutputs(NamedTuple):
    """2B sequences in R = Rp + Rq rows. A spare row has zeros for its id, spelling and matches."""

    words: Tensor  # [R, E]: p above q
    lengths: Tensor  # [2B] int64
    starts: Tensor  # [2B + 1] int64
    owners: Tensor  # [R] int64: each row's example, or B - 1 for a spare row
    ids: Tensor  # [R] int64
    spellings: Tensor | None  # [R, L] uint8
    matches: Tensor | None  # [R, F]: those of words, then those of spellings, as the spec asks


PairCall = Call[PairSpec, PairInputs, PairOutputs, Nothing]


class InteractionInputs(NamedTuple):
    """The context c [R, D] is `upper` above `lower`, as co-attention gives it for two texts."""

    x: Tensor  # [R, D]
    upper: Tensor  # [Ru, D]
    lower: Tensor | None = None  # [R - Ru, D]


class InteractionOutputs(NamedTuple):
    y: Tensor  # [R, 3D]: [x; c; x ∘ c]


InteractionCall = Call[Nothing, InteractionInputs, InteractionOutputs, Nothing]


QUINTIC, QUINTIC_ROUNDS, LEAST_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-12
"""Newton-Schulz divides a matrix by its norm, and then takes its singular values s to
a s + b s³ + c s⁵ that many times (Jordan et al., 2024)."""

SHORT_SIDE_LIMIT, LONG_SIDE_LIMIT = 256, 1024
"""The largest matrix that a Newton-Schulz kernel takes."""


class NewtonSchulzSpec(NamedTuple):
    shapes: Tensor  # [K, 3] int64: each matrix's first element, its height and its width
    elements: int  # of all the matrices
    long_side: int  # the largest max(height, width)
    short_side: int  # the largest min(height, width)


class NewtonSchulzMatrices(NamedTuple):
    matrices: Tensor  # [elements]: end to end, each row by row


NewtonSchulzCall = Call[NewtonSchulzSpec, NewtonSchulzMatrices, NewtonSchulzMatrices, Nothing]
