"""Keeps Ctrl-C from stopping a piece of work half way."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def put_off() -> Iterator[None]:
    """A Ctrl-C during the block takes effect when it ends."""
    caught: list[int] = []
    try:
        with _caught_in(caught):
            yield
    finally:
        if caught:
            signal.raise_signal(signal.SIGINT)


def ignored() -> AbstractContextManager[None]:
    """A Ctrl-C during the block has no effect."""
    return _caught_in([])


@contextmanager
def _caught_in(caught: list[int]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
