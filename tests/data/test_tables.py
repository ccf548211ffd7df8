"""Questions as spreadsheets and data frames export them."""

import csv
import io
import json
import math
import sys
from dataclasses import replace
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import Example, GoldAnswer, read_examples
from iterqa_fast.data.tables import read_table
from tests.data.samples import (
    BELL,
    EXAMPLES,
    flat,
    message_for,
    parquet,
    save,
    seeded,
    table,
    texts,
    zipped,
)

SINGLE = [replace(example, answers=example.answers[:1]) for example in EXAMPLES]
HEADER = ["id", "title", "question", "context", "answer", "answer_start"]


def cells(examples):
    return [[e.id, e.title, e.question, e.context, *e.answers[0]] for e in examples]


def workbook(*sheets, hidden=(), merged=()):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{number}")
        sheet.sheet_state = "hidden" if number in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_dialect_gives_the_same_examples(tmp_path, delimiter, quoting, encoding):
    text = table([HEADER, *cells(SINGLE)], delimiter=delimiter, quoting=quoting)
    assert read_examples(save(tmp_path, text, encoding=encoding)) == (SINGLE, [])


def test_a_table_as_people_lay_it_out(tmp_path):
    header = ["", "ID", " Title", "QUESTION ", "Context", "Answer", "Answer start", "Notes"]
    first, *rest = (["", *row[:-1], f"{row[-1]}.0"] for row in cells(SINGLE))
    title = ['[Draft] Each question, with its "context"', "", ""]
    rows = [title, [], header, [""] * 8, first, [], header, *rest, [" ", ""]]
    path = save(tmp_path, table(rows, delimiter=";"), ".gz").rename(tmp_path / "FERRY.CSV.GZ")
    assert read_examples(path) == (SINGLE, [])


def test_three_columns_are_enough(tmp_path):
    text = 'question, context, answer\nHow many?, "In 1915, he had 5 sons.", 5\nWho?, Ada,\n'
    expected = [
        Example("1", "", "How many?", "In 1915, he had 5 sons.", (GoldAnswer("5", 16),)),
        Example("2", "", "Who?", "Ada", unanswerable=True),
    ]
    assert read_examples(save(tmp_path, text), keep_unanswerable=True) == (expected, [])


def test_a_table_without_answers_is_one_to_predict(tmp_path):
    for text in ("question\tcontext\nWho?\tAda\n", "question,context,answer\nWho?,Ada,\n"):
        assert read_examples(save(tmp_path, text)) == ([Example("1", "", "Who?", "Ada")], [])


def test_a_passage_that_merged_cells_left_empty_is_counted(tmp_path):
    _, notices = read_examples(save(tmp_path, "question,context\nWho?,Ada\nWhy?,\n"))
    assert notices == ["Questions with an empty passage: 1."]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_list_of_answers_in_one_cell(tmp_path, spell):
    rows = flat(EXAMPLES)
    body = [(row | {"answers": spell(row["answers"])}).values() for row in rows]
    assert read_examples(save(tmp_path, table([rows[0], *body]))) == (EXAMPLES, [])


def test_a_cell_may_hold_a_long_document(tmp_path):
    limit = csv.field_size_limit()
    example = Example("1", "", "?", BELL * 5000, (GoldAnswer("bell", 32),))
    assert read_examples(save(tmp_path, table([HEADER, *cells([example])]))) == ([example], [])
    assert csv.field_size_limit() == limit < len(example.context)


