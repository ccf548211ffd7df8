"""`iterqa ensemble`: joins trained runs, and fits their weights on what all of them held out."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from iterqa_fast.answering.decoding import sorted_batches
from iterqa_fast.answering.device import pick_device
from iterqa_fast.answering.reader import Reader, open_reader
from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus, Example, WordVectors, read_examples
from iterqa_fast.data.tokenizer import FOLDED
from iterqa_fast.errors import InputError
from iterqa_fast.models.ensemble import Ensemble
from iterqa_fast.runs import outputs
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST, CONFIG, ENSEMBLE, FORMAT_VERSION, HOLDOUT
from iterqa_fast.runs.rebuilding import Models, find_blueprints
from iterqa_fast.runs.record import Record
from iterqa_fast.runs.summary import write_summary
from iterqa_fast.training.inputs import Sources, read_dev
from iterqa_fast.training.provenance import describe_process
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.scoring import describe_scores, score

# A pull towards equal weights, in nats over the whole holdout. It only matters where the members
# are never wrong, and the likelihood alone would grow the weights without end.
_PRIOR_STRENGTH = 1.0


def build_ensemble(
    runs: Sequence[Path],
    out: Path,
    *,
    classes: Models = None,
    dev: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    command: str = "",
) -> None:
    """Writes the ensemble of `runs` to `out`, scored on `dev` or else on the first run's."""
    started = time.monotonic()
    terminal = Terminal()
    ranks = Ranks(pick_device(device))
    folder = RunFolder(out)
    sources = [RunFolder(run) for run in runs]
    _check_paths(sources, folder)
    with folder.locked():
        outputs.check_new_run(folder.path, [*runs, *filter(None, [dev])], overwrite=overwrite)
        blueprints = find_blueprints(sources, classes)
        members = [open_reader(source, blueprints, ranks.device) for source in sources]
        _check_members(sources, members)
        spelt = any(member.vectors.spelt for member in members)
        vectors = dataclasses.replace(members[0].vectors, spelt=spelt)
        if any(member.vectors.tokenizer != vectors.tokenizer for member in members):
            terminal.say("The members cut text by different rules. The ensemble takes the newest.")
            vectors = dataclasses.replace(vectors, tokenizer=FOLDED)
        longest = max(member.config["max_answer_tokens"] for member in members)
        holdout = Corpus.encode(_shared_holdout(sources), vectors)
        corpora = {"holdout": holdout}
        if (scored := _dev_corpus(dev, sources[0], vectors, terminal)) is not None:
            _require_unseen(scored, holdout)
            corpora["dev"] = scored

        model = Ensemble([member.model for member in members]).to(ranks.device).eval()
        terminal.say(f"Fitting on the {len(holdout):,} questions that every member held out.")
        fit_weights(model, holdout.to(ranks.device))
        _fall_back_to_a_better_member(model, holdout, longest, runs, ranks, terminal)
        for run, (start, end) in zip(runs, model.weights.T.tolist()):
            terminal.say(f"{run}: start weight {start:.2f}, end weight {end:.2f}")
        scores, threshold = score(model, corpora, ranks, longest)
        terminal.say(f"Ensemble: {describe_scores(scores)}")

        record = Record(
            seconds=time.monotonic() - started,
            scores=scores,
            processes=[describe_process(command, ranks)],
            no_answer_threshold=threshold,
        )
        config = {
            "format_version": FORMAT_VERSION,
            "model": ENSEMBLE,
            "no_answer": vectors.no_answer,
            "tokenizer": vectors.tokenizer,
            "max_answer_tokens": longest,
            "members": [member.config for member in members],
        }
        folder.overwrite()
        folder.write_config(config)
        folder.write_vectors(vectors)
        folder.write_tensors(BEST, model.state_dict(), record)
        write_summary(folder)
        terminal.say(f"Saved to {out}.")


