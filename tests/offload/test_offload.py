"""Weights on a device, with the memory on the CPU."""

from ctypes import c_char_p, c_void_p
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch

import tieredkv
from scripts.convert import convert, folder_of
from tests.gguf.runs import divergence, logits_of, random_ids, step
from tests.offload.conftest import compiled
from tieredkv.runtimes.gguf import loading, metadata, offload, trial
from tieredkv.runtimes.gguf.library import Node, api, ggml, op_named
from tieredkv.runtimes.gguf.model import Context
from tieredkv.runtimes.loading import load_runtime

SMOLLM, BUDGET, MOST_KL = "HuggingFaceTB/SmolLM2-135M-Instruct", 128, 0.005
SPEC = f"adaptive:budget={BUDGET}"

pytestmark = pytest.mark.filterwarnings("error::tieredkv.OffloadWarning")


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """On the CPU, and offloaded. It is in F16, since each back end rounds a quantised product in its own way."""
    convert(folder_of(SMOLLM), path := tmp_path_factory.mktemp("smollm") / "model.gguf")
    return load_runtime(str(path), gpu_layers=0), load_runtime(str(path))


@pytest.fixture
def copy(tiny, tmp_path):
    """A file that has not been opened before."""
    (path := tmp_path / "copy.gguf").write_bytes(tiny("llama").path.read_bytes())
    return path


