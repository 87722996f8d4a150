"""The errors that a user can cause. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_TRANSFORMERS = ("torch", "transformers")  # what the extra of that name brings


class TieredKVError(Exception):
    """The base of every error that a user can cause."""


class SpecError(TieredKVError, ValueError):
    """A memory spec is malformed, out of range, or does not fit the model."""


class InputError(TieredKVError, ValueError):
    """A text, a batch or an option cannot be read as given."""


class UnsupportedError(TieredKVError):
    """A model, a feature or a version of transformers cannot be served."""


class StateError(TieredKVError):
    """A cache or a state file cannot be used, saved or opened."""


class ArchiveFullWarning(UserWarning):
    """An archive has begun to drop its oldest passages."""


class CalibrationWarning(UserWarning):
    """A model's calibration failed, could not be kept, or is damaged."""


class OffloadWarning(UserWarning):
    """A GGUF model's weights could not go on a GPU, and run on the CPU."""


class UntestedVersionWarning(UserWarning):
    """transformers is newer than the versions that were tested, and passed a quick check."""


def require_extra(extra: str, *modules: str) -> None:
    """Name what to install, where an import would end in a traceback."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise missing_extra(extra, f"{missing[0]} is not installed")


def missing_extra(extra: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f'{cause}: in a clone of tieredkv, run pip install ".[{extra}]"')


def has_transformers() -> bool:
    return all(map(find_spec, _TRANSFORMERS))


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Turns a failed import of torch or transformers, however deep, into the line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _TRANSFORMERS:
            raise
        raise missing_extra("transformers", f"this needs {package}, which is not installed") from None
