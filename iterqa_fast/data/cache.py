"""Keep parsed vectors and encoded corpora, so that a second run on the same files starts at once.

An entry is a numpy archive without pickles, whose checksums expose any damage. The cache only ever
saves time: an entry that cannot be read is rebuilt, and one that cannot be written is dropped.
Entries hold whole training files, so only the user can read them.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from iterqa_fast.data.corpus import Corpus
from iterqa_fast.data.examples import Example, GoldAnswer
from iterqa_fast.data.files import FilePath, locate
from iterqa_fast.data.lexicon import Lexicon
from iterqa_fast.data.placing import LABELLING
from iterqa_fast.data.squad import read_examples
from iterqa_fast.data.vectors import WordVectors, read_vectors
from iterqa_fast.writing import DRAFTS, replacing

# Raise this when the tokeniser, a reader or an entry's layout changes.
_FORMAT = 6
_HASHED_BYTES = 64 << 20
_KEPT_ENTRIES = 12

_Arrays = dict[str, Any]


def cache_folder() -> Path:
    """`$ITERQA_CACHE`, or else `iterqa_fast` in the user's cache folder."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "iterqa_fast")
    return Path(os.path.expanduser(os.environ.get("ITERQA_CACHE") or default))


def load_vectors(path: FilePath) -> WordVectors:
    """`read_vectors(path)`, through the cache."""
    entry = _entry(path, "vectors")
    if arrays := _fetch(entry):
        words, matrix = _from_json(arrays["words"]), torch.from_numpy(arrays["matrix"])
        return WordVectors(words, matrix, skipped_lines=int(arrays["skipped"]))
    vectors = read_vectors(path)
    arrays = {"words": _to_json(vectors.words), "matrix": vectors.matrix.numpy()}
    _store(entry, arrays | {"skipped": vectors.skipped_lines})
    return vectors


def load_corpus(path: FilePath, vectors: WordVectors) -> tuple[Corpus, list[str]]:
    """The examples in `path`, encoded whole, and the reader's notices; through the cache.

    Unanswerable questions are kept if `vectors` has the marker to point at.
    """
    spelt = vectors.keeps_spellings
    rules = repr((LABELLING, vectors.tokenizer, vectors.folds, vectors.no_answer, spelt))
    entry = _entry(path, "corpus", [rules, *vectors.words])
    if arrays := _fetch(entry):
        ids, new_words = torch.from_numpy(arrays["ids"]), _from_json(arrays["new_words"])
        corpus = Corpus(
            examples=_unpack_examples(_from_json(arrays["examples"])),
            ids=ids,
            characters=arrays["characters"],
            table=torch.from_numpy(arrays["table"]),
            known_words=len(vectors.words),
            tokenizer=vectors.tokenizer,
            no_answer=vectors.no_answer,
            spellings=torch.from_numpy(arrays["spellings"]) if spelt else None,
            new_words=new_words,
            lexicon=Lexicon.of(ids, new_words, vectors),
        )
        return corpus, _from_json(arrays["notices"])
    examples, notices = read_examples(path, keep_unanswerable=vectors.no_answer)
    corpus = Corpus.encode(examples, vectors)
    arrays = {
        "examples": _to_json(_pack_examples(examples)),
        "ids": corpus.ids.numpy(),
        "characters": corpus.characters,
        "table": corpus.table.numpy(),
        "new_words": _to_json(corpus.new_words),
        "notices": _to_json(notices),
    }
    if corpus.spellings is not None:
        arrays["spellings"] = corpus.spellings.numpy()
    _store(entry, arrays)
    return corpus, notices


def _entry(path: FilePath, kind: str, vocabulary: Iterable[str] = ()) -> Path | None:
    """Where the file's entry belongs; None for a pipe, or a file that the reader will refuse.

    A file is known by its content or, beyond the hashed size, by its identity and change times.
    """
    file, member = locate(path)
    if not os.path.isfile(file):
        return None
    digest = hashlib.sha256(repr((_FORMAT, file.suffix, member)).encode())
    digest.update("\n".join(vocabulary).encode(errors="surrogatepass"))
    try:
        status = file.stat()
        if status.st_size <= _HASHED_BYTES:
            digest.update(file.read_bytes())
        else:
            times = (status.st_mtime_ns, status.st_ctime_ns)
            digest.update(repr((file.resolve(), status.st_size, times)).encode())
    except OSError:
        return None
    return cache_folder() / "parsed" / f"{kind}-{digest.hexdigest()[:32]}.npz"


def _fetch(entry: Path | None) -> _Arrays | None:
    if entry is None:
        return None
    try:
        with open(entry, "rb") as stream, np.load(stream, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in [*archive["names"], "names"]}
    except Exception:  # Damage surfaces as many kinds of error, and all mean the same here.
        return None
    with suppress(OSError):
        os.utime(entry)
    return arrays


def _store(entry: Path | None, arrays: _Arrays) -> None:
    """Write the entry atomically, then drop those that have gone unused for longest."""
    if entry is None:
        return
    with suppress(OSError):
        folder = entry.parent
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(OSError):
            folder.chmod(0o700)  # Earlier releases left it open to all.
        with replacing(entry, private=True) as stream:
            np.savez(stream, names=list(arrays), **arrays)
        entries = [*folder.glob(f"*-{'[0-9a-f]' * 32}.npz"), *folder.glob(DRAFTS)]
        for stale in sorted(entries, key=os.path.getmtime)[:-_KEPT_ENTRIES]:
            stale.unlink()


def _to_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)


def _from_json(data: np.ndarray) -> Any:
    return json.loads(data.tobytes())


def _pack_examples(examples: list[Example]) -> dict[str, list[Any]]:
    """Flat columns with each passage once: JSON parses these much faster than nested rows."""
    passages: dict[str, int] = {}
    numbers = [passages.setdefault(example.context, len(passages)) for example in examples]
    return {
        "passages": list(passages),
        "passage_numbers": numbers,
        "ids": [example.id for example in examples],
        "titles": [example.title for example in examples],
        "questions": [example.question for example in examples],
        "unanswerable": [example.unanswerable for example in examples],
        "accepted": [example.accepted for example in examples],
        "answer_counts": [len(example.answers) for example in examples],
        "answer_texts": [text for example in examples for text, _ in example.answers],
        "answer_starts": [start for example in examples for _, start in example.answers],
    }


def _unpack_examples(columns: dict[str, list[Any]]) -> list[Example]:
    answers = map(GoldAnswer, columns["answer_texts"], columns["answer_starts"])
    grouped = (tuple(islice(answers, count)) for count in columns["answer_counts"])
    contexts = (columns["passages"][number] for number in columns["passage_numbers"])
    names = (columns["ids"], columns["titles"], columns["questions"])
    accepted = map(tuple, columns["accepted"])
    return list(map(Example, *names, contexts, grouped, columns["unanswerable"], accepted))
