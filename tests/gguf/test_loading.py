"""Opening a file: what is refused, in which words, and what is done only once."""

import random
import struct
import subprocess
import sys

import pytest

import tieredkv
from tests.gguf import files
from tests.gguf.runs import step
from tieredkv import calibrations
from tieredkv.archive import semantic
from tieredkv.runtimes.gguf import library, loading, metadata, offload, survey
from tieredkv.runtimes.loading import load_runtime


@pytest.fixture
def copy(tiny, tmp_path):
    path = tmp_path / "a copy, é.gguf"
    path.write_bytes(tiny("llama").path.read_bytes())
    return path


def refusal(path, capfd):
    with pytest.raises(tieredkv.TieredKVError) as caught:
        load_runtime(str(path))
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")
    return str(caught.value)


def with_number(data, key, number):
    at = data.index(key.encode()) + len(key) + 4  # past its type
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


DAMAGE = {
    "empty": (lambda data: b"", "is not a GGUF file"),
    "a web page": (lambda data: b"<!doctype html>", "is not a GGUF file"),
    "cut in the header": (lambda data: data[:900], "its header cannot be read"),
    "cut in the weights": (lambda data: data[:-5000], "is cut short: it has"),
    "NaN in the weights": (lambda data: data[:-4000] + b"\xff" * 4000, "llama.cpp cannot load"),
    "more layers than weights": (lambda data: with_number(data, "llama.block_count", 3), "blk.2"),
    "an image encoder too": (
        lambda data: data.replace(b"blk.1.ffn_up.weight", b"v.blk.1.ffn.weight1"),
        "image or audio",
    ),
    "an assertion fails": (lambda data: with_number(data, "llama.block_count", 0), "it stopped with"),
    "an unknown architecture": (
        lambda data: data.replace(b"llama", b"llame", 1),
        "unknown model architecture: 'llame'",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gets_one_line(copy, capfd, damage):
    change, words = DAMAGE[damage]
    copy.write_bytes(change(copy.read_bytes()))
    assert words in (message := refusal(copy, capfd)) and str(copy) in message


@pytest.mark.parametrize("seed", range(4))
def test_a_header_with_random_bytes_is_refused_or_runs(copy, seed):
    data, chance = bytearray(copy.read_bytes()), random.Random(seed)
    data[chance.randrange(8, 900)] = chance.randrange(256)
    data[metadata.read(copy).weights[0].start - chance.randrange(1, 900)] = chance.randrange(256)
    copy.write_bytes(data)
    try:
        assert list(tieredkv.Stream.from_pretrained(copy, "sink").ask("Who?", 2))
    except tieredkv.TieredKVError as error:
        assert "\n" not in str(error)


def test_a_file_is_examined_once_and_again_when_it_changes(copy, capfd, monkeypatch):
    surveys = []
    monkeypatch.setattr(loading, "surveyed", lambda *given: surveys.append(given) or survey.surveyed(*given))
    first, second = (load_runtime(str(copy)) for _ in range(2))
    assert len(surveys) == 1 and first.new_cache("sink").architecture == second.new_cache("sink").architecture
    loading._kept_at([copy]).write_text("{")
    assert load_runtime(str(copy)).vocab_size == files.VOCABULARY and len(surveys) == 2
    copy.write_bytes(with_number(copy.read_bytes(), "llama.block_count", 0))
    assert "it stopped with" in refusal(copy, capfd)


def test_a_file_that_is_too_large_is_not_called_damaged(copy, capfd, monkeypatch):
    monkeypatch.setattr(survey.subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], -9, b"", b""))
    assert "too little memory" in refusal(copy, capfd)


def test_it_opens_where_nothing_can_be_kept(copy, monkeypatch):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: copy / "no folder")
    assert load_runtime(str(copy)).vocab_size == files.VOCABULARY


def test_a_tokenizer_that_differs_from_llama_cpps_is_refused(copy, capfd, monkeypatch):
    monkeypatch.setattr(loading, "PROBE", loading.PROBE.upper())
    assert "differs from llama.cpp's" in refusal(copy, capfd)


def test_a_version_or_a_layout_that_is_not_known_is_refused(monkeypatch):
    def no_driver(name):
        raise RuntimeError("libcuda.so.1: cannot open shared object file")

    assert library._bindings() is library.api
    for target, name, value, words in (
        (library.import_module("llama_cpp"), "__version__", "0.2.90", "llama-cpp-python 0.2.90 is not"),
        (library, "import_module", no_driver, "cannot be loaded .libcuda"),
    ):
        with (
            monkeypatch.context() as patch,
            pytest.raises(tieredkv.UnsupportedError, match=f"{words}.*=={library.BINDINGS}"),
        ):
            patch.setattr(target, name, value)
            library._bindings()

    library._require_layout()
    fields = library.Node._fields_

    class Moved(library.ctypes.Structure):
        _fields_ = [*fields[:7], ("new", library.ctypes.c_int64), *fields[7:]]

    monkeypatch.setattr(library, "Node", Moved)
    with pytest.raises(tieredkv.UnsupportedError, match="lays out its tensors"):
        library._require_layout()


