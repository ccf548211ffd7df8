"""Where an answer is put, when its offset is missing, wrong, or counted in another way."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import read_examples
from iterqa_fast.evaluation import evaluate
from iterqa_fast.runs.folder import as_row
from tests.data.samples import BELL, json_lines, save, seeded

SIZES = "A small one weighs 20 kg. A large one costs 20 euros."


def row(context, text, start=None, question="?", number=1):
    fields = {"id": number, "question": question, "context": context}
    return fields | {"answer": text, "answer_start": start}


def placed(folder, *rows):
    examples, notices = read_examples(save(folder, list(rows)))
    return [example.answers[0] for example in examples], notices


@pytest.mark.parametrize(
    ("context", "question", "text", "start"),
    [
        (SIZES, "What does a large one cost?", "20", 44),
        (SIZES, "What is the weight of a small one?", "20", 19),
        ("Ada lives in Oslo. Chen, too, was born in Oslo.", "Where was Chen born?", "Oslo", 42),
        ("Cats: 20\nDogs: 20\nBirds: 20", "How many dogs?", "20", 15),
        ("小的重20公斤。大的要20欧元。", "大的要多少欧元？", "20", 11),
    ],
)
def test_without_an_offset_the_questions_words_choose(tmp_path, context, question, text, start):
    assert placed(tmp_path, row(context, text, None, question)) == ([(text, start)], [])


def test_they_also_choose_if_the_offset_is_near_no_occurrence(tmp_path):
    before = "It rained. " * 50
    in_its_paragraph = row(before + SIZES, "20", 44, "What does a large one cost?")
    assert placed(tmp_path, in_its_paragraph)[0] == [("20", len(before) + 44)]


def test_an_answer_that_nothing_places_is_counted_and_not_guessed(tmp_path):
    answers, (notice,) = placed(tmp_path, row(SIZES, "20", None, "Price?"))
    assert answers == [("20", -1)]
    assert notice.startswith("Answers that need an 'answer_start'")


@pytest.mark.parametrize(
    ("context", "text"),
    [
        ("The Northern line closed.", "No"),
        ("In 1915 he had five sons.", "5"),
        ("It is 3.5 or 5,000.", "5"),
        ("to Norway", "way"),
        ("There is no cure.", "No"),
        ("It covers 9 m².", "2"),
        ("un café noir", "cafe"),
    ],
)
@pytest.mark.parametrize("start", [None, 0])
def test_a_part_of_a_word_or_another_word_is_absent(tmp_path, context, text, start):
    notice = "Answers absent from their passage, skipped in training: 1."
    assert placed(tmp_path, row(context, text, start)) == ([(text, -1)], [notice])


@pytest.mark.parametrize(
    ("context", "text", "start", "expected"),
    [
        ("In 1915 he had 5 sons.", "5", None, ("5", 15)),
        ("In 1915 he had 5 sons.", "5", 7, ("5", 15)),
        ("In 1915 he had 5 sons.", "5", 6, ("5", 6)),
        ("3.5 of 5,000 or 5", "5", None, ("5", 16)),
        ("to Norway", "Norw", 3, ("Norw", 3)),
        ("éé to Norway", "Norw", 8, ("Norw", 6)),
        ("It runs every day.", "Every day", None, ("every day", 8)),
        ("They polish Polish shoes.", "Polish", None, ("Polish", 12)),
        ("at Ada’s house", "Ada's house", None, ("Ada’s house", 3)),
        ("un cafe\u0301 noir", "café", None, ("cafe\u0301", 3)),
        ("é é un café noir", "cafe\u0301 noir", None, ("café noir", 7)),
        ("\u1112\u1161\u11ab \u1100\u1173\u11af", "글", None, ("\u1100\u1173\u11af", 4)),
        ("A\xa0bell\xa0rang", " bell rang", 1, ("bell\xa0rang", 2)),
        ("A\r\nbell\r\nrang", "bell\nrang", 2, ("bell\r\nrang", 3)),
    ],
)
def test_an_answer_is_placed_as_the_passage_spells_it(tmp_path, context, text, start, expected):
    assert placed(tmp_path, row(context, text, start))[0] == [expected]


def utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


@pytest.mark.parametrize(
    ("filler", "count"),
    [
        ("é東", lambda text: len(text.encode())),
        ("😀", utf16_units),
        ("a\r\n", lambda text: len(text.replace("\r\n", "\n"))),
        ("a\n", lambda text: len(text.replace("\n", "\r\n"))),
        ("😀😀\r\n", lambda text: utf16_units(text.replace("\r\n", "\n"))),
    ],
    ids=["bytes", "UTF-16", "CRLF as one", "LF as two", "in a browser"],
)
def test_an_offset_is_read_as_its_tool_counted(tmp_path, filler, count):
    before = filler * 11 + " 20," * 6 + " "
    context = before + "20," + " 20," * 20
    assert placed(tmp_path, row(context, "20", count(before)))[0] == [("20", len(before))]


def test_the_other_rows_settle_an_offset_that_fits_two_conventions(tmp_path):
    both = row("ééé 20 20", "20", 7)
    assert placed(tmp_path, both)[0] == [("20", 7)]
    assert placed(tmp_path, both, row("é 20", "20", 3, number=2))[0] == [("20", 4), ("20", 2)]


@seeded
@given(
    st.lists(st.sampled_from("ab"), max_size=10).map(" ".join),
    st.sampled_from(["a", "a a", "b a"]),
    st.integers(0, 25),
)
def test_an_answer_moves_to_its_nearest_occurrence(tmp_path, context, text, stated):
    occurrences = [start for start in range(len(context)) if context.startswith(text, start)]
    nearest = min(occurrences, key=lambda start: abs(start - stated), default=-1)
    assert placed(tmp_path, row(context, text, stated))[0] == [(text, nearest)]


def test_misplaced_and_absent_answers_share_one_notice(tmp_path):
    stated = [("bell", 29), ("bell", 5), ("bell", 10**30), ("gong", 2), ("bell", 32)]
    rows = [row(BELL, *answer, number=number) for number, answer in enumerate(stated)]
    answers, (notice,) = placed(tmp_path, *rows)
    assert [answer.start for answer in answers] == [32, 2, 32, -1, 32]
    assert "text: 3." in notice
    assert "training: 1." in notice


def test_a_long_answer_in_a_repetitive_passage_is_found(tmp_path):
    """A search that takes the product of the two lengths would need hours."""
    texts = ["a " * 50_000 + "b", "a " * 50_000 + "a", "a" + "\u0301\u0316" * 50_000]
    rows = [row("a " * 100_000 + "b", text, 1, number=n) for n, text in enumerate(texts)]
    assert [answer.start for answer in placed(tmp_path, *rows)[0]] == [100_000, 0, -1]


TROOPS = "Then the U . S . sent troops to the old harbour town , as U . S . law allows ."


@pytest.mark.parametrize(
    ("gold", "detected", "span", "label"),
    [
        ("U.S.", "U.S.", [58, 64], ("U . S .", 58)),
        ("U.S.", "U.S.", [55, 61], ("U . S .", 58)),
        ("old harbour", "old harbour", [39, 49], ("old harbour", 36)),
        ("sent troops", "sent troops", [13, 20], ("sent troops", 17)),
        ("America", "America", [9, 15], ("U . S .", 9)),
        ("soldiers", "troops", [22, 27], ("troops", 22)),
    ],
)
def test_mrqa_learns_a_span_and_is_scored_on_its_answers(tmp_path, gold, detected, span, label):
    question = {"qid": "q", "question": "?", "answers": [gold]}
    question["detected_answers"] = [{"text": detected, "char_spans": [span]}]
    lines = [{"header": {}}, {"context": TROOPS, "qas": [question]}]
    examples, _ = read_examples(save(tmp_path, json_lines(lines)))
    assert (examples[0].answers, examples[0].golds) == ((label,), [gold])
    assert evaluate(examples, {"q": gold})["exact_match"] == 100
    assert evaluate(examples, {"q": label[0]})["exact_match"] == 100 * (label[0] == gold)
    assert read_examples(save(tmp_path, as_row(examples[0])))[0] == examples


def test_placing_changes_no_score(tmp_path):
    rows = [row(TROOPS, "U.S. law"), row("un cafe\u0301", "café", number=2)]
    examples, _ = read_examples(save(tmp_path, rows))
    assert examples[0].answers == (("U . S . law", 58),)
    assert evaluate(examples, {"1": "U.S. law", "2": "café"})["exact_match"] == 100
