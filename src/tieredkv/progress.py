"""Progress bars, on standard error."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress


def progress_bar(wanted: bool = True) -> "Progress":
    """A rich `Progress` that shows only on a terminal and leaves nothing behind. Descriptions are not markup."""
    # rich is slow to import, and a short answer shows no bar.
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = _console()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and console.is_terminal),
    )


@cache
def _console() -> "Console":
    """One for all, so that a bar that starts while another is shown goes below it."""
    from rich.console import Console

    return Console(stderr=True)
