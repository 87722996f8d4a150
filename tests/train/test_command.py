import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

OPTIONS = ["--memory", "tiered:e=4,m=12", "--steps", "3", "--length", "64", "--chunk", "32"]


def test_the_folder_brings_its_memory_to_other_commands(command, saved, tmp_path):
    model, text = saved
    done = command("tune", text, "--model", model, "--out", "out", *OPTIONS)
    assert done.code == 0 and "before" in done.out and "KL from" in done.out and "loss.png" in done.err

    assert "(tiered:e=4,m=12)" in command("run", "--model", "out", "--prompt", "a b", "--state", "s").err
    assert command("run", "--from", "s", "--max-new-tokens", 2).code == 0
    assert "(sink:4,60)" in command("run", "--model", "out", "--prompt", "a", "--memory", "sink:4,60").err
    compared = json.loads(command("compare", text, "--model", "out", "--length", 128, "--json").out)
    assert [each["memory"] for each in compared["memories"]] == ["tiered:e=4,m=12"]
    assert command("run", "--model", "out", "--prompt", "a", "--dtype", "bfloat16", "--max-new-tokens", 2).code == 0

    assert "finished run" in command("tune", text, "--model", "absent/model", "--out", "out").err
    assert "is an adapter" in command("tune", text, "--model", "out", "--out", "again").err
    (tmp_path / "out" / "adapter_model.safetensors").rename(tmp_path / "out" / "adapter_model.bin")
    assert "no adapter_model.safetensors" in command("run", "--model", "out", "--prompt", "a").err
    (tmp_path / "out" / "tieredkv.json").write_text('{"format": 3}')
    assert "newer format" in command("run", "--model", "out", "--prompt", "a").err


def test_a_missing_extra_is_named(command, saved, monkeypatch):
    monkeypatch.delitem(sys.modules, "tieredkv.train", raising=False)
    monkeypatch.delattr("tieredkv.train", raising=False)
    monkeypatch.setattr("tieredkv.errors.find_spec", lambda name: None)
    assert '".[tune]"' in command("tune", saved[1], "--out", "out").err


def test_two_processes_give_the_update_of_one_with_twice_the_batch(command, saved, tmp_path):
    model, text = saved
    arguments = ["tune", text, "--model", model, *OPTIONS]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Without MPI, --multi_gpu is how accelerate starts several processes, whatever their device.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "tieredkv"]
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "capture_output": True, "text": True, "timeout": 300}
    two = subprocess.run([*launch, *arguments, "--device", "cpu", "--out", "two"], **options)
    assert two.returncode == 0 and two.stdout.count("before") == 1, two.stderr
    assert command(*arguments, "--device", "cpu", "--out", "one", "--batch", 2).code == 0
    assert command(*arguments, "--device", "cpu", "--out", "half").code == 0

    one, two, half = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two", "half"))
    torch.testing.assert_close(two, one, atol=2e-5, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(half, one, atol=2e-4, rtol=0)
