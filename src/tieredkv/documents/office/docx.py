"""Rewrites what anydoc would drop or misread in a Word document."""

import re

from lxml import etree

from tieredkv.documents.office.source import CHUNK, PADDED, Element, Source, add_margins, attribute
from tieredkv.documents.office.symbols import RAISED, shown

_LEFT_OUT = ["del", "moveFrom", "pPrChange", "rPrChange", "rt", "sdtPr", "vMerge", "hMerge"]  # rt is furigana
_WRAPPERS = ["sdt", "sdtContent", "customXml", "ruby", "rubyBase"]
_PLAIN_SETTINGS = (
    rb"<w:rPr>(?:<w:(?!vertAlign|position|rStyle|del|moveFrom|rFonts[^<>]*(?:Symbol|dings))[^<>]*/>)*+</w:rPr>"
)
_PLAIN_RUNS = rb"(?:<w:r(?: [^<>]*)?>(?:<w:rPr/>)?<w:t(?: [^<>]*)?>[^<]*</w:t></w:r>){2,}"


def mend(source: Source) -> None:
    main = source.main("word/document.xml")
    related = source.related(main)
    by_kind = dict(related.values())
    source.members[main] = _with_fewer_runs(source.members.get(main, b""))
    document = source.xml(main)
    if (body := document.find("{*}body")) is None:
        raise source.reading.refusal("is broken: it has no body")
    w = body.tag.removesuffix("body")
    body.extend(document.findall(f"{w}body")[1:])  # some writers make several
    etree.strip_tags(body, f"{w}body")
    margins = [(kind, source.xml(name)) for kind, name in sorted(related.values()) if kind in ("header", "footer")]
    add_margins(body, margins)
    for chunk in body.iter(f"{w}altChunk"):
        source.chunks.append(source.members.get(related.get(attribute(chunk, "id"), ("", ""))[1], b""))
        chunk.tag = f"{w}p"
        etree.SubElement(etree.SubElement(chunk, f"{w}r"), f"{w}t").text = f"{CHUNK}{len(source.chunks) - 1}{CHUNK}"
    styles = {attribute(style, "styleId"): style for style in source.xml(by_kind.get("styles", "")).iter(f"{w}style")}
    numbering = _mended_numbering(source, by_kind.get("numbering", "word/numbering.xml"), w)
    notes = [by_kind[kind] for kind in ("footnotes", "endnotes") if kind in by_kind]
    for name, story in [(main, document), *((name, source.xml(name)) for name in notes)]:
        _mend_paragraphs(story, w)
        _mend_runs(story, w, styles)
        _join_lists(story, w, styles, numbering)
        source.store(name, story)


def _with_fewer_runs(xml: bytes) -> bytes:
    """Joins runs that differ only in their looks. Parsed, each would take 2 kB."""

    def joined(runs: re.Match[bytes]) -> bytes:
        return b'<w:r><w:t xml:space="preserve">%s</w:t></w:r>' % re.sub(rb"<[^<>]*>", b"", runs[0])

    return re.sub(_PLAIN_RUNS, joined, re.sub(_PLAIN_SETTINGS, b"", xml))


def _mended_numbering(source: Source, name: str, w: str) -> Element:
    numbering = source.xml(name)
    for level in numbering.iter(f"{w}lvl"):  # the first format counts, and anydoc takes none for a bullet
        etree.SubElement(level, f"{w}numFmt", {f"{w}val": "decimal"})
    for level in numbering.findall(f".//{w}lvl/{w}numFmt[@{w}val='decimalZero']/.."):
        place = f"%{int(attribute(level, 'ilvl') or 0) + 1}"
        for label in level.getparent().iter(f"{w}lvlText"):
            label.set(f"{w}val", attribute(label).replace(place, PADDED + place))
    source.store(name, numbering)
    return numbering


