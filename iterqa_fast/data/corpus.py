"""Examples as flat tensors, from which a batch is cut by indexing alone.

An id below `V` is a row of the word vectors. Each distinct unknown word has its own id from `V`
upwards, so that a model can still tell that two texts share it. With word pieces such a word has a
vector too, so a batch brings its tokens' vectors with it.

For a model that can abstain, token 0 of every passage is the marker, whose id is `V - 1`. It is not
stored: such a passage begins one position early, and `batch` writes the marker over what is there.
"""

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from iterqa_fast.data.batches import AnyBatch, Batch, SpeltBatch, VectorBatch
from iterqa_fast.data.examples import Example
from iterqa_fast.data.lexicon import Lexicon
from iterqa_fast.data.spelling import spell
from iterqa_fast.data.tokenizer import WordIds, tokenize
from iterqa_fast.data.vectors import WordVectors
from iterqa_fast.errors import InputError

Indices = Tensor | np.ndarray | Sequence[int]

# The columns of `Corpus.table`. Each text is an offset into `Corpus.ids` and a length.
_PASSAGE_OFFSET, _PASSAGE_LENGTH, _QUESTION_OFFSET, _QUESTION_LENGTH, _START, _END = range(6)


@dataclass(frozen=True, eq=False)
class Corpus:
    """Encoded examples. Selections and capped views share `ids` and `characters`.

    Attributes:
        examples: the E examples.
        ids: int32 `[T]`, the tokens of all questions and distinct passages, after one padding id.
        characters: int32 `[T,2]`, where each token starts and ends in its text. Stays on the host.
        table: int64 `[E,6]`: the passage's offset and length, the question's offset and length,
            and the first and last token of the gold span (-1 without one).
        known_words: V, the number of word vectors.
        tokenizer: the rule by which the texts were cut.
        no_answer: whether passages begin with the marker. Their lengths then count it, and it is
            the gold span of an unanswerable question.
        spellings: uint8 `[T,LETTERS]`, each token as it was written, if the vectors ask for that.
        new_words: the words whose ids are V and above, in that order.
        lexicon: the vectors of all the words here, if they come from word pieces.
    """

    examples: list[Example]
    ids: Tensor
    characters: np.ndarray
    table: Tensor
    known_words: int
    tokenizer: str
    no_answer: bool = False
    spellings: Tensor | None = None
    new_words: list[str] = field(default_factory=list)
    lexicon: Lexicon | None = None

    @classmethod
    def encode(cls, examples: Iterable[Example], vectors: WordVectors) -> "Corpus":
        """Tokenise whole texts. The gold span covers the first answer found in the passage."""
        examples = list(examples)
        store = _TokenStore(vectors)
        passages: dict[str, tuple[int, int]] = {}
        rows = []
        for example in examples:
            if example.context not in passages:
                passages[example.context] = store.add(example.context)
            passage = passages[example.context]
            question = store.add(example.question)
            rows.append((*passage, *question, *store.gold_span(example, *passage)))
        table = np.array(rows, dtype=np.int64).reshape(-1, 6)
        if vectors.no_answer:
            _make_room_for_marker(table, examples)
        ids = torch.from_numpy(np.array(store.ids, dtype=np.int32))
        new_words = list(store.word_ids.unknown)
        return cls(
            examples=examples,
            ids=ids,
            characters=np.stack([store.starts, store.ends], axis=1),
            table=torch.from_numpy(table),
            known_words=len(vectors.words),
            tokenizer=vectors.tokenizer,
            no_answer=vectors.no_answer,
            spellings=torch.from_numpy(store.spellings()) if vectors.keeps_spellings else None,
            new_words=new_words,
            lexicon=Lexicon.of(ids, new_words, vectors),
        )

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def _host_table(self) -> np.ndarray:
        return self.table.cpu().numpy()

    @property
    def passage_lengths(self) -> np.ndarray:
        """Tokens in each example's passage, `[E]`, on the host."""
        return self._host_table[:, _PASSAGE_LENGTH]

    @property
    def question_lengths(self) -> np.ndarray:
        """Tokens in each example's question, `[E]`, on the host."""
        return self._host_table[:, _QUESTION_LENGTH]

    def count_tokens(self) -> tuple[int, int]:
        """How many tokens the encoded file has, and how many of them are in the vocabulary."""
        tokens = self.ids[1:]
        return len(tokens), int((tokens < self.known_words).sum())

    @property
    def coverage(self) -> float:
        """The share of the encoded file's tokens that have a word vector."""
        tokens, known = self.count_tokens()
        covered = self.lexicon.count_with_vector(self.ids[1:]) if self.lexicon else known
        return covered / max(tokens, 1)

    def question_word_counts(self) -> Tensor:
        """How often each known word occurs in these examples' questions, `[V]`."""
        width = int(self.question_lengths.max(initial=0))
        at, _ = _padded(self.table[:, _QUESTION_OFFSET], self.table[:, _QUESTION_LENGTH], width)
        return self.ids[at[at > 0]].bincount(minlength=self.known_words)[: self.known_words]

    def fingerprint(self) -> str:
        """A digest of all that `batch` can return, to recognise the same data later."""
        digest = hashlib.sha256(self.ids.cpu().numpy().tobytes())
        digest.update(self._host_table.tobytes())
        if self.spellings is not None:
            digest.update(self.spellings.cpu().numpy().data)
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> "Corpus":
        """The same corpus, cutting its batches on `device`."""
        spellings = None if self.spellings is None else self.spellings.to(device)
        ids, table = self.ids.to(device), self.table.to(device)
        lexicon = self.lexicon.to(device) if self.lexicon else None
        moved = replace(self, ids=ids, table=table, spellings=spellings, lexicon=lexicon)
        moved.__dict__["_host_table"] = self._host_table
        return moved

    def select(self, indices: Indices) -> "Corpus":
        """The given examples, in that order."""
        chosen = torch.as_tensor(indices, dtype=torch.int64)
        examples = [self.examples[index] for index in chosen.tolist()]
        return replace(self, examples=examples, table=self.table[chosen.to(self.table.device)])

    @property
    def answer_lengths(self) -> np.ndarray:
        """Tokens in each example's gold span, `[E]`: 0 without one, or if it is the marker."""
        starts, ends = self._host_table[:, _START], self._host_table[:, _END]
        return np.where(starts >= self.no_answer, ends - starts + 1, 0)

    def for_training(self, max_passage: int = 300, max_question: int = 30) -> "Corpus":
        """Cap both texts' tokens, and keep the examples whose gold span lies within the cap."""
        width = min(max_passage + self.no_answer, len(self.ids))
        ends = self._host_table[:, _END]
        kept = self.select(np.flatnonzero((ends >= 0) & (ends < width)))
        kept.table[:, _PASSAGE_LENGTH].clamp_(max=width)
        kept.table[:, _QUESTION_LENGTH].clamp_(max=max_question)
        return kept

    def in_windows(self, max_passage: int = 300, max_question: int = 30) -> "Corpus":
        """`for_training`, on a window of each long passage that holds the question's answer.

        A hash of the question picks among the windows that do, so answers lie anywhere in theirs,
        and the choice depends on neither a seed nor the file's order.
        """
        table = self._host_table.copy()
        width = max_passage + self.no_answer
        for index in np.flatnonzero(self.passage_lengths > min(width, len(self.ids))):
            row, example = table[index], self.examples[index]
            least, most = 0, int(row[_PASSAGE_LENGTH]) - width
            if has_span := row[_START] >= self.no_answer:
                least = max(least, int(row[_END]) + 1 - width)
                most = min(most, int(row[_START]) - self.no_answer)
            if least <= most:
                shift = least + int.from_bytes(stable_hash(example.question)) % (most - least + 1)
                row[_PASSAGE_OFFSET] += shift
                row[_START:] -= shift * has_span
        moved = replace(self, table=torch.from_numpy(table).to(self.table.device))
        return moved.for_training(max_passage, max_question)

    def plus_mismatches(self, source: "Corpus", pairs: Sequence[tuple[int, int]]) -> "Corpus":
        """These examples, and an unanswerable one for each pair of a question and a passage.

        A pair has the index of an example in `source`, which shares `ids`, and of one here.
        """
        questions, passages = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        rows = source._host_table[questions]
        rows[:, :_QUESTION_OFFSET] = self._host_table[passages, :_QUESTION_OFFSET]
        rows[:, _START:] = 0
        examples = list(self.examples)
        for asked, other in ((source.examples[i], self.examples[j]) for i, j in pairs):
            name = f"{asked.id} in the passage of {other.id}"
            examples.append(Example(name, asked.title, asked.question, other.context, (), True))
        table = torch.cat([self.table, torch.from_numpy(rows).to(self.table.device)])
        return replace(self, examples=examples, table=table)

    def split(self, holdout: float) -> tuple["Corpus", "Corpus"]:
        """The examples to train on, and those of the held-out share of articles.

        All questions on one passage go the same way. Articles are ranked by a hash of their name,
        so the choice depends on neither a seed nor the file's order, and a smaller share is part
        of every larger one. A share above zero holds out at least one article.
        """
        if not 0 <= holdout < 1:
            raise InputError(f"holdout: expected a fraction from 0 to below 1, got {holdout}.")
        names = _article_names(self.examples)
        articles = sorted(set(names), key=stable_hash)
        if holdout and len(articles) < 2:
            raise InputError(
                f"holdout: expected at least two articles to split, got {len(articles)}. "
                "Train without a holdout, or remove the titles to split by passage."
            )
        count = min(max(round(holdout * len(articles)), 1), len(articles) - 1) if holdout else 0
        held_out = set(articles[:count])
        is_held = np.array([name in held_out for name in names], dtype=bool)
        return self.select(np.flatnonzero(~is_held)), self.select(np.flatnonzero(is_held))

    def batch(self, indices: Indices, widths: tuple[int, int] | None = None) -> AnyBatch:
        """The given examples, padded with id 0 to their longest texts (at least one token).

        With `widths`, the passage's and the question's, and with `indices` on the corpus's device,
        nothing waits for the host, so the call can be captured in a CUDA graph. A text longer than
        its width is cut there.
        """
        return self.with_vectors(self.cut(indices, widths))

    def with_vectors(self, batch: AnyBatch) -> AnyBatch:
        """What `cut` gave, with its tokens' vectors if the model cannot look them up."""
        if self.lexicon is None:
            return batch
        vectors = map(self.lexicon.look_up, (batch.passage_ids, batch.question_ids))
        return VectorBatch(*batch, *vectors)

    def cut(self, indices: Indices, widths: tuple[int, int] | None = None) -> AnyBatch:
        """`batch` without any vectors, which are too large to cut many steps ahead."""
        chosen = torch.as_tensor(indices, dtype=torch.int64)
        if widths is None:
            host = self._host_table[chosen.cpu().numpy()]
            widths = (
                int(host[:, _PASSAGE_LENGTH].max(initial=1)),
                int(host[:, _QUESTION_LENGTH].max(initial=1)),
            )
        columns = self.table[chosen.to(self.table.device)].T.contiguous()
        p_at, p_lengths = _padded(columns[_PASSAGE_OFFSET], columns[_PASSAGE_LENGTH], widths[0])
        q_at, q_lengths = _padded(columns[_QUESTION_OFFSET], columns[_QUESTION_LENGTH], widths[1])
        p_ids, q_ids = self.ids[p_at].long(), self.ids[q_at].long()
        if self.no_answer:
            p_ids[:, 0].fill_(self.known_words - 1)
        batch = Batch(p_ids, p_lengths, q_ids, q_lengths, columns[_START], columns[_END])
        if self.spellings is None:
            return batch
        if self.no_answer:
            p_at[:, 0].zero_()  # The marker has no letters, as padding has none.
        return SpeltBatch(*batch, *(embedding(at, self.spellings) for at in (p_at, q_at)))

    def passage_characters(self, index: int) -> np.ndarray:
        """`[M,2]`: where each token of example `index`'s passage, but the marker, stands."""
        offset, length = self._host_table[index, :_QUESTION_OFFSET]
        return self.characters[offset + self.no_answer : offset + length]

    def character_span(self, index: int, start: int, end: int) -> tuple[int, int]:
        """The slice of example `index`'s passage that tokens `start` to `end`, inclusive, cover.

        A span that is not in the passage, such as one that starts at the marker, gives `(0, 0)`.
        """
        row = self._host_table[index]
        if not self.no_answer <= start <= end < row[_PASSAGE_LENGTH]:
            return 0, 0
        offset = row[_PASSAGE_OFFSET]
        return int(self.characters[offset + start, 0]), int(self.characters[offset + end, 1])

    def span_text(self, index: int, start: int, end: int) -> str:
        """The original text of tokens `start` to `end`, inclusive, of example `index`'s passage."""
        first, last = self.character_span(index, start, end)
        return self.examples[index].context[first:last]


