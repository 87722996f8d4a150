"""Anthropic's `document` blocks as files, and passages as the citations that point into them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from pydantic import BaseModel

from tieredkv.archive.passage import Passage
from tieredkv.server.content import Attachment, Content, File, Text
from tieredkv.server.protocols.base import Json
from tieredkv.server.uploads import Attached


class _Source(BaseModel):
    type: str
    data: str = ""
    content: Content | None = None


class _Block(BaseModel):
    source: _Source
    title: str | None = None
    context: str | None = None


class Document(File):
    blocks: list[str] | None = None  # of a source of the type `content`. Its text has a newline between each two


class SearchResult(Text):
    """It is read as plain text, and counted so that no citation points to it."""


def document_of(given: Json) -> Text:
    block = _Block.model_validate(given)
    source, title, context = block.source, block.title or "", block.context or ""
    if source.type == "base64":
        return Document(filename=title, context=context, file_data=source.data)
    if source.type not in ("text", "content"):
        return Attachment.of(
            "document", "only a source of the type base64, text or content is read: nothing is fetched"
        )
    blocks = [part.text if part else "" for part in source.content or ()] if source.type == "content" else None
    data = source.data if blocks is None else "\n".join(blocks)
    text = "\n".join(filter(None, [title, context, data]))
    return Document(text=text, filename=title, context=context, file_data=data, is_plain=True, blocks=blocks)


def citable_blocks(blocks: Iterable[Any]) -> list[Text]:
    """The search results and documents, also those that are not read, since a citation's index counts them too."""
    return [
        each for each in blocks if isinstance(each, Document | SearchResult) or getattr(each, "type", "") == "document"
    ]


def citations(passages: Sequence[Passage], blocks: Sequence[Text], attached: Attached) -> list[Json]:
    """A served document is in none of the request's `blocks`, so it counts as a search result after theirs."""
    documents = [block for block in blocks if not isinstance(block, SearchResult)]
    indices, results = {id(block): index for index, block in enumerate(documents)}, len(blocks) - len(documents)
    found = []
    for passage in passages:
        for file, upload in attached:
            is_in_it = upload.name == passage.source and upload.text.startswith(passage.text, passage.start)
            if is_in_it and isinstance(file, Document):
                document = {"document_index": indices[id(file)], "document_title": file.filename or None}
                found.append(document | {"cited_text": passage.text} | _location(passage, file))
                break
        else:
            result = {"search_result_index": results, "source": passage.source, "title": passage.place}
            span = {"start_block_index": 0, "end_block_index": 1, "cited_text": passage.text}
            found.append({"type": "search_result_location"} | result | span)
            results += 1
    return found


def _location(passage: Passage, document: Document) -> Json:
    """Every end is exclusive."""
    if passage.page:
        return {"type": "page_location", "start_page_number": passage.page, "end_page_number": passage.page + 1}
    start, end = passage.start, passage.start + len(passage.text)
    if document.blocks is None:
        return {"type": "char_location", "start_char_index": start, "end_char_index": end}
    ends = list(accumulate(len(block) + 1 for block in document.blocks))
    first, last = bisect_right(ends, start), bisect_left(ends, end)
    span = {"start_block_index": first, "end_block_index": last + 1}
    return {"type": "content_block_location", "cited_text": "".join(document.blocks[first : last + 1])} | span
