"""Small PDF, Word and EPUB files, and the text that is read from them."""

import io
import zipfile
import zlib

from tieredkv.documents import find

OOXML = "http://schemas.openxmlformats.org"
LINK = f"{OOXML}/officeDocument/2006/relationships"
W = f'xmlns:w="{OOXML}/wordprocessingml/2006/main" xmlns:m="{OOXML}/officeDocument/2006/math" xmlns:r="{LINK}"'
W += f' xmlns:mc="{OOXML}/markup-compatibility/2006" xmlns:a="{OOXML}/drawingml/2006/main"'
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


def links(*targets):
    """Each is a kind and a member, whose name is also the link's id."""
    each = "".join(f'<Relationship Id="{name}" Type="{LINK}/{kind}" Target="{name}"/>' for kind, name in targets)
    return f'<Relationships xmlns="{OOXML}/package/2006/relationships">{each}</Relationships>'


def docx(body, files=None, **related):
    """`related` holds the XML inside further members, such as `header1` and `styles`. `files` holds whole ones."""
    parts, files = {"document": f"<w:body>{body}</w:body>", **related}, files or {}
    members = {f"word/{name}.xml": f"<w:{name} {W}>{xml}</w:{name}>" for name, xml in parts.items()}
    targets = [(name.rstrip("12"), f"{name}.xml") for name in related] + [("other", name) for name in files]
    members |= {f"word/{name}": content for name, content in files.items()}
    members["_rels/.rels"] = links(("officeDocument", "word/document.xml"))
    return zipped(members | {"word/_rels/document.xml.rels": links(*targets)})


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


def pdf(*pages, form=b"", settings="", catalog=""):
    """Each page is its text, or its drawing commands as bytes, in which `/X Do` draws `form`.

    The font `/F` takes UTF-16, `/G` is the same with no Unicode map, and `/H` is Helvetica.
    """
    font = "/Subtype/Type0/Encoding/Identity-H/DescendantFonts[<</Subtype/CIDFontType2/DW 500>>]"
    fonts = f"/F<<{font}/ToUnicode {4 + 2 * len(pages)} 0 R>>/G<<{font}>>/H<</Subtype/Type1/BaseFont/Helvetica>>"
    resources = f"/Resources<</Font<<{fonts}>>/XObject<</X 3 0 R>>>>"
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>".encode(),
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode(),
    ]
    objects.append(_stream(form, f"/Subtype/Form{resources}"))
    for page in pages:
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {len(objects) + 2} 0 R{resources}{settings}>>".encode())
        objects.append(_stream(page if isinstance(page, bytes) else _commands(page)))
    ranges = "".join(f"1 beginbfrange <{n:02x}00> <{n:02x}ff> <{n:02x}00> endbfrange\n" for n in range(256))
    objects.append(_stream(ranges.encode()))
    data, index = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    return data + f"{index}trailer<</Root 1 0 R/Size {len(objects) + 1}>>\nstartxref\n{len(data)}\n%%EOF".encode()
