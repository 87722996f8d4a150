"""A contender in a process of its own, which sleeps on its pipe between calls."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

CLASSES = {
    "ours": ("speed_torch", "Ours"),
    "ours-compiled": ("speed_torch", "OursCompiled"),
    "dynamic": ("speed_torch", "Dynamic"),
    "static": ("speed_torch", "Static"),
    "static-compiled": ("speed_torch", "StaticCompiled"),
    "llama-16": ("speed_llama", "Llama16"),
    "llama-8": ("speed_llama", "Llama8"),
    "llama": ("speed_llama", "Llama"),
    "gguf": ("speed_stream", "InLlama"),
    "gguf-1024": ("speed_stream", "InLlama"),
}


class WorkerError(Exception):
    """The process has ended, and has said why on standard error."""


def make_contender(name, setup):
    module, kind = CLASSES[name]
    return getattr(import_module(module), kind)(setup)


class Worker:
    def __init__(self, name, setup):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, __file__], **pipes)
        _send((name, setup), self._process.stdin)

    def call(self, method, *arguments):
        try:
            _send((method, arguments), self._process.stdin)
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerError(f"its process ended with status {self._process.wait()} in {method}") from None

    def close(self):
        self._process.terminate()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.stdout.close()


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def serve():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    contender = make_contender(*pickle.load(requests))
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        _send(getattr(contender, method)(*arguments), replies)


if __name__ == "__main__":
    serve()
