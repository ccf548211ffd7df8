"""Scores a distilled run on dev with its weights in float16, and writes it as a run to ship.

python -m scripts.squad_reader.pack runs/squad runs/packed
"""

import argparse
import dataclasses
from pathlib import Path

import iterqa_fast as iq
from iterqa_fast.data import download, load_corpus
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST, HOLDOUT
from iterqa_fast.runs.outputs import check_new_run
from iterqa_fast.runs.record import Record
from iterqa_fast.runs.summary import write_summary
from iterqa_fast.training.inputs import Sources
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.scoring import describe_scores, score


def pack(run: Path, out: Path, dev: str) -> str:
    """Leaves out the checkpoint, the questions and their paths. Returns the scores as text."""
    source, target = RunFolder(run), RunFolder(out)
    reader = iq.load(run, device="cpu")
    state = reader.model.state_dict()
    weights = {name: x.half() if x.is_floating_point() else x for name, x in state.items()}
    reader.model.load_state_dict(weights)
    files = {"holdout": source.file(HOLDOUT), "dev": dev}
    corpora = {name: load_corpus(file, reader.vectors)[0] for name, file in files.items()}
    with target.locked():
        check_new_run(target.path, [run], overwrite=False)
        scores, _ = score(reader.model, corpora, Ranks(reader.device), reader.max_answer_tokens)
        target.write_config(reader.config | {"data": dataclasses.asdict(Sources())})
        target.write_vectors(reader.vectors)
        target.write_tensors(BEST, weights, Record(**source.read_record(BEST) | {"scores": scores}))
        write_summary(target)
    return describe_scores(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the folder that `distil` wrote")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--dev", help="SQuAD's dev file, in place of the download")
    given = parser.parse_args()
    print(pack(given.run, given.out, given.dev or str(download.fetch("dev"))))


if __name__ == "__main__":
    main()