@seeded
@given(texts, texts, st.sampled_from(",;\t"))
def test_any_passage_survives_a_table(tmp_path, before, after, delimiter):
    example = Example("1", "", "?", f"{before}x{after}", (GoldAnswer("x", len(before)),))
    text = table([HEADER, *cells([example])], delimiter=delimiter)
    assert read_examples(save(tmp_path, text)) == ([example], [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,passage\nWho?,Ada\n", "columns 'question' and 'context'"),
        ("question,context\n", "found none"),
        ("question,context,Question\nWho?,Ada,Why?\n", "two columns are called 'question'"),
        ('question,context\nWho?,"Ada\nB"\nWho?,Ada, and Chen\n', "line 4: expected 2 cells"),
        ("question,context\nWho?,Ada\nTotal\n", "line 3: expected 2 cells"),
        ('question,context\nWho?,"Ada was', "line 2: cannot read this row"),
        ('question\tcontext\nWho?\t"No", said Ada\n', "line 2: cannot read this row"),
        ("id,question,context\n,Who?,Ada\n", "line 2: the id is empty"),
        ("id,question,context\n1,Who?,Ada\n1,Why?,Ada\n", "line 3: the id '1'"),
        ("question,context,answer,answer_start\nWho?,Ada,Ada,x\n", "expected a whole number"),
        ("question,context,is_impossible\nWho?,Ada,maybe\n", "line 2: expected true or false"),
        ("question,context,answers\nWho?,Ada,{'text': array([}\n", "Export the table as Parquet"),
        ("question,context,answer\nWho?,Ada,Ada\nWho?,It was Ch", "line 3: the file seems"),
        ("question,context,answer\nWho?,Ada.,Ada\nWho?,It was Ch\n", "line 3: the file seems"),
        ("question,answer,context\nWho?,Ada,Ada.\nWho?,Chen,It was Ch", "line 3: the file seems"),
        ('question\tcontext\tanswer\nA\t"Big\tBig\nB\tIt is 12"\t12\n', "line 2: a cell begins"),
        ('question\tcontext\tanswer\nA\t"Big\tBig\nB\tb\tb\nC\tc\t12"\n', "line 2: a cell begins"),
        ('question\tcontext\tanswer\nA\t"Big 12\t12"\n', "line 2: a cell begins"),
        ('question,context,answer\nA?,"Big,Big\nB?,It is 12",12\n', "line 2: a cell begins"),
    ],
)
def test_a_bad_table_names_its_cause(tmp_path, text, cause):
    assert cause in message_for(save(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        "question;context;answer;Source, year\nWho?;Ada, B;Ada;x, 1990\n",
        'Source; year; page,question,context,answer\nx,Who?,"Ada, B",Ada',
        "question|context|answer\nWho?|Ada, B|Ada",
        "question\tanswer\tcontext\nWho?\tAda\tAda, B",
        "question;context;answer;notes\nWhy?;So;\nWho?;Ada, B;Ada",
    ],
)
def test_a_table_that_only_looks_odd_is_read(tmp_path, text):
    example = read_examples(save(tmp_path, text))[0][-1]
    assert (example.question, example.context, example.answers) == ("Who?", "Ada, B", (("Ada", 0),))


@pytest.mark.parametrize(
    ("encoding", "context"),
    [
        ("cp1252", EXAMPLES[0].context),
        ("cp1252", "It’s 5 € – “or so”."),
        ("cp1251", "Паром ушёл из Норвегии на рассвете."),
        ("cp932", "フェリーは夜明けに出発した。"),
    ],
)
def test_a_table_in_a_windows_encoding_is_read_with_a_notice(tmp_path, encoding, context):
    path = save(tmp_path, table([["question", "context"], ["Who?", context]]), encoding=encoding)
    (example,), (notice,) = read_examples(path)
    assert example.context == context
    assert notice.startswith("It is not UTF-8")


def test_utf_8_needs_neither_library(tmp_path, monkeypatch):
    rows = [HEADER, *cells(SINGLE)]
    monkeypatch.setitem(sys.modules, "chardet", None)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert read_examples(save(tmp_path, table(rows))) == (SINGLE, [])
    assert "pip install chardet" in message_for(save(tmp_path, table(rows), encoding="cp1252"))
    assert "pip install python-calamine" in message_for(save(tmp_path, workbook(rows)))


def test_a_workbook_gives_the_same_examples(tmp_path):
    numbered = [[None, int(row[0]), *row[1:]] for row in cells(SINGLE)]
    rows = [["Ferries"], [], [None, *HEADER], *numbered, [], [None, " "]]
    content = workbook([["Notes"]], [], rows, rows, hidden=[3])
    assert read_examples(save(tmp_path, content)) == (SINGLE, [])


def test_a_merged_cell_stands_in_all_its_rows(tmp_path):
    content = workbook([HEADER, *cells(SINGLE)], merged=["B2:B3", "D2:D3", "Z1:Z9"])
    assert read_examples(save(tmp_path, content)) == (SINGLE, [])


