"""The text of PDF, docx and HTML files, in pieces, with blank lines between paragraphs.

Each format has its own small library. The one that reads them all, markitdown, returns Markdown,
and runs a PDF's two columns together line by line once any of its pages looks like a table.
"""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator

from iterqa_fast.errors import LimitError

# Parsing takes about a hundred times this in memory.
MAX_MARKUP_BYTES = 20_000_000

_BLOCK = re.compile(
    r"p|div|h[1-6]|hr|li|[dou]l|d[dt]|table|tr|caption|pre|blockquote|title|body|main|section"
    r"|article|aside|nav|header|footer|figure|figcaption|address|form|fieldset|details|summary"
)
_SEPARATORS = {"br": "\n", "td": "\t", "th": "\t", "option": "\n", "button": " "}
_GAPS = ("", " ", "\t", "\n", "\n\n")


def from_pdf(content: bytes, path: str) -> Iterator[str]:
    """Each page, and a form feed after it."""
    import pypdfium2

    document = pypdfium2.PdfDocument(content)
    try:
        for page in document:
            text = page.get_textpage().get_text_bounded()
            page.close()
            # PDFium has this code for a hyphen at a line's end.
            yield text.replace("\r\n", "\n").replace("\x02", "-\n") + "\f"
    finally:
        document.close()


def from_docx(content: bytes, path: str) -> Iterator[str]:
    """By way of HTML, which keeps the line breaks and footnotes that mammoth's raw text drops."""
    import mammoth

    parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
    _check_markup(sum(p.file_size for p in parts if p.filename.endswith((".xml", ".rels"))), path)
    page = mammoth.convert_to_html(
        io.BytesIO(content), convert_image=lambda _: [], include_embedded_style_map=False
    )
    return _visible_text(page.value)


def from_html(content: bytes, path: str) -> Iterator[str]:
    """The page's text, without its tags, scripts, styles and comments."""
    _check_markup(len(content), path)
    return _visible_text(content)


def _check_markup(size: int, path: str) -> None:
    if size > MAX_MARKUP_BYTES:
        raise LimitError(
            f"{path} has {size:,} bytes of markup, and the limit is {MAX_MARKUP_BYTES:,}. Split it."
        )


def _visible_text(page: bytes | str) -> Iterator[str]:
    import bs4

    with warnings.catch_warnings(action="ignore"):  # They advise the programmer, not the user.
        soup = bs4.BeautifulSoup(page, "html.parser")
    gap = ""  # The widest separator since the last text. A tag separates where it opens and closes.
    started = False
    for node in soup.descendants:
        for tag in (node.previous_sibling, node):
            if isinstance(tag, bs4.Tag):
                own = "\n\n" if _BLOCK.fullmatch(tag.name) else _SEPARATORS.get(tag.name, "")
                gap = max(gap, own, key=_GAPS.index)
        if type(node) is bs4.NavigableString:  # Scripts, styles and comments are subclasses.
            if node[:1].isspace():
                gap = gap or " "
            if words := node.split():
                yield gap * started + " ".join(words)
                gap, started = " " * node[-1].isspace(), True
