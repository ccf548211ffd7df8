"""A trained run, loaded and ready to answer."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from iterqa_fast.answering import decoding
from iterqa_fast.answering.decoding import MAX_ANSWER_TOKENS, NEVER_ABSTAIN
from iterqa_fast.answering.device import pick_device
from iterqa_fast.answering.encoding import encode, texts
from iterqa_fast.answering.index import Index
from iterqa_fast.answering.pipeline import Request
from iterqa_fast.answering.search import PASSAGES_READ, DocumentAnswer, search_passages
from iterqa_fast.answering.spans import NO_ANSWER, Answer
from iterqa_fast.data import Corpus, Example, WordVectors
from iterqa_fast.errors import InputError
from iterqa_fast.nn.accelerate.quantize import quantize as quantize_layers
from iterqa_fast.runs.builtin import SQUAD
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.rebuilding import Blueprints, Models, find_blueprints, load_weights, rebuild

__all__ = ["Answer", "Reader", "load"]


class Reader:
    """Answers questions with one run's weights. `load` makes it.

    Where a method takes `max_answer_tokens`, the default is the run's own. Where it takes
    `abstain`, False makes a reader that was trained with --no-answer pick a span all the same.

    Attributes:
        model: the network, in evaluation mode.
        vectors: its vocabulary and word vectors.
        config: the content of the run's config.json.
        device: where the network is.
        no_answer_threshold: the margin under which a reader that can abstain does so.
    """

    def __init__(
        self, model: nn.Module, vectors: WordVectors, config: dict[str, Any], device: torch.device
    ) -> None:
        self.model = model.to(device).eval()
        self.vectors = vectors
        self.config = config
        self.device = device
        self.no_answer_threshold = 0.0

    @property
    def max_answer_tokens(self) -> int:
        """The longest answer, unless a call says otherwise."""
        return self.config.get("max_answer_tokens", MAX_ANSWER_TOKENS)

    def answer(
        self,
        question: str,
        context: str,
        *,
        max_answer_tokens: int | None = None,
        abstain: bool = True,
    ) -> Answer:
        """The most probable span of `context`; empty if that is, or if the reader abstains."""
        return self.answer_batch(
            [question], [context], max_answer_tokens=max_answer_tokens, abstain=abstain
        )[0]

    def answer_batch(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        *,
        max_answer_tokens: int | None = None,
        abstain: bool = True,
    ) -> list[Answer]:
        """`answer` for each question with the context at the same place, and much faster."""
        answers = self._find(questions, contexts, self._rules(max_answer_tokens, abstain))
        return [found[0] if found else NO_ANSWER for found in answers]

    def top_answers(
        self,
        question: str,
        context: str,
        k: int = 5,
        *,
        overlap: bool = True,
        max_answer_tokens: int | None = None,
        abstain: bool = True,
    ) -> list[Answer]:
        """The `k` most probable spans, best first; fewer if the context has fewer.

        With `overlap=False` they are `k` different places. If the reader abstains, the empty
        answer comes first.
        """
        rules = self._rules(max_answer_tokens, abstain)
        return self._find([question], [context], rules, k, overlap)[0]

    def __call__(
        self,
        question: Any = None,
        context: Any = None,
        *,
        top_k: int = 1,
        overlap: bool = True,
        max_answer_len: int | None = None,
        handle_impossible_answer: bool = True,
        **without_effect: Any,
    ) -> Any:
        """Answers as Hugging Face's pipeline did: `{"score", "start", "end", "answer"}`.

        It takes a question and a context, lists of either, a dict with those two keys, or a list
        of such dicts. Lists give a list, and `top_k` above 1 gives a list for each pair.
        """
        request = Request.parse(question, context, without_effect)
        decoding.check_count("top_k", top_k)
        rules = self._rules(max_answer_len, handle_impossible_answer)
        answers = self._find(request.questions, request.contexts, rules, top_k, overlap)
        return request.reply(answers, top_k)

    def index(self, documents: Iterable[str]) -> Index:
        """Cuts texts into passages and indexes them once, for many calls of `search`."""
        return Index(texts("document", documents))

    def search(
        self,
        question: str,
        documents: Iterable[str] | Index,
        k: int = 5,
        *,
        passages: int = PASSAGES_READ,
        max_answer_tokens: int | None = None,
        abstain: bool = True,
    ) -> list[DocumentAnswer]:
        """Up to `k` answers from all of `documents`, best first. No two overlap.

        BM25 picks up to `passages` passages that share a word with the question, for the model to
        read. One on which the reader abstains gives no answer, so the list may be empty.
        """
        [answers] = self.search_each(
            [question],
            documents,
            k,
            passages=passages,
            max_answer_tokens=max_answer_tokens,
            abstain=abstain,
        )
        return answers

    def search_each(
        self,
        questions: Iterable[str],
        documents: Iterable[str] | Index,
        k: int = 5,
        *,
        passages: int = PASSAGES_READ,
        max_answer_tokens: int | None = None,
        abstain: bool = True,
    ) -> Iterator[list[DocumentAnswer]]:
        """What `search` returns for each question in turn, found in batches."""
        decoding.check_count("k", k)
        decoding.check_count("passages", passages)
        questions = texts("question", questions)
        for question in questions:
            decoding.check_characters(Example("", "", question, ""))
        index = documents if isinstance(documents, Index) else self.index(documents)
        hits = [index.best_passages(question, passages) for question in questions]
        asked = [question for question, own in zip(questions, hits) for _ in own]
        corpus = self._encode(asked, [hit.text for own in hits for hit in own])
        rules = self._rules(max_answer_tokens, abstain)
        return search_passages(self.model, corpus, hits, k, **rules)

    def _rules(self, max_answer_tokens: int | None = None, abstain: bool = True) -> dict[str, Any]:
        """The run's own arguments for the functions of `decoding`, with a caller's changes."""
        if max_answer_tokens is None:
            max_answer_tokens = self.max_answer_tokens
        threshold = self.no_answer_threshold if abstain else NEVER_ABSTAIN
        return {"max_answer_tokens": max_answer_tokens, "threshold": threshold}

    def _find(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        rules: dict[str, Any],
        top_k: int = 1,
        overlap: bool = True,
    ) -> list[list[Answer]]:
        corpus = self._encode(questions, contexts)
        return decoding.find_answers(self.model, corpus, top_k=top_k, overlap=overlap, **rules)

    def _encode(self, questions: Iterable[str], contexts: Iterable[str]) -> Corpus:
        questions, contexts = texts("question", questions), texts("context", contexts)
        if len(questions) != len(contexts):
            raise InputError(
                f"Expected one context for each question, got {len(contexts)} for "
                f"{len(questions)}. Repeat a context that several questions share."
            )
        examples = [Example("", "", *pair) for pair in zip(questions, contexts)]
        return encode(examples, self.vectors).to(self.device)


def load(
    run: str | os.PathLike[str] = SQUAD,
    *,
    model: Models = None,
    device: str | torch.device | None = None,
    weights: str = "best",
    quantize: bool = False,
) -> Reader:
    """Opens a run folder. No pickle is read and no name in it imported, so it cannot run code.

    Args:
        run: a folder that `iterqa train` or `iterqa ensemble` wrote. The default is the reader
            that comes with the package, whose word vectors are downloaded on first use.
        model: for a run of your own model, its class or "module:Class". An ensemble takes a list.
        device: "cpu", "cuda" or "cuda:N". The default is the GPU, if there is one.
        weights: "best" (the latest, if no epoch has been scored) or "latest".
        quantize: run the LSTMs in int8, which is faster and needs the CPU.
    """
    folder = RunFolder(run)
    blueprints = find_blueprints([folder], model)
    return open_reader(folder, blueprints, device, weights=weights, quantize=quantize)


def open_reader(
    folder: RunFolder,
    blueprints: Blueprints,
    device: str | torch.device | None,
    *,
    weights: str = "best",
    quantize: bool = False,
) -> Reader:
    """`load`, for a caller that has found the run's classes."""
    config = folder.read_config()
    target = pick_device("cpu" if quantize and device is None else device)
    if quantize and target.type != "cpu":
        raise InputError(f"A quantised reader runs on the CPU, got device {target}. Leave one out.")
    file = folder.weights_file(weights)
    vectors = folder.read_vectors()
    model = rebuild(folder, config, blueprints, vectors.matrix)
    load_weights(model, folder.read_tensors(file), folder.path / file)
    if quantize:
        quantize_layers(model)
    vectors = dataclasses.replace(vectors, spelt=bool(model.reads_spellings))
    reader = Reader(model, vectors, config, target)
    if vectors.no_answer:
        stored = {**config, **folder.read_record(file)}
        reader.no_answer_threshold = stored.get("no_answer_threshold", 0.0)
    return reader