def layers_on(gpu, runtime):
    """The blocks, and the output, whose products read their weights from this device's buffers."""
    buffers = ggml("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(gpu)
    type_of, product, found = ggml("ggml_backend_buffer_get_type", c_void_p, c_void_p), op_named("MUL_MAT"), set()

    def note(address, ask, _):
        node = Node.from_address(address)
        if node.op == product and type_of(node.buffer) == type_of((weights := node.src[0].contents).buffer) == buffers:
            found.add(int(weights.name.split(b".")[1]) if weights.name.startswith(b"blk.") else "output")
        return False

    Context(runtime.model, 0, 1, api.ggml_backend_sched_eval_callback(note)).decode([9], [0])
    return found


def text_of(runtime, tokens):
    return runtime.vocabulary.encode(topics["types"]).ids[:tokens]


def test_by_default_all_the_weights_are_on_the_device(gpu, smollm):
    assert [layers_on(gpu, runtime) for runtime in smollm] == [set(), {*range(30), "output"}]


def test_it_predicts_as_on_the_cpu_and_a_state_moves_either_way(smollm, tmp_path):
    ids, caches = text_of(smollm[0], 8 * BUDGET + 160), [runtime.new_cache(SPEC) for runtime in smollm]

    def divergence_over(start, pieces, states):
        some = ids[start : start + sum(pieces)]
        return divergence(*(logits_of(*pair, some, pieces) for pair in zip(smollm, states, strict=True)))

    found = {"at first": divergence_over(0, [60, 1, 1, 1, 1], caches)}
    for runtime, cache in zip(smollm, caches, strict=True):
        runtime.step([(cache, ids[64 : 8 * BUDGET])], logits=False)
    found["at 8 times the budget"] = divergence_over(8 * BUDGET, [88] + [1] * 8, caches)
    for name, cache in zip(("the CPU", "the device"), caches, strict=True):
        cache.save(tmp_path / "state")
        states = [runtime.load_cache(tmp_path / "state") for runtime in smollm]
        found[f"from a state of {name}"] = divergence_over(8 * BUDGET + 96, [60, 1, 1, 1, 1], states)
    print(found)
    assert max(found.values()) <= MOST_KL and caches[0].nbytes == caches[1].nbytes, found


@pytest.mark.parametrize(
    ("name", "layers"),
    [("llama", 1), ("llama", 2), ("gemma3", 99), ("gpt-oss", 99), ("gemma4-shared", 2), ("qwen3.5", 99)],
)
def test_some_layers_rows_in_a_batch_and_python_in_each_layer(gpu, tiny, name, layers):
    cpu, offloaded = (load_runtime(str(tiny(name).path), gpu_layers=each) for each in (0, layers))
    in_order = ["output", *reversed(range(api.llama_model_n_layer(cpu.model.handle)))]
    assert layers_on(gpu, offloaded) == set(in_order[:layers])

    def logits(runtime, watcher=None):
        # Rounding would change what an adaptive memory merges, among random keys.
        first, second = (runtime.new_cache("sink:4,60") for _ in range(2))
        first.memory.watcher = watcher
        alone = logits_of(runtime, first, random_ids(100), [97, 1, 1, 1])
        return torch.cat([alone, step(runtime, [(first, [9, 10, 11]), (second, [12, 13, 14])])])

    expected, watched = logits(cpu), set()
    assert divergence(expected, logits(offloaded)) < MOST_KL / 10
    assert divergence(expected, logits(offloaded, lambda layer, _: watched.add(layer))) < MOST_KL / 10
    assert watched == set(range(len(cpu.new_cache("exact").architecture.shapes)))


def test_an_error_in_one_layer_ends_the_batch_and_the_next_one_runs(tiny):
    runtime, watched = load_runtime(str(tiny("llama").path), gpu_layers=2), []
    cache = runtime.new_cache("exact")
    cache.memory.watcher = lambda layer, _: watched.append(layer) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        runtime.step([(cache, [9])])
    assert watched == [0] and step(runtime, [(runtime.new_cache("exact"), [9])]).isfinite().all()


def test_auto_takes_what_fits_and_each_choice_is_tried_once(gpu, copy, monkeypatch):
    output, last_block, _ = offload.layer_bytes([metadata.read(copy)])
    tried = []
    monkeypatch.setattr(loading, "try_on_gpu", lambda *given: tried.append(given[2]) or trial.try_on_gpu(*given))
    for room, placed in [(output + last_block, {1, "output"})] * 2 + [(output + last_block - 1, {"output"})]:
        monkeypatch.setattr(offload, "free_bytes", lambda _, room=room: offload.MARGIN + room)
        assert layers_on(gpu, load_runtime(str(copy))) == placed
    assert tried == [2, 1]
    monkeypatch.setattr(offload, "free_bytes", lambda _: offload.MARGIN)
    assert "too little free memory" in reason_for_cpu(gpu, copy)
    assert not layers_on(gpu, load_runtime(str(copy), "cpu"))


def reason_for_cpu(gpu, path):
    with pytest.warns(tieredkv.OffloadWarning) as caught:
        runtime = load_runtime(str(path))
    assert not layers_on(gpu, runtime) and step(runtime, [(runtime.new_cache("exact"), [9])]).isfinite().all()
    (reason,) = (str(each.message) for each in caught)
    assert "\n" not in reason and ggml("ggml_backend_dev_description", c_char_p, c_void_p)(gpu).decode() in reason
    return reason


def test_a_device_that_differs_from_stock_is_not_used(gpu, copy, monkeypatch):
    def with_other_logits(parts, survey, layers):
        other = replace(survey.trial, likeliest=[tokens[::-1] for tokens in survey.trial.likeliest])
        trial.try_on_gpu(parts, replace(survey, trial=other), layers)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "try_on_gpu", with_other_logits)
        assert "differ from stock" in reason_for_cpu(gpu, copy)
    assert layers_on(gpu, load_runtime(str(copy)))  # a failure is not remembered


def test_a_device_that_crashes_is_not_used(gpu, copy, tmp_path, monkeypatch):
    load_runtime(str(copy), gpu_layers=0)
    (source := tmp_path / "crash.cpp").write_text('extern "C" void ggml_backend_init() { __builtin_trap(); }')
    monkeypatch.setenv("GGML_BACKEND_PATH", str(compiled(tmp_path / "crash.so", source)))
    assert "llama.cpp crashed" in reason_for_cpu(gpu, copy)
