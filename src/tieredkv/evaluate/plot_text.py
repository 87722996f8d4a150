"""The user's own words in a picture. It needs matplotlib, from the `plot` extra."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_TITLE_WIDTH = 90


def set_title(figure: Figure, title: str) -> None:
    # Fonts fail on the surrogates of a name that is not UTF-8, and SVG allows no control characters.
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in title)
    # Matplotlib's own wrapping parses what it measures as mathematics, whatever parse_math says.
    figure.suptitle(textwrap.fill(shown, _TITLE_WIDTH), **AS_TEXT)