@pytest.mark.filterwarnings("always::tieredkv.OffloadWarning")
def test_gpu_layers_where_there_is_no_gpu(tiny, command, monkeypatch):
    monkeypatch.setattr(offload, "gpus", list)
    made, asking = tiny("llama"), ("run", "--prompt", "Hi", "--max-new-tokens", 2, "--memory", "sink", "--state", "s")
    note = "the weights run on the CPU: this build of llama.cpp finds no GPU\n"
    for layers, is_told in (("3", True), ("3", True), ("auto", False), ("0", False)):  # a new state, and resumed ones
        done = command(*asking, "--model", made.path, "--gpu-layers", layers)
        assert not done.code and (note in done.err) == is_told and "Warning" not in done.err
    for model, options, words in (
        (made.path, {"gpu_layers": -1}, "auto or a number from 0 up, not -1"),
        (made.path, {"gpu_layers": "all"}, "auto or a number from 0 up, not 'all'"),
        (made.path, {"gpu_layers": 2, "device": "cpu"}, "cannot go with the device cpu"),
        (made.folder, {"gpu_layers": 2}, "is for a GGUF model"),
    ):
        with pytest.raises(tieredkv.InputError, match=words):
            tieredkv.Stream.from_pretrained(model, **options)
    monkeypatch.setenv("GGML_BACKEND_PATH", "none.so")
    with pytest.raises(tieredkv.UnsupportedError, match="cannot load the back end none"):
        library._load_back_end()


def test_options(tiny):
    path = str(tiny("llama").path)
    with pytest.raises(tieredkv.InputError, match="takes --gpu-layers for a GPU, not the device cuda"):
        load_runtime(path, "cuda")
    with pytest.raises(tieredkv.InputError, match="float32, bfloat16 or float16, not 'int8'"):
        tieredkv.Stream.from_pretrained(path, dtype="int8")
    sizes = {}
    for dtype in (None, "bfloat16", "float32"):
        runtime = load_runtime(path, "cpu", dtype, 300)
        assert step(runtime, [(cache := runtime.new_cache("sink:4,28"), [9] * 40)]).isfinite().all()
        sizes[cache.architecture.dtype], length = cache.nbytes, cache.architecture.shapes[0].trained_length
    assert sizes["float16"] == sizes["bfloat16"] == sizes["float32"] / 2 and length == 300


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the cores that the process may use")
@pytest.mark.parametrize(
    ("given", "allowed", "threads"), [("3", 8, 3), ("5,1", 2, 5), ("", 8, 4), ("0", 2, 2), ("x", 8, 4)]
)
def test_threads_are_as_given_or_the_physical_cores_in_reach(monkeypatch, given, allowed, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 4)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(allowed)))
    assert library.default_threads() == threads


def test_a_stream_is_opened_and_resumed_by_name(tiny, tmp_path):
    for model in tiny("llama"):
        stream = tieredkv.Stream.from_pretrained(model, "sink:4,60", archive="1MiB")
        stream.feed("The key lies under the third stone. " * 30, source="note")
        stream.save(tmp_path / "state")
        resumed = tieredkv.Stream.load(model, None, tmp_path / "state")
        assert resumed.search("stone")[0].source == "note"
        assert "".join(resumed.ask("Where?", 6)) == "".join(stream.ask("Where?", 6)) != ""
    with pytest.raises(tieredkv.SpecError):
        tieredkv.Stream.from_pretrained("missing.gguf", "nothing")


def test_a_first_token_does_not_wait_for_its_question_to_be_embedded(tiny, monkeypatch):
    embedded = []
    monkeypatch.setattr(semantic, "embedded", lambda texts: embedded.extend(texts) or [b""] * len(texts))
    stream = tieredkv.Stream.from_pretrained(tiny("llama").path, "sink:4,252", archive="1MiB")
    answer = stream.ask("Name a colour.", 8, min_new_tokens=8)
    assert next(answer) and not embedded
    assert list(answer) and "Name a colour." in embedded


def test_a_header_gives_the_values_that_were_written(tiny, tmp_path):
    written = {"a.text": "caf\u00e9", "a.yes": True, "a.half": 0.5, "a.list": [1, -2], "a.count": 7}
    path = files.edited(tiny("llama").path, tmp_path / "m.gguf", written | {"a.texts": ["x\0y", "", "\u4f60", ""]})
    values = metadata.read(path).values
    assert values.pop("a.texts") == ["x", "", "\u4f60", ""]  # as llama.cpp reads them
    assert {key: value for key, value in values.items() if key.startswith("a.")} == written