def _padded(offsets: Tensor, lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The positions of the texts' tokens `[B,width]`, with 0 as padding, and their lengths."""
    steps = torch.arange(width, device=offsets.device)
    return (offsets[:, None] + steps) * (steps < lengths[:, None]), lengths.clamp(max=width)


def _article_names(examples: Sequence[Example]) -> list[str]:
    """For each example, the first by alphabet of its passage's titles, or else that passage.

    Copies of a passage count as one, whatever their case and spacing.
    """
    keys = {text: "".join(text.lower().split()) for text in {e.context for e in examples}}
    ranked = sorted(examples, key=lambda e: (not e.title, e.title or e.context), reverse=True)
    names = {keys[example.context]: example.title or example.context for example in ranked}
    return [names[keys[example.context]] for example in examples]


def _make_room_for_marker(table: np.ndarray, examples: list[Example]) -> None:
    table[:, _PASSAGE_OFFSET] -= 1
    table[:, _PASSAGE_LENGTH] += 1
    table[table[:, _START] >= 0, _START:] += 1
    table[np.array([example.unanswerable for example in examples], dtype=bool), _START:] = 0


class _TokenStore:
    """The growing flat arrays. Position 0 holds the padding id."""

    def __init__(self, vectors: WordVectors) -> None:
        self.ids = array("i", [0])
        self.starts = array("i", [0])
        self.ends = array("i", [0])
        self.word_ids = WordIds(vectors.index, len(vectors.words), folds=vectors.folds)
        self._tokenizer = vectors.tokenizer
        self._texts = [""]
        self._counts = [1]

    def add(self, text: str) -> tuple[int, int]:
        """Append a text, and return its offset and length."""
        tokens = tokenize(text, self._tokenizer)
        self._texts.append(text)
        self._counts.append(len(tokens.words))
        offset = len(self.ids)
        self.ids.extend([self.word_ids[word] for word in tokens.words])
        self.starts.extend(tokens.starts)
        self.ends.extend(tokens.ends)
        return offset, len(tokens.words)

    def spellings(self) -> np.ndarray:
        sizes = np.array([len(text) for text in self._texts])
        shifts = np.repeat(sizes.cumsum() - sizes, self._counts)
        return spell(
            "".join(self._texts), shifts + self.starts, shifts + self.ends, self._tokenizer
        )

    def gold_span(self, example: Example, offset: int, length: int) -> tuple[int, int]:
        """The first and last passage token that the example's first usable answer touches."""
        for text, start in example.answers:
            first = bisect_right(self.ends, start, offset, offset + length)
            last = bisect_left(self.starts, start + len(text), offset, offset + length) - 1
            if start >= 0 and first <= last:
                return first - offset, last - offset
        return -1, -1


def stable_hash(text: str) -> bytes:
    """The same for the same text in every process, which `hash` is not."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
