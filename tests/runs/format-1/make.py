"""Writes this folder's files. It must run under commit e1f4485, the last to write format 1.

The text is synthetic. It has what later formats treat differently: answers given as plain strings
that first occur inside another word, sums such as $2.75bn, and answers past the cap on tokens.

- `run` is what that commit left after three steps of `ARGUMENTS`.
- `answers.json` holds that commit's answers from `run` to the questions in `dev.jsonl`.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import iterqa_fast as iq
from iterqa_fast.data import tokenize

ARGUMENTS = (
    "--train train.jsonl --dev dev.jsonl --vectors vectors.txt --hidden-size 2 --rounds 1 "
    "--batch-size 4 --epochs 2 --holdout 0.25 --max-passage-tokens 20 --max-steps 3"
)


def rows(names):
    for sons, name in enumerate(names, start=1):
        context = f"In 191{sons} {name} had {sons} sons. The firm paid $2.75bn to {name}. "
        context += f"Much later, and far from home, {name} moved to Oslo."
        asked = {"How many sons?": str(sons), "Who was paid?": name, "Where to?": "Oslo"}
        for number, (question, answer) in enumerate(asked.items()):
            row = {"id": f"{name}-{number}", "title": name, "context": context}
            yield row | {"question": question, "answers": [answer]}


def train(arguments):
    command = [sys.executable, "-m", "iterqa_fast", "train", "--device", "cpu", *arguments.split()]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    parts = {"train": "Ada Boris Chen Dara Emil Farah Goran Hana", "dev": "Ivan Jun"}
    questions = {part: list(rows(names.split())) for part, names in parts.items()}
    for part, content in questions.items():
        Path(f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    text = " ".join(row["context"] + row["question"] for row in questions["train"])
    generator = random.Random(0)
    with open("vectors.txt", "w") as file:
        for word in sorted(set(tokenize(text).words)):
            print(word, *(f"{generator.gauss(0, 1):.2f}" for _ in range(4)), file=file)

    train(f"{ARGUMENTS} --out run")
    reader = iq.load("run", device="cpu")
    answers = {r["id"]: vars(reader.answer(r["question"], r["context"])) for r in questions["dev"]}
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
