"""The shapes in which tools write a question's answers."""

import json
import math

import pytest

from iterqa_fast.data import read_examples
from tests.data.samples import message_for, parquet, save, table

CONTEXT = "It ends after six hours [1], or in 1915 at Ada's, after six hours."
FIRST, SECOND, LONGER = ("six hours", 14), ("six hours", 56), ("after six hours", 8)


def as_json(rows):
    return json.dumps([row | {"id": number} for number, row in enumerate(rows)])


def as_csv(rows):
    def cell(value):
        return json.dumps(value) if isinstance(value, list | dict) else value

    return table([rows[0], *(map(cell, row.values()) for row in rows)])


def with_question(fields):
    return {"question": "When does it end?", "context": CONTEXT} | fields


@pytest.mark.parametrize("write", [as_json, as_csv, parquet])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"answers": "['six hours' 'after six hours']"}, [FIRST, LONGER]),
        ({"answer": "['six hours'\n \"Ada's\"]"}, [FIRST, ("Ada's", 43)]),
        ({"answers": "[np.str_('six hours'), np.int64(1915)]"}, [FIRST, ("1915", 35)]),
        ({"answers": "('six hours', 'after six hours')"}, [FIRST, LONGER]),
        (
            {
                "answers": "{'text': array(['six hours'], dtype=object), "
                "'answer_start': array([56], dtype=int32)}"
            },
            [SECOND],
        ),
        (
            {"answers": "[{'start': 56, 'text': 'six hours'}\n {'text': 'six hours'}]"},
            [SECOND, FIRST],
        ),
        ({"answer": [{"start": 56, "end": 65, "text": "six hours"}]}, [SECOND]),
        ({"answers": [{"start": 56, "end": 65, "text": "six hours"}]}, [SECOND]),
        ({"answer": {"start": 56, "end": 65, "text": "six hours"}}, [SECOND]),
        ({"answers": {"text": ["", "six hours"], "answer_start": [-1, 56]}}, [SECOND]),
        ({"answer": "", "answers": "six hours"}, [FIRST]),
        ({"answer": "", "answers": ["six hours"]}, [FIRST]),
        ({"answer": "six hours", "answers": "[]"}, [FIRST]),
        ({"answer_text": "six hours", "answer_start": 56}, [SECOND]),
        ({"answers.text": ["six hours"], "answers.answer_start": [56]}, [SECOND]),
        (
            {"answers.text": "['six hours' 'six hours']", "answers.answer_start": "[56 14]"},
            [SECOND, FIRST],
        ),
        ({"answer": " six hours ", "answer_start": "NA"}, [FIRST]),
        ({"answer": "[1]"}, [("[1]", 24)]),
        ({"answer": "[2] or more"}, [("[2] or more", -1)]),
    ],
)
def test_every_shape_gives_its_answers(tmp_path, write, fields, expected):
    (example,), _ = read_examples(save(tmp_path, write([with_question(fields)])))
    assert list(example.answers) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"answers": [{"text": "", "answer_start": 0}]},
        {"answers": {"text": [math.nan], "answer_start": [math.nan]}},
        {"answers": {"text": " "}},
        {"answers": "[nan]"},
        {"answers": "{'text': array([], dtype=object), 'answer_start': array([], dtype=int32)}"},
        {"answers": None},
        {"answer": math.nan, "answer_start": math.nan},
    ],
    ids=str,
)
def test_an_empty_text_is_unanswerable(tmp_path, fields):
    rows = [with_question({"answer": "1915"}), with_question(fields)]
    examples, notices = read_examples(save(tmp_path, as_json(rows)), keep_unanswerable=True)
    assert ([example.unanswerable for example in examples], notices) == ([False, True], [])


@pytest.mark.parametrize("write", [as_json, as_csv, parquet])
@pytest.mark.parametrize("key", ["gold_answer", "Answer 2", "Correct answer"])
def test_a_column_that_may_hold_the_missing_answers_is_named(tmp_path, write, key):
    _, (notice,) = read_examples(save(tmp_path, write([with_question({key: "1915"})])))
    assert notice.startswith(f"{key!r} is not read")
    answered = with_question({key: "1915", "answer": "1915"})
    assert read_examples(save(tmp_path, write([answered])))[1] == []


@pytest.mark.parametrize(
    "cell",
    ["['six' 'hours' ... 'Ada']", "['six hours", "{'a': 'six hours'}", "['" + "\\'" * 200_000],
    ids=lambda cell: cell[:20],
)
def test_a_list_that_is_not_whole_is_refused(tmp_path, cell):
    assert "line 2" in message_for(save(tmp_path, as_csv([with_question({"answers": cell})])))
