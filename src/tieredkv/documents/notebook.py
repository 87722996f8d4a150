"""Jupyter notebooks, of versions 3 and 4."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tieredkv.documents import html
from tieredkv.documents.decoding import decode
from tieredkv.documents.markdown import fenced
from tieredkv.documents.reading import Part, Reading
from tieredkv.sizes import counted

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)  # the earlier states of a progress bar
_EMBEDDED = re.compile(r"data:[\w/+.-]{1,80}(?:;[\w=-]{1,40})?;base64,(?:\s?[\w+/=%]{16,})*[\w+/=%]*")
_PLACEHOLDER = re.compile(r"<[^\n]*(?:object|at 0x\w+|Axes|Figure[^\n]{0,80})>\s*|")
_PICTURE = re.compile(r"image/|png|jpeg|svg|application/(pdf|vnd\.(plotly|vega|bokeh))")


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    notebook = json.loads("".join(decode(file, reading)))
    if not isinstance(notebook, dict) or not notebook.keys() & {"cells", "worksheets"}:
        raise reading.refusal("is broken: it has no cells, as a notebook does")
    metadata, pictures = notebook.get("metadata", {}), 0
    language = metadata.get("language_info", {}).get("name") or metadata.get("kernelspec", {}).get("language", "")
    for cell in (cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]):
        source = _joined(cell.get("source") or cell.get("input"))
        if cell["cell_type"] == "heading":
            source = f"{'#' * min(cell.get('level', 1), 6)} {source}"
        blocks = [fenced(source, cell.get("language", language)) if cell["cell_type"] == "code" else source]
        pictures += len(cell.get("attachments") or ())
        for output in cell.get("outputs", []):
            blocks.append(_shown(output))
            pictures += any(map(_PICTURE.match, output.get("data", output)))
        text, embedded = _EMBEDDED.subn("", "".join(block.rstrip() + "\n\n" for block in blocks if block.strip()))
        pictures += embedded
        yield Part(text)
    if pictures:
        reading.note(f"{reading.name} has {counted(pictures, 'picture')}, left out")


def _shown(output: dict[str, Any]) -> str:
    forms = output.get("data", output)  # version 3 has them in the output itself, under shorter names
    if "ename" in output:
        text = _TERMINAL_CODE.sub("", "\n".join(output.get("traceback") or []))
        return fenced(text if output["evalue"] in text else f"{text}\n{output['ename']}: {output['evalue']}")
    text = _joined(forms.get("text/plain") or forms.get("text"))
    if markdown := forms.get("text/markdown"):
        return _joined(markdown)
    if _PLACEHOLDER.fullmatch(text):  # such as <IPython.core.display.HTML object>
        if markup := forms.get("text/html") or forms.get("html"):
            return html.markdown(_joined(markup))
        if "application/json" in forms:
            return fenced(json.dumps(forms["application/json"], ensure_ascii=False), "json")
        text = _joined(forms.get("text/latex") or forms.get("latex")) or text
    return fenced(_OVERWRITTEN.sub("", _TERMINAL_CODE.sub("", text)).replace("\r", ""))


def _joined(lines: str | list[str] | None) -> str:
    return "".join(lines or "").replace("\r\n", "\n")
