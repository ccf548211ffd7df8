import gzip
import json
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import Example, GoldAnswer, read_examples, read_vectors
from iterqa_fast.errors import InputError
from tests.data.samples import (
    BELL,
    EXAMPLES,
    PACKERS,
    flat,
    json_lines,
    message_for,
    nested,
    save,
    seeded,
    texts,
    zipped,
)

LAYOUTS = {
    "squad": lambda examples: json.dumps(nested(examples), indent=1),
    "articles": lambda examples: json.dumps(nested(examples)["data"]),
    "rows": lambda examples: json.dumps(flat(examples), ensure_ascii=False),
    "rows under data": lambda examples: json.dumps({"data": flat(examples)}),
    "lines": lambda examples: json_lines(flat(examples)),
    "spaced lines": lambda examples: json_lines(flat(examples)).replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_layout_gives_the_same_examples(tmp_path, layout, encoding):
    path = save(tmp_path, LAYOUTS[layout](EXAMPLES), encoding=encoding)
    assert read_examples(path) == (EXAMPLES, [])


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files(tmp_path, suffix):
    assert read_examples(save(tmp_path, nested(EXAMPLES), suffix)) == (EXAMPLES, [])


def test_a_name_is_neither_a_pattern_nor_an_address(tmp_path):
    path = save(tmp_path, nested(EXAMPLES), ".gz").rename(tmp_path / "dev [1]*::a.JSON.GZ")
    assert read_examples(str(path))[0] == EXAMPLES


def test_integer_ids_and_no_titles_or_answers(tmp_path):
    rows = [{"id": int(e.id), "question": e.question, "context": e.context} for e in EXAMPLES]
    bare = [replace(example, title="", answers=()) for example in EXAMPLES]
    assert read_examples(save(tmp_path, rows)) == (bare, [])
    assert read_examples(save(tmp_path, nested(bare))) == (bare, [])
    assert read_examples(save(tmp_path, flat(bare))) == (bare, [])


@pytest.mark.parametrize(
    "answers",
    [
        ["twice"],
        {"text": ["twice"]},
        {"text": "twice", "answer_start": 12},
        [{"text": "twice", "answer_start": "12"}],
        [{"text": "twice", "answer_start": 12.0}],
    ],
)
def test_other_spellings_of_an_answer(tmp_path, answers):
    row = {"id": 1, "question": "How often?", "context": BELL, "answers": answers}
    assert read_examples(save(tmp_path, row))[0][0].answers == (("twice", 12),)


def test_mrqa_gives_the_same_examples(tmp_path):
    lines = [{"header": {"dataset": "Ferries", "split": "dev"}}]
    for example in EXAMPLES:
        detected = [
            {"text": text.upper(), "char_spans": [[start, start + len(text) - 1]]}
            for text, start in example.answers
        ]
        question = {"id": "other", "qid": example.id, "question": example.question}
        question |= {"answers": example.golds}
        lines.append(
            {"context": example.context, "qas": [question | {"detected_answers": detected}]}
        )
    untitled = [replace(example, title="") for example in EXAMPLES]
    assert read_examples(save(tmp_path, json_lines(lines), ".gz")) == (untitled, [])
    detected[0]["char_spans"] = [32]
    assert "line 4.qas[0], detected_answers" in message_for(save(tmp_path, json_lines(lines)))


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
@pytest.mark.parametrize("read", [read_examples, read_vectors])
def test_an_archive_may_grow_a_hundredfold_and_no_more(tmp_path, monkeypatch, suffix, read):
    monkeypatch.setattr("iterqa_fast.data.files._ALWAYS_UNPACKED_BYTES", 100)
    sound = json.dumps(nested(EXAMPLES)) if read is read_examples else "word" + " 0.5" * 50
    read(save(tmp_path, sound, suffix))
    with pytest.raises(InputError, match="100 times its size, which is the limit"):
        read(save(tmp_path, sound + " " * 500_000, suffix))


def test_a_small_file_of_many_gigabytes_is_refused_in_little_memory(tmp_path):
    path = tmp_path / "questions.json.gz"
    path.write_bytes(gzip.compress(b" " * 2**22) * 2**10)
    tracemalloc.start()
    try:
        assert "more than 64 MiB" in message_for(path)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_unanswerable_questions_are_left_out_and_counted(tmp_path):
    examples = [*EXAMPLES, Example("4", "Bell", "Who rang?", BELL)]
    flagged = nested(examples)
    flagged["data"][3]["paragraphs"][0]["qas"][0] |= {"is_impossible": True, "answers": ["bell"]}
    for content in flagged, flat(examples):
        kept, (notice,) = read_examples(save(tmp_path, content))
        assert kept == EXAMPLES
        assert notice.startswith("Unanswerable")
        assert notice.endswith(": 1.")
        marked = [*EXAMPLES, replace(examples[-1], unanswerable=True)]
        assert read_examples(save(tmp_path, content), keep_unanswerable=True) == (marked, [])


def test_a_question_that_alone_lacks_its_answers_is_counted(tmp_path):
    rows = flat(EXAMPLES)
    del rows[1]["answers"]
    examples, (notice,) = read_examples(save(tmp_path, rows))
    assert [len(example.answers) for example in examples] == [1, 0, 1]
    assert notice.endswith("scored: 1.")


def test_duplicate_ids_name_both_places(tmp_path):
    message = message_for(save(tmp_path, json_lines(flat([*EXAMPLES, EXAMPLES[1]]))))
    assert "line 4: the id '2'" in message
    assert "line 2." in message


@pytest.mark.parametrize("key", ["id", "question", "context"])
def test_a_missing_key_is_named_with_its_place(tmp_path, key):
    content = nested(EXAMPLES)
    paragraph = content["data"][2]["paragraphs"][0]
    (paragraph if key == "context" else paragraph["qas"][0]).pop(key)
    message = message_for(save(tmp_path, content))
    assert "data[2].paragraphs[0]" in message
    assert f"{key!r} is missing" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("[]", "found none"),
        ("id,question\n1,Why?", "'question' and 'context'"),
        ("{id: 1}", "line 1, column 2"),
        ('{"1": "Norway"}', "found the keys ['1']"),
        ('[{"id": 1, "question": null, "context": ""}]', "[0], question: expected a string"),
        (json_lines(flat(EXAMPLES))[:-30], "line 3"),
        (json.dumps(nested(EXAMPLES))[:200], "cut off"),
        ("[" * 100_000, "cannot read this JSON"),
        ('["café"]'.encode("cp1252"), "0xe9 after '[\"caf'"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_content_names_its_cause(tmp_path, content, cause):
    assert cause in message_for(save(tmp_path, content))


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_cut_off_and_misnamed_archives(tmp_path, suffix):
    path = save(tmp_path, nested(EXAMPLES), suffix)
    path.write_bytes(path.read_bytes()[:-40])
    assert "cut off" in message_for(path)
    path.write_text(json.dumps(nested(EXAMPLES)))
    assert "suffix" in message_for(path)


def test_a_zip_method_that_python_lacks(tmp_path):
    path = save(tmp_path, nested(EXAMPLES), ".zip")
    deflate, deflate64 = b"\x14\x00\x00\x00\x08\x00", b"\x14\x00\x00\x00\x09\x00"
    path.write_bytes(path.read_bytes().replace(deflate, deflate64))
    assert "Unpack it" in message_for(path)


def test_paths_that_are_no_file(tmp_path):
    assert "No such file" in message_for(tmp_path / "absent.json")
    assert "directory" in message_for(tmp_path)


def test_one_of_several_members_must_be_named(tmp_path):
    path = tmp_path / "both.zip"
    path.write_bytes(zipped({"a.json": "[]", "b.json": json.dumps(flat(EXAMPLES))}))
    assert "['a.json', 'b.json']" in message_for(path)
    with pytest.raises(InputError, match=r"no member 'c\.json'"):
        read_examples(path / "c.json")
    assert read_examples(path / "b.json")[0] == EXAMPLES


@seeded
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.sampled_from([*LAYOUTS]))
def test_any_text_survives_any_layout(tmp_path, parts, layout):
    examples = [
        Example(str(n), after, before, f"{before}x{after}", (GoldAnswer("x", len(before)),))
        for n, (before, after) in enumerate(parts)
    ]
    assert read_examples(save(tmp_path, LAYOUTS[layout](examples))) == (examples, [])


def containers(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from containers(value[key])


@pytest.mark.parametrize("layout", [nested, flat])
@pytest.mark.parametrize("junk", [None, True, -3, 1e999, "x", [], [[]], {}, {"text": 1}], ids=repr)
def test_junk_anywhere_is_read_or_refused_with_a_message(tmp_path, layout, junk):
    content = layout(EXAMPLES[:1])
    refused = 0
    for container, key in list(containers(content)):
        container[key], original = junk, container[key]
        try:
            (example,), _ = read_examples(save(tmp_path, content))
            assert all(isinstance(text, str) for text in (example.id, example.question))
        except InputError:
            refused += 1
        container[key] = original
    assert refused
