"""`tieredkv inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from tieredkv.cli.console import printable
from tieredkv.cli.plots import check_plot, save_plot
from tieredkv.cli.policies import short_spec


def inspect(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A saved state.")],
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="PNG", help="Also draw it as a picture (PNG, SVG or PDF).")
    ] = None,
    row: Annotated[int, typer.Option(metavar="N", help="Which sequence, if the state holds a batch.")] = 0,
    memory: Annotated[
        str | None,
        typer.Option("--memory", metavar="FILE.py", help="The file of the state's policy, if it is your own."),
    ] = None,
) -> None:
    """Show what a state remembers. It needs no model.

    Bytes and slots by layer and head, the slots' weight by age, and which stretches of the text are exact, folded or
    faded.
    """
    if plot is not None:
        check_plot(plot)
    if memory is not None:
        short_spec(memory)

    from tieredkv.evaluate import inspection, inspection_report
    from tieredkv.memory.files import read_header

    archived = inspection_report.archive_of(state)
    if archived and not plot and not read_header(state).tokens_seen:  # all was skimmed
        print(printable(archived))
        return
    found = inspection.inspect(state, row)
    print(printable("\n\n".join(filter(None, [inspection_report.render(found), archived]))))
    if plot is not None:
        from tieredkv.evaluate.inspection_plot import draw

        save_plot(draw(found), plot)
