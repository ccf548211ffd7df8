import pytest
import torch

import iterqa_fast as iq
from tests.targets import assert_close

P_LENGTHS, Q_LENGTHS = [9, 4, 1, 6], [3, 5, 2, 0]
every_model = pytest.mark.parametrize("name", iq.models.NAMES)


def small(name, **options):
    return iq.models.build(name, torch.randn(12, 7), hidden_size=6, **options).eval()


def batch():
    """Padding holds real words, and ids of 12 or more are unknown words."""
    return torch.randint(15, (4, 10)), P_LENGTHS, torch.randint(15, (4, 5)), Q_LENGTHS


def trainable(model):
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(("name", "count"), [("iterative", 422_200), ("single-attention", 281_800)])
def test_the_papers_parameter_counts(name, count):
    assert trainable(iq.models.build(name, torch.zeros(5, 100))) == count


@every_model
def test_an_example_gets_the_same_logits_alone_as_in_a_padded_batch(name):
    model, (p, _, q, _) = small(name), batch()
    together = torch.stack(model(p, P_LENGTHS, q, Q_LENGTHS))
    for b, (m, n) in enumerate(zip(P_LENGTHS, Q_LENGTHS)):
        alone = torch.stack(model(p[b : b + 1, :m], [m], q[b : b + 1, :n], [n]))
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


def test_match_features_mark_shared_words_and_their_rarity():
    model = small("iterative-plus")
    p, q, *_ = model._embed(
        torch.tensor([[3, 14, 3, 5]]), [4], torch.tensor([[14, 3, 5]]), [2], None
    )
    assert p[:, -2:].tolist() == [[1, 0.5], [1, 1], [1, 0.5], [0, 0]]
    assert q[:, -2:].tolist() == [[1, 1], [1, 0.5]]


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
    ],
)
def test_a_bad_batch_is_named(place, value, message):
    inputs = list(batch())
    inputs[place] = value
    with pytest.raises((TypeError, ValueError), match=message):
        small("bidaf")(*inputs)


def test_an_unknown_model_or_option_lists_the_known_ones():
    with pytest.raises(ValueError, match="one of iterative, "):
        small("bert")
    with pytest.raises(ValueError, match="no option 'rounds'; it has hidden_size"):
        small("bidaf", rounds=2)
