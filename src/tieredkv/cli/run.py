"""`tieredkv run`: its options, and every check that needs no model."""

import os
import stat
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Annotated

import typer

from tieredkv.cli import options, startup
from tieredkv.cli.console import compile_notice, tell
from tieredkv.cli.inputs import STANDARD_INPUT, Encoding
from tieredkv.documents import Document, find
from tieredkv.errors import InputError

DEFAULT_NEW_TOKENS = 256


def run(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="Texts, documents or folders to read, in order; - is standard input."),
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
    revision: options.Revision = None,
    memory: options.Memory = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    compile: options.Compile = False,
    archive: options.Archive = None,
    skim: Annotated[
        bool, typer.Option("--skim", help="Only archive the files, which is thousands of times faster.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Take every file as plain text, with no name before it.")] = False,
    encoding: Encoding = None,
    trained_length: options.TrainedLength = None,
    think: options.Think = None,
) -> None:
    """Read files, then continue them or answer a prompt.

    Read once and ask many times:

    \b
      tieredkv run book.pdf --state book.tkv
      tieredkv run --from book.tkv --prompt "What is it about?"
    """
    sampling = startup.sampling(temperature, top_p)
    if max_new_tokens is not None and max_new_tokens < 0:
        raise InputError(f"--max-new-tokens must be 0 or more, not {max_new_tokens}")
    startup.check_text("--prompt", prompt)
    startup.check_text("--pin", pin)
    startup.check_archive(archive)
    if skim and (archive == startup.OFF or not (state or prompt)):
        raise InputError("--skim puts files in the archive alone, so it needs one, and --prompt or --state")
    with startup.holding(state):
        resumed = startup.state_to_resume(source, state)
        if resumed and pin:
            raise InputError(f"--pin must come first, and {resumed} has begun already; it keeps what it pinned")
        paths = _paths(files or [], prompted=prompt is not None, resuming=resumed is not None)
        documents = _documents(paths, raw, encoding)
        if max_new_tokens is None:
            # A continuation would be saved as if it were part of the document.
            max_new_tokens = 0 if state and paths and not prompt else DEFAULT_NEW_TOKENS

        stream, notes = startup.open_stream(resumed, model, memory, device, dtype, compile, trained_length, revision)
        startup.set_archive(stream, archive, resumed, state)
        stream.think = think
        if skim and not stream.archive:
            raise InputError(f"--skim needs an archive, and {resumed} has none: give it one with --archive SIZE")

        from tieredkv.cli.job import Job

        job = Job(stream, notes)
        startup.seed(seed)
        if compile and max_new_tokens:  # first, so that a refusal does not cost the reading
            startup.warm_up(stream)
        with compile_notice():
            job.read(pin, documents, skim, raw)
            job.write(prompt, max_new_tokens, sampling, must_search=archive not in (None, startup.OFF))
        if state:
            job.save(state)
    tell(job.summary() + (f"; saved to {state}" if state else ""))


def _documents(paths: list[str], raw: bool, encoding: str | None) -> Iterator[Document]:
    """The first of each path is looked at now, so that what cannot be read is refused before a model is loaded."""
    each = (find(path, raw=raw, encoding=encoding, note=tell) for path in paths)
    return chain.from_iterable([chain([next(documents)], documents) for documents in each])


def _paths(files: list[str], prompted: bool, resuming: bool) -> list[str]:
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("standard input (-) can be read only once")
    if files:
        return files
    if prompted:
        # Reading it unasked would swallow the input of a shell loop that asks questions.
        if not resuming and _input_is_piped():
            tell("standard input is not read with --prompt unless - is given as a file")
        return []
    if sys.stdin and not sys.stdin.isatty() and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        return [STANDARD_INPUT]
    if not resuming:
        raise InputError("there is nothing to read: give a file, --prompt, or text on standard input")
    return []


def _input_is_piped() -> bool:
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
