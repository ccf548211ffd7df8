"""Answer questions with the exported model in this folder.

    pip install numpy onnxruntime regex    # and tokenizers, if the folder has pieces.npy
    python answer.py "Where does Ada live?" "Ada lives in New York."

From Python, with this folder on the path: `Reader().answer(question, context)`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from iterqa_fast.answering.brackets import Brackets
from iterqa_fast.data.spelling import spell
from iterqa_fast.data.tokenizer import FOLDED, FORMAT_1, Tokens, WordIds, tokenize
from iterqa_fast.data.word_pieces import WordPieces


class Reader:
    """The model in `folder`, with its vocabulary and its rules."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.vocabulary = json.loads(Path(folder, "word_ids.json").read_bytes())
        self.rules = json.loads(Path(folder, "reader.json").read_bytes())
        self.pieces = None
        if self.rules.get("word_pieces"):
            self.pieces = WordPieces(list(self.vocabulary), np.load(Path(folder, "pieces.npy")))

    def answer(self, question: str, context: str) -> dict[str, Any]:
        """The best span's "score", "start", "end" and "answer", which is empty if there is none."""
        rule, longest = self.rules["tokenizer"], self.rules["max_answer_tokens"]
        tokens, asked = tokenize(context, rule), tokenize(question, rule)
        words, starts, ends = tokens
        if not words:
            return {"score": 0.0, "start": 0, "end": 0, "answer": ""}
        scores = self._log_probabilities(passage=(context, tokens), question=(question, asked))
        no_answer = scores[:, 0].sum()
        at_start, at_end = scores[:, -len(words) :]

        def score(span: tuple[int, int]) -> float:
            return float(at_start[span[0]] + at_end[span[1]])

        spans = ((i, i + int(at_end[i : i + longest].argmax())) for i in range(len(words)))
        best = max(spans, key=score)
        threshold = self.rules["no_answer_threshold"]
        if threshold is not None and score(best) - no_answer < threshold:
            return {"score": float(np.exp(no_answer)), "start": 0, "end": 0, "answer": ""}
        brackets = Brackets(context, np.array([starts, ends]).T, open_too=rule != FORMAT_1)
        first, last = brackets.mend(best, score, longest)
        start, end = starts[first], ends[last]
        probability = float(np.exp(score(best)))
        return {"score": probability, "start": start, "end": end, "answer": context[start:end]}

    def _log_probabilities(self, **texts: tuple[str, Tokens]) -> np.ndarray:
        """[2, M]: of the start and of the end at each token, the no-answer marker included."""
        rule = self.rules["tokenizer"]
        folds = rule == FOLDED and not self.pieces
        word_ids = WordIds(self.vocabulary, self.rules["first_unknown_id"], folds=folds)
        feed = {}
        for name, (text, tokens) in texts.items():
            ids, spans = [word_ids[w] for w in tokens.words], [*zip(tokens.starts, tokens.ends)]
            if name == "passage" and self.rules["no_answer_id"] is not None:
                ids, spans = [self.rules["no_answer_id"], *ids], [(0, 0), *spans]
            feed[f"{name}_ids"] = np.array([ids or [0]], dtype=np.int64)
            feed[f"{name}_lengths"] = np.array([len(ids)], dtype=np.int64)
            starts, ends = zip(*spans or [(0, 0)])
            feed[f"{name}_spellings"] = spell(text, starts, ends, rule)[None]
            if self.pieces:
                marker = self.pieces.rows[ids[: len(ids) - len(tokens.words)]]
                vectors = np.concatenate([marker, self.pieces.vectors(tokens.words)])
                feed[f"{name}_vectors"] = (vectors if ids else self.pieces.rows[:1])[None]
        wanted = {given.name: feed[given.name] for given in self.session.get_inputs()}
        logits = np.concatenate(self.session.run(None, wanted))
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python answer.py QUESTION CONTEXT")
    print(json.dumps(Reader().answer(*sys.argv[1:])))
