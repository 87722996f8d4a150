"""`tieredkv calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from tieredkv.cli import options
from tieredkv.cli.inputs import Encoding, Opening
from tieredkv.cli.loading import chosen_memory, load_runtime
from tieredkv.cli.plots import check_plot, save_plot
from tieredkv.cli.progress import compile_notice, printable, tell


def calibrate(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A text or document to use, not random tokens; - is standard input."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="PNG", help="Also draw the map as a picture (PNG, SVG or PDF).")
    ] = None,
    encoding: Encoding = None,
    model_name: options.Model = None,
    memory: options.Memory = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Find the model's retrieval heads, keep the result, and show them as a map.

    The first use of a model does this by itself, with random tokens. This replaces what was kept for the model in
    this dtype. Saved states keep the layout that they have.
    """
    if plot is not None:
        check_plot(plot)
    opening = None if file is None else Opening(file, encoding)

    from tieredkv import spec

    policy = spec.parse(chosen_memory(memory, model_name))

    from tieredkv import calibrations
    from tieredkv.engine.memory import Memory
    from tieredkv.evaluate import head_map
    from tieredkv.evaluate.tokens import first_tokens

    runtime = load_runtime(model_name, device, dtype, allow_bfloat16=False)
    Memory(policy, runtime.new_cache("exact").architecture.shapes)  # refuses a bad budget while nothing is replaced
    tokenizer = runtime.tokenizer
    with compile_notice():
        scores = runtime.calibrate(
            (lambda count: first_tokens(tokenizer, opening.text(tokenizer, count), count)) if opening else None
        )
    cache = runtime.new_cache(str(policy))
    tell(f"kept in {calibrations.path_of(cache.architecture.fingerprint)}")
    title = printable(f"{model_name or options.DEFAULT_MODEL}, {cache.architecture.dtype}")
    print(f"{title}\n{head_map.render(scores, cache)}")
    if plot is not None:
        from tieredkv.evaluate.plot import draw_heads

        save_plot(draw_heads(scores, head_map.retrieval_heads(cache), title), plot)
