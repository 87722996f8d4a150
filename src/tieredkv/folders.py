"""Where tieredkv keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TIEREDKV_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tieredkv"
