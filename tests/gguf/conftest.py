import os
from functools import cache

import pytest

from tests.gguf import files
from tieredkv.runtimes.loading import load_runtime

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each, and llama.cpp's threads spin
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the `files.Tiny` of a name in `files.ROTARY` or `files.OTHERS`, which is built when first asked for."""
    root = tmp_path_factory.mktemp("gguf")
    return cache(lambda name: files.build(name, root))


@pytest.fixture(scope="session")
def opened(tiny):
    """Gives the runtime of such a file."""
    return cache(lambda name: load_runtime(str(tiny(name).path)))
