"""The two small models of the extra `search`, which find a passage by its meaning. Both know only English."""

import logging
import os
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tieredkv.archive.bert import Bert

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"  # saved embeddings are its, so another needs a new format
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SWITCH = "TIEREDKV_SEARCH"  # "words" leaves the models out
_log = logging.getLogger(__name__)
_loading = threading.Lock()

Scores = NDArray[np.float32]


def is_wanted() -> bool:
    return os.environ.get(SWITCH) != "words" and _has_extra()


def embedded(texts: Sequence[str]) -> list[bytes]:
    """A direction for each text, in 8 bits a dimension. They are empty without the model."""
    if not texts or not (model := _model(EMBEDDER)):
        return [b""] * len(texts)
    return [np.round(vector * 127 / np.abs(vector).max()).astype(np.int8).tobytes() for vector in model.embed(texts)]


def similarities(question: str, vectors: NDArray[np.int8]) -> Scores | None:
    if not len(vectors) or not (embedding := embedded([question])[0]):
        return None
    asked = np.frombuffer(embedding, np.int8).astype(np.float32)
    # einsum makes no copy in float32, and unlike a matrix product it wakes no threads.
    lengths = np.sqrt(np.einsum("pd,pd->p", vectors, vectors, dtype=np.float32)).clip(min=1)
    cosines: Scores = np.einsum("pd,d->p", vectors, asked / np.linalg.norm(asked)) / lengths
    return cosines


def relevance(question: str, texts: Sequence[str]) -> Scores | None:
    """The reranker's logit that each text answers the question."""
    if not texts or not (model := _model(RERANKER)):
        return None
    return model.classify([(question, text) for text in texts])


@cache
def _has_extra() -> bool:
    return find_spec("threadpoolctl") is not None


def _model(name: str) -> "Bert | None":
    with _loading:
        return _loaded(name) if is_wanted() else None


@cache
def _loaded(name: str) -> "Bert | None":
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from tieredkv.archive.bert import FILES, Bert

    try:
        cached = [try_to_load_from_cache(name, file) for file in FILES]
        is_cached = all(isinstance(path, str) for path in cached)
        paths = [hf_hub_download(name, file, local_files_only=is_cached) for file in FILES]
        return Bert(Path(paths[0]).parent)
    except Exception as error:  # the hub, the tokenizer and safetensors share no narrower class
        _log.warning("cannot load %s, so the search does without it: %s", name, str(error).partition("\n")[0])
        return None
