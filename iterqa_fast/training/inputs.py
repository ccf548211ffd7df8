"""The data of one run: found, read, split and capped."""

import os
from dataclasses import dataclass

import numpy as np

from iterqa_fast.answering.decoding import MAX_ANSWER_TOKENS, check_tokens
from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus, WordVectors, download, load_corpus
from iterqa_fast.data.demo import demo_task
from iterqa_fast.data.mismatches import with_unanswerable
from iterqa_fast.errors import InputError
from iterqa_fast.runs.settings import Settings

# A run's answers may be as long as this share of those that it learnt from. The rest are outliers.
_COVERED_ANSWERS = 0.99


@dataclass(frozen=True)
class Sources:
    """Where the data comes from. Without `train` it is SQuAD; without `vectors`, GloVe."""

    demo: bool = False
    train: str | None = None
    dev: str | None = None
    vectors: str | None = None

    def __post_init__(self) -> None:
        if self.demo and (self.train or self.dev or self.vectors):
            raise InputError(
                "--demo makes its own data, so it cannot go with --train, --dev or --vectors."
            )

    @property
    def files(self) -> list[str]:
        return [path for path in (self.train, self.dev, self.vectors) if path]

    def absolute(self) -> "Sources":
        """The same files, named so that they are found from any working directory."""
        paths = (self.train, self.dev, self.vectors)
        return Sources(self.demo, *(p and os.path.abspath(os.path.expanduser(p)) for p in paths))


@dataclass(frozen=True)
class Inputs:
    """`whole` is the training file, and `train` the capped part of it that is not held out.

    `scored` has the whole texts of "holdout" and "dev", where they exist.
    """

    vectors: WordVectors
    whole: Corpus
    train: Corpus
    scored: dict[str, Corpus]

    def max_answer_tokens(self) -> int:
        """A cap on the length of answers that fits those of the training questions."""
        lengths = self.train.answer_lengths
        covering = np.quantile(lengths[lengths > 0], _COVERED_ANSWERS, method="higher")
        return max(int(covering), MAX_ANSWER_TOKENS)


def cut_for_training(corpus: Corpus, settings: Settings, format_version: int) -> Corpus:
    """What training reads of each text: in format 1 its beginning, and since then a window."""
    cut = corpus.for_training if format_version == 1 else corpus.in_windows
    return cut(settings.max_passage_tokens, settings.max_question_tokens)


def read_inputs(
    sources: Sources,
    vectors: WordVectors,
    settings: Settings,
    format_version: int,
    terminal: Terminal,
) -> Inputs:
    """Reads the questions that `sources` names, and says what became of them."""
    if sources.demo:
        terminal.say("The demo task is synthetic: its scores say nothing about real text.")
        whole = Corpus.encode(demo_task().train, vectors)
    else:
        whole = _read_labelled(sources.train or str(download.fetch("train")), vectors, terminal)
    kept, held_out = whole.split(settings.holdout)
    if settings.no_answer:
        kept, held_out = _with_both_kinds(kept, held_out, terminal)

    train = cut_for_training(kept, settings, format_version)
    cap = f"{settings.max_passage_tokens:,} tokens"
    if not train.answer_lengths.any():
        raise InputError(
            f"Nothing to train on: no answer occurs in its passage and fits into {cap}. "
            "Check the answers, or raise --max-passage-tokens."
        )
    if lost := np.count_nonzero(kept.answer_lengths) - np.count_nonzero(train.answer_lengths):
        which = f"ends past its passage's first {cap}" if format_version == 1 else f"exceeds {cap}"
        terminal.say(f"Questions whose answer {which}, left out of training: {lost:,}.")
    long = np.count_nonzero(kept.passage_lengths - kept.no_answer > settings.max_passage_tokens)
    if long and format_version > 1:
        terminal.say(
            f"Questions trained on a window of {cap} of a longer passage: {long - lost:,}."
        )
    if cut := np.count_nonzero(kept.question_lengths > settings.max_question_tokens):
        terminal.say(
            f"Questions cut to their first {settings.max_question_tokens:,} tokens in training: "
            f"{cut:,}. Raise --max-question-tokens to keep them whole."
        )

    check_tokens(held_out)
    scored = {"holdout": held_out} if any(e.answers for e in held_out.examples) else {}
    if (dev := read_dev(sources, vectors, terminal)) is not None:
        scored["dev"] = dev

    sizes = ", ".join(f"{len(c):,} {name}" for name, c in {"train": train, **scored}.items())
    count, width = vectors.matrix.shape
    kind = "pieces" if vectors.pieces else "vectors"
    terminal.say(
        f"Questions: {sizes}. Word {kind}: {count:,} of width {width}, "
        f"covering {whole.coverage:.1%} of the training tokens."
    )
    return Inputs(vectors, whole, train, scored)


def _with_both_kinds(kept: Corpus, held_out: Corpus, terminal: Terminal) -> tuple[Corpus, Corpus]:
    """Learning to abstain, and choosing when to, each need questions with and without answers."""
    parts = {"training": with_unanswerable(kept), "holdout": with_unanswerable(held_out, kept)}
    for name, part in parts.items():
        if not any(example.answers for example in part.examples):
            raise InputError(f"No {name} question has an answer. Choose another --holdout.")
        if not any(example.unanswerable for example in part.examples):
            raise InputError(
                f"--no-answer found no unanswerable {name} question, and no other passage without "
                "the answer to make one from. Add unanswerable questions, or more passages."
            )
    if made := sum(map(len, parts.values())) - len(kept) - len(held_out):
        terminal.say(f"Unanswerable questions, made by asking of another passage: {made:,}.")
    return parts["training"], parts["holdout"]


def read_dev(sources: Sources, vectors: WordVectors, terminal: Terminal) -> Corpus | None:
    """The questions to score on. Whoever brings a training file without them has none."""
    if sources.demo:
        return Corpus.encode(demo_task(train_size=0).dev, vectors)
    if sources.train and not sources.dev:
        return None
    dev = _read_labelled(sources.dev or str(download.fetch("dev")), vectors, terminal)
    check_tokens(dev)
    return dev


def _read_labelled(path: str, vectors: WordVectors, terminal: Terminal) -> Corpus:
    corpus, notices = load_corpus(path, vectors)
    for notice in notices:
        terminal.say(f"{path}: {notice}")
    if not any(example.answers for example in corpus.examples):
        raise InputError(f"{path}: no question has 'answers', which training and scoring need.")
    return corpus
