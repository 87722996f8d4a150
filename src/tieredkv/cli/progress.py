"""Notes for the user, on standard error."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.errors import ArchiveFullWarning, UntestedVersionWarning

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with the characters that would drive a terminal spelled out. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def tell(message: str) -> None:
    """Write one line."""
    print("tieredkv:", printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


@contextmanager
def telling_warnings() -> Iterator[None]:
    """Our own warnings are one line each, like every other note."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is ArchiveFullWarning:
            tell(f"{message}; --archive SIZE gives it more room")
        elif category is UntestedVersionWarning:
            tell(str(message))
        else:
            usual(message, category, *place, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextmanager
def compile_notice() -> Iterator[None]:
    """Explains the pause if Numba has to compile, which it does only when its cache lacks a kernel."""
    from numba.core import event

    class Notice(event.Listener):
        told = False

        def on_start(self, _: event.Event) -> None:
            if not self.told:
                self.told = True
                tell("compiling the CPU kernels; later runs reuse them")

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Notice()):
        yield
