import logging
from importlib.util import find_spec
from multiprocessing import get_context

import pytest

from tieredkv import calibrations

collect_ignore_glob = [] if find_spec("vllm") else ["*"]  # `make test-vllm` has it


@pytest.fixture(autouse=True, scope="session")
def _cache_for_workers(_calibrations_apart):
    """Workers are other processes, which must find the scorers that the tests keep."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIEREDKV_CACHE", str(calibrations.cache_folder()))
        yield


@pytest.fixture(autouse=True)
def _fewer_new_interpreters(monkeypatch):
    """A new one takes a quarter of a minute to import vLLM. The test of `vllm serve` still starts its own."""
    # vLLM inspects each model class in one, only to keep CUDA out of this process.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    # Workers are forked, as they are by default on a GPU.
    monkeypatch.setattr("vllm.v1.executor.multiproc_executor.get_mp_context", lambda: get_context("fork"))


@pytest.fixture
def log(caplog, monkeypatch):
    """Gives what the plugin has logged so far."""
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "vllm.tieredkv"]
