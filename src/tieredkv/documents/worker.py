"""The process in which the readers run, so that one that crashes or hangs costs only its file.

A request is a line of JSON, followed by the file's bytes if it gives no path. Each answer is a line of JSON: a list
that starts with "size", "note", "part", the name of an error, "excess" (over a limit) or "end". The request `null`
asks whether the process is alive, and gets "end".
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


def main() -> None:
    # The parent decides what Ctrl-C ends, except on Windows, where it cannot act while it waits for an answer.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    incoming, outgoing, lifeline = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", 1, newline="\n"), os.dup(2)
    for descriptor in (0, 1, 2):  # what a library prints must not pass for an answer
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    if sys.platform == "linux":
        import fcntl
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not leave the user's text in a file
        # SIGIO ends this process when the parent's end of the pipe closes, even while a library holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with suppress(OSError):  # if the machine runs out of memory, this is the process to end
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(incoming, requests), daemon=True).start()
    print("\nworker", os.getpid(), file=outgoing)
    while True:
        request, data = requests.get()
        if request:
            _convert(lambda *answer: print(json.dumps(answer), file=outgoing), request, data)
        print(json.dumps(["end"]), file=outgoing)


def _receive(incoming: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    try:
        for request in map(json.loads, incoming):
            requests.put((request, incoming.read(request["length"]) if request else b""))
    finally:  # the parent is gone
        os._exit(0)


def _convert(send: Callable[..., None], request: dict[str, Any], data: bytes) -> None:
    reading = Reading(request["name"], request["encoding"], lambda note: send("note", note), request["suffix"])
    reader, path, size, characters = request["reader"], request["path"], max(request["size"], len(data)), 0
    try:
        with reading.naming_failures(), Path(path).open("rb") if path else io.BytesIO(data) as file:
            if reader == formats.ZIPPED:
                reader, unpacked = formats.look_into_zip(file, request["size"], reading)
                send("size", size := size + unpacked)
            for part in cleaned(import_module(reader).read(file, reading), reading):
                characters += len(part.text)
                if characters > limits.unpacking_limit(request["size"]):
                    send("excess", limits.BOMB)
                    break
                send("part", part.text, part.page, part.section)
    except UnreadableError as error:
        send(type(error).__name__, str(error), error.cause, error.may_pass)
    except MemoryError:
        send("excess", limits.excess(size, 0, memory=sys.maxsize, seconds=0))


if __name__ == "__main__":
    main()
