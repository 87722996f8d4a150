"""Requests about a whole text, such as a summary or a translation. No search finds their answer."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

from tieredkv.archive import words
from tieredkv.archive.index import Index
from tieredkv.archive.passage import CONVERSATION, INSTRUCTIONS, UNNAMED, Passage

MOST_PASSAGES = 512  # of several sources that are read for one request. Of more, each one's start is read
_FEWEST = 4  # of each of them
_SHORTEST_TEXT = 40  # characters to summarise. Fewer name a subject, as in `Summarise "Termination"`

_ASPECTS = "idea point theme topic argument finding conclusion message lesson event change takeaway"
_REWRITES = re.compile(r"\b(?:translate|paraphrase|rephrase|rewrite|proofread|simplify|shorten|condense)\b", re.I)
_CUE = re.compile(
    rf"{_REWRITES.pattern}|\b(?:summar(?:y|ies|i[sz]e)|sum (?:\w+ )?up|recap|overview|synopsis|outline|gist|tl;? ?dr|"
    rf"translation|abstract of|takeaways?|plot|(?:main|key|central|overall) (?:{'|'.join(_ASPECTS.split())})s?|"
    r"(?:describe|explain|what does|what(?:'s| is) in) this (?:document|file|text|article|paper|pdf)|"
    r"what happens(?: in th\w+ \w+)?(?=\W*$)|what(?:'s| is| are| was)\b.*\babout(?=\W*$))\b",
    re.IGNORECASE,
)
# "Who wrote the summary?" and "What does simplify do?" ask for none.
_LOOKS_UP = re.compile(
    r"\W*(?:who|when|where|which|why|how(?! would| about)|is|are|does|did|what (?:does|do|did|happens if)(?! this))\b",
    re.IGNORECASE,
)
_FORMS = """
    summary summarise summarize sum recap overview synopsis outline gist tl dr tldr translate translation paraphrase
    rephrase rewrite proofread simplify shorten condense takeaway plot happens write give make provide produce create
    list show need want like help read short brief briefly quick quickly concise detailed one two three four five few
    sentence paragraph line word bullet high level whole entire full complete everything following attached given
    uploaded content far say said main key central overall describe explain abstract executive"""
_ONE = "document doc file text article paper report book story novel pdf manual transcript meeting"
_MANY = r"\b(?:documents|docs|files|texts|articles|papers|reports|notes|folder|project|codebase|repository|repo)\b"
_TALK = r"\b(?:conversation|chat|answer|reply|response|message|discussed|talked)\b"
_ASKING = words.stems(f"{_ASPECTS} {_FORMS}")
_GENERIC = _ASKING | words.stems(_ONE)
_TIME = r"(?:week|month|quarter|year|morning|evening|\w+day)"
_THIS_ONE = re.compile(
    rf"{_MANY}|{_TALK}|\b(?:this|these|whole|entire|attached|following) (?!(?:in|to|{_TIME})\b)[a-z]+", re.IGNORECASE
)
_LANGUAGE = r"(?:[A-Z][a-z]+(?:ish|ese|ian)|French|German|Dutch|Czech|Greek|Arabic|Hebrew|Hindi|Korean|Thai)"
_MANNER = re.compile(
    rf"\b(?:(?:to|from|in) {_LANGUAGE}|into \w+|(?:in|as|using|with) [^.,?]*?\b(?:words?|sentences?|paragraphs?|lines?|"
    r"points?|bullets?|list|table|terms|language|english|detail|style|tone)|for (?:me|us|an? [\w -]+)|"
    r"\d{1,3}(?=[ -](?!about)[a-z]))\b"
)
_OWN_TEXT = re.compile(r"""(?::\s|\n|["“«]|(?<!\w)['‘])\s*\S""")
_PRONOUN = re.compile(r"\b(?:it|that|this|above)\b(?! (?!in|into|to|for|as|up|please|again)[a-z])", re.IGNORECASE)


def sources_meant(
    message: str, index: Index, has_answered: bool, given: Sequence[str] | None = None
) -> list[str] | None:
    """The sources that a request about a whole text means, oldest first. None for any other message.

    There are none if it brings its own text or is about the conversation, as "Translate that" is if `has_answered`.
    If it names none, it means those that the user has `given` in this conversation, which by default are all.
    """
    message = message.strip()
    own_text = _OWN_TEXT.search(message)
    request = message[: own_text.start()] if own_text else message
    if len(request) > 300 or not _CUE.search(request) or _LOOKS_UP.match(request):
        return None
    sources = [name for name in index.sources() if name not in (CONVERSATION, INSTRUCTIONS)]
    named, rest = _named(message[:400] if own_text and len(message) < 200 else request, request, sources)
    if words.stems(_THIS_ONE.sub("", _MANNER.sub("", rest))) - _GENERIC:
        return None
    if named:
        return named
    if own_text and len(message[own_text.start() :]) < _SHORTEST_TEXT and not _REWRITES.search(request):
        return None
    is_about_an_answer = has_answered and _PRONOUN.search(request) and "about" not in request
    if own_text or is_about_an_answer or re.search(_TALK, request, re.IGNORECASE):
        return []
    is_many = bool(re.search(_MANY, request, re.IGNORECASE))
    if given is not None and (given or not (is_many or len(sources) == 1)):
        sources = list(given)
    if not is_many and words.stems(request) & words.stems(_ONE):
        return sources[-1:]
    return list(takewhile(lambda name: _is_skimmed(index, name), reversed(sources)))[::-1]


def unread(index: Index, sources: Sequence[str]) -> tuple[list[Passage], bool]:
    """The skimmed passages of the sources, and whether that is all of them."""
    skimmed = [name for name in sources if _is_skimmed(index, name)]
    positions = [index.of_source(name) for name in skimmed]
    is_all = len(skimmed) < 2 or sum(map(len, positions)) <= MOST_PASSAGES
    if not is_all:
        share = max(MOST_PASSAGES // len(skimmed), _FEWEST)
        positions = [each[:share] for each in positions[: MOST_PASSAGES // share]]
    return [passage for each in positions for passage, _ in index.entries(each) if passage.skimmed], is_all


def _named(message: str, request: str, sources: list[str]) -> tuple[list[str], str]:
    """The sources that are named by their path, their file's name or its words, or their folder; and the rest."""
    sources, said = [name for name in sources if name != UNNAMED], words.stems(request)
    paths = {word.strip("\"'“”‘’`?,.!:").rstrip("/").casefold() for word in message.split()}
    found = [name for name in sources if paths & {name.casefold(), PurePath(name).name.casefold()}]
    found = found or [name for name in sources if (own := words.stems(PurePath(name).stem)) - _ASKING and own <= said]
    folders = [] if found else [name for name in sources if paths & set(map(str.casefold, PurePath(name).parts[:-1]))]
    known = set().union(*(words.stems(name if found else str(PurePath(name).parent)) for name in found or folders))
    return found or folders, re.sub(r"[^\W_]+", lambda word: "" if words.stems(word[0]) & known else word[0], request)


def _is_skimmed(index: Index, source: str) -> bool:
    last = index.last_of(source)
    return last is not None and index.passage(last).skimmed