def _mend_paragraphs(story: Element, w: str) -> None:
    for forms in list(story.iter("{*}AlternateContent")):  # a text box is stored twice, and an emoji only as a fallback
        if (with_text := next((form for form in forms if form.find(".//{*}t") is not None), None)) is not None:
            forms[:], forms.tag = list(with_text), f"{w}sdt"
    for row in story.findall(f".//{w}trPr/{w}del/../.."):
        row.getparent().remove(row)
    cut = set()  # paragraphs that run on into the next
    for path in [f"rPr/{w}del", f"rPr/{w}moveFrom"]:
        cut.update(story.iterfind(f".//{w}pPr/{w}{path}/../../.."))
    for kind in ["drop", "margin"]:
        cut.update(story.iterfind(f".//{w}pPr/{w}framePr[@{w}dropCap='{kind}']/../.."))
    for run in story.iterfind(f".//{w}rubyBase/{w}r"):
        run.tag = f"{w}sdt"
    etree.strip_elements(story, *(w + tag for tag in _LEFT_OUT))
    etree.strip_tags(story, *(w + tag for tag in _WRAPPERS))
    for box in reversed(list(story.iter(f"{w}txbxContent"))):  # set after its paragraph, whose sentence it would cut
        if (paragraph := next(box.iterancestors(f"{w}p"), None)) is not None:
            paragraph.addnext(box)
            box.tag = f"{w}customXml"
    carried: list[Element] = []
    for paragraph in list(story.iter(f"{w}p")) if cut else []:
        if paragraph in cut and next(paragraph.itersiblings(f"{w}p", f"{w}tbl"), story).tag == f"{w}p":
            carried += [child for child in paragraph if child.tag != f"{w}pPr"]
            paragraph.getparent().remove(paragraph)
        elif carried:
            paragraph[:0], carried = carried, []


def _mend_runs(story: Element, w: str, styles: dict[str, Element]) -> None:
    for hyphen in story.iter(f"{w}noBreakHyphen"):
        hyphen.tag, hyphen.text = f"{w}t", "-"
    for tag in ("rFonts", "vertAlign", "position"):
        by_style = {name: own for name, style in styles.items() if (own := style.find(f"{w}rPr/{w}{tag}")) is not None}
        settings = {each.getparent(): by_style.get(each.get(f"{w}val")) for each in story.iter(f"{w}rStyle")}
        settings |= {each.getparent(): each for each in story.iter(w + tag)}
        for parent, setting in settings.items():
            if setting is not None:
                is_raised = re.match("superscript|[1-9]", setting.get(f"{w}val", ""))  # a position is in half points
                mark, font = RAISED * bool(is_raised), setting.get(f"{w}ascii", "")
                for text in parent.itersiblings(f"{w}t"):
                    text.text = mark + shown(text.text or "", font)
    for symbol in story.iter(f"{w}sym"):
        mark = RAISED * (attribute(symbol.find(f"../{w}rPr/{w}vertAlign")) == "superscript")
        character = chr(max(int(attribute(symbol, "char") or "FFFD", 16), 0x20))
        symbol.tag, symbol.text = f"{w}t", mark + shown(character, attribute(symbol, "font"))
    etree.strip_elements(story, f"{w}rPr", "{*}sty")  # most of the XML, and upright type in formulas


def _join_lists(story: Element, w: str, styles: dict[str, Element], numbering: Element) -> None:
    """Word counts on through all lists of one scheme, until one overrides it. anydoc counts each list apart."""
    lists = {attribute(each, "numId"): each for each in numbering.iter(f"{w}num")}
    counting: dict[str, str] = {}
    for settings in story.iter(f"{w}pPr") if lists else []:
        style = styles.get(attribute(settings.find(f"{w}pStyle")), settings)
        owners = [styles.get(attribute(style.find(f"{w}basedOn")), style), style, settings]
        found = {each.tag: attribute(each) for owner in owners for each in owner.iter(f"{w}numId", f"{w}ilvl")}
        if (list_id := found.get(f"{w}numId", "")) in lists:
            scheme = attribute(lists[list_id].find(f"{w}abstractNumId"))
            if scheme not in counting or lists[list_id].find(f"{w}lvlOverride") is not None:
                counting[scheme] = list_id
            settings.insert(0, place := etree.Element(f"{w}numPr"))
            for tag, value in (found | {f"{w}numId": counting[scheme]}).items():
                etree.SubElement(place, tag, {f"{w}val": value})
