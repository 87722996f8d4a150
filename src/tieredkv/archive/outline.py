"""The structure of a text: its headings, tables and blocks of code, the turns of a chat, and definitions in code.

A place in a text is described by the lines under which it stands, outermost first. Those lines also tell their own
level, so reading can resume from any passage. Definitions end by their indentation, which needs no parser.
"""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from functools import lru_cache
from pathlib import PurePath

from tieredkv.archive import words
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, UNNAMED, USER, Passage

Headings = tuple[str, ...]

LONGEST_LINE = 400  # bytes of a line that are looked at, and kept if it is a heading
LONGEST_COMMENT = 1200  # bytes before a definition that can belong to it
SIGHT = LONGEST_COMMENT + 3 * LONGEST_LINE  # how far later text can change the structure
_DEEPEST = 8
_TITLE, _BLOCK, _DEFINITION = 7, 8, 9  # levels below Markdown's six. A definition adds its indentation

_CODE_SUFFIXES = """
    bash c cc cjs cmake cpp cs cu cuh cxx dart ex exs go groovy h hh hpp java jl js jsx kt kts lua m metal mjs mm php pl
    pm ps1 py pyi pyx r rb rs scala sh sql swift tf ts tsx vue yaml yml zig zsh"""
_CONFIG_SUFFIXES, _TABLE_SUFFIXES = "cfg conf ini toml", "csv tsv"

_HEADING = re.compile(r"(#{1,6})[ \t]+\S")
_UNDERLINE = re.compile(r"""([=~^"+*-])\1{2,}\s*$""")
_BARE_TITLE = re.compile(r"(?![a-z])\[?\w(?:(?!: |\t|  ).){1,58}[\w)\]]\s*$")
# In a changelog that has no markup: Debian's form, or such as "Changes in 2.40:".
_RELEASE = re.compile(
    r"\S+ \(\d\S*\) \S+; urgency=|(?:\* )?(?:[\w']+ )?(?:changes|new) (?:in|for) [\w -]{0,30}\d\.\d.{0,40}(?<![.,])$",
    re.IGNORECASE,
)
_FENCE = re.compile(r"\s*+(`{3,}(?=[^`]*$)|~{3,}(?=\w+\s*$))")
# The first row of a table, by what separates its cells.
_HEADERS = {
    "|": re.compile(r"\s*+\|.*\||[^|]+ \| "),
    "\t": re.compile(r"[^\t]++\t.*\t"),
    ",": re.compile(r'[^,:{(]++(?:,"?[A-Za-z][^,:{]*+){2,}$'),
}
_RULE = re.compile(r"[ :]*-+[ :]*\|")  # under the header of a Markdown table that has no outer pipes
_TURN = re.compile(r"\W{0,4}(?:(user|human)|assistant|chatgpt|claude)(?:\W{0,2}:|\])(?! ?\w+$)", re.IGNORECASE)
_SECTION = re.compile(r"\[+[^\]=]+\]+\s*$")
_COMMENT = re.compile(r"\s*+(?:#|//|/\*|\*|--|@|\[[A-Z]|template\b)")
_CONTINUATION = re.compile(r"\s*+(?:[)\]{}]|(?:end|where|rescue|ensure|noexcept|requires)\b|(?!try|else)\w+:\s*$)")
_BREAK = re.compile(r"\s*+(?:\}[);]*|end)?\s*$")  # a line after which something else can begin
_MODIFIERS = r"(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|internal|static|final|abstract|async|"
_MODIFIERS += r'override|open|sealed|data|unsafe|local|typedef|suspend|const|let|var|extern(?: "C")?) +)*+'
_KEYWORDS = "def|defp|class|function|func|fun|fn|sub|struct|enum|interface|trait|impl|module|defmodule|object|type"
_BY_KEYWORD = (
    rf"(?!(?:struct|enum) \w+ \**\w+\()(?:{_KEYWORDS})(?:<.*?>)? +(?:(?P<receiver>\([^)]*\)) *)?(?:\S+ for )?"
    r"(?P<name>(?>[\w.:$]*[\w$]))(?!.*;\s*$)"
)
_ASSIGNED = r"(?P<variable>[\w$.]++)(?:: [^=]*+)? ?[:=] *(?:async *)?(?:function\b|\(.*=> *[{(]?\s*$)"
_DEFINES = re.compile(rf"\s*+{_MODIFIERS}(?:{_BY_KEYWORD}|{_ASSIGNED})")
_PYTHON = re.compile(r"\s*+(?:(?:async )?def \w+\(|class \w+(?:\(.*\))?:\s*$)")
_MARKED = re.compile(f"{_HEADING.pattern}|{_PYTHON.pattern}|{_FENCE.pattern}")
_STATEMENTS = "if|else|for|foreach|while|do|switch|case|catch|return|new|throw|await|with|using|lock|try|synchronized"
_STATEMENTS += "|namespace|noexcept|requires"
_SIGNATURE = re.compile(
    rf"\s*+(?!(?:{_STATEMENTS})\b)(?P<type>[\w<>\[\],*&:.?~ ]*?[ *&])?(?P<name>[\w:~$#]++)(?:<[^(]*>)? ?\("
)
_OPENS_BODY = re.compile(r"\{\s*(?:/[/*].*)?$")
_BEFORE_BODY = re.compile(r"\s*+(?:\{|throws |noexcept|: )")
_TYPED_ARGUMENT = re.compile(r"\s*+(?:\w+ )*\w+\??: ")
_BRACED = re.compile(r"\.(?:c|cc|cpp|cs|cu|cuh|cxx|h|hh|hpp|java|m|metal|mm|dart|groovy|[cm]?js|jsx|tsx?|(?:ba|z)?sh)$")


