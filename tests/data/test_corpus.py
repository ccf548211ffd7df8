from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import Corpus, Example, GoldAnswer, tokenize
from iterqa_fast.errors import InputError
from tests.data.samples import EXAMPLES, FERRY, seeded, texts, vectors_for

VECTORS = vectors_for("a the bell what ? .")


def encode(*examples):
    return Corpus.encode(examples, VECTORS)


def gold_text(corpus, index):
    batch = corpus.batch([index])
    return corpus.span_text(index, int(batch.starts), int(batch.ends))


def test_a_batch_holds_ids_lengths_and_gold_spans():
    first = Example("1", "", "What rang?", "A bell rang, rang.", [GoldAnswer("bell rang", 2)])
    batch = encode(first, Example("2", "", "Gong", "The gong")).batch([1, 0])
    assert [part.tolist() for part in batch] == [
        [[1, 8, 0, 0, 0, 0], [0, 2, 6, 7, 6, 5]],
        [2, 6],
        [[8, 0, 0], [3, 6, 4]],
        [1, 3],
        [-1, 1],
        [-1, 2],
    ]
    assert all(part.dtype == torch.int64 and part.is_contiguous() for part in batch)


def test_a_shared_passage_is_stored_once():
    added = len(encode(*EXAMPLES[:2]).ids) - len(encode(EXAMPLES[0]).ids)
    assert added == len(tokenize(EXAMPLES[1].question).words)


def test_coverage_is_the_share_of_known_tokens():
    assert encode(Example("1", "", "What gong", "A bell")).coverage == 0.75


@pytest.mark.parametrize(
    ("answers", "covered"),
    [
        ([("Norw", 15)], "Norway"),
        ([("way at d", 18)], "Norway at dawn"),
        ([(" Norway ", 14)], "Norway"),
        ([("Sweden", -1), ("dawn", 25)], "dawn"),
    ],
)
def test_an_answer_is_trained_on_its_covering_tokens(answers, covered):
    corpus = encode(replace(EXAMPLES[0], answers=answers)).for_training()
    assert gold_text(corpus, 0) == covered


@seeded
@given(texts, texts, texts)
def test_the_gold_span_is_an_exact_slice_around_any_answer(before, inside, after):
    answer = GoldAnswer(f"x{inside}y", len(before))
    context = before + answer.text + after
    corpus = encode(EXAMPLES[0], Example("", "", inside, context, [answer]))
    batch = corpus.batch([1])
    first, last = corpus.character_span(1, int(batch.starts), int(batch.ends))
    assert first <= len(before)
    assert last >= len(before + answer.text)
    assert len(tokenize(context[first : len(before) + 1]).words) == 1
    assert gold_text(corpus, 1) == context[first:last]


def test_empty_texts_give_one_padded_position_and_an_empty_answer():
    corpus = encode(Example("1", "", "", " \n"))
    batch = corpus.batch([0])
    assert batch.passage_ids.shape == batch.question_ids.shape == (1, 1)
    assert batch.passage_lengths.tolist() == batch.question_lengths.tolist() == [0]
    assert corpus.span_text(0, 0, 0) == ""
    assert encode().batch([]).passage_ids.shape == (0, 1)


def test_training_caps_texts_and_drops_what_it_cannot_learn_from():
    corpus = encode(*EXAMPLES, Example("4", "", "Why?", FERRY, [GoldAnswer("Sweden", -1)]))
    whole = corpus.passage_lengths.tolist()
    capped = corpus.for_training(max_passage=9, max_question=4)
    assert [example.id for example in capped.examples] == ["1", "3"]
    assert capped.passage_lengths.tolist() == [9, 9]
    assert capped.question_lengths.tolist() == [4, 3]
    assert capped.batch([0, 1]).passage_ids.shape == (2, 9)
    assert gold_text(capped, 1) == "bell"
    assert corpus.batch(range(4)).passage_lengths.tolist() == whole
    assert capped.fingerprint() != corpus.for_training(9, 3).fingerprint()


def test_a_long_passage_is_kept_whole():
    corpus = encode(Example("1", "", "?", "a " * 9999 + "Bell", [GoldAnswer("Bell", 19998)]))
    assert corpus.batch([0]).passage_ids.shape == (1, 10_000)
    assert gold_text(corpus, 0) == "Bell"


@seeded
@given(st.lists(st.integers(0, 2), min_size=1, max_size=5), st.integers(1, 30), st.integers(1, 9))
def test_fixed_widths_pad_or_cut_the_natural_batch(indices, passage_width, question_width):
    corpus = encode(*EXAMPLES)
    natural = corpus.batch(indices)
    fixed = corpus.batch(torch.tensor(indices), (passage_width, question_width))
    for part, width in (0, passage_width), (2, question_width):
        padding = (0, width - natural[part].shape[1])
        assert torch.equal(fixed[part], torch.nn.functional.pad(natural[part], padding))
        assert torch.equal(fixed[part + 1], natural[part + 1].clamp(max=width))


def test_fixed_width_batches_never_read_a_value_on_the_host():
    # Meta tensors hold no values, so any attempt to read one raises.
    corpus = encode(*EXAMPLES).to("meta")
    batch = corpus.batch(torch.zeros(5, dtype=torch.int64, device="meta"), (20, 8))
    assert all(part.is_meta for part in batch)
    assert batch.passage_ids.shape == (5, 20)
    assert corpus.passage_lengths.tolist() == [15, 15, 11]


def held_out(examples, share):
    rest, held = encode(*examples).split(share)
    assert sorted(e.id for e in rest.examples + held.examples) == sorted(e.id for e in examples)
    return {example.id for example in held.examples}


@pytest.mark.parametrize("titled", [True, False])
def test_the_holdout_is_a_fixed_share_of_whole_articles(titled):
    examples = [
        Example(str(n), f"title {n // 3}" * titled, "?", f"text {n if titled else n // 3}")
        for n in range(150)
    ]
    held = held_out(examples, 0.1)
    assert len(held) == 15
    assert len({int(identifier) // 3 for identifier in held}) == 5
    assert held_out(examples[::-1], 0.1) == held
    assert set() == held_out(examples, 0) < held_out(examples, 0.001) < held
    assert len(held_out(examples, 0.999)) == 147


@pytest.mark.parametrize(
    "title", [lambda n: f"t{n // 3}" * (n % 3 == 0), lambda n: f"t{n}"], ids=["merged", "several"]
)
def test_no_passage_is_both_held_out_and_trained_on(title):
    copies = ["Text {}", "text {} ", "Text\r\n{}"]
    examples = [Example(str(n), title(n), "?", copies[n % 3].format(n // 3)) for n in range(60)]
    held = held_out(examples, 0.35)
    assert (len(held), len({int(identifier) // 3 for identifier in held})) == (21, 7)
    assert held_out(examples[::-1], 0.35) == held


def test_the_holdout_never_changes_between_releases():
    examples = [Example(title, title, "?", f"text {title}") for title in "abcdefgh"]
    assert held_out(examples, 0.25) == {"d", "f"}


@pytest.mark.parametrize(("count", "share"), [(3, 1.0), (3, -0.1), (3, float("nan")), (2, 0.5)])
def test_an_impossible_holdout_is_refused(count, share):
    with pytest.raises(InputError, match="holdout: expected"):
        encode(*EXAMPLES[:count]).split(share)
