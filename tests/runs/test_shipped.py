"""The files of `builtin:squad` itself. The slow tests need the real table of word pieces."""

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.runs.builtin import SQUAD
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST, CONFIG, SUMMARY, VECTORS
from iterqa_fast.runs.rebuilding import find_blueprints, load_weights, rebuild
from tests.commands import ROOT, iterqa

FOLDER = RunFolder(SQUAD)
CONTEXT = (
    "The kiln at Harrowgate was built in 1874 by Tobias Quill. After a fire in 1921, his "
    "granddaughter Marta Quill rebuilt it with bricks from Delft. It holds 300 pots."
)
ANSWERS = {
    "Who rebuilt the kiln?": "Marta Quill",
    "When was the fire?": "1921",
    "Where did the bricks come from?": "Delft",
    "How many pots does it hold?": "300",
}


def test_it_is_small_and_its_weights_fit_its_model():
    sizes = {path.name: path.stat().st_size for path in FOLDER.path.iterdir()}
    assert sizes.keys() == {BEST, CONFIG, SUMMARY, VECTORS}
    assert sum(sizes.values()) <= 4_000_000
    config = FOLDER.read_config()
    matrix = torch.zeros(30_522, config["settings"]["piece_dimensions"])
    model = rebuild(FOLDER, config, find_blueprints([FOLDER], None), matrix)
    load_weights(model, FOLDER.read_tensors(BEST), FOLDER.file(BEST))
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("page", ["README.md", "docs/reader.md"])
def test_the_manual_gives_its_recorded_score(page):
    assert f" {FOLDER.read_json(SUMMARY)['f1']:.1f}" in (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("real_pieces")
@pytest.mark.parametrize("quantize", [False, True])
def test_it_answers(quantize):
    reader = iq.load(device="cpu", quantize=quantize)
    assert {question: reader.answer(question, CONTEXT).text for question in ANSWERS} == ANSWERS


@pytest.mark.slow
@pytest.mark.usefixtures("real_pieces")
def test_fine_tuning_teaches_it_another_way_to_answer(tmp_path):
    """The table wants a count with its noun."""
    things = ["jars", "tiles", "cups", "bowls", "plates", "vases", "mugs", "bricks"]
    rows = [
        f"How many {thing} does it hold?,The oven is old. It holds {n} {thing}.,{n} {thing}"
        for thing in things
        for n in range(20, 60, 5)
    ]
    (tmp_path / "own.csv").write_text("\n".join(["question,context,answer", *rows]))
    flags = ["--train", tmp_path / "own.csv", "--batch-size", 8, "--out", tmp_path / "own"]
    iterqa("train", "--from", SQUAD, *flags)
    readers, question = (iq.load(), iq.load(tmp_path / "own")), "How many pots does it hold?"
    assert [reader.answer(question, CONTEXT).text for reader in readers] == ["300", "300 pots"]
