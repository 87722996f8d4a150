"""Trying a grammar in a process of its own, which runs this file.

llguidance limits much of its work, but not all: a small schema can overflow its stack, or keep it busy for minutes. It
cannot be interrupted, so the server builds only the grammars that such a process has survived.
"""

import hashlib
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

SECONDS, MEMORY_MIB = 1, 128  # the seconds are the processor's, so a busy machine refuses no more than an idle one
STACK_BYTES = 8 << 20  # that the server's threads need. The check gets half
_LONGEST_WAIT = 30  # seconds, for a system that sets no limits
_STEPS = 16
_REMEMBERED = 4096
_READY = b"ready"

_survived: set[bytes] = set()


def survives(lark: str) -> bool:
    """Whether it is safe to build. It may still be wrong."""
    name = hashlib.sha256(grammar := lark.encode()).digest()
    if name in _survived:
        return True
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar, capture_output=True, timeout=_LONGEST_WAIT
        )
    except subprocess.TimeoutExpired:
        return False
    if _READY not in done.stdout:
        raise RuntimeError(f"the check of a grammar did not start: {done.stderr.decode(errors='replace')}")
    if not done.returncode:
        if len(_survived) >= _REMEMBERED:
            _survived.clear()
        _survived.add(name)
    return not done.returncode


def _follow(lark: str, finished: threading.Event) -> None:
    """Some of the work is put off until the first tokens."""
    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    for _ in range(_STEPS):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[:128]) if bias]
        if not allowed or not matcher.consume_token(allowed[len(allowed) // 2]):
            break
    finished.set()


def _limit() -> None:
    with suppress(ImportError):
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: SECONDS, resource.RLIMIT_DATA: MEMORY_MIB << 20}
        for kind, most in limits.items():
            with suppress(ValueError, OSError):  # it is lower already, or the system has no such limit
                resource.setrlimit(kind, (most, most))


def _main() -> None:
    lark, finished = sys.stdin.buffer.read().decode(), threading.Event()
    print(_READY.decode(), flush=True)
    _limit()
    threading.stack_size(STACK_BYTES // 2)
    thread = threading.Thread(target=_follow, args=(lark, finished))
    thread.start()
    thread.join()
    sys.exit(not finished.is_set())


if __name__ == "__main__":
    _main()
