"""One HTML page and its pictures. Every text is escaped on its way in."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from iterqa_fast.analysis.style import png
from iterqa_fast.console import printable
from iterqa_fast.data.files import FilePath
from iterqa_fast.runs import outputs
from iterqa_fast.runs.builtin import require_outside_package

_PAGE = "index.html"
_NUMBERS = "analysis.json"
_OWN_NAME = re.compile(
    r"index\.html|analysis\.json|(f1-by-type|training-curves|lengths)\.png"
    r"|run\d+-(probabilities|attention\d+|gradient-norms)\.png"
)
_SIGNATURE = '<!doctype html>\n<meta name="generator" content="iterqa analyze">\n'
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>iterqa analysis</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 82rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
p, blockquote { max-width: 60rem; overflow-wrap: anywhere }
blockquote { margin-left: 0; padding-left: 1rem; border-left: 3px solid #ccc }
img { max-width: 100%; vertical-align: top; margin: 0.5rem 0 }
table { display: inline-table; vertical-align: top; border-spacing: 0; margin: 0 3rem 1rem 0 }
th, td { padding: 0.15rem 0.8rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
</style>
"""


def _is_of_an_analysis(path: Path) -> bool:
    page = path.with_name(_PAGE)
    return page.is_file() and page.read_bytes().startswith(_SIGNATURE.encode())


_ANALYSIS = outputs.Kind("an earlier analysis", _is_of_an_analysis)


class Page:
    """Collects the page and its pictures in memory, so that a failure changes no file."""

    def __init__(self, folder: Path, inputs: Sequence[FilePath] = ()) -> None:
        """Refuses at once a folder that cannot be made, or where it would replace other work."""
        self.folder = folder
        self._inputs = inputs
        self._parts: list[str] = []
        self._pictures: dict[str, bytes] = {}
        require_outside_package(folder)
        with outputs.explaining(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._earlier = [path for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name)]
        for path in self._earlier:
            outputs.check_output(path, _ANALYSIS, inputs)

    def add(self, tag: str, text: str) -> None:
        """Append an element, such as a heading or a paragraph, that holds `text`."""
        self._parts.append(_element(tag, text))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = ["".join(_element("th", cell) for cell in header)]
        lines += ["".join(_element("td", cell) for cell in row) for row in rows]
        self._parts += ["<table>", *(f"<tr>{line}</tr>" for line in lines), "</table>"]

    def picture(self, stem: str, figure: Figure, description: str) -> None:
        """Show `figure` from the file `stem`.png. `stem` never comes from a user's text."""
        assert _OWN_NAME.fullmatch(f"{stem}.png"), "a later analysis would not remove it"
        self._pictures[f"{stem}.png"] = png(figure)
        self._parts.append(f'<img src="{stem}.png" alt="{html.escape(printable(description))}">')

    def save(self, numbers: dict[str, Any]) -> Path:
        """Replace any earlier analysis with this one and `numbers`, and return the page's path."""
        # The page comes first, because it is what marks the others as an analysis's own.
        files = {
            _PAGE: (_SIGNATURE + _HEAD + "\n".join(self._parts) + "\n").encode(),
            _NUMBERS: (json.dumps(numbers, indent=1) + "\n").encode(),
            **self._pictures,
        }
        for name, content in files.items():
            outputs.write_output(self.folder / name, content, _ANALYSIS, self._inputs)
        for path in self._earlier:
            if path.name not in files:
                outputs.remove_output(path, _ANALYSIS, self._inputs)
        return self.folder / _PAGE


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
