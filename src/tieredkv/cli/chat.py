"""`tieredkv chat`: its options, and every check that needs no model."""

from typing import Annotated

import typer

from tieredkv.cli import options, startup
from tieredkv.cli.inputs import Encoding
from tieredkv.documents import check_encoding, check_patterns
from tieredkv.errors import InputError


def chat(
    state: options.State = None,
    source: options.Source = None,
    system: Annotated[
        str | None,
        typer.Option("--system", "--pin", metavar="TEXT", help="The system message, which stays exact for good."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most for one answer.")] = 1024,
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
    encoding: Encoding = None,
    exclude: options.Exclude = None,
    trained_length: options.TrainedLength = None,
    think: options.Think = None,
) -> None:
    """Talk with a model, in a conversation that never fills.

    Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands. With --state each turn is saved.
    """
    sampling = startup.sampling(temperature, top_p)
    startup.check_text("--system", system)
    startup.check_archive(archive)
    check_encoding(encoding)
    check_patterns(exclude or ())
    with startup.holding(state):
        resumed = startup.state_to_resume(source, state)
        stream, notes = startup.open_stream(resumed, model, memory, device, dtype, compile, trained_length, revision)
        startup.set_archive(stream, archive, resumed, state)
        stream.think = think

        from tieredkv.cli.terminal import Terminal

        if system and stream.tokens and system != stream.system:
            raise InputError(f"--system must come first, and {resumed} has begun already; it keeps what it pinned")
        stream.system = system or stream.system
        startup.seed(seed)
        if compile:
            startup.warm_up(stream)
        Terminal(stream, notes, state, max_new_tokens, sampling, encoding, exclude or ()).run()
