"""`tieredkv compare`."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tieredkv.cli import options
from tieredkv.cli.inputs import name_of, read_text
from tieredkv.cli.loading import load_model
from tieredkv.cli.progress import printable, progress_bar, tell
from tieredkv.errors import InputError, UnsupportedError

DEFAULT_MEMORIES = ["adaptive:budget=256", "evict:budget=256", "sink:4,252"]
DEFAULT_LENGTH = 2048
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

File = Annotated[str, typer.Argument(metavar="FILE", help="A text file, or - for standard input.")]
Memories = Annotated[
    list[str] | None,
    typer.Option(
        "--memory", metavar="SPEC", help=f"A memory; repeat for more.  [default: {' '.join(DEFAULT_MEMORIES)}]"
    ),
]
Length = Annotated[
    int | None,
    typer.Option(
        "--length",
        metavar="N",
        help=f"Read the first N tokens.  [default: {DEFAULT_LENGTH}, or the trained length if that is less]",
    ),
]
NoFull = Annotated[
    bool, typer.Option("--no-full", help="Leave out the full cache, which is slow and large on a long text.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="PNG", help="Also draw loss and bytes by position (PNG, SVG or PDF).")
]


def compare(
    file: File,
    memories: Memories = None,
    length: Length = None,
    no_full: NoFull = False,
    as_json: AsJson = False,
    plot: Plot = None,
    model_name: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Measure memories beside the full cache, on your text.

    For each memory: cross-entropy, KL from the full cache and top-1 agreement over the second half of the tokens
    read, then bytes and speed. Past the model's trained length the full cache is no reference, so KL and agreement
    are left out.
    """
    if plot is not None:
        _check_plot(plot)
    text = read_text(file)

    from tieredkv.spec import parse

    specs = list(dict.fromkeys(str(parse(spec)) for spec in memories or DEFAULT_MEMORIES))

    from tieredkv.evaluate import comparison, report
    from tieredkv.evaluate.tokens import first_tokens
    from tieredkv.hf import trained_length

    if length is not None and length < comparison.SHORTEST:
        raise InputError(f"--length must be at least {comparison.SHORTEST}, not {length}")
    model, tokenizer = load_model(model_name, device, dtype)
    ids = first_tokens(tokenizer, text, length or min(DEFAULT_LENGTH, trained_length(model)))
    if length is not None and len(ids) < length:
        tell(f"{name_of(file)} has only {len(ids):,} tokens")
    with progress_bar() as bar:
        task = bar.add_task(f"Reading {len(ids):,} tokens", total=len(ids))
        result = comparison.compare(model, ids, specs, not no_full, lambda done, _: bar.update(task, completed=done))

    setting = {
        "model": model_name or options.DEFAULT_MODEL,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
    }
    summary = setting | report.summarise(result)
    title = printable("{model}, {dtype} on {device}".format(**setting))
    print(json.dumps(summary, indent=2) if as_json else f"{title}\n{report.render(summary)}")
    if plot is not None:
        from tieredkv.evaluate.plot import draw

        try:
            draw(result, title).savefig(plot)
        except OSError as error:
            raise InputError(f"cannot write the plot {plot}: {error.strerror}") from None
        tell(f"wrote {plot}")


def _check_plot(path: Path) -> None:
    """Find what would stop the plot now, before the long work."""
    if find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"cannot write the plot {path}: its name must end in one of {', '.join(PLOT_SUFFIXES)}")
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise InputError(f"cannot write the plot {path}: {error.strerror}") from None
    if not existed:
        path.unlink()
