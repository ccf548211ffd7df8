import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.models import tables
from iterqa_fast.models.rich_inputs import CharacterEncoder, TunedWords
from tests.models.helpers import inputs_of, spelt, with_spellings


def build(**options):
    return iq.models.build("baseline", torch.randn(9, 3), hidden_size=2, **options)


def test_spelling_matches_tell_capitals_and_stems_apart():
    passage, question = ["", "Oslo", "ada", "LIVING", "lives", "in"], ["Ada", "Oslo", "livings", ""]
    ids = torch.tensor([[8, 0, 1, 2, 3, 4]]), torch.tensor([[1, 0, 5, 7]])
    spellings = spelt(passage)[None], spelt(question)[None]
    p, q = inputs_of(build(spelling_matches=True), ids[0], [6], ids[1], [4], *spellings)
    assert p[:, 3:].tolist() == [[0, 0, 0], [1, 1, 1], [0, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert q[:, 3:].tolist() == [[0, 1, 1], [1, 1, 1], [0, 1, 1], [0, 0, 0]]


def test_each_distinct_spelling_is_encoded_once():
    encoder, rows = CharacterEncoder(4), []
    encoder.filters.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    spellings = spelt(["a", "Ada", "a", "", "ada", "a\0b", "Ada"])
    once, each = (encoder(spellings, fixed_shapes=fixed) for fixed in (False, True))
    assert rows == [5, 7]
    torch.testing.assert_close(once, each)


def test_only_the_most_frequent_words_are_tuned_and_a_larger_vocabulary_keeps_them():
    tuned, larger = TunedWords(3, 5, 2), TunedWords(3, 8, 2)
    tuned.choose(torch.tensor([0, 4, 0, 9, 0]))
    tuned(torch.arange(10)).sum().backward()
    tuned.offsets.weight.data += tuned.offsets.weight.grad
    larger.load_state_dict(tuned.state_dict())
    for module in (tuned, larger):
        assert module(torch.arange(10))[:, 0].tolist() == [0, 1, 0, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("padding", [None, 0])
def test_a_table_gets_torchs_gradient_from_a_product(monkeypatch, padding):
    monkeypatch.setattr(tables, "sums_with_atomics", lambda _: True)
    table, ids = torch.nn.Embedding(6, 3, padding), torch.randint(5, (9, 7))

    def both_passes(look_up):
        with torch.autocast("cpu", torch.bfloat16):  # which must round neither pass
            rows = look_up(ids)
            return rows, torch.autograd.grad(rows.exp().sum(), table.weight)

    ours = both_passes(lambda ids: tables.look_up(table, ids))
    assert "Product" in ours[0].grad_fn.name()
    torch.testing.assert_close(ours, both_passes(table))


def test_a_passage_and_its_question_lose_the_same_features():
    model, ids = build(tuned_words=1, dropout=0.5, dropout_per_text=True), torch.full((20, 1), 3)
    p, q = inputs_of(model, ids, [1] * 20, ids, [1] * 20)
    assert p.equal(q)
    assert len(p.unique(dim=0)) > 1


def test_missing_spellings_are_blank_with_a_warning():
    model = build(characters=2, spelling_matches=True).eval()
    inputs = with_spellings(torch.randint(9, (1, 5)), [5], torch.randint(9, (1, 2)), [2])
    with pytest.warns(UserWarning, match="got no .*_spellings"):
        found = model(*inputs[:4])
    torch.testing.assert_close(found, model(*inputs[:4], *map(torch.zeros_like, inputs[4:])))
    assert not found[0].allclose(model(*inputs)[0])


@pytest.mark.parametrize("value", [-1, True, 1.5, "many"])
def test_a_bad_count_is_named(value):
    with pytest.raises(ValueError, match="characters must be a whole number"):
        build(characters=value)


def test_narrowed_words_start_as_their_first_dimensions():
    model, ids = build(word_width=2).eval(), torch.tensor([[4, 0, 7]])
    p, _ = inputs_of(model, ids, [3], ids, [1])
    assert p.equal(model.vectors[ids[0], :2])
    assert model.inputs.narrow.weight.requires_grad
