"""Files, folders and standard input as text. Plain text is streamed, and libraries turn other formats into Markdown."""

from tieredkv.documents.decoding import check_encoding
from tieredkv.documents.document import STANDARD_INPUT, Document, name_of
from tieredkv.documents.folder import Folder, find, is_folder
from tieredkv.documents.gitignore import check_patterns
from tieredkv.documents.reading import PART_LENGTH, EmptyError, Part, UnreadableError

__all__ = [
    "PART_LENGTH",
    "STANDARD_INPUT",
    "Document",
    "EmptyError",
    "Folder",
    "Part",
    "UnreadableError",
    "check_encoding",
    "check_patterns",
    "find",
    "is_folder",
    "name_of",
]
