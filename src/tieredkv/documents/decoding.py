"""Bytes into text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from tieredkv.documents.reading import PART_LENGTH, Reading
from tieredkv.documents.streams import rejoined
from tieredkv.errors import InputError

_MARKS = {"\ufeff".encode(name): name for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
_UPPER_BYTE = re.compile(r"[\x03-\x06]")  # in UTF-16, of Greek, Cyrillic, Hebrew and Arabic
_FAULT = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8
# What `tail -c` and `head -c` leave of a character. 0xAB at the start is more likely «.
_CUT = re.compile(rb"\A(?!\xab)[\x80-\xbf]{1,3}|(?:[\xe0-\xf4]|[\xf0-\xf4][\x80-\xbf])[\x80-\xbf]\Z")
_SHARP_S = re.compile("[\u07c0-\u07ff]")  # what ß before a quotation mark is as UTF-8
_BINARY = "is binary, or text that needs --encoding, such as UTF-16 with no byte order mark"
_SAMPLE = 1 << 14  # bytes that settle a guess
_LONG_ASCII = re.compile(rb"(?<=[\0-\x7f]{20})[\0-\x7f]+(?=[\0-\x7f]{20})")
_FEW = 8  # bytes outside ASCII. With fewer, the detector would take "naïve" for Baltic and "£5" for Polish


def check_encoding(name: str | None) -> None:
    try:
        b"text".decode("utf-8" if name is None else name, "replace")  # also fails for codecs such as zip
    except (LookupError, ValueError):
        known = "utf-16-le, cp1251, shift_jis and gb18030"
        raise InputError(f"{name!r} is not a known text encoding; some are {known}") from None


def encoding_of(label: str) -> str | None:
    """The codec that a browser takes for a label. None also for UTF-8 and ASCII, which are often claimed falsely."""
    import webencodings

    encoding = None if "ascii" in label.lower() else webencodings.lookup(label)
    if encoding is None or encoding.name in ("utf-8", "replacement", "x-user-defined"):
        return None
    return "gb18030" if encoding.name == "gbk" else encoding.codec_info.name


def decode(file: IO[bytes], reading: Reading) -> Iterator[str]:
    """The text in stretches, with every line end as `\\n`.

    The encoding is that of the byte order mark, else that of `reading`, else UTF-8, else a guess.
    """
    head = file.read(_SAMPLE)
    mark = next(filter(head.startswith, _MARKS), b"")
    named = _MARKS.get(mark) or reading.encoding
    if named and (name := codecs.lookup(named).name) in ("utf-16", "utf-32"):
        named = f"{name}-le"
    errors, was_noted = "replace" if named else "surrogateescape", set()
    with io.TextIOWrapper(rejoined(head[len(mark) :], file), named or "utf-8", errors) as stream:
        texts = iter(lambda: stream.read(PART_LENGTH), "")
        stretches = ((text, named, "\ufffd" in text) for text in texts) if named else _unnamed(texts)
        for number, (text, encoding, has_faults) in enumerate(stretches):
            if not number:
                junk = text.count("\0") + (0 if named else len(_UPPER_BYTE.findall(text)))
                junk += 0 if named or encoding == "UTF-8" else text.count("\ufffd")
                if junk > max(1, len(text) // 100):
                    raise reading.refusal(_BINARY)
            if has_faults and encoding not in was_noted:
                how = f"is not UTF-8; reading it as {encoding}"
                if encoding in (named, "UTF-8"):
                    how = f"has bytes that are not {encoding}, which are read as U+FFFD"
                reading.note(f"{reading.name} {how} (--encoding names another encoding)")
                was_noted.add(encoding)
            yield text


def _unnamed(texts: Iterator[str]) -> Iterator[tuple[str, str, bool]]:
    """Each stretch, its encoding, and whether any byte so far was not UTF-8."""
    good = bad = cut = 0
    sample, guess, rest = b"", "", b""
    for text in texts:
        if text.isascii() and not rest:
            yield text, "UTF-8", False
            continue
        if not bad and _FAULT.search(text):  # the first may be in the last word, which is too little to go by
            text += next(texts, "")
        # Other encodings can be valid UTF-8 by chance, as ß“ is, so all that was read has a say.
        data = text.encode("utf-8", "surrogateescape")
        text, valid = data.decode("utf-8", "replace"), data.decode("utf-8", "ignore")
        good += len(valid) - len(valid.encode("ascii", "ignore"))
        bad += len(text) - len(valid)
        cut += sum(len(edge.decode("utf-8", "replace")) for edge in _CUT.findall(data) if good or edge[0] > 0xBF)
        if bad <= cut or bad - cut <= good - len(_SHARP_S.findall(valid)):
            yield text, "UTF-8", len(text) > len(valid)
            continue
        data, rest = rest + data, b""
        if len(sample) < _SAMPLE:
            sample += _LONG_ASCII.sub(b" ", data)[:_SAMPLE]
            guess = _guess(sample)
        decoder = codecs.getincrementaldecoder(encoding_of(guess) or "windows-1252")("replace")
        text, rest = decoder.decode(data), decoder.getstate()[0]
        yield text, guess, True
    if rest:
        yield "\ufffd", guess, True


def _guess(sample: bytes) -> str:
    """By the detector of browsers, which is told to expect a Western language where it has little to go by."""
    from turbohtml.detect import Detection, detect

    sample = sample.replace(b"<", b" ")  # it would believe a <meta> that a text quotes
    if len(sample) - len(sample.decode("ascii", "ignore")) < _FEW:
        found = detect(sample, Detection(tld="de"))
    else:  # the sample may end in half a character, which rules its encoding out
        found = max(detect(sample), detect(sample[:-1]), key=lambda match: match.confidence)
    return (found.encoding or "windows-1252").replace("windows", "Windows")
