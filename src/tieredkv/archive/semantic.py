"""The two small models of the extra `search`, which find a passage by its meaning. Both know only English."""

import logging
import os
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"  # saved embeddings are its, so another needs a new format
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SWITCH = "TIEREDKV_SEARCH"  # "words" leaves the models out
_BATCH = 16
_log = logging.getLogger(__name__)
_lock = threading.Lock()  # a fast tokenizer fails when two threads set its padding at once

Scores = NDArray[np.float64]


def is_wanted() -> bool:
    return os.environ.get(SWITCH) != "words" and find_spec("sentence_transformers") is not None


def suits(question: str) -> bool:
    """Whether the models are there, and the question is at least in the alphabet that they know."""
    return is_wanted() and len(question.encode()) < 1.2 * len(question)


def embedded(texts: Sequence[str]) -> list[bytes]:
    """A direction for each text, in 8 bits a dimension. They are empty without the model."""
    if not texts or not (model := _model("SentenceTransformer", EMBEDDER)):
        return [b""] * len(texts)
    with _lock:
        vectors = model.encode(list(texts), batch_size=_BATCH, show_progress_bar=False)
    return [np.round(vector * 127 / np.abs(vector).max()).astype(np.int8).tobytes() for vector in vectors]


def similarities(question: str, vectors: Sequence[bytes]) -> Scores | None:
    if not vectors or not (asked := embedded([question])[0]):
        return None
    known = np.frombuffer(b"".join([asked, *vectors]), np.int8).reshape(-1, len(asked)).astype(np.float32)
    # A matrix product would wake the threads of NumPy's BLAS, which then spin on the model's cores.
    lengths = np.sqrt(np.einsum("pd,pd->p", known, known)).clip(min=1)
    return (np.einsum("pd,d->p", known, known[0]) / lengths / lengths[0])[1:].astype(np.float64)


def relevance(question: str, texts: Sequence[str]) -> Scores | None:
    """The reranker's logit that each text answers the question."""
    if not texts or not (model := _model("CrossEncoder", RERANKER)):
        return None
    with _lock:
        logits = model.predict([(question, text) for text in texts], batch_size=_BATCH, show_progress_bar=False)
    return np.asarray(logits, np.float64)


def _model(kind: str, name: str) -> Any:
    with _lock:
        return _loaded(kind, name) if is_wanted() else None


@cache
def _loaded(kind: str, name: str) -> Any:
    import sentence_transformers
    from huggingface_hub import try_to_load_from_cache
    from transformers.utils import logging as transformers_logging

    is_local = isinstance(try_to_load_from_cache(name, "model.safetensors"), str)
    has_bars = is_local and transformers_logging.is_progress_bar_enabled()  # only a download is worth one
    try:
        if has_bars:
            transformers_logging.disable_progress_bar()
        return getattr(sentence_transformers, kind)(
            name, device="cpu", local_files_only=is_local, model_kwargs={"use_safetensors": True}
        )
    except (OSError, ValueError, RuntimeError) as error:
        _log.warning("cannot load %s, so the search does without it: %s", name, str(error).partition("\n")[0])
        return None
    finally:
        if has_bars:
            transformers_logging.enable_progress_bar()
