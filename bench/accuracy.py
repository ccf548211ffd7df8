"""Copies what finished runs wrote of their scores into bench/results/accuracy.json.

python -m bench.accuracy runs/iterative runs/bidaf
"""

import argparse
import json
from pathlib import Path

FILE = Path(__file__).parent / "results" / "accuracy.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, nargs="+", help="run folders, one for each model")
    figures = json.loads(FILE.read_bytes()) if FILE.exists() else {}
    for run in parser.parse_args().runs:
        summary = json.loads((run / "summary.json").read_bytes())
        figures[summary.pop("model")] = summary
    FILE.parent.mkdir(exist_ok=True)
    FILE.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
