"""`tieredkv run`: its options, and every check that needs no model."""

import os
import stat
import sys
from typing import Annotated

import typer

from tieredkv.cli import options, starting
from tieredkv.cli.inputs import STANDARD_INPUT, read_text
from tieredkv.cli.progress import compile_notice, tell
from tieredkv.errors import InputError

DEFAULT_NEW_TOKENS = 256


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
    state: options.State = None,
    source: options.Source = None,
    model: options.Model = None,
    memory: options.Memory = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    compile: options.Compile = False,
) -> None:
    """Read files, then continue them or answer a prompt.

    Read once and ask many times:

    \b
      tieredkv run book.txt --state book.tkv
      tieredkv run --from book.tkv --prompt "What is it about?"
    """
    sampling = starting.sampling(temperature, top_p)
    if max_new_tokens is not None and max_new_tokens < 0:
        raise InputError(f"--max-new-tokens must be 0 or more, not {max_new_tokens}")
    starting.check_text("--prompt", prompt)
    starting.check_text("--pin", pin)
    resumed = starting.state_to_resume(source, state)
    if resumed and pin:
        raise InputError(f"--pin must come first, and {resumed} has begun already; it keeps what it pinned")
    texts = _texts(files or [], prompted=prompt is not None, resuming=resumed is not None)
    if max_new_tokens is None:
        # A continuation would be saved as if it were part of the document.
        max_new_tokens = 0 if state and texts and not prompt else DEFAULT_NEW_TOKENS

    opened = starting.open_stream(resumed, model, memory, device, dtype, compile)

    from tieredkv.cli.session import Session

    session = Session(*opened)
    starting.seed(seed)
    if compile and max_new_tokens:  # first, so that a refusal does not cost the reading
        starting.warm_up(session.stream)
    with compile_notice():
        session.read(pin, texts, prompt)
        session.write(max_new_tokens, sampling)
    if state:
        session.save(state)
    tell(session.summary() + (f"; saved to {state}" if state else ""))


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
