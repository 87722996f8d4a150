"""`tieredkv chat`: its options, and every check that needs no model."""

from typing import Annotated

import typer

from tieredkv.cli import options, startup
from tieredkv.cli.inputs import Encoding
from tieredkv.documents import check_encoding, check_patterns
from tieredkv.errors import InputError

NEW_TOKENS = 1024


def chat(
    state: options.State = None,
    source: options.Source = None,
    system: Annotated[
        str | None,
        typer.Option("--system", "--pin", metavar="TEXT", help="The system message, which stays exact for good."),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"The most for one answer.  [default: {NEW_TOKENS}, or more if the model thinks]"
        ),
    ] = None,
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
    encoding: Encoding = None,
    exclude: options.Exclude = None,
    trained_length: options.TrainedLength = None,
    think: options.Think = None,
) -> None:
    """Talk with a model, in a conversation that never fills.

    Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands. With --state each turn is saved.
    """
    given = startup.sampling(temperature, top_p)
    startup.check_text("--system", system)
    startup.check_archive(archive)
    check_encoding(encoding)
    check_patterns(exclude or ())
    with startup.holding(state):
        resumed = startup.state_to_resume(source, state)
        stream, notes = startup.open_stream(
            resumed, model, memory, device, dtype, compile, trained_length, revision, gpu_layers
        )
        startup.set_archive(stream, archive, resumed, state)
        stream.think, stream.passage_tokens = think, passage_tokens

        from tieredkv.cli.terminal import Terminal
        from tieredkv.session.sampling import chat_options, generator

        stream.transcript.model.require_chat()
        if system and stream.tokens and system != stream.system:
            raise InputError(f"--system must come first, and {resumed} has begun already; it keeps what it pinned")
        if not stream.tokens:
            startup.instruct(stream, system or stream.system)
        sampling = chat_options(stream.runtime.generation_defaults, given) | {"draft": draft}
        if seed is not None:
            sampling["seed"] = generator(seed)  # with the number itself, every turn would draw the same
        max_new_tokens = max_new_tokens or stream.transcript.model.max_tokens(NEW_TOKENS, stream.transcript.options)
        if compile:
            startup.warm_up(stream)
        terminal = Terminal(stream, notes, state, max_new_tokens, sampling, encoding, exclude or (), quotes)
        del stream  # or its memory and its files would stay for good, with any text that is forgotten
        terminal.run()
