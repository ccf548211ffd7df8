from unittest import mock

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.reference import recurrence as reference
from tests.models.helpers import inputs_of, with_spellings
from tests.targets import assert_close

P_LENGTHS, Q_LENGTHS = [9, 4, 1, 6], [3, 5, 2, 0]
RICH = {"characters": 4, "spelling_matches": True, "aligned_words": True, "tuned_words": 5}
VARIANTS = {
    "iterative-max with self-attention": {"self_attention": True},
    "iterative-max with shallow keys": {"deep_keys": False, "self_attention": True, "rounds": 1},
    "iterative-max with narrowed words": {"word_width": 4},
    "bidaf with rich inputs": RICH,
}
every_model = pytest.mark.parametrize("name", [*iq.models.NAMES, *VARIANTS])


def small(name, **options):
    options |= VARIANTS.get(name, {})
    return iq.models.build(name.split()[0], torch.randn(12, 7), hidden_size=6, **options).eval()


def batch():
    """Padding holds real words, and ids of 12 or more are unknown words."""
    p, q = torch.randint(15, (4, 10)), torch.randint(15, (4, 5))
    return with_spellings(p, P_LENGTHS, q, Q_LENGTHS)


def trainable(model):
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(("name", "count"), [("iterative", 422_200), ("single-attention", 281_800)])
def test_the_papers_parameter_counts(name, count):
    assert trainable(iq.models.build(name, torch.zeros(5, 100))) == count


@every_model
def test_an_example_gets_the_same_logits_alone_as_in_a_padded_batch(name):
    model, inputs = small(name), batch()
    p, q, together = inputs[0], inputs[2], torch.stack(model(*inputs))
    torch.testing.assert_close(torch.stack(model(*inputs, capacity=(31, 17))), together)
    for b, (m, n) in enumerate(zip(P_LENGTHS, Q_LENGTHS)):
        alone = torch.stack(
            model(*with_spellings(p[b : b + 1, :m], [m], q[b : b + 1, : n or 1], [n]))
        )
        torch.testing.assert_close(together[:, b, :m], alone[:, 0])
        assert (together[:, b, m:] == -1e30).all()


@every_model
def test_the_kernels_give_the_references_loss_and_gradients(name):
    model, inputs, gold = small(name), batch(), torch.tensor([5, 1, 0, 2])

    def outcome(backend):
        with iq.use_backend(backend), iq.ops.record_backends() as used:
            loss = iq.ops.span_loss(*model(*inputs), gold, gold)
        assert set().union(*used.values()) == {backend}
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        return {"loss": loss, "gradients": torch.cat([g.flatten() for g in gradients])}

    got = outcome("cpu")
    model.double()
    assert_close(got, outcome("reference"))


@every_model
def test_attention_maps_are_distributions_over_the_question(name):
    maps = small(name).attention_maps(*batch())
    assert maps
    for weights in maps.values():
        torch.testing.assert_close(weights[1, :4].sum(1), torch.ones(4))
        assert not weights[0, :, 3:].any()


@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_iterative_attends_once_in_each_round(rounds):
    assert len(small("iterative", rounds=rounds).attention_maps(*batch())) == rounds


@pytest.mark.parametrize("copied", [True, False])
def test_question_encoders_start_as_copies_unless_told_not_to(copied):
    one, two = (small(name, copied_encoders=copied) for name in ("single-attention", "iterative"))
    pairs = [(one.passage_encoder, one.question_encoder)]
    for p, q in [*pairs, *zip(two.passage_encoders, two.question_encoders)]:
        assert p.weight_ih_l0.equal(q.weight_ih_l0) == copied


def test_match_features_mark_shared_words_and_their_rarity():
    model = small("iterative-plus")
    p, q = inputs_of(model, torch.tensor([[3, 14, 3, 5]]), [4], torch.tensor([[14, 3, 5]]), [2])
    assert p[:, -2:].tolist() == [[1, 0.5], [1, 1], [1, 0.5], [0, 0]]
    assert q[:, -2:].tolist() == [[1, 1], [1, 0.5]]


@pytest.mark.parametrize("widths", [(10, 5), (5, 10)])
def test_a_layer_that_falls_back_pads_both_texts_to_the_longer(widths):
    model, (p, q) = small("iterative-max"), (torch.randint(15, (2, width)) for width in widths)
    with (
        iq.use_backend("reference"),
        mock.patch.object(reference, "recurrence", wraps=reference.recurrence) as recurrence,
    ):
        model(*with_spellings(p, [5, 1], q, [2, 5]))
    assert {call.args[1].shape[:2] for call in recurrence.call_args_list} == {(4, 10)}


@every_model
def test_dropout_acts_in_training_alone(name):
    model, inputs = small(name, dropout=0.3), batch()
    assert model(*inputs)[0].equal(model(*inputs)[0])
    model.train()
    assert not model(*inputs)[0].equal(model(*inputs)[0])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(4, 10), "passage_ids must be an int64"),
        (0, torch.zeros(10, dtype=torch.int64), r"passage_ids must have shape \[B, T\]"),
        (1, [11, 4, 1, 6], r"passage_lengths\[0\] = 11"),
        (3, [1, 2], r"question_lengths must have shape \[4\]"),
        (4, torch.zeros(4, 10, 16), "passage_spellings must be a uint8"),
        (5, torch.zeros(4, 5, 9).byte(), r"question_spellings must have shape \[4, 5, 16\]"),
    ],
)
def test_a_bad_batch_is_named(place, value, message):
    inputs = list(batch())
    inputs[place] = value
    with pytest.raises((TypeError, ValueError), match=message):
        small("iterative-max")(*inputs)


def test_an_unknown_model_or_option_lists_the_known_ones():
    with pytest.raises(ValueError, match="one of iterative, "):
        small("bert")
    with pytest.raises(ValueError, match="no option 'rounds'; it has hidden_size"):
        small("bidaf", rounds=2)
