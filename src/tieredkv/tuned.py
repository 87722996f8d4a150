"""What a folder that `tune` wrote says about itself, beside the files of peft or transformers."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tieredkv.errors import StateError

FILE = "tieredkv.json"
SCORER = "tieredkv.scorer"
FORMAT_VERSION = 2
ADAPTER_CONFIG = "adapter_config.json"  # peft's


@dataclass(frozen=True)
class Record:
    memory: str
    calibration: list[list[float]] | None  # of the untuned model, so that the same heads retrieve as in tuning
    settings: dict[str, Any]
    before: dict[str, float]  # on the held-out text
    after: dict[str, float]
    losses: list[float]  # of each step
    format: int = FORMAT_VERSION  # under the first, `adaptive` had two sizes of head

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def read(folder: str | Path) -> Record | None:
    """None for a folder or a name that has no record."""
    path = Path(folder, FILE)
    try:
        saved = json.loads(path.read_bytes())
        if (version := saved["format"]) > FORMAT_VERSION:
            raise StateError(
                f"{path} has the newer format {version}, and this reads {FORMAT_VERSION}: upgrade tieredkv"
            )
        return Record(**saved)
    except OSError as error:
        if isinstance(error, PermissionError):
            raise StateError(f"cannot read {path}: {error.strerror}") from None
        return None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StateError(f"{path} is damaged: it is not a record that tieredkv tune wrote") from None
