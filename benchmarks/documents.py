"""Time and peak memory of reading each format at ten times a usual size, as ratios to those at the usual size.

The files are generated. Those in CONVERTED need LibreOffice to write them, and are left out without it.
"""

import argparse
import base64
import gzip
import io
import json
import random
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

# Runs in a new process for each file. The small file loads the libraries, so that their start is not timed.
PROBE = """
import json, resource, sys, time, psutil
from tieredkv.documents import conversion, find

def characters(path):
    return sum(len(part.text) for document in find(path) for part in document.parts())

def seconds():
    return sum(sum(process.cpu_times()[:4]) for process in (psutil.Process(), *psutil.Process().children()))

characters(sys.argv[1])
start, readings, end = seconds(), 0, time.monotonic() + float(sys.argv[3])
while not readings or time.monotonic() < end:
    count, readings = characters(sys.argv[2]), readings + 1
spent = (seconds() - start) / readings
conversion._worker.stop()
peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print(json.dumps([spent, peak / (2**20 if sys.platform == "darwin" else 2**10), count]))
"""
OOXML = "http://schemas.openxmlformats.org"
RELATIONS = f"{OOXML}/officeDocument/2006/relationships"
ODF = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "text", "table"))


def pages_of(count):
    """Each page is 8 paragraphs of 50 words."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucm", k=chance.randint(2, 9))) for _ in range(5000)]
    return [[" ".join(chance.choices(words, k=50)) for _ in range(8)] for _ in range(count)]


def each(template, items):
    return "".join(template.format(item, number=number) for number, item in enumerate(items, 1))


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name == "mimetype" else zipfile.ZIP_DEFLATED)
    return file.getvalue()


def ooxml(main, kind, content, part_kind="", parts=None):
    """`parts` maps the names of the slides or sheets to their XML."""
    parts, (folder, name) = parts or {}, main.split("/")

    def links(relation, targets):
        link = f'<Relationship Id="r{{number}}" Type="{RELATIONS}/{relation}" Target="{{}}"/>'
        return f'<Relationships xmlns="{OOXML}/package/2006/relationships">{each(link, targets)}</Relationships>'

    prefix = f"application/vnd.openxmlformats-officedocument.{kind.split('.')[0]}"
    types = f'<Override PartName="/{main}" ContentType="{prefix}.{kind.split(".")[1]}.main+xml"/>'
    types += each(f'<Override PartName="/{folder}/{{}}" ContentType="{prefix}.{part_kind}+xml"/>', parts)
    members = {"[Content_Types].xml": f'<Types xmlns="{OOXML}/package/2006/content-types">{types}</Types>'}
    members |= {"_rels/.rels": links("officeDocument", [main]), f"{folder}/_rels/{name}.rels": links(part_kind, parts)}
    return zipped(members | {main: content} | {f"{folder}/{name}": xml for name, xml in parts.items()})


def txt(pages):
    return "".join(each("{}\n\n", page) for page in pages).encode()


def html(pages):
    table = "<table><tr><th>a<th>b<tr><td>1<td>2</table>"
    return each(f"<h2>Page {{number}}</h2>{{}}{table}", (each("<p>{}</p>", page) for page in pages)).encode()


def epub(pages):
    chapters = {f"{start}.html": html(pages[start : start + 10]) for start in range(0, len(pages), 10)}
    items = each('<item id="c{number}" href="{}" media-type="application/xhtml+xml"/>', chapters)
    order = each('<itemref idref="c{number}"/>', chapters)
    index = f"<package><manifest>{items}</manifest><spine>{order}</spine></package>"
    container = '<container><rootfiles><rootfile full-path="book.opf"/></rootfiles></container>'
    return zipped({"META-INF/container.xml": container, "book.opf": index} | chapters)


def pdf(pages):
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode()]
    settings = "/MediaBox[0 0 595 842]/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for page in pages:
        words = " ".join(page).split()
        lines = each("({}) Tj 0 -14 Td ", (" ".join(words[start : start + 10]) for start in range(0, len(words), 10)))
        stream = zlib.compress(f"BT /F 11 Tf 50 780 Td {lines}ET".encode())
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {len(objects) + 2} 0 R{settings}>>".encode())
        objects.append(b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream))
    data, index = bytearray(b"%PDF-1.4\n"), f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    return data + f"{index}trailer<</Root 1 0 R/Size {len(objects) + 1}>>\nstartxref\n{len(data)}\n%%EOF".encode()


def docx(pages):
    body = "".join(each("<w:p><w:r><w:t>{}</w:t></w:r></w:p>", page) for page in pages)
    content = f'<w:document xmlns:w="{OOXML}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    return ooxml("word/document.xml", "wordprocessingml.document", content)


def pptx(pages):
    names = f'xmlns:p="{OOXML}/presentationml/2006/main" xmlns:a="{OOXML}/drawingml/2006/main" xmlns:r="{RELATIONS}"'
    slide = f"<p:sld {names}><p:cSld><p:spTree><p:sp><p:txBody>{{}}</p:txBody></p:sp></p:spTree></p:cSld></p:sld>"
    texts = (each("<a:p><a:r><a:t>{}</a:t></a:r></a:p>", page) for page in pages)
    slides = {f"slides/slide{number}.xml": slide.format(text) for number, text in enumerate(texts, 1)}
    order = each('<p:sldId id="100{number}" r:id="r{number}"/>', slides)
    content = f"<p:presentation {names}><p:sldIdLst>{order}</p:sldIdLst></p:presentation>"
    return ooxml("ppt/presentation.xml", "presentationml.presentation", content, "slide", slides)


def xlsx(pages):
    names = f'xmlns="{OOXML}/spreadsheetml/2006/main" xmlns:r="{RELATIONS}"'
    words = " ".join(map(" ".join, pages)).split()
    rows = (each('<c t="inlineStr"><is><t>{}</t></is></c>', words[at : at + 10]) for at in range(0, len(words), 10))
    sheet = f"<worksheet {names}><sheetData>{each('<row>{}</row>', rows)}</sheetData></worksheet>"
    content = f'<workbook {names}><sheets><sheet name="Words" sheetId="1" r:id="r1"/></sheets></workbook>'
    return ooxml("xl/workbook.xml", "spreadsheetml.sheet", content, "worksheet", {"worksheets/sheet1.xml": sheet})


def odt(pages):
    text = "".join(each("<text:p>{}</text:p>", page) for page in pages)
    body = f"<office:body><office:text>{text}</office:text></office:body>"
    content = f"<office:document-content {ODF}>{body}</office:document-content>"
    return zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})


def rtf(pages):
    return b"{\\rtf1 " + txt(pages).replace(b"\n\n", b"\\par ") + b"}"


def eml(pages):
    head = b"From: a@example.org\nSubject: Words\nMIME-Version: 1.0\nContent-Transfer-Encoding: base64\n\n"
    return head + base64.encodebytes(txt(pages))


def mbox(pages):
    return b"".join(b"From a@example.org Mon Jan  1 00:00:00 2024\n" + eml([page]) + b"\n" for page in pages)


def ipynb(pages):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": [text]} for page in pages for text in page]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}).encode()


MAKERS = {make.__name__: make for make in (txt, html, epub, pdf, docx, pptx, xlsx, odt, rtf, eml, mbox, ipynb)}
MAKERS["txt.gz"] = lambda pages: gzip.compress(txt(pages))
CONVERTED = {"doc": "docx", "ppt": "pptx", "xls": "xlsx", "odp": "pptx", "ods": "xlsx"}


def write(folder, suffix, pages):
    path = Path(folder, f"{pages}.{suffix}")
    if suffix in CONVERTED:
        command = ["soffice", f"-env:UserInstallation={Path(folder, 'profile').as_uri()}", "--convert-to", suffix]
        subprocess.run([*command, write(folder, CONVERTED[suffix], pages)], cwd=folder, capture_output=True, check=True)
    else:
        path.write_bytes(MAKERS[suffix](pages_of(pages)))
    return path


def measure(small, path, seconds):
    """Processor seconds of one reading, peak MiB, and characters. The worker's time and memory are included."""
    # A process's peak starts from its parent's, so a small one stands between this one and the probe.
    between = [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
    return json.loads(subprocess.check_output([*between, sys.executable, "-c", PROBE, small, path, str(seconds)]))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    formats = [*MAKERS, *CONVERTED] if shutil.which("soffice") else list(MAKERS)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--pages", type=int, default=100, help="the usual size, in pages of 400 words")
    parser.add_argument("--seconds", type=float, default=1, help="a file is read again and again for so long")
    args = parser.parse_args(arguments)

    print("| format | CPU seconds, usual and tenfold | ratio | peak MiB | ratio |\n| --- | --- | --- | --- | --- |")
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        for suffix in args.formats:
            small, *paths = (write(folder, suffix, pages) for pages in (1, args.pages, 10 * args.pages))
            times, peaks, lengths = zip(*(measure(small, path, args.seconds) for path in paths), strict=True)
            if lengths[1] < 9 * lengths[0]:
                raise SystemExit(f"the larger .{suffix} was not read whole")
            cells = [f"{a:{form}} and {b:{form}} | {b / a:.1f}" for (a, b), form in [(times, ".3f"), (peaks, ",.0f")]]
            print(f"| {suffix} | {' | '.join(cells)} |", flush=True)
            worst = max(worst, times[1] / times[0], peaks[1] / peaks[0])
    print(f"largest ratio: {worst:.1f} (linear growth gives 10; above 15 fails)")
    return worst <= 15


if __name__ == "__main__":
    sys.exit(not main())
