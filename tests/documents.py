"""The smallest PDF and docx files that hold a given text."""

import io
import zipfile

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def pdf(*pages):
    """Each page is a list of columns, and each column a text of several lines."""
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["/Type /Catalog /Pages 2 0 R", f"/Type /Pages /Kids [{kids}] /Count {len(pages)}"]
    objects = [f"<< {entries} >>" for entries in objects]
    for columns in pages:
        drawing = ""
        for number, column in enumerate(columns):
            lines = " ".join(f"({line}) '" for line in column.split("\n"))
            drawing += f"BT /F 10 Tf 12 TL {50 + 250 * number} 750 Td {lines} ET\n"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources {font} "
            f"/Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF"
    return (body + table + trailer).encode("ascii")


def docx(*paragraphs):
    """A line break in a paragraph becomes Word's own."""
    body = "".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in paragraphs)
    body = body.replace("\n", "</w:t><w:br/><w:t>")
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>',
        )
    return content.getvalue()