def _check_paths(members: list[RunFolder], out: RunFolder) -> None:
    places = [member.path.resolve() for member in members]
    if len(set(places)) < max(len(places), 2):
        raise InputError("An ensemble needs at least two runs, each named once.")
    if out.path.resolve() in places:
        raise InputError(f"--out {out.path} is one of the members. Choose another folder.")


def _check_members(folders: list[RunFolder], members: list[Reader]) -> None:
    first = members[0].vectors
    for folder, member in zip(folders, members):
        if member.config["model"] == ENSEMBLE:
            raise InputError(f"{folder.path} is itself an ensemble. Name its members instead.")
        if member.vectors.no_answer != first.no_answer:
            raise InputError(
                f"Only one of {folder.path} and {folders[0].path} can abstain. "
                "Train all members with --no-answer, or none."
            )
        if not member.vectors.agrees_with(first):
            raise InputError(
                f"{folder.path} and {folders[0].path} have different word vectors. "
                "Train every member with the same --vectors, or the same --word-pieces."
            )
        if not folder.has(HOLDOUT):
            raise InputError(
                f"{folder.path} held no articles out of training, so there is nothing to fit the "
                "ensemble on. Train every member with --holdout, for example --holdout 0.02."
            )


def _shared_holdout(folders: list[RunFolder]) -> list[Example]:
    first, *others = (
        read_examples(folder.path / HOLDOUT, keep_unanswerable=True)[0] for folder in folders
    )
    shared = set(first).intersection(*others)
    if not shared:
        raise InputError(
            "The members have no held-out question in common. Train them on the same --train file."
        )
    return [example for example in first if example in shared]


def _dev_corpus(
    dev: str | None, folder: RunFolder, vectors: WordVectors, terminal: Terminal
) -> Corpus | None:
    if dev:
        return read_dev(Sources(dev=dev), vectors, terminal)
    with folder.reading(CONFIG):
        sources = Sources(**folder.read_config()["data"])
    try:
        return read_dev(sources, vectors, terminal)
    except InputError as error:
        terminal.say(f"Not scoring on the members' dev file; name one with --dev. {error}")
        return None


def _require_unseen(dev: Corpus, holdout: Corpus) -> None:
    fitted = {(example.question, example.context) for example in holdout.examples}
    if count := sum((example.question, example.context) in fitted for example in dev.examples):
        raise InputError(
            f"{count:,} of the dev questions are among those that the ensemble is fitted on. "
            "Pass a --dev file without them."
        )


def fit_weights(model: Ensemble, holdout: Corpus) -> None:
    """Maximises the gold spans' likelihood, which is concave in the weights."""
    labelled = holdout.for_training(2**31, 2**31)
    cases: list[tuple[Any, Tensor, Tensor]] = []
    with torch.no_grad():
        for indices in sorted_batches(labelled):
            batch = labelled.batch(indices)
            cases.append((model.votes(*batch.inputs), batch.starts, batch.ends))
    equal = model.weights.detach().clone()
    optimizer = torch.optim.LBFGS([model.weights], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = _PRIOR_STRENGTH * (model.weights - equal).square().sum()
        for votes, *golds in cases:
            for logits, gold in zip(model.combine(*votes), golds):
                loss = loss + cross_entropy(logits, gold, reduction="sum")
        loss = loss / max(len(labelled), 1)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)


def _fall_back_to_a_better_member(
    model: Ensemble,
    holdout: Corpus,
    max_answer_tokens: int,
    runs: Sequence[Path],
    ranks: Ranks,
    terminal: Terminal,
) -> None:
    """Likelihood is not F1: if one member scores higher on the holdout, it gets all the weight."""
    candidates = (model, *model.members)
    results = (score(m, {"holdout": holdout}, ranks, max_answer_tokens)[0] for m in candidates)
    f1s = [scores["holdout"]["f1"] for scores in results]
    best = f1s.index(max(f1s)) - 1
    if best >= 0:
        terminal.say(f"{runs[best]} alone beats the fitted weights on those, so it gets them all.")
        with torch.no_grad():
            model.weights.zero_()[:, best] = 1.0
