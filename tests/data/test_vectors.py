import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import load_vectors, read_vectors
from iterqa_fast.errors import InputError
from tests.data.samples import PACKERS, save, seeded, vectors_for

CLEAN = "1990 0.5 -1 2e-3\n# 3 4 5\ncafé 6 7 8\n"
WORDS = ["1990", "#", "café"]
MATRIX = torch.tensor([[0.5, -1, 2e-3], [3, 4, 5], [6, 7, 8]])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "3 3\n" + CLEAN,
        "\ufeff3 3 \r\n" + CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "   "),
        " " + CLEAN.replace("\n", "\n "),
        CLEAN + "# 9 9 9\n",
    ],
)
def test_other_ways_of_saving_give_the_same_vectors(tmp_path, text):
    vectors = read_vectors(save(tmp_path, text))
    assert vectors.words == WORDS
    assert torch.equal(vectors.matrix, MATRIX)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files(tmp_path, suffix):
    assert torch.equal(read_vectors(save(tmp_path, CLEAN, suffix)).matrix, MATRIX)


@pytest.mark.parametrize("word", [". . .", "new york", "\xa0", "2\xa01", "\x85", "a\u2028b", "nan"])
def test_unusual_words_on_the_first_and_the_last_line(tmp_path, word):
    assert read_vectors(save(tmp_path, f"{word} 1 2 3\n{CLEAN}")).words == [word, *WORDS]
    assert read_vectors(save(tmp_path, f"{CLEAN}{word} 1 2 3")).words == [*WORDS, word]


@pytest.mark.parametrize("word", ["né".encode()[:-1], b"\t", b" ", b"", b"\r"])
@pytest.mark.parametrize("header", [b"", b"5 3\n"])
def test_a_line_without_a_usable_word_is_skipped_and_counted(tmp_path, word, header):
    line = word + b" 1 2 3\n"
    path = save(tmp_path, header + line + CLEAN.encode() + line)
    for vectors in (load_vectors(path), load_vectors(path)):
        assert (vectors.words, vectors.skipped_lines) == (WORDS, 2)
        assert torch.equal(vectors.matrix, MATRIX)


def test_rows_and_words_stay_paired_across_blocks(tmp_path):
    lines = [f"w{number % 3000} {number} 1\n" for number in range(5000)]
    vectors = read_vectors(save(tmp_path, "".join(lines) + "last one -1 1"))
    assert vectors.words == [f"w{number}" for number in range(3000)] + ["last one"]
    assert vectors.matrix[:, 0].tolist() == [*range(3000), -1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "\nshort 1 2", "line 5: expected a word and 3 numbers"),
        (CLEAN + "long 1 2 3 4", "line 4.*found 4 after 'long'"),
        (CLEAN + "typo 1 x 3", "line 4.*found 1 after 'typo 1 x'"),
        (CLEAN + "alone", "line 4"),
        (CLEAN + "bad 1 nan 3", "line 4.*not finite"),
        (CLEAN + "big 1 1e60 3", "line 4.*not finite"),
        ("3 5\n" + CLEAN, "line 2: expected a word and 5 numbers"),
        ("9 3\n" + CLEAN, "announces 9 vectors, but it holds 3"),
        ("a,1,2\nb,3,4", "line 1.*separated by spaces"),
        (b"1 1\nthe \x00\x00\x80\xbf", "UTF-8"),
        ("\n\n", "empty"),
    ],
)
def test_bad_content_names_its_line_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"input.*{cause}"):
        read_vectors(save(tmp_path, content))


def test_a_cased_word_stands_in_only_for_a_missing_lower_case_one():
    index = vectors_for("The Paris PARIS the").index
    assert (index["the"], index["paris"]) == (3, 1)


@seeded
@given(st.data(), st.integers(2, 6), st.booleans(), st.sampled_from(["\n", " \r\n", "\n\n"]))
def test_any_words_and_numbers_come_back_exactly(tmp_path, data, width, header, ending):
    words = st.text(st.characters(codec="utf-8", exclude_characters=" \t\r\n\ufeff"), min_size=1)
    numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)
    rows = st.lists(numbers, min_size=width, max_size=width)
    table = data.draw(st.dictionaries(words, rows, min_size=1, max_size=4))
    lines = [f"{len(table)} {width}"] * header
    lines += [" ".join([word, *map(repr, row)]) for word, row in table.items()]
    vectors = read_vectors(save(tmp_path, ending.join(lines)))
    assert vectors.words == list(table)
    assert vectors.matrix.tolist() == list(table.values())
