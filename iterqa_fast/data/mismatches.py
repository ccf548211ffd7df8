"""Make unanswerable questions for a file with too few, by asking them of the wrong passage."""

import math
from collections import defaultdict

from iterqa_fast.data.corpus import Corpus, stable_hash
from iterqa_fast.data.examples import Example

# One question in two gets a wrong passage, so that a third of all are unanswerable, as in
# SQuAD 2.0's training set.
_ONE_IN = 2
_MOST_TRIES = 20


def with_unanswerable(corpus: Corpus, spare: Corpus | None = None) -> Corpus:
    """`corpus`, with as many more unanswerable questions as it lacks of their share.

    Each is asked of one of `corpus`'s own passages, so none crosses from training to the holdout.
    The questions are its own too, or those of `spare`, which shares its tokens, if none will do.
    """
    examples = corpus.examples
    unanswerable = sum(example.unanswerable for example in examples)
    wanted = math.ceil(sum(bool(example.answers) for example in examples) / _ONE_IN) - unanswerable
    if wanted <= 0:
        return corpus
    pairs = _pairs(corpus.examples, corpus.examples, wanted)
    if pairs or unanswerable or spare is None:
        return corpus.plus_mismatches(corpus, pairs)
    return corpus.plus_mismatches(spare, _pairs(spare.examples, corpus.examples, wanted))


def _pairs(asked: list[Example], offered: list[Example], wanted: int) -> list[tuple[int, int]]:
    """Up to `wanted` pairs of a question in `asked` and a passage in `offered` without its answer.

    The question's own article comes first, since it is the hardest to tell from the right passage.
    """
    passages = {(example.title, example.context): index for index, example in enumerate(offered)}
    everywhere = list(passages.values())
    by_title = defaultdict(list)
    for (title, _), index in passages.items():
        by_title[title].append(index)

    pairs = []
    answered = [index for index, example in enumerate(asked) if example.answers][::_ONE_IN]
    count = min(wanted, len(answered))
    for index in (answered[step * len(answered) // count] for step in range(count)):
        for candidates in (by_title[asked[index].title], everywhere):
            if (other := _wrong_passage(asked[index], candidates, offered)) is not None:
                pairs.append((index, other))
                break
    return pairs


def _wrong_passage(asked: Example, candidates: list[int], offered: list[Example]) -> int | None:
    first = int.from_bytes(stable_hash(asked.id + asked.question))
    for step in range(min(len(candidates), _MOST_TRIES)):
        index = candidates[(first + step) % len(candidates)]
        context = offered[index].context
        if context != asked.context and not any(text in context for text, _ in asked.answers):
            return index
    return None
