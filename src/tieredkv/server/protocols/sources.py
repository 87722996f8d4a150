"""The extra fields in which every protocol's reply names its passages, and says which of them the answer rests on."""

from tieredkv.archive.passage import INSTRUCTIONS, Passage
from tieredkv.server.job import End
from tieredkv.server.protocols.base import Json
from tieredkv.server.search import Found

_FIELDS = ("place", "source", "page", "line", "turn", "speaker", "start", "text")


def sources_of(found: Found) -> Json:
    """What the model was shown, if there was a search. It is known before the answer."""
    if (passages := found.retrieval.passages) is None:
        return {}
    return {"sources": [{name: getattr(passage, name) for name in _FIELDS} for passage in passages]}


def support_of(found: Found, end: End) -> Json:
    """For the last part of a reply."""
    return {} if found.retrieval.passages is None else {"supported": bool(end.cited), "cited": end.cited}


def citable(found: Found, end: End) -> list[Passage]:
    """The passages for a protocol's own citations, which can point to a document but not to an earlier message."""
    passages = found.retrieval.passages or []
    cited = [passages[at] for at in end.cited or ()]
    return [each for each in cited if not each.speaker and each.source != INSTRUCTIONS]
