"""An install without transformers: which runtime a name gets, and the converter. The hub is served on this machine."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from scripts import convert as reference
from tests.cli.test_hub import NEW, OLD, hub  # noqa: F401 (a fixture)
from tests.gguf import files
from tieredkv import errors
from tieredkv.folders import cache_folder
from tieredkv.memory.files import read_header
from tieredkv.runtimes.gguf import metadata

RUN = ["run", "--prompt", "Hello", "--max-new-tokens", 2, "--memory", "sink:4,60"]
INSTALL = 'run pip install ".[transformers]"'


@pytest.fixture(scope="module")
def models(tiny):
    """Building a tiny model imports llama.cpp's own copy of `gguf`, which must come before the installed one."""
    return {NEW: tiny("llama").folder, OLD: tiny("qwen2").folder}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "own"))


@pytest.fixture
def installed(monkeypatch):
    """Sets whether the extra seems to be there. At first it does not."""
    usual = errors._TRANSFORMERS

    def choose(is_there):
        monkeypatch.setattr(errors, "_TRANSFORMERS", usual if is_there else ("no_such_package",))

    choose(False)
    return choose


def is_refused(done, cause):
    return (done.code, done.err.count("\n")) == (1, 1) and cause in done.err


def contents(path):
    header, data = metadata.read(path), np.fromfile(path, np.uint8)
    weights = {each.name: (each.type, data[each.start :][: each.nbytes].tobytes()) for each in header.weights}
    return {key: value for key, value in header.values.items() if not key.startswith("general.")}, weights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_file_is_the_one_that_llama_cpps_converter_writes(models, tmp_path, dtype):
    from tieredkv.runtimes.gguf import converter

    folder = shutil.copytree(models[NEW], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(models[NEW], dtype=dtype).save_pretrained(folder, max_shard_size="200KB")
    reference.convert(folder, tmp_path / "theirs.gguf", "Q8_0", pre_tokenizer="gpt-2")
    converter.convert(folder, tmp_path / "ours.gguf", "model")
    (values, weights), (their_values, their_weights) = (contents(tmp_path / f"{of}.gguf") for of in ("ours", "theirs"))
    assert weights == their_weights
    # llama.cpp assumes these values for this kind of tokenizer.
    assumed = {f"tokenizer.ggml.{key}": False for key in ("add_space_prefix", "clean_spaces")}
    assert assumed | values == assumed | their_values


@pytest.mark.parametrize("name", ["llama-pieces", "llama3-rope", "linear", "qwen2", "granite"])
def test_other_tokenizers_rotations_and_architectures_are_not_converted(tiny, name):
    folder = tiny(name).folder
    from tieredkv.runtimes.gguf import converter

    assert not converter.can_convert(folder)


@pytest.mark.parametrize(("options", "end"), [([], ""), (["--revision", "main"], f"@{NEW}")])
def test_a_model_is_converted_once_and_its_state_stays_in_llama_cpp(command, hub, installed, options, end):  # noqa: F811
    assert command(*RUN, "--model", "owner/model", *options, "--state", "s.tkv").code == 0
    assert read_header("s.tkv").model == f"owner/model:Q8_0{end}"
    hub.requests.clear()
    assert command(*RUN, "--model", f"owner/model{end}").code == 0 and not hub.requests
    installed(True)
    shutil.rmtree(cache_folder())  # as on another machine
    for named in ([], ["--model", "owner/model"]):
        assert command(*RUN, *named, "--state", "s.tkv").code == 0
        assert read_header("s.tkv").model == f"owner/model:Q8_0{end}"


def test_the_publishers_own_file_comes_first(command, hub, installed, tiny, tmp_path):  # noqa: F811
    (tmp_path / "published").mkdir()
    shutil.copy(files.quantised(tiny("llama").path, "Q8_0"), tmp_path / "published/model-q8_0.gguf")
    hub.commits["owner/model-GGUF"] = {NEW: tmp_path / "published"}
    for is_there in (False, True):
        installed(is_there)
        assert command(*RUN, "--model", "owner/model", "--state", "s.tkv").code == 0
        assert read_header("s.tkv").model == "owner/model-GGUF:Q8_0"
    assert not [path for path in hub.requests if "safetensors" in path]


def test_what_only_transformers_runs_gets_one_line(command, hub, installed, models):  # noqa: F811
    for options in (["owner/model", "--revision", "v1"], [models[NEW]], ["owner/model", "--device", "cuda"]):
        assert is_refused(command(*RUN, "--model", *options), INSTALL)
    assert not [path for path in hub.requests if "safetensors" in path]
    assert is_refused(command(*RUN, "--model", "owner/absent"), "unknown model owner/absent")


def test_a_state_of_transformers_gets_one_line_and_can_still_be_searched(command, installed):
    installed(True)
    assert command(*RUN, "--model", "owner/model", "--state", "s.tkv", stdin=b"The ferry leaves at nine.").code == 0
    installed(False)
    for named in ([], ["--model", "owner/model"]):
        assert is_refused(command(*RUN, *named, "--from", "s.tkv"), "saved by transformers, which is not installed")
    assert "leaves at nine" in command("search", "s.tkv", "ferry").out


def test_a_damaged_model_gets_one_line_and_leaves_no_file(command, hub, installed, models, tmp_path):  # noqa: F811
    folder = hub.commits["owner/model"] = {NEW: shutil.copytree(models[NEW], tmp_path / "damaged")}
    config = json.loads((folder[NEW] / "config.json").read_text())
    (folder[NEW] / "config.json").write_text(json.dumps(config | {"head_dim": 50}))  # it fails among the weights
    assert is_refused(command(*RUN, "--model", "owner/model"), "cannot convert owner/model")
    assert not [path for path in cache_folder().rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "code",
    [
        "tieredkv.attach",
        "tieredkv.tune",
        "import tieredkv.harness",
        f"from tieredkv.cli import main; main(['tune', {__file__!r}, '--out', 'out'])",
        f"from tieredkv.cli import main; main(['compare', {__file__!r}, '--model', '.'])",
    ],
)
def test_a_feature_that_needs_the_extra_says_what_to_install(code, tmp_path):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'peft', 'accelerate', 'lm_eval']))"
    line = [sys.executable, "-c", f"{hidden}; import tieredkv; {code}"]
    done = subprocess.run(line, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 1 and 'run pip install ".[' in done.stderr.splitlines()[-1]
    assert "ModuleNotFoundError" not in done.stderr
