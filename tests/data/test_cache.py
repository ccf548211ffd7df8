import os
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from iterqa_fast.data import cache as cache_module
from iterqa_fast.data import load_corpus, load_vectors
from iterqa_fast.errors import InputError
from tests.data.samples import EXAMPLES, nested, save, vectors_for, zipped

VECTORS = vectors_for("a the bell")


def forbid_parsing(monkeypatch):
    for reader in "read_examples", "read_vectors":
        monkeypatch.setattr(cache_module, reader, lambda path: pytest.fail(f"parsed {path} again"))


def test_vectors_come_from_the_cache_the_second_time(tmp_path, monkeypatch):
    path = save(tmp_path, "a 1 2\nnew york 3 4")
    first = load_vectors(path)
    forbid_parsing(monkeypatch)
    second = load_vectors(path)
    assert second.words == first.words
    assert torch.equal(second.matrix, first.matrix)


def test_a_corpus_and_its_notices_come_from_the_cache_the_second_time(tmp_path, monkeypatch):
    odd = replace(EXAMPLES[0], id="half an emoji \ud83d", answers=[("Sweden", 3)])
    spaced = replace(EXAMPLES[0], id="spaced", answers=[("dawn .", 25)])
    path = save(tmp_path, nested([*EXAMPLES, odd, spaced]))
    first, notices = load_corpus(path, VECTORS)
    forbid_parsing(monkeypatch)
    second, same_notices = load_corpus(path, VECTORS)
    assert same_notices == notices != []
    assert second.examples == first.examples
    assert second.fingerprint() == first.fingerprint()
    assert second.coverage == first.coverage
    assert np.array_equal(second.characters, first.characters)


@pytest.mark.parametrize("hashed_bytes", [1000, 0])
def test_an_edited_file_is_read_again(tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr(cache_module, "_HASHED_BYTES", hashed_bytes)
    path = save(tmp_path, "a 1 2")
    os.utime(path, (0, 0))
    load_vectors(path)
    assert load_vectors(save(tmp_path, "b 1 2")).words == ["b"]


def test_labels_that_other_rules_made_are_not_used(tmp_path, monkeypatch):
    path = save(tmp_path, nested(EXAMPLES))
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "LABELLING", cache_module.LABELLING - 1)
        patch.setattr(cache_module, "read_examples", lambda *_, **__: (EXAMPLES[:1], []))
        load_corpus(path, VECTORS)
    assert load_corpus(path, VECTORS)[0].examples == EXAMPLES


def test_other_vectors_or_another_member_get_their_own_entry(tmp_path):
    path = tmp_path / "both.zip"
    path.write_bytes(zipped({"one": "a 1 2\nbell 3 4", "two": "bell 1 2\na 3 4"}))
    questions = save(tmp_path, nested(EXAMPLES[2:]))
    for member, ids in ("one", [0, 1]), ("two", [1, 0]):
        corpus, _ = load_corpus(questions, load_vectors(path / member))
        assert corpus.batch([0]).passage_ids[0, :2].tolist() == ids


def test_damage_to_any_part_of_an_entry_is_harmless(tmp_path, cache):
    path = save(tmp_path, "a 1 2\nb 3 4")
    load_vectors(path)
    (entry,) = cache.rglob("*.npz")
    sound = entry.read_bytes()
    for position in range(0, len(sound), 7):
        flipped = sound[:position] + bytes([sound[position] ^ 0x41]) + sound[position + 1 :]
        for damaged in flipped, sound[:position]:
            entry.write_bytes(damaged)
            vectors = load_vectors(path)
            assert (vectors.words, vectors.matrix.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_a_cache_that_cannot_be_written_is_harmless(tmp_path, cache):
    cache.write_text("a file where the folder should be")
    assert load_vectors(save(tmp_path, "a 1 2")).words == ["a"]


def test_only_recent_entries_are_kept(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "_KEPT_ENTRIES", 2)
    for word in "abcd":
        load_vectors(save(tmp_path, f"{word} 1 2"))
    assert len(list((cache / "parsed").iterdir())) == 2


def test_a_pipe_is_read_once_and_not_cached(tmp_path, cache):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=["a 1 2"], daemon=True).start()
    assert load_vectors(pipe).words == ["a"]
    assert not cache.exists()


def test_a_missing_file_gets_the_readers_message(tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt: cannot read it"):
        load_vectors(tmp_path / "absent.txt")
