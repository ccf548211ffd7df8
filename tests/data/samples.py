"""Small inputs, and the ways in which people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from iterqa_fast.data import Example, GoldAnswer, WordVectors, read_examples
from iterqa_fast.errors import InputError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
AWKWARD = " \t\r\n\xa0\xad\u200b\u2028\ufeff\u0301\x1b\x00İẞ'’s.,-–$😀東a1_"
texts = st.text(AWKWARD, max_size=30) | st.text(st.characters(codec="utf-8"), max_size=30)

FERRY = "The ferry left Norway at dawn.\nIt carried 1,200 crates of café crème."
BELL = "A bell rang twice, and then the bell cracked."
EXAMPLES = [
    Example("1", "Ferry", "Where did it leave?", FERRY, (GoldAnswer("Norway", 15),)),
    Example(
        "2",
        "Ferry",
        "How many crates?",
        FERRY,
        (GoldAnswer("1,200", 42), GoldAnswer("1,200 crates", 42)),
    ),
    Example("3", "Bell", "What cracked?", BELL, (GoldAnswer("bell", 32),)),
]


def vectors_for(words):
    words = words.split()
    return WordVectors(words, torch.arange(2.0 * len(words)).view(-1, 2))


def nested(examples):
    """SQuAD's layout, with one article for each example."""
    articles = []
    for example in examples:
        answers = [{"text": text, "answer_start": start} for text, start in example.answers]
        question = {"id": example.id, "question": example.question, "answers": answers}
        paragraph = {"context": example.context, "qas": [question]}
        articles.append({"title": example.title, "paragraphs": [paragraph]})
    return {"version": "1.1", "data": articles}


def flat(examples):
    """Hugging Face's layout."""
    return [
        {
            "id": example.id,
            "title": example.title,
            "context": example.context,
            "question": example.question,
            "answers": {
                "text": [answer.text for answer in example.answers],
                "answer_start": [answer.start for answer in example.answers],
            },
        }
        for example in examples
    ]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zip": lambda data: zipped({"folder/": b"", "folder/file": data, "__MACOSX/._file": b"\0"}),
}


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(rows):
    pyarrow = pytest.importorskip("pyarrow")
    buffer = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def save(folder, content, suffix="", encoding="utf-8"):
    """Write bytes, text or a JSON value, compressed as `suffix` says."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    if isinstance(content, str):
        content = content.encode(encoding)
    path = folder / f"input{suffix}"
    path.write_bytes(PACKERS[suffix](content))
    return path


def message_for(path):
    """Why `path` is refused as a file of questions. The message must name it."""
    with pytest.raises(InputError) as caught:
        read_examples(path)
    assert str(path) in str(caught.value)
    return str(caught.value)
