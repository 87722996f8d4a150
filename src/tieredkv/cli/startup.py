"""How `run` and `chat` start: they check their options, lock the state file, and open a new or saved stream."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tieredkv.atomic import hidden_beside
from tieredkv.cli.console import tell
from tieredkv.cli.loading import chosen_memory, keep_compiled_code, load_runtime
from tieredkv.cli.policies import short_spec
from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.sizes import readable

if TYPE_CHECKING:
    from tieredkv.stream import Stream

OFF = "off"
_MEMORY_NOTE = "memory"  # the spec as it was asked for, since pinning changes the cache's
Opened = tuple["Stream", dict[str, str]]  # with the notes to save beside it


class _Chosen(NamedTuple):
    model: str | None
    memory: str | None
    device: str | None
    dtype: str | None
    compile: bool
    trained_length: int | None
    revision: str | None
    gpu_layers: str


def open_stream(
    resumed: Path | None,
    model: str | None,
    memory: str | None,
    device: str | None,
    dtype: str | None,
    compile: bool,
    trained_length: int | None = None,
    revision: str | None = None,
    gpu_layers: str = "auto",
) -> Opened:
    if compile:
        keep_compiled_code()
    chosen = _Chosen(model, memory, device, dtype, compile, trained_length, revision, gpu_layers)
    return _resume(resumed, chosen) if resumed else _begin(chosen)


def check_archive(size: str | None) -> None:
    from tieredkv.archive.archive import parse_size

    if size not in (None, OFF):
        parse_size(size or "")


def set_archive(stream: "Stream", size: str | None, resumed: Path | None, state: Path | None) -> None:
    """A state's only copy never loses passages to an option."""
    from tieredkv.archive.archive import DEFAULT_SIZE, parse_size

    if size is None:
        if not resumed:
            stream.resize_archive(DEFAULT_SIZE)
        return
    held = stream.archive.nbytes if stream.archive else 0
    if resumed and state and resumed.resolve() == state.resolve() and held > (0 if size == OFF else parse_size(size)):
        raise StateError(
            f"--archive {size} would lose text, of which {state} holds {readable(held)}: "
            f"leave it out, or give --from {state} and a new --state"
        )
    stream.resize_archive(None if size == OFF else size)


def instruct(stream: "Stream", system: str | None) -> None:
    try:
        stream.instruct(system)
    except SpecError as error:
        raise SpecError(f"the system message is pinned, and does not fit: {error}") from None
    if not stream.transcript.is_all_pinned:
        pinned = f"{stream.cache.memory.pins:,} of the {stream.tokens:,} tokens of the instructions"
        tell(f"this memory can pin only {pinned}; the rest is looked up in the archive")


def warm_up(stream: "Stream") -> None:
    if stream.compiles:  # a GGUF model has nothing to compile
        tell("compiling the step; the first time for a model this takes minutes")
        stream.warm_up()


def _begin(chosen: _Chosen) -> Opened:
    model, memory, device, dtype, compile, trained_length, revision, gpu_layers = chosen
    memory = chosen_memory(memory, model, revision)
    runtime = load_runtime(model, device, dtype, trained_length, revision=revision, gpu_layers=gpu_layers)

    from tieredkv.stream import Stream

    return Stream(runtime, spec=memory, compile=compile), {_MEMORY_NOTE: memory}


def _resume(path: Path, chosen: _Chosen) -> Opened:
    from tieredkv.memory import spec
    from tieredkv.memory.files import read_header
    from tieredkv.memory.policies.adaptive import Adaptive
    from tieredkv.memory.policies.auto import is_auto
    from tieredkv.memory.policies.options import AUTO
    from tieredkv.runtimes.loading import resumed_name

    model, memory, device, dtype, compile, trained_length, revision, gpu_layers = chosen
    header = read_header(path)
    if memory is not None:
        memory, saved = short_spec(memory), spec.parse(header.spec)
        asked: Any = spec.parse(memory)
        spellings = [memory]
        if is_auto(asked) and isinstance(saved, Adaptive):  # it leaves the size to the state
            asked = replace(asked, budget=saved.budget, pins=saved.pins)
        if isinstance(asked, Adaptive) and isinstance(saved, Adaptive) and asked.bits in (AUTO, saved.bits):
            spellings.append(str(replace(asked, bits=AUTO)))  # an older note leaves out bits=8/4, then the default
            asked = replace(asked, bits=saved.bits)
        if asked != saved and header.notes.get(_MEMORY_NOTE) not in spellings:
            raise StateError(f"{path} was saved with --memory {saved}, not {memory}; leave --memory out")
    if dtype not in (None, header.dtype):
        raise StateError(f"{path} was saved with --dtype {header.dtype}, not {dtype}; leave --dtype out")
    if trained_length not in (None, header.trained_length):
        raise StateError(f"{path} was saved with another trained length; leave --trained-length out")
    if not (model or header.model):
        raise StateError(f"{path} does not name its model: give --model")
    runtime = load_runtime(
        resumed_name(header.model, model), device, header.dtype, revision=revision, gpu_layers=gpu_layers
    )

    from tieredkv.stream import Stream
    from tieredkv.stream.record import OWN_NOTES

    notes = {name: note for name, note in header.notes.items() if name not in OWN_NOTES}
    return Stream.load(runtime, None, path, compile=compile), notes


def sampling(temperature: float | None, top_p: float | None) -> dict[str, Any]:
    """Those that were given."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}")
    return {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}


def check_text(option: str, text: str | None) -> None:
    if text == "":
        raise InputError(f"{option} is empty")
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"{option} is not valid text in this terminal's encoding") from None


def state_to_resume(source: Path | None, state: Path | None) -> Path | None:
    if state:
        try:
            exists = state.exists()
        except OSError as error:
            raise StateError(f"cannot save {state} in {state.parent}: {error.strerror}") from None
        if exists and source and source.resolve() != state.resolve():
            raise StateError(f"--from {source} would replace {state}, which exists; give one of them, or a new name")
        if exists:
            return state
    return source


@contextmanager
def holding(state: Path | None) -> Iterator[None]:
    """Refuses at once a state that another command may save, or that cannot be saved, before work that would be lost.

    The lock is the system's, so it ends with the process.
    """
    if state is None:
        yield
        return
    from filelock import FileLock, Timeout

    path = hidden_beside(state, "tieredkv-lock")
    lock = FileLock(path, blocking=False)
    try:
        os.listdir(path.parent)  # noqa: PTH208 (filelock would make the folder)
        lock.acquire()
    except Timeout:
        raise StateError(f"{state} is in use by another command: wait for it, or read it with --from") from None
    except OSError as error:
        raise StateError(f"cannot save {state} in {state.parent}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
