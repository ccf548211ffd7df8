"""The code, the printed results, the signatures and the links of the documentation."""

import inspect
import re

import pytest
from typer.main import get_command

import iterqa_fast as iq
from iterqa_fast.cli import app
from tests.answering.test_manual import PAGES_WITH_FILES
from tests.commands import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(\n```text\n(?P<printed>.*?)^```$)?", re.MULTILINE | re.DOTALL
)
PUBLIC = [(package, name) for package in ("nn", "ops") for name in getattr(iq, package).__all__]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]
STANDALONE = [
    page
    for page in MANUAL
    if page.name not in PAGES_WITH_FILES and EXAMPLE.search(page.read_text(encoding="utf-8"))
]
KERNELS_SHOWN = {
    "README.md": ["lstm", "attention"],
    "accelerate.md": ["lstm", "gru", "int8_recurrence"],
    "cells.md": ["scan"],
    "layers.md": ["gru", "best_spans"],
    "migration.md": ["lstm", "attention", "match_lstm", "span_loss", "best_spans"],
    "models.md": ["lstm", "attention"],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", STANDALONE, ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_the_page_shows(page, capsys):
    text, namespace = page.read_text(encoding="utf-8"), {}
    with iq.ops.record_backends() as used:
        for example in EXAMPLE.finditer(text):
            lines_above = "\n" * text.count("\n", 0, example.start("code"))
            exec(compile(lines_above + example["code"], page, "exec"), namespace)
            assert capsys.readouterr().out == (example["printed"] or "")
    assert all("cpu" in used[op] for op in KERNELS_SHOWN.get(page.name, []))


@pytest.mark.parametrize(("package", "name"), PUBLIC)
def test_the_reference_has_every_public_name_and_parameter(package, name):
    text = (ROOT / "docs" / "layers.md").read_text(encoding="utf-8")
    assert re.search(rf"`iq\.{package}\.{name}\b", text)
    if name in ("LSTM", "GRU", "FallbackWarning"):  # their parameters are their base classes'
        return
    written = re.search(rf"`iq\.{package}\.{name}\((.*?)\)`", text)[1]
    for parameter in inspect.signature(getattr(getattr(iq, package), name)).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        star = "*" * (parameter.kind is parameter.VAR_POSITIONAL)
        in_signature = star + parameter.name + default in written.replace('"', "'").split(", ")
        assert in_signature or (written.endswith("...") and f"`{parameter.name}`" in text)


@pytest.mark.parametrize("command", get_command(app).commands.values(), ids=lambda c: c.name)
def test_the_manual_has_every_flag(command):
    text = "".join(page.read_text(encoding="utf-8") for page in MANUAL)
    written = set(re.findall(r"--[\w-]+", text))
    options = [option for option in command.params if option.param_type_name == "option"]
    assert f"iterqa {command.name}" in text
    assert [o.opts for o in options if written.isdisjoint(o.opts + o.secondary_opts)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_their_headings(page):
    def prose(path):
        return FENCED.sub("", path.read_text(encoding="utf-8"))

    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link)] == []
