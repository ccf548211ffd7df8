"""The word-piece table of all-MiniLM-L6-v2: fetched, checked, and projected to word vectors.

The table is the input embedding of that model, by Sentence Transformers (Apache 2.0). A run stores
only its projection, so the files that are named here can never change.
"""

import hashlib
import os
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from iterqa_fast.data.vectors import WordVectors
from iterqa_fast.data.word_pieces import PADDING, UNKNOWN, WordPieces, scaled
from iterqa_fast.errors import InputError

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
VOCABULARY, WEIGHTS = "vocab.txt", "model.safetensors"
SHA256 = {
    VOCABULARY: "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
    WEIGHTS: "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
}
TENSOR = "embeddings.word_embeddings.weight"
WIDTH = 384

FOLDER_VARIABLE = "ITERQA_WORD_PIECES"

_REMEDY = (
    f"Fetch {VOCABULARY} and {WEIGHTS} (91 MB) from https://huggingface.co/{REPOSITORY}/tree/"
    f"{REVISION}, put both into one folder, and set {FOLDER_VARIABLE} to that folder."
)


def new_piece_vectors(dimensions: int) -> WordVectors:
    """Vectors on the table's first principal components."""
    pieces, table = _read_table()
    axes = torch.linalg.eigh(table.double().T.cov()).eigenvectors.flip(1)[:, :dimensions]
    # An axis's sign is arbitrary. Fixing it lets ranks and an ensemble's members agree.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return _projected(pieces, table, (axes * signs).float().contiguous())


def piece_vectors(projection: Tensor) -> WordVectors:
    """The vectors that a stored projection, float32 `[WIDTH, dimensions]`, stands for."""
    return _projected(*_read_table(), projection)


def _projected(pieces: list[str], table: Tensor, projection: Tensor) -> WordVectors:
    with torch.autocast("cpu", enabled=False):
        rows = (table @ projection).numpy()
    rows -= rows.mean(0, dtype="float64")
    rows[[pieces.index(PADDING), pieces.index(UNKNOWN)]] = 0
    matrix = torch.from_numpy(scaled(rows))
    return WordVectors(pieces, matrix, pieces=WordPieces(pieces, rows), projection=projection)


def _read_table() -> tuple[list[str], Tensor]:
    pieces = checked_file(VOCABULARY).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    with safetensors.safe_open(checked_file(WEIGHTS), "pt") as file:
        return pieces, file.get_tensor(TENSOR)


def checked_file(name: str) -> Path:
    """Where a file of the table is, once it has been fetched and found to be the right one."""
    folder = os.environ.get(FOLDER_VARIABLE)
    path = Path(os.path.expanduser(folder), name) if folder else _download(name)
    try:
        with open(path, "rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error
    if digest != SHA256[name]:
        remedy = _REMEDY if folder else f"Delete {path.resolve()} to download it again."
        raise InputError(
            f"{path} is damaged or another file: expected the SHA-256 {SHA256[name]}, got "
            f"{digest}. {remedy}"
        )
    return path


def _download(name: str) -> Path:
    """The file in Hugging Face's cache. Once it is there, nothing is asked of the network."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(REPOSITORY, name, revision=REVISION), str):
        return Path(cached)
    try:
        # Without a network this fails at once, where a download would keep trying for a while.
        hub.get_hf_file_metadata(hub.hf_hub_url(REPOSITORY, name, revision=REVISION))
        return Path(hub.hf_hub_download(REPOSITORY, name, revision=REVISION))
    except Exception as error:  # The hub's errors and its HTTP client's share no other class.
        raise InputError(
            f"Could not download the table of word pieces ({type(error).__name__}). {_REMEDY}"
        ) from error
