import gzip
import os

import pytest

from iterqa_fast.data import documents, extraction
from iterqa_fast.data.documents import find_documents, read_document
from iterqa_fast.errors import InputError, LimitError
from tests.documents import PNG, docx, pdf

PAGE = """<!doctype html><html><head>{}<style>p {{ color: red }}</style></head>
<body><script>if (a < b) hide()</script><!-- a note --><h1>Where</h1>
<p>Ada lives in <b>Os</b>lo,
   near <a href="map.html">the café</a> &amp; a_b*c.<img src="a.png"><div>One<br>Two</div>After
<table><tr><td>Ada</td><td>36</td></tr><tr><td>Chen</td></tr></table></body></html>"""
PAGE_TEXT = (
    "Where\n\nAda lives in Oslo, near the café & a_b*c.\n\nOne\nTwo\n\nAfter\n\nAda\t36\n\nChen"
)


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_document(str(folder / name))[0]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.html", PAGE.format("").encode(), PAGE_TEXT),
        ("A.HTM", PAGE.format("").encode("utf-16"), PAGE_TEXT),
        ("old.html", PAGE.format('<meta charset="windows-1252">').encode("cp1252"), PAGE_TEXT),
        ("a.html.gz", gzip.compress(PAGE.format("").encode()), PAGE_TEXT),
        ("deep.html", b"<div>" * 5000 + b"Ada", "Ada"),
        ("a.pdf", pdf(["An ob-\nservatory."], ["Two"]), "An ob-\nservatory.\fTwo\f"),
        ("columns.pdf", pdf(["Ada lives\nin Oslo.", "Chen\nplays."]), None),
        ("a.docx", docx("Zoë &amp; &lt;Ada&gt;", "in\nOslo"), "Zoë & <Ada>\n\nin\nOslo"),
        ("export.txt", b"Ada lives\0", "Ada lives\0"),
        ("notes.v1", b" <b>Ada</b>\r\n", " <b>Ada</b>\r\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_document_gives_its_text(tmp_path, name, content, text):
    assert read(tmp_path, name, content) == (text or "Ada lives\nin Oslo.\nChen\nplays.\f")


WITHOUT_TEXT = {
    "a.png": (PNG, "is a picture"),
    "a.svg": (b"<svg/>", "is a picture"),
    "picture": (PNG, "not plain text"),
    "a.xlsx": (docx("Ada"), "not plain text"),
    "paper": (pdf(["Ada"]), "not plain text"),
    "scan.pdf": (pdf([]), "has no text"),
    "empty.html": (b"<script>Ada</script>", "has no text"),
    "empty.txt": (b"", "has no text"),
    "cut.pdf": (pdf(["Ada"])[:60], "is damaged"),
    "cut.docx": (docx("Ada")[:60], "is damaged"),
    "broken.docx": (docx("<"), "is damaged"),
}


@pytest.mark.parametrize("name", WITHOUT_TEXT)
def test_a_file_without_text_is_named(tmp_path, name):
    content, cause = WITHOUT_TEXT[name]
    with pytest.raises(InputError, match=f"{name} .*{cause}") as caught:
        read(tmp_path, name, content)
    assert not isinstance(caught.value, LimitError)


@pytest.mark.parametrize(
    ("module", "limit", "name", "content"),
    [
        (documents, "MAX_DOCUMENT_CHARACTERS", "a.txt", b"a" * 301),
        (documents, "MAX_DOCUMENT_CHARACTERS", "a.txt.gz", gzip.compress(b"a" * 9000)),
        (documents, "MAX_DOCUMENT_CHARACTERS", "a.pdf", pdf(*[["a" * 60]] * 5)),
        (documents, "MAX_FILE_BYTES", "a.pdf", b"not parsed" * 31),
        (extraction, "MAX_MARKUP_BYTES", "a.html", b"<p>" * 101),
        (extraction, "MAX_MARKUP_BYTES", "a.docx", docx("<not parsed>" * 30)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_document_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit, name, content):
    monkeypatch.setattr(module, limit, 300)
    with pytest.raises(LimitError, match=f"{name} .* 300"):
        read(tmp_path, name, content)


def test_a_folder_gives_each_of_its_visible_files_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("docs/b.txt", "docs/a/c.pdf", "docs/.git/d", "docs/.e", "docs/q.csv", "far/f"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    os.symlink("..", "docs/a/circle")
    os.symlink("../far", "docs/link")
    os.mkfifo("docs/pipe")
    found = find_documents(["docs", "./docs/b.txt", "docs/.e"], without=[tmp_path / "docs/q.csv"])
    assert found == ["docs/a/c.pdf", "docs/b.txt", "docs/link/f", "docs/.e"]
    with pytest.raises(InputError, match="dosc: cannot read it"):
        find_documents(["docs", "dosc"])
