"""Run the Triton kernels' tests and benchmarks on this machine's GPU, within 10 minutes, and keep the raw figures.

It runs the checkout that it lies in, installs nothing and needs no network. Without pytest-xdist the tests may run out
of time. A stage that fails keeps what it has measured, and run.json has the hardware and each stage's outcome.

Only `--rehearse` has ever run, which takes each stage through Triton's interpreter. So the CUDA timers, the profiler
and the time limits are untried.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(ROOT / "src"), str(ROOT / "benchmarks")]
NEEDED = ("torch", "triton", "numpy", "pydantic", "safetensors", "pytest")
FILES = ("run.json", "tests.log", "compile.log", "read.log", "step.log", "gpu_read.json", "gpu_step.json")
# In seconds. Tests and compilation run side by side, so the limits and their grace add up to 9 minutes 20.
LIMITS = {"tests": 300, "compile": 300, "read": 110, "step": 120}
GRACE = 10
TINY = shlex.split("--device cpu --tokens 127 --batch 2 --heads 2 --group 1 --width 16 --repeats 1")
TINY_MEMORY = "adaptive:budget=80"


class Stage(NamedTuple):
    name: str
    kind: str  # which gives its limit and its log
    arguments: list[str]  # of Python


def phases(out: Path, scratch: Path, rehearse: bool) -> list[list[Stage]]:
    """The stages of a phase run side by side. What is timed has the machine to itself."""
    import gpu_read

    memories, sizes = ([TINY_MEMORY], TINY) if rehearse else (gpu_read.MEMORIES, [])
    tests = ["-m", "pytest", "-v", "--durations=0", "--noconftest", "-p", "no:cacheprovider"]
    tests += ["tests/kernels/test_gpu.py", "tests/kernels/test_gpu_trial.py", "tests/kernels/test_gpu_build.py"]
    read, step = (["benchmarks/" + name, *sizes] for name in ("gpu_read.py", "gpu_step.py"))
    workers = min(16, len(os.sched_getaffinity(0)) - len(memories))  # each holds a context on the GPU
    if rehearse:
        tests += ["-k", "sliding"]
        read, step = [*read, "--target", "0"], [*step, "--memory", TINY_MEMORY, "--layers", "2"]
    elif workers > 1 and find_spec("xdist"):
        tests += ["--numprocesses", str(workers), "--dist", "worksteal"]
    # No kernel is compiled again for another batch, so one row leaves in Triton's cache all that the benchmarks need.
    once = [*read, "--batch", "1", "--repeats", "1", "--target", "0"]
    compiling = [
        Stage(f"compile {spec}", "compile", [*once, "--memories", spec, "--results", str(scratch / str(number))])
        for number, spec in enumerate(memories)
    ]
    return [
        [Stage("tests", "tests", tests), *compiling],
        [Stage("read", "read", [*read, "--memories", *memories, "--results", str(out)])],
        [Stage("step", "step", [*step, "--results", str(out)])],
    ]


class Running:
    """A stage's process, and all that it starts."""

    def __init__(self, stage: Stage, out: Path, environment: dict[str, str]) -> None:
        self.stage, self.start, self.is_late = stage, time.monotonic(), False
        self.command = [sys.executable, *stage.arguments]
        with (out / f"{stage.kind}.log").open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(self.command, cwd=ROOT, env=environment, process_group=0, **streams)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def result(self) -> dict[str, Any] | None:
        """None while it goes on."""
        seconds, limit, status = time.monotonic() - self.start, LIMITS[self.stage.kind], self.process.poll()
        if status is None and seconds < limit + GRACE:
            if seconds > limit and not self.is_late:
                self.is_late = True
                self.send(signal.SIGINT)  # pytest then reports the failures so far, and Python where it was
            return None
        self.send(signal.SIGKILL)  # no worker may be left on the GPU
        outcome = "out of time" if self.is_late or status is None else "failed" if status else "passed"
        return {"outcome": outcome, "seconds": round(seconds, 1), "limit": limit, "command": shlex.join(self.command)}


def run_phase(stages: list[Stage], out: Path, environment: dict[str, str]) -> Iterator[tuple[Stage, dict[str, Any]]]:
    """Each stage's result, as it ends."""
    running = [Running(stage, out, environment) for stage in stages]
    try:
        while running:
            time.sleep(0.1)
            for each in running[:]:
                if result := each.result():
                    running.remove(each)
                    yield each.stage, result
    finally:
        for each in running:
            each.send(signal.SIGKILL)


def run_all(phases: list[list[Stage]], out: Path, environment: dict[str, str], report: dict[str, Any]) -> bool:
    """`run.json` is written anew after each stage, so that even a run that is killed leaves one."""
    outcomes: dict[str, Any] = {}
    report = report | {"stages": outcomes}
    (out / "run.json").write_text(json.dumps(report, indent=1), "utf-8")
    for stages in phases:
        for stage, result in run_phase(stages, out, environment):
            outcomes[stage.name] = result
            (out / "run.json").write_text(json.dumps(report, indent=1), "utf-8")
            print(f"{stage.name}: {result['outcome']} after {result['seconds']} s", flush=True)
            if stage.kind != "compile":
                lines = (out / f"{stage.kind}.log").read_text("utf-8", "replace").splitlines()
                print(*(f"    {line[:160]}" for line in lines[-8:]), sep="\n", flush=True)
    return all(each["outcome"] == "passed" for each in outcomes.values())


def hardware(device: str) -> dict[str, Any]:
    import gpu_common
    import records
    import torch

    found = records.machine(device, gpu_common.PACKAGES) | {"cores": len(os.sched_getaffinity(0))}
    if device == "cuda":
        found |= {"cuda": torch.version.cuda, "gpu": str(torch.cuda.get_device_properties(0))}
        with suppress(OSError, subprocess.SubprocessError):  # for the driver, the power limit and other users
            found["nvidia-smi"] = subprocess.check_output(["nvidia-smi"], text=True, timeout=GRACE).splitlines()
    return found


def main(argv: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    default = os.environ.get("OUT") or ROOT / "build" / "gpu"
    parser.add_argument("--out", type=Path, default=default, help="the folder of figures: $OUT, or else build/gpu")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: tiny sizes, in Triton's interpreter")
    args = parser.parse_args(argv)
    if missing := [name for name in NEEDED if not find_spec(name)]:
        raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Run this with a Python that has them.")
    sys.path[:0] = SOURCES
    import gpu_common
    import torch

    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit(f"{gpu_common.NO_GPU} Nothing was run. `scripts/gpu.py --rehearse` needs none.")
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (out / name).unlink(missing_ok=True)
    path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}
    report = {"rehearsal": args.rehearse, "machine": hardware("cpu" if args.rehearse else "cuda")}
    with TemporaryDirectory() as scratch:
        passed = run_all(phases(out, Path(scratch), args.rehearse), out, environment, report)
    caveat = " They are a rehearsal's, and mean nothing." * args.rehearse
    print(f"{'Every stage passed' if passed else 'NOT every stage passed'}. The figures are in {out}.{caveat}")
    return passed


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it takes its stages along
    sys.exit(not main())
