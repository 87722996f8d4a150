"""Has the worker process convert a file, under limits on time and memory, and keeps the text on disk until needed."""

import atexit
import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tieredkv.documents import limits
from tieredkv.documents.reading import EmptyError, NotTextError, Part, Reading, UnreadableError
from tieredkv.documents.worker import READY, Request

_TICK = 0.05  # seconds between two looks at the worker
_PATIENCE = 6  # the clock may run this many times the limit on processor time, since the machine may be busy
_SPOOL_SIZE = 256 * limits.MIB
_LENGTH = 4  # bytes before each answer in a spool, which give its length
_ERRORS = {error.__name__: error for error in (EmptyError, NotTextError)}


class _Worker:
    def __init__(self) -> None:
        import psutil

        # It imports from where this process does, except from the working directory, which may hold anything.
        home = Path(__file__).parents[2]
        paths = [path for path in map(Path, sys.path) if path.is_absolute() and not _is_working_directory(path)]
        search_path = os.pathsep.join(map(str, paths if home in paths else [*paths, home]))
        command = [sys.executable, "-P", "-c", f"from {__package__}.worker import serve; serve()"]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}, cwd=home.anchor, **pipes)
        self._size, self._excess = 0, ""
        try:
            ready = next((line for line in self.process.stdout if line.startswith(READY)), None)
            if ready is None:
                cause = self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise OSError(errno.ECHILD, f"the process that reads documents did not start ({cause})")
            self._usage = psutil.Process(int(ready.removeprefix(READY)))  # on Windows, `process` is only a launcher
        except BaseException:
            self.stop()
            raise
        self._most_memory = psutil.virtual_memory().total // 2

    def convert(self, request: Request, copy: IO[bytes] | None, keep: Callable[[bytes], object]) -> str | None:
        """Gives each answer to `keep`. Returns why the file is to be refused whole, if it is."""
        self._size, finished = max(request["size"], request["length"]), threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(finished, self._seconds()), daemon=True)
        watchdog.start()
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                if copy:
                    shutil.copyfileobj(copy, self.process.stdin)
                self.process.stdin.flush()
            for line in self.process.stdout:
                if line.startswith(b'["size"'):
                    self._size = json.loads(line)[1]
                elif line.startswith(b'["memory"'):
                    return self._over_memory()
                elif line.startswith(b'["bomb"'):
                    return limits.BOMB
                else:
                    keep(line)
                    if line.startswith((b'["end"', b'["error"')) and line.endswith(b"\n"):
                        return None
            return self._excess or f"crashed the library that reads it (exit status {self.process.wait()})"
        finally:
            finished.set()
            watchdog.join()

    def is_fit(self) -> bool:
        """Memory that earlier files have left in use must not count against the next."""
        import psutil

        with suppress(psutil.Error):
            is_alive = not self._excess and self.process.poll() is None
            return is_alive and self._usage.memory_info().rss < limits.memory_limit(0) // 2
        return False

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # closes the pipes, and waits
            pass

    def _watch(self, finished: threading.Event, start: float) -> None:
        import psutil

        waited = 0.0  # counted in ticks, so that it stands still while the program is suspended
        with suppress(psutil.Error):
            while not self._excess and not finished.wait(_TICK):
                waited += _TICK
                if self._usage.memory_info().rss > self._memory_limit():
                    self._excess = self._over_memory()
                elif max(self._seconds() - start, waited / _PATIENCE) > (seconds := limits.time_limit(self._size)):
                    self._excess = f"may be a bomb: it takes more than the limit of {seconds:,.0f} seconds for its size"
        if self._excess:
            self.process.kill()

    def _seconds(self) -> float:
        return sum(self._usage.cpu_times()[:2])

    def _memory_limit(self) -> int:
        return min(limits.memory_limit(self._size), self._most_memory)

    def _over_memory(self) -> str:
        return f"may be a bomb: it needs more than the limit of {self._memory_limit() // limits.MIB:,} MiB of memory"


class _Spool:
    """A temporary file with no name. Documents share one, since a folder may have more of them than can be open."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed when the last of its documents is gone)
        weakref.finalize(self, self._file.close)
        self._lock, self.size = threading.Lock(), 0

    def append(self, answer: bytes) -> None:
        unwritten = len(answer).to_bytes(_LENGTH) + answer
        with self._lock:
            self._file.seek(self.size)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self.size = self._file.tell()

    def answer_at(self, position: int) -> tuple[bytes, int]:
        """With the position of the next."""
        with self._lock:
            self._file.seek(position)
            return self._file.read(int.from_bytes(self._file.read(_LENGTH))), self._file.tell()


class _Converter:
    """Takes one file at a time, and holds the worker between files."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._last_spool: Callable[[], _Spool | None] = lambda: None

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def convert(self, request: Request, copy: IO[bytes] | None, reading: Reading) -> tuple[_Spool, int, int]:
        with self._lock:
            spool = self._last_spool()
            if spool is None or spool.size > _SPOOL_SIZE:
                self._last_spool = weakref.ref(spool := _Spool())
            if self._worker and not self._worker.is_fit():
                self.stop()
            self._worker = worker = self._worker or _Worker()
            start = spool.size
            try:
                if failure := worker.convert(request, copy, spool.append):
                    error = reading.refusal(failure)
                    error.may_pass = failure != limits.BOMB  # the machine may be at fault
                    raise error
            except BaseException:  # Ctrl-C too
                self.stop()
                raise
            if not worker.is_fit():
                self.stop()
            return spool, start, spool.size


_converter = _Converter()
atexit.register(_converter.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_converter.reset)


class Conversion:
    """The whole text of `file`, which is a real path or a copy. `size` is that of the file as it is stored."""

    def __init__(self, reader: str, file: str | IO[bytes], size: int, reading: Reading) -> None:
        path, copy = (file, None) if isinstance(file, str) else (None, file)
        request = {"reader": reader, "path": path, "size": size, "length": copy.tell() if copy else 0}
        request |= {"name": reading.name, "encoding": reading.encoding, "suffix": reading.suffix}
        if copy:
            copy.seek(0)
        self._spool, self._start, self._end = _converter.convert(request, copy, reading)

    def parts(self, reading: Reading) -> Iterator[Part]:
        """Gives the notes and the error, if any, where the reader gave them."""
        position = self._start
        while position < self._end:
            answer, position = self._spool.answer_at(position)
            reading.done = (position - self._start) / (self._end - self._start)
            kind, *values = json.loads(answer)
            if kind == "part":
                yield Part(*values)
            elif kind == "note":
                reading.note(*values)
            elif kind == "error":
                error = _ERRORS.get(values[0], UnreadableError)(values[1])
                error.cause, error.may_pass = values[2:]
                raise error


def _is_working_directory(path: Path) -> bool:
    try:
        return path.samefile(os.curdir)
    except OSError:
        return False
