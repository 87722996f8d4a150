"""The seconds from the command, in a new process, to the first byte of its answer."""

import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from statistics import median

PROMPT = "Why is the sky blue?"


def first_byte(model, memory, threads):
    command = [sys.executable, "-m", "tieredkv", "run", "--model", str(model), "--memory", memory, "--device", "cpu"]
    command += ["--prompt", PROMPT, "--max-new-tokens", "4"]
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": str(threads)}}
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, **options) as process:
            first, seconds = process.stdout.read(1), time.perf_counter() - started
            process.stdout.read()
        if process.returncode or not first:
            errors.seek(0)
            raise SystemExit(f"tieredkv run gave no answer with {model}: {errors.read().decode(errors='replace')}")
    return seconds


def measure(memories, setup, runs):
    """The runtimes take turns. The first run of each only warms the caches."""
    models = {"gguf": setup.gguf[0], "transformers": setup.model}
    seconds = {name: {runtime: [] for runtime in models} for name in memories}
    for model in models.values():
        first_byte(model, setup.memory, setup.threads)
    for _, name, runtime in product(range(runs), memories, models):
        seconds[name][runtime].append(first_byte(models[runtime], memories[name], setup.threads))
    return {name: {runtime: median(each) for runtime, each in own.items()} for name, own in seconds.items()}
