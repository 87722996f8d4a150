"""The process in which the readers run, so that one that crashes or hangs costs only its file.

A request is a line of JSON, followed by the file's bytes if it gives no path. Each answer is a line of JSON: a list
that starts with "size", "note" or "part", and last of all with "end" or "error".
"""

import io
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from tieredkv.documents import formats, limits
from tieredkv.documents.reading import Reading, UnreadableError, cleaned

READY = b"tieredkv worker "
Request = dict[str, Any]


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    incoming, outgoing, lifeline = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), os.dup(2)
    for descriptor in (0, 1, 2):  # what a library prints must not pass for an answer
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    if sys.platform == "linux":
        import fcntl

        # SIGIO ends this process when the parent's end of the pipe closes, even while a library holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with suppress(OSError):  # if the machine runs out of memory, this is the process to end
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[tuple[Request, bytes]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(incoming, requests.put), daemon=True).start()
    outgoing.write(b"\n%s%d\n" % (READY, os.getpid()))

    def send(*answer: object) -> None:
        outgoing.write(json.dumps(answer).encode() + b"\n")
        if answer[0] != "part":
            outgoing.flush()

    outgoing.flush()
    while True:
        try:
            _convert(*requests.get(), send)
            send("end")
        except UnreadableError as error:
            send("error", type(error).__name__, str(error), error.cause, error.may_pass)
        except MemoryError:
            send("memory")


def _receive(incoming: IO[bytes], put: Callable[[tuple[Request, bytes]], None]) -> None:
    try:
        for request in map(json.loads, incoming):
            put((request, incoming.read(request["length"])))
    finally:  # the parent is gone
        os._exit(0)


def _convert(request: Request, data: bytes, send: Callable[..., None]) -> None:
    reading = Reading(request["name"], request["encoding"], lambda note: send("note", note), request["suffix"])
    with reading.naming_failures(), Path(request["path"]).open("rb") if request["path"] else io.BytesIO(data) as file:
        reader, size = request["reader"], max(request["size"], len(data))
        _restrict(size)
        if reader == formats.ZIPPED:
            reader, unpacked = formats.look_into_zip(file, request["size"], reading)
            _restrict(size := size + unpacked)
        send("size", size)
        characters = 0
        for part in cleaned(import_module(reader).read(file, reading), reading):
            characters += len(part.text)
            if characters > limits.unpacking_limit(request["size"]):
                return send("bomb")
            send("part", part.text, part.page, part.section)


def _restrict(size: int) -> None:
    """The parent watches the memory. This stops what grows too fast for that, and leaves no core dump."""
    if sys.platform != "win32":
        import resource

        for kind, limit in {resource.RLIMIT_DATA: 2 * limits.memory_limit(size), resource.RLIMIT_CORE: 0}.items():
            with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
                resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
