"""Plain text, which takes in Markdown, code and JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO

from tieredkv.documents.decoding import decode
from tieredkv.documents.reading import Part, Reading

_JSON_SUFFIX = re.compile(r"\.(\w*json|json(l|ld|c|5|lines)|har|arb|avsc|webmanifest)")
_HIGH, _LOW = "u[dD][89abAB][0-9a-fA-F]{2}", "u[dD][c-fC-F][0-9a-fA-F]{2}"  # the halves of a pair, as for an emoji
_BEGUN = r"(?:u[0-9a-fA-F]{0,3})?"
_ESCAPE = re.compile(rf"(\\(?:\\|{_HIGH}\\{_LOW}|{_HIGH}(?:\\{_BEGUN})?\Z|u[0-9a-fA-F]{{4}}|{_BEGUN}\Z))")
_STAYS_ESCAPED = re.compile(r'[\0-\x1f"\\\x7f-\x9f\u2028\u2029\ud800-\udfff]')


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    texts = decode(file, reading)
    return map(Part, _unescaped(texts) if _JSON_SUFFIX.fullmatch(reading.suffix) else texts)


def _unescaped(texts: Iterable[str]) -> Iterator[str]:
    """The same JSON on the same lines, with `Z\\u00fcrich` written as `Zürich`."""
    cut = ""  # an escape at the end of a stretch, which the next may complete
    for text in texts:
        pieces = _ESCAPE.split(cut + text)
        cut = pieces.pop(-2) if len(pieces) > 1 and not pieces[-1] else ""
        pieces[1::2] = map(_character, pieces[1::2])
        yield "".join(pieces)
    yield _character(cut)


@lru_cache(maxsize=1 << 14)
def _character(escape: str) -> str:
    try:
        character = json.loads(f'"{escape}"')
    except ValueError:  # the file ends within it
        return escape
    return escape if _STAYS_ESCAPED.match(character) else character
