import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import probes
from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.pair import Text, pair_up
from tests.models.helpers import WORDS, spelt
from tests.targets import targets_of

# Beside the usual words: none, the neighbours of the capitals, and late differences.
SPELLINGS = spelt([*WORDS, "", "", "@", "`", "[", "{", "Z", "z", "livinG", "liviNg", "\0a"])


def texts(p_lengths, q_lengths, width=5, dtype=torch.float32, device="cpu"):
    """With spare rows, real words as padding, and ids that are neither dense nor of one dtype."""
    both = []
    for lengths, kind in ((p_lengths, torch.int64), (q_lengths, torch.int32)):
        shape, rows = (len(lengths), max(lengths) + 1), sum(lengths) + 5
        ids = torch.randint(12, (shape[0], shape[1] + 2), dtype=kind, device=device)[:, 2:]
        at = ragged(torch.tensor(lengths, device=device), shape[1], rows)
        spellings = SPELLINGS[torch.randint(len(SPELLINGS), shape)].to(device)
        both.append(Text(torch.randn(rows, width).to(device, dtype), at, ids, spellings))
    return both


def check(target, p, q, word_matches=True, spelling_matches=True):
    def paired(p, q):
        tokens = pair_up(p, q, word_matches=word_matches, spelling_matches=spelling_matches)
        return tokens._asdict() | {"layout": tokens.layout._asdict()}

    with target.running("pair"):
        got = paired(p, q)
    with iq.use_backend("reference"):
        want = paired(*(text._replace(words=text.words.double()) for text in (p, q)))
    for name in ("words", "matches"):
        want[name] = want[name] if want[name] is None else want[name].to(p.words.dtype)
    torch.testing.assert_close(got, want)


@targets_of("pair")
@pytest.mark.parametrize(
    ("p_lengths", "q_lengths"), [([9, 0, 4], [3, 2, 0]), ([70], [6]), ([5], [35]), ([0], [0])]
)
def test_the_kernel_gives_what_plain_pytorch_does(target, p_lengths, q_lengths):
    check(target, *texts(p_lengths, q_lengths, device=target.device))


@targets_of("pair")
@pytest.mark.parametrize(
    ("spelt", "words", "spellings"),
    [(False, True, False), (True, False, True), (True, False, False)],
)
def test_each_kind_of_match_may_be_left_out(target, spelt, words, spellings):
    both = texts([12], [7], dtype=torch.bfloat16, device=target.device)
    both = both if spelt else [text._replace(spellings=None) for text in both]
    check(target, *both, words, spellings)


@targets_of("pair")
def test_odd_spellings_match_as_in_plain_pytorch(target):
    count = len(SPELLINGS)
    p, q = texts([count] * 3, [4] * 3, device=target.device)
    p.spellings[:, :count] = SPELLINGS
    q.spellings[:, :4] = SPELLINGS[[0, 3, 15, 17, 19, 21, 23, 25, 2, 11, 18, 24]].view(3, 4, -1)
    check(target, p._replace(ids=p.ids % 2), q._replace(ids=q.ids % 2))


@targets_of("pair")
def test_the_probe_passes_and_has_both_values_of_every_feature(target):
    device = torch.device(target.device)
    assert probes.error("pair", target.backend, device) < 1e-6
    with iq.use_backend("reference"):
        *_, ids, spellings, found = probes.both_passes("pair", probes.CHECKED, device, None)()
    real = found[spellings[:, 0] > 0]
    assert len(real) < len(ids)
    assert (real.amin(0) == 0).all()
    assert (real.amax(0) == 1).all()


@targets_of("pair")
def test_the_matches_alone_need_no_words(target):
    both = texts([6, 3], [2, 4], device=target.device)
    check(target, *(Text(text.words[:, :0], text.at, text.ids) for text in both), True, False)


def test_words_that_train_get_their_gradient():
    p, q = texts([3], [2])
    p.words.requires_grad_()
    with iq.use_backend("triton"):
        pair_up(p, q, word_matches=True, spelling_matches=False).words.sum().backward()
    assert (p.words.grad == 1).all()
