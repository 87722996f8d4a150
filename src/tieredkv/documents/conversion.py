"""Has the worker process convert a file, under limits on time and memory, and keeps the text on disk until needed."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from tieredkv.documents import limits
from tieredkv.documents.reading import EmptyError, NotTextError, Part, Reading, UnreadableError

_TICK = 0.05  # seconds between two looks at the worker
_PATIENCE = 6  # the clock may run this many times the limit on processor time, since the machine may be busy
_ERRORS = {error.__name__: error for error in (UnreadableError, EmptyError, NotTextError)}


class _Spool:
    """A temporary file with no name. Documents share one, since a folder may have more of them than can be open."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed when its last document is gone)
        weakref.finalize(self, self._file.close)
        self._lock, self.size = threading.Lock(), 0

    def append(self, data: bytes) -> range:
        with self._lock:
            start = self._file.seek(self.size)
            while data:
                data = data[self._file.write(data) :]
            self.size = self._file.tell()
            return range(start, self.size)

    def read(self, span: range) -> bytes:
        with self._lock:
            self._file.seek(span.start)
            return self._file.read(len(span))


class _Worker:
    """This side of worker.py. It takes one file at a time, and starts the process when there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        self._last_spool: Callable[[], _Spool | None] = lambda: None

    def convert(self, request: dict[str, Any], data: bytearray, reading: Reading) -> tuple[_Spool, list[range]]:
        with self._lock:
            spool = self._last_spool()
            if spool is None or spool.size > 256 * limits.MIB:  # a long walk then frees the disk as it goes
                self._last_spool = weakref.ref(spool := _Spool())
            try:
                if not self._is_ready():
                    self._start()
                with closing(self._answers(request, data, reading)) as answers:
                    spans = [spool.append(answer) for answer in answers]
            except BaseException:  # Ctrl-C too
                self.stop()
                raise
            # Memory that a library has left in use must not count against the next file.
            if self._excess or self._usage.memory_info().rss > limits.memory_limit(0) // 2:
                self.stop()
            return spool, spans

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # closes the pipes, and waits
                process.kill()

    def _is_ready(self) -> bool:
        """Asks the process, because one that was just killed can seem to be running until its last thread has ended."""
        if self._process is None:
            return False
        with suppress(OSError):
            self._process.stdin.write(b"null\n")
            self._process.stdin.flush()
        return bool(self._process.stdout.readline())

    def _start(self) -> None:
        """It imports from where this process does, except from the working directory, which may hold anything."""
        self.stop()
        home = Path(__file__).parents[2]
        paths = [path for path in map(Path, sys.path) if path == home or not _is_working_directory(path)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*paths, home]))}
        command = [sys.executable, "-P", "-m", "tieredkv.documents.worker"]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._process = subprocess.Popen(command, env=environment, cwd=home.anchor, **pipes)
        greeting = next((line for line in self._process.stdout if line.startswith(b"worker ")), None)
        if greeting is None:
            cause = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ImportError(f"the process that reads documents did not start ({cause})")
        self._usage = psutil.Process(int(greeting.split()[1]))  # on Windows, `_process` may be only a launcher

    def _answers(self, request: dict[str, Any], data: bytearray, reading: Reading) -> Generator[bytes]:
        self._size, self._text_size, self._excess = max(request["size"], len(data)), 0, ""
        finished = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(finished, self._usage.cpu_times()), daemon=True)
        watchdog.start()
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.writelines([json.dumps(request | {"length": len(data)}).encode(), b"\n", data])
                self._process.stdin.flush()
            while (answer := self._process.stdout.readline()) != b'["end"]\n':
                if answer.startswith(b'["size"'):
                    self._size = json.loads(answer)[1]
                elif answer.startswith(b'["excess"'):
                    raise reading.refusal(json.loads(answer)[1])
                elif answer.endswith(b"\n"):
                    self._text_size += len(answer)
                    yield answer
                else:
                    error = reading.refusal(self._excess or f"crashed its reader (exit status {self._process.wait()})")
                    error.may_pass = True  # the machine may be at fault
                    raise error
        finally:
            finished.set()
            watchdog.join()

    def _watch(self, finished: threading.Event, start: Any) -> None:
        waited = 0.0  # counted in ticks, so that it stands still while the program is suspended
        with suppress(psutil.Error):
            while not self._excess and not finished.wait(_TICK):
                waited += _TICK
                seconds = max(sum(self._usage.cpu_times()[:2]) - sum(start[:2]), waited / _PATIENCE)
                self._excess = limits.excess(self._size, self._text_size, self._usage.memory_info().rss, seconds)
            if self._excess:
                self._usage.kill()


_worker = _Worker()
atexit.register(_worker.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _Worker.__init__(_worker))


class Conversion:
    """The whole text of `file`, which is a real path or the content. `size` is that of the file as it is stored."""

    def __init__(self, reader: str, file: str | bytearray, size: int, reading: Reading) -> None:
        path, data = (file, bytearray()) if isinstance(file, str) else (None, file)
        request = {"reader": reader, "path": path, "size": size}
        request |= {"name": reading.name, "encoding": reading.encoding, "suffix": reading.suffix}
        self._spool, self._spans = _worker.convert(request, data, reading)

    def parts(self, reading: Reading) -> Iterator[Part]:
        """Gives the notes and the error, if any, where the reader gave them."""
        for span in self._spans:
            reading.done = (span.stop - self._spans[0].start) / (self._spans[-1].stop - self._spans[0].start)
            kind, *values = json.loads(self._spool.read(span))
            if kind == "part":
                yield Part(*values)
            elif kind == "note":
                reading.note(*values)
            else:
                error = _ERRORS[kind](values[0])
                error.cause, error.may_pass = values[1:]
                raise error


def _is_working_directory(path: Path) -> bool:
    with suppress(OSError):
        return not path.is_absolute() or path.samefile(os.curdir)
    return False