class Kind(IntEnum):
    PROSE = auto()
    CODE = auto()
    BRACED_CODE = auto()  # in which a function needs no keyword
    CONFIG = auto()
    TABLE = auto()


@lru_cache(maxsize=256)
def kind_of(source: str) -> Kind:
    name = source.lower().removesuffix(".gz")
    suffix = PurePath(name).suffix[1:]
    if suffix in _CODE_SUFFIXES.split():
        return Kind.BRACED_CODE if _BRACED.search(name) else Kind.CODE
    if suffix in _CONFIG_SUFFIXES.split():
        return Kind.CONFIG
    return Kind.TABLE if suffix in _TABLE_SUFFIXES.split() else Kind.PROSE


def changes(data: bytes, kind: Kind, headings: Headings, before: str) -> Iterator[tuple[int, Headings]]:
    """Each offset at which the headings change, and what they become. `before` is the end of the text so far."""
    raw = data.split(b"\n")
    lines = [line[:LONGEST_LINE].decode(errors="ignore").rstrip("\r") for line in raw]
    *_, last, begun = ["", *before.split("\n")]
    previous = [last, begun + lines[0], *lines[1:]]
    has_closed = bool(headings) and _closes(headings[-1], before.rstrip().rpartition("\n")[2])
    is_code, is_fenced = kind is not Kind.PROSE, bool(headings) and is_fence(headings[-1])
    at, comments = 0, list[int]()  # where each of the comment lines just before this one starts
    for size, above, line, below in zip(map(len, raw), previous, lines, [*lines[1:], ""], strict=False):
        start, at = at, at + size + 1
        if begun or not line or line.isspace():  # of a line that was begun, the start was seen already
            begun, comments = "", []
            continue
        if has_closed:
            has_closed = is_fenced = False
            yield start, (headings := headings[:-1])
        if is_fenced:
            has_closed = _closes(headings[-1], line)
        elif (is_code or _is_in_code(headings, line)) and _COMMENT.match(line) and kind is not Kind.TABLE:
            comments.append(start)
        else:
            if (new := _after(headings, kind, above, line, below)) != headings:
                yield next((each for each in comments if start - each <= LONGEST_COMMENT), start), (headings := new)
                is_fenced = bool(headings) and is_fence(headings[-1])
            comments = []


def _after(headings: Headings, kind: Kind, above: str, line: str, below: str) -> Headings:
    """The headings that hold from this line on."""
    level = _level(headings[-1], kind) if headings else 0
    if level == _BLOCK:  # in a table
        if kind is Kind.TABLE or _separator(headings[-1]) in line:
            return headings
        headings = headings[:-1]
    opener = _OPENERS[kind](above, line, below)
    if level >= _DEFINITION and (depth := _DEFINITION + _indentation(line)) <= level:
        # At the margin, in the midst of code, stand labels and the lines of a long string.
        if _CONTINUATION.match(line) or (depth == _DEFINITION and not opener and not _BREAK.match(above)):
            return headings
        headings = tuple(each for each in headings if _level(each, kind) < depth)
    if not opener:
        return headings
    level = _level(opener, kind)
    return (*[each for each in headings if _level(each, kind) < level][-_DEEPEST:], opener)


def _in_prose(above: str, line: str, below: str) -> str | None:
    if turn := _TURN.match(line):
        return f"{USER if turn[1] else ASSISTANT}:"
    if _MARKED.match(line):
        return line
    if ("|" in below or "\t" in below or "," in below) and (separator := _separator(line)):
        is_open = separator == "|" and not line.lstrip().startswith("|")
        if _RULE.match(below) if is_open else below.count(separator) > 1:
            return line
    if _UNDERLINE.match(below) and len(line) < 2 * len(below) + 60 and any(map(str.isalnum, line)):
        return f"{'#' * {'=': 1, '-': 2}.get(below[0], 3)} {line.strip()}"
    if above.strip() or below[:1].islower():  # a line that is wrapped goes on in lower case
        return None
    return line if _BARE_TITLE.match(line) or _RELEASE.match(line) else None


def _in_code(above: str, line: str, below: str) -> str | None:
    match = _DEFINES.match(line)
    return match[0] if match else None  # its arguments would only take room in each passage


