"""Small PDF, Word and EPUB files, and the text that is read from them."""

import io
import zipfile
import zlib

from tieredkv.documents import find

W = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:m="math" xmlns:mc="compatibility"'
CONTAINER = '<container><rootfiles><rootfile full-path="book/content.opf"/></rootfiles></container>'


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read(path, **options):
    """The text, and the notes."""
    notes = []
    documents = find(path, note=notes.append, **options)
    return "".join(part.text for document in documents for part in document.parts()), notes


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(content, settings=""):
    return f"<w:p><w:pPr>{settings}</w:pPr>{content if content.startswith('<') else run(content)}</w:p>"


def docx(body, **related):
    """`related` holds further members, such as `header1` and `styles`."""
    links = "".join(f'<Relationship Type="kinds/{name.rstrip("12")}" Target="{name}.xml"/>' for name in related)
    members = {f"word/{name}.xml": f"<w:root {W}>{xml}</w:root>" for name, xml in {"document": body, **related}.items()}
    return zipped(members | {"word/_rels/document.xml.rels": f"<Relationships>{links}</Relationships>"})


def epub(chapters, spine, more=None):
    items = "".join(f'<item id="{name}" href="{name.replace(" ", "%20")}"/>' for name in sorted({*chapters, *spine}))
    order = "".join(f'<itemref idref="{name}"/>' for name in spine)
    index = f"<package><manifest>{items}</manifest><spine>{order}</spine></package>"
    members = {f"book/{name}": markup for name, markup in chapters.items()}
    return zipped({"META-INF/container.xml": CONTAINER, "book/content.opf": index, **members, **(more or {})})


def _stream(data, settings=""):
    packed = zlib.compress(data)
    return f"<</Filter/FlateDecode/Length {len(packed)}{settings}>>stream\n".encode() + packed + b"\nendstream"


def _commands(text):
    lines = "".join(f"<{line.encode('utf-16-be').hex()}> Tj 0 -14 Td " for line in text.splitlines())
    return f"BT /F 12 Tf 50 700 Td {lines}ET".encode()


def pdf(*pages, form=b"", settings=""):
    """Each page is its text, or its drawing commands as bytes, in which `/X Do` draws `form`."""
    font = "<</Subtype/Type0/Encoding/Identity-H/DescendantFonts[<</Subtype/CIDFontType2/DW 500>>]>>"
    resources = f"/Resources<</Font<</F {font}>>/XObject<</X 3 0 R>>>>"
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode()]
    objects.append(_stream(form, f"/Subtype/Form{resources}"))
    for page in pages:
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {len(objects) + 2} 0 R{resources}{settings}>>".encode())
        objects.append(_stream(page if isinstance(page, bytes) else _commands(page)))
    data, index = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    return data + f"{index}trailer<</Root 1 0 R/Size {len(objects) + 1}>>\nstartxref\n{len(data)}\n%%EOF".encode()
