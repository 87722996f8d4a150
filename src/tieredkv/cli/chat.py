"""`tieredkv chat`: its options, and every check that needs no model."""

from typing import Annotated

import typer

from tieredkv.cli import options, starting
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
    memory: options.Memory = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    compile: options.Compile = False,
) -> None:
    """Talk with a model, in a conversation that never fills.

    Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands. With --state each turn is saved.
    """
    sampling = starting.sampling(temperature, top_p)
    starting.check_text("--system", system)
    resumed = starting.state_to_resume(source, state)
    stream, notes = starting.open_stream(resumed, model, memory, device, dtype, compile)

    from tieredkv.cli.terminal import Terminal
    from tieredkv.stream.chat import SYSTEM_NOTE

    if system and resumed and system != notes.get(SYSTEM_NOTE):
        raise InputError(f"--system must come first, and {resumed} has begun already; it keeps what it pinned")
    starting.seed(seed)

    if compile:
        starting.warm_up(stream)
    Terminal(stream, notes | ({SYSTEM_NOTE: system} if system else {}), state, max_new_tokens, sampling).run()