def _in_braced_code(above: str, line: str, below: str) -> str | None:
    """A function needs no keyword: a brace follows its arguments, or they go on and are seen to be no call's."""
    if opener := _in_code(above, line, below):
        return opener
    if "(" not in line or line.rstrip().endswith(";") or not (match := _SIGNATURE.match(line)):
        return None
    if line.count("(") == line.count(")"):
        return match[0] if _OPENS_BODY.search(line) or _BEFORE_BODY.match(below) else None
    is_declared = match["type"] or not _indentation(line) or _TYPED_ARGUMENT.match(below)
    return match[0] if is_declared and line.rstrip()[-1] in ",(" else None


# Each gives a line as a heading, if it opens something.
_OPENERS: dict[Kind, Callable[[str, str, str], str | None]] = {
    Kind.PROSE: _in_prose,
    Kind.CODE: _in_code,
    Kind.BRACED_CODE: _in_braced_code,
    Kind.CONFIG: lambda above, line, below: line if _SECTION.match(line) else None,
    Kind.TABLE: lambda above, line, below: line if re.search("[,;|\t]", line) else None,
}


def _separator(line: str) -> str:
    """What stands between its cells, if it can be the first row of a table."""
    for separator, header in _HEADERS.items():
        if separator in line and header.match(line) and not _MARKED.match(line):
            return separator
    return ""


def _closes(heading: str, line: str) -> bool:
    fence = _FENCE.match(heading)
    return bool(fence and line.strip().startswith(fence[1]) and not line.strip("`~ \t\r"))


def _is_in_code(headings: Headings, line: str) -> bool:
    """Whether a line of prose is part of code that was pasted into it."""
    return line.startswith("@") or (line[0] == " " and bool(headings) and bool(_PYTHON.match(headings[-1])))


@lru_cache(maxsize=256)
def _level(heading: str, kind: Kind) -> int:
    if speaker_of((heading,)):
        return 0
    if kind is Kind.PROSE and (match := _HEADING.match(heading)):
        return len(match[1])
    if is_fence(heading) or is_header(heading, kind):
        return _BLOCK
    return _DEFINITION + _indentation(heading) if is_definition(heading, kind) else _TITLE


def _indentation(line: str) -> int:
    line = line.expandtabs() if "\t" in line else line
    return len(line) - len(line.lstrip())


@lru_cache(maxsize=256)
def is_fence(heading: str) -> bool:
    return bool(_FENCE.match(heading))


@lru_cache(maxsize=256)
def is_header(heading: str, kind: Kind) -> bool:
    """Whether it is the first row of a table."""
    return kind is Kind.TABLE or (kind is Kind.PROSE and bool(_separator(heading)))


def is_in_table(passage: Passage) -> bool:
    return bool(passage.headings) and is_header(passage.headings[-1], kind_of(passage.source))


def is_copy(heading: str, line: str, kind: Kind) -> bool:
    """Whether a heading can have been made from this line."""
    seen = line.encode()[:LONGEST_LINE].decode(errors="ignore")
    is_same = seen.strip().strip("# \t") == heading.strip().strip("# \t")
    return is_same or (is_definition(heading, kind) and line.startswith(heading))


def speaker_of(headings: Headings) -> str:
    """Who speaks, if the text is a saved chat."""
    return headings[0][:-1] if headings and headings[0] in (f"{USER}:", f"{ASSISTANT}:") else ""


def is_definition(heading: str, kind: Kind) -> bool:
    return kind in (Kind.CODE, Kind.BRACED_CODE) or (kind is Kind.PROSE and bool(_PYTHON.match(heading)))


@lru_cache(maxsize=1024)
def title_stems(heading: str, source: str) -> frozenset[str]:
    return frozenset(words.stems(title(heading, kind_of(source))))


def titles(source: str, headings: Headings) -> list[str]:
    """What a place is called, from the file's folder and name to its last heading."""
    kind = kind_of(source)
    return [name for name in [*_names(source), *(title(heading, kind) for heading in headings)] if name]


@lru_cache(maxsize=256)
def _names(source: str) -> tuple[str, ...]:
    path = PurePath(source)
    return () if source in (UNNAMED, CONVERSATION) else (path.parent.name, path.stem if path.suffix else path.name)


@lru_cache(maxsize=1024)
def title(heading: str, kind: Kind) -> str:
    """What a heading is called: its words without their markup, or the name of a definition."""
    if not is_definition(heading, kind):
        return "" if is_fence(heading) or speaker_of((heading,)) else heading.strip("# \t")
    if match := _DEFINES.match(heading):
        receiver = re.findall(r"(\w+)(?:\[.*\])?\)", match["receiver"] or "")  # as in Go's `func (s *Server) Start()`
        return ".".join([*receiver, match["name"] or match["variable"]])
    return match["name"] if (match := _SIGNATURE.match(heading)) else heading.strip()
