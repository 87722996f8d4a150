"""`make gpu` and its benchmarks, as far as they can be tried with no GPU."""

import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import gpu_common
import gpu_read
import gpu_step
import pytest
import torch

from scripts import gpu
from tests.layers import Layer
from tests.server.harness import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")


def test_a_rehearsal_runs_every_stage_and_leaves_its_figures(tmp_path):
    out = tmp_path / "figures"
    environment = os.environ | {"OUT": str(out), "PYTHONPATH": ""}
    command = [sys.executable, gpu.__file__, "--rehearse"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {each.name for each in out.iterdir()} == set(gpu.FILES)
    run, read, step = (json.loads((out / f"{name}.json").read_text()) for name in ("run", "gpu_read", "gpu_step"))
    assert run["rehearsal"] and "triton" in run["machine"]["packages"]
    assert run["stages"].keys() == {"tests", f"compile {gpu.TINY_MEMORY}", "read", "step"}
    assert "1 passed" in (out / "tests.log").read_text()
    assert [name for name, _ in read[gpu.TINY_MEMORY]["figures"]["launches"]] == ["attend_split", "finish"]
    for part in (gpu.TINY_MEMORY, f"{gpu.TINY_MEMORY} | rows reordered at each step", "full caches"):
        assert 0 < step[part]["figures"]["host, ms"] <= step[part]["figures"]["step, ms"]
    assert step[f"{gpu.TINY_MEMORY} | profile"]["figures"]["by kernel, ms"]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_a_stage_that_hangs_or_fails_costs_no_other_its_figures(tmp_path, monkeypatch):
    @cache
    def hung_at():
        return time.monotonic()

    def clock():
        """It stands still until the first stage and its worker hang."""
        log = tmp_path / "tests.log"
        return time.monotonic() - hung_at() if log.exists() and log.read_text().count("\n") == 2 else 0

    monkeypatch.setattr(gpu, "time", SimpleNamespace(**vars(time) | {"monotonic": clock}))
    monkeypatch.setattr(gpu, "LIMITS", gpu.LIMITS | {"tests": 0.3})
    monkeypatch.setattr(gpu, "GRACE", 0.3)
    hangs = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.fork(), flush=True); time.sleep(600)"
    scripts = {"tests": hangs, "read": "raise SystemExit('too slow')", "step": "print('figures')"}
    phases = [[gpu.Stage(name, name, ["-S", "-c", script])] for name, script in scripts.items()]
    assert not gpu.run_all(phases, tmp_path, dict(os.environ), {})
    stages = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert [each["outcome"] for each in stages.values()] == ["out of time", "failed", "passed"]
    assert [(tmp_path / f"{name}.log").read_text() for name in ("read", "step")] == ["too slow\n", "figures\n"]
    worker = max(map(int, (tmp_path / "tests.log").read_text().split()))
    until(lambda: has_ended(worker))


@pytest.mark.parametrize("main", [gpu.main, gpu_read.main, gpu_step.main])
def test_without_a_gpu_it_says_so(main, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main([])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: name != "pydantic")
    with pytest.raises(SystemExit, match="lacks pydantic"):
        gpu.main([])


@torch.no_grad()
def test_stacked_layers_attend_as_the_one_that_they_copy_and_rows_fold_in_turn():
    shape = Layer("exact").shape
    one = gpu_common.filled("adaptive:budget=80", shape, 300, "cpu")
    memory, inputs = gpu_step.stacked(one.fork(), 3, 18, "cpu"), gpu_common.drawn(shape, 1, "cpu")
    assert [row.history.length for row in memory.rows] == [*range(300, 316), 300, 301]
    memory.select([16])
    memory.use_kernels = False
    torch.testing.assert_close(gpu_common.step(memory, inputs), gpu_common.step(one, inputs), atol=0, rtol=0)
