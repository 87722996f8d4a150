"""The file that `--plot` names."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tieredkv.cli.console import tell
from tieredkv.errors import InputError, UnsupportedError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def save_plot(figure: Any, path: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # a letter of a name, which is drawn as a box
            figure.savefig(path)
    except OSError as error:
        raise InputError(f"cannot write the plot {path}: {error.strerror}") from None
    tell(f"wrote {path}")


def check_plot(path: Path) -> None:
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
