"""The settings of the built-in reader, and the questions that it learns from."""

from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus, download, piece_table
from iterqa_fast.runs.layout import FORMAT_VERSION
from iterqa_fast.training.inputs import Sources, read_inputs
from iterqa_fast.training.presets import preset

CHANGES = {
    "model": "iterative-max",
    "options": {"word_width": 128},
    "word_pieces": True,
    "piece_dimensions": piece_table.WIDTH,
    "epochs": 14,
    "batch_size": 32,  # on each of two ranks
}


def sources(train: str | None) -> Sources:
    """Without dev, which is scored only once the weights are chosen."""
    return Sources(train=train or str(download.fetch("train")))


def training_corpus(train: str | None) -> Corpus:
    """What a run with `CHANGES` trains on. The teacher must never see the rest, its holdout."""
    settings = preset("iterative-max").changed(CHANGES)
    vectors = piece_table.new_piece_vectors(settings.piece_dimensions)
    return read_inputs(sources(train), vectors, settings, FORMAT_VERSION, Terminal()).train
