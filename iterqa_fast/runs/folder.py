"""A run on disk, as docs/runs.md describes it: JSON and safetensors, each written atomically."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from iterqa_fast.data import Example, WordVectors, piece_table
from iterqa_fast.data.vectors import NO_ANSWER_WORD
from iterqa_fast.errors import InputError
from iterqa_fast.runs.builtin import SQUAD, require_outside_package, run_path
from iterqa_fast.runs.config import (
    Config,
    NotInThisRelease,
    from_stored,
    to_stored,
    uses_word_pieces,
    vector_fingerprints,
    vector_owner,
)
from iterqa_fast.runs.layout import (
    BEST,
    CONFIG,
    FILES,
    FORMAT_VERSION,
    HOLDOUT,
    LATEST,
    LOCK,
    VECTORS,
    VOCABULARY,
    is_run_config,
)
from iterqa_fast.runs.outputs import holds_run
from iterqa_fast.runs.overwriting import NewRun, tidy_up
from iterqa_fast.runs.record import Record
from iterqa_fast.writing import replacing

_DAMAGE = (ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError)


class RunFolder:
    """Reads and writes the files of one run. A fault in what is read names its file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = run_path(path)
        self._new_run: NewRun | None = None

    def file(self, name: str) -> Path:
        """Where `name` is, or will be."""
        return (self._new_run.path if self._new_run and name in FILES else self.path) / name

    def has(self, name: str) -> bool:
        return os.path.exists(self.file(name))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other writers out. The lock ends with the process."""
        import filelock

        require_outside_package(self.path)
        existed = os.path.exists(self.path)
        with self.writing(""):
            self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        except (OSError, NotImplementedError):
            pass  # Some network file systems have no locks.
        try:
            with self.writing(""):
                tidy_up(self.path)
            yield
        finally:
            new_run, self._new_run = self._new_run, None
            with suppress(OSError):
                if new_run:
                    new_run.abandon()
            with suppress(OSError):  # On Windows, releasing the lock removes its file.
                (self.path / LOCK).unlink()
            lock.release()
            if not existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def overwrite(self) -> None:
        """From now on this is a new run. One that is here stays whole until that has weights."""
        if holds_run(self.path):
            with self.writing(""):
                self._new_run = NewRun(self.path)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the path of `name`, and turns the system's refusal into advice."""
        try:
            yield self.file(name)
        except OSError as error:
            advice = "Free some space or choose another --out."
            if self.has(LATEST):
                advice = "The last checkpoint is intact: remove the cause and pass --resume."
            elif self._new_run:
                advice += " The old run is intact."
            message = f"Cannot write {self.path / name}: {error.strerror}. {advice}"
            raise InputError(message) from error

    def write(self, name: str, content: bytes, *, private: bool = False) -> None:
        with self.writing(name) as path:
            with replacing(path, private=private) as stream:
                stream.write(content)
            if self._new_run and name in (LATEST, BEST):
                self._new_run.move_in()
                self._new_run = None

    def write_json(self, name: str, value: Any, *, indent: int | None = 2) -> None:
        self.write(name, (json.dumps(value, indent=indent) + "\n").encode())

    def write_config(self, config: Config) -> None:
        self.write_json(CONFIG, to_stored(config))

    def write_tensors(
        self, name: str, tensors: Mapping[str, Tensor], record: Record | None = None
    ) -> None:
        """Saves `tensors`, with `record` in the same file so that the two cannot part."""
        # Copies, because safetensors refuses tensors that share memory.
        copies = {key: t.detach().to("cpu", copy=True).contiguous() for key, t in tensors.items()}
        metadata = {"record": json.dumps(record.to_stored() if record else {})}
        self.write(name, safetensors.torch.save(copies, metadata))

    def write_vectors(self, vectors: WordVectors) -> None:
        if vectors.projection is not None:
            self.write_tensors(VECTORS, {"projection": vectors.projection})
            return
        self.write_json(VOCABULARY, vectors.words, indent=None)
        self.write_tensors(VECTORS, {"vectors": vectors.matrix})

    def write_holdout(self, examples: Iterable[Example], *, private: bool) -> None:
        """Saves the held-out questions as rows that `read_examples` reads back."""
        lines = (json.dumps(as_row(example)) + "\n" for example in examples)
        self.write(HOLDOUT, "".join(lines).encode(), private=private)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Yields the path of `name`, and names the file if reading or using it fails."""
        path = self.file(name)
        try:
            yield path
        except InputError:
            raise
        except FileNotFoundError as error:
            raise InputError(f"{path} is missing. Copy the whole run folder.") from error
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
        except _DAMAGE as error:
            raise _damaged(path, error) from error

    def read_json(self, name: str) -> Any:
        with self.reading(name) as path:
            return json.loads(path.read_bytes())

    def read_config(self) -> Config:
        """config.json, with the keys that its format lacks filled in."""
        stored: Any = self.read_json(CONFIG) if self.has(CONFIG) else None
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads versions up "
                f"to {FORMAT_VERSION}. Upgrade iterqa_fast."
            )
        if not is_run_config(stored) or version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{self.path} is not a run folder: it has no {CONFIG} written by iterqa. "
                f"Pass the folder that `iterqa train --out` made, or {SQUAD}."
            )
        try:
            return from_stored(stored)
        except NotInThisRelease as error:
            raise InputError(
                f"{self.path / CONFIG} names {error}. If a later release trained this run, "
                "upgrade iterqa_fast."
            ) from error
        except _DAMAGE as error:
            raise _damaged(self.path / CONFIG, error) from error

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        # Not memory-mapped: a loaded run must outlive changes to its folder.
        with self.reading(name) as path:
            tensors = safetensors.torch.load(path.read_bytes())
            for key, tensor in tensors.items():
                if not tensor.float().isfinite().all():
                    raise ValueError(f"{key} holds NaN or an infinity")
            return tensors

    def read_vectors(self) -> WordVectors:
        """The run's vectors, which must be the very ones that its weights were trained on."""
        config = self.read_config()
        if uses_word_pieces(config):
            return self._read_piece_vectors(config)
        matrix = self._read_matrix("vectors", "words")
        with self.reading(VOCABULARY):
            words = self.read_json(VOCABULARY)
            if not (isinstance(words, list) and set(map(type, words)) == {str}):
                raise ValueError("expected a list of words")
        vectors = WordVectors(words, matrix, config["tokenizer"], config["no_answer"])
        self._check_fingerprints(vectors, config, words_file=VOCABULARY)
        if len(words) != len(matrix):
            cause = f"it has {len(words):,} words for {len(matrix):,} vectors"
            raise _damaged(self.path / VOCABULARY, cause)
        if vectors.no_answer != (words[-1] == NO_ANSWER_WORD):
            raise _damaged(self.path / CONFIG, "no_answer is not what the run was trained with")
        return vectors

    def _read_piece_vectors(self, config: Config) -> WordVectors:
        projection = self._read_matrix("projection", piece_table.WIDTH)
        vectors = replace(piece_table.piece_vectors(projection), tokenizer=config["tokenizer"])
        vectors = vectors.with_marker(config["no_answer"])
        self._check_fingerprints(vectors, config, words_file=CONFIG)
        return vectors

    def _read_matrix(self, key: str, rows: int | str) -> Tensor:
        """`rows` is how many it must have or, if any number will do, what they are."""
        with self.reading(VECTORS):
            matrix = self.read_tensors(VECTORS)[key]
            is_matrix = matrix.dim() == 2 and matrix.dtype == torch.float32 and matrix.numel()
            if not is_matrix or (isinstance(rows, int) and len(matrix) != rows):
                found = f"{matrix.dtype} {list(matrix.shape)}"
                raise ValueError(f"expected float32 [{rows}, width], found {found}")
        return matrix

    def _check_fingerprints(self, vectors: WordVectors, config: Config, words_file: str) -> None:
        expected = vector_owner(config).get("fingerprints", {})
        digests = vector_fingerprints(vectors)
        for key, name in (("vectors", VECTORS), ("vocabulary", words_file)):
            if expected.get(key, digests[key]) != digests[key]:
                raise _damaged(self.path / name, f"it differs from its fingerprint in {CONFIG}")

    def read_record(self, name: str) -> dict[str, Any]:
        """The record in a file of weights, as the arguments of a `Record`."""
        with self.reading(name) as path, safetensors.safe_open(path, "pt") as file:
            return Record(**json.loads((file.metadata() or {})["record"])).to_stored()

    def weights_file(self, which: str = "best") -> str:
        """The file with the "best" weights (the latest, until an epoch ends) or the "latest"."""
        if which not in ("best", "latest"):
            raise InputError(f"weights must be 'best' or 'latest', got {which!r}.")
        for name in (BEST, LATEST) if which == "best" else (LATEST, BEST):
            if self.has(name):
                return name
        raise InputError(
            f"{self.path} holds no weights: its training stopped before the first checkpoint. "
            "Continue it with `iterqa train --resume`."
        )


def _damaged(path: Path, cause: Exception | str) -> InputError:
    told = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause).removesuffix(".")
    return InputError(f"{path} is damaged ({told}). Restore it from a copy.")


def as_row(example: Example) -> dict[str, Any]:
    """The flat row that `read_examples` reads back as `example`."""
    row = {key: getattr(example, key) for key in ("id", "title", "question", "context")}
    if example.accepted:  # as MRQA has it
        row["answers"] = list(example.accepted)
        row["detected_answers"] = [
            {"text": text, "char_spans": [[at, at + len(text) - 1]]} for text, at in example.answers
        ]
    elif example.answers:
        row["answers"] = [{"text": text, "answer_start": at} for text, at in example.answers]
    return row | ({"is_impossible": True} if example.unanswerable else {})
