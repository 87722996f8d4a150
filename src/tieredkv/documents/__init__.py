"""Files, folders and standard input as text: PDF, Word, HTML, EPUB and plain. Parsers are imported on first use."""

from tieredkv.documents.decoding import check_encoding
from tieredkv.documents.document import STANDARD_INPUT, Document, name_of
from tieredkv.documents.folder import find
from tieredkv.documents.reading import PART_LENGTH, Part, UnreadableError

__all__ = ["PART_LENGTH", "STANDARD_INPUT", "Document", "Part", "UnreadableError", "check_encoding", "find", "name_of"]
