"""`tieredkv run`: its options, and every check that needs no model."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tieredkv.cli import options, startup
from tieredkv.cli.console import tell
from tieredkv.cli.inputs import Encoding, Input, is_input_begun, open_input, piped_input
from tieredkv.documents import STANDARD_INPUT, check_encoding, check_patterns
from tieredkv.errors import InputError

if TYPE_CHECKING:
    from tieredkv.stream import Stream


def run(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Texts, documents or folders to read, in order; - is standard input."),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A question, or text to continue, after the files and piped input."),
    ] = None,
    pin: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Instructions that come first and stay exact for good.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="[default: 256, more if the model thinks, or 0 when files go into --state with no prompt]"
        ),
    ] = None,
    state: options.State = None,
    source: options.Source = None,
    model: options.Model = None,
    revision: options.Revision = None,
    memory: options.Memory = None,
    device: options.Device = None,
    gpu_layers: options.GpuLayers = "auto",
    dtype: options.Dtype = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    compile: options.Compile = False,
    draft: options.Draft = True,
    archive: options.Archive = None,
    passage_tokens: options.PassageTokens = None,
    quotes: options.Quotes = False,
    skim: Annotated[
        bool, typer.Option("--skim", help="Only archive the files, which is thousands of times faster.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Take every file as plain text, with no name before it.")] = False,
    encoding: Encoding = None,
    exclude: options.Exclude = None,
    trained_length: options.TrainedLength = None,
    think: options.Think = None,
) -> None:
    """Read files, then continue them or answer a prompt.

    Read once and ask many times:

    \b
      tieredkv run book.pdf --state book.tkv
      tieredkv run --from book.tkv --prompt "What is it about?"
    """
    given = startup.sampling(temperature, top_p)
    if max_new_tokens is not None and max_new_tokens < 0:
        raise InputError(f"--max-new-tokens must be 0 or more, not {max_new_tokens}")
    startup.check_text("--prompt", prompt)
    startup.check_text("--pin", pin)
    startup.check_archive(archive)
    check_encoding(encoding)
    check_patterns(exclude or ())
    if skim and (archive == startup.OFF or not (state or prompt)):
        raise InputError("--skim puts files in the archive alone, so it needs one, and --prompt or --state")
    with startup.holding(state):
        resumed = startup.state_to_resume(source, state)
        if resumed and pin:
            raise InputError(f"--pin must come first, and {resumed} has begun already; it keeps what it pinned")
        inputs = _inputs(files or [], prompt is not None, raw, encoding, exclude or [])
        if not resumed:
            _check_for_text(inputs, prompt)
        if max_new_tokens is None and state and inputs and not prompt:
            max_new_tokens = 0  # a continuation would be saved as if it were part of the document

        stream, notes = startup.open_stream(
            resumed, model, memory, device, dtype, compile, trained_length, revision, gpu_layers
        )
        startup.set_archive(stream, archive, resumed, state)
        stream.think, stream.passage_tokens = think, passage_tokens
        stream.embeds_questions = state is not None
        if skim and not stream.archive:
            raise InputError(f"--skim needs an archive, and {resumed} has none: give it one with --archive unlimited")

        from tieredkv.cli.job import Job

        job = Job(stream, notes, quotes)
        if compile and max_new_tokens != 0:  # first, so that a refusal does not cost the reading
            startup.warm_up(stream)
        job.read(pin, inputs, skim, raw)
        sampling = _sampling(stream, given, seed, bool(prompt)) | {"draft": draft}
        job.write(prompt, max_new_tokens, sampling, must_search=archive not in (None, startup.OFF))
        if state:
            job.save(state)
    tell(job.summary() + (f"; saved to {state}" if state else ""))


def _sampling(stream: "Stream", given: dict[str, Any], seed: int | None, is_asked: bool) -> dict[str, Any]:
    """Greedy unless the user says otherwise, or the model will think: greedy thoughts can loop and never answer."""
    from tieredkv.session.sampling import chat_options

    if is_asked and not given and stream.transcript.model.will_think(stream.transcript.options):
        return chat_options(stream.runtime.generation_defaults, {}) | {"seed": seed or 0}  # it stays repeatable
    options = {"do_sample": True, **given} if given and given.get("temperature") != 0 else {}
    return options if seed is None else options | {"seed": seed}


def _inputs(files: list[str], prompted: bool, raw: bool, encoding: str | None, exclude: list[str]) -> list[Input]:
    """Opens them all now, so that what cannot be read is refused before a model is loaded."""
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("standard input (-) can be read only once")
    inputs = [open_input(path, raw=raw, encoding=encoding, exclude=exclude) for path in files]
    # Files with no prompt leave standard input alone, as they do in cat, so that a shell can loop over their names.
    if STANDARD_INPUT in files or (files and not prompted):
        return inputs
    if prompted and is_input_begun():
        tell("standard input is a file that another program has begun to read; give - as a file to read the rest")
    elif piped := piped_input(raw, encoding):
        inputs.append(piped._replace(apart=bool(files)))
    return inputs


def _check_for_text(inputs: list[Input], prompt: str | None) -> None:
    """For a new stream. In a saved one, an empty folder still has a use: it drops the files that it once had."""
    if not inputs and prompt is None:
        raise InputError("there is nothing to read: give a file, --prompt, or text on standard input")
    for each in inputs:
        if each.folder and not each.documents:
            raise each.folder.refusal()
