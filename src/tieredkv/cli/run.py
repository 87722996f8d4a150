"""`tieredkv run`: its options, and every check that needs no model."""

import math
import os
import stat
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tieredkv.cli import options
from tieredkv.cli.inputs import STANDARD_INPUT, read_text
from tieredkv.cli.loading import chosen_memory, keep_compiled_code, load_model
from tieredkv.cli.progress import compile_notice, tell
from tieredkv.errors import InputError, StateError

if TYPE_CHECKING:
    from tieredkv.cli.session import Session

DEFAULT_NEW_TOKENS = 256
_MEMORY_NOTE = "memory"  # the spec as it was asked for, since pinning changes the cache's


def run(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="Texts to read, in order; - is standard input.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A question, or text to continue, after the files.")
    ] = None,
    pin: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Instructions that come first and stay exact for good.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", help=f"[default: {DEFAULT_NEW_TOKENS}, or 0 when files are read into --state with no prompt]"
        ),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Resume from this file if it exists, and save to it.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Resume from this file and leave it alone.")
    ] = None,
    model: options.Model = None,
    memory: options.Memory = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample at this temperature.  [default: 0, greedy]")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Make sampling repeatable.")] = None,
    compile: options.Compile = False,
) -> None:
    """Read files, then continue them or answer a prompt.

    Read once and ask many times:

    \b
      tieredkv run book.txt --state book.tkv
      tieredkv run --from book.tkv --prompt "What is it about?"
    """
    sampling = _sampling(temperature, top_p)
    if max_new_tokens is not None and max_new_tokens < 0:
        raise InputError(f"--max-new-tokens must be 0 or more, not {max_new_tokens}")
    _check_text("--prompt", prompt)
    _check_text("--pin", pin)
    resumed = _state_to_resume(source, state)
    if resumed and pin:
        raise InputError(f"--pin must come first, and {resumed} has begun already; it keeps what it pinned")
    texts = _texts(files or [], prompted=prompt is not None, resuming=resumed is not None)
    if max_new_tokens is None:
        # A continuation would be saved as if it were part of the document.
        max_new_tokens = 0 if state and texts and not prompt else DEFAULT_NEW_TOKENS

    if compile:
        keep_compiled_code()
    chosen = (model, memory, device, dtype, compile)
    session = _resume(resumed, *chosen) if resumed else _begin(*chosen)

    import torch

    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed % 2**64)
    with compile_notice():
        if compile and max_new_tokens:  # first, so that a refusal does not cost the reading
            tell("compiling the step; the first time for a model this takes minutes")
            session.stream.warm_up()
        session.read(pin, texts, prompt)
        session.write(max_new_tokens, sampling)
    if state:
        session.save(state)
    tell(session.summary() + (f"; saved to {state}" if state else ""))


def _begin(model: str | None, memory: str | None, device: str | None, dtype: str | None, compile: bool) -> "Session":
    memory = chosen_memory(memory, model)
    loaded = load_model(model, device, dtype)

    from tieredkv.cli.session import Session
    from tieredkv.stream import Stream

    with compile_notice():  # a first use calibrates
        return Session(Stream(*loaded, memory, compile=compile), {_MEMORY_NOTE: memory})


def _resume(
    path: Path, model: str | None, memory: str | None, device: str | None, dtype: str | None, compile: bool
) -> "Session":
    from tieredkv import spec
    from tieredkv.memory.files import read_header

    header = read_header(path)
    if memory is not None:
        memory, saved = str(spec.parse(memory)), str(spec.parse(header.spec))
        if memory not in (saved, header.notes.get(_MEMORY_NOTE)):
            raise StateError(f"{path} was saved with --memory {saved}, not {memory}; leave --memory out")
    if dtype not in (None, header.dtype):
        raise StateError(f"{path} was saved with --dtype {header.dtype}, not {dtype}; leave --dtype out")
    if not (model or header.model):
        raise StateError(f"{path} does not name its model: give --model")
    loaded = load_model(model or header.model, device, header.dtype)

    from tieredkv.cli.session import Session
    from tieredkv.stream import Stream

    return Session(Stream.load(*loaded, path, compile=compile), header.notes)


def _sampling(temperature: float | None, top_p: float | None) -> dict[str, Any]:
    if temperature is not None and not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}")
    given = {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    return {"do_sample": True, **given} if given and temperature != 0 else {}


def _check_text(option: str, text: str | None) -> None:
    if text == "":
        raise InputError(f"{option} is empty")
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"{option} is not valid text in this terminal's encoding") from None


def _state_to_resume(source: Path | None, state: Path | None) -> Path | None:
    """Also makes sure that the state can be saved, before the work that would be lost."""
    if state:
        try:
            tempfile.TemporaryFile(dir=state.resolve().parent).close()
            exists = state.exists()
        except OSError as error:
            raise StateError(f"cannot save {state} in {state.parent}: {error.strerror}") from None
        if exists and source and source.resolve() != state.resolve():
            raise StateError(f"--from {source} would replace {state}, which exists; give one of them, or a new name")
        if exists:
            return state
    return source


def _texts(files: list[str], prompted: bool, resuming: bool) -> list[str]:
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("standard input (-) can be read only once")
    if files:
        return [read_text(file) for file in files]
    if prompted:
        # Reading it unasked would swallow the input of a shell loop that asks questions.
        if not resuming and _input_is_piped():
            tell("standard input is not read with --prompt unless - is given as a file")
        return []
    if sys.stdin and not sys.stdin.isatty() and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        return [read_text(STANDARD_INPUT)]
    if not resuming:
        raise InputError("there is nothing to read: give a file, --prompt, or text on standard input")
    return []


def _input_is_piped() -> bool:
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
