"""Progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def progress_bar(wanted: bool = True) -> Progress:
    """A rich `Progress` that shows only on a terminal and leaves nothing behind. Descriptions are not markup."""
    console = Console(stderr=True)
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
