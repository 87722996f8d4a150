"""A reader that does what its file says, as a faulty library might."""

import ctypes
import os
import re
import sys
import time
from pathlib import Path

from tieredkv.documents import Part


def read(file, reading):
    order, _, argument = file.read().decode().partition(" ")
    if order == "crash":
        yield Part("The start")
        ctypes.string_at(0) if sys.platform != "win32" else os.abort()
    elif order == "sleep":
        time.sleep(600)
    elif order == "spin":  # with the GIL held
        if argument:
            Path(argument).write_text(f"{os.getpid()}\n")
        re.match("(a+)+b", "a" * 100)
    elif order == "grow":
        held = []
        while True:
            held.append(b"x" * 2**20)
    elif order == "gulp":
        b"x" * 2**55
    elif order == "repeat":
        while True:
            yield Part("x" * 2**20)
    elif order == "print":
        os.write(1, b'["part", "forged", null, null]\n')
        os.write(2, b"a warning\n" * 100_000)
    elif order == "modules":
        yield Part(" ".join(sys.modules))
    elif order == "count":
        with Path(argument).open("a") as tally:
            tally.write("x")
    elif order == "fail":
        yield Part("The start", section="slide 1")
        reading.note("a remark")
        raise KeyError("lost")
    yield Part(f"{order} by ")
    yield Part(str(os.getpid()))
