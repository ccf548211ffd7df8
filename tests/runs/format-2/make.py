"""Writes this folder's files. It must run under commit c8b22af, a release that wrote format 2.

The text is synthetic. It has what later releases treat differently: a ligature, accents, Korean, a
word broken across lines and, in the training file, answers without offsets that occur twice or only
inside a word. The model reads spellings and matches, and can abstain.

- `run` is what that commit left after seven steps of `ARGUMENTS`.
- `answers.json` holds that commit's best spans from `run` to the questions in `dev.jsonl`.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import iterqa_fast as iq
from iterqa_fast.data import tokenize

ARGUMENTS = (
    "--train train.jsonl --dev dev.jsonl --vectors vectors.txt --model iterative-max --no-answer "
    "--hidden-size 2 --rounds 1 --option characters=2 --option tuned_words=2 --batch-size 4 "
    "--epochs 2 --holdout 0.25 --max-passage-tokens 20 --max-steps 7 --device cpu --out run"
)
# Words without a vector, whose plain forms have one.
UNKNOWN = {"\ufb01lter", "café", "부산에서"}


def rows(names, offsets):
    for price, name in enumerate(names, start=20):
        context = f"A small \ufb01lter weighs {price} kg. A large filter costs {price} euros. "
        context += f"{name} left the café by the ob-\nservatory, 부산에서 to Northern İzmir."
        asked = {
            "What does a large filter cost?": str(price),
            "Who left the cafe?": name,
            "Is the observatory in 부산?": "No",
        }
        for number, (question, text) in enumerate(asked.items()):
            answer = {"text": text, "answer_start": context.rindex(text) if offsets else None}
            row = {"id": f"{name}-{number}", "title": name, "context": context}
            yield row | {"question": question, "answers": [answer]}


if __name__ == "__main__":
    parts = {"train": "Ada Boris Chen Dara Emil Farah Goran Hana", "dev": "Ivan Zoë"}
    questions = {part: list(rows(names.split(), part == "dev")) for part, names in parts.items()}
    for part, content in questions.items():
        Path(f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    text = " ".join(row["context"] + row["question"] for row in questions["train"])
    generator = random.Random(0)
    with open("vectors.txt", "w", encoding="utf-8") as file:
        for word in sorted(set(tokenize(text).words) - UNKNOWN):
            print(word, *(f"{generator.gauss(0, 1):.2f}" for _ in range(4)), file=file)

    subprocess.run([sys.executable, "-m", "iterqa_fast", "train", *ARGUMENTS.split()], check=True)
    reader = iq.load("run", device="cpu")
    answers = {
        row["id"]: vars(reader.answer(row["question"], row["context"], abstain=False))
        for row in questions["dev"]
    }
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
