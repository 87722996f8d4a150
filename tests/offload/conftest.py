"""Gives llama.cpp a device. That lasts as long as the process, so these tests run apart: `make test-offload`.

They take the GPU of llama.cpp's build or of GGML_BACKEND_PATH. Without one, they build ggml's RPC back end, whose
device is another process on this machine.
"""

import gc
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from scripts.convert import LLAMA_CPP
from tests.gguf.conftest import tiny  # noqa: F401
from tieredkv.runtimes.gguf import library, offload

GGML = LLAMA_CPP / "ggml"
SERVER = """
import ctypes, sys
from ctypes import c_char_p, c_int, c_size_t, c_void_p, pointer
from tieredkv.runtimes.gguf.library import default_threads, ggml
cpu = c_void_p(ggml("ggml_backend_dev_by_type", c_void_p, c_int)(0))
start = ctypes.CDLL(sys.argv[1]).ggml_backend_rpc_start_server
start(sys.argv[2].encode(), None, c_size_t(default_threads()), c_size_t(1), pointer(cpu))
"""


def compiled(out, *arguments):
    subprocess.run([os.environ.get("CXX", "c++"), "-shared", "-fPIC", *arguments, "-o", out], check=True)
    return out


@contextmanager
def rpc_server(back_end):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    with subprocess.Popen([sys.executable, "-c", SERVER, back_end, f"{host}:{port}"]) as server:
        try:
            while not is_listening(host, port):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"{host}:{port}"
        finally:
            server.kill()


def is_listening(*address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


@pytest.fixture(autouse=True, scope="session")
def gpu(tmp_path_factory):
    with ExitStack() as stack:
        if not offload.gpus():
            sources = [GGML / "src/ggml-rpc" / name for name in ("ggml-rpc.cpp", "log.cpp", "transport.cpp")]
            sources += [Path(__file__).with_name("device.cpp"), Path(library.api._base_path, "libggml-base.so")]
            options = "-std=c++17", "-pthread", f"-I{GGML}/include", f"-I{GGML}/src"
            back_end = compiled(tmp_path_factory.mktemp("rpc") / "rpc.so", *options, *sources)
            # A server takes one client at a time, so the process of a first opening gets its own.
            ours, theirs = (stack.enter_context(rpc_server(back_end)) for _ in range(2))
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv("GGML_BACKEND_PATH", str(back_end))
            patch.setenv("TEST_RPC_SERVER", ours)
            library._load_back_end()
            patch.setenv("TEST_RPC_SERVER", theirs)
        yield offload.gpus()[0]
        gc.collect()  # models must be freed while their server runs
