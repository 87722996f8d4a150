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
_SHIFTS = {b"\x1b$B": "iso2022_jp_ext", b"\x1b$)C": "iso2022_kr"}  # by which these leave ASCII
_UPPER_BYTE = re.compile(r"[\x03-\x06]")  # in UTF-16, of Greek, Cyrillic, Hebrew and Arabic
_FAULT = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8
# What `tail -c` and `head -c` leave of a character. 0xAB at the start is more likely «.
_CUT = re.compile(rb"\A(?!\xab)[\x80-\xbf]{1,3}|(?:[\xe0-\xf4]|[\xf0-\xf4][\x80-\xbf])[\x80-\xbf]\Z")
_SHARP_S = re.compile("[\u07c0-\u07ff]")  # what ß before a quotation mark is as UTF-8
_BINARY = "is binary, or text that needs --encoding, such as UTF-16 with no byte order mark"
_SAMPLE = 1 << 14  # bytes that settle a guess
_LONG_ASCII = re.compile(rb"(?<=[\0-\x7f]{20})[\0-\x7f]+(?=[\0-\x7f]{20})")
_MULTIBYTE = {"Shift_JIS", "EUC-JP", "EUC-KR", "GBK", "Big5"}
# The letters of Western languages. Left alone, the detector takes "naïve" for Baltic and "£5" for Polish.
_WESTERN = ("àâçéèêëîïôœùûü", "äåöüßé", "àáçèéíïñòóúü", "àáâãçéêíóôõú", "àèéìòù", "åæéø", "äéèëïöü")
# What other scripts, Polish and UTF-16 look like in Windows-1252.
_NOT_WESTERN = re.compile(
    r"(?i)([¡-ÿ])(?!\1)[¡-ÿ]{3}|[¡-ÿ]0\D0|[a-zà-ÿ][¡£¥¦¨¬¯±³¶¸¹¼¾¿]+[a-zà-ÿ]|[\x02-\x06\x0e-\x19\ufffd]"
)
_CONTROL = re.compile(rb"[\x02-\x06\x0e-\x19]")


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
    if not named and head.isascii():
        named = next((name for shift, name in _SHIFTS.items() if shift in head), None)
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
                how = f"has bytes that are not {encoding or 'UTF-8'}, which are read as U+FFFD"
                how = how if encoding in (named, "UTF-8", None) else f"is not UTF-8; reading it as {encoding}"
                reading.note(f"{reading.name} {how} (--encoding names another encoding)")
                was_noted.add(encoding)
            yield text


def _unnamed(texts: Iterator[str]) -> Iterator[tuple[str, str | None, bool]]:
    """Each stretch, its encoding or None if none fits, and whether any byte so far was not UTF-8."""
    good = bad = cut = 0
    sample, guess, rest = b"", None, b""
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
        if guess:
            decoder = codecs.getincrementaldecoder(encoding_of(guess) or guess)("replace")
            text, rest = decoder.decode(data), decoder.getstate()[0]
        yield text, guess, True
    if rest:
        yield "\ufffd", guess, True


def _guess(sample: bytes) -> str | None:
    """By the detector of browsers, with mends for short texts. None if its answer gives no likely text."""
    from turbohtml.detect import detect

    western = sample.decode("windows-1252", "replace")
    letters = {each for each in set(western.lower()) if each.isalpha() and each > "\xbf"}
    if letters <= set("áéíóöúüõû") and letters & set("áö") and re.search("õ(?!e)|û", western):
        return "Windows-1250"  # Hungarian, whose ő and ű these are
    oddities = len(_NOT_WESTERN.findall(western))
    if not oddities and any(map(letters.issubset, _WESTERN)):
        return "Windows-1252"
    sample = re.sub(rb"(?i)<meta", b"", sample)  # it would believe a declaration that a text quotes
    name, half = detect(sample).encoding, len(sample) // 2
    if name not in _MULTIBYTE and len(re.findall(rb"[\x80-\xff]{2}", sample)) > 40:  # one cut character rules these out
        halves = (sample[:half], sample[: half + 1], sample[half:], sample[half + 1 :])
        name = next((found for each in halves if (found := detect(each).encoding) in _MULTIBYTE), name)
    if name is None or len(_CONTROL.findall(sample)) > len(sample) // 100:
        return None
    is_unlikely = name == "windows-1252" and 10 * oddities > len(sample) - len(sample.decode("ascii", "ignore"))
    return None if is_unlikely else name.replace("windows", "Windows")