def test_a_workbooks_numbers_and_dates_are_text(tmp_path):
    rows = [["question", "answer"], ["?", 1915], ["?", 0.1 + 0.2], ["?", date(1943, 1, 2)]]
    read = read_table(save(tmp_path, workbook(rows)), ["question"]).rows
    assert [row["answer"] for _, row in read] == ["1915", "0.3", "1943-01-02"]


def test_a_bad_workbook_names_its_cause(tmp_path, monkeypatch):
    rows = [HEADER, *cells(SINGLE)]
    for content, cause in [
        (workbook(rows, rows), "the sheets ['s0', 's1']"),
        (workbook(rows[1:]), "no visible sheet"),
        (workbook([*rows, rows[1]]), "sheet 's0', row 5: the id '1'"),
        (workbook([*rows, *[[]] * 5000, {4000: 1}]), "5,005 rows"),
        (workbook(rows)[:-40], "cut off"),
        (zipped({"word/document.xml": "<a/>"}), "another kind of file"),
    ]:
        assert cause in message_for(save(tmp_path, content))
    monkeypatch.setattr("iterqa_fast.data.files._ALWAYS_UNPACKED_BYTES", 0)
    assert "the limit" in message_for(save(tmp_path, zipped({"xl/workbook.xml": " " * 10**6})))


def test_a_table_of_one_column_may_have_commas(tmp_path):
    read = read_table(save(tmp_path, 'Question\nIf so, why?\n"Who, then?"'), ["question"])
    assert [row for _, row in read.rows] == [
        {"question": "If so, why?", "id": "1"},
        {"question": "Who, then?", "id": "2"},
    ]


def test_parquet_gives_the_same_examples(tmp_path):
    assert read_examples(save(tmp_path, parquet(flat(EXAMPLES)))) == (EXAMPLES, [])
    plain = [dict(zip(map(str.title, HEADER), row)) for row in [*cells(SINGLE), [None] * 6]]
    assert read_examples(save(tmp_path, parquet(plain), ".zip")) == (SINGLE, [])
    year = [{"question": "When?", "context": "In 1915.", "answer": 1915.0}]
    assert read_examples(save(tmp_path, parquet(year)))[0][0].answers == (("1915", 3),)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("is_impossible", [0, 1]),
        ("is_impossible", [None, 1.0]),
        ("is_impossible", ["False", "True"]),
        ("answer", [date(1843, 1, 2), None]),
        ("answer", [Decimal("2.50"), None]),
        ("answers", ["Ada", "London"]),
        ("answers", ['{"text": ["Ada"], "answer_start": [0]}', "['London', 'Ada']"]),
        ("answer_start", [0.0, math.nan]),
        ("id", [UUID(int=1), UUID(int=2)]),
        ("title", [" Ada ", None]),
        ("question", [b"Who?", "Caf\u00e9?".encode()]),
    ],
)
def test_parquet_of_any_type_is_read_as_the_same_table_in_text(tmp_path, column, values):
    def as_text(value):
        return value.decode() if isinstance(value, bytes) else value if value == value else None

    shared = {"question": "Who?", "context": "Ada paid 2.50 in London on 1843-01-02."}
    shared |= {} if column == "answers" else {"answer": "Ada"}
    rows = [shared | {column: value} for value in values]
    text = table([rows[0], *(map(as_text, row.values()) for row in rows)])
    examples, notices = read_examples(save(tmp_path, parquet(rows)))
    assert (examples, notices) == read_examples(save(tmp_path, text))
    assert examples[0].answers[0].start >= 0
    assert len(examples) == (1 if column in ("is_impossible", "answer") else 2)


def test_bad_parquet_names_its_cause(tmp_path, monkeypatch):
    content = parquet(flat(EXAMPLES))
    assert "cut off" in message_for(save(tmp_path, content[:-40]))
    assert "found ['text']" in message_for(save(tmp_path, parquet([{"text": "Ada"}])))
    monkeypatch.setattr("iterqa_fast.data.files._ALWAYS_UNPACKED_BYTES", 0)
    repeated = [{"question": "?", "context": "a" * 10_000}] * 500
    assert "the limit" in message_for(save(tmp_path, parquet(repeated)))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in message_for(save(tmp_path, content))
