"""The structure of a text: its headings, tables and blocks of code, the turns of a chat, and definitions in code.

A place in a text is described by the lines under which it stands, outermost first. Those lines also tell their own
level, so reading can resume from any passage. Definitions end by their indentation, which needs no parser.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from pathlib import PurePath

from tieredkv.archive import words
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, UNNAMED, USER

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
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,}(?=\w+\s*$))")
_ROW = re.compile(r"\s*\|.*\||[^\t]+\t.*\t")
_TURN = re.compile(r"\W{0,4}(?:(user|human)|assistant|chatgpt|claude)(?:\W{0,2}:|\])(?! ?\w+$)", re.IGNORECASE)
_SECTION = re.compile(r"\[+[^\]=]+\]+\s*$")
_COMMENT = re.compile(r"\s*(?:#|//|/\*|\*|--|@|\[[A-Z]|template\b)")
_CONTINUATION = re.compile(r"\s*(?:[)\]{}]|end\b|where\b|\w+:\s*$)")
_MODIFIERS = r"(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|internal|static|final|abstract|async|"
_MODIFIERS += r"override|open|sealed|data|unsafe|local|typedef|suspend) +)*"
_KEYWORDS = "def|defp|class|function|func|fun|fn|sub|struct|enum|interface|trait|impl|module|defmodule|object|type"
_BY_KEYWORD = re.compile(
    rf"\s*{_MODIFIERS}(?:{_KEYWORDS})(?:<[^>]*>)? +(?:(\([^)]*\)) *)?(?:\S+ for )?"
    r"([\w.:$]*[\w$])(?! *=[^>]*$)(?!.*;\s*$)"
)
_PYTHON = re.compile(r"\s*(?:(?:async )?def \w+\(|class \w+(?:\(.*\))?:\s*$)")
_ASSIGNED = re.compile(
    rf"\s*{_MODIFIERS}(?:const|let|var) +([\w$]+)[^=]*= *(?:async *)?(?:function\b|\(.*=> *[{{(]?\s*$)"
)
_STATEMENTS = "if|else|for|foreach|while|do|switch|case|catch|return|new|throw|await|with|using|lock|try|synchronized"
_SIGNATURE = re.compile(
    rf"\s*+(?!(?:{_STATEMENTS})\b)([\w<>\[\],*&:.?~ ]*?[ *&])?([\w:~$#]++) ?\((?!.*(?:=>|function))"
)
_SIGNATURE_END = re.compile(r"\)[\w\s,.:<>\[\]|&*-]*\{\s*$")
_BRACED = re.compile(r"\.(?:c|cc|cpp|cs|cu|cuh|cxx|h|hh|hpp|java|m|metal|mm|dart|groovy|[cm]?js|jsx|tsx?|(?:ba|z)?sh)$")


class Kind(Enum):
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
    lines = data.split(b"\n")
    texts = [line[:LONGEST_LINE].decode(errors="ignore").rstrip("\r") for line in lines]
    *_, previous, begun = ["", *before.split("\n")]
    follows_blank = not previous.strip()
    has_closed = bool(headings) and _closes(headings[-1], before.rstrip().rpartition("\n")[2])
    at, comments = 0, list[int]()  # where each of the comment lines just before this one starts
    for line, text, following in zip(lines, texts, [*texts[1:], ""], strict=True):
        start, at = at, at + len(line) + 1
        if begun or not text or text.isspace():  # of a line that was begun, the start was seen already
            follows_blank, begun, comments = not (begun + text).strip(), "", []
            continue
        if has_closed:
            has_closed = False
            yield start, (headings := headings[:-1])
        if headings and is_fence(headings[-1]):
            has_closed = _closes(headings[-1], text)
        elif kind is Kind.TABLE:
            if not headings:
                yield start, (headings := (text,))
        elif (kind is not Kind.PROSE or _is_in_code(headings, text)) and _COMMENT.match(text):
            comments.append(start)
        else:
            if (new := _after(headings, kind, text, following, follows_blank)) != headings:
                yield next((each for each in comments if start - each <= LONGEST_COMMENT), start), (headings := new)
            comments = []
        follows_blank = False


def _after(headings: Headings, kind: Kind, line: str, following: str, follows_blank: bool) -> Headings:
    """The headings that hold from this line on."""
    if headings and is_header(headings[-1], kind):
        if _ROW.match(line):
            return headings
        headings = headings[:-1]
    if headings and (depth := _DEFINITION + _indentation(line)) <= _level(headings[-1], kind):
        if _CONTINUATION.match(line):
            return headings
        headings = tuple(each for each in headings if _level(each, kind) < depth)
    if not (opener := _opener(kind, line, following, follows_blank)):
        return headings
    level = _level(opener, kind)
    return (*[each for each in headings if _level(each, kind) < level][-_DEEPEST:], opener)


def _opener(kind: Kind, line: str, following: str, follows_blank: bool) -> str | None:
    """The line as a heading, if it opens something."""
    if kind is Kind.CONFIG:
        return line if _SECTION.match(line) else None
    if kind is not Kind.PROSE:
        match = _BY_KEYWORD.match(line) or _ASSIGNED.match(line)
        if not match and kind is Kind.BRACED_CODE:
            match = _signature(line, following)
        return match[0] if match else None  # its arguments would only take room in each passage
    if turn := _TURN.match(line):
        return f"{USER if turn[1] else ASSISTANT}:"
    if _HEADING.match(line) or _PYTHON.match(line) or is_fence(line) or (_ROW.match(line) and _ROW.match(following)):
        return line
    if _UNDERLINE.match(following) and len(line) < 2 * len(following) + 60 and any(map(str.isalnum, line)):
        return f"{'#' * {'=': 1, '-': 2}.get(following[0], 3)} {line.strip()}"
    # A line that is wrapped goes on in lower case.
    return line if follows_blank and _BARE_TITLE.match(line) and not following[:1].islower() else None


def _closes(heading: str, line: str) -> bool:
    fence = _FENCE.match(heading)
    return bool(fence and line.strip().startswith(fence[1]) and not line.strip("`~ \t\r"))


def _signature(line: str, following: str) -> re.Match[str] | None:
    """The start of a function in a language like C: a brace follows, or its arguments go on after a type."""
    if "(" not in line or line.rstrip().endswith(";") or not (match := _SIGNATURE.match(line)):
        return None
    goes_on = match[1] and line.count("(") > line.count(")") and line.rstrip()[-1] in ",("
    return match if goes_on or _SIGNATURE_END.search(line) or following.strip() == "{" else None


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
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


@lru_cache(maxsize=256)
def is_fence(heading: str) -> bool:
    return bool(_FENCE.match(heading))


@lru_cache(maxsize=256)
def is_header(heading: str, kind: Kind) -> bool:
    """Whether it is the first row of a table."""
    return kind is Kind.TABLE or (kind is Kind.PROSE and bool(_ROW.match(heading)))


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
    path, kind = PurePath(source), kind_of(source)
    names = [] if source in (UNNAMED, CONVERSATION) else [path.parent.name, path.stem if path.suffix else path.name]
    return [name for name in [*names, *(title(heading, kind) for heading in headings)] if name]


@lru_cache(maxsize=1024)
def title(heading: str, kind: Kind) -> str:
    """What a heading is called: its words without their markup, or the name of a definition."""
    if not is_definition(heading, kind):
        return "" if is_fence(heading) or speaker_of((heading,)) else heading.strip("# \t")
    if match := _BY_KEYWORD.match(heading):
        receiver = re.findall(r"\w+", match[1] or "")[-1:]  # as in Go's `func (s *Server) Start()`
        return ".".join([*receiver, match[2]])
    if match := _ASSIGNED.match(heading):
        return match[1]
    return match[2] if (match := _SIGNATURE.match(heading)) else heading.strip()
